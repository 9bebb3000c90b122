"""Read a sweep's Dataset as curves: which measure, at which setting, on which problem."""

import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lsvi_jax.results.config import Config

Results = xr.Dataset | Mapping[str, xr.Dataset]
Measures = str | Sequence[str] | None
Maximize = bool | Sequence[bool | None] | Mapping[str, bool] | None
BLOCK_VALUES = 2**21  # in memory at once, since a large Dataset stays on disk
_DEFAULTS = ("regret", "cumulative_reward")
_TOTALS = (*_DEFAULTS, "switches")  # for a variable without a `kind`


def is_maximized(measure: str, maximize: bool | None = None) -> bool:
    """Whether more is better: as the caller says, or else if the name ends in reward or return."""
    if maximize is None:
        return re.search(r"(^|[\W_])(reward|return)s?(\[.*\])?$", measure.lower()) is not None
    if not isinstance(maximize, bool | np.bool_):
        raise TypeError(f"maximize must be True or False, not {maximize!r:.60}")
    return bool(maximize)


class Measure(NamedTuple):
    """The quantity by which runs are judged."""

    name: str  # of a variable
    entry: tuple[int, ...]  # along the variable's own axes, as in "violation[0]"
    maximize: bool
    long_name: str
    total: bool  # summed over episodes, and not a level

    @property
    def sign(self) -> int:
        """The factor that makes less better."""
        return -1 if self.maximize else 1

    @property
    def label(self) -> str:
        """Its name in words, with the direction where a reader would assume the other."""
        if self.maximize == is_maximized(self.name):
            return self.long_name
        return f"{self.long_name} ({'higher' if self.maximize else 'lower'} is better)"


def measure_names(result: xr.Dataset) -> list[str]:
    """Return the variables that hold a number for each run and recorded episode."""
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"expected the Dataset of a sweep, not a {type(result).__name__}")
    names = [
        str(name)
        for name, x in result.items()
        if "episode" in x.coords and x.dtype.kind in "biuf"
        if name not in ("failed", "optimal_value")
    ]
    if not names:
        lacking = "the Dataset holds no curves: it needs a variable such as `regret` by `episode`"
        raise ValueError(result.attrs.get("incomplete", lacking))
    return names


def resolve_measure(
    result: xr.Dataset | Collection[str], measure: str | None = None, maximize: bool | None = None
) -> Measure:
    """Return what `measure=` and `maximize=` mean for a Dataset, or for the names one will have.

    The default is regret, or else the cumulative reward, or else the only measure there is.
    """
    names = measure_names(result) if isinstance(result, xr.Dataset) else list(result)
    if measure is None:
        measure, *others = [name for name in _DEFAULTS if name in names][:1] or names
        if others:
            raise ValueError(f"there is no regret, so pass measure= one of {', '.join(names)}")
    if not isinstance(measure, str):
        raise TypeError(f"measure must be one of {', '.join(names)}, not {measure!r:.60}")
    name, entry = measure, ()
    if measure not in names and (match := re.fullmatch(r"(.+)\[(\d+(?:, ?\d+)*)\]", measure)):
        name, entry = match[1], tuple(map(int, match[2].split(",")))
    if name not in names:
        raise ValueError(f"there is no measure {measure!r}; choose from {', '.join(names)}")
    attrs = result[name].attrs if isinstance(result, xr.Dataset) else {}
    return Measure(
        name,
        entry,
        maximize=is_maximized(name, maximize),
        long_name=attrs.get("long_name", name.replace("_", " ")) + measure[len(name) :],
        total=attrs.get("kind", "total" if name in _TOTALS else "level") == "total",
    )


def side_by_side(measure: Measures, maximize: Maximize) -> dict[str | None, bool | None]:
    """Return `maximize` for each of one or several measures."""
    names: list[Any] = list(measure) if isinstance(measure, list | tuple) else [measure]
    texts = measure is None or all(isinstance(name, str) for name in names)
    if not names or not texts or len(set(names)) < len(names):
        raise ValueError(f"measure must be a name or a list of distinct names, not {measure!r:.60}")
    if isinstance(maximize, Mapping):
        for name in maximize.keys() - set(names):
            raise ValueError(f"maximize names {name!r}, which measure= does not")
        maximize = [maximize.get(name) for name in names]
    given: list[Any] = list(maximize) if isinstance(maximize, list | tuple) else [maximize]
    if maximize is None:
        given *= len(names)
    if len(given) != len(names) or not all(isinstance(x, bool | np.bool_ | None) for x in given):
        raise ValueError(
            "maximize must be True or False for one measure, and for several a list with one for "
            f"each or a mapping from their names, not {maximize!r:.60}"
        )
    return {name: x if x is None else bool(x) for name, x in zip(names, given, strict=True)}


