"""Turn a model into a world."""

from typing import Any

import jax
import numpy as np

from lsvi_jax.kernels.compilation import unshared
from lsvi_jax.kernels.products import UNROLL
from lsvi_jax.kernels.sampling import search_tree
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.transitions import Factors
from lsvi_jax.worlds.finite import FactoredDynamics, FiniteWorld, TabularDynamics
from lsvi_jax.worlds.simulated import SimulatedWorld


def _dynamics(self: Any) -> Any:
    if isinstance(self, Factors):
        by_state: Any = self.factors.transpose(0, 2, 1)
        dtype = np.float32 if by_state.shape[2] >= 16 else np.float64
        large = 3 < self.features.shape[1] <= UNROLL and self.features.size >= 4096
        forward: Any = self.factors.astype(np.float32) if large else None
        cdfs: Any = search_tree(self.factors.cumsum(axis=2))
        return FactoredDynamics(by_state.astype(dtype), forward, cdfs)
    successors: Any = self.successors.transpose(0, 3, 2, 1)
    return TabularDynamics(
        None if self.branching is None else successors.astype(np.int32),
        self.probabilities.transpose(0, 3, 2, 1).astype(np.float32),
        self.probabilities.transpose(0, 2, 1, 3).cumsum(axis=-1),
    )


def _build(self: Any) -> Any:
    if isinstance(self, Simulator):
        return SimulatedWorld(self.task, self)
    q: Any = self.optimal_q.swapaxes(1, 2)
    noise: Any = np.float64(self.reward_noise) if self.reward_noise else None
    gaps = (q.max(axis=1, keepdims=True) - q).astype(np.float32)
    starts = self.initial.astype(np.float32), self.initial.cumsum()
    dynamics, rewards = _dynamics(self._transitions), self._rewards.swapaxes(1, 2)
    world = FiniteWorld(self.task, dynamics, rewards, gaps, *starts, noise)
    return unshared(jax.tree.map(lambda array: np.asarray(array, order="C"), world))


def world_of(model: Any) -> Any:
    if "_world" not in vars(model):
        vars(model)["_world"] = _build(model)
    return vars(model)["_world"]
