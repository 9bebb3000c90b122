"""Time whole processes, from Enter to a study's table and figure, against a baseline commit."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np

BASELINE = "da2ac4e"
STUDY = """
import sys
import warnings

import lsvi_jax as lj

warnings.filterwarnings("ignore", message=".*grid")
scales = [0.01, 0.1, 0.3, 1, 3]
agents = {
    "UCB": (lj.LSVIUCB(ridge=0.001), {"bonus_scale": scales}),
    "RLSVI": (lj.RLSVI(), {"noise_scale": scales}),
    "greedy": (lj.EpsilonGreedy(), {"epsilon": [0.01, 0.03, 0.1, 0.3, 1]}),
}
if "edited" in sys.argv:
    agents["UCB"] = lj.LSVIUCB(ridge=0.001, tight_cap=True), agents["UCB"][1]
envs = {
    "river": lj.envs.river_swim(),
    "lock": lj.envs.combination_lock(6),
    "linear": lj.envs.random_linear(),
}
study = lj.compare(envs, agents, episodes=1000, seeds=48, progress=False)
study.to_latex()
study.plot().savefig("regret.png")
print(*study.table["final"])
"""


def _seconds(words, directory, **variables):
    """Run Python in a directory, with its cache there. Return the time and what it printed."""
    env = os.environ | {"LSVI_JAX_CACHE_DIR": directory, "LSVI_JAX_CACHE_SIZE": ""} | variables
    options = {"cwd": directory, "env": env, "check": True, "stdout": subprocess.PIPE}
    seconds, done = harness.timed(subprocess.run, [sys.executable, *words], **options)
    return seconds, done.stdout


def study(report, repeats):
    """The baseline keeps no programs on disk, so one process of it stands for both of ours."""
    times = {name: [] for name in ("release", "first", "second", "edited")}
    with harness.release_tree(BASELINE) as release:
        _seconds(["-c", "import lsvi_jax"], release)  # writes its bytecode
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, "study.py").write_text(STUDY)
                found = {"release": _seconds(["study.py"], scratch, PYTHONPATH=release)}
                found |= {name: _seconds(["study.py", name], scratch) for name in list(times)[1:]}
            for name, (seconds, _) in found.items():
                times[name].append(seconds)
    seconds = report.figures["study_seconds"] = {k: float(np.median(x)) for k, x in times.items()}
    print(", ".join(f"{name} {x:.1f} s" for name, x in seconds.items()))
    finals = {name: np.array(printed.split(), float) for name, (_, printed) in found.items()}
    for name, least in ("first", 2.2), ("second", 4):
        gain = seconds["release"] / seconds[name]
        report.require(f"{name} process: speed against {BASELINE}", gain, least=least)
        change = np.abs(finals[name] / finals["release"] - 1).max()
        report.require(f"{name} process: largest relative change of a regret", change, most=0.05)


def imports(report, repeats):
    commands = {
        "import jax": ["-c", "import jax"],
        "import lsvi_jax": ["-c", "import lsvi_jax"],
        "lsvi-jax --help": ["-m", "lsvi_jax", "--help"],
        "ready to sweep": ["-c", "import lsvi_jax as lj; lj.sweep, lj.LSVIUCB, lj.envs"],
    }
    with tempfile.TemporaryDirectory() as scratch:
        calls = {name: lambda x=words: _seconds(x, scratch) for name, words in commands.items()}
        seconds = report.figures["import_seconds"] = harness.interleaved(calls, repeats)[0]
    print(", ".join(f"{name} {x:.2f} s" for name, x in seconds.items()))
    for name in ("import lsvi_jax", "lsvi-jax --help"):
        report.require(f"{name}: time over JAX's", seconds[name] / seconds["import jax"], most=1.5)


if __name__ == "__main__":
    sys.exit(harness.run_parts("first_result", __doc__, [imports, study]))
