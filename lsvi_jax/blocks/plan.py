"""What an algorithm decides before an episode."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from lsvi_jax.blocks.closures import Closure
from lsvi_jax.kernels.policy import Greedy, GreedyPolicy, Policy, TablePolicy, choose, greedy
from lsvi_jax.kernels.ties import RELATIVE
from lsvi_jax.primitives.indexing import take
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
    actions: int = static(default=0)

    @classmethod
    def from_q(
        cls, q: Float[ArrayLike, "steps states actions"], *, extra: Any = None, epsilon: Any = None
    ) -> Self:
        """Act uniformly over the best available actions or, with chance `epsilon`, over all."""
        table = _by_action("q", q)
        tables = jax.vmap(greedy, (0, None))(table, jnp.float32(RELATIVE * len(table)))
        return cls(extra, epsilon, tables=tables, actions=table.shape[1])

    @classmethod
    def from_probabilities(
        cls, probabilities: Float[ArrayLike, "steps states actions"], *, extra: Any = None
    ) -> Self:
        """Draw actions from a table. Forbidden ones are left out, and each row is rescaled to 1."""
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
        """Like `from_q`, for Q given as `q(step, view)`. This works on simulators too.

        `view.features` is the state's [A,d]. `view.observation` is what a simulator's `observe`
        returns or, in a finite model, the state's index.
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
        """Return a copy with another `extra` or `epsilon`."""
        return dataclasses.replace(self, **fields)

    @property
    def q_values(self) -> Float[Array, "steps states actions"]:
        """Q of a finite model: −inf for a forbidden action."""
        if self.tables is None:
            raise ValueError(
                "this plan has no table of Q: it is a simulator's, so use plan.q(step, features), "
                "or it was made from probabilities"
            )
        return jnp.swapaxes(self.tables.q, -1, -2)

    def q(self, step: ArrayLike, state: Any) -> Float[Array, " actions"]:
        """Return Q for a state's index or, in a simulator, its features [A,d]."""
        if self.function is None:
            return take(self.q_values, step, state)
        view = state if isinstance(state, View) else self.seen(state)
        q = self.function(jnp.asarray(step, jnp.int32), view).astype(jnp.float32)
        return q if view.available is None else jnp.where(view.available, q, -jnp.inf)

    def seen(self, state: Any, available: Any = None, observation: Any = None) -> Any:
        if self.function is None:
            return jnp.asarray(state)
        mask = None if available is None else jnp.asarray(available, bool)
        return View(jnp.asarray(state, jnp.float32), mask, observation)

    def settled(self, task: Task) -> Self:
        """Return the plan under the task's mask and its tolerance for ties."""
        plan = self.replace(available=None)
        if self.epsilon is not None:
            epsilon = jnp.asarray(self.epsilon, jnp.float32)
            plan = plan.replace(epsilon=epsilon, available=task.available)
        if self.tolerance is not None:
            return plan
        tolerance, mask = jnp.asarray(task.tolerance, jnp.float32), task.available
        if self.tables is not None:
            q = self.tables.q if mask is None else jnp.where(mask, self.tables.q, -jnp.inf)
            plan = plan.replace(tables=jax.vmap(greedy, (0, None))(q, tolerance))
        if self.chances is not None:
            chances = jnp.where(self.chances < 0, jnp.nan, self.chances)
            chances = chances if mask is None else jnp.where(mask, chances, 0)
            plan = plan.replace(chances=chances / chances.sum(axis=1, keepdims=True))
        return plan.replace(tolerance=tolerance)

    @property
    def policy(self) -> Policy:
        """The policy in a finite model."""
        if self.chances is not None:
            return TablePolicy(self.chances)
        assert self.tables is not None
        return GreedyPolicy(self.tables.best, self.epsilon, self.available, self.actions)

    def act(self, step: Array, state: Any, u: Array) -> Int[Array, ""]:
        """Return the action that the uniform draw `u` selects; −1 if a function's Q is NaN."""
        if self.function is None:
            return self.policy.act(step, state, u)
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
