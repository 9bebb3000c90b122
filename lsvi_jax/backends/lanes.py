"""Batch the code of one run with the runs on the last axis, so that each SIMD lane holds a run.

This is vmap by another rule: vmap puts the runs first, and then a small model's short rows leave
most of each vector empty. A value that differs between runs is known by its one extra axis.

`RULES` says what each operation becomes. One without a rule, or whose rule returns None, goes
through vmap, so any code works. A rule must mean what vmap does for every input, indices out of
range included: tests/test_lanes.py draws cases for each.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, PyTree

from lsvi_jax.backends.draws import joined, threefry, together
from lsvi_jax.backends.internals import (
    CALLS,
    ELEMENTWISE,
    Aval,
    Eqn,
    Jaxpr,
    Var,
    bind,
    hashes_counters,
    is_literal,
    traced,
)
from lsvi_jax.backends.products import FOLD, UNROLL, Merge, add_up, fold, rows_of
from lsvi_jax.primitives.indexing import gather, put, take
from lsvi_jax.primitives.pytrees import is_key

_SELECTS = 16  # choosing among this many by comparing is quicker than gathering
_MASKED = 64  # passing over this many places is quicker than writing to one, run by run
_UNROLLED_TURNS, _SMALL = 5, 2048
_MATRIX_PRODUCT = 4096  # multiplications in one run, past which a library's product is quicker
_FIRST_RUN, _ANY_RUN = "lsvi_jax: first run", "lsvi_jax: any run"
_Mode = lax.GatherScatterMode
Axes = Sequence[int]


class Lanes(NamedTuple):
    runs: int
    barrier: Callable[[PyTree], PyTree]
    # On a CPU a short sum written out fuses with its neighbours, and a true reduction does not.
    written_out: bool

    def spread(self, x: Array, var: Var) -> Array:
        """Return `x` with the axis of runs, which a value that all runs share lacks."""
        return self.broadcast(x, var, var.aval.shape)

    def broadcast(self, x: Array, var: Var, shape: tuple[int, ...]) -> Array:
        rank = var.aval.ndim
        axes = [*range(rank), *[len(shape)] * (x.ndim - rank)]
        return lax.broadcast_in_dim(x, (*shape, self.runs), axes)


def in_lanes(function: Callable[..., PyTree], axes: PyTree, lanes: Lanes) -> Callable[..., PyTree]:
    """Return what `vmap(function, axes, -1)` would, where `axes` holds −1 or None.

    Custom derivatives are dropped, so differentiate inside `function` and not around the result.
    """

    def batched(*arguments: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)
        marks = jax.tree.map(lambda axis: axis is not None, axes, is_leaf=lambda axis: axis is None)
        flags = jax.tree.leaves(jax.tree.broadcast(marks, arguments))
        one = [
            jax.ShapeDtypeStruct(x.shape[: x.ndim - flag], x.dtype, weak_type=x.weak_type)
            for x, flag in zip(map(jax.typeof, leaves), flags, strict=True)
        ]
        program = traced(function, structure.unflatten(one))
        results = _evaluate(lanes, program.jaxpr, program.captured, leaves)
        results = map(lanes.spread, results, program.jaxpr.outvars)
        return jax.tree.unflatten(jax.tree.structure(program.shapes), results)

    return batched


def usually_shared(function: Callable[[Array], PyTree], indices: Array) -> PyTree:
    """Use the first run's indices if all runs have them: whole vectors are then read at once."""
    first = functools.partial(checkpoint_name, name=_FIRST_RUN)
    strays = checkpoint_name((indices.ravel() != first(indices.ravel())).any(), _ANY_RUN)
    return lax.cond(strays, function, lambda indices: function(first(indices)), indices)


def _across_runs(lanes: Lanes, eqn: Eqn, x: Array) -> Array:
    """A name changes nothing, except these two, which give a value that all runs share."""
    if eqn.params["name"] == _FIRST_RUN:
        return x[..., 0]
    return x.any(axis=-1) if eqn.params["name"] == _ANY_RUN else x


