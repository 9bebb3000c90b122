"""Ridge regression, from all the data at once or one observation at a time.

Σ⁻¹ is always held as a square root, Σ⁻¹ = rootᵀ·root, which halves the digits that a small ridge
costs. `index` picks one root from a stack.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from lsvi_jax.primitives.precision import unshared
from lsvi_jax.primitives.products import dot, matvec, vecmat
from lsvi_jax.primitives.replaceable import replaceable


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
    prior = jnp.sqrt(jnp.asarray(ridge, dtype)) * jnp.eye(features.shape[1], dtype=dtype)
    with jax.default_matmul_precision("highest"):
        basis, triangle = jnp.linalg.qr(jnp.concatenate([features, prior]))
    root = _inverse_of_lower(triangle.T)
    # The basis holds root·φ_i, more exactly than that product would.
    return RidgeFit(unwhiten(dot(targets, basis[: len(features)]), root), root)


def _inverse_of_lower(factor: Float[Array, "*steps dim dim"]) -> Float[Array, "*steps dim dim"]:
    identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)


def unwhiten(z: Float[Array, " dim"], roots: Array, *index: Array) -> Float[Array, " dim"]:
    """Return rootᵀ·z: the weights for z = root·Σ φ·y, or a draw from N(0, Σ⁻¹) for z ~ N(0, I)."""
    return vecmat(z.astype(roots.dtype), roots, *index)


def solve(vector: Float[Array, " dim"], roots: Array, *index: Array) -> Float[Array, " dim"]:
    """Return Σ⁻¹·vector."""
    return unwhiten(matvec(roots, vector, *index), roots, *index)


@replaceable
def inverse_roots(grams: Float[Array, "steps dim dim"]) -> Float[Array, "steps dim dim"]:
    """Return the inverse of each Σ's Cholesky factor."""
    return _inverse_of_lower(jnp.linalg.cholesky(grams))


@replaceable
def add_outer(matrices: Float[Array, "steps m n"], left: Array, right: Array) -> Array:
    """Return matrices[h] + left[h]·right[h]ᵀ for every h."""
    return matrices + left[:, :, None] * right[:, None]


class RootUpdate(NamedTuple):
    roots: Float[Array, "steps dim dim"]
    gains: Float[Array, "steps dim"]  # Σ⁻¹ fell by gain·gainᵀ
    leverages: Float[Array, " steps"]  # ‖φ‖² in the old Σ⁻¹ norm; det Σ grew by 1 + leverage


@replaceable
def update_roots(
    roots: Float[Array, "steps dim dim"], phi: Float[Array, "steps dim"]
) -> RootUpdate:
    """Add φφᵀ to each Σ_h, by Potter's square-root form of the Sherman–Morrison formula."""
    whitened = jax.vmap(dot)(roots, phi)
    leverages = jax.vmap(dot)(whitened, whitened)
    length = jnp.sqrt(1 + leverages)[:, None]
    gains = jax.vmap(dot)(whitened * (1 / length), roots)
    return RootUpdate(add_outer(roots, whitened * (-1 / (1 + length)), gains), gains, leverages)
