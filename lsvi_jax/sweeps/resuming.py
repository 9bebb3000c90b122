"""Check a stored state against what a tile needs, and let it grow where it is meant to."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lsvi_jax.results.pieces import Piece
from lsvi_jax.runs.loop import Named
from lsvi_jax.sweeps.format1 import migrated
from lsvi_jax.sweeps.per_action import in_blocks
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

    def fitted(name: str, stored: Any, like: Any) -> Any:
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
