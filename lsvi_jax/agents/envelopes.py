"""The tightest of all the bounds on Q so far, which LSVI-UCB++ keeps from plan to plan."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from lsvi_jax.task import Task

Pair = tuple[Array, Array]  # an upper bound's and a lower bound's


def _bounds(weights: Pair, scales: Pair, phi: Any, width: Array) -> Pair:
    return phi.predict(weights[0]) + scales[0] * width, phi.predict(weights[1]) - scales[1] * width


def tightened(old: Pair, due: Array, weights: Pair, scales: Pair, phi: Any) -> Pair:
    """Return min(Q, φ·w + βu) and max(Q̌, φ·w̌ − β̄u) if that is `due`, and else Q and Q̌."""
    upper, lower = _bounds(weights, scales, phi, phi.width())
    return (
        jnp.where(due, jnp.minimum(old[0], upper), old[0]),
        jnp.where(due, jnp.maximum(old[1], lower), old[1]),
    )


class TableEnvelope(NamedTuple):
    """In a finite model the bounds are tables."""

    upper: Float[Array, "steps states actions"]
    lower: Float[Array, "steps states actions"]

    @classmethod
    def loose(cls, task: Task, cap: Array) -> Self:
        zero = jnp.zeros((task.horizon, task.states, task.actions), jnp.float32)
        return cls(zero + cap, zero)

    def at(self, h: Array, scales: Pair, phi: Any) -> Pair:
        return self.upper[h], self.lower[h]

    def add(self, task: Task, data: Any, due: Array, weights: Pair, scales: Pair) -> Self:
        def step(row: tuple[Array, Any, Pair]) -> Pair:
            h, old, weights = row
            return tightened(old, due, weights, scales, data.points(task, h))

        steps = jnp.arange(task.horizon, dtype=jnp.int32)
        return type(self)(*jax.lax.map(step, (steps, self, weights)))


class RecentEnvelope(NamedTuple):
    """A simulator's states cannot be listed, so the latest bounds are kept as functions."""

    cap: Float[Array, ""]
    used: Bool[Array, " memory"]
    weights: Float[Array, "memory 2 steps dim"]
    roots: Float[Array, "memory steps dim dim"]  # a width is ‖root·φ‖

    @classmethod
    def loose(cls, task: Task, cap: Array, memory: int) -> Self:
        weights = jnp.zeros((memory, 2, task.horizon, task.dim), jnp.float32)
        roots = jnp.zeros((memory, task.horizon, task.dim, task.dim), jnp.float32)
        return cls(cap, jnp.zeros(memory, bool), weights, roots)

    def at(self, h: Array, scales: Pair, phi: Any) -> Pair:
        def one(used: Array, weights: Any, root: Array) -> Pair:
            width = jnp.linalg.norm(jax.vmap(phi.predict)(root), axis=0)
            upper, lower = _bounds(weights, scales, phi, width)
            return jnp.where(used, upper, self.cap), jnp.where(used, lower, 0)

        upper, lower = jax.vmap(one)(self.used, self.weights[:, :, h], self.roots[:, h])
        return jnp.minimum(upper.min(axis=0), self.cap), jnp.maximum(lower.max(axis=0), 0)

    def add(self, task: Task, data: Any, due: Array, weights: Pair, scales: Pair) -> Self:
        def pushed(stack: Array, new: Any) -> Array:
            return jnp.where(
                due, jnp.concatenate([jnp.array([new], stack.dtype), stack[:-1]]), stack
            )

        return type(self)(self.cap, *map(pushed, self[1:], (True, weights, data.width_roots())))
