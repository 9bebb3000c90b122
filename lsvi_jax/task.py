"""What passes between an environment and an agent. The true model is not part of it."""

import dataclasses
import math
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import numpy as np
from jaxtyping import Array, Float, Int

T = TypeVar("T")
_BLOCK_BYTES = 20_000


def static(**options: Any) -> Any:
    """Mark a field as part of a pytree's structure: changing it compiles again."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that JAX can see through."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


@pytree
class FeatureTable:
    """The features of a finite model, once in each order and precision that the loops read."""

    rows: Float[Array, "actions states dim"]
    # In these two, action a in state s is pair a·S + s, and zeros pad the pairs to whole vectors.
    columns: Float[Array, "dim pairs"]  # float32
    blocks: Float[Array, "blocks dim block"]  # each fits the first-level cache

    @classmethod
    def of(cls, features: Float[np.ndarray, "states actions dim"]) -> Self:
        rows: Any = features.swapaxes(0, 1).copy()
        dim = rows.shape[2]
        pairs = rows.size // dim
        block = 16 * math.ceil(pairs / math.ceil(rows.nbytes / _BLOCK_BYTES) / 16)
        columns: Any = np.pad(rows.reshape(pairs, dim), ((0, -pairs % block), (0, 0))).T.copy()
        blocks = columns.reshape(dim, -1, block).swapaxes(0, 1).copy()
        return cls(rows, columns.astype(np.float32), blocks)

    def table(self, pairs: Float[Array, " pairs"]) -> Float[Array, "actions states"]:
        actions, states, _ = self.rows.shape
        return pairs[: actions * states].reshape(actions, states)


@pytree
class Task:
    """All that an agent is told about a problem."""

    features: FeatureTable | None  # None for one-hot features and for simulators
    max_reward: Float[Array, ""]  # the largest mean reward, at least 1: sets the default cap
    reward_size: Float[Array, ""]  # the largest |mean reward|, at least 1: scales tolerances
    horizon: int = static()
    actions: int = static()
    dim: int = static()
    states: int | None = static()  # None for a simulator
    # One-hot only: how many distinct next states an action can have, if far fewer than all.
    branching: int | None = static(default=None)


class Trajectory(NamedTuple):
    """One episode. From a simulator, a state is seen as its features, [actions, dim]."""

    states: Int[Array, " steps"] | Float[Array, "steps actions dim"]
    actions: Int[Array, " steps"]
    rewards: Float[Array, " steps"]
    next_states: Int[Array, " steps"] | Float[Array, "steps actions dim"]
