"""Pessimistic value iteration (Jin, Yang and Wang, 2021)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lsvi_jax.kernels.backup import ValueIteration, iterate, read_log
from lsvi_jax.primitives.precision import is_traced, unshared

PADDING = -1


def pessimistic_value_iteration(
    features: Float[ArrayLike, "*steps states actions dim"],
    states: Int[ArrayLike, "episodes steps"],
    actions: Int[ArrayLike, "episodes steps"],
    rewards: Float[ArrayLike, "episodes steps"],
    next_states: Int[ArrayLike, "episodes steps"],
    *,
    bonus_scale: ArrayLike,
    ridge: ArrayLike,
    floor: ArrayLike = 0.0,
    cap: ArrayLike | None = None,
    available: Bool[ArrayLike, "*steps states actions"] | None = None,
) -> ValueIteration:
    """Return Q_h = clip(φ·w_h − bonus, floor, cap) from logged episodes, in the features' dtype.

    Pad a shorter episode with −1: a step whose state or action is −1 is left out, whatever its
    reward. A next state of −1 says that the episode ended there, so nothing more is earned. Any
    other index out of range gives NaN.

    `bonus_scale`, `floor` and `cap`, which is H − h by default, may hold a value for each step. Q
    is −inf where `available` is false. It is differentiable like `backward_value_iteration`.
    """
    given = {"states": states, "actions": actions, "rewards": rewards, "next_states": next_states}
    log = read_log(features, *(_padded(name, x) for name, x in given.items()))
    played = (log.states != PADDING) & (log.actions != PADDING)
    log = log._replace(played=played, goes_on=played & (log.next_states != PADDING))
    H, dtype = log.horizon, log.features.dtype
    if not is_traced(ridge) and not np.all(np.asarray(ridge) > 0):
        raise ValueError(f"ridge must be positive, not {ridge}")
    if not is_traced(bonus_scale) and not np.all(np.asarray(bonus_scale) >= 0):
        raise ValueError(f"bonus_scale must be zero or positive, not {bonus_scale}")

    def per_step(name: str, value: Any) -> Array:
        array = jnp.asarray(unshared(value), dtype)
        if array.shape not in ((), (H,)):
            raise ValueError(f"{name} must be one number or {H}, not shape {array.shape}")
        return jnp.broadcast_to(array, (H,))

    floors, caps = (
        per_step("floor", floor),
        per_step("cap", H - np.arange(H) if cap is None else cap),
    )
    table = H, *log.features.shape[-3:-1]
    allowed = jnp.asarray(True if available is None else unshared(available), bool)
    if available is not None and allowed.shape not in (table, table[1:]):
        raise ValueError(f"available must have shape {table[1:]} or {table}, not {allowed.shape}")
    allowed = jnp.broadcast_to(allowed, table)

    def rule(h: Array, mean: Array, bonus: Array) -> Array:
        return jnp.where(allowed[h], jnp.clip(mean - bonus, floors[h], caps[h]), -jnp.inf)

    return iterate(log, per_step("bonus_scale", bonus_scale), ridge, rule)


def _padded(name: str, rows: Any) -> Array:
    remedy = "Pad each episode to the horizon with −1"
    if isinstance(rows, list | tuple) and len({np.shape(row) for row in rows}) > 1:
        raise ValueError(f"the episodes in {name} differ in length. {remedy}")
    array = jnp.asarray(unshared(rows) if is_traced(rows) else np.asarray(rows).view())
    if name == "rewards":
        return array
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, not {array.dtype}. {remedy}, and not with NaN")
    return array.astype(int)  # an unsigned 255 is a state, not −1
