"""`tune`: follow the gradient of expected regret, then judge the result on fresh seeds."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from tqdm import tqdm

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import probability_level, seeded, whole_number
from lsvi_jax.primitives.precision import float64_scope, is_traced
from lsvi_jax.progress import progress_bar
from lsvi_jax.results.config import vars_of
from lsvi_jax.runs.footprint import unchanging_code
from lsvi_jax.runs.interaction import models_in
from lsvi_jax.sweeps.driver import Resources
from lsvi_jax.sweeps.identity import describe_model
from lsvi_jax.sweeps.problems import Env, Problems, fields_of, members_of, with_defaults_of
from lsvi_jax.sweeps.request import make_request, require_accuracy
from lsvi_jax.tuning.batches import Evaluator, Runs
from lsvi_jax.tuning.estimator import MAX_RUNS, Values, paired_runs, perturbed, slopes_of
from lsvi_jax.tuning.instances import Instances, as_typed, judging_seeds, tuning_seeds
from lsvi_jax.tuning.journal import Journal, flat, stored_config
from lsvi_jax.tuning.result import A, Iteration, Objective, Tuning, concluded, history_of
from lsvi_jax.tuning.space import (
    DEFAULT_SMOOTHING,
    Smoothing,
    Space,
    checked_parameters,
    listed,
    space_of,
)

if TYPE_CHECKING:
    import optax
    from distributed import Client

_ITERATIONS = 40


@unchanging_code()
def tune(
    env: Env,
    agent: A,
    *,
    episodes: int,
    budget: int,
    seed: int = 0,
    fields: Sequence[str] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    smoothing: Smoothing = DEFAULT_SMOOTHING,
    batch: int | None = None,
    held_out: int | None = None,
    evaluation_runs: int = 64,
    level: float = 0.95,
    progress: bool = True,
    parameters: Mapping[str, ArrayLike] | None = None,
    additive: Sequence[str] = (),
    modes: bool = True,
    out: str | os.PathLike[str] | None = None,
    same_code: bool = False,
    max_memory: int | None = None,
    client: Client | None = None,
    layout: str | None = None,
    device: str | None = None,
    measure: str | None = None,
    maximize: bool | None = None,
) -> Tuning[A]:
    """Minimise the logarithm of `expected_regret` over the agent's fields and env's `parameters`.

    On a simulator without an `optimal_value` it maximises the reward instead.

    Args:
        env: a model or an `Interaction`, a family of them, or a function that makes them from
            `parameters`. A function that takes `seed` makes a new instance for every pair of runs.
        agent: the starting point.
        episodes: the length of each run.
        budget: the most runs that tuning may use.
        seed: decides every random number.
        fields: those to tune; by default all that are set, but the options of `Agent`. An
            interaction's fields move only if they are named here or in `parameters`.
        bounds: (low, high) for any of those fields; by default 1e-6 to 1e6, if the field allows.
        optimizer: any optax optimiser; by default Adam with a decaying rate.
        smoothing: as for `expected_regret`, applied to the tuned fields only.
        batch: the runs of one iteration, an even number; by default a fortieth of the budget.
        held_out: the instances that only judge the result: the last quarter of a sequence, or 16
            made by a function.
        evaluation_runs: the runs that judge the start, and again the result. They are not part of
            the budget and do not affect the result.
        level: the confidence of the intervals.
        progress: whether to show a progress bar.
        parameters: where the arguments of `env` start. All of them are tuned.
        additive: the names whose values move, and not their logarithms. So does one that may be
            negative, if its start or its bounds are not positive. Its steps follow its smoothing.
        modes: move a positive array by cosine modes along its axes, so that it changes smoothly.
            Otherwise each entry moves alone, which suits entries that have no order.
        out: a directory. The same call resumes an interrupted tuning there.
        same_code, max_memory, client, layout, device: as in `sweep`.
        measure: the variable to tune for, in the place of regret.
        maximize: whether more of it is better; by default only if it is a reward.
    """
    episodes, level = whole_number("episodes", episodes), probability_level("level", level)
    iterations, batch = _divided(budget, batch)
    evaluation_runs = whole_number("evaluation_runs", evaluation_runs, 2, MAX_RUNS)
    resources, (rng, judging) = Resources(max_memory, client, layout, device), seeded(seed).spawn(2)
    fields = None if fields is None else listed("fields", fields)
    start = _starting_parameters(env, agent, parameters, fields or ())
    choices = {"fields": fields, "bounds": bounds, "smoothing": smoothing, "additive": additive}
    with with_defaults_of(stored_config(out)):
        instances = Instances(env, agent, start, held_out, judging)
        goal = Objective.of(measure, maximize, instances.regret)
        agent, units = _in_units(agent, instances)
        space = space_of(agent, start, instances.models, units, modes=modes, **choices)
        descent = _Descent(optimizer, space, iterations)
        evaluator = Evaluator(instances.judges, goal.variable, episodes, resources)
        sizes = iterations, batch, evaluation_runs
        tuner = _Tuner(instances, agent, space, goal, evaluator, seed, *sizes)
        if out is not None:
            tuner.open_journal(out, same_code)
        with progress_bar(progress, total=iterations * batch * episodes, unit="episodes") as bar:
            path = tuner.descend(descent, rng, bar)
        options = {"progress": progress, "same_code": same_code}
        return tuner.judge(path, descent.values, judging, level, **options)


def _divided(budget: int, batch: int | None) -> tuple[int, int]:
    """Return the number of iterations, and the runs of each."""
    budget = whole_number("budget", budget, 2, 10**8)
    if batch is None:
        batch = min(budget // 2 * 2, MAX_RUNS, max(4, budget // (2 * _ITERATIONS) * 2))
    if (batch := paired_runs("batch", batch)) > budget:
        raise ValueError(f"a batch of {batch:,} runs is more than the budget of {budget:,}")
    return budget // batch, batch


def _starting_parameters(
    env: Env, agent: Algorithm, parameters: Mapping[str, ArrayLike] | None, fields: Sequence[str]
) -> Values:
    """Return the `parameters`, and those of an interaction's fields that `fields` names."""
    start = checked_parameters(parameters, env, agent)
    named = (k for k in fields if k in fields_of(env) and k not in {*start, *vars_of(agent)})
    own = {name: getattr(members_of(env)[0], name) for name in named}
    start = {**start, **checked_parameters(own, env, agent)}
    if is_traced((agent, start)):
        raise TypeError("tune cannot run under jit, vmap or grad; expected_regret can")
    return start


