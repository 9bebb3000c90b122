"""Exact values of finite models: of the best policy, and of given ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from numpy.typing import ArrayLike

from lsvi_jax.backends.internals import is_tracer
from lsvi_jax.checks import real_array
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.switching import Switching
from lsvi_jax.models.transitions import ROW_TOLERANCE, Factors, on_step

_BLOCK = 2**22  # numbers held at once for a batch of policies


def require_finite(mdp: object) -> LinearMDP:
    if isinstance(mdp, Switching):
        raise TypeError(
            "this needs a model that stays the same in every episode, not a switching one. Pass "
            "one of its `models`"
        )
    if not isinstance(mdp, LinearMDP):
        raise TypeError(f"exact values need a finite model, not a {type(mdp).__name__}")
    return mdp


def optimal_value(mdp: LinearMDP) -> float:
    """Return V* under the start distribution."""
    return float(require_finite(mdp).initial @ mdp.optimal_q[0].max(axis=1))


def uniform_policy(mdp: LinearMDP) -> np.ndarray:
    """Return the policy that is uniform over the available actions, [steps,S,A]."""
    allowed = mdp.available[:1] if mdp._available is None else mdp._available
    return allowed / allowed.sum(axis=2, keepdims=True)


def _full_shape(mdp: LinearMDP, given: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape [...,H,S,A] that a policy's shape stands for."""
    shape = mdp.rewards.shape
    if given[-2:] != shape[1:] or given[-3:-2] not in ((), (1,), shape[:1]):
        raise ValueError(
            f"policy must hold action probabilities of shape {shape} or {shape[1:]}, not {given}. "
            f"For chosen actions, pass np.eye({mdp.actions})[actions]. A batch is [...,H,S,A], or "
            "[...,1,S,A] for policies that ignore the step"
        )
    return *given[:-3], *shape


def _faults(mdp: LinearMDP, table: Any) -> tuple[Any, Any]:
    """Say of each row whether it is no distribution, and whether it plays a forbidden action."""
    improper = (table.min(axis=-1) < 0) | (abs(table.sum(axis=-1) - 1) > ROW_TOLERANCE)
    allowed = mdp.available[:1] if mdp._available is None else mdp._available
    return improper, ((table > 0) & ~allowed).any(axis=-1)


def _checked(mdp: LinearMDP, policy: ArrayLike) -> np.ndarray:
    table = real_array("policy", policy)
    shape = _full_shape(mdp, table.shape)
    improper, forbidden = _faults(mdp, table if table.ndim > 2 else table[None])
    table = np.broadcast_to(table, shape)
    for bad, fault in ((improper, "is no distribution"), (forbidden, "plays a forbidden action")):
        for *batch, h, s in np.argwhere(bad)[:1].tolist():
            raise ValueError(
                f"the policy {f'{batch} ' if batch else ''}at step {h}, state {s} {fault}: "
                f"{table[*batch, h, s]}. Its chances must sum to 1 over the available actions"
            )
    return table


def policy_table(mdp: LinearMDP, policy: ArrayLike) -> np.ndarray:
    """Return one policy's checked action probabilities as [H,S,A]."""
    table = _checked(require_finite(mdp), policy)
    if table.ndim > 3:
        raise ValueError(f"this needs one policy, not a batch of shape {table.shape}")
    return table


def policy_value(mdp: LinearMDP, policy: ArrayLike) -> Any:
    """Return V^π under the start distribution, for action probabilities [H,S,A] or [S,A].

    One policy gives a float, and a batch [...,H,S,A] or [...,1,S,A] an array, both computed in
    float64. Under jit, vmap and grad the precision is the policy's. Nothing can be raised there, so
    a policy that is no distribution over the available actions gives NaN.
    """
    require_finite(mdp)
    if hasattr(type(policy), "q_values"):
        raise TypeError(
            "policy must hold action probabilities, not a plan. For its best actions, pass "
            f"np.eye({mdp.actions})[plan.q_values.argmax(-1)]"
        )
    if any(is_tracer(leaf) for leaf in jax.tree.leaves(policy)):
        table = jnp.asarray(policy)
        _full_shape(mdp, table.shape)
        table = table.astype(jnp.promote_types(table.dtype, jnp.float32))
        value = jnp.vectorize(lambda one: _traced_value(mdp, one), signature="(h,s,a)->()")
        return value(table if table.ndim > 2 else table[None])
    table = _checked(mdp, policy)
    if table.ndim == 3:
        return float(_values(mdp, table))
    model, flat = mdp._transitions, table.reshape(-1, *table.shape[-3:])
    slots = 1 if isinstance(model, Factors) else model.successors.shape[-1]
    size, values = max(1, _BLOCK // (mdp.states * mdp.actions * slots)), np.empty(len(flat))
    for at in range(0, len(flat), size):
        values[at : at + size] = _values(mdp, np.moveaxis(flat[at : at + size], 0, -1))
    return values.reshape(table.shape[:-3])


def _values(mdp: LinearMDP, table: np.ndarray) -> np.ndarray:
    """Evaluate policies [H,S,A], or [H,S,A,batch]."""
    values = np.zeros((mdp.states, *table.shape[3:]))
    rewards = mdp._rewards if table.ndim == 3 else mdp._rewards[..., None]
    for h in reversed(range(mdp.horizon)):
        q = on_step(rewards, h) + mdp._transitions.expect(h, values)
        values = (table[h] * q).sum(axis=1)
    return mdp.initial @ values


def _traced_value(mdp: LinearMDP, policy: Array) -> Array:
    """Evaluate one policy [steps,S,A] in JAX."""
    model = mdp._transitions

    def at(array: Any, h: Array, dtype: Any = policy.dtype) -> Array:
        # A copy, as JAX remembers its conversion of an array whatever the float64 setting.
        return jnp.asarray(array.astype(dtype))[h if len(array) > 1 else 0]

    def expect(h: Array, values: Array) -> Array:
        if isinstance(model, Factors):
            phi = at(model.features.reshape(-1, *model.features.shape[-3:]), h)
            weights = jnp.matmul(at(model.factors, h), values, precision="highest")
            return jnp.matmul(phi, weights, precision="highest")
        return (at(model.probabilities, h) * values[at(model.successors, h, np.int32)]).sum(axis=2)

    def step(values: Array, h: Array) -> tuple[Array, None]:
        q = at(mdp._rewards, h) + expect(h, values)
        if mdp._available is not None:
            q = jnp.where(at(mdp._available, h, bool), q, 0)
        return (at(policy, h) * q).sum(axis=1), None

    last = jnp.zeros(mdp.states, policy.dtype)
    values, _ = lax.scan(step, last, jnp.arange(mdp.horizon), reverse=True)
    improper, forbidden = _faults(mdp, policy)
    # A factor, so that the gradient is NaN too.
    poison = jnp.where(improper.any() | forbidden.any(), jnp.nan, 1)
    return poison * (mdp.initial.astype(policy.dtype) * values).sum()
