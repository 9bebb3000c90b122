"""Play a simulator: one episode of a policy, and the random episodes by which it is recognised."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.backends.internals import on_one_device
from lsvi_jax.models.loop import Actor, uniforms
from lsvi_jax.models.recipes import Recipe
from lsvi_jax.primitives.digest import Program
from lsvi_jax.primitives.editions import edition, this_call
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.memo import Memo
from lsvi_jax.primitives.meshes import on_any_mesh
from lsvi_jax.primitives.precision import float64_scope, namespace, unshared
from lsvi_jax.task import Task, Trajectory, View

_EPISODES = 16
_samplers: Memo[Any] = Memo(32)
# A reward that is not finite fails a run. These two say why, and NaN stands for any other cause.
OVERPAID, NO_ACTION = np.inf, -np.inf
OVERPAYS = (
    "the simulator pays more than its max_reward, which is 1 unless given, so an agent's values "
    "would be clipped. Give the Simulator the largest mean reward of a step as max_reward="
)
_REDRAWS, _LEEWAY = 1024, 1.02


def episode(
    simulator: Any, task: Task, act: Actor, key: PRNGKeyArray, start: Any = None
) -> tuple[Trajectory, tuple[Any, Any], Array]:
    """Return what the agent saw, the true states and next states, and the steps after the end.

    After the end, features and rewards are zero, which a regression ignores. An action that does
    not exist or is forbidden gets the reward NaN, which fails the run.
    """
    horizon = task.horizon
    keys = jax.random.split(key, horizon + 2)
    u = uniforms(keys[horizon], horizon)[0]

    def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (state, view, was_over), (h, key, u) = carry, inputs
        chosen = act(h, view, u)
        action = jnp.clip(chosen, 0, task.actions - 1)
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
            if not task.stationary:  # or else the last move teaches the other steps too
                over = over | (h == horizon - 1)
            elif simulator.available is not None:  # the last state of all needs no action
                over = over | ((h == horizon - 1) & ~jnp.any(simulator.available(moved, h)))
            # Never ask for the features of step H, which does not exist.
            after = _view(simulator, moved, jnp.minimum(h + 1, horizon - 1), over)
        seen = Trajectory(
            *(view.features, action, reward.astype(u.dtype), after.features),
            next_available=after.available,
            observations=view.observation,
            next_observations=after.observation,
        )
        return (moved, after, over), (seen, (state, moved), was_over)

    with jax.enable_x64(simulator._x64):
        state, over = jax.tree.map(jnp.asarray, simulator.reset(keys[horizon + 1])), jnp.bool(0)
        state = state if start is None else _like(state, start)
        first = state, _view(simulator, state, jnp.int32(0), over), over
    return lax.scan(step, first, (jnp.arange(horizon, dtype=jnp.int32), keys[:horizon], u))[1]


def overpays(
    simulator: Any, cap: Array, seen: Trajectory, states: Any, over: Array, key: Array
) -> Array:
    """Say whether the mean rewards of an episode's moves add up to more than `cap`.

    What they paid may be luck, so they are drawn again for as long as their mean stays above it.
    """
    steps, cap = jnp.arange(len(over), dtype=jnp.int32), (_LEEWAY * cap).astype(seen.rewards.dtype)

    def again(carry: Any) -> Any:
        count, total, squares = carry
        keys = jax.random.split(jax.random.fold_in(key, ~count), len(steps))
        with jax.enable_x64(simulator._x64):
            moves = keys, states, seen.actions, steps
            paid = lax.map(lambda move: jnp.asarray(simulator.step(*move)[1], float), moves)
        excess = jnp.where(over, 0, paid).sum(dtype=cap.dtype) - cap
        return count + 1, total + excess, squares + excess**2

    excess = seen.rewards.sum() - cap
    first = jnp.uint32(0), jnp.where(excess > 0, jnp.finfo(cap.dtype).tiny, 0 * cap), 0 * cap
    _, total, squares = lax.while_loop(lambda c: (c[0] < _REDRAWS) & (c[1] > 0), again, first)
    return total > 6 * jnp.sqrt(squares)


def without_causes(rewards: Any) -> Any:
    """Return NaN in the place of `OVERPAID` and `NO_ACTION`."""
    xp = namespace(rewards)
    return xp.where(xp.isinf(rewards), np.nan, rewards)


def _view(simulator: Any, state: Any, h: Array, over: Array) -> View:
    mask, observe = simulator.available, simulator.observe
    return View(
        jnp.where(over, 0, jnp.asarray(simulator.features(state, h), jnp.float32)),
        None if mask is None else jnp.asarray(mask(state, h), bool) | over,
        None if observe is None else jnp.asarray(observe(state, h)),
    )


def _like(state: Any, start: Any) -> Any:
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


class Sample(NamedTuple):
    """Fields lead with [episodes, steps]. After an episode's end, features and rewards are 0."""

    features: Any
    actions: Any
    rewards: Any
    over: Any
    available: Any  # None if the simulator has no mask
    finite_observation: Any


def random_episodes(simulator: Any, task: Task) -> Sample:
    """Play the uniform policy. Stored sweeps are matched by these episodes: their draws stay."""
    recipe, parameters = simulator._recipe, unshared(simulator._parameters)

    def compiled() -> Any:
        jitted = jax.jit(lambda given: _episodes(recipe.code.recipe.simulator(given), task))
        return jitted.lower(parameters).compile({"xla_backend_optimization_level": 0})

    with on_one_device(), float64_scope(), edition(this_call.get()):
        return jax.device_get(_samplers.get(repr(recipe), compiled)(parameters))


def random_rewards(recipe: Recipe, parameters: Any, task: Task) -> Array:
    """Return the rewards of `random_episodes` for traced parameters, and NaN after an end."""

    def rewards(given: Any) -> Array:
        sample = _episodes(recipe.code.recipe.simulator(given), task)
        return jnp.where(sample.over, jnp.nan, sample.rewards)

    def compiled() -> Callable[[Any], Array]:
        with on_one_device(), edition(this_call.get()):
            program, captured = Program.of(rewards, like)
        return jax.jit(functools.partial(program, jax.device_get(captured)))

    with jax.enable_x64(recipe.x64):
        like = {
            k: jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype) for k, x in parameters.items()
        }
        sampler = _samplers.get((repr(recipe), str(like)), compiled)
        return on_any_mesh(sampler)(lax.stop_gradient(parameters))


def _episodes(simulator: Any, task: Task) -> Sample:
    def act(h: Array, view: View, u: Array) -> Array:
        if (mask := view.available) is None:
            return (u * task.actions).astype(jnp.int32)
        return jnp.argmax(mask.cumsum() > u * mask.sum()).astype(jnp.int32)

    def one(key: PRNGKeyArray) -> Sample:
        seen, (states, _), over = episode(simulator, task, act, key)
        mask, finite = None, jnp.ones(task.horizon, bool)
        if simulator.available is not None:  # as it is, also after the end
            with jax.enable_x64(simulator._x64):
                steps = jnp.arange(task.horizon, dtype=jnp.int32)
                mask = lax.map(lambda x: jnp.asarray(simulator.available(*x)), (states, steps))
        if seen.observations is not None:
            finite = jnp.isfinite(seen.observations).reshape(task.horizon, -1).all(axis=1)
        return Sample(seen.states, seen.actions, seen.rewards, over, mask, finite)

    return lax.map(one, jax.random.split(jax.random.key(0, impl="threefry2x32"), _EPISODES))
