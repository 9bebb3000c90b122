"""Whole runs inside the caller's traced code."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from lsvi_jax import rollout
from lsvi_jax.agents.protocol import Algorithm
from lsvi_jax.backends import layouts
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.precision import packed, unpacked
from lsvi_jax.primitives.pytrees import pytree, signature, static
from lsvi_jax.sweeps.footprint import capacity
from lsvi_jax.worlds.build import Model, world_of


@pytree
class Family:
    """Models as arguments of a compiled function, so that new ones need no new compilation."""

    groups: list[Any]  # (world, a simulator's V*), stacked over models of one structure
    places: Int[Array, "instances 2"]  # each model's group, and its row there
    episodes: Int[Array, ""]
    capacity: int = static()

    @classmethod
    def of(cls, models: Sequence[Model], agent: Algorithm, episodes: int) -> "Family":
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
        none: Any = None
        return cls(
            groups,
            places,
            length,
            capacity(rollout.Run(world_of(models[0]), agent, none), episodes),
        )


def final_regrets(
    family: Family,
    instances: Int[Array, " runs"],
    agents: Algorithm,
    streams: UInt32[Array, "runs 2"],
) -> Float[Array, " runs"]:
    """Return the regret of each of a stack of agents. Needs float64 enabled."""

    def play(run: rollout.Run, own: None, common: tuple[Array]) -> tuple[None, Array]:
        state = rollout.play_until(run, rollout.start(run, family.capacity), jnp.int32(0), *common)
        return None, -state.reward if run.world.task.states is None else state.regret

    platform, (groups, rows) = jax.default_backend(), family.places[instances].T
    regrets = jnp.zeros(len(streams), jnp.float64)
    for group, worlds in enumerate(unpacked(family.groups)):
        shared = len(jax.tree.leaves(worlds)[0]) == 1
        world, best = jax.tree.map(operator.itemgetter(0 if shared else rows), worlds)
        arguments = rollout.Run(world, agents, streams), None, (family.episodes,)
        layout = "serial" if platform == "cpu" else "wide"
        _, losses = layouts.build(
            lambda f, _, given=arguments: f(*given), play, layout, shared, platform
        )
        regrets += jnp.where(
            groups == group, losses if best is None else losses + best * family.episodes, 0
        )
    return regrets
