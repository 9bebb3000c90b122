"""What tells one finite model from another. Stored sweeps are matched by it, so it never changes.

A key for a later feature appears only in the models that use that feature.
"""

import hashlib
from typing import Any

import numpy as np

from lsvi_jax.models.arguments import Noise
from lsvi_jax.models.parts import Parts

_BLOCK = 2**20  # numbers copied at once


def digest(*arrays: np.ndarray) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        for at in range(0, array.size, _BLOCK):
            hasher.update((array.flat[at : at + _BLOCK] + 0).data)  # adding 0 turns −0.0 into 0.0
    return hasher.hexdigest()[:16]


def finite_identity(parts: Parts, initial: np.ndarray, reward_noise: Noise) -> dict[str, Any]:
    _, states, actions = parts.rewards.shape
    identity = {
        "states": states,
        "actions": actions,
        "dim": states * actions if parts.features is None else parts.features.shape[-1],
        "horizon": parts.horizon,
        "reward_noise": reward_noise,
        "features": "one-hot" if parts.features is None else digest(parts.features),
        "transitions": digest(*parts.transitions.arrays()),
        # Digest the numbers given: products of them may round differently on another machine.
        "rewards": digest(parts.rewards if parts.linear is None else parts.linear[1]),
        "initial": digest(initial),
    }
    if parts.available is not None:
        identity["available"] = digest(parts.available.astype(np.uint8))
    return identity
