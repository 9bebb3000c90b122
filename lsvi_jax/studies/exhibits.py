"""A study as a paper shows it: tables in LaTeX and Markdown, and figures."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from lsvi_jax.results import styles, tables
from lsvi_jax.results.curves import Curve, curves, either, failures_note, value_text
from lsvi_jax.results.plots import band_note, draw_curves, switch_key
from lsvi_jax.results.statistics import STATISTICS, independent, mean_interval, rank
from lsvi_jax.results.styles import PerCurve, Size
from lsvi_jax.studies.entries import Entry, MeasureView, varied

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D


class Language(NamedTuple):
    text: Callable[[str], str]
    table: Callable[[tables.Rows, str], str]
    symbols: dict[int, str]
    marks: dict[str, str]
    tied: str  # the word for its mark


LATEX = Language(
    tables.latex_text,
    tables.latex_table,
    str.maketrans({"±": r"$\pm$", "−": "$-$", "∞": r"$\infty$", "%": r"\%", "–": "--"}),
    {"best": r"\textbf{{{}}}", "tied": r"\underline{{{}}}"},
    "Underlined",
)
MARKDOWN = Language(
    tables.markdown_text, tables.markdown_table, {}, {"best": "**{}**", "tied": "*{}*"}, "Italic"
)


class TableLook(NamedTuple):
    language: Language
    transpose: bool
    labels: Mapping[str, str]
    chosen: bool  # whether to show the chosen values

    def named(self, name: str) -> str:
        return self.labels[name] if name in self.labels else self.language.text(name)


def _decimals(value: float, width: float) -> int:
    """Show two digits of an interval's half-width, and no more than four of the value."""
    sizes = (width, 1), (np.fmax(abs(value), width), 3)
    wanted = [more - math.floor(math.log10(x)) for x, more in sizes if 0 < x < np.inf]
    return max(0, min(wanted, default=0))


def _estimate(statistic: str, row: Any) -> str:
    if np.isnan(row.value):
        return "–"
    width = (row.high - row.low) / 2 if np.isfinite(row.high) else np.nan
    decimals = 0 if statistic == "solved_at" else _decimals(row.value, width)

    def number(x: float) -> str:
        return f"{x:z.{decimals}f}".replace("-", "−").replace("inf", "∞")

    if np.isnan(row.low) or np.isinf(row.low):
        return number(row.value)
    if statistic == "mean":
        return f"{number(row.value)} ± {number(width)}"
    return f"{number(row.value)} [{number(row.low)}, {number(row.high)}]"


def _cell(language: Language, statistic: str, row: Any) -> str:
    text = language.marks.get(row.standing, "{}").format(_estimate(statistic, row))
    if row.unsolved > 0:
        # Rounding must not turn a few runs into none, or nearly all into all.
        text += f" ({1 if row.unsolved == 1 else np.clip(row.unsolved, 0.01, 0.99):.0%} never)"
    if row.failed:
        text += f" ({row.failed} failed)"
    return text.translate(language.symbols)


def _choice(look: TableLook, entry: Entry) -> str:
    def value(x: object) -> str:
        return f"({', '.join(map(value, x))})" if isinstance(x, list) else value_text(x)

    values = [
        f"{look.named(name)} = {value(x).replace('inf', '∞').translate(look.language.symbols)}"
        for name, x in entry.chosen.items()
        if len(entry.grid[name]) > 1
    ]
    if not values:
        return "–".translate(look.language.symbols)
    return f"{', '.join(values)} ({entry.selection_runs:,} runs)"


