"""Play a simulator, explain what is wrong with its functions, and tell it from any other."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.backends.internals import equations, make_jaxpr, on_one_device
from lsvi_jax.features import PER_ACTION
from lsvi_jax.models.loop import Actor, uniforms
from lsvi_jax.models.recipes import key_and_index, opened
from lsvi_jax.primitives.digest import (
    Memo,
    Program,
    digest_constants,
    edition,
    reads,
    returns_result_of,
    this_call,
)
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.meshes import on_any_mesh
from lsvi_jax.primitives.precision import float64_scope, namespace, unshared
from lsvi_jax.task import Task, Trajectory, View

_EPISODES = 16
_samplers: Memo[Any] = Memo(32)
# A reward that is not finite fails a run. These two say why, and NaN stands for any other cause.
OVERPAID, NO_ACTION = np.inf, -np.inf
OVERPAYS = (
    "the simulator pays more than its max_reward, which is 1 unless given, so an agent's values "
    "would be clipped. Give the Simulator the largest mean reward of a step as max_reward="
)
_REDRAWS, _LEEWAY = 1024, 1.02


def episode(
    simulator: Any, task: "Task | Signature", act: Actor, key: PRNGKeyArray, start: Any = None
) -> tuple[Trajectory, tuple[Any, Any], Array]:
    """Return what the agent saw, the true states and next states, and the steps after the end.

    After the end, features and rewards are zero, which a regression ignores. An action that does
    not exist or is forbidden gets the reward NaN, which fails the run.
    """
    horizon = simulator.horizon
    keys = jax.random.split(key, horizon + 2)
    u = uniforms(keys[horizon], horizon)[0]

    def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (state, view, was_over), (h, key, u) = carry, inputs
        chosen = act(h, view, u)
        action = jnp.clip(chosen, 0, task.actions - 1)
        legal = chosen == action
        if view.available is not None:
            legal &= take(view.available, action)
        with jax.enable_x64(simulator._x64):
            moved, reward, done = simulator.step(key, state, action, h)
            moved = jax.tree.map(lambda old, new: jnp.where(was_over, old, new), state, moved)
            reward = jnp.where(legal & jnp.isfinite(reward), jnp.asarray(reward, float), jnp.nan)
            if view.available is not None:
                reward = jnp.where(view.available.any(), reward, NO_ACTION)
            reward = jnp.where(was_over, 0, reward)
            over = was_over | jnp.asarray(done, bool)
            if not task.stationary:  # or else the last move teaches the other steps too
                over = over | (h == horizon - 1)
            elif simulator.available is not None:  # the last state of all needs no action
                over = over | ((h == horizon - 1) & ~jnp.any(simulator.available(moved, h)))
            # Never ask for the features of step H, which does not exist.
            after = _view(simulator, moved, jnp.minimum(h + 1, horizon - 1), over)
        seen = Trajectory(
            *(view.features, action, reward.astype(u.dtype), after.features),
            next_available=after.available,
            observations=view.observation,
            next_observations=after.observation,
        )
        return (moved, after, over), (seen, (state, moved), was_over)

    with jax.enable_x64(simulator._x64):
        state, over = jax.tree.map(jnp.asarray, simulator.reset(keys[horizon + 1])), jnp.bool(0)
        state = state if start is None else _like(state, start)
        first = state, _view(simulator, state, jnp.int32(0), over), over
    return lax.scan(step, first, (jnp.arange(horizon, dtype=jnp.int32), keys[:horizon], u))[1]


def overpays(
    simulator: Any, cap: Array, seen: Trajectory, states: Any, over: Array, key: Array
) -> Array:
    """Say whether the mean rewards of an episode's moves add up to more than `cap`.

    What they paid may be luck, so they are drawn again for as long as their mean stays above it.
    """
    steps, cap = jnp.arange(len(over), dtype=jnp.int32), (_LEEWAY * cap).astype(seen.rewards.dtype)

    def again(carry: Any) -> Any:
        count, total, squares = carry
        keys = jax.random.split(jax.random.fold_in(key, ~count), len(steps))
        with jax.enable_x64(simulator._x64):
            moves = keys, states, seen.actions, steps
            paid = lax.map(lambda move: jnp.asarray(simulator.step(*move)[1], float), moves)
        excess = jnp.where(over, 0, paid).sum(dtype=cap.dtype) - cap
        return count + 1, total + excess, squares + excess**2

    excess = seen.rewards.sum() - cap
    first = jnp.uint32(0), jnp.where(excess > 0, jnp.finfo(cap.dtype).tiny, 0 * cap), 0 * cap
    _, total, squares = lax.while_loop(lambda c: (c[0] < _REDRAWS) & (c[1] > 0), again, first)
    return total > 6 * jnp.sqrt(squares)


def without_causes(rewards: Any) -> Any:
    """Return NaN in the place of `OVERPAID` and `NO_ACTION`."""
    xp = namespace(rewards)
    return xp.where(xp.isinf(rewards), np.nan, rewards)


def _view(simulator: Any, state: Any, h: Array, over: Array) -> View:
    mask, observe = simulator.available, simulator.observe
    return View(
        jnp.where(over, 0, jnp.asarray(simulator.features(state, h), jnp.float32)),
        None if mask is None else jnp.asarray(mask(state, h), bool) | over,
        None if observe is None else jnp.asarray(observe(state, h)),
    )


def _like(state: Any, start: Any) -> Any:
    """Return `start` with the dtypes of a state from `reset`."""
    try:
        cast = jax.tree.map(
            lambda x, y: jnp.asarray(y, None if x.weak_type else x.dtype), state, start
        )
    except (ValueError, TypeError):
        cast = None
    shapes = jax.tree.map(jnp.shape, state)
    if cast is None or jax.tree.map(jnp.shape, cast) != shapes:
        raise ValueError(
            f"start must be a state such as the simulator's reset returns, of shape {shapes}, "
            f"not {start!r:.60}"
        )
    return cast


class Sample(NamedTuple):
    """Fields lead with [episodes, steps]. After an episode's end, features and rewards are 0."""

    features: Any
    actions: Any
    rewards: Any
    over: Any
    available: Any  # None if the simulator has no mask
    finite_observation: Any


