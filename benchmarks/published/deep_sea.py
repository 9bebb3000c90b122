"""bsuite's DeepSea score for each agent's defaults. No figure was published for these.

A run has solved a size once the share of its episodes that missed the treasure is below 0.9.
"""

import math

import numpy as np
from rows import Row, first_episode, mean_of

import lsvi_jax as lj

EPISODES = 10_000
# bsuite's sizes are 10, 12, …, 50. Each is a program of its own to compile, and all of them would
# take far longer, so these are a few, with their numbers of runs.
RUNS = {10: 100, 20: 100, 30: 32}
AGENTS = {  # the agent, and its runs at each size
    "LSVI-UCB": (lj.LSVIUCB(), RUNS | {40: 32, 50: 32}),
    "LSVI-UCB++": (lj.LSVIUCBPlusPlus(), RUNS),
    "UCBVI": (lj.UCBVI(), RUNS),
    "RLSVI": (lj.RLSVI(), RUNS),
    "LSVI-PHE": (lj.LSVIPHE(), RUNS),
    "LMC-LSVI": (lj.LMCLSVI(), RUNS),
    "PSRL": (lj.PSRL(), {10: 100, 14: 16}),  # it draws 2·size³ probabilities in each episode
    "ε-greedy": (lj.EpsilonGreedy(), RUNS),
}
SHORT = {"LSVI-UCB": (lj.LSVIUCB(), {10: 8, 20: 8})}


def episodes_to_solve(agent, size, runs):
    """Return each run's, or infinity. Only runs that have not solved it yet are played longer."""
    sea, needed, episodes = lj.envs.deep_sea(size), np.full(runs, np.inf), size**2 // 2
    while np.isinf(needed).any() and episodes < EPISODES:
        episodes = min(2 * episodes, EPISODES)
        seeds, every = np.flatnonzero(np.isinf(needed)), np.arange(1, episodes + 1)
        # One layout for any number of seeds saves compiling again.
        options = {"record_at": every, "layout": "serial", "device": "cpu", "progress": False}
        result = lj.sweep(sea, agent, episodes=episodes, seeds=seeds, **options)
        found = np.diff(result["cumulative_reward"].values, prepend=0) > 0.5
        needed[seeds] = first_episode(10 * found.cumsum(axis=1) > every)
    return needed


def run(short, ax):
    scores, details = [], []
    for (name, (agent, sizes)), marker in zip(
        (SHORT if short else AGENTS).items(), ".s^Dv<>x", strict=False
    ):
        needed = {}
        for size, runs in sizes.items():
            needed[size] = episodes_to_solve(agent, size, runs)
            print(f"  {name}, size {size}: median {np.median(needed[size]):g}", flush=True)
            if np.isinf(needed[size]).all():  # larger sizes are not run, and count as unsolved
                break
        shares = [np.mean(x < 2**size + 100) for size, x in needed.items()]
        what, score = f"{name}: score on {len(sizes)} sizes", sum(shares) / len(sizes)
        accepted, runs = (0.9, 1) if name == "LSVI-UCB" else None, sum(map(len, needed.values()))
        scores.append(Row(what, None, score, math.nan, math.nan, runs, accepted))
        rows = [
            mean_of(
                f"{name}, size {size}: episodes, {np.isinf(x).sum()} cut off", x.clip(0, EPISODES)
            )
            for size, x in needed.items()
        ]
        means, halves = [row.ours for row in rows], [row.high - row.ours for row in rows]
        ax.errorbar(list(needed), means, halves, marker=marker, markersize=4, label=name)
        details += rows
    ax.axhline(EPISODES, color="grey", linewidth=0.8, linestyle=":", label="cut-off")
    ax.set(xlabel="size", ylabel="mean episodes to solve", yscale="log")
    ax.figure.legend(loc="outside right center", frameon=False)
    return scores + details
