"""What an algorithm decides before an episode."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from lsvi_jax.kernels.policy import (
    Greedy,
    GreedyPolicy,
    Policy,
    Soft,
    TablePolicy,
    as_mask,
    choose,
    greedy,
    masked,
)
from lsvi_jax.kernels.sampling import draw
from lsvi_jax.kernels.units import RELATIVE
from lsvi_jax.primitives.digest import Program
from lsvi_jax.primitives.indexing import check_index, take
from lsvi_jax.primitives.meshes import on_any_mesh
from lsvi_jax.primitives.precision import is_packed, narrowed, on_bits
from lsvi_jax.primitives.pytrees import Scalar, pytree, static
from lsvi_jax.task import Task, View

_NO_DERIVATIVE = "this plan has a derivative only if it is made with float64 on"


@pytree
class Closure:
    """A Python function as a pytree, so that a plan that holds one can be stored and pass a jit."""

    captured: list[Array]  # the arrays that it read from its surroundings
    program: Program = static()

    @classmethod
    def of(cls, function: Callable[..., PyTree], *examples: PyTree) -> Self:
        program, captured = Program.of(function, *examples)
        return cls([jnp.asarray(x) for x in captured], program)

    @on_any_mesh
    def __call__(self, *arguments: PyTree) -> PyTree:
        if is_packed(self.captured):  # by an agent that is called with float64 off
            return on_bits(_narrowly, no_derivative=_NO_DERIVATIVE)(self, *arguments)
        return self.program(self.captured, *arguments)


def _narrowly(closure: Closure, *arguments: PyTree) -> PyTree:
    return narrowed(closure(*arguments))


@pytree
class FittedQ:
    """A simulator's Q, and the policy if it is not greedy, at states not yet seen."""

    fits: PyTree
    roots: Float[Array, "steps dim block"]
    closure: Closure
    policy: Closure | None = None

    def __call__(self, step: Array, view: View, /) -> Float[Array, " actions"]:
        return self.closure(step, self.fits, self.roots, view.features)


