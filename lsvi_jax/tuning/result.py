"""What `tune` returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from lsvi_jax.agents.base import Agent
from lsvi_jax.checks import whole_number
from lsvi_jax.results.statistics import Interval
from lsvi_jax.sweeps.request import Model
from lsvi_jax.sweeps.sweep import sweep
from lsvi_jax.tuning.plots import draw
from lsvi_jax.tuning.space import Bounds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARGIN = 3.0  # the factor by which a landscape reaches past the path


def finals(result: xr.Dataset) -> xr.DataArray:
    """Return each run's last regret or, where V* is unknown, its reward."""
    return result["regret" if "regret" in result else "cumulative_reward"].isel(episode=-1)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """The tuned agent, the way there, and how much better it is. Print it for a summary."""

    agent: Agent
    initial: Agent
    history: xr.Dataset  # over `iteration`: each field, its `<field>_slope`, `value` and `runs`
    before: Interval  # (mean, low, high) of `measure` on fresh seeds, without smoothing
    after: Interval
    change: Interval  # after − before, paired
    measure: str  # "regret", "estimated regret", or "reward", which is maximised
    level: float
    runs: int  # of the budget
    bounds: Bounds
    evaluation: xr.Dataset  # the sweep behind `before` and `after`
    held_out: int  # instances in that sweep that tuning never saw
    _judges: list[Model]

    def landscape(
        self, fields: Sequence[str] | None = None, *, points: int = 8, seeds: int = 2
    ) -> xr.DataArray:
        """Sweep one or two tuned fields around the path, with the others at their tuned values.

        Two fields cost points² × seeds runs; in a family the seeds are that many instances.
        """
        scalars = [name for name in self.bounds if self.history[name].ndim == 1]
        names = [fields] if isinstance(fields, str) else list(fields or scalars[:2])
        if not 1 <= len(names) <= 2 or not set(names) <= set(scalars):
            raise ValueError(
                f"a landscape needs one or two of the tuned scalar fields {scalars}, not {names}"
            )
        points, seeds = whole_number("points", points, 2, 1000), whole_number("seeds", seeds)
        grid = {}
        for name in names:
            path = self.history[name].values
            low, high = np.clip([path.min() / _MARGIN, path.max() * _MARGIN], *self.bounds[name])
            grid[name] = np.geomspace(low, high, points)
        models, episodes = self._judges[:seeds], int(self.evaluation["episode"][-1])
        result = sweep(
            models,
            self.agent,
            episodes=episodes,
            seeds=-(-seeds // len(models)),
            grid=grid,
            record_at=[episodes],
            progress=False,
        )
        return finals(result).mean(["instance", "seed"], skipna=False).rename(self.measure)

    def plot(self, landscape: xr.DataArray | None = None, figure: Figure | None = None) -> Figure:
        """Plot the progress, and the path over a `landscape`, which by default is swept now."""
        if landscape is None and any(self.history[name].ndim == 1 for name in self.bounds):
            landscape = self.landscape()
        return draw(self, landscape, figure)

    def __repr__(self) -> str:
        aim = "maximise reward, as V* is unknown" if self.measure == "reward" else "lower regret"
        lines = [f"Tuned {type(self.agent).__name__} with {self.runs:,} runs to {aim}"]
        for name, bounds in self.bounds.items():
            old, new = getattr(self.initial, name), getattr(self.agent, name)
            note = "  (at a bound)" if np.isin(new, bounds).any() else ""
            lines.append(f"  {name}: {_numbers(old)} -> {_numbers(new)}{note}")
        sizes = self.evaluation.sizes
        where = f"{sizes['seed']:,} fresh seed{'s' * (sizes['seed'] > 1)}"
        if self.held_out:
            where += f" on {self.held_out:,} fresh instance{'s' * (self.held_out > 1)}"
        elif "instance" in sizes:
            where += f" on the same {sizes['instance']:,} instances"
        lines.append(
            f"Mean {self.measure} after {int(self.evaluation['episode'][-1]):,} episodes, "
            f"{where}, {100 * self.level:g}% intervals"
        )
        for name in ("before", "after", "change"):
            mean, low, high = getattr(self, name)
            lines.append(f"  {name + ':':8}{mean:.5g}  [{low:.5g}, {high:.5g}]")
        return "\n".join(lines)


def _numbers(value: float | np.ndarray) -> str:
    text = " ".join(f"{x:.3g}" for x in np.ravel(value))
    return f"[{text}]" if np.ndim(value) else text
