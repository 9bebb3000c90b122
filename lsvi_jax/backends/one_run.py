"""Forms for a CPU that works on one run at a time: step by step, in place, with data in cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from lsvi_jax.backends import products as cpu_products
from lsvi_jax.backends.products import UNROLL, add_up, rows_of, total, vecmat
from lsvi_jax.backends.xla import fusion_barrier
from lsvi_jax.kernels.policy import WORD, GreedyPolicy, Policy, as_word
from lsvi_jax.kernels.ridge import FREE, add_outer, values_at
from lsvi_jax.models import loop
from lsvi_jax.models.loop import FactoredDynamics, LoopTables
from lsvi_jax.primitives import products
from lsvi_jax.primitives.indexing import add, gather, put, take
from lsvi_jax.primitives.products import FeatureTable
from lsvi_jax.primitives.replaceable import as_written

_UNROLLED_TERMS, _LONG_ROW = 64, 48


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


def predict(features: FeatureTable, weights: Array, h: Array) -> Array:
    """Each action reads only its own coordinates, if it has such."""
    if (own := features.own) is None:
        return cpu_products.predict(features, weights, h)
    weights, states = gather(weights.astype(jnp.float32), own.coordinates), own.columns.shape[3]

    def one_action(a: Array, pairs: Array) -> Array:
        row = vecmat(take(weights, a), own.rounded, h, a)
        return lax.dynamic_update_slice(pairs, row, [a * states], allow_negative_indices=False)

    zeros = jnp.zeros_like(features.columns[0, 0])
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(weights)), one_action, zeros)


def shrink_variances(table: Array, gains: Array, features: FeatureTable) -> Array:
    """Where actions share no coordinate, a gain is zero outside those of the action played."""
    if (own := features.own) is None:
        return cpu_products.shrink_variances(table, gains, features, in_blocks=True)
    parts, states = jax.vmap(gather, (0, None))(gains, own.coordinates), own.columns.shape[3]
    played = lax.argmax(abs(parts).sum(axis=2), 1, jnp.int32)

    def one_step(h: Array, table: Array) -> Array:
        drops = vecmat(take(parts, h, a := take(played, h)), own.columns, h, a)[None] ** 2
        at = {"start_indices": (h, a * states), "allow_negative_indices": False}
        old = lax.dynamic_slice(table, slice_sizes=drops.shape, **at)
        return lax.dynamic_update_slice(table, old - drops, **at)

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(gains)), one_step, table)


def arrived_sums(
    values: Array, sums: Array, arrivals: Array, h: Array, *, streamed: bool = False
) -> Array:
    """Read only the blocks of rows that are in use. If `streamed`, do so in memory's order."""
    values, last, dim = fusion_barrier(values), arrivals.shape[1] - UNROLL, sums.shape[2]

    def one_block(b: Array, sofar: Array) -> Array:
        start = jnp.minimum(b * UNROLL, last)  # so the last block may overlap the one before
        listed = take(arrivals, h)
        states = lax.dynamic_slice_in_dim(listed, start, UNROLL, allow_negative_indices=False)
        unread = start + jnp.arange(UNROLL, dtype=jnp.int32) >= b * UNROLL
        weights = fusion_barrier(jnp.where(unread, values_at(states, values), 0))
        if not streamed:
            return sofar + add_up([weights[i] * take(sums, h, start + i) for i in range(UNROLL)])
        corner = jnp.int32(h), start, jnp.int32(0)
        rows = lax.dynamic_slice(sums, corner, (1, UNROLL, dim), allow_negative_indices=False)
        return sofar + weights[:, None] * rows[0]

    blocks = (take(arrivals, h)[::UNROLL] != FREE).sum(dtype=jnp.int32)
    zeros = jnp.zeros((UNROLL, dim) if streamed else dim, sums.dtype)
    found = lax.fori_loop(jnp.int32(0), products.most_of_any_run(blocks), one_block, zeros)
    return total(found) if streamed else found


@jax.custom_batching.custom_vmap
def arrived_sums_in_turn(values: Array, sums: Array, arrivals: Array, h: Array) -> Array:
    """A tile's long rows come from main memory, which is quickest if read a run at a time."""
    return arrived_sums(values, sums, arrivals, h)