def _caption(
    ranked: Sequence[tuple[MeasureView, pd.DataFrame]],
    look: TableLook,
    statistic: str,
    level: float,
    tolerance: float,
) -> str:
    firsts = [view.curves[0] for view, _ in ranked]
    what = STATISTICS[statistic].capitalize()
    if statistic == "solved_at":
        what += f" to within {100 * tolerance:g}% of the optimal value, in runs of"
    else:
        places = sorted({view.place for view, _ in ranked})
        names = [
            either(v.curves[0].measure.label for v, _ in ranked if v.place == i) for i in places
        ]
        what += f" {' and '.join(names)} after"
    what += f" {either(curve.duration for curve in firsts)}"
    rows = pd.concat([own.assign(title=view.title) for view, own in ranked], ignore_index=True)
    units = either(f"{curve.sample_unit}s" for curve in firsts)
    method = f"{100 * level:g}% " + ("Student's t" if statistic == "mean" else "bootstrap")
    interval = f" with a {method} interval" * any(rows["low"].notna())
    what += f",{interval} over {either(curve.sample_size for curve in firsts)}"
    notes = [what]
    if any(rows["standing"]):
        best, tied = "the best", "not distinguishable from it"
        if statistic == "solved_at":
            best = "the fewest runs that never solve, and then the least median"
            tied = "not clearly worse in either,"
        notes += [
            f"Bold: {best}",
            f"{look.language.tied}: {tied} by paired differences, with Bonferroni's correction "
            "for all pairs of agents in a problem",
        ]
    if any(rows["failed"]):
        notes.append("Failed runs are left out; an agent with any is not ranked, even if it leads")
    unmarked = (rows["standing"] == "") & rows["value"].notna()
    unmarked &= rows["low"].isna() | (rows.groupby("title")["failed"].transform("sum") == 0)
    if titles := ", ".join(dict.fromkeys(rows["title"][unmarked & (rows["failed"] == 0)])):
        cause = f"too few {units}{', or too few that solve it,' * (statistic == 'solved_at')}"
        notes.append(
            f"On {titles} there are {cause} to compare agents by {method} intervals, so marks are "
            "left out"
        )
    if look.chosen:
        notes.append("The runs beside the chosen values are those spent on choosing them")
    return ". ".join(notes) + "."


def table(
    views: Sequence[MeasureView], look: TableLook, statistic: str, level: float, tolerance: float
) -> str:
    agents, titles = [curve.label for curve in views[0].curves], [view.title for view in views]
    fields = [name for entry in views[0].entries for name in entry.grid]
    known = dict.fromkeys([*agents, *titles, *filter(None, (v.measure for v in views)), *fields])
    for name in look.labels.keys() - known.keys():
        raise ValueError(f"labels names {name!r}, but the study has {', '.join(known)}")
    for view in [view for view in views if statistic == "solved_at" and not view.solvable]:
        first = view.curves[0]
        raise ValueError(
            f"solved_at is read from regret over a model's episodes, and {view.title!r} shows "
            f"{first.measure.name} over {first.time_unit}s"
        )
    ranked = [(view, rank(view.curves, statistic, level, tolerance)) for view in views]
    columns = [["Problem" if look.transpose else "Agent", *map(look.named, agents)]]
    for view, rows in ranked:
        head, count = look.named(view.title), titles.count(view.title)
        name = view.measure
        if name is None and view.curves[0].measure.name != "regret":
            name = view.curves[0].measure.name.removeprefix("cumulative_")
        details = [look.named(name)] if name else []
        if view.unit and statistic != "solved_at":
            details.append(look.language.text(view.unit))
        if details:
            head += f" ({', '.join(details)})"
        columns.append([head, *(_cell(look.language, statistic, x) for x in rows.itertuples())])
        if look.chosen and view.place == count - 1:
            head = f"{look.named(view.title)} (chosen)"
            columns.append([head, *(_choice(look, entry) for entry in view.entries)])
    cells = columns if look.transpose else list(zip(*columns, strict=True))
    return look.language.table(cells, _caption(ranked, look, statistic, level, tolerance))


class FigureLook(NamedTuple):
    size: Size
    labels: PerCurve
    colors: PerCurve
    figure: Figure | None

    def lines(self, agents: list[Curve]) -> list[dict[str, Any]]:
        thin = {"linewidth": 1.1, "markersize": 3}
        return [style | thin for style in styles.styles_of(agents, self.colors)]

    def legend(self, figure: Figure, lines: list[Line2D], labels: list[str], note: str) -> None:
        styles.panels_legend(figure, lines, labels, note, grow=isinstance(self.size, str))


def _sizes(found: Sequence[Curve]) -> str:
    return either(curve.sample_size for curve in found) + failures_note(found)


def means(
    views: Sequence[MeasureView], look: FigureLook, band: str, level: float, log: bool
) -> Figure:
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
    views: Sequence[MeasureView],
    look: FigureLook,
    against: Mapping[str, str],
    level: float,
    log: bool | None,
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
