"""Finite models: built from factors or from tables, checked once, then immutable."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.checks import real_array, real_number, whole_number
from lsvi_jax.models.tasks import finite_task
from lsvi_jax.models.transitions import (
    ROW_TOLERANCE,
    Factors,
    Successors,
    check_rows,
    on_step,
    squeeze_steps,
)
from lsvi_jax.task import Task

MAX_TABLE = 2**28  # entries of one [H,S,A] table


class LinearMDP:
    """A finite-horizon model with r_h(s,a) = φ(s,a)·θ_h and P_h(s'|s,a) = φ(s,a)·Ψ_h(s').

    Args:
        features: φ, [S,A,d].
        transition_factors: Ψ, [H,d,S], or [d,S] for the same at every step.
        reward_weights: θ, [H,d] or [d].
        initial: a distribution over states; by default state 0.
        horizon: H, needed where no array has a leading H.
        reward_noise: the standard deviation of Gaussian noise on received rewards.
    """

    _source: str | None = None  # the call that made a bundled model

    def __init__(
        self,
        features: ArrayLike,
        transition_factors: ArrayLike,
        reward_weights: ArrayLike,
        *,
        initial: ArrayLike | None = None,
        horizon: int | None = None,
        reward_noise: float = 0.0,
    ) -> None:
        phi = _feature_table(features)
        states, actions, dim = phi.shape
        (psi, theta), horizon = _with_steps(
            horizon,
            transition_factors=(transition_factors, {"d": dim, "S": states}),
            reward_weights=(reward_weights, {"d": dim}),
        )
        require_size(horizon, states, actions)
        transitions = Factors(phi, psi)
        transitions.check()
        rewards = np.einsum("sad,hd->hsa", phi, theta)
        if (order := _one_hot_order(phi)) is not None:
            tables = Successors.from_table(psi[:, order])
            self._fill(tables, rewards, phi, initial, horizon, reward_noise)
        else:
            self._fill(transitions, rewards, phi, initial, horizon, reward_noise)
        self._linear: tuple[np.ndarray, np.ndarray] | None = (psi, theta)

    def _fill(
        self,
        transitions: Factors | Successors,
        rewards: np.ndarray,
        features: np.ndarray | None,
        initial: ArrayLike | None,
        horizon: int,
        reward_noise: float,
    ) -> None:
        self._transitions, self._features, self._linear = transitions, features, None
        self._rewards, self._horizon = squeeze_steps(rewards), horizon
        self._initial = _start_distribution(initial, rewards.shape[1])
        self._reward_noise = real_number("reward_noise", reward_noise, low=0)

    @property
    def horizon(self) -> int:
        return self._horizon

    @property
    def states(self) -> int:
        return self._rewards.shape[1]

    @property
    def actions(self) -> int:
        return self._rewards.shape[2]

    @property
    def dim(self) -> int:
        return self.states * self.actions if self._features is None else self._features.shape[2]

    @property
    def initial(self) -> np.ndarray:
        return self._initial

    @property
    def reward_noise(self) -> float:
        return self._reward_noise

    @property
    def stationary(self) -> bool:
        return self._transitions.stationary and len(self._rewards) == 1

    @property
    def rewards(self) -> np.ndarray:
        """Mean rewards, [H,S,A]."""
        return self._over_steps(self._rewards)

    @property
    def features(self) -> np.ndarray:
        """φ, [S,A,d]. One-hot features are built only when asked for."""
        if self._features is None:
            return np.eye(self.dim).reshape(self.states, self.actions, self.dim)
        return self._features

    @property
    def transition_factors(self) -> np.ndarray:
        """Ψ, [H,d,S]."""
        if self._linear is not None:
            return self._over_steps(self._linear[0])
        self._require_one_hot("transition_factors")
        assert isinstance(self._transitions, Successors)
        return self._over_steps(self._transitions.table().reshape(-1, self.dim, self.states))

    @property
    def reward_weights(self) -> np.ndarray:
        """θ, [H,d]."""
        if self._linear is not None:
            return self._over_steps(self._linear[1])
        self._require_one_hot("reward_weights")
        return self._over_steps(self._rewards.reshape(-1, self.dim))

    def _over_steps(self, array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, (self.horizon, *array.shape[1:]))

    def _require_one_hot(self, name: str) -> None:
        if self._features is not None:
            raise AttributeError(
                f"this model has no {name}: it is made of tables, which need not be linear in "
                "the features it was given"
            )

    def backup(self, step: int, values: ArrayLike) -> np.ndarray:
        """Return r_h + P_h·V as [S,A], for values [S] of the next step."""
        step = whole_number("step", step, 0, self.horizon - 1)
        values = real_array("values", values)
        if values.shape != (self.states,):
            raise ValueError(f"values must have shape ({self.states},), not {values.shape}")
        return on_step(self._rewards, step) + self._transitions.expect(step, values)

    @cached_property
    def optimal_q(self) -> np.ndarray:
        """Q*, [H,S,A]."""
        q, values = np.empty(self.rewards.shape), np.zeros(self.states)
        for h in reversed(range(self.horizon)):
            q[h] = on_step(self._rewards, h) + self._transitions.expect(h, values)
            values = q[h].max(axis=1)
        q.flags.writeable = False
        return q

    @cached_property
    def _one_hot(self) -> bool:
        return self._features is None or _one_hot_order(self._features) is not None

    @cached_property
    def task(self) -> Task:
        """What an agent may know: the features, the sizes and the reward bounds."""
        return finite_task(self)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """Sizes and digests that tell this model from any other."""
        # Digest the numbers given: products of them may round differently on another machine.
        given = self._linear or (None, self._rewards)
        return {
            "states": self.states,
            "actions": self.actions,
            "dim": self.dim,
            "horizon": self.horizon,
            "reward_noise": self.reward_noise,
            "features": "one-hot" if self._features is None else digest(self._features),
            "transitions": digest(*self._transitions.arrays()),
            "rewards": digest(given[1]),
            "initial": digest(self.initial),
        }

    def __repr__(self) -> str:
        sizes = f"states={self.states}, actions={self.actions}, dim={self.dim}"
        return self._source or f"LinearMDP({sizes}, horizon={self.horizon})"


def from_tables(
    transitions: ArrayLike,
    rewards: ArrayLike,
    *,
    horizon: int | None = None,
    initial: ArrayLike | None = None,
    features: ArrayLike | None = None,
    reward_noise: float = 0.0,
    layout: str = "state-first",
) -> LinearMDP:
    """Build a model from transitions [H,S,A,S] and mean rewards [H,S,A]; H may be left off.

    `features` [S,A,d] are what agents see, one-hot by default; the tables need not be linear in
    them. `layout="action-first"` reads transitions as [A,S,S] and rewards still as [S,A], as
    pymdptoolbox has them. When A = S, the shapes cannot reveal a wrong layout.
    """
    if layout not in ("state-first", "action-first"):
        raise ValueError(f"layout must be 'state-first' or 'action-first', not {layout!r}")
    table = real_array("transitions", transitions)
    given = table.shape
    if table.ndim not in (3, 4) or not table.size:
        raise ValueError(f"transitions must have shape [H,S,A,S] or [S,A,S], not {given}")
    if layout == "action-first":
        table = table.swapaxes(-3, -2)
    states, actions, next_states = table.shape[-3:]
    if states != next_states:
        other = "state-first" if layout == "action-first" else "action-first"
        hint = f"; they look {other}, so pass layout={other!r}" if actions == next_states else ""
        expected = "[S,A,S]" if layout == "state-first" else "[A,S,S]"
        raise ValueError(f"transitions of shape {given} do not end in {expected}{hint}")
    (table, means), horizon = _with_steps(
        horizon,
        transitions=(table, {"S": states, "A": actions, "S'": states}),
        rewards=(rewards, {"S": states, "A": actions}),
    )
    require_size(horizon, states, actions)
    for h, step in enumerate(table):
        remedy = "; a terminal state should lead to itself"
        check_rows(h, step.sum(axis=-1), step.min(axis=-1), remedy)
    phi = None if features is None else _feature_table(features)
    if phi is not None and phi.shape[:2] != (states, actions):
        raise ValueError(f"features must have shape ({states}, {actions}, d), not {phi.shape}")
    successors = Successors.from_table(table)
    return from_successors(successors, means, horizon, initial, phi, reward_noise)


def from_successors(
    transitions: Successors,
    rewards: np.ndarray,
    horizon: int,
    initial: ArrayLike | None = None,
    features: np.ndarray | None = None,
    reward_noise: float = 0.0,
) -> LinearMDP:
    """Build a model from checked sparse transitions and rewards [steps,S,A]."""
    mdp = LinearMDP.__new__(LinearMDP)
    mdp._fill(transitions, rewards, features, initial, horizon, reward_noise)
    return mdp


def digest(*arrays: np.ndarray) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(np.ascontiguousarray(array + 0).data)  # adding 0 turns −0.0 into 0.0
    return hasher.hexdigest()[:16]


def require_size(horizon: int, states: int, actions: int) -> None:
    if horizon * states * actions > MAX_TABLE:
        raise ValueError(
            f"horizon × states × actions is {horizon * states * actions:,}, above the limit of "
            f"{MAX_TABLE:,} for a finite model. Make it smaller, or write it as a Simulator"
        )


def checked_sizes(horizon: int, states: int, actions: int) -> tuple[int, int, int]:
    horizon, states = whole_number("horizon", horizon), whole_number("states", states)
    actions = whole_number("actions", actions)
    require_size(horizon, states, actions)
    return horizon, states, actions


def _feature_table(features: ArrayLike) -> np.ndarray:
    phi = real_array("features", features)
    if phi.ndim != 3 or not phi.size:
        raise ValueError(f"features must have shape [S,A,d], not {phi.shape}")
    return phi


def _one_hot_order(phi: np.ndarray) -> np.ndarray | None:
    """Return each pair's coordinate, [S,A], if the features are the d distinct unit vectors."""
    states, actions, dim = phi.shape
    if dim != states * actions or np.count_nonzero(phi) != dim or (phi.max(axis=2) != 1).any():
        return None
    order = phi.argmax(axis=2)
    return order if len(np.unique(order)) == dim else None


