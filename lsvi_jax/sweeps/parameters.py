"""The part of a sweep's grid that goes to the problem, when `env` is a function."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import real_array
from lsvi_jax.models.parametric import Make, made_at, names_taken, require_callable_with
from lsvi_jax.results.config import vars_of


def parameter_axis(name: str, given: Any) -> np.ndarray:
    """Return a parameter's values. Unlike an agent's, whole numbers and text stay what they are."""
    values = given if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    listed = values if isinstance(values, list) else [values]
    texts = {isinstance(x, str) for x in listed}
    if len(texts) != 1:
        raise ValueError(f"{name} must be a non-empty list of distinct numbers or strings")
    if texts == {False} and not all(isinstance(x, bool | np.bool_) for x in listed):
        real_array(f"the grid of {name}", listed, infinite=True)
    axis = np.array(listed)
    if axis.ndim == 1 and len(np.unique(axis)) < len(axis):
        raise ValueError(f"{name} must be a non-empty list of distinct numbers or strings")
    return axis


def problem_axes(env: Any, grid: Mapping[str, Any], agents: Iterable[Any]) -> dict[str, np.ndarray]:
    """Return the axes of `grid` that `env` takes."""
    if not callable(env):
        return {}
    fields = {name for agent in agents if isinstance(agent, Algorithm) for name in vars_of(agent)}
    names = names_taken(env, grid, fields)
    for name in fields.intersection(names):
        raise ValueError(
            f"both env and an agent take {name!r}. Rename env's, to say which is meant"
        )
    if "seed" in names:
        raise ValueError(
            "a result has its own 'seed'. For several instances, let env return a list"
        )
    require_callable_with(env, names, "Give its parameters' values in grid")
    return {name: parameter_axis(name, grid[name]) for name in names}


def points_of(axes: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """Return every combination of values, with the last parameter varying fastest."""
    rows = (axis.tolist() if axis.ndim == 1 else list(axis) for axis in axes.values())
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*rows)]


def made_over(make: Make, axes: Mapping[str, np.ndarray]) -> list[Any]:
    return made_at(make, points_of(axes))
