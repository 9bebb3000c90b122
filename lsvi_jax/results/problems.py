"""Tell whether two curves come from one problem, so that their runs may be paired."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lsvi_jax.results.config import Config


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


def problem_of(result: xr.Dataset, position: dict[str, int]) -> Problem:
    """Return the problem at one position along the dimensions of a result's settings."""
    family = "instance" in result.sizes or "instance" in result.coords
    instances = np.atleast_1d(result["instance"] if family else 0)

    def here(name: str) -> xr.DataArray:
        return result[name].isel(position, missing_dims="ignore")

    best = np.nan
    if "optimal_value" in result and set(here("optimal_value").dims) <= {"instance"}:
        best = here("optimal_value").values
    known = [name for name in parameters_of(result) if name in result.coords or name in position]
    return Problem(
        name=result.attrs.get("problem"),
        config=result.attrs.get("config") if "format_version" in result.attrs else None,
        parameters={name: here(name).item() for name in known},
        instances=instances.tolist(),
        optimal_values=np.broadcast_to(np.asarray(best, np.float64), instances.shape),
        # NetCDF returns a list of one number as that number.
        switch_episodes=np.atleast_1d(result.attrs.get("switch_episodes", [])).tolist(),
    )


@functools.lru_cache(maxsize=16)
def _same_models(first: str, second: str, instances: tuple[Any, ...] | None) -> bool:
    a, b = (Config.from_json(text, "a Dataset's attributes") for text in (first, second))
    # A user may have relabelled the instances; then the whole families must agree.
    if instances is not None and set(instances) <= set(range(min(len(a.models), len(b.models)))):
        a, b = (dataclasses.replace(c, models=[c.models[i] for i in instances]) for c in (a, b))
    # Only the models may differ. The older format says whether their code was recorded.
    ours = dataclasses.replace(
        a, family=True, format_version=min(a.format_version, b.format_version)
    )
    theirs = dataclasses.replace(ours, models=b.models)
    return not (theirs.differences(ours) or theirs.edits(ours))
