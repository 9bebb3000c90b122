"""The outcome of a comparison, with its tables and figures."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from lsvi_jax.results.curves import Curve, curves
from lsvi_jax.results.estimates import estimates
from lsvi_jax.results.panels import Size
from lsvi_jax.results.styles import PerCurve
from lsvi_jax.results.tables import summarise, write_csv
from lsvi_jax.studies import figures, typeset
from lsvi_jax.studies.entries import Entry, varied

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Study:
    """What `compare` returns.

    The tables take a `statistic`: "mean", "median" or "iqm" (the interquartile mean) of final
    regret, or "solved_at", the median episodes to solve.
    """

    _entries: Sequence[Entry]
    level: float
    solved_within: float
    incomplete: str | None = None  # what is missing while other shards are at work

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
    def _curves(self) -> dict[str, list[Curve]]:
        return {
            title: [curves(e.evaluation)[0]._replace(setting={"agent": e.key.agent}) for e in own]
            for title, own in self._problems.items()
        }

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

    def _estimates(self, statistic: str) -> dict[str, pd.DataFrame]:
        return {
            title: estimates(found, statistic, self.level, self.solved_within)
            for title, found in self._curves.items()
        }

    @cached_property
    def _summary(self) -> pd.DataFrame:
        entries = [entry for own in self._problems.values() for entry in own]
        figures = [summarise(own, self.level, len(own) - 1) for own in self._curves.values()]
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
        return pd.concat(parts, axis=1)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each problem and agent: the chosen values, `summary`'s columns and more."""

        def stacked(statistic: str) -> pd.DataFrame:
            return pd.concat(self._estimates(statistic).values(), ignore_index=True)

        more: dict[str, Any] = {"standing": stacked("mean")["standing"]}
        for name in ("median", "iqm", "solved_at"):
            found = stacked(name)
            more |= {name: found["value"]} | {f"{name}_{x}": found[x] for x in ("low", "high")}
            if name == "solved_at":
                more["unsolved"] = found["unsolved"]
        return pd.concat([self._summary, pd.DataFrame(more)], axis=1)

    def _typeset(
        self, language: typeset.Language, statistic: str, transpose: bool, labels: Any
    ) -> str:
        cells, found = self._estimates(statistic), self._curves
        note = typeset.note(language, statistic, found, self.level, self.solved_within)
        return typeset.table(language, statistic, cells, found, note, transpose, labels or {})

    def to_latex(
        self,
        statistic: str = "mean",
        *,
        transpose: bool = False,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """Return a booktabs table with a row for each agent and a column for each problem.

        The best is bold, and those that cannot be told from it are underlined. `labels` maps
        names to LaTeX of your own.
        """
        return self._typeset(typeset.LATEX, statistic, transpose, labels)

    def to_markdown(
        self,
        statistic: str = "mean",
        *,
        transpose: bool = False,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """Return `to_latex`'s table in Markdown, with italics in place of underlining."""
        return self._typeset(typeset.MARKDOWN, statistic, transpose, labels)

    def to_csv(self) -> str:
        """Return `table` as CSV whose text a spreadsheet will not run as a formula."""
        write_csv(self.table, text := io.StringIO())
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
    ) -> Figure:
        """Plot mean regret, with a panel for each problem and one legend.

        Args:
            figsize: a paper's "column" or "page" width, or (width, height) in inches.
            band, log, labels, colors: as in `plot_regret`.
            figure: an empty Figure to draw in.
        """
        look = figures.Look(figsize, labels, colors, figure)
        return figures.regret(self._curves, look, band, self.level, log)

    @property
    def _has_sensitivity(self) -> bool:
        return any(varied(entry.grid) for entry in self._entries)

    def plot_sensitivity(
        self,
        *,
        against: Mapping[str, str] | None = None,
        figsize: Size = "page",
        log: bool = False,
        labels: PerCurve = None,
        colors: PerCurve = None,
        figure: Figure | None = None,
    ) -> Figure:
        """Plot the selection runs' final regret against each agent's own parameter.

        That is the first that its grid varies, unless `against` maps the agent to another. The
        others stay at their chosen values. The remaining arguments are those of `plot`.
        """
        look = figures.Look(figsize, labels, colors, figure)
        agents = next(iter(self._curves.values()))
        return figures.sensitivity(self._problems, agents, look, against or {}, self.level, log)

    def __repr__(self) -> str:
        return self.incomplete or self.to_markdown()

    def _repr_markdown_(self) -> str:
        return repr(self)


def _stacked(dim: str, parts: dict[Any, xr.Dataset]) -> xr.Dataset:
    """Stack Datasets along a new dimension, and keep the attributes on which they agree."""
    varying = [name for name in next(iter(parts.values())) if name != "optimal_value"]
    return xr.concat(
        list(parts.values()),
        xr.DataArray(np.array(list(parts), object if dim == "agent" else None), dims=dim),
        data_vars=varying if dim == "agent" else "all",
        coords="minimal",
        compat="override",
        join="exact",
        combine_attrs="drop_conflicts",
    )


def _joined(env: str, cases: list[tuple[dict[str, Any], xr.Dataset]]) -> xr.Dataset:
    names = list(cases[0][0])

    def along(names: list[str], cases: list[tuple[dict[str, Any], xr.Dataset]]) -> xr.Dataset:
        if not names:
            return cases[0][1]
        name, values = names[0], dict.fromkeys(at[names[0]] for at, _ in cases)
        return _stacked(
            name, {x: along(names[1:], [c for c in cases if c[0][name] == x]) for x in values}
        )

    joined = along(names, cases).transpose("agent", "instance", *names, ..., missing_dims="ignore")
    # A sweep's configuration describes one agent, and not this Dataset.
    attrs = {k: v for k, v in joined.attrs.items() if k not in ("config", "format_version")}
    joined.attrs = (
        attrs | {"problem": env} | ({"problem_parameters": ",".join(names)} if names else {})
    )
    return joined
