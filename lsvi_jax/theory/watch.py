"""The analysis as an observer of a sweep: it probes the plan of each recorded episode."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.checks import whole_number, whole_numbers
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.values import require_finite
from lsvi_jax.primitives.indexing import add_each
from lsvi_jax.primitives.pytrees import static
from lsvi_jax.runs.interaction import Records
from lsvi_jax.runs.observers import Episode, Observer
from lsvi_jax.sweeps.sweep import sweep
from lsvi_jax.task import Task
from lsvi_jax.theory.terms import Data, Truth

_TABLE = ("step", "state", "action")


class Memory(NamedTuple):
    visits: Float[Array, "steps actions states"]  # counted apart from the agent; one step if pooled
    planned: Data | None  # behind the plan in force, if that can be an old one
    potential: Float[Array, " steps"]  # Σ min(1, ‖φ‖² in the Σ⁻¹ norm), for each Σ


class Anatomist(Observer):
    """Keeps what it takes to dissect a least-squares agent's plan."""

    truth: Truth
    # (the truth, the data behind the plan, the episode, the potential) -> what to record
    probe: Callable[[Truth, Data, Episode, Array], Records] = static()

    def init(self, task: Task, agent: Any, state: Any) -> Memory:
        if not isinstance(state, Regression) or not hasattr(agent, "restart_every"):
            raise TypeError("the terms of the analysis are those of a least-squares lj.Agent")
        if agent.discount is not None or agent.restart_every is not None:
            raise ValueError("the analysis needs all the data, so no discount and no restart_every")
        steps = 1 if agent.pooled else task.horizon
        visits = jnp.zeros((steps, task.actions, task.states), jnp.float64)
        planned = Data(state.factorised(), visits) if agent.keeps_plans else None
        return Memory(visits, planned, jnp.zeros(steps, jnp.float64))

    def update(self, memory: Memory, episode: Episode) -> Memory:
        seen, data, planned = episode.trajectory, episode.state.factorised(), memory.planned
        if planned is not None:
            choose = functools.partial(jnp.where, episode.replanned)
            planned = jax.tree.map(choose, Data(data, memory.visits), planned)
        leverages = jnp.minimum(data.add_and_measure(episode.task, seen)[1], 1)
        potential = memory.potential + leverages.reshape(len(memory.visits), -1).sum(axis=1)
        return Memory(_counted(memory.visits, episode, 1), planned, potential)

    def record(self, memory: Memory, episode: Episode) -> Records:
        data = memory.planned or Data(episode.state, _counted(memory.visits, episode, -1))
        return self.probe(self.truth, data, episode, memory.potential)


def _counted(visits: Array, episode: Episode, change: int) -> Array:
    seen = episode.trajectory
    return add_each(visits, jnp.full_like(seen.rewards, change), seen.actions, seen.states)


def watch(
    mdp: LinearMDP,
    agent: Algorithm,
    observer: Observer,
    seeds: Any,
    episodes: Any,
    *,
    every: bool,
    progress: bool,
) -> xr.Dataset:
    """Record `every` one of a number of `episodes`, or else those listed. They count from 1.

    The observer's scalars end up over (seed, episode); its [H,S,A] tables add their own axes.
    """
    if every:
        last, most = whole_number("episodes", episodes), 10**7
        if last > most:
            raise ValueError(f"every episode is recorded, so episodes must be at most {most:,}")
        chosen = np.arange(1, last + 1)
    else:
        chosen = np.sort(whole_numbers("episodes", episodes, 1, 2**31 - 1))
    settings = {"episodes": chosen[-1], "seeds": seeds, "record_at": chosen, "progress": progress}
    found = sweep(require_finite(mdp), agent, observe=observer, **settings)
    variables = {
        name: (("seed", "episode", *_TABLE)[: x.ndim], x.values)
        for name, x in found.items()
        if name not in ("cumulative_reward", "optimal_value", *["regret"] * (not every))
    }
    attributes = {"model": repr(mdp), "agent": repr(agent), "dim": mdp.dim, "horizon": mdp.horizon}
    return xr.Dataset(variables, found.coords, attributes)