def _evaluate(
    lanes: Lanes, jaxpr: Jaxpr, consts: Sequence[Array], arguments: Sequence[Array]
) -> list[Array]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

    def read(var: Var) -> Array:
        x = var.val if is_literal(var) else values[var]
        return x if isinstance(x, jax.Array) else jnp.asarray(x, var.aval.dtype)

    for eqn in jaxpr.eqns:
        results = _apply(lanes, eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(lanes: Lanes, eqn: Eqn, inputs: list[Array]) -> PyTree:
    name, flags = eqn.primitive.name.replace("-", "_"), _flags(inputs, eqn.invars)
    if name in CALLS:
        return _call(lanes, eqn.params[CALLS[name]], inputs)
    if name in _LOOPS and any(flags) and not eqn.params.get("branches_platforms"):
        return _LOOPS[name](lanes, eqn, inputs)
    results = None
    if name in KEY_RULES and any(flags) and hashes_counters(eqn, inputs[0]):
        if 0 < eqn.outvars[0].aval.size < 2**31:
            results = KEY_RULES[name](lanes, eqn, *inputs)
    elif name in RULES and _are_ordinary(lanes, *eqn.invars, *eqn.outvars):
        if any(flags) or name == "optimization_barrier":
            results = RULES[name](lanes, eqn, *inputs)
        elif lanes.written_out and name in _NOT_NATIVE:
            # All runs share this one, but as it stands it would cost the loop its native form.
            alone = RULES[name](lanes._replace(runs=1), eqn, inputs[0][..., None], *inputs[1:])
            results = None if alone is None else alone[..., 0]
    if results is not None:
        return results
    if not any(flags):
        return bind(eqn, *inputs)
    axes = [-1 if flag else None for flag in flags]
    return jax.vmap(functools.partial(bind, eqn), axes, -1)(*inputs)


def _are_ordinary(lanes: Lanes, *variables: Var) -> bool:
    """The rules are for arrays of numbers, not empty, whose positions fit an int32."""
    return all(not is_key(x.aval) and 0 < x.aval.size * lanes.runs < 2**31 for x in variables)


def _call(lanes: Lanes, closed: Jaxpr, inputs: Sequence[Array]) -> list[Array]:
    return _evaluate(lanes, getattr(closed, "jaxpr", closed), getattr(closed, "consts", ()), inputs)


def _flags(values: Sequence[Array], variables: Sequence[Var]) -> list[bool]:
    return [x.ndim > var.aval.ndim for x, var in zip(values, variables, strict=True)]


# Loops and branches


def _may_vary(jaxpr: Jaxpr, flags: Sequence[bool]) -> list[bool]:
    """Say which results may differ between runs, given which arguments do."""
    varying = {var for var, flag in zip(jaxpr.invars, flags, strict=True) if flag}

    def varies(var: Var) -> bool:
        return not is_literal(var) and var in varying

    for eqn in jaxpr.eqns:
        if any(map(varies, eqn.invars)):
            varying.update(eqn.outvars)
    return list(map(varies, jaxpr.outvars))


def _settled(body: Jaxpr, before: list[bool], carry: list[bool], after: list[bool]) -> list[bool]:
    """Say which of a loop's carried values differ between runs, sooner or later."""
    while True:
        results = _may_vary(body.jaxpr, before + carry + after)
        if (wider := [a or b for a, b in zip(carry, results, strict=False)]) == carry:
            return carry
        carry = wider


def _spread(
    lanes: Lanes, values: Sequence[Array], variables: Sequence[Var], flags: list[bool]
) -> list[Array]:
    triples = zip(values, variables, flags, strict=False)
    return [lanes.spread(x, var) if flag else x for x, var, flag in triples]


def _scan(lanes: Lanes, eqn: Eqn, inputs: list[Array]) -> list[Array]:
    body, flags = eqn.params["jaxpr"], _flags(inputs, eqn.invars)

    def unstacked(outer: Sequence[Var], inner: Sequence[Var]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    end = unstacked(eqn.invars, body.jaxpr.invars)
    carried = unstacked(eqn.outvars, body.jaxpr.outvars)
    start = end - carried
    varying = _settled(body, flags[:start], flags[start:end], flags[end:])

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _call(lanes, body, inputs[:start] + carry + rows)
        return _spread(lanes, results, eqn.outvars, varying), results[carried:]

    first = _spread(lanes, inputs[start:end], eqn.outvars, varying)
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    stacked = eqn.outvars[carried:]
    if lanes.written_out and options["length"] and _are_ordinary(lanes, *stacked):
        flags = _may_vary(body.jaxpr, flags[:start] + varying + flags[end:])[carried:]
        stacks = [_blank(lanes, var.aval, flag) for var, flag in zip(stacked, flags, strict=True)]
        return _filled(step, first, inputs[end:], stacks, **options)
    # On a GPU a small turn costs mostly launches, for its counter and its copies.
    if max(x.aval.size for x in (*eqn.invars, *eqn.outvars)) <= _SMALL:
        options["unroll"] = max(options["unroll"], _UNROLLED_TURNS)
    carry, stacks = lax.scan(step, first, inputs[end:], **options)
    return carry + stacks


def _blank(lanes: Lanes, like: Aval, varying: bool) -> Array:
    """Zeros, made flat: LLVM would fill a short last axis number by number."""
    shape = (*like.shape, *[lanes.runs] * varying)
    return lanes.barrier(jnp.zeros(math.prod(shape), like.dtype)).reshape(shape)


def _filled(
    step: Callable[..., PyTree],
    first: PyTree,
    rows: PyTree,
    stacks: PyTree,
    length: int,
    reverse: bool,
    unroll: int,
) -> list[Array]:
    """Do as `lax.scan` does, but put the results into `stacks`."""

    def turn(i: Array, both: PyTree) -> PyTree:
        i = length - 1 - i if reverse else i
        carry, results = step(both[0], [take(x, i) for x in rows])
        # A result may be shared after all, where `_may_vary` could not rule the other out.
        results = [
            lax.broadcast_in_dim(x, stack.shape[1:], range(x.ndim))
            for x, stack in zip(results, both[1], strict=True)
        ]
        return carry, [put(stack, x, i) for stack, x in zip(both[1], results, strict=True)]

    limits = np.int32(0), np.int32(length)
    carry, stacks = lax.fori_loop(*limits, turn, (first, stacks), unroll=unroll)
    return carry + stacks


def _while(lanes: Lanes, eqn: Eqn, inputs: list[Array]) -> list[Array]:
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    flags, middle = _flags(inputs, eqn.invars), eqn.params["cond_nconsts"]
    start = middle + eqn.params["body_nconsts"]
    varying = _settled(body, flags[middle:start], flags[start:], [])
    (uneven,) = _may_vary(test.jaxpr, flags[:middle] + varying)
    varying = [True] * len(varying) if uneven else varying

    def goes_on(carry: list[Array]) -> Array:
        return _call(lanes, test, inputs[:middle] + carry)[0]

    def step(carry: list[Array]) -> list[Array]:
        new = _spread(lanes, _call(lanes, body, inputs[middle:start] + carry), eqn.outvars, varying)
        return list(map(functools.partial(_select, goes_on(carry)), new, carry)) if uneven else new

    first = _spread(lanes, inputs[start:], eqn.outvars, varying)
    return lax.while_loop(lambda carry: goes_on(carry).any(), step, first)


def _select(mask: Array | bool, chosen: Array, other: Array) -> Array:
    return lax.select(jnp.broadcast_to(mask, chosen.shape), chosen, other)


def _cond(lanes: Lanes, eqn: Eqn, inputs: list[Array]) -> list[Array]:
    index, operands = inputs[0], inputs[1:]

    def branch(closed: Jaxpr) -> list[Array]:
        return list(map(lanes.spread, _call(lanes, closed, operands), eqn.outvars))

    branches = [functools.partial(branch, closed) for closed in eqn.params["branches"]]
    if not index.ndim:
        return lax.switch(index, branches)
    results = branches[0]()
    for i, other in enumerate(branches[1:], 1):
        results = list(map(functools.partial(_select, index == i), other(), results))
    return results


# Arithmetic and shapes


def _elementwise(lanes: Lanes, eqn: Eqn, *inputs: Array) -> Array:
    shape = eqn.outvars[0].aval.shape
    operands = (lanes.broadcast(x, var, shape) for x, var in zip(inputs, eqn.invars, strict=True))
    return bind(eqn, *operands)


def _convert(lanes: Lanes, eqn: Eqn, x: Array) -> Array:
    # LLVM fills only half of each vector in a float32 loop that reads one float64.
    result = _elementwise(lanes, eqn, x)
    narrows = lanes.written_out and result.dtype.itemsize == 4 < x.dtype.itemsize
    return lanes.barrier(result.ravel()).reshape(result.shape) if narrows else result


def _unchanged(lanes: Lanes, eqn: Eqn, *inputs: Array) -> Array:
    """For operations that name their axes from the front."""
    return bind(eqn, *map(lanes.spread, inputs, eqn.invars))


def _broadcast(lanes: Lanes, eqn: Eqn, x: Array) -> Array:
    shape, axes = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    return lax.broadcast_in_dim(x, (*shape, lanes.runs), (*axes, len(shape)))


def _reshape(lanes: Lanes, eqn: Eqn, x: Array) -> Array | None:
    if eqn.params.get("dimensions") is None:
        return lax.reshape(x, (*eqn.outvars[0].aval.shape, lanes.runs))


def _transpose(lanes: Lanes, eqn: Eqn, x: Array) -> Array:
    return lax.transpose(x, (*eqn.params["permutation"], x.ndim - 1))


def _slice(lanes: Lanes, eqn: Eqn, x: Array) -> Array:
    first, last, strides = (eqn.params[k] for k in ("start_indices", "limit_indices", "strides"))
    return lax.slice(x, (*first, 0), (*last, lanes.runs), strides and (*strides, 1))


def _pad(lanes: Lanes, eqn: Eqn, x: Array, filling: Array) -> Array | None:
    if not filling.ndim:
        return lax.pad(x, filling, (*eqn.params["padding_config"], (0, 0, 0)))


# Indexing. A window has a size on each axis of the array, and a start, which XLA moves into range.


def _clamped(start: Array, most: int) -> Array:
    """Return `start` moved into 0 … most, in its own type, which may be too narrow for `most`."""
    number = start.dtype.type
    return lax.clamp(number(0), start, number(min(most, np.iinfo(start.dtype).max)))


def _placed(
    starts: Sequence[Array], shape: Sequence[int], sizes: Sequence[int]
) -> tuple[list[Array], Array]:
    """Return the starts in range as int32, and whether each window was in range already."""
    moved = [_clamped(i, n - size) for i, n, size in zip(starts, shape, sizes, strict=True)]
    inside = functools.reduce(jnp.logical_and, map(jnp.equal, starts, moved), jnp.asarray(True))
    return [
        jnp.int32(0) if n == size else i.astype(jnp.int32)
        for i, n, size in zip(moved, shape, sizes, strict=True)
    ], inside


def _starts(eqn: Eqn, indices: Array, indexed: Axes, paired: Axes, partners: Axes) -> list[Array]:
    """Return a gather's or a scatter's start on each axis, broadcastable to [*batch, runs]."""
    table, listed = (var.aval for var in eqn.invars[:2])
    indices = indices if indices.ndim > listed.ndim else indices[..., None]
    starts = dict(zip(indexed, rows_of(indices, listed.ndim - 1), strict=True))
    for axis, partner in zip(paired, partners, strict=True):  # from a vmap inside the run
        starts[axis] = lax.broadcasted_iota(jnp.int32, (*listed.shape[:-1], 1), partner)
    return [starts.get(axis, jnp.int32(0)) for axis in range(table.ndim)]


def _position(starts: Sequence[Array], shape: Sequence[int]) -> Array:
    flat = jnp.int32(0)
    for i, length in zip(starts, shape, strict=True):
        flat = flat * length + i
    return flat


def _read(
    lanes: Lanes,
    x: Array,
    starts: Sequence[Array],
    sizes: Sequence[int],
    batch: tuple[int, ...] = (),
) -> Array:
    """Return each run's windows, as [*batch, *sizes, runs].

    They come from the flat array, one number at a time: XLA would transpose the whole of any other.
    """
    shape, own = x.shape[: len(sizes)], x.shape[len(sizes) :]
    width, result = math.prod(sizes), (*batch, *sizes, lanes.runs)
    if lanes.written_out and width == sizes[-1] == shape[-1] > 1:
        rows = jnp.broadcast_to(_position(starts[:-1], shape[:-1]), (*batch, lanes.runs))
        return _rows(lanes, x.reshape(-1, width, *own), rows).reshape(result)
    flat = jnp.broadcast_to(_position(starts, shape), (*batch, lanes.runs))
    if width == 1 and batch and math.prod(shape) <= _SELECTS:
        return _chosen(rows_of(x.reshape(-1, *own), 0), flat).reshape(result)
    flat = lax.broadcast_in_dim(flat, result, (*range(len(batch)), len(result) - 1))
    for axis, size in enumerate(sizes):
        if size > 1:
            offsets = lax.broadcasted_iota(jnp.int32, result, len(batch) + axis)
            flat += offsets * math.prod(shape[axis + 1 :])
    if own:
        flat = flat * lanes.runs + jnp.arange(lanes.runs, dtype=jnp.int32)
    return _fetch(lanes, x, flat) if lanes.written_out else gather(x.reshape(-1), flat)


def _fetch(lanes: Lanes, x: Array, places: Array) -> Array:
    """Read from the flat array in a loop that does nothing else.

    The loop is often scalar code, as with AVX2, and then so is all that is fused to it. JAX 0.10
    would even undo the flattening there, by dividing.
    """
    flat, places = lanes.barrier(x.reshape(-1)), lanes.barrier(places.astype(np.uint32))
    return lanes.barrier(gather(flat, places))


def _chosen(options: list[Array], index: Array) -> Array:
    """Return options[index]. Each bit of the index halves the options."""
    options, bit = [jnp.broadcast_to(x, index.shape) for x in options], 1
    while len(options) > 1:
        odd, pairs = index & bit != 0, zip(options[::2], options[1::2], strict=False)
        options = [lax.select(odd, b, a) for a, b in pairs] + options[len(options) // 2 * 2 :]
        bit *= 2
    return options[0]


def _rows(lanes: Lanes, table: Array, rows: Array) -> Array:
    """Return table[rows] for each run, as [*rows, width, runs]."""
    width = table.shape[1]
    if table.ndim == 2 and 4 <= width <= _SELECTS:
        # Copying a shared row whole and then transposing beats reading number by number.
        whole = lanes.barrier(gather(lanes.barrier(table), lanes.barrier(rows.astype(np.uint32))))
        return lanes.barrier(jnp.stack(rows_of(whole, whole.ndim - 1), axis=-2))
    flat = rows[..., None, :] * width + jnp.arange(width, dtype=jnp.int32)[:, None]
    if table.ndim > 2:
        flat = flat * lanes.runs + jnp.arange(lanes.runs, dtype=jnp.int32)
    return _fetch(lanes, table, flat)


def _write(
    lanes: Lanes,
    x: Array,
    starts: Sequence[Array],
    blocks: Array,
    inside: Array | None,
    merge: Merge,
) -> Array:
    """Merge `blocks`, [count, *sizes, runs], into x in their order: a native loop cannot scatter.

    `starts` and `inside` are [count, runs], or [count, 1] if shared. None stands for all inside.
    """
    count, *sizes, _ = blocks.shape
    shape, zero = x.shape[:-1], cast(Array, np.int32(0))
    moving = {axis: i for axis, i in enumerate(starts) if sizes[axis] < shape[axis]}
    moving, blocks, inside = lanes.barrier((moving, blocks, inside))

    def merged(old: Array, block: Array, hit: Array | bool | None) -> Array:
        new = merge(old, jnp.broadcast_to(block, old.shape))
        return new if hit is None else _select(hit, new, old)

    def in_place(k: Array, x: Array, lane: Array | None = None) -> Array:
        """Write block k of one run, or with `lane` None of all."""
        first = zero if lane is None else lane.astype(jnp.int32)
        corner = [take(moving[a], k, first) if a in moving else zero for a in range(len(shape))]
        corner.append(first)
        block = take(blocks, k, *[None] * len(shape), lane).reshape(*sizes, -1)
        old = lax.dynamic_slice(x, corner, block.shape, allow_negative_indices=False)
        new = merged(old, block, None if inside is None else take(inside, k, lane))
        return lax.dynamic_update_slice(x, new, corner, allow_negative_indices=False)

    def run_by_run(k: Array, x: Array) -> Array:
        return lax.fori_loop(zero, np.int32(lanes.runs), lambda lane, x: in_place(k, x, lane), x)

    def by_mask(k: Array, x: Array) -> Array:
        hit = True if inside is None else take(inside, k)
        for axis, i in moving.items():
            hit &= lax.broadcasted_iota(jnp.int32, x.shape, axis) == take(i, k)
        return merged(x, take(blocks, k), hit)

    small = math.prod(shape) <= _MASKED * math.prod(sizes)
    if all(i.shape[1] == 1 for i in moving.values()):
        one = in_place
    elif small and all(sizes[axis] == 1 for axis in moving):
        one = by_mask
    elif math.prod(sizes) == 1 and inside is None:
        places = _position(starts, shape) * lanes.runs + jnp.arange(lanes.runs, dtype=jnp.int32)
        return _write_numbers(merge, *lanes.barrier((x, places.astype(np.uint32), blocks)))
    else:
        one = run_by_run
    return one(zero, x) if count == 1 else lax.fori_loop(zero, np.int32(count), one, x)


def _write_numbers(merge: Merge, x: Array, places: Array, numbers: Array) -> Array:
    """In one flat loop, whose unsigned indices need one test of their range and not two."""

    def one(i: Array, flat: Array) -> Array:
        at = [i.astype(np.uint32)]
        place, number = (lax.dynamic_slice(y.ravel(), at, [1]) for y in (places, numbers))
        new = merge(lax.dynamic_slice(flat, list(place), [1]), number)
        return lax.dynamic_update_slice(flat, new, list(place))

    return lax.fori_loop(0, places.size, one, x.ravel()).reshape(x.shape)


def _dynamic_slice(lanes: Lanes, eqn: Eqn, x: Array, *corner: Array) -> Array:
    sizes = eqn.params["slice_sizes"]
    if any(i.ndim for i in corner):
        return _read(lanes, x, _placed(corner, eqn.invars[0].aval.shape, sizes)[0], sizes)
    if lanes.written_out and len(sizes) > 1 and sizes[1:] == x.shape[1:-1]:
        # Flat, since LLVM would copy or convert a short last axis number by number. Bytes are
        # successors, which have several readers and so are copied in any case.
        rows = x.reshape(len(x), -1)
        rows = lax.dynamic_slice_in_dim(rows, corner[0], sizes[0], allow_negative_indices=False)
        return (lanes.barrier(rows) if x.dtype == np.int8 else rows).reshape(*sizes, lanes.runs)
    start = (*corner, np.zeros((), corner[0].dtype) if corner else 0)
    return lax.dynamic_slice(x, start, (*sizes, lanes.runs), allow_negative_indices=False)


def _dynamic_update(lanes: Lanes, eqn: Eqn, x: Array, block: Array, *corner: Array) -> Array | None:
    x, block = map(lanes.spread, (x, block), eqn.invars)
    if not any(i.ndim for i in corner):
        start = (*corner, np.zeros((), corner[0].dtype) if corner else 0)
        return lax.dynamic_update_slice(x, block, start, allow_negative_indices=False)
    if lanes.written_out:
        starts = [i.reshape(1, -1) for i in _placed(corner, x.shape[:-1], block.shape[:-1])[0]]
        return _write(lanes, x, starts, block[None], None, _replace)


def _gather(lanes: Lanes, eqn: Eqn, x: Array, indices: Array) -> Array | None:
    numbers, sizes, mode = (eqn.params[k] for k in ("dimension_numbers", "slice_sizes", "mode"))
    (table, listed), rank = (var.aval for var in eqn.invars), eqn.outvars[0].aval.ndim
    if not table.ndim or (table.ndim > 1 and not lanes.written_out):
        return None
    if indices.ndim == listed.ndim:  # the runs are one more axis of each window
        numbers = numbers._replace(offset_dims=(*numbers.offset_dims, rank))
        sizes, filling = (*sizes, lanes.runs), eqn.params["fill_value"]
        return lax.gather(x, indices, numbers, sizes, mode=mode, fill_value=filling)
    if mode == _Mode.FILL_OR_DROP:  # JAX first narrows these indices, a uint64 by its version
        if indices.dtype == np.uint64:
            return None
        indices = indices.astype(jnp.int32)
    paired, batch = numbers.operand_batching_dims, listed.shape[:-1]
    indexed, partners = numbers.start_index_map, numbers.start_indices_batching_dims
    starts, inside = _placed(_starts(eqn, indices, indexed, paired, partners), table.shape, sizes)
    kept = [n for a, n in enumerate(sizes) if a not in (*numbers.collapsed_slice_dims, *paired)]
    found = _read(lanes, x, starts, sizes, batch).reshape(*batch, *kept, lanes.runs)
    if mode == _Mode.FILL_OR_DROP:
        inside = jnp.broadcast_to(inside, (*batch, lanes.runs))
        inside = inside.reshape(*batch, *[1] * len(kept), -1)
        found = _select(inside, found, lax.full_like(found, eqn.params["fill_value"]))
    return jnp.moveaxis(found, range(len(batch), rank), numbers.offset_dims)


def _replace(old: Array, new: Array) -> Array:
    return new


def _scatter(
    merge: Merge, lanes: Lanes, eqn: Eqn, x: Array, indices: Array, updates: Array
) -> Array | None:
    numbers, (table, listed, given) = eqn.params["dimension_numbers"], (v.aval for v in eqn.invars)
    applies_a_function = merge is _replace and eqn.params["update_jaxpr"] is not None
    if not lanes.written_out or applies_a_function or (x.dtype == bool and merge is not _replace):
        return None
    paired, window = numbers.operand_batching_dims, numbers.update_window_dims
    batch = listed.shape[:-1]
    lengths, single = iter(given.shape[a] for a in window), (*numbers.inserted_window_dims, *paired)
    sizes = [1 if axis in single else next(lengths) for axis in range(table.ndim)]
    indexed, partners = numbers.scatter_dims_to_operand_dims, numbers.scatter_indices_batching_dims
    starts, inside = _placed(_starts(eqn, indices, indexed, paired, partners), table.shape, sizes)

    def listing(i: Array) -> Array:
        runs = i.shape[-1] if i.ndim else 1
        return jnp.broadcast_to(i, (*batch, runs)).reshape(math.prod(batch), -1)

    x, updates = lanes.spread(x, eqn.invars[0]), lanes.spread(updates, eqn.invars[2])
    blocks = jnp.moveaxis(updates, window, range(len(batch), given.ndim))
    blocks = blocks.reshape(-1, *sizes, lanes.runs)
    # Unless it is told to clip, XLA drops a window that does not fit.
    inside = None if eqn.params["mode"] == _Mode.CLIP else listing(inside)
    return _write(lanes, x, list(map(listing, starts)), blocks, inside, merge)


# Reductions and products


def _is_half(dtype: np.dtype) -> bool:
    """XLA adds these up in float32, so a sum written out would round more."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _reduction(step: Merge, lanes: Lanes, eqn: Eqn, x: Array) -> Array:
    if not lanes.written_out or _is_half(x.dtype):
        return _unchanged(lanes, eqn, x)
    for axis in sorted(eqn.params["axes"], reverse=True):
        x = fold(step, x, axis, lanes.barrier)
    return x


def _position_of_best(beats: Merge, lanes: Lanes, eqn: Eqn, x: Array) -> Array:
    """The first of equals wins, and so does the first NaN."""
    (axis,), number = eqn.params["axes"], np.dtype(eqn.params["index_dtype"]).type
    if not lanes.written_out or x.shape[axis] > UNROLL:
        return _unchanged(lanes, eqn, x)
    best, *others = rows_of(lanes.barrier(x), axis)
    position = jnp.zeros(best.shape, number)
    for i, row in enumerate(others, 1):
        wins = beats(row, best) | ((row != row) & (best == best))
        best, position = lax.select(wins, row, best), jnp.where(wins, number(i), position)
    return lanes.barrier(position)


def _dot(lanes: Lanes, eqn: Eqn, left: Array, right: Array) -> Array | None:
    (summed, paired), result = eqn.params["dimension_numbers"], eqn.outvars[0].aval
    variables, count = eqn.invars, math.prod(left.shape[axis] for axis in summed[0])
    shared = any(x.ndim == var.aval.ndim for x, var in zip((left, right), variables, strict=True))
    widens = np.can_cast(left.dtype, result.dtype) and np.can_cast(right.dtype, result.dtype)
    if result.dtype == bool or _is_half(result.dtype) or not widens:
        return None
    if shared and count > FOLD and (not lanes.written_out or count * result.size > _MATRIX_PRODUCT):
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
        if lanes.written_out:
            return fold(lax.add, a * b, 0, lanes.barrier)
        return jnp.sum(a * b, axis=0, dtype=result.dtype)
    a, b = ([lax.broadcast_in_dim(row, shape, at) for row in rows_of(x, 0)] for x, at in operands)
    return lanes.barrier(add_up(list(map(lax.mul, a, b))))


# Random numbers. Each is the hash of a counter under a key.


def _words(keys: Array) -> list[Array]:
    return rows_of(jax.random.key_data(keys), keys.ndim)


def _hashed(
    lanes: Lanes, eqn: Eqn, keys: Array, counters: Array | None = None
) -> tuple[Array, Array]:
    """By default each key counts through the axes that the result has beyond the keys'."""
    var, shape = eqn.invars[0], eqn.outvars[0].aval.shape
    if counters is None:
        own = shape[var.aval.ndim :]
        counters = lax.iota(np.uint32, math.prod(own)).reshape(*own, 1)
    high, low = (lanes.broadcast(word, var, shape) for word in _words(keys))
    return threefry(high, low, jnp.broadcast_to(counters, (*shape, lanes.runs)))


def _new_keys(lanes: Lanes, eqn: Eqn, keys: Array, data: Array | None = None) -> Array:
    if data is not None:
        data = lanes.broadcast(data, eqn.invars[1], eqn.outvars[0].aval.shape).astype(np.uint32)
    words = together(*_hashed(lanes, eqn, keys, data), lanes.barrier)
    return jax.random.wrap_key_data(jnp.stack(words, -1), impl="threefry2x32")


def _random_bits(lanes: Lanes, eqn: Eqn, keys: Array) -> Array:
    (high, low), dtype = _hashed(lanes, eqn, keys), eqn.outvars[0].aval.dtype
    return lanes.barrier(joined(high, low) if dtype.itemsize == 8 else (high ^ low).astype(dtype))


KEY_RULES: dict[str, Callable[..., PyTree]] = {
    "random_bits": _random_bits,
    "random_fold_in": _new_keys,
    "random_split": _new_keys,
    "random_unwrap": lambda lanes, eqn, keys: jnp.stack(_words(keys), -2),
}
_LOOPS = {"scan": _scan, "while": _while, "cond": _cond}
_FROM_THE_FRONT = "concatenate cummax cummin cumprod cumsum rev split squeeze stack unstack"
_MERGES = {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "min": lax.min, "max": lax.max}
_REDUCTIONS = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}
_NOT_NATIVE: dict[str, Callable[..., PyTree]] = {
    "scatter": functools.partial(_scatter, _replace),
    **{f"scatter_{name}": functools.partial(_scatter, merge) for name, merge in _MERGES.items()},
    "dot_general": _dot,
}
RULES: dict[str, Callable[..., PyTree]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_FROM_THE_FRONT.split(), _unchanged),
    **{f"reduce_{name}": functools.partial(_reduction, step) for name, step in _REDUCTIONS.items()},
    **_NOT_NATIVE,
    "argmax": functools.partial(_position_of_best, lax.gt),
    "argmin": functools.partial(_position_of_best, lax.lt),
    "convert_element_type": _convert,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "name": _across_runs,
    "optimization_barrier": lambda lanes, eqn, *values: lanes.barrier(values),
}
