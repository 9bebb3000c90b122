"""What an agent is told about a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lsvi_jax.kernels.ties import RELATIVE, reward_size
from lsvi_jax.models.transitions import Successors
from lsvi_jax.primitives.feature_table import FeatureTable
from lsvi_jax.task import Task

if TYPE_CHECKING:
    from lsvi_jax.models.finite import LinearMDP
    from lsvi_jax.models.simulator import Simulator


def _reward_scales(rewards: np.ndarray, horizon: int) -> dict[str, Any]:
    size = reward_size(rewards)
    scales = max(1.0, rewards.max()), size, RELATIVE * horizon * size
    return dict(zip(("max_reward", "reward_size", "tolerance"), np.array(scales), strict=True))


def _reachable_rewards(mdp: LinearMDP) -> np.ndarray:
    states = mdp._reachable[..., None]
    if len(mdp._rewards) == 1 and (mdp._available is None or len(mdp._available) == 1):
        states = states.any(axis=0, keepdims=True)
    met = states if mdp._available is None else states & mdp._available
    rewards, met = np.broadcast_arrays(mdp._rewards, met)
    return rewards[met]


def _branching(models: Sequence[LinearMDP]) -> int | None:
    """Return the most next states that one action can have in all, or None if that may be any."""
    lists = [model._transitions for model in dict.fromkeys(models)]
    counts = [one.branching if isinstance(one, Successors) else None for one in lists]
    if len(lists) == 1 or None in counts:
        return counts[0] if len(lists) == 1 else None
    tables = [one.successors for one in lists if isinstance(one, Successors)]
    steps = max(map(len, tables))
    stacked = [np.broadcast_to(table, (steps, *table.shape[1:])) for table in tables]
    changes = np.diff(np.sort(np.concatenate(stacked, axis=-1)), axis=-1) != 0
    return int(changes.sum(axis=-1).max()) + 1


def finite_task(*models: LinearMDP) -> Task:
    """Return the task of one model, or of several that take over from one another."""
    mdp = models[0]
    available: Any = None if mdp._available is None else mdp._available.swapaxes(1, 2).copy()
    return Task(
        None if mdp._one_hot or mdp._features is None else FeatureTable.of(mdp._features),
        available,
        **_reward_scales(np.concatenate(list(map(_reachable_rewards, models))), mdp.horizon),
        **{name: getattr(mdp, name) for name in ("horizon", "actions", "dim", "states")},
        stationary=all(model.stationary for model in models),
        masked=available is not None,
        branching=_branching(models) if mdp._one_hot else None,
    )


def simulated_task(model: Simulator) -> Task:
    return Task(
        None,
        None,
        **_reward_scales(np.array([model.max_reward]), model.horizon),
        **{name: getattr(model, name) for name in ("horizon", "actions", "dim", "stationary")},
        states=None,
        masked=model.available is not None,
        observation=model._observation,
        action_dim=model._traced.action_dim,
    )
