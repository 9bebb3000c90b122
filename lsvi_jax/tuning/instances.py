"""The models and seeds that tuning learns from, kept apart from those that judge it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import whole_number
from lsvi_jax.models.parametric import require_callable_with
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.sweeps.request import Model, check_agent, models_of
from lsvi_jax.tuning.estimator import Values
from lsvi_jax.tuning.problems import Instance, instances_of

_MADE_FOR_JUDGING = 16


def tuning_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return 2**31 + rng.choice(2**31, count, replace=False)


def judging_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return seeds that neither tuning nor a later `sweep(seeds=n)` uses."""
    return 2**30 + rng.choice(2**30, count, replace=False)


class Instances:
    """One model, a sequence of them, or a function of `seed`, of `parameters` or of both."""

    def __init__(
        self,
        env: Any,
        agent: Algorithm,
        parameters: Values,
        held_out: Any,
        rng: np.random.Generator,
    ) -> None:
        self._env, self._agent, self._parameters, self._pool = env, agent, parameters, []
        if "seed" in parameters:
            raise ValueError("seed cannot be tuned. tune gives it to env for each new instance")
        seeded = callable(env) and (not parameters or "seed" in inspect.signature(env).parameters)
        if callable(env):
            remedy = "It must take `seed`, or the names in parameters=, or both"
            require_callable_with(env, [*parameters, *["seed"] * seeded], remedy)
        if seeded:
            count = _MADE_FOR_JUDGING if held_out is None else held_out
            self.held_out = whole_number("held_out", count, 1, 10**4)
            known = self.judges = self._made(judging_seeds(rng, self.held_out))
        else:
            known = instances_of(env, parameters, parameters)
            usual = min(len(known) // 2, max(2, len(known) // 4))
            count = usual if held_out is None else held_out
            self.held_out = whole_number("held_out", count, 0, len(known) - 1)
            self._pool = known[: len(known) - self.held_out]
            self.judges = known[len(self._pool) :] or known
        self.models = [instance.model for instance in known]
        for model in self.models:
            if isinstance(model, Simulator):
                model.check()
        check_agent(agent, self.models)
        self.measure = _measure(self.models)

    def _made(self, seeds: np.ndarray) -> list[Instance]:
        makers = [functools.partial(self._env, seed=seed) for seed in seeds.tolist()]
        made = [instances_of(make, self._parameters, self._parameters) for make in makers]
        if any(len(family) != 1 for family in made):
            raise TypeError("env(seed=...) must make one model, not a sequence of them")
        models_of([instance.model for (instance,) in made])
        return [instance for (instance,) in made]

    def draw(self, rng: np.random.Generator, pairs: int) -> Callable[[], list[Instance]]:
        """Choose instances to share `pairs` pairs of runs equally, and return what makes them."""
        if not self._pool:
            return functools.partial(self._fresh, tuning_seeds(rng, pairs))
        # Whole rounds if they fit, else one model for each pair; either way all are equally likely.
        size = len(self._pool)
        places = np.resize(rng.permutation(size), pairs) if pairs % size else range(size)
        return lambda: [self._pool[i] for i in places]

    def _fresh(self, seeds: np.ndarray) -> list[Instance]:
        made = self._made(seeds)
        models = [instance.model for instance in made]
        check_agent(self._agent, models)
        _measure(models_of([self.models[0], *models]))
        return made


def _measure(models: list[Model]) -> str:
    if not isinstance(models[0], Simulator):
        return "regret"
    known = {isinstance(model, Simulator) and model.optimal_value is not None for model in models}
    if len(known) > 1:
        raise ValueError("give an optimal_value to every simulator of a family, or to none")
    return "estimated regret" if known.pop() else "reward"
