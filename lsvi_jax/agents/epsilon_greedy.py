"""Least-squares value iteration that explores by dithering."""

from typing import Any

from jaxtyping import Array

from lsvi_jax.agents.lsvi import Agent
from lsvi_jax.blocks.fields import POSITIVE, PROBABILITY, traced


class EpsilonGreedy(Agent):
    """LSVI without a bonus that sometimes acts at random.

    Args:
        epsilon: the chance of a uniformly random action. At 1 this is the uniform policy.
        ridge: Σ starts at ridge·I.
        cap, tight_cap, pooled: as in `Agent`.
        replan_every, replan_growth, replan_determinant: when to plan, as in `Agent`.
        discount, restart_every: ways to forget old data, as in `Agent`. Rewards are not discounted.
    """

    epsilon: Any = traced(default=0.1, valid=PROBABILITY)
    ridge: Any = traced(default=0.1, valid=POSITIVE)

    def _random_share(self) -> Array:
        return self.epsilon
