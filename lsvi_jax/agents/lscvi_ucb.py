"""γ-LSCVI-UCB (Hong, Chae, Zhang, Lee and Tewari, 2025), for problems without a horizon."""

from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.blocks.by_hand import callable_by_hand
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import (
    ABOVE_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Algorithm,
    Default,
    Range,
    traced,
)
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.primitives.pytrees import Scalar
from lsvi_jax.task import Task, Trajectory

# Q is about this many rewards, and float32 must still tell two actions apart.
_LOOKAHEAD = Range("from 1 to 10,000", lambda x: (x >= 1) & (x <= 1e4), limits=(1.0, 1e4))
_BACKUPS = 5  # for each step of lookahead, which leaves e⁻⁵ of the first guess's error


@callable_by_hand
class LSCVIUCB(Algorithm):
    """Optimistic discounted value iteration on all the data, repeated only when det Σ has grown.

    It is made for `interactions.Continuing`, on a finite model that is the same at every step.

    Args:
        bonus_scale: β, the multiplier of ‖φ‖ in the Σ⁻¹ norm; by default one unit of reward.
        ridge: Σ starts at ridge·I.
        lookahead: 1/(1 − γ), for the factor γ by which a later step's reward counts less. A plan
            takes five times this many backups. No data is ever forgotten.
        span: V is clipped to at most this above its least value; by default it is not. The paper
            has twice the span of the optimal bias.
        replan_determinant: plan again when det Σ has grown by more than this factor.
    """

    bonus_scale: Scalar = traced(default=Default(1.0), valid=NON_NEGATIVE)
    ridge: Scalar = traced(default=Default(0.01), valid=POSITIVE)
    lookahead: Scalar = traced(default=100.0, valid=_LOOKAHEAD, kw_only=True)
    span: Scalar | None = traced(default=None, valid=POSITIVE, kw_only=True)
    replan_determinant: Scalar = traced(default=2.0, valid=ABOVE_ONE, kw_only=True)

    _rare_long_plans: ClassVar[bool] = True

    def _units(self, task: Task) -> dict[str, Scalar]:
        return self._with_ridge(task, bonus_scale=task.reward_unit)

    def check(self, task: Task) -> None:
        super().check(task)
        if task.states is None or not task.stationary:
            found = "is a simulator" if task.states is None else "changes with the step"
            raise ValueError(
                f"{type(self).__name__} needs a finite model that is the same at every step, but "
                f"this one {found}. Use LSVIUCB"
            )

    def init(self, task: Task, *, episodes: int | None = None) -> Regression:
        return Regression.empty(task, self.ridge, pooled=True, keep=["log_det"], weighted=False)

    def plan(self, task: Task, state: Regression, key: PRNGKeyArray) -> Plan:
        gamma = jnp.float32(1 - 1 / self.lookahead)
        cap = jnp.float32(self.lookahead * task.reward_bound)
        phi, available = state.points(task, 0), task.available_at(0)
        bonus = jnp.float32(self.bonus_scale) * phi.width()

        def backup(_: Array, q: Array) -> Array:
            values = jnp.where(available, q, -jnp.inf).max(axis=1)
            # Only V − min V is fitted, so that the ridge does not pull all of V towards zero.
            least = values.min()
            above = values - least
            if self.span is not None:
                above = jnp.minimum(above, jnp.float32(self.span))
            # w = Σ⁻¹ Σ_i φ_i (r_i + γ·(V(s'_i) − min V))
            weights = state.fit(0, gamma * above)
            return jnp.minimum(cap, phi.predict(weights) + gamma * least + bonus)

        count = jnp.ceil(_BACKUPS * self.lookahead).astype(jnp.int32)
        q = lax.fori_loop(jnp.int32(0), count, backup, jnp.full(available.shape, cap))
        steps = jnp.broadcast_to(q, (task.horizon, *q.shape))
        return Plan.from_q(steps, extra=state.log_det).settled(task)

    def plan_is_due(self, task: Task, state: Regression, plan: Plan) -> Array:
        # The slack keeps growth by exactly the factor from counting, however the logarithms round.
        return (state.log_det - plan.extra)[0] > jnp.log(self.replan_determinant) + 1e-9

    def update(
        self, task: Task, state: Regression, trajectory: Trajectory, plan: Plan | None = None
    ) -> Regression:
        return state.add(task, trajectory)
