"""Sets of state-action pairs at which a fitted model is evaluated."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from lsvi_jax.kernels.products import combine


class FeaturePoints(NamedTuple):
    columns: Float[Array, "dim *points"]  # float32
    # ‖φ‖² in the Σ⁻¹ norm, as a function since only an agent with a bonus pays for it.
    variances: Callable[[], Array]

    def predict(self, weights: Array) -> Array:
        return combine(weights, self.columns)

    @classmethod
    def whitened_by(cls, root: Float[Array, "dim dim"], columns: Array) -> Self:
        def variances() -> Array:
            whitened = jnp.tensordot(root.astype(columns.dtype), columns, 1, precision="highest")
            return jnp.sum(whitened**2, axis=0)

        return cls(columns, variances)


class OneHotPoints(NamedTuple):
    diagonal: Float[Array, "actions states"]  # of Σ⁻¹

    def predict(self, weights: Array) -> Array:
        return weights

    def variances(self) -> Array:
        return self.diagonal


Points = FeaturePoints | OneHotPoints
