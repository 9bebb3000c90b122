"""Draws from a model: a whole episode of a policy, or one move."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from lsvi_jax.blocks.plan import Plan
from lsvi_jax.checks import whole_number
from lsvi_jax.kernels.policy import TablePolicy
from lsvi_jax.models.finite import LinearMDP, require_single
from lsvi_jax.models.host import hosting
from lsvi_jax.models.loop import LoopTables, uniforms
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.stepping import NO_ACTION, OVERPAID, OVERPAYS
from lsvi_jax.models.values import Policy, policy_table, require_finite, settled_plan
from lsvi_jax.primitives.digest import edition_of
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.meshes import on_any_mesh
from lsvi_jax.primitives.precision import is_traced, unshared
from lsvi_jax.task import Trajectory


def play(
    env: LinearMDP | Simulator, policy: Policy, key: PRNGKeyArray, *, start: PyTree = None
) -> Trajectory:
    """Play one episode, and return what an agent sees of it.

    A concrete argument that is invalid raises an error. A traced one makes the rewards NaN.

    Args:
        env: a finite model or a simulator.
        policy: a `Plan` or, in a finite model, action probabilities [H,S,A] or [S,A].
        key: decides the actions, the moves and the noise on the rewards.
        start: the first state, in place of a drawn one: an index, or a simulator's own state.
    """
    if isinstance(env, Simulator):
        if not isinstance(policy, Plan) or policy.function is None:
            raise TypeError(
                "a simulator's states cannot be listed, so its policy must be an agent's plan for "
                "it, or lj.Plan.from_function(env.task, q)"
            )
        env = env._prepared
    require_single(env if isinstance(env, Simulator) else require_finite(env), "play")
    return _play(env, policy, key, start)


@on_any_mesh
def _play(env: LinearMDP | Simulator, policy: Any, key: PRNGKeyArray, start: Any) -> Trajectory:
    model, valid = env, True
    if isinstance(env, LinearMDP):
        model = env._outline._tables
        assert model is not None
        start, valid = (None, True) if start is None else _index("start", start, env.states)
    if isinstance(policy, Plan):
        policy = settled_plan(model.task, policy)
    else:
        policy = TablePolicy(policy_table(env, policy).mT)  # pyright: ignore[reportArgumentType]
    arguments = model, policy, key, start, valid
    host = env._host if isinstance(env, Simulator) and not is_traced(arguments) else None
    with hosting([host]):
        seen = _call(_episode, _compiled_episode, *arguments)
        seen = seen if host is None else jax.block_until_ready(seen)
    if not is_traced(seen) and (seen.rewards == OVERPAID).any():
        raise ValueError(OVERPAYS)
    return seen


def _episode(model: Any, policy: Any, key: PRNGKeyArray, start: Any, valid: Any) -> Trajectory:
    fitted = {"capped": True} if hasattr(getattr(policy, "function", None), "fits") else {}
    seen, _ = model.play(policy.act, key, start, **fitted)
    valid &= policy.is_finite() if isinstance(policy, Plan) else policy.is_defined()
    return seen._replace(
        rewards=jnp.where(valid & (seen.rewards != NO_ACTION), seen.rewards, jnp.nan)
    )


@on_any_mesh
def sample(
    mdp: LinearMDP, step: ArrayLike, state: ArrayLike, action: ArrayLike, key: PRNGKeyArray
) -> tuple[Array, Array]:
    """Return a reward, with its noise, and a next state: the model as a generative one.

    Use `jax.vmap` for many draws. An index out of range or a forbidden action raises an error or,
    if it is traced, makes the reward NaN.

    Args:
        mdp: a finite model.
        step: from 0 to H − 1. Any will do in a stationary model.
        state: an index.
        action: an index.
        key: decides the move and the noise.
    """
    require_single(require_finite(mdp), "sample")
    sizes = mdp.horizon, mdp.states, mdp.actions
    index, valid = zip(
        *map(_index, ("step", "state", "action"), (step, state, action), sizes), strict=True
    )
    if not is_traced((mdp, index)) and not mdp.available[index]:
        raise ValueError("at step {}, state {}, action {} is forbidden".format(*index))
    return _call(_move, _compiled_move, mdp._outline._tables, index, key, valid)


def _move(tables: LoopTables, index: Any, key: PRNGKeyArray, valid: Any) -> tuple[Array, Array]:
    (h, s, a), task = index, tables.task
    valid = valid[0] & valid[1] & valid[2]
    if task.available is not None:
        valid &= take(task.available, h, a, s)
    reward = tables.received(take(tables.rewards, h, a, s)[None], key)[0]
    reached = tables.dynamics.sample(task.features, h, s, a, uniforms(key, 1)[1][0])
    return jnp.where(valid, reward, jnp.nan), reached


def _index(name: str, value: Any, size: int) -> tuple[Any, Any]:
    """Return an index that is in range, and whether the given one was."""
    if jnp.ndim(value):
        raise ValueError(f"{name} must be one index, not {jnp.shape(value)}. Use jax.vmap for many")
    if not is_traced(value):
        return np.int32(whole_number(name, value, 0, size - 1)), True
    index = jnp.clip(value.astype(jnp.int32), 0, size - 1)
    return index, index == value


_compiled_episode, _compiled_move = jax.jit(_episode), jax.jit(_move)


def _call(function: Any, compiled: Any, *arguments: Any) -> Any:
    """Compile once for calls from Python. In a trace, jit would keep one layout's forms for all."""
    if not is_traced(arguments):
        return compiled(*unshared(arguments))
    with edition_of(*arguments):
        return function(*jax.tree.map(jnp.asarray, unshared(arguments)))
