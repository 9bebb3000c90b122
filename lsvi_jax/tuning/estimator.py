"""The estimator behind `expected_regret` and `tune`: Gaussian smoothing, from pairs of runs.

For J(u) = E R(u + σε) with ε ~ N(0, I), Stein's identity gives ∂J/∂u_i = E[ε_i·(R⁺ − R⁻)] / 2σ,
where R^± is a run at u ± σε. Runs 2j and 2j + 1 are pair j. The coordinates u of a value θ are
log θ, or θ itself where it may be negative, or the cosine modes of log θ.
"""

import dataclasses
import functools
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.fft
from jaxtyping import Array, Float

from lsvi_jax.checks import whole_number
from lsvi_jax.primitives.precision import is_traced

MAX_RUNS = 2**20
_FIRST_AMPLITUDE = 0.3
Numbers = np.ndarray | Array  # NumPy's unless they are traced
Values = Mapping[str, Numbers]  # by the name of a field, or of a parameter of the problem


@dataclasses.dataclass(frozen=True)
class Modes:
    """Coordinates in which an array of scales moves mostly as a whole.

    Entry i of n is Σ_j z_j · amplitude_j · cos(πj(i + ½)/n), along each axis of `shape`. With noise
    of its own on each scale, their common level is explored at only σ/√n, while each takes a random
    walk. So the constant mode has the amplitude 1, and mode j only 0.3/j.
    """

    shape: tuple[int, ...]

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        """The Euclidean length of each mode."""
        along = [
            np.append(n**0.5, _FIRST_AMPLITUDE / np.arange(1, n) * (n / 2) ** 0.5)
            for n in self.shape
        ]
        return functools.reduce(np.multiply.outer, along)

    def _synthesis(self, weights: np.ndarray) -> np.ndarray:
        axes = range(-len(self.shape), 0)
        return np.asarray(scipy.fft.idctn(weights, axes=axes, norm="ortho"))

    def entries(self, coordinates: Numbers) -> np.ndarray:
        return self._synthesis(np.multiply(coordinates, self._lengths))

    def coordinates(self, entries: np.ndarray) -> np.ndarray:
        return np.asarray(scipy.fft.dctn(entries, norm="ortho")) / self._lengths

    def entry_slopes(self, slopes: Numbers) -> np.ndarray:
        """Turn a gradient in the coordinates into the gradient in the entries."""
        return self._synthesis(np.divide(slopes, self._lengths))


class RegretEstimate(NamedTuple):
    """Smoothed expected regret and its gradient, each with its standard error.

    Attributes:
        value, value_error: the estimate, and its standard error.
        gradient, gradient_error: the same for the derivative, under the name of each smoothed field
            or parameter.
    """

    value: Float[Array, ""]
    value_error: Float[Array, ""]
    gradient: dict[str, Array]
    gradient_error: dict[str, Array]


class Spread(NamedTuple):
    """How one field or parameter is perturbed."""

    width: float | Array  # σ
    additive: bool | np.bool_ | Array  # whether noise is added to the value, not to its logarithm
    limits: tuple[float, float]  # perturbed values are clipped to these
    modes: Modes | None = None

    def moved(self, value: Numbers, offsets: Numbers) -> np.ndarray:
        """Return the value with `offsets` added to its coordinates, or a stack of such values."""
        xp = arrays_for(self, value, offsets)
        offsets = offsets if self.modes is None else self.modes.entries(offsets)
        with np.errstate(over="ignore", invalid="ignore"):
            moved = xp.where(self.additive, value + offsets, value * xp.exp(offsets))
        movable = xp.isfinite(value) & (self.additive | (value > 0))
        return xp.where(movable, xp.clip(moved, *self.limits), value)


def arrays_for(*trees: object) -> ModuleType:
    """Return NumPy where it will do, as it compiles nothing."""
    return jnp if is_traced(trees) else np


def paired_runs(name: str, value: int) -> int:
    runs = whole_number(name, value, 2, MAX_RUNS)
    if runs % 2:
        raise ValueError(f"{name} must be even, since runs come in pairs, not {runs}")
    return runs


def perturbed(point: Values, spreads: Mapping[str, Spread], noise: Values) -> Values:
    """Return the values of each run around `point`, given each pair's ε."""
    xp, values = arrays_for(point, spreads, noise), {}
    for name, spread in spreads.items():
        offsets = spread.width * noise[name]
        both = xp.stack([offsets, -offsets], axis=1).reshape(2 * len(offsets), *offsets.shape[1:])
        values[name] = spread.moved(point[name], both)
    return values


def slopes_of(losses: Numbers, spreads: Mapping[str, Spread], noise: Values) -> Values:
    """Return each pair's estimate of the gradient of J in u, from the `perturbed` runs' losses."""

    def slopes(epsilon: Numbers, spread: Spread) -> Numbers:
        rises = (losses[::2] - losses[1::2]).reshape(-1, *(1,) * (epsilon.ndim - 1))
        return rises * epsilon / (2 * spread.width)

    return {name: slopes(noise[name], spread) for name, spread in spreads.items()}


def mean_and_error(samples: Numbers) -> tuple[Array, Array]:
    """Return the mean over the first axis and its standard error, which is NaN for one sample."""
    xp, count = arrays_for(samples), len(samples)
    spread = samples.std(axis=0, ddof=1) if count > 1 else samples[0] * np.nan
    return xp.mean(samples, axis=0), xp.divide(spread, count**0.5)
