"""Values without a horizon, in a stationary model: discounted ones, and the optimal gain.

Any model gets value iteration, whose last change bounds its own error. A small one then gets policy
iteration, which is exact however slowly the chain mixes. A result that neither can vouch for is
NaN. The methods are those of Puterman, Markov Decision Processes (1994), chapters 6, 8 and 9.

As in `parts`, one text serves NumPy and JAX, and a stack. A `discount` of None asks for the gain.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lsvi_jax.models.parts import ROW_TOLERANCE, Parts, einsum, largest, matvec, while_loop
from lsvi_jax.primitives.precision import in_float64

SMALL_STATES, SMALL_TABLE = 1024, 2**24  # up to these, the table [S,A,S] is built
_WORK = 2**32  # multiplications for value iteration on a larger model
_TOLERANCE = 1e-12  # relative to the rewards
_STEP = 0.75  # of value iteration. A whole step would never settle on a periodic chain


class Solution(NamedTuple):
    value: Any  # under the start distribution
    policy: Any  # [S,A]
    limit: Any = None  # P*, the long-run distribution from each state, [S,S]


def is_small(parts: Parts) -> bool:
    return parts.states <= SMALL_STATES and parts.states**2 * parts.actions <= SMALL_TABLE


def most_sweeps(parts: Parts) -> int:
    if is_small(parts):
        return 8 * parts.states
    width = parts.dim if parts.probabilities is None else parts.probabilities.shape[-1]
    return int(np.clip(_WORK // (parts.states * parts.actions * width), 2**13, 2**20))


def solve(parts: Parts, discount: Any, policy: Any = None) -> Any:
    """Return the value of a policy [S,A] or, by default, of the best one."""
    if parts.xp is np:
        return _solution(parts, discount, policy).value
    return _differentiable(parts, discount, policy).value


def _solution(parts: Parts, discount: Any, policy: Any) -> Solution:
    if not is_small(parts):
        return _value_iteration(parts, discount, policy)
    if policy is not None:
        return Solution(
            _under_start(parts, _discounted(parts, _table(parts), discount, policy)), policy
        )
    rough = _value_iteration(parts, discount, None)
    if discount is not None:
        return _policy_iteration(parts, discount, rough.policy)
    exact = _multichain_policy_iteration(parts, rough.policy)
    return exact._replace(
        value=parts.xp.where(parts.xp.isnan(exact.value), rough.value, exact.value)
    )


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


def _value_iteration(parts: Parts, discount: Any, policy: Any) -> Solution:
    xp, expect, rewards = parts.xp, _expectation(parts), parts.at(parts.rewards, 0)
    gamma = 1 if discount is None else discount
    anything = xp.ones_like(rewards) * (_allowed(parts, rewards) > -np.inf)

    def change(values: Any) -> tuple[Any, Any]:
        q = rewards + gamma * expect(values)
        best = largest(_allowed(parts, q)) if policy is None else (policy * q).sum(axis=-1)
        return best - values, q

    def sweep(carry: Any) -> Any:
        left, values = carry
        values = values + _STEP * change(values)[0]
        return left - 1, values - values[..., :1]  # a constant has no say, and would cost digits

    def double(carry: Any) -> Any:
        done, values, _ = carry
        values = while_loop(xp, lambda c: c[0] > 0, sweep, (done, values))[1]
        step, q = change(values)
        followed = _greedy(parts, q) if policy is None else policy
        # A policy earns per step at least the least change that it can meet, and none earns more
        # than the largest change that any can meet.
        met = _met(parts, followed, done)
        low = xp.where(met, step, np.inf).min(axis=-1)
        met = _met(parts, anything, done) if policy is None else met
        high = xp.where(met, step, -np.inf).max(axis=-1)
        allowed = _TOLERANCE * abs(_mean_reward(parts, followed)) + 1e-14 * abs(values)
        value = xp.where(high - low <= (met * allowed).max(axis=-1), (low + high) / 2, np.nan)
        if discount is not None:
            value = _under_start(parts, values) + value / (1 - discount)
        return 2 * done, values, Solution(value, followed)

    def unsettled(carry: Any) -> Any:
        done, values, found = carry
        valid = xp.isfinite(values[..., 0])
        return (done <= max(16, most_sweeps(parts))) & (xp.isnan(found.value) & valid).any()

    first = 0 * (anything if policy is None else anything * policy)
    carry = np.int32(16), first[..., 0], Solution(first[..., 0, 0] + np.nan, first)
    return while_loop(xp, unsettled, double, carry)[2]


def _met(parts: Parts, policy: Any, steps: Any) -> Any:
    """Return the states that a policy can meet, or all if that many steps do not find them."""

    def grow(carry: Any) -> Any:
        left, _, met = carry
        wider = met | parts.can_follow(0, met[..., None] & (policy > 0))
        return left - 1, (wider != met).any(axis=-1), wider

    first = parts.xp.broadcast_to(parts.initial > 0, policy.shape[:-1])
    carry = steps, parts.xp.ones(first.shape[:-1], bool), first
    _, growing, met = while_loop(parts.xp, lambda c: (c[0] > 0) & c[1].any(), grow, carry)
    return met | growing[..., None]


# Policy iteration, on the whole table.


def _table(parts: Parts) -> Any:
    """Return P as [S,A,S], with rows that sum to 1."""
    xp = parts.xp
    if parts.probabilities is None:
        phi, psi = parts.at(parts.features, 0), parts.at(parts.factors, 0)
        table, size = (einsum("...sad,...dt->...sat", f(phi), f(psi)) for f in (xp.asarray, abs))
        # Where signed terms cancel, what rounding leaves must not become a way out of a trap.
        table = xp.where(table < ROW_TOLERANCE / 10 * size, 0, table)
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


def _policy_iteration(parts: Parts, discount: Any, policy: Any) -> Solution:
    xp, table = parts.xp, _table(parts)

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


def _multichain_policy_iteration(parts: Parts, policy: Any) -> Solution:
    """Improve each state's gain or, among the actions that keep it, its bias."""
    xp, table, rewards = parts.xp, _table(parts), parts.at(parts.rewards, 0)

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
        proven = ~changes.any(axis=(-2, -1)) & (slack <= 1e-6 * scale)[..., 0, 0]
        found = Solution(xp.where(proven, _under_start(parts, gain), np.nan), policy, limit)
        return (left - 1) * changes.any(), xp.where(changes, better, policy), found

    blank = Solution(policy[..., 0, 0], policy, _chain(table, policy))
    first = np.int32(100 + parts.states), policy, blank
    return while_loop(xp, lambda c: c[0] > 0, improve, first)[2]


