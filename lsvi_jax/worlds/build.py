"""Turn a model into a world."""

import dataclasses
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from lsvi_jax.kernels.sampling import search_tree
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.switching import Switching
from lsvi_jax.models.transitions import Factors, Successors
from lsvi_jax.primitives.precision import unshared
from lsvi_jax.primitives.pytrees import signature
from lsvi_jax.worlds.finite import FactoredDynamics, FiniteWorld, TabularDynamics
from lsvi_jax.worlds.simulated import SimulatedWorld
from lsvi_jax.worlds.switching import SwitchingWorld

Model = LinearMDP | Switching | Simulator
World = FiniteWorld | SwitchingWorld | SimulatedWorld


def outline_of(model: Model) -> World:
    """Return the world in NumPy arrays, with the shapes of `world_of`'s but perhaps not its gaps.

    Those need the model solved, which can take longer than a refusal should.
    """
    if "_outline" not in vars(model):
        if isinstance(model, Simulator):
            world = SimulatedWorld(model.task, model._parameters, model._recipe.code)
        else:
            world = _switching(model) if isinstance(model, Switching) else _finite(model)
        vars(model)["_outline"] = unshared(jax.tree.map(lambda x: np.asarray(x, order="C"), world))
    return vars(model)["_outline"]


def world_of(model: Model) -> World:
    """Return the world, which is built once and kept with the model."""
    world = outline_of(model)
    if isinstance(model, LinearMDP) and "_solved" not in vars(model):
        assert isinstance(world, FiniteWorld)
        np.copyto(np.asarray(world.gaps), _gaps(model))
        vars(model)["_solved"] = True
    return world


def _gaps(mdp: LinearMDP) -> np.ndarray:
    q = mdp.optimal_q.swapaxes(1, 2)
    return np.where(np.isinf(q), 0, q.max(axis=1, keepdims=True) - q).astype(np.float32)


def _finite(mdp: LinearMDP) -> FiniteWorld:
    gaps = np.zeros((mdp.horizon, mdp.actions, mdp.states), np.float32)
    bernoulli, model = mdp.reward_noise == "bernoulli", mdp._transitions
    noise: Any = None if bernoulli or not mdp.reward_noise else np.float64(mdp.reward_noise)
    dynamics = _factored(model) if isinstance(model, Factors) else _tabular(model)
    tables: Any = mdp._rewards.swapaxes(1, 2), gaps
    starts: Any = mdp.initial.astype(np.float32), mdp.initial.cumsum()
    return FiniteWorld(mdp.task, dynamics, *tables, *starts, noise=noise, bernoulli=bernoulli)


def _factored(model: Factors) -> FactoredDynamics:
    factors: Any = model.factors
    # Rows too short to fill a float32 vector are quicker in float64.
    dtype = np.float32 if factors.shape[1] >= 16 else np.float64
    cdfs: Any = search_tree(factors.cumsum(axis=2))
    return FactoredDynamics(factors.swapaxes(1, 2).astype(dtype), factors.astype(np.float32), cdfs)


def _tabular(model: Successors) -> TabularDynamics:
    successors: Any = model.successors.transpose(0, 3, 2, 1)
    probabilities: Any = model.probabilities
    return TabularDynamics(
        None if model.branching is None else successors.astype(np.int32),
        probabilities.transpose(0, 3, 2, 1).astype(np.float32),
        probabilities.transpose(0, 2, 1, 3).cumsum(axis=-1),
    )


def _switching(model: Switching) -> SwitchingWorld:
    alike: dict[Any, list[FiniteWorld]] = defaultdict(list)
    places: dict[LinearMDP, tuple[int, int]] = {}  # a model that returns is stored once
    for mdp in dict.fromkeys(model.models):
        world = jax.tree.map(
            np.asarray, dataclasses.replace(_finite(mdp), task=None, gaps=_gaps(mdp))
        )
        members = alike[structure := signature(world)]
        places[mdp] = list(alike).index(structure), len(members)
        members.append(world)
    groups = [jax.tree.map(lambda *rows: np.stack(rows), *members) for members in alike.values()]
    indices: Any = (np.array(x, np.int32) for x in ([places[m] for m in model.models], model.at))
    return SwitchingWorld(model.task, groups, *indices)