def shown_measures(
    results: Results, measure: Measures, maximize: Maximize
) -> dict[str | None, bool | None]:
    """Return `side_by_side`. With no regret or reward to show by default, show every measure."""
    if measure is None:
        names = measure_names(first := next(iter(_named_sweeps(results).values())))
        if len(names) > 1 and not set(names) & set(_DEFAULTS):
            measure = [name for name in names if not _own_axes(first, name)] or names
    return side_by_side(measure, maximize)


def parameters_of(result: xr.Dataset) -> list[str]:
    """Return the dimensions along which the problem itself changes."""
    names = str(result.attrs.get("problem_parameters", "")).split(",")
    return [name.strip() for name in names if name.strip()]


class Problem(NamedTuple):
    """What a Dataset says of the problem behind one of its curves."""

    name: str | None
    config: str | None  # a sweep's configuration, which identifies its models
    parameters: dict[str, Any]
    instances: list[Any]
    optimal_values: np.ndarray  # one for each instance; NaN where unknown
    switch_episodes: list[int]

    def matches(self, other: "Problem") -> bool:
        """Whether the two share an instance, and nothing known of both tells them apart."""
        shared, here, there = np.intersect1d(self.instances, other.instances, return_indices=True)
        if not shared.size or self.parameters != other.parameters:
            return False
        if self.name and other.name and self.name != other.name:
            return False
        a, b = self.optimal_values[here], other.optimal_values[there]
        if (np.abs(a - b) > 1e-5 * np.abs(a)).any():
            return False
        if self.config is None or other.config is None or self.config == other.config:
            return True
        instances = None if self.parameters else tuple(shared.tolist())
        return _same_models(self.config, other.config, instances)


def _problem_of(result: xr.Dataset, position: dict[str, int]) -> Problem:
    """Return the problem at one position along the dimensions of a result's settings."""
    family = "instance" in result.sizes or "instance" in result.coords
    instances = np.atleast_1d(result["instance"] if family else 0)

    def here(name: str) -> xr.DataArray:
        return result[name].isel(position, missing_dims="ignore")

    best = np.nan
    if "optimal_value" in result and set(here("optimal_value").dims) <= {"instance"}:
        best = here("optimal_value").values
    known = [name for name in parameters_of(result) if name in result.coords or name in position]
    config = result.attrs.get("config") if "format_version" in result.attrs else None
    if config and '"WarmStart"' in config:
        config, only_of_logs = _cold(config)
        known = [name for name in known if name not in only_of_logs]
    return Problem(
        name=result.attrs.get("problem"),
        config=config,
        parameters={name: here(name).item() for name in known},
        instances=instances.tolist(),
        optimal_values=np.broadcast_to(np.asarray(best, np.float64), instances.shape),
        # NetCDF returns a list of one number as that number.
        switch_episodes=np.atleast_1d(result.attrs.get("switch_episodes", [])).tolist(),
    )


@functools.lru_cache(maxsize=16)
def _cold(text: str) -> tuple[str, list[str]]:
    """Return a configuration without its logs, and the parameters that change nothing else.

    A log is the agent's head start, and no part of the problem.
    """
    config = Config.from_json(text, "a Dataset's attributes")
    models = np.array([x["env"] if x.get("type") == "WarmStart" else x for x in config.models])
    idle, names = [], config.problem_parameters
    if not config.stacked:
        models = models.reshape(tuple(config.model_sizes.values()))
        for axis, name in enumerate(config.model_sizes):
            if name in names and (models == (first := models.take([0], axis))).all():
                models, idle = first, [*idle, name]
    names = [name for name in names if name not in idle]
    cold = dataclasses.replace(config, models=models.ravel().tolist(), problem_parameters=names)
    return cold.to_json(), idle


