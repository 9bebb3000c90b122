"""Assemble finished pieces into the sweep's dataset, in memory or in a NetCDF file."""

import atexit
import contextlib
import io
import itertools
import json
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import h5netcdf
import numpy as np
import xarray as xr
from xarray.backends import H5NetCDFStore

from lsvi_jax.results.config import FORMAT_VERSION, Config, require_known_format
from lsvi_jax.results.pieces import Piece, estimated_regret

_TABLE = ("step", "state", "action")
# The dimensions that follow a run's own. A simulator's states get numbered ones after these.
_DIMENSIONS = {
    "failed": (),
    "regret": ("episode",),
    "cumulative_reward": ("episode",),
    "switches": ("episode",),
    "q_snapshots": ("episode", *_TABLE),
    "bonus_snapshots": ("episode", *_TABLE),
    "q_values": _TABLE,
    "weights": ("step", "feature"),
    "inverse_root": ("step", "row", "feature"),
}
# Larger files stay on disk and are read as they are indexed.
EAGER_BYTES = 2**27
RESULTS = "results.nc"
# This and a CRC end the file, where HDF5 does not look. Its own checksums leave out text and
# scalars, and damage to its table of texts can hang it. Both lie at the start of a large file.
_SEAL, _SEALED_BYTES = b"lsvi_jax crc32 ", 2**27
_open_files = weakref.WeakValueDictionary[int, h5netcdf.File]()


def _skeleton(config: Config) -> xr.Dataset:
    coords: dict[str, Any] = {
        "agent": np.array(list(config.agents), object),
        "instance": np.arange(config.sizes.get("instance", 1)),
        "seed": config.seed_values,
    }
    for name, values in config.grid.items():
        kind = object if isinstance(values[0], str) else None
        coords[name] = np.array(values, kind) if np.ndim(values) == 1 else np.arange(len(values))
    dataset = xr.Dataset(
        coords={name: coords[name] for name in config.sizes} | {"episode": config.recorded},
        attrs={
            "format_version": FORMAT_VERSION,
            "config": config.to_json(),
            "versions": json.dumps(config.versions),
        },
    )
    if config.totals is not None:
        dataset["episode"].attrs["long_name"] = "round"
    if config.steps_per_episode is not None:
        dataset.coords["steps"] = "episode", config.recorded * config.steps_per_episode
    if config.problem_parameters:
        dataset.attrs["problem_parameters"] = ",".join(config.problem_parameters)
    dims, shape = tuple(config.model_sizes), tuple(config.model_sizes.values())
    if config.optimal_values is not None:
        dataset["optimal_value"] = dims, np.reshape(config.optimal_values, shape)
    if config.switches is not None:
        dataset.attrs["switch_episodes"] = np.unique([k for x in config.switches for k in x["at"]])
        rows = [
            np.take(x["optimal_values"], np.searchsorted(x["at"], config.recorded))
            for x in config.switches
        ]
        dataset["optimal_value"] = (*dims, "episode"), np.reshape(rows, (*shape, -1))
    return dataset


def _variables(config: Config, piece: Piece) -> dict[str, np.ndarray]:
    variables = piece.records | piece.finals
    if config.totals is not None:
        # A level may rightly be NaN or infinite for a while, so the totals decide, if any.
        last = (variables[name][:, -1] for name in config.totals or config.observed)
        failed = [np.isnan(x).reshape(len(x), -1).any(axis=1) for x in last]
        return variables | {"failed": np.any(failed, axis=0)}
    reward = variables["cumulative_reward"]
    if not config.exact_regret and config.optimal_values is not None:
        best = np.array(config.optimal_values)[config.model_of(piece.runs)]
        variables["regret"] = estimated_regret(best, config.recorded, reward)
    return variables | {"failed": np.isnan(reward[:, -1])}


def _attributes(config: Config, name: str) -> dict[str, str]:
    totals = ("regret", "cumulative_reward", "switches") if config.totals is None else config.totals
    words = name.replace("_", " ")
    if name not in totals:
        return {"long_name": words, "kind": "level"} if name in config.observed else {}
    found = {"long_name": f"cumulative {words.removeprefix('cumulative ')}", "kind": "total"}
    if name != "regret" or config.totals is not None:
        return found
    if config.exact_regret:
        return found | {"method": "exact" if config.steps_per_episode is None else "mean rewards"}
    estimated = {"long_name": "cumulative regret (estimated from rewards)", "method": "estimated"}
    return found | estimated


