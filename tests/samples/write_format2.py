"""Write the archives in format2/. It runs on commit da2ac4e, and is kept to show their origin.

Each archive holds `stored/`, and what that commit made of continuing it. In tests/, with that
commit's package on the path: `python -m samples.write_format2`.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from samples.experiments2 import COMMAND, STOPPED, STUDY, SWEEPS, TUNINGS

import lsvi_jax as lj
from lsvi_jax.cli.main import main
from lsvi_jax.sweeps import checkpoints, workers
from lsvi_jax.tuning.journal import Journal

HERE = Path(__file__).parent / "format2"


@contextlib.contextmanager
def archive(name):
    with tempfile.TemporaryDirectory() as root:
        yield Path(root)
        shutil.rmtree(Path(root, "copy"), ignore_errors=True)
        shutil.make_archive(HERE / name, "zip", root)


def copied(root):
    return shutil.copytree(root / "stored", root / "copy")


@contextlib.contextmanager
def interrupted(cls, name, when):
    """Press Ctrl-C after the call of a method that meets a condition."""
    method = getattr(cls, name)

    def interrupting(*arguments):
        method(*arguments)
        if when(*arguments):
            raise KeyboardInterrupt

    with mock.patch.object(cls, name, interrupting), contextlib.suppress(KeyboardInterrupt):
        yield


def continue_sweep(root, settings, episodes):
    out = copied(root)
    for seeds in (2, 3):
        lj.sweep(**settings, episodes=episodes, seeds=seeds, out=out)
    (out / "results.nc").rename(root / "continued.nc")


for name, (settings, stored, continued) in SWEEPS.items():
    with archive(name) as root:
        lj.sweep(**settings, episodes=stored, seeds=2, out=root / "stored")
        continue_sweep(root, settings, continued)

for name, settings in STOPPED.items():
    with archive(name) as root:
        with (
            mock.patch.object(workers.Threads, "task_seconds", 0),  # blocks of 100 episodes
            mock.patch("joblib.cpu_count", return_value=1),  # both seeds in one piece
            interrupted(checkpoints.Saver, "accept", lambda saver, piece: piece.done == 300),
        ):
            lj.sweep(**settings, episodes=520, seeds=2, out=root / "stored")
        continue_sweep(root, settings, 520)

with archive("study") as root:
    lj.compare(**STUDY, seeds=2, out=root / "stored").table.to_csv(root / "stored.csv")
    lj.compare(**STUDY, seeds=3, out=copied(root)).table.to_csv(root / "continued.csv")

for name, (settings, stored) in TUNINGS.items():
    with archive(name) as root:
        with interrupted(Journal, "add", lambda self, *_, n=stored: len(self._losses) == n < 6):
            lj.tune(**settings, out=root / "stored")
        tuned = lj.tune(**settings, out=copied(root))
        ends = {"before": tuned.before.mean, "after": tuned.after.mean}
        tuned.history.assign(ends).to_netcdf(root / "continued.nc", engine="h5netcdf")

with archive("tune_command") as root:
    main([*COMMAND.split(), "--out", f"{root}/stored"])
