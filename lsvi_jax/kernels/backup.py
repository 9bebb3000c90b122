"""Backward value iteration (Jin, Yang, Wang and Jordan, 2020, Algorithm 1)."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lsvi_jax.kernels.bonus import elliptical_bonus
from lsvi_jax.kernels.ridge import ridge_regression
from lsvi_jax.primitives.precision import unshared
from lsvi_jax.primitives.products import dot
from lsvi_jax.primitives.replaceable import replaceable

Out = TypeVar("Out")
Values = TypeVar("Values")


def backward(
    backup: Callable[[Values, Array], tuple[Values, Out]], terminal: Values, horizon: int
) -> tuple[Values, Out]:
    """Apply `backup(V_{h+1}, h) -> (V_h, out)` from the last step to the first."""
    return lax.scan(backup, terminal, jnp.arange(horizon, dtype=jnp.int32), reverse=True)


@replaceable
def capped(q: Array, cap: Array) -> Array:
    return jnp.minimum(cap, q)


class ValueIteration(NamedTuple):
    q_values: Float[Array, "steps states actions"]
    weights: Float[Array, "steps dim"]
    bonus: Float[Array, "steps states actions"]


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
    """Return LSVI-UCB's plan from fixed data, in the features' dtype. The default cap is H.

    It is differentiable in the features, the rewards, `ridge`, `cap` and `bonus_scale`, which may
    hold one value for each step. An index that is negative or past the end gives NaN.
    """
    log = read_log(features, states, actions, rewards, next_states)
    limit = jnp.asarray(log.horizon if cap is None else unshared(cap), log.features.dtype)
    return iterate(log, bonus_scale, ridge, lambda h, mean, bonus: capped(mean + bonus, limit))


class Log(NamedTuple):
    """Fixed data, with the features that it is fitted on."""

    features: Float[Array, "*steps states actions dim"]
    states: Int[Array, "episodes steps"]
    actions: Int[Array, "episodes steps"]
    rewards: Float[Array, "episodes steps"]
    next_states: Int[Array, "episodes steps"]
    # Where a step was played, and where the episode went on after it; by default everywhere.
    played: Bool[Array, "episodes steps"] | None = None
    goes_on: Bool[Array, "episodes steps"] | None = None

    @property
    def horizon(self) -> int:
        return self.states.shape[1]


def read_log(*arrays: ArrayLike) -> Log:
    features, s, a, r, s_next = unshared(arrays)
    if hasattr(features, "task"):
        raise TypeError("features must be an array, not a model: pass mdp.features")
    dtype = jnp.result_type(jnp.asarray(features), float)
    tables, r = jnp.asarray(features, dtype), jnp.asarray(r, dtype)
    s, a, s_next = map(jnp.asarray, (s, a, s_next))
    chex.assert_rank([tables, s], [{3, 4}, 2])
    chex.assert_equal_shape([s, a, r, s_next])
    chex.assert_shape(tables, (s.shape[1], ...) if tables.ndim == 4 else (...,))
    return Log(tables, s, a, r, s_next)


def iterate(
    log: Log, bonus_scale: ArrayLike, ridge: ArrayLike, rule: Callable[[Array, Array, Array], Array]
) -> ValueIteration:
    """Fit r + V(s') at each step from the last, and take Q = rule(h, φ·w, bonus)."""
    tables = log.features
    scales = jnp.broadcast_to(jnp.asarray(unshared(bonus_scale), tables.dtype), (log.horizon,))

    def backup(next_values: Array, h: Array) -> tuple[Array, ValueIteration]:
        table = tables[h] if tables.ndim == 4 else tables
        phi, r = _or_nan(table, log.states[:, h], log.actions[:, h]), log.rewards[:, h]
        later = _or_nan(next_values, log.next_states[:, h])
        if log.played is not None and log.goes_on is not None:
            phi, r = jnp.where(log.played[:, h, None], phi, 0), jnp.where(log.played[:, h], r, 0)
            later = jnp.where(log.goes_on[:, h], later, 0)
        fit = ridge_regression(phi, r + later, ridge)
        bonus = elliptical_bonus(table, fit.root, scales[h])
        q = rule(h, dot(table, fit.weights), bonus)
        return q.max(axis=1), ValueIteration(q, fit.weights, bonus)

    return backward(backup, jnp.zeros(tables.shape[-3], tables.dtype), log.horizon)[1]


def _or_nan(table: Array, *index: Array) -> Array:
    return table.at[index].get(mode="fill", wrap_negative_indices=False)
