"""What `tune` returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import whole_number
from lsvi_jax.results.statistics import Interval
from lsvi_jax.tuning.estimator import Values
from lsvi_jax.tuning.judges import Judges
from lsvi_jax.tuning.plots import draw
from lsvi_jax.tuning.space import Bounds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LISTED = 50  # entries of an array in the summary
_MARGIN = 3.0  # the factor by which a landscape reaches past the path


def history_of(
    rows: list[tuple[Values, float, Values]], last: Values, batch: int, horizon: int
) -> xr.Dataset:
    """The last row is the result, where no runs were spent."""
    unknown = {name: np.full_like(value, np.nan) for name, value in last.items()}
    points, levels, slopes = zip(*rows, (last, np.nan, unknown), strict=True)
    variables: dict[str, Any] = {"value": ("iteration", list(levels))}
    for name, value in last.items():
        own = [f"{name}_axis_{i}" for i in range(value.ndim)]
        dims = ("iteration", *(["step"] if value.shape == (horizon,) else own))
        variables[name] = dims, np.stack([point[name] for point in points])
        variables[f"{name}_slope"] = dims, np.stack([slope[name] for slope in slopes])
    iteration = np.arange(len(points))
    return xr.Dataset(variables, {"iteration": iteration, "runs": ("iteration", iteration * batch)})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """The tuned agent, the way there, and how much better it is. Print it for a summary."""

    agent: Any  # an Algorithm of the class that was given
    initial: Algorithm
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
    parameters: Values  # the problem's, as tuned
    additive: tuple[str, ...]  # the names whose values were moved, and not their logarithms
    _judges: Judges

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
            if name in self.additive:
                margin = max(np.ptp(path) / 2, 1.0)
                ends, spaced = [path.min() - margin, path.max() + margin], np.linspace
            else:
                ends, spaced = [path.min() / _MARGIN, path.max() * _MARGIN], np.geomspace
            low, high = np.clip(ends, *self.bounds[name])
            grid[name] = spaced(low, high, points)
        held = {k: self.history[k].values[-1] if k in scalars else "tuned" for k in self.bounds}
        means = self._judges.over(grid, self.agent, self.parameters, seeds).rename(self.measure)
        return means.assign_coords({k: x for k, x in held.items() if k not in grid})

    def plot(self, landscape: xr.DataArray | None = None, figure: Figure | None = None) -> Figure:
        """Plot the progress, and the path over a `landscape`, which by default is swept now."""
        if landscape is None and any(self.history[name].ndim == 1 for name in self.bounds):
            landscape = self.landscape()
        return draw(self, landscape, figure)

    def __repr__(self) -> str:
        aim = "maximise reward, as V* is unknown" if self.measure == "reward" else "lower regret"
        lines = [f"Tuned {type(self.agent).__name__} with {self.runs:,} runs to {aim}"]
        for name, bounds in self.bounds.items():
            old, new = self.history[name].values[[0, -1]]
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
    if np.size(value) > _LISTED:
        return f"{np.size(value)} values from {np.min(value):.3g} to {np.max(value):.3g}"
    text = " ".join(f"{x:.3g}" for x in np.ravel(value))
    return f"[{text}]" if np.ndim(value) else text
