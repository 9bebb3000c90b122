"""A finite model as the compiled loop sees it: its dynamics, and the playing of an episode."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.kernels.sampling import draw, draw_mixed, normals, open_uniforms
from lsvi_jax.primitives.feature_table import FeatureTable
from lsvi_jax.primitives.indexing import take, take_each
from lsvi_jax.primitives.products import expected, project
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.task import Task, Trajectory

T = TypeVar("T")
# (step, what the agent sees of the state, a uniform draw) -> action
Actor = Callable[[Array, Any, Array], Array]


@pytree
class FactoredDynamics:
    """P_h(s'|s,a) = φ(s,a)·Ψ_h(s'). A stationary model has one step."""

    factors: Float[Array, "steps states dim"]
    by_feature: Float[Array, "steps dim states"]  # the same, transposed and in float32
    cdfs: list[Array]  # Ψ summed over the states so far, as a `search_tree`

    def expect(self, features: FeatureTable | None, h: Array, values: Array) -> Array:
        assert features is not None
        return features.table(project(project(values, self.factors, h), features.columns, h))

    def sample(
        self, features: FeatureTable | None, h: Array, s: Array, a: Array, u: Array
    ) -> Array:
        assert features is not None
        return draw_mixed(self.cdfs, h, take(features.rows, h, a, s), u)


@pytree
class TabularDynamics:
    """A list of next states for each action. Without `successors`, slot b is state b."""

    successors: Int[Array, "steps slots actions states"] | None
    probabilities: Float[Array, "steps slots actions states"]  # float32
    cdfs: Float[Array, "steps actions states slots"]

    def expect(self, features: FeatureTable | None, h: Array, values: Array) -> Array:
        return expected(self.probabilities, self.successors, h, values)

    def sample(
        self, features: FeatureTable | None, h: Array, s: Array, a: Array, u: Array
    ) -> Array:
        slot = draw(self.cdfs, u, h, a, s)
        return slot if self.successors is None else take(self.successors, h, slot, a, s)


@pytree
class FiniteWorld:
    task: Task
    dynamics: FactoredDynamics | TabularDynamics
    rewards: Float[Array, "steps actions states"]
    gaps: Float[Array, "steps actions states"]  # V* − Q*, float32; 0 for a forbidden action
    initial: Float[Array, " states"]  # float32
    initial_cdf: Float[Array, " states"]
    noise: Float[Array, ""] | None  # the standard deviation of Gaussian noise on the rewards
    bernoulli: bool = static()

    def during(self, episode: Array, function: Callable[[Self], T]) -> T:
        """Apply `function` to the world in force in an episode."""
        return function(self)

    def play(self, act: Actor, key: PRNGKeyArray) -> tuple[Trajectory, tuple[Any, Any]]:
        """Play one episode. Return what the agent saw, and the true states and next states."""
        horizon = self.task.horizon
        u_action, u_state = open_uniforms(key, horizon + 1)

        def step(s: Array, h: Array) -> tuple[Array, Any]:
            a = act(h, s, take(u_action, h))
            s_next = self.dynamics.sample(self.task.features, h, s, a, take(u_state, h))
            return s_next, (s, a, s_next)

        start = draw(self.initial_cdf, u_state[horizon])
        _, (s, a, s_next) = lax.scan(step, start, jnp.arange(horizon, dtype=jnp.int32))
        rewards = self._received(take_each(self.rewards, a, s), key)
        return Trajectory(s, a, rewards, s_next), (s, s_next)

    def _received(self, means: Array, key: PRNGKeyArray) -> Array:
        if self.noise is None and not self.bernoulli:
            return means
        # The counter is past those of the uniform draws, so the streams do not overlap.
        key = jax.random.fold_in(key, 2**32 - 1)
        if self.noise is None:
            return (open_uniforms(key, len(means))[0] < means).astype(means.dtype)
        noise = normals(key, means.shape)
        return means + self.noise * noise.astype(jnp.float64)
