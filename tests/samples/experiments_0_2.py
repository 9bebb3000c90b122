"""The experiments stored in release_0_2.zip. Released samples are never remade: edit none of this.

`python -m samples.experiments_0_2`, in tests/, wrote that archive with commit 1a8b20a. Its agents
have their defaults and its rewards lie far outside [0, 1], where later defaults are other numbers.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
from samples.experiments3 import Tolled

import lsvi_jax as lj

ARCHIVE = Path(__file__).parent / "release_0_2.zip"
STORED, CONTINUED, SEEDS = 30, 50, 3


def river(unit, offset=0):
    mdp = lj.envs.river_swim()
    return mdp.with_rewards(unit * (mdp.rewards[0] + offset))


def _step(key, state, action, h):
    return (state + action) % 3, jnp.array([20.0, 50.0, 0.0])[state], False


SIMULATOR = lj.Simulator(
    lambda key: jnp.int32(0), _step, lj.features.one_hot(3, 2), horizon=4, max_reward=50
)
AGENTS = {"ucb": lj.LSVIUCB(), "rlsvi": lj.RLSVI(), "ucbvi": lj.UCBVI()}
SWEEPS = {
    "finished": {"env": [river(100), river(0.01), river(100, -1)], "agent": AGENTS},
    "simulator": {"env": SIMULATOR, "agent": lj.LSVIUCB()},
    "interaction": {"env": Tolled(river(100)), "agent": lj.LSVIUCB()},
}
UNFINISHED = {"env": river(100), "agent": lj.LSVIUCB()}
STUDY = {
    "problems": {"dollars": river(100)},
    "agents": {"UCB": (lj.LSVIUCB(), {"ridge": [1e-6, 1e-4]}), "RLSVI": lj.RLSVI()},
    "episodes": STORED,
    "selection_seeds": 2,
}
TUNING = {"env": river(100), "agent": lj.LSVIUCB(), "episodes": STORED, "budget": 24}


def _stop_early(out):
    from lsvi_jax.sweeps.engine import Engine

    advance = Engine.advance

    def stopping(engine, piece, until):
        if piece.done:
            raise KeyboardInterrupt
        return advance(engine, piece, STORED)

    with mock.patch.object(Engine, "advance", stopping), contextlib.suppress(KeyboardInterrupt):
        lj.sweep(**UNFINISHED, episodes=CONTINUED, seeds=SEEDS, out=out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for name, settings in SWEEPS.items():
            lj.sweep(**settings, episodes=STORED, seeds=2, keep=["state"], out=f"{root}/{name}")
        _stop_early(f"{root}/unfinished")
        for name, settings in (SWEEPS | {"unfinished": UNFINISHED}).items():
            longer = lj.sweep(**settings, episodes=CONTINUED, seeds=SEEDS)
            longer.to_netcdf(f"{root}/{name}.nc", engine="h5netcdf")
        lj.compare(**STUDY, seeds=2, out=f"{root}/study").table.to_csv(f"{root}/study.csv")
        lj.compare(**STUDY, seeds=SEEDS).table.to_csv(f"{root}/larger_study.csv")
        tuned = lj.tune(**TUNING, evaluation_runs=4, out=f"{root}/tuning")
        tuned.history.to_netcdf(f"{root}/tuning.nc", engine="h5netcdf")
        np.savetxt(f"{root}/tuned.txt", [tuned.agent.bonus_scale, tuned.agent.ridge])
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", root)
