"""What `tune` returns: how it is made, read back from its directory, printed and drawn."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

import lsvi_jax
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import whole_number
from lsvi_jax.results.config import Config
from lsvi_jax.results.curves import is_maximized, value_text
from lsvi_jax.results.directory import DESCENT, IncompleteSweepError, load
from lsvi_jax.results.statistics import Interval, mean_interval
from lsvi_jax.results.styles import literal, new_figure, spans_a_decade
from lsvi_jax.tuning.batches import Evaluator, joined
from lsvi_jax.tuning.estimator import Values
from lsvi_jax.tuning.instances import Parameters, as_typed
from lsvi_jax.tuning.journal import read_journal, unflat
from lsvi_jax.tuning.space import Bounds

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LISTED = 50  # entries of an array in the summary
_MARGIN = 3.0  # the factor by which a landscape reaches past the path
_BATCHES = "each batch of perturbed runs"
A = TypeVar("A", bound=Algorithm, covariant=True)


class Objective(NamedTuple):
    variable: str  # of a sweep's result
    label: str
    maximize: bool

    @classmethod
    def of(cls, measure: str | None, maximize: bool | None, regret: str | None) -> Objective:
        """`regret` is what that is called on the problem, or None if it is unknown."""
        if not isinstance(measure, str | None):
            raise TypeError(f"measure must be the name of one variable, not {measure!r:.60}")
        variable = measure or ("regret" if regret else "cumulative_reward")
        if variable == "regret" and regret is None:
            raise ValueError("regret needs the simulator's optimal_value")
        label = {"regret": regret, "cumulative_reward": "reward"}.get(variable) or variable
        return cls(variable, label, is_maximized(variable, maximize))

    @property
    def sign(self) -> int:
        """What turns the measure into a loss."""
        return -1 if self.maximize else 1


class Iteration(NamedTuple):
    point: Values
    value: float  # of the smoothed measure
    slopes: Values


def history_of(path: list[Iteration], last: Values, batch: int, horizon: int | None) -> xr.Dataset:
    """The last row is the result, where no runs were spent."""
    unknown = {name: np.full_like(value, np.nan) for name, value in last.items()}
    points, levels, slopes = zip(*path, (last, np.nan, unknown), strict=True)
    variables: dict[str, Any] = {"value": ("iteration", list(levels))}
    for name, value in last.items():
        own = [f"{name}_axis_{i}" for i in range(value.ndim)]
        dims = ("iteration", *(["step"] if value.shape == (horizon,) else own))
        variables[name] = dims, np.stack([point[name] for point in points])
        variables[f"{name}_slope"] = dims, np.stack([slope[name] for slope in slopes])
    iteration = np.arange(len(points))
    return xr.Dataset(variables, {"iteration": iteration, "runs": ("iteration", iteration * batch)})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuning(Generic[A]):
    """The tuned agent, the way there, and how much better it is. Print it for a summary.

    Attributes:
        agent, initial: the agent as tuned, and as given. `load` cannot make a class of yours, and
            gives its fields.
        history: over `iteration`: each field, its `<field>_slope`, `value` and `runs`.
        before, after: (mean, low, high) of the measure on fresh seeds, without smoothing.
        change: the same for after − before, paired.
        measure: "regret", "estimated regret", "reward", or the name of another.
        maximize: whether more of it is better.
        level: the confidence of the intervals.
        runs: how many of the budget were spent.
        bounds: the least and the greatest value allowed for each tuned name.
        evaluation: the sweep that judged the start and the path's end.
        held_out: the instances in that sweep that tuning never saw.
        parameters: the problem's, as tuned.
        additive: the names whose values were moved, and not their logarithms.
        rejected: None, or (mean, low, high) at the path's end if that was clearly worse than the
            start. The result is then the start.
    """

    agent: A
    initial: A
    history: xr.Dataset
    before: Interval[float]
    after: Interval[float]
    change: Interval[float]
    measure: str
    maximize: bool
    level: float
    runs: int
    bounds: Bounds
    evaluation: xr.Dataset
    held_out: int
    parameters: Parameters
    additive: tuple[str, ...]
    rejected: Interval[float] | None
    _evaluator: Evaluator | None = None

    @property
    def _scalars(self) -> list[str]:
        return [name for name in self.bounds if self.history[name].ndim == 1]

    def landscape(
        self, fields: Sequence[str] | None = None, *, points: int = 8, seeds: int = 2
    ) -> xr.DataArray:
        """Sweep one or two tuned fields around the path, with the others at their tuned values.

        Args:
            fields: their names; by default the first two that are single numbers.
            points: the values to try for each. Two fields cost points² × seeds runs.
            seeds: the runs at each point; in a family, that many instances.
        """
        if self._evaluator is None:
            raise ValueError(
                "a loaded tuning does not have its problem. Call tune again with the same "
                "arguments, which repeats no run"
            )
        scalars = self._scalars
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
        means = self._evaluator.over(grid, self.agent, self.parameters, seeds).rename(self.measure)
        return means.assign_coords({k: x for k, x in held.items() if k not in grid})

    def plot(self, landscape: xr.DataArray | None = None, figure: Figure | None = None) -> Figure:
        """Plot the progress, and the path over a landscape.

        Args:
            landscape: a result of that method; by default one is swept now.
            figure: an empty matplotlib figure to draw in; by default a new one.
        """
        if landscape is None:
            landscape = self.landscape() if self._evaluator and self._scalars else None
        elif not (
            isinstance(landscape, xr.DataArray)
            and landscape.ndim in (1, 2)
            and set(landscape.dims) <= set(self.bounds)
        ):
            raise ValueError("landscape must be a DataArray over one or two of the tuned fields")
        arrays = [name for name in self.bounds if name not in self._scalars]
        panels = 1 + (landscape is not None) + len(arrays)
        figure = figure or new_figure(layout="constrained")
        figure.set_size_inches(5.2 * panels, 4)
        axes = iter(figure.subplots(1, panels, squeeze=False)[0])
        _progress(next(axes), self)
        if landscape is not None:
            (_curve if landscape.ndim == 1 else _map)(ax := next(axes), self, landscape)
            ax.set_title(_held(self, landscape), size="small")
        for name, ax in zip(arrays, axes, strict=True):
            _entries(ax, self, name)
        return figure

    def __repr__(self) -> str:
        aim = "maximise " if self.maximize else "lower "
        aim += self.measure.removeprefix("estimated ")
        aim += ", as V* is unknown" * (self.measure == "reward" and "regret" not in self.evaluation)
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
        time, unit = ("steps", "steps") if "steps" in self.evaluation else ("episode", "episodes")
        lines.append(
            f"Mean {self.measure} after {int(self.evaluation[time].max()):,} {unit}, "
            f"{where}, {100 * self.level:g}% intervals"
        )
        for name in ("before", "after", "change"):
            mean, low, high = getattr(self, name)
            lines.append(f"  {name + ':':8}{mean:.5g}  [{low:.5g}, {high:.5g}]")
        if self.rejected:
            lines.append(
                f"The path ended clearly worse, at {self.rejected.mean:.5g}: the start is kept"
            )
        return "\n".join(lines)


def _numbers(value: float | np.ndarray) -> str:
    if np.size(value) > _LISTED:
        return f"{np.size(value)} values from {np.min(value):.3g} to {np.max(value):.3g}"
    text = " ".join(f"{x:.3g}" for x in np.ravel(value))
    return f"[{text}]" if np.ndim(value) else text


def concluded(
    initial: A,
    tuned: A,
    parameters: Iterable[str],
    history: xr.Dataset,
    judged: xr.Dataset,
    goal: Objective,
    settings: dict[str, Any],
    level: float,
) -> Tuning[A]:
    """Return a tuning's result, which is its start if the path's end is clearly worse."""
    finals, axes = judged[goal.variable].isel(episode=-1), settings["tuned"]
    # Runs on one instance are not independent evidence about the family.
    samples = finals.mean("seed", skipna=False) if settings["held_out"] > 1 else finals
    old, new = samples.values.reshape(2, -1)
    before, after, change = (
        Interval(*map(float, mean_interval(x, level))) for x in (old, new, new - old)
    )
    rejected = None
    if change.high < 0 if goal.maximize else change.low > 0:
        tuned, rejected, after, change = initial, after, before, Interval(0.0, 0.0, 0.0)
        for name in axes:
            history[name][-1] = history[name][0].values
    return Tuning(
        agent=tuned,
        initial=initial,
        history=history,
        before=before,
        after=after,
        change=change,
        measure=goal.label,
        maximize=goal.maximize,
        level=level,
        runs=int(history["runs"][-1]),
        bounds={name: (float(x["bounds"][0]), float(x["bounds"][1])) for name, x in axes.items()},
        evaluation=judged,
        held_out=settings["held_out"],
        parameters=as_typed({name: history[name].values[-1] for name in parameters}),
        additive=tuple(name for name, x in axes.items() if x["additive"]),
        rejected=rejected,
    )


def load_tuning(directory: Path) -> Tuning:
    """Open what `tune(out=directory)` stored."""
    config, settings, arrays = read_journal(directory / DESCENT)
    folder = directory / "evaluation"
    starts = {name: np.array(x["start"], float) for name, x in settings["tuned"].items()}
    sides = [folder] if (folder / "sweep.json").exists() else [folder / "before", folder / "after"]
    if not all((side / "sweep.json").exists() for side in sides):
        raise IncompleteSweepError(
            f"the tuning in {directory} is incomplete. Run the same tuning again to finish it"
        )
    parts = list(map(load, sides))
    last = Config.from_json(parts[-1].attrs["config"], sides[-1])
    parameters = {name: last.grid[name][0] for name in last.problem_parameters}
    parts = [part.isel(dict.fromkeys(parameters, 0), drop=True) for part in parts]
    judged, fields = joined(parts) if parameters else parts[0], last.agents["after"]
    regret = None
    if "regret" in judged:
        regret = "estimated " * (judged["regret"].attrs.get("method") == "estimated") + "regret"
    goal = Objective.of(settings.get("measure"), settings.get("maximize"), regret)
    points, level = arrays["points"], float(arrays.get("level", 0.95))
    slopes = arrays.get("slopes", np.full_like(points, np.nan))  # format 2 has none
    path = [
        Iteration(unflat(point, starts), goal.sign * losses.mean(), unflat(slope, starts))
        for point, losses, slope in zip(points, arrays["losses"], slopes, strict=True)
    ]
    end = {k: np.array((fields | parameters)[k], float) for k in starts if "end" not in arrays}
    end = end or unflat(arrays["end"], starts)
    history = history_of(path, end, settings["batch"], config.models[0].get("horizon"))
    initial, tuned = _agent(config.agents[""]), _agent(fields)
    return concluded(initial, tuned, parameters, history, judged, goal, settings, level)


def _agent(description: dict[str, Any]) -> Any:
    """Make a built-in agent again. Of any other only the fields are known."""
    fields = {k: float(x) if x == "inf" else x for k, x in description.items() if k.isidentifier()}
    kind = getattr(lsvi_jax, str(fields.pop("type")), None)
    made = isinstance(kind, type) and not any(str(x).startswith("<") for x in fields.values())
    try:
        return (kind if made else SimpleNamespace)(**fields)  # pyright: ignore[reportOptionalCall]
    except TypeError:  # a class of the user's with a built-in one's name
        return SimpleNamespace(**fields)


def _held(tuning: Tuning, landscape: xr.DataArray) -> str:
    """Say where the landscape holds the other parameters, which the path does move."""
    names = [k for k in tuning.bounds if k in landscape.coords and k not in landscape.dims]
    held = [f"{name} = {value_text(landscape[name].item(), 3)}" for name in names]
    lines = textwrap.wrap(f"landscape at {', '.join(held)}", 60) if held else []
    return "\n".join(map(literal, lines))


def _spacing(tuning: Tuning, name: str) -> str:
    return "linear" if name in tuning.additive else "log"


def _entries(ax: Axes, tuning: Tuning, name: str) -> None:
    path = tuning.history[name]
    if path.ndim == 3:
        mesh = ax.pcolormesh(path.values[-1].T, norm=_spacing(tuning, name))
        ax.figure.colorbar(mesh, ax=ax, label=f"tuned {name}")
        ax.set(xlabel="first index", ylabel="second index")
        ax.locator_params(integer=True)
        return
    ax.plot(path.values[0].ravel(), "o--", label="start")
    ax.plot(path.values[-1].ravel(), "o-", label="tuned")
    ax.set(xlabel="step" if "step" in path.dims else "entry", ylabel=name)
    ax.set_yscale(_spacing(tuning, name))
    ax.locator_params(axis="x", integer=True)
    ax.legend(fontsize="small")


def _scale(values: ArrayLike) -> str:
    return "log" if spans_a_decade(values) else "linear"


def _progress(ax: Axes, tuning: Tuning) -> None:
    history = tuning.history
    ax.plot(history["runs"], history["value"], ".-", label=_BATCHES)
    mean, low, high = np.transpose([tuning.before, tuning.after])
    label = f"fresh seeds, {100 * tuning.level:g}% interval"
    ax.errorbar([0, tuning.runs], mean, (mean - low, high - mean), fmt="o", capsize=4, label=label)
    ax.set(xlabel="runs spent", ylabel=f"mean {tuning.measure}")
    ax.set_yscale(_scale([*history["value"].values, *mean]))
    ax.legend(fontsize="small")


def _map(ax: Axes, tuning: Tuning, landscape: xr.DataArray) -> None:
    y, x = map(str, landscape.dims)
    edges = [_cell_edges(landscape[name].values, name in tuning.additive) for name in (x, y)]
    mesh = ax.pcolormesh(*edges, landscape.values, norm=_scale(landscape.values))
    ax.figure.colorbar(mesh, ax=ax, label=f"mean {tuning.measure}")
    xs, ys = tuning.history[x].values, tuning.history[y].values
    ax.plot(xs, ys, ".-", color="tab:red", lw=1)
    ax.plot(xs[0], ys[0], "o", color="white", mec="black", ms=8, label="start")
    ax.plot(xs[-1], ys[-1], "*", color="white", mec="black", ms=14, label="tuned")
    ax.set(xlabel=x, ylabel=y, xscale=_spacing(tuning, x), yscale=_spacing(tuning, y))
    ax.legend(fontsize="small")


def _cell_edges(centres: np.ndarray, linear: bool) -> np.ndarray:
    wider = np.pad(centres if linear else np.log(centres), 1, mode="reflect", reflect_type="odd")
    edges = (wider[1:] + wider[:-1]) / 2
    return edges if linear else np.exp(edges)


def _curve(ax: Axes, tuning: Tuning, landscape: xr.DataArray) -> None:
    name, history = str(landscape.dims[0]), tuning.history
    ax.plot(landscape[name], landscape, color="grey", label="landscape")
    ax.plot(history[name], history["value"], ".-", color="tab:red", lw=1, label=_BATCHES)
    ax.plot(history[name][-1], tuning.after.mean, "*", color="black", ms=14, label="tuned")
    ax.set(xlabel=name, ylabel=f"mean {tuning.measure}", xscale=_spacing(tuning, name))
    ax.set_yscale(_scale([*landscape.values, *history["value"].values]))
    ax.legend(fontsize="small")
