"""Play the episodes that a sweep would, in batches of seeds, and probe each plan on the way.

This is a loop of its own around `rollout.play_episode`, so ordinary sweeps pay nothing for it.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import lax
from jaxtyping import Array, Float

from lsvi_jax import rollout
from lsvi_jax.agents.base import Agent
from lsvi_jax.checks import whole_number, whole_numbers
from lsvi_jax.kernels.compilation import float64_scope
from lsvi_jax.kernels.indexing import put
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.values import require_finite
from lsvi_jax.rollout import Episode, Records, Run, RunState
from lsvi_jax.sweeps.layout import nbytes
from lsvi_jax.sweeps.machine import Machine, free_memory
from lsvi_jax.sweeps.program import over_runs
from lsvi_jax.sweeps.request import check_agent, make_request
from lsvi_jax.theory.terms import Data, Truth

_BATCH = {"cpu": 32}  # seeds at once; other backends take what memory allows
_BLOCK = 128  # episodes in one call, if each leaves only a few numbers
_SCRATCH_TABLES = 32  # [H,S,A] tables that a probe may hold at once


class Watched(NamedTuple):
    """A run's state, and what the analysis keeps beside it."""

    state: RunState
    visits: Float[Array, "steps actions states"]
    planned: Data | None  # behind the plan in force, if that can be an old one
    potential: Float[Array, " steps"]  # Σ min(1, ‖φ‖² in the Σ⁻¹ norm), for each Σ


# (run, truth, the data behind the plan, the episode, the state after it) -> what to record
Probe = Callable[[Run, Truth, Data, Episode, Watched], Records]


def _start(run: Run, *_: None) -> Watched:
    state, task = rollout.start(run, 0), run.world.task
    steps = 1 if run.agent.pooled else task.horizon
    visits = jnp.zeros((steps, task.actions, task.states), jnp.float64)
    planned = None if state.standing is None else Data(state.agent.ready(), visits)
    return Watched(state, visits, planned, jnp.zeros(steps, jnp.float64))


def _play(run: Run, old: Watched, k: Array) -> tuple[Data, Episode, Watched]:
    state, played = rollout.play_episode(run, old.state, k)
    statistics, seen = old.state.agent.ready(), played.trajectory
    data = Data(statistics, old.visits)
    if old.state.standing is not None:
        fresh = played.standing.plans > old.state.standing.plans
        data = jax.tree.map(functools.partial(jnp.where, fresh), data, old.planned)
    steps = jnp.arange(len(seen.actions)) % len(old.visits)
    visits = old.visits.at[steps, seen.actions, seen.states].add(1)
    leverages = statistics.observe(run.world.task, seen)[1]
    potential = old.potential.at[steps].add(jnp.minimum(leverages, 1))
    return data, played, Watched(state, visits, None if old.planned is None else data, potential)


def _probed(probe: Probe, run: Run, truth: Truth, watched: Watched) -> Records:
    return probe(run, truth, *_play(run, watched, jnp.int32(0)))


@jax.jit
def _start_batch(runs: Run) -> Watched:
    return over_runs(_start, "wide", True)(runs, None, None)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _advance_batch(probe: Probe, slots: int, runs: Run, states: Watched, common: Any) -> Any:
    """Play episodes begin … end − 1, and probe those from `first` on."""

    def advance(run: Run, watched: Watched, common: Any) -> Any:
        truth, begin, first, end = common

        def body(k: Array, carry: Any) -> Any:
            data, played, new = _play(run, carry[0], k)

            def record(records: Records) -> Records:
                found = probe(run, truth, data, played, new)
                return {name: put(records[name], x, k - first) for name, x in found.items()}

            return new, lax.cond(k >= first, record, lambda records: records, carry[1])

        shapes = jax.eval_shape(functools.partial(_probed, probe), run, truth, watched)
        empty = {name: jnp.zeros((slots, *x.shape), x.dtype) for name, x in shapes.items()}
        return lax.fori_loop(begin, end, body, (watched, empty))

    return over_runs(advance, "wide", True)(runs, states, common)


