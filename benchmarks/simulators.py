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


def cart_pole(report, repeats):
    box = np.array([2.4, 3, 0.21, 3])
    features = lj.features.radial_basis(-box, box, 2, centres=[1, 1, 4, 4])
    env = lj.from_gymnax("CartPole-v1", features, horizon=50, repeat=2)
    agents = {"lsvi-ucb": lj.LSVIUCB(1, 0.01), "random": lj.EpsilonGreedy(1)}
    late = np.diff(rewards(env, agents, [300, 400]))[..., 0] / 100
    for name, x in zip(agents, late, strict=True):
        report.figures[f"cart pole, {name}"] = {"mean": x.mean(), "least": x.min(), "most": x.max()}
        print(f"{name} earns {x.mean():.1f} an episode ({x.min():.1f} to {x.max():.1f})")
    report.require("cart pole: reward against random", late[0].mean() / late[1].mean(), least=2)


if __name__ == "__main__":
    sys.exit(harness.run_parts("simulators", __doc__, [image_lock, speed], optional=[cart_pole]))
