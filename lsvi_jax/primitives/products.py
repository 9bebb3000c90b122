"""Products and reductions. `index` picks one matrix from a stack, as in `take`."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lsvi_jax.primitives.indexing import gather, take
from lsvi_jax.primitives.replaceable import replaceable


def dot(left: Any, right: Any) -> Array:
    """Return the matrix product, never in TF32."""
    return jnp.matmul(left, right, precision="highest")


@replaceable
def vecmat(weights: Array, rows: Array, *index: Any) -> Array:
    """Return Σ_i weights[i]·rows[*index, i] in the weights' dtype, for rows of the run's own."""
    matrix = take(rows, *index).astype(weights.dtype)
    return jnp.tensordot(weights, matrix, 1, precision="highest")


def grouped_sums(sums: Array, weights: Array, rows: Array, groups: Array) -> Array:
    """Return `sums` with weights[i]·rows[i] added to its row groups[i], for every i."""

    def in_turn() -> Array:
        terms = weights[:, None] * rows
        return sums.at[groups].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)

    def as_product() -> Array:
        members = groups == jnp.arange(len(sums), dtype=groups.dtype)[:, None]
        return sums + dot(jnp.where(members, weights, 0), rows.astype(sums.dtype))

    # A GPU's scatter adds in no fixed order, so a run would not repeat bit for bit.
    return jax.lax.platform_dependent(cpu=in_turn, default=as_product)


@replaceable
def project(weights: Array, rows: Array, *index: Any) -> Array:
    """Return the same as `vecmat` in the rows' dtype, for rows of the model, which runs share."""
    return dot(weights.astype(rows.dtype), take(rows, *index))


@replaceable
def project_once(weights: Array, rows: Array, *index: Any) -> Array:
    """Return the same as `project`, for a result that one elementwise formula reads."""
    return project(weights, rows, *index)


@replaceable
def narrow(x: Array) -> Array:
    return x.astype(jnp.float32)


@replaceable
def matvec(matrices: Array, vector: Array, *index: Any) -> Array:
    """Return matrices[index]·vector."""
    return dot(take(matrices, *index), vector.astype(matrices.dtype))


@replaceable
def inner(left: Array, right: Array) -> Array:
    return dot(left, right)


@replaceable
def largest(x: Array) -> Array:
    """Return the maximum over the first axis. A NaN wins."""
    return x.max(axis=0)


@replaceable
def total(x: Array) -> Array:
    """Return the sum over the first axis."""
    return x.sum(axis=0, dtype=x.dtype)


@replaceable
def expected(weights: Array, successors: Array | None, step: Array, values: Array) -> Array:
    """Return Σ_b weights[step, b]·values[successors[step, b]]; with none, slot b is state b."""
    if successors is None:
        return vecmat(values, weights, step)
    return total(take(weights, step).astype(values.dtype) * gather(values, take(successors, step)))


@jax.custom_batching.custom_vmap
def most_of_any_run(count: Array) -> Array:
    """Return `count` or, under vmap, the largest run's: a loop of that length is one for all."""
    return count


@most_of_any_run.def_vmap
def _(size: int, batched: list[bool], counts: Array) -> tuple[Array, bool]:
    return most_of_any_run(counts.max()), False