@arrived_sums_in_turn.def_vmap
def _(runs: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
    values, sums, arrivals, h = arrays
    if list(batched) != [True, True, True, False] or sums.shape[-1] < _LONG_ROW:
        return jax.vmap(arrived_sums, [0 if x else None for x in batched])(*arrays), True
    # More runs are only more steps.
    steps = jnp.arange(runs, dtype=jnp.int32) * sums.shape[1] + h.clip(0, sums.shape[1] - 1)
    sums, arrivals = (lax.collapse(x, 0, 2) for x in (sums, arrivals))
    one = functools.partial(arrived_sums, streamed=True)
    return lax.map(lambda x: one(x[0], sums, arrivals, x[1]), (values, steps)), True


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


def _forward_rows(world: LoopTables, tiled: bool) -> Array | None:
    """Return φ or P for each pair. Each tie takes a turn, so this pays only in a large table."""
    dynamics, actions = world.dynamics, world.task.actions
    if not isinstance(dynamics, FactoredDynamics):
        return dynamics.rows
    features = dynamics.hidden or world.task.features
    assert features is not None
    rows = features.rounded_rows
    # Under vmap the runs read their rows in turn, which has to beat one matrix product.
    large = rows[0].size >= 4096 and (not tiled or actions * rows.shape[-1] >= 256)
    return rows if large and 3 < actions <= WORD else None


def _mean_feature(rows: Array, h: Array, best: Array, share: Array) -> Array:
    """Return Σ_s share[s]·Σ_{a in best[s]} rows[h, a, s], for all the states at once."""
    # Unsigned indices need one test of their range and not two.
    states, (steps, actions, _, dim) = jnp.arange(len(best), dtype=jnp.uint32), rows.shape

    def one_action(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Take one of each state's best actions. Without ties, once is enough."""
        left, sofar = carry
        last = fusion_barrier(31 - lax.clz(left | 1))
        pairs = last * len(states) + states
        pairs += 0 if steps == 1 else h.astype(pairs.dtype) * actions * len(states)
        chosen = gather(rows.reshape(-1, dim), fusion_barrier(pairs))
        sofar += vecmat(jnp.where(left != 0, share, 0), chosen)
        return left & ~(jnp.uint32(1) << last), sofar

    return lax.while_loop(lambda c: c[0].any(), one_action, (best, jnp.zeros(dim, rows.dtype)))[1]


def _mean_move(rows: Array, h: Array, best: Array, share: Array, first: int) -> Array:
    """Return the same a state at a time, which skips the long rows of those not reached.

    Bit a of `best` stands for action `first` + a.
    """
    best = fusion_barrier(jnp.where(share != 0, best, 0))

    def one_state(s: Array, sofar: Array) -> Array:
        def one_action(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            last = 31 - lax.clz(carry[0])
            row = take(rows, h, first + last.astype(jnp.int32), s)
            return carry[0] ^ (jnp.uint32(1) << last), carry[1] + take(share, s) * row

        return lax.while_loop(lambda c: c[0] != 0, one_action, (take(best, s), sofar))[1]

    zeros = jnp.zeros(rows.shape[-1], rows.dtype)
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(best)), one_state, zeros)[: len(best)]


def episode_regret(world: LoopTables, policy: Policy, *, tiled: bool = False) -> Array:
    """Follow the distribution of states forward, which reads only the best actions' rows."""
    rows, dynamics, task = _forward_rows(world, tiled), world.dynamics, world.task
    if rows is None or not isinstance(policy, GreedyPolicy) or policy.epsilon is not None:
        return as_written(loop.episode_regret)(world, policy)

    def moved(rows: Array, h: Array, words: list[Array], share: Array) -> Array:
        if isinstance(dynamics, FactoredDynamics):
            return _mean_feature(rows, h, words[0], share)
        return add_up([_mean_move(rows, h, x, share, i * WORD) for i, x in enumerate(words)])

    mean = jax.custom_batching.sequential_vmap(moved) if tiled else moved

    def step(h: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (occupancy, loss), best = carry, take(policy.best, h)
        words = [best]
        if task.actions > WORD:
            words = fusion_barrier([as_word(best[a : a + WORD]) for a in range(0, len(best), WORD)])
        ties = add_up(list(map(lax.population_count, words))).astype(jnp.int32)
        chosen = [words[a // WORD] & np.uint32(1 << a % WORD) != 0 for a in range(task.actions)]
        share = occupancy / ties.astype(occupancy.dtype)
        gaps = [jnp.where(x, take(world.gaps, h, a), 0) for a, x in enumerate(chosen)]
        occupancy = mean(rows, h, words, share)
        if isinstance(dynamics, FactoredDynamics):
            occupancy = products.project(occupancy, dynamics.by_feature, h)
        return occupancy, loss + share * add_up(gaps)

    first = world.initial, jnp.zeros_like(world.initial)
    return lax.fori_loop(jnp.int32(0), jnp.int32(task.horizon), step, first)[1].sum()
