"""What tells one experiment from another."""

import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lsvi_jax import __version__
from lsvi_jax.primitives.pytrees import by_path
from lsvi_jax.results.config import CODE, vars_of
from lsvi_jax.sweeps.fingerprint import digest, foreign_parts, members

_LISTED = 10_000  # a larger array is described by its digest


def _written(value: Any, unwritten: list[Any]) -> Any:
    """Return a field's value for JSON. What JSON cannot hold is named, and added to `unwritten`."""
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    if is_array and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        array = np.asarray(value)
        if array.size <= _LISTED and array.dtype.kind in "biufU":
            return array.tolist()
    if is_array:
        return f"<array {list(value.shape)} {digest(value)}>"
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, list):
        return [_written(x, unwritten) for x in value]
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _written(x, unwritten) for key, x in sorted(value.items())}
    if (arrays := by_path(value)) and all(isinstance(x, np.ndarray) for x in arrays.values()):
        return _written(arrays, unwritten)  # a traced field that is a pytree, such as a Trajectory
    unwritten.append(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def field_values(agent: Any) -> dict[str, Any]:
    return {name: _written(value, []) for name, value in vars_of(agent).items()}


def _defaults(agent: Any) -> dict[str, Any]:
    fields = dataclasses.fields(agent)
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    return made | {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}


def fields_at_defaults(agent: Any) -> list[str]:
    values = field_values(agent)
    return [name for name, x in _defaults(agent).items() if values[name] == _written(x, [])]


def _with_code(description: dict[str, Any], parts: dict[str, str]) -> dict[str, Any]:
    # Bytecode changes with Python's minor version.
    python = ".".join(platform.python_version_tuple()[:2])
    return description | ({CODE: {"python": python, "parts": parts}} if parts else {})


def describe_agent(agent: Any, grid: Container[str]) -> dict[str, Any]:
    fields, description = vars_of(agent), {"type": type(agent).__name__}
    parts = {name: digest(x) for name, x in members(type(agent)).items() if name not in fields}
    for name, value in fields.items():
        if name not in grid:
            unwritten = []
            description["field type" if name == "type" else name] = _written(value, unwritten)
            parts |= {name: digest(unwritten)} if unwritten else {}
    return _with_code(description, parts)


def describe_model(model: Any) -> dict[str, Any]:
    """Return a model's own identity and, for a simulator, digests of the user's functions."""
    identity, parts = model._identity, {}
    for name, value in (vars_of(model) if dataclasses.is_dataclass(model) else {}).items():
        if callable(value) and (found := sorted(map(digest, foreign_parts(value)))):
            parts[name] = digest(found)
    return _with_code(identity, parts)


@functools.cache
def library_versions() -> dict[str, str]:
    others = {n: importlib.metadata.version(n) for n in ("jax", "jaxlib", "numpy", "xarray")}
    return {"python": platform.python_version(), "lsvi-jax": __version__} | others