# In JAX the search runs in float64, whatever the caller's setting. The derivative is that of the
# policy found.


@jax.custom_jvp
@jax.jit
@in_float64
def _differentiable(parts: Parts, discount: Any, policy: Any) -> Solution:
    dtype, wide = parts.initial.dtype, functools.partial(jax.tree.map, jnp.float64)
    if policy is not None:
        policy = wide(policy) / wide(policy).sum(axis=-1, keepdims=True)
    found = _solution(parts.on_device(jnp.float64), wide(discount), policy)
    return jax.tree.map(lambda x: x.astype(dtype), found)


@_differentiable.defjvp
def _(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    found = _differentiable(*primals)

    def value(parts: Parts, discount: Any, policy: Any) -> Any:
        policy = found.policy if policy is None else policy
        poison = jnp.where(jnp.isnan(found.value), jnp.nan, 1).astype(policy.dtype)
        values = _smooth_values(parts, discount, policy, found.limit)
        return poison * (parts.initial * values).sum(axis=-1)

    slope = jax.jvp(value, primals, tangents)[1]
    return found, jax.tree.map(jnp.zeros_like, found)._replace(value=slope)


def _smooth_values(parts: Parts, discount: Any, policy: Any, limit: Any) -> Any:
    """Return a policy's values, by operations that have derivatives."""
    if limit is not None:
        # With A = I − P + P*, the limit of any nearby P with the same classes is A⁻¹·P*·A⁻¹.
        inverse = functools.partial(_solved, parts, _chain(_table(parts), policy) - limit)
        return inverse(matvec(limit, inverse(_mean_reward(parts, policy))))
    if discount is None:
        raise ValueError(
            f"the gain has a derivative for up to {SMALL_STATES:,} states, with S²·A at most "
            f"{SMALL_TABLE:,}. For a larger model, use optimal_value with a discount near 1"
        )
    if is_small(parts):
        return _discounted(parts, _table(parts), discount, policy)
    expect = _expectation(parts)
    terms = jnp.log(jnp.finfo(policy.dtype).eps) / jnp.log(lax.stop_gradient(discount))

    def series(apply: Any, b: Any) -> Any:
        count = jnp.ceil(terms).astype(jnp.int32) + 1
        return lax.fori_loop(jnp.int32(0), count, lambda _, x: b + x - apply(x), b)

    def apply(values: Any) -> Any:
        return values - discount * (policy * expect(values)).sum(axis=-1)

    return lax.custom_linear_solve(apply, _mean_reward(parts, policy), series, series)
