"""Explain what is wrong with a simulator's functions, and tell one simulator from another."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lsvi_jax.backends.internals import equations, make_jaxpr
from lsvi_jax.features import PER_ACTION
from lsvi_jax.models.recipes import key_and_index
from lsvi_jax.models.sample import Sample
from lsvi_jax.primitives.digest import digest_constants, reads, returns_result_of

Function = Callable[..., Any]


class Traced(NamedTuple):
    """What tracing shows of a simulator's functions."""

    actions: int
    dim: int
    digests: dict[str, str]  # of the constants in the code
    observation: jax.ShapeDtypeStruct | None
    stationary: bool
    action_dim: int | None


def _trace(signature: str, function: Function, *arguments: Any) -> tuple[Any, Any]:
    """Return the function's program and the shapes of its result."""
    try:
        return make_jaxpr(function, arguments)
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


def check_functions(
    reset: Function,
    step: Function,
    features: Function,
    available: Function | None,
    observe: Function | None,
) -> Traced:
    """Check shapes and types by tracing."""
    key, index = key_and_index()
    starting, state = _trace("reset(key)", reset, key)
    with jax.disable_jit(False):  # a feature map is known by its jitted call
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
    digests = {"constants": digest_constants(starting, seeing, stepping)}
    stationary, observation = not (reads(seeing) or reads(stepping)), None
    if available is not None:
        masking, mask = _trace("available(state, h)", available, state, index)
        if not _is_real(mask, rank=1) or (mask.shape, mask.dtype) != (phi.shape[:1], bool):
            raise ValueError(
                f"the simulator's available(state, h) must return bool[{phi.shape[0]}], one for "
                f"each row of its features, not {_describe(mask)}"
            )
        digests["available"] = digest_constants(masking)
        stationary &= not reads(masking)
    if observe is not None:
        observing, seen = _trace("observe(state, h)", observe, state, index)
        if not _is_real(seen, rank=getattr(seen, "ndim", 0)):
            raise ValueError(
                f"the simulator's observe(state, h) must return one real array, not "
                f"{_describe(seen)}"
            )
        observation = jax.ShapeDtypeStruct(seen.shape, seen.dtype)
        if any(equations(observing)):  # handing over a part of the state adds no numbers
            digests["observe"] = digest_constants(observing)
    actions, dim = phi.shape
    action_dim = dim // actions if returns_result_of(PER_ACTION, seeing) else None
    return Traced(actions, dim, digests, observation, stationary, action_dim)


def require_actions(features: Function, observation: Any, actions: int) -> None:
    """Refuse a feature map whose rows are not an environment's actions."""
    phi = _trace("features(observation, h)", features, observation, key_and_index()[1])[1]
    if not _is_real(phi, rank=2) or phi.shape[0] != actions:
        raise ValueError(
            f"the environment has {actions} actions, so its features must have shape "
            f"[{actions}, dim], not {_describe(phi)}"
        )


class Findings(NamedTuple):
    """What random episodes show of a simulator."""

    behaviour: dict[str, list[float]]
    rewards: np.ndarray  # NaN after an episode's end
    square: float  # the largest ‖φ‖²


def findings(sample: Sample, optimal_value: float | None) -> Findings:
    """Check a stack of episodes of the uniform policy."""
    phi, rewards = np.asarray(sample.features), np.asarray(sample.rewards)
    for _, h, a, i in np.argwhere(~np.isfinite(phi))[:1]:
        raise ValueError(
            f"the simulator's features are not finite at step {h}, action {a}, coordinate {i}. "
            "Look for a division by zero, the log or root of a negative number, or a state "
            "outside one_hot's range"
        )
    if sample.available is not None:
        for _, h in np.argwhere(~sample.available.any(axis=2) & ~sample.over)[:1]:
            raise ValueError(
                f"the simulator has no available action in a state met at step {h}. Every state "
                "needs one, unless the step into it returns done"
            )
    for _, h in np.argwhere(~sample.finite_observation & ~sample.over)[:1]:
        raise ValueError(f"the simulator's observation is not finite at step {h}")
    for k, h in np.argwhere(~np.isfinite(rewards))[:1]:
        raise ValueError(
            f"the simulator's reward is not finite at step {h}, action {sample.actions[k, h]}"
        )
    returns = rewards.sum(axis=1)
    # Six standard errors, so that noisy rewards raise no false alarm.
    at_least = returns.mean() - 6 * returns.std(ddof=1) / np.sqrt(len(returns))
    if isinstance(best := optimal_value, float) and at_least > best + 1e-5 * abs(best):
        raise ValueError(
            f"random actions earn about {returns.mean():.4g} an episode in this simulator, more "
            f"than its optimal_value of {best:.4g}. Correct that, or leave it out"
        )
    square = np.einsum("...d,...d", phi, phi, dtype=np.float64).max()
    return Findings(_behaviour(sample), np.where(sample.over, np.nan, rewards), float(square))


def _behaviour(sample: Sample) -> dict[str, list[float]]:
    """Return sums with irregular weights. Unlike a digest, they survive a machine's rounding."""

    def sketch(values: Any) -> list[float]:
        flat = np.asarray(values, np.float64).ravel()
        weights = np.abs(np.sin(np.outer([1.0, 2.3], np.arange(1, len(flat) + 1))))
        # Positive and negative parts apart: a sum that cancelled would keep only its rounding.
        return [*map(float, weights @ flat.clip(min=0)), *map(float, weights @ flat.clip(max=0))]

    seen = {"features": sample.features, "rewards": sample.rewards, "available": sample.available}
    return {name: sketch(values) for name, values in seen.items() if values is not None}
