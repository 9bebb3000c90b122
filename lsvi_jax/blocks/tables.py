"""The step of the backward pass that all finite models share: from Q to V and the best actions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lsvi_jax.blocks.points import Points
from lsvi_jax.kernels.policy import Greedy, greedy
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.replaceable import replaceable
from lsvi_jax.task import Task


class Elementwise(functools.partial[Any]):
    """Marks a `q` of ours that treats each pair alone, so the pairs may come in any shape."""


def checked_q(q: Any, shape: tuple[int, ...]) -> Array:
    """Return Q in float32 with the actions first."""
    if jnp.shape(q) != shape:
        raise ValueError(
            f"q must return one number for each pair, as phi.predict does: shape {shape}, not "
            f"{jnp.shape(q)}"
        )
    return q.astype(jnp.float32).T


class Pairs(NamedTuple):
    """All the pairs of a finite model in one row: action a in state s is number a·S + s."""

    points: Points
    length: int  # with any padding at the end
    states: int
    actions: int

    def table(self, row: Array) -> Float[Array, "actions states"]:
        return row[: self.actions * self.states].reshape(self.actions, self.states)

    def by_state(self) -> Points:
        predict, variance = self.points
        return Points(lambda w: self.table(predict(w)).T, lambda: self.table(variance()).T)


@replaceable
def tabulate(q: Callable[[Points], Any], pairs: Pairs) -> Any:
    """Return each of the tables that `q` gives, as [A,S] in float32."""
    return jax.tree.map(lambda x: checked_q(x, (pairs.states, pairs.actions)), q(pairs.by_state()))


def evaluate_table(
    task: Task, h: Array, q: Callable[[Points], Any], pairs: Pairs
) -> tuple[Any, Any]:
    def one(table: Array) -> Greedy:
        if task.available is not None:
            table = jnp.where(take(task.available, h), table, -jnp.inf)
        return greedy(table, jnp.asarray(task.tolerance, jnp.float32))

    tables, structure = jax.tree.flatten(tabulate(q, pairs))
    found = [one(table) for table in tables]
    return jax.tree.unflatten(structure, [x.values for x in found]), found
