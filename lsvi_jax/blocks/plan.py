"""What an algorithm decides before an episode."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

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
from lsvi_jax.primitives.precision import in_float64, is_packed, narrowed, unpacked
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.task import Task, View


class QFunction(Protocol):
    def __call__(self, step: Array, view: View, /) -> Float[Array, " actions"]: ...


@pytree
class Plan:
    """A policy for one episode. Make one with `from_q`, `from_probabilities` or `from_function`.

    `extra` is yours: any pytree that `update` should see.
    """

    extra: Any = None
    epsilon: Float[Array, ""] | None = None  # the chance of a uniformly random action
    tolerance: Float[Array, ""] | None = None  # of a tie; None until the plan has met its task
    available: Array | None = None  # the task's, if there is an epsilon
    log_det: Float[Array, " steps"] | None = None  # of the regression behind `backward_pass`
    # Exactly one of these is set.
    tables: Greedy | None = None  # Q as [H,A,S] in float32, its maxima and its best actions
    chances: Float[Array, "steps actions states"] | None = None
    function: QFunction | None = None
    soft: Soft | None = None  # from `backward_pass` with a policy, stacked over the steps
    actions: int = static(default=0)
    masked: bool = static(default=False)  # whether a Q of −inf stands for a forbidden action

    @classmethod
    def from_q(
        cls, q: Float[ArrayLike, "steps states actions"], *, extra: Any = None, epsilon: Any = None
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
        cls, probabilities: Float[ArrayLike, "steps states actions"], *, extra: Any = None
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
        extra: Any = None,
        epsilon: Any = None,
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
            view: Any = shape((task.actions, task.dim), jnp.float32), mask, task.observation
            function = Closure.of(q, shape((), jnp.int32), View(*view))
            return cls(extra, epsilon, function=function, actions=task.actions).settled(task)

        def table(h: Array) -> Array:
            mask: Any = task.available_at(h) if task.masked else None
            index = jnp.arange(task.states or 0, dtype=jnp.int32)
            return jax.vmap(q, (None, 0))(h, View(task.features_at(h), mask, index))

        tables = jax.lax.map(table, jnp.arange(task.horizon, dtype=jnp.int32))
        return cls.from_q(tables, extra=extra, epsilon=epsilon).settled(task)

    def replace(self, **fields: Any) -> Self:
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
    def values(self) -> Any:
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

    def q(self, step: ArrayLike, state: Any) -> Float[Array, " actions"]:
        """Return Q at `step` for a `state`: its index or, in a simulator, its features [A,d]."""
        if self.function is None:
            return take(self.q_values, self._checked(step, state), state)
        view = state if isinstance(state, View) else self.view(state)
        q = self.function(self._checked(step, state), view).astype(jnp.float32)
        return masked(q, view.available)

    def value(self, step: ArrayLike, state: Any) -> Any:
        """Return V, as in `values`, at `step` for a `state` that is given as to `q`."""
        if self.function is None:
            h = self._checked(step, state)
            return jax.tree.map(lambda table: take(table, h, state), self.values)
        soft = self._followed(step, state)
        return self.q(step, state).max() if soft is None else soft.values

    def _checked(self, step: ArrayLike, state: Any) -> Array:
        """Return the step as an array, unless it or a state's index is seen to be out of range."""
        if self.function is None:
            table: Any = self.chances if (tables := self.tables or self.soft) is None else tables.q
            check_index("step", step, table.shape[-3])
            check_index("state", state, table.shape[-1])
        elif fits := jax.tree.leaves(getattr(self.function, "fits", None)):
            check_index("step", step, len(fits[0]))
        return jnp.asarray(step, jnp.int32)

    def _followed(self, step: ArrayLike, state: Any) -> Soft | None:
        """Return a simulator's policy in one state, unless it is greedy."""
        function: Any = self.function
        if getattr(function, "policy", None) is None:
            return None
        view = state if isinstance(state, View) else self.view(state)
        if self.masked and view.available is None:
            view = view._replace(available=jnp.ones(self.actions, bool))
        return function.followed(self._checked(step, state), view)

    def view(self, state: Any, available: Any = None, observation: Any = None) -> Any:
        """Return a state as `q` and `value` take it, with a simulator's mask and observation.

        Args:
            state: its index or, in a simulator, its features [A,d].
            available: its allowed actions, [A], in a simulator that has a mask.
            observation: its observation, in a simulator that has them.
        """
        if self.function is None:
            return state if isinstance(state, int | np.integer) else jnp.asarray(state)
        mask = None if available is None else jnp.asarray(available, bool)
        return View(jnp.asarray(state, jnp.float32), mask, observation)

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

    def act(self, step: ArrayLike, state: Any, u: Array) -> Int[Array, ""]:
        """Return the action in `state` at `step` for the uniform draw `u`; −1 if Q is NaN."""
        if self.function is None:
            return self.policy.act(self._checked(step, state), state, u)
        if (soft := self._followed(step, state)) is not None:
            chances = soft.chances.astype(u.dtype)
            if self.epsilon is not None:
                chances = _dithered(chances, self.epsilon, state.available)
            return jnp.where(jnp.isfinite(chances).all(), draw(jnp.cumsum(chances), u), -1)
        assert self.tolerance is not None
        _, value, best = greedy(self.q(step, state), self.tolerance)
        action = choose(best, self.actions, u, self.epsilon, state.available)
        return jnp.where(jnp.isfinite(value), action, -1)

    def is_finite(self) -> Array:
        """Say whether a table holds no NaN. A function shows its own only when it is called."""
        fine = self.policy.is_defined() if self.function is None else jnp.asarray(True)
        return fine if self.epsilon is None else fine & (self.epsilon >= 0) & (self.epsilon <= 1)


def _by_action(name: str, table: ArrayLike) -> Float[Array, "steps actions states"]:
    if jnp.ndim(table) != 3:
        raise ValueError(f"{name} must have shape [H,S,A], not {jnp.shape(table)}")
    return jnp.asarray(table, jnp.float32).swapaxes(1, 2)


def _dithered(chances: Float[Array, "... actions"], epsilon: Any, available: Array | None) -> Array:
    """Mix in the uniform policy over the available actions."""
    allowed = jnp.ones_like(chances) if available is None else available.astype(chances.dtype)
    uniform = allowed / allowed.sum(axis=-1, keepdims=True)
    # A stack of plans has an epsilon for each.
    share = jnp.expand_dims(epsilon, range(jnp.ndim(epsilon), chances.ndim)).astype(chances.dtype)
    return chances + share * (uniform - chances)


@pytree
class Closure:
    """A Python function as a pytree, so that a plan that holds one can be stored and pass a jit."""

    captured: list[Array]  # the arrays that it read from its surroundings
    program: Program = static()

    @classmethod
    def of(cls, function: Callable[..., Any], *examples: Any) -> Self:
        program, captured = Program.of(function, *examples)
        return cls([jnp.asarray(x) for x in captured], program)

    @on_any_mesh
    def __call__(self, *arguments: Any) -> Any:
        if is_packed(self.captured):  # by an agent that is called with float64 off
            return _call_in_float64(self, *arguments)
        return self.program(self.captured, *arguments)


@jax.jit
@in_float64
def _call_in_float64(closure: Closure, *arguments: Any) -> Any:
    return narrowed(unpacked(closure)(*arguments))
