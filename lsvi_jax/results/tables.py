"""Tables: a row of figures for each setting of some sweeps, and the formats that they go into."""

import functools
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import xarray as xr
from pylatexenc.latexencode import unicode_to_latex

from lsvi_jax.results.curves import (
    Curve,
    Maximize,
    Measures,
    Results,
    curves,
    either,
    shown_measures,
)
from lsvi_jax.results.statistics import independent, mean_interval, spread_over_log

_OF_ALL_MEASURES = ("measure", "episodes", "steps")
_FIT_POINTS = 9
# The default records are closer together than this share of the episode number.
_WIDEST_GAP = 0.05
Rows = Sequence[Sequence[str]]
# What pdfLaTeX prints with no package. The tests compile each of these.
_PRINTABLE = re.compile(
    "(?![«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų¸])[ -~¡-žΑ-ΡΣ-Ωα-ωϑϕϖϱϵ–—‘’“”†‡•…′⁰⁴-⁹⁺⁻₀-₉€ℓ™←-↕⇐-⇔∀∂∃∆∇∈∉∏∑−∗∘√∝∞"
    "∥∧∨∩∪∼≃≈≠≡≤≥≪≫⊂⊃⊆⊇⊕⊗⊤⊥⋅⋆]"
)
_ACCENTS = {"\u0302": "hat", "\u0303": "tilde", "\u0304": "bar", "\u0307": "dot", "\u030c": "check"}


def _with_interval(name: str, samples: np.ndarray, level: float) -> dict[str, float]:
    mean, low, high = map(float, mean_interval(samples, level))
    return {name: mean, f"{name}_low": low, f"{name}_high": high}


