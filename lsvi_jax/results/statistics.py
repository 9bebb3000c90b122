"""What the runs show, and how surely: intervals, bands, and the ranking of agents."""

import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from lsvi_jax.checks import probability_level
from lsvi_jax.results.curves import (
    BLOCK_VALUES,
    Curve,
    curves,
    resolve_measure,
    settings_of,
    values_of,
)

BANDS = ("pointwise", "simultaneous")
STATISTICS = {
    "mean": "mean",
    "median": "median",
    "iqm": "interquartile mean",
    "solved_at": "median episodes to solve",
}
_RESAMPLES = 4000
_MOST_SHUFFLED = 100  # samples; with more, the intervals need no second opinion
_ROUNDING = 1e-6  # of a score, whose terms were computed in float32
_CORRELATED_POINTS = 200
T = TypeVar("T")


class Interval(NamedTuple, Generic[T]):
    mean: T
    low: T  # NaN with fewer than two samples
    high: T


Band = Interval[np.ndarray]


def _t_interval(mean: np.ndarray, squares: np.ndarray, count: int, level: float) -> Band:
    """Return Student's interval, from the sum of squared deviations from the mean."""
    if count < 2:
        return Interval(mean, mean * np.nan, mean * np.nan)
    half = special.stdtrit(count - 1, (1 + level) / 2) * np.sqrt(squares / (count - 1) / count)
    return Interval(mean, mean - half, mean + half)


def independent(values: np.ndarray) -> np.ndarray:
    """Turn [instances, seeds, …] into independent samples, leaving out NaN."""
    if len(values) > 1:
        counts = (~np.isnan(values)).sum(axis=1)
        with np.errstate(invalid="ignore"):
            values = (np.nansum(values, axis=1) / counts)[None]
    return values[0][~np.isnan(values[0]).reshape(values.shape[1], -1).all(axis=1)]


def bonferroni(level: float, comparisons: int) -> float:
    """Return the level at which that many intervals all hold with probability `level`."""
    return 1 - (1 - level) / max(comparisons, 1)


def mean_interval(samples: np.ndarray, level: float = 0.95) -> Band:
    """Return the mean over the first axis, with Student's t interval."""
    level, samples = probability_level("level", level), np.asarray(samples, np.float64)
    mean = samples.mean(axis=0) if len(samples) else np.full(samples.shape[1:], np.nan)
    return _t_interval(mean, ((samples - mean) ** 2).sum(axis=0), len(samples), level)


def _pointwise_level(covariance: np.ndarray, level: float) -> float:
    """Return the level at each point that covers all points at once with probability `level`.

    It comes from the largest standardised deviation of a Gaussian with this covariance.
    """
    spread = np.sqrt(np.maximum(covariance.diagonal(), 0))
    varying = spread > 0
    if not varying.any():
        return level
    correlation = covariance[np.ix_(varying, varying)] / np.outer(*[spread[varying]] * 2)
    values, vectors = np.linalg.eigh(correlation)
    noise = np.random.default_rng(0).standard_normal((_RESAMPLES, len(values)))
    worst = np.abs(noise * np.sqrt(np.maximum(values, 0)) @ vectors.T).max(axis=1)
    return max(level, float(special.erf(np.quantile(worst, level) / np.sqrt(2))))


def spread_over_log(episodes: np.ndarray, count: int, first: float = 1) -> np.ndarray:
    """Return the positions of up to `count` episodes from `first` on, even on a log axis."""
    targets = np.geomspace(max(first, episodes[0]), episodes[-1], count)
    return np.unique(np.minimum(np.searchsorted(episodes, targets - 1e-6), len(episodes) - 1))


