"""Ridge regression, from all the data at once or one observation at a time.

Σ⁻¹ is always held as a square root, Σ⁻¹ = rootᵀ·root, which halves the digits that a small ridge
costs.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from lsvi_jax.kernels.compilation import barrier, unshared
from lsvi_jax.kernels.indexing import put, take
from lsvi_jax.kernels.products import combine, dot, inner, matvec


class RidgeFit(NamedTuple):
    weights: Float[Array, " dim"]
    root: Float[Array, "dim dim"]  # rootᵀ·root = Σ⁻¹


def ridge_regression(
    features: Float[ArrayLike, "samples dim"],
    targets: Float[ArrayLike, " samples"],
    ridge: ArrayLike,
) -> RidgeFit:
    """Return w = Σ⁻¹ Σ_i φ_i y_i and a square root of Σ⁻¹, for Σ = ridge·I + Σ_i φ_i φ_iᵀ.

    An all-zero row has no effect, so zeros can pad a history to a fixed length.
    """
    features, targets, ridge = unshared((features, targets, ridge))
    dtype = jnp.result_type(jnp.asarray(features), jnp.asarray(targets), float)
    features, targets = jnp.asarray(features, dtype), jnp.asarray(targets, dtype)
    chex.assert_rank([features, targets, jnp.asarray(ridge)], [2, 1, 0])
    chex.assert_equal_shape_prefix([features, targets], 1)
    identity = jnp.eye(features.shape[1], dtype=dtype)
    prior = jnp.sqrt(jnp.asarray(ridge, dtype)) * identity
    with jax.default_matmul_precision("highest"):
        basis, triangle = jnp.linalg.qr(jnp.concatenate([features, prior]))
    root = jax.scipy.linalg.solve_triangular(triangle, identity).T
    return RidgeFit(dot(dot(targets, basis[: len(features)]), root), root)


def solve(roots: Float[Array, "steps dim dim"], h: Array, vector: Array) -> Float[Array, " dim"]:
    """Return Σ_h⁻¹·vector."""
    return combine(matvec(roots, vector, h), roots, h)


class RootUpdate(NamedTuple):
    roots: Float[Array, "steps dim dim"]
    gain: Float[Array, " dim"]  # Σ⁻¹ fell by gain·gainᵀ
    leverage: Float[Array, ""]  # ‖φ‖² in the old Σ⁻¹ norm; det Σ grew by 1 + leverage


def update_root(roots: Float[Array, "steps dim dim"], h: Array, feature: Array) -> RootUpdate:
    """Add φφᵀ to Σ_h, by Potter's square-root form of the Sherman–Morrison formula."""
    whitened = matvec(roots, feature, h)
    leverage = inner(whitened, whitened)
    length = jnp.sqrt(1 + leverage)
    shrink, step = barrier((1 / length, 1 / (1 + length)))
    gain = combine(whitened * shrink, roots, h)
    root = barrier(_vectorised(take(roots, h) - jnp.outer(whitened * step, gain)))
    return RootUpdate(put(roots, _vectorised(root), h), gain, leverage)


def add_outer(matrices: Array, left: Array, right: Array) -> Array:
    """Return matrices[h] + left[h]·right[h]ᵀ for every h."""
    return barrier(_vectorised(matrices + left[:, :, None] * right[:, None]))


def inverse_roots(grams: Float[Array, "steps dim dim"]) -> Float[Array, "steps dim dim"]:
    """Return the inverse of each Σ's Cholesky factor, by elimination on [Σ | I], without LAPACK."""
    dim = grams.shape[1]

    def eliminate(j: Array, rows: Array) -> Array:
        pivot = barrier(take(rows, None, j) * jax.lax.rsqrt(take(rows, None, j, j))[:, None])
        below = barrier(jnp.where(jnp.arange(dim) > j, -pivot[:, :dim], 0))
        return put(add_outer(rows, below, pivot), pivot, None, j)

    identity = jnp.broadcast_to(jnp.eye(dim, dtype=grams.dtype), grams.shape)
    return jax.lax.fori_loop(0, dim, eliminate, jnp.concatenate([grams, identity], 2))[..., dim:]


def _vectorised(x: Array) -> Array:
    """Return `x`, by enough work that LLVM vectorises a short row's loop and does not unroll it."""
    return jnp.clip(x, -1e300, 1e300)
