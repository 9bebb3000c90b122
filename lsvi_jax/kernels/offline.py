"""Value iteration on a fixed log of episodes, with the bonus added or subtracted.

The first is Algorithm 1 of Jin, Yang, Wang and Jordan (2020), the second that of Jin, Yang and
Wang (2021).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lsvi_jax.checks import refuse_masked
from lsvi_jax.kernels.policy import backward
from lsvi_jax.kernels.ridge import elliptical_bonus, ridge_regression
from lsvi_jax.kernels.units import SMALL
from lsvi_jax.primitives.precision import is_traced, namespace, unshared
from lsvi_jax.primitives.products import dot

Rows = ArrayLike | Sequence[ArrayLike | Sequence[float]]  # an array, or a list of its rows
PADDING = -1
_HOW_TO_PAD = "Pad each episode to the horizon with −1"


class ValueIteration(NamedTuple):
    q_values: Float[Array, "steps states actions"]
    weights: Float[Array, "steps dim"]
    bonus: Float[Array, "steps states actions"]


class Log(NamedTuple):
    """Episodes of equal length. What was concrete is held by NumPy, so it can be checked in jit."""

    states: Int[Array | np.ndarray, "episodes steps"]
    actions: Int[Array | np.ndarray, "episodes steps"]
    rewards: Float[Array | np.ndarray, "episodes steps"]
    next_states: Int[Array | np.ndarray, "episodes steps"]
    played: Bool[Array | np.ndarray, "episodes steps"]  # false where a step is padding
    goes_on: Bool[Array | np.ndarray, "episodes steps"]  # whether the next state's value counts

    @property
    def horizon(self) -> int:
        return self.states.shape[1]


def backward_value_iteration(
    features: Float[ArrayLike, "*steps states actions dim"],
    states: Int[ArrayLike, "episodes steps"],
    actions: Int[ArrayLike, "episodes steps"],
    rewards: Float[ArrayLike, "episodes steps"],
    next_states: Int[ArrayLike, "episodes steps"],
    *,
    bonus_scale: ArrayLike,
    ridge: ArrayLike,
    cap: ArrayLike | None = None,
) -> ValueIteration:
    """Return LSVI-UCB's plan from fixed data, Q_h = min(φ·w_h + bonus, cap).

    It computes in the features' dtype, and is differentiable in all but the indices.

    Args:
        features: φ, [S,A,d], or [H,S,A,d] if it depends on the step.
        states, actions, rewards, next_states: whole episodes, each [episodes, H]. An index that
            is negative or past the end gives NaN.
        bonus_scale: the bonus's multiplier, one number or one for each step.
        ridge: the regression's ridge.
        cap: the upper limit of Q, one number or one for each step. By default it is H times
            the largest logged reward, which counts as 1 if it is less.
    """
    log = read_log(states, actions, rewards, next_states, padded=False)
    phi = _read_features(features, log.horizon)
    cap = log.horizon * _reward_range(log)[1] if cap is None else cap
    caps = jnp.asarray(_per_step("cap", cap, log), phi.dtype)

    def rule(h: Array, mean: Array, bonus: Array) -> tuple[Array, Array]:
        q = jnp.minimum(caps[h], mean + bonus)
        return q, _best(q)

    return _iterate(phi, log, bonus_scale, ridge, rule)


def pessimistic_value_iteration(
    features: Float[ArrayLike, "*steps states actions dim"],
    states: Int[ArrayLike, "episodes steps"],
    actions: Int[ArrayLike, "episodes steps"],
    rewards: Float[ArrayLike, "episodes steps"],
    next_states: Int[ArrayLike, "episodes steps"],
    *,
    bonus_scale: ArrayLike,
    ridge: ArrayLike,
    floor: ArrayLike | None = None,
    cap: ArrayLike | None = None,
    available: Bool[ArrayLike, "*steps states actions"] | None = None,
) -> ValueIteration:
    """Return Q_h = clip(φ·w_h − bonus, floor, cap) from logged episodes.

    It computes in the features' dtype, and is differentiable in all but the indices and the mask.

    Args:
        features: φ, [S,A,d], or [H,S,A,d] if it depends on the step.
        states, actions, rewards, next_states: the log, each [episodes, H]. Pad a shorter episode
            with −1 or with a NumPy mask: a step whose state or action is −1 is left out, whatever
            its reward. A next state of −1 says that the episode ended there, so nothing more is
            earned. Any other index out of range gives NaN.
        bonus_scale: the bonus's multiplier, one number or one for each step.
        ridge: the regression's ridge.
        floor, cap: the limits of Q, each one number or one for each step. By default the cap is
            H − h times the largest logged reward, which counts as 1 if it is less. The floor is 0
            or, if a reward is negative, 2·(H − h) times the least. The ridge then pulls estimates
            to the floor and not to 0, so that an action that was never logged looks worst.
        available: which actions may be played, booleans [S,A] or [H,S,A]. Q is −inf for the
            others, and a state with none is terminal: its value is 0.
    """
    log = read_log(states, actions, rewards, next_states)
    H, phi = log.horizon, _read_features(features, log.horizon)
    if not is_traced(bonus_scale) and not np.all(np.asarray(bonus_scale) >= 0):
        raise ValueError(f"bonus_scale must be zero or positive, not {bonus_scale}")
    (least, largest), remaining = _reward_range(log), H - np.arange(H)
    # Twice, so that an action with the worst logged cost still beats one that was never logged.
    lowest = 2 * least * remaining
    low = _per_step("floor", lowest if floor is None else floor, log)
    high = _per_step("cap", largest * remaining if cap is None else cap, log)
    if not is_traced((low, high)) and not (low <= high).all():
        h = np.argmin(low <= high)
        raise ValueError(f"floor must not exceed cap, but at step {h} they are {low[h]}, {high[h]}")
    mask = _read_mask(available, (H, *phi.shape[-3:-1]))
    floors, caps = jnp.asarray(low, phi.dtype), jnp.asarray(high, phi.dtype)

    def rule(h: Array, mean: Array, bonus: Array) -> tuple[Array, Array]:
        forbidden = mask[h] == 0
        # A traced mask cannot be refused, so an entry that is neither 0 nor 1 gives NaN.
        otherwise = jnp.where(forbidden, -jnp.inf, jnp.nan)
        q = jnp.where(mask[h] == 1, jnp.clip(mean - bonus, floors[h], caps[h]), otherwise)
        return q, jnp.where(forbidden.all(axis=1), 0, _best(q))

    priors = None
    if is_traced(least) or least < 0:
        priors = jnp.clip(floors, lowest.astype(phi.dtype), 0)[:, None] * _weights_of_one(phi)
    return _iterate(phi, log, bonus_scale, ridge, rule, priors)


def _best(q: Float[Array, "states actions"]) -> Float[Array, " states"]:
    """Return max_a Q. The slope of `max` is 0/0 if XLA computes Q twice, and rounds it two ways."""
    return jnp.take_along_axis(q, lax.argmax(q, 1, np.int32)[:, None], 1)[:, 0]


def _reward_range(log: Log) -> tuple[Array | np.ndarray, Array | np.ndarray]:
    """Return bounds on the rewards played: 0 and 1, unless the log shows other units."""
    xp = namespace(log.rewards, log.played)
    rewards = xp.where(log.played, log.rewards, 0).astype(float)
    least, largest = rewards.min(initial=0), rewards.max(initial=0)
    size = xp.maximum(largest, -least)
    unit = xp.where((size > 0) & (size < SMALL), size, 1)
    return xp.where(least < 0, least, 0), xp.where(largest > unit, largest, unit)


def _weights_of_one(features: Float[Array, "*steps states actions dim"]) -> Array:
    """Return the w that brings every φ·w nearest to 1. In a linear MDP it is exact."""
    if features.ndim == 4:
        return lax.map(_weights_of_one, features)
    # A forbidden action's features may be NaN.
    rows = jnp.nan_to_num(features).reshape(-1, features.shape[-1])
    ridge = jnp.finfo(rows.dtype).eps * lax.stop_gradient(rows**2).max()
    return ridge_regression(rows, jnp.ones_like(rows[:, 0]), jnp.where(ridge > 0, ridge, 1)).weights


def _iterate(
    features: Array,
    log: Log,
    bonus_scale: ArrayLike,
    ridge: ArrayLike,
    rule: Callable[[Array, Array, Array], tuple[Array, Array]],
    priors: Float[Array, "steps dim"] | None = None,
) -> ValueIteration:
    """Fit r + V(s') at each step from the last, and take Q, V = rule(h, φ·w, bonus).

    The ridge pulls w to `priors[h]`, or else to 0.
    """
    scales = jnp.asarray(_per_step("bonus_scale", bonus_scale, log), features.dtype)
    log = log._replace(rewards=jnp.asarray(log.rewards, features.dtype))

    def backup(next_values: Array, h: Array) -> tuple[Array, ValueIteration]:
        s, a, r, s_next, played, goes_on = (jnp.asarray(x)[:, h] for x in log)
        table = features[h] if features.ndim == 4 else features
        phi = jnp.where(played[:, None], _or_nan(table, s, a), 0)
        targets = jnp.where(played, r, 0) + jnp.where(goes_on, _or_nan(next_values, s_next), 0)
        prior = jnp.zeros_like(table[0, 0]) if priors is None else priors[h]
        fit = ridge_regression(phi, targets - dot(phi, prior), ridge)
        weights = prior + fit.weights
        bonus = elliptical_bonus(table, fit.root, scales[h])
        q, values = rule(h, dot(table, weights), bonus)
        return values, ValueIteration(q, weights, bonus)

    return backward(backup, jnp.zeros(features.shape[-3], features.dtype), log.horizon)[1]


def _or_nan(table: Array, *index: Array) -> Array:
    return table.at[index].get(mode="fill", wrap_negative_indices=False)


def read_log(
    states: Rows, actions: Rows, rewards: Rows, next_states: Rows, *, padded: bool = True
) -> Log:
    """Check logged episodes, and find their padding unless there may be none.

    The indices become int32. One that is out of range stays so: it never wraps to a valid one.
    """
    given = {"states": states, "actions": actions, "rewards": rewards, "next_states": next_states}
    arrays, masks = {}, {}
    for name, rows in given.items():
        if isinstance(rows, list | tuple) and len({np.shape(row) for row in rows}) > 1:
            remedy = f". {_HOW_TO_PAD}" * padded
            raise ValueError(f"the episodes in {name} differ in length{remedy}")
        if padded and not is_traced(rows):
            rows = np.ma.array(rows)
            rows, masks[name] = rows.data, np.ma.getmaskarray(rows)
        arrays[name] = _array(name, rows)
    _require_one_shape({name: array.shape for name, array in arrays.items()})
    s, a, s_next = (
        _indices(name, arrays[name], masks.get(name, False), padded)
        for name in ("states", "actions", "next_states")
    )
    played = goes_on = ~masks.get("rewards", np.zeros(s.shape, bool))
    if padded:
        played = played & (s != PADDING) & (a != PADDING)
        goes_on = played & (s_next != PADDING)
    return Log(s, a, arrays["rewards"], s_next, played, goes_on)


def _array(name: str, value: Rows) -> Array | np.ndarray:
    """Return real numbers as an array, which is NumPy's unless they are traced."""
    refuse_masked(name, value)
    array = jnp.asarray(unshared(value)) if is_traced(value) else np.asarray(value).view()
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (bool, jnp.integer, jnp.floating)):
        raise TypeError(f"{name} must hold real numbers, not {value!r:.60}")
    return array


