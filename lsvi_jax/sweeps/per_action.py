"""Read a checkpoint that holds per-action features as general ones, with all their zeros.

Version 0.1.0 wrote such checkpoints, in both its formats. Their regression has no `played`, its
matrices are [d,d], `taken` holds all of φ, and `reached` holds all of [A,d] for each state.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

# In each array of a history, the axis of the moves within a page. Pages are axis 2.
_WITHIN_PAGE = {"taken": 3, "played": 3, "weights": 3, "forbidden": 4, "variances": 4, "reached": 5}


def in_blocks(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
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
