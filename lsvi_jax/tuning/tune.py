"""`tune`: follow the gradient of expected regret, then judge the result on fresh seeds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from lsvi_jax.agents.base import Agent
from lsvi_jax.checks import probability_level, seeded, whole_number
from lsvi_jax.primitives.precision import float64_scope, is_traced
from lsvi_jax.progress import progress_bar
from lsvi_jax.results.statistics import Interval, mean_interval
from lsvi_jax.sweeps.request import Model
from lsvi_jax.sweeps.sweep import sweep
from lsvi_jax.tuning import smoothing as smooth
from lsvi_jax.tuning.batches import final_losses
from lsvi_jax.tuning.descent import Descent, Values
from lsvi_jax.tuning.instances import Instances, judging_seeds, tuning_seeds
from lsvi_jax.tuning.result import Tuning, finals
from lsvi_jax.tuning.smoothing import DEFAULT_SMOOTHING, Smoothing
from lsvi_jax.tuning.space import bounds_of

_ITERATIONS = 40


def tune(
    env: Model | Sequence[Model] | Callable[..., Model],
    agent: Agent,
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
) -> Tuning:
    """Minimise the logarithm of `expected_regret` over the logarithms of the agent's fields.

    On a simulator without an `optimal_value` it maximises the reward instead.

    Args:
        env: a model, a sequence of equally shaped ones, or a function called as `env(seed=...)`
            for a new instance for every pair of runs.
        agent: the starting point.
        episodes: the length of each run.
        budget: the most runs that tuning may use.
        seed: decides every random number.
        fields: those to tune; by default all that are set, but `cap` and `replan_determinant`.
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
    """
    episodes, budget = whole_number("episodes", episodes), whole_number("budget", budget, 2, 10**8)
    if batch is None:
        batch = min(budget // 2 * 2, smooth.MAX_RUNS, max(4, budget // (2 * _ITERATIONS) * 2))
    batch, level = smooth.paired_runs("batch", batch), probability_level("level", level)
    if batch > budget:
        raise ValueError(f"a batch of {batch:,} runs is more than the budget of {budget:,}")
    evaluation_runs = whole_number("evaluation_runs", evaluation_runs, 2, smooth.MAX_RUNS)
    rng, judging = seeded(seed).spawn(2)
    instances = Instances(env, agent, held_out, judging)
    if is_traced(agent):
        raise TypeError("tune cannot run under jit, vmap or grad; expected_regret can")
    agent = agent.replace()  # checks values that arrived by tree arithmetic
    box = bounds_of(agent, fields, bounds)
    widths = smooth.widths(smoothing, list(box))
    for name in box.keys() - widths.keys():
        raise ValueError(f"tuning {name} needs a positive smoothing for it")
    iterations = budget // batch
    start = {name: np.asarray(getattr(agent, name)) for name in box}
    descent = Descent(optimizer, start, box, iterations)

    rows, sign = [], -1 if instances.measure == "reward" else 1
    with progress_bar(progress, total=iterations * batch, unit="runs") as bar:
        for _ in range(iterations):
            here = agent.replace(**descent.values)
            losses, slopes = _probe(instances, here, widths, batch // 2, episodes, rng)
            loss, scale = losses.mean(), _scale(losses, instances.measure)
            rows.append((descent.values, sign * loss, {k: sign * x for k, x in slopes.items()}))
            objective = np.log(scale) if instances.measure == "regret" else loss / scale
            descent.step(objective, {name: slope / scale for name, slope in slopes.items()})
            bar.set_postfix({instances.measure: f"{sign * loss:.4g}"}, refresh=False)
            bar.update(batch)

    tuned, judges = agent.replace(**descent.values), instances.judges
    seeds = judging_seeds(judging, -(-evaluation_runs // len(judges)))
    judged = sweep(
        judges if len(judges) > 1 else judges[0],
        {"before": agent, "after": tuned},
        episodes=episodes,
        seeds=seeds,
        progress=progress,
    )
    # Runs on one instance are not independent evidence about the family.
    samples = (
        finals(judged).mean("seed", skipna=False) if instances.held_out > 1 else finals(judged)
    )
    before, after = samples.values.reshape(2, -1)
    return Tuning(
        agent=tuned,
        initial=agent,
        history=_history(rows, descent.values, batch),
        before=_interval(before, level),
        after=_interval(after, level),
        change=_interval(after - before, level),
        measure=instances.measure,
        level=level,
        runs=iterations * batch,
        bounds=box,
        evaluation=judged,
        held_out=instances.held_out,
        _judges=judges,
    )


def _probe(
    instances: Instances,
    agent: Agent,
    widths: dict[str, float],
    pairs: int,
    episodes: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Values]:
    """Return the losses of runs around `agent`, and their slopes in each field's logarithm."""
    noise: Any = {k: rng.standard_normal((pairs, *np.shape(getattr(agent, k)))) for k in widths}
    with float64_scope():
        values = {k: np.asarray(smooth.perturbed(agent, k, widths[k] * noise[k])) for k in widths}
    seeds = np.repeat(tuning_seeds(rng, pairs), 2)
    losses: Any = final_losses(instances.draw(rng, pairs), agent, values, seeds, episodes)
    for run in np.flatnonzero(~np.isfinite(losses))[:1]:
        where = ", ".join(f"{k}={np.array2string(x[run], precision=3)}" for k, x in values.items())
        raise ValueError(
            f"the gradient is not finite: a run met a NaN or an overflow at {where}. Narrow the "
            "bounds, or look for extreme rewards or features"
        )
    slopes: Any = {k: smooth.slope_samples(losses, noise[k], widths[k]) for k in widths}
    return losses, {name: samples.mean(axis=0) for name, samples in slopes.items()}


def _scale(losses: np.ndarray, measure: str) -> float:
    """Return what the gradient is divided by: the regret, which gives that of its logarithm.

    Estimated regret can be near zero or below it, and a reward has no natural zero, so there the
    spread of the runs stands in.
    """
    scale = losses.mean() if measure != "reward" else 0.0
    scale = scale if measure == "regret" else max(scale, losses.std())
    return float(scale) if scale > 0 else 1.0  # all the losses are equal, and the gradient is zero


def _interval(samples: np.ndarray, level: float) -> Interval:
    floats: Any = map(float, mean_interval(samples, level))
    return Interval(*floats)


def _history(rows: list[tuple[Values, float, Values]], last: Values, batch: int) -> xr.Dataset:
    """The last row is the result, where no runs were spent."""
    unknown = {name: np.full_like(value, np.nan) for name, value in last.items()}
    points, levels, slopes = zip(*rows, (last, np.nan, unknown), strict=True)
    variables: dict[str, Any] = {"value": ("iteration", list(levels))}
    for name, value in last.items():
        dims = ("iteration", "step")[: 1 + value.ndim]
        variables[name] = dims, np.stack([point[name] for point in points])
        variables[f"{name}_slope"] = dims, np.stack([slope[name] for slope in slopes])
    iteration = np.arange(len(points))
    return xr.Dataset(variables, {"iteration": iteration, "runs": ("iteration", iteration * batch)})
