"""UCBVI (Azar, Osband and Munos, 2017), with the simpler bonus of omardrwch/ucbmq_code."""

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.blocks.backward import backward_pass
from lsvi_jax.blocks.by_hand import callable_by_hand
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import NON_NEGATIVE, Algorithm, Default, traced
from lsvi_jax.blocks.regression import Elementwise, Regression
from lsvi_jax.primitives.pytrees import Scalar
from lsvi_jax.task import Task, Trajectory


def require_tabular(agent: Algorithm, task: Task) -> None:
    if not task.tabular:
        found = "is a simulator" if task.states is None else "has other features"
        raise ValueError(
            f"{type(agent).__name__} needs a tabular model, one with finitely many states and "
            f"one-hot features, but this one {found}. Use LSVIUCB or RLSVI, or build the model "
            "with from_tables and no `features`"
        )


@callable_by_hand
class UCBVI(Algorithm):
    """Optimistic value iteration on the observed frequencies of a tabular model.

    Args:
        bonus_scale: the multiplier of min(1/√n + m/n, m), for n visits and m steps left, and
            of a largest mean reward above 1. By default the bonus is 0.1 of the largest reward.
            An untried pair's is m times that reward.
    """

    bonus_scale: Scalar = traced(default=Default(0.1), valid=NON_NEGATIVE)

    def _units(self, task: Task) -> dict[str, Scalar]:
        return {"bonus_scale": task.reward_bound / task.max_reward}

    def check(self, task: Task) -> None:
        super().check(task)
        require_tabular(self, task)

    def init(self, task: Task, *, episodes: int | None = None) -> Regression:
        return Regression.empty(task, 1.0, keep=["gram"], weighted=False)

    def plan(self, task: Task, state: Regression, key: PRNGKeyArray) -> Plan:
        scale, unit = jnp.float32(self.bonus_scale), jnp.float32(task.max_reward)
        bound = jnp.float32(task.reward_bound)

        def backup(h: Array, next_values: Array) -> Array:
            # With one-hot features and a ridge of 1, Σ is diagonal and holds n + 1.
            n = state.gram_product(h, jnp.ones(state.weight_shape, jnp.float32)) - 1
            m = jnp.float32(task.horizon - h)
            bonus = scale * jnp.minimum(1 / jnp.sqrt(n) + m / n, m)
            tried = state.sums(h, next_values) / n + unit * bonus
            untried = next_values.mean() + bound * m
            return jnp.minimum(bound * task.horizon, jnp.where(n > 0, tried, untried))

        plan = backward_pass(task, state, backup, Elementwise(lambda h, q, phi: phi.predict(q)))
        return plan.replace(extra=None)

    def update(
        self, task: Task, state: Regression, trajectory: Trajectory, plan: Plan | None = None
    ) -> Regression:
        return state.add(task, trajectory)