def _require_one_shape(shapes: dict[str, tuple[int, ...]]) -> None:
    s, a = shapes["states"], shapes["actions"]
    if len(s) == 2 and len(set(shapes.values())) == 1:
        return
    remedy = ""
    if len(s) == len(a) == 2 and s == (a[0], a[1] + 1):
        remedy = ". Pass states[:, :-1] as the states, and states[:, 1:] as next_states"
    elif len(s) == 1:
        remedy = ". Use x[None] for one episode, or x[:, None] for episodes of one step"
    found = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    raise ValueError(f"a log's arrays must all have the shape [episodes, H], not {found}{remedy}")


def _indices(
    name: str, array: Array | np.ndarray, masked: ArrayLike, padded: bool
) -> Array | np.ndarray:
    if not jnp.issubdtype(array.dtype, jnp.integer):
        remedy = f". {_HOW_TO_PAD}, and not with NaN" * padded
        raise TypeError(f"{name} must be integers, not {array.dtype}{remedy}")
    xp, limits = namespace(array), np.iinfo(array.dtype)
    # Clipped in its own type, since the cast would turn 2³² into 0 and 2³² − 1 into padding.
    inside = xp.clip(array, max(limits.min, PADDING - 1), min(limits.max, 2**31 - 1))
    return xp.where(masked, PADDING, inside.astype(np.int32))


