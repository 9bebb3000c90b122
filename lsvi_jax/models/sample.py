"""What a simulator shows before any run: when its functions are traced, and in random episodes.

Both explain its faults, and both tell it from any other in a stored sweep.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from lsvi_jax.backends.internals import equations, make_jaxpr, on_one_device
from lsvi_jax.features import ONE_HOT, PER_ACTION
from lsvi_jax.models.parts import AnyArray
from lsvi_jax.models.recipes import Parameters, Recipe, key_and_index, opened
from lsvi_jax.models.stepping import Functions, OfState, episode
from lsvi_jax.primitives import digest
from lsvi_jax.primitives.digest import Memo, Program, edition, this_call
from lsvi_jax.primitives.indexing import argmax
from lsvi_jax.primitives.meshes import on_any_mesh
from lsvi_jax.primitives.precision import float64_scope, unshared
from lsvi_jax.primitives.pytrees import Scalar
from lsvi_jax.task import View

_EPISODES = 16
_compiled: Memo[Callable[[Parameters], PyTree]] = Memo(32)


class Signature(NamedTuple):
    """What tracing shows of a simulator's functions."""

    actions: int
    dim: int
    digests: dict[str, str]  # of the constants in the code
    observation: jax.ShapeDtypeStruct | None
    stationary: bool
    action_dim: int | None
    one_hot: bool


def _trace(call: str, function: Callable[..., PyTree], *arguments: PyTree) -> tuple[object, PyTree]:
    """Return the function's program and the shapes of its result."""
    try:
        return make_jaxpr(function, arguments)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise TypeError(
            f"the simulator's {call} must be a pure JAX function that jit can trace, but "
            f"it raised {type(error).__name__}: {cause}"
        ) from error


def _describe(tree: PyTree) -> str:
    leaves = [
        f"{jax.tree_util.keystr(path)} {x.dtype}{list(x.shape)}".strip()
        for path, x in jax.tree.leaves_with_path(tree)
    ]
    bare = jax.tree_util.treedef_is_leaf(jax.tree.structure(tree))
    return leaves[0] if bare and leaves else f"a {type(tree).__name__} of ({', '.join(leaves)})"


def _is_real(x: PyTree, rank: int | None = None) -> bool:
    is_array = isinstance(x, jax.ShapeDtypeStruct) and rank in (None, x.ndim)
    kinds = jnp.floating, jnp.integer, jnp.bool
    return is_array and any(jnp.issubdtype(x.dtype, kind) for kind in kinds)


def _agree(old: jax.ShapeDtypeStruct, new: jax.ShapeDtypeStruct) -> bool:
    """Say whether one leaf can follow another. A Python number takes on the other's dtype."""
    if old.shape != new.shape or old.dtype == new.dtype:
        return old.shape == new.shape
    weak, other = (old, new) if old.weak_type else (new, old)
    return weak.weak_type and jnp.result_type(weak.dtype.type(0).item(), other.dtype) == other.dtype


def check_functions(simulator: Functions) -> Signature:
    """Check shapes and types by tracing."""
    (key, index), step = key_and_index(), simulator.step
    starting, state = _trace("reset(key)", simulator.reset, key)
    with jax.disable_jit(False):  # a feature map is known by its jitted call
        seeing, phi = _trace("features(state, h)", simulator.features, state, index)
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
    digests = {"constants": digest.digest_constants(starting, seeing, stepping)}
    stationary, observation = not (digest.reads(seeing) or digest.reads(stepping)), None
    if simulator.available is not None:
        masking, mask = _trace("available(state, h)", simulator.available, state, index)
        if not _is_real(mask, rank=1) or (mask.shape, mask.dtype) != (phi.shape[:1], bool):
            raise ValueError(
                f"the simulator's available(state, h) must return bool[{phi.shape[0]}], one for "
                f"each row of its features, not {_describe(mask)}"
            )
        digests["available"] = digest.digest_constants(masking)
        stationary &= not digest.reads(masking)
    if simulator.observe is not None:
        observing, seen = _trace("observe(state, h)", simulator.observe, state, index)
        if not _is_real(seen):
            raise ValueError(
                f"the simulator's observe(state, h) must return one real array, not "
                f"{_describe(seen)}"
            )
        observation = jax.ShapeDtypeStruct(seen.shape, seen.dtype)
        if any(equations(observing)):  # handing over a part of the state adds no numbers
            digests["observe"] = digest.digest_constants(observing)
    actions, dim = phi.shape
    one_hot = digest.returns_result_of(ONE_HOT, seeing)
    action_dim = dim // actions if one_hot or digest.returns_result_of(PER_ACTION, seeing) else None
    return Signature(actions, dim, digests, observation, stationary, action_dim, one_hot)


