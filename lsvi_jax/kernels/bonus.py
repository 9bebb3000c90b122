"""The exploration bonus."""

import functools

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from lsvi_jax.kernels.compilation import barrier, unshared, vmap_axes
from lsvi_jax.kernels.indexing import add, take
from lsvi_jax.kernels.products import combine, dot

_UNROLLED_TERMS = 64


def safe_sqrt(x: Array) -> Array:
    """Return √max(x, 0), with a zero derivative at zero. A NaN stays a NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def elliptical_bonus(
    features: Float[ArrayLike, "*points dim"], root: Float[ArrayLike, "dim dim"], scale: ArrayLike
) -> Float[Array, "*points"]:
    """Return scale · ‖φ‖ in the Σ⁻¹ norm for each φ, where `root` is a `RidgeFit`'s."""
    features, root, scale = unshared((features, root, scale))
    features, root = jnp.asarray(features), jnp.asarray(root)
    chex.assert_shape(root, (features.shape[-1],) * 2)
    whitened = dot(features, root.T)
    width = safe_sqrt(jnp.sum(whitened**2, axis=-1))
    return jnp.asarray(scale, width.dtype) * width


@jax.custom_batching.custom_vmap
def shrink_variances(
    variances: Float[Array, "steps pairs"],
    gains: Float[Array, "updates dim"],
    blocks: Float[Array, "blocks dim block"],
) -> Float[Array, "steps pairs"]:
    """Subtract (φ·gains[h])² from variances[h], or all of them from the only step.

    Each block of features serves every step while it is in cache.
    """

    def one_block(b: Array, table: Array) -> Array:
        def one_step(h: Array, table: Array) -> Array:
            return add(table, -(combine(take(gains, h), blocks, b) ** 2), h, b)

        return lax.fori_loop(0, len(gains), one_step, table)

    table = variances.reshape(len(variances), len(blocks), -1)
    return lax.fori_loop(0, len(blocks), one_block, table).reshape(variances.shape)


@shrink_variances.def_vmap
def _shrink_together(size: int, batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
    """Across runs, one matrix product for each step does better."""

    def shrink(variances: Array, gains: Array, blocks: Array) -> Array:
        columns = blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1)

        def one_step(h: Array, table: Array) -> Array:
            return add(table, -(combine(take(gains, h), columns) ** 2), h)

        return lax.fori_loop(0, len(gains), one_step, variances)

    return jax.vmap(shrink, vmap_axes(batched))(*arguments), True


def _row_by_row(root: Array, columns: Array) -> Array:
    def add_row(sofar: Array, row: Array) -> tuple[Array, None]:
        return sofar + combine(row, columns) ** 2, None

    return lax.scan(add_row, jnp.zeros_like(columns[0]), root)[0]


@jax.custom_batching.custom_vmap
def fresh_variances(
    root: Float[Array, "dim dim"], columns: Float[Array, "dim pairs"]
) -> Float[Array, " pairs"]:
    """Return ‖φ‖² in the Σ⁻¹ norm. A sum of squares cannot cancel, so float32 is enough."""
    dim, root = len(root), root.astype(columns.dtype)
    together = min(dim, _UNROLLED_TERMS // dim)  # rows that share one reading of the features
    if together < 2:
        return _row_by_row(root, columns)

    def add_rows(sofar: Array, rows: Array) -> tuple[Array, None]:
        for row in rows:
            sofar += functools.reduce(lax.add, map(lax.mul, row, columns)) ** 2
        return sofar, None

    groups = barrier(jnp.pad(root, ((0, -dim % together), (0, 0))).reshape(-1, together, dim))
    return lax.scan(add_rows, jnp.zeros_like(columns[0]), groups)[0]


@fresh_variances.def_vmap
def _fresh_together(size: int, batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
    return jax.vmap(_row_by_row, vmap_axes(batched))(*arguments), True
