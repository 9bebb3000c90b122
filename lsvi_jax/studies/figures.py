"""A study's figures: its measures against episodes, and against each agent's own parameter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lsvi_jax.results import styles
from lsvi_jax.results.curves import Curve, curves
from lsvi_jax.results.plots import band_note, draw_curves, switch_key
from lsvi_jax.results.statistics import independent, mean_interval
from lsvi_jax.results.styles import PerCurve, Size
from lsvi_jax.studies.entries import Entry, View, varied

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Look(NamedTuple):
    size: Size
    labels: PerCurve
    colors: PerCurve
    figure: Figure | None

    def lines(self, agents: list[Curve]) -> list[dict[str, Any]]:
        thin = {"linewidth": 1.1, "markersize": 3}
        return [style | thin for style in styles.styles_of(agents, self.colors)]

    def panels(self, views: Sequence[View]) -> tuple[Figure, list[Axes], list[View]]:
        """Return the figure, its panels and what they show. A measure's panels lie together."""
        views = sorted(views, key=lambda view: view.place)
        return *styles.panels([view.title for view in views], self.size, self.figure), views

    def legend(self, figure: Figure, lines: list[Any], labels: list[str], note: str) -> None:
        styles.panels_legend(figure, lines, labels, note, grow=isinstance(self.size, str))


def means(views: Sequence[View], look: Look, band: str, level: float, log: bool) -> Figure:
    labels, looks = styles.labels_of(views[0].curves, look.labels), look.lines(views[0].curves)
    figure, axes, views = look.panels(views)
    lines, counts = [], []
    for ax, view in zip(axes, views, strict=True):
        lines, own = draw_curves(ax, view.curves, looks, band, level, log)
        counts += own
        styles.short_ticks(ax.xaxis)
        styles.short_ticks(ax.yaxis)
    firsts = [view.curves[0] for view in views]
    styles.label_panels(axes, [c.time_unit for c in firsts], [c.measure.label for c in firsts])
    keys, words = switch_key(axes)
    look.legend(figure, lines + keys, labels + words, band_note(counts, band, level))
    return figure


def _field(entry: Entry, against: Mapping[str, str]) -> str | None:
    fields = varied(entry.grid)
    field = against.get(entry.key.agent, next(iter(fields), None))
    if field is not None and field not in fields:
        raise ValueError(
            f"the grid of {entry.key.agent!r} does not vary {field!r}; it varies "
            f"{', '.join(fields) or 'no number'}"
        )
    return field


def _profile(
    ax: Axes, view: View, agent: int, field: str, place: Any, style: dict[str, Any], level: float
) -> Any:
    """Draw the last values along one field of an agent's grid, through the chosen point."""
    entry = view.entries[agent]
    assert entry.selection is not None
    others = {k: entry.grid[k].index(x) for k, x in entry.chosen.items() if k != field}
    found = curves(entry.selection.isel(others).sortby(field), view.measure)
    x = np.sort(entry.grid[field])
    mean, low, high = np.array([mean_interval(independent(c.finals()), level) for c in found]).T
    (line,) = ax.plot(place(x), mean, **style)
    ax.vlines(place(x), low, high, color=style["color"], linewidth=0.7)
    best = x == entry.chosen[field]
    ax.scatter(place(x[best]), mean[best], 55, facecolors="none", edgecolors=style["color"], lw=0.8)
    return line


def sensitivity(
    views: Sequence[View], look: Look, against: Mapping[str, str], level: float, log: bool | None
) -> Figure:
    first, agents = views[0].entries, views[0].curves
    for name in against.keys() - {entry.key.agent for entry in first}:
        raise ValueError(f"against names {name!r}, which is not among the agents")
    fields = {i: field for i, entry in enumerate(first) if (field := _field(entry, against))}
    if not fields:
        raise ValueError("no agent has a grid of several numbers, so there is nothing to plot")
    labels, looks = styles.labels_of(agents, look.labels), look.lines(agents)
    values = np.concatenate([first[i].grid[field] for i, field in fields.items()])
    figure, axes, views = look.panels(views)
    lines = []
    for ax, view in zip(axes, views, strict=True):
        place = styles.parameter_axis(ax, values)
        lines = [_profile(ax, view, i, f, place, looks[i], level) for i, f in fields.items()]
        heights = np.concatenate([line.get_ydata() for line in lines])
        # On a linear axis one bad value squashes all the good ones together.
        if styles.spans_a_decade(heights) if log is None else log and not (heights <= 0).any():
            ax.set_yscale("log")
        styles.short_ticks(ax.yaxis)
    labels = [labels[i] for i in fields]
    x, *others = dict.fromkeys(fields.values())
    if others:
        x = "agent's parameter"
        labels = [f"{a}: {styles.literal(f)}" for a, f in zip(labels, fields.values(), strict=True)]
    ys = [f"final {view.curves[0].measure.label.removeprefix('cumulative ')}" for view in views]
    styles.label_panels(axes, [x] * len(axes), ys)
    note = f"selection runs: mean, {100 * level:g}% interval; ring: chosen"
    if any(len(varied(first[i].grid)) > 1 for i in fields):
        note += "\nother fields at their chosen values"
    look.legend(figure, lines, labels, note)
    return figure
