"""Posterior sampling (Osband, Russo and Van Roy, 2013)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.agents.ucbvi import require_tabular
from lsvi_jax.blocks.backward import backward_pass
from lsvi_jax.blocks.by_hand import callable_by_hand
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import POSITIVE, Algorithm, Default, Range, traced
from lsvi_jax.kernels.sampling import dirichlet, log_gamma
from lsvi_jax.primitives.pytrees import Scalar
from lsvi_jax.task import Task, Trajectory

_MAX_COUNTS = 2**24
_FINITE = Range("a finite number", lambda x: abs(x) < float("inf"))


class Counts(NamedTuple):
    """`steps` is 1 where the model is the same at every step."""

    moves: Int[Array, "next_states steps states actions"]
    reward_sums: Float[Array, "steps states actions"]
    reward_squares: Float[Array, "steps states actions"]


def _steps(task: Task) -> int:
    return 1 if task.stationary else task.horizon


@callable_by_hand
class PSRL(Algorithm):
    """Draw a tabular model from the posterior before each episode, and play its best policy.

    Steps share one posterior if the model is the same at every step, and else have one each.

    Args:
        noise_scale: σ, the standard deviation assumed of a reward; by default 0.1 units.
        prior_mean, prior_count: a mean reward has the prior N(prior_mean, σ²/prior_count).
            By default prior_mean is 0.
        concentration: each next state has the Dirichlet prior concentration/S.
        noise_count: if given, σ is learnt too: 1/σ² has a gamma prior with the shape
            noise_count/2 and the mean 1/noise_scale².
    """

    noise_scale: Scalar = traced(default=Default(0.1), valid=POSITIVE)
    prior_mean: Scalar | None = traced(default=None, valid=_FINITE, kw_only=True)
    prior_count: Scalar = traced(default=Default(0.01), valid=POSITIVE, kw_only=True)
    concentration: Scalar = traced(default=1.0, valid=POSITIVE, kw_only=True)
    noise_count: Scalar | None = traced(default=None, valid=POSITIVE, kw_only=True)

    def _units(self, task: Task) -> dict[str, Scalar]:
        rarity = task.rarity if "noise_scale" in self._defaults else 1
        return {"noise_scale": task.reward_unit, "prior_count": rarity}

    def check(self, task: Task) -> None:
        super().check(task)
        require_tabular(self, task)
        if (size := _steps(task) * task.dim * (task.states or 0)) > _MAX_COUNTS:
            raise ValueError(
                f"PSRL would draw {size:,} transition probabilities in each episode, and the "
                f"limit is {_MAX_COUNTS:,}. Use RLSVI or UCBVI on a model of this size"
            )

    def init(self, task: Task, *, episodes: int | None = None) -> Counts:
        pairs = _steps(task), task.states, task.actions
        moves = jnp.zeros((task.states, *pairs), jnp.int32)
        return Counts(moves, jnp.zeros(pairs), jnp.zeros(pairs))

    def draw_model(self, state: Counts, key: PRNGKeyArray) -> tuple[Array, Array]:
        """Draw transitions and mean rewards with `key`, from the posterior of `state`'s counts."""
        for_moves, for_noise, for_mean = jax.random.split(key, 3)
        n, noise = state.moves.sum(axis=0), self.noise_scale
        count, prior = self.prior_count + n, 0 if self.prior_mean is None else self.prior_mean
        mean = (self.prior_count * prior + state.reward_sums) / count
        if self.noise_count is not None:
            spread = state.reward_squares + self.prior_count * prior**2 - count * mean**2
            rate = (self.noise_count * noise**2 + jnp.maximum(spread, 0)) / 2
            gamma = log_gamma(for_noise, jnp.float32((self.noise_count + n) / 2))
            noise = jnp.sqrt(rate) * jnp.exp(-gamma / 2)
        rewards = mean + noise / jnp.sqrt(count) * jax.random.normal(for_mean, n.shape, jnp.float32)
        counts = jnp.float32(state.moves) + jnp.float32(self.concentration / len(state.moves))
        return dirichlet(for_moves, counts), jnp.float32(rewards)

    def plan(self, task: Task, state: Counts, key: PRNGKeyArray) -> Plan:
        transitions, rewards = self.draw_model(state, key)

        # A vague prior's draws can pass the largest float32, and H of them are added up.
        limit = float(jnp.finfo(jnp.float32).max) / (2 * task.horizon)
        rewards = jnp.clip(rewards, -limit, limit)

        def backup(h: Array, next_values: Array) -> Array:
            step = 0 if task.stationary else h
            later = jnp.sum(transitions[:, step] * next_values[:, None, None], axis=0)
            return rewards[step] + later

        return backward_pass(task, None, backup, lambda h, q, _: q).replace(extra=None)

    def update(
        self, task: Task, state: Counts, trajectory: Trajectory, plan: Plan | None = None
    ) -> Counts:
        s, a, r, s_next = trajectory
        pair = jnp.arange(task.horizon, dtype=jnp.int32) % _steps(task), s, a
        return Counts(
            state.moves.at[s_next, *pair].add(1),
            state.reward_sums.at[pair].add(r),
            state.reward_squares.at[pair].add(r**2),
        )
