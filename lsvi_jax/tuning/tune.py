"""`tune`: follow the gradient of expected regret, then judge the result on fresh seeds."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from lsvi_jax.agents.lsvi import Agent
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
from lsvi_jax.sweeps.request import least_ridge, make_request, require_accuracy
from lsvi_jax.tuning.batches import Runs, final_values
from lsvi_jax.tuning.estimator import MAX_RUNS, Values, estimate, paired_runs
from lsvi_jax.tuning.instances import (
    Evaluator,
    Instances,
    as_typed,
    episodic_models,
    judging_seeds,
    tuning_seeds,
)
from lsvi_jax.tuning.journal import Journal, flat, stored_config
from lsvi_jax.tuning.result import Objective, Tuning, before_and_after, history_of
from lsvi_jax.tuning.space import (
    DEFAULT_SMOOTHING,
    Smoothing,
    Space,
    checked_parameters,
    listed,
    space_of,
)

# An optax optimiser on the coordinates of what is tuned, kept within bounds.


class Descent:
    """Works in float64, so that the caller's setting does not change the path."""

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


_ITERATIONS = 40


@unchanging_code()
def tune(
    env: Env,
    agent: Algorithm,
    *,
    episodes: int,
    budget: int,
    seed: int = 0,
    fields: Sequence[str] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    optimizer: Any = None,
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
    client: Any = None,
    layout: str | None = None,
    device: str | None = None,
    measure: str | None = None,
    maximize: bool | None = None,
) -> Tuning:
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
    episodes, budget = whole_number("episodes", episodes), whole_number("budget", budget, 2, 10**8)
    if batch is None:
        batch = min(budget // 2 * 2, MAX_RUNS, max(4, budget // (2 * _ITERATIONS) * 2))
    batch, level = paired_runs("batch", batch), probability_level("level", level)
    if batch > budget:
        raise ValueError(f"a batch of {batch:,} runs is more than the budget of {budget:,}")
    evaluation_runs = whole_number("evaluation_runs", evaluation_runs, 2, MAX_RUNS)
    resources, (rng, judging) = Resources(max_memory, client, layout, device), seeded(seed).spawn(2)
    start = checked_parameters(parameters, env, agent)
    if fields is not None:
        fields = listed("fields", fields)
        named = (k for k in fields if k in fields_of(env) and k not in start | vars_of(agent))
        start |= checked_parameters({k: getattr(members_of(env)[0], k) for k in named}, env, agent)
    if is_traced((agent, start)):
        raise TypeError("tune cannot run under jit, vmap or grad; expected_regret can")
    with with_defaults_of(stored_config(out)):
        instances = Instances(env, agent, start, held_out, judging)
        goal = Objective.of(measure, maximize, instances.regret)
        given = agent.replace()  # checks values that arrived by tree arithmetic
        agent, models = _in_units(given, instances.problems), episodic_models(instances.problems)
        require_accuracy(agent, {}, models)
        choices = {"fields": fields, "bounds": bounds, "smoothing": smoothing, "additive": additive}
        units = {name: getattr(agent, name) / getattr(given, name) for name in given._defaults}
        floor = max(map(least_ridge, models), default=0) if isinstance(agent, Agent) else 0
        space = space_of(agent, start, **choices, modes=modes, units=units, least_ridge=floor)
        iterations = budget // batch
        descent, journal = Descent(optimizer, space, iterations), None
        if out is not None:

            def models_at(point: Values) -> list[Any]:
                values = as_typed({name: point[name] for name in start})
                return [describe_model(x.make(**values)) for x in instances.known[: bool(start)]]

            sizes = {"iterations": iterations, "batch": batch, "held_out": instances.held_out}
            settings: dict[str, Any] = sizes | {
                "seed": seed,
                "episodes": episodes,
                "evaluation_runs": evaluation_runs,
            }
            settings["tuned"] = _described(space)
            if goal != Objective.of(None, None, instances.regret):
                settings |= {"measure": goal.variable, "maximize": goal.maximize}
            request = make_request(instances.problems, agent, episodes, 1, None, [episodes], ())
            code_at = None if same_code else request.code_at
            journal = Journal(out, request.traced, settings, code_at, models_at)

        how = batch // 2, episodes, goal, resources, journal
        rows = _descend(
            _Probe(instances, agent, tuple(start), space, *how), descent, iterations, rng, progress
        )
        if journal:
            descent.values = journal.end(descent.values)
            slopes = np.array([flat(row[2]) for row in rows])
            journal.save(end=flat(descent.values), slopes=slopes, level=level)
        tuned = agent.replace(**{k: x for k, x in descent.values.items() if k not in start})
        reached = as_typed({name: descent.values[name] for name in start})
        evaluator = Evaluator(instances.judges, goal.variable, episodes, resources)
        judged = evaluator.before_and_after(
            {"before": (agent, as_typed(start)), "after": (tuned, reached)},
            seeds=judging_seeds(judging, -(-evaluation_runs // len(instances.judges))),
            out=journal and journal.directory / "evaluation",
            progress=progress,
            same_code=same_code,
        )
        before, after, change = before_and_after(judged, goal, instances.held_out, level)
        horizon = next((model.horizon for model in models_in(instances.problems[0])), None)
        return Tuning(
            agent=tuned,
            initial=agent,
            history=history_of(rows, descent.values, batch, horizon),
            before=before,
            after=after,
            change=change,
            measure=goal.label,
            maximize=goal.maximize,
            level=level,
            runs=iterations * batch,
            bounds={name: axis.bounds for name, axis in space.items()},
            evaluation=judged,
            held_out=instances.held_out,
            parameters=reached,
            additive=tuple(name for name, axis in space.items() if axis.spread.additive),
            # The cluster may be gone by the time that a landscape is wanted.
            _evaluator=evaluator._replace(resources=dataclasses.replace(resources, client=None)),
        )._no_worse()


def _in_units(agent: Algorithm, problems: list[Any]) -> Algorithm:
    """Return the agent with its defaults as numbers. Among several units, the median counts."""
    if (task := Problems.of([problems]).units) is None:
        return agent
    middle = np.argsort(task.reward_unit)[len(problems) // 2]
    own = {k: x[middle] for k, x in vars_of(task).items() if np.shape(x) == (len(problems),)}
    return agent.in_units(dataclasses.replace(task, **own)).replace()


def _described(space: Space) -> dict[str, Any]:
    return {
        name: {"start": start, "bounds": bounds, "smoothing": spread.width}
        | {"additive": spread.additive, "modes": spread.modes is not None}
        for name, (start, spread, bounds) in space.items()
    }


@dataclasses.dataclass
class _Probe:
    """Plays the pairs of runs around a point."""

    instances: Instances
    agent: Algorithm
    parameters: tuple[str, ...]
    space: Space
    pairs: int
    episodes: int
    goal: Objective
    resources: Resources
    journal: Journal | None

    def at(
        self, iteration: int, point: Values, rng: np.random.Generator, bar: tqdm
    ) -> tuple[np.ndarray, Values]:
        """Return the runs' losses, and their gradient in the estimator's coordinates."""
        noise = {k: rng.standard_normal((self.pairs, *np.shape(x))) for k, x in point.items()}
        seeds, drawn = tuning_seeds(rng, self.pairs), self.instances.draw(rng, self.pairs)
        losses: Any = self.journal and self.journal.replayed(iteration, point)

        def losses_at(values: Values) -> np.ndarray:
            nonlocal losses
            if losses is None:
                losses = self._played(drawn(), values, np.repeat(seeds, 2), bar)
                if self.journal:
                    self.journal.add(point, losses)
            elif self.journal and iteration in self.journal.doubted:
                again = self._played(drawn(), values, np.repeat(seeds, 2), bar)
                self.journal.confirm(iteration, again)
            else:
                bar.update(len(losses) * self.episodes)
            return losses

        spreads = {name: axis.spread for name, axis in self.space.items()}
        gradient = estimate(point, spreads, noise, losses_at).gradient
        return losses, gradient

    def _played(
        self, instances: list[Any], values: Values, seeds: np.ndarray, bar: tqdm
    ) -> np.ndarray:
        places = np.repeat(np.arange(len(instances)), len(seeds) // len(instances))
        own = {name: values[name] for name in self.parameters}
        fields = {name: x for name, x in values.items() if name not in own}
        runs = Runs(fields, own, places, np.stack([places, seeds], axis=1).astype(np.uint32))
        how = self.goal.variable, self.episodes, self.resources, bar
        found = final_values(instances, self.agent, runs, *how, saved=self.journal is not None)
        losses = self.goal.sign * found
        for run in np.flatnonzero(~np.isfinite(losses))[:1]:
            where = ", ".join(
                f"{k}={np.array2string(np.asarray(x[run]), precision=3)}" for k, x in values.items()
            )
            raise ValueError(
                f"the gradient is not finite: a run met a NaN or an overflow at {where}. Narrow "
                "the bounds, or look for extreme rewards or features"
            )
        return losses


def _descend(
    probe: _Probe, descent: Descent, iterations: int, rng: np.random.Generator, progress: bool
) -> list[tuple[Values, float, Values]]:
    """Return each iteration's point, its smoothed measure, and the slopes of that."""
    rows, goal, total = [], probe.goal, iterations * 2 * probe.pairs * probe.episodes
    # Only the regret of episodes on a finite model is sure to be positive.
    models = episodic_models(probe.instances.problems)
    positive = goal.label == "regret" and bool(models) and not goal.maximize
    with progress_bar(progress, total=total, unit="episodes") as bar:
        try:
            for iteration in range(iterations):
                losses, slopes = probe.at(iteration, descent.values, rng, bar)
                loss, scale = losses.mean(), _scale(losses, goal, positive)
                shown = {k: goal.sign * probe.space[k].entry_slopes(x) for k, x in slopes.items()}
                rows.append((descent.values, goal.sign * loss, shown))
                objective = np.log(scale) if positive else loss / scale
                descent.step(objective, {name: slope / scale for name, slope in slopes.items()})
                bar.set_postfix({goal.label: f"{goal.sign * loss:.4g}"}, refresh=False)
        finally:
            if probe.journal:
                probe.journal.save()
    return rows


def _scale(losses: np.ndarray, goal: Objective, positive: bool) -> float:
    """Return what the gradient is divided by: the regret, which gives that of its logarithm.

    Another measure can be near zero or below it, and one that is maximised has no natural zero, so
    there the spread of the runs stands in.
    """
    scale = 0.0 if goal.maximize else losses.mean()
    scale = scale if positive and scale > 0 else max(scale, losses.std())
    return float(scale) if scale > 0 else 1.0  # all the losses are equal, and the gradient is zero
