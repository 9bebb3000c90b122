"""Batch the code of one run with the runs on the last axis, so that each SIMD lane holds a run.

This is vmap by another rule: vmap puts the runs first, and then a small model's short rows leave
most of each vector empty. A value that differs between runs is known by its one extra axis. An
operation without a rule here goes through vmap, so any code works.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lsvi_jax.backends.internals import is_literal, traced
from lsvi_jax.backends.lane_rules import RULES, Lanes, add_rows
from lsvi_jax.primitives.indexing import put, take

_UNROLLED_TURNS, _SMALL = 5, 2048
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


def in_lanes(function: Callable[..., Any], axes: Any, lanes: Lanes) -> Callable[..., Any]:
    """Return what `vmap(function, axes, -1)` would, where `axes` holds −1 or None."""

    def batched(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        marks = jax.tree.map(lambda axis: axis is not None, axes, is_leaf=lambda axis: axis is None)
        flags = jax.tree.leaves(jax.tree.broadcast(marks, arguments))
        one = [
            jax.ShapeDtypeStruct(x.shape[: x.ndim - flag], x.dtype)
            for x, flag in zip(leaves, flags, strict=True)
        ]
        program = traced(function, structure.unflatten(one))
        results = _evaluate(lanes, program.jaxpr, program.consts, leaves)
        return program.result.unflatten(map(lanes.spread, results, program.jaxpr.outvars))

    return batched


def _evaluate(
    lanes: Lanes, jaxpr: Any, consts: Sequence[Any], arguments: Sequence[Any]
) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

    def read(var: Any) -> Any:
        kind = var.aval.dtype
        return jnp.asarray(var.val, kind) if is_literal(var) else values[var]

    for eqn in jaxpr.eqns:
        inputs, name = list(map(read, eqn.invars)), eqn.primitive.name
        if eqn.params.get("name") == "add_rows" and [x.aval.ndim for x in eqn.invars] == [
            2,
            2,
            1,
        ]:
            results = add_rows(lanes, eqn, *inputs)
        elif name in _CALLS:
            results = _call(lanes, eqn.params[_CALLS[name]], inputs)
        elif not any(_flags(inputs, eqn.invars)) and name not in _OWN:
            results = _bind(eqn, *inputs)
        elif name in _LOOPS and not eqn.params.get("branches_platforms"):
            results = _LOOPS[name](lanes, eqn, inputs)
        else:
            results = RULES[name](lanes, eqn, *inputs) if name in RULES else None
            if results is None:
                axes = [-1 if flag else None for flag in _flags(inputs, eqn.invars)]
                results = jax.vmap(functools.partial(_bind, eqn), axes, -1)(*inputs)
        values.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
    return list(map(read, jaxpr.outvars))


def _bind(eqn: Any, *inputs: Any) -> Any:
    return eqn.primitive.bind(*inputs, **eqn.params)


def _call(lanes: Lanes, closed: Any, inputs: Sequence[Any]) -> list[Any]:
    return _evaluate(lanes, getattr(closed, "jaxpr", closed), getattr(closed, "consts", ()), inputs)


def _flags(values: Sequence[Any], variables: Sequence[Any]) -> list[bool]:
    return [x.ndim > var.aval.ndim for x, var in zip(values, variables, strict=True)]


def _may_vary(jaxpr: Any, flags: Sequence[bool]) -> list[bool]:
    """Say which results may differ between runs, given which arguments do."""
    varying = {var for var, flag in zip(jaxpr.invars, flags, strict=True) if flag}

    def varies(var: Any) -> bool:
        return not is_literal(var) and var in varying

    for eqn in jaxpr.eqns:
        if any(map(varies, eqn.invars)):
            varying.update(eqn.outvars)
    return list(map(varies, jaxpr.outvars))


def _settled(body: Any, before: list[bool], carry: list[bool], after: list[bool]) -> list[bool]:
    """Say which of a loop's carried values differ between runs, sooner or later."""
    while True:
        results = _may_vary(body.jaxpr, before + carry + after)
        if (wider := [a or b for a, b in zip(carry, results, strict=False)]) == carry:
            return carry
        carry = wider


def _spread(
    lanes: Lanes, values: Sequence[Any], variables: Sequence[Any], flags: list[bool]
) -> list[Any]:
    triples = zip(values, variables, flags, strict=False)
    return [lanes.spread(x, var) if flag else x for x, var, flag in triples]


