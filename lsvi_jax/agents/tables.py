"""The step of the backward pass that all finite models share: from Q to V and the best actions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from lsvi_jax.agents.points import Points
from lsvi_jax.kernels.policy import Greedy, greedy
from lsvi_jax.primitives.indexing import take
from lsvi_jax.task import Task


def checked_q(q: Any, shape: tuple[int, ...]) -> Array:
    """Return Q in float32 with the actions first."""
    if jnp.shape(q) != shape:
        raise ValueError(
            f"q must return one number for each pair, as phi.predict does: shape {shape}, not "
            f"{jnp.shape(q)}"
        )
    return q.astype(jnp.float32).T


def evaluate_table(task: Task, h: Array, q: Callable[[Points], Any], at: Points) -> tuple[Any, Any]:
    def one(table: Array) -> Greedy:
        table = checked_q(table, (task.states or 0, task.actions))
        if task.available is not None:
            table = jnp.where(take(task.available, h), table, -jnp.inf)
        return greedy(table, jnp.asarray(task.tolerance, jnp.float32))

    tables, structure = jax.tree.flatten(q(at))
    found = [one(table) for table in tables]
    return jax.tree.unflatten(structure, [x.values for x in found]), found
