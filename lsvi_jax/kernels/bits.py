"""Carry float64 arrays as raw bits through code without float64, which would round them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32


class _Bits(NamedTuple):
    halves: UInt32[Array, "... 2"]


def packed(tree: Any) -> Any:
    def pack(x: Any) -> Any:
        if x.dtype != np.float64:
            return x
        if isinstance(x, jax.Array):
            return _Bits(lax.bitcast_convert_type(x, jnp.uint32))
        return _Bits(np.ascontiguousarray(x[..., None]).view(np.uint32))  # pyright: ignore[reportArgumentType]

    return jax.tree.map(pack, tree)


def unpacked(tree: Any) -> Any:
    """Undo `packed`. Needs float64 enabled."""

    def unpack(x: Any) -> Array:
        return lax.bitcast_convert_type(x.halves, jnp.float64) if isinstance(x, _Bits) else x

    return jax.tree.map(unpack, tree, is_leaf=lambda x: isinstance(x, _Bits))
