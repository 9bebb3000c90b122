"""Score a serial run's policies later, several episodes at once, with one in each SIMD lane.

To score one policy on a table, each successor is looked up alone. Policies that lie side by side
share the lookups. No agent sees its regret, so the run need not wait for it.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from lsvi_jax.backends import xla
from lsvi_jax.backends.lanes import Lanes, in_lanes
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import overrides
from lsvi_jax.kernels.policy import WORD, Policy
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.loop import LoopTables, TabularDynamics, episode_regret
from lsvi_jax.primitives.indexing import gather, put, when
from lsvi_jax.primitives.pytrees import nbytes, static
from lsvi_jax.primitives.replaceable import Forms, as_written, replaced
from lsvi_jax.runs.interaction import Episode, Observer, Records, Run
from lsvi_jax.runs.loop import Episodes, Loop, RunState, Stretch

_TOGETHER = 16
_LEAST_MOVES = 4096  # with fewer, a sweep of usual length does not repay the longer compiling
_SPARE_BYTES = 2**22  # which a run may use without a place in the memory budget


class Waiting(NamedTuple):
    policies: Policy  # of the last episodes
    totals: Float[Array, " stops"]  # the regret up to each edge
    own: PyTree  # the memory of the run's own observer


class Unscored(Episodes):
    def _plan_regret(self, plan: Plan, episode: Array) -> float:
        return 0.0


class Scorer(Observer):
    """Stands in for the run's own observer, if it has one, and passes the episodes on to it."""

    observer: Observer | None
    tables: LoopTables
    edges: Int[Array, " stops+1"]
    forms: Forms = static()

    def update(self, memory: Waiting, episode: Episode) -> Waiting:
        place = (episode.number - 1 - self.edges[0]) % _TOGETHER
        policy = episode.plan.policy
        policies = jax.tree.map(lambda xs, x: put(xs, x, place), memory.policies, policy)

        def score(totals: Array) -> Array:
            # In turn, so that a sum does not depend on where a call began.
            running = lax.scan(lambda s, x: (s + x, s + x), totals[-1], self._regrets(policies))[1]
            places = self.edges[1:] - (episode.number - place)
            return jnp.where(places < 0, totals, gather(running, places.clip(0, place)))

        due = (place == _TOGETHER - 1) | (episode.number == self.edges[-1])
        own = memory.own
        if self.observer is not None:
            own = self.observer.update(own, self._scored(episode))
        return Waiting(policies, when(due, score, memory.totals), own)

    def record(self, memory: Waiting, episode: Episode) -> Mapping[str, ArrayLike]:
        if self.observer is None:
            return {}
        return self.observer.record(memory.own, self._scored(episode))

    def _scored(self, episode: Episode) -> Episode:
        """XLA drops this regret unless the observer reads it."""
        regret = episode_regret(self.tables, episode.plan.policy)
        return episode._replace(regret=episode.regret + regret)

    def _regrets(self, policies: Policy) -> Array:
        policies = xla.cpu_barrier(jax.tree.map(lambda x: xla.moveaxis(x, 0, -1), policies))
        lanes = Lanes(_TOGETHER, xla.cpu_barrier, written_out=True)
        each = in_lanes(episode_regret, (None, -1), lanes)
        with replaced(self.forms):
            return each(self.tables, policies).astype(jnp.float64)


def _can_wait(run: Run) -> bool:
    """Say whether each episode follows a plan of its own, whose regret decides nothing."""
    plain = type(run.env) is Episodes and isinstance(run.env.env, LinearMDP)
    return plain and not (run.agent.keeps_plans or overrides(run.agent, "act"))


def _pays(loop: Loop, model: LinearMDP) -> bool:
    if not isinstance(dynamics := model._loop.dynamics, TabularDynamics):
        return False
    _, slots, actions, states = dynamics.probabilities.shape
    fits = 2 * _TOGETHER * nbytes(loop.policy) <= _SPARE_BYTES + nbytes((loop.state, model._loop))
    if slots == 1 or slots * actions * states < _LEAST_MOVES or not fits:
        return False
    # The other way reads one whole row for each state, whatever the number of actions. The
    # bound is a rough fit to timings of the two.
    lookups = actions * slots * (1 if dynamics.successors is None else 2)
    return dynamics.rows is None or (actions <= WORD and lookups <= 256 + states / 2)


def play_stretch(
    loop: Loop, run: Run, state: RunState, stretch: Stretch, *, side_by_side: Forms
) -> tuple[RunState, Records]:
    play, edges = as_written(Loop.play_stretch), stretch[1]
    if not (_can_wait(run) and _pays(loop, model := run.env.env)):
        return play(loop, run, state, stretch)
    scorer = Scorer(run.observer, model._loop, edges, side_by_side)
    run = run._replace(env=Unscored(model), observer=scorer)
    policies = jax.tree.map(lambda x: jnp.zeros((_TOGETHER, *x.shape), x.dtype), loop.policy)
    memory = Waiting(policies, jnp.full(len(edges) - 1, state.regret), state.memory)
    # The run's own regret stays 0, or is NaN once it has failed.
    state = state._replace(regret=0 * state.regret, memory=memory)
    state, records = play(loop, run, state, stretch)
    _, totals, memory = state.memory
    state = state._replace(regret=state.regret + totals[-1], memory=memory)
    return state, records | {"regret": records["regret"] + totals}
