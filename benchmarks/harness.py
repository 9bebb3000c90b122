"""What the benchmarks share: interleaved timing, fresh processes, targets and the JSON record."""

import argparse
import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cpuinfo
import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "yardsticks"))
os.environ["LSVI_JAX_CACHE_SIZE"] = "0"  # or a stored program would pass for a quick compilation
RELEASE = "1a8b20a"  # the baseline commit, against which speed must not fall
_LIBRARIES = ("lsvi-jax", "jax", "jaxlib", "numpy", "numba", "distributed", "optuna")


class _WithoutAvx512(argparse.Action):
    """stand in for a CPU without AVX-512; XLA's matrix products still use it"""

    def __call__(self, *_):
        flags, limit = os.environ.get("XLA_FLAGS", ""), " --xla_cpu_max_isa=AVX2"
        if not flags.endswith(limit):  # the libraries read these on import, so start again
            limits = {"XLA_FLAGS": flags + limit, "OPENBLAS_CORETYPE": "Haswell"}
            limits |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
            sys.exit(subprocess.call(sys.orig_argv, env=os.environ | limits))


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--out", type=Path, default=HERE / "out", help="a directory for the results")
    made.add_argument("--repeats", type=int, default=5, help="repetitions behind each figure")
    made.add_argument("--avx2", action=_WithoutAvx512, nargs=0, help=_WithoutAvx512.__doc__)
    return made


def timed(function, *arguments, **options):
    """Return (seconds, result)."""
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def interleaved(calls, repeats, clock=time.perf_counter):
    """Warm each call up, then time them in turn, so that a slow spell hits all alike.

    Return the median seconds of each, and its last result.
    """
    results = {name: call() for name, call in calls.items()}
    times = {name: [] for name in calls}
    for turn in range(repeats):
        # In a fixed order, one call would always find the cache as the same other one left it.
        for name in random.Random(turn).sample(list(calls), len(calls)):
            began, results[name] = clock(), calls[name]()
            times[name].append(clock() - began)
    return {name: float(np.median(x)) for name, x in times.items()}, results


def fresh_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@contextlib.contextmanager
def release_tree(commit=RELEASE):
    """Yield a directory whose `lsvi_jax` is that commit's, taken from the git history."""
    archive = ["git", "archive", commit, "lsvi_jax"]
    files = subprocess.run(archive, cwd=HERE.parent, stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory() as root:
        subprocess.run(["tar", "-xC", root], input=files, check=True)
        yield root


@contextlib.contextmanager
def release_process():
    with release_tree() as root, fresh_process() as process:
        process.submit(_import_from, root).result()
        yield process


def _import_from(root):
    sys.path.insert(0, root)
    if not __import__("lsvi_jax").__file__.startswith(root):
        raise RuntimeError("lsvi_jax was imported before its release could be")


def peak_mebibytes():
    """Return this process's largest resident size. Linux only."""
    # Unlike ru_maxrss, this is not inherited from the parent.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


class Report:
    """Collects figures and verdicts, and stores them with the hardware and the versions."""

    def __init__(self, name, directory):
        directory.mkdir(parents=True, exist_ok=True)
        self.path, self.figures, self.targets = directory / f"{name}.json", {}, []

    def require(self, claim, value, *, least=-np.inf, most=np.inf):
        met = bool(least <= value <= most)
        bound = f"at least {least:,g}" if most == np.inf else f"at most {most:,g}"
        self.targets.append({"claim": claim, "value": float(value), "target": bound, "met": met})
        print(f"{'met   ' if met else 'MISSED'} {claim}: {value:,.4g} ({bound})", flush=True)

    def finish(self):
        """Write the JSON file, and return the exit status."""
        installed = {d.name: d.version for d in importlib.metadata.distributions()}
        record = {
            "hardware": {"cpu": cpuinfo.get_cpu_info()["brand_raw"], "cores": os.cpu_count()},
            "versions": {"python": platform.python_version()}
            | {name: installed[name] for name in _LIBRARIES if name in installed},
            **self.figures,
            "targets": self.targets,
        }
        self.path.write_text(json.dumps(record, indent=1) + "\n")
        print(f"Wrote {self.path}")
        return int(not all(target["met"] for target in self.targets))


def run_parts(name, description, parts, optional=()):
    """Call each `part(report, repeats)`, or those chosen by --only, and return the exit status."""
    named, options = {part.__name__: part for part in (*parts, *optional)}, parser(description)
    options.add_argument("--only", nargs="+", choices=named, default=list(named)[: len(parts)])
    arguments = options.parse_args()
    report = Report(name, arguments.out)
    for part in arguments.only:
        named[part](report, arguments.repeats)
    return report.finish()
