"""The implementations compared. Each maps (workload, runs) to every run's final regret.

They import what they need when called, so that a process's memory is its contender's alone.
"""

import functools
from typing import NamedTuple

import harness
import numpy as np
from workloads import BONUS_SCALE, RIDGE, simplex_model


class River(NamedTuple):
    states: int = 6
    horizon: int = 20
    episodes: int = 2000


def _model(workload):
    import lsvi_jax as lj

    if isinstance(workload, River):
        return lj.envs.river_swim(workload.states, workload.horizon)
    return lj.LinearMDP(*simplex_model(*workload[:4]))


def reference(workload, runs):
    import lsvi_jax as lj

    mdp, settings = _model(workload), {"bonus_scale": BONUS_SCALE, "ridge": RIDGE}
    curves = [
        lj.reference.run(mdp, episodes=workload.episodes, seed=i, **settings)[0]
        for i in range(runs)
    ]
    return np.array(curves)[:, -1]


def numpy(workload, runs):
    import numpy_batched
    import numpy_one_hot

    settings = workload.episodes, runs, BONUS_SCALE, RIDGE
    if isinstance(workload, River):
        mdp = _model(workload)
        table = mdp.transition_factors[0].reshape(mdp.states, mdp.actions, -1)
        return numpy_one_hot.regret(table, mdp.rewards[0], mdp.horizon, *settings)
    return numpy_batched.regret(simplex_model(*workload[:4]), *settings).sum(axis=1)


def numba(workload, runs):
    import numba_compiled

    model = simplex_model(*workload[:4])
    return numba_compiled.regret(model, workload.episodes, runs, BONUS_SCALE, RIDGE).sum(axis=1)


def vmapped(workload, runs):
    import jax_vmapped

    model = simplex_model(*workload[:4])
    return jax_vmapped.regret(model, workload.episodes, runs, BONUS_SCALE, RIDGE).sum(1, float)


@functools.cache
def _jitted_run(workload):
    import jax

    import lsvi_jax as lj

    mdp, agent = _model(workload), lj.LSVIUCB(BONUS_SCALE, RIDGE)
    return jax.jit(jax.vmap(lambda key: lj.run(mdp, agent, key, episodes=workload.episodes)))


def run(workload, runs):
    import jax

    keys = jax.random.split(jax.random.key(0), runs)
    return np.asarray(_jitted_run(workload)(keys)["regret"], float)[:, -1]


def sweep(workload, runs, kind=None):
    """`lj.sweep` with its defaults, from building the model to reading the result."""
    import jax.numpy as jnp

    import lsvi_jax as lj

    jnp.zeros(1).block_until_ready()  # too late now for any start-up setting to help
    agent = (kind or lj.LSVIUCB)(BONUS_SCALE, RIDGE)
    result = lj.sweep(
        _model(workload), agent, episodes=workload.episodes, seeds=runs, progress=False
    )
    return result["regret"].values[:, -1]


def outside(workload, runs):
    from outside import OutsideUCB

    return sweep(workload, runs, OutsideUCB)


CONTENDERS = {
    "reference": reference,
    "NumPy": numpy,
    "Numba": numba,
    "JAX": vmapped,
    harness.RELEASE: sweep,  # in a process that imports that commit
    "outside": outside,
    "lj.run": run,
    "lj.sweep": sweep,
}
