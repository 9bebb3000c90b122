"""`Regression` for a simulator: the features of every next state, stored in blocks.

Only blocks that hold data are visited, so a plan's cost follows the episodes played so far.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from lsvi_jax.blocks.covariance import FeatureRegression
from lsvi_jax.blocks.points import Points
from lsvi_jax.blocks.regression import Options, Regression
from lsvi_jax.blocks.tables import checked_q
from lsvi_jax.kernels.policy import maxima
from lsvi_jax.primitives.feature_table import history_block
from lsvi_jax.primitives.indexing import add, put, take
from lsvi_jax.primitives.products import dot, most_of_any_run, vecmat
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.task import Task, Trajectory


@pytree
class HistoryRegression(FeatureRegression):
    """Index h holds the moves that led to step h. Nothing leads to step 0, which is never read.

    Pooled, the only index holds the moves of all steps, one after another.
    """

    # φ of the action taken, or zero if the episode ended there, so that V(s') drops out.
    taken: Float[Array, "steps blocks block dim"]
    reached: Float[Array, "steps blocks dim actions block"]
    weights: Float[Array, "steps blocks block"] | None
    forbidden: Bool[Array, "steps blocks actions block"] | None
    # ‖φ‖² in the Σ⁻¹ norm, kept current; None where it is cheaper to rebuild it for each plan.
    variances: Float[Array, "steps blocks actions block"] | None
    horizon: int = static()

    @classmethod
    def _empty(cls, task: Task, shared: Regression, options: Options) -> Self:
        assert options.episodes is not None
        block, moves = history_block(task.actions * task.dim), task.horizon // options.steps
        lead = (options.steps, -(-options.episodes * moves // block))
        pairs = (*lead, task.actions, block)
        track = cls._tracks_variances(task, options) and moves == 1
        return cls(
            **cls._prior(task, shared, options, defer=False),
            taken=jnp.zeros((*lead, block, task.dim), jnp.float32),
            reached=jnp.zeros((*lead, task.dim, task.actions, block), jnp.float32),
            weights=jnp.zeros((*lead, block), jnp.float64) if options.weighted else None,
            forbidden=jnp.zeros(pairs, bool) if task.masked else None,
            variances=jnp.zeros(pairs, jnp.float64) if track else None,
            horizon=task.horizon,
        )

    @property
    def _moves(self) -> int:
        """How many an episode adds at one index."""
        return self.horizon // len(self.taken)

    def zero_values(self) -> Array:
        return jnp.zeros(self.taken.shape[1:3], jnp.float32)

    def _over_blocks(self, h: Array, body: Callable[[Array, Any], Any], start: Any) -> Any:
        """Loop over the filled blocks of the moves that lead to step h."""
        _, blocks, block, _ = self.taken.shape
        used = lax.div(most_of_any_run(self.episodes) * self._moves + (block - 1), jnp.int32(block))
        used = jnp.where((h > 0) & (h < self.horizon), jnp.minimum(used, blocks), 0)
        return lax.fori_loop(jnp.int32(0), used, body, start)

    def _sums(self, h: Any, next_values: Array, rewards: bool) -> Array:
        def accumulate(b: Array, sofar: Array) -> Array:
            values = take(next_values, b).astype(jnp.float64)
            if self.weights is not None:
                values *= take(self.weights, h + 1, b)
            return sofar + vecmat(values, self.taken, h + 1, b)

        later = self._over_blocks(h + 1, accumulate, jnp.zeros(self.weight_shape, jnp.float64))
        return self._with_rewards(h, later, rewards)

    def _block(self, h: Array, b: Array) -> Points:
        def variance() -> Array:
            if self.variances is None:
                return Points.of(take(self.reached, h, b), self._width_root(h)).variance()
            return jnp.abs(take(self.variances, h, b).astype(jnp.float32)).T

        return Points(lambda w: vecmat(w.astype(jnp.float32), self.reached, h, b).T, variance)

    def along(self, task: Task, trajectory: Trajectory) -> Points:
        return self._along(_taken(trajectory).astype(jnp.float64))

    def evaluate(
        self, task: Task, h: Array, q: Callable[[Points], Any], value: Callable[..., Any] = maxima
    ) -> tuple[Any, None]:
        def one_block(b: Array, values: Any) -> Any:
            shape = self.taken.shape[2], task.actions
            tables = jax.tree.map(lambda x: checked_q(x, shape), q(self._block(h, b)))
            found = value(tables, None if self.forbidden is None else ~take(self.forbidden, h, b))
            return jax.tree.map(lambda sofar, new: put(sofar, new, b), values, found)

        tables = jax.eval_shape(lambda: q(self._block(h, h)))
        return self._over_blocks(
            h, one_block, jax.tree.map(lambda _: self.zero_values(), tables)
        ), None

    def _add(
        self, task: Task, seen: Trajectory, weights: Array | None
    ) -> tuple[Self, Array | None]:
        phi, (_, blocks, block, _) = _taken(seen), self.taken.shape
        room = (self.episodes + 1) * self._moves <= blocks * block
        rewards = jnp.where(room, seen.rewards, jnp.nan)  # nothing can be raised under jit
        new, gains, leverages = self._observe(phi.astype(jnp.float64), rewards, weights)
        goes_on = seen.next_states.any(axis=(1, 2))
        moves = {
            "taken": jnp.where(goes_on[:, None], phi, 0),
            "reached": seen.next_states.swapaxes(1, 2),
        }
        if self.weights is not None:
            moves["weights"] = jnp.ones(task.horizon) if weights is None else weights
            new = dataclasses.replace(new, weights=self._decayed(self.weights))
        if self.forbidden is not None:
            if seen.next_available is None:
                raise ValueError("this simulator has a mask, so a Trajectory needs next_available=")
            moves["forbidden"] = ~seen.next_available & goes_on[:, None]
        if self._moves > 1:

            def one(h: Array, data: Self) -> Self:
                move = {name: take(x, h)[None] for name, x in moves.items()}
                return data._stored(move, self.episodes * self._moves + h)

            return lax.fori_loop(jnp.int32(0), jnp.int32(task.horizon), one, new), leverages
        moves = {name: jnp.roll(x, 1, axis=0) for name, x in moves.items()}
        new = new._stored(moves, self.episodes)
        if self.variances is not None:
            whitened = dot(new.width_roots(), moves["reached"].astype(jnp.float64))
            new = new._shrunk(gains)._stored({"variances": (whitened**2).sum(1)}, self.episodes)
        return new, leverages

    def _stored(self, moves: dict[str, Array], position: Array) -> Self:
        block, slot = jnp.divmod(position, self.taken.shape[2])

        def store(name: str, move: Array) -> Array:
            between = () if name == "taken" else (None,) * (move.ndim - 1)
            return put(getattr(self, name), move, None, block, *between, slot)

        return dataclasses.replace(self, **{name: store(name, x) for name, x in moves.items()})

    def _shrunk(self, gains: Array) -> Self:
        def one_step(h: Array, table: Array) -> Array:
            def one_block(b: Array, table: Array) -> Array:
                return add(table, -(vecmat(take(gains, h), self.reached, h, b) ** 2), h, b)

            return self._over_blocks(h, one_block, table)

        table = lax.fori_loop(jnp.int32(1), jnp.int32(self.horizon), one_step, self.variances)
        return dataclasses.replace(self, variances=table)


def _taken(seen: Trajectory) -> Float[Array, "steps dim"]:
    return seen.states[jnp.arange(len(seen.actions), dtype=jnp.int32), seen.actions]