@functools.lru_cache(maxsize=16)
def _same_models(first: str, second: str, instances: tuple[Any, ...] | None) -> bool:
    a, b = (Config.from_json(text, "a Dataset's attributes") for text in (first, second))
    # A user may have relabelled the instances; then the whole families must agree.
    listed = 0 if a.stacked or b.stacked else min(len(a.models), len(b.models))
    if instances is not None and set(instances) <= set(range(listed)):
        a, b = (dataclasses.replace(c, models=[c.models[i] for i in instances]) for c in (a, b))
    if a.models == b.models:
        return True
    ours = dataclasses.replace(a, family=True)  # only the models may differ
    constants = ([model.get("constants") for model in c.models] for c in (a, b))  # of simulators
    theirs = dataclasses.replace(ours, models=b.models)
    return not theirs.differences(ours) and operator.eq(*constants)


def value_text(value: object, digits: int = 6) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def counted(count: float, thing: str) -> str:
    return f"{count:,.0f} {thing}{'s' * int(count != 1)}"


def setting_text(name: str, value: object) -> str:
    return str(value) if name in ("sweep", "env", "agent") else f"{name}={value_text(value)}"


class Curve(NamedTuple):
    """One measure in all the runs of one agent at one grid point."""

    setting: dict[str, Any]
    runs: xr.DataArray  # over some of (instance, seed), and episode
    failed: np.ndarray  # [instances, seeds], as the Dataset flags them
    measure: Measure
    problem: Problem

    @property
    def label(self) -> str:
        return ", ".join(setting_text(*pair) for pair in self.setting.items())

    @property
    def episodes(self) -> np.ndarray:
        return self.runs["episode"].values

    @property
    def time_unit(self) -> str:
        """What the axis of time counts: "episode", "round", or "step" in an unbroken stream."""
        if "steps" in self.runs.coords and self.runs["steps"].dims == ("episode",):
            return "step"
        return self.runs["episode"].attrs.get("long_name", "episode")

    @property
    def times(self) -> np.ndarray:
        return self.runs["steps"].values if self.time_unit == "step" else self.episodes

    @property
    def duration(self) -> str:
        return counted(self.times[-1], self.time_unit)

    @property
    def sample_unit(self) -> str:
        """What varies independently: runs of one instance share its luck."""
        return "instance" if len(self.failed) > 1 else "seed"

    @property
    def sample_size(self) -> str:
        instances, seeds = self.failed.shape
        return f"{instances:,} instances of " * (instances > 1) + counted(seeds, "seed")

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield some instances and their [instances, seeds, episodes], in the order of the runs.

        A run that failed, or ends in no finite number, is NaN throughout.
        """
        (instances, seeds), most = self.failed.shape, max(1, BLOCK_VALUES // len(self.episodes))
        order, together = ("instance", "seed", "episode"), max(1, most // seeds)
        for i, j in itertools.product(range(0, instances, together), range(0, seeds, most)):
            rows, columns = slice(i, i + together), slice(j, j + most)
            block = self.runs.isel(instance=rows, seed=columns, missing_dims="ignore")
            values = block.transpose(*order, missing_dims="ignore").values.astype(np.float64)
            values = values.reshape(*self.failed[rows, columns].shape, -1)
            values[self.failed[rows, columns] | ~np.isfinite(values[..., -1])] = np.nan
            yield rows, values

    def samples(self) -> Iterator[np.ndarray]:
        """Yield independent curves as [samples, episodes], leaving out failed runs."""
        for _, blocks in itertools.groupby(self.blocks(), key=lambda pair: pair[0]):
            totals, counts = np.zeros(()), np.zeros(())
            for _, block in blocks:
                sound = ~np.isnan(block[..., -1:])
                if self.sample_unit == "instance":
                    totals, counts = totals + block.sum(1, where=sound), counts + sound.sum(1)
                elif sound.any():
                    yield block[sound[..., 0]]
            if counts.any():
                yield (totals / np.maximum(counts, 1))[counts[:, 0] > 0]

    def at(self, columns: np.ndarray) -> np.ndarray:
        """Return every run at some recorded episodes, as [instances, seeds, columns]."""
        parts = [block[..., columns].reshape(-1, len(columns)) for _, block in self.blocks()]
        return np.concatenate(parts).reshape(*self.failed.shape, -1)

    def finals(self) -> np.ndarray:
        return self.at(np.array([-1]))[..., 0]

    def labelled(self, values: np.ndarray) -> xr.DataArray:
        """Name the axes of [instances, seeds], so that two curves' runs line up."""
        seeds = np.atleast_1d(self.runs.coords.get("seed", range(values.shape[1])))
        return xr.DataArray(values, [("instance", self.problem.instances), ("seed", seeds)])


