"""Forms for a CPU's tile of runs under vmap, which share matrix products with the features."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from lsvi_jax.backends import one_run
from lsvi_jax.backends.xla import fusion_barrier
from lsvi_jax.kernels.policy import Policy
from lsvi_jax.models import loop
from lsvi_jax.models.loop import LoopTables
from lsvi_jax.primitives.feature_table import FeatureTable
from lsvi_jax.primitives.indexing import add, take
from lsvi_jax.primitives.products import dot, project
from lsvi_jax.primitives.replaceable import as_written


def shrink_variances(table: Array, gains: Array, features: FeatureTable) -> Array:
    columns = fusion_barrier(features.exact_columns())
    if len(columns) == 1 and len(table) == len(gains):
        return _by_block(features.block)(table, gains, columns[0])

    def one_step(h: Array, table: Array) -> Array:
        return add(table, -(project(take(gains, h), columns, h) ** 2), h)

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(gains)), one_step, table)


def _by_block(size: int) -> Any:
    """Each block of features serves every step of every run while it is in cache."""

    def shrink(table: Array, gains: Array, columns: Array) -> Array:
        def one_block(b: Array, table: Array) -> Array:
            at = {"start_index": b * size, "axis": 1, "allow_negative_indices": False}
            block = functools.partial(lax.dynamic_slice_in_dim, slice_size=size, **at)
            shrunk = block(table) - dot(gains, block(columns)) ** 2
            return lax.dynamic_update_slice_in_dim(table, shrunk, **at)

        return lax.fori_loop(jnp.int32(0), jnp.int32(table.shape[1] // size), one_block, table)

    def over_runs(runs: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        table, gains, columns = arrays
        if list(batched) != [True, True, False]:
            return jax.vmap(shrink, [0 if x else None for x in batched])(*arrays), True
        # More runs are only more rows. vmap itself would turn the update into a scatter.
        rows, gains = (x.reshape(-1, x.shape[2]) for x in (table, gains))
        return shrink(rows, gains, columns).reshape(table.shape), True

    function = jax.custom_batching.custom_vmap(shrink)
    function.def_vmap(over_runs)
    return function


def episode_regret(world: LoopTables, policy: Policy) -> Array:
    """Scoring one run after another beats a matrix product only with many actions and features."""
    if world.task.actions * world.task.dim < 256 or not one_run.goes_forward(world, policy):
        return as_written(loop.episode_regret)(world, policy)
    return jax.custom_batching.sequential_vmap(one_run.episode_regret)(world, policy)
