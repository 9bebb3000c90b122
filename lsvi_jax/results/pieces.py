"""A piece: some runs of a sweep, all at the same episode. It is the unit of work and of storage."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from lsvi_jax.results.config import FORMAT_VERSION, Config, require_known_format

Arrays = dict[str, Any]
_GROUPS = ("records", "finals", "state")


@dataclasses.dataclass(frozen=True)
class Piece:
    """Every array has the runs on its first axis."""

    runs: np.ndarray
    done: int = 0  # episodes played
    records: Arrays = dataclasses.field(default_factory=dict)  # at the recorded episodes so far
    finals: Arrays = dataclasses.field(default_factory=dict)  # only once finished
    # Enough to carry on. It may still be on a device, padded with further rows.
    state: Arrays = dataclasses.field(default_factory=dict)
    version: int = FORMAT_VERSION  # the format in which `state` was written
    libraries: frozenset[tuple[str, str]] = frozenset()  # each (name, version) that computed it
    trimmed: bool = False  # whether its file holds further records, which were not asked for

    def __post_init__(self) -> None:
        object.__setattr__(self, "records", {k: _widened(x) for k, x in self.records.items()})

    def rows(self, rows: np.ndarray | slice) -> "Piece":
        groups = {g: {k: np.asarray(x)[rows] for k, x in getattr(self, g).items()} for g in _GROUPS}
        return dataclasses.replace(self, runs=self.runs[rows], **groups)

    def on_host(self) -> "Piece":
        return self.rows(slice(len(self.runs)))

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for group in _GROUPS for x in getattr(self, group).values())

    @property
    def kind(self) -> tuple[Any, ...]:
        """Pieces of one kind can be joined."""
        shapes = ((k, x.shape[1:], x.dtype) for g in _GROUPS for k, x in getattr(self, g).items())
        return self.done, self.version, *shapes


def _is_foreign(dtype: np.dtype) -> bool:
    """Whether this is a type such as bfloat16 or int4, which no file of NumPy or NetCDF has."""
    return dtype.isbuiltin == 2


def _widened(x: np.ndarray) -> np.ndarray:
    """Return the same numbers in a type of NumPy's own."""
    if x.dtype == np.dtype("V2"):  # format 3 may hold bfloat16 so: the upper half of a float32
        return (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if not _is_foreign(x.dtype):
        return x
    return x.astype(np.int8 if np.can_cast(x.dtype, np.int8) else np.float32)


def estimated_regret(best: Any, episodes: np.ndarray, reward: Any) -> Any:
    """Return the regret of runs on simulators, from each one's V* and its reward so far."""
    return best[..., None] * episodes - reward


def join(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    pieces = [piece.on_host() for piece in pieces]
    records, finals, state = (
        {k: np.concatenate([getattr(p, g)[k] for p in pieces]) for k in getattr(pieces[0], g)}
        for g in _GROUPS
    )
    runs, first = np.concatenate([piece.runs for piece in pieces]), pieces[0]
    libraries = frozenset().union(*(piece.libraries for piece in pieces))
    return Piece(runs, first.done, records, finals, state, first.version, libraries)


def write(file: IO[bytes], piece: Piece, config: Config) -> None:
    piece = piece.on_host()
    cells, seeds = config.names_of(piece.runs)
    arrays: Arrays = {
        "format_version": piece.version,
        "libraries": np.array(sorted(piece.libraries), str).reshape(-1, 2),
        "cells": cells,
        "seeds": seeds,
        "done": piece.done,
        "recorded": config.recorded[config.recorded <= piece.done],
    }
    for group in _GROUPS:
        for name, x in getattr(piece, group).items():
            arrays[f"{group}/{name}"] = x.view(f"V{x.itemsize}") if _is_foreign(x.dtype) else x
    np.savez(file, **arrays)


class DamagedPieceError(ValueError):
    """A stored piece cannot be read, or fails its checksums."""


@contextlib.contextmanager
def opened_npz(path: Path, remedy: str = "") -> Iterator[Mapping[str, np.ndarray]]:
    """Yield the arrays of a file. Whatever goes wrong in reading them counts as damage."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            yield archive
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # a flipped bit in a zip's headers can raise almost anything
        raise DamagedPieceError(f"{path} is damaged: {error}{remedy}") from error


def read(path: Path, config: Config, *, state: bool = True) -> Piece | None:
    """Return a stored piece with the records that `config` wants, or None if it lacks some.

    Runs that are not in `config` are numbered −1.
    """
    with opened_npz(path) as archive:
        arrays = {k: archive[k] for k in archive if state or not k.startswith("state/")}
        version, done = int(arrays["format_version"]), int(arrays["done"])
        cells, seeds, recorded = arrays["cells"], arrays["seeds"], arrays["recorded"]
    require_known_format(version, path)
    wanted = config.recorded[config.recorded <= done]
    if done > config.episodes or not np.isin(wanted, recorded).all():
        return None
    records, finals, kept = (
        {k.partition("/")[2]: x for k, x in arrays.items() if k.startswith(f"{group}/")}
        for group in _GROUPS
    )
    if trimmed := len(wanted) < len(recorded):
        records = {k: x[:, np.searchsorted(recorded, wanted)] for k, x in records.items()}
    finals = finals if done == config.episodes else {}
    if "libraries" in arrays:
        libraries = frozenset(map(tuple, arrays["libraries"].tolist()))
    else:
        libraries = frozenset((config.format1_versions or {}).items())
    runs = config.runs_named(cells, seeds)
    return Piece(runs, done, records, finals, kept, version, libraries, trimmed)
