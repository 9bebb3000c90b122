"""Block-diagonal matrices, held as [dim, block]: only the blocks, one below another.

A matrix of one block is an ordinary one. `index` picks one matrix from a stack, as in `take`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def identity(dim: int, block: int) -> Float[Array, "dim block"]:
    return jnp.tile(jnp.eye(block, dtype=jnp.float64), (dim // block, 1))


def blocks(matrix: Float[Array, "*steps dim block"]) -> Float[Array, "*steps blocks block block"]:
    return matrix.reshape(*matrix.shape[:-2], -1, matrix.shape[-1], matrix.shape[-1])


def dense(matrices: Float[Array, "steps dim block"]) -> Float[Array, "steps dim dim"]:
    """Return the matrices with their zeros."""
    _, dim, block = matrices.shape
    return spread(matrices, jnp.arange(dim, dtype=jnp.int32) // block, dim)


def spread(psi: Float[Array, "... block"], which: Int[Array, "..."] | None, dim: int) -> Array:
    """Return e_which ⊗ ψ for each ψ: ψ in block number `which`, and zero elsewhere."""
    if which is None or psi.shape[-1] == dim:
        return psi
    own = which[..., None] == jnp.arange(dim // psi.shape[-1], dtype=jnp.int32)
    parts = jnp.where(own[..., None], psi[..., None, :], 0)
    return parts.reshape(*parts.shape[:-2], dim)


def blockwise(kernel: Callable[..., Array], vector: Array, matrices: Array, index: Any) -> Array:
    """Apply `kernel(vector, matrices, index)` to each block and its part of `vector`."""
    _, dim, block = matrices.shape
    if block == dim:
        return kernel(vector, matrices, index)
    each = jax.vmap(lambda part, stack: kernel(part, stack, index), (0, 1))
    return each(vector.reshape(-1, block), blocks(matrices)).ravel()
