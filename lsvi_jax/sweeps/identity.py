"""What tells one experiment from another."""

import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Mapping
from typing import Any

import numpy as np

from lsvi_jax.agents.base import Agent
from lsvi_jax.results.config import vars_of


def describe_agent(agent: Agent, grid: Mapping[str, Any]) -> dict[str, Any]:
    fields = {k: np.asarray(v).tolist() for k, v in vars_of(agent).items() if k not in grid}
    return {"type": type(agent).__name__, **fields}


def fields_at_defaults(agent: Any) -> list[str]:
    simple = [f for f in dataclasses.fields(agent) if isinstance(f.default, float | int | str)]
    return [f.name for f in simple if np.array_equal(getattr(agent, f.name), f.default)]


@functools.cache
def library_versions() -> dict[str, str]:
    names = ("lsvi-jax", "jax", "jaxlib", "numpy", "xarray")
    return {"python": platform.python_version()} | {n: importlib.metadata.version(n) for n in names}


def describe_model(model: Any) -> dict[str, Any]:
    return model._identity
