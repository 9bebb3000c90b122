"""`tune`: search widely, follow the gradient of expected regret, and judge on fresh seeds."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from tqdm import tqdm

from lsvi_jax.blocks.protocol import Algorithm, Default, continuous_fields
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
from lsvi_jax.tuning.journal import Journal, begun, flat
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
_POINTS = 8  # that an iteration of the search tries, each the best of as many proposals
_STRIDE, _REACH = 2.0, 1.5  # in logarithms: the σ of a proposal, and the length of the kernel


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

    With at most three numbers to tune, 40 iterations or more and no `optimizer`, the first 20
    iterations search widely around the start and the agent's defaults. They move only the agent's
    positive fields, and their slopes in the history are NaN.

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
        optimizer: any optax optimiser, which begins at the start; by default the search, and then
            Adam with a decaying rate.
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
    config, stored = begun(out)
    with with_defaults_of(config):
        instances = Instances(env, agent, start, held_out, judging)
        goal = Objective.of(measure, maximize, instances.regret)
        defaults = _defaults(agent, instances)
        agent, units = _in_units(agent, instances)
        require_accuracy(agent, {}, instances.models)
        space = space_of(agent, start, instances.models, units, modes=modes, **choices)
        search = _Search(space, [k for k in space if k not in start], defaults)
        # A stored tuning that began without a search carries on without.
        wide = (
            optimizer is None and iterations >= _ITERATIONS and (not stored or "search" in stored)
        )
        searches = search.iterations * wide
        descent = _Descent(optimizer, space, iterations, searches)
        evaluator = Evaluator(instances.judges, goal.variable, episodes, resources)
        sizes = iterations, searches, batch, evaluation_runs
        tuner = _Tuner(instances, agent, space, goal, evaluator, seed, *sizes)
        if out is not None:
            tuner.open_journal(out, same_code)
        with progress_bar(progress, total=iterations * batch * episodes, unit="episodes") as bar:
            path = tuner.descend(search, descent, rng, bar)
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
    numbered = Problems.of([problems := instances.problems])
    agent = agent if numbered.scaled_defaults else agent._as_released()
    if (task := numbered.units) is not None:
        middle = np.argsort(task.reward_unit)[len(problems) // 2]
        own = {k: x[middle] for k, x in vars_of(task).items() if np.shape(x) == (len(problems),)}
        agent = given.in_units(dataclasses.replace(task, **own)).replace()
    return agent, {name: getattr(agent, name) / getattr(given, name) for name in given._defaults}


def _defaults(agent: Algorithm, instances: Instances) -> dict[str, float]:
    """Return the positive defaults of the agent's class, in the problem's units."""
    found = {f.name: f.default for f in dataclasses.fields(agent) if isinstance(f.default, float)}
    found = {k: x for k, x in found.items() if x > 0 and k in continuous_fields(agent)}
    scaled = {name: x for name, x in found.items() if isinstance(x, Default)}
    usual = _in_units(agent.replace(**scaled), instances)[0]
    return found | {name: getattr(usual, name) for name in scaled}


class _Search:
    """A Gaussian process on the ranks of losses, over logarithms of multiples of the start.

    Ranks keep a few ruinous settings from hiding the differences between good ones.
    """

    def __init__(self, space: Space, fields: list[str], defaults: Mapping[str, float]) -> None:
        self.values = self._start = {name: axis.start for name, axis in space.items()}
        self._limits = {k: np.clip(space[k].bounds, *space[k].spread.limits) for k in fields}
        self._limits = {k: x for k, x in self._limits.items() if not space[k].spread.additive}
        # With many numbers the gradient needs every run, and does better from the start.
        self.iterations = _ITERATIONS // 2 * bool(self._limits and len(flat(self._start)) <= 3)
        starts = {name: self._start[name].mean() for name in self._limits}
        self._ends = np.log([self._limits[k] / x for k, x in starts.items()]).T
        usual = np.log([defaults.get(k, x) / x for k, x in starts.items()])
        self._next = np.array([0 * usual, usual])
        self._points, self._losses = self._next[:0], np.zeros(0)

    def _at(self, u: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values for each row of logarithms."""
        values = {k: np.multiply.outer(np.ones(len(u)), x) for k, x in self._start.items()}
        for (name, limits), factors in zip(self._limits.items(), np.exp(u).T, strict=True):
            values[name] = np.multiply.outer(factors, self._start[name]).clip(*limits)
        return values

    def step(self, play: Callable[[Values], np.ndarray], runs: int, rng: Generator) -> np.ndarray:
        """Play a batch at the next points, and move `values` to the best so far."""
        tried = self._next[:runs].clip(*self._ends)
        losses = play(self._at(tried[np.arange(runs) % len(tried)]))
        u = self._points = np.concatenate([self._points, tried])
        means = [losses[i :: len(tried)].mean() for i in range(len(tried))]
        self._losses = np.append(self._losses, means)
        ranks = np.searchsorted(np.sort(self._losses), self._losses)  # a NaN is the worst

        def kernel(v: np.ndarray) -> np.ndarray:
            return np.exp(-((v[..., None, :] - u) ** 2).sum(axis=-1) / (2 * _REACH**2))

        inverse = np.linalg.inv(kernel(u) + np.eye(len(u)) / 2)
        weights = inverse @ (ranks - ranks.mean()) / (ranks.std() or 1)
        best = u[np.argsort(kernel(u) @ weights, kind="stable")[: max(4, len(u) // 3)]]
        self.values = {name: x[0, ...] for name, x in self._at(best[:1]).items()}
        proposals = rng.normal(rng.choice(best, (_POINTS, _POINTS)), _STRIDE).clip(*self._ends)
        k = kernel(proposals)
        hope = k @ weights - np.sqrt(1 - (k @ inverse * k).sum(axis=-1))
        self._next = proposals[np.arange(_POINTS), hope.argmin(axis=1)]
        return losses


class _Descent:
    """An optax optimiser on the coordinates of what is tuned, kept within bounds.

    It works in float64, so that the caller's setting does not change the path.
    """

    def __init__(self, optimizer: Any, space: Space, iterations: int, searches: int) -> None:
        import optax  # slow to import, and only tuning needs it

        if optimizer is None:
            schedule = optax.cosine_decay_schedule(0.6, iterations, alpha=0.05)
            optimizer = optax.adam(lambda step: schedule(step + searches), b1=0.5, b2=0.7)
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
    searches: int  # the first of those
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
        if self.searches:
            settings["search"] = self.searches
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
        self, iteration: int, point: Values, rng: Generator, bar: tqdm, values: Values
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
            if iteration >= self.searches:  # a search only avoids the settings that fail
                _require_finite(found, values)
            return np.where(np.isfinite(found), self.goal.sign * found, np.nan)

        losses = self.journal.losses(iteration, point, play) if self.journal else play()
        bar.update((iteration + 1) * self.batch * self.evaluator.episodes - bar.n)  # if not played
        return losses

    def descend(
        self, search: _Search, descent: _Descent, rng: Generator, bar: tqdm
    ) -> list[Iteration]:
        """Search, then follow the smoothed gradient. `descent` is left at the path's end."""
        path, goal, spreads = [], self.goal, {k: axis.spread for k, axis in self.space.items()}
        # Only the regret of episodes on a finite model is sure to be positive.
        positive = goal.label == "regret" and bool(self.instances.models) and not goal.maximize
        try:
            for iteration in range(self.searches):
                point = search.values
                play = functools.partial(self.losses, iteration, point, rng, bar)
                loss = search.step(play, self.batch, rng).mean()
                path.append(
                    Iteration(point, goal.sign * loss, {k: x * np.nan for k, x in point.items()})
                )
                descent.values = search.values
            for iteration in range(self.searches, self.iterations):
                point, pairs = descent.values, self.batch // 2
                noise = {k: rng.standard_normal((pairs, *np.shape(x))) for k, x in point.items()}
                losses = self.losses(iteration, point, rng, bar, perturbed(point, spreads, noise))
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
