"""The exploration bonus."""

import chex
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


def safe_sqrt(x: Array) -> Array:
    """Return √max(x, 0), with a zero derivative at zero. A NaN stays a NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def elliptical_bonus(
    features: Float[ArrayLike, "*points dim"], root: Float[ArrayLike, "dim dim"], scale: ArrayLike
) -> Float[Array, "*points"]:
    """Return scale · ‖φ‖ in the Σ⁻¹ norm for each φ, where `root` is a `RidgeFit`'s."""
    features, root = jnp.asarray(features), jnp.asarray(root)
    chex.assert_shape(root, (features.shape[-1],) * 2)
    whitened = jnp.matmul(features, root.T, precision="highest")
    width = safe_sqrt(jnp.sum(whitened**2, axis=-1))
    return jnp.asarray(scale, width.dtype) * width
