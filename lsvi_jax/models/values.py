"""Exact values of finite models: of the best policy, and of given ones.

Concrete arguments are checked, and computed in float64 NumPy. Traced ones are computed in JAX, and
give NaN if they are invalid.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.blocks.plan import Plan
from lsvi_jax.models import unending
from lsvi_jax.models.finite import LinearMDP, require_single
from lsvi_jax.models.loop import LoopTables
from lsvi_jax.models.parts import (
    ROW_TOLERANCE,
    AnyArray,
    Parts,
    largest,
    on_step,
    scan,
    squeeze_steps,
)
from lsvi_jax.models.reading import read_array
from lsvi_jax.models.switching import Switching
from lsvi_jax.primitives.digest import edition_of
from lsvi_jax.primitives.meshes import on_any_mesh
from lsvi_jax.primitives.precision import as_numpy, is_traced, unshared
from lsvi_jax.primitives.pytrees import Scalar
from lsvi_jax.task import Task

Policy = Plan | ArrayLike  # an agent's plan, or action probabilities [H,S,A] or [S,A]
Value = float | AnyArray  # an array for a stack or a batch, and when it is traced

_BLOCK = 2**22  # numbers held at once for a batch of policies
LEAST_LEAK = 2**-34  # of 1 − discount, by which a value's rounding is divided


def require_finite(mdp: object) -> LinearMDP:
    if isinstance(mdp, Switching):
        raise TypeError(
            "this needs a model that stays the same in every episode, not a switching one. Pass "
            "one of its `models`"
        )
    if not isinstance(mdp, LinearMDP):
        raise TypeError(f"exact values need a finite model, not a {type(mdp).__name__}")
    return mdp


def _number(value: AnyArray) -> Value:
    return value if is_traced(value) or np.ndim(value) else float(value)


@on_any_mesh
def optimal_value(mdp: LinearMDP, *, discount: Scalar | None = None) -> Value:
    """Return V* under the start distribution: a float or, for a stack of models, an array.

    Args:
        mdp: a finite model, or a stack of them.
        discount: γ in [0, 1), for the value Σ γᵗ·r_t of a stationary model that never ends. The
            horizon is then ignored. By default the rewards of the H steps are added up. This is
            not an agent's `discount`, which makes it forget old data.
    """
    if discount is not None:
        return _unending(mdp, require_finite(mdp)._checked, discount)
    if (tables := require_finite(mdp)._tables) is not None:
        return _number(tables.optimum)
    parts = mdp._checked
    q = parts.optimal_q() if is_traced(mdp) else mdp.optimal_q
    return _number((parts.initial * largest(q[..., 0, :, :])).sum(axis=-1))


@on_any_mesh
def optimal_gain(mdp: LinearMDP) -> Value:
    """Return the best mean reward per step in the long run, under the start distribution.

    The horizon is ignored. The model may be periodic, and its gain may depend on the start.

    Args:
        mdp: a stationary finite model, or a stack of them.
    """
    return _unending(mdp, require_finite(mdp)._checked, None)


def _unending(mdp: LinearMDP, parts: Parts, discount: Scalar | None, table: Any = None) -> Value:
    if not (parts.steady and parts.rewards.shape[-3] == 1):
        raise ValueError(
            "a value without a horizon needs a model that is the same at every step"
            + (". Under jit only shapes show that" if is_traced(mdp) else "")
            + ". Build it from arrays that have no axis of steps, with horizon=1 if any will do"
        )
    leak = None if discount is None else _leak(discount)
    if parts.xp is jnp or is_traced(leak):
        parts = parts if parts.xp is jnp else parts.on_device()
        leak, table = jax.tree.map(lambda x: jnp.asarray(x, parts.initial.dtype), (leak, table))

    def solve(parts: Parts, table: Any) -> Any:
        return unending.solve(parts, leak, None if table is None else table[..., 0, :, :])

    width = parts.states if unending.is_small(parts, unending.FEW_STATES) else 1
    value = solve(parts, None) if table is None else _in_blocks(solve, parts, table, width)
    if parts.xp is np and np.isnan(value).any():
        remedy = "a smaller discount" if discount is not None else "optimal_value with discount="
        cause = "it mixes too slowly, or depends on chances that are too small for float64"
        if parts.factored and min(x.min() for x in parts.factored) < 0:
            cause += ", or that the rounding of its signed factors could hide"
            remedy += ", factors that were computed in float64, or from_tables with features="
        raise ValueError(f"this model's value cannot be found accurately: {cause}. Use {remedy}")
    return _number(value)


def _leak(discount: Any) -> Any:
    if np.ndim(discount := read_array("discount", discount)):
        raise ValueError("discount must be one number. Use jax.vmap for several")
    valid = (discount >= 0) & (discount < 1)
    if is_traced(discount):
        return (1 - discount) * jnp.where(valid & (1 - discount >= LEAST_LEAK), 1, jnp.nan)
    if not valid:
        raise ValueError(
            f"discount must be at least 0 and below 1, not {discount:g}. Leave it out for the sum "
            "over the horizon, or use optimal_gain for the mean reward per step. Here it weighs "
            "future rewards; an agent's discount= is another thing, and forgets old data"
        )
    if 1 - discount < LEAST_LEAK:
        raise ValueError(
            f"a discount within {LEAST_LEAK:.0e} of 1 leaves float64 no accurate value. "
            "Use optimal_gain, which is the limit of (1 − discount) × the value"
        )
    return 1 - float(discount)


def uniform_policy(mdp: LinearMDP) -> np.ndarray:
    """Return the policy that is uniform over the available actions, [steps,S,A]."""
    allowed = mdp.available[:1] if mdp._parts.available is None else mdp._parts.available
    return as_numpy(allowed / allowed.sum(axis=2, keepdims=True))


def settled_plan(task: Task, plan: Plan) -> Plan:
    """Return a plan under the task's mask and ties, if it was made for a model of these sizes."""
    if task.states is None:
        return plan.settled(unshared(task))
    if plan.function is not None:
        raise TypeError("this plan was made for a simulator, and the model is finite")
    table = plan.q_values if plan.chances is None else plan.chances.mT
    if table.shape != (shape := (task.horizon, task.states, task.actions)):
        hint = ". Use jax.vmap for a stack of plans" * (table.ndim > 3)
        raise ValueError(
            f"the plan is for [H,S,A] = {table.shape}, but the model has {shape}{hint}"
        )
    return plan.settled(unshared(task))


