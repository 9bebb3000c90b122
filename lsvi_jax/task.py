"""What passes between an environment and an agent. The true model is not part of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.precision import unshared
from lsvi_jax.primitives.products import FeatureTable
from lsvi_jax.primitives.pytrees import pytree, static

_Rows = ArrayLike | Sequence[ArrayLike] | None
_EXTRAS = ("next_available", "observations", "next_observations")  # of a `Trajectory`


@pytree
class Task:
    """All that an agent is told about a problem. A model has one as its `task`.

    Attributes:
        horizon, actions, dim: the numbers of steps, actions and features.
        states: the number of states, or None for a simulator.
        stationary: whether the problem is the same at every step.
        max_reward: the largest mean reward, or 1 if that is more.
        reward_unit: the size of a reward, of which the agents' defaults are multiples.
        reward_bound: the default cap of Q for each step: the largest mean reward, but at least the
            unit if that is 1 or comes from costs or noise.
    """

    features: FeatureTable | None  # None for one-hot features and for simulators
    available: Bool[Array, "steps actions states"] | None  # None if all are, and for simulators
    # One-hot only, if an action has few next states: the order in which a `Regression` counts
    # them. It lets runs share their indices, and is no knowledge: an unseen state's count is 0.
    slots: Int[Array, "steps slots actions states"] | None
    # These count only the rewards that some policy can reach.
    max_reward: Float[Array, ""]
    reward_unit: Float[Array, ""]
    reward_bound: Float[Array, ""]
    # 1 or, if the largest reward is far above the unit, (unit/largest)². A default ridge shrinks
    # by it, so that the bonus of an untried action still reaches the largest value.
    rarity: Float[Array, ""]
    reward_size: Float[Array, ""]  # the unit of a tie, as `kernels.units.reward_size` gives it
    tolerance: Float[Array, ""]  # actions this close to the best Q tie with it
    horizon: int = static()
    actions: int = static()
    dim: int = static()
    states: int | None = static()
    stationary: bool = static()
    masked: bool = static()  # whether some action is forbidden somewhere
    observation: jax.ShapeDtypeStruct | None = static(default=None)  # a simulator's, if it has one
    # A simulator's only: the length of ψ, if its features are known to be φ(s,a) = e_a ⊗ ψ(s).
    action_dim: int | None = static(default=None)
    one_hot: bool = static(default=False)  # and whether that ψ is known to be a unit vector

    @property
    def tabular(self) -> bool:
        """Whether the model is finite and its features are one-hot."""
        return self.states is not None and self.features is None

    def features_at(self, step: ArrayLike) -> Float[Array, "states actions dim"]:
        """Return a finite model's φ at `step`. One-hot features are built, so avoid large ones."""
        states = self._require_states("features_at")
        if self.features is None:
            return jnp.eye(self.dim, dtype=float).reshape(states, self.actions, self.dim)
        return take(unshared(self.features.rows), step).swapaxes(0, 1)

    def available_at(self, step: ArrayLike) -> Bool[Array, "states actions"]:
        """Return which actions a finite model allows at `step`."""
        shape = self._require_states("available_at"), self.actions
        return jnp.ones(shape, bool) if self.available is None else take(self.available, step).T

    def _require_states(self, name: str) -> int:
        if self.states is None:
            raise ValueError(
                f"a simulator's states cannot be listed, so it has no task.{name}. Plan with "
                "Regression and backward_pass, or return Plan.from_function"
            )
        return self.states


class View(NamedTuple):
    """What an agent sees of one state."""

    features: Float[Array, "actions dim"]
    available: Bool[Array, " actions"] | None = None  # None if all are
    observation: Array | None = None  # from a simulator's `observe`; in a finite model, the index


class _Steps(NamedTuple):
    states: Int[Array, " steps"] | Float[Array, "steps actions dim"]
    actions: Int[Array, " steps"]
    rewards: Float[Array, " steps"]
    next_states: Int[Array, " steps"] | Float[Array, "steps actions dim"]


@jax.tree_util.register_pytree_with_keys_class
class Trajectory(_Steps):
    """One episode: `states`, `actions`, `rewards` and `next_states`, each with H rows.

    From a simulator, a state is seen as its features, [A,d], which are zero once the episode has
    ended. A simulator that has a mask or observations also fills `extras`, the attributes
    `next_available`, `observations` and `next_observations`.
    """

    next_available: Bool[Array, "steps actions"] | None = None
    observations: Array | None = None
    next_observations: Array | None = None

    def __new__(
        cls, states: _Rows, actions: _Rows, rewards: _Rows, next_states: _Rows, **extras: _Rows
    ) -> Self:
        for name in extras.keys() - _EXTRAS:
            raise TypeError(f"a Trajectory has no {name!r}; it may add {', '.join(_EXTRAS)}")
        self = cls._make((states, actions, rewards, next_states))
        vars(self).update(extras)
        return self

    def replace(self, **changes: _Rows) -> Self:
        """Return a copy with `changes`, such as costs in the place of the `rewards`."""
        return self._replace(**changes)

    def _replace(self, /, **changes: Any) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        return type(self)(**self._asdict() | vars(self) | changes)

    def tree_flatten_with_keys(self) -> tuple[list[Any], None]:
        names = (*self._fields, *_EXTRAS)
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Self:
        return cls(**dict(zip((*cls._fields, *_EXTRAS), children, strict=True)))