def _sizes(config: Config, name: str, rows: np.ndarray) -> dict[str, int]:
    known = _DIMENSIONS.get(name, ("episode", "step"))
    stem = name.removeprefix("next_")
    if name in config.observed:
        known, stem = ("episode",), name
    extra = (f"{stem}_axis_{i}" for i in range(rows.ndim - 1 - len(known)))
    return config.sizes | dict(zip((*known, *extra), rows.shape[1:], strict=True))


def _stretches(config: Config, runs: np.ndarray) -> Iterator[tuple[tuple[Any, ...], slice]]:
    """Split runs into stretches of neighbouring seeds: (index in the dataset, rows)."""
    breaks = np.flatnonzero((np.diff(runs) != 1) | (runs[1:] % config.sizes["seed"] == 0)) + 1
    for first, end in itertools.pairwise([0, *breaks.tolist(), len(runs)]):
        *cell, seed = map(int, np.unravel_index(runs[first], tuple(config.sizes.values())))
        yield (*cell, slice(seed, seed + end - first)), slice(first, end)


class Collector:
    """Gathers finished pieces in memory."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.arrays: dict[str, np.ndarray] = {}
        self.libraries: set[tuple[str, str]] = set()

    def accept(self, piece: Piece) -> None:
        if piece.done < self.config.episodes:
            return
        self.libraries |= piece.libraries
        for name, rows in _variables(self.config, piece).items():
            if name not in self.arrays:
                shape = self.config.runs, *rows.shape[1:]
                self.arrays[name] = np.empty(shape, rows.dtype)
                if self.config.named_agents:  # one may lack an array, as UCBVI does the bonuses
                    self.arrays[name].fill(np.nan if rows.dtype.kind == "f" else 0)
            self.arrays[name][piece.runs] = rows

    def dataset(self) -> xr.Dataset:
        dataset = _skeleton(self.config.made_with(self.libraries))
        for name, rows in sorted(self.arrays.items()):
            sizes = _sizes(self.config, name, rows)
            values = rows.reshape(tuple(sizes.values()))
            dataset[name] = (tuple(sizes), values, _attributes(self.config, name))
        return dataset


def _create(file: h5netcdf.File, config: Config, name: str, rows: np.ndarray) -> None:
    sizes = _sizes(config, name, rows)
    for dimension in sizes.keys() - file.dimensions.keys():
        file.dimensions[dimension] = sizes[dimension]
    # Blocks of seeds and episodes, so that one curve and one episode are both quick to read.
    chunks = dict.fromkeys(config.sizes, 1) | {"seed": 256, "episode": 128}
    chunks = {dim: min(size, chunks.get(dim, size)) for dim, size in sizes.items()}
    for dim in ("seed", "episode", "step"):
        while chunks.get(dim, 1) > 1 and np.prod(list(chunks.values())) > 2**15:
            chunks[dim] //= 2
    is_bool = rows.dtype == bool
    variable = file.create_variable(
        name,
        tuple(sizes),
        np.int8 if is_bool else rows.dtype,
        chunks=tuple(chunks.values()),
        fletcher32=True,
        fillvalue=np.nan if config.named_agents and rows.dtype.kind == "f" else None,
    )
    variable.attrs.update(_attributes(config, name) | ({"dtype": "bool"} if is_bool else {}))


class _DeferringFile(io.FileIO):
    """Holds back a failed write until `check`, as HDF5 cannot close a file after one."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        size = len(left)
        try:
            while left:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return size or 0

    def check(self) -> None:
        if self.error is not None:
            raise self.error


