"""On a GPU: run the accuracy tests, time the medium workload and compare with the bandwidth.

With --compile-only, no card is needed: compile for an H100 and count the work in each program.
"""

import functools
import subprocess
import sys
import warnings

import cost
import harness
import jax
import jax.numpy as jnp
from workloads import BONUS_SCALE, RIDGE, WORKLOADS, simplex_model

import lsvi_jax as lj
from lsvi_jax.backends.executables import memory_of
from lsvi_jax.backends.layouts import SlowLayoutWarning
from lsvi_jax.cli.names import AGENTS

COMPILED_RUNS = 16384
# Kernel launches in an episode, and bytes moved in an episode of one run.
BUDGETS = {
    "river": (250, 22_000),
    "small": (250, 80_000),
    "medium": (1000, 1_400_000),
    "small, by lj.run": (250, 80_000),
    "simulator": (1000, 1_650_000),
}


def counts(report):
    import h100

    small, medium = (lj.LinearMDP(*simplex_model(*WORKLOADS[x][:4])) for x in ("small", "medium"))
    cases = {
        "river": (h100.compiled_sweep, lj.envs.river_swim(), 2000),
        "small": (h100.compiled_sweep, small, 2000),
        "medium": (h100.compiled_sweep, medium, 250),
        "small, by lj.run": (h100.compiled_run, small, 2000),
        "simulator": (h100.compiled_sweep, lj.envs.continuous_linear(), 256),
    }
    for name, (most_launches, most_bytes) in BUDGETS.items():
        compiled, env, episodes = cases[name]
        program, tile = compiled(env, lj.LSVIUCB(BONUS_SCALE, RIDGE), episodes, COMPILED_RUNS)
        kernels, tiles = h100.kernels(program), -(-COMPILED_RUNS // tile)
        launches, moved = (
            sum(k.launches for k in kernels),
            sum(k.launches * k.moved for k in kernels),
        )
        report.require(f"{name}: kernel launches in an episode", launches, most=most_launches)
        report.require(f"{name}: bytes in an episode of a run", moved // tile, most=most_bytes)
        high, low = (COMPILED_RUNS / tiles / seconds for seconds in h100.episode_seconds(kernels))
        memory = memory_of(program) // tile
        report.figures[name] = {"tile": tile, "memory": memory, "estimate": [low, high]}
        print(
            f"       {tiles} x {tile:,} runs of {memory:,} bytes; estimated {low:,.0f} to "
            f"{high:,.0f} episodes/s"
        )


def every_branch():
    """Compile each built-in agent, a simulator and a gradient. What cannot be compiled raises."""
    import h100

    dense, table = lj.envs.random_linear(5, 3, 4, 2), lj.envs.river_swim(4, 2)
    sparse = lj.envs.river_swim(12, 2)  # which counts its next states in slots
    homes = {"linucb": lj.envs.linear_bandit(3, 2), "ucbvi": sparse, "psrl": table}
    homes |= {
        "decoder-ucb": lj.envs.rotated_lock(2),
        "lscvi-ucb": lj.interactions.Continuing(table),
    }
    cases = [(homes.get(name, dense), kind()) for name, kind in AGENTS.items()]
    cases += [(lj.envs.continuous_linear(horizon=2), lj.LSVIUCB(replan_growth=2))]
    cases += [(lj.envs.image_lock(2), lj.LSVIUCB())]  # per-action features
    cases += [(lj.envs.random_linear(260, 2, 3, 2), lj.LSVIUCB())]  # reads reached states only
    for env, agent in cases:
        h100.compiled_sweep(env, agent, 64, 256)
        print(f"compiled {type(agent).__name__} on {env!r}", flush=True)
    h100.compiled_gradient(dense, lj.LSVIUCB(temperature=0.1), 60, 256)
    print("compiled the gradient of lj.run", flush=True)


def copy_rate(repeats):
    """Return the bytes per second, read and written, of a pass over 1 GiB."""
    data, bump = jnp.zeros(2**28, jnp.float32), jax.jit(lambda x: x + 1, donate_argnums=0)

    def one_pass():
        nonlocal data
        data = bump(data).block_until_ready()

    seconds, _ = harness.interleaved({"pass": one_pass}, repeats)
    return 2 * data.nbytes / seconds["pass"]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--runs", type=int, default=65536)
    parser.add_argument("--rehearse", action="store_true", help="use the GPU's layout on a CPU")
    parser.add_argument("--compile-only", action="store_true", help="needs the compile-gpu extra")
    arguments = parser.parse_args()
    report = harness.Report("gpu", arguments.out)
    warnings.simplefilter("error", SlowLayoutWarning)
    if arguments.compile_only:
        jax.config.update("jax_platforms", "cpu")
        counts(report)
        every_branch()
        return report.finish()
    # First, since this process will take most of the card's memory.
    tests = [sys.executable, "-m", "pytest", "-q", "tests/test_accuracy.py"]
    status = subprocess.run(tests, cwd=harness.HERE.parent).returncode
    report.require("exit status of the accuracy tests", status, most=0)
    device = jax.local_devices()[0]
    if device.platform == "cpu" and not arguments.rehearse:
        sys.exit('JAX sees no GPU. Install the cuda extra: pip install ".[cuda]"')

    workload = WORKLOADS["medium"]
    mdp, agent = lj.LinearMDP(*simplex_model(*workload[:4])), lj.LSVIUCB(BONUS_SCALE, RIDGE)
    settings = {"episodes": workload.episodes, "seeds": arguments.runs, "layout": "wide"}
    play = functools.partial(lj.sweep, mdp, agent, **settings, progress=False)
    seconds, results = harness.interleaved({"sweep": play}, arguments.repeats)
    rate = arguments.runs * workload.episodes / seconds["sweep"] / jax.local_device_count()
    achieved, limit = rate * cost.own_bytes(workload), copy_rate(arguments.repeats)
    report.figures = {
        "device": device.device_kind,
        "runs": arguments.runs,
        "episodes_per_second": rate,
        "mean_regret": float(results["sweep"]["regret"][:, -1].mean()),
        "bytes_per_second": achieved,
        "device_bytes_per_second": limit,
    }
    print(
        f"{device.device_kind}: {rate:,.0f} episodes/s on each device, {achieved / 1e9:,.0f} GB/s "
        f"of the {limit / 1e9:,.0f} GB/s that it streams ({achieved / limit:.0%})"
    )
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
