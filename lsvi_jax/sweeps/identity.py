"""What tells one experiment from another: its fields as JSON values, and its traced code."""

import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Container, Iterable
from typing import Any

import jax
import numpy as np

from lsvi_jax import __version__
from lsvi_jax.blocks.protocol import Algorithm, Default
from lsvi_jax.models.prepare import is_model
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.digest import TRACER, array_digest, hashed
from lsvi_jax.primitives.pytrees import by_path, is_key
from lsvi_jax.results.config import vars_of
from lsvi_jax.runs.footprint import Footprint
from lsvi_jax.runs.interaction import models_in
from lsvi_jax.runs.loop import Episodes
from lsvi_jax.sweeps.problems import Problem, Problems
from lsvi_jax.task import Task

_LISTED = 10_000  # a larger array is described by its digest


def _written(value: Any, listed: int = _LISTED) -> Any:
    """Return a field's value for JSON. A function is only named: the trace covers what it does."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if not is_key(value) and value.size <= listed and value.dtype.kind in "biufU":
            return np.asarray(value).tolist()
        return f"<array {list(value.shape)} {array_digest(value)}>"
    if value is None or type(value) in (bool, int, float, str, Default):
        return value
    if is_model(value):
        return value._identity
    if type(value) in (tuple, list):
        return [_written(x, listed) for x in value]
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _written(x, listed) for key, x in sorted(value.items())}
    leaves = by_path(value, is_leaf=is_model)
    if leaves and "" not in leaves and all(map(_is_data, leaves.values())):
        return _written(leaves, listed)  # a pytree, such as a Trajectory
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _is_data(leaf: object) -> bool:
    return hasattr(leaf, "dtype") or is_model(leaf)


def field_values(agent: Algorithm) -> dict[str, Any]:
    return {name: _written(value) for name, value in vars_of(agent).items()}


def fields_at_defaults(agent: Algorithm) -> list[str]:
    fields, values = dataclasses.fields(agent), field_values(agent)
    defaults = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    defaults |= {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
    return [name for name, x in defaults.items() if values[name] == _written(x)]


def describe_agent(agent: object, grid: Container[str], listed: int = _LISTED) -> dict[str, Any]:
    """Describe an agent or an observer, without the fields that are on the grid."""
    fields = {
        "field type" if k == "type" else k: x for k, x in vars_of(agent).items() if k not in grid
    }
    return {"type": type(agent).__name__} | {k: _written(x, listed) for k, x in fields.items()}


def numbers_used(agent: Algorithm, task: Task | None) -> dict[str, Any]:
    """Return what the agent's defaults come to: a number, or else one for each problem."""

    def written(
        x: np.ndarray,
    ) -> float | list[float]:  # another machine may round the rewards differently
        distinct, places = np.unique(x, return_inverse=True)
        rounded = np.array([float(f"{one:.12g}") for one in distinct])
        return rounded[places if len(rounded) > 1 else 0].tolist()

    used = {} if task is None else vars_of(agent.in_units(task))
    return {name: written(used[name]) for name in agent._defaults if name in used}


def describe_model(problem: Problem) -> dict[str, Any]:
    model = problem.env if type(problem) is Episodes else problem
    if is_model(model):
        return model._identity
    # Every leaf becomes an array, since a number in a container is no part of the trace.
    arrays = jax.tree.map(lambda x: x if _is_data(x) else np.asarray(x), model, is_leaf=is_model)
    return describe_agent(arrays, (), listed=16)


def describe_code(
    traces: dict[str, list[Footprint]], problems: Problems, episodes: int
) -> dict[str, Any]:
    """Describe each agent's traced runs, one for each structure of problem."""
    # Two kinds of input follow from code: a family's constants, and what is derived for a task.
    simulators = [x for x in models_in(problems.members) if isinstance(x, Simulator)]
    constants = [array_digest(x) for model in simulators for x in model._parameters.values()]
    firsts = models_in([problems.one(alike[0], solved=False) for alike in problems.alike])
    scales = [float(x) for x in jax.tree.leaves([x.task for x in firsts]) if not np.ndim(x)]

    def digest(each: Iterable[str | None]) -> str:
        return hashed(*dict.fromkeys(each), *constants)

    def one(found: list[Footprint]) -> dict[str, Any]:
        names = dict.fromkeys(name for size in found for name in size.parts)
        return {
            "digest": digest(size.digest for size in found),
            "parts": {k: digest(size.parts.get(k) for size in found) for k in names},
            "opaque": any(size.opaque for size in found),
        }

    agents = {name: one(found) for name, found in traces.items()}
    return {"tracer": TRACER, "episodes": episodes, "scales": hashed(*scales), "agents": agents}


@functools.cache
def library_versions() -> dict[str, str]:
    others = {n: importlib.metadata.version(n) for n in ("jax", "jaxlib", "numpy", "xarray")}
    return {"python": platform.python_version(), "lsvi-jax": __version__} | others