def _in_units(given: A, instances: Instances) -> tuple[A, dict[str, float]]:
    """Return the agent with its defaults as numbers, and their units: a family's median ones."""
    agent = given = given.replace()  # checks values that arrived by tree arithmetic
    if (task := Problems.of([problems := instances.problems]).units) is not None:
        middle = np.argsort(task.reward_unit)[len(problems) // 2]
        own = {k: x[middle] for k, x in vars_of(task).items() if np.shape(x) == (len(problems),)}
        agent = given.in_units(dataclasses.replace(task, **own)).replace()
    require_accuracy(agent, {}, instances.models)
    return agent, {name: getattr(agent, name) / getattr(given, name) for name in given._defaults}


class _Descent:
    """An optax optimiser on the coordinates of what is tuned, kept within bounds.

    It works in float64, so that the caller's setting does not change the path.
    """

    def __init__(self, optimizer: Any, space: Space, iterations: int) -> None:
        import optax  # slow to import, and only tuning needs it

        if optimizer is None:
            schedule = optax.cosine_decay_schedule(0.6, iterations, alpha=0.05)
            optimizer = optax.adam(schedule, b1=0.5, b2=0.7)
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)  # pyright: ignore[reportArgumentType]
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(
                f"optimizer must be an optax optimiser such as optax.adam(0.3), not "
                f"{optimizer!r:.60}"
            )
        self.values, self._space = {name: axis.start for name, axis in space.items()}, space
        self._update = jax.jit(optax.with_extra_args_support(optimizer).update)
        with float64_scope():
            start = self._coordinates()
            try:
                self._state = optimizer.init(start)
                self._update.eval_shape(start, self._state, start, value=np.float64(0))
            except (TypeError, AttributeError) as error:
                raise TypeError(
                    "the optimizer must take a step from one point, its gradient and its value. "
                    "A line search needs more evaluations, which cost runs, and optax.lookahead "
                    f"a second point ({error})"
                ) from error

    def _coordinates(self) -> Values:
        return {k: jnp.asarray(self._space[k].coordinates(x)) for k, x in self.values.items()}

    def step(self, objective: float, slopes: Values) -> None:
        """Move `values`, given the objective there and the estimator's gradient of it."""
        gradient = {name: x * self._space[name].unit for name, x in slopes.items()}
        with float64_scope():
            updates, self._state = self._update(
                gradient, self._state, self._coordinates(), value=np.float64(objective)
            )
        moved = {}
        for name, value in self.values.items():
            update = np.asarray(updates[name])  # pyright: ignore[reportIndexIssue, reportArgumentType, reportCallIssue]
            if not np.isfinite(update).all():
                raise ValueError(
                    f"the optimizer's step in {name} is not finite, although the gradient is. "
                    "Check its learning rate and its other settings"
                )
            moved[name] = self._space[name].stepped(value, update)
        self.values = moved


