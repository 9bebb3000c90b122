"""Time rlberry's LSVIUCBAgent on the small workload. `speed.py --rlberry PYTHON` runs this."""

import json
import sys
import time
from pathlib import Path

from rlberry.envs import FiniteMDP
from rlberry_scool.agents.linear import LSVIUCBAgent

sys.path.insert(0, str(Path(__file__).parent / "yardsticks"))
from workloads import WORKLOADS, simplex_model

EPISODES = 100
features, factors, weights = simplex_model(*WORKLOADS["small"][:4])


class Table:
    def __init__(self, env):
        self.shape = features.shape[2:]

    def map(self, observation, action):
        return features[observation, action]


# It knows stationary models only, so it gets the first step's.
env = FiniteMDP(features @ weights[0], features @ factors[0])
env.reward_range = 0, 1
bonus_scale, ridge = map(float, sys.argv[1:])
agent = LSVIUCBAgent(
    env, len(factors), Table, gamma=1.0, bonus_scale_factor=bonus_scale, reg_factor=ridge
)
began = time.perf_counter()
agent.fit(EPISODES)
note = "its algorithm differs: it pools all steps' data, adds a term to the bonus, has no regret"
print(json.dumps({"episodes_per_second": EPISODES / (time.perf_counter() - began), "note": note}))
