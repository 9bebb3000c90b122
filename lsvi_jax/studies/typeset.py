"""A study's table for a paper: agents against problems, with the best marked."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsvi_jax.results import markup
from lsvi_jax.results.curves import Curve
from lsvi_jax.results.estimates import STATISTICS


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


def _cell(language: Language, statistic: str, row: Any, curve: Curve) -> str:
    text = language.marks.get(row.standing, "{}").format(_estimate(statistic, row))
    if row.unsolved > 0:
        # Rounding must not turn a few runs into none, or nearly all into all.
        text += f" ({1 if row.unsolved == 1 else np.clip(row.unsolved, 0.01, 0.99):.0%} never)"
    if failed := int(curve.finals().isnull().sum()):
        text += f" ({failed} failed)"
    return text.translate(language.symbols)


def note(
    language: Language,
    statistic: str,
    found: Mapping[str, list[Curve]],
    level: float,
    tolerance: float,
) -> str:
    """Return what a caption needs to say."""
    firsts = [own[0] for own in found.values()]
    what = f"{STATISTICS[statistic].capitalize()}"
    if statistic == "solved_at":
        what += f" to within {100 * tolerance:g}% of the optimal value, in runs of"
    else:
        what += f" {' or '.join(dict.fromkeys(curve.quantity for curve in firsts))} after"
    units = " or ".join(dict.fromkeys(f"{curve.unit}s" for curve in firsts))
    method = "Student's t" if statistic == "mean" else "bootstrap"
    return (
        f"{what} {firsts[0].episodes[-1]:,} episodes, with a {100 * level:g}% {method} interval "
        f"over {units}. Bold: the best. {language.tied}: not distinguishable from it by paired "
        "differences, with Bonferroni's correction within each problem."
    )


def table(
    language: Language,
    statistic: str,
    cells: Mapping[str, pd.DataFrame],
    found: Mapping[str, list[Curve]],
    note: str,
    transpose: bool,
    labels: Mapping[str, str],
) -> str:
    agents = [curve.label for curve in next(iter(found.values()))]
    for name in labels.keys() - {*agents, *found}:
        raise ValueError(f"labels names {name!r}, but the study has {', '.join([*agents, *found])}")

    def named(name: str) -> str:
        return labels.get(name, language.text(name))

    columns = [["Problem" if transpose else "Agent", *map(named, agents)]]
    for title, own in found.items():
        rows = zip(cells[title].itertuples(), own, strict=True)
        head = named(title) + " (reward)" * (own[0].sign < 0)
        columns.append([head, *(_cell(language, statistic, *pair) for pair in rows)])
    return language.table(columns if transpose else list(zip(*columns, strict=True)), note)
