"""A finite model's features, once in each order and precision that the loops read."""

import math
from typing import Any, Self

import numpy as np
from jax import lax
from jaxtyping import Array, Float

from lsvi_jax.primitives.precision import namespace
from lsvi_jax.primitives.pytrees import pytree, static

_BLOCK_BYTES = 20_000


@pytree
class FeatureTable:
    """Features that are the same at every step have one step."""

    rows: Float[Array, "steps actions states dim"]
    rounded_rows: Float[Array, "steps actions states dim"]  # float32
    # In these two, action a in state s is pair a·S + s, and zeros pad the pairs to whole vectors.
    columns: Float[Array, "steps dim pairs"]  # float32
    remainders: Float[Array, "steps dim pairs"]  # float32: what `columns` lost in rounding
    block: int = static()  # this many pairs fit the first-level cache, and divide the padded ones

    @classmethod
    def of(cls, features: Float[Any, "*stack steps states actions dim"]) -> Self:
        xp, rows = namespace(features), features.swapaxes(-2, -3).copy()
        *lead, actions, states, dim = rows.shape
        pairs = actions * states
        block = 16 * math.ceil(pairs / math.ceil(8 * pairs * dim / _BLOCK_BYTES) / 16)
        padding = [(0, 0)] * (len(lead) + 1) + [(0, -pairs % block)]
        columns = xp.pad(rows.reshape(*lead, pairs, dim).mT, padding)
        rounded = columns.astype(np.float32)
        # XLA may skip a conversion to float32 and back.
        kept = rounded if xp is np else lax.reduce_precision(columns, 8, 23)
        remainders = (columns - kept).astype(np.float32)
        return cls(rows, rows.astype(np.float32), rounded, remainders, block)

    def exact_columns(self) -> Float[Array, "steps dim pairs"]:
        """Return the columns in float64, right to 48 bits. A float64 copy would crowd the cache."""
        return self.columns.astype(np.float64) + self.remainders.astype(np.float64)

    def table(self, pairs: Float[Array, " pairs"]) -> Float[Array, "actions states"]:
        _, actions, states, _ = self.rows.shape
        return pairs[: actions * states].reshape(actions, states)