@pytree
class Plan:
    """A policy for one episode. Make one with `from_q`, `from_probabilities` or `from_function`.

    `extra` is yours: any pytree that `update` should see.
    """

    extra: PyTree = None
    epsilon: Scalar | None = None  # the chance of a uniformly random action
    tolerance: Float[Array, ""] | None = None  # of a tie; None until the plan has met its task
    available: Array | None = None  # the task's, if there is an epsilon
    log_det: Float[Array, " steps"] | None = None  # of the regression behind `backward_pass`
    # Exactly one of these is set.
    tables: Greedy | None = None  # Q as [H,A,S] in float32, its maxima and its best actions
    chances: Float[Array, "steps actions states"] | None = None
    function: Closure | FittedQ | None = None  # (step, view) -> Q
    soft: Soft | None = None  # from `backward_pass` with a policy, stacked over the steps
    actions: int = static(default=0)
    masked: bool = static(default=False)  # whether a Q of −inf stands for a forbidden action

    @classmethod
    def from_q(
        cls,
        q: Float[ArrayLike, "steps states actions"],
        *,
        extra: PyTree = None,
        epsilon: Scalar | None = None,
    ) -> Self:
        """Act uniformly over the best available actions of a table.

        Args:
            q: the values, [H,S,A].
            extra: any pytree that `update` should see.
            epsilon: the chance of a uniformly random available action instead.
        """
        table = _by_action("q", q)
        tables = jax.vmap(greedy, (0, None))(table, jnp.float32(RELATIVE * len(table)))
        return cls(extra, epsilon, tables=tables, actions=table.shape[1])

    @classmethod
    def from_probabilities(
        cls, probabilities: Float[ArrayLike, "steps states actions"], *, extra: PyTree = None
    ) -> Self:
        """Draw actions from a table.

        Args:
            probabilities: [H,S,A]. Forbidden actions are left out, and each row is rescaled to 1.
            extra: any pytree that `update` should see.
        """
        chances = _by_action("probabilities", probabilities)
        return cls(extra, chances=chances, actions=chances.shape[1])

    @classmethod
    def from_function(
        cls,
        task: Task,
        q: Callable[[Array, View], Float[Array, " actions"]],
        *,
        extra: PyTree = None,
        epsilon: Scalar | None = None,
    ) -> Self:
        """Like `from_q`, for Q given as a function. This works on simulators too.

        Args:
            task: the problem, as the algorithm's methods get it.
            q: `q(step, view)` returns [A]. `view.features` is the state's [A,d], and
                `view.observation` what a simulator's `observe` returns or the state's index.
            extra: any pytree that `update` should see.
            epsilon: the chance of a uniformly random available action instead.
        """
        if task.states is None:
            shape = jax.ShapeDtypeStruct
            mask = shape((task.actions,), bool) if task.masked else None
            view = View._make(
                (shape((task.actions, task.dim), jnp.float32), mask, task.observation)
            )
            function = Closure.of(q, shape((), jnp.int32), view)
            return cls(extra, epsilon, function=function, actions=task.actions).settled(task)

        def table(h: Array) -> Array:
            mask = task.available_at(h) if task.masked else None
            index = jnp.arange(task.states or 0, dtype=jnp.int32)
            return jax.vmap(q, (None, 0))(h, View(task.features_at(h), mask, index))

        tables = jax.lax.map(table, jnp.arange(task.horizon, dtype=jnp.int32))
        return cls.from_q(tables, extra=extra, epsilon=epsilon).settled(task)

    def replace(self, **fields: PyTree) -> Self:
        """Return a copy with other values for the `fields` `extra` or `epsilon`."""
        return dataclasses.replace(self, **fields)

    @property
    def q_values(self) -> Float[Array, "steps states actions"]:
        """Q of a finite model: −inf for a forbidden action."""
        if (tables := self.tables or self.soft) is None:
            raise ValueError(
                "this plan has no table of Q: it is a simulator's, so use plan.q(step, features), "
                "or it was made from probabilities"
            )
        return jnp.swapaxes(tables.q, -1, -2)

    @property
    def values(self) -> PyTree:
        """V of a finite model, [H,S]. With a `policy=` and several tables, a tuple of them."""
        if (tables := self.tables or self.soft) is None:
            raise ValueError(
                "this plan has no table of V: it is a simulator's, so use plan.value(step, "
                "features), or it was made from probabilities"
            )
        return tables.values

    @property
    def probabilities(self) -> Float[Array, "steps states actions"]:
        """The policy in a finite model, with its ties and its epsilon. A row of NaN is invalid.

        `from_q` and `from_probabilities` do not know the forbidden actions until `settled`.
        """
        if self.function is not None:
            raise ValueError("a simulator's states cannot be listed, so its plan has no such table")
        if self.tables is not None:
            as_masks = jnp.vectorize(
                functools.partial(as_mask, actions=self.actions),
                signature="(s)->(a,s)" if self.tables.best.dtype != bool else "(a,s)->(a,s)",
            )
            weights = as_masks(self.tables.best).astype(float)
        else:
            weights = jnp.asarray(self.chances if self.soft is None else self.soft.chances, float)
        weights = jnp.where(weights < 0, jnp.nan, weights).mT
        chances = weights / weights.sum(axis=-1, keepdims=True)
        if self.epsilon is None:
            return chances
        available = None if self.available is None else self.available.mT
        if available is None and self.masked and self.chances is None:
            available = self.q_values > -jnp.inf
        return _dithered(chances, self.epsilon, available)

    def q(self, step: ArrayLike, state: ArrayLike | View) -> Float[Array, " actions"]:
        """Return Q at `step` for a `state`: its index or, in a simulator, its features [A,d]."""
        h = self._checked(step, state)
        if self.function is None:
            return take(self.q_values, h, cast(Array, state))
        view = _view(state)
        return masked(self.function(h, view).astype(jnp.float32), view.available)

    def value(self, step: ArrayLike, state: ArrayLike | View) -> PyTree:
        """Return V, as in `values`, at `step` for a `state` that is given as to `q`."""
        if self.function is None:
            h = self._checked(step, state)
            return jax.tree.map(lambda table: take(table, h, cast(Array, state)), self.values)
        soft = self._followed(step, state)
        return self.q(step, state).max() if soft is None else soft.values

    @property
    def _table(self) -> Float[Array, "steps actions states"] | None:
        """Q or else the probabilities, unless the plan is a function."""
        return self.chances if (tables := self.tables or self.soft) is None else tables.q

    def _checked(self, step: ArrayLike, state: ArrayLike | View) -> Array:
        """Return the step as an array, unless it or a state's index is seen to be out of range."""
        if (table := self._table) is not None:
            check_index("step", step, table.shape[-3])
            check_index("state", cast(Array, state), table.shape[-1])
        elif isinstance(self.function, FittedQ) and (fits := jax.tree.leaves(self.function.fits)):
            check_index("step", step, len(fits[0]))
        return jnp.asarray(step, jnp.int32)

    def _followed(self, step: ArrayLike, state: ArrayLike | View) -> Soft | None:
        """Return a simulator's policy in one state, unless it is greedy."""
        if not isinstance(fitted := self.function, FittedQ) or fitted.policy is None:
            return None
        h, view = self._checked(step, state), _view(state)
        if self.masked and view.available is None:
            view = view._replace(available=jnp.ones(self.actions, bool))
        return fitted.policy(h, fitted.fits, fitted.roots, view.features, view.available)

    def view(
        self,
        state: ArrayLike,
        available: ArrayLike | None = None,
        observation: ArrayLike | None = None,
    ) -> ArrayLike | View:
        """Return a state as `q` and `value` take it, with a simulator's mask and observation.

        Args:
            state: its index or, in a simulator, its features [A,d].
            available: its allowed actions, [A], in a simulator that has a mask.
            observation: its observation, in a simulator that has them.
        """
        if self.function is None:
            return state if isinstance(state, int | np.integer) else jnp.asarray(state)
        mask = None if available is None else jnp.asarray(available, bool)
        return View(jnp.asarray(state, jnp.float32), mask, cast(Array | None, observation))

    def settled(self, task: Task) -> Self:
        """Return the plan under the task's mask and its tolerance for ties."""
        plan = self.replace(available=None, masked=task.masked)
        if self.epsilon is not None:
            epsilon = jnp.asarray(self.epsilon, jnp.float32)
            plan = plan.replace(epsilon=epsilon, available=task.available)
        if self.tolerance is not None:
            return plan
        tolerance, mask = jnp.asarray(task.tolerance, jnp.float32), task.available
        if self.tables is not None:
            q = masked(self.tables.q, mask)
            plan = plan.replace(tables=jax.vmap(greedy, (0, None))(q, tolerance))
        if self.chances is not None:
            chances = jnp.where(self.chances < 0, jnp.nan, self.chances)
            chances = chances if mask is None else jnp.where(mask, chances, 0)
            plan = plan.replace(chances=chances / chances.sum(axis=1, keepdims=True))
        return plan.replace(tolerance=tolerance)

    @property
    def policy(self) -> Policy:
        """The object that plays and scores a settled plan. For a table, read `probabilities`."""
        if self.tables is not None:
            return GreedyPolicy(self.tables.best, self.epsilon, self.available, self.actions)
        if self.epsilon is not None:
            return TablePolicy(self.probabilities.mT.astype(jnp.float32))
        chances = self.chances if self.soft is None else self.soft.chances
        assert chances is not None
        return TablePolicy(chances)

    def act(self, step: ArrayLike, state: ArrayLike | View, u: Array) -> Int[Array, ""]:
        """Return the action in `state` at `step` for the uniform draw `u`; −1 if Q is NaN."""
        if self.function is None:
            return self.policy.act(self._checked(step, state), cast(Array, state), u)
        if (soft := self._followed(step, state)) is not None:
            chances = soft.chances.astype(u.dtype)
            if self.epsilon is not None:
                chances = _dithered(chances, self.epsilon, _view(state).available)
            return jnp.where(jnp.isfinite(chances).all(), draw(jnp.cumsum(chances), u), -1)
        assert self.tolerance is not None
        _, value, best = greedy(self.q(step, state), self.tolerance)
        action = choose(best, self.actions, u, self.epsilon, _view(state).available)
        return jnp.where(jnp.isfinite(value), action, -1)

    def is_finite(self) -> Array:
        """Say whether a table holds no NaN. A function shows its own only when it is called."""
        fine = self.policy.is_defined() if self.function is None else jnp.asarray(True)
        return fine if self.epsilon is None else fine & (self.epsilon >= 0) & (self.epsilon <= 1)


def _view(state: ArrayLike | View) -> View:
    return state if isinstance(state, View) else View(jnp.asarray(state, jnp.float32))


def _by_action(name: str, table: ArrayLike) -> Float[Array, "steps actions states"]:
    if jnp.ndim(table) != 3:
        raise ValueError(f"{name} must have shape [H,S,A], not {jnp.shape(table)}")
    return jnp.asarray(table, jnp.float32).swapaxes(1, 2)


def _dithered(
    chances: Float[Array, "... actions"], epsilon: Scalar, available: Array | None
) -> Array:
    """Mix in the uniform policy over the available actions."""
    allowed = jnp.ones_like(chances) if available is None else available.astype(chances.dtype)
    uniform = allowed / allowed.sum(axis=-1, keepdims=True)
    # A stack of plans has an epsilon for each.
    share = jnp.expand_dims(epsilon, range(jnp.ndim(epsilon), chances.ndim)).astype(chances.dtype)
    return chances + share * (uniform - chances)
