"""Read tables over (state, action, next state) from scipy.sparse, without making them dense."""

import math
from typing import Any

import numpy as np

from lsvi_jax.checks import real_array
from lsvi_jax.models.sizes import MAX_TABLE
from lsvi_jax.models.transitions import Successors, check_rows, rows_in_use, squeeze_steps

# Every row gets as many slots as the longest. That may fill this many slots in all, or this many
# for each entry given.
MAX_PADDED, MAX_PADDING = 2**24, 8


def is_matrix(value: Any) -> bool:
    # By its methods, since importing scipy.sparse would slow every start.
    return hasattr(value, "tocoo")


def unpacked(value: Any) -> Any:
    """Return an object array of matrices, from pymdptoolbox or a MATLAB cell array, as a list."""
    boxed = isinstance(value, np.ndarray) and value.dtype == object and value.size in value.shape
    return list(value.ravel()) if boxed else value


def is_sparse(value: Any) -> bool:
    return is_matrix(value) or (isinstance(value, list | tuple) and any(map(is_matrix, value)))


def read_rows(name: str, value: Any, action_first: bool) -> tuple[Any, tuple[int, ...]]:
    """Return a CSR array with a row for each (step, state, action), and the shape it stands for."""
    from scipy.sparse import coo_array, csr_array

    if is_matrix(value):
        entries: Any = coo_array(value)
        coords, data, shape = list(entries.coords), entries.data, entries.shape
        if len(shape) == 2:
            coords, shape = _split_pairs(name, coords, shape, action_first)
    else:
        matrices: list[Any] = [coo_array(matrix) for matrix in value]
        shapes = sorted({matrix.shape for matrix in matrices})
        if not action_first or len(shapes) > 1 or len(shapes[0]) != 2:
            raise ValueError(
                f"a sequence of sparse {name} needs layout='action-first' and one matrix [S,S] "
                f"for each action; these have shape {' and '.join(map(str, shapes))}"
            )
        action = np.repeat(np.arange(len(matrices)), [len(m.data) for m in matrices])
        coords = [action, *np.concatenate([m.coords for m in matrices], axis=1)]
        data, shape = np.concatenate([m.data for m in matrices]), (len(matrices), *shapes[0])
    shape = state_first_shape(name, shape, action_first)
    if (pairs := math.prod(shape[:-1])) > MAX_TABLE:
        raise ValueError(f"{name} have {pairs:,} rows, above the limit of {MAX_TABLE:,}")
    if action_first:
        coords[-3], coords[-2] = coords[-2], coords[-3]
    data = real_array(f"the stored entries of {name}", data, infinite=name == "rewards")
    index = np.ravel_multi_index(tuple(coords[:-1]), shape[:-1]), coords[-1]
    rows = csr_array((data, index), (pairs, shape[-1]))  # adds up repeated entries
    rows.eliminate_zeros()
    return rows, shape


def _split_pairs(
    name: str, coords: list[np.ndarray], shape: tuple[int, ...], action_first: bool
) -> tuple[list[np.ndarray], tuple[int, ...]]:
    pairs, states = shape
    if action_first:
        raise ValueError(
            f"one sparse matrix of {name} is read with row s·A + a for state s and action a, so "
            "leave out layout='action-first', or pass a sequence of A matrices [S,S]"
        )
    if not pairs or not states or pairs % states:
        raise ValueError(f"one sparse matrix of {name} must have shape [S·A, S], not {shape}")
    actions = pairs // states
    return [*np.divmod(coords[0], actions), coords[1]], (states, actions, states)


def state_first_shape(name: str, given: tuple[int, ...], action_first: bool) -> tuple[int, ...]:
    """Return the shape of a table, dense or sparse, as [S,A,S] or [H,S,A,S]."""
    if len(given) not in (3, 4) or 0 in given:
        raise ValueError(f"{name} must have shape [H,S,A,S] or [S,A,S], not {given}")
    *steps, states, actions, next_states = given
    if action_first:
        states, actions = actions, states
    if states != next_states:
        other, hint = "state-first" if action_first else "action-first", ""
        if actions == next_states:
            hint = f"; they look {other}, so pass layout={other!r}"
        elif states == actions:
            hint = "; if they are [S,S,A], as in MATLAB, swap the last two axes"
        expected = "[A,S,S]" if action_first else "[S,A,S]"
        raise ValueError(f"{name} of shape {given} do not end in {expected}{hint}")
    return *steps, states, actions, states


def successors_of(rows: Any, shape: tuple[int, ...], available: np.ndarray | None) -> Successors:
    """Check sparse transitions, and list each row's next states."""
    states, actions, _ = shape[-3:]
    table = (rows.shape[0] // (states * actions), states, actions)
    used = rows_in_use(available, table)
    sums, lowest = rows.sum(axis=1).reshape(table), rows.min(axis=1).toarray().reshape(table)
    for h in range(len(used)):
        check_rows(h, sums[h], lowest[h], used[h], "; a terminal state should lead to itself")
    entries = rows.tocoo()
    kept = used.ravel()[entries.row] & (entries.data > 0)
    row = entries.row[kept]
    counts = np.bincount(row, minlength=used.size)
    require_even_rows(counts.reshape(table))
    slot = np.arange(len(row)) - (counts.cumsum() - counts)[row]
    successors = np.zeros((used.size, counts.max()), np.int32)
    chances = np.zeros(successors.shape)
    successors[row, slot], chances[row, slot] = entries.col[kept], entries.data[kept]
    chances[~used.ravel(), 0] = 1
    chances /= chances.sum(axis=1, keepdims=True)
    arrays = successors.reshape(*table, -1), chances.reshape(*table, -1)
    steps = max(len(squeeze_steps(array)) for array in arrays)
    return Successors(arrays[0][:steps], arrays[1][:steps])


def require_even_rows(counts: np.ndarray) -> None:
    """Refuse rows, with these counts of next states [steps,S,A], that padding would swell."""
    padded = counts.size * int(counts.max())
    limit = min(MAX_TABLE, max(MAX_PADDED, MAX_PADDING * int(counts.sum())))
    if padded > limit:
        h, s, a = np.unravel_index(counts.argmax(), counts.shape)
        raise ValueError(
            f"step {h}, state {s}, action {a} has {counts.max():,} next states. Every row is "
            f"stored as long as the longest, which makes {padded:,} entries, above the limit of "
            f"{limit:,} for this model. Shorten that row (a random restart can go in initial=), "
            "or write the model as a Simulator"
        )
