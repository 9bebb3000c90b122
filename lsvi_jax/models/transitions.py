"""Transition models in float64 NumPy: low-rank factors, or a list of next states per action.

The first axis of every array is the step, of length one in a stationary model.
"""

from dataclasses import dataclass

import numpy as np

# Accepts rows rounded to float32 or typed with six decimals.
ROW_TOLERANCE = 1e-5
# Multiplications that proving a signed model's probabilities non-negative may take.
_SIGN_CHECK_WORK = 10**10


def on_step(array: np.ndarray, h: int) -> np.ndarray:
    return array[h if len(array) > 1 else 0]


def squeeze_steps(array: np.ndarray) -> np.ndarray:
    """Keep only the first step if all are equal."""
    return array[:1] if all(np.array_equal(array[0], step) for step in array[1:]) else array


def _refuse_row(h: int, s: int, a: int, fault: str, remedy: str) -> None:
    raise ValueError(
        f"the transitions at step {h}, state {s}, action {a} {fault}. "
        f"Each row must be a probability distribution over next states{remedy}"
    )


def rows_in_use(available: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """Say which rows of transitions [steps,S,A] belong to an action that is ever available."""
    if available is not None and shape[0] == 1:
        available = np.any(available, axis=0)
    return np.broadcast_to(True if available is None else available, shape)


def check_rows(
    h: int, sums: np.ndarray, lowest: np.ndarray, used: np.ndarray, remedy: str = ""
) -> None:
    """Refuse a step whose used rows, given by their [S,A] sums and minima, are no distributions."""
    for s, a in np.argwhere(used & (lowest < -ROW_TOLERANCE / 10))[:1]:
        _refuse_row(h, s, a, f"hold the negative probability {lowest[s, a]:.6g}", remedy)
    for s, a in np.argwhere(used & (np.abs(sums - 1) > ROW_TOLERANCE))[:1]:
        forbid = "" if sums[s, a] else ". To forbid the action instead, pass available="
        _refuse_row(h, s, a, f"sum to {sums[s, a]:.6g}, not 1", remedy + forbid)


@dataclass(frozen=True)
class Factors:
    features: np.ndarray  # [S, A, d], or [H, S, A, d] if they differ between steps
    factors: np.ndarray  # [steps, d, S]

    def features_at(self, h: int) -> np.ndarray:
        return self.features if self.features.ndim == 3 else self.features[h]

    def check(self, available: np.ndarray | None) -> None:
        states, actions, dim = self.features.shape[-3:]
        steps = len(self.factors) if self.features.ndim == 3 else len(self.features)
        used = rows_in_use(available, (steps, states, actions))
        work = steps * states**2 * actions * dim
        # A huge signed model is checked at evenly spaced states only: the cost is quadratic.
        checked = np.arange(0, states, -(-work // _SIGN_CHECK_WORK))
        blocks = np.array_split(checked, min(len(checked), -(-len(checked) * actions // 128)))
        signed_features = self.features.min() < 0
        for h in range(steps):
            phi, psi = self.features_at(h), on_step(self.factors, h)
            lowest = np.zeros((states, actions))
            if signed_features or psi.min() < 0:
                for block in blocks:
                    rows = phi[block].reshape(-1, dim) @ psi
                    lowest[block] = rows.min(axis=1).reshape(-1, actions)
            check_rows(h, phi @ psi.sum(axis=1), lowest, used[h])

    @property
    def stationary(self) -> bool:
        return len(self.factors) == 1 and self.features.ndim == 3

    def expect(self, h: int, values: np.ndarray) -> np.ndarray:
        return self.features_at(h) @ (on_step(self.factors, h) @ values)

    def reach(self, h: int, pairs: np.ndarray) -> np.ndarray:
        """Say which states can follow any of the marked pairs [S,A]."""
        mixture, psi = np.tensordot(pairs, self.features_at(h), 2), on_step(self.factors, h)
        # Where signed terms cancel, rounding is all that is left.
        return mixture @ psi > 1e-13 * (np.abs(mixture) @ np.abs(psi))

    def arrays(self) -> list[np.ndarray]:
        return [self.factors]


@dataclass(frozen=True)
class Successors:
    successors: np.ndarray  # [steps, S, A, slots]; a spare slot has probability zero
    probabilities: np.ndarray  # [steps, S, A, slots]

    @classmethod
    def from_table(cls, table: np.ndarray, available: np.ndarray | None = None) -> "Successors":
        """Compress a checked [steps, S, A, S] table to its non-zero entries."""
        if available is not None:  # a forbidden action leads to state 0
            used = rows_in_use(available, table.shape[:3])
            table = np.where(used[..., None], table, np.arange(table.shape[-1]) == 0)
        table = squeeze_steps(table)
        slots = int((table > 0).sum(axis=-1).max())
        if slots > max(8, table.shape[-1] // 4):  # a dense product then beats gathering
            order = np.broadcast_to(np.arange(table.shape[-1]), table.shape)
        else:
            order = np.stack([np.argsort(t <= 0, kind="stable")[..., :slots] for t in table])
        kept = np.maximum(np.take_along_axis(table, order, axis=-1), 0)
        return cls(order, kept / kept.sum(axis=-1, keepdims=True))

    @property
    def stationary(self) -> bool:
        return len(self.successors) == 1

    @property
    def branching(self) -> int | None:
        """The number of slots, or None if slot b is simply state b."""
        _, states, _, slots = self.successors.shape
        return None if slots == states and (self.successors == np.arange(slots)).all() else slots

    def expect(self, h: int, values: np.ndarray) -> np.ndarray:
        reached = values[on_step(self.successors, h)]
        return np.einsum("sab,sab...->sa...", on_step(self.probabilities, h), reached)

    def reach(self, h: int, pairs: np.ndarray) -> np.ndarray:
        """Say which states can follow any of the marked pairs [S,A]."""
        reached, possible = np.zeros(len(pairs), bool), on_step(self.probabilities, h)[pairs] > 0
        reached[on_step(self.successors, h)[pairs][possible]] = True
        return reached

    def table(self) -> np.ndarray:
        """Return the [steps, S, A, S] table."""
        steps, states, actions, _ = self.successors.shape
        table = np.zeros((steps, states, actions, states))
        rows = np.indices(self.successors.shape, sparse=True)[:3]
        np.add.at(table, (*rows, self.successors), self.probabilities)
        return table

    def arrays(self) -> list[np.ndarray]:
        return [self.successors.astype(np.int32), self.probabilities]
