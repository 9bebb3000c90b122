"""On a GPU: run the accuracy tests, time the medium workload and compare with the bandwidth."""

import functools
import subprocess
import sys

import cost
import harness
import jax
import jax.numpy as jnp
from workloads import BONUS_SCALE, RIDGE, WORKLOADS, simplex_model

import lsvi_jax as lj

H100_TARGET = 2e6  # episodes per second with 65,536 runs, estimated from memory traffic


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
    arguments = parser.parse_args()
    report = harness.Report("gpu", arguments.out)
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
    if "H100" in device.device_kind:
        report.require("episodes per second on an H100", rate, least=H100_TARGET)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
