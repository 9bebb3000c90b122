"""Gaussian smoothing in log space, estimated from antithetic pairs of runs.

For u = log θ and J(u) = E R(exp(u + σε)) with ε ~ N(0, I), Stein's identity gives
∂J/∂u_i = E[ε_i·(R⁺ − R⁻)] / 2σ_i, where R^± is a run at u ± σε. Runs 2j and 2j + 1 are pair j.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lsvi_jax.agents.base import Agent
from lsvi_jax.agents.fields import ABOVE_ONE, OPEN_PROBABILITY, PROBABILITY, traced_fields
from lsvi_jax.checks import real_number, whole_number
from lsvi_jax.primitives.precision import unshared

Smoothing = float | Mapping[str, float]
DEFAULT_SMOOTHING = 0.3
MAX_RUNS = 2**20
_LIMITS = {
    PROBABILITY: (0.0, 1.0),
    OPEN_PROBABILITY: (0.0, 1 - 1e-9),
    ABOVE_ONE: (1 + 1e-9, np.inf),
}


def paired_runs(name: str, value: Any) -> int:
    runs = whole_number(name, value, 2, MAX_RUNS)
    if runs % 2:
        raise ValueError(f"{name} must be even, since runs come in pairs, not {runs}")
    return runs


def hyperparameters(agent: Agent) -> dict[str, Any]:
    """Return the traced fields that are set."""
    values = {name: getattr(agent, name) for name in traced_fields(agent)}
    return {name: value for name, value in values.items() if value is not None}


def limits(agent: Agent, name: str) -> tuple[float, float]:
    """Return the positive values that a field accepts."""
    return _LIMITS.get(traced_fields(agent)[name].valid, (0.0, np.inf))


def widths(smoothing: Any, names: list[str]) -> dict[str, float]:
    """Return σ for each of the fields `names` that is smoothed."""
    given = smoothing if isinstance(smoothing, Mapping) else dict.fromkeys(names, smoothing)
    for name in given:
        if name not in names:
            raise ValueError(f"smoothing names {name!r}, which is not one of {', '.join(names)}")
    checked = {name: real_number("smoothing", width, 0, 10) for name, width in given.items()}
    return {name: width for name, width in checked.items() if width}


def perturbed(agent: Agent, name: str, offsets: Float[Array, "pairs ..."]) -> Array:
    """Return a field's value in each run, for the offsets σε of the pairs."""
    value = unshared(getattr(agent, name))
    both = jnp.stack([offsets, -offsets], axis=1).reshape(-1, *offsets.shape[1:])
    moved = jnp.clip(value * jnp.exp(both), *limits(agent, name))
    return jnp.where((value > 0) & (value < jnp.inf), moved, value)


def slope_samples(
    losses: Float[Array, " runs"], noise: Float[Array, "pairs ..."], width: Any
) -> Float[Array, "pairs ..."]:
    """Return each pair's estimate of the derivative of J in the logarithm that `noise` moved."""
    differences = (losses[::2] - losses[1::2]).reshape(-1, *(1,) * (noise.ndim - 1))
    return differences * noise / (2 * width)