def _batch_size(run: Run, truth: Truth, probe: Probe, slots: int, seeds: int, records: int) -> int:
    """Return how many seeds to play at once, or refuse what cannot fit."""
    state = jax.eval_shape(_start, run)
    record = nbytes(jax.eval_shape(functools.partial(_probed, probe), run, truth, state))
    # Twice, for the copies made while a dataset is put together.
    output, room = 2 * seeds * records * record, free_memory() // 2
    if output > room:
        raise ValueError(
            f"these diagnostics need {output / 2**30:,.2f} GiB and may take {room / 2**30:,.2f} "
            "GiB, half of the free memory. Use fewer seeds or episodes"
        )
    scratch = _SCRATCH_TABLES * nbytes(truth.optimal_q) + 2 * nbytes(truth.features)
    need, machine = 4 * nbytes(state) + scratch + 2 * slots * record, Machine.local()
    budget = machine.memory // machine.devices
    if need > budget:
        raise ValueError(
            f"diagnosing one run needs about {need / 2**30:,.2f} GiB and the budget is "
            f"{budget / 2**30:,.2f} GiB. Use a smaller model"
        )
    batches = math.ceil(seeds / min(_BATCH.get(machine.backend, seeds), budget // need))
    return math.ceil(seeds / batches)


def watch(
    mdp: LinearMDP, agent: Agent, probe: Probe, seeds: Any, episodes: Any, *, every: bool
) -> xr.Dataset:
    """Probe `every` one of a number of `episodes`, or else those listed. They count from 1.

    The probe's scalars end up over (seed, episode); its [H,A,S] tables add (step, state, action).
    """
    check_agent(agent, [require_finite(mdp)])
    chosen = None if every else np.sort(whole_numbers("episodes", episodes, 1, 2**31 - 1))
    last = whole_number("episodes", episodes if chosen is None else chosen[-1])
    request = make_request(mdp, agent, last, seeds, None, [last], ())
    count, slots = request.config.runs, _BLOCK if every else 1
    records = last if chosen is None else len(chosen)
    arrays: dict[str, np.ndarray] = {}
    with float64_scope():
        truth, stacked = jax.device_put(Truth.of(mdp)), request.inputs(np.array([0]), shared=True)
        one = Run(stacked.world, *jax.tree.map(lambda x: x[0], (stacked.agent, stacked.stream)))
        width = _batch_size(one, truth, probe, slots, count, records)
        chosen = np.arange(1, last + 1) if chosen is None else chosen
        for at in range(0, count, width):
            rows = np.minimum(np.arange(at, at + width), count - 1)  # the last seed pads a batch
            runs = jax.device_put(request.inputs(rows, shared=True))
            states, done = _start_batch(runs), 0
            for slot in range(0, records, slots):
                block = chosen[slot : slot + slots]
                edges = map(np.int32, (done, block[0] - 1, done := block[-1]))
                states, found = _advance_batch(probe, slots, runs, states, (truth, *edges))
                for name, x in found.items():
                    if name not in arrays:
                        arrays[name] = np.empty((count, records, *x.shape[2:]), x.dtype)
                    part = np.asarray(x)[: count - at, : len(block)]
                    arrays[name][at : at + width, slot : slot + slots] = part
            reward = np.asarray(states.state.reward)[: count - at]
            arrays.setdefault("failed", np.empty(count, bool))[at : at + width] = np.isnan(reward)
    return _dataset(arrays, mdp, agent, request.config.seed_values, chosen)


def _dataset(
    arrays: dict[str, np.ndarray], mdp: LinearMDP, agent: Agent, seeds: Any, episodes: np.ndarray
) -> xr.Dataset:
    if (failed := arrays["failed"]).any():
        warnings.warn(
            f"{failed.sum():,} of {failed.size:,} runs met a NaN or an overflow and are flagged "
            "in `failed`. Look for extreme hyperparameters, rewards or features",
            RuntimeWarning,
            stacklevel=4,
        )
    dims = ("seed", "episode", "step", "action", "state")
    dataset = xr.Dataset(
        {name: (dims[: x.ndim], x) for name, x in arrays.items()},
        {"seed": seeds, "episode": episodes},
        {"model": repr(mdp), "agent": repr(agent), "dim": mdp.dim, "horizon": mdp.horizon},
    )
    return dataset.transpose(..., "state", "action", missing_dims="ignore")
