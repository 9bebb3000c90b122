"""Runs that each have their own hyperparameters, on the engine and the compilations of `sweep`."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from lsvi_jax.agents.base import Agent
from lsvi_jax.results.dataset import Collector
from lsvi_jax.results.pieces import Piece
from lsvi_jax.rollout import Run
from lsvi_jax.sweeps.request import Model, Request, make_request
from lsvi_jax.sweeps.schedule import make_groups, run_to_end
from lsvi_jax.sweeps.workers import Threads


@dataclasses.dataclass(frozen=True)
class _Batch(Request):
    values: Mapping[str, np.ndarray]
    seeds: np.ndarray

    def inputs(self, runs: np.ndarray, *, shared: bool, solved: bool = True) -> Run:
        plain = super().inputs(runs, shared=shared, solved=solved)
        plain.stream[:, 1] = self.seeds[runs]
        own = {name: values[runs] for name, values in self.values.items()}
        return plain._replace(agent=plain.agent.replace(**own))


def final_losses(
    models: list[Model],
    agent: Agent,
    values: Mapping[str, np.ndarray],
    seeds: np.ndarray,
    episodes: int,
) -> np.ndarray:
    """Return each run's regret or, where V* is unknown, minus its reward.

    Run i has the fields values[name][i] and seeds[i]. The models get equal stretches of the runs.
    """
    env = models if len(models) > 1 else models[0]
    plain = make_request(env, agent, episodes, len(seeds) // len(models), None, [episodes], ())
    batch = _Batch(plain.models, plain.agents, plain.config, None, values, seeds)
    workers, collector = Threads(batch), Collector(batch.solved())
    groups = make_groups(batch, workers, None, workers.machine.memory)
    pieces = [Piece(np.arange(len(seeds)))]
    run_to_end(batch, groups, pieces, workers, collector.accept, lambda episodes: None)
    arrays = collector.arrays
    return (arrays["regret"] if "regret" in arrays else -arrays["cumulative_reward"])[:, -1]
