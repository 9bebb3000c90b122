"""Exact values of finite models, by dynamic programming in float64."""

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.checks import real_array
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.transitions import ROW_TOLERANCE


def require_finite(mdp: object) -> LinearMDP:
    if not isinstance(mdp, LinearMDP):
        raise TypeError(f"exact values need a finite model, not a {type(mdp).__name__}")
    return mdp


def optimal_value(mdp: LinearMDP) -> float:
    """Return V* under the start distribution."""
    return float(require_finite(mdp).initial @ mdp.optimal_q[0].max(axis=1))


def policy_table(mdp: LinearMDP, policy: ArrayLike) -> np.ndarray:
    """Return checked action probabilities as [H,S,A]."""
    table, shape = real_array("policy", policy), require_finite(mdp).rewards.shape
    if table.shape not in (shape, shape[1:]):
        raise ValueError(
            f"policy must hold action probabilities of shape {shape} or {shape[1:]}, not "
            f"{table.shape}. For chosen actions, pass np.eye({mdp.actions})[actions]"
        )
    table = np.broadcast_to(table, shape)
    bad = (table.min(axis=2) < 0) | (np.abs(table.sum(axis=2) - 1) > ROW_TOLERANCE)
    for h, s in np.argwhere(bad)[:1]:
        raise ValueError(f"the policy at step {h}, state {s} is no distribution: {table[h, s]}")
    return table


def policy_value(mdp: LinearMDP, policy: ArrayLike) -> float:
    """Return V^π under the start distribution, for action probabilities [H,S,A] or [S,A]."""
    table, values = policy_table(mdp, policy), np.zeros(mdp.states)
    for h in reversed(range(mdp.horizon)):
        values = (table[h] * mdp.backup(h, values)).sum(axis=1)
    return float(mdp.initial @ values)
