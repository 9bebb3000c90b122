"""A simulator's statistics: the features of every next state, stored in blocks of episodes.

Only blocks that hold data are visited, so a plan's cost follows the episodes played so far.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from lsvi_jax.agents.points import FeaturePoints
from lsvi_jax.agents.statistics import QFunction, Regression, empty_regression
from lsvi_jax.kernels.indexing import add, put, take
from lsvi_jax.kernels.products import combine, dot, largest
from lsvi_jax.task import Task, Trajectory, pytree

_BLOCK_NUMBERS = 2**14


def _block_length(task: Task) -> int:
    """Return the episodes in a block: enough to pay for a loop's turn, few enough for the cache.

    The capacity has no say, so that a continued run rounds exactly like a longer one.
    """
    return min(256, max(32, _BLOCK_NUMBERS // (task.actions * task.dim) // 16 * 16))


@jax.custom_batching.custom_vmap
def _in_step(episodes: Array) -> Array:
    """Return the count, as one number for all the runs under a vmap, which play in step.

    With a count for each run, every turn of a loop would copy the whole history.
    """
    return episodes


@_in_step.def_vmap
def _(size: int, batched: list[bool], episodes: Array) -> tuple[Array, bool]:
    return _in_step(episodes.max()), False  # runs that pad a tile may be behind


class _Block(NamedTuple):
    """A block of stored states as `Points`, with their variances kept current."""

    reached: Float[Array, "steps blocks dim actions block"]
    known_variances: Float[Array, "steps blocks actions block"]
    at: tuple[Array, Array]

    def predict(self, weights: Array) -> Array:
        """Return φ·weights in the weights' dtype."""
        return combine(weights, self.reached, *self.at, dtype=weights.dtype)

    def variances(self) -> Array:
        return jnp.abs(take(self.known_variances, *self.at).astype(jnp.float32))


@pytree
class HistoryStatistics(Regression):
    """Index h holds the moves that led to step h. Nothing leads to step 0, which is never read.

    What the backward pass carries is not V_h itself but Σ_i φ_i V_h(s'_i) over those moves.
    """

    episodes: Int[Array, ""]
    # φ of the action taken, or zero if the episode ended there, so that V(s') drops out.
    taken: Float[Array, "steps blocks block dim"]
    reached: Float[Array, "steps blocks dim actions block"]
    # ‖φ‖² in the Σ⁻¹ norm, kept current; None where it is cheaper to rebuild it for each plan.
    variances: Float[Array, "steps blocks actions block"] | None

    @classmethod
    def empty(cls, task: Task, ridge: Array, track: bool, capacity: int) -> Self:
        block = _block_length(task)
        lead = (task.horizon, -(-capacity // block))
        return cls(
            *empty_regression(task.horizon, task.dim, ridge),
            jnp.int32(0),
            jnp.zeros((*lead, block, task.dim), jnp.float32),
            jnp.zeros((*lead, task.dim, task.actions, block), jnp.float32),
            jnp.zeros((*lead, task.actions, block), jnp.float64) if track else None,
        )

    @property
    def capacity(self) -> int:
        return self.taken.shape[1] * self.taken.shape[2]

    def _over_blocks(self, h: Array, body: Callable[[Array, Any], Any], start: Any) -> Any:
        block = self.taken.shape[2]
        used = lax.div(_in_step(self.episodes) + (block - 1), jnp.int32(block))
        return lax.fori_loop(jnp.int32(0), jnp.where(h == 0, 0, used), body, start)

    def terminal_values(self) -> Array:
        return jnp.zeros_like(self.reward_sums[0])

    def regress(self, h: Array, next_values: Array) -> Array:
        return self._weights(h, next_values)

    def evaluate(self, task: Task, h: Array, q_of: QFunction) -> tuple[Array, Array | None]:
        def points(b: Array) -> Any:
            if self.variances is not None:
                return _Block(self.reached, self.variances, (h, b))
            return FeaturePoints.whitened_by(take(self.roots, h), take(self.reached, h, b))

        def accumulate(b: Array, sofar: Array) -> Array:
            values = largest(q_of(points(b)))
            return sofar + combine(values, self.taken, h, b, dtype=jnp.float64)

        return self._over_blocks(h, accumulate, self.terminal_values()), None

    def observe(self, task: Task, trajectory: Trajectory) -> tuple[Self, Array]:
        block, slot = jnp.divmod(_in_step(self.episodes), self.taken.shape[2])
        steps = jnp.arange(task.horizon, dtype=jnp.int32)
        phi = trajectory.states[steps, trajectory.actions]
        goes_on = trajectory.next_states.any(axis=(1, 2))[:, None]
        taken = jnp.roll(jnp.where(goes_on, phi, 0), 1, axis=0)
        reached = jnp.roll(trajectory.next_states, 1, axis=0).swapaxes(1, 2)
        new, gains, leverages = self._observe(phi.astype(jnp.float64), trajectory.rewards)
        stored = put(self.reached, reached, None, block, None, None, slot)
        variances = self.variances
        if variances is not None:

            def shrink(h: Array, table: Array) -> Array:
                gain = take(gains, h)

                def one_block(b: Array, table: Array) -> Array:
                    return add(table, -(_Block(stored, table, (h, b)).predict(gain) ** 2), h, b)

                return self._over_blocks(h, one_block, table)

            variances = lax.fori_loop(jnp.int32(1), jnp.int32(task.horizon), shrink, variances)
            whitened = dot(new.roots, reached.astype(jnp.float64))
            variances = put(variances, jnp.sum(whitened**2, axis=1), None, block, None, slot)
        return dataclasses.replace(
            new,
            episodes=self.episodes + 1,
            taken=put(self.taken, taken, None, block, slot),
            reached=stored,
            variances=variances,
        ), leverages
