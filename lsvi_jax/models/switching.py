"""Models that change between episodes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.checks import real_array, whole_numbers
from lsvi_jax.models.arguments import as_vector
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.parts import one_hot_order
from lsvi_jax.models.tasks import finite_task
from lsvi_jax.task import Task

_SIZES = ("states", "actions", "dim", "horizon")


class Switching:
    """Finite models that take over from one another. `switching` makes one."""

    _source: str | None = None  # the call that made a bundled model

    def __init__(self, models: tuple[LinearMDP, ...], at: tuple[int, ...]) -> None:
        self._models, self._at = models, at

    @property
    def models(self) -> tuple[LinearMDP, ...]:
        return self._models

    @property
    def at(self) -> tuple[int, ...]:
        """`models[i + 1]` is in force after `at[i]` finished episodes."""
        return self._at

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

    @cached_property
    def task(self) -> Task:
        """What an agent may know, which leaves out the switches."""
        return finite_task(*self.models)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        sizes = {name: getattr(self, name) for name in _SIZES}
        return sizes | {"at": list(self.at), "models": [model._identity for model in self.models]}

    def __repr__(self) -> str:
        return self._source or f"switching({list(self.models)}, at={list(self.at)})"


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
        _require_alike(models[0], model, i)
    counts = real_array("at", at)
    counts = whole_numbers("at", as_vector(counts, counts.size), 1, 2**31 - 1)
    if len(counts) != len(models) - 1:
        raise ValueError(
            f"{len(models)} models need {len(models) - 1} in at=, not {len(counts)}: one count of "
            "episodes for each switch"
        )
    if (np.diff(counts) < 0).any():
        raise ValueError(f"at must increase, counting from a run's start, but is {counts.tolist()}")
    return Switching(tuple(models), tuple(counts.tolist()))


def _require_alike(first: LinearMDP, model: LinearMDP, i: int) -> None:
    for name in _SIZES:
        if (size := getattr(model, name)) != getattr(first, name):
            raise ValueError(
                f"the models must have the same sizes, but {name} is {getattr(first, name)} in "
                f"models[0] and {size} in models[{i}]"
            )
    for name, seen in (("features", _seen), ("available actions", lambda m: m._available)):
        if not np.array_equal(seen(first), seen(model)):
            raise ValueError(
                f"models[0] and models[{i}] have different {name}. The agent is not told of a "
                "switch, so give all models the same"
            )


def _seen(model: LinearMDP) -> Any:
    """Return the features in a form that compares equal, whether one-hot ones were given or not."""
    if model._features is None:
        return np.arange(model.dim).reshape(model.states, model.actions)
    return one_hot_order(model._features) if model._one_hot else model._features
