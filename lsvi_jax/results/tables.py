"""One row of figures for each setting of one or more sweeps."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lsvi_jax.results.curves import Curve, Results, curves
from lsvi_jax.results.statistics import mean_interval, spread_over_log

_FIT_POINTS = 9


def _independent(values: np.ndarray) -> np.ndarray:
    """Turn [instances, seeds, …] into independent samples, leaving out NaN."""
    if len(values) > 1:
        counts = (~np.isnan(values)).sum(axis=1)
        with np.errstate(invalid="ignore"):
            values = (np.nansum(values, axis=1) / counts)[None]
    return values[0][~np.isnan(values[0]).reshape(values.shape[1], -1).any(axis=1)]


def _with_interval(name: str, samples: np.ndarray, level: float) -> dict[str, float]:
    mean, low, high = map(float, mean_interval(samples, level))
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


def exponent_shares(episodes: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return each sample's first-order share in the slope of log mean against log episode."""
    if len(episodes) < 2 or not len(samples) or (mean := samples.mean(axis=0)).min() <= 0:
        return np.empty(0)
    x = np.log(episodes) - np.log(episodes).mean()
    return (np.log(mean) + samples / mean - 1) @ (x / (x @ x))


def _finals(curve: Curve, values: np.ndarray) -> xr.DataArray:
    runs = curve.runs.coords
    coords = {dim: np.atleast_1d(runs.get(dim, 0)) for dim in ("instance", "seed")}
    return xr.DataArray(values, coords=coords, dims=list(coords))


def summary(results: Results, *, level: float = 0.95) -> pd.DataFrame:
    """Return a table of final regret, for one sweep or a mapping from names to sweeps.

    Columns: `final` (the mean), its quantiles over runs, `late_rate` (regret per episode over the
    last tenth), `exponent` (of mean regret against episodes, from K/10 to K) and `difference`
    (from the first row, paired over the seeds and instances that both have, if their lengths
    agree). `_low` and `_high` are confidence limits. Failed runs are counted and left out.
    """
    rows, settings, baseline = [], [], None
    for curve in curves(results):
        episodes = curve.episodes
        fitted = spread_over_log(episodes, _FIT_POINTS, episodes[-1] / 10)
        late = int(np.searchsorted(episodes, 0.9 * episodes[-1], side="right")) - 1
        values = curve.at(np.array([*fitted, late]))
        final, samples = values[..., -2], _independent(values)
        sound = final[~np.isnan(final)]
        row: dict[str, Any] = {
            "measure": curve.quantity,
            "episodes": int(episodes[-1]),
            "runs": final.size,
            "failed": final.size - sound.size,
            **_with_interval("final", samples[:, -2], level),
        }
        for percent in (10, 50, 90):
            row[f"q{percent}"] = np.percentile(sound, percent) if sound.size else np.nan
        gain, span = samples[:, -2] - samples[:, -1], episodes[-1] - episodes[late]
        row["late_rate"] = gain.mean() / span if late >= 0 and sound.size else np.nan
        row |= _with_interval("exponent", exponent_shares(episodes[fitted], samples[:, :-1]), level)

        kind, finals, paired = (row["measure"], row["episodes"]), _finals(curve, final), np.empty(0)
        if baseline is None:
            baseline = kind, finals
        elif baseline[0] == kind and (shared := (finals - baseline[1]).values).size:
            paired = _independent(shared)
        rows.append(row | _with_interval("difference", paired, level) | {"pairs": len(paired)})
        settings.append(curve.setting)
    return pd.concat([pd.DataFrame(settings), pd.DataFrame(rows)], axis=1)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write a table whose text a spreadsheet will not run as a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    table.map(as_text).to_csv(path, index=False)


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
    if len(table) > 1:
        shown["vs first row"] = interval("difference")
    note = f"{' or '.join(measures)}; ± is a {level:.0%} confidence interval of the mean"
    return f"{shown.to_string(index=False)}\n({note})"
