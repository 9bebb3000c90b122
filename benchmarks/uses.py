"""Time other agents, grids, families, `tune` and `expected_regret` against a baseline commit."""

import functools
import sys

import harness

EPISODES, RUNS = 1000, 256
LEAST_GAIN = 0.9


@functools.cache
def _uses():
    import jax

    import lsvi_jax as lj

    river, small, agent = lj.envs.river_swim(), lj.envs.random_linear(), lj.LSVIUCB(0.3, 0.01)
    family = [lj.envs.random_linear(seed=seed) for seed in range(RUNS // 16)]
    sweep = functools.partial(lj.sweep, episodes=EPISODES, progress=False)
    regret = functools.partial(lj.expected_regret, river, episodes=EPISODES, runs=RUNS)
    jitted, key = jax.jit(regret), jax.random.key(0)
    grid = {"bonus_scale": [0.1, 0.3, 1, 3], "ridge": [1e-4, 1e-3, 0.01, 0.1]}
    return {
        "ε-greedy": lambda: sweep(small, lj.EpsilonGreedy(), seeds=RUNS),
        "RLSVI": lambda: sweep(small, lj.RLSVI(), seeds=RUNS),
        "LSVI-PHE": lambda: sweep(small, lj.LSVIPHE(), seeds=RUNS),
        "a grid": lambda: sweep(small, agent, seeds=16, grid=grid),
        "a family": lambda: sweep(family, agent, seeds=16),
        "tune": lambda: lj.tune(river, agent, episodes=EPISODES, budget=640, progress=False),
        "expected_regret": lambda: float(regret(agent, key)),
        "expected_regret under jit": lambda: float(jitted(agent, key)),
    }


def _names():
    return list(_uses())


def _play(name):
    _uses()[name]()


def _call(process, name):
    process.submit(_play, name).result()


def main():
    arguments = harness.parser(__doc__).parse_args()
    report = harness.Report("uses", arguments.out)
    with harness.fresh_process() as ours, harness.release_process() as release:
        for name in ours.submit(_names).result():
            processes = {"ours": ours, "release": release}
            calls = {k: functools.partial(_call, x, name) for k, x in processes.items()}
            seconds = report.figures[name] = harness.interleaved(calls, arguments.repeats)[0]
            gain = seconds["release"] / seconds["ours"]
            report.require(f"{name}: speed against {harness.RELEASE}", gain, least=LEAST_GAIN)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
