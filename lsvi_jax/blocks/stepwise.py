"""An `Agent` in the caller's own loop, as accurate as in a sweep, with or without their float64.

A float64 array would drop to float32 in the caller's code, so the state crosses it as raw bits.
Inside the library's own loop each function here just calls its `method`.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.blocks.backward import narrowed
from lsvi_jax.blocks.fields import map_reals
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.primitives.precision import in_float64, in_scope, packed, unpacked, unshared
from lsvi_jax.task import Task, Trajectory

Method = Callable[..., Any]


@functools.cache
def _compiled(step: Callable[..., Any], *fixed: Any) -> Callable[..., Any]:
    """Compile `step(*fixed, agent, task, ...)` to run in float64, and refuse its derivative."""

    def widened(agent: Algorithm, task: Task, *arguments: Any) -> Any:
        agent, wide = map_reals(lambda x: jnp.asarray(x, jnp.float64), (agent, task))
        if wide.features is not None:
            features = replace(wide.features, columns=wide.features.columns.astype(jnp.float32))
            wide = replace(wide, features=features)
        return step(*fixed, agent, wide, *arguments)

    guarded = jax.custom_jvp(in_float64(widened))

    @guarded.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        raise TypeError(
            "an agent's steps have no derivative. Differentiate backward_value_iteration on fixed "
            "data, or expected_regret"
        )

    compiled = jax.jit(guarded)
    return lambda *arguments: compiled(*unshared(arguments))


def init(method: Method, episodes: int | None, agent: Algorithm, task: Task) -> Any:
    if in_scope():
        return method(agent, task, episodes)
    return _compiled(_init, method, episodes)(agent, task)


def _init(method: Method, episodes: int | None, agent: Algorithm, task: Task) -> Any:
    return packed(method(agent, task, episodes))


def plan(method: Method, agent: Algorithm, task: Task, state: Any, key: PRNGKeyArray) -> Plan:
    return (method if in_scope() else _compiled(_plan, method))(agent, task, state, key)


def _plan(method: Method, agent: Algorithm, task: Task, state: Any, key: PRNGKeyArray) -> Plan:
    return narrowed(method(agent, task, unpacked(state), key))


def update(method: Method, agent: Algorithm, task: Task, state: Any, seen: Trajectory) -> Any:
    step = method if in_scope() else _compiled(_update, method)
    return step(agent, task, state, _checked(task, seen))


def _update(method: Method, agent: Algorithm, task: Task, state: Any, seen: Trajectory) -> Any:
    def within(index: Array, size: int) -> Array:
        return ((index >= 0) & (index < size)).all()

    fits = within(seen.actions, task.actions)
    seen = seen._replace(actions=jnp.where(fits, seen.actions, 0))
    if task.states is not None:
        both = jnp.stack([seen.states, seen.next_states])
        fits &= within(both, task.states)
        seen = seen._replace(states=both[0] * fits, next_states=both[1] * fits)
    # Nothing can be raised under jit, so data that does not fit poisons the state instead.
    rewards = jnp.where(fits, seen.rewards.astype(jnp.float64), jnp.nan)
    return packed(method(agent, task, unpacked(state), seen._replace(rewards=rewards)))


def _checked(task: Task, trajectory: Trajectory) -> Trajectory:
    """Return a trajectory's fields as arrays of the right shapes and types."""
    steps = (task.horizon,)
    state = (steps, jnp.int32) if task.states else ((*steps, task.actions, task.dim), jnp.float32)
    wanted = state, (steps, jnp.int32), (steps, float), state
    fields = {}
    for name, value, (shape, dtype) in zip(Trajectory._fields, trajectory, wanted, strict=True):
        array = fields[name] = jnp.asarray(value, dtype)
        if array.shape != shape:
            raise ValueError(f"the trajectory's {name} need shape {shape}, not {array.shape}")
    if (mask := getattr(trajectory, "next_available", None)) is not None:
        fields["next_available"] = jnp.asarray(mask, bool).reshape(*steps, task.actions)
    return Trajectory(**fields)
