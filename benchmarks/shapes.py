"""Over a spread of shapes, time the default layout against the others and a baseline commit."""

import functools
import sys

import harness

# name: (what makes the model, its arguments, episodes, runs, the layouts worth trying)
SHAPES = {
    "RiverSwim, one seed": ("river_swim", (), 10**6, 1, ["serial"]),
    "RiverSwim, 16 seeds": ("river_swim", (), 10000, 16, ["serial", "lanes"]),
    "FrozenLake": ("gym", ("FrozenLake-v1", 20), 1000, 128, ["serial", "lanes"]),
    "FrozenLake 8x8": ("gym", ("FrozenLake8x8-v1", 50), 1000, 64, ["serial", "lanes"]),
    "DeepSea 20": ("deep_sea", (20,), 5000, 128, ["serial", "lanes"]),
    "Taxi": ("gym", ("Taxi-v4", 30), 200, 16, ["serial", "lanes"]),
    "DeepSea 50": ("deep_sea", (50,), 1000, 64, ["serial", "lanes"]),
    "30, 4, 12, 10": ("random_linear", (30, 4, 12, 10), 500, 128, ["serial", "lanes"]),
    "100, 16, 16, 10": ("random_linear", (100, 16, 16, 10), 200, 64, ["serial", "tiled"]),
    "100, 17, 16, 10": ("random_linear", (100, 17, 16, 10), 200, 64, ["serial", "tiled"]),
    "1600, 4, 16, 20": ("random_linear", (1600, 4, 16, 20), 32, 32, ["serial", "tiled"]),
    "a simulator": ("continuous_linear", (), 400, 32, ["serial", "tiled"]),
}
LEAST_GAIN = {"FrozenLake 8x8": 1.4, "DeepSea 20": 1.4}  # on the baseline commit


@functools.cache
def _model(name):
    import lsvi_jax as lj

    maker, arguments = SHAPES[name][:2]
    if maker == "gym":
        return lj.from_gymnasium(arguments[0], horizon=arguments[1])
    return getattr(lj.envs, maker)(*arguments)


def _play(name, layout):
    import lsvi_jax as lj

    settings = {"episodes": SHAPES[name][2], "seeds": SHAPES[name][3], "progress": False}
    lj.sweep(_model(name), lj.LSVIUCB(3, 1e-3), layout=layout, **settings)


def _call(process, name, layout):
    process.submit(_play, name, layout).result()


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    report, default = harness.Report("shapes", arguments.out), {}
    with harness.fresh_process() as ours, harness.release_process() as release:
        for name in arguments.only:
            shape = SHAPES[name]
            calls = {x: functools.partial(_call, ours, name, x) for x in (None, *shape[4])}
            calls["release"] = functools.partial(_call, release, name, None)
            seconds, _ = harness.interleaved(calls, arguments.repeats)
            default[name], report.figures[name] = seconds[None], seconds
            best = min(seconds[layout] for layout in shape[4])
            report.require(f"{name}: time against the best layout", seconds[None] / best, most=1.25)
            gain, least = seconds["release"] / seconds[None], LEAST_GAIN.get(name, 1 / 1.1)
            report.require(f"{name}: speed against {harness.RELEASE}", gain, least=least)
    if {"100, 16, 16, 10", "100, 17, 16, 10"} <= default.keys():
        ratio = default["100, 17, 16, 10"] / default["100, 16, 16, 10"]
        report.require("time of 17 actions against 16", ratio, most=1.25)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
