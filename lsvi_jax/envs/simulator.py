"""Environments given as functions, for states too many to list."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.checks import real_number, whole_number
from lsvi_jax.envs.conformance import probe
from lsvi_jax.envs.world import Actor
from lsvi_jax.kernels.sampling import open_uniforms
from lsvi_jax.task import Task, Trajectory, pytree, static


@dataclasses.dataclass(frozen=True)
class Simulator:
    """An environment made of pure JAX functions over any pytree state.

    The functions run under the float64 setting in force when the Simulator was made.

    Args:
        reset: `reset(key) -> state`.
        step: `step(key, state, action, h) -> (state, reward, done)`.
        features: `features(state, h) -> [A,d]`, all that an agent sees of a state.
        horizon: the most steps in an episode.
        max_reward: the largest mean reward of a step, which sets the default cap.
        optimal_value: V*, if known. Results then hold regret estimated from the rewards.
    """

    reset: Callable[[PRNGKeyArray], Any]
    step: Callable[[PRNGKeyArray, Any, Array, Array], tuple[Any, Any, Any]]
    features: Callable[[Any, Array], Array]
    _: dataclasses.KW_ONLY
    horizon: int
    max_reward: float = 1.0
    optimal_value: float | None = None
    _x64: bool = dataclasses.field(
        init=False, repr=False, default_factory=lambda: jax.config.read("jax_enable_x64")
    )

    def __post_init__(self) -> None:
        for name in ("reset", "step", "features"):
            if not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function, not {getattr(self, name)!r:.60}")
        settle = functools.partial(object.__setattr__, self)
        settle("horizon", whole_number("horizon", self.horizon))
        settle("max_reward", real_number("max_reward", self.max_reward))
        if self.optimal_value is not None:
            settle("optimal_value", real_number("optimal_value", self.optimal_value))

    @functools.cached_property
    def _probe(self) -> dict[str, Any]:
        with jax.enable_x64(self._x64), jax.core.eval_context():
            return probe(self.reset, self.step, self.features, self.horizon)

    def check(self) -> None:
        """Play a few random episodes, and raise an error that explains any fault found.

        Sweeps do this first.
        """
        _ = self._probe

    @property
    def actions(self) -> int:
        return self._probe["actions"]

    @property
    def dim(self) -> int:
        return self._probe["dim"]

    @functools.cached_property
    def task(self) -> Task:
        """What an agent may know: the sizes and the reward bound."""
        bounds: Any = np.maximum(1.0, [self.max_reward, abs(self.max_reward)])
        return Task(None, bounds[0], bounds[1], self.horizon, self.actions, self.dim, None)

    @functools.cached_property
    def _world(self) -> "SimulatedWorld":
        return SimulatedWorld(self.task, self.reset, self.step, self.features, self._x64)

    @property
    def _identity(self) -> dict[str, Any]:
        """Sizes, and sample behaviour, since functions cannot be compared."""
        settings = {"max_reward": self.max_reward, "optimal_value": self.optimal_value}
        return {"horizon": self.horizon, **settings, **self._probe}

    def __repr__(self) -> str:
        step = getattr(self.step, "__qualname__", type(self.step).__name__)
        return getattr(self, "_source", f"Simulator(step={step}, horizon={self.horizon})")


@pytree
class SimulatedWorld:
    task: Task
    reset: Callable[..., Any] = static()
    step: Callable[..., Any] = static()
    features: Callable[..., Any] = static()
    x64: bool = static()

    def play(self, act: Actor, key: PRNGKeyArray) -> tuple[Trajectory, tuple[Any, Any]]:
        """Play one episode. Return what the agent saw, and the true states and next states.

        After the end, features and rewards are zero, which a regression ignores.
        """
        horizon = self.task.horizon
        keys = jax.random.split(key, horizon + 2)
        u = open_uniforms(keys[horizon], horizon)[0]

        def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
            (state, phi, over), (h, key, u) = carry, inputs
            action = act(h, phi, u)
            with jax.enable_x64(self.x64):
                moved, reward, done = self.step(key, state, action, h)
                moved = jax.tree.map(lambda old, new: jnp.where(over, old, new), state, moved)
                reward = jnp.where(over, 0, jnp.asarray(reward, float))
                over = over | jnp.asarray(done, bool) | (h == horizon - 1)
                # Never ask for the features of step H, which does not exist.
                phi_next = self._see(moved, jnp.minimum(h + 1, horizon - 1))
                phi_next = jnp.where(over, 0, phi_next)
            seen = Trajectory(phi, action, reward.astype(jnp.float64), phi_next)
            return (moved, phi_next, over), (seen, (state, moved))

        with jax.enable_x64(self.x64):
            state = jax.tree.map(jnp.asarray, self.reset(keys[horizon + 1]))
            first = (state, self._see(state, jnp.int32(0)), jnp.asarray(False))
        return lax.scan(step, first, (jnp.arange(horizon, dtype=jnp.int32), keys[:horizon], u))[1]

    def _see(self, state: Any, h: Array) -> Array:
        return jnp.asarray(self.features(state, h), jnp.float32)
