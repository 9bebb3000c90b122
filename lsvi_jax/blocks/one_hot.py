"""`Regression` for one-hot features: Σ is diagonal, and the statistics are counts."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree, Shaped

from lsvi_jax.blocks.regression import Options, Pairs, Points, Regression
from lsvi_jax.primitives.indexing import add_each, take, take_each, usually_shared
from lsvi_jax.primitives.products import expected
from lsvi_jax.primitives.pytrees import pytree
from lsvi_jax.task import Task, Trajectory


@pytree
class OneHotRegression(Regression, form="one_hot"):
    """Each action counts its next states in slots. A state that the task did not list for it takes
    over a slot whose count is 0.
    """

    visits: Shaped[Array, "steps actions states"]  # whole numbers unless weighted
    reward_sums: Float[Array, "steps actions states"]
    counts: Shaped[Array, "steps slots actions states"]
    successors: Int[Array, "steps slots actions states"] | None  # None: slot b is state b
    squares: Float[Array, "steps actions states"] | None  # `visits` under the squared discount

    @classmethod
    def _empty(cls, task: Task, shared: Regression, options: Options) -> Self:
        assert task.states is not None
        table, kind = (task.actions, task.states), jnp.float64 if shared.weighted else jnp.int32
        listed = None if task.slots is None else task.slots[: options.steps]
        slots = (options.steps, task.states if listed is None else listed.shape[1], *table)
        sums = jnp.zeros((options.steps, *table), jnp.float64)
        return cls(
            **vars(shared),
            visits=sums.astype(kind),
            reward_sums=sums,
            counts=jnp.zeros(slots, kind),
            successors=None if listed is None else jnp.broadcast_to(listed, slots),
            squares=None if shared.discount is None else sums,
        )

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.visits.shape[1:]

    def zero_values(self) -> Array:
        return jnp.zeros(self.visits.shape[-1], jnp.float32)

    def _diagonal(self, h: ArrayLike) -> Array:
        return take(self.visits, h).astype(jnp.float32) + self.ridge.astype(jnp.float32)

    def _sums(self, h: ArrayLike, next_values: Array, rewards: bool) -> Array:
        def sums(successors: Array | None) -> Array:
            later = expected(self.counts, successors, h, next_values)
            return take(self.reward_sums, h).astype(later.dtype) + later if rewards else later

        if self.successors is None:
            return sums(None)
        return usually_shared(sums, take(self.successors, h)[None])

    def solve(self, h: ArrayLike, vector: Array) -> Array:
        return vector * (1 / self._diagonal(h))

    def _gram_product(self, h: ArrayLike, vector: Array) -> Array:
        return vector * self._diagonal(h)

    def draw(self, h: ArrayLike, key: PRNGKeyArray) -> Array:
        return jnp.sqrt(1 / self._diagonal(h)) * self.noise(key)

    def _variance(self, inverse: Array, read: Callable[[Array], Array]) -> Array:
        if self.squares is None:
            return inverse
        return (read(self.squares) + self.ridge).astype(inverse.dtype) * inverse * inverse

    def _pairs(self, task: Task, h: ArrayLike, fitted: PyTree = None) -> Pairs:
        actions, states = self.weight_shape
        points = Points(
            lambda weights: weights.astype(jnp.float32).reshape(-1),
            lambda: self._variance(1 / self._diagonal(h), lambda x: take(x, h)).reshape(-1),
        )
        return Pairs(points, states, actions)

    def along(self, task: Task, trajectory: Trajectory) -> Points:
        def read(table: Array) -> Array:
            return take_each(table, trajectory.actions, trajectory.states)

        return Points(read, lambda: self._variance(1 / (self.ridge + read(self.visits)), read))

    def _add(self, task: Task, seen: Trajectory, weights: Array | None) -> tuple[Self, Array]:
        names = "visits", "reward_sums", "counts"
        old = dataclasses.replace(self, **{k: self._decayed(getattr(self, k)) for k in names})
        if self.squares is not None:
            old = dataclasses.replace(old, squares=self._decayed(self._decayed(self.squares)))
        samples = tuple(seen), jnp.ones(task.horizon) if weights is None else weights
        if len(self.visits) == task.horizon:
            return old._tally(samples)
        # Pooled steps can meet in one pair, so they take their slots in turn.
        one_by_one = jax.tree.map(lambda x: x[:, None], samples)
        new, leverages = lax.scan(type(self)._tally, old, one_by_one)
        return new, leverages[:, 0]

    def _tally(self, samples: tuple[tuple[Array, ...], Array]) -> tuple[Self, Array]:
        (s, a, r, s_next), c = samples
        slot, successors, count = s_next, None, c.astype(self.visits.dtype)
        moves = count
        if self.successors is not None:
            listed = take_each(self.successors, None, a, s)
            slot, change, room = _slot(listed, take_each(self.counts, None, a, s) > 0, s_next)
            successors = add_each(self.successors, change, slot, a, s)
            # More next states than the model has: these are not its data.
            r, moves = jnp.where(room, r, jnp.nan), jnp.where(room, count, 0)
        visits = add_each(self.visits, count, a, s)
        new = dataclasses.replace(
            self,
            visits=visits,
            reward_sums=add_each(self.reward_sums, c * r, a, s),
            counts=add_each(self.counts, moves, slot, a, s),
            successors=successors,
            squares=None if self.squares is None else add_each(self.squares, c, a, s),
        )
        return new, c / (self.ridge + (take_each(visits, a, s) - count))

    def _log_det(self) -> Array:
        return jnp.log1p(self.visits / self.ridge).sum(axis=(1, 2))


def _slot(listed: Array, used: Array, state: Array) -> tuple[Array, Array, Array]:
    """Return the slot of `state` or else the first free one, its change, and whether one exists."""
    count = listed.shape[1]
    slots = jnp.arange(count, dtype=jnp.int32)
    same = listed == state[:, None]
    rank = jnp.where(same, slots, jnp.where(used, 2 * count, count + slots)).min(axis=1)
    slot = jnp.where(rank < count, rank, jnp.minimum(rank - count, count - 1))
    held = jnp.where(slots == slot[:, None], listed, 0).sum(axis=1, dtype=listed.dtype)
    return slot, state.astype(listed.dtype) - held, rank < 2 * count
