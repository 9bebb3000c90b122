"""Plots of sweeps. Each returns its matplotlib Figure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lsvi_jax.results.curves import Results, curves, measure, settings_of
from lsvi_jax.results.statistics import band_of, confidence_band

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LABELS = 30


def axes_or_new(ax: Axes | None) -> tuple[Figure, Axes]:
    """Return `ax` and its figure, or new ones."""
    import matplotlib.pyplot as plt  # slow to import, and most sweeps plot nothing

    if ax is None:
        return plt.subplots(figsize=(7, 4.2), layout="constrained")
    figure: Any = ax.figure
    return figure, ax


def plain(text: object) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    return str(text).replace("$", r"\$")


def legend(ax: Axes, handles: list[Any], labels: list[str], title: str) -> None:
    if len(handles) > _MOST_LABELS:
        title += f"\nfirst {_MOST_LABELS} of {len(handles)} curves"
    box = ax.legend(
        handles[:_MOST_LABELS],
        ["x"] * len(handles[:_MOST_LABELS]),
        title=title,
        fontsize="small",
        title_fontsize="small",
        ncols=1 + (len(handles) > 12),
    )
    # Set afterwards, since a legend drops any label that starts with an underscore.
    for text, label in zip(box.get_texts(), labels, strict=False):
        text.set_text(plain(label))


def plot_regret(
    results: Results,
    *,
    band: str = "pointwise",
    level: float = 0.95,
    log: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Plot mean regret with `confidence_band`s, for one sweep or a mapping from names to sweeps."""
    found = curves(results)
    bands = [band_of(curve, band, level) for curve in found]
    figure, ax = axes_or_new(ax)
    lines, labels = [], []
    for i, (curve, ((mean, low, high), count)) in enumerate(zip(found, bands, strict=True)):
        style, marker = ("-", "--", ":", "-.")[i // 10 % 4], "o" if len(mean) == 1 else None
        lines += ax.plot(curve.episodes, mean, linestyle=style, marker=marker)
        if count > 1:
            ax.fill_between(curve.episodes, low, high, color=lines[-1].get_color(), alpha=0.2, lw=0)
        samples = f"{count:,} {curve.unit}{'s' * (count != 1)}"
        labels.append(f"{curve.label} ({samples})" if curve.label else samples)
    banded = any(count > 1 for _, count in bands)
    title = f"mean, {100 * level:g}% {band} confidence band" if banded else "one sample, so no band"
    legend(ax, lines, labels, title)
    ax.set(xlabel="episode", ylabel=" or ".join(dict.fromkeys(curve.quantity for curve in found)))
    if log:
        ax.set(xscale="log", yscale="log")
    return figure


def plot_final(result: xr.Dataset, *, level: float = 0.95, ax: Axes | None = None) -> Figure:
    """Plot mean final regret against one hyperparameter, or as a map over two.

    Named agents give one line each. Select from the result to fix further dimensions.
    """
    runs = measure(result)
    varied = [dim for dim in settings_of(runs) if dim != "agent" and runs.sizes[dim] > 1]
    agents = runs.sizes.get("agent", 1)
    if not (len(varied) == 1 or (len(varied) == 2 and agents == 1)):
        raise ValueError(
            f"plot_final needs a grid over one hyperparameter, or over two for one agent; this "
            f"result varies {varied or 'none'} for {agents}. Narrow it with .sel(...)"
        )
    last = runs.isel(episode=[-1]).to_dataset()
    final = confidence_band(last, level=level).squeeze().sortby(varied)
    figure, ax = axes_or_new(ax)
    title = f"mean {final.attrs['of']} after {int(final['episode']):,} episodes"
    if len(varied) == 2:
        _heat_map(figure, ax, final["mean"], title)
        return figure
    x = final[varied[0]].values
    parts = (
        {"mean": final} if agents == 1 else {a: final.sel(agent=a) for a in final["agent"].values}
    )
    bars = [
        ax.errorbar(x, part["mean"], part["high"] - part["mean"], marker="o", capsize=3)
        for part in parts.values()
    ]
    note = f"{100 * level:g}% confidence interval over {final.attrs['over']}s"
    legend(ax, bars, list(parts), note if final["high"].notnull().any() else "one sample each")
    ax.set(xlabel=varied[0], ylabel=title, xscale="log" if 0 < 10 * x[0] <= x[-1] else "linear")
    return figure


def _heat_map(figure: Figure, ax: Axes, means: xr.DataArray, title: str) -> None:
    values = means.values
    wide = 0 < 10 * np.nanmin(values) <= np.nanmax(values)
    image = ax.imshow(values, origin="lower", aspect="auto", norm="log" if wide else "linear")
    figure.colorbar(image, ax=ax, label=title)
    for axis, dim in zip((ax.yaxis, ax.xaxis), means.dims, strict=True):
        ticks = range(0, means.sizes[dim], -(-means.sizes[dim] // 12))
        axis.set_ticks(ticks, [f"{means[dim].values[i]:.3g}" for i in ticks])
        axis.set_label_text(str(dim))
    if values.size <= 100:
        for (row, column), value in np.ndenumerate(values):
            colour = "black" if np.isnan(value) or np.asarray(image.norm(value)) > 0.6 else "white"
            ax.text(column, row, f"{value:.4g}", ha="center", va="center", color=colour, size=8)
