"""The tuned layouts: which forms each uses, and how it stacks its runs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lsvi_jax.backends import choices, many_runs, one_run, products, tiles, xla
from lsvi_jax.backends.lanes import Lanes, in_lanes
from lsvi_jax.backends.plain import PADDING, Function, vmapped
from lsvi_jax.blocks import tables
from lsvi_jax.kernels import arrivals, backup, bonus, policy, ridge, sampling
from lsvi_jax.models import loop
from lsvi_jax.primitives import indexing
from lsvi_jax.primitives import products as plain
from lsvi_jax.primitives.indexing import put, take
from lsvi_jax.primitives.replaceable import Forms, as_written, replaced
from lsvi_jax.rollout import Run

_SHARED: Forms = {
    backup.capped: choices.capped,
    policy.greedy: choices.greedy,
    policy.mean_over: choices.mean_over,
    policy.running_count: choices.running_count,
    sampling.count_up_to: choices.count_up_to,
    tables.tabulate: choices.tabulate,
    sampling.draw: choices.bisect,
    ridge.inverse_roots: one_run.inverse_roots,
}
_CPU: Forms = {
    **_SHARED,
    xla.fusion_barrier: xla.cpu_barrier,
    sampling.open_uniforms: functools.partial(choices.uniforms, whole=16),
    sampling.random_words: functools.partial(choices.random_words, whole=16),
    sampling.normals: functools.partial(choices.normals, whole=16),
    plain.vecmat: products.vecmat,
    plain.matvec: products.matvec,
    plain.inner: products.inner,
    plain.largest: products.largest,
    plain.total: products.total,
}
_SIDE_BY_SIDE: Forms = {
    xla.fusion_barrier: lax.optimization_barrier,
    sampling.draw: many_runs.draw,
    sampling.open_uniforms: choices.uniforms,
    sampling.random_words: choices.random_words,
    sampling.normals: choices.normals,
    indexing.take_each: many_runs.take_each,
    bonus.table_variances: many_runs.table_variances,
}
FORMS: dict[str, Forms] = {
    "serial": {
        **_CPU,
        plain.project: products.project,
        plain.project_once: products.project_once,
        plain.narrow: products.narrow,
        plain.expected: one_run.expected,
        arrivals.arrived_sums: one_run.arrived_sums,
        indexing.take_each: one_run.take_each,
        indexing.add_each: one_run.add_each,
        ridge.add_outer: one_run.add_outer,
        ridge.update_roots: one_run.update_roots,
        bonus.shrink_variances: one_run.shrink_variances,
        bonus.table_variances: one_run.table_variances,
        loop.episode_regret: one_run.episode_regret,
    },
    "tiled": {
        **_CPU,
        ridge.add_outer: one_run.add_outer,
        ridge.update_roots: one_run.update_roots,
        arrivals.arrived_sums: one_run.arrived_sums,
        bonus.shrink_variances: tiles.shrink_variances,
        loop.episode_regret: tiles.episode_regret,
        bonus.table_variances: many_runs.table_variances,
    },
    "lanes": {
        **_CPU,
        **_SIDE_BY_SIDE,
        plain.project: products.project,
        plain.project_once: products.project_once,
        indexing.take_each: many_runs.take_rows,
        plain.expected: many_runs.expected,
        indexing.add_each: many_runs.add_each,
        ridge.update_roots: many_runs.update_roots,
        bonus.shrink_variances: many_runs.shrink_variances,
    },
    "wide": {
        **_SHARED,
        **_SIDE_BY_SIDE,
        tables.tabulate: as_written(tables.tabulate),
        policy.greedy: choices.greedy_in_one_pass,
        plain.expected: many_runs.expected,
        indexing.add_each: many_runs.scatter_each,
        plain.project: many_runs.project_written_out,
        bonus.shrink_variances: many_runs.shrink_variances,
    },
}


def options(platform: str) -> dict[str, Any]:
    return xla.CPU_OPTIONS if platform == "cpu" else {}


def over_runs(function: Function, layout: str, shared: bool, platform: str) -> Function:
    on_cpu = platform == "cpu"

    def batched(runs: Run, states: Any, common: Any) -> Any:
        finite = runs.world.task.states is not None
        # A simulator's runs each read their own long history, so they gain nothing from lanes.
        used = layout if finite or layout == "serial" else "tiled"
        forms = (
            FORMS[used] if on_cpu else {**FORMS[used], xla.fusion_barrier: lax.optimization_barrier}
        )
        native = on_cpu and finite and used != "wide"
        with replaced(forms):
            if used == "tiled":
                return vmapped(function, shared)(runs, states, common)
            if used == "serial":
                return _in_turn(
                    _native(function) if native else function, shared, runs, states, common
                )
            barrier = xla.cpu_barrier if on_cpu else lax.optimization_barrier
            lanes = Lanes(len(runs.stream), barrier, written_out=used == "lanes")
            axes: Any = (None if shared else -1, -1, -1, None)
            last = in_lanes(function, (Run(*axes), -1, None), lanes)
            return _runs_last(_native(last) if native else last, shared, runs, states, common)

    return batched


def _native(function: Function) -> Function:
    kernel = xla.natively(lambda common, run, state: function(run, state, common))
    return lambda run, state, common: kernel(common, run, state)


def _runs_last(function: Function, shared: bool, runs: Run, states: Any, common: Any) -> Any:
    def moved(tree: Any, source: int, destination: int) -> Any:
        return jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), tree)

    world = runs.world if shared else moved(runs.world, 0, -1)
    agent, stream = moved((runs.agent, runs.stream), 0, -1)
    runs = Run(world, agent, stream, runs.observer)
    return moved(function(runs, moved(states, 0, -1), common), -1, 0)


def _in_turn(function: Function, shared: bool, runs: Run, states: Any, common: Any) -> Any:
    """Each new state takes the place of the old one."""

    def one(states: Any, i: jax.Array) -> Any:
        row = functools.partial(jax.tree.map, lambda x: take(x, i))
        world = runs.world if shared else row(runs.world)
        run = Run(world, row(runs.agent), row(runs.stream), runs.observer)
        turns = jnp.where(run.stream[0] == PADDING, 0, common[0])  # padding can simply be skipped
        state, records = function(run, row(states), (turns, *common[1:]))
        return jax.tree.map(lambda rows, new: put(rows, new, i), states, state), records

    return lax.scan(one, states, jnp.arange(len(runs.stream)))
