"""One run: an agent plans, plays an episode and learns from it, and records are written down.

The functions need float64 enabled. Between stretches of episodes a run's state is a dict of named
arrays, which is also how a checkpoint holds it.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from lsvi_jax.agents.lsvi import Fit
from lsvi_jax.blocks.dense import FeatureRegression
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm, overrides
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.kernels.policy import Policy
from lsvi_jax.models.loop import Actor
from lsvi_jax.models.switching import Switching
from lsvi_jax.primitives.indexing import put, take, when
from lsvi_jax.primitives.pytrees import Scalar, as_key_like, by_path, key_words, with_keys
from lsvi_jax.primitives.replaceable import replaceable
from lsvi_jax.runs import interaction
from lsvi_jax.runs.interaction import Episode, Interaction, Records, Rounds, Run, as_arrays
from lsvi_jax.task import Task, Trajectory, View

Named = dict[str, PyTree]  # arrays, or only their shapes
Stretch = tuple[Array, Int[Array, " stops+1"]]  # (stops, edges); the last edge fills any spare ones


class Episodes(Interaction):
    """What a model stands for when it is given as an env. Its rounds are episodes."""

    env: Any

    def init(self, agent: Algorithm, key: PRNGKeyArray, *, episodes: int) -> PyTree:
        return start(Run(self, agent, jax.random.key_data(key)), episodes), jnp.int32(0)

    def step(self, agent: Algorithm, state: PyTree, key: PRNGKeyArray) -> tuple[PyTree, Records]:
        after, played = play(Run(self, agent, jax.random.key_data(key)), *state)
        amounts = {"cumulative_reward": played.trajectory.rewards.sum()}
        if self.env.task.states is not None:
            amounts["regret"] = played.regret
        return (after, played.number), amounts

    # The bundled interactions change these parts.

    def _first_state(self, run: Run, episodes: int) -> PyTree:
        return run.agent.init(self.env.task, episodes=episodes)

    def _first_position(self, run: Run) -> Array | None:
        """Return None if each episode begins afresh."""
        return None

    def _plan_regret(self, plan: Plan, episode: Array) -> Scalar:
        if self.env.task.states is None:
            return 0.0
        return self.env.during(episode, lambda model: model.episode_regret(plan.policy))

    def _episode_regret(self, plan_regret: Array, trajectory: Trajectory) -> Array:
        return plan_regret


def is_episodic(env: Interaction) -> bool:
    """Say whether this module's functions describe `env`: a user's subclass may have its own."""
    return all(
        getattr(type(env), name) is getattr(Episodes, name) for name in ("init", "step", "report")
    )


def in_units(run: Run) -> Run:
    """Turn the agent's defaults into numbers, so that it shares the program of one that has some.

    Only an interaction's own code knows which task its agent meets, so there the agent does it.
    """
    return run._replace(agent=run.agent.in_units(run.env.env.task)) if is_episodic(run.env) else run


class KeptPlan(NamedTuple):
    plan: Plan
    regret: Float[Array, ""]  # of one episode; 0 in a simulator; NaN if the plan is not finite
    plans: Int[Array, ""]  # made so far


class RunState(NamedTuple):
    """What a run carries from one episode to the next. Checkpoints store it by field name."""

    agent: PyTree
    standing: KeptPlan | None  # the plan in force; None if the agent plans before every episode
    regret: Float[Array, ""]
    reward: Float[Array, ""]  # not finite once the run has failed
    memory: PyTree = None  # the observer's
    position: Int[Array, ""] | None = None  # the state in which the next episode begins


def start(run: Run, episodes: int) -> RunState:
    """Return the state before the first of at most `episodes`."""
    zero, first = jnp.zeros((), jnp.float64), jnp.int32(0)
    agent = as_arrays(run.env._first_state(run, episodes))
    standing, memory = None, None
    if run.agent.keeps_plans:
        shapes = jax.eval_shape(lambda: _fresh_plan(run, agent, first))
        standing = KeptPlan(jax.tree.map(_zeros, shapes), zero, first)
    if run.observer is not None:
        memory = as_arrays(run.observer.init(run.env.env.task, run.agent, agent))
    return RunState(agent, standing, zero, zero, memory, run.env._first_position(run))


def play(run: Run, state: RunState, episode: Array) -> tuple[RunState, Episode]:
    """Plan if it is time, play episode number `episode` (from 0) and learn from it."""
    episode = jnp.asarray(episode, jnp.int32)  # a Python number under disable_jit
    model, key = run.env.env, episode_key(run, episode, planning=False)
    kept, replanned = _plan_in_force(run, state, episode)
    act, regret = _behaviour(run, kept, episode, key)
    if simulated := model.task.states is None:
        capped = getattr(run.agent, "cap", None) is None
        origin = jnp.append(run.stream, episode.astype(jnp.uint32) + 1)
        trajectory, true_states = model.play(act, key, capped=capped, origin=origin)
    else:
        trajectory, true_states = model.during(episode, lambda m: m.play(act, key, state.position))
    learnt = run.agent.update(model.task, state.agent, trajectory, kept.plan)

    regret = run.env._episode_regret(regret, trajectory)
    reward = state.reward + trajectory.rewards.sum()
    sound = jnp.isfinite(regret + reward) & jnp.isfinite(trajectory.states).all()
    lost = jnp.nan
    if simulated:  # an infinite reward says why the run failed, and the first cause stays
        first = jnp.argmin(jnp.isfinite(trajectory.rewards))
        lost = jnp.where(jnp.isfinite(state.reward), trajectory.rewards[first], state.reward)
        lost = jnp.where(jnp.isinf(lost), lost, jnp.nan)
    before = episode + 1, model.task, run.agent, state.agent, kept.plan, replanned
    played = Episode(*before, trajectory, learnt, regret, true_states)
    return RunState(
        learnt,
        None if state.standing is None else kept,
        jnp.where(sound, state.regret + regret, jnp.nan),
        jnp.where(sound, reward, lost),
        None if run.observer is None else run.observer.update(state.memory, played),
        None if state.position is None else trajectory.next_states[-1],
    ), played


def episode_key(run: Run, episode: Array, *, planning: bool) -> PRNGKeyArray:
    return jax.random.fold_in(run.key, 2 * episode.astype(jnp.uint32) + int(planning))


def _fresh_plan(run: Run, state: PyTree, episode: Array) -> Plan:
    task = run.env.env.task
    return run.agent.plan(task, state, episode_key(run, episode, planning=True)).settled(task)


def _plan_in_force(run: Run, state: RunState, episode: Array) -> tuple[KeptPlan, Array]:
    """Return the plan to follow, and whether it is new."""

    def replan(count: Array) -> KeptPlan:
        plan = _fresh_plan(run, state.agent, episode)
        return KeptPlan(plan, _regret(run, plan, episode), count + 1)

    old, model = state.standing, run.env.env
    if old is None:
        return replan(episode), jnp.asarray(True)
    due = (episode == 0) | run.agent.plan_is_due(model.task, state.agent, old.plan)
    new = when(due, lambda old: replan(old.plans), old)
    if isinstance(model, Switching):  # an old plan has another regret in the new model
        outdated = model.switches_at(episode)
        regret = when(outdated, lambda _: _regret(run, new.plan, episode), new.regret)
        new = new._replace(regret=regret)
    return new, due


def _regret(run: Run, plan: Plan, episode: Array) -> Float[Array, ""]:
    regret = jnp.asarray(run.env._plan_regret(plan, episode), jnp.float64)
    return jnp.where(plan.is_finite(), regret, jnp.nan)


def _behaviour(run: Run, kept: KeptPlan, episode: Array, key: Array) -> tuple[Actor, Array]:
    """Return how actions are chosen in this episode, and the regret of that."""
    agent, plan, task = run.agent, kept.plan, run.env.env.task
    if not overrides(agent, "act"):
        return plan.act, kept.regret
    keys = jax.random.split(jax.random.fold_in(key, 2**32 - 2), (task.horizon, task.states or 1))
    if task.states is None:

        def act(h: Array, view: View, u: Array) -> Array:
            known = inspect.signature(agent.act).parameters
            more = {k: x for k, x in view._asdict().items() if k != "features" and k in known}
            return jnp.asarray(agent.act(plan, h, view.features, keys[h, 0], **more), jnp.int32)

        return act, kept.regret
    # An episode meets each step once, so drawing every state's action beforehand changes nothing,
    # and gives a policy whose regret is exact.
    steps, states = (jnp.arange(n, dtype=jnp.int32) for n in keys.shape)
    in_states = jax.vmap(lambda h, s, key: agent.act(plan, h, s, key), (None, 0, 0))
    actions = jax.vmap(in_states, (0, None, 0))(steps, states, keys)
    drawn = Plan.from_probabilities(actions[..., None] == jnp.arange(task.actions)).settled(task)
    return drawn.act, jnp.where(plan.is_finite(), _regret(run, drawn, episode), jnp.nan)


# What is written down: of the state after an episode, of the episode itself, and at the end.


def of_state(run: Run, state: RunState, done: Array, keep: frozenset[str]) -> Records:
    records = {"cumulative_reward": state.reward}
    if run.env.env.task.states is not None:
        records["regret"] = state.regret
    if "switches" in keep:
        records["switches"] = done - 1 if state.standing is None else state.standing.plans - 1
    if "snapshots" in keep:
        plan = _fresh_plan(run, state.agent, done)
        records["q_snapshots"] = plan.q_values
        if isinstance(state.agent, Regression) and isinstance(plan.extra, Fit):
            records["bonus_snapshots"] = _bonus(run, state.agent.factorised(), plan)
    return records


def _bonus(run: Run, data: Regression, plan: Plan) -> Array:
    task, scales = run.env.env.task, plan.extra.bonus_scale
    if scales is None:
        return jnp.zeros_like(plan.q_values)
    steps = jnp.arange(task.horizon, dtype=jnp.int32)
    widths = lax.map(lambda h: data.points(task, h).width(), steps)
    return scales.astype(widths.dtype)[:, None, None] * widths


def of_trajectory(played: Episode, keep: frozenset[str]) -> Records:
    if "trajectories" not in keep:
        return {}
    records = {"actions": played.trajectory.actions, "rewards": played.trajectory.rewards}
    states = dict(zip(("states", "next_states"), played.true_states, strict=True))
    return records | named(states, "_")


def observed(run: Run, state: RunState, played: Episode) -> Records:
    return (
        {} if run.observer is None else as_arrays(dict(run.observer.record(state.memory, played)))
    )


def final_records(run: Run, state: RunState, done: Array, keep: frozenset[str]) -> Records:
    """Return the parts asked for of the plan made from all the data."""
    records = {}
    if not keep & {"q_values", "weights"}:
        return records
    plan, data = _fresh_plan(run, state.agent, done), state.agent
    if "q_values" in keep:
        records["q_values"] = plan.q_values
    if "weights" in keep:
        if not isinstance(data, FeatureRegression) or not isinstance(plan.extra, Fit):
            raise ValueError(
                "keep='weights' is for the built-in least-squares agents. Record another "
                "algorithm's with observe="
            )
        roots, horizon = data.width_roots(), run.env.env.task.horizon
        records["weights"] = plan.extra.weights.astype(jnp.float32)
        records["inverse_root"] = jnp.broadcast_to(roots, (horizon, *roots.shape[1:]))
    return records


class Rules(NamedTuple):
    """How a run starts, plays a round, and is recorded after it."""

    start: Callable[[Run, int], PyTree]
    play: Callable[[Run, PyTree, Array], tuple[PyTree, PyTree]]
    of_state: Callable[[Run, PyTree, Array, frozenset[str]], Records]


def rules_of(run: Run) -> Rules:
    if is_episodic(run.env):
        return Rules(start, play, of_state)
    return Rules(interaction.start, interaction.play, interaction.of_state)


def named(state: PyTree, separator: str = ".") -> Named:
    return {name: key_words(x) for name, x in by_path(state, separator).items()}


def opened(run: Run, one_block: bool) -> Run:
    """Return a run's inputs as its own code sees them. `one_block` hides per-action features."""

    def general(x: PyTree) -> PyTree:
        return dataclasses.replace(x, action_dim=None) if one_block and isinstance(x, Task) else x

    return jax.tree.map(general, with_keys(run), is_leaf=lambda x: isinstance(x, Task))


