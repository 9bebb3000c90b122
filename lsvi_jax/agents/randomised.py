"""Agents that explore by perturbing their weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.blocks.backward import backward_pass
from lsvi_jax.blocks.base import Agent
from lsvi_jax.blocks.fields import NON_NEGATIVE, POSITIVE, traced
from lsvi_jax.blocks.fit import Fit
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.points import Points
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.blocks.tables import Elementwise
from lsvi_jax.checks import whole_number
from lsvi_jax.kernels.backup import capped
from lsvi_jax.primitives.pytrees import static
from lsvi_jax.task import Task

Noise = Callable[[PRNGKeyArray], Array]  # draws from N(0, Σ⁻¹)


def _randomised_plan(agent: "RLSVI | LSVIPHE", task: Task, data: Regression, key: Array) -> Plan:
    caps = agent.caps(task)

    def fit(h: Array, next_values: Array) -> Fit:
        weights, noise = data.fit(h, next_values), functools.partial(data.draw, h)
        draws = agent.perturbed(weights, noise, jax.random.fold_in(key, h))
        return Fit(weights, caps[h], draws=draws)

    def q(h: Array, fit: Any, phi: Points) -> Array:
        return capped(functools.reduce(jnp.maximum, map(phi.predict, fit.draws)), fit.cap)

    return backward_pass(task, data, fit, Elementwise(q))


class RLSVI(Agent):
    """Randomised LSVI (Osband, Van Roy and Wen, 2016): weights from N(w, noise_scale²·Σ⁻¹)."""

    noise_scale: Any = traced(default=0.1, valid=NON_NEGATIVE)
    ridge: Any = traced(default=1e-3, valid=POSITIVE)

    def make_plan(self, task: Task, data: Regression, key: PRNGKeyArray) -> Plan:
        return _randomised_plan(self, task, data, key)

    def perturbed(self, weights: Array, noise: Noise, key: PRNGKeyArray) -> Array:
        return (weights + self.noise_scale.astype(weights.dtype) * noise(key))[None]


class LSVIPHE(Agent):
    """LSVI-PHE (Ishfaq et al., 2021): Q is the maximum over `samples` draws like RLSVI's."""

    noise_scale: Any = traced(default=0.1, valid=NON_NEGATIVE)
    ridge: Any = traced(default=1e-4, valid=POSITIVE)
    samples: int = static(default=4)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "samples", whole_number("samples", self.samples, high=256))

    def make_plan(self, task: Task, data: Regression, key: PRNGKeyArray) -> Plan:
        return _randomised_plan(self, task, data, key)

    def perturbed(self, weights: Array, noise: Noise, key: PRNGKeyArray) -> Array:
        draws = jax.lax.map(noise, jax.random.split(key, self.samples))
        return weights[None] + self.noise_scale.astype(weights.dtype) * draws