def exponent_shares(episodes: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return each sample's first-order share in the slope of log mean against log episode."""
    if len(episodes) < 2 or not len(samples) or (mean := samples.mean(axis=0)).min() <= 0:
        return np.empty(0)
    x = np.log(episodes) - np.log(episodes).mean()
    return (np.log(mean) + samples / mean - 1) @ (x / (x @ x))


def _figures(curve: Curve, level: float) -> tuple[dict[str, Any], xr.DataArray]:
    """Return the columns that need no other curve, and the runs' final values, in one pass."""
    episodes, last = curve.episodes, int(curve.episodes[-1])
    fitted, start = spread_over_log(episodes, _FIT_POINTS, last / 10), 9 * last // 10
    before, after = np.searchsorted(episodes, start, "right") - 1, np.searchsorted(episodes, start)
    values = curve.at(np.array([before, after, *fitted]))
    final, samples = values[..., -1], independent(values)
    sound = final[~np.isnan(final)]
    row: dict[str, Any] = {
        "measure": curve.measure.label,
        "episodes": last,
        **({"steps": int(curve.times[-1])} if curve.time_unit == "step" else {}),
        "runs": final.size,
        "failed": final.size - sound.size,
        **_with_interval("final", samples[:, -1], level),
    }
    for percent in (10, 50, 90):
        row[f"q{percent}"] = np.percentile(sound, percent) if sound.size else np.nan
    if not curve.measure.total:
        return row, curve.labelled(final)

    row["late_rate"], shares = np.nan, np.empty(0)
    if len(samples) and before >= 0 and episodes[after] - episodes[before] <= _WIDEST_GAP * last:
        early = np.interp(start, episodes[[before, after]], samples[:, :2].mean(axis=0))
        row["late_rate"] = (row["final"] - early) / (last - start) * (last / curve.times[-1])
    if episodes[fitted[0]] <= np.ceil(last / 10 * (1 + _WIDEST_GAP)):
        shares = exponent_shares(episodes[fitted], samples[:, 2:])
    # Every reward grows linearly. A sweep without V* has the columns of any other all the same.
    if not curve.measure.maximize or curve.measure.name == "cumulative_reward":
        row |= _with_interval("exponent", shares, level)
    return row, curve.labelled(final)


def summary(
    results: Results, *, level: float = 0.95, measure: Measures = None, maximize: Maximize = None
) -> pd.DataFrame:
    """Return a table of final regret, or of any measure, with a row for each agent and grid point.

    Args:
        results: the Dataset of a sweep, or a mapping from names to such Datasets.
        level: the confidence level of the columns that end in `_low` and `_high`.
        measure: a variable's name; by default regret or, where V* is unknown, the reward. A list
            puts several side by side, and each column's name then starts with its measure's.
        maximize: whether more is better; by default only for a reward. With several measures, a
            list or a mapping from their names.

    Returns:
        `final` (the mean), its quantiles over runs, and `difference` (from the first row of the
        same problem, paired over the seeds and instances that both have, if their lengths agree).
        A measure that is summed over episodes also has `late_rate` (per episode, over the last
        tenth) and, if less is better, `exponent` (of its mean against episodes, from K/10 to K).
        A figure is NaN if the episodes that it needs were not recorded. Failed runs are counted
        and left out. With several measures each has its counts, and `failed` is the largest.
    """
    tables, found = {}, []
    for name, direction in shown_measures(results, measure, maximize).items():
        found = curves(results, name, direction)
        settings = pd.DataFrame([curve.setting for curve in found])
        tables[name] = pd.concat([settings, summarise(found, level)], axis=1)
    table = beside_each_other(tables)
    table.attrs["time_unit"] = either(curve.time_unit for curve in found)
    return table


def summarise(found: list[Curve], level: float) -> pd.DataFrame:
    """Return `summary`'s figures."""
    rows: list[dict[str, Any]] = []
    firsts: list[tuple[Curve, xr.DataArray]] = []  # of each problem
    for curve in found:
        (row, finals), paired = _figures(curve, level), np.empty(0)
        for first, baseline in firsts:
            if first.measure.entry == curve.measure.entry and first.problem.matches(curve.problem):
                alike = (first.measure, first.duration) == (curve.measure, curve.duration)
                if alike and (shared := (finals - baseline).values).size:
                    paired = independent(shared)
                break
        else:
            firsts.append((curve, finals))
        row |= _with_interval("difference", paired, level)
        rows.append(row | {"pairs": len(paired)})
    return pd.DataFrame(rows)


def beside_each_other(tables: Mapping[str | None, pd.DataFrame]) -> pd.DataFrame:
    """Join the tables of some measures, and start each one's own columns with its name."""
    first, *others = tables.values()
    if not others:
        return first
    settings, figures = [], []
    for name, own in tables.items():
        split = list(own).index("measure")
        settings.append(own.iloc[:, :split])
        rest = own.iloc[:, split:].drop(columns=list(_OF_ALL_MEASURES), errors="ignore")
        figures.append(rest.add_prefix(f"{name}_"))
    shared = first[[name for name in (*_OF_ALL_MEASURES, "runs", "failed") if name in first]]
    shared = shared.assign(measure=" and ".join(either(own["measure"]) for own in tables.values()))
    figures[0] = pd.concat([shared, figures[0]], axis=1)
    if all(own.equals(settings[0]) for own in settings):
        table = pd.concat([settings[0], *figures], axis=1)
    else:  # a measure with axes of its own has more rows, beside which the others repeat
        pairs = zip(settings, figures, strict=True)
        parts = [pd.concat(pair, axis=1).assign(_=0) for pair in pairs]
        columns = dict.fromkeys(name for part in settings + figures for name in part)
        table = functools.reduce(pd.merge, parts).loc[:, list(columns)]
    return table.assign(failed=table[[f"{name}_failed" for name in tables]].max(axis=1))


def write_csv(table: pd.DataFrame, path: Path | TextIO) -> None:
    """Write a table whose text a spreadsheet will not run as a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    table.map(as_text).to_csv(path, index=False, lineterminator="\n")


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

    columns, unit = list(table), table.attrs.get("time_unit", "episode")
    split, measures = columns.index("measure"), table["measure"].unique()
    names = table.iloc[:, :split].astype(object)
    shown = names.where(names.notna(), "")
    if len(measures) > 1:
        shown["measure"] = table["measure"]
    lengths = table["steps" if "steps" in table else "episodes"].fillna(table["episodes"])
    shown[unit.replace(" or", "s or") + "s"] = lengths.astype(int)
    shown["runs"] = table["runs"]
    prefixes = [name.removesuffix("q90") for name in columns[split:] if name.endswith("q90")]
    rate = f"late/{'ep' if unit == 'episode' else unit}"
    details = {"q10": "10%", "q50": "median", "q90": "90%", "late_rate": rate}
    for prefix in prefixes:
        if any(table[f"{prefix}failed"]):
            shown[f"{prefix[:-1]} failed".strip()] = table[f"{prefix}failed"]
        shown[prefix[:-1] or "final"] = interval(f"{prefix}final")
        for column in [name for name in details if name in table and not prefix]:
            shown[details[column]] = table[column].map(number)
        if not prefix and "exponent" in table and any(table["exponent"].notna()):
            shown["exponent"] = [number(round(value, 2)) for value in table["exponent"]]
        if any(table[f"{prefix}pairs"] > 0):
            shown[f"{prefix[:-1]} vs first row".strip()] = interval(f"{prefix}difference")
    note = f"{' or '.join(measures)}; ± is a {100 * level:g}% confidence interval of the mean"
    if any(counts := table[f"{prefixes[0]}pairs"]) and not all(counts[1:]):
        note += "; a difference is from the first row of the same problem"
    return f"{shown.to_string(index=False)}\n({note})"


def _latex_letter(match: re.Match[str]) -> str:
    if match["accent"]:
        return rf"\ensuremath{{\{_ACCENTS[match['accent']]}{{{unicode_to_latex(match[1])}}}}}"
    if not _PRINTABLE.match(match[0]):
        warnings.warn(
            f"pdfLaTeX may not print {match[0]!r} in {match.string!r} without a package for it. "
            "Give that name LaTeX of your own with labels=",
            stacklevel=2,
        )
    return unicode_to_latex(match[0], unknown_char_warning=False)


def latex_text(text: str) -> str:
    """Return LaTeX that prints `text`, with a warning where it may not."""
    text = unicodedata.normalize("NFC", " ".join(text.split())).replace("★", "⋆")
    text = re.sub(f"([A-Za-zΑ-ΡΣ-Ωα-ω])(?P<accent>[{''.join(_ACCENTS)}])|.", _latex_letter, text)
    # Left alone, | prints as a dash, -- and !` join up, and a row's first [ or * belongs to \\.
    text = re.sub(r"(?<=-)(?=-)|(?<=[!?])(?=`)|^(?=[\[*])", "{}", text)
    return text.replace("|", r"\textbar{}")


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def latex_table(rows: Rows, note: str) -> str:
    """Return a booktabs tabular. The first row is its head, and the first column holds names."""
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    begin = r"\begin{tabular}{l" + "c" * (len(rows[0]) - 1) + "}"
    lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([f"% {' '.join(note.split())}", *lines, ""])


def markdown_table(rows: Rows, note: str) -> str:
    rule = [":--", *[":-:"] * (len(rows[0]) - 1)]
    lines = [f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:])]
    return "\n".join([*lines, "", markdown_text(note), ""])
