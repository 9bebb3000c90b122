"""Environments given as functions, for states too many to list."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.backends.internals import eval_context
from lsvi_jax.checks import real_number, whole_number
from lsvi_jax.models.conformance import Traced, behaviour, check_episodes, check_functions
from lsvi_jax.models.recipes import Recipe
from lsvi_jax.models.sample import random_episodes
from lsvi_jax.models.tasks import simulated_task
from lsvi_jax.primitives.precision import float64_scope, is_traced
from lsvi_jax.task import Task

MAX_STEP_NUMBERS = 2**26  # what a run holds before any history: Σ, and an episode's features


# Compared by identity: the functions may be unhashable. `Recipe` finds those that do the same.
@dataclasses.dataclass(frozen=True, eq=False)
class Simulator:
    """An environment made of pure JAX functions over any pytree state.

    The functions run under the float64 setting in force when the Simulator was made.

    Args:
        reset: `reset(key) -> state`.
        step: `step(key, state, action, h) -> (state, reward, done)`.
        features: `features(state, h) -> [A,d]`, what an agent sees of a state.
        horizon: the most steps in an episode.
        max_reward: the largest mean reward of a step, which sets the default cap.
        optimal_value: V*, if known. Results then hold regret estimated from the rewards.
        available: `available(state, h) -> bool[A]`, the actions that may be played; by default all.
        observe: `observe(state, h) -> array`, a raw observation that an algorithm may keep.
    """

    reset: Callable[[PRNGKeyArray], Any]
    step: Callable[[PRNGKeyArray, Any, Array, Array], tuple[Any, Any, Any]]
    features: Callable[[Any, Array], Array]
    _: dataclasses.KW_ONLY
    horizon: int
    max_reward: float = 1.0
    optimal_value: float | None = None
    available: Callable[[Any, Array], Array] | None = None
    observe: Callable[[Any, Array], Array] | None = None
    _x64: bool = dataclasses.field(
        init=False, repr=False, default_factory=lambda: jax.enable_x64.value
    )

    def __post_init__(self) -> None:
        optional = [name for name in ("available", "observe") if getattr(self, name) is not None]
        for name in ("reset", "step", "features", *optional):
            if not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function, not {getattr(self, name)!r:.60}")
        settle = functools.partial(object.__setattr__, self)
        settle("horizon", whole_number("horizon", self.horizon))
        settle("max_reward", real_number("max_reward", self.max_reward))
        if self.optimal_value is not None and not is_traced(self.optimal_value):
            settle("optimal_value", real_number("optimal_value", self.optimal_value))

    @functools.cached_property
    def _parameters(self) -> dict[str, Any]:
        """What `_recipe` needs to make this simulator. `made_at` sets both for a grid's."""
        return {}

    @functools.cached_property
    def _recipe(self) -> Recipe:
        return Recipe(self._itself, {}, self._x64)

    def _itself(self) -> Self:
        return self

    def _refresh(self) -> None:
        """Trace the functions again, and forget what is known of them if a global changed them."""
        old = vars(self._recipe).get("code")
        if not self._parameters:
            del vars(self)["_recipe"]
        try:
            unchanged = self._recipe.code is old
        except Exception:
            vars(self).pop("_traced", None)
            _ = self._traced  # explains the fault
            raise
        for name in () if unchanged else ("_traced", "_behaviour", "task", "_outline"):
            vars(self).pop(name, None)

    @functools.cached_property
    def _traced(self) -> Traced:
        with eval_context(), float64_scope(), jax.enable_x64(self._x64):
            traced = check_functions(
                self.reset, self.step, self.features, self.available, self.observe
            )
        size = self.horizon * traced.dim * ((traced.action_dim or traced.dim) + traced.actions)
        if size > MAX_STEP_NUMBERS:
            raise ValueError(
                f"horizon × dim × (an action's features + actions) is {size:,}, above the limit of "
                f"{MAX_STEP_NUMBERS:,} for a simulator. Use fewer features or a shorter horizon"
            )
        return traced

    @functools.cached_property
    def _behaviour(self) -> dict[str, list[float]]:
        sample = random_episodes(self)
        check_episodes(sample, self.max_reward, self.optimal_value)
        return behaviour(sample)

    def check(self) -> None:
        """Play a few random episodes, and raise an error that explains any fault found.

        Sweeps do this first.
        """
        self._refresh()
        _ = self._behaviour

    @property
    def actions(self) -> int:
        return self._traced.actions

    @property
    def dim(self) -> int:
        return self._traced.dim

    @property
    def stationary(self) -> bool:
        """Whether `step`, `features` and `available` all ignore h, as `pooled=True` needs."""
        return self._traced.stationary

    @property
    def _observation(self) -> jax.ShapeDtypeStruct | None:
        return self._traced.observation

    @functools.cached_property
    def task(self) -> Task:
        """What an agent may know: the sizes and the reward bound."""
        return simulated_task(self)

    @property
    def _identity(self) -> dict[str, Any]:
        """Sizes, constants and sample behaviour, since functions cannot be compared."""
        settings = {"max_reward": self.max_reward, "optimal_value": self.optimal_value}
        code = {"actions": self.actions, "dim": self.dim, **self._traced.digests}
        return {"horizon": self.horizon, **settings, **code, "behaviour": self._behaviour}

    def __getstate__(self) -> dict[str, Any]:
        # A cluster's worker traces the functions itself, and makes its own world.
        dropped = ("_outline",) if self._parameters else ("_outline", "_recipe")
        return {name: value for name, value in vars(self).items() if name not in dropped}

    def __repr__(self) -> str:
        step = getattr(self.step, "__qualname__", type(self.step).__name__)
        return getattr(self, "_source", f"Simulator(step={step}, horizon={self.horizon})")
