"""Read a sweep's dataset as one curve for each setting, a block of runs at a time."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lsvi_jax.results.problems import Problem, problem_of

Results = xr.Dataset | Mapping[str, xr.Dataset]
_BLOCK_VALUES = 2**21


def value_text(value: Any, digits: int = 6) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def setting_text(name: str, value: Any) -> str:
    return str(value) if name in ("sweep", "env", "agent") else f"{name}={value_text(value)}"


class Curve(NamedTuple):
    """All the runs of one agent at one grid point."""

    setting: dict[str, Any]
    runs: xr.DataArray  # over some of (instance, seed), and episode
    problem: Problem

    @property
    def label(self) -> str:
        return ", ".join(setting_text(*pair) for pair in self.setting.items())

    @property
    def quantity(self) -> str:
        return self.runs.attrs.get("long_name", str(self.runs.name).replace("_", " "))

    @property
    def sign(self) -> int:
        """1 if less is better, as with regret, and −1 for a reward."""
        return 1 if self.runs.name == "regret" else -1

    @property
    def episodes(self) -> np.ndarray:
        return self.runs["episode"].values

    @property
    def unit(self) -> str:
        """What varies independently: runs of one instance share its luck."""
        return "instance" if self.runs.sizes.get("instance", 1) > 1 else "seed"

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (instance's position, [runs, episodes]), with failed runs NaN throughout."""
        seeds, step = self.runs.sizes.get("seed", 1), max(1, _BLOCK_VALUES // len(self.episodes))
        for instance in range(self.runs.sizes.get("instance", 1)):
            for first in range(0, seeds, step):
                chosen = {"instance": instance, "seed": slice(first, first + step)}
                block = self.runs.isel(chosen, missing_dims="ignore").transpose(..., "episode")
                values = np.array(block.values, np.float64, ndmin=2)
                values[np.isnan(values[:, -1])] = np.nan
                yield instance, values

    def samples(self) -> Iterator[np.ndarray]:
        """Yield independent curves as [samples, episodes], leaving out failed runs."""
        for _, blocks in itertools.groupby(self.blocks(), key=lambda pair: pair[0]):
            sound = (block[~np.isnan(block[:, -1])] for _, block in blocks)
            if self.unit == "seed":
                yield from (block for block in sound if len(block))
                continue
            parts = [(len(block), block.sum(axis=0)) for block in sound]
            if count := sum(n for n, _ in parts):
                yield np.sum([total for _, total in parts], axis=0, keepdims=True) / count

    def at(self, columns: np.ndarray) -> np.ndarray:
        """Return every run at some recorded episodes, as [instances, seeds, columns]."""
        values = np.concatenate([block[:, columns] for _, block in self.blocks()])
        return values.reshape(self.runs.sizes.get("instance", 1), -1, len(columns))

    def labelled(self, values: np.ndarray) -> xr.DataArray:
        """Name the axes of [instances, seeds], so that two curves' runs line up."""
        seeds = np.atleast_1d(self.runs.coords.get("seed", range(values.shape[1])))
        return xr.DataArray(values, [("instance", self.problem.instances), ("seed", seeds)])

    def finals(self) -> xr.DataArray:
        return self.labelled(self.at(np.array([-1]))[..., 0])


def measure(result: xr.Dataset) -> xr.DataArray:
    """Return regret or, where V* is unknown, the reward."""
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"expected the Dataset of a sweep, not a {type(result).__name__}")
    for name in ("regret", "cumulative_reward"):
        if name in result and "episode" in result[name].coords:
            runs = result[name]
            runs = runs if "episode" in runs.dims else runs.expand_dims("episode")
            return runs if (np.diff(runs["episode"]) > 0).all() else runs.sortby("episode")
    lacking = "the Dataset holds no curves: it needs `regret` or `cumulative_reward` by `episode`"
    raise ValueError(result.attrs.get("incomplete", lacking))


def settings_of(runs: xr.DataArray) -> list[str]:
    return [str(dim) for dim in runs.dims if dim not in ("instance", "seed", "episode")]


def curves(results: Results) -> list[Curve]:
    """Return the curves of one sweep, or of a mapping from names to sweeps."""
    if isinstance(results, Mapping) and not isinstance(results, xr.Dataset):
        if not results:
            raise ValueError("there are no sweeps to read")
        return [
            curve._replace(setting={"sweep": name, **curve.setting})
            for name, result in results.items()
            for curve in curves(result)
        ]
    runs = measure(results)
    dims, found = settings_of(runs), []
    for index in np.ndindex(*(runs.sizes[dim] for dim in dims)):
        position = dict(zip(dims, index, strict=True))
        setting = {dim: runs[dim][i].item() for dim, i in position.items()}
        found.append(Curve(setting, runs.isel(position), problem_of(results, position)))
    return found
