"""Warnings about settings that will run, but not as the user hopes."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from lsvi_jax.agents.lsvi import Agent
from lsvi_jax.agents.lsvi_ucb import LSVIUCB
from lsvi_jax.features import FeatureMap
from lsvi_jax.models.sample import random_episodes
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.switching import Switching
from lsvi_jax.sweeps.request import Request

# The largest ‖φ‖²/ridge that the accuracy promise covers.
MAX_CONDITION = 1e8


def _largest_square(features: Any) -> float:
    return float(np.einsum("...d,...d", features, features, dtype=np.float64).max())


def _squared_norm(models: list[Any]) -> float:
    """Return the largest ‖φ‖². A simulator's is that of its sample episodes."""
    first = models[0]
    if not isinstance(first, Simulator):
        finite = [m.models[0] if isinstance(m, Switching) else m for m in models]
        return max(1.0 if m.task.tabular else _largest_square(m.features) for m in finite)
    # The first instance stands for the others, but not for other values of the parameters.
    return max(
        1.0 if isinstance(m.features, FeatureMap) else _largest_square(random_episodes(m).features)
        for m in models
        if m is first or m._parameters
    )


def inaccuracy(who: str, ridges: Any, models: list[Any]) -> str | None:
    """Return a warning if the least of `ridges` is outside the accuracy promise."""
    ridge = _least(ridges)
    if (
        ridge is None
        or not models
        or (square := _squared_norm(models)) / ridge <= MAX_CONDITION * (1 + 1e-6)
    ):
        return None
    return (
        f"{who} has ridge {ridge:.3g} and the features reach ‖φ‖ = {square**0.5:.3g}, so "
        f"‖φ‖²/ridge is {square / ridge:.3g}. The accuracy of Q is promised only up to "
        f"{MAX_CONDITION:g}. Use a ridge of at least {square / MAX_CONDITION:.3g}, or "
        "scale the features down"
    )


def _least(ridges: Any) -> float | None:
    """An agent of the user's need have no ridge, or may mean something else by the name."""
    ridges = np.asarray(ridges)
    return float(ridges.min()) if ridges.dtype.kind in "fi" and ridges.min() > 0 else None


def _advice(request: Request) -> Iterator[str]:
    grid, models = request.config.grid, request.models
    if not models:  # only an interaction's own code knows what its agent is told
        return
    reward = max(float(np.max(model.task.max_reward)) for model in models)
    for label, agent in zip(request.config.agents, request.table.agents, strict=True):
        who = f"agent {label!r}" if label else type(agent).__name__

        def values(name: str, agent: Any = agent) -> Any:
            return grid.get(name, getattr(agent, name, None))

        # A stream's model never changes, so there a discount is most likely meant for the rewards.
        stream = request.config.steps_per_episode is not None
        if stream and isinstance(agent, Agent) and (_least(values("discount")) or 1) < 1:
            yield (
                f"the discount of {who} makes it forget old data, and does not discount future "
                "rewards. For a plan with the factor γ, use LSCVIUCB(lookahead=1 / (1 - γ))"
            )
        if (ridge := _least(values("ridge"))) is None:
            continue
        if message := inaccuracy(who, ridge, models):
            yield message
        if isinstance(agent, LSVIUCB) and reward > 1:
            cap = models[0].task.horizon * reward
            cap = cap if values("cap") is None else min(cap, np.min(values("cap")))
            # A grid that reaches a large enough bonus is a search, and a bonus of 0 is meant.
            if 0 < (bonus := np.max(values("bonus_scale")) / ridge**0.5) < cap * (1 - 1e-6):
                yield (
                    f"the bonus of {who} is too small for rewards of up to {reward:.3g}: "
                    f"bonus_scale/√ridge is {bonus:.3g} and Q can reach {cap:.3g}, so an untried "
                    "action may never look best. Raise bonus_scale, or use "
                    "LSVIUCB.scaled_to(model)"
                )


def advise(request: Request, stacklevel: int = 3) -> None:
    """Warn of lost accuracy, too small a bonus, or a discount that may be mistaken for γ.

    By default the warning names the line that called the caller.
    """
    for message in _advice(request):
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
