"""Indexing for the bundled simulators."""

from typing import Any

from jax import lax
from jaxtyping import Array


def take(table: Any, *index: Any) -> Array:
    """Return table[index], for traced indices that are not negative.

    Plain indexing would add numbers to the traced code, by which stored sweeps know a simulator.
    """
    for i in index:
        table = lax.dynamic_index_in_dim(table, i, keepdims=False, allow_negative_indices=False)
    return table
