"""Simulators from gymnax's environments."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.checks import real_number, whole_number
from lsvi_jax.models.conformance import require_actions
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.source import named_by_call


class GymnaxState(NamedTuple):
    observation: Any
    inner: Any


def _make(name: str) -> Any:
    try:
        gymnax = importlib.import_module("gymnax")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "gymnax environments need the gymnax extra: pip install gymnax"
        ) from error
    try:
        return gymnax.make(name)[0]
    except ValueError as error:
        raise ValueError(f"gymnax cannot make {name!r}: {error}") from error


@named_by_call
def from_gymnax(
    env_or_id: Any,
    features: Callable[[Any, Array], Array],
    *,
    horizon: int,
    repeat: int = 1,
    params: Any = None,
    max_reward: float = 1.0,
    optimal_value: float | None = None,
) -> Simulator:
    """Wrap a gymnax environment with discrete actions. Its own time limit ends an episode too.

    Args:
        env_or_id: an environment, or a name for `gymnax.make`.
        features: `features(observation, h) -> [A,d]`, such as a map from `lsvi_jax.features`.
        horizon: the most decisions in an episode.
        repeat: the environment's steps for which each action is held; their rewards add up.
        params: the environment's parameters, by default its own.
        max_reward: the largest mean reward of one of the environment's steps.
        optimal_value: V*, if known.
    """
    repeat = whole_number("repeat", repeat)
    env = _make(env_or_id) if isinstance(env_or_id, str) else env_or_id
    if not hasattr(env, "default_params"):
        raise TypeError(f"env_or_id must be a gymnax environment or its name, not {env!r:.60}")
    params = env.default_params if params is None else params
    space = env.action_space(params)
    if not hasattr(space, "n"):
        raise ValueError(f"{env.name} needs discrete actions, but has a {type(space).__name__}")

    def reset(key: PRNGKeyArray) -> GymnaxState:
        return GymnaxState(*env.reset(key, params))

    def step(key: PRNGKeyArray, state: GymnaxState, action: Array, h: Array) -> Any:
        def once(carry: Any, key: PRNGKeyArray) -> tuple[Any, Array]:
            state, over = carry
            _, inner, reward, ended, cut, info = env.step(key, state.inner, action, params)
            # gymnax starts anew after the end; the last real observation is in `info`.
            moved = GymnaxState(info["final_observation"], inner)
            moved = jax.tree.map(lambda old, new: jnp.where(over, old, new), state, moved)
            return (moved, over | ended | cut), jnp.where(over, 0, reward)

        first = state, jnp.asarray(False)
        (state, over), rewards = lax.scan(once, first, jax.random.split(key, repeat))
        return state, rewards.sum(), over

    require_actions(features, jax.eval_shape(reset, jax.random.key(0)).observation, space.n)
    return Simulator(
        reset,
        step,
        lambda state, h: features(state.observation, h),
        horizon=horizon,
        max_reward=repeat * real_number("max_reward", max_reward),
        optimal_value=optimal_value,
    )
