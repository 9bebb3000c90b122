"""Explain what is wrong with a simulator's functions, and tell one simulator from another."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from lsvi_jax.task import Trajectory

Function = Callable[..., Any]


def _trace(signature: str, function: Function, *arguments: Any) -> tuple[Any, Any]:
    """Return the function's program and the shapes of its result."""
    try:
        # A new function, or JAX would answer from its cache though a global had changed since.
        return jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise TypeError(
            f"the simulator's {signature} must be a pure JAX function that jit can trace, but "
            f"it raised {type(error).__name__}: {cause}"
        ) from error


def _describe(tree: Any) -> str:
    leaves = [
        f"{jax.tree_util.keystr(path)} {x.dtype}{list(x.shape)}".strip()
        for path, x in jax.tree.leaves_with_path(tree)
    ]
    bare = jax.tree_util.treedef_is_leaf(jax.tree.structure(tree))
    return leaves[0] if bare and leaves else f"a {type(tree).__name__} of ({', '.join(leaves)})"


def _is_real(x: Any, rank: int) -> bool:
    is_array = isinstance(x, jax.ShapeDtypeStruct) and x.ndim == rank
    return is_array and any(
        jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool)
    )


def _agree(old: Any, new: Any) -> bool:
    """Say whether one leaf can follow another. A Python number takes on the other's dtype."""
    if old.shape != new.shape or old.dtype == new.dtype:
        return old.shape == new.shape
    weak, other = (old, new) if old.weak_type else (new, old)
    return weak.weak_type and jnp.result_type(weak.dtype.type(0).item(), other.dtype) == other.dtype


def _constants(program: Any) -> Iterator[Any]:
    yield from getattr(program, "consts", ())
    program = getattr(program, "jaxpr", program)
    atoms = [*program.outvars, *(atom for line in program.eqns for atom in line.invars)]
    yield from (atom.val for atom in atoms if isinstance(atom, jax.extend.core.Literal))
    for line in program.eqns:
        for inner in jax.tree.leaves(line.params):
            if hasattr(inner, "eqns"):
                yield from _constants(inner)


def _digest(programs: list[Any]) -> str:
    """Digest the numbers in the code: a distant goal's reward is one that no sample would meet."""
    found = set()
    for value in (value for program in programs for value in _constants(program)):
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        found.add(hashlib.sha256(np.asarray(value).tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(found))).hexdigest()[:16]


def check_functions(reset: Function, step: Function, features: Function) -> dict[str, Any]:
    """Check shapes and types by tracing. Return the sizes and a digest of the code's constants."""
    key, index = jax.random.key(0, impl="threefry2x32"), jnp.int32(0)
    starting, state = _trace("reset(key)", reset, key)
    seeing, phi = _trace("features(state, h)", features, state, index)
    if not _is_real(phi, rank=2) or 0 in phi.shape:
        raise ValueError(
            "the simulator's features(state, h) must return one real array of shape "
            f"[actions, dim], not {_describe(phi)}. The maps in lsvi_jax.features add the actions"
        )
    stepping, result = _trace("step(key, state, action, h)", step, key, state, index, index)
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise ValueError(
            f"the simulator's step must return (state, reward, done), not {_describe(result)}"
        )
    (before, structure), (after, moved) = jax.tree.flatten(state), jax.tree.flatten(result[0])
    if structure != moved or not all(map(_agree, before, after)):
        raise ValueError(
            f"the simulator's step returns the state {_describe(result[0])} but reset returns "
            f"{_describe(state)}. Their structure, shapes and dtypes must agree"
        )
    for name, value in zip(("reward", "done"), result[1:], strict=True):
        if not _is_real(value, rank=0):
            raise ValueError(
                f"the simulator's step must return a real scalar {name}, not {_describe(value)}"
            )
    constants = _digest([starting, seeing, stepping])
    return {"actions": phi.shape[0], "dim": phi.shape[1], "constants": constants}


def require_actions(features: Function, observation: Any, actions: int) -> None:
    """Refuse a feature map whose rows are not an environment's actions."""
    phi = _trace("features(observation, h)", features, observation, jnp.int32(0))[1]
    if not _is_real(phi, rank=2) or phi.shape[0] != actions:
        raise ValueError(
            f"the environment has {actions} actions, so its features must have shape "
            f"[{actions}, dim], not {_describe(phi)}"
        )


def check_episodes(sample: Trajectory, max_reward: float, optimal_value: float | None) -> None:
    """Check a stack of episodes of the uniform policy."""
    phi, rewards = np.asarray(sample.states), np.asarray(sample.rewards)
    for _, h, a, i in np.argwhere(~np.isfinite(phi))[:1]:
        raise ValueError(
            f"the simulator's features are not finite at step {h}, action {a}, coordinate {i}. "
            "Look for a division by zero, the log or root of a negative number, or a state "
            "outside one_hot's range"
        )
    for k, h in np.argwhere(~np.isfinite(rewards))[:1]:
        raise ValueError(
            f"the simulator's reward is not finite at step {h}, action {sample.actions[k, h]}"
        )
    returns = rewards.sum(axis=1)
    # Six standard errors, so that noisy rewards raise no false alarm.
    at_least = returns.mean() - 6 * returns.std(ddof=1) / np.sqrt(len(returns))
    cap = rewards.shape[1] * max(1.0, max_reward)
    for name, bound in (("horizon × max_reward", cap), ("optimal_value", optimal_value)):
        if bound is not None and at_least > bound + 1e-5 * (1 + abs(bound)):
            warnings.warn(
                f"random actions earn about {returns.mean():.4g} an episode in this simulator, "
                f"more than its {name} of {bound:.4g}. Raise that",
                RuntimeWarning,
                stacklevel=2,
            )


def behaviour(sample: Trajectory) -> dict[str, list[float]]:
    """Return sums with irregular weights. Unlike a digest, they survive a machine's rounding."""

    def sketch(values: Any) -> list[float]:
        flat = np.asarray(values, np.float64).ravel()
        weights = np.abs(np.sin(np.outer([1.0, 2.3], np.arange(1, len(flat) + 1))))
        # Positive and negative parts apart: a sum that cancelled would keep only its rounding.
        return [*map(float, weights @ flat.clip(min=0)), *map(float, weights @ flat.clip(max=0))]

    return {"features": sketch(sample.states), "rewards": sketch(sample.rewards)}
