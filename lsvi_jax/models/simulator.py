"""Environments given as functions, for states too many to list."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from lsvi_jax.backends.internals import eval_context, is_tracer
from lsvi_jax.checks import real_number, whole_number
from lsvi_jax.kernels.units import reward_units
from lsvi_jax.models.host import Origin, hosting
from lsvi_jax.models.loop import Actor, reward_scales
from lsvi_jax.models.parts import AnyArray, digest
from lsvi_jax.models.recipes import FUNCTIONS, Parameters, Recipe, opened
from lsvi_jax.models.sample import Findings, Sampler, Signature, check_functions, findings
from lsvi_jax.models.stepping import OVERPAID, Functions, episode, overpays
from lsvi_jax.primitives.digest import ClosedOverTracerError, edition, this_call
from lsvi_jax.primitives.precision import float64_scope, is_traced, namespace
from lsvi_jax.primitives.pytrees import Scalar, is_key
from lsvi_jax.task import Task, Trajectory

T = TypeVar("T")
_LEAVES = "_parameters", "task", "max_reward", "optimal_value"
_KNOWN = "_source", "_traced", "_sampled"  # what need not be found again once it is prepared
MAX_STEP_NUMBERS = 2**26  # what a run holds before any history: Σ, and an episode's features


# Compared by identity: the functions may be unhashable. `Recipe` finds those that do the same.
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Simulator(Functions):
    """An environment made of pure JAX functions over any pytree state.

    The functions run under the float64 setting in force when the Simulator was made. It is a
    pytree. Traced values that the functions close over become leaves, so `jax.vmap` makes a stack.

    Args:
        reset: `reset(key) -> state`.
        step: `step(key, state, action, h) -> (state, reward, done)`.
        features: `features(state, h) -> [A,d]`, what an agent sees of a state.
        horizon: the most steps in an episode.
        max_reward: the largest mean reward of a step, which sets the agents' defaults. A run
            that shows it to be too small fails.
        optimal_value: V*, if known. Results then hold regret estimated from the rewards.
        available: `available(state, h) -> bool[A]`, the actions that may be played; by default all.
        observe: `observe(state, h) -> array`, a raw observation that an algorithm may keep.
    """

    max_reward: float = 1.0
    optimal_value: Scalar | None = None

    _normalised = False  # whether its unit of reward is 1, whatever it pays
    _is_prepared = False  # then its leaves and `_recipe` say all there is to know

    def __post_init__(self) -> None:
        optional = [name for name in ("available", "observe") if getattr(self, name) is not None]
        for name in ("reset", "step", "features", *optional):
            if not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function, not {getattr(self, name)!r:.60}")
        settle = functools.partial(object.__setattr__, self)
        settle("horizon", whole_number("horizon", self.horizon))
        if self._host is not None and self._host.horizon != self.horizon:
            raise ValueError("for another horizon, call from_gymnasium again")
        settle("max_reward", real_number("max_reward", self.max_reward))
        if self.optimal_value is not None and not is_traced(self.optimal_value):
            settle("optimal_value", real_number("optimal_value", self.optimal_value))

    @functools.cached_property
    def _parameters(self) -> Parameters:
        """What `_recipe` needs to make this simulator. `_made_by` sets both."""
        return {}

    @functools.cached_property
    def _recipe(self) -> Recipe:
        return Recipe(self._itself, {}, self._x64)

    def _itself(self) -> Self:
        return self

    def _made_by(self, recipe: Recipe, parameters: Parameters) -> Self:
        """Return a copy that runs as `recipe`, which has just been traced, makes it."""
        model = copy.copy(self)
        vars(model).update(_original=self)  # which keeps the sample's result for later calls
        vars(model).update(_recipe=recipe, _parameters=parameters, _refreshed_in=this_call.get())
        return model

    def _refresh(self) -> None:
        """Trace the functions again, and forget what is known of them if a global changed them."""
        if (call := this_call.get()) and vars(self).get("_refreshed_in") is call:
            return
        old, recipe = vars(self._recipe).get("code"), dataclasses.replace(self._recipe)
        try:
            # No trace shows an edit to a Python environment, so each sweep samples it again.
            unchanged = recipe.code is old and not (call and self._host)
        except ClosedOverTracerError:
            raise
        except Exception:
            vars(self).pop("_traced", None)
            _ = self._traced  # explains the fault
            raise
        vars(self)["_recipe"] = recipe  # only now, since another thread may be here too
        for name in () if unchanged else ("_traced", "_sampled", "task"):
            vars(self).pop(name, None)
        vars(self)["_refreshed_in"] = call

    @property
    def _prepared(self) -> "Simulator":
        """Never kept: the functions are traced anew, since what they read may have changed."""
        if self._is_prepared and is_traced(self):
            return self
        try:
            self._refresh()
            traced = is_traced(self.optimal_value)
        except ClosedOverTracerError:
            traced = True
        recipe, parameters = self._recipe, self._parameters
        if traced:  # the caller's values that the functions close over become leaves
            recipe, values, _ = opened(recipe, is_tracer)
            parameters = parameters | values
        stated = self.max_reward, self.optimal_value
        numbers = [np.array(x) if isinstance(x, float) else x for x in stated]
        ready = self.tree_unflatten(recipe, (parameters, self.task, *numbers))
        vars(ready).update({k: x for k, x in vars(self).items() if k in _KNOWN})
        return ready

    def tree_flatten_with_keys(self) -> tuple[list[PyTree], Recipe]:
        ready = self if self._is_prepared else self._prepared
        return [(jax.tree_util.GetAttrKey(k), getattr(ready, k)) for k in _LEAVES], ready._recipe

    @classmethod
    def tree_unflatten(cls, recipe: Recipe, children: PyTree) -> Self:
        model = object.__new__(cls)
        fields, settings = vars(model), recipe.code.settings
        fields.update(zip(_LEAVES, children, strict=True), _recipe=recipe, _is_prepared=True)
        fields.update(horizon=settings["horizon"], _host=settings["_host"], _x64=recipe.x64)
        if (made := getattr(recipe.make, "__self__", None)) is not None and not recipe.like:
            fields.update({name: getattr(made, name) for name in FUNCTIONS})
            return model
        for name in FUNCTIONS:
            fields[name] = settings.get(
                name, functools.partial(recipe.call, name, model._parameters)
            )
        return model

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys_class(cls)

    @property
    def _stack(self) -> tuple[int, ...]:
        return np.shape(self.max_reward)

    @property
    def _first(self) -> "Simulator":
        """A stack's first instance, which stands for the others in the checks."""
        index = (0,) * len(self._stack)
        parameters, *numbers = jax.tree.map(
            lambda x: x[index], (self._parameters, self.max_reward, self.optimal_value)
        )
        first = self.tree_unflatten(self._recipe, (parameters, None, *numbers))
        del vars(first)["task"]
        return first

    def during(self, episode: Array, function: Callable[[Self], T]) -> T:
        """Apply `function` to the model in force in an episode."""
        return function(self)

    def play(
        self,
        act: Actor,
        key: PRNGKeyArray,
        start: PyTree = None,
        *,
        capped: bool = False,
        origin: Origin | None = None,
    ) -> tuple[Trajectory, tuple[PyTree, PyTree]]:
        """Play one episode. Return what the agent saw, and the true states and next states.

        This serves the library's loop. To play a policy yourself, use `lj.play`.

        Args:
            act: `act(step, state, u)` returns the action for a uniform draw u.
            key: decides the draws.
            start: the first state, in place of a drawn one.
            capped: whether the agent relies on `max_reward`. If the episode shows that to be too
                small, its rewards are `OVERPAID`.
            origin: which run and episode this is, for an environment in Python.
        """
        if self._host is not None and start is not None:
            raise ValueError("a Gymnasium environment begins where its reset does: leave out start")
        made = self._recipe.code.recipe.functions(self._parameters) if self._is_prepared else self
        stationary = self.task.stationary
        seen, states, over = episode(made, act, key, start, stationary=stationary, origin=origin)
        if capped:
            cap = self.horizon * jnp.maximum(self.task.reward_bound, self.max_reward)
            wrong = overpays(made, cap, seen, states[0], over, key)
            seen = seen._replace(rewards=jnp.where(wrong, OVERPAID, seen.rewards))
        if self._host is not None:
            states = states[0].last.observation, states[1].last.observation
        return seen, states

    @functools.cached_property
    def _traced(self) -> Signature:
        if self._stack:
            return self._first._traced
        with eval_context(), float64_scope(), jax.enable_x64(self._x64), edition(this_call.get()):
            traced = check_functions(self)
        block = 1 if traced.one_hot else traced.action_dim or traced.dim
        size = self.horizon * traced.dim * (block + traced.actions)
        if size > MAX_STEP_NUMBERS:
            raise ValueError(
                f"horizon × dim × (an action's features + actions) is {size:,}, above the limit of "
                f"{MAX_STEP_NUMBERS:,} for a simulator. Use fewer features or a shorter horizon"
            )
        return traced

    def _sampler(self) -> Sampler:
        return Sampler(self._recipe, self._parameters, self._traced.stationary)

    @functools.cached_property
    def _sampled(self) -> Findings:
        if self._stack:
            return self._first._sampled
        with hosting([self._host]):
            sample = self._sampler().episodes()
        found = findings(sample, self.optimal_value)
        vars(vars(self).get("_original", self))["_sampled"] = found
        return found

    def check(self) -> None:
        """Play a few random episodes, and raise an error that explains any fault found.

        Sweeps do this first.
        """
        self._refresh()
        _ = self._sampled

    @property
    def actions(self) -> int:
        """A, the number of actions."""
        return self.task.actions

    @property
    def dim(self) -> int:
        """d, the number of features."""
        return self.task.dim

    @property
    def stationary(self) -> bool:
        """Whether `step`, `features` and `available` all ignore h, as `pooled=True` needs."""
        return self.task.stationary

    @functools.cached_property
    def task(self) -> Task:
        """What an agent may know: the sizes, and the units of the rewards."""
        sizes = {k: x for k, x in self._traced._asdict().items() if k != "digests"}
        try:
            concrete = self._recipe.code and not is_traced(self._parameters)
        except ClosedOverTracerError:
            concrete = False
        met = self._sampled.rewards if concrete else self._sampler().rewards()
        units = reward_units(_with_costs(self.max_reward, met.ravel()), 0, self._normalised)
        return Task(
            *(None, None, None),
            **reward_scales(np.asarray(self.max_reward, float)[..., None], self.horizon, units),
            **sizes,
            horizon=self.horizon,
            states=None,
            masked=self.available is not None,
        )

    @property
    def _identity(self) -> dict[str, Any]:
        """Sizes, constants and sample behaviour, since functions cannot be compared."""
        settings = {"max_reward": self.max_reward, "optimal_value": self.optimal_value}
        if self._stack:
            leaves = jax.tree.leaves((self._parameters, settings))
            numbers = [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in leaves]
            stack = {"instances": math.prod(self._stack), "parameters": digest(*numbers)}
            return self._first._identity | stack
        settings = jax.tree.map(float, settings)
        code = {"actions": self.actions, "dim": self.dim, **self._traced.digests}
        code |= {} if self._host is None else {"environment": self._host.arguments}
        return {"horizon": self.horizon, **settings, **code, "behaviour": self._sampled.behaviour}

    def __repr__(self) -> str:
        step = getattr(self.step, "__qualname__", type(self.step).__name__)
        return getattr(self, "_source", f"Simulator(step={step}, horizon={self.horizon})")


def _with_costs(max_reward: float, met: AnyArray) -> AnyArray:
    """Return rewards that show a simulator's units: its largest, and what random moves have cost.

    Their gains say little, since the largest are the hardest to find.
    """
    xp, moves = namespace(met), (met == met).sum()
    only_costs = (2 * (met < -1.25).sum() > moves) & ~(met > 0).any()
    largest = xp.where(only_costs & (max_reward == 1), 0, max_reward)  # 1 is only the default
    costly = (4 * (met < 0).sum() > 3 * moves) | (largest <= 0)  # and not just noise around zero
    return xp.append(xp.where(costly, xp.minimum(met, 0), np.nan), largest)
