"""A run's derivative at its key: the states and actions drawn stay fixed, and all else moves.

Reverse mode cannot go through `Loop.advance`, whose loops have traced lengths. So the same rounds
are played again in scans. The functions need float64 enabled.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from lsvi_jax.backends.internals import traced
from lsvi_jax.blocks.regression import Points
from lsvi_jax.kernels.policy import backward
from lsvi_jax.kernels.ridge import safe_sqrt
from lsvi_jax.primitives.indexing import take, when
from lsvi_jax.primitives.products import FeatureTable
from lsvi_jax.primitives.replaceable import as_written, replaced
from lsvi_jax.runs.footprint import Footprint
from lsvi_jax.runs.interaction import Records, Run
from lsvi_jax.runs.loop import Loop, observed, opened, rules_of

Total = Callable[..., Array]  # (the arrays that move, any others) -> a `weighted_sum`
Carry = tuple[PyTree, Array, Array]  # a run's state, the records so far, and their weighted sum


def _exact_columns(table: FeatureTable) -> Float[Array, "steps dim pairs"]:
    """A variance's slope is a difference of terms of size 1/ridge, which float32 would lose."""
    columns = lax.collapse(table.rows, 1, 3).mT
    return jnp.pad(columns, ((0, 0), (0, 0), (0, table.columns.shape[2] - columns.shape[2])))


def _backward(backup: Callable[..., PyTree], terminal: PyTree, horizon: int) -> PyTree:
    """Computing a step again is quicker than storing its slices of the tables."""
    return as_written(backward)(jax.checkpoint(backup, prevent_cse=False), terminal, horizon)


_DIFFERENTIABLE = {
    backward: _backward,
    when: lambda condition, change, value: lax.cond(condition, change, lambda x: x, value),
    Points.width: lambda points: safe_sqrt(points.variance()),
    FeatureTable.exact_columns: _exact_columns,
}


def _block_length(episodes: int) -> int:
    return math.isqrt(episodes - 1) + 1


def bytes_held(size: Footprint) -> int:
    """Estimate a run's memory: a state for each block, and all that one block has computed."""
    return _block_length(size.loop.episodes) * 8 * (size.state + size.plan) + 4 * size.env


def weighted_sum(loop: Loop, run: Run, recorded: np.ndarray, weights: Records) -> Float[Array, ""]:
    """Return Σ weights·records, over the names in `weights` and the `recorded` episodes."""
    rules, length = rules_of(run), _block_length(loop.episodes)
    numbers = np.arange(-(-loop.episodes % length), loop.episodes, dtype=np.int32)
    inputs = opened(run, loop.one_block)

    def one_round(carry: Carry, number: Array) -> tuple[Carry, None]:
        # The first block is filled up with trials of round 0, which leave no trace.
        k, (before, row, total) = jnp.maximum(number, 0), carry
        state, played = rules.play(inputs, before, k)

        def note(total: Array) -> Array:
            found = rules.of_state(inputs, state, k + 1, loop.keep)
            found = found | observed(inputs, state, played)
            for name, rows in weights.items():
                weight = take(rows, row).astype(total.dtype)
                total += jnp.sum(weight * jnp.where(weight == 0, 0, found[name]))
            return total

        due = take(jnp.asarray(recorded), row) == number + 1
        kept = jax.tree.map(functools.partial(lax.select, number < 0), before, state)
        return (kept if numbers[0] < 0 else state, row + due, when(due, note, total)), None

    def one_block(carry: Carry, numbers: Array) -> tuple[Carry, None]:
        return lax.scan(one_round, carry, numbers)

    with replaced(_DIFFERENTIABLE):
        first = loop._restored(inputs, loop.start(run)), jnp.int32(0), jnp.float64(0)
        blocks = numbers.reshape(-1, length)
        return lax.scan(jax.checkpoint(one_block, prevent_cse=False), first, blocks)[0][2]


def slopes(total: Total, point: list[Array], *others: PyTree) -> list[Array]:
    """Return the gradient of a `weighted_sum`, which is NaN if its run has failed."""
    value, found = jax.value_and_grad(total)(point, *others)
    return [jnp.where(jnp.isnan(value), jnp.nan, x) for x in found]


def moves_with(total: Total, point: list[jax.ShapeDtypeStruct], *others: PyTree) -> list[bool]:
    """Say of each array in `point` whether operations that have a slope lead from it to `total`."""

    def slope(steps: list[Array], point: list[Array], *others: PyTree) -> Array:
        return jax.jvp(lambda x: total(x, *others), (point,), (steps,))[1]

    return traced(slope, (point, point, *others)).reads[: len(point)]