class Loop(NamedTuple):
    """A run's functions. The dicts hold shapes, as `footprint` found them."""

    episodes: int  # the most that a run may have
    keep: frozenset[str]
    state: Named
    of_state: Records  # what is recorded of the state after a round
    of_episode: Records  # and of the round itself
    finals: Records
    policy: Policy | None  # of a finite model's episode
    one_block: bool

    def start(self, run: Run) -> Named:
        """Return the state before the first round."""
        first = named(rules_of(run).start(opened(run, self.one_block), self.episodes))
        return {k: first[k] if k in first else _zeros(x) for k, x in self.state.items()}

    def advance(self, run: Run, arrays: Named, stretch: Stretch) -> tuple[Named, Records]:
        """Play from round edges[0] to edges[stops], and record at each of the edges on the way.

        `stretch` is traced, so one compilation serves every length.
        """
        run = opened(run, self.one_block)
        state, records = self.play_stretch(run, self._restored(run, arrays), stretch)
        return named(state), records

    @replaceable
    def play_stretch(self, run: Run, state: PyTree, stretch: Stretch) -> tuple[PyTree, Records]:
        (stops, edges), rules = stretch, rules_of(run)
        blank = jax.tree.map(_zeros, self.of_episode)

        def one_round(
            k: Array, last: Array, state: PyTree, noted: Records
        ) -> tuple[PyTree, Records]:
            state, played = rules.play(run, state, k)

            def note(_: Records) -> Records:
                own = observed(run, state, played)
                return of_trajectory(played, self.keep) | own

            return state, when(k == last - 1, note, noted) if noted else noted

        def to_next_edge(i: Array, carry: tuple[PyTree, Records]) -> tuple[PyTree, Records]:
            first, last = take(edges, i), take(edges, i + 1)
            state, records = lax.fori_loop(
                first, last, lambda k, both: one_round(k, last, *both), (carry[0], blank)
            )
            records = records | rules.of_state(run, state, last, self.keep)
            return state, {name: put(carry[1][name], x, i) for name, x in records.items()}

        empty = {k: _zeros(x, len(edges) - 1) for k, x in (self.of_state | blank).items()}
        return lax.fori_loop(jnp.int32(0), stops, to_next_edge, (state, empty))

    def finish(self, run: Run, arrays: Named, done: Array) -> tuple[Named, Records]:
        """Return what is kept of the plan made from all the data."""
        run = opened(run, self.one_block)
        return {}, final_records(run, self._restored(run, arrays), done, self.keep)

    def _restored(self, run: Run, arrays: Named) -> PyTree:
        like = jax.eval_shape(lambda: rules_of(run).start(run, self.episodes))
        leaves = [as_key_like(x, arrays[name]) for name, x in by_path(like).items()]
        state = jax.tree.unflatten(jax.tree.structure(like), leaves)
        if not isinstance(state, Rounds):
            return state
        totals = {k.partition(".")[2]: x for k, x in arrays.items() if k.startswith("totals.")}
        return state._replace(totals=totals)


def _zeros(like: jax.ShapeDtypeStruct, *rows: int) -> Array:
    return jnp.zeros((*rows, *like.shape), like.dtype)
