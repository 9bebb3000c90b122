"""`Regression` for a finite model with general features. Its size does not grow with the data."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lsvi_jax.blocks.covariance import FeatureRegression
from lsvi_jax.blocks.points import Points
from lsvi_jax.blocks.regression import Options, Regression
from lsvi_jax.blocks.tables import Pairs, evaluate_table
from lsvi_jax.kernels.arrivals import FREE, arrive, arrived_sums
from lsvi_jax.kernels.bonus import shrink_variances, table_variances
from lsvi_jax.primitives.feature_table import FeatureTable
from lsvi_jax.primitives.indexing import add_each, take, take_each
from lsvi_jax.primitives.products import narrow, project_once, vecmat
from lsvi_jax.primitives.pytrees import pytree
from lsvi_jax.task import Task, Trajectory

_MANY_STATES = 256  # with fewer, reading every row costs less than finding those in use


def _features(task: Task) -> FeatureTable:
    assert task.features is not None
    return task.features


@pytree
class DenseRegression(FeatureRegression, form="dense"):
    next_sums: Float[Array, "steps states dim"]  # Σ c·onehot(s')·φᵀ
    # Among many states, the order of those rows; otherwise None, and row s belongs to state s.
    arrivals: Int[Array, "steps states"] | None
    # ‖φ‖² in the Σ⁻¹ norm, kept current; None where it is cheaper to rebuild it for each plan.
    variances: Float[Array, "steps pairs"] | None

    @classmethod
    def _empty(cls, task: Task, shared: Regression, options: Options) -> Self:
        assert task.states is not None
        columns, steps = _features(task).exact_columns(), options.steps
        prior = jnp.sum(jnp.square(columns), axis=1) / shared.ridge
        variances = jnp.broadcast_to(prior, (steps, prior.shape[1]))
        needs_roots = options.discounted or "log_det" in options.keep or steps < task.horizon
        many = task.states >= _MANY_STATES and steps == task.horizon
        defer = options.plan_every > task.dim and not needs_roots
        return cls(
            **cls._prior(task, shared, options, task.dim, defer),
            next_sums=jnp.zeros((steps, task.states, task.dim), jnp.float64),
            arrivals=jnp.full((steps, task.states), FREE, jnp.int32) if many else None,
            variances=variances if cls._tracks_variances(task, options) else None,
        )

    def zero_values(self) -> Array:
        return jnp.zeros(self.next_sums.shape[1], jnp.float32)

    def _sums(self, h: Any, next_values: Array, rewards: bool) -> Array:
        if self.arrivals is None:
            later = vecmat(next_values.astype(jnp.float64), self.next_sums, h)
        else:
            later = arrived_sums(next_values, self.next_sums, self.arrivals, h)
        return self._with_rewards(h, later, rewards)

    def points(self, task: Task, h: Any) -> Points:
        return self._pairs(task, h).by_state()

    def _pairs(self, task: Task, h: Any) -> Pairs:
        features = _features(task)

        def variances() -> Array:
            if self.variances is None:
                return table_variances(self._width_root(h), take(features.columns, h))
            return jnp.abs(narrow(take(self.variances, h)))  # 0 may round to below it

        points = Points(lambda weights: project_once(weights, features.columns, h), variances)
        return Pairs(points, features.columns.shape[2], self.next_sums.shape[1], task.actions)

    def along(self, task: Task, trajectory: Trajectory) -> Points:
        return self._along(take_each(_features(task).rows, trajectory.actions, trajectory.states))

    def evaluate(self, task: Task, h: Array, q: Callable[[Points], Any]) -> tuple[Any, Any]:
        return evaluate_table(task, h, q, self._pairs(task, h))

    def _add(
        self, task: Task, seen: Trajectory, weights: Array | None
    ) -> tuple[Self, Array | None]:
        phi = take_each(_features(task).rows, seen.actions, seen.states)
        new, gains, leverages = self._observe(phi, None, seen.rewards, weights)
        moved = phi if weights is None else weights[:, None] * phi
        arrivals, rows = self.arrivals, seen.next_states
        if arrivals is not None:
            arrivals, rows = arrive(arrivals, rows)
        next_sums = add_each(self._decayed(self.next_sums), moved, rows)
        variances = self.variances
        if variances is not None:
            variances = shrink_variances(variances, gains, _features(task))
        new = dataclasses.replace(new, next_sums=next_sums, arrivals=arrivals, variances=variances)
        return new, leverages