def read_policy(mdp: LinearMDP, policy: Policy) -> tuple[Parts, Any]:
    """Return the model's arrays and the policy's chances [...,steps,S,A], both in NumPy or JAX."""
    parts = require_finite(mdp)._checked
    if isinstance(policy, Plan):
        require_single(mdp, "a plan")
        chances = settled_plan(mdp.task, policy).probabilities
        chances = chances if is_traced(chances) else np.asarray(chances, float)
        policy = chances if is_traced(chances) else chances / chances.sum(axis=-1, keepdims=True)
    table = read_array("policy", policy)
    shape, given = (parts.horizon, parts.states, parts.actions), table.shape
    if given[-2:] != shape[1:] or given[-3:-2] not in ((), (1,), shape[:1]):
        raise ValueError(
            f"policy must hold action probabilities of shape {shape} or {shape[1:]}, not {given}. "
            f"For chosen actions, pass np.eye({mdp.actions})[actions]. A batch is [...,H,S,A], or "
            "[...,1,S,A] for policies that ignore the step"
        )
    if parts.stack and given[:-3] not in ((), parts.stack):
        raise ValueError(
            f"a stack of {parts.stack} models takes one policy, or one for each, not a batch of "
            f"{given[:-3]}. For every pairing, map over the policies with jax.vmap"
        )
    table = table if table.ndim > 2 else table[None]
    if is_traced((mdp, table)):
        # A concrete model takes on the policy's precision.
        dtype = float if is_traced(mdp) else jnp.promote_types(jnp.asarray(policy).dtype, "f4")
        parts, table = parts.on_device(dtype), jnp.asarray(table, dtype)
    allowed = True if parts.available is None else parts.available
    improper = (table.min(axis=-1) < 0) | ~(abs(table.sum(axis=-1) - 1) <= ROW_TOLERANCE)
    forbidden = ((table > 0) > allowed).any(axis=-1)
    if parts.xp is jnp:  # a factor, so that the gradient is NaN too
        invalid = (improper | forbidden).any(axis=(-2, -1))[..., None, None, None]
        return parts, table * jnp.where(invalid, jnp.nan, 1).astype(table.dtype)
    for bad, fault in ((improper, "is no distribution"), (forbidden, "plays a forbidden action")):
        for *batch, h, s in np.argwhere(bad)[:1].tolist():
            row = np.broadcast_to(table, (*bad.shape, parts.actions))[*batch, h, s]
            raise ValueError(
                f"the policy {f'{batch} ' if batch else ''}at step {h}, state {s} {fault}: "
                f"{row}. Its chances must sum to 1 over the available actions"
            )
    return parts, table


