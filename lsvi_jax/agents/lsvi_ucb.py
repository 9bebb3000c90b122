"""LSVI-UCB (Jin, Yang, Wang and Jordan, 2020): `lsvi.value_iteration` with a bonus."""

import math
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from lsvi_jax.agents.lsvi import Agent
from lsvi_jax.blocks.fields import NON_NEGATIVE, POSITIVE, Default, traced
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.checks import probability_level, real_number, whole_number
from lsvi_jax.task import Task


class LSVIUCB(Agent):
    """Least-squares value iteration with an optimistic bonus.

    Args:
        bonus_scale: the multiplier of ‖φ‖ in the Σ⁻¹ norm; by default 0.3 units of reward.
        ridge: Σ starts at ridge·I. An untried action looks best only if bonus_scale/√ridge is
            about the cap.
        step_scales: a further multiplier of the bonus for each step, [H].
        bonus_growth: the factor by which the bonus's multiplier changes with every tenfold of the
            episode number: episode k = 1, 2, … has bonus_scale · bonus_growth^log10(k).
        cap, tight_cap, pooled: as in `Agent`.
        replan_every, replan_growth, replan_determinant: when to plan, as in `Agent`.
        discount, restart_every: ways to forget old data, as in `Agent`. Rewards are not discounted.
    """

    bonus_scale: Any = traced(default=Default(0.3), valid=NON_NEGATIVE)
    ridge: Any = traced(default=Default(1e-4), valid=POSITIVE)
    step_scales: Any = traced(default=None, valid=NON_NEGATIVE, per_step=True, kw_only=True)
    bonus_growth: Any = traced(default=None, valid=POSITIVE, kw_only=True)

    def _units(self, task: Task) -> dict[str, Any]:
        return self._with_ridge(task, bonus_scale=task.reward_unit)

    def _bonus_scales(
        self, task: Task, state: Regression, episode: Array
    ) -> Float[Array, " steps"]:
        scale = self.bonus_scale
        if self.bonus_growth is not None:
            scale = scale * self.bonus_growth ** jnp.log10(jnp.asarray(episode, jnp.float64) + 1)
        return scale * (jnp.ones(task.horizon) if self.step_scales is None else self.step_scales)

    @classmethod
    def theoretical(
        cls, *, dim: int, horizon: int, episodes: int, delta: float = 0.05, constant: float = 1.0
    ) -> Self:
        """Return the paper's setting: ridge 1 and bonus_scale = c·d·H·√log(2dKH/δ).

        Args:
            dim, horizon, episodes: d, H and K.
            delta: δ, the chance allowed for the paper's bound to fail.
            constant: c, which the paper leaves open. At 1, Q stays at its cap for a very long time.
        """
        size = whole_number("dim", dim) * whole_number("horizon", horizon)
        events = 2 * size * whole_number("episodes", episodes) / probability_level("delta", delta)
        scale = real_number("constant", constant, low=0) * size * math.sqrt(math.log(events))
        return cls(bonus_scale=scale, ridge=1.0)

    @classmethod
    def scaled_to(cls, model: Any, **options: Any) -> Self:
        """Return the agent with its defaults written out as numbers in a model's units of reward.

        Args:
            model: the problem.
            options: any other fields.
        """
        cap = model.horizon * model.task.reward_bound
        return cls(**{"cap": cap} | options).in_units(model.task).replace()
