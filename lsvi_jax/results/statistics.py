"""Confidence intervals and bands for mean curves."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from lsvi_jax.checks import probability_level
from lsvi_jax.results.curves import Curve, curves, resolve_measure, settings_of, values_of

BANDS = ("pointwise", "simultaneous")
_SIMULATIONS = 4000
_CORRELATED_POINTS = 200


class Interval(NamedTuple):
    mean: np.ndarray
    low: np.ndarray  # NaN with fewer than two samples
    high: np.ndarray


def _t_interval(mean: np.ndarray, squares: np.ndarray, count: int, level: float) -> Interval:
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


def mean_interval(samples: np.ndarray, level: float = 0.95) -> Interval:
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
    noise = np.random.default_rng(0).standard_normal((_SIMULATIONS, len(values)))
    worst = np.abs(noise * np.sqrt(np.maximum(values, 0)) @ vectors.T).max(axis=1)
    return max(level, float(special.erf(np.quantile(worst, level) / np.sqrt(2))))


def spread_over_log(episodes: np.ndarray, count: int, first: float = 1) -> np.ndarray:
    """Return the positions of up to `count` episodes from `first` on, even on a log axis."""
    targets = np.geomspace(max(first, episodes[0]), episodes[-1], count)
    return np.unique(np.minimum(np.searchsorted(episodes, targets - 1e-6), len(episodes) - 1))


def band_of(curve: Curve, band: str, level: float) -> tuple[Interval, int]:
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
