"""A study's directory: ordinary sweeps under `runs/`, and a study.json that lists them."""

import contextlib
import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from lsvi_jax.results.config import strict_json
from lsvi_jax.results.directory import RESULTS, Directory, IncompleteSweepError, atomic
from lsvi_jax.results.directory import load as load_sweep
from lsvi_jax.studies.entries import Entry, Key, at_choice, relabelled
from lsvi_jax.studies.plan import Job, Stage
from lsvi_jax.studies.study import Study

FORMAT_VERSION = 1
# What the command line adds to the directory.
TABLES = ("table.csv", "table.md", "table.tex")
FIGURES = ("regret.pdf", "regret.png", "sensitivity.pdf", "sensitivity.png")


def _folder_name(words: str, identity: Any) -> str:
    """Return a name that any file system takes, and that only an equal identity shares."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
    return f"{'-'.join(re.findall('[a-z0-9]+', words.lower()))[:32] or 'x'}-{digest}"


def _entry_path(key: Key) -> str:
    problem = _folder_name(key.problem, [key.env, key.parameters])
    return f"runs/{problem}/{_folder_name(key.agent, key.agent)}"


def sweep_path(key: Key, purpose: str, values: dict[str, Any], stage: Stage, episodes: int) -> str:
    """Return where a sweep goes. Another grid or length gets a place beside it.

    The seeds, the model and the agent are left out: `sweep` adds seeds, and refuses the others.
    """
    identity = [list(values.items()), stage.instances, stage.record_at, episodes]
    return f"{_entry_path(key)}/{_folder_name(purpose, identity)}"


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: np.array(x, np.float64).tolist() for name, x in values.items()}


class StudyDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        # study.json is written last, so it always lists sweeps that belong together.
        self.manifest, self.unfinished = self.path / "study.json", self.path / "study.unfinished"

    def exists(self) -> bool:
        return self.unfinished.exists() or self.manifest.exists()

    def knows(self, key: Key) -> bool:
        return (self.path / _entry_path(key)).exists()

    @contextlib.contextmanager
    def begun(self) -> Iterator[None]:
        """Mark the study as unfinished. A refusal leaves a finished one as it was."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file; the output must be a directory")
        names = ("sweep.json", RESULTS, *TABLES, *FIGURES)
        if (taken := [n for n in names if (self.path / n).exists()]) and not self.exists():
            raise ValueError(
                f"{self.path / taken[0]} is in the way and is not from a study. Choose another "
                "directory"
            )
        if self.manifest.exists():
            self._read()  # a stranger's file or a newer format must not be overwritten
        self.path.mkdir(parents=True, exist_ok=True)
        finished = self.manifest.exists() and not self.unfinished.exists()
        self.unfinished.touch()
        try:
            yield
        except (ValueError, TypeError):
            if finished:
                self.unfinished.unlink(missing_ok=True)
            raise

    def holds(self, path: str, stage: Stage) -> bool:
        """Whether a sweep has finished with all the seeds of a stage."""
        stored = Directory(self.path / path).finished()
        return stored is not None and bool(np.isin(stage.seed_values, stored.seed_values).all())

    def finish(self, jobs: Sequence[Job], study: Study, episodes: int) -> None:
        def place(key: Key, purpose: str, values: dict[str, Any], stage: Stage | None) -> Any:
            return stage and {
                "path": sweep_path(key, purpose, values, stage, episodes),
                "instances": stage.instances,
                "seeds": stage.seeds,
            }

        entries = [
            {
                **job.key._asdict(),
                "grid": job.grid,
                "chosen": entry.chosen,
                "selection": place(job.key, "selection", job.grid, job.selection),
                "evaluation": place(job.key, "evaluation", entry.chosen, job.evaluation),
            }
            for job, entry in zip(jobs, study._entries, strict=True)
        ]
        settings = {"level": study.level, "solved_within": study.solved_within}
        text = strict_json({"format_version": FORMAT_VERSION, **settings, "entries": entries})
        with atomic(self.manifest) as temporary:
            temporary.write_text(text, "utf-8")
        self.unfinished.unlink(missing_ok=True)

    def _read(self) -> dict[str, Any]:
        try:
            stored = dict(json.loads(self.manifest.read_text("utf-8")))
            version = stored["format_version"]
        except (ValueError, TypeError, KeyError) as error:
            raise self._damaged(error) from error
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{self.manifest} has format {version}, and this lsvi_jax reads format "
                f"{FORMAT_VERSION}. Upgrade lsvi_jax"
            )
        return stored

    def _damaged(self, error: Exception) -> ValueError:
        return ValueError(
            f"{self.manifest} is damaged or is not from lsvi_jax ({error!r}). Move it away; the "
            "same comparison then rebuilds it from the stored runs"
        )

    def _sweep(self, path: str, instances: list[int] | None, seeds: int | list[int]) -> xr.Dataset:
        if not (results := self.path / path / RESULTS).exists():
            raise ValueError(f"{results} is missing. Run the same comparison again to rebuild it")
        # A later call may have added seeds to some of the sweeps.
        wanted = Stage(None, instances, seeds, None).seed_values
        return relabelled(load_sweep(results).sel(seed=wanted), instances)

    def load(self) -> Study:
        if not self.manifest.exists():
            raise IncompleteSweepError(
                f"the study in {self.path} is incomplete. Run the same comparison again, or its "
                "other shards, to finish it"
            )
        stored = self._read()
        if self.unfinished.exists():
            warnings.warn(
                f"the latest comparison in {self.path} has not finished; this is the one before",
                stacklevel=3,
            )
        try:
            entries = [
                Entry(
                    Key(*(one[name] for name in Key._fields)),
                    _numbers(one["grid"]),
                    _numbers(one["chosen"]),
                    self._sweep(**one["selection"]) if one["selection"] else None,
                    at_choice(self._sweep(**one["evaluation"])),
                )
                for one in stored["entries"]
            ]
            return Study(entries, stored["level"], stored["solved_within"])
        except (KeyError, TypeError) as error:
            raise self._damaged(error) from error


def load(directory: str | os.PathLike[str]) -> Any:
    """Open what `sweep(out=directory)` or `compare(out=directory)` stored, or a results.nc.

    A sweep gives its Dataset, and a comparison its Study. A sweep's shards are joined, and
    unfinished work raises a ValueError that says what is missing. A large Dataset stays on disk
    and is read as it is indexed.
    """
    folder = StudyDirectory(directory)
    return folder.load() if folder.exists() else load_sweep(directory)
