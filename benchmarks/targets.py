"""The speed targets that need no outside baseline. The exit status is 1 if one is missed."""

import functools
import io
import subprocess
import sys
import tempfile

import harness
import jax
import numpy as np
from outside import Episodic
from workloads import BONUS_SCALE, RIDGE, RUNS, WORKLOADS, simplex_model

import lsvi_jax as lj

AGENT = lj.LSVIUCB(BONUS_SCALE, RIDGE)
sweep = functools.partial(lj.sweep, progress=False)
TABULAR = {
    "Taxi": (lambda: lj.from_gymnasium("Taxi-v4", horizon=30), 16, 1000),
    "DeepSea 50": (lambda: lj.envs.deep_sea(50), 64, 10000),
}
COLD = f"""
import lsvi_jax as lj
lj.sweep(lj.envs.random_linear(), lj.LSVIUCB({BONUS_SCALE}, {RIDGE}), episodes=2000, seeds={RUNS},
         progress=False)
"""


def model(name, seed=0):
    return lj.LinearMDP(*simplex_model(*WORKLOADS[name][:4], seed))


def instances(report, repeats):
    for name in ("small", "medium"):
        family = [model(name, seed) for seed in range(RUNS)]
        play = functools.partial(sweep, agent=AGENT, episodes=WORKLOADS[name].episodes)
        calls = {
            "seeds": functools.partial(play, family[0], seeds=RUNS),
            "instances": functools.partial(play, family, seeds=1),
        }
        seconds, _ = harness.interleaved(calls, repeats)
        ratio = seconds["seeds"] / seconds["instances"]
        report.require(f"{name}: speed of 256 instances against 256 seeds", ratio, least=0.5)


def stacked(report, repeats, count=10_000):
    """Building the models is timed too, from arrays that are drawn beforehand."""
    drawn = (simplex_model(*WORKLOADS["small"][:4], seed) for seed in range(count))
    arrays = [np.stack(x) for x in zip(*drawn, strict=True)]
    play = functools.partial(sweep, agent=AGENT, episodes=100)
    calls = {
        "seeds": lambda: play(model("small"), seeds=count),
        "instances": lambda: play(jax.vmap(lj.LinearMDP)(*arrays), seeds=1),
    }
    seconds, results = harness.interleaved(calls, repeats)
    ratio = seconds["instances"] / seconds["seeds"]
    report.require(f"time of {count:,} instances against as many seeds", ratio, most=2)
    calls = {
        "summary": lambda: lj.summary(results["instances"]),
        "plot": lambda: lj.plot_regret(results["instances"]).savefig(io.BytesIO()),
    }
    for name, x in harness.interleaved(calls, repeats)[0].items():
        report.require(f"seconds for their {name}", x, most=2)
    report.figures["stacked_seconds"] = seconds


def interaction(report, repeats):
    models = {"river": (lj.envs.river_swim(), 2000)}
    models |= {name: (model(name), WORKLOADS[name].episodes) for name in ("small", "medium")}
    for name, (mdp, length) in models.items():
        play = functools.partial(sweep, agent=AGENT, episodes=length, seeds=RUNS)
        calls = {"built in": functools.partial(play, mdp)}
        calls["outside"] = functools.partial(play, Episodic(mdp))
        seconds, results = harness.interleaved(calls, repeats)
        ratio = seconds["built in"] / seconds["outside"]
        report.require(f"{name}: speed of the loop as an interaction", ratio, least=0.8)
        a, b = (x["regret"].values[:, -1] for x in results.values())
        distance = abs(a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / RUNS)
        report.require(f"{name}: standard errors between their regrets", distance, most=4)


def _small(episodes):
    sweep(model("small"), AGENT, episodes=episodes, seeds=RUNS)


def episodes(report, repeats):
    with harness.fresh_process() as short, harness.fresh_process() as long:
        calls = {
            "short": lambda: short.submit(_small, 2000).result(),
            "long": lambda: long.submit(_small, 20000).result(),
        }
        seconds, _ = harness.interleaved(calls, repeats)
        memory = [process.submit(harness.peak_mebibytes).result() for process in (short, long)]
    report.require("time for ten times the episodes", seconds["long"] / seconds["short"], most=11)
    report.require("memory for ten times the episodes", memory[1] / memory[0], most=1.1)


def cold_start(report, repeats):
    def start():
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([sys.executable, "-c", COLD], check=True, cwd=scratch)

    seconds, _ = harness.interleaved({"cold": start}, repeats)
    report.require("seconds from a cold start to the small result", seconds["cold"], most=10)


def _tabular(name):
    make, seeds, length = TABULAR[name]
    seconds, _ = harness.timed(lambda: sweep(make(), lj.LSVIUCB(), episodes=length, seeds=seeds))
    return seconds, harness.peak_mebibytes()


def tabular(report, repeats):
    for name in TABULAR:
        with harness.fresh_process() as process:
            seconds, memory = process.submit(_tabular, name).result()
        report.require(f"{name}: seconds, with compiling", seconds, most=120)
        report.require(f"{name}: MiB", memory, most=2048)


def replanning(report, repeats):
    play = functools.partial(sweep, model("medium"), episodes=WORKLOADS["medium"].episodes)
    calls = {n: functools.partial(play, AGENT.replace(replan_every=n), seeds=RUNS) for n in (1, 50)}
    seconds, _ = harness.interleaved(calls, repeats)
    report.require("medium: gain from replanning every 50", seconds[1] / seconds[50], least=5)


def agents(report, repeats):
    """One line for each agent. Those for tables see the same model through one-hot features."""
    from lsvi_jax.cli.names import AGENTS

    mdp = model("small")
    table = lj.from_tables(
        np.einsum("sad,hdt->hsat", mdp.features, mdp.transition_factors), mdp.rewards
    )
    homes = {"ucbvi": table, "psrl": table, "linucb": lj.envs.linear_bandit(4, 8, 12)}
    play = functools.partial(sweep, episodes=500, seeds=RUNS)
    for name, kind in AGENTS.items():
        if name in ("decoder-ucb", "lscvi-ucb"):  # these need observations, or a stationary model
            continue
        default = functools.partial(play, homes.get(name, mdp), kind())
        calls = {"default": default, "serial": functools.partial(default, layout="serial")}
        seconds, _ = harness.interleaved(calls, repeats)
        rate, gain = 500 * RUNS / seconds["default"], seconds["serial"] / seconds["default"]
        report.figures[name] = {"episodes_per_second": rate, "gain_over_serial": gain}
        print(f"{name:18}{rate:12,.0f} episodes/s, {gain:.1f} times the serial layout", flush=True)


if __name__ == "__main__":
    parts = [instances, stacked, interaction, episodes, cold_start, tabular, replanning, agents]
    sys.exit(harness.run_parts("targets", __doc__, parts))
