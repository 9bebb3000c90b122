"""Control flow that stays cheap under vmap."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import ArrayLike

T = TypeVar("T")


def when(condition: ArrayLike, change: Callable[[T], T], value: T) -> T:
    """Return `change(value)` if `condition` holds, else `value`.

    It is a loop of at most one turn: unlike cond, vmap can skip it when no run needs it.
    """
    first = jnp.asarray(condition), value
    return lax.while_loop(lambda c: c[0], lambda c: (jnp.asarray(False), change(c[1])), first)[1]


def zeros_like_result(function: Callable[[], T]) -> T:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function))
