"""The driver's input: a table with one row for each run. A grid is one way to make it."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.runs.footprint import Footprint, footprint
from lsvi_jax.runs.interaction import Observer, Run
from lsvi_jax.runs.loop import in_units
from lsvi_jax.sweeps.problems import Problems


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunTable:
    """The runs are the cells of an array of `shape`, numbered in its order.

    A column has as many leading axes, and each is of length 1 where the column does not vary. So a
    grid of 10⁸ runs takes no room, and a plain list of runs is the case of one axis.
    """

    shape: tuple[int, ...]
    agent: np.ndarray  # a place in `agents`
    problem: np.ndarray  # a place in `problems`
    instance: np.ndarray  # this and the seed are the run's random stream
    seed: np.ndarray | None  # None: the position along the last axis
    fields: dict[str, np.ndarray]  # values that replace the agent's own

    agents: list[Algorithm]  # with NumPy leaves
    problems: Problems
    episodes: int
    record_at: np.ndarray | None  # None: every episode
    keep: frozenset[str] = frozenset()
    observer: Observer | None = None

    def __len__(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def recorded(self) -> np.ndarray:
        return np.arange(1, self.episodes + 1) if self.record_at is None else self.record_at

    @property
    def records(self) -> int:
        return self.episodes if self.record_at is None else len(self.record_at)

    def read(self, column: np.ndarray, runs: np.ndarray) -> np.ndarray:
        whole = np.broadcast_to(column, self.shape + column.shape[len(self.shape) :])
        return whole[np.unravel_index(runs, self.shape)]

    def counts(self) -> np.ndarray:
        """Return how many runs each agent has on each problem."""
        shape, pairs = (len(self.agents), len(self.problems)), self._pairs
        found = np.bincount(pairs.ravel(), minlength=math.prod(shape))
        return found.reshape(shape) * (len(self) // pairs.size)

    def pairs(self, runs: np.ndarray) -> np.ndarray:
        """Return each run's place in the flattened `counts`."""
        return self.read(self._pairs, runs)

    @functools.cached_property
    def _pairs(self) -> np.ndarray:
        return self.agent * len(self.problems) + self.problem

    def inputs(self, runs: np.ndarray, *, shared: bool) -> Run:
        """Return the inputs of runs of one agent, stacked on a first axis.

        With `shared` they are all of one problem, which is not stacked.
        """
        places = self.read(self.problem, runs)
        env = self.problems.one(places[0]) if shared else self.problems.stack(places)
        agent = self.agents[self.read(self.agent, runs[:1])[0]]
        agent = jax.tree.map(lambda x: np.broadcast_to(x, (len(runs), *x.shape)), agent)
        # Not through `replace`: a user's own checks expect one run's values.
        vars(agent).update({name: self.read(x, runs) for name, x in self.fields.items()})
        seeds = runs % self.shape[-1] if self.seed is None else self.read(self.seed, runs)
        stream: Any = np.stack([self.read(self.instance, runs), seeds], axis=1).astype(np.uint32)
        return in_units(Run(env, agent, stream, self.observer))

    def outline(self, agent: int, problem: int) -> Run:
        """Return what has the shapes of one run's inputs."""
        one = jax.tree.map(np.asarray, self.agents[agent])
        vars(one).update({k: x[(0,) * len(self.shape) + (...,)] for k, x in self.fields.items()})
        stream: Any = np.zeros(2, np.uint32)
        run = in_units(Run(self.problems.one(problem, solved=False), one, stream, self.observer))
        return run._replace(agent=jax.tree.map(np.asarray, run.agent))

    def footprint(self, agent: int, problem: int, episodes: int | None = None) -> Footprint:
        run = self.outline(agent, problem)
        return footprint(run, self.keep - {"state"}, episodes or self.episodes)
