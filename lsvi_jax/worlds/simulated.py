"""A simulator as the compiled loop sees it."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.kernels.sampling import open_uniforms
from lsvi_jax.models.recipes import Code
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.task import Task, Trajectory, View
from lsvi_jax.worlds.finite import Actor

T = TypeVar("T")


@pytree
class SimulatedWorld:
    task: Task
    parameters: dict[str, Array]
    code: Code = static()

    def during(self, episode: Array, function: Callable[[Self], T]) -> T:
        return function(self)

    def play(self, act: Actor, key: PRNGKeyArray) -> tuple[Trajectory, tuple[Any, Any]]:
        """Play one episode. Return what the agent saw, and the true states and next states.

        After the end, features and rewards are zero, which a regression ignores. An action that
        does not exist or is forbidden gets the reward NaN, which fails the run.
        """
        task, simulator = self.task, self.code.recipe.simulator(self.parameters)
        horizon = task.horizon
        keys = jax.random.split(key, horizon + 2)
        u = open_uniforms(keys[horizon], horizon)[0]

        def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
            (state, view, over), (h, key, u) = carry, inputs
            chosen = act(h, view, u)
            action = jnp.clip(chosen, 0, task.actions - 1)
            legal = chosen == action
            if view.available is not None:
                legal &= take(view.available, action)
            with jax.enable_x64(simulator._x64):
                moved, reward, done = simulator.step(key, state, action, h)
                moved = jax.tree.map(lambda old, new: jnp.where(over, old, new), state, moved)
                reward = jnp.where(over, 0, jnp.where(legal, jnp.asarray(reward, float), jnp.nan))
                over = over | jnp.asarray(done, bool)
                if not task.stationary:  # or else the last move teaches the other steps too
                    over = over | (h == horizon - 1)
                # Never ask for the features of step H, which does not exist.
                after = _view(simulator, moved, jnp.minimum(h + 1, horizon - 1), over)
            seen = Trajectory(
                *(view.features, action, reward.astype(jnp.float64), after.features),
                next_available=after.available,
                observations=view.observation,
                next_observations=after.observation,
            )
            return (moved, after, over), (seen, (state, moved))

        with jax.enable_x64(simulator._x64):
            state, over = jax.tree.map(jnp.asarray, simulator.reset(keys[horizon + 1])), jnp.bool(0)
            first = state, _view(simulator, state, jnp.int32(0), over), over
        return lax.scan(step, first, (jnp.arange(horizon, dtype=jnp.int32), keys[:horizon], u))[1]


def _view(simulator: Simulator, state: Any, h: Array, over: Array) -> View:
    mask, observe = simulator.available, simulator.observe
    return View(
        jnp.where(over, 0, jnp.asarray(simulator.features(state, h), jnp.float32)),
        None if mask is None else jnp.asarray(mask(state, h), bool) | over,
        None if observe is None else jnp.asarray(observe(state, h)),
    )
