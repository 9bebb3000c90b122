"""Finite models: built from factors or from tables, checked once, then immutable."""

import concurrent.futures
import dataclasses
from collections.abc import Callable
from typing import Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpy.typing import ArrayLike

from lsvi_jax.checks import as_vector, whole_number
from lsvi_jax.kernels.policy import Policy
from lsvi_jax.models import loop, reading
from lsvi_jax.models.loop import Actor, LoopTables, finite_task
from lsvi_jax.models.parts import (
    MAX_TABLE,
    AnyArray,
    Parts,
    check_rewards,
    check_transitions,
    derived,
    read_only,
    require_entries,
)
from lsvi_jax.models.reading import Noise, Steps, Table, read_array
from lsvi_jax.primitives.precision import as_numpy, is_traced, unshared
from lsvi_jax.primitives.pytrees import in_blocks
from lsvi_jax.task import Task, Trajectory

T = TypeVar("T")
_MAX_SHOWN = 8 * MAX_TABLE  # entries of a dense array that is built only because it is asked for
_SMALL_TABLE = 2**20  # entries of a table that stays dense however many are zero


@jax.tree_util.register_pytree_with_keys_class
class LinearMDP:
    """A finite-horizon model with r_h(s,a) = φ(s,a)·θ_h and P_h(s'|s,a) = φ(s,a)·Ψ_h(s').

    It is a pytree, so it passes through `jit` and `vmap`, and models of equal shapes stack with
    `jax.tree.map`. Concrete arrays are checked. Traced ones cannot be, so an invalid model then
    gives NaN.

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

    _arrays: Parts  # the leaves
    _tables: LoopTables | None = None  # further leaves, once `prepared`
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
        given = features, transition_factors, reward_weights, horizon, available
        self._hold(reading.read_factors(*given), initial, reward_noise)

    def _hold(self, parts: Parts, initial: ArrayLike | None, reward_noise: Noise) -> None:
        parts = reading.completed(parts, initial, reward_noise)
        if is_traced(parts):
            self._arrays = parts
            return
        self._arrays = jax.tree.map(read_only, parts.on_host())
        settled = self._checked
        large = parts.probabilities is not None and parts.probabilities.size > _SMALL_TABLE
        if large and settled.successors is not None:
            lists = {"probabilities": settled.probabilities, "successors": settled.successors}
            self._arrays = self._arrays.replace(**lists)

    def tree_flatten_with_keys(self) -> tuple[list[PyTree], None]:
        names = "_arrays", "_tables"
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, children: PyTree) -> Self:
        mdp = object.__new__(cls)
        mdp._arrays, mdp._tables = children
        return mdp

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys_class(cls)

    def _leaves(self) -> Parts:
        """Return the arrays all in float64 NumPy or, if any is traced, all in JAX."""
        parts = self._arrays
        if self._tables is not None and (features := self._tables.task.features) is not None:
            parts = parts.replace(features=features.rows.swapaxes(-2, -3))
        if not is_traced(self):
            return parts.on_host()
        if parts.noise is not None and not is_traced(parts.noise) and not np.any(parts.noise):
            parts = parts.replace(noise=None)
        return parts.on_device()

    @derived
    def _parts(self) -> Parts:
        """The settled arrays. Concrete ones need not be valid, so that a gradient can be read."""
        return self._checked if is_traced(self) else self._leaves().settled()

    @derived
    def _checked(self) -> Parts:
        """The settled arrays of a valid model. If it is not, raise or, when traced, give NaN."""
        parts = self._leaves()
        if self._tables is not None or (parts.xp is jnp and parts.is_settled):
            return parts
        invalid = check_transitions(parts)
        settled = parts.settled() if parts.xp is jnp else self._parts
        invalid |= check_rewards(settled)
        return settled.poisoned(invalid) if parts.xp is jnp else settled

    @property
    def _stack(self) -> tuple[int, ...]:
        return self._arrays.stack

    @property
    def horizon(self) -> int:
        """H, the steps of an episode."""
        return self._arrays.horizon

    @property
    def states(self) -> int:
        """S, the number of states."""
        return self._arrays.states

    @property
    def actions(self) -> int:
        """A, the number of actions."""
        return self._arrays.actions

    @property
    def dim(self) -> int:
        """d, the number of features."""
        return self._arrays.dim if self._tables is None else self._tables.task.dim

    @property
    def initial(self) -> np.ndarray:
        """The distribution of the first state, [S]."""
        return cast(np.ndarray, self._parts.initial)

    @property
    def reward_noise(self) -> Noise:
        """The standard deviation of the noise on received rewards, or "bernoulli"."""
        parts = self._parts
        if parts.noise is None:
            return "bernoulli" if parts.bernoulli else 0.0
        return parts.noise if parts.stack or is_traced(parts) else float(parts.noise)

    @property
    def stationary(self) -> bool:
        """Whether all steps have the same transitions, rewards, features and available actions.

        In a traced model only the shapes can show this: no array may have an axis of H steps.
        """
        return self._parts.stationary

    @property
    def rewards(self) -> np.ndarray:
        """Mean rewards, [H,S,A]. A forbidden action has 0."""
        return self._over_steps(self._parts.rewards)

    @property
    def available(self) -> np.ndarray:
        """Which actions may be played, booleans [H,S,A]."""
        parts = self._parts
        shape = *parts.stack, self.horizon, self.states, self.actions
        return parts.xp.broadcast_to(True if parts.available is None else parts.available, shape)

    @property
    def features(self) -> np.ndarray:
        """φ, [S,A,d], or [H,S,A,d] if steps differ. One-hot features are built when asked for."""
        if (features := self._features) is not None:
            return features
        require_entries("the size of dense one-hot features", self.dim**2, _MAX_SHOWN)
        xp, stack = self._parts.xp, self._stack
        eye = xp.eye(self.dim).reshape(self.states, self.actions, -1)
        return xp.broadcast_to(eye, (*stack, *eye.shape)) if stack else eye

    @property
    def _features(self) -> np.ndarray | None:
        """`features`, or None if none were given."""
        phi = cast(np.ndarray | None, self._parts.features)
        return phi if phi is None or phi.shape[-4] > 1 else phi[..., 0, :, :, :]

    @property
    def transition_factors(self) -> np.ndarray:
        """Ψ, [H,d,S]."""
        parts = self._parts
        if parts.factors is not None and parts.hidden is None:
            return self._over_steps(parts.factors)
        self._require_one_hot("transition_factors")
        size = cast(AnyArray, parts.probabilities)[..., 0].size * self.states
        require_entries("the size of the dense transition table", size, _MAX_SHOWN)
        return self._over_steps(parts.table().reshape(*parts.stack, -1, self.dim, self.states))

    @property
    def reward_weights(self) -> np.ndarray:
        """θ, [H,d]."""
        parts = self._parts
        if parts.weights is not None and parts.hidden is None:
            return self._over_steps(parts.weights)
        self._require_one_hot("reward_weights")
        return self._over_steps(parts.rewards.reshape(*parts.stack, -1, self.dim))

    def _over_steps(self, array: AnyArray) -> np.ndarray:
        stack, xp = self._arrays.stack, jnp if is_traced(self) else np
        shape = *stack, self.horizon, *array.shape[len(stack) + 1 :]
        return as_numpy(xp.broadcast_to(array, shape))

    def _require_one_hot(self, name: str) -> None:
        if self._parts.features is not None:
            raise AttributeError(
                f"this model has no {name}: its moves and rewards need not be linear in the "
                "features that it was given"
            )

    def with_rewards(self, rewards: ArrayLike) -> "LinearMDP":
        """Return the same model with other mean rewards, [S,A] or [H,S,A].

        They need not be linear in the features. Those of forbidden actions are ignored.
        """
        require_single(self, "with_rewards")
        steps = Steps(self.horizon)
        table = read_array("rewards", rewards, infinite=True)
        table = steps.lead("rewards", table, {"S": self.states, "A": self.actions})
        steps.horizon()
        new = {"rewards": table, "weights": None, "normalised": np.array(False)}
        if not self._arrays.is_settled and (is_traced(self) or not is_traced(table)):
            mdp = _holding(self._arrays.replace(**new))
            _ = is_traced(mdp) or mdp._checked
            return mdp
        # The rest is checked and settled already.
        parts = self._checked.replace(**new)
        parts = parts.on_device() if is_traced(parts) else parts
        if parts.available is not None:
            parts = parts.replace(rewards=parts.xp.where(parts.available, parts.rewards, 0))
        invalid = check_rewards(parts)
        if is_traced(invalid):
            factor = jnp.where(invalid, jnp.nan, 1) + 0 * parts.initial[0]
            parts = parts.replace(rewards=parts.rewards * factor)
        if (old := self._tables) is None:
            return _holding(parts)
        tables = LoopTables.unsolved(parts, finite_task([parts], old.task.features), old.dynamics)
        tables = dataclasses.replace(tables, passing=is_traced(parts))
        return _holding(parts, tables.solved(parts, parts.optimal_q()))

    def with_features(self, features: ArrayLike) -> "LinearMDP":
        """Return the same process, which agents see through other features, [S,A,d] or [H,S,A,d].

        They may be traced, and have any d. Moves, rewards and regret stay those of this model.
        """
        require_single(self, "with_features")
        steps, table = Steps(self.horizon), read_array("features", features)
        width = max(1, table.shape[-1]) if table.ndim else 1
        table = steps.lead("features", table, {"S": self.states, "A": self.actions, "d": width})
        steps.horizon()
        old = self._arrays if is_traced(self) and self._tables is None else self._checked
        mdp = _holding(
            old.replace(
                features=table,
                hidden=None if old.factors is None else old.phi,
                one_hot=False,
                is_settled=old.is_settled and is_traced((old, table)),
            )
        )
        _ = is_traced(mdp) or mdp._checked
        return mdp

    def _for_a_stream(self) -> "LinearMDP":
        if self._tables is not None or self._arrays.unending:
            return self
        mdp = _holding(self._arrays.replace(unending=True))
        mdp._source = self._source
        return mdp

    def backup(self, step: int, values: ArrayLike) -> np.ndarray:
        """Return r_h + P_h·V as [S,A], for values [S] of the next step; −inf where forbidden."""
        step = whole_number("step", step, 0, self.horizon - 1)
        given = as_vector(read_array("values", values), self.states)
        if given.shape != (self.states,):
            raise ValueError(f"values must have shape ({self.states},), not {given.shape}")
        require_single(self, "backup")
        parts = self._checked.on_device() if is_traced(given) else self._checked
        return cast(np.ndarray, parts.backup(step, given))

    @derived
    def optimal_q(self) -> np.ndarray:
        """Q*, [H,S,A]; −inf where forbidden."""
        return cast(np.ndarray, self._checked.optimal_q())

    @derived
    def task(self) -> Task:
        """What an agent may know: the features, the sizes and the reward bounds."""
        return finite_task([self._checked]) if self._tables is None else self._tables.task

    @derived
    def _identity(self) -> dict[str, object]:
        return self._checked.identity()

    def _prepare_on_threads(self) -> None:
        """Work out what a sweep will ask of a concrete stack, which takes long."""
        if self._tables is not None or "_prepared" in vars(self):
            return

        def solve(parts: Parts) -> LoopTables:
            return LoopTables.unsolved(parts, finite_task([parts])).solved(parts, parts.optimal_q())

        parts = self._checked
        with concurrent.futures.ThreadPoolExecutor() as pool:
            identity, tables = pool.submit(parts.identity), in_blocks(solve, parts, pool)
        ready = self._with(parts, tables)
        vars(self).update(
            task=tables.task, _identity=identity.result(), _outline=ready, _prepared=ready
        )

    @derived
    def _outline(self) -> "LinearMDP":
        if self._tables is not None:
            return self
        parts = self._checked
        task = finite_task([parts]) if is_traced(self) else self.task
        return self._with(parts, LoopTables.unsolved(parts, task))

    @derived
    def _prepared(self) -> "LinearMDP":
        if self._tables is not None:
            return self
        outline = self._outline
        parts, q = outline._checked, (outline if is_traced(self) else self).optimal_q
        return self._with(parts, outline._loop.solved(parts, q))

    @property
    def _loop(self) -> LoopTables:
        """What a loop reads. Only a prepared model's are sure to be solved."""
        return self._outline._loop if self._tables is None else self._tables

    def _with(self, parts: Parts, tables: LoopTables) -> "LinearMDP":
        mdp = _holding(parts, tables)
        if parts.xp is np:  # a stack's rows are copied when they are picked
            order = "K" if parts.stack else "C"
            mdp = unshared(jax.tree.map(lambda x: np.asarray(x, order=order), mdp))
        mdp._source = self._source
        return mdp

    # What a loop asks of any model. It is quick if the model is `prepared`.

    def during(self, episode: Array, function: Callable[[Self], T]) -> T:
        """Apply `function` to the model in force in an episode."""
        return function(self)

    def play(
        self, act: Actor, key: PRNGKeyArray, start: Array | None = None
    ) -> tuple[Trajectory, tuple[Array, Array]]:
        """Play one episode. Return what the agent saw, and the true states and next states.

        This serves the library's loop. To play a policy yourself, use `lj.play`.

        Args:
            act: `act(step, state, u)` returns the action for a uniform draw u.
            key: decides the draws.
            start: the first state, in place of a drawn one.
        """
        return self._loop.play(act, key, start)

    def episode_regret(self, policy: Policy) -> Array:
        """Return V* − V^π for a plan's `policy`, in float32."""
        return loop.episode_regret(self._prepared._loop, policy)

    def __repr__(self) -> str:
        if not hasattr(self._arrays.initial, "shape"):  # JAX fills pytrees with placeholders too
            return f"LinearMDP(horizon={self.horizon})"
        sizes = f"states={self.states}, actions={self.actions}, dim={self.dim}"
        stack = "".join(f"{count} × " for count in self._arrays.stack)
        return self._source or f"{stack}LinearMDP({sizes}, horizon={self.horizon})"


