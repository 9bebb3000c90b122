"""Read a finite model in the shapes that users give it: factors, dense tables or sparse ones.

Only shapes decide the structure of the result, so models of equal shapes stack. The exceptions are
sparse tables, which are never made dense, and a reward of −inf, which adds a mask.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from lsvi_jax.checks import as_vector, real_array, real_number, whole_number
from lsvi_jax.models.parts import (
    MAX_TABLE,
    TERMINAL,
    AnyArray,
    Parts,
    check_available,
    check_initial,
    check_rows,
    checked_sizes,
    rows_in_use,
    squeeze_steps,
)
from lsvi_jax.primitives.precision import is_traced, namespace, unshared


class Sparse(Protocol):
    """One of scipy.sparse's arrays or matrices, whose import would slow every start."""

    def tocoo(self) -> object: ...


Table = ArrayLike | Sparse | Sequence[Sparse]
Noise = float | AnyArray | Literal["bernoulli"]

# Every sparse row gets as many slots as the longest. That may fill this many slots in all, or this
# many for each entry given.
_MAX_PADDED, _MAX_PADDING = 2**24, 8


def read_array(name: str, value: object, *, infinite: bool = False) -> AnyArray:
    """Return a checked NumPy copy of `value` or, if it is traced, a JAX array."""
    if hasattr(value, "nse"):
        raise TypeError(
            f"{name} cannot be one of JAX's sparse arrays. Build the model outside jit from "
            "scipy.sparse and pass it in, which keeps it sparse, or give a dense array"
        )
    if not is_traced(value):
        return real_array(name, value, infinite=infinite)
    if jnp.iscomplexobj(array := jnp.asarray(unshared(value))):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array.astype(float)


def _single(value: Any) -> Any:
    """Return the entry of an array that has only one, as files and MATLAB hold a number."""
    if getattr(value, "size", None) == 1 and isinstance(value, np.ndarray):
        value = value.item()
    return value.decode() if isinstance(value, bytes) else value


class Steps:
    """Gives arrays a leading axis of steps, and settles the horizon from what they show."""

    def __init__(self, horizon: int | None) -> None:
        self.given = None if horizon is None else whole_number("horizon", _single(horizon))
        self._lengths: dict[str, int] = {}

    def note(self, name: str, steps: int) -> None:
        self._lengths[f"the first axis of {name}"] = steps

    def lead(self, name: str, array: AnyArray, axes: Mapping[str, int]) -> AnyArray:
        """Return the array as [steps, *axes]."""
        shape = tuple(axes.values())
        if array.shape == shape:
            return array[None]
        if array.shape[1:] != shape or not array.size:
            raise ValueError(
                f"{name} must have shape [{','.join(axes)}] = {shape}, with or without a leading "
                f"horizon, not {array.shape}"
            )
        self.note(name, len(array))
        return array

    @property
    def known(self) -> bool:
        return self.given is not None or bool(self._lengths)

    def horizon(self) -> int:
        if not self.known:
            raise ValueError("no array has a leading axis of steps, so pass horizon= (--horizon)")
        # As in NumPy, an axis of length one serves every step.
        found = {source: steps for source, steps in self._lengths.items() if steps > 1}
        found = found if self.given is None else {"horizon": self.given} | found
        if len(set(found.values())) > 1:
            sources = ", but ".join(f"{source} is {steps}" for source, steps in found.items())
            raise ValueError(
                f"the horizon is ambiguous: {sources}. Make them agree. If that axis counts "
                "models, build them with jax.vmap"
            )
        return max(found.values(), default=1)


def _read_features(features: ArrayLike, steps: Steps) -> AnyArray:
    """Return φ as [steps,S,A,d]."""
    phi = read_array("features", features)
    if phi.ndim not in (3, 4) or not phi.size:
        raise ValueError(f"features must have shape [S,A,d] or [H,S,A,d], not {phi.shape}")
    return steps.lead("features", phi, dict(zip("SAd", phi.shape[-3:], strict=True)))


def _read_available(available: object, states: int, actions: int, steps: Steps) -> AnyArray | None:
    """Return the given mask as booleans [steps,S,A]."""
    if available is None:
        return None
    mask = read_array("available", available, infinite=True)
    mask = steps.lead("available", mask, {"S": states, "A": actions})
    other = (mask != 0) & (mask != 1)
    if is_traced(mask):  # a state without an action makes the model invalid
        return (mask == 1) & ~other.any()
    if other.any():
        raise ValueError(
            f"available must hold True or False (or 1 or 0) for each action, not {mask[other][0]:g}"
        )
    return mask == 1


