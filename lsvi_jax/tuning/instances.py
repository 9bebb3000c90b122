"""The problems and seeds that tuning learns from, and the sweeps on others that judge it."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import whole_number
from lsvi_jax.models.parametric import Make, require_callable_with, sharing_code
from lsvi_jax.models.prepare import is_model
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.results.config import vars_of
from lsvi_jax.runs.interaction import models_in
from lsvi_jax.runs.loop import Episodes, is_episodic
from lsvi_jax.sweeps.driver import Resources
from lsvi_jax.sweeps.problems import as_function, check_agent, is_family, members_of
from lsvi_jax.sweeps.sweep import sweep
from lsvi_jax.tuning.estimator import Values

_MADE_FOR_JUDGING = 16


class Instance(NamedTuple):
    problem: Any  # a model or an interaction
    make: Make  # makes it again for other values of the parameters


def as_typed(parameters: Values) -> Values:
    """Return parameters as a user would type them."""
    return {k: np.asarray(x) if np.ndim(x) else float(x) for k, x in parameters.items()}


def instances_of(env: Any, parameters: Values) -> list[Instance]:
    """Return the problems at concrete `parameters`."""
    make = functools.partial(as_function(env), **as_typed(parameters))
    if not is_family(made := make()):
        return [Instance(members_of(made)[0], make)]
    return [
        Instance(problem, functools.partial(_member, make, i))
        for i, problem in enumerate(members_of(made))
    ]


def _member(make: Make, index: int, /, **parameters: Any) -> Any:
    made = make(**parameters)
    return (members_of(made) if is_model(made) else list(made))[index]


def as_env(instances: Sequence[Instance], parameters: Values, *, listed: bool) -> Any:
    """Return instances as `sweep` takes them: a function, if it is to be given `parameters`."""

    def env(**values: Any) -> Any:
        problems = [make(**values) if values else problem for problem, make in instances]
        return problems if listed else problems[0]

    return env if parameters else env()


def untraceable(parameters: Iterable[str], error: Exception) -> TypeError:
    cause = str(error).strip().partition("\n")[0]
    return TypeError(
        f"env cannot make its problem from traced values of {', '.join(parameters)} "
        f"({type(error).__name__}: {cause}). Under jit or vmap, and always in a Simulator, they "
        "must go only into JAX operations and optimal_value, not into NumPy, a size, an `if` or "
        "max_reward"
    )


def episodic_models(problems: Iterable[Any]) -> list[Any]:
    """Return the models in which agents play ordinary episodes."""
    envs = (x if not is_model(x) else Episodes(x) for x in problems)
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
        self.regret = _kind_of_regret(self.problems)

    def _made(self, seeds: np.ndarray) -> list[Instance]:
        makers = [functools.partial(self._env, seed=seed) for seed in seeds.tolist()]
        made = [instances_of(make, self._parameters) for make in makers]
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


def _kind_of_regret(problems: list[Any]) -> str | None:
    """Return what regret is called on these problems; None for simulators that do not state V*."""
    models = episodic_models(problems)
    if not (known := {x.optimal_value is not None for x in models if isinstance(x, Simulator)}):
        return "regret"
    if len(known) > 1:
        raise ValueError("give an optimal_value to every simulator of a family, or to none")
    return "estimated regret" if known.pop() else None


def joined(parts: list[xr.Dataset]) -> xr.Dataset:
    """Join the sweeps before and after, whose problems differ."""
    both = xr.concat(parts, "agent", data_vars="all", join="exact")
    both.attrs = {"versions": both.attrs["versions"], "problem_parameters": "agent"}
    return both


class Evaluator(NamedTuple):
    instances: list[Instance]
    measure: str  # a variable of the result
    episodes: int
    resources: Resources

    def _sweep(self, env: Any, agent: Any, held: Values, grid: Values, **more: Any) -> xr.Dataset:
        """Sweep with the parameters `held` at one value each, which gives them no dimension."""
        grid = grid | {name: [value] for name, value in held.items()}
        result = sweep(
            env, agent, episodes=self.episodes, grid=grid, **vars_of(self.resources), **more
        )
        return result.isel(dict.fromkeys(held, 0), drop=True)

    def before_and_after(
        self, settings: dict[str, tuple[Algorithm, Values]], out: Path | None, **options: Any
    ) -> xr.Dataset:
        """Return the runs of each agent at its parameters, along the dimension `agent`."""
        parameters = settings["before"][1]
        env = as_env(self.instances, parameters, listed=len(self.instances) > 1)
        if not parameters:
            agents = {name: agent for name, (agent, _) in settings.items()}
            return self._sweep(env, agents, {}, {}, out=out, **options)
        parts = [
            self._sweep(env, {name: agent}, values, {}, out=out and out / name, **options)
            for name, (agent, values) in settings.items()
        ]
        return joined(parts)

    def over(self, grid: Values, agent: Algorithm, parameters: Values, runs: int) -> xr.DataArray:
        """Return the mean over `runs` at each point of a grid. A family uses its first ones."""
        used = self.instances[:runs]
        held = {name: value for name, value in parameters.items() if name not in grid}
        options = {"seeds": -(-runs // len(used)), "record_at": [self.episodes], "progress": False}
        result = self._sweep(as_env(used, parameters, listed=True), agent, held, grid, **options)
        return result[self.measure].isel(episode=-1).mean(["instance", "seed"], skipna=False)
