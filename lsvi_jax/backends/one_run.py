"""Forms for a CPU that works on one run at a time: step by step, in place, with data in cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from lsvi_jax.backends.products import UNROLL, add_up, rows_of, total, vecmat
from lsvi_jax.backends.xla import fusion_barrier
from lsvi_jax.kernels.policy import WORD, GreedyPolicy, Policy
from lsvi_jax.kernels.ridge import FREE, add_outer, values_at
from lsvi_jax.models import loop
from lsvi_jax.models.loop import FactoredDynamics, LoopTables
from lsvi_jax.primitives import products
from lsvi_jax.primitives.indexing import add, gather, put, take
from lsvi_jax.primitives.replaceable import as_written

_UNROLLED_TERMS = 64


def add_each(table: Array, values: Array, *index: Array | None) -> Array:
    def one(h: Array, table: Array) -> Array:
        return add(table, take(values, h), h, *(i if i is None else take(i, h) for i in index))

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(values)), one, table)


def expected(weights: Array, successors: Array | None, step: Array, values: Array) -> Array:
    """Among few states, comparing whole vectors is quicker than looking each successor up."""
    if successors is None or len(values) > UNROLL:
        return as_written(products.expected)(weights, successors, step, values)
    listed, (reached, *others) = take(successors, step).ravel(), rows_of(fusion_barrier(values))
    for state, value in enumerate(others, 1):
        reached = jnp.where(listed == state, value, reached)
    terms = fusion_barrier(take(weights, step).ravel().astype(values.dtype) * reached)
    return total(terms.reshape(weights.shape[1:]))


def arrived_sums(values: Array, sums: Array, arrivals: Array, h: Array) -> Array:
    """Read only the blocks of rows that are in use."""
    values, last = fusion_barrier(values), arrivals.shape[1] - UNROLL

    def one_block(b: Array, sofar: Array) -> Array:
        start = jnp.minimum(b * UNROLL, last)  # so the last block may overlap the one before
        listed = take(arrivals, h)
        states = lax.dynamic_slice_in_dim(listed, start, UNROLL, allow_negative_indices=False)
        unread = start + jnp.arange(UNROLL, dtype=jnp.int32) >= b * UNROLL
        weights = fusion_barrier(jnp.where(unread, values_at(states, values), 0))
        return sofar + add_up([weights[i] * take(sums, h, start + i) for i in range(UNROLL)])

    blocks = (take(arrivals, h)[::UNROLL] != FREE).sum(dtype=jnp.int32)
    zeros = jnp.zeros(sums.shape[2], sums.dtype)
    return lax.fori_loop(jnp.int32(0), products.most_of_any_run(blocks), one_block, zeros)


def inverse_roots(grams: Array) -> Array:
    """By elimination on [Σ | I], since a native loop cannot call LAPACK."""
    dim = grams.shape[1]

    def eliminate(j: Array, rows: Array) -> Array:
        pivot = fusion_barrier(take(rows, None, j) * lax.rsqrt(take(rows, None, j, j))[:, None])
        below = fusion_barrier(jnp.where(jnp.arange(dim) > j, -pivot[:, :dim], 0))
        return put(fusion_barrier(add_outer(rows, below, pivot)), pivot, None, j)

    identity = jnp.broadcast_to(jnp.eye(dim, dtype=grams.dtype), grams.shape)
    return lax.fori_loop(0, dim, eliminate, jnp.concatenate([grams, identity], 2))[..., dim:]


def table_variances(root: Array, columns: Array) -> Array:
    dim, root, zeros = len(root), root.astype(columns.dtype), jnp.zeros_like(columns[0])
    together = min(dim, _UNROLLED_TERMS // dim)  # rows that share one reading of the features

    def add_row(sofar: Array, row: Array) -> tuple[Array, None]:
        return sofar + vecmat(row, columns) ** 2, None

    def add_rows(sofar: Array, rows: Array) -> tuple[Array, None]:
        for row in rows:
            sofar += functools.reduce(lax.add, map(lax.mul, row, columns)) ** 2
        return sofar, None

    if together < 2:
        return lax.scan(add_row, zeros, root)[0]
    groups = jnp.pad(root, ((0, -dim % together), (0, 0))).reshape(-1, together, dim)
    return lax.scan(add_rows, zeros, fusion_barrier(groups))[0]


def _goes_forward(world: LoopTables, policy: Policy) -> bool:
    """Going forward takes a turn for each action that ties, which pays only in a large table."""
    if not isinstance(world.dynamics, FactoredDynamics):
        return False
    features = world.dynamics.hidden or world.task.features
    return (
        isinstance(policy, GreedyPolicy)
        and policy.epsilon is None
        and features is not None
        and 3 < world.task.actions <= WORD
        and features.rows.size // len(features.rows) >= 4096
    )


def episode_regret(world: LoopTables, policy: Policy, *, tiled: bool = False) -> Array:
    """Follow the distribution of states forward, which reads only the best actions' features.

    If `tiled`, under vmap, the runs read theirs in turn. That beats a matrix product over all
    actions where actions and features are many.
    """
    if not _goes_forward(world, policy) or (tiled and world.task.actions * world.task.dim < 256):
        return as_written(loop.episode_regret)(world, policy)
    dynamics, task = world.dynamics, world.task
    assert isinstance(dynamics, FactoredDynamics)
    features = dynamics.hidden or task.features
    assert isinstance(policy, GreedyPolicy)
    assert features is not None

    def mean_feature(rows: Array, h: Array, best: Array, share: Array) -> Array:
        # Unsigned indices need one test of their range and not two.
        states = jnp.arange(len(best), dtype=jnp.uint32)
        size = task.actions * len(states)

        def one_action(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """Take one of each state's best actions. Without ties, once is enough."""
            left, sofar = carry
            actions = fusion_barrier(31 - lax.clz(left | 1))
            pairs = actions * len(states) + states
            pairs += 0 if len(rows) == size else h.astype(pairs.dtype) * size
            sofar += vecmat(jnp.where(left != 0, share, 0), gather(rows, fusion_barrier(pairs)))
            return left & ~(jnp.uint32(1) << actions), sofar

        return lax.while_loop(lambda c: c[0].any(), one_action, (best, jnp.zeros_like(rows[0])))[1]

    mean_of = jax.custom_batching.sequential_vmap(mean_feature) if tiled else mean_feature
    rows = features.rounded_rows.reshape(-1, features.rows.shape[-1])

    def step(h: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        occupancy, loss = carry
        best = take(policy.best, h)
        share = occupancy / lax.population_count(best).astype(jnp.int32).astype(occupancy.dtype)
        gaps = [
            jnp.where(best & np.uint32(1 << a) != 0, take(world.gaps, h, a), 0)
            for a in range(task.actions)
        ]
        occupancy = products.project(mean_of(rows, h, best, share), dynamics.by_feature, h)
        return occupancy, loss + share * add_up(gaps)

    first = world.initial, jnp.zeros_like(world.initial)
    return lax.fori_loop(jnp.int32(0), jnp.int32(task.horizon), step, first)[1].sum()