def _with_steps(
    horizon: int | None, **arrays: tuple[ArrayLike, Mapping[str, int]]
) -> tuple[list[np.ndarray], int]:
    """Give each array a leading axis of steps, and settle the horizon."""
    horizons = {} if horizon is None else {"horizon": whole_number("horizon", horizon)}
    stepped = []
    for name, (value, axes) in arrays.items():
        array, shape = real_array(name, value), tuple(axes.values())
        if array.shape == shape:
            array = array[None]
        elif array.shape[1:] == shape and array.size:
            horizons[f"the first axis of {name}"] = len(array)
        else:
            raise ValueError(
                f"{name} must have shape [{','.join(axes)}] = {shape}, with or without a leading "
                f"horizon, not {array.shape}"
            )
        stepped.append(squeeze_steps(array))
    if not horizons:
        raise ValueError("no array has a leading axis of steps, so pass horizon=")
    if len(set(horizons.values())) > 1:
        found = ", but ".join(f"{source} is {steps}" for source, steps in horizons.items())
        raise ValueError(f"the horizon is ambiguous: {found}. Make them agree")
    return stepped, next(iter(horizons.values()))


def _start_distribution(initial: ArrayLike | None, states: int) -> np.ndarray:
    start = real_array("initial", np.arange(states) == 0 if initial is None else initial)
    if start.shape != (states,):
        raise ValueError(
            f"initial must be a distribution over the {states} states, not of shape {start.shape}"
        )
    if start.min() < 0 or abs(start.sum() - 1) > ROW_TOLERANCE:
        raise ValueError(
            f"initial must be non-negative and sum to 1, but its least entry is {start.min():.6g} "
            f"and its sum {start.sum():.6g}"
        )
    return real_array("initial", start / start.sum())
