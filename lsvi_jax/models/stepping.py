"""A simulator's functions, and how an episode is played with them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

from lsvi_jax.models.host import IDLE, Host, Origin
from lsvi_jax.models.loop import Actor, uniforms
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.precision import namespace
from lsvi_jax.task import Trajectory, View

Move = tuple[PyTree, ArrayLike, ArrayLike]  # the next state, the reward, and whether it is over
OfState = Callable[[PyTree, Array], ArrayLike]  # a function of a state and the step h
Rewards = TypeVar("Rewards", np.ndarray, Array)

# A reward that is not finite fails a run. These two say why, and NaN stands for any other cause.
OVERPAID, NO_ACTION = np.inf, -np.inf
OVERPAYS = (
    "the simulator pays more than its max_reward, which is 1 unless given, so an agent's values "
    "would be clipped. Give the Simulator the largest mean reward of a step as max_reward="
)
_REDRAWS, _REPLAYS, _LEEWAY = 1024, 64, 1.02


@dataclasses.dataclass(frozen=True, eq=False)
class Functions:
    """What an episode needs of a `Simulator`, which describes these fields."""

    reset: Callable[[PRNGKeyArray], PyTree]
    step: Callable[[PRNGKeyArray, PyTree, Array, Array], Move]
    features: OfState
    _: dataclasses.KW_ONLY
    horizon: int
    available: OfState | None = None
    observe: OfState | None = None
    _host: Host | None = dataclasses.field(default=None, repr=False)  # if they call Python
    _x64: bool = dataclasses.field(
        init=False, repr=False, default_factory=lambda: jax.enable_x64.value
    )


def episode(
    simulator: Functions,
    act: Actor,
    key: PRNGKeyArray,
    start: PyTree = None,
    *,
    stationary: bool,
    origin: Origin | None = None,
) -> tuple[Trajectory, tuple[PyTree, PyTree], Bool[Array, " steps"]]:
    """Return what the agent saw, the true states and next states, and the steps after the end.

    After the end, features and rewards are zero, which a regression ignores. An action that does
    not exist or is forbidden gets the reward NaN, which fails the run.
    """
    horizon, host = simulator.horizon, simulator._host
    keys = jax.random.split(key, horizon + 2)
    u = uniforms(keys[horizon], horizon)[0]

    def step(carry: PyTree, inputs: tuple[Array, ...]) -> tuple[PyTree, PyTree]:
        (state, view, was_over), (h, key, u) = carry, inputs
        chosen = act(h, view, u)
        action = jnp.clip(chosen, 0, len(view.features) - 1)
        legal = chosen == action
        if view.available is not None:
            legal &= take(view.available, action)
        with jax.enable_x64(simulator._x64):
            moved, reward, done = simulator.step(key, state, action, h)
            moved = jax.tree.map(lambda old, new: jnp.where(was_over, old, new), state, moved)
            reward = jnp.where(legal & jnp.isfinite(reward), jnp.asarray(reward, float), jnp.nan)
            if view.available is not None:
                reward = jnp.where(view.available.any(), reward, NO_ACTION)
            reward = jnp.where(was_over, 0, reward)
            over = was_over | jnp.asarray(done, bool)
            cut = host is not None and moved.last.truncated
            if not stationary:  # or else the last move teaches the other steps too
                over = over | (h == horizon - 1)
            elif simulator.available is not None:  # the last state of all needs no action
                last = h == horizon - 1 if host is None else (h == horizon - 1) | cut
                over = over | (last & ~jnp.any(simulator.available(moved, h)))
            # Never ask for the features of step H, which does not exist.
            after = _view(simulator, moved, jnp.minimum(h + 1, horizon - 1), over)
        seen = Trajectory(
            *(view.features, action, reward.astype(u.dtype), after.features),
            next_available=after.available,
            observations=view.observation,
            next_observations=after.observation,
        )
        if host is not None:  # a time limit ends the episode, but the state reached keeps its value
            over, after = over | cut, after._replace(features=jnp.where(cut, 0, after.features))
        return (moved, after, over), (seen, (state, moved), was_over)

    with jax.enable_x64(simulator._x64):
        reset = simulator.reset if host is None else functools.partial(host.reset, origin=origin)
        state, over = jax.tree.map(jnp.asarray, reset(keys[horizon + 1])), jnp.bool(0)
        state = state if start is None else _like(state, start)
        first = state, _view(simulator, state, jnp.int32(0), over), over
    return lax.scan(step, first, (jnp.arange(horizon, dtype=jnp.int32), keys[:horizon], u))[1]


def overpays(
    simulator: Functions, cap: Array, seen: Trajectory, states: PyTree, over: Array, key: Array
) -> Array:
    """Say whether the mean rewards of an episode's moves add up to more than `cap`.

    What they paid may be luck, so they are drawn again for as long as their mean stays above it.
    A Python environment cannot go back to a state, so it plays the same actions from other seeds.
    """
    steps, cap = jnp.arange(len(over), dtype=jnp.int32), (_LEEWAY * cap).astype(seen.rewards.dtype)

    def redrawn(key: Array) -> Array:
        moves = jax.random.split(key, len(steps)), states, seen.actions, steps
        with jax.enable_x64(simulator._x64):
            paid = lax.map(lambda move: jnp.asarray(simulator.step(*move)[1], float), moves)
        return jnp.where(over, 0, paid)

    def replayed(key: Array, needed: Array) -> Array:
        origin = jnp.where(needed, 0, np.array([IDLE, 0, 0], np.uint32))
        options = {"stationary": True, "origin": origin}
        return episode(simulator, lambda h, *_: take(seen.actions, h), key, **options)[0].rewards

    def again(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, total, squares = carry
        other = jax.random.fold_in(key, ~count)
        paid = redrawn(other) if simulator._host is None else replayed(other, total > 0)
        excess = paid.sum(dtype=cap.dtype) - cap
        return count + 1, total + excess, squares + excess**2

    excess = seen.rewards.sum() - cap
    first = jnp.uint32(0), jnp.where(excess > 0, jnp.finfo(cap.dtype).tiny, 0 * cap), 0 * cap
    most = _REDRAWS if simulator._host is None else _REPLAYS
    _, total, squares = lax.while_loop(lambda c: (c[0] < most) & (c[1] > 0), again, first)
    return total > 6 * jnp.sqrt(squares)


def without_causes(rewards: Rewards) -> Rewards:
    """Return NaN in the place of `OVERPAID` and `NO_ACTION`."""
    xp = namespace(rewards)
    return xp.where(xp.isinf(rewards), np.nan, rewards)


def _view(simulator: Functions, state: PyTree, h: Array, over: Array) -> View:
    mask, observe = simulator.available, simulator.observe
    return View(
        jnp.where(over, 0, jnp.asarray(simulator.features(state, h), jnp.float32)),
        None if mask is None else jnp.asarray(mask(state, h), bool) | over,
        None if observe is None else jnp.asarray(observe(state, h)),
    )


def _like(state: PyTree, start: PyTree) -> PyTree:
    """Return `start` with the dtypes of a state from `reset`."""
    try:
        cast = jax.tree.map(
            lambda x, y: jnp.asarray(y, None if x.weak_type else x.dtype), state, start
        )
    except (ValueError, TypeError):
        cast = None
    shapes = jax.tree.map(jnp.shape, state)
    if cast is None or jax.tree.map(jnp.shape, cast) != shapes:
        raise ValueError(
            f"start must be a state such as the simulator's reset returns, of shape {shapes}, "
            f"not {start!r:.60}"
        )
    return cast
