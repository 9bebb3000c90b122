"""The backward pass over the steps of an episode."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Out = TypeVar("Out")
Values = TypeVar("Values")


def backward(
    backup: Callable[[Values, Array], tuple[Values, Out]], terminal: Values, horizon: int
) -> tuple[Values, Out]:
    """Apply `backup(V_{h+1}, h) -> (V_h, out)` from the last step to the first."""
    return lax.scan(backup, terminal, jnp.arange(horizon, dtype=jnp.int32), reverse=True)


def capped(q: Array, cap: Array) -> Array:
    return jnp.minimum(cap, q)
