"""Sets of state-action pairs at which a regression is evaluated."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from lsvi_jax.kernels.bonus import variances
from lsvi_jax.primitives.products import vecmat


class Points(NamedTuple):
    """The features φ of some pairs. Each method returns one number for each pair."""

    predict: Callable[[Array], Array]  # weights -> φ·weights
    variance: Callable[[], Array]  # ‖φ‖² in the Σ⁻¹ norm

    def width(self) -> Array:
        """Return ‖φ‖ in the Σ⁻¹ norm."""
        return jnp.sqrt(self.variance())

    @classmethod
    def of(cls, columns: Float[Array, "dim *pairs"], root: Float[Array, "dim dim"]) -> Self:
        """The pairs' axes are reversed in the results, which puts the actions last."""
        return cls(
            lambda weights: vecmat(weights.astype(columns.dtype), columns).T,
            lambda: variances(root.astype(columns.dtype), columns).T,
        )
