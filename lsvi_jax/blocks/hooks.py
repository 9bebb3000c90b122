"""An older way to write an `Agent`, which keeps working: overriding one of three hooks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.blocks.backward import backward_pass
from lsvi_jax.blocks.fit import Fit
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.points import Points
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.blocks.tables import Elementwise
from lsvi_jax.kernels.backup import capped
from lsvi_jax.task import Task

_HOOKS = {"_bonus_scales", "_draw_weights", "_random_share", "_has_bonus"}


class Hooks:
    """By default a hook gives what the built-in agent that was subclassed does."""

    def _bonus_scales(self: Any, task: Task, state: Regression, episode: Array) -> Array:
        """Return the multiplier of ‖φ‖ in the Σ⁻¹ norm, a scalar or [H]."""
        return self.bonus_scales(task, state)

    def _draw_weights(self: Any, weights: Array, noise: Callable[..., Array], key: Any) -> Array:
        """Return a stack of weights; Q takes their maximum. `noise(key)` draws from N(0, Σ⁻¹)."""
        return self.perturbed(weights, noise, key) if hasattr(self, "perturbed") else weights[None]

    def _random_share(self: Any) -> Array | None:
        """Return the chance of a uniformly random action, if there is one."""
        return self.random_share() if hasattr(self, "random_share") else None


def _nearest(agent: Hooks, names: set[str]) -> dict[str, Any]:
    """Return those of `names` that the first class to define any of them defines."""
    classes = (vars(base) for base in type(agent).__mro__ if base is not Hooks)
    return next(
        ({k: own[k] for k in names & own.keys()} for own in classes if names & own.keys()), {}
    )


def uses_hooks(agent: Hooks) -> bool:
    return "make_plan" not in _nearest(agent, {"make_plan", *_HOOKS})


def has_bonus(agent: Hooks) -> bool:
    found = _nearest(agent, {"_has_bonus", "_bonus_scales", "bonus_scales"})
    return found.get("_has_bonus", bool(found))


def hooked_plan(agent: Any, task: Task, data: Regression, key: PRNGKeyArray) -> Plan:
    caps, scales = agent.caps(task), None
    if has_bonus(agent):
        scales = jnp.broadcast_to(agent._bonus_scales(task, data, data.episodes), caps.shape)

    def fit(h: Array, next_values: Array) -> Fit:
        weights, noise = data.fit(h, next_values), functools.partial(data.draw, h)
        draws = agent._draw_weights(weights, noise, jax.random.fold_in(key, h))
        return Fit(weights, caps[h], None if scales is None else scales[h], draws)

    def q(h: Array, fit: Any, phi: Points) -> Array:
        best = functools.reduce(jnp.maximum, map(phi.predict, fit.draws))
        return capped(best if scales is None else best + fit.bonus_scale * phi.width(), fit.cap)

    return backward_pass(task, data, fit, Elementwise(q)).replace(epsilon=agent._random_share())
