"""A simulator's statistics: the stored history answers the questions of `statistics`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from lsvi_jax.agents.points import FeaturePoints
from lsvi_jax.agents.statistics import QFunction, Regression, empty_regression
from lsvi_jax.kernels.arrays import add, combine, largest, put, take
from lsvi_jax.task import Task, Trajectory, pytree

BLOCK = 32  # episodes in a block of history; only blocks that hold data are visited


@pytree
class HistoryStatistics(Regression):
    """The features of every state met in a simulator, in blocks of episodes."""

    episodes: Int[Array, ""]
    # φ of the action taken, or zero if no state followed it, so that V(s') drops out.
    taken: Float[Array, "steps blocks BLOCK dim"]
    seen: Float[Array, "steps blocks dim actions BLOCK"]
    variances: Float[Array, "steps blocks actions BLOCK"] | None

    @classmethod
    def empty(cls, task: Task, ridge: Array, track: bool, capacity: int) -> Self:
        lead = (task.horizon, -(-capacity // BLOCK))
        return cls(
            *empty_regression(task.horizon, task.dim, ridge),
            jnp.int32(0),
            jnp.zeros((*lead, BLOCK, task.dim), jnp.float32),
            jnp.zeros((*lead, task.dim, task.actions, BLOCK), jnp.float32),
            jnp.zeros((*lead, task.actions, BLOCK), jnp.float64) if track else None,
        )

    def _over_blocks(self, body: Callable[[Array, Any], Any], start: Any, skip: Any = False) -> Any:
        used = jnp.where(skip, 0, (self.episodes + BLOCK - 1) // BLOCK)
        return lax.fori_loop(jnp.int32(0), used, body, start)

    def terminal_values(self) -> Array:
        return jnp.zeros(self.taken.shape[1:3], jnp.float32)

    def regress(self, h: Array, next_values: Array) -> Array:
        def accumulate(b: Array, sofar: Array) -> Array:
            return sofar + combine(take(next_values, b), take(self.taken, h, b).astype(sofar.dtype))

        return self._weights(h, self._over_blocks(accumulate, jnp.zeros_like(self.reward_sums[0])))

    def evaluate(self, task: Task, h: Array, q_of: QFunction) -> tuple[Array, Array | None]:
        root = take(self.roots, h)

        def fill(b: Array, values: Array) -> Array:
            known = None if self.variances is None else take(self.variances, h, b)
            return put(values, largest(q_of(FeaturePoints(take(self.seen, h, b), root, known))), b)

        # No regression needs V at the first step.
        return self._over_blocks(fill, self.terminal_values(), skip=h == 0), None

    def observe(self, task: Task, trajectory: Trajectory) -> tuple[Self, Array]:
        block, slot = jnp.divmod(self.episodes, BLOCK)

        def one(old: Self, inputs: Any) -> tuple[Self, Array]:
            h, (phis, a, r, phis_next) = inputs
            phi = take(phis, a)
            new, gain, leverage = old._observe(h, phi.astype(jnp.float64), r)
            taken = put(old.taken, jnp.where(phis_next.any(), phi, 0), h, block, slot)
            seen = put(old.seen, phis.T, h, block, None, None, slot)
            variances = old.variances
            if variances is not None:

                def shrink(b: Array, table: Array) -> Array:
                    columns = take(seen, h, b).astype(jnp.float64)
                    return add(table, -(combine(gain, columns) ** 2), h, b)

                variances = old._over_blocks(shrink, variances, skip=h == 0)
                whitened = jnp.matmul(take(new.roots, h), phis.T.astype(jnp.float64))
                variances = put(variances, jnp.sum(whitened**2, axis=0), h, block, None, slot)
            return dataclasses.replace(new, taken=taken, seen=seen, variances=variances), leverage

        new, leverages = lax.scan(
            one, self, (jnp.arange(task.horizon, dtype=jnp.int32), trajectory)
        )
        return dataclasses.replace(new, episodes=self.episodes + 1), leverages
