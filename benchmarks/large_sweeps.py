"""A million runs within 2 GiB, and what two Dask workers cost against one process."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
from distributed import Client, LocalCluster
from workloads import BONUS_SCALE, RIDGE

import lsvi_jax as lj

AGENT = lj.LSVIUCB(BONUS_SCALE, RIDGE)


def _command(*words):
    from lsvi_jax.cli.main import main

    seconds, status = harness.timed(main, list(words))
    if status:
        raise subprocess.CalledProcessError(status, words)
    return seconds, harness.peak_mebibytes()


def million(report, repeats):
    """Run, store, join, summarise and plot, all in the measured process."""
    words = f"run random-linear --episodes 100 --seeds 1e6 --ridge {RIDGE} --no-progress --out"
    with tempfile.TemporaryDirectory() as out, harness.fresh_process() as process:
        seconds, memory = process.submit(_command, *words.split(), out).result()
        size = sum(path.stat().st_size for path in Path(out).rglob("*")) / 2**30
    report.figures["million"] = {"seconds": seconds, "gibibytes_on_disk": size}
    print(f"A million runs took {seconds:.0f} s and left {size:.1f} GiB on disk")
    report.require("MiB for a million runs", memory, most=2048)


def cluster(report, repeats):
    play = functools.partial(
        lj.sweep, lj.envs.random_linear(), AGENT, episodes=2000, seeds=4096, progress=False
    )
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as workers, Client(workers) as client:
        calls = {"local": play, "cluster": functools.partial(play, client=client)}
        seconds, _ = harness.interleaved(calls, repeats)
    report.figures["cluster_seconds"] = seconds
    report.require("overhead of two workers", seconds["cluster"] / seconds["local"] - 1, most=0.15)


if __name__ == "__main__":
    sys.exit(harness.run_parts("large_sweeps", __doc__, [million, cluster]))
