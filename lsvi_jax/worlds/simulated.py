"""A simulator as the compiled loop sees it."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.kernels.compilation import float64_scope
from lsvi_jax.kernels.sampling import open_uniforms
from lsvi_jax.task import Task, Trajectory, pytree, static
from lsvi_jax.worlds.finite import Actor

_SAMPLE_EPISODES = 16


@pytree
class SimulatedWorld:
    task: Task
    simulator: Any = static()

    def play(self, act: Actor, key: PRNGKeyArray) -> tuple[Trajectory, tuple[Any, Any]]:
        """Play one episode. Return what the agent saw, and the true states and next states.

        After the end, features and rewards are zero, which a regression ignores.
        """
        horizon, simulator = self.task.horizon, self.simulator
        keys = jax.random.split(key, horizon + 2)
        u = open_uniforms(keys[horizon], horizon)[0]

        def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
            (state, phi, over), (h, key, u) = carry, inputs
            action = act(h, phi, u)
            with jax.enable_x64(simulator._x64):
                moved, reward, done = simulator.step(key, state, action, h)
                moved = jax.tree.map(lambda old, new: jnp.where(over, old, new), state, moved)
                reward = jnp.where(over, 0, jnp.asarray(reward, float))
                over = over | jnp.asarray(done, bool) | (h == horizon - 1)
                # Never ask for the features of step H, which does not exist.
                phi_next = self._see(moved, jnp.minimum(h + 1, horizon - 1))
                phi_next = jnp.where(over, 0, phi_next)
            seen = Trajectory(phi, action, reward.astype(jnp.float64), phi_next)
            return (moved, phi_next, over), (seen, (state, moved))

        with jax.enable_x64(simulator._x64):
            state = jax.tree.map(jnp.asarray, simulator.reset(keys[horizon + 1]))
            first = (state, self._see(state, jnp.int32(0)), jnp.asarray(False))
        return lax.scan(step, first, (jnp.arange(horizon, dtype=jnp.int32), keys[:horizon], u))[1]

    def _see(self, state: Any, h: Array) -> Array:
        return jnp.asarray(self.simulator.features(state, h), jnp.float32)


def random_episodes(simulator: Any) -> Trajectory:
    world, actions = SimulatedWorld(simulator.task, simulator), simulator.actions

    def episode(key: PRNGKeyArray) -> Trajectory:
        return world.play(lambda h, phi, u: (u * actions).astype(jnp.int32), key)[0]

    def episodes() -> Trajectory:
        root = jax.random.key(0, impl="threefry2x32")
        return lax.map(episode, jax.random.split(root, _SAMPLE_EPISODES))

    with jax.core.eval_context(), float64_scope():
        quickly = {"xla_backend_optimization_level": 0}
        return jax.device_get(jax.jit(episodes, compiler_options=quickly)())
