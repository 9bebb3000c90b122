"""Where an algorithm meets a model: the specification of one run. Needs float64 enabled."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm, overrides
from lsvi_jax.models.loop import Actor
from lsvi_jax.models.prepare import Model
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.switching import Switching
from lsvi_jax.observers import Episode, Observer
from lsvi_jax.task import View

T = TypeVar("T")


class Run(NamedTuple):
    """What stays the same through a run."""

    world: Model  # prepared
    agent: Algorithm  # with float64 leaves
    stream: UInt32[Array, " 2"]  # the instance's index and the seed: the source of every draw
    observer: Observer | None = None

    def key(self, episode: Array, *, planning: bool) -> PRNGKeyArray:
        root = jax.random.wrap_key_data(self.stream, impl="threefry2x32")
        return jax.random.fold_in(root, 2 * episode.astype(jnp.uint32) + int(planning))


class Standing(NamedTuple):
    """The plan in force."""

    plan: Plan
    regret: Float[Array, ""]  # of one episode; 0 in a simulator; NaN if the plan is not finite
    plans: Int[Array, ""]  # made so far


class RunState(NamedTuple):
    """What a run carries from one episode to the next. Checkpoints store it by field name."""

    agent: Any
    standing: Standing | None  # None if the agent plans before every episode
    regret: Float[Array, ""]
    reward: Float[Array, ""]  # NaN once the run has failed
    memory: Any = None  # the observer's


def start(run: Run, episodes: int) -> RunState:
    """Return the state before the first of at most `episodes`."""
    task, zero, first = run.world.task, jnp.zeros((), jnp.float64), jnp.int32(0)
    agent = _arrays(run.agent.init(task, episodes=episodes))
    standing, memory = None, None
    if run.agent.keeps_plans:
        standing = Standing(zeros_like_result(lambda: fresh_plan(run, agent, first)), zero, first)
    if run.observer is not None:
        memory = _arrays(run.observer.init(task, run.agent, agent))
    return RunState(agent, standing, zero, zero, memory)


def play_episode(run: Run, state: RunState, episode: Array) -> tuple[RunState, Episode]:
    """Plan if it is time, play episode number `episode` (from 0) and learn from it."""
    episode = jnp.asarray(episode, jnp.int32)  # a Python number under disable_jit
    task, key = run.world.task, run.key(episode, planning=False)
    standing, replanned = _standing(run, state, episode)
    act, regret = _behaviour(run, standing, episode, key)
    trajectory, true_states = run.world.during(episode, lambda world: world.play(act, key))
    learnt = run.agent.update(task, state.agent, trajectory, standing.plan)

    reward = state.reward + trajectory.rewards.sum()
    sound = jnp.isfinite(regret + reward) & jnp.isfinite(trajectory.states).all()
    before = episode + 1, task, run.agent, state.agent, standing.plan, replanned
    played = Episode(*before, trajectory, learnt, regret, true_states)
    return RunState(
        learnt,
        None if state.standing is None else standing,
        jnp.where(sound, state.regret + regret, jnp.nan),
        jnp.where(sound, reward, jnp.nan),
        None if run.observer is None else run.observer.update(state.memory, played),
    ), played


def play_until(run: Run, state: RunState, first: Array, last: Array) -> RunState:
    """Play episodes first … last − 1."""
    return lax.fori_loop(first, last, lambda k, state: play_episode(run, state, k)[0], state)


def fresh_plan(run: Run, state: Any, episode: Array) -> Plan:
    task = run.world.task
    return run.agent.plan(task, state, run.key(episode, planning=True)).settled(task)


def _standing(run: Run, state: RunState, episode: Array) -> tuple[Standing, Array]:
    """Return the plan to follow, and whether it is new."""

    def replan(count: Array) -> Standing:
        plan = fresh_plan(run, state.agent, episode)
        return Standing(plan, _regret(run, plan, episode), count + 1)

    old = state.standing
    if old is None:
        return replan(episode), jnp.asarray(True)
    due = (episode == 0) | run.agent.plan_is_due(run.world.task, state.agent, old.plan)
    new = when(due, lambda old: replan(old.plans), old)
    if isinstance(run.world, Switching):  # an old plan has another regret in the new model
        outdated = run.world.switches_at(episode)
        new = new._replace(
            regret=when(outdated, lambda _: _regret(run, new.plan, episode), new.regret)
        )
    return new, due


def _regret(run: Run, plan: Plan, episode: Array) -> Float[Array, ""]:
    world, regret = run.world, 0.0
    if not isinstance(world, Simulator):
        regret = world.during(episode, lambda finite: finite.episode_regret(plan.policy))
    return jnp.where(plan.is_finite(), jnp.asarray(regret, jnp.float64), jnp.nan)


def _behaviour(run: Run, standing: Standing, episode: Array, key: Array) -> tuple[Actor, Array]:
    """Return how actions are chosen in this episode, and the regret of that."""
    agent, plan, task = run.agent, standing.plan, run.world.task
    if not overrides(agent, "act"):
        return plan.act, standing.regret
    keys = jax.random.split(jax.random.fold_in(key, 2**32 - 2), (task.horizon, task.states or 1))
    if task.states is None:

        def act(h: Array, view: View, u: Array) -> Array:
            known = inspect.signature(agent.act).parameters
            more = {k: x for k, x in view._asdict().items() if k != "features" and k in known}
            return jnp.asarray(agent.act(plan, h, view.features, keys[h, 0], **more), jnp.int32)

        return act, standing.regret
    # An episode meets each step once, so drawing every state's action beforehand changes nothing,
    # and gives a policy whose regret is exact.
    steps, states = (jnp.arange(n, dtype=jnp.int32) for n in keys.shape)
    in_states = jax.vmap(lambda h, s, key: agent.act(plan, h, s, key), (None, 0, 0))
    actions = jax.vmap(in_states, (0, None, 0))(steps, states, keys)
    drawn = Plan.from_probabilities(actions[..., None] == jnp.arange(task.actions)).settled(task)
    return drawn.act, jnp.where(plan.is_finite(), _regret(run, drawn, episode), jnp.nan)


def when(condition: ArrayLike, change: Callable[[T], T], value: T) -> T:
    """Return `change(value)` if `condition` holds, else `value`.

    It is a loop of at most one turn: unlike cond, vmap can skip it when no run needs it.
    """
    first = jnp.asarray(condition), value
    return lax.while_loop(lambda c: c[0], lambda c: (jnp.asarray(False), change(c[1])), first)[1]


def zeros_like_result(function: Callable[[], T]) -> T:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function))


def _arrays(tree: T) -> T:
    """Give Python numbers a definite dtype, as a checkpoint will."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)
