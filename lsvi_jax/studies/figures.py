"""A study's figures: regret against episodes, and against each agent's own parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lsvi_jax.results.curves import Curve, curves
from lsvi_jax.results.panels import Size, label_axes, panels, shared_legend
from lsvi_jax.results.plots import SWITCH_TEXT, band_note, draw_curves, switch_key
from lsvi_jax.results.statistics import independent, mean_interval
from lsvi_jax.results.styles import PerCurve, labels_of, parameter_axis, plain, styles_of
from lsvi_jax.studies.entries import Entry, varied

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Look(NamedTuple):
    size: Size
    labels: PerCurve
    colors: PerCurve
    figure: Figure | None

    def styles(self, agents: list[Curve]) -> list[dict[str, Any]]:
        return [s | {"linewidth": 1.1, "markersize": 3} for s in styles_of(agents, self.colors)]


def _short_ticks(axis: Any) -> None:
    """Write 20000 as 20k, so that the numbers fit a narrow panel."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    if axis.get_scale() == "linear":
        gaps = 5 if axis.axis_name == "y" else 3
        axis.set_major_locator(MaxNLocator(gaps, steps=[1, 2, 2.5, 5, 10]))
        if np.abs(axis.get_view_interval()).max() >= 4000:
            axis.set_major_formatter(EngFormatter(sep=""))


def regret(
    problems: Mapping[str, list[Curve]], look: Look, band: str, level: float, log: bool
) -> Figure:
    agents = next(iter(problems.values()))
    labels, styles = labels_of(agents, look.labels), look.styles(agents)
    figure, axes = panels(list(problems), look.size, look.figure)
    lines, counts = [], []
    for ax, found in zip(axes, problems.values(), strict=True):
        lines, own = draw_curves(ax, found, styles, band, level, log)
        counts += own
        _short_ticks(ax.xaxis)
        _short_ticks(ax.yaxis)
    label_axes(axes, "episode", [found[0].quantity for found in problems.values()])
    key = [line for ax in axes for line in switch_key(ax)][:1]
    labels += [SWITCH_TEXT] * len(key)
    note = band_note(counts, band, level)
    shared_legend(figure, lines + key, labels, note, grow=isinstance(look.size, str))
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
    ax: Axes, entry: Entry, field: str, place: Any, style: dict[str, Any], level: float
) -> Any:
    """Draw final regret along one field of the grid, through the chosen point."""
    assert entry.selection is not None
    others = {k: entry.grid[k].index(x) for k, x in entry.chosen.items() if k != field}
    found = curves(entry.selection.isel(others).sortby(field))
    x = np.sort(entry.grid[field])
    finals = (independent(curve.finals().values) for curve in found)
    mean, low, high = np.array([mean_interval(samples, level) for samples in finals]).T
    (line,) = ax.plot(place(x), mean, **style)
    ax.vlines(place(x), low, high, color=style["color"], linewidth=0.7)
    best = x == entry.chosen[field]
    ax.scatter(place(x[best]), mean[best], 55, facecolors="none", edgecolors=style["color"], lw=0.8)
    return line


def sensitivity(
    problems: Mapping[str, list[Entry]],
    agents: list[Curve],
    look: Look,
    against: Mapping[str, str],
    level: float,
    log: bool,
) -> Figure:
    first = next(iter(problems.values()))
    for name in against.keys() - {entry.key.agent for entry in first}:
        raise ValueError(f"against names {name!r}, which is not among the agents")
    fields = {i: field for i, entry in enumerate(first) if (field := _field(entry, against))}
    if not fields:
        raise ValueError("no agent has a grid of several numbers, so there is nothing to plot")
    labels, styles = labels_of(agents, look.labels), look.styles(agents)
    values = np.concatenate([first[i].grid[field] for i, field in fields.items()])
    figure, axes = panels(list(problems), look.size, look.figure)
    lines = []
    for ax, own in zip(axes, problems.values(), strict=True):
        place = parameter_axis(ax, values)
        lines = [_profile(ax, own[i], f, place, styles[i], level) for i, f in fields.items()]
        if log:
            ax.set_yscale("log")
        _short_ticks(ax.yaxis)
    labels = [labels[i] for i in fields]
    x, *others = dict.fromkeys(fields.values())
    if others:
        x = "agent's parameter"
        labels = [f"{a}: {plain(f)}" for a, f in zip(labels, fields.values(), strict=True)]
    quantities = [curves(own[0].evaluation)[0].quantity for own in problems.values()]
    label_axes(axes, x, [q.replace("cumulative", "final") for q in quantities])
    note = f"selection runs: mean, {100 * level:g}% interval; ring: chosen"
    shared_legend(figure, lines, labels, note, grow=isinstance(look.size, str))
    return figure
