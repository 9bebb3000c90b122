"""The tuned layouts: which forms each uses, and how it stacks its runs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from lsvi_jax.backends import draws, late_regret, many_runs, one_run, products, xla
from lsvi_jax.backends.lanes import Lanes, in_lanes, usually_shared
from lsvi_jax.blocks import regression
from lsvi_jax.kernels import policy, ridge, sampling
from lsvi_jax.models import loop
from lsvi_jax.primitives import indexing
from lsvi_jax.primitives import products as plain
from lsvi_jax.primitives.indexing import put, take
from lsvi_jax.primitives.products import FeatureTable
from lsvi_jax.primitives.replaceable import Forms, replaced
from lsvi_jax.runs.interaction import PADDING, Function, Run, vmapped
from lsvi_jax.runs.loop import Loop

_EVERYWHERE: Forms = {
    sampling.draw: draws.draw,
    ridge.inverse_roots: one_run.inverse_roots,
    ridge.table_variances: many_runs.table_variances,
}
_CPU: Forms = {
    **_EVERYWHERE,
    regression.tabulate: products.tabulate,
    ridge.update_roots: products.update_roots,
    plain.vecmat: products.vecmat,
    plain.matvec: products.matvec,
    plain.inner: products.inner,
    plain.largest: products.largest,
    plain.total: products.total,
}
_WITHOUT_LANES: Forms = {
    xla.fusion_barrier: xla.cpu_barrier,
    sampling.random_words: draws.random_words,
    sampling.normals: draws.normals,
    # A loop puts the reads in one order, as `xla.natively` asks.
    sampling.draw: functools.partial(draws.draw, unroll=False),
    plain.narrow: products.narrow,
    ridge.arrived_sums: one_run.arrived_sums,
}
_PLAIN_BARRIER: Forms = {xla.fusion_barrier: lax.optimization_barrier}
_NATIVE: Forms = {plain.project: products.project, FeatureTable.predict: products.predict}
_LANES: Forms = {
    **_CPU,
    **_NATIVE,
    **_PLAIN_BARRIER,
    plain.expected: many_runs.expected,
    indexing.add_each: many_runs.add_each,
    indexing.usually_shared: usually_shared,
    ridge.shrink_variances: functools.partial(products.shrink_variances, in_blocks=False),
}
FORMS: dict[str, Forms] = {
    "serial": {
        **_CPU,
        **_WITHOUT_LANES,
        **_NATIVE,
        plain.expected: one_run.expected,
        indexing.add_each: one_run.add_each,
        indexing.once_known: xla.once_known,
        FeatureTable.predict: one_run.predict,
        ridge.shrink_variances: one_run.shrink_variances,
        ridge.table_variances: one_run.table_variances,
        loop.episode_regret: one_run.episode_regret,
        Loop.play_stretch: functools.partial(late_regret.play_stretch, side_by_side=_LANES),
    },
    "tiled": {
        **_CPU,
        **_WITHOUT_LANES,
        ridge.arrived_sums: one_run.arrived_sums_in_turn,
        ridge.shrink_variances: many_runs.shrink_variances,
        loop.episode_regret: functools.partial(one_run.episode_regret, tiled=True),
    },
    "lanes": _LANES,
    "wide": {
        **_EVERYWHERE,
        **_PLAIN_BARRIER,
        policy.greedy: many_runs.greedy,
        plain.project: many_runs.project_written_out,
    },
}


def options(platform: str) -> dict[str, Any]:
    return xla.CPU_OPTIONS if platform == "cpu" else {}


def over_runs(function: Function, layout: str, shared: bool, platform: str) -> Function:
    on_cpu = platform == "cpu"

    def batched(runs: Run, states: PyTree, common: PyTree) -> PyTree:
        finite = not runs.simulated
        # A simulator's runs each read their own long history, so they gain nothing from lanes.
        used = layout if finite or layout == "serial" else "tiled"
        forms = FORMS[used] if on_cpu else {**FORMS[used], **_PLAIN_BARRIER}
        natively = _native if on_cpu and finite and used != "wide" else lambda f: f
        with replaced(forms):
            if used == "tiled":
                return vmapped(function, shared)(runs, states, common)
            if used == "serial":
                return _in_turn(natively(function), shared, runs, states, common)
            barrier = xla.cpu_barrier if on_cpu else lax.optimization_barrier
            lanes = Lanes(len(runs.stream), barrier, written_out=used == "lanes")
            last = natively(in_lanes(function, (Run.axes(-1, shared), -1, None), lanes))
            move = xla.moveaxis if on_cpu else jnp.moveaxis
            to_last, to_first = (lambda x: move(x, 0, -1)), (lambda x: move(x, -1, 0))
            results = last(runs.each(to_last, shared), jax.tree.map(to_last, states), common)
            return jax.tree.map(to_first, results)

    return batched


def _native(function: Function) -> Function:
    kernel = xla.natively(lambda common, run, state: function(run, state, common))
    return lambda run, state, common: kernel(common, run, state)


def _in_turn(function: Function, shared: bool, runs: Run, states: PyTree, common: PyTree) -> PyTree:
    """Each new state takes the place of the old one."""

    def one(states: PyTree, i: jax.Array) -> PyTree:
        run = runs.each(lambda x: take(x, i), shared)
        turns = jnp.where(run.stream[0] == PADDING, 0, common[0])  # padding can simply be skipped
        state, records = function(
            run, jax.tree.map(lambda x: take(x, i), states), (turns, *common[1:])
        )
        return jax.tree.map(lambda rows, new: put(rows, new, i), states, state), records

    return lax.scan(one, states, jnp.arange(len(runs.stream)))