@dataclasses.dataclass
class _Tuner(Generic[A]):
    """The stages of one tuning, and what they share."""

    instances: Instances
    agent: A
    space: Space
    goal: Objective
    evaluator: Evaluator  # on the instances that judge
    seed: int
    iterations: int
    batch: int
    evaluation_runs: int
    journal: Journal | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """What tells this tuning from another of the same agent and problems, as it is stored."""
        tuned = {
            name: {"start": start, "bounds": bounds, "smoothing": spread.width}
            | {"additive": spread.additive, "modes": spread.modes is not None}
            for name, (start, spread, bounds) in self.space.items()
        }
        settings = {
            "iterations": self.iterations,
            "batch": self.batch,
            "held_out": self.instances.held_out,
            "seed": self.seed,
            "episodes": self.evaluator.episodes,
            "evaluation_runs": self.evaluation_runs,
            "tuned": tuned,
        }
        if self.goal != Objective.of(None, None, self.instances.regret):
            settings |= {"measure": self.goal.variable, "maximize": self.goal.maximize}
        return settings

    def _split(self, values: Values) -> tuple[Values, Values]:
        """Return the agent's fields among `values`, and the problem's parameters."""
        parameters = {name: values[name] for name in self.instances.start}
        return {k: x for k, x in values.items() if k not in parameters}, parameters

    def open_journal(self, out: str | os.PathLike[str], same_code: bool) -> None:
        def models_at(point: Values) -> list[dict[str, Any]]:
            values = as_typed(self._split(point)[1])
            return [describe_model(x.make(**values)) for x in self.instances.known[: bool(values)]]

        episodes = self.evaluator.episodes
        request = make_request(self.instances.problems, self.agent, episodes, 1, None, [episodes])
        code_at = None if same_code else request.code_at
        self.journal = Journal(out, request.traced, self.settings, code_at, models_at)

    def losses(
        self, iteration: int, point: Values, values: Values, rng: Generator, bar: tqdm
    ) -> np.ndarray:
        """Play a batch of runs at `values`, in pairs that share an instance and a seed.

        The journal knows the batch by its `iteration` and `point`, and may have its losses already.
        """
        seeds = np.repeat(tuning_seeds(rng, self.batch // 2), 2)
        drawn = self.instances.draw(rng, self.batch // 2)

        def play() -> np.ndarray:
            evaluator = self.evaluator._replace(instances=(instances := drawn()))
            places = np.repeat(np.arange(len(instances)), self.batch // len(instances))
            runs = Runs(
                *self._split(values), places, np.stack([places, seeds], 1).astype(np.uint32)
            )
            found = evaluator.finals(self.agent, runs, bar, saved=self.journal is not None)
            _require_finite(found, values)
            return self.goal.sign * found

        losses = self.journal.losses(iteration, point, play) if self.journal else play()
        bar.update((iteration + 1) * self.batch * self.evaluator.episodes - bar.n)  # if not played
        return losses

    def descend(self, descent: _Descent, rng: Generator, bar: tqdm) -> list[Iteration]:
        """Step along the gradient of the smoothed measure. `descent` is left at the path's end."""
        path, goal, spreads = [], self.goal, {k: axis.spread for k, axis in self.space.items()}
        # Only the regret of episodes on a finite model is sure to be positive.
        positive = goal.label == "regret" and bool(self.instances.models) and not goal.maximize
        try:
            for iteration in range(self.iterations):
                point, pairs = descent.values, self.batch // 2
                noise = {k: rng.standard_normal((pairs, *np.shape(x))) for k, x in point.items()}
                losses = self.losses(iteration, point, perturbed(point, spreads, noise), rng, bar)
                slopes = {k: x.mean(axis=0) for k, x in slopes_of(losses, spreads, noise).items()}
                loss, scale = losses.mean(), _scale(losses, goal, positive)
                shown = {k: goal.sign * self.space[k].entry_slopes(x) for k, x in slopes.items()}
                path.append(Iteration(point, goal.sign * loss, shown))
                objective = np.log(scale) if positive else loss / scale
                descent.step(objective, {name: slope / scale for name, slope in slopes.items()})
                bar.set_postfix({goal.label: f"{goal.sign * loss:.4g}"}, refresh=False)
        finally:
            if self.journal:
                self.journal.save()
        return path

    def judge(
        self, path: list[Iteration], end: Values, rng: Generator, level: float, **options: bool
    ) -> Tuning[A]:
        """Sweep the start and the path's end on fresh seeds, with these `options` of `sweep`."""
        journal, evaluator, start = self.journal, self.evaluator, as_typed(self.instances.start)
        if journal:
            end = journal.end(end)
            journal.save(
                end=flat(end), slopes=np.array([flat(x.slopes) for x in path]), level=level
            )
        fields, parameters = self._split(end)
        tuned = self.agent.replace(**fields)
        judged = evaluator.before_and_after(
            {"before": (self.agent, start), "after": (tuned, as_typed(parameters))},
            seeds=judging_seeds(rng, -(-self.evaluation_runs // len(evaluator.instances))),
            out=journal and journal.directory / "evaluation",
            **options,
        )
        horizon = next((model.horizon for model in models_in(self.instances.problems[0])), None)
        history = history_of(path, end, self.batch, horizon)
        result = concluded(
            self.agent, tuned, start, history, judged, self.goal, self.settings, level
        )
        # The cluster may be gone by the time that a landscape is wanted.
        local = dataclasses.replace(evaluator.resources, client=None)
        return dataclasses.replace(result, _evaluator=evaluator._replace(resources=local))


def _require_finite(finals: np.ndarray, values: Values) -> None:
    for run in np.flatnonzero(~np.isfinite(finals))[:1]:
        where = (
            f"{k}={np.array2string(np.asarray(x[run]), precision=3)}" for k, x in values.items()
        )
        raise ValueError(
            f"the gradient is not finite: a run met a NaN or an overflow at {', '.join(where)}. "
            "Narrow the bounds, or look for extreme rewards or features"
        )


def _scale(losses: np.ndarray, goal: Objective, positive: bool) -> float:
    """Return what the gradient is divided by: the regret, which gives that of its logarithm.

    Another measure can be near zero or below it, and one that is maximised has no natural zero, so
    there the spread of the runs stands in.
    """
    scale = 0.0 if goal.maximize else losses.mean()
    scale = scale if positive and scale > 0 else max(scale, losses.std())
    return float(scale) if scale > 0 else 1.0  # all the losses are equal, and the gradient is zero
