"""Traced code as data, for the layouts that inspect or rewrite it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.core
from jax.interpreters.partial_eval import dce_jaxpr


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
