"""The one backward pass, and the bookkeeping around it. All of it runs with float64 enabled."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from lsvi_jax.agents.history import HistoryStatistics
from lsvi_jax.agents.points import FeaturePoints, Points
from lsvi_jax.agents.statistics import DeferredStatistics, DenseStatistics, OneHotStatistics
from lsvi_jax.kernels.backup import backward_pass
from lsvi_jax.kernels.indexing import take
from lsvi_jax.kernels.policy import TIE_TOLERANCE, Policy
from lsvi_jax.kernels.products import largest
from lsvi_jax.task import Task, Trajectory, pytree

Noise = Callable[[PRNGKeyArray], Array]
Statistics = OneHotStatistics | DenseStatistics | HistoryStatistics


@pytree
class AgentState:
    statistics: Statistics | DeferredStatistics
    log_det: Float[Array, " steps"] | None  # log det(Σ_h / ridge), if the agent needs it

    def ready(self) -> Statistics:
        """Return the statistics in a form that can answer the backward pass."""
        kept = self.statistics
        return kept.factorised() if isinstance(kept, DeferredStatistics) else kept


@pytree
class Plan:
    """Q at every step: a table for a finite model, else the means to compute it. All float32."""

    weights: Float[Array, "steps draws ..."]
    scales: Float[Array, " steps"] | None
    caps: Float[Array, " steps"]
    policy: Policy
    values: Float[Array, "steps ..."] | None
    table: Float[Array, "steps actions states"] | None
    roots: Float[Array, "steps dim dim"] | None

    @property
    def q_values(self) -> Float[Array, "steps states actions"]:
        """Q of a finite model."""
        if self.table is None:
            raise ValueError("a simulator has no table of Q: use plan.q(step, features)")
        return jnp.swapaxes(self.table, -1, -2)

    def q(self, step: Array, state: Array) -> Float[Array, " actions"]:
        """Return Q for a state's index or, in a simulator, its features [A,d]."""
        if self.table is not None:
            return take(self.table, step, None, state)
        assert self.roots is not None
        points = FeaturePoints.whitened_by(
            take(self.roots, step), jnp.asarray(state, jnp.float32).T
        )
        return _q(take(self.weights, step), self.scales, self.caps, step, points)

    def act(self, step: Array, state: Array, u: Array) -> Array:
        q = self.q(step, state)
        value = largest(q) if self.values is None else take(self.values, step, state)
        return self.policy.choose(q, value, u)

    def average(self, step: Array, table: Array) -> Array:
        """Return the policy's mean of an [A,S] table in each state."""
        assert self.table is not None
        assert self.values is not None
        return self.policy.average(take(self.table, step), take(self.values, step), table)

    def is_finite(self) -> Array:
        return jnp.isfinite(self.weights if self.values is None else self.values).all()


def _q(weights: Array, scales: Array | None, caps: Array, h: Array, points: Points) -> Array:
    q = functools.reduce(jnp.maximum, [points.predict(draw) for draw in weights])
    if scales is not None:
        q += take(scales, h) * jnp.sqrt(points.variances())
    cap = take(caps, h)
    return jnp.where(q > cap, cap, q)  # keeps a NaN, as minimum does, but in one instruction