def completed(parts: Parts, initial: ArrayLike | None, reward_noise: Noise) -> Parts:
    """Add the start distribution and the noise."""
    states = parts.rewards.shape[1] if parts.factors is None else parts.factors.shape[-1]
    start = read_array("initial", np.arange(states) == 0 if initial is None else initial)
    if (start := as_vector(start, states)).shape != (states,):
        raise ValueError(
            f"initial must be a distribution over the {states} states, not of shape {start.shape}"
        )
    invalid, total = check_initial(start), start.sum()
    total = lax.stop_gradient(jnp.where(invalid, jnp.nan, total)) if is_traced(start) else total
    # As an array, `normalised` lets models stack.
    parts = parts.replace(initial=start / total, normalised=np.array(parts.normalised))
    if is_traced(noise := _single(reward_noise)):
        if (noise := read_array("reward_noise", noise)).ndim:
            raise ValueError(f"reward_noise must be one number, not of shape {noise.shape}")
        return parts.replace(noise=noise)
    if not isinstance(noise, str):
        return parts.replace(noise=np.array(real_number("reward_noise", noise, low=0)))
    if noise.lower() != "bernoulli":
        raise ValueError(f"reward_noise must be a standard deviation or 'bernoulli', not {noise!r}")
    return parts.replace(bernoulli=True)


def read_factors(
    features: ArrayLike,
    transition_factors: ArrayLike,
    reward_weights: ArrayLike,
    horizon: int | None,
    available: ArrayLike | None,
) -> Parts:
    steps = Steps(horizon)
    phi = _read_features(features, steps)
    states, actions, dim = phi.shape[-3:]
    psi = read_array("transition_factors", transition_factors)
    psi = steps.lead("transition_factors", psi, {"d": dim, "S": states})
    mask = _read_available(available, states, actions, steps)
    theta = read_array("reward_weights", reward_weights)
    if theta.shape == (1, dim) and not steps.known:
        raise ValueError(
            f"reward_weights of shape {theta.shape} may be one vector for every step, as MATLAB "
            "saves it, or the only step of a model, so pass horizon="
        )
    theta = steps.lead("reward_weights", as_vector(theta, dim), {"d": dim})
    horizon, _, _ = checked_sizes(steps.horizon(), states, actions)
    return Parts(horizon, features=phi, factors=psi, weights=theta, available=mask)


class _Transitions:
    """The transitions as given, dense or sparse, with their axes in state-first order."""

    def __init__(self, value: Any, action_first: bool) -> None:
        value, self.action_first = _unpacked(value), action_first
        self.rows: Any = None
        self.stacked = _is_matrix(value) and len(value.shape) == 2  # [S·A, S]
        if _is_sparse(value):
            self.rows, self.shape = _read_rows("transitions", value, action_first)
        else:
            table = read_array("transitions", value)
            self.shape = _state_first_shape("transitions", table.shape, action_first)
            self.table = self.ordered(table).reshape(-1, *self.shape[-3:])
        self.states, self.actions, _ = self.shape[-3:]

    def ordered(self, table: AnyArray) -> AnyArray:
        return table.swapaxes(-3, -2) if self.action_first else table

    def mean(self, rewards: Any) -> AnyArray:
        """Average rewards [pairs,S], dense or sparse, over next states. Return [steps,S,A]."""
        if is_traced(rewards) or (self.rows is None and is_traced(self.table)):
            return self._traced_mean(rewards)
        from scipy.sparse import csr_array

        chances: Any = self.rows
        if chances is None:
            chances = csr_array(self.table.reshape(-1, self.states))
        entries: Any = chances.tocoo()
        possible, pairs = entries.data > 0, int(np.prod(self.shape[:-1]))
        pair, reached, chance = entries.row[possible], entries.col[possible], entries.data[possible]
        # Rewards without a step axis serve every step. One that has no chance is never paid.
        paid = np.ravel(rewards[pair % rewards.shape[0], reached]) if len(pair) else 0
        sums = np.bincount(pair, chance * paid, pairs)
        totals = np.bincount(pair, chance, pairs)
        marked = np.resize((rewards == -np.inf).sum(axis=1) > 0, pairs)
        means = np.divide(sums, totals, out=np.where(marked, -np.inf, 0), where=totals > 0)
        return means.reshape(-1, self.states, self.actions)

    def _traced_mean(self, rewards: Any) -> Any:
        if self.rows is not None or _is_matrix(rewards):
            raise TypeError(
                "under jit, vmap or grad, rewards that depend on the next state need dense tables. "
                "Pass their means [S,A] instead"
            )
        chances = jnp.where(self.table > 0, self.table, 0)
        paid = jnp.where(chances > 0, rewards.reshape(-1, *self.shape[-3:]), 0)
        totals = lax.stop_gradient(chances.sum(axis=-1))
        return (chances * paid).sum(axis=-1) / jnp.where(totals > 0, totals, 1)


