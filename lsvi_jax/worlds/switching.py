"""Finite worlds that take over from one another."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.pytrees import pytree
from lsvi_jax.task import Task
from lsvi_jax.worlds.finite import FiniteWorld

T = TypeVar("T")


@pytree
class SwitchingWorld:
    task: Task
    # Worlds of one structure are stacked, without the task, and share their compiled code.
    groups: list[FiniteWorld]
    places: Int[Array, "models 2"]  # each model's group, and its row there
    at: Int[Array, " models-1"]

    def during(self, episode: Array, function: Callable[[FiniteWorld], T]) -> T:
        """Apply `function` to the world in force in an episode."""
        group, row = take(self.places, jnp.sum(self.at <= episode, dtype=jnp.int32))

        def apply(stack: FiniteWorld) -> T:
            world = jax.tree.map(lambda x: take(x, row), stack)
            return function(dataclasses.replace(world, task=self.task))

        return lax.switch(group, [functools.partial(apply, stack) for stack in self.groups])

    def switches_at(self, episode: Array) -> Array:
        return (self.at == episode).any()
