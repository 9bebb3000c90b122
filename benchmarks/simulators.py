"""Simulators: speed against batched NumPy, and how well the image lock is learnt."""

import functools
import sys

import harness
import numpy as np
import simulators_numpy

import lsvi_jax as lj

SEEDS, EPISODES = 32, 1000
AGENT = lj.LSVIUCB()
PROBLEMS = {
    "continuous": (lj.envs.continuous_linear, simulators_numpy.ContinuousLinear),
    "image lock": (lj.envs.image_lock, simulators_numpy.ImageLock),
}


def rewards(env, agent, record_at):
    result = lj.sweep(
        env, agent, episodes=record_at[-1], seeds=SEEDS, record_at=record_at, progress=False
    )
    return result["cumulative_reward"].values


def speed(report, repeats):
    for name, (ours, theirs) in PROBLEMS.items():
        settings = EPISODES, SEEDS, AGENT.bonus_scale, AGENT.ridge, 0
        calls = {
            "lj.sweep": functools.partial(rewards, ours(), AGENT, [EPISODES]),
            "NumPy": functools.partial(simulators_numpy.total_rewards, theirs(), *settings),
        }
        seconds, totals = harness.interleaved(calls, repeats)
        rates = report.figures[name] = {k: SEEDS * EPISODES / x for k, x in seconds.items()}
        print(name, ", ".join(f"{k} {x:,.0f} episodes/s" for k, x in rates.items()))
        report.require(f"{name}: speed against NumPy", rates["lj.sweep"] / rates["NumPy"], least=2)
        a, b = (x.ravel() for x in totals.values())
        distance = abs(a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / SEEDS)
        report.require(f"{name}: standard errors from NumPy's reward", distance, most=4)


def image_lock(report, repeats):
    agents = {"lsvi-ucb": AGENT, "epsilon-greedy": lj.EpsilonGreedy()}
    seconds, totals = harness.timed(
        rewards, lj.envs.image_lock(), agents, [EPISODES - 100, EPISODES]
    )
    optimistic, greedy = np.diff(totals)[..., 0] / 100  # V* is 1
    report.require("image lock: share of seeds at 90% of V*", (optimistic >= 0.9).mean(), least=0.9)
    report.require("image lock: ε-greedy's best share of V*", greedy.max(), most=0.2)
    report.require("image lock: seconds for both, with compiling", seconds, most=300)


def main():
    arguments = harness.parser(__doc__).parse_args()
    report = harness.Report("simulators", arguments.out)
    image_lock(report, arguments.repeats)
    speed(report, arguments.repeats)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
