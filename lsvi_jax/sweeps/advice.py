"""Settings that would run, but not as the user hopes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lsvi_jax.agents.lsvi import Agent
from lsvi_jax.blocks.covariance import MAX_CONDITION
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.models.prepare import Model
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.sweeps.request import Request


def least_ridge(model: Model) -> float:
    """Return the least that is accurate. A simulator is judged by its sample episodes."""
    if isinstance(model, Simulator):
        return model._sampled.square / MAX_CONDITION
    if (table := model.task.features) is None:  # counts cannot cancel
        return 0.0
    return float(np.einsum("...d,...d", table.rows, table.rows).max()) / MAX_CONDITION


def require_accuracy(agent: Algorithm, grid: Mapping[str, Any], models: Sequence[Model]) -> None:
    """Refuse a ridge at which the runs would fail. Of traced values, only their NaN can tell."""
    if not isinstance(agent, Agent):  # another may weight its samples, or fit other features
        return
    for model in (x for x in models if not is_traced(x)):
        ridge = grid.get("ridge", getattr(agent.in_units(model.task), "ridge", None))
        if not is_traced(ridge) and 0 < np.min(ridge) < (least := least_ridge(model)) * 0.999999:
            raise ValueError(
                f"{type(agent).__name__} has ridge {np.min(ridge):.3g} and the features reach "
                f"‖φ‖ = {(least * MAX_CONDITION) ** 0.5:.3g}. Q is accurate only while "
                f"‖φ‖²/ridge is at most {MAX_CONDITION:g}: scale the features down, or use a "
                f"ridge of at least {least * 1.01:.3g}"
            )


def advise(request: Request) -> None:
    """Refuse a loss of accuracy, and warn of a discount that may be mistaken for γ."""
    config = request.config
    for label, agent in zip(config.agents, request.table.agents, strict=True):
        require_accuracy(agent, request.table.fields, request.models)
        discount = config.grid.get("discount", getattr(agent, "discount", None))
        # A stream's model never changes, so there a discount is most likely meant for the rewards.
        stream = config.steps_per_episode is not None and isinstance(agent, Agent)
        if stream and discount is not None and np.min(discount) < 1:
            warnings.warn(
                f"the discount of {f'agent {label!r}' if label else type(agent).__name__} makes it "
                "forget old data, and does not discount future rewards. For a plan with the factor "
                "γ, use LSCVIUCB(lookahead=1 / (1 - γ))",
                RuntimeWarning,
                stacklevel=4,
            )
