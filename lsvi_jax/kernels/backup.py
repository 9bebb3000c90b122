"""Backward value iteration (Jin, Yang, Wang and Jordan, 2020, Algorithm 1)."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from lsvi_jax.kernels.bonus import elliptical_bonus
from lsvi_jax.kernels.compilation import unshared
from lsvi_jax.kernels.products import dot
from lsvi_jax.kernels.ridge import ridge_regression

Out = TypeVar("Out")


def backward_pass(
    backup: Callable[[Array, Array], tuple[Array, Out]], terminal: Array, horizon: int
) -> tuple[Array, Out]:
    """Apply `backup(V_{h+1}, h) -> (V_h, out)` from the last step to the first."""
    return lax.scan(backup, terminal, jnp.arange(horizon, dtype=jnp.int32), reverse=True)


class ValueIteration(NamedTuple):
    q_values: Float[Array, "steps states actions"]
    weights: Float[Array, "steps dim"]
    bonus: Float[Array, "steps states actions"]


def backward_value_iteration(
    features: Float[ArrayLike, "states actions dim"],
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
    hold one value for each step. An index past the end of `features` gives NaN.
    """
    features, rewards, bonus_scale, cap = unshared((features, rewards, bonus_scale, cap))
    dtype = jnp.result_type(jnp.asarray(features), float)
    table, r = jnp.asarray(features, dtype), jnp.asarray(rewards, dtype)
    s, a, s_next = map(jnp.asarray, unshared((states, actions, next_states)))
    chex.assert_rank([table, s], [3, 2])
    chex.assert_equal_shape([s, a, r, s_next])
    horizon = s.shape[1]
    scales = jnp.broadcast_to(jnp.asarray(bonus_scale, dtype), (horizon,))
    limit = jnp.asarray(horizon if cap is None else cap, dtype)

    def backup(next_values: Array, h: Array) -> tuple[Array, ValueIteration]:
        targets = r[:, h] + next_values.at[s_next[:, h]].get(mode="fill")
        fit = ridge_regression(table.at[s[:, h], a[:, h]].get(mode="fill"), targets, ridge)
        bonus = elliptical_bonus(table, fit.root, scales[h])
        q = jnp.minimum(limit, dot(table, fit.weights) + bonus)
        return q.max(axis=1), ValueIteration(q, fit.weights, bonus)

    return backward_pass(backup, jnp.zeros(len(table), dtype), horizon)[1]
