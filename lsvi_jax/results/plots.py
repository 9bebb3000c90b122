"""Plots of sweeps. Each returns its matplotlib Figure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lsvi_jax.results.curves import Curve, Results, curves, measure, settings_of, value_text
from lsvi_jax.results.statistics import band_of, confidence_band
from lsvi_jax.results.styles import (
    PerCurve,
    labels_of,
    line_style,
    parameter_axis,
    plain,
    styles_of,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_LABELS = 30
FEW_CURVES = 8
_MARKS = 4  # on each curve
SWITCH_TEXT = "model changes"
SWITCH_STYLE: dict[str, Any] = {"color": "0.5", "linewidth": 0.6, "zorder": 1, "label": "_switch"}


def axes_or_new(ax: Axes | None) -> tuple[Figure, Axes]:
    """Return `ax` and its figure, or new ones."""
    import matplotlib.pyplot as plt  # slow to import, and most sweeps plot nothing

    if ax is None:
        return plt.subplots(figsize=(7, 4.2), layout="constrained")
    figure: Any = ax.figure
    return figure, ax


def legend(ax: Axes, handles: list[Any], labels: list[str], title: str) -> None:
    _legend(ax, handles, [plain(label) for label in labels], title, "best")


def _legend(ax: Axes, handles: list[Any], labels: list[str], title: str, place: str) -> None:
    if len(handles) > _MOST_LABELS:
        title += f"\nfirst {_MOST_LABELS} of {len(handles)} curves"
    beside = place == "beside"
    where: dict[str, Any] = {"loc": place, "ncols": 1 + (len(handles) > 12), "fontsize": "small"}
    if beside:
        size = "small" if len(handles) <= 16 else "x-small"
        where = {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "fontsize": size}
        where |= {"borderaxespad": 0, "labelspacing": 0.5 if len(handles) <= 22 else 0.15}
    box = ax.legend(
        handles[:_MOST_LABELS],
        ["x"] * len(handles[:_MOST_LABELS]),
        title="\n".join(map(plain, title.splitlines())),
        title_fontsize=where["fontsize"],
        handlelength=3,
        **where,
    )
    box.set_in_layout(beside)  # or a small panel would shrink to a sliver under its legend
    # Set afterwards, since a legend drops any label that starts with an underscore.
    for text, label in zip(box.get_texts(), labels, strict=False):
        text.set_text(label)


def draw_curves(
    ax: Axes,
    found: Sequence[Curve],
    styles: Sequence[dict[str, Any]],
    band: str,
    level: float,
    log: bool,
) -> tuple[list[Any], list[int]]:
    """Draw means, bands and changes of model. Return the lines, and their numbers of samples."""
    lines, counts = [], []
    for i, (curve, style) in enumerate(zip(found, styles, strict=True)):
        (mean, low, high), count = band_of(curve, band, level)
        # A few markers on each curve, staggered so that neighbours do not cover them.
        x = np.log(np.maximum(curve.episodes, 1)) if log else curve.episodes
        spots = x[0] + np.ptp(x) * (np.arange(_MARKS) + (0.5 + 0.618 * i) % 1) / _MARKS
        marks = np.unique(np.searchsorted(x, spots).clip(max=len(x) - 1)).tolist()
        lines += ax.plot(curve.episodes, mean, markevery=marks, **style)
        if count > 1:
            shade = 0.2 if len(found) <= FEW_CURVES else 0.1
            ax.fill_between(curve.episodes, low, high, color=style["color"], alpha=shade, lw=0)
        counts.append(count)
    for episode in sorted({k for curve in found for k in curve.problem.switch_episodes}):
        if episode < max(curve.episodes[-1] for curve in found):
            ax.axvline(episode, **SWITCH_STYLE)
    if log:
        ax.set(xscale="log", yscale="log")
    return lines, counts


def band_note(counts: Sequence[int], band: str, level: float) -> str:
    banded = any(count > 1 for count in counts)
    return f"mean, {100 * level:g}% {band} confidence band" if banded else "one sample, so no band"


def switch_key(ax: Axes) -> list[Any]:
    """Return one of the lines that mark a change of model, if there is any."""
    return [line for line in ax.lines if line.get_label() == SWITCH_STYLE["label"]][:1]


def plot_regret(
    results: Results,
    *,
    band: str = "pointwise",
    level: float = 0.95,
    log: bool = False,
    ax: Axes | None = None,
    legend: bool | str = True,
    labels: PerCurve = None,
    colors: PerCurve = None,
) -> Figure:
    """Plot mean regret with `confidence_band`s, for one sweep or a mapping from names to sweeps.

    Args:
        legend: False for none, "beside" the axes, or one of matplotlib's places such as
            "upper left". By default a long legend goes beside the axes of a new figure.
        labels: a list with a label for each curve, or a mapping from whole labels or their
            parts, such as an agent's name, to new text. Unlike names, these may hold $math$.
        colors: the curves' colours, as a list or such a mapping.
    """
    found = curves(results)
    texts = labels_of(found, labels)
    drawn = len(ax.get_legend_handles_labels()[0]) if ax else 0
    styles = styles_of(found, colors, drawn)
    if legend is True:
        legend = "beside" if ax is None and len(found) > FEW_CURVES else "best"
    figure, ax = axes_or_new(ax)
    lines, counts = draw_curves(ax, found, styles, band, level, log)
    samples = [f"{n:,} {c.unit}{'s' * (n != 1)}" for c, n in zip(found, counts, strict=True)]
    title = band_note(counts, band, level)
    if len(set(samples)) == 1 and (labels is not None or len(found) > FEW_CURVES):
        title += f"\n{samples[0]}"
    else:
        texts = [f"{t} ({n})" if t else n for t, n in zip(texts, samples, strict=True)]
    for line, text in zip(lines, texts, strict=True):
        line.set_label(text)
    if legend:
        key = switch_key(ax)
        _legend(ax, lines + key, texts + [SWITCH_TEXT] * len(key), title, legend)
    quantities = dict.fromkeys(curve.quantity for curve in found)
    ax.set(xlabel="episode", ylabel=plain(" or ".join(quantities)))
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
    x = parameter_axis(ax, final[varied[0]].values)(final[varied[0]].values)
    parts = (
        {"mean": final} if agents == 1 else {a: final.sel(agent=a) for a in final["agent"].values}
    )
    bars = [
        ax.errorbar(x, part["mean"], part["high"] - part["mean"], capsize=3, **line_style(i))
        for i, part in enumerate(parts.values())
    ]
    note = f"{100 * level:g}% confidence interval over {final.attrs['over']}s"
    legend(ax, bars, list(parts), note if final["high"].notnull().any() else "one sample each")
    ax.set(xlabel=plain(varied[0]), ylabel=plain(title))
    return figure


def _heat_map(figure: Figure, ax: Axes, means: xr.DataArray, title: str) -> None:
    values = means.values
    wide = 0 < 10 * np.nanmin(values) <= np.nanmax(values)
    image = ax.imshow(values, origin="lower", aspect="auto", norm="log" if wide else "linear")
    figure.colorbar(image, ax=ax, label=plain(title))
    for axis, dim in zip((ax.yaxis, ax.xaxis), means.dims, strict=True):
        ticks = range(0, means.sizes[dim], -(-means.sizes[dim] // 12))
        axis.set_ticks(ticks, [plain(value_text(means[dim][i].item(), 3)) for i in ticks])
        axis.set_label_text(plain(dim))
    if values.size <= 100:
        for (row, column), value in np.ndenumerate(values):
            colour = "black" if np.isnan(value) or np.asarray(image.norm(value)) > 0.6 else "white"
            ax.text(column, row, f"{value:.4g}", ha="center", va="center", color=colour, size=8)
