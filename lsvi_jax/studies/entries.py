"""One agent on one problem: what is to run, what has run, and the choice of a grid point.

Opening a stored study needs these, and no JAX.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from lsvi_jax.results.config import vars_of
from lsvi_jax.results.curves import Curve, parameters_of, scalar_curves, setting_text

if TYPE_CHECKING:
    from lsvi_jax.blocks.protocol import Algorithm
    from lsvi_jax.sweeps.problems import Env

Grid = dict[str, list[Any]]


class Key(NamedTuple):
    env: str
    parameters: dict[str, Any]  # of a problem that was given as a function
    agent: str

    @property
    def problem(self) -> str:
        return ", ".join([self.env, *(setting_text(*pair) for pair in self.parameters.items())])

    def __str__(self) -> str:
        return f"agent {self.agent!r} on {self.problem!r}"


class Stage(NamedTuple):
    """What the sweep that chooses, or the one that judges, runs on."""

    env: Env
    instances: list[int] | None  # positions in the family
    seeds: int | list[int]
    record_at: list[int] | None

    @property
    def seed_values(self) -> np.ndarray:
        return np.arange(self.seeds) if isinstance(self.seeds, int) else np.array(self.seeds)

    @property
    def runs(self) -> int:
        seeds = self.seeds if isinstance(self.seeds, int) else len(self.seeds)
        return seeds * len(self.instances or [0])


class StudyJob(NamedTuple):
    """An entry that is yet to run."""

    key: Key
    agent: Algorithm
    grid: Grid
    selection: Stage | None
    evaluation: Stage

    @property
    def runs(self) -> int:
        points = math.prod(map(len, self.grid.values()))
        return self.evaluation.runs + (points * self.selection.runs if self.selection else 0)

    def at_limit(self, point: Mapping[str, Any]) -> list[str]:
        """Return the fields on an edge of the grid beyond which the agent accepts no value."""

        def can_pass(name: str, value: float) -> bool:
            outward = 1 if value == max(self.grid[name]) else -1
            for step in 1e-9 * (abs(value) or 1), 1:  # the second for a field of whole numbers
                with contextlib.suppress(ValueError, TypeError):
                    self.agent.replace(**{name: value + outward * step})
                    return True
            return False

        own = [name for name in on_edge(self.grid, point) if name in vars_of(self.agent)]
        return [name for name in own if not can_pass(name, point[name])]


class Entry(NamedTuple):
    key: Key
    grid: Grid
    chosen: dict[str, Any]
    selection: xr.Dataset | None  # the runs that chose; None if there was nothing to choose
    evaluation: xr.Dataset
    at_limit: Sequence[str] = ()  # the fields whose chosen value ends their range

    @property
    def selection_runs(self) -> int:
        return 0 if self.selection is None else self.selection["failed"].size

    @property
    def edges(self) -> list[str]:
        return [name for name in on_edge(self.grid, self.chosen) if name not in self.at_limit]


class MeasureView(NamedTuple):
    """One measure of all agents on one problem: a table's column, or a figure's panel."""

    title: str
    measure: str | None  # as the caller named it
    place: int  # among the problem's measures
    entries: list[Entry]
    curves: list[Curve]
    unit: str | None = None  # of the measure

    @property
    def solvable(self) -> bool:
        """Whether it has episodes to solve. A model without V* has them too, as NaN."""
        name, episodic = self.curves[0].measure.name, self.curves[0].time_unit == "episode"
        return episodic and (
            name == "regret" or (name, self.measure) == ("cumulative_reward", None)
        )


def varied(grid: Grid) -> list[str]:
    """Return the fields with several values that can be put in order, unlike lists by step."""
    return [name for name, values in grid.items() if len(values) > 1 and np.ndim(values) == 1]


def on_edge(grid: Grid, point: Mapping[str, Any]) -> list[str]:
    """Return the fields whose value is the least or the greatest of several that were tried."""
    ends = [name for name in varied(grid) if point[name] in (min(grid[name]), max(grid[name]))]
    return [name for name in ends if np.isfinite(point[name])]  # nothing lies beyond infinity


def choose(
    grid: Grid,
    selection: xr.Dataset | None,
    measure: str | None = None,
    maximize: bool | None = None,
) -> dict[str, Any]:
    """Return the grid point with the fewest failed runs, and among those the best mean."""
    if selection is None:
        return {name: values[0] for name, values in grid.items()}
    ranked = []
    positions = np.ndindex(*map(len, grid.values()))
    found = scalar_curves(selection.transpose(*grid, ...), measure, maximize)
    for position, curve in zip(positions, found, strict=True):
        point = {name: grid[name][i] for name, i in zip(grid, position, strict=True)}
        finals = curve.measure.sign * curve.finals()
        # With equal failures, sums rank as means do. A tie is no reason to go to the edge.
        merit = np.isnan(finals).sum(), np.nansum(finals), len(on_edge(grid, point))
        ranked.append((merit, point))
    return min(ranked, key=lambda pair: pair[0])[1]


def at_choice(result: xr.Dataset) -> xr.Dataset:
    """Drop the parameters that an agent chose, such as its features: the problem is the same."""
    if not (names := parameters_of(result)):
        return result
    result = result.isel(dict.fromkeys(names, 0), drop=True)
    result.attrs = {"versions": result.attrs["versions"]}
    return result


def relabelled(result: xr.Dataset, instances: list[int] | None) -> xr.Dataset:
    """Number a sweep's instances as they were in the whole family."""
    return result if instances is None else result.assign_coords(instance=instances)
