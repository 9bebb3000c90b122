"""Dynamic programming on a finite model, in float64: backward for values, forward for states."""

import numpy as np

from lsvi_jax.models.parts import Parts
from lsvi_jax.models.transitions import on_step


def backup(model: Parts, h: int, values: np.ndarray) -> np.ndarray:
    """Return r_h + P_h·V as [S,A], and −inf for a forbidden action."""
    q = on_step(model.rewards, h) + model.transitions.expect(h, values)
    return q if model.available is None else np.where(on_step(model.available, h), q, -np.inf)


def optimal_q(model: Parts) -> np.ndarray:
    q = np.empty((model.horizon, *model.rewards.shape[1:]))
    values = np.zeros(q.shape[1])
    for h in reversed(range(model.horizon)):
        q[h] = backup(model, h, values)
        values = q[h].max(axis=1)
    q.flags.writeable = False
    return q


def reachable(model: Parts, initial: np.ndarray) -> np.ndarray:
    """Return [H,S]: whether some policy has a chance of being in a state at a step."""
    allowed = model.available
    if allowed is None:
        allowed = np.ones((1, *model.rewards.shape[1:]), bool)
    steady = model.transitions.stationary and len(allowed) == 1
    reached = np.empty((model.horizon, len(initial)), bool)
    reached[0] = initial > 0
    for h in range(model.horizon - 1):
        reached[h + 1] = model.transitions.reach(h, reached[h, :, None] & on_step(allowed, h))
        if steady and np.array_equal(reached[h + 1], reached[h]):
            reached[h + 2 :] = reached[h]
            break
    reached.flags.writeable = False
    return reached
