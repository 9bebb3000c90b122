"""Forms for a CPU that works on one run at a time: step by step, in place, with data in cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from lsvi_jax.backends.products import combine, inner, matvec
from lsvi_jax.backends.xla import stored
from lsvi_jax.kernels.policy import WORD, GreedyPolicy, Policy
from lsvi_jax.kernels.ridge import RootUpdate
from lsvi_jax.primitives.feature_table import FeatureTable
from lsvi_jax.primitives.indexing import add, gather, put, take
from lsvi_jax.primitives.replaceable import as_written
from lsvi_jax.worlds import regret
from lsvi_jax.worlds.finite import FactoredDynamics, FiniteWorld

_UNROLLED_TERMS = 64


def _steps(count: int) -> Array:
    return jnp.arange(count, dtype=jnp.int32)


def take_each(table: Array, *index: Array | None) -> Array:
    count = next(len(i) for i in index if i is not None)
    return jax.vmap(lambda h, index: take(table, h, *index))(_steps(count), index)


def add_each(table: Array, values: Array, *index: Array | None) -> Array:
    def one(h: Array, table: Array) -> Array:
        return add(table, take(values, h), h, *(i if i is None else take(i, h) for i in index))

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(values)), one, table)


def _vectorised(x: Array) -> Array:
    """Return `x`, by enough work that LLVM vectorises a short row's loop and does not unroll it."""
    return jnp.clip(x, -1e300, 1e300)


def add_outer(matrices: Array, left: Array, right: Array) -> Array:
    return stored(_vectorised(matrices + left[:, :, None] * right[:, None]))


def update_roots(roots: Array, phi: Array) -> RootUpdate:
    def one(roots: Array, h: Array) -> tuple[Array, tuple[Array, Array]]:
        whitened = matvec(roots, take(phi, h), h)
        leverage = inner(whitened, whitened)
        length = jnp.sqrt(1 + leverage)
        shrink, step = stored((1 / length, 1 / (1 + length)))
        gain = combine(whitened * shrink, roots, h)
        root = stored(_vectorised(take(roots, h) - jnp.outer(whitened * step, gain)))
        return put(roots, _vectorised(root), h), (gain, leverage)

    roots, (gains, leverages) = lax.scan(one, roots, _steps(len(phi)))
    return RootUpdate(roots, gains, leverages)


def inverse_roots(grams: Array) -> Array:
    """By elimination on [Σ | I], since a native loop cannot call LAPACK."""
    dim = grams.shape[1]

    def eliminate(j: Array, rows: Array) -> Array:
        pivot = stored(take(rows, None, j) * lax.rsqrt(take(rows, None, j, j))[:, None])
        below = stored(jnp.where(jnp.arange(dim) > j, -pivot[:, :dim], 0))
        return put(add_outer(rows, below, pivot), pivot, None, j)

    identity = jnp.broadcast_to(jnp.eye(dim, dtype=grams.dtype), grams.shape)
    return lax.fori_loop(0, dim, eliminate, jnp.concatenate([grams, identity], 2))[..., dim:]


def shrink_variances(table: Array, gains: Array, features: FeatureTable) -> Array:
    """Each block of features serves every step while it is in cache."""
    blocks = features.blocks

    def one_block(b: Array, table: Array) -> Array:
        def one_step(h: Array, table: Array) -> Array:
            return add(table, -(combine(take(gains, h), blocks, h, b) ** 2), h, b)

        return lax.fori_loop(0, len(gains), one_step, table)

    by_block = table.reshape(len(table), blocks.shape[1], -1)
    return lax.fori_loop(0, blocks.shape[1], one_block, by_block).reshape(table.shape)


def table_variances(root: Array, columns: Array) -> Array:
    dim, root, zeros = len(root), root.astype(columns.dtype), jnp.zeros_like(columns[0])
    together = min(dim, _UNROLLED_TERMS // dim)  # rows that share one reading of the features
    if together < 2:
        return lax.scan(lambda sofar, row: (sofar + combine(row, columns) ** 2, None), zeros, root)[
            0
        ]

    def add_rows(sofar: Array, rows: Array) -> tuple[Array, None]:
        for row in rows:
            sofar += functools.reduce(lax.add, map(lax.mul, row, columns)) ** 2
        return sofar, None

    groups = stored(jnp.pad(root, ((0, -dim % together), (0, 0))).reshape(-1, together, dim))
    return lax.scan(add_rows, zeros, groups)[0]


def episode_regret(world: FiniteWorld, policy: Policy) -> Array:
    """Follow the distribution of states forward, which reads only the best actions' features."""
    dynamics, features, task = world.dynamics, world.task.features, world.task
    # It takes a turn for each action that ties, which pays only in a large table.
    if not (
        isinstance(dynamics, FactoredDynamics)
        and isinstance(policy, GreedyPolicy)
        and policy.epsilon is None
        and features is not None
        and 3 < task.actions <= WORD
        and features.rows.size // len(features.rows) >= 4096
    ):
        return as_written(regret.episode_regret)(world, policy)
    states, rows = _steps(len(world.initial)), features.rows.reshape(-1, task.dim)
    size = task.actions * len(states)

    def step(h: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        occupancy, loss = carry
        best = take(policy.best, h)
        share = occupancy / lax.population_count(best).astype(jnp.int32).astype(occupancy.dtype)

        def one_action(carry: Any) -> Any:
            """Take one of each state's best actions. Without ties, once is enough."""
            left, mean_feature, loss = carry
            actions = stored(31 - lax.clz(left | 1))
            weights, pairs = (
                jnp.where(left != 0, share, 0),
                actions.astype(jnp.int32) * len(states) + states,
            )
            chosen = gather(rows, pairs if len(rows) == size else h * size + pairs)
            mean_feature += combine(weights.astype(rows.dtype), chosen)
            gaps = gather(world.gaps.ravel(), h * size + pairs)
            return left & ~(jnp.uint32(1) << actions), mean_feature, loss + weights * gaps

        first = best, jnp.zeros_like(rows[0]), loss
        _, mean_feature, loss = lax.while_loop(lambda c: c[0].any(), one_action, first)
        return combine(mean_feature.astype(jnp.float32), dynamics.by_feature, h), loss

    first = world.initial, jnp.zeros_like(world.initial)
    return lax.fori_loop(jnp.int32(0), jnp.int32(task.horizon), step, first)[1].sum()
