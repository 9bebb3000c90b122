"""Traced code as data, for the layouts that inspect or rewrite it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.core
from jax.interpreters.partial_eval import dce_jaxpr

_ELEMENTWISE = """abs add add_any and atan2 ceil clamp clz convert_element_type copy cos div eq erf
    erf_inv exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne
    neg not or population_count pow rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sqrt square stop_gradient sub tanh threefry2x32 xor"""
ELEMENTWISE = tuple(_ELEMENTWISE.split())


class Traced(NamedTuple):
    jaxpr: Any
    consts: list[Any]
    result: Any  # the structure of what the function returns

    def __call__(self, *leaves: Any) -> Any:
        return self.result.unflatten(jax.core.eval_jaxpr(self.jaxpr, self.consts, *leaves))


def traced(function: Callable[..., Any], arguments: Any) -> Traced:
    """Trace `function(*arguments)`, and drop whatever its result does not need."""
    closed, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
    return Traced(jaxpr, list(closed.consts), jax.tree.structure(shapes))


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yield every operation, also those inside loops and calls."""
    for line in jaxpr.eqns:
        yield line
        for inner in jax.tree.leaves(line.params):
            if hasattr(inner, "eqns"):
                yield from equations(inner)
