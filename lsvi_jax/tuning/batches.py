"""Runs that each have their own hyperparameters, on the driver and the compilations of `sweep`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.models.recipes import Code
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.results.config import Config
from lsvi_jax.results.pieces import Piece
from lsvi_jax.rollout import Run
from lsvi_jax.sweeps.driver import Driver, Resources
from lsvi_jax.sweeps.request import Model, Request, models_of
from lsvi_jax.sweeps.schedule import Group, make_groups
from lsvi_jax.sweeps.workers import Workers
from lsvi_jax.tuning.estimator import Values
from lsvi_jax.tuning.problems import Instance, plain


class Runs(NamedTuple):
    """Every array has the runs on its first axis."""

    fields: Values  # those of the agent's that differ from run to run
    parameters: Values  # likewise, the problem's
    instances: Any
    streams: Any  # as in `Run`


@dataclasses.dataclass(frozen=True)
class Batch(Request):
    """A request whose runs are listed one by one. Its configuration gives only the sizes."""

    runs: Runs

    @classmethod
    def of(cls, models: list[Model], agent: Algorithm, runs: Runs, episodes: int) -> "Batch":
        config = Config(
            models=[{}] * len(models),
            model_names=[],
            optimal_values=None,
            exact_regret=not isinstance(models[0], Simulator),
            family=len(models) > 1,
            agents={"": {}},
            named_agents=False,
            grid={},
            seeds=-(-len(runs.streams) // len(models)),
            episodes=episodes,
            record_at=[episodes],
            keep=[],
            versions={},
        )
        return cls(models, [agent], config, None, runs)

    def model_of(self, runs: np.ndarray) -> np.ndarray:
        return self.runs.instances[runs]

    def first_run(self, agent: int, model: int) -> int:
        return int(np.argmax(self.runs.instances == model))

    def _own(self, runs: np.ndarray) -> tuple[Values, Any]:
        own = self.runs.fields, self.runs.streams
        return jax.tree.map(lambda x: np.asarray(x)[runs], own)

    def inputs(self, runs: np.ndarray, *, shared: bool, solved: bool = True) -> Run:
        run: Any = super().inputs(runs, shared=shared, solved=solved)
        if not self.runs.parameters:
            return run
        own = {
            k: np.asarray(x[runs[0] if shared else runs]) for k, x in self.runs.parameters.items()
        }
        world = run.world._with_parameters(own)
        return run._replace(world=world)


def batch_groups(batch: Any, workers: Workers, layout: str | None, budget: int) -> list[Group]:
    """Lay out a batch. Runs with parameters of their own share no world."""
    groups = make_groups(batch, workers, layout, budget)
    if not batch.runs.parameters:
        return groups
    return [Group(x.members, dataclasses.replace(x.tiling, shared=False)) for x in groups]


def optima(code: Code, parameters: Values) -> Any:
    """Return V* for a stack of a simulator's parameters. Needs float64 enabled."""
    return jax.vmap(lambda own: code.recipe.simulator(own).optimal_value)(parameters)


def final_losses(
    instances: Sequence[Instance],
    agent: Algorithm,
    runs: Runs,
    episodes: int,
    resources: Resources,
    count: Callable[[int], Any],
    *,
    saved: bool = False,
) -> np.ndarray:
    """Return each run's regret or, where V* is unknown, minus its reward.

    `count` is told of the episodes as they are played.
    """
    used, places = np.unique(runs.instances, return_inverse=True)
    models, simulated = (
        [instances[i].model for i in used],
        isinstance(instances[0].model, Simulator),
    )
    if runs.parameters and not simulated:
        models = models_of([_made(instances, runs, i) for i in range(len(places))])
        runs, places = runs._replace(parameters={}), np.arange(len(models))
    batch = Batch.of(models, agent, runs._replace(instances=places), episodes)
    losses = np.empty(len(places))

    def accept(piece: Piece) -> None:
        if piece.done == episodes:
            found = -piece.records["cumulative_reward"] if simulated else piece.records["regret"]
            losses[piece.runs] = found[:, -1]

    driver = Driver(batch, resources, saved=saved, lay_out=batch_groups)
    driver.run([Piece(np.arange(len(places)))], accept, count)
    for i, model in enumerate(models):
        if isinstance(model, Simulator):
            own, best = np.flatnonzero(places == i), model.optimal_value or 0.0
            if (code := model._recipe.code).optimum_varies:
                world: Any = batch.inputs(own, shared=False).world
                with float64_scope():
                    best = np.asarray(optima(code, world._parameters), np.float64)
            losses[own] += episodes * best
    return losses


def _made(instances: Sequence[Instance], runs: Runs, run: int) -> Any:
    make, values = (
        instances[runs.instances[run]].make,
        {k: x[run] for k, x in runs.parameters.items()},
    )
    assert make is not None
    try:
        return make(**plain(values))
    except ValueError as error:
        raise ValueError(
            f"env refuses perturbed values of its parameters: {error}. Use less smoothing or, in "
            "tune, give them bounds"
        ) from error
