"""The exploration bonus. A variance is ‖φ‖² in the Σ⁻¹ norm."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from lsvi_jax.primitives.feature_table import FeatureTable
from lsvi_jax.primitives.precision import unshared
from lsvi_jax.primitives.products import dot
from lsvi_jax.primitives.replaceable import replaceable


def safe_sqrt(x: Array) -> Array:
    """Return √max(x, 0), with a zero derivative at zero. A NaN stays a NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def elliptical_bonus(
    features: Float[ArrayLike, "*points dim"], root: Float[ArrayLike, "dim dim"], scale: ArrayLike
) -> Float[Array, "*points"]:
    """Return scale · ‖φ‖ in the Σ⁻¹ norm for each φ.

    Args:
        features: the vectors φ, [...,d].
        root: the square root of Σ⁻¹ that `ridge_regression` returns, [d,d].
        scale: the multiplier β.
    """
    import chex  # slow to import, and most sweeps never come here

    features, root, scale = unshared((features, root, scale))
    features, root = jnp.asarray(features), jnp.asarray(root)
    chex.assert_shape(root, (features.shape[-1],) * 2)
    width = safe_sqrt(variances(root, jnp.moveaxis(features, -1, 0)))
    return jnp.asarray(scale, width.dtype) * width


def variances(root: Float[Array, "dim dim"], columns: Float[Array, "dim *points"]) -> Array:
    """Return ‖root·φ‖² for each φ. A sum of squares cannot cancel, so float32 is enough."""
    return jnp.sum(jnp.tensordot(root, columns, 1, precision="highest") ** 2, axis=0)


@replaceable
def table_variances(root: Float[Array, "dim dim"], columns: Float[Array, "dim pairs"]) -> Array:
    """Return the variances of all a finite model's pairs, in the columns' dtype."""
    return variances(root.astype(columns.dtype), columns)


@replaceable
def shrink_variances(
    table: Float[Array, "steps pairs"], gains: Float[Array, "updates dim"], features: FeatureTable
) -> Float[Array, "steps pairs"]:
    """Subtract (φ·gains[h])² from table[h], or all of them from the only step."""
    drops = dot(gains[:, None], features.exact_columns())[:, 0] ** 2
    return table - (drops if len(drops) == len(table) else drops.sum(axis=0))
