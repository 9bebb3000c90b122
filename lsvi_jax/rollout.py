"""Where an agent meets an environment: the episodes of one run. Needs float64 enabled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from lsvi_jax.agents import learning
from lsvi_jax.agents.base import Agent
from lsvi_jax.agents.learning import AgentState, Plan
from lsvi_jax.kernels.indexing import put, take
from lsvi_jax.task import Trajectory
from lsvi_jax.worlds.finite import FiniteWorld
from lsvi_jax.worlds.regret import episode_regret
from lsvi_jax.worlds.simulated import SimulatedWorld

World = FiniteWorld | SimulatedWorld
Records = dict[str, Array]


class Run(NamedTuple):
    """What stays the same through a run."""

    world: World
    agent: Agent  # with float64 leaves
    stream: UInt32[Array, " 2"]  # the instance's index and the seed: the source of every draw

    def key(self, episode: Array, *, planning: bool) -> PRNGKeyArray:
        root = jax.random.wrap_key_data(self.stream, impl="threefry2x32")
        return jax.random.fold_in(root, 2 * episode.astype(jnp.uint32) + int(planning))


class Standing(NamedTuple):
    """The plan in force."""

    plan: Plan
    regret: Float[Array, ""]  # of one episode; 0 in a simulator; NaN if the plan is not finite
    log_det: Float[Array, " steps"] | None  # when it was made
    plans: Int[Array, ""]  # made so far


class RunState(NamedTuple):
    """What a run carries from one episode to the next. Checkpoints store it by field name."""

    agent: AgentState
    standing: Standing | None  # None if the agent plans before every episode
    regret: Float[Array, ""]
    reward: Float[Array, ""]  # NaN once the run has failed


class Episode(NamedTuple):
    """What happened in one episode."""

    standing: Standing
    trajectory: Trajectory
    true_states: tuple[Any, Any]


def fresh_plan(run: Run, state: RunState, episode: Array) -> Plan:
    key = run.key(episode, planning=True)
    return learning.plan(run.agent, run.world.task, state.agent, episode, key)


def _replan(run: Run, state: RunState, episode: Array, count: Array) -> Standing:
    plan = fresh_plan(run, state, episode)
    regret = 0.0
    if isinstance(run.world, FiniteWorld):
        regret = episode_regret(run.world, plan.policy, plan.table, plan.values)
    regret = jnp.where(plan.is_finite(), jnp.asarray(regret, jnp.float64), jnp.nan)
    return Standing(plan, regret, state.agent.log_det, count + 1)


def _zeros_like_result(function: Callable[[], Any]) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function))


def start(run: Run, capacity: int) -> RunState:
    """Return the state before the first episode. A simulator stores up to `capacity` of them."""
    zero = jnp.zeros((), jnp.float64)
    state = RunState(learning.init(run.agent, run.world.task, capacity), None, zero, zero)
    if not any(run.agent._schedules):
        return state
    first = jnp.int32(0)
    return state._replace(standing=_zeros_like_result(lambda: _replan(run, state, first, first)))


def play_episode(run: Run, state: RunState, episode: Array) -> tuple[RunState, Episode]:
    """Plan if it is time, play episode number `episode` (from 0) and learn from it."""
    if state.standing is None:
        standing = _replan(run, state, episode, episode)
    else:
        # A loop of at most one turn: unlike cond it copies nothing, and vmap can skip it too.
        _, standing = lax.while_loop(
            lambda carry: carry[0],
            lambda carry: (jnp.asarray(False), _replan(run, state, episode, carry[1].plans)),
            (
                learning.replan_is_due(run.agent, state.agent, state.standing.log_det, episode),
                state.standing,
            ),
        )
    trajectory, true_states = run.world.play(standing.plan.act, run.key(episode, planning=False))
    reward = state.reward + trajectory.rewards.sum()
    sound = jnp.isfinite(standing.regret + reward) & jnp.isfinite(trajectory.states).all()
    new = RunState(
        learning.update(run.world.task, state.agent, trajectory),
        None if state.standing is None else standing,
        jnp.where(sound, state.regret + standing.regret, jnp.nan),
        jnp.where(sound, reward, jnp.nan),
    )
    return new, Episode(standing, trajectory, true_states)


def play_until(run: Run, state: RunState, first: Array, last: Array) -> RunState:
    """Play episodes first … last − 1."""
    return lax.fori_loop(first, last, lambda k, state: play_episode(run, state, k)[0], state)


def _record(run: Run, state: RunState, done: Array, keep: frozenset[str]) -> Records:
    records = {"cumulative_reward": state.reward}
    if isinstance(run.world, FiniteWorld):
        records["regret"] = state.regret
    if "switches" in keep:
        records["switches"] = done - 1 if state.standing is None else state.standing.plans - 1
    if "snapshots" in keep:
        plan = fresh_plan(run, state, done)
        records["q_snapshots"] = plan.q_values
        bonus = learning.bonus(run.world.task, state.agent, plan)
        records["bonus_snapshots"] = bonus.swapaxes(1, 2)
    return records


def _trajectory_record(played: Episode) -> Records:
    records = {"actions": played.trajectory.actions, "rewards": played.trajectory.rewards}
    for name, tree in zip(("states", "next_states"), played.true_states, strict=True):
        for path, leaf in jax.tree.leaves_with_path(tree):
            suffix = jax.tree_util.keystr(path, simple=True, separator="_")
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            records[f"{name}_{suffix}" if path else name] = (
                jax.random.key_data(leaf) if is_key else leaf
            )
    return records


def advance(
    run: Run, state: RunState, edges: Int[Array, " stops+1"], stops: Array, keep: frozenset[str]
) -> tuple[RunState, Records]:
    """Play from episode edges[0] to edges[stops], and record at each of the edges on the way.

    The lengths are traced, so one compilation serves a run however it is cut into blocks. With
    trajectories, the edges must be consecutive.
    """

    def segment(state: RunState, i: Array) -> tuple[RunState, Records]:
        first, last = take(edges, i), take(edges, i + 1)
        if "trajectories" not in keep:
            state = play_until(run, state, first, last)
            return state, _record(run, state, last, keep)
        state, played = play_episode(run, state, first)
        return state, _record(run, state, last, keep) | _trajectory_record(played)

    def body(i: Array, carry: tuple[RunState, Records]) -> tuple[RunState, Records]:
        state, records = segment(carry[0], i)
        return state, {name: put(carry[1][name], value, i) for name, value in records.items()}

    shapes = jax.eval_shape(lambda: segment(state, stops)[1])
    empty = {name: jnp.zeros((len(edges) - 1, *x.shape), x.dtype) for name, x in shapes.items()}
    return lax.fori_loop(jnp.int32(0), stops, body, (state, empty))


def final_records(run: Run, state: RunState, done: Array, keep: frozenset[str]) -> Records:
    """Return the parts asked for of the plan made from all the data."""
    records = {}
    if "q_values" in keep:
        records["q_values"] = fresh_plan(run, state, done).q_values
    if "weights" in keep:
        roots = state.agent.ready().roots  # pyright: ignore[reportAttributeAccessIssue]
        roots = jnp.broadcast_to(roots, (run.world.task.horizon, *roots.shape[1:]))
        records["weights"] = fresh_plan(run, state, done).weights[:, 0]
        records["inverse_root"] = roots
    return records
