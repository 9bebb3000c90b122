"""What all agents share: least-squares value iteration, its options, and the stepwise interface."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from lsvi_jax.agents import learning, stepwise
from lsvi_jax.agents.fields import (
    ABOVE_ONE,
    ANY,
    agent_class,
    checked,
    traced,
    traced_fields,
)
from lsvi_jax.checks import real_number, whole_number
from lsvi_jax.task import Task, Trajectory, static


@agent_class
class Agent:
    """Least-squares value iteration. Subclasses add a `ridge` field and a way to explore.

    Args:
        cap: the upper limit of Q; by default H·max(1, largest mean reward).
        tight_cap: shrink the cap with the steps that remain, to cap·(H − h)/H.
        pooled: fit every step on the data of all steps. Needs a stationary finite model.
        replan_every: plan only before every n-th episode.
        replan_growth: plan only when the episodes played reach a power of this factor.
        replan_determinant: plan again only when some det Σ_h has grown by this factor.
    """

    cap: Any = traced(default=None, valid=ANY, kw_only=True)
    tight_cap: bool = static(default=False, kw_only=True)
    pooled: bool = static(default=False, kw_only=True)
    replan_every: int = static(default=1, kw_only=True)
    replan_growth: float | None = static(default=None, kw_only=True)
    replan_determinant: Any = traced(default=None, valid=ABOVE_ONE, kw_only=True)

    _has_bonus: ClassVar[bool] = False
    _reads_determinant: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, field in traced_fields(self).items():
            object.__setattr__(self, name, checked(field, getattr(self, name)))
        for name in ("tight_cap", "pooled"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        object.__setattr__(self, "replan_every", whole_number("replan_every", self.replan_every))
        if self.replan_growth is not None:
            growth = real_number("replan_growth", self.replan_growth)
            if growth <= 1:
                raise ValueError(f"replan_growth must be above 1, not {growth:g}")
            object.__setattr__(self, "replan_growth", growth)
        if sum(self._schedules) > 1:
            raise ValueError("choose one of replan_every, replan_growth and replan_determinant")

    def replace(self, **fields: Any) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **fields)

    def init(self, task: Task, *, episodes: int | None = None) -> stepwise.State:
        """Return the state before any data. A simulator needs the most `episodes` to be stored."""
        self._check(task)
        if task.states is None and episodes is None:
            raise ValueError("a simulator's history is stored, so pass episodes= to size it")
        return stepwise.init(self, task, whole_number("episodes", episodes or 1))

    def plan(self, task: Task, state: stepwise.State, key: PRNGKeyArray) -> learning.Plan:
        """Return the plan made from all the data. When to replan is up to the caller."""
        return stepwise.plan(self, task, state, key)

    def act(self, plan: learning.Plan, step: ArrayLike, state: ArrayLike, key: PRNGKeyArray) -> Any:
        """Return an action for a state's index or, in a simulator, its features [A,d]."""
        u = jax.random.uniform(key, (), jnp.float32)
        return plan.act(jnp.asarray(step), jnp.asarray(state), u)

    def update(self, task: Task, state: stepwise.State, trajectory: Trajectory) -> stepwise.State:
        """Return the state after one more episode of exactly H steps."""
        return stepwise.update(self, task, state, stepwise.checked(task, trajectory))

    @property
    def _schedules(self) -> tuple[bool, ...]:
        growth, determinant = self.replan_growth, self.replan_determinant
        return self.replan_every > 1, growth is not None, determinant is not None

    def _check(self, task: Task) -> None:
        """Refuse hyperparameters whose shapes do not suit the task."""
        for name, field in traced_fields(self).items():
            value = getattr(self, name)
            if value is None:
                continue
            if field.metadata["per_step"] and np.shape(value) != (task.horizon,):
                raise ValueError(
                    f"{name} needs one value for each of the {task.horizon} steps, "
                    f"not shape {np.shape(value)}"
                )
            if not field.metadata["per_step"] and np.ndim(value):
                raise ValueError(
                    f"{name} must be one number, not shape {np.shape(value)}. "
                    f"To try several, pass grid={{{name!r}: [...]}} to sweep"
                )
        if self.pooled and task.states is None:
            raise ValueError("pooled=True needs a stationary finite model, not a simulator")

    def _bonus_scales(self, task: Task, state: learning.AgentState, episode: Array) -> Array:
        """Return the multiplier of ‖φ‖ in the Σ⁻¹ norm, a scalar or [H], if `_has_bonus`."""
        raise NotImplementedError

    def _draw_weights(self, weights: Array, noise: learning.Noise, key: PRNGKeyArray) -> Array:
        """Return a stack of weights; Q takes their maximum. `noise(key)` draws from N(0, Σ⁻¹)."""
        return weights[None]

    def _random_share(self) -> Array | None:
        """Return the chance of a uniformly random action, if there is one."""
        return None
