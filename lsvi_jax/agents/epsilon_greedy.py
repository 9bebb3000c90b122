"""Least-squares value iteration that explores by dithering."""

from typing import Any

from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.blocks.backward import backward_pass
from lsvi_jax.blocks.base import Agent
from lsvi_jax.blocks.fields import POSITIVE, PROBABILITY, traced
from lsvi_jax.blocks.fit import Fit
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.points import Points
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.blocks.tables import Elementwise
from lsvi_jax.kernels.backup import capped
from lsvi_jax.task import Task


class EpsilonGreedy(Agent):
    """LSVI without a bonus that acts uniformly at random with probability `epsilon`.

    With epsilon = 1 it is the uniform policy.
    """

    epsilon: Any = traced(default=0.1, valid=PROBABILITY)
    ridge: Any = traced(default=0.1, valid=POSITIVE)

    def make_plan(self, task: Task, data: Regression, key: PRNGKeyArray) -> Plan:
        caps = self.caps(task)

        def fit(h: Array, next_values: Array) -> Fit:
            return Fit(data.fit(h, next_values), caps[h])

        def q(h: Array, fit: Fit, phi: Points) -> Array:
            return capped(phi.predict(fit.weights), fit.cap)

        return backward_pass(task, data, fit, Elementwise(q)).replace(epsilon=self.random_share())

    def random_share(self) -> Array:
        return self.epsilon