def _own_axes(result: xr.Dataset, name: str) -> list[str]:
    """Return the dimensions of a variable that tell no runs apart, as of several constraints."""
    of_runs = result["failed"].dims if "failed" in result else result[name].dims
    return [dim for dim in settings_of(result[name]) if dim not in of_runs]


def settings_of(runs: xr.DataArray) -> list[str]:
    return [str(dim) for dim in runs.dims if dim not in ("instance", "seed", "episode")]


def values_of(result: xr.Dataset, measure: Measure) -> xr.DataArray:
    """Return a measure's variable, with its episodes in order."""
    runs, axes = result[measure.name], _own_axes(result, measure.name)
    if measure.entry:
        shape = [runs.sizes[dim] for dim in axes]
        if len(measure.entry) != len(shape) or np.greater_equal(measure.entry, shape).any():
            raise ValueError(f"{measure.name} has shape {shape}, so no entry {[*measure.entry]}")
        runs = runs.isel(dict(zip(axes, measure.entry, strict=True)), drop=True)
    if "episode" not in runs.dims:
        names = [name for name in ("episode", "steps") if name in runs.coords]
        along = {name: ("episode", [runs[name].item()], runs[name].attrs) for name in names}
        runs = runs.expand_dims("episode").assign_coords(along)
    return runs if (np.diff(runs["episode"]) > 0).all() else runs.sortby("episode")


def _failed(result: xr.Dataset, runs: xr.DataArray, position: dict[str, int]) -> np.ndarray:
    sizes = {dim: runs.sizes.get(dim, 1) for dim in ("instance", "seed")}
    flags = result.variables.get("failed")
    if flags is None or flags.dtype != bool or not set(flags.dims) <= set(runs.dims) - {"episode"}:
        return np.zeros(tuple(sizes.values()), bool)
    return flags.isel(position, missing_dims="ignore").set_dims(sizes).values


def _named_sweeps(results: Results) -> Mapping[str | None, xr.Dataset]:
    if not isinstance(results, Mapping) or isinstance(results, xr.Dataset):
        return {None: results}
    if not results:
        raise ValueError("there are no sweeps to read")
    return dict(results.items())


def curves(
    results: Results, measure: str | None = None, maximize: bool | None = None
) -> list[Curve]:
    """Return the curves of one sweep, or of a mapping from names to sweeps."""
    found = []
    for name, result in _named_sweeps(results).items():
        measure_names(result)  # refuses what is no Dataset
        shown = resolve_measure(result, measure, maximize)
        runs, axes = values_of(result, shown), _own_axes(result, shown.name)
        dims = settings_of(runs)
        for index in np.ndindex(*(runs.sizes[dim] for dim in dims)):
            position = dict(zip(dims, index, strict=True))
            setting = {dim: runs[dim][i].item() for dim, i in position.items()}
            found.append(
                Curve(
                    ({} if name is None else {"sweep": name}) | setting,
                    runs.isel(position),
                    _failed(result, runs, position),
                    shown._replace(entry=shown.entry or tuple(position[dim] for dim in axes)),
                    _problem_of(result, position),
                )
            )
    return found


def scalar_curves(result: xr.Dataset, measure: str | None, maximize: bool | None) -> list[Curve]:
    """Return `curves` of a measure by which runs can be ranked: one number for each."""
    shown = resolve_measure(result, measure, maximize)
    if (axes := _own_axes(result, shown.name)) and not shown.entry:
        raise ValueError(
            f"{shown.name} holds several numbers for each run, and a ranking needs one. Name an "
            f'entry, as in measure="{shown.name}{[0] * len(axes)}"'
        )
    return curves(result, measure, maximize)


def either(words: Iterable[str]) -> str:
    """Join what several curves say, which is nearly always one thing."""
    return " or ".join(dict.fromkeys(words))


def failures_note(found: Iterable[Curve]) -> str:
    """Return a further line for a label, if some runs are left out."""
    failed = sum(np.isnan(curve.finals()).sum() for curve in found)
    return f"\nwithout {counted(failed, 'failed run')}" if failed else ""
