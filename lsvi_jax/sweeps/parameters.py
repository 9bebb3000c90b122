"""The part of a sweep's grid that goes to the problem, when `env` is a function or has fields."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import real_array
from lsvi_jax.models.parametric import Make, made_at, names_taken, require_callable_with
from lsvi_jax.results.config import vars_of
from lsvi_jax.runs.interaction import Interaction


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


def fields_of(env: Any) -> list[str]:
    """Return the fields that can be set on an interaction, or on a list of them."""
    first = env[0] if isinstance(env, Sequence) and len(env) else env
    fields = dataclasses.fields(first) if isinstance(first, Interaction) else ()
    return [field.name for field in fields if field.init]


def as_function(env: Any) -> Make:
    """Return what makes `env` from its parameters. An interaction's are its fields."""
    return env if callable(env) else functools.partial(_replaced, env)


def _replaced(env: Any, /, **fields: Any) -> Any:
    if not fields:
        return env
    return (
        env.replace(**fields)
        if isinstance(env, Interaction)
        else [x.replace(**fields) for x in env]
    )


def problem_axes(env: Any, grid: Mapping[str, Any], agents: Iterable[Any]) -> dict[str, np.ndarray]:
    """Return the axes of `grid` that `env` takes."""
    fields = {name for agent in agents if isinstance(agent, Algorithm) for name in vars_of(agent)}
    names = (
        names_taken(env, grid, fields) if callable(env) else [*filter(fields_of(env).count, grid)]
    )
    for name in fields.intersection(names):
        raise ValueError(
            f"both env and an agent take {name!r}. Rename env's, to say which is meant"
        )
    if "seed" in names:
        raise ValueError(
            "a result has its own 'seed'. For several instances, let env return a list"
        )
    if callable(env):
        require_callable_with(env, names, "Give its parameters' values in grid")
    return {name: parameter_axis(name, grid[name]) for name in names}


def points_of(axes: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """Return every combination of values, with the last parameter varying fastest."""
    rows = (axis.tolist() if axis.ndim == 1 else list(axis) for axis in axes.values())
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*rows)]


def made_over(make: Make, axes: Mapping[str, np.ndarray]) -> list[Any]:
    return made_at(make, points_of(axes))
