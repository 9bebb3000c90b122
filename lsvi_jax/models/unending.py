"""Values without a horizon, in a stationary model: discounted ones, and the optimal gain.

Some value iteration finds a first policy. Policy iteration then finds the best, and is exact
however slowly the chain mixes: here on the whole table, or else in `large`. A result that it cannot
vouch for is NaN. The methods are those of Puterman, Markov Decision Processes (1994), chapters 6,
8 and 9.

As in `parts`, one text serves NumPy and JAX, and a stack. `leak` is 1 − γ, which float32 holds
better than a γ near 1. None asks for the gain.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lsvi_jax.models.parts import ROW_TOLERANCE, Parts, einsum, largest, matvec, while_loop
from lsvi_jax.primitives.precision import in_float64, packed, unpacked

FEW_STATES = 256  # up to these, the search builds the table [S,A,S]
SMALL_STATES, SMALL_TABLE = 1024, 2**24  # and up to these, a derivative does
_FINE, _COARSE = 1e-13, ROW_TOLERANCE / 10  # what rounding leaves where signed terms cancel
_TOLERANCE = 1e-12  # relative to the rewards
_STEP = 0.75  # of value iteration. A whole step would never settle on a periodic chain


class Solution(NamedTuple):
    value: Any  # under the start distribution
    policy: Any  # [S,A]


def is_small(parts: Parts, states: int) -> bool:
    return parts.states <= states and parts.states**2 * parts.actions <= SMALL_TABLE


def solve(parts: Parts, leak: Any, policy: Any = None) -> Any:
    """Return the value of a policy [S,A] or, by default, of the best one."""
    if parts.xp is jnp:
        return _differentiable(parts, leak, policy).value
    search = _on_table if is_small(parts, FEW_STATES) else _without_table
    return search(parts, leak, policy).value


def _on_table(parts: Parts, leak: Any, policy: Any) -> Solution:
    xp, discount = parts.xp, 1 if leak is None else 1 - leak
    first = _value_iteration(parts, discount, 8 * parts.states) if policy is None else policy

    def solved(table: Any) -> Solution:
        if policy is not None:
            return Solution(_under_start(parts, _discounted(parts, table, discount, first)), first)
        if leak is not None:
            return _policy_iteration(parts, table, discount, first)
        return _multichain_policy_iteration(parts, table, first)

    if parts.probabilities is not None:
        return solved(_table(parts))
    # A tiny chance in signed factors may be only rounding. The answer must not depend on which.
    tables = xp.stack([_table(parts, _FINE), _table(parts)])
    if xp is np and np.array_equal(*tables):
        return solved(tables[0])
    both = (
        lax.map(solved, tables)
        if xp is jnp
        else Solution(*map(np.stack, zip(*map(solved, tables), strict=True)))
    )
    found, size = jax.tree.map(lambda x: x[1], both), abs(parts.rewards).max(axis=(-3, -2, -1))
    allowed = 1e-3 * abs(found.value) + ROW_TOLERANCE * size / (1 if leak is None else leak)
    return found._replace(
        value=xp.where(abs(both.value[0] - found.value) <= allowed, found.value, np.nan)
    )


def _without_table(parts: Parts, leak: Any, policy: Any) -> Solution:
    from lsvi_jax.models import large  # SciPy's solvers are slow to import

    leak, improve = float(leak or 0), policy is None
    first = _value_iteration(parts, 1 - leak, 300) if improve else policy
    lead = np.broadcast_shapes(parts.stack, first.shape[:-2])
    found = Solution(
        np.full(lead, np.nan), np.array(np.broadcast_to(first, (*lead, *first.shape[-2:])))
    )
    for i in np.ndindex(lead):
        one = jax.tree.map(operator.itemgetter(i[: len(parts.stack)]), parts)
        if np.isfinite(leak + one.initial.sum() + one.rewards.sum() + found.policy[i].sum()):
            given = one, leak, found.policy[i], improve, float(_rounding(one))
            found.value[i], found.policy[i] = large.solve(*given)
    return found


def _rounding(parts: Parts) -> Any:
    """Return how much of φ·Ψ may be rounding: more if they are float32, or rows miss a sum of 1."""
    if parts.probabilities is not None:
        return _FINE
    xp, phi, psi = parts.xp, parts.at(parts.phi, 0), parts.at(parts.factors, 0)
    sums, size = (
        einsum("...sad,...d->...sa", f(phi), f(psi).sum(axis=-1)) for f in (xp.asarray, abs)
    )
    uneven = ((abs(sums - 1) > _FINE * size) & (abs(sums - 1) < 0.5)).any(axis=(-2, -1))
    short = (phi.astype(np.float32) == phi).all(axis=(-3, -2, -1))
    short &= (psi.astype(np.float32) == psi).all(axis=(-2, -1))
    return xp.where(uneven | short, _COARSE, _FINE)


def _under_start(parts: Parts, values: Any) -> Any:
    return (parts.initial * values).sum(axis=-1) / parts.initial.sum(axis=-1)


def _allowed(parts: Parts, q: Any) -> Any:
    return (
        q if parts.available is None else parts.xp.where(parts.at(parts.available, 0), q, -np.inf)
    )


def _greedy(parts: Parts, q: Any) -> Any:
    q, actions = _allowed(parts, q), np.arange(parts.actions, dtype=np.int32)
    # argmax could not be compiled for a caller without float64.
    first = parts.xp.where(q < largest(q)[..., None], parts.actions, actions).min(axis=-1)
    return (first[..., None] == actions).astype(q.dtype)


def _mean_reward(parts: Parts, policy: Any) -> Any:
    return (policy * parts.at(parts.rewards, 0)).sum(axis=-1)


# Value iteration, which needs only P·V.


def _expectation(parts: Parts) -> Any:
    """Return V -> P·V, with rows that sum to 1: a long horizon multiplies what they miss."""
    sums = lax.stop_gradient(parts) if parts.xp is jnp else parts
    sums = sums.expect(0, parts.xp.ones_like(parts.initial))
    sums = parts.xp.where(abs(sums - 1) < 0.5, sums, 1)  # a forbidden action's row may be empty
    return lambda values: parts.expect(0, values) / sums


def _value_iteration(parts: Parts, discount: Any, sweeps: int) -> Any:
    """Return the greedy policy after that many sweeps, or once they all change V alike."""
    expect, rewards = _expectation(parts), parts.at(parts.rewards, 0)

    def sweep(carry: Any) -> Any:
        left, values, last = carry
        step = largest(_allowed(parts, rewards + discount * expect(values))) - values
        values, step = values + _STEP * step, step - step[..., :1]  # a constant has no say
        moving = (
            abs(step - last).max(axis=-1)
            > 1e-9 * abs(step).max(axis=-1) + 1e-14 * abs(values).max(axis=-1)
        ).any()
        return (left - 1) * moving, values - values[..., :1], step

    zero = 0 * parts.initial
    values = while_loop(parts.xp, lambda c: c[0] > 0, sweep, (np.int32(sweeps), zero, zero))[1]
    return _greedy(parts, rewards + discount * expect(values))


# Policy iteration, on the whole table.


def _table(parts: Parts, rounding: Any = None) -> Any:
    """Return P as [S,A,S], with rows that sum to 1."""
    xp = parts.xp
    if parts.probabilities is None:
        phi, psi = parts.at(parts.phi, 0), parts.at(parts.factors, 0)
        table, size = (einsum("...sad,...dt->...sat", f(phi), f(psi)) for f in (xp.asarray, abs))
        # Where signed terms cancel, what rounding leaves must not become a way out of a trap.
        rounding = _rounding(parts)[..., None, None, None] if rounding is None else rounding
        table = xp.where(table < rounding * size, 0, table)
    else:
        table = parts.at(parts.table(), 0)
    sums = (lax.stop_gradient(table) if xp is jnp else table).sum(axis=-1, keepdims=True)
    return table / xp.where(sums > 0, sums, 1)


def _chain(table: Any, policy: Any) -> Any:
    return einsum("...sa,...sat->...st", policy, table)


def _solved(parts: Parts, matrix: Any, vector: Any) -> Any:
    """Return (I − matrix)⁻¹·vector."""
    identity = parts.xp.eye(parts.states, dtype=matrix.dtype)
    return parts.xp.linalg.solve(identity - matrix, vector[..., None])[..., 0]


def _discounted(parts: Parts, table: Any, discount: Any, policy: Any) -> Any:
    return _solved(parts, discount * _chain(table, policy), _mean_reward(parts, policy))


def _policy_iteration(parts: Parts, table: Any, discount: Any, policy: Any) -> Solution:
    xp = parts.xp

    def improve(carry: Any) -> Any:
        _, policy, values = carry
        q = parts.at(parts.rewards, 0) + discount * einsum("...sat,...t->...sa", table, values)
        new_values = _discounted(parts, table, discount, new := _greedy(parts, q))
        # Asking for a strict rise ends the loop where actions tie up to rounding.
        rose = (new_values.sum(axis=-1) > values.sum(axis=-1))[..., None]
        return (
            rose.any(),
            xp.where(rose[..., None], new, policy),
            xp.where(rose, new_values, values),
        )

    first = np.True_, policy, _discounted(parts, table, discount, policy)
    _, policy, values = while_loop(xp, lambda c: c[0], improve, first)
    return Solution(_under_start(parts, values), policy)


def _limit(parts: Parts, chain: Any) -> Any:
    """Return P*, by squaring (I + P)/2. Nothing is subtracted, so the least chance is kept."""

    def square(carry: Any) -> Any:
        left, old = carry
        new = old @ old
        new = new / new.sum(axis=-1, keepdims=True)
        return (left - 1) * (abs(new - old) > 1e-9 * new).any(), new

    first = np.int32(1100), (parts.xp.eye(parts.states) + chain) / 2  # 2⁻¹¹⁰⁰ is zero
    return while_loop(parts.xp, lambda c: c[0] > 0, square, first)[1]


def _multichain_policy_iteration(parts: Parts, table: Any, policy: Any) -> Solution:
    """Improve each state's gain or, among the actions that keep it, its bias."""
    xp, rewards = parts.xp, parts.at(parts.rewards, 0)

    def improve(carry: Any) -> Any:
        left, policy, _ = carry
        chain, paid = _chain(table, policy), _mean_reward(parts, policy)
        gain = matvec(limit := _limit(parts, chain), paid)
        bias = _solved(parts, (1 - 1e-15) * chain - limit, paid - gain)
        scale = abs(paid).max(axis=-1)[..., None, None]
        # Comparing the gains of where each action ends up shows even the faintest way to a better.
        ends = table @ limit[..., None, :, :]
        apart = gain[..., None, :] - gain[..., None]
        apart = xp.where(abs(apart) > _TOLERANCE * scale, apart, 0)
        rise, size = (einsum("...sat,...st->...sa", ends, x) for x in (apart, abs(apart)))
        rise = _allowed(parts, rise - (policy * rise).sum(axis=-1, keepdims=True))
        noise = _TOLERANCE * (size + (policy * size).sum(axis=-1, keepdims=True))
        advantage = rewards + einsum("...sat,...t->...sa", table, bias) - (gain + bias)[..., None]
        advantage = xp.where(rise >= -noise, advantage, -np.inf)
        slack = _TOLERANCE * scale + 1e-13 * abs(bias).max(axis=-1)[..., None, None]
        by_gain = (rise > noise).any(axis=-1, keepdims=True)
        changes = by_gain | (advantage > slack).any(axis=-1, keepdims=True)
        better = _greedy(parts, xp.where(by_gain, xp.where(rise > noise, rise, -1), advantage))
        # With no change left, no policy gains more than `slack` above this one.
        proven = ~changes.any(axis=(-2, -1)) & (slack <= 1e-5 * scale)[..., 0, 0]
        found = Solution(xp.where(proven, _under_start(parts, gain), np.nan), policy)
        return (left - 1) * changes.any(), xp.where(changes, better, policy), found

    blank = Solution(policy[..., 0, 0], policy)
    first = np.int32(100 + parts.states), policy, blank
    return while_loop(xp, lambda c: c[0] > 0, improve, first)[2]