def random_episodes(simulator: Any) -> Sample:
    """Play the uniform policy. Stored sweeps are matched by these episodes: their draws stay."""
    play, given, form = _sampling(simulator)

    def compiled() -> Any:
        return jax.jit(play).lower(given).compile({"xla_backend_optimization_level": 0})

    with on_one_device(), float64_scope(), edition(this_call.get()):
        return jax.device_get(_samplers.get(form, compiled)(given))


def random_rewards(simulator: Any) -> Array:
    """Return the rewards of `random_episodes` for a traced simulator, and NaN after an end."""
    play, given, form = _sampling(simulator)

    def rewards(given: Any) -> Array:
        sample = play(given)
        return jnp.where(sample.over, jnp.nan, sample.rewards)

    def compiled() -> Callable[[Any], Array]:
        like = {k: jax.ShapeDtypeStruct(x.shape, x.dtype) for k, x in given.items()}
        with on_one_device(), edition(this_call.get()):
            program, captured = Program.of(rewards, like)
        return jax.jit(functools.partial(program, jax.device_get(captured)))

    with jax.enable_x64(simulator._x64):
        return on_any_mesh(_samplers.get((form, "traced"), compiled))(lax.stop_gradient(given))


def _sampling(simulator: Any) -> tuple[Callable[[Any], Sample], dict[str, Any], Hashable]:
    """Return a function of all the simulator's numbers, those numbers, and what tells it apart."""
    recipe, constants, form = opened(simulator._recipe)
    given = unshared(simulator._parameters) | constants
    shapes = tuple((name, x.shape, x.dtype) for name, x in given.items())
    sizes = simulator._traced
    return lambda given: _episodes(recipe.simulator(given), sizes), given, (form, shapes)


def _episodes(simulator: Any, task: "Signature") -> Sample:
    def act(h: Array, view: View, u: Array) -> Array:
        if (mask := view.available) is None:
            return (u * task.actions).astype(jnp.int32)
        return jnp.argmax(mask.cumsum() > u * mask.sum()).astype(jnp.int32)

    def one(key: PRNGKeyArray) -> Sample:
        seen, (states, _), over = episode(simulator, task, act, key)
        mask, finite = None, jnp.ones(simulator.horizon, bool)
        if simulator.available is not None:  # as it is, also after the end
            with jax.enable_x64(simulator._x64):
                steps = jnp.arange(simulator.horizon, dtype=jnp.int32)
                mask = lax.map(lambda x: jnp.asarray(simulator.available(*x)), (states, steps))
        if seen.observations is not None:
            finite = jnp.isfinite(seen.observations).reshape(simulator.horizon, -1).all(axis=1)
        return Sample(seen.states, seen.actions, seen.rewards, over, mask, finite)

    return lax.map(one, jax.random.split(jax.random.key(0, impl="threefry2x32"), _EPISODES))


Function = Callable[..., Any]


class Signature(NamedTuple):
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
) -> Signature:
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
    return Signature(actions, dim, digests, observation, stationary, action_dim)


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
