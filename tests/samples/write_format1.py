"""Write the archives in format1/. It runs on commit 79ffe99, and is kept to show their origin.

Each archive holds `stored/`, a sweep's directory, and `continued.nc`, what that commit made of it.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from experiments import COMMANDS, INTERRUPTED, LARGE

import lsvi_jax as lj
from lsvi_jax.cli.main import main
from lsvi_jax.sweeps import checkpoints, workers

HERE = Path(__file__).parent / "format1"
accept = checkpoints.Saver.accept


def interrupting(self, piece):
    accept(self, piece)
    if piece.done >= self.config.episodes * 0.35:
        raise KeyboardInterrupt


def archive(name, root, settings):
    copy = shutil.copytree(root / "stored", root / "copy")
    lj.sweep(**settings, out=copy)
    (copy / "results.nc").rename(root / "continued.nc")
    shutil.rmtree(copy)
    shutil.make_archive(HERE / name, "zip", root)


with tempfile.TemporaryDirectory() as scratch:
    for name, (settings, stored, continued) in LARGE.items():
        root = Path(scratch, name)
        lj.sweep(**settings, episodes=stored, out=root / "stored")
        archive(name, root, settings | {"episodes": continued})
    for name, settings in INTERRUPTED.items():
        root = Path(scratch, name)
        with (
            mock.patch.object(checkpoints.Saver, "accept", interrupting),
            mock.patch.object(workers.Threads, "task_seconds", 0),
            contextlib.suppress(KeyboardInterrupt),
        ):
            lj.sweep(**settings, out=root / "stored")
        archive(name, root, settings)
    for name, words in COMMANDS.items():
        main([*words.split(), "--out", f"{scratch}/{name}/stored"])
        shutil.make_archive(HERE / name, "zip", Path(scratch, name))
