"""LSVI-UCB++ (He, Zhao, Zhou and Gu, 2023)."""

import math
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from lsvi_jax.blocks.backward import backward_pass
from lsvi_jax.blocks.by_hand import callable_by_hand
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import NON_NEGATIVE, POSITIVE, Algorithm, Default, traced
from lsvi_jax.blocks.regression import Points, Regression
from lsvi_jax.checks import whole_number
from lsvi_jax.primitives.pytrees import Scalar, static
from lsvi_jax.task import Task, Trajectory

Pair = tuple[Array, Array]  # an upper bound's and a lower bound's


class Fits(NamedTuple):
    reward: Array
    upper: Array  # ŵ, for V(s')
    lower: Array  # w̌, for V̌(s')
    square: Array  # w̃, for V(s')²

    def of_q(self) -> Pair:
        return jnp.float32(self.reward + self.upper), jnp.float32(self.reward + self.lower)


class State(NamedTuple):
    data: Regression  # with the weights 1/σ̄²
    bounds: "TableEnvelope | RecentEnvelope"  # Q and Q̌: the tightest of all the bounds so far
    log_det: Float[Array, " steps"]  # when they last changed

    def doubled(self) -> Array:
        return jnp.max(cast(Array, self.data.log_det) - self.log_det) >= math.log(2)


@callable_by_hand
class LSVIUCBPlusPlus(Algorithm):
    """LSVI-UCB that weights each sample by its inverse variance, with a Q that only falls.

    The paper's constants make every weight negligible in a run of any feasible length, so they are
    fields here. Its values are in brackets. The defaults follow the unit of reward.

    Args:
        bonus_scale: β. Since Q never rises again, too small a value does lasting harm.
        ridge: Σ starts at ridge·I (1/H²).
        lower_scale: β̄, for the lower bound Q̌; by default β.
        square_scale: β̃, for the fit of V²; by default H·β.
        error_scale: the multiplier of E, the variance estimate's own error (1).
        gap_scale: the multiplier in D, which grows with the gap between Q and Q̌ (d³H²).
        width_scale: σ̄ is at least this times the root of the width (2d³H²).
        variance_floor: is added to the variance (H).
        least_deviation: the least σ̄; by default the same number (H).
        memory: on a simulator, Q is the least of this many latest bounds (all).
    """

    bonus_scale: Scalar = traced(default=1.0, valid=NON_NEGATIVE)
    ridge: Scalar = traced(default=Default(1e-4), valid=POSITIVE)
    lower_scale: Scalar | None = traced(default=None, valid=NON_NEGATIVE, kw_only=True)
    square_scale: Scalar | None = traced(default=None, valid=NON_NEGATIVE, kw_only=True)
    error_scale: Scalar = traced(default=0.003, valid=NON_NEGATIVE, kw_only=True)
    gap_scale: Scalar = traced(default=Default(0.001), valid=NON_NEGATIVE, kw_only=True)
    width_scale: Scalar = traced(default=Default(0.1), valid=NON_NEGATIVE, kw_only=True)
    variance_floor: Scalar = traced(default=Default(0.03), valid=POSITIVE, kw_only=True)
    least_deviation: Scalar | None = traced(default=None, valid=POSITIVE, kw_only=True)
    memory: int = static(default=4, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "memory", whole_number("memory", self.memory, high=1024))

    def _units(self, task: Task) -> dict[str, Scalar]:
        unit = task.reward_unit  # the weights, and so Σ, are in 1/unit²
        units = {"gap_scale": unit, "width_scale": unit**0.5, "variance_floor": unit**2}
        return {**units, "ridge": task.rarity / unit**2}

    def in_units(self, task: Task) -> Self:
        new = super().in_units(task)
        if "variance_floor" in self._defaults and self.least_deviation is None:
            vars(new)["least_deviation"] = self.variance_floor * task.reward_unit
        return new

    def init(self, task: Task, *, episodes: int | None = None) -> State:
        data = Regression.empty(task, self.ridge, episodes=episodes, keep=["widths", "log_det"])
        cap = jnp.float32(task.horizon * task.reward_bound)
        if task.states is None:
            bounds = RecentEnvelope.loose(task, cap, self.memory)
        else:
            bounds = TableEnvelope.loose(task, cap)
        return State(data, bounds, jnp.zeros(task.horizon))

    def plan(self, task: Task, state: State, key: PRNGKeyArray) -> Plan:
        data, due, scales = state.data, state.doubled(), self._scales()

        def fit(h: Array, next_values: Pair) -> Fits:
            upper, lower = next_values
            later = data.fit(h, (upper, lower, upper**2), rewards=False)
            return Fits(data.fit(h, data.zero_values()), *later)

        def q(h: Array, fits: Fits, phi: Points) -> Pair:
            return _tightened(state.bounds.at(h, scales, phi), due, fits.of_q(), scales, phi)

        return backward_pass(task, data, fit, q, tables=2)

    def update(self, task: Task, state: State, trajectory: Trajectory, plan: Plan) -> State:
        data, due, fits = state.data, state.doubled(), plan.extra
        deviations = self._deviations(task, fits, data.along(task, trajectory))
        return State(
            data.add(task, trajectory, weights=1 / deviations**2),
            state.bounds.add(task, data, due, fits.of_q(), self._scales()),
            jnp.where(due, cast(Array, data.log_det), state.log_det),
        )

    def _scales(self) -> Pair:
        lower = self.bonus_scale if self.lower_scale is None else self.lower_scale
        return jnp.float32(self.bonus_scale), jnp.float32(lower)

    def _deviations(self, task: Task, fits: Fits, phi: Points) -> Float[Array, " steps"]:
        """Return σ̄ for the pairs played."""
        H, u, (beta, beta_bar) = task.horizon * task.reward_bound, phi.width(), self._scales()
        beta_tilde = H * beta if self.square_scale is None else self.square_scale
        mean, square = phi.predict(fits.upper), phi.predict(fits.square)
        v = jnp.clip(square, 0, H**2) - jnp.clip(mean, -H, H) ** 2
        E = jnp.minimum(beta_tilde * u, H**2) + jnp.minimum(2 * H * beta_bar * u, H**2)
        D = jnp.minimum(4 * (mean - phi.predict(fits.lower) + 2 * beta_bar * u), H)
        variance = jnp.maximum(v + self.error_scale * E + self.gap_scale * D, 0)
        least = self.variance_floor if self.least_deviation is None else self.least_deviation
        least = jnp.maximum(least, self.width_scale * jnp.sqrt(u))
        return jnp.maximum(jnp.sqrt(variance + self.variance_floor), least)


