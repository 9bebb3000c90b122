"""Models and shortcuts that several test files use. Sharing shapes saves compilations."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import lsvi_jax as lj
from lsvi_jax import reference
from lsvi_jax.sweeps.driver import lay_out
from lsvi_jax.sweeps.request import make_request
from lsvi_jax.sweeps.tiling import Machine

sweep = functools.partial(lj.sweep, progress=False)
RIVER = lj.envs.river_swim()
DENSE = lj.envs.random_linear(5, 3, 4, 4)
MANY_STATES = lj.envs.random_linear(260, 2, 3, 3)  # whose sums are kept in order of arrival


def rank_deficient(mdp):
    """Return the same model with features that span only half of twice the dimensions."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(2 * mdp.dim, mdp.dim)))[0]
    return lj.LinearMDP(
        mdp.features @ basis.T, basis @ mdp.transition_factors, mdp.reward_weights @ basis.T
    )


def table_of(mdp):
    return np.einsum("sad,hdt->hsat", mdp.features, mdp.transition_factors)


def as_simulator(mdp, **settings):
    chances, rewards, features = map(
        jnp.asarray, (table_of(mdp).clip(0), mdp.rewards, mdp.features)
    )

    def step(key, s, a, h):
        h = 0 if mdp.stationary else h
        reached = jax.random.choice(key, mdp.states, p=chances[h, s, a])
        return reached.astype(jnp.int32), rewards[h, s, a], False

    functions = lambda key: jnp.int32(0), step, lambda s, h: features[s]
    return lj.Simulator(*functions, horizon=mdp.horizon, **settings)


def laid_out(env, agent, episodes, seeds, machine=None, layout=None, budget=2**30):
    """Return the table of a sweep, and its one group of runs."""
    table = make_request(env, agent, episodes, seeds, None, None, ()).table
    return table, lay_out(table, machine or Machine.local(), layout, budget)[0][0]


def history(run, episodes=None):
    return reference.History(*(run[name].values[:episodes] for name in reference.History._fields))


def random_history(mdp, episodes, seed=0):
    rng, shape = np.random.default_rng(seed), (episodes, mdp.horizon)
    states, next_states = rng.integers(mdp.states, size=(2, *shape))
    actions = rng.integers(mdp.actions, size=shape)
    return reference.History(states, actions, rng.random(shape), next_states)


def read(path):
    return xr.load_dataset(path, engine="h5netcdf")


def final(result):
    return result["regret"].isel(episode=-1)


def python(*words, devices=1, **options):
    """Start a real process."""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, words)], env=env, **pipes | options)


def finish(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    return out, err
