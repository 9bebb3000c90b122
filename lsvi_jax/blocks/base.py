"""The least-squares family: what its members share, so that each says only how it explores."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from lsvi_jax.blocks import stepwise
from lsvi_jax.blocks.fields import ABOVE_ONE, ANY, FRACTION, traced
from lsvi_jax.blocks.hooks import Hooks, has_bonus, hooked_plan, uses_hooks
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm, overrides
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.checks import real_number, whole_number
from lsvi_jax.kernels.ties import tolerance_under
from lsvi_jax.primitives.pytrees import static
from lsvi_jax.task import Task, Trajectory

_SLACK = 1e-9  # lets growth by exactly a factor count, however the logarithms round


class Agent(Algorithm, Hooks):
    """Least-squares value iteration, whose state is a `Regression`.

    A subclass adds a `ridge` field and writes `make_plan`. Unlike those of any `Algorithm`, the
    methods also work in a loop of your own that has float64 off.

    Args:
        cap: the upper limit of Q; by default H·max(1, largest mean reward).
        tight_cap: shrink the cap with the steps that remain, to cap·(H − h)/H.
        pooled: fit every step on the data of all steps. Needs a stationary problem.
        replan_every: plan only before every n-th episode.
        replan_growth: plan only when the episodes played reach a power of this factor.
        replan_determinant: plan again only when some det Σ_h has grown by this factor.
        discount: multiply the weight of all earlier data by this in each episode.
        restart_every: forget everything after every n-th episode.
    """

    cap: Any = traced(default=None, valid=ANY, kw_only=True)
    tight_cap: bool = static(default=False, kw_only=True)
    pooled: bool = static(default=False, kw_only=True)
    replan_every: int = static(default=1, kw_only=True)
    replan_growth: float | None = static(default=None, kw_only=True)
    replan_determinant: Any = traced(default=None, valid=ABOVE_ONE, kw_only=True)
    discount: Any = traced(default=None, valid=FRACTION, kw_only=True)
    restart_every: int | None = static(default=None, kw_only=True)

    keep: ClassVar[tuple[str, ...]] = ()  # as for `Regression.empty`

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("tight_cap", "pooled"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        object.__setattr__(self, "replan_every", whole_number("replan_every", self.replan_every))
        if self.restart_every is not None:
            period = whole_number("restart_every", self.restart_every)
            object.__setattr__(self, "restart_every", period)
        if self.replan_growth is not None:
            growth = real_number("replan_growth", self.replan_growth)
            if growth <= 1:
                raise ValueError(f"replan_growth must be above 1, not {growth:g}")
            object.__setattr__(self, "replan_growth", growth)
        if sum(self._schedules) > 1:
            raise ValueError("choose one of replan_every, replan_growth and replan_determinant")
        if self.discount is not None and self.replan_determinant is not None:
            raise ValueError(
                "with a discount det Σ stops growing, so replan_determinant would stop planning. "
                "Use replan_every"
            )

    def check(self, task: Task) -> None:
        super().check(task)
        if not hasattr(self, "ridge"):
            raise TypeError(f"{type(self).__name__} is an Agent, so it needs a field `ridge`")
        if self.pooled and not task.stationary:
            raise ValueError("pooled=True needs a model that is the same at every step")

    def init(self, task: Task, *, episodes: int | None = None) -> Any:
        """Return the state before any data. A simulator needs the most `episodes` to be stored."""
        self.check(task)
        capacity = None if episodes is None or task.states else whole_number("episodes", episodes)
        return stepwise.init(Agent._empty, capacity, self, task)

    def plan(self, task: Task, state: Any, key: PRNGKeyArray) -> Plan:
        """Return the plan made from all the data. In your own loop, you decide when to plan."""
        return stepwise.plan(Agent._plan, self, task, state, key)

    def update(self, task: Task, state: Any, trajectory: Trajectory, plan: Any = None) -> Any:
        """Return the state after one more episode of exactly H steps."""
        return stepwise.update(Agent._update, self, task, state, trajectory)

    def make_plan(self, task: Task, data: Regression, key: PRNGKeyArray) -> Plan:
        """Return the plan for a regression, usually from `backward_pass`. Float64 is on."""
        return hooked_plan(self, task, data, key)

    def caps(self, task: Task) -> Float[Array, " steps"]:
        """Return the upper limit of Q at each step."""
        cap = task.horizon * task.max_reward if self.cap is None else self.cap
        remaining = jnp.arange(task.horizon, 0, -1, dtype=jnp.float64) / task.horizon
        return jnp.broadcast_to(cap * remaining if self.tight_cap else cap, (task.horizon,))

    def plan_is_due(self, task: Task, state: Any, plan: Plan) -> ArrayLike:
        episode = state.episodes
        if self.replan_determinant is not None:
            growth = jnp.max(state.log_det - plan.log_det)
            return (episode == 0) | (growth + _SLACK >= jnp.log(self.replan_determinant))
        if self.replan_growth is not None:
            k = jnp.maximum(jnp.stack([episode - 1, episode]), 1).astype(jnp.float64)
            powers = jnp.floor(jnp.log(k) / math.log(self.replan_growth) + _SLACK)
            return (episode <= 1) | (powers[1] > powers[0])
        return episode % self.replan_every == 0

    @property
    def keeps_plans(self) -> bool:
        return any(self._schedules) or overrides(self, "plan_is_due", Agent)

    @property
    def _schedules(self) -> tuple[bool, ...]:
        growth, determinant = self.replan_growth, self.replan_determinant
        return self.replan_every > 1, growth is not None, determinant is not None

    def _empty(self, task: Task, episodes: int | None) -> Regression:
        keep = {*self.keep, *["widths"] * has_bonus(self)}
        keep |= {"log_det"} if self.replan_determinant is not None else set()
        return Regression.empty(
            task,
            self.ridge,  # pyright: ignore[reportAttributeAccessIssue]
            episodes=episodes and min(episodes, self.restart_every or episodes),
            discount=self.discount,
            pooled=self.pooled,
            keep=keep,
            weighted=False,
            plan_every=math.inf if any(self._schedules[1:]) else self.replan_every,
        )

    def _plan(self, task: Task, data: Regression, key: PRNGKeyArray) -> Plan:
        if self.cap is not None:
            tolerance = tolerance_under(self.cap, task.horizon, task.reward_size)
            task = dataclasses.replace(task, tolerance=tolerance)
        make = hooked_plan if uses_hooks(self) else type(self).make_plan
        plan = make(self, task, data.factorised(), key)
        return plan.replace(log_det=data.log_det).settled(task)

    def _update(self, task: Task, data: Regression, trajectory: Trajectory) -> Regression:
        data = data.add(task, trajectory)
        if self.restart_every is None:
            return data
        empty = self._empty(task, self.restart_every)
        # A short run stores less history than a whole period's.
        empty = jax.tree.map(lambda x, like: x[tuple(map(slice, like.shape))], empty, data)
        return lax.cond(data.episodes < self.restart_every, lambda: data, lambda: empty)
