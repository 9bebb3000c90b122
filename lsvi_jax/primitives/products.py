"""Products and reductions, and two ways to hold a matrix for them.

`index` picks one matrix from a stack, as in `take`. A block-diagonal matrix is held as
[dim, block]: only the blocks, one below another.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from lsvi_jax.primitives.indexing import Index, gather, take
from lsvi_jax.primitives.precision import as_jax, namespace
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.primitives.replaceable import replaceable

_BLOCK_BYTES = 20_000  # of a block of features, which should fit the first-level cache
_MANY_STATES = 48  # among fewer, one loop over all the pairs beats a loop for each action


def dot(left: ArrayLike, right: ArrayLike) -> Array:
    """Return the matrix product, never in TF32."""
    return jnp.matmul(left, right, precision="highest")


@replaceable
def vecmat(weights: Array, rows: Array, *index: Index) -> Array:
    """Return Σ_i weights[i]·rows[*index, i] in the weights' dtype, for rows of the run's own."""
    matrix = take(rows, *index).astype(weights.dtype)
    return jnp.tensordot(weights, matrix, 1, precision="highest")


def grouped_sums(sums: Array, weights: Array, rows: Array, groups: Array) -> Array:
    """Return `sums` with weights[i]·rows[i] added to its row groups[i], for every i."""

    def in_turn() -> Array:
        terms = weights[:, None] * rows
        return sums.at[groups].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)

    def as_product() -> Array:
        members = groups == jnp.arange(len(sums), dtype=groups.dtype)[:, None]
        return sums + dot(jnp.where(members, weights, 0), rows.astype(sums.dtype))

    # A GPU's scatter adds in no fixed order, so a run would not repeat bit for bit.
    return jax.lax.platform_dependent(cpu=in_turn, default=as_product)


@replaceable
def project(weights: Array, rows: Array, *index: Index) -> Array:
    """Return the same as `vecmat` in the rows' dtype, for rows of the model, which runs share."""
    return dot(weights.astype(rows.dtype), take(rows, *index))


@replaceable
def narrow(x: Array) -> Array:
    return x.astype(jnp.float32)


@replaceable
def matvec(matrices: Array, vector: Array, *index: Index) -> Array:
    """Return matrices[index]·vector."""
    return dot(take(matrices, *index), vector.astype(matrices.dtype))


@replaceable
def inner(left: Array, right: Array) -> Array:
    return dot(left, right)


@replaceable
def largest(x: Array) -> Array:
    """Return the maximum over the first axis. A NaN wins."""
    return x.max(axis=0)


@replaceable
def total(x: Array) -> Array:
    """Return the sum over the first axis."""
    return x.sum(axis=0, dtype=x.dtype)


@replaceable
def expected(weights: Array, successors: Array | None, step: Index, values: Array) -> Array:
    """Return Σ_b weights[step, b]·values[successors[step, b]]; with none, slot b is state b."""
    if successors is None:
        return vecmat(values, weights, step)
    return total(take(weights, step).astype(values.dtype) * gather(values, take(successors, step)))


@jax.custom_batching.custom_vmap
def most_of_any_run(count: Array) -> Array:
    """Return `count` or, under vmap, the largest run's: a loop of that length is one for all."""
    return count


@most_of_any_run.def_vmap
def _(size: int, batched: list[bool], counts: Array) -> tuple[Array, bool]:
    return most_of_any_run(counts.max()), False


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


def blockwise(kernel: Callable[..., Array], vector: Array, matrices: Array, h: Index) -> Array:
    """Apply `kernel(vector, matrices, h)` to each block and its part of `vector`."""
    _, dim, block = matrices.shape
    if block == dim:
        return kernel(vector, matrices, h)
    each = jax.vmap(lambda part, stack: kernel(part, stack, h), (0, 1))
    return each(vector.reshape(-1, block), blocks(matrices)).ravel()


@pytree
class OwnFeatures:
    """Features without their zeros, where no two actions use the same coordinate."""

    coordinates: Int[Array, "actions own"]
    columns: Float[Array, "steps actions own states"]  # one action, if all have the same
    rounded: Float[Array, "steps actions own states"]  # float32

    @classmethod
    def of(cls, rows: Float[np.ndarray, "steps actions states dim"]) -> Self | None:
        _, actions, states, dim = rows.shape
        if actions == 1 or states < _MANY_STATES:
            return None
        used = rows.any(axis=(0, 2))
        counts = used.sum(axis=1, keepdims=True)
        if used.sum(axis=0).max() > 1 or not counts.all() or 2 * (most := counts.max()) > dim:
            return None
        # An action with fewer repeats its own, with columns of zeros.
        coordinates = np.stack([np.resize(np.flatnonzero(x), most) for x in used]).astype(np.int32)
        own = np.stack([rows[:, a][..., x].mT for a, x in enumerate(coordinates)], axis=1)
        own = np.ascontiguousarray(own * (np.arange(most) < counts)[..., None])
        own = own[:, :1].copy() if (own == own[:, :1]).all() else own
        return cls(*map(as_jax, (coordinates, own, own.astype("f4"))))


@pytree
class FeatureTable:
    """Features that are the same at every step have one step."""

    rows: Float[Array, "steps actions states dim"]
    rounded_rows: Float[Array, "steps actions states dim"]  # float32
    # In these two, action a in state s is pair a·S + s, and zeros pad the pairs to whole vectors.
    columns: Float[Array, "steps dim pairs"]  # float32
    remainders: Float[Array, "steps dim pairs"]  # float32: what `columns` lost in rounding
    own: OwnFeatures | None  # known only of one concrete model's features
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
        own = OwnFeatures.of(rows) if xp is np and rows.ndim == 4 else None
        return cls(rows, rows.astype(np.float32), rounded, remainders, own, block)

    @replaceable
    def predict(self, weights: Float[Array, " dim"], h: Index) -> Float[Array, " pairs"]:
        """Return φ·weights in float32, for one elementwise formula to read."""
        return project(weights, self.columns, h)

    @replaceable
    def exact_columns(self) -> Float[Array, "steps dim pairs"]:
        """Return the columns in float64, right to 48 bits. A float64 copy would crowd the cache."""
        return self.columns.astype(np.float64) + self.remainders.astype(np.float64)

    def table(self, pairs: Float[Array, " pairs"]) -> Float[Array, "actions states"]:
        _, actions, states, _ = self.rows.shape
        return pairs[: actions * states].reshape(actions, states)
