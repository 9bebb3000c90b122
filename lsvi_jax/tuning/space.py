"""What can be smoothed and tuned, in which coordinates, and between which bounds."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.agents.lsvi import Agent
from lsvi_jax.blocks.protocol import Algorithm, Range, TracedField, continuous_fields, traced_fields
from lsvi_jax.checks import real_array, real_number
from lsvi_jax.models.prepare import Model
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.results.config import vars_of
from lsvi_jax.sweeps.problems import Env, check_agent, fields_of
from lsvi_jax.sweeps.request import least_ridge
from lsvi_jax.tuning.estimator import Modes, Numbers, Spread, Values

Smoothing = float | Mapping[str, float]
Bounds = dict[str, tuple[float, float]]
DEFAULT_SMOOTHING = 0.3
_WIDEST = 10  # for a logarithm
_LEAST, _MOST = 1e-6, 1e6  # the default bounds of a positive value
_HISTORY = ("value", "runs", "iteration", "step")


def hyperparameters(agent: Algorithm) -> Values:
    """Return the fields that are set and can be smoothed."""
    values = {name: getattr(agent, name) for name in continuous_fields(agent)}
    return {name: value for name, value in values.items() if value is not None}


def checked_parameters(
    parameters: Mapping[str, ArrayLike] | None, env: Env, agent: Algorithm
) -> Values:
    """Return the problem's parameters as float64 arrays, or as the tracers that they are."""
    check_agent(agent, ())
    if not isinstance(parameters := {} if parameters is None else parameters, Mapping):
        raise TypeError(f"parameters must map names to numbers, not {parameters!r:.60}")
    for name in () if callable(env) else parameters.keys() - fields_of(env):
        raise TypeError(
            f"parameters= needs env to be a function that takes {name!r}, or an Interaction with "
            "that field"
        )
    for name in parameters.keys() & vars_of(agent).keys():
        raise ValueError(f"both env and the agent take {name!r}. Rename env's")
    return {
        k: cast(Numbers, x) if is_traced(x) else real_array(k, x) for k, x in parameters.items()
    }


def range_of(agent: Algorithm, name: str) -> Range:
    """A name that is not the agent's is a parameter of the problem, which may be any number."""
    return traced_fields(agent).get(name, TracedField()).valid


def may_be_negative(valid: Range) -> bool:
    return bool(valid.holds(np.array(-1e-9)))


def limits(valid: Range) -> tuple[float, float]:
    return valid.limits or (-np.inf if may_be_negative(valid) else 0.0, np.inf)


def listed(what: str, given: Iterable[str]) -> list[str]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{what} must be a sequence of names, not {given!r:.60}")
    return [given] if isinstance(given, str) else list(given)


def additive_names(given: Iterable[str], agent: Algorithm, names: list[str]) -> list[str]:
    for name in (chosen := listed("additive", given)):
        if name not in names:
            raise ValueError(f"additive names {name!r}, which is not one of {', '.join(names)}")
        if not (valid := range_of(agent, name)).holds(np.array(0.0)):
            raise ValueError(f"{name} must be {valid.words}, so it cannot be additive")
    return chosen


def widths(smoothing: Smoothing, names: list[str], additive: Iterable[str]) -> dict[str, float]:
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


class Axis(NamedTuple):
    """One tuned field or parameter."""

    start: np.ndarray
    spread: Spread
    bounds: tuple[float, float]

    @property
    def unit(self) -> float:
        """The optimiser's unit. An additive value has no natural one, so it follows σ."""
        return float(self.spread.width) / DEFAULT_SMOOTHING if self.spread.additive else 1.0

    def coordinates(self, value: np.ndarray) -> np.ndarray:
        entries = value / self.unit if self.spread.additive else np.log(value)
        return entries if self.spread.modes is None else self.spread.modes.coordinates(entries)

    def stepped(self, value: np.ndarray, update: np.ndarray) -> np.ndarray:
        return self.spread._replace(limits=self.bounds).moved(value, update * self.unit)

    def entry_slopes(self, slopes: Numbers) -> Numbers:
        return slopes if self.spread.modes is None else self.spread.modes.entry_slopes(slopes)


Space = dict[str, Axis]


def space_of(
    agent: Algorithm,
    parameters: Values,
    models: list[Model],
    units: Mapping[str, float],
    *,
    fields: list[str] | None,
    bounds: Mapping[str, tuple[float, float]] | None,
    smoothing: Smoothing,
    additive: Iterable[str],
    modes: bool,
) -> Space:
    """Return the fields to tune, in the agent's order, and then the problem's parameters.

    The default bounds of a field are multiples of its entry in `units`, if it has one.
    """
    starts = {name: getattr(agent, name) for name in _names(agent, parameters, fields)}
    starts |= parameters
    if not isinstance(bounds := {} if bounds is None else bounds, Mapping):
        raise TypeError(f"bounds must map fields to (low, high), not {bounds!r:.60}")
    for name in bounds:
        if name not in starts:
            raise ValueError(
                f"bounds names {name!r}, but the fields being tuned are {', '.join(starts)}"
            )
    pairs = {name: real_array(f"the bounds of {name}", pair) for name, pair in bounds.items()}
    additive, ranges = additive_names(additive, agent, list(starts)), {}
    for name, start in starts.items():
        valid = ranges[name] = range_of(agent, name)
        if may_be_negative(valid) and start is not None:
            additive += [name] * bool((np.append(start, pairs.get(name, [])) <= 0).any())
        _check_start(name, start, name in additive)
    floor = max(map(least_ridge, models), default=0) if isinstance(agent, Agent) else 0
    sigmas, space = widths(smoothing, list(starts), additive), {}
    for name, start in starts.items():
        if name not in sigmas:
            raise ValueError(f"tuning {name} needs a positive smoothing for it")
        start, added, valid = np.asarray(start), name in additive, ranges[name]
        if name == "ridge" and floor:  # so that no run fails for a loss of accuracy
            valid = valid._replace(limits=(floor, np.inf))
        interval = _interval(name, start, valid, added, pairs.get(name), units.get(name, 1))
        # Only the user knows which values of a parameter make a model.
        within = interval if name in parameters else limits(valid)
        basis = Modes(start.shape) if modes and start.size > 1 and not added else None
        space[name] = Axis(start, Spread(sigmas[name], added, within, basis), interval)
    return space


def _names(agent: Algorithm, parameters: Values, fields: list[str] | None) -> list[str]:
    tunable = continuous_fields(agent)
    if fields is None:
        # The options that all least-squares agents share are the experimenter's choices.
        shared = traced_fields(Agent) if isinstance(agent, Agent) else ()
        fields = [k for k, x in hyperparameters(agent).items() if np.size(x)]
        fields = [name for name in fields if name not in shared]
    names = [name for name in fields if name not in parameters]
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


def _check_start(name: str, value: Numbers | None, additive: bool) -> None:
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
            unit * np.array([-_MOST if additive else _LEAST, _MOST]), *limits(valid)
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
