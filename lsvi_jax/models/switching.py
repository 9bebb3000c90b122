"""Models that change between episodes."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree
from numpy.typing import ArrayLike

from lsvi_jax.checks import as_vector, real_array, whole_numbers
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.loop import LoopTables, finite_task
from lsvi_jax.models.parts import AnyArray, Invalid, Parts, derived, one_hot_order, refuse
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.precision import as_numpy, is_traced, unshared
from lsvi_jax.primitives.pytrees import signature
from lsvi_jax.task import Task

T = TypeVar("T")
_SIZES = ("states", "actions", "dim", "horizon")


@jax.tree_util.register_pytree_with_keys_class
class Switching:
    """Finite models that take over from one another, as a pytree. `switching` makes one."""

    _source: str | None = None  # the call that made a bundled model

    def __init__(
        self, models: PyTree, at: PyTree, places: PyTree = None, task: PyTree = None
    ) -> None:
        # Once `prepared`, models of one structure are stacked and share their compiled code. Then
        # `_models` holds such stacks, without the task, and `_places` each model's stack and row.
        self._models, self._at, self._places, self._task = models, at, places, task

    def tree_flatten_with_keys(self) -> tuple[list[PyTree], None]:
        names = "_models", "_at", "_places", "_task"
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, children: PyTree) -> Self:
        return cls(*children)

    @derived
    def models(self) -> tuple[LinearMDP, ...]:
        if self._task is None:
            return self._models
        stack = (slice(None),) * (self._at.ndim - 1)

        def member(group: int, row: int) -> LinearMDP:
            rows = self._models[group if len(self._models) > 1 else 0]
            return self._told(jax.tree.map(lambda x: x[(*stack, row)], rows))

        return tuple(member(*place) for place in self._places[(0,) * len(stack)])

    @property
    def at(self) -> tuple[int, ...]:
        """`models[i + 1]` is in force after `at[i]` finished episodes."""
        one = self._at.ndim == 1 and not is_traced(self._at)
        return tuple(self._at.tolist()) if one else self._at

    @property
    def _stack(self) -> tuple[int, ...]:
        return self._at.shape[:-1]

    @property
    def horizon(self) -> int:
        return self.models[0].horizon

    @property
    def states(self) -> int:
        return self.models[0].states

    @property
    def actions(self) -> int:
        return self.models[0].actions

    @property
    def dim(self) -> int:
        return self.models[0].dim

    @property
    def features(self) -> np.ndarray:
        return self.models[0].features

    @property
    def available(self) -> np.ndarray:
        return self.models[0].available

    @property
    def stationary(self) -> bool:
        """Whether the steps of an episode are alike, in each of the models."""
        return all(model.stationary for model in self.models)

    def _distinct(self) -> dict[LinearMDP, Parts]:
        """Return the checked arrays of each model. One that returns is listed once."""
        found = {mdp: mdp._checked for mdp in dict.fromkeys(self.models)}
        if not is_traced(self):
            return found
        return {mdp: parts.on_device() for mdp, parts in found.items()}

    @derived
    def task(self) -> Task:
        """What an agent may know, which leaves out the switches."""
        return finite_task(list(self._distinct().values())) if self._task is None else self._task

    @derived
    def _identity(self) -> dict[str, object]:
        sizes = {name: getattr(self, name) for name in _SIZES}
        return sizes | {"at": self._at.tolist(), "models": [m._identity for m in self.models]}

    @derived
    def _prepared(self) -> "Switching":
        if self._task is not None:
            return self
        distinct, invalid = self._distinct(), _check(self)
        xp, stack = jnp if is_traced(self) else np, self._at.shape[:-1]
        alike: dict[object, list[LinearMDP]] = defaultdict(list)
        places: dict[LinearMDP, tuple[int, int]] = {}
        for mdp, parts in distinct.items():
            parts = parts.poisoned(invalid) if xp is jnp else parts
            q = parts.optimal_q() if xp is jnp else mdp.optimal_q
            tables = LoopTables.unsolved(parts, None).solved(parts, q)  # pyright: ignore[reportArgumentType]
            shared = parts if parts.one_hot else parts.replace(features=None)
            member = LinearMDP.tree_unflatten(None, (shared, tables))
            members = alike[structure := signature(member)]
            places[mdp] = list(alike).index(structure), len(members)
            members.append(member)
        groups = [
            jax.tree.map(lambda *x: xp.stack(x, len(stack)), *rows) for rows in alike.values()
        ]
        listed = np.tile(np.array([places[m] for m in self.models], np.int32), (*stack, 1, 1))
        result = Switching(tuple(groups), xp.asarray(self._at), xp.asarray(listed), self.task)
        if xp is np:
            result = unshared(jax.tree.map(lambda x: np.asarray(x, order="C"), result))
        result._source = self._source
        return result

    @property
    def _outline(self) -> "Switching":
        return self._prepared

    def _told(self, member: PyTree) -> LinearMDP:
        tables = dataclasses.replace(member._tables, task=self._task)
        return LinearMDP.tree_unflatten(None, (member._arrays, tables))

    def during(self, episode: Array, function: Callable[[LinearMDP], T]) -> T:
        """Apply `function` to the model in force in an episode."""
        ready = self._prepared
        group, row = take(ready._places, jnp.sum(ready._at <= episode, dtype=jnp.int32))

        def apply(stack: LinearMDP) -> T:
            return function(ready._told(jax.tree.map(lambda x: take(x, row), stack)))

        return lax.switch(group, [functools.partial(apply, stack) for stack in ready._models])

    def switches_at(self, episode: Array) -> Array:
        return (self._at == episode).any()

    def __repr__(self) -> str:
        if self._source or not isinstance(self._at, np.ndarray):
            return self._source or "switching(...)"
        return f"switching({list(self.models)}, at={self._at.tolist()})"


def switching(models: Sequence[LinearMDP], at: ArrayLike) -> Switching:
    """Join finite models into one that changes between episodes, without the agent being told.

    Regret is dynamic: each episode is measured against the optimum of the model then in force.

    Args:
        models: they share their sizes, features and available actions. They may differ in
            transitions, rewards, start and noise.
        at: increasing counts of episodes. `models[i + 1]` is in force after `at[i]` have finished.
    """
    if not isinstance(models, Sequence) or len(models) < 2:
        raise ValueError(f"models must be a list of two or more finite models, not {models!r:.60}")
    for i, model in enumerate(models):
        if not isinstance(model, LinearMDP):
            raise TypeError(
                f"only finite models can be switched, but models[{i}] is a {type(model).__name__}"
            )
        for name in _SIZES:
            if (size := getattr(model, name)) != getattr(models[0], name):
                raise ValueError(
                    f"the models must have the same sizes, but {name} is "
                    f"{getattr(models[0], name)} in models[0] and {size} in models[{i}]"
                )
    if is_traced(at):
        counts = jnp.ravel(jnp.asarray(at))
        counts = jnp.where(counts % 1 == 0, counts, 0).astype(jnp.int32)  # 0 is invalid too
    else:
        counts = real_array("at", at)
        counts = whole_numbers("at", as_vector(counts, counts.size), 1, 2**31 - 1).astype(np.int32)
    if len(counts) != len(models) - 1:
        raise ValueError(
            f"{len(models)} models need {len(models) - 1} in at=, not {len(counts)}: one count of "
            "episodes for each switch"
        )
    result = Switching(tuple(models), counts)
    if not is_traced(result):
        _check(result)
    return result


def _check(model: Switching) -> Invalid:
    """Refuse switches out of order, and models that an agent could tell apart."""
    xp = jnp if is_traced(model) else np
    at, distinct = xp.asarray(model._at), model._distinct()
    invalid = refuse(
        xp.diff(at, prepend=0) <= 0,
        1,
        lambda i: f"at must increase, counting from a run's start, but is {at[i[:-1]].tolist()}",
    )
    first, *others = distinct
    for mdp in others:
        for name, seen in (("features", _features), ("available actions", _available)):
            mine, theirs = seen(distinct[first]), seen(distinct[mdp])
            message = (
                f"models[0] and models[{model.models.index(mdp)}] have different {name}. The agent "
                "is not told of a switch, so give all models the same"
            )
            if mine.shape[-1] != theirs.shape[-1] or mine.ndim != theirs.ndim:
                raise ValueError(message)
            differ = xp.asarray(mine != theirs)
            invalid |= refuse(differ, differ.ndim - at.ndim + 1, lambda _, text=message: text)
    return invalid


def _features(parts: Parts) -> AnyArray:
    """Return the features in a form that compares equal, whether one-hot ones were given or not."""
    if not parts.one_hot or (parts.xp is jnp and parts.features is not None):
        return as_numpy(parts.features)
    order = np.arange(parts.dim) if parts.features is None else one_hot_order(parts.features)
    return np.broadcast_to(as_numpy(order).ravel(), (*parts.stack, parts.dim))


def _available(parts: Parts) -> AnyArray:
    shape = *parts.stack, 1, parts.states, parts.actions
    return np.ones(shape, bool) if parts.available is None else parts.available
