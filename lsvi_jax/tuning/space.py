"""What is tuned, in which coordinates, and between which bounds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lsvi_jax.agents.lsvi import Agent
from lsvi_jax.blocks.fields import Range, continuous_fields, traced_fields
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import real_array
from lsvi_jax.tuning import variables
from lsvi_jax.tuning.estimator import Spread, Values
from lsvi_jax.tuning.modes import Modes

Bounds = dict[str, tuple[float, float]]
_LEAST, _MOST = 1e-6, 1e6  # the default bounds of a positive value
_HISTORY = ("value", "runs", "iteration", "step")


class Axis(NamedTuple):
    """One tuned field or parameter."""

    start: np.ndarray
    spread: Spread
    bounds: tuple[float, float]

    @property
    def unit(self) -> float:
        """The optimiser's unit. An additive value has no natural one, so it follows σ."""
        return self.spread.width / variables.DEFAULT_SMOOTHING if self.spread.additive else 1.0

    def coordinates(self, value: np.ndarray) -> np.ndarray:
        entries = value / self.unit if self.spread.additive else np.log(value)
        return entries if self.spread.modes is None else self.spread.modes.coordinates(entries)

    def stepped(self, value: np.ndarray, update: np.ndarray) -> np.ndarray:
        return self.spread._replace(limits=self.bounds).moved(value, update * self.unit)

    def entry_slopes(self, slopes: np.ndarray) -> np.ndarray:
        return slopes if self.spread.modes is None else self.spread.modes.entry_slopes(slopes)


Space = dict[str, Axis]


def space_of(
    agent: Algorithm,
    parameters: Values,
    *,
    fields: Any,
    bounds: Any,
    smoothing: Any,
    additive: Any,
    modes: bool,
    units: Mapping[str, float],
    least_ridge: float,
) -> Space:
    """Return the fields to tune, in the agent's order, and then the problem's parameters.

    The default bounds of a field are multiples of its entry in `units`, if it has one.
    """
    starts = {name: getattr(agent, name) for name in _names(agent, parameters, fields)} | parameters
    if not isinstance(bounds := {} if bounds is None else bounds, Mapping):
        raise TypeError(f"bounds must map fields to (low, high), not {bounds!r:.60}")
    for name in bounds:
        if name not in starts:
            raise ValueError(
                f"bounds names {name!r}, but the fields being tuned are {', '.join(starts)}"
            )
    pairs = {name: real_array(f"the bounds of {name}", pair) for name, pair in bounds.items()}
    additive, ranges = variables.additive_names(additive, agent, list(starts)), {}
    for name, start in starts.items():
        valid = ranges[name] = variables.range_of(agent, name)
        if variables.may_be_negative(valid) and start is not None:
            additive += [name] * bool((np.append(start, pairs.get(name, [])) <= 0).any())
        _check_start(name, start, name in additive)
    widths, space = variables.widths(smoothing, list(starts), additive), {}
    for name, start in starts.items():
        if name not in widths:
            raise ValueError(f"tuning {name} needs a positive smoothing for it")
        start, added = np.asarray(start), name in additive
        valid = ranges[name]
        if name == "ridge" and least_ridge:  # so that no run fails for a loss of accuracy
            valid = valid._replace(limits=(least_ridge, np.inf))
        interval = _interval(name, start, valid, added, pairs.get(name), units.get(name, 1))
        # Only the user knows which values of a parameter make a model.
        limits = interval if name in parameters else variables.limits(valid)
        basis = Modes(start.shape) if modes and start.size > 1 and not added else None
        space[name] = Axis(start, Spread(widths[name], added, limits, basis), interval)
    return space


def _names(agent: Algorithm, parameters: Values, fields: Any) -> list[str]:
    tunable = continuous_fields(agent)
    if fields is None:
        # The options that all least-squares agents share are the experimenter's choices.
        shared = traced_fields(Agent) if isinstance(agent, Agent) else ()
        fields = [k for k, x in variables.hyperparameters(agent).items() if np.size(x)]
        fields = [name for name in fields if name not in shared]
    names = [name for name in variables.listed("fields", fields) if name not in parameters]
    if not names and not parameters:
        choice = f"choose from {', '.join(tunable)}" if tunable else "the agent has none to tune"
        raise ValueError(f"fields is empty; {choice}")
    for name in names:
        if name not in tunable:
            raise ValueError(
                f"{name!r} cannot be tuned: the tunable fields of {type(agent).__name__} are "
                f"{', '.join(tunable)}"
            )
    return [name for name in tunable if name in names]


def _check_start(name: str, value: Any, additive: bool) -> None:
    if name in _HISTORY:
        raise ValueError(f"a tuning's history has its own {name!r}. Rename it to tune it")
    if value is None or not np.size(value) or not np.isfinite(value).all():
        raise ValueError(
            f"{name} cannot be tuned from {value}. Start it at a finite value, or list only the "
            "other fields"
        )
    if not additive and not np.all(value > 0):
        raise ValueError(
            f"{name} cannot be tuned from {value}, since tuning moves its logarithm. Start it at a "
            f"positive value, pass additive=[{name!r}], or list only the other fields"
        )


def _interval(
    name: str, start: np.ndarray, valid: Range, additive: bool, pair: np.ndarray | None, unit: float
) -> tuple[float, float]:
    if pair is None:
        low, high = np.clip(
            unit * np.array([-_MOST if additive else _LEAST, _MOST]), *variables.limits(valid)
        )
        return float(min(low, start.min())), float(max(high, start.max()))
    if pair.shape != (2,) or not (-np.inf if additive else 0) < pair[0] < pair[1]:
        raise ValueError(
            f"the bounds of {name} must be (low, high) with {'0 < ' * (not additive)}low < high, "
            f"not {pair.tolist()}"
        )
    if not valid.holds(pair).all():
        raise ValueError(f"the bounds of {name} must be {valid.words}, not {pair.tolist()}")
    low, high = pair.tolist()
    if start.min() < low or start.max() > high:
        raise ValueError(
            f"{name} starts at {start}, outside its bounds ({low:g}, {high:g}). Change one of them"
        )
    return low, high
