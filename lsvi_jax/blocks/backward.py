"""The building block that plans: value iteration from the last step to the first."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from lsvi_jax.blocks.history import HistoryRegression, one_state
from lsvi_jax.blocks.plan import Closure, FittedQ, Plan
from lsvi_jax.blocks.regression import Elementwise, Points, Regression, checked_q, tabulate
from lsvi_jax.kernels.policy import Greedy, Soft, backward, follow, greedy, masked
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.precision import narrowed
from lsvi_jax.task import Task


def backward_pass(
    task: Task,
    data: Regression | None,
    fit: Callable[[Array, PyTree], PyTree],
    q: Callable[[Array, PyTree, Points], PyTree],
    *,
    tables: int = 1,
    policy: Callable[[Array, PyTree], ArrayLike] | None = None,
) -> Plan:
    """For h = H − 1 … 0, fit the next step's values, evaluate Q, and take V_h = max_a Q.

    Args:
        task: the problem, as the algorithm's methods get it.
        data: the regression that supplies `phi`. An algorithm with its own estimate of a finite
            model passes None: `phi` is then None, and `next_values` is an array [S].
        fit: `fit(h, next_values)` returns any pytree, usually from `data.fit(h, next_values)`.
            The plan's `extra` holds the results of all steps, stacked.
        q: `q(h, fitted, phi)` returns Q at some pairs, from `phi.predict(weights)` and
            `phi.width()`. `fitted` is that step's result, in float32. In a finite model the pairs
            are the whole table [S,A].
        tables: if above 1, `q` returns a tuple of that many Qs and `next_values` is a tuple too.
            Without a `policy`, the plan is greedy in the first.
        policy: `policy(h, q)` returns probabilities π for what `q` returned, which has a row for
            each state and the actions last. The plan follows π, and each table's V is Σ_a π·Q.
            Forbidden actions are then left out, and each row is rescaled to 1.
    """
    if policy is not None and not callable(policy):
        raise TypeError("policy must be a function of (h, q). For a table, lambda h, q: table[h]")
    if data is None and task.states is None:
        raise ValueError("a simulator's states cannot be listed, so data must be a Regression")
    zero = jnp.zeros(task.states, jnp.float32) if data is None else data.zero_values()

    def evaluate(h: Array, fitted: PyTree) -> tuple[PyTree, Greedy | Soft | None]:
        """Return each table's V_h, and what a finite model's plan keeps of the step."""
        q_h = (Elementwise if isinstance(q, Elementwise) else partial)(q, h, fitted)
        policy_h = None if policy is None else partial(policy, h)
        if isinstance(data, HistoryRegression):
            return data.values(task, h, q_h, policy_h), None
        if data is not None and policy is None:
            qs = tabulate(q_h, data._pairs(task, h, fitted))
        else:
            qs = q_h(None if data is None else data.points(task, h))
            qs = jax.tree.map(lambda x: checked_q(x, (task.states or 0, task.actions)), qs)
        mask = None if task.available is None else take(task.available, h)
        if policy_h is not None:
            soft = follow(policy_h, qs, mask)
            return soft.values, soft
        leaves, structure = jax.tree.flatten(qs)
        found = [greedy(masked(x, mask), jnp.asarray(task.tolerance, jnp.float32)) for x in leaves]
        return jax.tree.unflatten(structure, [x.values for x in found]), found[0]

    def backup(next_values: PyTree, h: Array) -> tuple[PyTree, PyTree]:
        fitted = fit(h, next_values)
        values, found = evaluate(h, narrowed(fitted))
        if jax.tree.structure(values) != jax.tree.structure(next_values):
            wanted = "one array" if tables == 1 else f"a tuple of {tables} arrays"
            raise ValueError(f"with tables={tables}, q must return {wanted}")
        return values, (fitted, found)

    _, (fits, found) = backward(backup, zero if tables == 1 else (zero,) * tables, task.horizon)
    log_det = None if data is None else data.log_det
    tolerance = jnp.asarray(task.tolerance, jnp.float32)
    plan = Plan(fits, None, tolerance, None, log_det, actions=task.actions, masked=task.masked)
    if isinstance(data, HistoryRegression):
        roots = narrowed(data.root_blocks())
        return plan.replace(function=_at_new_states(task, q, policy, narrowed(fits), roots))
    return plan.replace(tables=found) if policy is None else plan.replace(soft=found)


def _at_new_states(
    task: Task,
    q: Callable[..., PyTree],
    policy: Callable[..., ArrayLike] | None,
    fits: PyTree,
    roots: Array,
) -> FittedQ:
    def tables(h: Array, fits: PyTree, roots: Array, features: Array) -> PyTree:
        fitted = jax.tree.map(lambda x: take(x, h), fits)
        return q(h, fitted, one_state(features, roots, h))

    def first(*arguments: PyTree) -> Array:
        return jax.tree.leaves(tables(*arguments))[0]

    def followed(h: Array, fits: PyTree, roots: Array, features: Array, mask: Array | None) -> Soft:
        assert policy is not None
        qs = jax.tree.map(lambda x: x.astype(jnp.float32), tables(h, fits, roots, features))
        column = jax.tree.map(lambda x: x[:, None], (qs, mask))
        return jax.tree.map(lambda x: x[..., 0], follow(partial(policy, h), *column))

    features = jax.ShapeDtypeStruct((task.actions, task.dim), jnp.float32)
    mask = jax.ShapeDtypeStruct((task.actions,), bool) if task.masked else None
    example = jnp.int32(0), fits, roots, features
    soft = None if policy is None else Closure.of(followed, *example, mask)
    return FittedQ(fits, roots, Closure.of(first, *example), soft)
