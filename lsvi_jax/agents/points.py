"""Sets of state-action pairs at which a fitted model is evaluated."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from lsvi_jax.kernels.indexing import take
from lsvi_jax.kernels.products import combine


class FeaturePoints(NamedTuple):
    columns: Float[Array, "dim *points"]  # float32
    root: Float[Array, "dim dim"]
    known_variances: Float[Array, "*points"] | None = None

    def predict(self, weights: Array) -> Array:
        return combine(weights, self.columns)

    def variances(self) -> Array:
        """Return ‖φ‖² in the Σ⁻¹ norm."""
        if self.known_variances is not None:
            return jnp.abs(self.known_variances.astype(jnp.float32))  # a zero may round to below it
        # A sum of squares cannot cancel, so float32 is enough here.
        return lax.fori_loop(
            0,
            len(self.root),
            lambda i, sofar: sofar + self.predict(take(self.root, i)) ** 2,
            jnp.zeros(self.columns.shape[1:], jnp.float32),
        )


class OneHotPoints(NamedTuple):
    diagonal: Float[Array, "actions states"]  # of Σ⁻¹

    def predict(self, weights: Array) -> Array:
        return weights

    def variances(self) -> Array:
        return self.diagonal


Points = FeaturePoints | OneHotPoints
