"""Forms for runs that lie side by side: all steps at once, and masks in the place of indices."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from lsvi_jax.backends import choices
from lsvi_jax.backends.products import UNROLL, add_up, rows_of
from lsvi_jax.backends.xla import after, fusion_barrier
from lsvi_jax.kernels import sampling
from lsvi_jax.kernels.ridge import RootUpdate, add_outer
from lsvi_jax.primitives import indexing, products
from lsvi_jax.primitives.feature_table import FeatureTable
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.products import dot, project
from lsvi_jax.primitives.replaceable import as_written

_FEW = 8  # up to this many outcomes are quicker to compare than to search
_MASKED = 64  # a step's table this small is quicker to pass over than to index run by run


def _positions(table: Array, index: tuple[Array | None, ...]) -> Array:
    """Return where `take_each` reads in the flattened table."""
    count = next(len(i) for i in index if i is not None)
    axes = [jnp.arange(count, dtype=jnp.int32) % len(table), *index]
    axes += [None] * (table.ndim - len(axes))
    flat = jnp.zeros(count, jnp.int32)
    for size, i in zip(table.shape, axes, strict=True):
        if i is None:
            flat = flat[..., None] * size + jnp.arange(size, dtype=jnp.int32)
        else:
            flat = flat * size + i.astype(jnp.int32).reshape(-1, *(1,) * (flat.ndim - 1))
    return flat


def take_each(table: Array, *index: Array | None) -> Array:
    return fusion_barrier(indexing.gather(table.reshape(-1), _positions(table, index)))


def take_rows(table: Array, *index: Array | None) -> Array:
    """Whole rows are read a vector at a time."""
    if table.ndim != len(index) + 2 or any(i is None for i in index):
        return take_each(table, *index)
    return indexing.gather(table.reshape(-1, table.shape[-1]), _positions(table[..., 0], index))


def add_by_mask(table: Array, values: Array, *index: Array) -> Array:
    sizes, rest = table.shape[1 : 1 + len(index)], table.shape[1 + len(index) :]
    flat = index[0].astype(jnp.int32)
    for size, i in zip(sizes[1:], index[1:], strict=True):
        flat = flat * size + i.astype(jnp.int32)
    flat, values = fusion_barrier((flat, values))
    hit = flat[:, None] == jnp.arange(math.prod(sizes), dtype=jnp.int32)
    change = jnp.where(hit.reshape(*hit.shape, *(1,) * len(rest)), values[:, None], 0)
    if len(table) < len(values):
        change = change.sum(axis=0, dtype=table.dtype)
    return table + change.reshape(table.shape)


def add_each(table: Array, values: Array, *index: Array) -> Array:
    rest = math.prod(table.shape[1 + len(index) :])
    if table.size // len(table) <= _MASKED:
        return add_by_mask(table, values, *index)
    rows = _positions(table.reshape(*table.shape[: 1 + len(index)], rest)[..., 0], index)
    flat, values = table.reshape(-1, rest), values.reshape(-1, rest).astype(table.dtype)
    flat = flat.at[rows].add(values, mode="clip", wrap_negative_indices=False)
    return flat.reshape(table.shape)


def scatter_each(table: Array, values: Array, *index: Array) -> Array:
    """One flat index for each step: a GPU writes out a column for every axis that is indexed."""
    rest = table.shape[1 + len(index) :]
    rows = _positions(table.reshape(*table.shape[: 1 + len(index)], -1)[..., 0], index)
    distinct = len(table) == len(values)
    flat = table.reshape(-1, *rest).at[rows]
    return flat.add(
        values, mode="promise_in_bounds", unique_indices=distinct, wrap_negative_indices=False
    ).reshape(table.shape)


def expected(weights: Array, successors: Array | None, step: Array, values: Array) -> Array:
    if successors is None or weights.shape[1] > _FEW:
        return as_written(products.expected)(weights, successors, step, values)
    values = fusion_barrier(values)
    terms = [
        take(weights, step, b).astype(values.dtype)
        * indexing.gather(values, take(successors, step, b))
        for b in range(weights.shape[1])
    ]
    return functools.reduce(jnp.add, terms)


def update_roots(roots: Array, phi: Array) -> RootUpdate:
    whitened = jax.vmap(dot)(roots, phi)
    leverages = jax.vmap(dot)(whitened, whitened)
    length = fusion_barrier(jnp.sqrt(1 + leverages))
    shrink, step = (fusion_barrier(x)[:, None] for x in (1 / length, -1 / (1 + length)))
    gains = jax.vmap(dot)(whitened * shrink, roots)
    roots = add_outer(roots, fusion_barrier(whitened * step), gains)
    return RootUpdate(roots, after(roots, gains), leverages)


def shrink_variances(table: Array, gains: Array, features: FeatureTable) -> Array:
    columns = fusion_barrier(features.exact_columns()).swapaxes(0, 1)
    terms = [
        gain[:, None] * row for gain, row in zip(rows_of(gains.T), rows_of(columns), strict=True)
    ]
    drops = add_up(terms) ** 2
    return table - (drops if len(drops) == len(table) else fusion_barrier(drops).sum(axis=0))


def table_variances(root: Array, columns: Array) -> Array:
    def add_row(sofar: Array, row: Array) -> tuple[Array, None]:
        return sofar + project(row, columns) ** 2, None

    return lax.scan(add_row, jnp.zeros_like(columns[0]), root.astype(columns.dtype))[0]


def draw(cdfs: Array, u: Array, *index: Array) -> Array:
    form = as_written(sampling.draw) if cdfs.shape[-1] <= _FEW else choices.bisect
    return form(cdfs, u, *index)


def project_written_out(weights: Array, rows: Array, *index: Array) -> Array:
    """A short sum fuses into its reader, where a matrix product would be stored and read again."""
    if len(weights) > UNROLL or rows.shape[-1] <= 2 * UNROLL:
        return as_written(project)(weights, rows, *index)
    weights = fusion_barrier(weights.astype(rows.dtype))
    if len(weights) <= _FEW:
        return add_up([weight * take(rows, *index, i) for i, weight in enumerate(rows_of(weights))])
    # Of more weights, each slice would be a kernel of its own, so the product is sliced instead.
    return add_up(rows_of(weights[:, None] * take(rows, *index)))
