"""A finite model as the compiled loop sees it: its dynamics, and the playing of an episode."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.kernels.indexing import take
from lsvi_jax.kernels.products import combine, expected
from lsvi_jax.kernels.sampling import draw, draw_mixed, open_uniforms
from lsvi_jax.task import FeatureTable, Task, Trajectory, pytree

# (step, what the agent sees of the state, a uniform draw) -> action
Actor = Callable[[Array, Array, Array], Array]


@pytree
class FactoredDynamics:
    """P_h(s'|s,a) = φ(s,a)·Ψ_h(s'). A stationary model has one step."""

    factors: Float[Array, "steps states dim"]
    # Transposed and in float32, where following the states forward scores a policy faster.
    forward: Float[Array, "steps dim states"] | None
    cdfs: list[Array]  # Ψ summed over the states so far, as a `search_tree`

    def expect(self, features: FeatureTable | None, h: Array, values: Array) -> Array:
        assert features is not None
        return features.table(combine(combine(values, self.factors, h), features.columns))

    def sample(self, features: FeatureTable | None, h: Array, s: Array, a: Array, u: Array) -> Any:
        assert features is not None
        return draw_mixed(self.cdfs, h, take(features.rows, a, s), u)


@pytree
class TabularDynamics:
    """A list of next states for each action. Without `successors`, slot b is state b."""

    successors: Int[Array, "steps slots actions states"] | None
    probabilities: Float[Array, "steps slots actions states"]  # float32
    cdfs: Float[Array, "steps actions states slots"]

    def expect(self, features: FeatureTable | None, h: Array, values: Array) -> Array:
        return expected(self.probabilities, self.successors, h, values)

    def sample(self, features: FeatureTable | None, h: Array, s: Array, a: Array, u: Array) -> Any:
        slot = draw(self.cdfs, u, h, a, s)
        return slot if self.successors is None else take(self.successors, h, slot, a, s)


@pytree
class FiniteWorld:
    task: Task
    dynamics: FactoredDynamics | TabularDynamics
    rewards: Float[Array, "steps actions states"]
    gaps: Float[Array, "steps actions states"]  # V* − Q*, float32
    initial: Float[Array, " states"]  # float32
    initial_cdf: Float[Array, " states"]
    noise: Float[Array, ""] | None

    def play(self, act: Actor, key: PRNGKeyArray) -> tuple[Trajectory, tuple[Any, Any]]:
        """Play one episode. Return what the agent saw, and the true states and next states."""
        horizon = self.task.horizon
        u_action, u_state = open_uniforms(key, horizon + 1)

        def step(s: Array, h: Array) -> tuple[Array, Any]:
            a = act(h, s, take(u_action, h))
            s_next = self.dynamics.sample(self.task.features, h, s, a, take(u_state, h))
            return s_next, (s, a, s_next)

        start = draw(self.initial_cdf, u_state[horizon])
        steps = jnp.arange(horizon, dtype=jnp.int32)
        _, (s, a, s_next) = lax.scan(step, start, steps)
        rewards = jax.vmap(take, (None, 0, 0, 0))(self.rewards, steps, a, s)
        seen = Trajectory(s, a, rewards, s_next)
        if self.noise is not None:
            # The counter is past those of the uniform draws, so the streams do not overlap.
            noise = jax.random.normal(jax.random.fold_in(key, 2**32 - 1), (horizon,), jnp.float32)
            seen = seen._replace(rewards=seen.rewards + self.noise * noise.astype(jnp.float64))
        return seen, (seen.states, seen.next_states)
