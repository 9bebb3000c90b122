"""Simulators from gymnax's environments."""

import importlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray, PyTree

from lsvi_jax.checks import real_number, whole_number
from lsvi_jax.models.prepare import named_by_call
from lsvi_jax.models.sample import require_actions
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.stepping import Move, OfState


class GymnaxState(NamedTuple):
    observation: PyTree
    inner: PyTree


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


def _observation(seen: PyTree, final: PyTree, over: Array) -> PyTree:
    """Return what a step shows, as the wrappers have it.

    After the end gymnax shows the next episode's start, and puts the last observation in `info`,
    which a wrapper may have left as it was. Nothing is learnt from that one.
    """
    if jax.tree.map(_form, seen) != jax.tree.map(_form, final):
        return seen
    return jax.tree.map(lambda last, usual: jnp.where(over, last, usual), final, seen)


def _form(array: Array) -> object:
    return jnp.shape(array), jnp.result_type(array)


@named_by_call
def from_gymnax(
    env_or_id: Any,  # gymnax need not be installed
    features: OfState,
    *,
    horizon: int,
    repeat: int = 1,
    params: PyTree = None,
    max_reward: float = 1.0,
    optimal_value: float | None = None,
) -> Simulator:
    """Wrap a gymnax environment with discrete actions. Its own time limit ends an episode too.

    Args:
        env_or_id: an environment, with any wrappers, or a name for `gymnax.make`.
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

    def step(key: PRNGKeyArray, state: GymnaxState, action: Array, h: Array) -> Move:
        def once(carry: PyTree, key: PRNGKeyArray) -> tuple[PyTree, Array]:
            state, over = carry
            seen, inner, reward, ended, cut, info = env.step(key, state.inner, action, params)
            moved = GymnaxState(_observation(seen, info["final_observation"], ended | cut), inner)
            moved = jax.tree.map(lambda old, new: jnp.where(over, old, new), state, moved)
            return (moved, over | ended | cut), jnp.where(over, 0, reward)

        first = state, jnp.asarray(False)
        (state, over), rewards = lax.scan(once, first, jax.random.split(key, repeat))
        return state, rewards.sum(), over

    observation = jax.eval_shape(reset, jax.random.key(0)).observation
    require_actions(features, observation, space.n)
    one_array = isinstance(observation, jax.ShapeDtypeStruct)
    return Simulator(
        reset,
        step,
        lambda state, h: features(state.observation, h),
        horizon=horizon,
        max_reward=repeat * real_number("max_reward", max_reward),
        optimal_value=optimal_value,
        observe=(lambda state, h: state.observation) if one_array else None,
    )
