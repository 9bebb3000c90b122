"""A batch of runs inside the caller's jit or vmap, laid out as the driver would lay it out.

The driver cannot be called from there: JAX code inside a callback can deadlock. On a CPU the runs
share one core. Cutting them into independent loops does not help, as XLA runs those in turn.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from lsvi_jax import rollout
from lsvi_jax.backends import layouts, plain
from lsvi_jax.blocks.fields import map_reals
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.models.prepare import Model, prepared
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.precision import packed, unpacked
from lsvi_jax.primitives.pytrees import pytree, signature, static
from lsvi_jax.sweeps.driver import Resources
from lsvi_jax.sweeps.footprint import capacity
from lsvi_jax.sweeps.states import Named, named, restored
from lsvi_jax.sweeps.tiling import EAGER
from lsvi_jax.sweeps.workers import Threads
from lsvi_jax.tuning.batches import Batch, Runs, batch_groups, optima


class Cut(NamedTuple):
    layout: str
    platform: str
    tile: int  # runs side by side
    capacity: int


@pytree
class Family:
    """Models as arguments of a compiled function, so that new ones need no new compilation."""

    groups: list[Any]  # (world, a simulator's V*), stacked over models of one structure
    places: Int[Array, "instances 2"]  # each model's group, and its row there
    episodes: Int[Array, ""]
    cut: Cut = static()

    @classmethod
    def of(
        cls, models: Sequence[Model], agent: Algorithm, runs: int, episodes: int, given: Resources
    ) -> "Family":
        alike: dict[Any, list[Any]] = defaultdict(list)
        places: Any = np.empty((len(models), 2), np.int32)
        for i, model in enumerate(models):
            members = alike[structure := signature(world := prepared(model))]
            places[i] = list(alike).index(structure), len(members)
            best = np.float64(model.optimal_value) if isinstance(model, Simulator) else None
            members.append((world, best))
        groups = [
            packed(jax.tree.map(lambda *x: np.stack(x), *members)) for members in alike.values()
        ]
        length: Any = np.int32(episodes)
        return cls(groups, places, length, _cut(models[0], agent, runs, episodes, given))


def _cut(model: Model, agent: Algorithm, runs: int, episodes: int, given: Resources) -> Cut:
    blank = Runs({}, {}, np.zeros(runs, int), np.zeros((runs, 2), np.uint32))
    ones = map_reals(np.float64, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), agent))
    batch = Batch.of([model], ones, blank, episodes)
    workers = Threads(batch)  # only asked what one of them would do
    machine = workers.machine = workers.machine._replace(devices=1, threads=1)
    budget = given.max_memory or max(1, machine.memory)
    ((_, tiling),) = batch_groups(batch, workers, given.layout, budget)
    layout = "plain" if tiling.layout == EAGER else tiling.layout
    tile = 1 if layout == "serial" else tiling.tile
    stored = capacity(batch.inputs(np.zeros(1, int), shared=True), episodes)
    return Cut(layout, machine.backend, tile, stored)


def final_regrets(family: Family, agent: Algorithm, runs: Runs) -> Float[Array, " runs"]:
    """Return each run's regret. Needs float64 enabled."""
    agents = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(runs.streams), *x.shape)), agent)
    vars(agents).update(runs.fields)
    return _in_tiles(family, (agents, runs._replace(fields={})))


@jax.custom_batching.custom_vmap
def _in_tiles(family: Family, stack: tuple[Algorithm, Runs]) -> Array:
    tile, count = family.cut.tile, len(stack[1].streams)

    def tiled(x: Array) -> Array:
        padding = [(0, -count % tile)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding, "edge").reshape(-(-count // tile), tile, *x.shape[1:])

    return lax.map(lambda one: _tile(family, *one), jax.tree.map(tiled, stack)).ravel()[:count]


@_in_tiles.def_vmap
def _(size: int, batched: list[Any], family: Family, stack: Any) -> tuple[Array, bool]:
    """The caller's vmap only adds runs, so it keeps the layout."""

    def joined(x: Array, has_axis: bool) -> Array:
        x = x if has_axis else jnp.broadcast_to(x, (size, *x.shape))
        return x.reshape(size * x.shape[1], *x.shape[2:])

    return _in_tiles(family, jax.tree.map(joined, stack, batched[1])).reshape(size, -1), True


@jax.jit  # traced once, however many vmaps surround it
def _tile(family: Family, agents: Algorithm, runs: Runs) -> Array:
    cut, (groups, rows) = family.cut, family.places[runs.instances].T

    def start(run: rollout.Run, own: None, common: None) -> tuple[Named, None]:
        return named(rollout.start(run, cut.capacity)), None

    def play(run: rollout.Run, arrays: Named, common: tuple[Array]) -> tuple[Named, Array]:
        state = rollout.play_until(run, restored(arrays, run, cut.capacity), jnp.int32(0), *common)
        return named(state), -state.reward if run.world.task.states is None else state.regret

    def applied(function: Any, options: Any, *, arguments: Any) -> Any:
        return function(*arguments)

    regrets = jnp.zeros(cut.tile, jnp.float64)
    for group, worlds in enumerate(unpacked(family.groups)):
        shared = len(jax.tree.leaves(worlds)[0]) == 1 and not runs.parameters
        world, best = jax.tree.map(operator.itemgetter(0 if shared else rows), worlds)
        if runs.parameters:
            world = world._with_parameters(runs.parameters)
            code = world._recipe.code
            best = optima(code, world._parameters) if code.optimum_varies else best
        stacked = rollout.Run(world, agents, runs.streams)
        states = plain.vmapped(start, shared)(stacked, None, None)[0]
        finish = functools.partial(applied, arguments=(stacked, states, (family.episodes,)))
        losses = layouts.build(finish, play, cut.layout, shared, cut.platform)[1]
        losses += 0 if best is None else best.astype(jnp.float64) * family.episodes
        regrets = jnp.where(groups == group, losses, regrets)
    return regrets