def _bounds(weights: Pair, scales: Pair, phi: Points, width: Array) -> Pair:
    return phi.predict(weights[0]) + scales[0] * width, phi.predict(weights[1]) - scales[1] * width


def _tightened(old: Pair, due: Array, weights: Pair, scales: Pair, phi: Points) -> Pair:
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

    def at(self, h: Array, scales: Pair, phi: Points) -> Pair:
        return self.upper[h], self.lower[h]

    def add(self, task: Task, data: Regression, due: Array, weights: Pair, scales: Pair) -> Self:
        def step(row: tuple[Array, Pair, Pair]) -> Pair:
            h, old, weights = row
            return _tightened(old, due, weights, scales, data.points(task, h))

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

    def at(self, h: Array, scales: Pair, phi: Points) -> Pair:
        def one(used: Array, weights: Array, root: Array) -> Pair:
            width = jnp.linalg.norm(jax.vmap(phi.predict)(root), axis=0)
            upper, lower = _bounds((weights[0], weights[1]), scales, phi, width)
            return jnp.where(used, upper, self.cap), jnp.where(used, lower, 0)

        upper, lower = jax.vmap(one)(self.used, self.weights[:, :, h], self.roots[:, h])
        return jnp.minimum(upper.min(axis=0), self.cap), jnp.maximum(lower.max(axis=0), 0)

    def add(self, task: Task, data: Regression, due: Array, weights: Pair, scales: Pair) -> Self:
        def pushed(stack: Array, new: ArrayLike | Pair) -> Array:
            moved = jnp.concatenate([jnp.array([new], stack.dtype), stack[:-1]])
            return jnp.where(due, moved, stack)

        return type(self)(self.cap, *map(pushed, self[1:], (True, weights, data.width_roots())))
