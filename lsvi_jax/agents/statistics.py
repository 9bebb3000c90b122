"""What an agent remembers, in three forms that answer the same questions of the backward pass.

- `regress(h, V)`: the ridge weights for the targets r + V(s').
- `perturbation(h, key)`: a draw from N(0, Σ_h⁻¹).
- `evaluate(task, h, q_of)`: V_h wherever the previous step's regression needs it, and Q if finite.
- `observe(task, trajectory)`: add an episode; also returns each step's ‖φ‖² in the old Σ⁻¹ norm.

Sums and anything that can cancel are float64. Tables that are made afresh for each plan are
float32. Pooled statistics have a single step, which answers for all. The third form, for
simulators, is in `history`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.agents.points import FeaturePoints, OneHotPoints, Points
from lsvi_jax.kernels.bonus import fresh_variances, shrink_variances
from lsvi_jax.kernels.compilation import barrier
from lsvi_jax.kernels.indexing import add, put, take
from lsvi_jax.kernels.products import combine, expected, largest
from lsvi_jax.kernels.ridge import add_outer, inverse_roots, solve, update_root
from lsvi_jax.task import FeatureTable, Task, Trajectory, pytree

QFunction = Callable[[Points], Array]


def _steps(task: Task) -> Array:
    return jnp.arange(task.horizon, dtype=jnp.int32)


def _with_values(q: Array, as_table: Callable[[Array], Array] = jnp.asarray) -> tuple[Array, Array]:
    # Without the barriers XLA computes Q again for each of its readers.
    q = as_table(barrier(q))
    return barrier(largest(q)), q


@pytree
class OneHotStatistics:
    """Counts. Σ is diagonal, and each action lists only the next states that it has seen."""

    ridge: Float[Array, ""]
    visits: Int[Array, "steps actions states"]
    reward_sums: Float[Array, "steps actions states"]
    counts: Int[Array, "steps slots actions states"]
    successors: Int[Array, "steps slots actions states"] | None  # None: slot b is state b

    @classmethod
    def empty(cls, task: Task, steps: int, ridge: Array) -> Self:
        assert task.states is not None
        table = (task.actions, task.states)
        counts = jnp.zeros((steps, task.branching or task.states, *table), jnp.int32)
        visits = jnp.zeros((steps, *table), jnp.int32)
        successors = None if task.branching is None else counts
        return cls(ridge, visits, visits.astype(jnp.float64), counts, successors)

    def terminal_values(self) -> Array:
        return jnp.zeros(self.visits.shape[-1], jnp.float32)

    def points(self, task: Task | None, h: Array) -> OneHotPoints:
        visits = take(self.visits, h).astype(jnp.float32)
        return OneHotPoints(1 / (visits + self.ridge.astype(jnp.float32)))

    def regress(self, h: Array, next_values: Array) -> Array:
        later = expected(self.counts, self.successors, h, next_values)
        sums = take(self.reward_sums, h).astype(jnp.float32) + later
        return sums * self.points(None, h).diagonal

    def perturbation(self, h: Array, key: PRNGKeyArray) -> Array:
        variances = self.points(None, h).diagonal
        return jnp.sqrt(variances) * jax.random.normal(key, variances.shape, jnp.float32)

    def evaluate(self, task: Task, h: Array, q_of: QFunction) -> tuple[Array, Array | None]:
        return _with_values(q_of(self.points(task, h)))

    def observe(self, task: Task, trajectory: Trajectory) -> tuple[Self, Array]:
        def one(old: Self, inputs: Any) -> tuple[Self, Array]:
            h, (s, a, r, s_next) = inputs
            slot, successors = s_next, None
            if old.successors is not None:
                # Slots fill from the front, so count the used ones before the first match.
                used = take(old.counts, h, None, a, s) > 0
                other = take(old.successors, h, None, a, s) != s_next
                slots = jnp.arange(len(used), dtype=jnp.int32)
                slot = jnp.min(jnp.where(used & other, len(used) - 1, slots))
                successors = put(old.successors, s_next, h, slot, a, s)
            visits = add(old.visits, 1, h, a, s)
            sums, counts = add(old.reward_sums, r, h, a, s), add(old.counts, 1, h, slot, a, s)
            new = type(self)(old.ridge, visits, sums, counts, successors)
            return new, 1 / (old.ridge + (take(visits, h, a, s) - 1).astype(jnp.float64))

        return lax.scan(one, self, (_steps(task), trajectory))


@pytree
class Regression:
    roots: Float[Array, "steps dim dim"]  # rootᵀ·root = Σ⁻¹
    reward_sums: Float[Array, "steps dim"]  # Σ φ·r

    def _weights(self, h: Array, later: Array) -> Array:
        return solve(self.roots, h, take(self.reward_sums, h) + later)

    def perturbation(self, h: Array, key: PRNGKeyArray) -> Array:
        noise = jax.random.normal(key, self.reward_sums.shape[1:], jnp.float32)
        return combine(noise, self.roots, h)

    def _observe(self, phi: Array, rewards: Array) -> tuple[Self, Array, Array]:
        """Add each step's φ and reward. Also return the gains and leverages of `update_root`."""

        def one(roots: Array, h: Array) -> tuple[Array, tuple[Array, Array]]:
            roots, gain, leverage = update_root(roots, h, take(phi, h))
            return roots, (gain, leverage)

        roots, (gains, leverages) = lax.scan(one, self.roots, jnp.arange(len(phi), dtype=jnp.int32))
        sums = _add_rewards(self.reward_sums, phi, rewards)
        return dataclasses.replace(self, roots=roots, reward_sums=sums), gains, leverages


