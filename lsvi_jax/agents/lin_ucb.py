"""LinUCB (Abbasi-Yadkori, Pál and Szepesvári, 2011)."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from lsvi_jax.agents.lsvi import Agent
from lsvi_jax.blocks.protocol import ANY, NON_NEGATIVE, OPEN_PROBABILITY, POSITIVE, Default, traced
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.primitives.pytrees import Scalar
from lsvi_jax.task import Task


class LinUCB(Agent):
    """LSVI-UCB for models of horizon 1, with the self-normalised confidence radius.

    The radius is noise·√(2·log(det(Σ)^½ · ridge^(−d/2) / delta)) + √ridge·weight_bound. With
    noise = 0 it is frozen, and this is `LSVIUCB` without a cap.

    Args:
        noise: σ, the sub-Gaussian scale of the reward noise; by default one unit of reward.
        weight_bound: a bound on ‖θ‖; by default the largest mean reward.
        delta: the chance allowed for the confidence set ever to miss θ.
        ridge: Σ starts at ridge·I.
        cap, tight_cap, pooled, temperature: as in `Agent`.
        replan_every, replan_growth, replan_determinant: when to plan, as in `Agent`.
        discount, restart_every: ways to forget old data, as in `Agent`. Rewards are not discounted.
    """

    noise: Scalar = traced(default=Default(1.0), valid=NON_NEGATIVE)
    weight_bound: Scalar = traced(default=Default(1.0), valid=NON_NEGATIVE)
    delta: Scalar = traced(default=0.05, valid=OPEN_PROBABILITY)
    ridge: Scalar = traced(default=1.0, valid=POSITIVE)
    cap: Scalar | None = traced(default=math.inf, valid=ANY, kw_only=True)

    keep: ClassVar[tuple[str, ...]] = ("log_det",)

    def _units(self, task: Task) -> dict[str, Scalar]:
        return {"noise": task.reward_unit, "weight_bound": task.reward_bound}

    def check(self, task: Task) -> None:
        super().check(task)
        if task.horizon != 1:
            raise ValueError(f"LinUCB needs horizon 1, not {task.horizon}; use LSVIUCB instead")

    def _bonus_scales(self, task: Task, state: Regression, episode: Array) -> Array:
        assert state.log_det is not None
        radius = self.noise * jnp.sqrt(state.log_det - 2 * jnp.log(self.delta))
        return radius + jnp.sqrt(self.ridge) * self.weight_bound