def _read_rewards(value: Any, transitions: _Transitions, steps: Steps) -> AnyArray:
    """Return mean rewards [steps,S,A], which are −inf for a forbidden action."""
    value, states, actions = _unpacked(value), transitions.states, transitions.actions
    by_next_state = {transitions.shape, transitions.shape[-3:]}
    if _is_matrix(value) and value.shape in ((states, actions), (states, 1), (1, states)):
        value = value.toarray()
    if _is_sparse(value):
        rows, shape = _read_rows("rewards", value, transitions.action_first)
        if shape not in by_next_state:
            raise ValueError(
                f"sparse rewards must have the transitions' shape, {transitions.shape}, not {shape}"
            )
        return transitions.mean(rows)
    table = read_array("rewards", value, infinite=True)
    if table.ndim > 2 and (ordered := transitions.ordered(table)).shape in by_next_state:
        rows = ordered.reshape(-1, states)
        if _depends_on_next_state(table, rows, transitions, steps.given):
            return transitions.mean(rows)
    elif as_vector(table, states).shape == (states,):
        table = namespace(table).repeat(table.reshape(states, 1), actions, axis=1)
    elif transitions.stacked and as_vector(table, states * actions).shape == (states * actions,):
        table = table.reshape(states, actions)  # one for each row of the matrix
    return steps.lead("rewards", table, {"S": states, "A": actions})


def _depends_on_next_state(
    table: AnyArray, rows: AnyArray, transitions: _Transitions, horizon: int | None
) -> bool:
    """Settle rewards that have the transitions' shape. With S = A, that may also be [H,S,A]."""
    if table.ndim == 4 or transitions.states != transitions.actions:
        return True
    if len(transitions.shape) == 4 and transitions.shape[0] > 1:
        return transitions.shape[0] != len(table)
    if horizon not in (None, len(table)):
        return True
    means = None if is_traced((table, vars(transitions))) else transitions.mean(rows)
    if len(table) == 1 or (means is not None and np.allclose(means, table, rtol=1e-12, atol=0)):
        return False  # the readings agree
    order, mean = ("[A,S,S]", ".T") if transitions.action_first else ("[S,A,S]", "")
    raise ValueError(
        f"rewards of shape {table.shape} have two readings, [H,S,A] and {order}. For rewards by "
        "step, give the transitions a leading axis of steps too. For rewards by next state, pass "
        f"their means, (transitions * rewards).sum(axis=2){mean}"
    )


def read_tables(
    transitions: Table,
    rewards: Table,
    horizon: int | None,
    features: ArrayLike | None,
    available: ArrayLike | None,
    layout: str,
) -> Parts:
    if (layout := _single(layout)) not in ("state-first", "action-first"):
        raise ValueError(f"layout must be 'state-first' or 'action-first', not {layout!r}")
    given, steps = _Transitions(transitions, layout == "action-first"), Steps(horizon)
    states, actions = given.states, given.actions
    if len(given.shape) == 4:
        steps.note("transitions", given.shape[0])
    means = _read_rewards(rewards, given, steps)
    for h, s, a in () if is_traced(means) else np.argwhere(~(means < np.inf))[:1]:
        raise ValueError(
            f"the reward at step {h}, state {s}, action {a} is {means[h, s, a]}. Rewards must be "
            "finite, or −inf to forbid an action"
        )
    phi = None if features is None else _read_features(features, steps)
    if features is not None and phi is not None and phi.shape[-3:-1] != (states, actions):
        raise ValueError(
            f"features must have shape ({states}, {actions}, d), with or without a leading "
            f"horizon, not {np.shape(features)}"
        )
    mask = _read_available(available, states, actions, steps)
    horizon, _, _ = checked_sizes(steps.horizon(), states, actions)
    # Traced rewards cannot add a mask. Without one, their −inf makes the model invalid.
    forbidden = means == -np.inf
    if mask is not None if is_traced(means) else forbidden.any():
        mask = ~forbidden if mask is None else ~forbidden & mask
        means = namespace(means).where(forbidden, 0.0, means)
    check_available(mask)
    parts = Parts(horizon, means, phi, available=mask)
    if given.rows is None:
        return parts.replace(probabilities=given.table)
    return parts.replace(**_listed(given.rows, given.shape, None if is_traced(mask) else mask))


