"""A study's directory: ordinary sweeps under `runs/`, and a study.json that lists them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lsvi_jax.results.config import require_known_format, strict_json
from lsvi_jax.results.directory import DESCENT, RESULTS, Directory, IncompleteSweepError, atomic
from lsvi_jax.results.directory import load as load_sweep
from lsvi_jax.studies.entries import Entry, Key, Stage, StudyJob, at_choice, relabelled
from lsvi_jax.studies.study import Study

if TYPE_CHECKING:
    from lsvi_jax.tuning.result import Tuning

FORMAT_VERSION = 2  # format 1 has no `measures`
# What the command line adds to the directory.
TABLES = ("table.csv", "table.md", "table.tex")
FIGURES = ("regret.pdf", "regret.png", "sensitivity.pdf", "sensitivity.png")
_WINDOWS_PATH = 260  # characters, unless long paths are enabled
_BELOW_ENTRY = 75  # the most that a sweep's folder and its files add to an entry's path


def _folder_name(words: str, identity: object) -> str:
    """Return a name that any file system takes, and that only an equal identity shares."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
    return f"{'-'.join(re.findall('[a-z0-9]+', words.lower()))[:32] or 'x'}-{digest}"


def _entry_path(key: Key) -> str:
    problem = _folder_name(key.problem, [key.env, key.parameters])
    return f"runs/{problem}/{_folder_name(key.agent, key.agent)}"


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: np.array(x, np.float64).tolist() for name, x in values.items()}


class StudyDirectory:
    def __init__(
        self, path: str | os.PathLike[str], episodes: int = 0, *, observed: bool = False
    ) -> None:
        self.path, self.episodes, self.observed = Path(path).expanduser(), episodes, observed
        # study.json is written last, so it always lists sweeps that belong together.
        self.manifest, self.unfinished = self.path / "study.json", self.path / "study.unfinished"

    def exists(self) -> bool:
        return self.unfinished.exists() or self.manifest.exists()

    def knows(self, key: Key) -> bool:
        return (self.path / _entry_path(key)).exists()

    def place(self, key: Key, purpose: str, values: dict[str, Any], stage: Stage) -> str:
        """Return where a sweep goes. Another grid or length gets a place beside it.

        The seeds, the model and the agent are left out: `sweep` adds seeds, and refuses the others.
        """
        identity = [list(values.items()), stage.instances, stage.record_at, self.episodes]
        identity += ["observed"] * self.observed
        return f"{_entry_path(key)}/{_folder_name(purpose, identity)}"

    def how_to_redo(self, key: Key) -> str:
        problem, agent = (entry := self.path / _entry_path(key)).parent, entry.name
        return (
            f"To run only this agent again, give it a new name or delete "
            f"{problem.parent / '*' / agent}. If the problem has changed, give that a new name or "
            f"delete {problem}"
        )

    def _require_short_paths(self, jobs: Sequence[StudyJob]) -> None:
        """Try the longest path now, and not when the first runs are to be saved."""
        longest = max(len(_entry_path(job.key)) for job in jobs) + _BELOW_ENTRY
        if (total := len(str(self.path.absolute())) + 1 + longest) < _WINDOWS_PATH:
            return
        with tempfile.TemporaryDirectory(dir=self.path) as trial:
            half = "x" * ((longest - len(Path(trial).name)) // 2)
            try:
                Path(trial, half).mkdir()
                Path(trial, half, half).touch()
            except OSError as error:
                raise ValueError(
                    f"the study's paths would have {total} characters, too many for this system. "
                    "Choose a shorter out=, or shorter names, or enable long paths in Windows"
                ) from error

    @contextlib.contextmanager
    def begun(self, jobs: Sequence[StudyJob]) -> Iterator[None]:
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
        self._require_short_paths(jobs)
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

    def finish(self, jobs: Sequence[StudyJob], study: Study) -> None:
        def place(key: Key, purpose: str, values: dict[str, Any], stage: Stage | None) -> object:
            return stage and {
                "path": self.place(key, purpose, values, stage),
                "instances": stage.instances,
                "seeds": stage.seeds,
            }

        entries = [
            {
                **job.key._asdict(),
                "grid": job.grid,
                "chosen": entry.chosen,
                "at_limit": entry.at_limit,
                "selection": place(job.key, "selection", job.grid, job.selection),
                "evaluation": place(job.key, "evaluation", entry.chosen, job.evaluation),
            }
            for job, entry in zip(jobs, study._entries, strict=True)
        ]
        settings: dict[str, Any] = {"level": study.level, "solved_within": study.solved_within}
        settings |= {"measures": list(study._measures.items()), "units": study._units}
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
        require_known_format(version, self.manifest, FORMAT_VERSION)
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
        wanted = Stage((), instances, seeds, None).seed_values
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
                    one.get("at_limit", ()),
                )
                for one in stored["entries"]
            ]
            measures = dict(stored.get("measures", [(None, None)]))
            shown = {"_measures": measures, "_units": stored.get("units", {})}
            return Study(entries, stored["level"], stored["solved_within"], **shown)
        except (KeyError, TypeError) as error:
            raise self._damaged(error) from error


def load(directory: str | os.PathLike[str]) -> xr.Dataset | Study | Tuning:
    """Open what `sweep`, `compare` or `tune` stored with `out=directory`, or a results.nc.

    They give a Dataset, a Study and a Tuning. A sweep's shards are joined, and unfinished work
    raises a ValueError that says what is missing. A large Dataset stays on disk and is read as it
    is indexed.
    """
    folder = StudyDirectory(directory)
    if (folder.path / DESCENT).exists() and not (folder.path / "sweep.json").exists():
        from lsvi_jax.tuning.result import load_tuning  # a tuning holds agents, which need JAX

        return load_tuning(folder.path)
    return folder.load() if folder.exists() else load_sweep(directory)
