"""A few episodes of random actions, by which a simulator is checked and recognised.

Stored sweeps are matched by these episodes, so their draws never change.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.backends.internals import eval_context
from lsvi_jax.primitives.precision import float64_scope, unshared

_EPISODES = 16


class Sample(NamedTuple):
    """Fields lead with [episodes, steps]. After an episode's end, features and rewards are 0."""

    features: Any
    actions: Any
    rewards: Any
    over: Any
    available: Any  # None if the simulator has no mask
    finite_observation: Any


def random_episodes(simulator: Any) -> Sample:
    actions, code = simulator.actions, simulator._recipe.code  # the first checks the shapes
    parameters = unshared(simulator._parameters)
    with eval_context(), float64_scope():
        if code.sampler is None:
            jitted = jax.jit(lambda given: _episodes(code.recipe.simulator(given), actions))
            code.sampler = jitted.lower(parameters).compile({"xla_backend_optimization_level": 0})
        return jax.device_get(code.sampler(parameters))


def _episodes(simulator: Any, actions: int) -> Sample:
    horizon, available, observe = simulator.horizon, simulator.available, simulator.observe

    def step(carry: Any, inputs: Any) -> tuple[Any, Sample]:
        (state, over), (h, key, u) = carry, inputs
        with jax.enable_x64(simulator._x64):
            phi = jnp.where(over, 0, jnp.asarray(simulator.features(state, h), jnp.float32))
            mask = None if available is None else jnp.asarray(available(state, h), bool)
            finite = jnp.isfinite(0 if observe is None else observe(state, h)).all()
        action = _choose(u, actions, mask)
        with jax.enable_x64(simulator._x64):
            moved, reward, done = simulator.step(key, state, action, h)
            moved = jax.tree.map(lambda old, new: jnp.where(over, old, new), state, moved)
            reward = jnp.where(over, 0, jnp.asarray(reward, float))
            ended = over | jnp.asarray(done, bool)
        return (moved, ended), Sample(phi, action, reward.astype(jnp.float64), over, mask, finite)

    def episode(key: PRNGKeyArray) -> Sample:
        keys = jax.random.split(key, horizon + 2)
        words = jax.random.bits(keys[horizon], (horizon,), jnp.uint64) >> 32
        with jax.enable_x64(simulator._x64):
            state = jax.tree.map(jnp.asarray, simulator.reset(keys[horizon + 1]))
        inputs = jnp.arange(horizon, dtype=jnp.int32), keys[:horizon], (words + 0.5) * 2.0**-32
        return lax.scan(step, (state, jnp.asarray(False)), inputs)[1]

    root = jax.random.key(0, impl="threefry2x32")
    return lax.map(episode, jax.random.split(root, _EPISODES))


def _choose(u: Array, actions: int, available: Array | None) -> Array:
    if available is None:
        return (u * actions).astype(jnp.int32)
    return jnp.argmax(available.cumsum() > u * available.sum()).astype(jnp.int32)
