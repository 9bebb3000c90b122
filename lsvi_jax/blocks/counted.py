"""`Regression` for a simulator with one-hot features: Σ is diagonal, and equal moves are counted.

It is a history that lists each distinct move once, so a plan's cost stops growing with the data.
Each pair a·S + s is a block of length 1.
"""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from lsvi_jax.blocks.history import HistoryRegression
from lsvi_jax.blocks.regression import Options, Points, Regression
from lsvi_jax.primitives.indexing import add, gather, put, take
from lsvi_jax.primitives.products import grouped_sums
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.task import Task, Trajectory

_PAGE = 256


@pytree
class CountedRegression(HistoryRegression, form="counted"):
    """`taken` holds a move's pair and `reached` its next state. `weights` are the counts."""

    weights: Float[Array, "steps pages page"]
    distinct: Int[Array, " steps"]  # the moves listed at each index
    states: int = static()

    @classmethod
    def _empty(cls, task: Task, shared: Regression, options: Options) -> Self:
        assert options.episodes is not None
        states, most = task.dim // task.actions, options.episodes * (task.horizon // options.steps)
        # One state may be met under several masks.
        most = min(most, task.dim * states * (2**task.actions if task.masked else 1))
        page = min(_PAGE, task.dim * states)
        lead = options.steps, -(-most // page)
        return cls(
            **cls._prior(task, shared, options, 1, defer=False),
            taken=jnp.zeros((*lead, page, 1), jnp.int32),
            played=None,
            reached=jnp.zeros((*lead, page), jnp.int32),
            weights=jnp.zeros((*lead, page), jnp.float64),
            forbidden=jnp.zeros((*lead, task.actions, page), bool) if task.masked else None,
            variances=None,
            endings=jnp.zeros((max(options.steps, min(2, task.horizon)), task.dim), jnp.float64),
            horizon=task.horizon,
            distinct=jnp.zeros(options.steps, jnp.int32),
            states=states,
        )

    def _filled(self, h: Array) -> Array:
        return take(self.distinct, h)

    def _with_page(self, sums: Array, values: Array, h: Array, p: Array) -> Array:
        return grouped_sums(
            sums, values, jnp.ones((len(values), 1)), take(self.taken, h, p, None, 0)
        )

    def _page(self, h: Array, p: Array) -> Points:
        def at_pairs(vector: Array) -> Array:
            by_state = vector.astype(jnp.float32).reshape(-1, self.states).T
            return gather(by_state, take(self.reached, h, p))

        return Points(at_pairs, lambda: at_pairs(self._width_root(h)) ** 2)

    def _add(
        self, task: Task, seen: Trajectory, weights: Array | None
    ) -> tuple[Self, Array | None]:
        phi, psi = self._rows_played(seen), jnp.asarray(seen.next_states)[:, 0, : self.states]
        (pairs, played, plain), (reached, goes_on, also) = _unit_vectors(phi), _unit_vectors(psi)
        self._require_form(seen, plain & also, "one-hot")
        c = jnp.ones(len(phi)) if weights is None else weights
        forbidden = self._forbidden(seen, goes_on)

        def count(h: Array, data: Self) -> Self:
            move = (
                take(pairs, h),
                take(reached, h),
                None if forbidden is None else take(forbidden, h),
            )
            return data._counted(h + 1, *move, take(c * (played & goes_on), h))

        new = dataclasses.replace(self, weights=self._decayed(self.weights))
        # Unless the steps are pooled, nothing reads the last one's moves.
        last = self.horizon - (self._moves == 1)
        new = lax.fori_loop(jnp.int32(0), jnp.int32(last), count, new)
        room = new.distinct.max() <= self.weights[0].size
        rewards = jnp.where(room & plain & also, seen.rewards, jnp.nan)  # jit can raise nothing
        ones = played[:, None].astype(jnp.float64)
        new, _, leverages = new._observe(ones, pairs, rewards, weights)
        return new._with_endings(phi, goes_on, weights), leverages

    def _counted(self, h: Array, pair: Array, state: Array, mask: Array | None, c: Array) -> Self:
        """Add c to the count of a move that leads to step h, and list it if it is new."""
        page, end = self.reached.shape[2], self._filled(h)

        def search(p: Array, first: Array) -> Array:
            same = (take(self.taken, h, p, None, 0) == pair) & (take(self.reached, h, p) == state)
            if self.forbidden is not None and mask is not None:
                same &= (take(self.forbidden, h, p) == mask[:, None]).all(axis=0)
            places = p * page + jnp.arange(page, dtype=jnp.int32)
            return jnp.minimum(first, jnp.where(same, places, end).min())

        # Pooled, the last step's moves are read at the other steps.
        place = self._over_pages(jnp.minimum(h, self.horizon - 1), search, end)
        p, slot = lax.div(place, jnp.int32(page)), lax.rem(place, jnp.int32(page))
        is_new = (place == end) & (c != 0)

        def listed(table: Array, value: Array, *between: None) -> Array:
            index = h, p, *between, slot
            return put(table, jnp.where(is_new, value, take(table, *index)), *index)

        masks = self.forbidden
        return dataclasses.replace(
            self,
            taken=listed(self.taken, pair),
            reached=listed(self.reached, state),
            forbidden=None if masks is None or mask is None else listed(masks, mask, None),
            weights=add(self.weights, c, h, p, slot),
            distinct=add(self.distinct, is_new, h),
        )


def _unit_vectors(
    rows: Float[Array, "steps size"],
) -> tuple[Int[Array, " steps"], Bool[Array, " steps"], Bool[Array, ""]]:
    """Return where each row has its 1, whether it has one, and whether all else is 0."""
    places = jnp.arange(rows.shape[1], dtype=jnp.int32)
    place = jnp.where(rows == 1, places, -1).max(axis=1)
    return jnp.maximum(place, 0), place >= 0, (rows == (places == place[:, None])).all()
