"""The outcome of a comparison, with its tables and figures."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from lsvi_jax.results.curves import (
    Maximize,
    Measures,
    either,
    scalar_curves,
    shown_measures,
    side_by_side,
)
from lsvi_jax.results.statistics import differences, rank
from lsvi_jax.results.styles import PerCurve, Size
from lsvi_jax.results.tables import beside_each_other, summarise, write_csv
from lsvi_jax.studies import exhibits
from lsvi_jax.studies.entries import Entry, MeasureView, varied

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Unit = str | Mapping[str, str] | None
_OF_REWARD = ("regret", "cumulative_reward")  # the measures that share its unit


def checked_unit(unit: Unit, names: Iterable[str | None]) -> Mapping[str, str]:
    """Return `unit` by the name of a problem or a measure, or by "" for every problem."""
    given = unit if isinstance(unit, Mapping) else {} if unit is None else {"": unit}
    if not all(isinstance(text, str) for text in given.values()):
        raise TypeError(
            f'unit must be text such as "dollars", or a mapping to it, not {unit!r:.60}'
        )
    known = dict.fromkeys(filter(None, [*names, *_OF_REWARD]))
    for name in given.keys() - {"", *known}:
        raise ValueError(f"unit names {name!r}, but the study has {', '.join(known)}")
    return given


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Study:
    """What `compare` returns, and `load` opens.

    Attributes:
        table: a DataFrame with a row for each problem and agent.
        results, selection: the runs that judged, and those that chose.
        level, solved_within: as given to `compare`.
        incomplete: None, or what is missing while other shards are at work.
    """

    _entries: Sequence[Entry]
    level: float
    solved_within: float
    incomplete: str | None = None
    # `maximize` for each measure that is shown. None stands for the default of either.
    _measures: Mapping[str | None, bool | None] = dataclasses.field(
        default_factory=lambda: {None: None}
    )
    # By problem, and then by measure.
    _units: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)

    def _showing(
        self, measure: Measures = None, maximize: Maximize = None, unit: Unit = None
    ) -> Study:
        """Return this study with other measures or units in what it shows. The choices stay."""
        study = self
        if measure is not None or maximize is not None:
            if measure is None:
                measure = [name for name in self._measures if name is not None] or None
            asked = side_by_side(measure, maximize)
            measures = {k: self._measures.get(k) if x is None else x for k, x in asked.items()}
            study = dataclasses.replace(self, _measures=measures)
        return study if unit is None else study._counting(unit)

    def _counting(self, unit: Unit) -> Study:
        shown = [(view.entries[0].key.env, view) for view in self._views]
        given = checked_unit(unit, [name for env, view in shown for name in (env, view.measure)])
        units = {env: dict(self._units.get(env, {})) for env, _ in shown}
        for env, view in shown:
            name = view.measure or view.curves[0].measure.name
            alike = _OF_REWARD if name in _OF_REWARD else (name,)
            keys = [*alike, env, ""] if view.place == 0 else alike
            for key in [key for key in keys if key in given][:1]:
                units[env] |= dict.fromkeys(alike, given[key])
        return dataclasses.replace(self, _units=units)

    @cached_property
    def _problems(self) -> dict[str, list[Entry]]:
        """The entries that may be compared with each other, under their problem's title."""
        if self.incomplete:
            raise ValueError(self.incomplete)
        found: dict[str, list[Entry]] = {}
        for entry in self._entries:
            title = entry.key.problem
            while title in found and found[title][0].key[:2] != entry.key[:2]:
                title += "'"  # two parameters that print alike
            found.setdefault(title, []).append(entry)
        return found

    @cached_property
    def _views(self) -> list[MeasureView]:
        views = []
        for title, own in self._problems.items():
            measures = self._measures
            if None in measures:
                measures = shown_measures(own[0].evaluation, None, measures[None])
            for place, (name, maximize) in enumerate(measures.items()):
                found = [scalar_curves(e.evaluation, name, maximize)[0] for e in own]
                shown = found[0].measure
                if unit := self._units.get(own[0].key.env, {}).get(name or shown.name):
                    shown = shown._replace(long_name=f"{shown.long_name} in {unit}")
                found = [
                    curve._replace(setting={"agent": entry.key.agent}, measure=shown)
                    for curve, entry in zip(found, own, strict=True)
                ]
                views.append(MeasureView(title, name, place, own, found, unit))
        return views

    @cached_property
    def results(self) -> dict[str, xr.Dataset]:
        """Each problem's evaluation runs, over (agent, instance?, *parameters, seed, episode)."""
        cases: dict[str, list[tuple[dict[str, Any], xr.Dataset]]] = {}
        for own in self._problems.values():
            agents = _stacked("agent", {entry.key.agent: entry.evaluation for entry in own})
            cases.setdefault(own[0].key.env, []).append((own[0].key.parameters, agents))
        return {env: _joined(env, parts) for env, parts in cases.items()}

    @cached_property
    def selection(self) -> dict[str, dict[str, xr.Dataset]]:
        """The runs that chose, by problem and agent, at their last episode."""
        return {
            title: {e.key.agent: e.selection for e in own if e.selection is not None}
            for title, own in self._problems.items()
        }

    def _figures(self, view: MeasureView) -> pd.DataFrame:
        """Return `summary`'s columns for one problem and measure, and the other statistics."""
        more: dict[str, Any] = {}
        for name in ("mean", "median", "iqm", *["solved_at"] * view.solvable):
            found = rank(view.curves, name, self.level, self.solved_within)
            if name == "mean":
                more["standing"] = standing = list(found["standing"])
                more |= differences(view.curves, standing, self.level)
                continue
            more |= {name: found["value"]} | {f"{name}_{x}": found[x] for x in ("low", "high")}
            if name == "solved_at":
                more["unsolved"] = found["unsolved"]
        return summarise(view.curves, self.level).assign(**more)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each problem and agent: the chosen values, `summary`'s columns and more."""
        entries = [entry for own in self._problems.values() for entry in own]
        figures = [
            beside_each_other(
                {v.measure: self._figures(v) for v in self._views if v.title == title}
            )
            for title in self._problems
        ]
        parts = [
            pd.DataFrame({"env": [entry.key.env for entry in entries]}),
            pd.DataFrame([entry.key.parameters for entry in entries]),
            pd.DataFrame({"agent": [entry.key.agent for entry in entries]}),
            pd.DataFrame([entry.chosen for entry in entries]),
            pd.DataFrame({"selection_runs": [entry.selection_runs for entry in entries]}),
            pd.DataFrame({"on_edge": [", ".join(entry.edges) for entry in entries]}),
            pd.concat(figures, ignore_index=True),
        ]
        taken = {name for part in parts[:3] + parts[4:] for name in part}
        parts[3] = parts[3].rename(columns=lambda name: "chosen_" * (name in taken) + name)
        table = pd.concat(parts, axis=1)
        table.attrs["time_unit"] = either(view.curves[0].time_unit for view in self._views)
        return table

    def to_latex(
        self,
        statistic: str = "mean",
        *,
        transpose: bool = False,
        labels: Mapping[str, str] | None = None,
        chosen: bool = False,
        measure: Measures = None,
        maximize: Maximize = None,
        unit: Unit = None,
    ) -> str:
        """Return a booktabs table with a row for each agent and a column for each problem.

        The best is bold, and those that cannot be told from it are underlined. The first line is
        a comment with the facts for a caption.

        Args:
            statistic: "mean", "median" or "iqm" (the interquartile mean) of the last value, or
                "solved_at", the median episodes to solve.
            transpose: whether the problems are the rows.
            labels: LaTeX of your own for the names of agents, problems, measures or fields.
            chosen: whether to show the chosen values, and the runs spent on choosing them.
            measure, maximize: as in `summary`; by default those given to `compare`.
            unit: as in `compare`, and by default the one given there.
        """
        look = exhibits.TableLook(exhibits.LATEX, transpose, labels or {}, chosen)
        views = self._showing(measure, maximize, unit)._views
        return exhibits.table(views, look, statistic, self.level, self.solved_within)

    def to_markdown(
        self,
        statistic: str = "mean",
        *,
        transpose: bool = False,
        labels: Mapping[str, str] | None = None,
        chosen: bool = False,
        measure: Measures = None,
        maximize: Maximize = None,
        unit: Unit = None,
    ) -> str:
        """Return `to_latex`'s table in Markdown. Ties are in italics.

        Args:
            statistic, transpose, chosen, measure, maximize, unit: as in `to_latex`.
            labels: Markdown of your own for the names of agents, problems, measures or fields.
        """
        look = exhibits.TableLook(exhibits.MARKDOWN, transpose, labels or {}, chosen)
        views = self._showing(measure, maximize, unit)._views
        return exhibits.table(views, look, statistic, self.level, self.solved_within)

    def to_csv(self, *, measure: Measures = None, maximize: Maximize = None) -> str:
        """Return `table` as CSV whose text a spreadsheet will not run as a formula.

        `measure` and `maximize` are those of `to_latex`.
        """
        write_csv(self._showing(measure, maximize).table, text := io.StringIO())
        return text.getvalue()

    def plot(
        self,
        *,
        figsize: Size = "page",
        band: str = "pointwise",
        log: bool = False,
        labels: PerCurve = None,
        colors: PerCurve = None,
        figure: Figure | None = None,
        measure: Measures = None,
        maximize: Maximize = None,
        unit: Unit = None,
    ) -> Figure:
        """Plot the mean curves, with a panel for each problem and measure, and one legend.

        Args:
            figsize: a paper's "column" or "page" width, or (width, height) in inches.
            band, log, labels, colors: as in `plot_regret`.
            figure: an empty Figure to draw in.
            measure, maximize: as in `summary`; by default those given to `compare`.
            unit: as in `compare`, and by default the one given there.
        """
        look = exhibits.FigureLook(figsize, labels, colors, figure)
        views = self._showing(measure, maximize, unit)._views
        return exhibits.means(views, look, band, self.level, log)

    @property
    def _has_sensitivity(self) -> bool:
        return any(varied(entry.grid) for entry in self._entries)

    def plot_sensitivity(
        self,
        *,
        against: Mapping[str, str] | None = None,
        figsize: Size = "page",
        log: bool | None = None,
        labels: PerCurve = None,
        colors: PerCurve = None,
        figure: Figure | None = None,
        measure: Measures = None,
        maximize: Maximize = None,
        unit: Unit = None,
    ) -> Figure:
        """Plot the selection runs' last values against each field that a grid varies.

        Each field has its own panels, in which an agent's other fields stay at their chosen values.

        Args:
            against: the only field to show, for some agents.
            log: whether the y axes are logarithmic; by default where means span a factor of ten.
            figsize, labels, colors, figure, measure, maximize, unit: as in `plot`.
        """
        look = exhibits.FigureLook(figsize, labels, colors, figure)
        views = self._showing(measure, maximize, unit)._views
        return exhibits.sensitivity(views, look, against or {}, self.level, log)

    def __repr__(self) -> str:
        return self.incomplete or self.to_markdown()

    def _repr_markdown_(self) -> str:
        return repr(self)


