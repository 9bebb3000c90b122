"""The estimator behind `expected_regret` and `tune`: Gaussian smoothing, from pairs of runs.

For J(u) = E R(u + σε) with ε ~ N(0, I), Stein's identity gives ∂J/∂u_i = E[ε_i·(R⁺ − R⁻)] / 2σ,
where R^± is a run at u ± σε. Runs 2j and 2j + 1 are pair j. The coordinates u of a value θ are
log θ, or θ itself where it may be negative, or the cosine modes of log θ.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.fft
from jaxtyping import Array, Float

from lsvi_jax.checks import whole_number
from lsvi_jax.primitives.precision import is_traced

# Cosine modes: coordinates in which an array of scales moves mostly as a whole.
#
# With noise of its own on each of n scales, their common level is explored at only σ/√n, while each
# scale takes a random walk. So the constant mode has the amplitude 1, and mode j only 0.3/j.


_FIRST_AMPLITUDE = 0.3


@dataclasses.dataclass(frozen=True)
class Modes:
    """Entry i of n is Σ_j z_j · amplitude_j · cos(πj(i + ½)/n), along each axis of `shape`."""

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

    def entries(self, coordinates: np.ndarray) -> np.ndarray:
        return self._synthesis(coordinates * self._lengths)

    def coordinates(self, entries: np.ndarray) -> np.ndarray:
        return np.asarray(scipy.fft.dctn(entries, norm="ortho")) / self._lengths

    def entry_slopes(self, slopes: np.ndarray) -> np.ndarray:
        """Turn a gradient in the coordinates into the gradient in the entries."""
        return self._synthesis(slopes / self._lengths)


MAX_RUNS = 2**20
Values = dict[str, Any]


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

    width: Any  # σ
    additive: Any  # whether noise is added to the value, and not to its logarithm
    limits: tuple[float, float]  # perturbed values are clipped to these
    modes: Modes | None = None

    def moved(self, value: Any, offsets: Any) -> Any:
        """Return the value with `offsets` added to its coordinates, or a stack of such values."""
        xp = arrays_for(self, value, offsets)
        offsets = offsets if self.modes is None else self.modes.entries(offsets)
        with np.errstate(over="ignore", invalid="ignore"):
            moved = xp.where(self.additive, value + offsets, value * xp.exp(offsets))
        movable = xp.isfinite(value) & (self.additive | (value > 0))
        return xp.where(movable, xp.clip(moved, *self.limits), value)


def arrays_for(*trees: Any) -> Any:
    """Return NumPy where it will do, as it compiles nothing."""
    return jnp if is_traced(trees) else np


def paired_runs(name: str, value: Any) -> int:
    runs = whole_number(name, value, 2, MAX_RUNS)
    if runs % 2:
        raise ValueError(f"{name} must be even, since runs come in pairs, not {runs}")
    return runs


def estimate(
    point: Values,
    spreads: Mapping[str, Spread],
    noise: Values,
    losses_at: Callable[[Values], Any],
) -> RegretEstimate:
    """Estimate J at `point`, and its gradient in the coordinates u.

    `noise` has each pair's ε. `losses_at` gets the perturbed values of each run, and plays them.
    With nothing to perturb there are no pairs.
    """
    xp = arrays_for(point, spreads, noise)

    def perturbed(name: str) -> Any:
        offsets = spreads[name].width * noise[name]
        both = xp.stack([offsets, -offsets], axis=1).reshape(2 * len(offsets), *offsets.shape[1:])
        return spreads[name].moved(point[name], both)

    def slopes(name: str) -> Any:
        rises = (losses[::2] - losses[1::2]).reshape(-1, *(1,) * (noise[name].ndim - 1))
        return rises * noise[name] / (2 * spreads[name].width)

    def error(samples: Any) -> Any:
        alone = len(samples) < 2
        return samples[0] * np.nan if alone else samples.std(axis=0, ddof=1) / len(samples) ** 0.5

    losses = losses_at({name: perturbed(name) for name in spreads})
    levels = losses.reshape(-1, 2 if spreads else 1).mean(axis=1)
    samples = {name: slopes(name) for name in spreads}
    return RegretEstimate(
        levels.mean(),
        error(levels),
        {name: x.mean(axis=0) for name, x in samples.items()},
        {name: error(x) for name, x in samples.items()},
    )
