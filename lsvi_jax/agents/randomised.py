"""Least-squares agents that explore at random: in their actions, or in their weights."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.agents.lsvi import Agent, Noise
from lsvi_jax.blocks.protocol import NON_NEGATIVE, POSITIVE, PROBABILITY, Default, traced
from lsvi_jax.checks import whole_number
from lsvi_jax.primitives.pytrees import Scalar, static
from lsvi_jax.task import Task


class EpsilonGreedy(Agent):
    """LSVI without a bonus that sometimes acts at random.

    Args:
        epsilon: the chance of a uniformly random action. At 1 this is the uniform policy.
        ridge: Σ starts at ridge·I.
        cap, tight_cap, pooled, temperature: as in `Agent`.
        replan_every, replan_growth, replan_determinant: when to plan, as in `Agent`.
        discount, restart_every: ways to forget old data, as in `Agent`. Rewards are not discounted.
    """

    epsilon: Scalar = traced(default=0.1, valid=PROBABILITY)
    ridge: Scalar = traced(default=0.1, valid=POSITIVE)

    def _random_share(self) -> Scalar:
        return self.epsilon


class RLSVI(Agent):
    """Randomised LSVI (Osband, Van Roy and Wen, 2016).

    Args:
        noise_scale: σ, by default 0.1 units of reward. Weights are drawn from N(w, σ²·Σ⁻¹).
        ridge: Σ starts at ridge·I.
        cap, tight_cap, pooled, temperature: as in `Agent`.
        replan_every, replan_growth, replan_determinant: when to plan, as in `Agent`.
        discount, restart_every: ways to forget old data, as in `Agent`. Rewards are not discounted.
    """

    noise_scale: Scalar = traced(default=Default(0.1), valid=NON_NEGATIVE)
    ridge: Scalar = traced(default=Default(1e-3), valid=POSITIVE)

    def _units(self, task: Task) -> dict[str, Scalar]:
        return self._with_ridge(task, noise_scale=task.reward_unit)

    def _draw_weights(self, weights: Array, noise: Noise, key: PRNGKeyArray) -> Array:
        return (weights + jnp.asarray(self.noise_scale, weights.dtype) * noise(key))[None]


class LSVIPHE(Agent):
    """LSVI-PHE (Ishfaq et al., 2021).

    Args:
        noise_scale: σ, by default 0.1 units of reward. Weights are drawn from N(w, σ²·Σ⁻¹).
        ridge: Σ starts at ridge·I.
        samples: Q is the maximum over this many draws.
        cap, tight_cap, pooled, temperature: as in `Agent`.
        replan_every, replan_growth, replan_determinant: when to plan, as in `Agent`.
        discount, restart_every: ways to forget old data, as in `Agent`. Rewards are not discounted.
    """

    noise_scale: Scalar = traced(default=Default(0.1), valid=NON_NEGATIVE)
    ridge: Scalar = traced(default=Default(1e-4), valid=POSITIVE)
    samples: int = static(default=4)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "samples", whole_number("samples", self.samples, high=256))

    def _units(self, task: Task) -> dict[str, Scalar]:
        return self._with_ridge(task, noise_scale=task.reward_unit)

    def _draw_weights(self, weights: Array, noise: Noise, key: PRNGKeyArray) -> Array:
        draws = jax.lax.map(noise, jax.random.split(key, self.samples))
        return weights[None] + jnp.asarray(self.noise_scale, weights.dtype) * draws
