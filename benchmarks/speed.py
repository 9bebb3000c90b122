"""Time the NumPy reference, batched NumPy, Numba, plain JAX, a baseline commit and the library.

Each contender has a process of its own and they take turns. The exit status is 1 if a target is
missed or the mean regrets disagree.
"""

import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time

import cost
import harness
import numpy as np
from contenders import CONTENDERS, River
from matplotlib.figure import Figure
from workloads import BONUS_SCALE, RIDGE, RUNS
from workloads import WORKLOADS as DENSE

# The large model's first episodes reach few of its states, which would flatter us. Fewer runs keep
# Numba's turn under a minute.
WORKLOADS = {"river": River(), **DENSE, "large": DENSE["large"]._replace(episodes=640)}
FEWER_RUNS = {"large": 32}
_OLD = importlib.metadata.version("jax").startswith("0.10.")
# (contender, baseline): the least ratio of their speeds on each workload
TARGETS = {
    ("lj.sweep", "NumPy"): {"small": 6, "medium": 4.5, "large": 2.5},
    ("lj.sweep", "Numba"): {
        "small": 3 - _OLD,
        "medium": 2.1 - 0.6 * _OLD,
        "large": 1.8 - 0.3 * _OLD,
    },
    ("lj.sweep", harness.RELEASE): dict.fromkeys(WORKLOADS, 0.9) | {"river": 1},
    ("outside", "Numba"): {"small": 0.7, "medium": 0.7},
}
RUN_AGAINST_JAX = 4  # in processor time, since the two use the cores differently
LEFT_OUT = {
    "river": ["Numba", "JAX", "outside", "lj.run"],
    "large": ["reference", "JAX", "outside", "lj.run"],
}
REFERENCE_RUNS = 2  # it plays one run at a time, so more would only take longer
# Each varies one size of the small workload, cut to 200 episodes of 64 runs.
SCALING = {
    "runs": (1, 4, 16, 64, 256, 1024, 4096),
    "episodes": (1, 10, 100, 1000, 10000),
    "dim": (4, 8, 16, 32, 64),
    "states": (12, 50, 200, 800),
}


def _call(name, workload, runs):
    began = time.process_time()
    seconds, regrets = harness.timed(CONTENDERS[name], workload, runs)
    return seconds, time.process_time() - began, regrets, harness.peak_mebibytes()


def _import(name):
    """Do the imports ahead, so that they do not count as compiling."""
    yardsticks = {"NumPy": "numpy_batched", "Numba": "numba_compiled", "JAX": "jax_vmapped"}
    __import__(yardsticks.get(name, "lsvi_jax"))


def _vector_lanes():
    from lsvi_jax.backends.hardware import vector_lanes

    return vector_lanes()


@contextlib.contextmanager
def _processes(names):
    with contextlib.ExitStack() as stack:
        makers = dict.fromkeys(CONTENDERS, harness.fresh_process)
        makers[harness.RELEASE] = harness.release_process
        processes = {name: stack.enter_context(makers[name]()) for name in names}
        for name, process in processes.items():
            process.submit(_import, name).result()
        yield processes


def compare(processes, workload, runs, repeats):
    """Return each contender's figures on one workload."""
    counts = {name: REFERENCE_RUNS if name == "reference" else runs for name in processes}

    def call(name, workload):
        return processes[name].submit(_call, name, workload, counts[name]).result()

    # Only a first call compiles. One episode is enough to time that.
    short = workload._replace(episodes=1)
    first = {name: call(name, short)[0] - call(name, short)[0] for name in processes}
    for name in processes.keys() & {"JAX", "outside", "lj.run"}:  # a new length compiles again
        call(name, workload)
    rounds = [{name: call(name, workload) for name in processes} for _ in range(repeats)]
    figures = {}
    for name in processes:
        rates = [counts[name] * workload.episodes / one[name][0] for one in rounds]
        *_, regrets, memory = rounds[-1][name]
        figures[name] = {
            "episodes_per_second": float(np.median(rates)),
            "processor_seconds": float(np.median([one[name][1] for one in rounds])),
            "slowest": min(rates),
            "fastest": max(rates),
            "compile_seconds": max(first[name], 0),
            "peak_mebibytes": memory,
            "runs": counts[name],
            "mean_regret": regrets.mean(),
            "regret_deviation": regrets.std(),
        }
    return figures


def judge(report, name, figures):
    for contender, x in figures.items():
        print(
            f"{name:7}{contender:10}{x['episodes_per_second']:10,.0f} episodes/s "
            f"({x['slowest']:,.0f} to {x['fastest']:,.0f})  compile {x['compile_seconds']:.1f} s  "
            f"peak {x['peak_mebibytes']:,.0f} MiB  mean regret {x['mean_regret']:.1f}"
        )
    ours = figures["lj.sweep"]
    for (one, other), targets in TARGETS.items():
        if name in targets and {one, other} <= figures.keys():
            ratio = figures[one]["episodes_per_second"] / figures[other]["episodes_per_second"]
            report.require(f"{name}: speed of {one} against {other}", ratio, least=targets[name])
    if {"JAX", "lj.run"} <= figures.keys():
        ratio = figures["JAX"]["processor_seconds"] / figures["lj.run"]["processor_seconds"]
        report.require(f"{name}: speed of lj.run against JAX", ratio, least=RUN_AGAINST_JAX)
    for other in [contender for contender in figures if contender != "lj.sweep"]:
        error = ours["regret_deviation"] * np.sqrt(1 / ours["runs"] + 1 / figures[other]["runs"])
        distance = abs(ours["mean_regret"] - figures[other]["mean_regret"]) / error
        report.require(f"{name}: standard errors from {other}'s regret", distance, most=4)


