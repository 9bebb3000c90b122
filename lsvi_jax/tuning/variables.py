"""What can be smoothed: an agent's traced fields, and the parameters of the problem."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lsvi_jax.blocks import fields
from lsvi_jax.blocks.fields import Range, traced_fields
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import real_array, real_number
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.results.config import vars_of
from lsvi_jax.sweeps.parameters import fields_of

Smoothing = float | Mapping[str, float]
DEFAULT_SMOOTHING = 0.3
_WIDEST = 10  # for a logarithm


def hyperparameters(agent: Algorithm) -> dict[str, Any]:
    """Return the fields that are set and can be smoothed."""
    values = {name: getattr(agent, name) for name in fields.continuous_fields(agent)}
    return {name: value for name, value in values.items() if value is not None}


def checked_parameters(parameters: Any, env: Any, agent: Any) -> dict[str, Any]:
    """Return the problem's parameters as float64 arrays, or as the tracers that they are."""
    if not isinstance(agent, Algorithm):
        raise TypeError(
            f"agent must be an agent such as LSVIUCB(), or an instance of your own subclass of "
            f"lj.Algorithm, not {agent!r:.60}"
        )
    if not isinstance(parameters := {} if parameters is None else parameters, Mapping):
        raise TypeError(f"parameters must map names to numbers, not {parameters!r:.60}")
    for name in () if callable(env) else parameters.keys() - fields_of(env):
        raise TypeError(
            f"parameters= needs env to be a function that takes {name!r}, or an Interaction with "
            "that field"
        )
    for name in parameters.keys() & vars_of(agent).keys():
        raise ValueError(f"both env and the agent take {name!r}. Rename env's")
    return {k: x if is_traced(x) else real_array(k, x) for k, x in parameters.items()}


def range_of(agent: Algorithm, name: str) -> Range:
    """A name that is not the agent's is a parameter of the problem, which may be any number."""
    return traced_fields(agent).get(name, fields.Traced()).valid


def may_be_negative(valid: Range) -> bool:
    return bool(valid.holds(np.array(-1e-9)))


def limits(valid: Range) -> tuple[float, float]:
    return valid.limits or (-np.inf if may_be_negative(valid) else 0.0, np.inf)


def listed(what: str, given: Any) -> list[str]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{what} must be a sequence of names, not {given!r:.60}")
    return [given] if isinstance(given, str) else list(given)


def additive_names(given: Any, agent: Algorithm, names: list[str]) -> list[str]:
    for name in (chosen := listed("additive", given)):
        if name not in names:
            raise ValueError(f"additive names {name!r}, which is not one of {', '.join(names)}")
        if not (valid := range_of(agent, name)).holds(np.array(0.0)):
            raise ValueError(f"{name} must be {valid.words}, so it cannot be additive")
    return chosen


def widths(smoothing: Any, names: list[str], additive: Iterable[str]) -> dict[str, float]:
    """Return σ for each of the `names` that is smoothed."""
    given = smoothing if isinstance(smoothing, Mapping) else dict.fromkeys(names, smoothing)
    for name in given:
        if name not in names:
            raise ValueError(f"smoothing names {name!r}, which is not one of {', '.join(names)}")
    checked = {
        name: real_number("smoothing", width, 0, np.inf if name in additive else _WIDEST)
        for name, width in given.items()
    }
    return {name: width for name, width in checked.items() if width}
