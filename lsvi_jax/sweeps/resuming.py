"""Check a stored state against what a tile needs, and let it grow where it is meant to."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from lsvi_jax.kernels.policy import greedy
from lsvi_jax.results.pieces import Piece
from lsvi_jax.runs.loop import Named
from lsvi_jax.sweeps.table import RunTable


def _refuse(fault: str) -> ValueError:
    return ValueError(
        f"a checkpoint does not fit this algorithm's state: {fault}. If the algorithm was "
        "changed, choose another directory; else delete pieces/ there to compute the runs again"
    )


def _counts_by_state(stored: Named, wanted: Named) -> Named:
    """Version 0.1.0 listed the next states that an action had met in slots, also among few."""
    state = dict(stored)
    for name in stored.keys() - wanted.keys():
        counts = name.removesuffix("successors") + "counts"
        if name.endswith("successors") and counts in stored.keys() & wanted.keys():
            listed, states = np.asarray(state.pop(name)), np.arange(wanted[counts].shape[2])
            by_state = listed[:, :, :, None] == states[:, None, None]  # [runs,steps,slots,S,A,S]
            slots = np.asarray(stored[counts])[:, :, :, None]
            state[counts] = (slots * by_state).sum(axis=2, dtype=slots.dtype)
    return state


def resumed_state(
    table: RunTable,
    piece: Piece,
    wanted: Named,
    first: Callable[[], Named],
    shapes_at: Callable[[int], Named],
) -> Named:
    """Return the piece's state in the shapes `wanted`.

    `first()` is the state before any data, and `shapes_at(n)` that of one run of n episodes.
    """
    state = piece.state
    if piece.version == 1:
        try:
            state = migrated(table, piece, wanted)
        except (KeyError, ValueError, IndexError) as error:
            raise _refuse(f"it is not what format 1 stores ({error})") from error
    # Version 0.1.0 stored a copy of the weights as the draws of an `Agent` that does not perturb.
    copies = {"standing.plan.extra.draws", "standing.plan.function.fits.draws"} - wanted.keys()
    state = {name: x for name, x in state.items() if name not in copies}
    try:
        state = _counts_by_state(in_blocks(state, wanted), wanted)
    except ValueError as error:
        raise _refuse(str(error)) from error
    # Up to 0.2.0 a simulator's regression kept no `endings`. They only count where f(0) is not 0.
    for name in wanted.keys() - state.keys():
        if name.endswith(".endings") and name.replace(".endings", ".taken") in state:
            state[name] = np.zeros(wanted[name].shape, wanted[name].dtype)
    if odd := state.keys() ^ wanted.keys():
        raise _refuse(f"only one of them has {', '.join(sorted(odd))}")

    def fitted(name: str, stored: PyTree, like: jax.ShapeDtypeStruct) -> PyTree:
        if stored.dtype == np.dtype(f"V{like.dtype.itemsize}"):  # bfloat16 and its kind
            stored = stored.view(like.dtype)
        if (stored.shape, stored.dtype) == (like.shape, like.dtype):
            return stored
        stored, shape = np.asarray(stored)[: len(piece.runs)], stored.shape[1:]
        fits = stored.dtype == like.dtype and len(stored) == len(piece.runs)
        if fits and shape != like.shape[1:]:
            # Only an axis that follows the run's length may differ, and it must hold the past.
            lengths = piece.done, 2 * table.episodes + 1024
            least, more = (shapes_at(n)[name].shape for n in lengths)
            sizes = zip(shape, least, more, strict=False)
            fits = len(shape) == len(least) and all(n == a or a < min(n, b) for n, a, b in sizes)
        if not fits:
            found, needed = f"{stored.dtype}{list(shape)}", f"{like.dtype}{list(like.shape[1:])}"
            raise _refuse(f"{name} is {found} there and {needed} here")
        rows = np.pad(stored, [(0, like.shape[0] - len(stored))] + [(0, 0)] * len(shape), "edge")
        if rows.shape == like.shape:
            return rows
        grown = np.array(first()[name])
        common = tuple(slice(min(sizes)) for sizes in zip(rows.shape, like.shape, strict=True))
        grown[common] = rows[common]
        return grown

    return {name: fitted(name, state[name], like) for name, like in wanted.items()}


# Read the state in a checkpoint of format 1.
#
# Its arrays have the runs on their first axis, and these names after `state/`:
#
# - `regret`, `reward`, `agent.log_det` and `agent.statistics.NAME`;
# - for an agent that replans rarely, `standing.regret`, `standing.plans`, `standing.log_det` and
#   `standing.plan.NAME`: `weights` [H,draws,…], `scales`, `caps`, `policy.tolerance`,
#   `policy.epsilon`, and either `table` [H,A,S] and `values`, or a simulator's `roots`.
#
# A finite model's `variances` list the pairs a·S + s, padded with zeros, and row s of its
# `next_sums` belongs to state s. A simulator's history is cut into blocks of episodes, and its
# index h holds the moves that led to step h.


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

    def statistic(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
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

    def planned(name: str) -> np.ndarray:
        if name == "log_det":
            return old["standing.log_det"]
        if name == "tables.best":
            table, tolerance = map(jax.numpy.asarray, (planned("tables.q"), planned("tolerance")))
            return np.asarray(jax.vmap(jax.vmap(greedy, (0, None)))(table, tolerance).best)
        if name in _PLAN:
            return old[f"standing.plan.{_PLAN[name]}"]
        field = name.rpartition(".")[2]  # of a `Fit`
        if field in _FIT:
            return old[f"standing.plan.{_FIT[field]}"]
        # The fitted weights were not stored. A plan that perturbs them does not read them.
        return old["standing.plan.weights"][:, :, 0]

    def one(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if name.startswith("agent."):
            return statistic(name.removeprefix("agent."), like)
        if name.startswith("standing.plan."):
            return planned(name.removeprefix("standing.plan."))
        return old[name]

    later = "agent.played", "agent.endings"  # `resumed_state` adds these
    known = {k: x for k, x in wanted.items() if k not in later}
    state = {name: np.asarray(one(name, like), like.dtype) for name, like in known.items()}
    listed = old.get("agent.statistics.successors")  # wanted or not, the counts need them
    return state if listed is None else {"agent.successors": listed} | state


# Read a checkpoint that holds per-action features as general ones, with all their zeros.
#
# Version 0.1.0 wrote such checkpoints, in both its formats. Their regression has no `played`, its
# matrices are [d,d], `taken` holds all of φ, and `reached` holds all of [A,d] for each state.


# In each array of a history, the axis of the moves within a page. Pages are axis 2.
_WITHIN_PAGE = {"taken": 3, "played": 3, "weights": 3, "forbidden": 4, "variances": 4, "reached": 5}


def in_blocks(stored: Named, wanted: Named) -> Named:
    """Return a state with a block for each action, where `wanted` has that. The rest is unchanged.

    Both map a path in the state to an array with the runs first. Only `wanted`'s shapes are read.
    """
    state = dict(stored)
    for name in wanted.keys() - stored.keys():
        prefix = name.removesuffix("played")
        if prefix == name or not {f"{prefix}taken", f"{prefix}reached"} <= stored.keys():
            continue
        page, block = wanted[f"{prefix}taken"].shape[3:]
        history = {k: np.asarray(state[prefix + k]) for k in _WITHIN_PAGE if prefix + k in state}
        dim = history["taken"].shape[4]
        history |= _rows(history["taken"], history["reached"], block)
        state |= {prefix + k: repaged(x, _WITHIN_PAGE[k], page) for k, x in history.items()}
        # A plan that outlasts an episode has its own copy of the roots, wherever it keeps it.
        for path in state.keys() & wanted.keys():
            if (state[path].shape[-2:], wanted[path].shape[-2:]) == ((dim, dim), (dim, block)):
                state[path] = _diagonal(np.asarray(state[path]), block)
    return state


def repaged(history: np.ndarray, axis: int, page: int) -> np.ndarray:
    """Cut a history, whose pages are axis 2 and lie along `axis`, into pages of another length."""
    moves = np.moveaxis(history, (2, axis), (0, 1))
    moves = moves.reshape(-1, *moves.shape[2:])
    padded = np.pad(moves, [(0, -len(moves) % page)] + [(0, 0)] * (moves.ndim - 1))
    return np.moveaxis(padded.reshape(-1, page, *padded.shape[1:]), (0, 1), (2, axis))


def _rows(taken: np.ndarray, reached: np.ndarray, block: int) -> dict[str, np.ndarray]:
    parts = taken.reshape(*taken.shape[:-1], -1, block)
    played = (parts != 0).any(axis=-1).argmax(axis=-1).astype(np.int32)
    own = np.take_along_axis(parts, played[..., None, None], axis=-2)[..., 0, :]
    psi = reached[:, :, :, :block, :1]
    _require(_nonzeros(taken) == _nonzeros(own))
    for a in range(reached.shape[4]):
        row = reached[:, :, :, :, a : a + 1]
        same = np.array_equal(row[:, :, :, a * block : (a + 1) * block], psi, equal_nan=True)
        _require(same and _nonzeros(row) == _nonzeros(psi))
    return {"taken": own, "played": played, "reached": psi}


def _diagonal(matrices: np.ndarray, block: int) -> np.ndarray:
    spans = [slice(start, start + block) for start in range(0, matrices.shape[-1], block)]
    diagonal = np.concatenate([matrices[..., span, span] for span in spans], axis=-2)
    _require(_nonzeros(matrices) == _nonzeros(diagonal))
    return diagonal


def _nonzeros(x: np.ndarray) -> int:
    """A failed run's NaNs do not count: it stays failed through its reward."""
    return int(np.count_nonzero((x > 0) | (x < 0)))


def _require(nothing_lost: bool) -> None:
    if not nothing_lost:
        raise ValueError("its features do not give each action its own coordinates")
