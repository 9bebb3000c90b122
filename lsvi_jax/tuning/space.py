"""Which fields are tuned, and between which bounds."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lsvi_jax.agents.base import Agent
from lsvi_jax.agents.fields import traced_fields
from lsvi_jax.checks import real_array
from lsvi_jax.tuning.smoothing import hyperparameters, limits

Bounds = dict[str, tuple[float, float]]
_DEFAULT_BOUNDS = 1e-6, 1e6


def bounds_of(agent: Agent, fields: Any, bounds: Any) -> Bounds:
    """Return the bounds of each field to tune, in the agent's order."""
    names = _names(agent, fields)
    if not isinstance(bounds, Mapping | None):
        raise TypeError(f"bounds must map fields to (low, high), not {bounds!r:.60}")
    bounds = bounds or {}
    for name in bounds:
        if name not in names:
            raise ValueError(
                f"bounds names {name!r}, but the fields being tuned are {', '.join(names)}"
            )
    return {name: _interval(agent, name, bounds.get(name)) for name in names}


def _names(agent: Agent, fields: Any) -> list[str]:
    tunable = traced_fields(agent)
    if fields is None:
        # The options that all agents share are the experimenter's choices.
        shared = traced_fields(Agent) if isinstance(agent, Agent) else ()
        fields = [name for name in hyperparameters(agent) if name not in shared]
    if not isinstance(fields, Iterable):
        raise TypeError(f"fields must be a sequence of names, not {fields!r:.60}")
    names = [fields] if isinstance(fields, str) else list(fields)
    if not names:
        raise ValueError(f"fields is empty; choose from {', '.join(tunable)}")
    for name in names:
        if name not in tunable:
            raise ValueError(
                f"{name!r} cannot be tuned: the tunable fields of {type(agent).__name__} are "
                f"{', '.join(tunable)}"
            )
        value = getattr(agent, name)
        if value is None or not np.all((value > 0) & (value < np.inf)):
            raise ValueError(
                f"{name} cannot be tuned from {value}, since tuning moves its logarithm. Start it "
                "at a positive, finite value, or list only the other fields"
            )
    return [name for name in tunable if name in names]


def _interval(agent: Agent, name: str, given: Any) -> tuple[float, float]:
    start, (least, most) = np.asarray(getattr(agent, name)), limits(agent, name)
    if given is None:
        low, high = np.clip(_DEFAULT_BOUNDS, least, most)
        return float(min(low, start.min())), float(max(high, start.max()))
    pair = real_array(f"the bounds of {name}", given)
    if pair.shape != (2,) or not 0 < pair[0] < pair[1]:
        raise ValueError(
            f"the bounds of {name} must be (low, high) with 0 < low < high, not {pair.tolist()}"
        )
    valid = traced_fields(agent)[name].valid
    if not valid.holds(pair).all():
        raise ValueError(f"the bounds of {name} must be {valid.words}, not {pair.tolist()}")
    low, high = pair.tolist()
    if start.min() < low or start.max() > high:
        raise ValueError(
            f"{name} starts at {start}, outside its bounds ({low:g}, {high:g}). Change one of them"
        )
    return low, high
