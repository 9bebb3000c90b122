"""Whole runs inside the caller's traced code."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from lsvi_jax import rollout
from lsvi_jax.agents.base import Agent
from lsvi_jax.kernels.bits import packed, unpacked
from lsvi_jax.kernels.compilation import single_kernel
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.sweeps.layout import signature
from lsvi_jax.sweeps.program import is_native, over_runs
from lsvi_jax.sweeps.request import Model
from lsvi_jax.task import pytree, static
from lsvi_jax.worlds.build import world_of
from lsvi_jax.worlds.finite import FiniteWorld


@pytree
class Family:
    """Models as arguments of a compiled function, so that new ones need no new compilation."""

    groups: list[Any]  # (world, a simulator's V*), stacked over models of one structure
    places: Int[Array, "instances 2"]  # each model's group, and its row there
    episodes: Int[Array, ""]
    capacity: int = static()

    @classmethod
    def of(cls, models: Sequence[Model], episodes: int) -> "Family":
        alike: dict[Any, list[Any]] = defaultdict(list)
        places: Any = np.empty((len(models), 2), np.int32)
        for i, model in enumerate(models):
            members = alike[structure := signature(world_of(model))]
            places[i] = list(alike).index(structure), len(members)
            best = np.float64(model.optimal_value) if isinstance(model, Simulator) else None
            members.append((world_of(model), best))
        groups = [
            packed(jax.tree.map(lambda *x: np.stack(x), *members)) for members in alike.values()
        ]
        length: Any = np.int32(episodes)
        return cls(groups, places, length, episodes if isinstance(models[0], Simulator) else 0)


def _play(episodes: Array, run: rollout.Run, state: rollout.RunState) -> Array:
    state = rollout.play_until(run, state, jnp.int32(0), episodes)
    return state.regret if isinstance(run.world, FiniteWorld) else -state.reward


def final_regrets(
    family: Family, instances: Int[Array, " runs"], agents: Agent, streams: UInt32[Array, "runs 2"]
) -> Float[Array, " runs"]:
    """Return the regret of each of a stack of agents. Needs float64 enabled."""
    kind = "serial" if jax.default_backend() == "cpu" else "wide"

    def one(group: int, run: rollout.Run, place: Array, episodes: Array) -> Array:
        mine = place[0] == group
        world, best = jax.tree.map(lambda x: x[0] if len(x) == 1 else x[place[1]], run.world)
        run = run._replace(world=world)
        if kind == "serial":
            episodes = jnp.where(mine, episodes, 0)
        play = single_kernel(_play) if is_native(world) else _play
        loss = play(episodes, run, rollout.start(run, family.capacity))
        return jnp.where(mine, loss if best is None else loss + best * episodes, 0)

    regrets = jnp.zeros(len(streams), jnp.float64)
    for group, worlds in enumerate(family.groups):
        runs = rollout.Run(unpacked(worlds), agents, streams)
        play = over_runs(functools.partial(one, group), kind, shared=True)
        regrets += play(runs, family.places[instances], family.episodes)
    return regrets
