"""Read a model that is given as tables of transitions and rewards."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.checks import real_array
from lsvi_jax.models import sparse
from lsvi_jax.models.arguments import (
    Steps,
    as_vector,
    read_available,
    read_features,
    settle_available,
    single,
)
from lsvi_jax.models.parts import Parts
from lsvi_jax.models.sizes import require_size
from lsvi_jax.models.transitions import Successors, check_rows, rows_in_use, squeeze_steps


class _Transitions:
    """The transitions as given, dense or sparse, with their axes in state-first order."""

    def __init__(self, value: Any, action_first: bool) -> None:
        value, self.action_first = sparse.unpacked(value), action_first
        self.rows: Any = None
        self.stacked = sparse.is_matrix(value) and len(value.shape) == 2  # [S·A, S]
        if sparse.is_sparse(value):
            self.rows, self.shape = sparse.read_rows("transitions", value, action_first)
        else:
            table = real_array("transitions", value)
            self.shape = sparse.state_first_shape("transitions", table.shape, action_first)
            self.table = self.ordered(table).reshape(-1, *self.shape[-3:])
        self.states, self.actions, _ = self.shape[-3:]

    def ordered(self, table: np.ndarray) -> np.ndarray:
        return table.swapaxes(-3, -2) if self.action_first else table

    def mean(self, rewards: Any) -> np.ndarray:
        """Average rewards [pairs,S], dense or sparse, over next states. Return [steps,S,A]."""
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

    def successors(self, available: np.ndarray | None) -> Successors:
        if self.rows is not None:
            return sparse.successors_of(self.rows, self.shape, available)
        used = rows_in_use(available, self.table.shape[:3])
        for h, step in enumerate(self.table):
            remedy = "; a terminal state should lead to itself"
            check_rows(h, step.sum(axis=-1), step.min(axis=-1), used[h], remedy)
        return Successors.from_table(self.table, available)


def _read_rewards(value: Any, transitions: _Transitions, steps: Steps) -> np.ndarray:
    """Return mean rewards [steps,S,A], which are −inf for a forbidden action."""
    value, states, actions = sparse.unpacked(value), transitions.states, transitions.actions
    by_next_state = {transitions.shape, transitions.shape[-3:]}
    if sparse.is_matrix(value) and value.shape in ((states, actions), (states, 1), (1, states)):
        value = value.toarray()
    if sparse.is_sparse(value):
        rows, shape = sparse.read_rows("rewards", value, transitions.action_first)
        if shape not in by_next_state:
            raise ValueError(
                f"sparse rewards must have the transitions' shape, {transitions.shape}, not {shape}"
            )
        return transitions.mean(rows)
    table = real_array("rewards", value, infinite=True)
    if table.ndim > 2 and (ordered := transitions.ordered(table)).shape in by_next_state:
        means = transitions.mean(ordered.reshape(-1, states))
        if _depends_on_next_state(table, means, transitions, steps.given):
            return means
    elif as_vector(table, states).shape == (states,):
        table = np.repeat(table.reshape(states, 1), actions, axis=1)
    elif transitions.stacked and as_vector(table, states * actions).shape == (states * actions,):
        table = table.reshape(states, actions)  # one for each row of the matrix
    return steps.lead("rewards", table, {"S": states, "A": actions})


def _depends_on_next_state(
    table: np.ndarray, means: np.ndarray, transitions: _Transitions, horizon: int | None
) -> bool:
    """Settle rewards that have the transitions' shape. With S = A, that may also be [H,S,A]."""
    if table.ndim == 4 or transitions.states != transitions.actions:
        return True
    if len(transitions.shape) == 4 and transitions.shape[0] > 1:
        return transitions.shape[0] != len(table)
    if horizon not in (None, len(table)):
        return True
    if not np.allclose(means, table, rtol=1e-12, atol=0):
        order, mean = ("[A,S,S]", ".T") if transitions.action_first else ("[S,A,S]", "")
        message = (
            f"rewards of shape {table.shape} have two readings, [H,S,A] and {order}. For rewards "
            "by step, give the transitions a leading axis of steps too. For rewards by next "
            f"state, pass their means, (transitions * rewards).sum(axis=2){mean}"
        )
        if transitions.action_first:
            raise ValueError(message)
        warnings.warn(f"{message}. They are read as [H,S,A]", RuntimeWarning, stacklevel=5)
    return False


def read_tables(
    transitions: Any,
    rewards: Any,
    horizon: int | None,
    features: ArrayLike | None,
    available: ArrayLike | None,
    layout: str,
) -> Parts:
    if (layout := single(layout)) not in ("state-first", "action-first"):
        raise ValueError(f"layout must be 'state-first' or 'action-first', not {layout!r}")
    given, steps = _Transitions(transitions, layout == "action-first"), Steps(horizon)
    states, actions = given.states, given.actions
    if len(given.shape) == 4:
        steps.note("transitions", given.shape[0])
    means = squeeze_steps(_read_rewards(rewards, given, steps))
    for h, s, a in np.argwhere(~(means < np.inf))[:1]:
        raise ValueError(
            f"the reward at step {h}, state {s}, action {a} is {means[h, s, a]}. Rewards must be "
            "finite, or −inf to forbid an action"
        )
    phi = None if features is None else read_features(features, steps)
    if phi is not None and phi.shape[-3:-1] != (states, actions):
        raise ValueError(
            f"features must have shape ({states}, {actions}, d), with or without a leading "
            f"horizon, not {phi.shape}"
        )
    mask = read_available(available, states, actions, steps)
    horizon = steps.horizon()
    require_size(horizon, states, actions)
    mask = settle_available(mask, means > -np.inf)
    return Parts(given.successors(mask), means, horizon, phi, mask)
