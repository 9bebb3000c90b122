"""Read the state in a checkpoint of format 1.

Its arrays have the runs on their first axis, and these names after `state/`:

- `regret`, `reward`, `agent.log_det` and `agent.statistics.NAME`;
- for an agent that replans rarely, `standing.regret`, `standing.plans`, `standing.log_det` and
  `standing.plan.NAME`: `weights` [H,draws,…], `scales`, `caps`, `policy.tolerance`,
  `policy.epsilon`, and either `table` [H,A,S] and `values`, or a simulator's `roots`.

A finite model's `variances` list the pairs a·S + s, padded with zeros, and row s of its `next_sums`
belongs to state s. A simulator's history is cut into blocks of episodes, and its index h holds the
moves that led to step h.
"""

from typing import Any

import jax
import numpy as np

from lsvi_jax.kernels.policy import greedy
from lsvi_jax.results.pieces import Piece
from lsvi_jax.runs.loop import Named
from lsvi_jax.sweeps.per_action import repaged
from lsvi_jax.sweeps.table import RunTable

# In each of a simulator's arrays, the axis of the episodes within a block. Blocks are axis 2.
_WITHIN_BLOCK = {"taken": 3, "reached": 5, "variances": 4}
_FIT = {"cap": "caps", "bonus_scale": "scales", "draws": "weights"}
_PLAN = {
    "tables.q": "table",
    "tables.values": "values",
    "tolerance": "policy.tolerance",
    "epsilon": "policy.epsilon",
    "function.roots": "roots",
}


def migrated(table: RunTable, piece: Piece, wanted: Named) -> Named:
    """Return today's state for the piece's runs."""
    old, count = piece.on_host().state, len(piece.runs)
    inputs = table.inputs(piece.runs, shared=True)
    task = inputs.env.env.task

    def statistic(name: str, like: Any) -> np.ndarray:
        if name == "episodes":
            return np.full(count, piece.done)
        if name == "ridge":
            return vars(inputs.agent)["ridge"]
        if name == "log_det":
            return old["agent.log_det"]
        if name == "arrivals":
            return np.broadcast_to(np.arange(like.shape[2]), (count, *like.shape[1:]))
        stored = old[f"agent.statistics.{name}"]
        if task.states is None and name in _WITHIN_BLOCK:
            return repaged(stored, _WITHIN_BLOCK[name], like.shape[_WITHIN_BLOCK[name]])
        if name == "variances":
            pairs = (task.states or 0) * task.actions
            return np.pad(stored[..., :pairs], ((0, 0), (0, 0), (0, like.shape[2] - pairs)))
        return stored

    def planned(name: str, like: Any) -> np.ndarray:
        if name == "log_det":
            return old["standing.log_det"]
        if name == "tables.best":
            table, tolerance = (
                jax.numpy.asarray(planned(part, None)) for part in ("tables.q", "tolerance")
            )
            return np.asarray(jax.vmap(jax.vmap(greedy, (0, None)))(table, tolerance).best)
        if name in _PLAN:
            return old[f"standing.plan.{_PLAN[name]}"]
        field = name.rpartition(".")[2]  # of a `Fit`
        # The fitted weights were not stored. A plan that perturbs them does not read them.
        return (
            old[f"standing.plan.{_FIT[field]}"]
            if field in _FIT
            else old["standing.plan.weights"][:, :, 0]
        )

    def one(name: str, like: Any) -> np.ndarray:
        if name.startswith("agent."):
            return statistic(name.removeprefix("agent."), like)
        if name.startswith("standing.plan."):
            return planned(name.removeprefix("standing.plan."), like)
        return old[name]

    later = "agent.played", "agent.endings"  # `resumed_state` adds these
    known = {k: x for k, x in wanted.items() if k not in later}
    state = {name: np.asarray(one(name, like), like.dtype) for name, like in known.items()}
    listed = old.get("agent.statistics.successors")  # wanted or not, the counts need them
    return state if listed is None else {"agent.successors": listed} | state