def utilisation(name, rate, limits):
    operations = cost.operations(WORKLOADS[name], forward=name != "small")
    traffic = cost.own_bytes(WORKLOADS[name])
    return {
        "operations": operations,
        "bytes": traffic,
        "share_of_operations_limit": rate * operations / limits[0],
        "share_of_bytes_limit": rate * traffic / limits[1],
    }


def scaling(repeats):
    base, found = WORKLOADS["small"]._replace(episodes=200), {}
    with _processes(["NumPy", "Numba", "lj.sweep"]) as processes:
        for size, values in SCALING.items():
            for value in values:
                workload = base if size == "runs" else base._replace(**{size: value})
                figures = compare(processes, workload, value if size == "runs" else 64, repeats)
                rates = {name: x["episodes_per_second"] for name, x in figures.items()}
                found.setdefault(size, {})[value] = rates
                shown = "".join(f"{name:>10} {rate:9,.0f}" for name, rate in rates.items())
                print(f"{size:9}{value:6}{shown}{'  NumPy wins' * _numpy_wins(rates)}", flush=True)
    return found


def _numpy_wins(rates):
    return rates["NumPy"] > rates["lj.sweep"]


def rlberry(python):
    """Run the peer in its own environment, on 100 episodes of the small workload."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, harness.HERE.absolute() / "rlberry_peer.py", BONUS_SCALE, RIDGE]
        done = subprocess.run(
            list(map(str, command)), cwd=scratch, stdout=subprocess.PIPE, check=True
        )
    figures = json.loads(done.stdout.splitlines()[-1])
    print(f"small  rlberry   {figures['episodes_per_second']:10,.1f} episodes/s; {figures['note']}")
    return figures


def plot(figures, path):
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    top, bottom = figure.subfigures(2)
    colours = {name: f"C{i}" for i, name in enumerate(reversed(CONTENDERS))}
    workloads = figures["workloads"]
    for ax, name in zip(top.subplots(1, len(workloads), squeeze=False)[0], workloads, strict=True):
        for contender, x in workloads[name].items():
            rate = x["episodes_per_second"]
            spread = [[rate - x["slowest"]], [x["fastest"] - rate]]
            bar = ax.barh(contender, rate, xerr=spread, color=colours[contender])
            ax.bar_label(bar, [f" {rate:,.0f}"])
        ax.set(title=name, xlabel="episodes/s: median and range", xlim=(0, ax.get_xlim()[1] * 1.25))
        ax.locator_params(axis="x", nbins=4)
    for i, (size, points) in enumerate(figures.get("scaling", {}).items()):
        ax = bottom.add_subplot(1, len(SCALING), i + 1)
        for name in next(iter(points.values())):
            rates = [x[name] for x in points.values()]
            ax.loglog(list(points), rates, "o-", color=colours[name], label=name)
        ax.set(xlabel=size, ylabel="episodes/s")
        ax.set_xticks(list(points), list(map(str, points)), fontsize="small")
        ax.set_xticks([], minor=True)
        ax.legend(fontsize="small")
    figure.savefig(path, dpi=90)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--without", nargs="+", choices=list(CONTENDERS)[:-1], default=[])
    parser.add_argument("--no-scaling", action="store_true")
    parser.add_argument("--rlberry", metavar="PYTHON", help="an interpreter with rlberry-scool")
    arguments = parser.parse_args()
    with harness.fresh_process() as process:
        lanes = process.submit(_vector_lanes).result()
    report, limits = harness.Report("speed", arguments.out), cost.machine_limits(os.cpu_count())
    found = report.figures
    found["limits"] = {"operations_per_second": limits[0], "bytes_per_second": limits[1]}
    found["vector_lanes"], found["workloads"], found["cost"] = lanes, {}, {}
    for name in arguments.workloads:
        names = [x for x in CONTENDERS if x not in (*LEFT_OUT.get(name, ()), *arguments.without)]
        with _processes(names) as processes:
            runs = FEWER_RUNS.get(name, RUNS)
            figures = compare(processes, WORKLOADS[name], runs, arguments.repeats)
        judge(report, name, figures)
        found["workloads"][name] = figures
        rate = figures["lj.sweep"]["episodes_per_second"]
        if name in DENSE:
            found["cost"][name] = utilisation(name, rate, limits)
    if arguments.rlberry:
        found["rlberry"] = rlberry(os.path.abspath(arguments.rlberry))
    if not arguments.no_scaling:
        found["scaling"] = scaling(arguments.repeats)
    plot(found, arguments.out / "speed.png")
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