def _holding(parts: Parts, tables: LoopTables | None = None) -> LinearMDP:
    if tables is not None and tables.task.features is not None:
        parts = parts.replace(features=None)  # the task has them
    return LinearMDP.tree_unflatten(None, (parts, tables))


def require_single(model: PyTree, name: str) -> None:
    if stack := model._stack:
        raise ValueError(
            f"{name} takes one model, not a stack of shape {stack}. Map it over the stack with "
            "jax.vmap, or pick one with jax.tree.map(lambda x: x[i], stack)"
        )


def from_tables(
    transitions: Table,
    rewards: Table,
    *,
    horizon: int | None = None,
    initial: ArrayLike | None = None,
    features: ArrayLike | None = None,
    reward_noise: Noise = 0.0,
    layout: str = "state-first",
    available: ArrayLike | None = None,
) -> LinearMDP:
    """Build a model from tables.

    Args:
        transitions: [S,A,S] or [H,S,A,S], dense or from scipy.sparse; or one sparse matrix
            [S·A, S] whose row s·A + a is that pair. A forbidden action's row may be empty.
        rewards: their means, as [S], [S,A] or [H,S,A]; or in the transitions' shape, where they
            depend on the next state. −inf forbids an action.
        horizon, initial, reward_noise, available: as in `LinearMDP`.
        features: what agents see, one-hot by default. The tables need not be linear in them.
        layout: "action-first" reads transitions as [A,S,S], or as A sparse matrices [S,S], as
            pymdptoolbox has them. When A = S, the shapes cannot reveal a wrong layout.
    """
    parts = reading.read_tables(transitions, rewards, horizon, features, available, layout)
    return from_parts(parts, initial, reward_noise)


def from_parts(
    parts: Parts, initial: ArrayLike | None = None, reward_noise: Noise = 0.0
) -> LinearMDP:
    """Build a model from arrays that have the shapes of `Parts` already, without a copy."""
    mdp = LinearMDP.__new__(LinearMDP)
    mdp._hold(parts, initial, reward_noise)
    return mdp
