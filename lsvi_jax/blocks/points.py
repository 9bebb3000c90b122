"""Sets of state-action pairs at which a regression is evaluated."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from lsvi_jax.kernels.bonus import variances
from lsvi_jax.primitives.block_diagonal import blocks
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.products import dot, matvec, most_of_any_run, vecmat


class Points(NamedTuple):
    """The features φ of some pairs. Each method returns one number for each pair."""

    predict: Callable[[Array], Array]  # weights -> φ·weights
    variance: Callable[[], Array]  # ‖φ‖² in the Σ⁻¹ norm

    def width(self) -> Array:
        """Return ‖φ‖ in the Σ⁻¹ norm."""
        return jnp.sqrt(self.variance())

    @classmethod
    def of(
        cls, features: Float[Array, "actions dim"], roots: Float[Array, "steps dim block"], h: Any
    ) -> Self:
        """Return the actions of one state of a simulator, at step h."""
        (actions, dim), block = features.shape, roots.shape[2]

        def of_any_features() -> Array:
            parts = features.T.reshape(-1, block, actions)
            return jax.vmap(variances)(blocks(take(roots, h)), parts).sum(axis=0)

        def variance() -> Array:
            if block == dim:
                return row_variances(features.T, roots, h)
            rows, whole = as_rows(features, block)
            other = most_of_any_run(~whole)
            return lax.cond(other, of_any_features, lambda: row_variances(rows, roots, h))

        return cls(lambda weights: vecmat(weights.astype(features.dtype), features.T), variance)


def as_rows(
    features: Float[Array, "*steps actions dim"], block: int
) -> tuple[Float[Array, "*steps block rows"], Bool[Array, ""]]:
    """Return the rows that stand for a state, and whether they hold all of its features.

    With one block each action has a row. With a block for each action, all read the one row ψ.
    """
    actions, dim = features.shape[-2:]
    if block == dim:
        return features.mT, jnp.asarray(True)
    psi, own = features[..., :1, :block], jnp.eye(actions, dtype=bool)[:, :, None]
    parts = features.reshape(*features.shape[:-1], actions, block)
    return psi.mT, jnp.abs(parts - jnp.where(own, psi[..., None, :], 0)).sum() == 0


def row_variances(
    rows: Float[Array, "block rows *states"], roots: Array, *index: Any
) -> Float[Array, "actions *states"]:
    """Return ‖root·φ‖² for the root roots[index], [dim, block], in the rows' dtype."""
    if rows.size == len(rows) and rows.dtype == roots.dtype:
        whitened = matvec(roots, rows.ravel(), *index)
    else:
        whitened = dot(take(roots, *index).astype(rows.dtype), rows.reshape(len(rows), -1))
    return jnp.sum(whitened.reshape(-1, *rows.shape) ** 2, axis=1).reshape(-1, *rows.shape[2:])