# In JAX the search runs in float64, whatever the caller's setting. The derivative is that of the
# policy found.


@jax.custom_jvp
@jax.jit
@in_float64
def _differentiable(parts: Parts, leak: Any, policy: Any) -> Solution:
    dtype, wide = parts.initial.dtype, functools.partial(jax.tree.map, jnp.float64)
    if policy is not None:
        policy = wide(policy) / wide(policy).sum(axis=-1, keepdims=True)
    search = _on_table if is_small(parts, FEW_STATES) else _on_host
    found = search(parts.on_device(np.float64), wide(leak), policy)
    return jax.tree.map(lambda x: x.astype(dtype), found)


def _on_host(parts: Parts, leak: Any, policy: Any) -> Solution:
    """Call `_without_table` on raw bits: the thread that calls back may not have float64."""

    def call(bits: Any) -> Solution:
        return packed(_without_table(*unpacked(jax.tree.map(np.asarray, bits), on_host=True)))

    lead = jnp.broadcast_shapes(parts.stack, () if policy is None else policy.shape[:-2])
    like = Solution(jnp.zeros(lead), jnp.zeros((*lead, parts.states, parts.actions)))
    bits = jax.pure_callback(
        call, packed(like), packed((parts, leak, policy)), vmap_method="sequential"
    )
    return unpacked(bits)


