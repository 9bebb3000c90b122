"""What a finite model is made of, once its arguments have been read and checked."""

from typing import NamedTuple

import numpy as np

from lsvi_jax.models.transitions import Factors, Successors


class Parts(NamedTuple):
    """An axis of steps has length H, or one where all steps are alike."""

    transitions: Factors | Successors
    rewards: np.ndarray  # [steps,S,A]
    horizon: int
    features: np.ndarray | None = None  # [S,A,d] or [H,S,A,d]; None is one-hot
    available: np.ndarray | None = None  # [steps,S,A]; None is every action
    linear: tuple[np.ndarray, np.ndarray] | None = None  # Ψ and θ, if they define the model


def one_hot_order(phi: np.ndarray) -> np.ndarray | None:
    """Return each pair's coordinate, [S,A], if the features are the d distinct unit vectors."""
    states, actions, dim = phi.shape[-3:]
    if phi.ndim == 4 or dim != states * actions:
        return None
    if np.count_nonzero(phi) != dim or (phi.max(axis=2) != 1).any():
        return None
    order = phi.argmax(axis=2)
    return order if len(np.unique(order)) == dim else None
