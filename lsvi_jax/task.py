"""What passes between an environment and an agent. The true model is not part of it."""

import dataclasses
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
from jaxtyping import Array, Float, Int

T = TypeVar("T")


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
    columns: Float[Array, "dim actions states"]
    narrow_columns: Float[Array, "dim actions states"]  # float32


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
