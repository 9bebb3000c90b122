"""An agent in the caller's own loop, as accurate as in a sweep, with or without their float64.

A float64 array would drop to float32 in the caller's code, so the state crosses it as raw bits.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from lsvi_jax.agents import learning
from lsvi_jax.agents.history import HistoryStatistics
from lsvi_jax.kernels.bits import packed, unpacked
from lsvi_jax.kernels.compilation import in_float64, unshared
from lsvi_jax.task import Task, Trajectory, pytree


@pytree
class State:
    """An agent's memory between episodes. Only `episodes` is meant to be read."""

    episodes: Int[Array, ""]
    packed: Any


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function(agent, task, ...)` to run in float64, and refuse its derivative."""

    def widened(agent: Any, task: Task, *arguments: Any) -> Any:
        agent, wide = jax.tree.map(lambda x: jnp.asarray(x, jnp.float64), (agent, task))
        if wide.features is not None:
            features = replace(wide.features, columns=wide.features.columns.astype(jnp.float32))
            wide = replace(wide, features=features)
        return function(agent, wide, *arguments)

    guarded = jax.custom_jvp(in_float64(widened))

    @guarded.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        raise TypeError(
            "an agent's steps have no derivative. Differentiate backward_value_iteration on fixed "
            "data, or expected_regret"
        )

    compiled = jax.jit(guarded)
    return lambda *arguments: compiled(*unshared(arguments))


@functools.cache
def _initialiser(capacity: int) -> Callable[..., Any]:
    return _method(
        lambda agent, task: State(jnp.int32(0), packed(learning.init(agent, task, capacity)))
    )


def init(agent: Any, task: Task, capacity: int) -> State:
    return _initialiser(capacity)(agent, task)


@_method
def plan(agent: Any, task: Task, state: State, key: PRNGKeyArray) -> learning.Plan:
    return learning.plan(agent, task, unpacked(state.packed), state.episodes, key)


@_method
def update(agent: Any, task: Task, state: State, trajectory: Trajectory) -> State:
    old, rewards = unpacked(state.packed), trajectory.rewards.astype(jnp.float64)
    new = learning.update(task, old, trajectory._replace(rewards=rewards))
    # Nothing can be raised under jit, so data that does not fit poisons the state instead.
    sums = new.statistics.reward_sums
    sums = jnp.where(_fits(task, new.statistics, trajectory), sums, jnp.nan)
    statistics = replace(new.statistics, reward_sums=sums)
    return State(state.episodes + 1, packed(learning.AgentState(statistics, new.log_det)))


def _fits(task: Task, statistics: Any, trajectory: Trajectory) -> Array:
    def within(index: Array, size: int) -> Array:
        return ((index >= 0) & (index < size)).all()

    fits = within(trajectory.actions, task.actions)
    if isinstance(statistics, HistoryStatistics):
        return fits & (statistics.episodes <= statistics.capacity)
    assert task.states is not None
    return fits & within(jnp.stack([trajectory.states, trajectory.next_states]), task.states)


def checked(task: Task, trajectory: Trajectory) -> Trajectory:
    """Return a trajectory's fields as arrays of the right shapes and types."""
    steps = (task.horizon,)
    state = (steps, jnp.int32) if task.states else ((*steps, task.actions, task.dim), jnp.float32)
    fields = []
    for name, value, (shape, dtype) in zip(
        Trajectory._fields,
        trajectory,
        (state, (steps, jnp.int32), (steps, float), state),
        strict=True,
    ):
        fields.append(jnp.asarray(value, dtype))
        if np.shape(fields[-1]) != shape:
            raise ValueError(f"the trajectory's {name} need shape {shape}, not {fields[-1].shape}")
    return Trajectory(*fields)
