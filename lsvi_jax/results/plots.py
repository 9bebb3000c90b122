"""Plots of sweeps. Each returns its matplotlib Figure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lsvi_jax.results import styles
from lsvi_jax.results.curves import (
    Curve,
    Maximize,
    Measures,
    Results,
    counted,
    curves,
    either,
    failures_note,
    settings_of,
    shown_measures,
    value_text,
)
from lsvi_jax.results.statistics import band_of, confidence_band
from lsvi_jax.results.styles import PerCurve, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.typing import ColorType

FEW_CURVES = 8
_MARKS = 4  # on each curve
_FEW_SWITCHES = 12
_SWITCH_STYLE: dict[str, Any] = {"color": "0.5", "linewidth": 0.6, "zorder": 1, "label": "_switch"}


def draw_curves(
    ax: Axes,
    found: Sequence[Curve],
    looks: Sequence[dict[str, Any]],
    band: str,
    level: float,
    log: bool,
) -> tuple[list[Line2D], list[int]]:
    """Draw means, bands and changes of model. Return the lines, and their numbers of samples."""
    lines, counts = [], []
    for i, (curve, look) in enumerate(zip(found, looks, strict=True)):
        (mean, low, high), count = band_of(curve, band, level)
        # A few markers on each curve, staggered so that neighbours do not cover them.
        x = np.log(np.maximum(curve.times, 1)) if log else curve.times
        spots = x[0] + np.ptp(x) * (np.arange(_MARKS) + (0.5 + 0.618 * i) % 1) / _MARKS
        marks = np.unique(np.searchsorted(x, spots).clip(max=len(x) - 1)).tolist()
        lines += ax.plot(curve.times, mean, markevery=marks, **look)
        if count > 1:
            shade = 0.2 if len(found) <= FEW_CURVES else 0.1
            ax.fill_between(curve.times, low, high, color=look["color"], alpha=shade, lw=0)
        counts.append(count)
    _draw_switches(ax, found)
    if log:
        # Regret starts above zero. A measure that ends at or below it would vanish.
        positive = not any(line.get_ydata()[-1] <= 0 for line in lines)
        ax.set(xscale="log", yscale="log" if positive else "linear")
    return lines, counts


def _draw_switches(ax: Axes, found: Sequence[Curve]) -> None:
    last = max(curve.episodes[-1] for curve in found)
    switches = sorted({k for curve in found for k in curve.problem.switch_episodes if k < last})
    if len(switches) <= _FEW_SWITCHES:
        for episode in switches:
            ax.axvline(episode, **_SWITCH_STYLE)
    else:  # so many lines would hide the curves, so they shrink to ticks on the upper edge
        ticks = {"linestyle": "", "marker": 3, "markersize": 4, "markeredgewidth": 0.6}
        top = np.ones(len(switches))
        ax.plot(switches, top, transform=ax.get_xaxis_transform(), **ticks, **_SWITCH_STYLE)


def band_note(counts: Sequence[int], band: str, level: float) -> str:
    banded = any(count > 1 for count in counts)
    return f"mean, {100 * level:g}% {band} confidence band" if banded else "one sample, so no band"


def switch_key(axes: Sequence[Axes]) -> tuple[list[Line2D], list[str]]:
    """Return the legend's handle and label for changes of model, if any are drawn."""
    lines = [x for ax in axes for x in ax.lines if x.get_label() == _SWITCH_STYLE["label"]][:1]
    return lines, ["model changes"] * len(lines)


def plot_regret(
    results: Results,
    *,
    band: str = "pointwise",
    level: float = 0.95,
    log: bool = False,
    ax: Axes | Sequence[Axes] | None = None,
    legend: bool | str = True,
    labels: PerCurve[str] = None,
    colors: PerCurve[ColorType] = None,
    measure: Measures = None,
    maximize: Maximize = None,
) -> Figure:
    """Plot mean regret, or any measure, against episodes.

    Args:
        results: the Dataset of a sweep, or a mapping from names to such Datasets.
        band, level: as in `confidence_band`.
        log: whether the axes are logarithmic. That of a measure which ends at or below zero is not.
        ax: the Axes to draw in, or one for each measure.
        legend: False for none, "beside" the axes, or one of matplotlib's places such as
            "upper left". By default a long legend goes beside the axes of a new figure.
        labels: a list with a label for each curve, or a mapping from whole labels or their
            parts, such as an agent's name, to new text. Unlike names, these may hold $math$.
        colors: the curves' colours, as a list or such a mapping.
        measure, maximize: as in `summary`. Several measures get a panel each.
    """
    measures = shown_measures(results, measure, maximize)
    panels = [curves(results, *pair) for pair in measures.items()]
    names = [styles.labels_of(found, labels) for found in panels]
    if legend is True:
        legend = "beside" if ax is None and max(map(len, panels)) > FEW_CURVES else "best"
    figure, axes = styles.row_of_axes(ax, len(panels))
    for i, (own, found, texts) in enumerate(zip(axes, panels, names, strict=True)):
        looks = styles.styles_of(found, colors, len(own.get_legend_handles_labels()[0]))
        lines, counts = draw_curves(own, found, looks, band, level, log)
        samples = [counted(n, c.sample_unit) for c, n in zip(found, counts, strict=True)]
        note, shown = band_note(counts, band, level), texts
        if len(set(samples)) == 1 and (labels is not None or len(found) > FEW_CURVES):
            note += f"\n{samples[0]}"
        else:
            shown = [f"{t} ({n})" if t else n for t, n in zip(texts, samples, strict=True)]
        for line, text in zip(lines, shown, strict=True):
            line.set_label(text)
        if legend and names[i + 1 : i + 2] != [texts]:  # alike panels share the last one's
            keys, words = switch_key([own])
            styles.axes_legend(own, lines + keys, shown + words, note, legend)
        own.set_xlabel(literal(either([curve.time_unit for curve in found])))
        own.set_ylabel(literal(either([curve.measure.label for curve in found])))
    return figure


