"""A study's figures: its measures against episodes, and against the fields of the grids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lsvi_jax.results import styles
from lsvi_jax.results.curves import Curve, counted, curves, either
from lsvi_jax.results.plots import band_note, draw_curves, switch_key
from lsvi_jax.results.statistics import independent, mean_interval
from lsvi_jax.results.styles import PerCurve, Size
from lsvi_jax.studies.entries import Entry, View, varied

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D


class Look(NamedTuple):
    size: Size
    labels: PerCurve
    colors: PerCurve
    figure: Figure | None

    def lines(self, agents: list[Curve]) -> list[dict[str, Any]]:
        thin = {"linewidth": 1.1, "markersize": 3}
        return [style | thin for style in styles.styles_of(agents, self.colors)]

    def legend(self, figure: Figure, lines: list[Any], labels: list[str], note: str) -> None:
        styles.panels_legend(figure, lines, labels, note, grow=isinstance(self.size, str))


def _sizes(found: Sequence[Curve]) -> str:
    failed = sum(np.isnan(curve.finals()).sum() for curve in found)
    without = f"\nwithout {counted(failed, 'failed run')}" if failed else ""
    return either(curve.sample_size for curve in found) + without


def means(views: Sequence[View], look: Look, band: str, level: float, log: bool) -> Figure:
    labels, looks = styles.labels_of(views[0].curves, look.labels), look.lines(views[0].curves)
    views = sorted(views, key=lambda view: view.place)  # a measure's panels lie together
    figure, axes = styles.panels([view.title for view in views], look.size, look.figure)
    lines, counts = [], []
    for ax, view in zip(axes, views, strict=True):
        lines, own = draw_curves(ax, view.curves, looks, band, level, log)
        counts += own
        styles.short_ticks(ax.xaxis)
        styles.short_ticks(ax.yaxis)
    firsts = [view.curves[0] for view in views]
    styles.label_panels(axes, [c.time_unit for c in firsts], [c.measure.label for c in firsts])
    keys, words = switch_key(axes)
    note = f"{band_note(counts, band, level)}; {_sizes([c for v in views for c in v.curves])}"
    look.legend(figure, lines + keys, labels + words, note)
    return figure


def _fields(entry: Entry, against: Mapping[str, str]) -> list[str]:
    fields = varied(entry.grid)
    if (field := against.get(entry.key.agent)) is not None and field not in fields:
        raise ValueError(
            f"the grid of {entry.key.agent!r} does not vary {field!r}; it varies "
            f"{', '.join(fields) or 'no number'}"
        )
    return fields if field is None else [field]


def _along(entry: Entry, field: str, measure: str | None) -> list[Curve]:
    """Return the selection runs along one field of an agent's grid, through the chosen point."""
    assert entry.selection is not None
    others = {k: entry.grid[k].index(x) for k, x in entry.chosen.items() if k != field}
    return curves(entry.selection.isel(others).sortby(field), measure)


def _profile(
    ax: Axes,
    x: np.ndarray,
    found: list[Curve],
    best: np.ndarray,
    style: dict[str, Any],
    level: float,
) -> Line2D:
    mean, low, high = np.array([mean_interval(independent(c.finals()), level) for c in found]).T
    (line,) = ax.plot(x, mean, **style)
    ax.vlines(x, low, high, color=style["color"], linewidth=0.7)
    ax.scatter(x[best], mean[best], 55, facecolors="none", edgecolors=style["color"], lw=0.8)
    return line


def sensitivity(
    views: Sequence[View], look: Look, against: Mapping[str, str], level: float, log: bool | None
) -> Figure:
    first, agents = views[0].entries, views[0].curves
    for name in against.keys() - {entry.key.agent for entry in first}:
        raise ValueError(f"against names {name!r}, which is not among the agents")
    owners: dict[str, list[int]] = {}  # the agents that vary each field
    for i, entry in enumerate(first):
        for field in _fields(entry, against):
            owners.setdefault(field, []).append(i)
    if not owners:
        raise ValueError("no agent has a grid of several numbers, so there is nothing to plot")
    labels, looks = styles.labels_of(agents, look.labels), look.lines(agents)
    views = sorted(views, key=lambda view: view.place)
    titles, row = [view.title for view in views], len(views) if len(owners) > 1 else 1
    figure, axes = styles.panels(titles * len(owners), look.size, look.figure, row)
    lines, drawn = {}, []
    for column, view in enumerate(views):
        own = axes[column :: len(views)]
        for ax, (field, indices) in zip(own, owners.items(), strict=True):
            ax.sharey(own[0])  # so that it shows which field matters most
            place = styles.parameter_axis(ax, np.hstack([first[i].grid[field] for i in indices]))
            for i in indices:
                entry = view.entries[i]
                x, found = np.sort(entry.grid[field]), _along(entry, field, view.measure)
                lines[i] = _profile(ax, place(x), found, x == entry.chosen[field], looks[i], level)
                drawn += found
        heights = np.concatenate([line.get_ydata() for ax in own for line in ax.lines])
        # On a linear axis one bad value squashes all the good ones together.
        if styles.spans_a_decade(heights) if log is None else log and not (heights <= 0).any():
            own[0].set_yscale("log")
        styles.short_ticks(own[0].yaxis)
    ys = [f"final {view.curves[0].measure.label.removeprefix('cumulative ')}" for view in views]
    styles.label_panels(axes, [field for field in owners for _ in views], ys * len(owners))
    note = f"selection runs: mean, {100 * level:g}% interval; ring: chosen\n{_sizes(drawn)}"
    if any(len(varied(first[i].grid)) > 1 for i in lines):
        note += "; other fields at their chosen values"
    look.legend(figure, [lines[i] for i in sorted(lines)], [labels[i] for i in sorted(lines)], note)
    return figure