def _read_features(features: ArrayLike, horizon: int) -> Array:
    if hasattr(features, "task"):
        raise TypeError("features must be an array, not a model: pass mdp.features")
    refuse_masked("features", features)
    table = jnp.asarray(unshared(features))
    if table.ndim < 3 or table.shape[:-3] not in ((), (horizon,)):
        raise ValueError(
            f"features must have shape [S,A,d] or, as the log has {horizon} steps, "
            f"[{horizon},S,A,d], not {list(table.shape)}"
        )
    return table.astype(jnp.result_type(table, float))


def _per_step(name: str, value: ArrayLike, log: Log) -> Array | np.ndarray:
    array = _array(name, value)
    if array.shape not in ((), (1,), (log.horizon,)):
        raise ValueError(f"{name} must be one number or {log.horizon}, not shape {array.shape}")
    return namespace(array).broadcast_to(array, (log.horizon,))


def _read_mask(available: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    mask = np.ones(shape[1:], bool) if available is None else _array("available", available)
    if mask.shape not in (shape, shape[1:]):
        raise ValueError(f"available must have shape {shape[1:]} or {shape}, not {mask.shape}")
    if not is_traced(mask) and (other := (mask != 0) & (mask != 1)).any():
        raise ValueError(
            f"available must hold True or False (or 1 or 0) for each action, not {mask[other][0]:g}"
        )
    return jnp.broadcast_to(mask, shape)
