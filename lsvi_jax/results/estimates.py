"""Rank the agents on one problem by a mean, a median, an interquartile mean or time to solve."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from lsvi_jax.checks import probability_level
from lsvi_jax.results.curves import Curve
from lsvi_jax.results.statistics import corrected, independent, mean_interval

STATISTICS = {
    "mean": "mean",
    "median": "median",
    "iqm": "interquartile mean",
    "solved_at": "median episodes to solve",
}
_RESAMPLES = 4000
_BLOCK_VALUES = 2**21


def solved_at(curve: Curve, tolerance: float) -> np.ndarray:
    """Return each run's episodes to solve, as [instances, seeds].

    That is the first recorded episode from which regret per episode never again averages more
    than tolerance · |V*|. It is infinite if it falls in the last tenth, which is too short to
    tell, and NaN if the run failed, V* is unknown or zero, or the records are too sparse.
    """
    episodes, last = np.append(0, curve.episodes), curve.episodes[-1]
    allowed = tolerance * np.abs(curve.problem.optimal_values)
    readable = curve.sign > 0 and np.diff(episodes).max() <= max(1, last / 10)
    found = []
    for instance, regret in curve.blocks():
        # No later stretch averages above the allowance exactly when the excess has peaked.
        excess = np.pad(regret, ((0, 0), (1, 0))) - allowed[instance] * episodes
        peak = episodes[excess.argmax(axis=1)]
        known = readable & (allowed[instance] > 0) & ~np.isnan(regret[:, -1])
        found.append(np.where(known, np.where(peak > 0.9 * last, np.inf, peak), np.nan))
    return np.concatenate(found).reshape(len(allowed), -1)


def _trimmed(values: np.ndarray, statistic: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return the statistic of [units, runs] as a function of how often each unit is drawn."""
    order = np.argsort(values, axis=None)[: (~np.isnan(values)).sum()]  # NaN sorts last
    ranked, units = values.ravel()[order], order // values.shape[1]

    def of(counts: np.ndarray) -> np.ndarray:
        ends = np.pad(counts[:, units].cumsum(axis=1), ((0, 0), (1, 0)))
        size = ends[:, -1:]
        cut = size // 4 if statistic == "iqm" else np.maximum(size - 1, 0) // 2
        weights = np.diff(np.clip(ends, cut, size - cut), axis=1)
        with np.errstate(invalid="ignore"):
            return (weights * np.where(weights > 0, ranked, 0)).sum(axis=1) / weights.sum(axis=1)

    return of


def _bootstrap(values: Sequence[np.ndarray], statistic: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each agent's statistic, and the same on resampled units, which all agents share."""
    trimmed, units = [_trimmed(own, statistic) for own in values], len(values[0])
    rng, step = np.random.default_rng(0), max(1, _BLOCK_VALUES // values[0].size)
    draws = []
    for first in range(0, _RESAMPLES, step):
        counts = rng.multinomial(units, np.full(units, 1 / units), min(step, _RESAMPLES - first))
        draws.append([of(counts) for of in trimmed])
    whole = np.ones((1, units), int)
    return np.concatenate([of(whole) for of in trimmed]), np.concatenate(draws, axis=1)


def _percentiles(draws: np.ndarray, units: int, level: float) -> tuple[float, float]:
    draws = np.sort(draws[~np.isnan(draws)])
    # No interval is wider than the samples' range, which misses the median this often.
    if not draws.size or 2.0 ** (1 - units) > 1 - level:
        return np.nan, np.nan
    # Plain percentiles cover too rarely with few units, so they widen as Student's t does.
    t = special.stdtrit(units - 1, (1 - level) / 2)
    tail = int(special.ndtr(t * np.sqrt(units / (units - 1))) * len(draws))
    return draws[tail], draws[-1 - tail]


def estimates(
    found: Sequence[Curve], statistic: str, level: float, tolerance: float
) -> pd.DataFrame:
    """Return a row for each of some curves that share their problem, instances and seeds.

    Columns: `value`, `low`, `high`; `unsolved`, the share of runs with an infinite value; and
    `standing`. That is "best", "tied" if the paired difference from the best may be zero, or
    "worse". The differences' intervals hold all at once with probability `level`.
    """
    if statistic not in STATISTICS:
        raise ValueError(f"statistic must be one of {', '.join(STATISTICS)}, not {statistic!r}")
    level, solving = probability_level("level", level), statistic == "solved_at"
    joint, sign = corrected(level, len(found) - 1), 1 if solving else found[0].sign
    values = [solved_at(c, tolerance) if solving else c.finals().values for c in found]

    if statistic == "mean":
        rows = np.array([mean_interval(independent(own), level) for own in values])

        def least_gap(i: int, j: int) -> float:
            return float(mean_interval(independent(sign * (values[i] - values[j])), joint).low)

    else:
        # In a family whole instances are resampled, since their runs share its luck.
        by_unit = [own if len(own) > 1 else own.T for own in values]
        units = [int((~np.isnan(own)).any(axis=1).sum()) for own in by_unit]
        points, draws = _bootstrap(by_unit, statistic)
        limits = [_percentiles(own, n, level) for own, n in zip(draws, units, strict=True)]
        rows = np.column_stack([points, limits])

        def least_gap(i: int, j: int) -> float:
            gaps = np.zeros(_RESAMPLES)  # also where neither solves it
            np.subtract(draws[i], draws[j], out=gaps, where=draws[i] != draws[j])
            return _percentiles(sign * gaps, min(units[i], units[j]), joint)[0]

    table = pd.DataFrame(dict(zip(("value", "low", "high"), rows.T, strict=True)))
    with np.errstate(invalid="ignore"):
        table["unsolved"] = [np.isinf(own).sum() / (~np.isnan(own)).sum() for own in values]
    scores = np.where(np.isnan(rows[:, 0]), np.inf, sign * rows[:, 0])
    best = int(scores.argmin())

    def standing(i: int) -> str:
        if np.isnan(rows[i, 0]) or np.isinf(scores[best]):
            return ""
        if scores[i] == scores[best]:
            return "best"
        return "worse" if least_gap(i, best) > 0 else "tied"

    return table.assign(standing=[standing(i) for i in range(len(found))])