def _stacked(dim: str, parts: dict[Any, xr.Dataset]) -> xr.Dataset:
    """Stack Datasets along a new dimension, and keep the attributes on which they agree."""
    first = next(iter(parts.values()))
    varying = [name for name in first if name != "optimal_value"]
    # A problem's parameter may change the number of steps in a round.
    uneven = "steps" in first.coords and any(
        not part["steps"].variable.equals(first["steps"].variable) for part in parts.values()
    )
    return xr.concat(
        list(parts.values()),
        xr.DataArray(np.array(list(parts), object if dim == "agent" else None), dims=dim),
        data_vars=varying if dim == "agent" else "all",
        coords=["steps"] if uneven else "minimal",
        compat="override",
        join="exact",
        combine_attrs="drop_conflicts",
    )


def _joined(env: str, cases: list[tuple[dict[str, Any], xr.Dataset]]) -> xr.Dataset:
    def along(names: list[str], cases: list[tuple[dict[str, Any], xr.Dataset]]) -> xr.Dataset:
        if not names:
            return cases[0][1]
        name, values = names[0], dict.fromkeys(at[names[0]] for at, _ in cases)
        return _stacked(
            name, {x: along(names[1:], [c for c in cases if c[0][name] == x]) for x in values}
        )

    names = list(cases[0][0])
    joined = along(names, cases).transpose("agent", "instance", *names, ..., missing_dims="ignore")
    # A sweep's configuration describes one agent, and not this Dataset.
    joined.attrs = {k: v for k, v in joined.attrs.items() if k not in ("config", "format_version")}
    joined.attrs |= {"problem": env} | ({"problem_parameters": ",".join(names)} if names else {})
    return joined
