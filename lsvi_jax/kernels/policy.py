"""The backward pass over the steps, and policies. Tables have the actions on their first axis."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from lsvi_jax.kernels.sampling import count_up_to, draw
from lsvi_jax.kernels.units import least_tying
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.products import largest, total
from lsvi_jax.primitives.pytrees import Scalar, pytree, static
from lsvi_jax.primitives.replaceable import replaceable

Out = TypeVar("Out")
Values = TypeVar("Values")
# A set of actions is a word in which bit a stands for action a or, past this many, a mask.
WORD = 32


@replaceable
def backward(
    backup: Callable[[Values, Array], tuple[Values, Out]], terminal: Values, horizon: int
) -> tuple[Values, Out]:
    """Apply `backup(V_{h+1}, h) -> (V_h, out)` from the last step to the first."""
    return lax.scan(backup, terminal, jnp.arange(horizon, dtype=jnp.int32), reverse=True)


def as_mask(best: Array, actions: int) -> Bool[Array, "actions *states"]:
    if actions > WORD:
        return best
    return (best >> np.arange(actions, dtype=np.uint32).reshape(-1, *(1,) * best.ndim)) & 1 == 1


def as_word(mask: Bool[Array, "actions *states"]) -> Array:
    """Undo `as_mask`, for at most `WORD` actions."""
    bits = 2 ** np.arange(len(mask), dtype=np.uint32).reshape(-1, *(1,) * (mask.ndim - 1))
    return total(jnp.where(mask, bits, 0))


class Greedy(NamedTuple):
    q: Float[Array, "actions *states"]
    values: Float[Array, "*states"]
    best: Array  # the set of actions that tie with the best


@replaceable
def greedy(q: Float[Array, "actions *states"], tolerance: Array) -> Greedy:
    values = largest(q)
    best = q >= least_tying(values, tolerance)
    return Greedy(q, values, as_word(best) if len(q) <= WORD else best)


def masked(q: Array, available: Array | None) -> Array:
    return q if available is None else jnp.where(available, q, -jnp.inf)


class Soft(NamedTuple):
    """A policy that need not be greedy."""

    q: Float[Array, "actions *states"]  # the first table
    values: PyTree  # Σ_a π·Q, for each table
    chances: Float[Array, "actions *states"]


def follow(policy: Callable[[PyTree], ArrayLike], tables: PyTree, available: Array | None) -> Soft:
    """Return π = policy(tables) over the available actions, and its values. Tables are [A,S]."""
    first = jax.tree.leaves(tables)[0]
    stand_in = None
    if available is not None:
        # −inf would turn a policy such as softmax(Q + 0·Q') to NaN, and a forbidden action's own Q
        # could take all the probability. So it shows the Qs of the worst action that is allowed.
        worst = lax.argmin(jnp.where(available, first, jnp.inf), 0, np.int32)
        stand_in = jnp.arange(len(first))[:, None] == worst
        tables = jax.tree.map(
            lambda q: jnp.where(available, q, total(jnp.where(stand_in, q, 0))), tables
        )
    given = jnp.asarray(policy(jax.tree.map(jnp.transpose, tables)), first.dtype)
    if given.shape not in (shape := first.shape[::-1], shape[1:], (1, len(first))):
        raise ValueError(
            f"policy must return a probability for each pair, shape {shape}, not {given.shape}"
        )
    chances = jnp.broadcast_to(given, shape).T
    if available is not None and stand_in is not None:
        allowed = jnp.where(available, chances, 0)
        chances = jnp.where(total(allowed) == 0, stand_in * total(chances), allowed)
    chances = jnp.where(chances < 0, jnp.nan, chances)
    chances /= total(chances)

    def value(q: Array) -> Array:
        return total(chances * jnp.where((chances == 0) & (q == -jnp.inf), 0, q))

    return Soft(masked(first, available), jax.tree.map(value, tables), chances)


def _masked_mean(mask: Array, table: Array) -> Array:
    return total(jnp.where(mask, table, 0)) / total(mask.astype(table.dtype))


def _running_count(best: Array, actions: int) -> Int[Array, " actions"]:
    """Return how many of the actions up to each one are in a state's set."""
    if actions > WORD:
        return jnp.cumsum(best, dtype=jnp.int32)
    up_to = (2 ** np.arange(1, actions + 1, dtype=np.uint64) - 1).astype(np.uint32)
    return jnp.bitwise_count(best & up_to).astype(jnp.int32)