def init(agent: Any, task: Task, capacity: int) -> AgentState:
    """Return the state before any data. Only a simulator's depends on `capacity`, in episodes."""
    steps, ridge = 1 if agent.pooled else task.horizon, agent.ridge
    # Keeping the variances current costs about 2/d of rebuilding them for a plan.
    often = not any(agent._schedules[1:]) and agent.replan_every <= max(1, task.dim // 2)
    track = agent._has_bonus and often
    needs_log_det = agent._reads_determinant or agent.replan_determinant is not None
    rarely = agent.replan_growth is not None or agent.replan_every > task.dim
    if task.states is None:
        statistics = HistoryStatistics.empty(task, ridge, track, capacity)
    elif task.features is None:
        statistics = OneHotStatistics.empty(task, steps, ridge)
    elif rarely and not (needs_log_det or agent.pooled):
        statistics = DeferredStatistics.empty(task, ridge)
    else:
        statistics = DenseStatistics.empty(task, steps, ridge, track)
    return AgentState(statistics, jnp.zeros(steps, jnp.float64) if needs_log_det else None)


def plan(agent: Any, task: Task, state: AgentState, episode: Array, key: PRNGKeyArray) -> Plan:
    """Return the plan made from all the data, after `episode` finished episodes."""
    statistics, horizon = state.ready(), task.horizon

    def per_step(value: Array) -> Array:
        return jnp.broadcast_to(value, (horizon,)).astype(jnp.float32)

    cap = horizon * task.max_reward if agent.cap is None else agent.cap
    remaining = jnp.arange(horizon, 0, -1, dtype=jnp.float64) / horizon
    caps = per_step(cap * remaining if agent.tight_cap else cap)
    scales = per_step(agent._bonus_scales(task, state, episode)) if agent._has_bonus else None

    def backup(next_values: Array, h: Array) -> tuple[Array, Any]:
        fitted = statistics.regress(h, next_values)
        noise = functools.partial(statistics.perturbation, h)
        weights = agent._draw_weights(fitted, noise, jax.random.fold_in(key, h)).astype(jnp.float32)
        values, q = statistics.evaluate(task, h, functools.partial(_q, weights, scales, caps, h))
        return values, (weights, None if q is None else values, q)

    _, (weights, values, table) = backward_pass(backup, statistics.terminal_values(), horizon)
    tolerance = (TIE_TOLERANCE * horizon * task.reward_size).astype(jnp.float32)
    share = agent._random_share()
    policy = Policy(tolerance, None if share is None else share.astype(jnp.float32))
    roots = None
    if isinstance(statistics, HistoryStatistics):
        roots = statistics.roots.astype(jnp.float32)
    return Plan(weights, scales, caps, policy, values, table, roots)


def bonus(task: Task, state: AgentState, made: Plan) -> Float[Array, "steps actions states"]:
    """Return the bonus inside a finite model's plan that was just made from `state`."""
    statistics = state.ready()
    assert made.table is not None
    assert not isinstance(statistics, HistoryStatistics)
    if made.scales is None:
        return jnp.zeros_like(made.table)
    steps = jnp.arange(task.horizon, dtype=jnp.int32)
    variances = jax.lax.map(
        lambda h: statistics.evaluate(task, h, lambda p: p.variances())[1], steps
    )
    return made.scales[:, None, None] * jnp.sqrt(variances)


def update(task: Task, state: AgentState, trajectory: Trajectory) -> AgentState:
    statistics, leverages = state.statistics.observe(task, trajectory)
    if state.log_det is None:
        return dataclasses.replace(state, statistics=statistics)
    assert leverages is not None
    growth = jnp.log1p(leverages).reshape(len(state.log_det), -1).sum(axis=1)
    return AgentState(statistics, state.log_det + growth)


def replan_is_due(agent: Any, state: AgentState, planned: Array | None, episode: Array) -> Array:
    """Say whether a scheduled agent plans now. `planned` is `log_det` at its last plan."""
    # The slack lets growth by exactly the factor count, however the logarithms round.
    slack = 1e-9
    if agent.replan_determinant is not None:
        assert state.log_det is not None
        assert planned is not None
        growth = jnp.max(state.log_det - planned)
        return (episode == 0) | (growth + slack >= jnp.log(agent.replan_determinant))
    if agent.replan_growth is not None:
        k = jnp.maximum(jnp.stack([episode - 1, episode]), 1).astype(jnp.float64)
        powers = jnp.floor(jnp.log(k) / math.log(agent.replan_growth) + slack)
        return (episode <= 1) | (powers[1] > powers[0])
    return episode % agent.replan_every == 0
