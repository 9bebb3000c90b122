"""What each operation becomes when runs lie on the last axis. A rule may return None to decline."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from lsvi_jax.backends.internals import ELEMENTWISE
from lsvi_jax.backends.products import FOLD, add_up
from lsvi_jax.primitives.indexing import add, gather, take

_SELECTS = 16  # choosing among this many by comparing is quicker than gathering


class Lanes(NamedTuple):
    runs: int
    barrier: Callable[[Any], Any]
    # On a CPU a short sum written out fuses with its neighbours, and a true reduction does not.
    written_out: bool

    def spread(self, x: Any, var: Any) -> Any:
        """Return `x` with the axis of runs, which a value that all runs share lacks."""
        return self.broadcast(x, var, var.aval.shape)

    def broadcast(self, x: Any, var: Any, shape: tuple[int, ...]) -> Any:
        rank = var.aval.ndim
        axes = [*range(rank), *[len(shape)] * (x.ndim - rank)]
        return lax.broadcast_in_dim(x, (*shape, self.runs), axes)


def _elementwise(lanes: Lanes, eqn: Any, *inputs: Any) -> Any:
    shape = eqn.outvars[0].aval.shape
    operands = (lanes.broadcast(x, var, shape) for x, var in zip(inputs, eqn.invars, strict=True))
    return eqn.primitive.bind(*operands, **eqn.params)


def _convert(lanes: Lanes, eqn: Any, x: Any) -> Any:
    # LLVM fills only half of each vector in a float32 loop that reads one float64.
    result = _elementwise(lanes, eqn, x)
    narrows = lanes.written_out and result.dtype.itemsize == 4 < x.dtype.itemsize
    return lanes.barrier(result) if narrows else result


def _unchanged(lanes: Lanes, eqn: Any, *inputs: Any) -> Any:
    """For operations that name their axes from the front."""
    return eqn.primitive.bind(*map(lanes.spread, inputs, eqn.invars), **eqn.params)


def _broadcast(lanes: Lanes, eqn: Any, x: Any) -> Any:
    shape, axes = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    return lax.broadcast_in_dim(x, (*shape, lanes.runs), (*axes, len(shape)))


def _reshape(lanes: Lanes, eqn: Any, x: Any) -> Any:
    if eqn.params.get("dimensions") is None:
        return lax.reshape(x, (*eqn.outvars[0].aval.shape, lanes.runs))


def _transpose(lanes: Lanes, eqn: Any, x: Any) -> Any:
    return lax.transpose(x, (*eqn.params["permutation"], x.ndim - 1))


def _slice(lanes: Lanes, eqn: Any, x: Any) -> Any:
    first, last, strides = (eqn.params[k] for k in ("start_indices", "limit_indices", "strides"))
    return lax.slice(x, (*first, 0), (*last, lanes.runs), strides and (*strides, 1))


def _pad(lanes: Lanes, eqn: Any, x: Any, filling: Any) -> Any:
    if not filling.ndim:
        return lax.pad(x, filling, (*eqn.params["padding_config"], (0, 0, 0)))


def _dynamic_slice(lanes: Lanes, eqn: Any, x: Any, *corner: Any) -> Any:
    sizes = eqn.params["slice_sizes"]
    if not any(i.ndim for i in corner):
        corner = (*corner, np.zeros((), corner[0].dtype) if corner else 0)
        return lax.dynamic_slice(x, corner, (*sizes, lanes.runs), allow_negative_indices=False)
    # One number at a time from the flat array: XLA would transpose the whole of any other.
    shape, flat = eqn.invars[0].aval.shape, jnp.int32(0)
    if x.size >= 2**31:
        return None
    if lanes.written_out and math.prod(sizes) == sizes[-1] == shape[-1] > 1:
        for i, length in zip(corner[:-1], shape, strict=False):
            flat = flat * length + jnp.clip(i, 0, length - 1).astype(jnp.int32)
        table = x.reshape(-1, *x.shape[len(shape) - 1 :])
        return _rows(lanes, table, jnp.broadcast_to(flat, lanes.runs)).reshape(*sizes, lanes.runs)
    for axis, (i, size, length) in enumerate(zip(corner, sizes, shape, strict=True)):
        flat = flat * length + jnp.clip(i, 0, length - size).astype(jnp.int32)
        if size > 1:
            flat += lax.broadcasted_iota(jnp.int32, (*sizes, 1), axis)
    flat = jnp.broadcast_to(flat, (*sizes, lanes.runs))
    if x.ndim > len(shape):
        flat = flat * lanes.runs + jnp.arange(lanes.runs, dtype=jnp.int32)
    return gather(x.reshape(-1), flat)


def _rows(lanes: Lanes, table: Any, rows: Any) -> Any:
    """Return table[rows] for each run, as [*rows, width, runs]."""
    width = table.shape[1]
    if table.ndim == 2 and 4 <= width <= _SELECTS:
        # Copying a shared row whole and then transposing beats reading number by number.
        whole = lanes.barrier(gather(table, lanes.barrier(rows.astype(jnp.uint32))))
        return lanes.barrier(jnp.stack(_along(whole, whole.ndim - 1), axis=-2))
    flat = rows[..., None, :] * width + jnp.arange(width, dtype=jnp.int32)[:, None]
    if table.ndim > 2:
        flat = flat * lanes.runs + jnp.arange(lanes.runs, dtype=jnp.int32)
    return lanes.barrier(gather(table.reshape(-1), flat))


def _dynamic_update(lanes: Lanes, eqn: Any, x: Any, block: Any, *corner: Any) -> Any:
    if not any(i.ndim for i in corner):
        x, block = map(lanes.spread, (x, block), eqn.invars)
        corner = (*corner, np.zeros((), corner[0].dtype) if corner else 0)
        return lax.dynamic_update_slice(x, block, corner, allow_negative_indices=False)


def _gather(lanes: Lanes, eqn: Any, x: Any, indices: Any) -> Any:
    """Only `x[indices]`, with the indices in range."""
    numbers, table, (result,) = eqn.params["dimension_numbers"], eqn.invars[0].aval, eqn.outvars
    if (
        table.ndim > 1 + lanes.written_out
        or (numbers.collapsed_slice_dims, numbers.start_index_map) != ((0,), (0,))
        or eqn.params["slice_sizes"][1:] != table.shape[1:]
        or numbers.offset_dims not in ((), (result.aval.ndim - 1,))
        or eqn.params["mode"] != lax.GatherScatterMode.PROMISE_IN_BOUNDS
        or x.size >= 2**31
    ):
        return None
    shape = eqn.invars[1].aval.shape[:-1]
    if indices.ndim == eqn.invars[1].aval.ndim:
        return gather(x, indices.reshape(shape))
    flat = indices.reshape(*shape, lanes.runs).astype(jnp.int32)
    if table.ndim == 2:
        return _rows(lanes, x, flat) if numbers.offset_dims else None
    if len(x) <= _SELECTS:
        first, *others = (jnp.broadcast_to(row, flat.shape) for row in _along(x, 0))
        return functools.reduce(
            lambda y, i: jnp.where(flat == i + 1, others[i], y), range(len(others)), first
        )
    if x.ndim > 1:
        flat = flat * lanes.runs + jnp.arange(lanes.runs, dtype=flat.dtype)
    return gather(x.reshape(-1), flat)


def add_rows(lanes: Lanes, eqn: Any, *inputs: Any) -> Any:
    """One run after another, in place: a native loop cannot scatter."""
    table, values, rows = map(lanes.spread, inputs, eqn.invars)
    values, rows = lanes.barrier((values, rows))

    def one_row(i: Any, table: Any) -> Any:
        def one_run(lane: Any, table: Any) -> Any:
            return add(table, take(values, i, None, lane), take(rows, i, lane), None, lane)

        return lax.fori_loop(np.int32(0), np.int32(lanes.runs), one_run, table)

    return lax.fori_loop(np.int32(0), np.int32(len(rows)), one_row, table)


def _along(x: Any, axis: int) -> list[Any]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _reduction(step: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def rule(lanes: Lanes, eqn: Any, x: Any) -> Any:
        axes = eqn.params["axes"]
        if not lanes.written_out or not all(0 < x.shape[axis] <= FOLD for axis in axes):
            return _unchanged(lanes, eqn, x)
        for axis in sorted(axes, reverse=True):
            x = lanes.barrier(functools.reduce(step, _along(x, axis)))
        return x

    return rule


def _dot(lanes: Lanes, eqn: Any, left: Any, right: Any) -> Any:
    (summed, paired), result = eqn.params["dimension_numbers"], eqn.outvars[0].aval
    variables, count = eqn.invars, math.prod(left.shape[axis] for axis in summed[0])
    shared = any(x.ndim == var.aval.ndim for x, var in zip((left, right), variables, strict=True))
    if not count or not jnp.issubdtype(result.dtype, jnp.number) or (shared and count > FOLD):
        return None  # a matrix product across the runs
    # Give each operand the axes (sum, *result, runs), and multiply.
    operands, offset = [], len(paired[0])
    for x, var, own, both in zip((left, right), variables, summed, paired, strict=True):
        rank = var.aval.ndim
        free = [axis for axis in range(rank) if axis not in (*own, *both)]
        x = lanes.barrier(x) if x.ndim > rank and lanes.written_out else x
        x = lax.transpose(x, (*own, *both, *free, *range(rank, x.ndim))).astype(result.dtype)
        places = [*range(len(both)), *range(offset, offset + len(free))]
        places += [result.ndim] * (x.ndim - rank)
        operands.append((x.reshape(count, *x.shape[len(own) :]), places))
        offset += len(free)
    shape = (*result.shape, lanes.runs)
    if not lanes.written_out or count > FOLD:
        a, b = (
            lax.broadcast_in_dim(x, (count, *shape), [0, *(i + 1 for i in places)])
            for x, places in operands
        )
        return jnp.sum(a * b, axis=0, dtype=result.dtype)
    a, b = ([lax.broadcast_in_dim(row, shape, at) for row in _along(x, 0)] for x, at in operands)
    return lanes.barrier(add_up(list(map(lax.mul, a, b))))


_FROM_THE_FRONT = "argmax argmin concatenate cumsum rev split squeeze stack unstack"
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_FROM_THE_FRONT.split(), _unchanged),
    "convert_element_type": _convert,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "reduce_sum": _reduction(lax.add),
    "reduce_max": _reduction(lax.max),
    "reduce_min": _reduction(lax.min),
    "reduce_and": _reduction(lax.bitwise_and),
    "reduce_or": _reduction(lax.bitwise_or),
    "dot_general": _dot,
    "optimization_barrier": lambda lanes, eqn, *values: lanes.barrier(values),
}
