"""A built-in agent in the caller's own loop: as accurate as in a sweep, with float64 on or off.

With it off, a float64 array would drop to float32 in the caller's code. So a state crosses that
code as raw bits, and a plan's `extra` in float32. A sweep calls the methods directly.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm, map_reals
from lsvi_jax.checks import whole_number
from lsvi_jax.primitives.digest import edition_of
from lsvi_jax.primitives.meshes import on_any_mesh
from lsvi_jax.primitives.precision import (
    float64_scope,
    in_scope,
    is_packed,
    is_traced,
    narrowed,
    on_bits,
    packed,
    unpacked,
    unshared,
)
from lsvi_jax.task import Task, Trajectory

Method = Callable[..., PyTree]
AnAlgorithm = TypeVar("AnAlgorithm", bound=type[Algorithm])
_NO_DERIVATIVE = (
    "an agent's steps have no derivative. Differentiate backward_value_iteration on fixed data, "
    "or expected_regret"
)


def callable_by_hand(cls: AnAlgorithm) -> AnAlgorithm:
    """Wrap the methods of the protocol that this class defines."""
    wrappers = {"init": _init, "plan": _plan, "update": _update, "plan_is_due": _plan_is_due}
    for name in wrappers.keys() & vars(cls).keys():
        method = vars(cls)[name]
        setattr(cls, name, functools.wraps(method)(wrappers[name](method)))
    return cls


def _init(method: Method) -> Method:
    @functools.cache
    def with_room_for(episodes: int | None) -> Method:
        return lambda agent, task: method(agent, task, episodes=episodes)

    def init(self: Algorithm, task: Task, *, episodes: int | None = None) -> PyTree:
        self.check(task)
        episodes = None if episodes is None else whole_number("episodes", episodes)
        return _call(with_room_for(None if task.states else episodes), self, task)

    return init


def _plan(method: Method) -> Method:
    def plan(self: Algorithm, task: Task, state: PyTree, key: Array) -> Plan:
        return _call(method, self, task, state, key)

    return plan


def _plan_is_due(method: Method) -> Method:
    def plan_is_due(self: Algorithm, task: Task, state: PyTree, plan: Plan) -> Array:
        return _call(method, self, task, state, plan)

    return plan_is_due


def _update(method: Method) -> Method:
    def guarded(self: Algorithm, task: Task, state: PyTree, seen: Trajectory, plan: Plan) -> PyTree:
        return method(self, task, state, _nan_if_out_of_range(task, seen), plan)

    def update(
        self: Algorithm, task: Task, state: PyTree, trajectory: Trajectory, plan: Plan | None = None
    ) -> PyTree:
        if plan is None and not method.__defaults__:
            raise TypeError(f"{type(self).__name__}.update needs the plan that was followed")
        seen = _as_arrays(task, trajectory)
        return _call(method if in_scope() else guarded, self, task, state, seen, plan)

    return update


@on_any_mesh
def _call(method: Method, agent: Algorithm, task: Task, *arguments: PyTree) -> PyTree:
    if in_scope():
        with edition_of(agent, *arguments):
            return method(agent.in_units(task), task, *arguments)
    if jax.enable_x64.value and not is_packed(arguments[:1]):
        return _widened(method, *unshared((agent, task, *arguments)))
    if arguments and not is_traced(arguments[0]):
        with jax.enable_x64():  # the state may have been made with it on
            arguments = packed(arguments[0]), *arguments[1:]
    call = on_bits(_with_narrow_extra, method, no_derivative=_NO_DERIVATIVE)
    return call(*unshared((agent, task, *arguments)))


@functools.partial(jax.jit, static_argnums=0)
def _widened(method: Method, agent: Algorithm, task: Task, *arguments: PyTree) -> PyTree:
    with float64_scope():
        agent, task = map_reals(lambda x: jnp.asarray(x, jnp.float64), (agent, task))
        if (table := task.features) is not None:
            task = replace(task, features=replace(table, columns=table.columns.astype(jnp.float32)))
        return method(agent.in_units(task), task, *unpacked(arguments))


def _with_narrow_extra(method: Method, *arguments: PyTree) -> PyTree:
    result = _widened(method, *arguments)
    return result.replace(extra=narrowed(result.extra)) if isinstance(result, Plan) else result


def _as_arrays(task: Task, trajectory: Trajectory) -> Trajectory:
    """Return a trajectory whose fields are arrays of the right shapes and types."""
    if not isinstance(trajectory, tuple | list) or len(trajectory) != len(Trajectory._fields):
        raise TypeError(f"a built-in agent learns from one lj.Trajectory, not {trajectory!r:.60}")
    steps = (task.horizon,)
    state = (steps, jnp.int32) if task.states else ((*steps, task.actions, task.dim), jnp.float32)
    wanted = state, (steps, jnp.int32), (steps, float), state
    fields = {}
    for name, value, (shape, dtype) in zip(Trajectory._fields, trajectory, wanted, strict=True):
        if value is None and name.endswith("states") and task.observation is not None:
            fields[name] = None  # an agent that learns from observations needs no features
            continue
        array = fields[name] = jnp.asarray(value, dtype)
        if array.shape != shape:
            raise ValueError(f"the trajectory's {name} need shape {shape}, not {array.shape}")
    for name in ("observations", "next_observations"):
        if (value := getattr(trajectory, name, None)) is not None:
            fields[name] = jnp.asarray(value)
    if (mask := getattr(trajectory, "next_available", None)) is not None:
        fields["next_available"] = jnp.asarray(mask, bool).reshape(*steps, task.actions)
    return Trajectory(**fields)


def _nan_if_out_of_range(task: Task, seen: Trajectory) -> Trajectory:
    """Nothing can be raised under jit, so an index that does not fit makes the rewards NaN."""

    def within(index: Array, size: int) -> Array:
        return ((index >= 0) & (index < size)).all()

    fits = within(seen.actions, task.actions)
    seen = seen._replace(actions=jnp.where(fits, seen.actions, 0))
    if task.states is not None:
        both = jnp.stack([seen.states, seen.next_states])
        fits &= within(both, task.states)
        seen = seen._replace(states=both[0] * fits, next_states=both[1] * fits)
    return seen._replace(rewards=jnp.where(fits, seen.rewards.astype(jnp.float64), jnp.nan))
