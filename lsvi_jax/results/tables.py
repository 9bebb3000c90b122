"""One row of figures for each setting of one or more sweeps."""

from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import xarray as xr

from lsvi_jax.results.curves import Curve, Results, curves
from lsvi_jax.results.statistics import corrected, independent, mean_interval, spread_over_log

_FIT_POINTS = 9
# The default records are closer together than this share of the episode number.
_WIDEST_GAP = 0.05


def _with_interval(name: str, samples: np.ndarray, level: float) -> dict[str, float]:
    mean, low, high = map(float, mean_interval(samples, level))
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


def exponent_shares(episodes: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return each sample's first-order share in the slope of log mean against log episode."""
    if len(episodes) < 2 or not len(samples) or (mean := samples.mean(axis=0)).min() <= 0:
        return np.empty(0)
    x = np.log(episodes) - np.log(episodes).mean()
    return (np.log(mean) + samples / mean - 1) @ (x / (x @ x))


def _figures(curve: Curve, level: float) -> tuple[dict[str, Any], xr.DataArray]:
    """Return the columns that need no other curve, and the runs' final values, in one pass."""
    episodes, last = curve.episodes, int(curve.episodes[-1])
    fitted, start = spread_over_log(episodes, _FIT_POINTS, last / 10), 9 * last // 10
    before, after = np.searchsorted(episodes, start, "right") - 1, np.searchsorted(episodes, start)
    values = curve.at(np.array([before, after, *fitted]))
    final, samples = values[..., -1], independent(values)
    sound = final[~np.isnan(final)]
    row: dict[str, Any] = {
        "measure": curve.quantity,
        "episodes": last,
        "runs": final.size,
        "failed": final.size - sound.size,
        **_with_interval("final", samples[:, -1], level),
    }
    for percent in (10, 50, 90):
        row[f"q{percent}"] = np.percentile(sound, percent) if sound.size else np.nan

    row["late_rate"], shares = np.nan, np.empty(0)
    if len(samples) and before >= 0 and episodes[after] - episodes[before] <= _WIDEST_GAP * last:
        early = np.interp(start, episodes[[before, after]], samples[:, :2].mean(axis=0))
        row["late_rate"] = (row["final"] - early) / (last - start)
    if episodes[fitted[0]] <= np.ceil(last / 10 * (1 + _WIDEST_GAP)):
        shares = exponent_shares(episodes[fitted], samples[:, 2:])
    return row | _with_interval("exponent", shares, level), curve.labelled(final)


def summary(results: Results, *, level: float = 0.95) -> pd.DataFrame:
    """Return a table of final regret, for one sweep or a mapping from names to sweeps.

    Columns: `final` (the mean), its quantiles over runs, `late_rate` (regret per episode over the
    last tenth), `exponent` (of mean regret against episodes, from K/10 to K) and `difference`
    (from the first row of the same problem, paired over the seeds and instances that both have,
    if their lengths agree). `_low` and `_high` are confidence limits. A figure is NaN if the
    episodes that it needs were not recorded. Failed runs are counted and left out.
    """
    found = curves(results)
    settings = pd.DataFrame([curve.setting for curve in found])
    return pd.concat([settings, summarise(found, level)], axis=1)


def summarise(found: list[Curve], level: float, comparisons: int = 1) -> pd.DataFrame:
    """Return `summary`'s figures. The intervals of that many differences hold all at once."""
    rows: list[dict[str, Any]] = []
    firsts: list[tuple[Curve, xr.DataArray]] = []  # of each problem
    for curve in found:
        (row, finals), paired = _figures(curve, level), np.empty(0)
        for first, baseline in firsts:
            if first.problem.matches(curve.problem):
                alike = (first.quantity, first.episodes[-1]) == (curve.quantity, row["episodes"])
                if alike and (shared := (finals - baseline).values).size:
                    paired = independent(shared)
                break
        else:
            firsts.append((curve, finals))
        row |= _with_interval("difference", paired, corrected(level, comparisons))
        rows.append(row | {"pairs": len(paired)})
    return pd.DataFrame(rows)


def write_csv(table: pd.DataFrame, path: Path | TextIO) -> None:
    """Write a table whose text a spreadsheet will not run as a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    table.map(as_text).to_csv(path, index=False, lineterminator="\n")


def format_summary(table: pd.DataFrame, level: float = 0.95) -> str:
    """Return `summary`'s table as text for a terminal."""

    def number(value: float) -> str:
        return "-" if np.isnan(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"

    def interval(name: str) -> list[str]:
        return [
            number(mean)
            if np.isnan(high)
            else f"{number(mean)} ± {number(float(f'{high - mean:.2g}'))}"
            for mean, high in zip(table[name], table[f"{name}_high"], strict=True)
        ]

    shown = table.iloc[:, : list(table).index("measure")].astype(object).fillna("")
    measures = table["measure"].unique()
    for name, needed in (
        ("measure", len(measures) > 1),
        ("episodes", True),
        ("runs", True),
        ("failed", any(table["failed"])),
    ):
        if needed:
            shown[name] = table[name]
    shown["final"] = interval("final")
    for name, column in (
        ("10%", "q10"),
        ("median", "q50"),
        ("90%", "q90"),
        ("late/ep", "late_rate"),
    ):
        shown[name] = table[column].map(number)
    shown["exponent"] = [number(round(value, 2)) for value in table["exponent"]]
    if paired := any(table["pairs"]):
        shown["vs first row"] = interval("difference")
    note = f"{' or '.join(measures)}; ± is a {level:.0%} confidence interval of the mean"
    if paired and not all(table["pairs"][1:]):
        note += "; a difference is from the first row of the same problem"
    return f"{shown.to_string(index=False)}\n({note})"
