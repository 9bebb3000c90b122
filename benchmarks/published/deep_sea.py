"""bsuite's DeepSea score for each agent's defaults. No figure was published for these.

A run has solved a size once the share of its episodes that missed the treasure is below 0.9.
(bsuite's analysis code also has a version with 0.8.) The score is the share of the sizes that are
solved before episode 2^size + 100, averaged over runs. LSVI-UCB's curve steps up after size 30,
where an untried action's default bonus, 0.3/√0.0001, stops lifting Q to its cap.

Run this file itself for PSRL on all the sizes, with one run of each, as bsuite has.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from rows import Row, first_episode, mean_of

import lsvi_jax as lj

EPISODES, SIZES = 10_000, range(10, 51, 2)
RUNS = {size: 100 if size <= 30 else 32 for size in SIZES}
AGENTS = {  # the agent, and its runs at each size
    "LSVI-UCB": (lj.LSVIUCB(), RUNS),
    "LSVI-UCB++": (lj.LSVIUCBPlusPlus(), RUNS),
    "UCBVI": (lj.UCBVI(), RUNS),
    "RLSVI": (lj.RLSVI(), RUNS),
    "LSVI-PHE": (lj.LSVIPHE(), RUNS),
    "LMC-LSVI": (lj.LMCLSVI(), RUNS),
    # It draws 2·size³ probabilities in each episode, so one run of size 50 takes minutes.
    "PSRL": (lj.PSRL(), {10: 100, 12: 100, 14: 100, 16: 32, 18: 32, 20: 32}),
    "ε-greedy": (lj.EpsilonGreedy(), RUNS),
}
SHORT = {"LSVI-UCB": (lj.LSVIUCB(), {10: 8, 20: 8})}


def episodes_to_solve(agent, size, runs, guess):
    """Return each run's, or infinity. Only runs that need more than `guess` are played longer."""
    sea, needed, episodes = lj.envs.deep_sea(size), np.full(runs, np.inf), 0
    while np.isinf(needed).any() and episodes < EPISODES:
        episodes = int(min(max(guess, 1.5 * episodes), EPISODES))
        seeds, every = np.flatnonzero(np.isinf(needed)), np.arange(1, episodes + 1)
        # One layout for any number of seeds saves compiling again.
        options = {"record_at": every, "layout": "serial", "device": "cpu", "progress": False}
        result = lj.sweep(sea, agent, episodes=episodes, seeds=seeds, **options)
        found = np.diff(result["cumulative_reward"].values, prepend=0) > 0.5
        needed[seeds] = first_episode(10 * found.cumsum(axis=1) > every)
    return needed


def by_size(name, agent, sizes):
    """Return the episodes to solve each size, up to the first that no run solves."""
    needed, guess = {}, 150
    for size, runs in sizes.items():
        found = needed[size] = episodes_to_solve(agent, size, runs, guess)
        print(f"  {name}, size {size}: median {np.median(found):g}", flush=True)
        if np.isinf(found).all():
            break
        guess = np.quantile(found.clip(0, EPISODES), 0.9) * (1 + 2 / size) ** 4
    return needed


def score_of(name, needed, sizes):
    """Return the mean share of `sizes` that are solved in time. One that was not run is not."""
    solved = [x < 2**size + 100 for size, x in needed.items()]
    score, runs = sum(map(np.mean, solved)) / len(sizes), sum(map(len, solved))
    expected = (0.9, 1) if name == "LSVI-UCB" else None
    return Row(f"{name}: score on {len(sizes)} sizes", score, runs, expected=expected)


def run(short, ax):
    agents, scores, details = SHORT if short else AGENTS, [], []
    # Half of the time goes into compiling for each size, which keeps only one core busy.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {name: pool.submit(by_size, name, *agents[name]) for name in agents}
    for (name, job), marker in zip(jobs.items(), ".s^Dv<>x", strict=False):
        needed = job.result()
        scores.append(score_of(name, needed, agents[name][1]))
        rows = [
            mean_of(
                f"{name}, size {size}: episodes, {np.isinf(x).sum()} cut off", x.clip(0, EPISODES)
            )
            for size, x in needed.items()
        ]
        means, halves = [row.ours for row in rows], [row.high - row.ours for row in rows]
        ax.errorbar(list(needed), means, halves, marker=marker, markersize=3, label=name)
        details += rows
    ax.axhline(EPISODES, color="grey", linewidth=0.8, linestyle=":", label="cut-off")
    ax.set(xlabel="size", ylabel="mean episodes to solve", yscale="log")
    ax.figure.legend(loc="outside right center", frameon=False)
    return scores + details


if __name__ == "__main__":
    score = score_of("PSRL", by_size("PSRL", lj.PSRL(), dict.fromkeys(SIZES, 1)), SIZES)
    print(f"{score.what}: {score.ours:.3g}")
