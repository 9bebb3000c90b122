"""Time `jax.grad` of `lj.run` against plain JAX, and measure its memory on long runs."""

import sys

import harness
import jax
import jax.numpy as jnp
import numpy as np
import through_a_run as plain
from workloads import WORKLOADS, simplex_model

import lsvi_jax as lj

LONG_RUNS, LONG_EPISODES = 16, 20_000


def soft_regret(weights, key):
    """The yardstick's job, on the yardstick's instance, with draws of our own."""
    made, played = jax.random.split(key)
    images, _, transitions, rewards = plain.instance(made)
    anywhere = jnp.full(plain.S, 1 / plain.S)
    mdp = lj.from_tables(transitions, rewards, horizon=plain.H, initial=anywhere)
    seen = mdp.with_features(plain.features(weights, images))
    agent = lj.LSVIUCB(plain.BONUS, plain.RIDGE, cap=plain.H, temperature=plain.TEMPERATURE)
    return lj.run(seen, agent, played, episodes=plain.EPISODES)["regret"][-1]


def with_gradient(regret):
    return jax.jit(jax.value_and_grad(lambda x, keys: jax.vmap(regret, (None, 0))(x, keys).mean()))


def speed(report, repeats):
    weights = plain.start(jax.random.key(0))
    batches = list(jax.random.split(jax.random.key(1), (8, plain.BATCH)))

    def steps(regret):
        step = with_gradient(regret)
        return lambda: np.mean([jax.block_until_ready(step(weights, keys))[0] for keys in batches])

    calls = {"lj.run": steps(soft_regret), "plain JAX": steps(plain.soft_regret)}
    seconds, regrets = harness.interleaved(calls, repeats)
    report.figures["seconds_per_step"] = {name: x / len(batches) for name, x in seconds.items()}
    print(report.figures["seconds_per_step"])
    gap = abs(regrets["lj.run"] / regrets["plain JAX"] - 1)
    report.require("relative difference of the mean regrets", gap, most=0.05)
    ratio = seconds["lj.run"] / seconds["plain JAX"]
    report.require("time for value and gradient, over plain JAX's", ratio, most=1.5)


def long_runs():
    """Return the peak memory of a whole process, and whether its gradient is finite."""
    mdp = lj.LinearMDP(*simplex_model(*WORKLOADS["small"][:4]))

    def regret(features, key):
        seen, agent = mdp.with_features(features), lj.LSVIUCB(temperature=0.1)
        return lj.run(seen, agent, key, episodes=LONG_EPISODES)["regret"][-1]

    _, slope = with_gradient(regret)(mdp.features, jax.random.split(jax.random.key(0), LONG_RUNS))
    finite = bool(np.isfinite(slope).all())
    return harness.peak_mebibytes(), finite


def memory(report, repeats):
    with harness.fresh_process() as process:
        peak, finite = process.submit(long_runs).result()
    report.require("the gradient of the long runs is finite", finite, least=1)
    report.require(f"MiB for {LONG_RUNS} small runs of {LONG_EPISODES:,} episodes", peak, most=2048)


if __name__ == "__main__":
    sys.exit(harness.run_parts("derivative", __doc__, [speed, memory]))