def _scan(lanes: Lanes, eqn: Any, inputs: list[Any]) -> list[Any]:
    body, flags = eqn.params["jaxpr"], _flags(inputs, eqn.invars)

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    end, carried = (
        unstacked(eqn.invars, body.jaxpr.invars),
        unstacked(eqn.outvars, body.jaxpr.outvars),
    )
    start = end - carried
    varying = _settled(body, flags[:start], flags[start:end], flags[end:])

    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _call(lanes, body, inputs[:start] + carry + rows)
        return _spread(lanes, results, eqn.outvars, varying), results[carried:]

    first = _spread(lanes, inputs[start:end], eqn.outvars, varying)
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    if lanes.written_out and options["length"]:
        flags = _may_vary(body.jaxpr, flags[:start] + varying + flags[end:])[carried:]
        stacks = [
            _blank(lanes, var.aval, flag)
            for var, flag in zip(eqn.outvars[carried:], flags, strict=True)
        ]
        return _filled(step, first, inputs[end:], stacks, **options)
    # On a GPU a small turn costs mostly launches, for its counter and its copies.
    if max(x.aval.size for x in (*eqn.invars, *eqn.outvars)) <= _SMALL:
        options["unroll"] = max(options["unroll"], _UNROLLED_TURNS)
    carry, stacked = lax.scan(step, first, inputs[end:], **options)
    return carry + stacked


def _blank(lanes: Lanes, like: Any, varying: bool) -> Any:
    """Zeros, made flat: LLVM would fill a short last axis number by number."""
    shape = (*like.shape, *[lanes.runs] * varying)
    return lanes.barrier(jnp.zeros(math.prod(shape), like.dtype)).reshape(shape)


def _filled(
    step: Any, first: Any, rows: Any, stacks: Any, length: int, reverse: bool, unroll: int
) -> list[Any]:
    """Do as `lax.scan` does, but put the results into `stacks`."""

    def turn(i: Any, both: Any) -> Any:
        i = length - 1 - i if reverse else i
        carry, results = step(both[0], [take(x, i) for x in rows])
        # A result may be shared after all, where `_may_vary` could not rule the other out.
        results = [
            lax.broadcast_in_dim(x, stack.shape[1:], range(x.ndim))
            for x, stack in zip(results, both[1], strict=True)
        ]
        return carry, [put(stack, x, i) for stack, x in zip(both[1], results, strict=True)]

    carry, stacks = lax.fori_loop(
        np.int32(0), np.int32(length), turn, (first, stacks), unroll=unroll
    )
    return carry + stacks


def _while(lanes: Lanes, eqn: Any, inputs: list[Any]) -> list[Any]:
    test, body, flags = (
        eqn.params["cond_jaxpr"],
        eqn.params["body_jaxpr"],
        _flags(inputs, eqn.invars),
    )
    middle = eqn.params["cond_nconsts"]
    start = middle + eqn.params["body_nconsts"]
    varying = _settled(body, flags[middle:start], flags[start:], [])
    (uneven,) = _may_vary(test.jaxpr, flags[:middle] + varying)
    varying = [True] * len(varying) if uneven else varying

    def goes_on(carry: list[Any]) -> Any:
        return _call(lanes, test, inputs[:middle] + carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        new = _spread(lanes, _call(lanes, body, inputs[middle:start] + carry), eqn.outvars, varying)
        return list(map(functools.partial(_select, goes_on(carry)), new, carry)) if uneven else new

    first = _spread(lanes, inputs[start:], eqn.outvars, varying)
    return lax.while_loop(lambda carry: goes_on(carry).any(), step, first)


def _select(mask: Any, chosen: Any, other: Any) -> Any:
    return lax.select(jnp.broadcast_to(mask, chosen.shape), chosen, other)


def _cond(lanes: Lanes, eqn: Any, inputs: list[Any]) -> list[Any]:
    index, operands = inputs[0], inputs[1:]

    def branch(closed: Any) -> list[Any]:
        return list(map(lanes.spread, _call(lanes, closed, operands), eqn.outvars))

    branches = [functools.partial(branch, closed) for closed in eqn.params["branches"]]
    if not index.ndim:
        return lax.switch(index, branches)
    results = branches[0]()
    for i, other in enumerate(branches[1:], 1):
        results = list(map(functools.partial(_select, index == i), other(), results))
    return results


_LOOPS = {"scan": _scan, "while": _while, "cond": _cond}
_OWN = {"optimization_barrier"}
