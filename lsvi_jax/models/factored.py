"""Read a model that is given as features and factors."""

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.checks import real_array
from lsvi_jax.models.arguments import (
    Steps,
    as_vector,
    read_available,
    read_features,
    settle_available,
)
from lsvi_jax.models.parts import Parts, one_hot_order
from lsvi_jax.models.sizes import require_size
from lsvi_jax.models.transitions import Factors, Successors


def read_factors(
    features: ArrayLike,
    transition_factors: ArrayLike,
    reward_weights: ArrayLike,
    horizon: int | None,
    available: ArrayLike | None,
) -> Parts:
    steps = Steps(horizon)
    phi = read_features(features, steps)
    states, actions, dim = phi.shape[-3:]
    psi = real_array("transition_factors", transition_factors)
    psi = steps.lead("transition_factors", psi, {"d": dim, "S": states})
    mask = read_available(available, states, actions, steps)
    theta = real_array("reward_weights", reward_weights)
    if theta.shape == (1, dim) and not steps.known:
        raise ValueError(
            f"reward_weights of shape {theta.shape} may be one vector for every step, as MATLAB "
            "saves it, or the only step of a model, so pass horizon="
        )
    theta = steps.lead("reward_weights", as_vector(theta, dim), {"d": dim})
    horizon = steps.horizon()
    require_size(horizon, states, actions)
    return factored_parts(phi, psi, theta, horizon, settle_available(mask))


def factored_parts(
    phi: np.ndarray,
    psi: np.ndarray,
    theta: np.ndarray,
    horizon: int,
    available: np.ndarray | None = None,
) -> Parts:
    """Check φ, Ψ [steps,d,S] and θ [steps,d], and keep them without a copy."""
    for array in (phi, psi, theta):
        array.flags.writeable = False
    transitions = Factors(phi, psi)
    transitions.check(available)
    rewards = np.einsum("sad,hd->hsa" if phi.ndim == 3 else "hsad,hd->hsa", phi, theta)
    if (order := one_hot_order(phi)) is not None:
        transitions = Successors.from_table(psi[:, order], available)
    return Parts(transitions, rewards, horizon, phi, available, (psi, theta))