def choose(
    best: Array, actions: int, u: Array, epsilon: Scalar | None, available: Array | None
) -> Int[Array, ""]:
    """Return the action that the uniform draw `u` selects in one state."""
    counts = _running_count(best, actions)
    if epsilon is None:
        # With a NaN there is no best action, and the last one stands in.
        return count_up_to(counts[:-1], (u * counts[-1]).astype(jnp.int32))
    allowed = jnp.arange(1, actions + 1) if available is None else jnp.cumsum(available)
    exploit = counts[:-1].astype(u.dtype) / counts[-1].astype(u.dtype)
    explore = allowed[:-1].astype(u.dtype) / allowed[-1].astype(u.dtype)
    return count_up_to(exploit + epsilon * (explore - exploit), u)


@pytree
class GreedyPolicy:
    """Uniform over each state's best actions or, with chance `epsilon`, over all available."""

    best: Array  # [H,S] words, or [H,A,S] masks
    epsilon: Scalar | None
    available: Bool[Array, "steps actions states"] | None  # only with an epsilon
    actions: int = static()

    def act(self, h: Array, state: Array, u: Array) -> Int[Array, ""]:
        index = (h, state) if self.actions <= WORD else (h, None, state)
        available = None if self.available is None else take(self.available, h, None, state)
        return choose(take(self.best, *index), self.actions, u, self.epsilon, available)

    def is_defined(self) -> Array:
        """A state whose value is not finite has no best action."""
        return (self.best if self.actions <= WORD else jax.vmap(largest)(self.best)).min() > 0

    def average(self, h: Array, table: Float[Array, "actions states"]) -> Float[Array, " states"]:
        mean = _masked_mean(as_mask(take(self.best, h), len(table)), table)
        if self.epsilon is None:
            return mean
        if self.available is None:
            anywhere = total(table) / len(table)
        else:
            anywhere = _masked_mean(take(self.available, h), table)
        return mean + jnp.asarray(self.epsilon, mean.dtype) * (anywhere - mean)

    def spread(self, h: Array, here: Float[Array, " states"]) -> Float[Array, "actions states"]:
        """Share each state's chance among its actions: the transpose of `average`."""

        def evenly(mask: Array) -> Array:
            return jnp.where(mask, here / total(mask.astype(here.dtype)), 0)

        pairs = evenly(as_mask(take(self.best, h), self.actions))
        if self.epsilon is None:
            return pairs
        mask = self.available
        anywhere = here / self.actions if mask is None else evenly(take(mask, h))
        return pairs + jnp.asarray(self.epsilon, here.dtype) * (anywhere - pairs)


@pytree
class TablePolicy:
    chances: Float[Array, "steps actions states"]

    def act(self, h: Array, state: Array, u: Array) -> Int[Array, ""]:
        return draw(jnp.cumsum(take(self.chances, h, None, state).astype(u.dtype)), u)

    def is_defined(self) -> Array:
        return jnp.isfinite(self.chances).all()

    def average(self, h: Array, table: Float[Array, "actions states"]) -> Float[Array, " states"]:
        return total(take(self.chances, h).astype(table.dtype) * table)

    def spread(self, h: Array, here: Float[Array, " states"]) -> Float[Array, "actions states"]:
        return take(self.chances, h).astype(here.dtype) * here


Policy = GreedyPolicy | TablePolicy