def _add_rewards(sums: Array, phi: Array, rewards: Array) -> Array:
    earned = phi * rewards[:, None]
    return sums + (earned if len(earned) == len(sums) else earned.sum(axis=0))


def _visit(features: FeatureTable, next_sums: Array, seen: Trajectory) -> tuple[Array, Array]:
    """Return each step's φ, and `next_sums` with them added."""
    phi = jax.vmap(take, (None, 0, 0))(features.rows, seen.actions, seen.states)

    def add_step(h: Array, sums: Array) -> Array:
        return add(sums, take(phi, h), h, take(seen.next_states, h))

    return phi, lax.fori_loop(0, len(phi), add_step, next_sums)


def empty_regression(steps: int, dim: int, ridge: Array) -> tuple[Array, Array]:
    root = jnp.eye(dim, dtype=jnp.float64) / jnp.sqrt(ridge)
    return jnp.broadcast_to(root, (steps, dim, dim)), jnp.zeros((steps, dim), jnp.float64)


@pytree
class DenseStatistics(Regression):
    """Sums over a finite model with general features."""

    next_sums: Float[Array, "steps states dim"]  # Σ onehot(s')·φᵀ
    # ‖φ‖² in the Σ⁻¹ norm, kept current; None where it is cheaper to rebuild it for each plan.
    variances: Float[Array, "steps pairs"] | None

    @classmethod
    def empty(cls, task: Task, steps: int, ridge: Array, track: bool) -> Self:
        assert task.features is not None
        assert task.states is not None
        prior = jnp.sum(task.features.blocks**2, axis=1).ravel() / ridge
        variances = jnp.broadcast_to(prior, (steps, len(prior))) if track else None
        next_sums = jnp.zeros((steps, task.states, task.dim), jnp.float64)
        return cls(*empty_regression(steps, task.dim, ridge), next_sums, variances)

    def terminal_values(self) -> Array:
        return jnp.zeros(self.next_sums.shape[1], jnp.float32)

    def points(self, task: Task, h: Array) -> FeaturePoints:
        assert task.features is not None
        columns = task.features.columns

        def variances() -> Array:
            if self.variances is None:
                return fresh_variances(take(self.roots, h), columns)
            return jnp.abs(take(self.variances, h).astype(jnp.float32))  # 0 may round to below it

        return FeaturePoints(columns, variances)

    def regress(self, h: Array, next_values: Array) -> Array:
        return self._weights(h, combine(next_values, self.next_sums, h))

    def evaluate(self, task: Task, h: Array, q_of: QFunction) -> tuple[Array, Array | None]:
        assert task.features is not None
        return _with_values(q_of(self.points(task, h)), task.features.table)

    def observe(self, task: Task, trajectory: Trajectory) -> tuple[Self, Array]:
        features = task.features
        assert features is not None

        phi, next_sums = _visit(features, self.next_sums, trajectory)
        new, gains, leverages = self._observe(phi, trajectory.rewards)
        variances = self.variances
        if variances is not None:
            variances = shrink_variances(variances, gains, features.blocks)
        return dataclasses.replace(new, next_sums=next_sums, variances=variances), leverages


@pytree
class DeferredStatistics:
    """`DenseStatistics` that only add to Σ, where plans are so rare that each can factorise it."""

    grams: Float[Array, "steps dim dim"]  # Σ
    reward_sums: Float[Array, "steps dim"]
    next_sums: Float[Array, "steps states dim"]

    @classmethod
    def empty(cls, task: Task, ridge: Array) -> Self:
        dense = DenseStatistics.empty(task, task.horizon, ridge, track=False)
        grams = jnp.broadcast_to(ridge * jnp.eye(task.dim, dtype=jnp.float64), dense.roots.shape)
        return cls(grams, dense.reward_sums, dense.next_sums)

    def factorised(self) -> DenseStatistics:
        return DenseStatistics(inverse_roots(self.grams), self.reward_sums, self.next_sums, None)

    def observe(self, task: Task, trajectory: Trajectory) -> tuple[Self, None]:
        assert task.features is not None
        phi, next_sums = _visit(task.features, self.next_sums, trajectory)
        sums = _add_rewards(self.reward_sums, phi, trajectory.rewards)
        return type(self)(add_outer(self.grams, phi, phi), sums, next_sums), None
