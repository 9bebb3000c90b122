"""Simulators: speed against batched NumPy, the gain from per-action features, and learning."""

import dataclasses
import functools
import sys

import harness
import jax
import jax.numpy as jnp
import numpy as np
import simulators_numpy

import lsvi_jax as lj
from lsvi_jax.envs.simulators import quadrant_attention

SEEDS, EPISODES = 32, 1000
AGENT = lj.LSVIUCB()
PROBLEMS = {
    "continuous": (lj.envs.continuous_linear, simulators_numpy.ContinuousLinear),
    "image lock": (lj.envs.image_lock, simulators_numpy.ImageLock),
}


def rewards(env, agent, record_at, seeds=SEEDS):
    result = lj.sweep(
        env, agent, episodes=record_at[-1], seeds=seeds, record_at=record_at, progress=False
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


def as_general(env):
    """Return the same simulator, with features that are not known to be per-action."""
    return dataclasses.replace(env, features=lambda state, h: 1 * env.features(state, h))


def state_bytes(env, episodes):
    state = jax.eval_shape(lambda: AGENT.init(env.task, episodes=episodes))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))


def per_action(report, repeats):
    waves = lj.features.random_fourier([0] * 4, [1] * 4, 10, size=64, width=0.5)
    wide = lj.envs.image_lock(features=lambda image, h: waves(quadrant_attention(image)))
    for size, env, episodes, gain in ((4, lj.envs.image_lock(), 1000, 2), (64, wide, 400, 15)):
        name, forms = f"{size} features an action", {"blocks": env, "general": as_general(env)}
        calls = {k: functools.partial(rewards, x, AGENT, [episodes], 2) for k, x in forms.items()}
        seconds, totals = harness.interleaved(calls, min(repeats, 3))
        sizes = {k: state_bytes(x, episodes) for k, x in forms.items()}
        rates = {k: 2 * episodes / x for k, x in seconds.items()}
        report.figures[name] = {"episodes_per_second": rates, "state_bytes": sizes}
        report.require(f"{name}: speed", rates["blocks"] / rates["general"], least=gain)
        report.require(f"{name}: share of the memory", sizes["blocks"] / sizes["general"], most=0.1)
        difference = np.abs(totals["blocks"] - totals["general"]).max() / episodes
        report.require(f"{name}: difference in an episode's reward", difference, most=0.02)


def _frozen_network_run():
    rng = np.random.default_rng(0)
    first, second = (np.float32(rng.normal(size=s) / s[0] ** 0.5) for s in ((1024, 64), (64, 512)))
    network = lj.features.from_function(
        lambda image: jnp.tanh(jnp.tanh(image.ravel() @ first) @ second), 10
    )
    settings = {"episodes": 2000, "seeds": 1, "max_memory": 2**31, "progress": False}
    seconds, result = harness.timed(
        lj.sweep, lj.envs.image_lock(features=network), AGENT, **settings
    )
    return seconds, harness.peak_mebibytes(), int(result["failed"].sum())


def frozen_network(report, repeats):
    """One run with 512 features for each of ten actions. It takes about five minutes."""
    with harness.fresh_process() as process:
        seconds, peak, failed = process.submit(_frozen_network_run).result()
    report.figures["frozen network"] = {"seconds": seconds, "peak_mebibytes": peak}
    report.require("frozen network: MiB of the whole process", peak, most=2048)
    report.require("frozen network: failed runs", failed, most=0)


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
    parts, optional = [image_lock, speed, per_action], [frozen_network, cart_pole]
    sys.exit(harness.run_parts("simulators", __doc__, parts, optional))
