"""The building block that plans: value iteration from the last step to the first."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lsvi_jax.blocks.closures import Closure
from lsvi_jax.blocks.history import HistoryRegression
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.points import Points
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.kernels.backup import backward
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.pytrees import pytree
from lsvi_jax.task import Task, View


def backward_pass(
    task: Task,
    data: Regression,
    fit: Callable[[Array, Any], Any],
    q: Callable[[Array, Any, Points], Any],
    *,
    tables: int = 1,
) -> Plan:
    """For h = H − 1 … 0, fit the next step's values, evaluate Q, and take V_h = max_a Q.

    Args:
        fit: `fit(h, next_values)` returns any pytree, usually from `data.fit(h, next_values)`.
            The plan's `extra` holds the results of all steps, stacked.
        q: `q(h, fitted, phi)` returns Q at some pairs, from `phi.predict(weights)` and
            `phi.width()`. `fitted` is that step's result, in float32. In a finite model the pairs
            are the whole table [S,A].
        tables: if above 1, `q` returns a tuple of that many Qs and `next_values` is a tuple too.
            The policy follows the first.
    """

    def backup(next_values: Any, h: Array) -> tuple[Any, Any]:
        fitted = fit(h, next_values)
        values, found = data.evaluate(task, h, lambda phi: q(h, narrowed(fitted), phi))
        if jax.tree.structure(values) != jax.tree.structure(next_values):
            wanted = "one array" if tables == 1 else f"a tuple of {tables} arrays"
            raise ValueError(f"with tables={tables}, q must return {wanted}")
        return values, (fitted, found and found[0])

    zero = data.zero_values()
    _, (fits, greedy) = backward(backup, zero if tables == 1 else (zero,) * tables, task.horizon)
    function = None
    if isinstance(data, HistoryRegression):
        function = FittedQ.of(task, q, narrowed(fits), narrowed(data.width_roots()))
    tolerance = jnp.asarray(task.tolerance, jnp.float32)
    return Plan(fits, None, tolerance, None, data.log_det, greedy, None, function, task.actions)


def narrowed(tree: Any) -> Any:
    """Return `tree` with float32 in the place of float64."""
    leaves = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.float64 else x, leaves)


@pytree
class FittedQ:
    """A simulator's Q, at states that have not been seen yet."""

    fits: Any
    roots: Float[Array, "steps dim dim"]
    closure: Closure

    @classmethod
    def of(cls, task: Task, q: Callable[..., Any], fits: Any, roots: Array) -> "FittedQ":
        def first(h: Array, fits: Any, roots: Array, features: Array) -> Array:
            fitted = jax.tree.map(lambda x: take(x, h), fits)
            return jax.tree.leaves(q(h, fitted, Points.of(features.T, take(roots, h))))[0]

        features = jax.ShapeDtypeStruct((task.actions, task.dim), jnp.float32)
        return cls(fits, roots, Closure.of(first, jnp.int32(0), fits, roots, features))

    def __call__(self, step: Array, view: View, /) -> Float[Array, " actions"]:
        return self.closure(step, self.fits, self.roots, view.features)
