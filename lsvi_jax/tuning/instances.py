"""The models and seeds that tuning learns from, kept apart from those that judge it."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from lsvi_jax.agents.base import Agent
from lsvi_jax.checks import whole_number
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.sweeps.request import Model, check_agent, models_of

_MADE_FOR_JUDGING = 16


def tuning_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return 2**31 + rng.choice(2**31, count, replace=False)


def judging_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return seeds that neither tuning nor a later `sweep(seeds=n)` uses."""
    return 2**30 + rng.choice(2**30, count, replace=False)


class Instances:
    """One model, a sequence of them, or a function that makes one from `seed`."""

    def __init__(self, env: Any, agent: Agent, held_out: Any, rng: np.random.Generator) -> None:
        self._make: Callable[..., Any] | None = env if callable(env) else None
        self._agent, self._pool = agent, []
        if self._make is not None:
            _require_seed_argument(env)
            count = _MADE_FOR_JUDGING if held_out is None else held_out
            self.held_out = whole_number("held_out", count, 1, 10**4)
            models = self.judges = self._made(judging_seeds(rng, self.held_out))
        else:
            models = models_of(env)
            usual = min(len(models) // 2, max(2, len(models) // 4))
            count = usual if held_out is None else held_out
            self.held_out = whole_number("held_out", count, 0, len(models) - 1)
            self._pool = models[: len(models) - self.held_out]
            self.judges = models[len(self._pool) :] or models
        check_agent(agent, models)
        self.measure = _measure(models)

    def _made(self, seeds: np.ndarray) -> list[Model]:
        assert self._make is not None
        return models_of([self._make(seed=seed) for seed in seeds.tolist()])

    def draw(self, rng: np.random.Generator, pairs: int) -> list[Model]:
        """Return models to share `pairs` pairs of runs equally."""
        if self._make is not None:
            models = self._made(tuning_seeds(rng, pairs))
            check_agent(self._agent, models)
            _measure(models_of([self.judges[0], *models]))
            return models
        # Whole rounds if they fit, else one model for each pair; either way all are equally likely.
        size = len(self._pool)
        if pairs % size == 0:
            return self._pool
        return [self._pool[i] for i in np.resize(rng.permutation(size), pairs)]


def _require_seed_argument(make: Callable[..., Any]) -> None:
    try:
        inspect.signature(make).bind(seed=0)
    except TypeError as error:
        raise TypeError(
            "env must be a model, a sequence of models, or a function that can be called as "
            f"env(seed=...) to make one ({error})"
        ) from error


def _measure(models: list[Model]) -> str:
    if not isinstance(models[0], Simulator):
        return "regret"
    known = {isinstance(model, Simulator) and model.optimal_value is not None for model in models}
    if len(known) > 1:
        raise ValueError("give an optimal_value to every simulator of a family, or to none")
    return "estimated regret" if known.pop() else "reward"
