"""Play a stretch of one run, and write down what was asked for. Needs float64 enabled."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from lsvi_jax.agents.lsvi import Fit
from lsvi_jax.blocks.covariance import FeatureRegression
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.observers import Episode
from lsvi_jax.primitives.indexing import put, take
from lsvi_jax.primitives.pytrees import by_path, is_key
from lsvi_jax.rollout import (
    Run,
    RunState,
    fresh_plan,
    play_episode,
    play_until,
    when,
    zeros_like_result,
)

Records = dict[str, Array]


def advance(
    run: Run, state: RunState, edges: Int[Array, " stops+1"], stops: Array, keep: frozenset[str]
) -> tuple[RunState, Records]:
    """Play from episode edges[0] to edges[stops], and record at each of the edges on the way.

    The lengths are traced, so one compilation serves a run however it is cut into blocks.
    """

    def segment(state: RunState, first: Array, last: Array, blank: Records) -> Any:
        if not blank:
            return play_until(run, state, first, last), {}

        def body(k: Array, carry: tuple[RunState, Records]) -> tuple[RunState, Records]:
            state, played = play_episode(run, carry[0], k)
            return state, when(
                k == last - 1, lambda _: of_episode(run, state, played, keep), carry[1]
            )

        return lax.fori_loop(first, last, body, (state, blank))

    def body(i: Array, carry: tuple[RunState, Records]) -> tuple[RunState, Records]:
        last = take(edges, i + 1)
        state, records = segment(carry[0], take(edges, i), last, blank)
        records = records | of_state(run, state, last, keep)
        return state, {name: put(carry[1][name], value, i) for name, value in records.items()}

    blank: Records = {}
    if run.observer is not None or "trajectories" in keep:
        blank = zeros_like_result(lambda: of_episode(run, *play_episode(run, state, stops), keep))
    shapes = blank | jax.eval_shape(lambda: of_state(run, state, stops, keep))
    empty = {name: jnp.zeros((len(edges) - 1, *x.shape), x.dtype) for name, x in shapes.items()}
    return lax.fori_loop(jnp.int32(0), stops, body, (state, empty))


def of_state(run: Run, state: RunState, done: Array, keep: frozenset[str]) -> Records:
    records = {"cumulative_reward": state.reward}
    if run.world.task.states is not None:
        records["regret"] = state.regret
    if "switches" in keep:
        records["switches"] = done - 1 if state.standing is None else state.standing.plans - 1
    if "snapshots" in keep:
        plan = fresh_plan(run, state.agent, done)
        records["q_snapshots"] = plan.q_values
        if isinstance(state.agent, Regression) and isinstance(plan.extra, Fit):
            records["bonus_snapshots"] = _bonus(run, state.agent.factorised(), plan)
    return records


def _bonus(run: Run, data: Regression, plan: Plan) -> Array:
    task, scales = run.world.task, plan.extra.bonus_scale
    if scales is None:
        return jnp.zeros_like(plan.q_values)
    steps = jnp.arange(task.horizon, dtype=jnp.int32)
    widths = lax.map(lambda h: data.points(task, h).width(), steps)
    return scales.astype(widths.dtype)[:, None, None] * widths


def of_episode(run: Run, state: RunState, played: Episode, keep: frozenset[str]) -> Records:
    records = {}
    if "trajectories" in keep:
        records = {"actions": played.trajectory.actions, "rewards": played.trajectory.rewards}
        states = dict(zip(("states", "next_states"), played.true_states, strict=True))
        for name, leaf in by_path(states, "_").items():
            records[name] = jax.random.key_data(leaf) if is_key(leaf) else leaf
    if run.observer is not None:
        records |= {k: jnp.asarray(x) for k, x in run.observer.record(state.memory, played).items()}
    return records


def final_records(run: Run, state: RunState, done: Array, keep: frozenset[str]) -> Records:
    """Return the parts asked for of the plan made from all the data."""
    records = {}
    if not keep & {"q_values", "weights"}:
        return records
    plan, data = fresh_plan(run, state.agent, done), state.agent
    if "q_values" in keep:
        records["q_values"] = plan.q_values
    if "weights" in keep:
        if not isinstance(data, FeatureRegression) or not isinstance(plan.extra, Fit):
            raise ValueError(
                "keep='weights' is for the built-in least-squares agents. Record another "
                "algorithm's with observe="
            )
        roots = data.width_roots()
        records["weights"] = plan.extra.weights.astype(jnp.float32)
        records["inverse_root"] = jnp.broadcast_to(
            roots, (run.world.task.horizon, *roots.shape[1:])
        )
    return records