def write_netcdf(path: Path, config: Config, pieces: Iterable[Piece]) -> None:
    """Write the dataset with one piece in memory at a time."""
    with _DeferringFile(path, "w+") as raw, contextlib.ExitStack() as stack:
        stack.callback(raw.check)
        # From version 1.10 on, the index of a variable's chunks has checksums too.
        file = stack.enter_context(h5netcdf.File(raw, "w", libver=("v110", "v110")))
        skeleton = _skeleton(config)
        store = H5NetCDFStore(file, mode="w", lock=False)  # pyright: ignore[reportArgumentType]
        skeleton.dump_to_store(store, encoding=checksummed(skeleton))
        for piece in pieces:
            stretches = list(_stretches(config, piece.runs))
            for name, rows in sorted(_variables(config, piece).items()):
                if name not in file.variables:
                    _create(file, config, name, rows)
                variable = file.variables[name]
                for index, stretch in stretches:
                    variable[index] = np.asarray(rows[stretch], variable.dtype)
                    raw.check()
        file.close()
        raw.check()
        seal = _seal(raw, raw.seek(0, os.SEEK_END))
        raw.seek(0, os.SEEK_END)
        raw.write(seal)


def checksummed(dataset: xr.Dataset) -> dict[Any, dict[str, Any]]:
    """Return the encoding that adds a checksum wherever HDF5 can: not to text or a scalar."""
    arrays = {k: x for k, x in dataset.variables.items() if x.ndim and x.size}
    return {k: {"fletcher32": True} for k, x in arrays.items() if x.dtype.kind in "biuf"}


def _seal(file: io.FileIO, size: int) -> bytes:
    """Return what should follow the first `size` bytes of a file."""
    file.seek(0)
    crc, left = 0, min(size, _SEALED_BYTES)
    while left and (block := file.read(min(left, 2**20))):
        crc, left = zlib.crc32(block, crc), left - len(block)
    return _SEAL + b"%08x" % crc


def _check_seal(file: io.FileIO) -> None:
    """Format 1 has no seal, and nor has a dataset that the user saved again."""
    size = file.seek(max(0, file.seek(0, os.SEEK_END) - len(_SEAL) - 8))
    if (found := file.read()).startswith(_SEAL) and found != _seal(file, size):
        raise ValueError("it fails its checksum")
    file.seek(0)


class _HeldFile(io.FileIO):
    """The file that is at a path now, whatever takes its place later.

    Given a path, xarray shares one handle among its readers, and HDF5 wants a lock.
    """

    def __init__(self, path: Path, expected: tuple[int, int] | None = None) -> None:
        super().__init__(path.absolute())
        status = os.fstat(self.fileno())
        self.stamp = status.st_size, status.st_mtime_ns
        if expected not in (None, self.stamp):
            raise ValueError(f"{path} has been replaced since it was opened. Load it again")

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (Path(str(self.name)), self.stamp)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __del__(self) -> None:
        self.close()


def _check_skeleton(dataset: xr.Dataset, path: Path) -> None:
    """Compare what has no checksum in format 1 with the configuration, which says it again."""
    expected = _skeleton(Config.from_json(dataset.attrs["config"], path))
    for name, variable in expected.variables.items():
        if not variable.equals(dataset[name].variable):
            raise ValueError(f"`{name}` disagrees with its configuration")


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged or is not NetCDF ({error}). Running its sweep again rebuilds it"
        ) from error


@atexit.register
def _close_open_files() -> None:
    """Close them while h5py still can; later it prints a traceback."""
    for file in list(_open_files.values()):
        file.close()


def _opened(path: Path, closing: contextlib.ExitStack) -> xr.Dataset:
    """Open and check a result. A small one is read at once; a large one lasts until `closing`."""
    with _reporting_damage(path):
        held = closing.enter_context(_HeldFile(path))
        _check_seal(held)
        store = H5NetCDFStore.open(held)
        _open_files[id(held)] = store.ds
        closing.callback(store.close)
        dataset = xr.open_dataset(store, cache=False)
    require_known_format(dataset.attrs.get("format_version"), path)
    with _reporting_damage(path):
        if path.name == RESULTS:  # under another name it may be a selection
            _check_skeleton(dataset, path)
        if dataset.nbytes <= EAGER_BYTES:
            dataset.load()
            closing.close()
    return dataset


def stored_attributes(path: Path) -> dict[str, Any]:
    """Return the attributes of an undamaged result, and leave its file closed."""
    with contextlib.ExitStack() as closing:
        return dict(_opened(path, closing).attrs)


def open_netcdf(path: Path) -> xr.Dataset:
    with contextlib.ExitStack() as closing:
        dataset = _opened(path, closing)
        # A held file cannot be opened again, so it is closed only when its last array is dropped.
        closing.pop_all()
    dataset.set_close(None)
    return dataset
