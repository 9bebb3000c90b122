"""A Python function as a pytree, so that a plan that holds one can be stored and pass a jit."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lsvi_jax.backends.internals import eval_jaxpr
from lsvi_jax.primitives.pytrees import pytree, static


class _Program:
    """Traced code. Each tracing of a function makes a new one, so they compare by their text."""

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr

    @functools.cached_property
    def text(self) -> str:
        return str(self.jaxpr)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Program) and self.text == other.text)

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)


@pytree
class Closure:
    """A function that returns one array, and the arrays that it read from its surroundings."""

    captured: list[Array]
    program: _Program = static()

    @classmethod
    def of(cls, function: Callable[..., Array], *examples: Any) -> Self:
        traced = jax.make_jaxpr(lambda *arguments: function(*arguments))(*examples)
        return cls([jnp.asarray(x) for x in traced.consts], _Program(traced.jaxpr))

    def __call__(self, *arguments: Any) -> Array:
        return eval_jaxpr(self.program.jaxpr, self.captured, *jax.tree.leaves(arguments))[0]
