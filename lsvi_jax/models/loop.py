"""What a compiled loop reads of a finite model, and what it does with that.

It plays an episode, and it finds a policy's regret, value or occupancy. The tables have the actions
before the states, and are float32 where that is accurate enough. The agent reads only their `Task`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lsvi_jax.kernels.policy import Policy, backward
from lsvi_jax.kernels.sampling import (
    draw,
    draw_mixed,
    normals,
    open_uniforms,
    random_words,
    search_tree,
)
from lsvi_jax.kernels.units import RELATIVE, is_near_one, reward_size, reward_units
from lsvi_jax.models.parts import AnyArray, Parts, largest
from lsvi_jax.primitives.indexing import take, take_each
from lsvi_jax.primitives.precision import as_jax, namespace
from lsvi_jax.primitives.products import FeatureTable, expected, inner, project
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.primitives.replaceable import replaceable
from lsvi_jax.task import Task, Trajectory

# (step, what the agent sees of the state, a uniform draw) -> action
Actor = Callable[[Array, PyTree, Array], Array]

_FEW_STATES = 8  # among so few, counting moves to every state can beat looking up a list of them
_MANY_MOVES, _MOST_ENTRIES, _MOST_ACTIONS = 1024, 2**23, 128
_LOOKUP_COST = 4  # a successor is looked up in the time that so many entries of a row are read
_SPELT_OUT = 64  # up to this many states, a product with the whole table beats scattering


@pytree
class FactoredDynamics:
    """P_h(s'|s,a) = φ(s,a)·Ψ_h(s')."""

    factors: Float[Array, "steps states dim"]
    by_feature: Float[Array, "steps dim states"]  # the same, transposed and in float32
    cdfs: list[Array]  # Ψ summed over the states so far, as a `search_tree`
    hidden: FeatureTable | None  # φ, if the agent is shown other features

    @classmethod
    def of(cls, parts: Parts) -> Self:
        rounded = (psi := as_jax(parts.factors)).astype(np.float32)
        hidden = None if parts.hidden is None else FeatureTable.of(parts.hidden)
        # Rows too short to fill a float32 vector are quicker in float64.
        factors = rounded if psi.shape[-2] >= 16 else psi
        return cls(factors.mT, rounded, search_tree(psi.cumsum(-1)), hidden)

    def _phi(self, features: FeatureTable | None) -> FeatureTable:
        return self.hidden or cast(FeatureTable, features)

    def expect(self, features: FeatureTable | None, h: Array, values: Array) -> Array:
        phi = self._phi(features)
        return phi.table(project(project(values, self.factors, h), phi.columns, h))

    def pusher(self, features: FeatureTable | None) -> Callable[[Array, Array], Array]:
        """Return the transpose of `expect`: from chances of pairs [A,S] to those of next states."""
        rows = lax.collapse(self._phi(features).rounded_rows, 1, 3)
        return lambda h, pairs: project(project(pairs.ravel(), rows, h), self.by_feature, h)

    def sample(
        self, features: FeatureTable | None, h: Array, s: Array, a: Array, u: Array
    ) -> Array:
        return draw_mixed(self.cdfs, h, take(self._phi(features).rows, h, a, s), u)


@pytree
class TabularDynamics:
    """A list of next states for each action. Without `successors`, slot b is state b."""

    successors: Int[Array, "steps slots actions states"] | None
    probabilities: Float[Array, "steps slots actions states"]  # float32
    cdfs: Float[Array, "steps actions states slots"]
    # P(·|s,a) in float32 and in whole vectors, where one such row beats all the actions' slots.
    rows: Float[Array, "steps actions states padded"] | None

    @classmethod
    def of(cls, parts: Parts) -> Self:
        chances = as_jax(parts.probabilities)
        steps, states, actions, slots = chances.shape[-4:]
        moves, entries = states * actions * slots, steps * actions * states**2
        worth = moves >= _MANY_MOVES and entries <= _MOST_ENTRIES
        whole = worth and actions <= _MOST_ACTIONS and states <= _LOOKUP_COST * actions * slots
        rows = None
        if whole:
            rows = as_jax(parts.table()).swapaxes(-2, -3).astype(np.float32)
            rows = parts.xp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -states % 16)])
        return cls(
            None if parts.successors is None else as_jax(parts.successors).swapaxes(-1, -3),
            chances.swapaxes(-1, -3).astype(np.float32),
            chances.swapaxes(-2, -3).cumsum(axis=-1),
            rows,
        )

    def expect(self, features: FeatureTable | None, h: Array, values: Array) -> Array:
        return expected(self.probabilities, self.successors, h, values)

    def pusher(self, features: FeatureTable | None) -> Callable[[Array, Array], Array]:
        chances, listed, states = self.probabilities, self.successors, self.probabilities.shape[-1]
        if listed is None:
            table = jnp.moveaxis(chances, 1, -1)
        elif states <= _SPELT_OUT:
            table = jnp.where(listed[..., None] == np.arange(states), chances[..., None], 0).sum(1)
        else:
            zeros = jnp.zeros(states, chances.dtype)
            return lambda h, pairs: zeros.at[take(listed, h)].add(take(chances, h) * pairs)
        rows = lax.collapse(table, 1, 3)
        return lambda h, pairs: project(pairs.ravel(), rows, h)

    def sample(
        self, features: FeatureTable | None, h: Array, s: Array, a: Array, u: Array
    ) -> Array:
        slot = draw(self.cdfs, u, h, a, s)
        return slot if self.successors is None else take(self.successors, h, slot, a, s)


Dynamics = FactoredDynamics | TabularDynamics


@pytree
class LoopTables:
    task: Task
    dynamics: Dynamics
    rewards: Float[Array, "steps actions states"]
    gaps: Float[Array, "steps actions states"]  # V* − Q*, float32; 0 for a forbidden action
    optimum: Float[Array, ""]  # V* under the start distribution
    initial: Float[Array, " states"]  # float32
    initial_cdf: Float[Array, " states"]
    noise: Float[Array, ""] | None  # the standard deviation of Gaussian noise on the rewards
    bernoulli: bool = static()
    # After `with_rewards` in a loop, reading `gaps` or `optimum` costs a solve in each turn.
    passing: bool = static(default=False)

    @classmethod
    def unsolved(cls, parts: Parts, task: Task, dynamics: Dynamics | None = None) -> Self:
        """Return the tables with zeros for `gaps` and `optimum`, which take the longest."""
        xp, initial = parts.xp, as_jax(parts.initial)
        kind = FactoredDynamics if parts.probabilities is None else TabularDynamics
        return cls(
            task,
            dynamics or kind.of(parts),
            as_jax(parts.rewards).mT,
            xp.zeros((*parts.stack, parts.horizon, parts.actions, parts.states), np.float32),
            xp.zeros(parts.stack, initial.dtype),
            *(initial.astype(np.float32), initial.cumsum(axis=-1)),
            noise=None if parts.noise is None else as_jax(parts.noise),
            bernoulli=parts.bernoulli,
        )

    def solved(self, parts: Parts, optimal_q: AnyArray) -> Self:
        xp, values = parts.xp, largest(optimal_q)
        gaps = (values[..., None, :] - optimal_q.mT).astype(np.float32)
        if parts.available is not None:
            gaps = xp.where(parts.available.mT, gaps, 0)
        optimum = xp.asarray((parts.initial * values[..., 0, :]).sum(axis=-1))
        return dataclasses.replace(self, gaps=gaps, optimum=optimum)

    def play(
        self, act: Actor, key: PRNGKeyArray, start: Array | None = None
    ) -> tuple[Trajectory, tuple[Array, Array]]:
        """Play one episode. Return what the agent saw, and the true states and next states."""
        horizon = self.task.horizon
        u_action, u_state = uniforms(key, horizon + 1)

        def step(s: Array, h: Array) -> tuple[Array, tuple[Array, ...]]:
            a = act(h, s, take(u_action, h))
            s_next = self.dynamics.sample(self.task.features, h, s, a, take(u_state, h))
            return s_next, (s, a, s_next)

        start = draw(self.initial_cdf, u_state[horizon]) if start is None else start
        _, (s, a, s_next) = lax.scan(step, start, jnp.arange(horizon, dtype=jnp.int32))
        rewards = self.received(take_each(self.rewards, a, s), key)
        return Trajectory(s, a, rewards, s_next), (s, s_next)

    def value(self, policy: Policy) -> Float[Array, ""]:
        """Return V^π. As V* minus the regret, it loses no digits when compared with V*."""
        if not self.passing:
            return self.optimum - episode_regret(self, policy)
        rewards = jnp.asarray(self.rewards, jnp.float32)
        return episode_regret(dataclasses.replace(self, gaps=rewards), policy).astype(float)

    def occupancy(self, policy: Policy) -> Float[Array, "steps actions states"]:
        push = self.dynamics.pusher(self.task.features)

        def step(here: Array, h: Array) -> tuple[Array, Array]:
            pairs = policy.spread(h, here)
            return push(h, pairs), pairs

        return lax.scan(step, self.initial, jnp.arange(self.task.horizon, dtype=jnp.int32))[1]

    def received(self, means: Array, key: PRNGKeyArray) -> Array:
        """Return a vector of mean rewards with their noise."""
        if self.noise is None and not self.bernoulli:
            return means
        # The counter is past those of the uniform draws, so the streams do not overlap.
        key = jax.random.fold_in(key, np.uint32(2**32 - 1))
        if self.noise is None:  # an invalid model's NaN stays
            return jnp.where(
                uniforms(key, len(means))[0] < means, 1, 0 * abs(lax.stop_gradient(means))
            )
        return means + self.noise * normals(key, means.shape).astype(means.dtype)


def uniforms(key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    """Return `open_uniforms` or, without float64, the same draws to 23 bits."""
    if jax.enable_x64.value:
        return open_uniforms(key, count)
    high, low = (((x >> 9).astype(jnp.float32) + 0.5) * 2.0**-23 for x in random_words(key, count))
    return high, low


@replaceable
def episode_regret(tables: LoopTables, policy: Policy) -> Float[Array, ""]:
    """Return V* − V^π, as the expected sum of the gaps V* − Q* that the policy meets.

    That avoids subtracting two values of size H: float32 keeps its relative accuracy however small
    the regret, and an optimal policy scores exactly zero.
    """

    def backup(later: Array, h: Array) -> tuple[Array, None]:
        loss = take(tables.gaps, h) + tables.dynamics.expect(tables.task.features, h, later)
        return policy.average(h, loss), None

    loss, _ = backward(backup, jnp.zeros_like(tables.initial), tables.task.horizon)
    return inner(tables.initial, loss)


def reward_scales(rewards: AnyArray, horizon: int, units: Sequence[AnyArray]) -> dict[str, Array]:
    """Return the fields of a `Task` that follow from the rewards [..., n] that can be met."""
    xp = namespace(rewards)
    met = xp.where(xp.isnan(rewards), 0, rewards)
    size = reward_size(met)
    scales = xp.maximum(1.0, met.max(axis=-1)), *units, size, RELATIVE * horizon * size
    names = "max_reward", "reward_unit", "reward_bound", "rarity", "reward_size", "tolerance"
    return {name: namespace(x).asarray(x) for name, x in zip(names, scales, strict=True)}


def finite_task(models: Sequence[Parts], features: FeatureTable | None = None) -> Task:
    """Return what an agent is told of one model, or of several that take over from one another."""
    first, xp = models[0], models[0].xp
    if features is None and not first.one_hot:
        features = FeatureTable.of(first.features)
    rewards = xp.concatenate(list(map(_reachable_rewards, models)), axis=-1)
    anywhere = xp.concatenate([x.rewards.reshape(*x.stack, -1) for x in models], axis=-1)
    noise = functools.reduce(xp.maximum, (0 if x.noise is None else x.noise for x in models))
    normalised = functools.reduce(operator.or_, (x.normalised | x.bernoulli for x in models))
    normalised = normalised | is_near_one(anywhere.max(axis=-1))
    units = reward_units(anywhere if first.unending else rewards, noise, normalised)
    return Task(
        features,
        None if first.available is None else as_jax(first.available).mT.copy(),
        _slots(models) if first.one_hot else None,
        **reward_scales(rewards, first.horizon, units),
        **{name: getattr(first, name) for name in ("horizon", "actions", "dim", "states")},
        stationary=all(parts.stationary for parts in models),
        masked=first.available is not None,
    )


def _reachable_rewards(parts: Parts) -> AnyArray:
    """Return the rewards in a row, with NaN for those that no policy can meet."""
    met = parts.reachable()[..., None]
    met = met if parts.available is None else met & parts.available
    if parts.rewards.shape[-3] == 1:
        met = met.any(axis=-3, keepdims=True)
    return parts.xp.where(met, parts.rewards, np.nan).reshape(*parts.stack, -1)


def _slots(models: Sequence[Parts]) -> Array | None:
    """List the next states that an action has in any model, or None to count moves to all."""
    lists = [x.successors for x in models if x.successors is not None]
    xp, states = models[0].xp, models[0].states
    if len(lists) < len(models):
        return None
    shape = np.broadcast_shapes(*(one.shape[:-1] for one in lists))
    joined = xp.concatenate([xp.broadcast_to(x, (*shape, x.shape[-1])) for x in lists], -1)
    if len(lists) > 1 and xp is np:
        joined = np.sort(joined)
        repeats = np.diff(joined, prepend=-1) == 0
        firsts = np.argsort(repeats, kind="stable")[..., : (~repeats).sum(axis=-1).max()]
        joined = np.take_along_axis(joined, firsts, axis=-1)
    elif len(lists) > 1 and joined.shape[-1] >= states:
        return None
    if states <= min(_FEW_STATES, 3 * joined.shape[-1]):
        return None
    return as_jax(joined).swapaxes(-1, -3).astype(np.int8 if states < 128 else np.int32)
