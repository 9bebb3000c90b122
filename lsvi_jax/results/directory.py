"""A sweep's directory: its configuration, its pieces, and the dataset joined from them.

Files appear only by renaming, and a piece never changes, so a crash or a second process can cost
work but cannot corrupt anything.
"""

import contextlib
import dataclasses
import gc
import os
import platform
import re
import shutil
import time
import uuid
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import xarray as xr
from filelock import FileLock, Timeout

from lsvi_jax.results import pieces
from lsvi_jax.results.config import CodeAt, Config
from lsvi_jax.results.dataset import RESULTS, open_netcdf, stored_attributes, write_netcdf
from lsvi_jax.results.pieces import DamagedPieceError, Piece

DESCENT = "descent.npz"  # a tuning's own file
_OUTPUTS = (RESULTS, "summary.csv", "regret.png", "pieces")
_WINDOWS_PATH = 248  # the length at which it refuses a folder; a file may have 12 more characters
_ABANDONED_SECONDS = 24 * 3600
# Plays stored runs of some agents again. Returns which of them differ, for each that it refuses.
Replay = Callable[["Directory", Config, list[str]], dict[str, np.ndarray]]


class IncompleteSweepError(ValueError):
    """Some runs of a stored sweep are not finished."""


@contextlib.contextmanager
def atomic(path: Path, owner: str = "") -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is safely on disk."""
    temporary = path.with_name(f".{owner}-{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.part")
    try:
        with _explaining_long_paths():
            yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        _replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _replace(temporary: Path, path: Path) -> None:
    """Rename a file over another, which Windows refuses while anything has the other open."""
    for pause in (0, 0.1, 0.5):
        with contextlib.suppress(PermissionError):
            temporary.replace(path)
            return
        gc.collect()  # a result that was dropped may still wait for the collector
        time.sleep(pause)  # and another shard reads only for a moment
    raise PermissionError(
        f"{path} cannot be replaced: it is protected, or still open. Close any program that shows "
        "it, `del` any result that was read from it, and try again. Finished runs are saved"
    )


@contextlib.contextmanager
def _explaining_long_paths() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:  # which is all that Windows says
        if (length := len(os.path.abspath(error.filename or ""))) < _WINDOWS_PATH:
            raise
        raise OSError(
            f"{error.filename} cannot be made. It has {length} characters, more than Windows takes "
            "unless long paths are enabled. Choose a directory with a shorter path"
        ) from error


def _host() -> str:
    return f"{zlib.crc32(platform.node().encode()):08x}"


def _remove_if_abandoned(part: Path) -> None:
    """Delete a temporary file if its writer has died, or has not touched it for a day.

    Holding a lock does not show that, since on some file systems a lock binds one node only.
    """
    writer = re.search(rf"-{_host()}-(\d+)-", part.name)
    with contextlib.suppress(OSError):
        idle = time.time() - part.stat().st_mtime
        if idle > _ABANDONED_SECONDS or (writer and not psutil.pid_exists(int(writer[1]))):
            part.unlink()


def shard_runs(runs: int, index: int, count: int) -> range:
    return range(runs * index // count, runs * (index + 1) // count)


class Survey(NamedTuple):
    """For each run, the stored piece that has got furthest."""

    files: list[Path]
    source: np.ndarray  # an index into `files`, or −1
    done: np.ndarray
    spare: list[Path]  # pieces whose every run is in this sweep, and further along elsewhere
    libraries: frozenset[tuple[str, str]]  # those behind the pieces in use

    def pieces(self, config: Config, wanted: np.ndarray, *, state: bool) -> Iterator[Piece]:
        """Yield the stored progress of the runs marked in `wanted`, each exactly once."""
        for i in np.unique(self.source[wanted & (self.source >= 0)]):
            piece = pieces.read(self.files[i], config, state=state)
            assert piece is not None
            runs = piece.runs
            rows = np.flatnonzero((runs >= 0) & wanted[runs] & (self.source[runs] == i))
            yield piece.rows(rows[np.argsort(runs[rows])])


class Directory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest, self.results = self.path / "sweep.json", self.path / RESULTS
        self.pieces = self.path / "pieces"

    @contextlib.contextmanager
    def _lock(self, name: str, *, blocking: bool = True) -> Iterator[bool]:
        """Yield whether the lock is held. Where there are none, nothing of others is deleted."""
        # A marker file in its place would outlive a killed job, and block the next one.
        lock = FileLock(self.pieces / f".{name}.lock", fallback_to_soft=False)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock.acquire(blocking=blocking))
            except Timeout:
                raise ValueError(
                    f"another process is already running this sweep in {self.path}. Wait for it, "
                    "or give each process its own shard"
                ) from None
            except OSError:  # there are no locks here, for which each system has its own error
                pass
            yield lock.is_locked

    def requested(self) -> Config | None:
        """Return the configuration of the latest sweep begun here."""
        if not self.manifest.exists():
            return None
        return Config.from_json(self.manifest.read_text("utf-8", "replace"), self.manifest)

    def finished(self) -> Config | None:
        """Return the configuration of the joined dataset, if that is there and readable."""
        try:
            return Config.from_json(stored_attributes(self.results)["config"], self.results)
        except (ValueError, KeyError):
            return None

    def stored(self) -> Config | None:
        """Return whichever of the two is there and readable."""
        with contextlib.suppress(ValueError):
            return self.requested() or self.finished()
        return self.finished()

    def joined(self, runs: np.ndarray) -> list[Piece]:
        """Return some runs of the joined dataset, each as a piece without a state."""
        result, config = open_netcdf(self.results), self.finished()
        assert config is not None

        def piece(run: int) -> Piece:
            own = result.isel(dict(zip(config.sizes, np.unravel_index(run, shape), strict=True)))
            records = {str(k): x.values[None] for k, x in own.items() if "episode" in x.dims}
            return Piece(np.array([run]), config.episodes, records)

        shape = tuple(config.sizes.values())
        return list(map(piece, runs))

    def _admit(self, config: Config) -> tuple[Config | None, Config | None]:
        """Refuse what would mix or lose runs. Return the latest and the finished configuration."""
        finished = self.finished()
        try:
            stored = self.requested() or finished
        except ValueError:
            if (stored := finished) is None:
                raise
        if stored is None:
            for name in _OUTPUTS:
                path = self.path / name
                if path.is_file() or any(path.glob("*.npz")):
                    raise ValueError(
                        f"{path} is in the way and is not from a sweep that lsvi_jax can "
                        "identify. Choose another directory"
                    )
        else:
            config.require_same(finished or stored, self.path, None)
            config.require_same(stored, self.path, None)
        if finished is not None and (lost := config.losses(finished)):
            raise ValueError(
                f"{self.path} holds a larger sweep, and this one would drop {' and '.join(lost)}. "
                "Load it and select from it, or choose another directory"
            )
        return stored, finished

    @contextlib.contextmanager
    def claimed(
        self, config: Config, owner: str, code_at: CodeAt | None, replay: Replay
    ) -> Iterator[Config]:
        """Register `config` and yield it as stored, holding the lock of the shard `owner`.

        Shards take turns at this, so only the first one replays.
        """
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file; the output must be a directory")
        self._admit(config)  # before anything is created in what may be a stranger's directory
        with _explaining_long_paths():
            self.pieces.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as running:
            with self._lock("directory") as alone:
                if (stored := self._admit(config)[0]) is not None:
                    if doubted := config.require_same(stored, self.path, code_at):
                        self._require_idle(config, stored)
                        config.require_replayed(self.path, replay(self, stored, doubted))
                    config = dataclasses.replace(config, format1_versions=stored.format1_versions)
                running.enter_context(self._lock(owner, blocking=False))
                leftovers = (*self.path.glob(".join-*.part"), *self.pieces.glob(f".{owner}-*"))
                for leftover in leftovers if alone else ():
                    _remove_if_abandoned(leftover)
                with atomic(self.manifest, "join") as temporary:
                    temporary.write_text(config.to_json(), "utf-8")
            yield config

    def _require_idle(self, config: Config, stored: Config) -> None:
        """Refuse while another version is at work here: its unsaved runs cannot be replayed."""
        if config.code and stored.code and config.code["tracer"] == stored.code["tracer"]:
            return
        for name in {path.stem[1:] for path in self.pieces.glob(".*.lock")} - {"directory"}:
            try:
                with self._lock(name, blocking=False):
                    pass
            except ValueError:
                raise ValueError(
                    f"a process with another lsvi_jax or JAX is still running in {self.path}. Wait "
                    "for it or, if the code computes the same, pass same_code=True (--same-code)"
                ) from None

    def save(self, piece: Piece, config: Config, owner: str) -> Path:
        path = self.pieces / f"{owner}-{uuid.uuid4().hex[:16]}.npz"
        with atomic(path, owner) as temporary, temporary.open("wb") as file:
            pieces.write(file, piece, config)
        return path

    def survey(self, config: Config) -> Survey:
        """Read and verify every piece."""
        files = sorted(self.pieces.glob("*.npz"))
        source, rank = np.full(config.runs, -1, np.int32), np.zeros(config.runs, np.int64)
        disposable, libraries = [], {}
        for i, path in enumerate(files):
            try:
                piece = pieces.read(path, config)
            except DamagedPieceError as error:
                if path.exists():  # or else another shard has just replaced its checkpoint
                    warnings.warn(f"{error}. Its runs count as not done", stacklevel=2)
                    disposable.append(i)
                continue
            if piece is None:
                continue
            if (piece.runs >= 0).all() and not piece.trimmed:
                disposable.append(i)
            if piece.state or (piece.done == config.episodes and "state" not in config.keep):
                # Furthest first; then one that can be continued.
                runs, merit = piece.runs[piece.runs >= 0], 2 * piece.done + bool(piece.state)
                runs = runs[rank[runs] < merit]
                source[runs], rank[runs], libraries[i] = i, merit, piece.libraries
        used = set(np.unique(source).tolist())
        spare = [files[i] for i in disposable if i not in used]
        behind = frozenset().union(*(each for i, each in libraries.items() if i in used))
        return Survey(files, source, rank // 2, spare, behind)

    def join(self, config: Config) -> None:
        """Write results.nc from the pieces, or say which runs are missing."""
        with self._lock("directory") as alone:
            finished = self._admit(config)[1]
            survey = self.survey(config)
            if (survey.done < config.episodes).any():
                raise IncompleteSweepError(self._missing(config, survey))
            with atomic(self.results, "join") as temporary:
                everything = np.ones(config.runs, bool)
                found = survey.pieces(config, everything, state=False)
                write_netcdf(temporary, config.made_with(survey.libraries), found)
                if finished is not None and len(config.unrecorded(finished)):
                    self._set_aside(finished.episodes)
            for path in survey.spare if alone else ():
                with contextlib.suppress(FileNotFoundError, PermissionError):  # gone, or being read
                    path.unlink()

    def _set_aside(self, episodes: int) -> None:
        """Keep a copy of the result of that length, unless a join on another node came first."""
        if (finished := self.finished()) is not None and finished.episodes == episodes:
            with atomic(self.path / f"results-{episodes}.nc", "join") as earlier:
                shutil.copyfile(self.results, earlier)

    def _missing(self, config: Config, survey: Survey) -> str:
        missing = survey.done < config.episodes
        runs = np.flatnonzero(missing)
        seeds = np.unique(config.names_of(runs)[1])
        text = (
            f"the sweep in {self.path} is incomplete: {len(runs):,} of {config.runs:,} runs are "
            f"missing, among seeds {_spans(seeds)}"
        )
        locks = sorted(self.pieces.glob(".shard*of*.lock"), key=lambda path: path.stat().st_mtime)
        stored = [path.name.partition("-")[0] for path in survey.files]
        owners = [name for name in stored if name.startswith("shard")] + [p.stem for p in locks]
        if owners:
            count = int(owners[-1].rpartition("of")[2])
            shares = (shard_runs(config.runs, i, count) for i in range(count))
            late = [f"{i}/{count}" for i, s in enumerate(shares) if missing[s.start : s.stop].any()]
            text += f"; unfinished shards: {', '.join(late[:20])}{' …' * (len(late) > 20)}"
        earlier = f". {self.results} holds the earlier results" if self.results.exists() else ""
        return f"{text}. Run the same sweep again to finish it{earlier}"


def _spans(values: np.ndarray) -> str:
    spans = np.split(values, np.flatnonzero(np.diff(values) != 1)[:8] + 1)
    words = [f"{span[0]}–{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans[:8]]
    return ", ".join(words) + " …" * (len(spans) > 8)


def load(directory: str | os.PathLike[str]) -> xr.Dataset:
    """Open the results that `sweep(out=directory)` stored, or a results.nc itself.

    Shards are joined, and an incomplete sweep raises a ValueError that says what is missing. A
    large dataset stays on disk and is read as it is indexed.
    """
    folder = Directory(directory)
    if folder.path.is_file():
        return open_netcdf(folder.path)
    requested = folder.requested()
    if requested is None and not folder.results.exists():
        raise FileNotFoundError(f"{folder.path} holds no sweep: it has no sweep.json or {RESULTS}")
    if requested is not None:
        finished = folder.finished()
        outdated = finished is None or not all(
            np.array_equal(getattr(finished, name), getattr(requested, name))
            for name in ("seed_values", "recorded")
        )
        if outdated and (folder.pieces.is_dir() or not folder.results.exists()):
            folder.join(requested)
    return open_netcdf(folder.results)