def band_of(curve: Curve, band: str, level: float) -> tuple[Band, int]:
    """Return a curve's mean and band, and the number of samples, in one pass over its runs."""
    if band not in BANDS:
        raise ValueError(f"band must be 'pointwise' or 'simultaneous', not {band!r}")
    level, size = probability_level("level", level), len(curve.episodes)
    # Neighbouring points of a cumulative curve move together, so some of them stand for all.
    points = np.arange(size)
    if size > _CORRELATED_POINTS:
        points = spread_over_log(curve.episodes, _CORRELATED_POINTS)
    count, origin, sums, squares = 0, np.full(size, np.nan), np.zeros(size), np.zeros(size)
    products = np.zeros((len(points), len(points)))
    for block in curve.samples():
        origin = origin if count else block[0]  # near the mean, so the squares do not cancel
        block, count = block - origin, count + len(block)
        sums, squares = sums + block.sum(axis=0), squares + (block**2).sum(axis=0)
        if band == "simultaneous":
            products += block[:, points].T @ block[:, points]
    shift = sums / max(count, 1)
    if band == "simultaneous":
        level = _pointwise_level(products - np.outer(sums[points], shift[points]), level)
        if not curve.measure.total:
            # A level can jump between the points, so each stands only for itself.
            level = bonferroni(level, -(-size // len(points)))
    return _t_interval(origin + shift, np.maximum(squares - sums * shift, 0), count, level), count


def confidence_band(
    result: xr.Dataset,
    *,
    band: str = "pointwise",
    level: float = 0.95,
    measure: str | None = None,
    maximize: bool | None = None,
) -> xr.Dataset:
    """Return `mean`, `low` and `high` of a measure over (agent?, *grid, episode).

    The samples are the seeds or, in a family, the instances' means. Failed runs are left out, and
    one sample has no band.

    Args:
        result: the Dataset of a sweep.
        band: "pointwise" covers the true mean at any one episode, "simultaneous" at all at once.
        level: the probability with which it does.
        measure: the variable's name; by default regret or, where V* is unknown, the reward.
        maximize: whether more is better, which the attribute `better` records.
    """
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"expected the Dataset of a sweep, not a {type(result).__name__}")
    shown, found = resolve_measure(result, measure, maximize), curves(result, measure, maximize)
    runs = values_of(result, shown)
    dims = [*settings_of(runs), "episode"]
    bands = np.array([band_of(curve, band, level)[0] for curve in found])
    shape = [runs.sizes[dim] for dim in dims]
    attrs = {"band": band, "level": level, "over": found[0].sample_unit, "of": shown.long_name}
    return xr.Dataset(
        {name: (dims, bands[:, i].reshape(shape)) for i, name in enumerate(Interval._fields)},
        coords={dim: runs[dim] for dim in dims},
        attrs=attrs | {"better": "higher" if shown.maximize else "lower"},
    )


def solved_at(curve: Curve, tolerance: float) -> np.ndarray:
    """Return each run's episodes to solve, as [instances, seeds].

    That is the first recorded episode from which regret per episode never again averages more
    than tolerance · |V*|. It is infinite if it falls in the last tenth, which is too short to
    tell, and NaN if the run failed, V* is unknown or zero, or the records are too sparse.
    """
    episodes, last = np.append(0, curve.episodes), curve.episodes[-1]
    allowed = tolerance * np.abs(curve.problem.optimal_values)
    readable = curve.measure.name == "regret" and np.diff(episodes).max() <= max(1, last / 10)
    found = []
    for instances, regret in curve.blocks():
        # No later stretch averages above the allowance exactly when the excess has peaked.
        excess = (
            np.pad(regret, ((0, 0), (0, 0), (1, 0))) - allowed[instances, None, None] * episodes
        )
        peak = episodes[excess.argmax(axis=-1)]
        known = readable & (allowed[instances, None] > 0) & ~np.isnan(regret[..., -1])
        found.append(np.where(known, np.where(peak > 0.9 * last, np.inf, peak), np.nan).ravel())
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


def _bootstrap(values: np.ndarray, statistic: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each agent's statistic, and the same on resampled units, which all agents share."""
    trimmed, units = [_trimmed(own, statistic) for own in values], len(values[0])
    rng, step = np.random.default_rng(0), max(1, BLOCK_VALUES // values[0].size)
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


def _may_all_be_equal(samples: np.ndarray, level: float) -> bool:
    """Test by shuffling the agents within each column of [agents, samples].

    The statistic is the largest paired t. Its law is exact for equal agents, also where runs
    either learn or never do, which misleads Student's t and the bootstrap in small samples.
    """

    def largest(x: np.ndarray) -> np.ndarray:
        gram, sums = x @ x.mT, x.sum(axis=-1)
        norms = np.einsum("...ii->...i", gram)
        both = norms[..., None] + norms[..., None, :]
        squares = both - 2 * gram  # of each pair's differences
        squares[squares <= 1e-12 * both] = np.inf
        return ((sums[..., None] - sums[..., None, :]) / np.sqrt(squares)).max(axis=(-2, -1))

    centred, rng = samples - samples.mean(axis=0), np.random.default_rng(0)
    copies = np.broadcast_to(centred, (_RESAMPLES // 10, *centred.shape))
    shuffled = np.concatenate([largest(rng.permuted(copies, axis=1)) for _ in range(10)])
    as_large = int((shuffled >= largest(centred) - 1e-9).sum())
    return (1 + as_large) / (1 + _RESAMPLES) > 1 - level


def _standings(
    values: np.ndarray,
    scores: np.ndarray,
    draws: np.ndarray | None,
    level: float,
    best: int | None = None,
) -> list[str]:
    """Mark agents from their runs [agents, units, runs] and scores, of which less is better.

    `draws` are the scores on resampled units, or None for means. The `best`, by default that of
    the least score, is picked from the same data, so every pair of agents counts as a comparison.
    """
    (agents, units, _), best = values.shape, int(scores.argmin()) if best is None else best
    joint = bonferroni(level, math.comb(agents, 2))
    # Whether one agent losing on every unit would be clearly too rare to be luck.
    exact = float(agents) ** (1 - units) < 0.99 * (1 - level)
    # Short of that, Student's t decides alone. Runs that either learn or do not must then seldom
    # split some pair of equal agents the same way on every unit.
    if not exact and agents * (agents - 1) * 0.25**units > 1 - level:
        return [""] * agents

    def standing(i: int) -> str:
        pair = np.abs(scores[[i, best]])
        rounding = _ROUNDING * pair[np.isfinite(pair)].max()
        if draws is None:
            gap, least, _ = mean_interval((values[i] - values[best]).mean(axis=1), joint)
        else:
            gaps = np.zeros(_RESAMPLES)  # also where neither solves it
            np.subtract(draws[i], draws[best], out=gaps, where=draws[i] != draws[best])
            gap, least = gaps.max(), _percentiles(gaps, units, joint)[0]
        if np.isnan(least):
            return ""
        if scores[i] == scores[best]:
            return "best"
        constant = gap <= least + rounding
        if least <= rounding or (constant and gap < 1e-9):
            return "tied"
        return "" if constant and not exact else "worse"  # an interval of no width is no evidence

    marks = [""] * agents if np.isinf(scores[best]) else [standing(i) for i in range(agents)]
    if "worse" in marks and exact and units <= _MOST_SHUFFLED:
        if draws is not None:  # ranks, which outliers move no more than they do these statistics
            values = pd.Series(values.ravel()).rank().to_numpy().reshape(values.shape)
        if _may_all_be_equal(values.mean(axis=2), level):
            return ["tied" if mark == "worse" else mark for mark in marks]
    alone = agents > 1 and sum(map(bool, marks)) == 1  # the best, with nothing to compare it to
    return [""] * agents if alone else marks


def _standings_by_solving(
    values: np.ndarray, medians: np.ndarray, draws: np.ndarray, level: float
) -> list[str]:
    """Mark agents by their share of runs that never solve, and only then by the median.

    The median alone would not tell an agent that always solves from one that nearly half fails to.
    """
    never = np.isinf(values).astype(float)
    shares = never.mean(axis=(1, 2))
    best, level = int(np.lexsort((medians, shares))[0]), bonferroni(level, 1 + int(never.any()))
    marks = _standings(values, medians, draws, level, best)
    for i, by_share in enumerate(_standings(never, shares, None, level, best)):
        if marks[best] and by_share == "worse":
            marks[i] = "worse"
        elif marks[i] == "best" and shares[i] > shares[best]:
            marks[i] = "tied"
    return marks


def differences(
    found: Sequence[Curve], standing: Sequence[str], level: float
) -> dict[str, np.ndarray]:
    """Return the paired differences of means from the first curve, and from the best.

    Their intervals are those by which `rank` gave its `standing`. Where its further tests leave two
    agents level after all, the interval between those is widened to reach zero.
    """
    finals, leading = np.array([c.finals() for c in found]), np.isin(standing, ["best", "tied"])
    joint = bonferroni(level, math.comb(int((~np.isnan(finals).any(axis=(1, 2))).sum()), 2))
    columns = {}
    best = next((i for i, mark in enumerate(standing) if mark == "best"), None)
    for name, base in {"difference": 0, "from_best": best}.items():
        mean, half = np.full((2, len(found)), np.nan)
        for i in range(len(found)):
            if base is not None and i != base:
                mean[i], _, high = mean_interval(independent(finals[i] - finals[base]), joint)
                half[i] = np.maximum(high - mean[i], abs(mean[i]) * (leading[i] & leading[base]))
        columns |= {name: mean, f"{name}_low": mean - half, f"{name}_high": mean + half}
    return columns


def rank(found: Sequence[Curve], statistic: str, level: float, tolerance: float) -> pd.DataFrame:
    """Return a row for each of some curves that share their problem, instances and seeds.

    Columns: `value`, `low`, `high`; `unsolved`, the share of runs with an infinite value; the
    number that `failed`; and `standing`. That is "best", "worse", "tied" if the paired difference
    from the best may be zero, or "" without evidence for any of them. Among equal agents, none is
    called worse with probability `level`.
    """
    if statistic not in STATISTICS:
        raise ValueError(f"statistic must be one of {', '.join(STATISTICS)}, not {statistic!r}")
    level, solving = probability_level("level", level), statistic == "solved_at"
    values = np.array([curve.finals() for curve in found])
    failed, sign = np.isnan(values).sum(axis=(1, 2)), 1 if solving else found[0].measure.sign
    if solving:
        values = np.array([solved_at(curve, tolerance) for curve in found])
    # In a family the units are whole instances, since their runs share its luck.
    by_unit, draws = values if values.shape[1] > 1 else values.mT, None
    if statistic == "mean":
        rows = np.array([mean_interval(independent(own), level) for own in values])
    else:
        units = (~np.isnan(by_unit)).any(axis=2).sum(axis=1)
        points, draws = _bootstrap(by_unit, statistic)
        limits = [_percentiles(own, n, level) for own, n in zip(draws, units, strict=True)]
        rows = np.column_stack([points, limits])
    # The runs that survived are no fair sample, so an agent with failures is not ranked.
    standing, ranked = np.full(len(found), "", object), ~np.isnan(values).any(axis=(1, 2))
    if ranked.any():
        draws = None if draws is None else sign * draws[ranked]
        mark: Callable[..., list[str]] = _standings_by_solving if solving else _standings
        standing[ranked] = mark(sign * by_unit[ranked], sign * rows[ranked, 0], draws, level)
        rivals = ~ranked & (2 * failed < values[0].size)
        if (sign * rows[rivals, 0] < (sign * rows[ranked, 0]).min()).any():
            standing[standing != "worse"] = ""  # the best may be among those not ranked
    with np.errstate(invalid="ignore"):
        unsolved = np.isinf(values).sum(axis=(1, 2)) / (~np.isnan(values)).sum(axis=(1, 2))
    columns = dict(zip(("value", "low", "high"), rows.T, strict=True))
    return pd.DataFrame(
        columns | {"unsolved": unsolved, "failed": failed, "standing": list(standing)}
    )