def require_actions(features: OfState, observation: PyTree, actions: int) -> None:
    """Refuse a feature map whose rows are not an environment's actions."""
    phi = _trace("features(observation, h)", features, observation, key_and_index()[1])[1]
    if not _is_real(phi, rank=2) or phi.shape[0] != actions:
        raise ValueError(
            f"the environment has {actions} actions, so its features must have shape "
            f"[{actions}, dim], not {_describe(phi)}"
        )


class Sample(NamedTuple):
    """After an episode's end, features and rewards are 0."""

    features: Float[AnyArray, "episodes steps actions dim"]
    actions: Int[AnyArray, "episodes steps"]
    rewards: Float[AnyArray, "episodes steps"]
    over: Bool[AnyArray, "episodes steps"]
    available: Bool[AnyArray, "episodes steps actions"] | None
    finite_observation: Bool[AnyArray, "episodes steps"]


class Sampler:
    """Plays the uniform policy. Stored sweeps are matched by these episodes: their draws stay.

    All of a simulator's numbers are arguments, so simulators of one form share the program.
    """

    def __init__(self, recipe: Recipe, parameters: Parameters, stationary: bool) -> None:
        self._recipe, constants, form = opened(recipe, lambda _: True)
        self._given, self._stationary = unshared(parameters) | constants, stationary
        self._key = form, *((name, x.shape, x.dtype) for name, x in self._given.items())

    def episodes(self) -> Sample:
        def make() -> Callable[[Parameters], Sample]:
            lowered = jax.jit(self._play).lower(self._given)
            return lowered.compile({"xla_backend_optimization_level": 0})

        with on_one_device(), float64_scope(), edition(this_call.get()):
            return jax.device_get(_compiled.get(self._key, make)(self._given))

    def rewards(self) -> Float[Array, "episodes steps"]:
        """Return the rewards of `episodes` for a traced simulator, and NaN after an end."""

        def rewards(given: Parameters) -> Array:
            sample = self._play(given)
            return jnp.where(sample.over, jnp.nan, sample.rewards)

        def make() -> Callable[[Parameters], Array]:
            like = {k: jax.ShapeDtypeStruct(x.shape, x.dtype) for k, x in self._given.items()}
            with on_one_device(), edition(this_call.get()):
                program, captured = Program.of(rewards, like)
            return jax.jit(functools.partial(program, jax.device_get(captured)))

        with jax.enable_x64(self._recipe.x64):
            play = on_any_mesh(_compiled.get((self._key, "traced"), make))
            return play(lax.stop_gradient(self._given))

    def _play(self, given: Parameters) -> Sample:
        simulator = self._recipe.functions(given)

        def act(h: Array, view: View, u: Array) -> Array:
            if (mask := view.available) is None:
                return (u * len(view.features)).astype(jnp.int32)
            return argmax(mask.cumsum() > u * mask.sum())

        def one(key: PRNGKeyArray) -> Sample:
            seen, (states, _), over = episode(simulator, act, key, stationary=self._stationary)
            mask, finite = None, jnp.ones(simulator.horizon, bool)
            if (available := simulator.available) is not None:  # as it is, also after the end
                with jax.enable_x64(simulator._x64):
                    steps = jnp.arange(simulator.horizon, dtype=jnp.int32)
                    mask = lax.map(lambda x: jnp.asarray(available(*x)), (states, steps))
            if seen.observations is not None:
                finite = jnp.isfinite(seen.observations).reshape(simulator.horizon, -1).all(axis=1)
            return Sample(seen.states, seen.actions, seen.rewards, over, mask, finite)

        return lax.map(one, jax.random.split(jax.random.key(0, impl="threefry2x32"), _EPISODES))


class Findings(NamedTuple):
    """What random episodes show of a simulator."""

    behaviour: dict[str, list[float]]
    rewards: np.ndarray  # NaN after an episode's end
    square: float  # the largest ‖φ‖²


def findings(sample: Sample, optimal_value: Scalar | None) -> Findings:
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

    def sketch(values: AnyArray) -> list[float]:
        flat = np.asarray(values, np.float64).ravel()
        weights = np.abs(np.sin(np.outer([1.0, 2.3], np.arange(1, len(flat) + 1))))
        # Positive and negative parts apart: a sum that cancelled would keep only its rounding.
        return [*map(float, weights @ flat.clip(min=0)), *map(float, weights @ flat.clip(max=0))]

    seen = {"features": sample.features, "rewards": sample.rewards, "available": sample.available}
    return {name: sketch(values) for name, values in seen.items() if values is not None}