def plot_final(
    result: xr.Dataset,
    *,
    level: float = 0.95,
    ax: Axes | Sequence[Axes] | None = None,
    measure: Measures = None,
    maximize: Maximize = None,
) -> Figure:
    """Plot mean final regret, or any measure, against one hyperparameter or as a map over two.

    Args:
        result: the Dataset of a sweep. Named agents give one line each. Select from it to fix
            further dimensions.
        level: the confidence level of the bars.
        ax: the Axes to draw in, or one for each measure.
        measure, maximize: as in `summary`. Several measures get a panel each.
    """
    panels = [
        _final_means(result, level, *pair)
        for pair in shown_measures(result, measure, maximize).items()
    ]
    figure, axes = styles.row_of_axes(ax, len(panels))
    for own, (final, varied, title) in zip(axes, panels, strict=True):
        if len(varied) == 2:
            _heat_map(figure, own, final["mean"], title)
        else:
            _error_bars(own, final, varied[0], title)
    return figure


def _final_means(
    result: xr.Dataset, level: float, measure: str | None, maximize: bool | None
) -> tuple[xr.Dataset, list[str], str]:
    """Return the last episode's intervals, the hyperparameters that vary, and the axis label."""
    if "episode" in result.dims:
        result = result.sel(episode=[result["episode"].values.max()])
    found = curves(result, measure, maximize)
    final = confidence_band(result, level=level, measure=measure)
    varied = [dim for dim in settings_of(final["mean"]) if dim != "agent" and final.sizes[dim] > 1]
    agents = final.sizes.get("agent", 1)
    if not (len(varied) == 1 or (len(varied) == 2 and agents == 1)):
        many = f"varies {varied} for {counted(agents, 'agent')}. Narrow it with .sel(...)"
        raise ValueError(
            "plot_final needs a grid over one hyperparameter, or over two for one agent. This "
            f"result {many if varied else 'has no grid, so use plot_regret or summary'}"
        )
    title = f"mean {found[0].measure.label} after {found[0].duration}{failures_note(found)}"
    return final.squeeze().sortby(varied), varied, title


def _error_bars(ax: Axes, final: xr.Dataset, name: str, title: str) -> None:
    x, parts = styles.parameter_axis(ax, final[name].values)(final[name].values), {"mean": final}
    if "agent" in final.dims:
        parts = {agent: final.sel(agent=agent) for agent in final["agent"].values}
    bars = [
        ax.errorbar(x, part["mean"], part["high"] - part["mean"], capsize=3, **styles.line_style(i))
        for i, part in enumerate(parts.values())
    ]
    note = f"{100 * final.attrs['level']:g}% confidence interval over {final.attrs['over']}s"
    note = note if final["high"].notnull().any() else "one sample each"
    styles.axes_legend(ax, bars, list(map(literal, parts)), note)
    ax.set(xlabel=literal(name), ylabel=literal(title))


def _heat_map(figure: Figure, ax: Axes, means: xr.DataArray, title: str) -> None:
    values = means.values
    wide = styles.spans_a_decade(values)
    image = ax.imshow(values, origin="lower", aspect="auto", norm="log" if wide else "linear")
    figure.colorbar(image, ax=ax, label=literal(title))
    for axis, dim in zip((ax.yaxis, ax.xaxis), means.dims, strict=True):
        ticks = range(0, means.sizes[dim], -(-means.sizes[dim] // 12))
        axis.set_ticks(ticks, [literal(value_text(means[dim][i].item(), 3)) for i in ticks])
        axis.set_label_text(literal(dim))
    if values.size <= 100:
        for (row, column), value in np.ndenumerate(values):
            colour = "black" if np.isnan(value) or np.asarray(image.norm(value)) > 0.6 else "white"
            ax.text(column, row, f"{value:.4g}", ha="center", va="center", color=colour, size=8)
