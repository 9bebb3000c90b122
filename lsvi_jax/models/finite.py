"""Finite models: built from factors or from tables, checked once, then immutable."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.checks import real_array, whole_number
from lsvi_jax.models import induction
from lsvi_jax.models.arguments import Noise, as_vector, read_initial, read_noise
from lsvi_jax.models.factored import read_factors
from lsvi_jax.models.identity import finite_identity
from lsvi_jax.models.parts import Parts, one_hot_order
from lsvi_jax.models.sizes import MAX_TABLE, require_entries
from lsvi_jax.models.tables import read_tables
from lsvi_jax.models.tasks import finite_task
from lsvi_jax.models.transitions import Successors, squeeze_steps
from lsvi_jax.task import Task

_MAX_SHOWN = 8 * MAX_TABLE  # entries of a dense array that is built only because it is asked for


class LinearMDP:
    """A finite-horizon model with r_h(s,a) = φ(s,a)·θ_h and P_h(s'|s,a) = φ(s,a)·Ψ_h(s').

    Args:
        features: φ, [S,A,d], or [H,S,A,d] if they depend on the step.
        transition_factors: Ψ, [H,d,S], or [d,S] for the same at every step.
        reward_weights: θ, [H,d] or [d].
        initial: a distribution over states; by default state 0.
        horizon: H, needed where no array has a leading H.
        reward_noise: the standard deviation of Gaussian noise on received rewards, or "bernoulli"
            for rewards of 0 or 1.
        available: which actions may be played, booleans [S,A] or [H,S,A]; by default all.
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
        reward_noise: Noise = 0.0,
        available: ArrayLike | None = None,
    ) -> None:
        parts = read_factors(features, transition_factors, reward_weights, horizon, available)
        self._hold(parts, initial, reward_noise)

    def _hold(self, parts: Parts, initial: ArrayLike | None, reward_noise: Noise) -> None:
        rewards = parts.rewards
        if parts.available is not None:
            rewards = np.where(parts.available, rewards, 0.0)
        self._parts = parts = parts._replace(rewards=squeeze_steps(rewards))
        self._transitions, self._rewards = parts.transitions, parts.rewards
        self._features, self._available = parts.features, parts.available
        self._linear = parts.linear
        self._initial = read_initial(initial, self.states)
        self._reward_noise: Noise = read_noise(reward_noise, parts.rewards)

    @property
    def horizon(self) -> int:
        return self._parts.horizon

    @property
    def states(self) -> int:
        return self._rewards.shape[1]

    @property
    def actions(self) -> int:
        return self._rewards.shape[2]

    @property
    def dim(self) -> int:
        return self.states * self.actions if self._features is None else self._features.shape[-1]

    @property
    def initial(self) -> np.ndarray:
        return self._initial

    @property
    def reward_noise(self) -> Noise:
        return self._reward_noise

    @property
    def stationary(self) -> bool:
        """Whether all steps have the same transitions, rewards, features and available actions."""
        return (
            self._transitions.stationary
            and len(self._rewards) == 1
            and (self._features is None or self._features.ndim == 3)
            and (self._available is None or len(self._available) == 1)
        )

    @property
    def rewards(self) -> np.ndarray:
        """Mean rewards, [H,S,A]. A forbidden action has 0."""
        return self._over_steps(self._rewards)

    @property
    def available(self) -> np.ndarray:
        """Which actions may be played, booleans [H,S,A]."""
        allowed = True if self._available is None else self._available
        return np.broadcast_to(allowed, (self.horizon, self.states, self.actions))

    @property
    def features(self) -> np.ndarray:
        """φ, [S,A,d], or [H,S,A,d] if steps differ. One-hot features are built when asked for."""
        if self._features is None:
            require_entries("the size of dense one-hot features", self.dim**2, _MAX_SHOWN)
            return np.eye(self.dim).reshape(self.states, self.actions, self.dim)
        return self._features

    @property
    def transition_factors(self) -> np.ndarray:
        """Ψ, [H,d,S]."""
        if self._linear is not None:
            return self._over_steps(self._linear[0])
        self._require_one_hot("transition_factors")
        assert isinstance(self._transitions, Successors)
        size = len(self._transitions.successors) * self.dim * self.states
        require_entries("the size of the dense transition table", size, _MAX_SHOWN)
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
        """Return r_h + P_h·V as [S,A], for values [S] of the next step; −inf where forbidden."""
        step = whole_number("step", step, 0, self.horizon - 1)
        values = as_vector(real_array("values", values), self.states)
        if values.shape != (self.states,):
            raise ValueError(f"values must have shape ({self.states},), not {values.shape}")
        return induction.backup(self._parts, step, values)

    @cached_property
    def optimal_q(self) -> np.ndarray:
        """Q*, [H,S,A]; −inf where forbidden."""
        return induction.optimal_q(self._parts)

    @cached_property
    def _reachable(self) -> np.ndarray:
        return induction.reachable(self._parts, self.initial)

    @cached_property
    def _one_hot(self) -> bool:
        return self._features is None or one_hot_order(self._features) is not None

    @cached_property
    def task(self) -> Task:
        """What an agent may know: the features, the sizes and the reward bounds."""
        return finite_task(self)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return finite_identity(self._parts, self.initial, self.reward_noise)

    def __repr__(self) -> str:
        sizes = f"states={self.states}, actions={self.actions}, dim={self.dim}"
        return self._source or f"LinearMDP({sizes}, horizon={self.horizon})"


def from_tables(
    transitions: Any,
    rewards: Any,
    *,
    horizon: int | None = None,
    initial: ArrayLike | None = None,
    features: ArrayLike | None = None,
    reward_noise: Noise = 0.0,
    layout: str = "state-first",
    available: ArrayLike | None = None,
) -> LinearMDP:
    """Build a model from tables. The other arguments are those of `LinearMDP`.

    Args:
        transitions: [S,A,S] or [H,S,A,S], dense or from scipy.sparse; or one sparse matrix
            [S·A, S] whose row s·A + a is that pair. A forbidden action's row may be empty.
        rewards: their means, as [S], [S,A] or [H,S,A]; or in the transitions' shape, where they
            depend on the next state. −inf forbids an action.
        features: what agents see, one-hot by default. The tables need not be linear in them.
        layout: "action-first" reads transitions as [A,S,S], or as A sparse matrices [S,S], as
            pymdptoolbox has them. When A = S, the shapes cannot reveal a wrong layout.
    """
    parts = read_tables(transitions, rewards, horizon, features, available, layout)
    return from_parts(parts, initial, reward_noise)


def from_parts(
    parts: Parts, initial: ArrayLike | None = None, reward_noise: Noise = 0.0
) -> LinearMDP:
    """Build a model from parts that are known to be right."""
    mdp = LinearMDP.__new__(LinearMDP)
    mdp._hold(parts, initial, reward_noise)
    return mdp
