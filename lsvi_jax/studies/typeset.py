"""A study's table for a paper: agents against problems, with the best marked."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsvi_jax.results import markup
from lsvi_jax.results.curves import either, value_text
from lsvi_jax.results.ranking import STATISTICS, rank
from lsvi_jax.studies.entries import Entry, View


class Language(NamedTuple):
    text: Callable[[str], str]
    table: Callable[[markup.Rows, str], str]
    symbols: dict[int, str]
    marks: dict[str, str]
    tied: str  # the word for its mark


LATEX = Language(
    markup.latex_text,
    markup.latex_table,
    str.maketrans({"±": r"$\pm$", "−": "$-$", "∞": r"$\infty$", "%": r"\%", "–": "--"}),
    {"best": r"\textbf{{{}}}", "tied": r"\underline{{{}}}"},
    "Underlined",
)
MARKDOWN = Language(
    markup.markdown_text, markup.markdown_table, {}, {"best": "**{}**", "tied": "*{}*"}, "Italic"
)


class Look(NamedTuple):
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


def _choice(look: Look, entry: Entry) -> str:
    def value(x: Any) -> str:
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
    ranked: Sequence[tuple[View, pd.DataFrame]],
    look: Look,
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


def table(views: Sequence[View], look: Look, statistic: str, level: float, tolerance: float) -> str:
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