def _is_matrix(value: object) -> bool:
    return hasattr(value, "tocoo")


def _unpacked(value: Any) -> Any:
    """Return an object array of matrices, from pymdptoolbox or a MATLAB cell array, as a list."""
    boxed = isinstance(value, np.ndarray) and value.dtype == object and value.size in value.shape
    return list(value.ravel()) if boxed else value


def _is_sparse(value: object) -> bool:
    return _is_matrix(value) or (isinstance(value, list | tuple) and any(map(_is_matrix, value)))


def _read_rows(name: str, value: Any, action_first: bool) -> tuple[Any, tuple[int, ...]]:
    """Return a CSR array with a row for each (step, state, action), and the shape it stands for."""
    from scipy.sparse import coo_array, csr_array

    if _is_matrix(value):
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
    shape = _state_first_shape(name, shape, action_first)
    if (pairs := math.prod(shape[:-1])) > MAX_TABLE:
        raise ValueError(f"{name} have {pairs:,} rows, above the limit of {MAX_TABLE:,}")
    if action_first:
        coords[-3], coords[-2] = coords[-2], coords[-3]
    data = real_array(f"the stored entries of {name}", data, infinite=name == "rewards")
    index = np.ravel_multi_index(tuple(coords[:-1]), shape[:-1]), coords[-1]
    rows = csr_array((data, index), (pairs, shape[-1]))  # adds up repeated entries
    if name == "rewards" and rows.nnz < len(data):
        _refuse_repeated(index, shape)
    rows.eliminate_zeros()
    return rows, shape


def _refuse_repeated(index: tuple[np.ndarray, np.ndarray], shape: tuple[int, ...]) -> None:
    """Chances of one move add up, but its rewards do not, and their mean needs those chances."""
    places, counts = np.unique(
        np.ravel_multi_index(index, (math.prod(shape[:-1]), shape[-1])), return_counts=True
    )
    *_, s, a, reached = np.unravel_index(places[counts.argmax()], shape)
    raise ValueError(
        f"the sparse rewards list state {s}, action {a}, next state {reached} more than once, "
        "and scipy would add these up. List each move once, or pass mean rewards [S,A]: the sum "
        "of chance × reward over each pair's entries. If they should be added, call "
        "rewards.sum_duplicates() first"
    )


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


def _state_first_shape(name: str, given: tuple[int, ...], action_first: bool) -> tuple[int, ...]:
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


def _listed(rows: Any, shape: tuple[int, ...], available: AnyArray | None) -> dict[str, AnyArray]:
    """Check sparse transitions, and list each row's next states."""
    states, actions, _ = shape[-3:]
    table = (rows.shape[0] // (states * actions), states, actions)
    used = np.broadcast_to(rows_in_use(available, table[0]), table)
    sums, lowest = rows.sum(axis=1).reshape(table), rows.min(axis=1).toarray().reshape(table)
    check_rows(sums, lowest, available, TERMINAL)
    entries = rows.tocoo()
    kept = used.ravel()[entries.row] & (entries.data > 0)
    counts = np.bincount(entries.row[kept], minlength=used.size).reshape(table)
    successors, chances = in_slots(counts, entries.col[kept], entries.data[kept], used)
    chances /= chances.sum(axis=-1, keepdims=True)
    steps = max(len(squeeze_steps(array)) for array in (successors, chances))
    return {"successors": successors[:steps], "probabilities": chances[:steps]}


def in_slots(
    counts: np.ndarray, reached: ArrayLike, chances: ArrayLike, used: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pad moves, listed row after row with these `counts` [steps,S,A], to successors and chances.

    A row that is not `used` leads to its first slot.
    """
    padded = counts.size * int(counts.max())
    limit = min(MAX_TABLE, max(_MAX_PADDED, _MAX_PADDING * int(counts.sum())))
    if padded > limit:
        h, s, a = np.unravel_index(counts.argmax(), counts.shape)
        raise ValueError(
            f"step {h}, state {s}, action {a} has {counts.max():,} next states. Every row is "
            f"stored as long as the longest, which makes {padded:,} entries, above the limit of "
            f"{limit:,} for this model. Shorten that row (a random restart can go in initial=), "
            "or write the model as a Simulator"
        )
    slots = np.arange(counts.max())
    filled = slots < counts[..., None]
    successors, table = np.zeros(filled.shape, np.int32), np.zeros(filled.shape)
    successors[filled], table[filled] = reached, chances
    table[~used] = slots == 0
    return successors, table
