"""The shapes and sizes of one run, found by tracing it, which compiles nothing."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from lsvi_jax import records, rollout
from lsvi_jax.mistakes import explain_mistakes
from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.primitives.pytrees import nbytes, signature
from lsvi_jax.rollout import Run
from lsvi_jax.sweeps.request import Request
from lsvi_jax.sweeps.states import Named, named


class Footprint(NamedTuple):
    """The bytes of one run."""

    world: int
    state: int
    plan: int
    record: int  # at one episode
    finals: int
    shapes: Named  # of the state
    structure: Hashable  # of the state
    observed: tuple[str, ...]  # the names that the observer records

    def output(self, records: int) -> int:
        return self.record * records + self.finals


def capacity(run: Run, episodes: int) -> int:
    """Return the `episodes` for `init`: a constant where it cannot matter, which compiles once."""
    sized = getattr(run.agent.init, "sized_by_episodes", True) or run.world.task.states is None
    return episodes if sized else 1


def footprint(request: Request, run: int, episodes: int | None = None) -> Footprint:
    """Measure run number `run`, and explain any mistake in its algorithm."""
    stacked = request.inputs(np.array([run]), shared=True, solved=False)
    agent, stream = jax.tree.map(lambda x: x[0], (stacked.agent, stacked.stream))
    one, keep = stacked._replace(agent=agent, stream=stream), frozenset(request.config.keep)
    return _measured(
        signature(one), keep - {"state"}, capacity(one, episodes or request.config.episodes)
    )


@functools.lru_cache(maxsize=128)
def _measured(inputs: Any, keep: frozenset[str], episodes: int) -> Footprint:
    found = {}

    def shapes(run: Run, k: jax.Array) -> Any:
        explain_mistakes(run, episodes, k)
        state = rollout.start(run, episodes)
        recorded, observed = records.of_state(run, state, k, keep), {}
        if run.observer is not None or "trajectories" in keep:
            later, played = rollout.play_episode(run, state, k)
            recorded |= records.of_episode(run._replace(observer=None), later, played, keep)
            observed = records.of_episode(run, later, played, frozenset())
        finals = records.final_records(run, state, k, keep)
        for name in observed.keys() & {*recorded, *finals, "regret", "failed", "optimal_value"}:
            raise ValueError(f"a result has its own {name!r}, so the observer needs another name")
        found.update(structure=jax.tree.structure(state), observed=tuple(observed))
        plan = rollout.fresh_plan(run, state.agent, k)
        return run.world, named(state), plan, recorded | observed, finals

    structure, leaves = inputs
    run = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
    with float64_scope(), jax.disable_jit(False):
        parts = jax.eval_shape(shapes, run, np.int32(0))
    world, state, plan, record, finals = map(nbytes, parts)
    return Footprint(world, state, plan, record, finals, parts[1], **found)
