"""The experiments stored in format3.zip. Released samples are never remade, so edit none of this.

`python -m samples.experiments3`, in tests/, wrote that archive with version 0.2.0.
"""

import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
from samples.experiments2 import _PER_ACTION, linear

import lsvi_jax as lj

ARCHIVE = Path(__file__).parent / "format3.zip"
STORED, CONTINUED = 30, 50


class Tolled(lj.Interaction):
    mdp: lj.LinearMDP
    toll: float = 0.5

    def init(self, agent, key, *, episodes):
        return agent.init(self.mdp.task, episodes=episodes)

    def step(self, agent, state, key):
        plan = agent.plan(self.mdp.task, state, key)
        seen = lj.play(self.mdp, plan, key)
        amounts = {"regret": lj.optimal_value(self.mdp) - lj.policy_value(self.mdp, plan)}
        amounts["paid"] = self.toll * seen.actions.sum()
        return agent.update(self.mdp.task, state, seen, plan), amounts

    def report(self, agent, state):
        return {"rounds": state.episodes}


SWEEPS = {
    "interaction": {"env": Tolled(linear()), "agent": lj.LSVIUCB(), "grid": {"toll": [0.5, 1]}},
    "stream": {"env": lj.interactions.Continuing(lj.envs.river_swim(6, 8)), "agent": lj.LSCVIUCB()},
    "stack": {
        "env": jax.tree.map(lambda *rows: np.stack(rows), linear(10), linear(20)),
        "agent": lj.LSVIUCB(),
    },
    "counts": {"env": lj.envs.river_swim(6, 8), "agent": lj.LSVIUCB()},
    "per_action": {"env": _PER_ACTION, "agent": lj.LSVIUCB(1, 0.1)},
}
STUDY = {
    "problems": {"Tolled": Tolled(linear())},
    "agents": {"UCB": (lj.LSVIUCB(), {"bonus_scale": [0.03, 0.3, 3]}), "Fixed": lj.LSVIUCB(2)},
    "episodes": STORED,
    "selection_seeds": 2,
    "measure": "paid",
}
TUNING = {"env": linear(), "agent": lj.LSVIUCB(1, 0.1), "episodes": STORED, "budget": 24}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for name, settings in SWEEPS.items():
            lj.sweep(**settings, episodes=STORED, seeds=2, keep=["state"], out=f"{root}/{name}")
            longer = lj.sweep(**settings, episodes=CONTINUED, seeds=2)
            longer.to_netcdf(f"{root}/{name}.nc", engine="h5netcdf")
        lj.compare(**STUDY, seeds=2, out=f"{root}/study").table.to_csv(f"{root}/study.csv")
        tuned = lj.tune(**TUNING, evaluation_runs=4, out=f"{root}/tuning")
        tuned.history.to_netcdf(f"{root}/tuning.nc", engine="h5netcdf")
        shutil.make_archive(ARCHIVE.with_suffix(""), "zip", root)
