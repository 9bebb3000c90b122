"""Backward value iteration (Jin, Yang, Wang and Jordan, 2020, Algorithm 1)."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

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
    features, rewards, bonus_scale, cap = unshared((features, rewards, bonus_scale, cap))
    dtype = jnp.result_type(jnp.asarray(features), float)
    tables, r = jnp.asarray(features, dtype), jnp.asarray(rewards, dtype)
    s, a, s_next = map(jnp.asarray, unshared((states, actions, next_states)))
    chex.assert_rank([tables, s], [{3, 4}, 2])
    chex.assert_equal_shape([s, a, r, s_next])
    horizon = s.shape[1]
    chex.assert_shape(tables, (horizon, ...) if tables.ndim == 4 else (...,))
    scales = jnp.broadcast_to(jnp.asarray(bonus_scale, dtype), (horizon,))
    limit = jnp.asarray(horizon if cap is None else cap, dtype)

    def backup(next_values: Array, h: Array) -> tuple[Array, ValueIteration]:
        table = tables[h] if tables.ndim == 4 else tables
        targets = r[:, h] + _or_nan(next_values, s_next[:, h])
        fit = ridge_regression(_or_nan(table, s[:, h], a[:, h]), targets, ridge)
        bonus = elliptical_bonus(table, fit.root, scales[h])
        q = capped(dot(table, fit.weights) + bonus, limit)
        return q.max(axis=1), ValueIteration(q, fit.weights, bonus)

    return backward(backup, jnp.zeros(tables.shape[-3], dtype), horizon)[1]


def _or_nan(table: Array, *index: Array) -> Array:
    return table.at[index].get(mode="fill", wrap_negative_indices=False)
