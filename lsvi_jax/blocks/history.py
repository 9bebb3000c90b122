"""`Regression` for a simulator: the features of every next state, stored in pages."""

import dataclasses
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from lsvi_jax.blocks.dense import FeatureRegression
from lsvi_jax.blocks.regression import Options, Points, Regression, checked_q
from lsvi_jax.kernels.policy import follow, masked
from lsvi_jax.kernels.ridge import variances
from lsvi_jax.primitives.indexing import Index, add, check_index, put, take
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.primitives.products import (
    blocks,
    dot,
    grouped_sums,
    largest,
    matvec,
    most_of_any_run,
    spread,
    vecmat,
)
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.task import Task, Trajectory

T = TypeVar("T")
# While a run is rehearsed: what to tell of each trajectory that goes into per-action blocks.
on_per_action_data: ContextVar[Callable[[Trajectory], None] | None]
on_per_action_data = ContextVar("on_per_action_data", default=None)


@pytree
class HistoryRegression(FeatureRegression, form="history"):
    """A simulator's, which stores every move. A plan reads only the pages that hold some.

    Index h holds the moves that led to step h. Nothing leads to step 0, which is never read.
    Pooled, the only index holds the moves of all steps, one after another.

    A state is stored as rows of one block's length. With general features it has a row for each
    action. With a block for each action it has the one row ψ, which every block reads.
    """

    # The row of the action taken, or zero if the episode ended there, so that V(s') drops out.
    taken: Float[Array, "steps pages page block"]
    played: Int[Array, "steps pages page"] | None  # the block of that row, if there are several
    reached: Float[Array, "steps pages block rows page"]
    weights: Float[Array, "steps pages page"] | None
    forbidden: Bool[Array, "steps pages actions page"] | None
    # ‖φ‖² in the Σ⁻¹ norm, kept current; None where it is cheaper to rebuild it for each plan.
    variances: Float[Array, "steps pages actions page"] | None
    # Σ c·φ of the moves after which V is 0: those that ended an episode, and all at the last step.
    # Pooled, row 0 serves the other steps and row 1 the last.
    endings: Float[Array, "steps dim"]
    horizon: int = static()

    @classmethod
    def _empty(cls, task: Task, shared: Regression, options: Options) -> Self:
        assert options.episodes is not None
        # A task whose sizes were replaced has other features than the simulator's.
        count = task.actions if task.dim == task.actions * (task.action_dim or 0) else 1
        block, rows = task.dim // count, task.actions // count
        # A page pays for a turn of the loop and fits the cache. The run's length has no say, so
        # that a continued run rounds exactly like a longer one.
        page = min(256, max(32, 2**14 // (task.dim * rows) // 16 * 16, 128 * (count > 1)))
        lead = options.steps, -(-options.episodes * (task.horizon // options.steps) // page)
        pairs = (*lead, task.actions, page)
        track = cls._tracks_variances(task, shared, options) and options.steps == task.horizon
        return cls(
            **cls._prior(task, shared, options, block, defer=False),
            taken=jnp.zeros((*lead, page, block), jnp.float32),
            played=jnp.zeros((*lead, page), jnp.int32) if count > 1 else None,
            reached=jnp.zeros((*lead, block, rows, page), jnp.float32),
            weights=jnp.zeros((*lead, page), jnp.float64) if shared.weighted else None,
            forbidden=jnp.zeros(pairs, bool) if task.masked else None,
            variances=jnp.zeros(pairs, jnp.float64) if track else None,
            endings=jnp.zeros((max(options.steps, min(2, task.horizon)), task.dim), jnp.float64),
            horizon=task.horizon,
        )

    @property
    def _moves(self) -> int:
        """How many an episode adds at one index."""
        return self.horizon // len(self.taken)

    def zero_values(self) -> Array:
        # The last column stays 0. It shows what a caller's function of V makes of that.
        _, pages, page, _ = self.taken.shape
        return jnp.zeros((pages, page + 1), jnp.float32)

    def _filled(self, h: Array) -> Array:
        """Return how many of the moves that lead to step h are stored."""
        return self.episodes * self._moves

    def _over_pages(self, h: Array, body: Callable[[Array, T], T], start: T) -> T:
        """Loop over the filled pages of the moves that lead to step h."""
        _, pages, page, _ = self.taken.shape
        used = lax.div(most_of_any_run(self._filled(h)) + (page - 1), jnp.int32(page))
        used = jnp.where((h > 0) & (h < self.horizon), jnp.minimum(used, pages), 0)
        return lax.fori_loop(jnp.int32(0), used, body, start)

    def _sums(self, h: ArrayLike, next_values: Array, rewards: bool) -> Array:
        check_index("h", h, self.horizon)
        h = jnp.asarray(h, jnp.int32)

        def accumulate(p: Array, sofar: Array) -> Array:
            values = take(next_values, p, slice(-1)).astype(jnp.float64)
            if self.weights is not None:
                values *= take(self.weights, h + 1, p)
            return self._with_page(sofar, values, h + 1, p)

        row = h if self._moves == 1 else h == self.horizon - 1
        ended = (next_values[0, -1] * take(self.endings, row)).reshape(-1, self.taken.shape[3])
        return self._with_rewards(h, self._over_pages(h + 1, accumulate, ended).ravel(), rewards)

    def _with_page(self, sums: Array, values: Array, h: Array, p: Array) -> Array:
        """Add Σ value·φ over one page of the moves that lead to step h."""
        if self.played is None:
            return sums + vecmat(values, self.taken, h, p)
        return grouped_sums(sums, values, take(self.taken, h, p), take(self.played, h, p))

    def _page(self, h: Array, p: Array) -> Points:
        _, _, page, block = self.taken.shape

        def predict(weights: Array) -> Array:
            each = jax.vmap(lambda w: vecmat(w, self.reached, h, p))
            return each(weights.astype(jnp.float32).reshape(-1, block)).reshape(-1, page).T

        def variance() -> Array:
            if self.variances is None:
                return _row_variances(take(self.reached, h, p), self._width_root(h)).T
            return jnp.abs(take(self.variances, h, p).astype(jnp.float32)).T

        return Points(predict, variance)

    def along(self, task: Task, trajectory: Trajectory) -> Points:
        return self._along(self._rows_played(trajectory).astype(jnp.float64))

    def values(
        self,
        task: Task,
        h: Array,
        q: Callable[[Points], PyTree],
        policy: Callable[..., ArrayLike] | None,
    ) -> PyTree:
        """Return V_h of each of the tables that `q` gives, at every stored state."""

        def one_page(p: Array, values: PyTree) -> PyTree:
            shape = self.taken.shape[2], task.actions
            tables = jax.tree.map(lambda x: checked_q(x, shape), q(self._page(h, p)))
            mask = None if self.forbidden is None else ~take(self.forbidden, h, p)
            if policy is None:
                found = jax.tree.map(lambda table: largest(masked(table, mask)), tables)
            else:
                found = follow(policy, tables, mask).values
            return jax.tree.map(lambda sofar, new: put(sofar, new, p, slice(-1)), values, found)

        tables = jax.eval_shape(lambda: q(self._page(h, h)))
        zeros = jax.tree.map(lambda _: self.zero_values(), tables)
        return self._over_pages(h, one_page, zeros)

    def _add(
        self, task: Task, seen: Trajectory, weights: Array | None
    ) -> tuple[Self, Array | None]:
        phi, block = self._rows_played(seen), self.taken.shape[3]
        (rows, whole), psi, which = _as_rows(jnp.asarray(seen.next_states), block), phi, None
        if self.played is not None:
            which = jnp.asarray(seen.actions, jnp.int32)
            psi = _of_actions(phi.reshape(len(phi), -1, block), which)
            whole &= (phi == spread(psi, which, phi.shape[1])).all()
            self._require_form(seen, whole, "e_a ⊗ ψ(s) with a finite ψ")
            psi = jnp.where(whole, psi, jnp.nan)
        room = (self.episodes + 1) * self._moves <= math.prod(self.taken.shape[1:3])
        rewards = jnp.where(room, seen.rewards, jnp.nan)  # nothing can be raised under jit
        new, gains, leverages = self._observe(psi.astype(jnp.float64), which, rewards, weights)
        goes_on = rows.any(axis=(1, 2))
        new = new._with_endings(phi, goes_on, weights)
        moves = {"taken": jnp.where(goes_on[:, None], psi, 0), "reached": rows}
        if which is not None:
            moves["played"] = which
        if self.weights is not None:
            moves["weights"] = jnp.ones(len(psi)) if weights is None else weights
            new = dataclasses.replace(new, weights=self._decayed(self.weights))
        if (forbidden := self._forbidden(seen, goes_on)) is not None:
            moves["forbidden"] = forbidden
        if self._moves > 1:

            def one(h: Array, data: Self) -> Self:
                move = {name: take(x, h)[None] for name, x in moves.items()}
                return data._stored(move, self.episodes * self._moves + h)

            return lax.fori_loop(jnp.int32(0), jnp.int32(self._moves), one, new), leverages
        moves = {name: jnp.roll(x, 1, axis=0) for name, x in moves.items()}
        new = new._stored(moves, self.episodes)
        if self.variances is not None and gains is not None:
            fresh = jax.vmap(_row_variances)(jnp.float64(moves["reached"]), new.root_blocks())
            new = new._shrunk(gains, which)._stored({"variances": fresh}, self.episodes)
        return new, leverages

    @staticmethod
    def _rows_played(seen: Trajectory) -> Float[Array, "steps dim"]:
        return _of_actions(seen.states, seen.actions)

    @staticmethod
    def _require_form(seen: Trajectory, holds: Array, form: str) -> None:
        if (listener := on_per_action_data.get()) is not None:
            listener(seen)
        if not is_traced(holds) and not holds:
            raise ValueError(
                f"these features are not {form}, as the simulator's are. For others, make the "
                "regression from dataclasses.replace(task, action_dim=None)"
            )

    def _forbidden(self, seen: Trajectory, goes_on: Array) -> Bool[Array, "steps actions"] | None:
        if self.forbidden is None:
            return None
        if seen.next_available is None:
            raise ValueError("this simulator has a mask, so a Trajectory needs next_available=")
        return ~seen.next_available & goes_on[:, None]

    def _with_endings(self, phi: Array, goes_on: Array, weights: Array | None) -> Self:
        phi = phi.astype(jnp.float64) if weights is None else weights[:, None] * phi
        if self._moves == 1:
            more = jnp.where((goes_on & (np.arange(len(phi)) < len(phi) - 1))[:, None], 0, phi)
        else:
            more = jnp.stack([jnp.where(goes_on[:, None], 0, phi).sum(axis=0), phi.sum(axis=0)])
        return dataclasses.replace(self, endings=self._decayed(self.endings) + more)

    def _stored(self, moves: dict[str, Array], position: Array) -> Self:
        page, slot = jnp.divmod(position, self.taken.shape[2])

        def store(name: str, move: Array) -> Array:
            between = () if name == "taken" else (None,) * (move.ndim - 1)
            return put(getattr(self, name), move, None, page, *between, slot)

        return dataclasses.replace(self, **{name: store(name, x) for name, x in moves.items()})

    def _shrunk(self, gains: Array, which: Array | None) -> Self:
        """Lower each stored variance by (φ·gain)², which is zero outside the block that changed."""

        def one_step(h: Array, table: Array) -> Array:
            def one_page(p: Array, table: Array) -> Array:
                drops = vecmat(take(gains, h), self.reached, h, p) ** 2
                actions = None if which is None else take(which, h)
                return add(table, -drops, h, p, actions)

            return self._over_pages(h, one_page, table)

        table = lax.fori_loop(jnp.int32(1), jnp.int32(self.horizon), one_step, self.variances)
        return dataclasses.replace(self, variances=table)


def _of_actions(rows: Float[Array, "steps actions n"], actions: Array) -> Float[Array, "steps n"]:
    return jnp.asarray(rows)[jnp.arange(len(actions), dtype=jnp.int32), actions]


def one_state(
    features: Float[Array, "actions dim"], roots: Float[Array, "steps dim block"], h: Array
) -> Points:
    """Return the actions of one state, which need not be stored, at step h."""
    (actions, dim), block = features.shape, roots.shape[2]

    def of_any_features() -> Array:
        parts = features.T.reshape(-1, block, actions)
        return jax.vmap(variances)(blocks(take(roots, h)), parts).sum(axis=0)

    def variance() -> Array:
        if block == dim:
            return _row_variances(features.T, roots, h)
        if block == 1:  # Σ is diagonal
            return jnp.sum((features * take(roots, h).T) ** 2, axis=1)
        rows, whole = _as_rows(features, block)
        other = most_of_any_run(~whole)
        return lax.cond(other, of_any_features, lambda: _row_variances(rows, roots, h))

    return Points(lambda weights: vecmat(weights.astype(features.dtype), features.T), variance)


def _as_rows(
    features: Float[Array, "*steps actions dim"], block: int
) -> tuple[Float[Array, "*steps block rows"], Bool[Array, ""]]:
    """Return the rows that stand for a state, and whether they hold all of its features.

    With one block each action has a row. With a block for each action, all read the one row ψ.
    """
    actions, dim = features.shape[-2:]
    if block == dim:
        return features.mT, jnp.asarray(True)
    psi, own = features[..., :1, :block], jnp.eye(actions, dtype=bool)[:, :, None]
    parts = features.reshape(*features.shape[:-1], actions, block)
    return psi.mT, jnp.abs(parts - jnp.where(own, psi[..., None, :], 0)).sum() == 0


def _row_variances(
    rows: Float[Array, "block rows *states"], roots: Array, *index: Index
) -> Float[Array, "actions *states"]:
    """Return ‖root·φ‖² for the root roots[index], [dim, block], in the rows' dtype."""
    if rows.size == len(rows) and rows.dtype == roots.dtype:
        whitened = matvec(roots, rows.ravel(), *index)
    else:
        whitened = dot(take(roots, *index).astype(rows.dtype), rows.reshape(len(rows), -1))
    return jnp.sum(whitened.reshape(-1, *rows.shape) ** 2, axis=1).reshape(-1, *rows.shape[2:])
