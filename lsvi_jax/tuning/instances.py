"""The problems and seeds that tuning learns from, and the others that judge it."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import whole_number
from lsvi_jax.models.parametric import Make, require_callable_with, sharing_code
from lsvi_jax.models.prepare import Model, is_model
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.runs.interaction import models_in
from lsvi_jax.runs.loop import Episodes, is_episodic
from lsvi_jax.sweeps.problems import Env, Problem, as_function, check_agent, is_family, members_of
from lsvi_jax.tuning.estimator import Numbers, Values

Parameters = dict[str, float | np.ndarray]
_MADE_FOR_JUDGING = 16


class Instance(NamedTuple):
    problem: Problem
    make: Make  # makes it again for other values of the parameters


def as_typed(parameters: Mapping[str, float | Numbers]) -> Parameters:
    """Return parameters as a user would type them."""
    return {k: np.asarray(x) if np.ndim(x) else float(x) for k, x in parameters.items()}


def instances_of(env: Env, parameters: Values) -> list[Instance]:
    """Return the problems at concrete `parameters`."""
    make = functools.partial(as_function(env), **as_typed(parameters))
    if not is_family(made := make()):
        return [Instance(members_of(made)[0], make)]
    return [
        Instance(problem, functools.partial(_member, make, i))
        for i, problem in enumerate(members_of(made))
    ]


def _member(make: Make, index: int, /, **parameters: ArrayLike) -> Problem:
    made = make(**parameters)
    return (members_of(made) if is_model(made) else list(made))[index]


def untraceable(parameters: Iterable[str], error: Exception) -> TypeError:
    cause = str(error).strip().partition("\n")[0]
    return TypeError(
        f"env cannot make its problem from traced values of {', '.join(parameters)} "
        f"({type(error).__name__}: {cause}). Under jit or vmap, and always in a Simulator, they "
        "must go only into JAX operations and optimal_value, not into NumPy, a size, an `if` or "
        "max_reward"
    )


def episodic_models(problems: Iterable[Problem]) -> list[Model]:
    """Return the models in which agents play ordinary episodes."""
    envs = (Episodes(x) if isinstance(x, Model) else x for x in problems)
    return [x.env for x in envs if isinstance(x, Episodes) and is_episodic(x)]


def tuning_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return 2**31 + rng.choice(2**31, count, replace=False)


def judging_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return seeds that neither tuning nor a later `sweep(seeds=n)` uses."""
    return 2**30 + rng.choice(2**30, count, replace=False)


class Instances:
    """One model, a sequence of them, or a function of `seed`, of `parameters` or of both."""

    def __init__(
        self,
        env: Env,
        agent: Algorithm,
        parameters: Values,
        held_out: int | None,
        rng: np.random.Generator,
    ) -> None:
        self._env, self._agent, self.start, self._pool = env, agent, parameters, []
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
            known = instances_of(env, parameters)
            usual = min(len(known) // 2, max(2, len(known) // 4))
            count = usual if held_out is None else held_out
            self.held_out = whole_number("held_out", count, 0, len(known) - 1)
            self._pool = known[: len(known) - self.held_out]
            self.judges = known[len(self._pool) :] or known
        self.known, self.problems = known, [instance.problem for instance in known]
        for model in models_in(sharing_code(self.problems)):
            if isinstance(model, Simulator):
                model.check()
        check_agent(agent, self.problems)
        self.models, self.regret = episodic_models(self.problems), _kind_of_regret(self.problems)

    def _made(self, seeds: np.ndarray) -> list[Instance]:
        makers = [functools.partial(as_function(self._env), seed=seed) for seed in seeds.tolist()]
        made = [instances_of(make, self.start) for make in makers]
        if any(len(family) != 1 for family in made):
            raise TypeError("env(seed=...) must make one model, not a sequence of them")
        members_of([instance.problem for (instance,) in made])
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
        problems = [instance.problem for instance in made]
        check_agent(self._agent, problems)
        _kind_of_regret(members_of([self.problems[0], *problems]))
        return made


def _kind_of_regret(problems: list[Problem]) -> str | None:
    """Return what regret is called on these problems; None for simulators that do not state V*."""
    models = episodic_models(problems)
    if not (known := {x.optimal_value is not None for x in models if isinstance(x, Simulator)}):
        return "regret"
    if len(known) > 1:
        raise ValueError("give an optimal_value to every simulator of a family, or to none")
    return "estimated regret" if known.pop() else None