@_differentiable.defjvp
def _(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    found = _differentiable(*primals)

    def value(parts: Parts, leak: Any, policy: Any) -> Any:
        policy = found.policy if policy is None else policy
        # Unlike the value, the derivative has only the caller's precision.
        blurred = leak is not None and leak < 64 * jnp.finfo(policy.dtype).eps
        poison = jnp.where(jnp.isnan(found.value) | blurred, jnp.nan, 1).astype(policy.dtype)
        values = _smooth_values(parts, None if leak is None else 1 - leak, policy)
        return poison * (parts.initial * values).sum(axis=-1)

    slope = jax.jvp(value, primals, tangents)[1]
    return found, jax.tree.map(jnp.zeros_like, found)._replace(value=slope)


@jax.jit
@in_float64
def _exact_limit(parts: Parts, policy: Any) -> Any:
    parts = parts.on_device(np.float64)
    return _limit(parts, _chain(_table(parts), jnp.float64(policy))).astype(policy.dtype)


def _smooth_values(parts: Parts, discount: Any, policy: Any) -> Any:
    """Return a policy's values, by operations that have derivatives."""
    if discount is None and is_small(parts, SMALL_STATES):
        # With A = I − P + P*, the limit of any nearby P with the same classes is A⁻¹·P*·A⁻¹.
        limit = _exact_limit(*lax.stop_gradient((parts, policy)))
        inverse = functools.partial(_solved, parts, _chain(_table(parts), policy) - limit)
        return inverse(matvec(limit, inverse(_mean_reward(parts, policy))))
    if discount is None:
        raise ValueError(
            f"the gain has a derivative for up to {SMALL_STATES:,} states, with S²·A at most "
            f"{SMALL_TABLE:,}. For a larger model, use optimal_value with a discount near 1"
        )
    if is_small(parts, SMALL_STATES):
        return _discounted(parts, _table(parts), discount, policy)
    expect = _expectation(parts)
    terms = jnp.log(jnp.finfo(policy.dtype).eps) / jnp.log(lax.stop_gradient(discount))

    def series(apply: Any, b: Any) -> Any:
        count = jnp.ceil(terms).astype(jnp.int32) + 1
        return lax.fori_loop(jnp.int32(0), count, lambda _, x: b + x - apply(x), b)

    def apply(values: Any) -> Any:
        return values - discount * (policy * expect(values)).sum(axis=-1)

    return lax.custom_linear_solve(apply, _mean_reward(parts, policy), series, series)
