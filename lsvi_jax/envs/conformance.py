"""Try a simulator's functions on a few random episodes and explain what is wrong with them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_EPISODES = 16
Function = Callable[..., Any]


def _trace(signature: str, function: Function, *arguments: Any) -> Any:
    try:
        return jax.eval_shape(function, *arguments)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise TypeError(
            f"the simulator's {signature} must be a pure JAX function that jit can trace, but "
            f"it raised {type(error).__name__}: {cause}"
        ) from error


def _describe(tree: Any) -> Any:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)


def _check_shapes(reset: Function, step: Function, features: Function) -> tuple[int, int]:
    key, index = jax.random.key(0, impl="threefry2x32"), jnp.int32(0)
    state = _trace("reset(key)", reset, key)
    phi = _trace("features(state, h)", features, state, index)
    if len(getattr(phi, "shape", ())) != 2 or 0 in phi.shape:
        raise ValueError(
            "the simulator's features(state, h) must return one array of shape [actions, dim], "
            f"not {_describe(phi)}. The maps in lsvi_jax.features add the actions for you"
        )
    result = _trace("step(key, state, action, h)", step, key, state, index, index)
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise ValueError(
            f"the simulator's step must return (state, reward, done), not {_describe(result)}"
        )
    if _describe(result[0]) != _describe(state):
        raise ValueError(
            f"the simulator's step returns the state {_describe(result[0])} but reset returns "
            f"{_describe(state)}. Their structure, shapes and dtypes must agree"
        )
    for name, value in zip(("reward", "done"), result[1:], strict=True):
        if getattr(value, "shape", None) != ():
            raise ValueError(
                f"the simulator's step must return a scalar {name}, not shape {_describe(value)}"
            )
    return phi.shape


def probe(reset: Function, step: Function, features: Function, horizon: int) -> dict[str, Any]:
    """Check the functions. Return their sizes, and sums over fixed episodes that identify them."""
    actions, dim = _check_shapes(reset, step, features)

    def episode(key: jax.Array) -> Any:
        def advance(carry: Any, h: jax.Array) -> Any:
            state, over = carry
            choice, chance = jax.random.split(jax.random.fold_in(key, h + 1))
            action = jax.random.randint(choice, (), 0, actions, jnp.int32)
            moved, reward, done = step(chance, state, action, h)
            phi = jnp.where(over, 0, jnp.asarray(features(state, h), jnp.float32))
            seen = phi, jnp.where(over, 0, jnp.asarray(reward, jnp.float32))
            return (moved, over | jnp.asarray(done, bool)), seen

        first = reset(jax.random.fold_in(key, 0)), jnp.asarray(False)
        return jax.lax.scan(advance, first, jnp.arange(horizon, dtype=jnp.int32))[1]

    keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), _EPISODES)
    phi, rewards = map(np.asarray, jax.jit(lambda keys: jax.lax.map(episode, keys))(keys))
    for _, h, a, i in np.argwhere(~np.isfinite(phi))[:1]:
        raise ValueError(
            f"the simulator's features are not finite at step {h}, action {a}, coordinate {i}. "
            "Look for a division by zero, or the log or root of a negative number"
        )
    for _, h in np.argwhere(~np.isfinite(rewards))[:1]:
        raise ValueError(f"the simulator's reward is not finite at step {h}")

    def sketch(values: np.ndarray) -> list[float]:
        """Sums with irregular weights: unlike a digest, they survive another machine's rounding."""
        position = np.arange(1, values.size + 1)
        return [float(np.abs(np.sin(position * k)) @ values.ravel()) for k in (1.0, 2.3)]

    behaviour = {"features": sketch(phi), "rewards": sketch(rewards)}
    return {"actions": actions, "dim": dim, "behaviour": behaviour}
