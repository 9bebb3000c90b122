"""Least-squares value iteration, and with a bonus LSVI-UCB (Jin, Yang, Wang and Jordan, 2020)."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from lsvi_jax.blocks.backward import backward_pass
from lsvi_jax.blocks.by_hand import callable_by_hand
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import (
    ABOVE_ONE,
    ANY,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Algorithm,
    Default,
    overrides,
    traced,
)
from lsvi_jax.blocks.regression import Elementwise, Points, Regression
from lsvi_jax.checks import probability_level, real_number, whole_number
from lsvi_jax.kernels.units import tolerance_under
from lsvi_jax.models.prepare import Model
from lsvi_jax.primitives.pytrees import Scalar, static
from lsvi_jax.task import Task, Trajectory

Noise = Callable[[PRNGKeyArray], Array]  # draws from N(0, Σ⁻¹)
_SLACK = 1e-9  # lets growth by exactly a factor count, however the logarithms round
_COLDEST = 1e-18  # a slope divides by the square of a temperature, in float32
_HOOKS = "_bonus_scales", "_draw_weights", "_random_share"


class Fit(NamedTuple):
    """What a plan holds for each step, in `plan.extra`."""

    weights: Array  # as fitted, before any perturbation
    cap: Array
    bonus_scale: Array | None = None
    draws: Array | None = None  # a stack of perturbed weights, of which Q takes the best


def value_iteration(
    task: Task,
    data: Regression,  # holds Σ_h = ridge·I + Σ_i φ_i φ_iᵀ
    caps: Float[Array, " steps"],
    bonus_scales: Float[Array, " steps"] | None,
    perturbed: Callable[[Array, Array], Array] | None,
    temperature: Scalar | None,
) -> Plan:
    """With a bonus and no perturbation, this is Algorithm 1 of Jin et al. (2020)."""

    def fit(h: Array, next_values: Array) -> Fit:
        # w_h = Σ_h⁻¹ Σ_i φ_i (r_i + V_{h+1}(s'_i))
        weights = data.fit(h, next_values)
        draws = None if perturbed is None else perturbed(h, weights)
        return Fit(weights, caps[h], None if bonus_scales is None else bonus_scales[h], draws)

    def q(h: Array, fit: Fit, phi: Points) -> Array:
        # Q_h = min(cap, φ·w_h + β·‖φ‖ in the Σ_h⁻¹ norm)
        candidates = [fit.weights] if fit.draws is None else fit.draws
        value = functools.reduce(jnp.maximum, map(phi.predict, candidates))
        if fit.bonus_scale is not None:
            value += phi.width() * fit.bonus_scale
        return jnp.minimum(fit.cap, value)

    def softmax(h: Array, q: Array) -> Array:
        # Below the rounding of Q, a temperature would blow that rounding up to an overflow.
        least = lax.stop_gradient(1e-7 * abs(q.max(axis=-1, keepdims=True)) + _COLDEST)
        return jax.nn.softmax(q / jnp.maximum(jnp.asarray(temperature, q.dtype), least))

    # V_h = max_a Q_h or, with a temperature, Σ_a π·Q_h, from h = H − 1 down to 0.
    policy = None if temperature is None else softmax
    return backward_pass(task, data, fit, Elementwise(q), policy=policy)


@callable_by_hand
class Agent(Algorithm):
    """Least-squares value iteration, whose state is a `Regression`.

    A subclass adds a `ridge` field, and says how it explores by overriding any of three hooks:
    `_bonus_scales`, `_draw_weights` and `_random_share`.

    Args:
        cap: the upper limit of Q; by default H times the largest mean reward.
        tight_cap: shrink the cap with the steps that remain, to cap·(H − h)/H.
        pooled: fit every step on the data of all steps. Needs a stationary problem.
        temperature: act by π = softmax(Q / temperature), and back up V = Σ_a π·Q. It is in units
            of reward. By default the policy is greedy, and then a run has no derivative.
        replan_every: plan only before every n-th episode.
        replan_growth: plan only when the episodes played reach a power of this factor.
        replan_determinant: plan again only when some det Σ_h has grown by this factor.
        discount: forget, by multiplying the weight of all earlier data by this in each episode.
            Rewards are not discounted; for that, see `LSCVIUCB`.
        restart_every: forget everything after every n-th episode.
    """

    cap: Scalar | None = traced(default=None, valid=ANY, kw_only=True)
    tight_cap: bool = static(default=False, kw_only=True)
    pooled: bool = static(default=False, kw_only=True)
    replan_every: int = static(default=1, kw_only=True)
    replan_growth: float | None = static(default=None, kw_only=True)
    replan_determinant: Scalar | None = traced(default=None, valid=ABOVE_ONE, kw_only=True)
    discount: Scalar | None = traced(default=None, valid=FRACTION, kw_only=True)
    restart_every: int | None = static(default=None, kw_only=True)
    temperature: Scalar | None = traced(default=None, valid=POSITIVE, kw_only=True)

    keep: ClassVar[tuple[str, ...]] = ()  # as for `Regression.empty`

    def _bonus_scales(self, task: Task, state: Regression, episode: Array) -> Scalar:
        """Return the multiplier of ‖φ‖ in the Σ⁻¹ norm, a scalar or [H], after `episode` ones."""
        return jnp.zeros(())

    def _draw_weights(self, weights: Array, noise: Noise, key: PRNGKeyArray) -> Array:
        """Return a stack of weights; Q takes their maximum. `noise(key)` draws from N(0, Σ⁻¹)."""
        return weights[None]

    def _random_share(self) -> Scalar | None:
        """Return the chance of a uniformly random action, if there is one."""
        return None

    def init(self, task: Task, *, episodes: int | None = None) -> Regression:
        """Return the state before any data.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            episodes: the most that will be played. Only a simulator needs it.
        """
        return self._empty(task, episodes)

    def plan(self, task: Task, state: Regression, key: PRNGKeyArray) -> Plan:
        """Return the plan made from all the data. In your own loop, you decide when to plan.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            state: what `init` or the last `update` returned.
            key: for an agent that draws its weights.
        """
        data, caps, scales = state.factorised(), self.caps(task), None
        if self._has_bonus:
            scales = jnp.broadcast_to(self._bonus_scales(task, data, data.episodes), caps.shape)
        if self.cap is not None:
            tolerance = tolerance_under(self.cap, task.horizon, task.reward_size)
            task = dataclasses.replace(task, tolerance=tolerance)

        def perturbed(h: Array, weights: Array) -> Array:
            noise = functools.partial(data.draw, h)
            return self._draw_weights(weights, noise, jax.random.fold_in(key, h))

        draws = perturbed if overrides(self, "_draw_weights", Agent) else None
        plan = value_iteration(task, data, caps, scales, draws, self.temperature)
        return plan.replace(epsilon=self._random_share()).settled(task)

    def update(
        self, task: Task, state: Regression, trajectory: Trajectory, plan: Plan | None = None
    ) -> Regression:
        """Return `state` after one more `trajectory` of `task`. `plan` is not read."""
        data = state.add(task, trajectory)
        if self.restart_every is None:
            return data
        empty = self._empty(task, self.restart_every)
        # A short run stores less history than a whole period's.
        empty = jax.tree.map(lambda x, like: x[tuple(map(slice, like.shape))], empty, data)
        return lax.cond(data.episodes < self.restart_every, lambda: data, lambda: empty)

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # Under one of these names a method looks like an override.
        meant = {hook.lstrip("_"): hook for hook in _HOOKS}
        for name, right in (meant | {"perturbed": "_draw_weights", "make_plan": "plan"}).items():
            if inspect.isfunction(vars(cls).get(name)) and right not in vars(cls):
                raise TypeError(f"{cls.__name__}.{name} would never be called. Override `{right}`")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("tight_cap", "pooled"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        vars(self)["replan_every"] = whole_number("replan_every", self.replan_every)
        if self.restart_every is not None:
            vars(self)["restart_every"] = whole_number("restart_every", self.restart_every)
        if self.replan_growth is not None:
            growth = vars(self)["replan_growth"] = real_number("replan_growth", self.replan_growth)
            if growth <= 1:
                raise ValueError(f"replan_growth must be above 1, not {growth:g}")
        if sum(self._schedules) > 1:
            raise ValueError("choose one of replan_every, replan_growth and replan_determinant")
        if self.discount is not None and self.replan_determinant is not None:
            raise ValueError(
                "with a discount det Σ stops growing, so replan_determinant would stop planning. "
                "Use replan_every"
            )

    def check(self, task: Task) -> None:
        super().check(task)
        if not hasattr(self, "ridge"):
            raise TypeError(f"{type(self).__name__} is an Agent, so it needs a field `ridge`")
        if self.pooled and not task.stationary:
            raise ValueError("pooled=True needs a model that is the same at every step")

    def caps(self, task: Task) -> Float[Array, " steps"]:
        """Return the upper limit of Q at each step of `task`."""
        cap = task.horizon * task.reward_bound if self.cap is None else self.cap
        remaining = jnp.arange(task.horizon, 0, -1, dtype=jnp.float64) / task.horizon
        return jnp.broadcast_to(cap * remaining if self.tight_cap else cap, (task.horizon,))

    def plan_is_due(self, task: Task, state: Regression, plan: Plan) -> ArrayLike:
        episode = state.episodes
        if self.replan_determinant is not None:
            growth = jnp.max(cast(Array, state.log_det) - cast(Array, plan.log_det))
            return (episode == 0) | (growth + _SLACK >= jnp.log(self.replan_determinant))
        if self.replan_growth is not None:
            k = jnp.maximum(jnp.stack([episode - 1, episode]), 1).astype(jnp.float64)
            powers = jnp.floor(jnp.log(k) / math.log(self.replan_growth) + _SLACK)
            return (episode <= 1) | (powers[1] > powers[0])
        return episode % self.replan_every == 0

    @property
    def keeps_plans(self) -> bool:
        return any(self._schedules) or overrides(self, "plan_is_due", Agent)

    @property
    def _has_bonus(self) -> bool:
        return overrides(self, "_bonus_scales", Agent)

    @property
    def _schedules(self) -> tuple[bool, ...]:
        growth, determinant = self.replan_growth, self.replan_determinant
        return self.replan_every > 1, growth is not None, determinant is not None

    def _empty(self, task: Task, episodes: int | None) -> Regression:
        keep = {*self.keep, *["widths"] * self._has_bonus}
        keep |= {"log_det"} if self.replan_determinant is not None else set()
        return Regression.empty(
            task,
            self.ridge,  # pyright: ignore[reportAttributeAccessIssue]
            episodes=episodes and min(episodes, self.restart_every or episodes),
            discount=self.discount,
            pooled=self.pooled,
            keep=keep,
            weighted=False,
            plan_every=math.inf if any(self._schedules[1:]) else self.replan_every,
        )


class LSVIUCB(Agent):
    """Least-squares value iteration with an optimistic bonus.

    Args:
        bonus_scale: the multiplier of ‖φ‖ in the Σ⁻¹ norm; by default 0.3 units of reward.
        ridge: Σ starts at ridge·I. An untried action looks best only if bonus_scale/√ridge is
            about the cap.
        step_scales: a further multiplier of the bonus for each step, [H].
        bonus_growth: the factor by which the bonus's multiplier changes with every tenfold of the
            episode number: episode k = 1, 2, … has bonus_scale · bonus_growth^log10(k).
        cap, tight_cap, pooled, temperature: as in `Agent`.
        replan_every, replan_growth, replan_determinant: when to plan, as in `Agent`.
        discount, restart_every: ways to forget old data, as in `Agent`. Rewards are not discounted.
    """

    bonus_scale: Scalar = traced(default=Default(0.3), valid=NON_NEGATIVE)
    ridge: Scalar = traced(default=Default(1e-4), valid=POSITIVE)
    step_scales: Sequence[float] | ArrayLike | None = traced(
        default=None, valid=NON_NEGATIVE, per_step=True, kw_only=True
    )
    bonus_growth: Scalar | None = traced(default=None, valid=POSITIVE, kw_only=True)

    def _units(self, task: Task) -> dict[str, Scalar]:
        return self._with_ridge(task, bonus_scale=task.reward_unit)

    def _bonus_scales(self, task: Task, state: Regression, episode: Array) -> Array:
        scale, steps = self.bonus_scale, self.step_scales
        if self.bonus_growth is not None:
            scale = scale * self.bonus_growth ** jnp.log10(jnp.asarray(episode, jnp.float64) + 1)
        return scale * jnp.asarray(jnp.ones(task.horizon) if steps is None else steps)

    @classmethod
    def theoretical(
        cls, *, dim: int, horizon: int, episodes: int, delta: float = 0.05, constant: float = 1.0
    ) -> Self:
        """Return the paper's setting: ridge 1 and bonus_scale = c·d·H·√log(2dKH/δ).

        Args:
            dim, horizon, episodes: d, H and K.
            delta: δ, the chance allowed for the paper's bound to fail.
            constant: c, which the paper leaves open. At 1, Q stays at its cap for a very long time.
        """
        size = whole_number("dim", dim) * whole_number("horizon", horizon)
        events = 2 * size * whole_number("episodes", episodes) / probability_level("delta", delta)
        scale = real_number("constant", constant, low=0) * size * math.sqrt(math.log(events))
        return cls(bonus_scale=scale, ridge=1.0)

    @classmethod
    def scaled_to(cls, model: Model, **options: PyTree) -> Self:
        """Return the agent with its defaults written out as numbers in a model's units of reward.

        Args:
            model: the problem.
            options: any other fields.
        """
        options.setdefault("cap", model.horizon * model.task.reward_bound)
        return cls(**options).in_units(model.task).replace()