def policy_table(mdp: LinearMDP, policy: ArrayLike) -> np.ndarray:
    """Return one policy's checked action probabilities as [H,S,A]."""
    require_single(require_finite(mdp), "this")
    parts, table = read_policy(mdp, policy)
    if table.ndim > 3:
        raise ValueError(f"this needs one policy, not a batch of shape {table.shape}")
    return parts.xp.broadcast_to(table, (parts.horizon, *table.shape[1:]))


def _in_blocks(function: Any, parts: Parts, table: Any, width: int = 1) -> Any:
    """Return `function(parts, table)`. NumPy takes a batch of policies a few at a time."""
    slots = max(width, 1 if parts.successors is None else parts.successors.shape[-1])
    size, batch = max(1, _BLOCK // (parts.states * parts.actions * slots)), table.shape[:-3]
    if parts.xp is jnp or parts.stack or math.prod(batch) <= size:
        return function(parts, table)
    flat = table.reshape(-1, *table.shape[-3:])
    found = np.concatenate([function(parts, flat[i : i + size]) for i in range(0, len(flat), size)])
    return found.reshape(*batch, *found.shape[1:])


def _start(parts: Parts, table: AnyArray) -> AnyArray:
    """Return the start distribution, once for each policy."""
    return parts.xp.broadcast_to(parts.initial, (*(parts.stack or table.shape[:-3]), parts.states))


def _in_loop(mdp: LinearMDP, policy: Policy) -> bool:
    """A run scores an agent's plan in every round, so there the model's float32 tables do it."""
    ready = require_finite(mdp)._tables is not None
    return ready and isinstance(policy, Plan) and is_traced(mdp) and not mdp._stack


def _from_tables(method: Any, mdp: LinearMDP, plan: Any) -> Any:
    plan = settled_plan(mdp.task, plan)
    with edition_of(plan):
        return jnp.where(plan.is_finite(), method(mdp._tables, plan.policy), jnp.nan).astype(float)


@on_any_mesh
def policy_value(mdp: LinearMDP, policy: Policy, *, discount: Scalar | None = None) -> Value:
    """Return V^π under the start distribution.

    Concrete arguments give a float or, for a batch, an array, computed in float64. Under jit, vmap
    and grad nothing can be raised, so a policy that is no distribution over the available actions
    gives NaN.

    Args:
        mdp: a finite model, or a stack of them.
        policy: a `Plan`, or action probabilities [H,S,A] or [S,A]. A batch of those is
            [...,H,S,A] or [...,1,S,A].
        discount: as in `optimal_value`. The policy must then be the same at every step.
    """
    if discount is not None:
        parts, table = read_policy(mdp, policy)
        if (table := squeeze_steps(table, -3)).shape[-3] > 1:
            raise ValueError(
                "a discounted value needs one policy for all steps, [S,A]. To follow the first "
                "step's for ever, pass probabilities[0] or plan.probabilities[0]"
            )
        return _unending(mdp, parts, discount, table)
    if _in_loop(mdp, policy):
        return _from_tables(LoopTables.value, mdp, policy)
    return _number(_in_blocks(_value, *read_policy(mdp, policy)))


def _value(parts: Parts, table: AnyArray) -> AnyArray:
    def step(values: Any, h: Any) -> tuple[Any, None]:
        return (on_step(table, h, -3) * parts.backup(h, values, forbidden=0)).sum(axis=-1), None

    start = _start(parts, table)
    values, _ = scan(step, parts.xp.zeros_like(start), parts.horizon, reverse=True)
    return (start * values).sum(axis=-1)


@on_any_mesh
def occupancy(mdp: LinearMDP, policy: Policy) -> AnyArray:
    """Return the chance that a policy meets each state and action at each step, [H,S,A].

    Its product with any table of rewards or costs, summed, is the policy's value for that table.

    Args:
        mdp: a finite model, or a stack of them.
        policy: a `Plan`, action probabilities [H,S,A] or [S,A], or a batch as in `policy_value`.
    """
    if _in_loop(mdp, policy):
        return _from_tables(LoopTables.occupancy, mdp, policy).mT
    return _in_blocks(_visits, *read_policy(mdp, policy))


def _visits(parts: Parts, table: AnyArray) -> AnyArray:
    def step(here: Any, h: Any) -> tuple[Any, Any]:
        pairs = here[..., None] * on_step(table, h, -3)
        return parts.push(h, pairs), pairs

    return parts.xp.moveaxis(scan(step, _start(parts, table), parts.horizon)[1], 0, -3)
