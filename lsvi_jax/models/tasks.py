"""What an agent is told about a model."""

from typing import Any

import numpy as np

from lsvi_jax.task import FeatureTable, Task


def finite_task(mdp: Any) -> Task:
    features = None if mdp._one_hot else FeatureTable.of(mdp._features)
    branching = mdp._transitions.branching if mdp._one_hot else None
    bounds: Any = np.maximum(1.0, [mdp._rewards.max(), np.abs(mdp._rewards).max()])
    sizes = mdp.horizon, mdp.actions, mdp.dim, mdp.states
    return Task(features, bounds[0], bounds[1], *sizes, branching)


def simulated_task(model: Any) -> Task:
    bounds: Any = np.maximum(1.0, [model.max_reward, abs(model.max_reward)])
    return Task(None, bounds[0], bounds[1], model.horizon, model.actions, model.dim, None)
