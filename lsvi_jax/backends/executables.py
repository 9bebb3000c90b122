"""Compiled programs, kept in memory and on disk under a key that the caller gives.

JAX's own disk cache is one setting for the whole process, and needs a program to be lowered before
it can be found. This one leaves the user's JAX alone, and a stored program is simply loaded.
It leans on JAX's private names, so whatever goes wrong with it only costs a compilation.
"""

import contextlib
import os
import threading
import uuid
from collections.abc import Callable, Hashable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.monitoring
import numpy as np
import platformdirs

from lsvi_jax.backends import internals
from lsvi_jax.checks import byte_count
from lsvi_jax.primitives.digest import TRACER, Memo, hashed

FORMAT_VERSION = 1
_SIZE = "1GiB"


class Executable(NamedTuple):
    call: Callable[..., Sequence[jax.Array]]  # from arrays on the devices to a list of arrays
    memory: int  # the bytes that a call takes on each device


class Compilation(NamedTuple):
    """How to make a program of flat arguments and results."""

    key: tuple[Hashable, ...]  # all that the program depends on, but the devices
    devices: tuple[Any, ...]
    lower: Callable[[], Any]
    compile: Callable[[], tuple[Any, bool]]  # the `jax.stages.Compiled`, and whether to store it
    storable: bool  # whether `key` means the same in another process


in_memory: Memo[Executable] = Memo(128)
_this_thread = threading.local()  # its `event` is the last that JAX announced


def is_ready(wanted: Compilation) -> bool:
    return (wanted.key, wanted.devices) in in_memory


def executable(wanted: Compilation) -> Executable:
    def make() -> Executable:
        limit, path = size_limit(), None
        with contextlib.suppress(Exception):
            if limit and (path := _path(wanted)):
                return _loaded(path, wanted)
        _this_thread.event = None
        compiled, storable = wanted.compile()
        made = Executable(compiled, memory_of(compiled))
        with contextlib.suppress(Exception):
            if path and storable and _compiled_afresh():
                _store(path, compiled, made.memory, limit)
        return made

    return in_memory.get((wanted.key, wanted.devices), make)


def inspectable(wanted: Compilation) -> Any:
    """Return a program as a `jax.stages.Compiled`, which one that was loaded is not."""
    call = executable(wanted).call
    return call if isinstance(call, jax.stages.Compiled) else wanted.compile()[0]


@jax.monitoring.register_event_listener
def _note_event(event: str, **_: object) -> None:
    _this_thread.event = event


def _compiled_afresh() -> bool:
    """A program that JAX has loaded from its own cache would be written out without its code."""
    settings = jax.config.values
    in_use = settings["jax_compilation_cache_dir"] and settings["jax_enable_compilation_cache"]
    return not in_use or _this_thread.event in internals.CACHE_NOT_HIT


def memory_of(compiled: Any) -> int:
    if (found := compiled.memory_analysis()) is None:
        return 0
    arrays = found.argument_size_in_bytes + found.output_size_in_bytes
    return arrays - found.alias_size_in_bytes + found.temp_size_in_bytes


def size_limit() -> int:
    return byte_count("LSVI_JAX_CACHE_SIZE", os.environ.get("LSVI_JAX_CACHE_SIZE") or _SIZE)


def _path(wanted: Compilation) -> Path | None:
    """Return where a program is stored, or None if it is not to be."""
    if not wanted.storable or len(wanted.devices) != 1:
        return None
    root = Path(os.environ.get("LSVI_JAX_CACHE_DIR") or platformdirs.user_cache_path("lsvi-jax"))
    folder, device = root.expanduser() / "programs", wanted.devices[0]
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    # The files hold machine code, so nobody but this user and root may be able to write them.
    if os.name == "posix" and (status.st_uid not in (0, os.getuid()) or status.st_mode & 0o022):
        return None
    compiler = version("jaxlib"), device.client.platform_version, os.environ.get("XLA_FLAGS")
    settings = sorted(x for x in jax.config.values.items() if _may_matter(*x))
    hardware = internals.compiler_target(device), device.device_kind, device.id
    name = hashed(FORMAT_VERSION, TRACER, *wanted.key, hardware, compiler, settings)
    return folder / f"{name}.npz"


def _may_matter(name: str, value: Any) -> bool:
    return "cache" not in name and "log" not in name and isinstance(value, bool | int | float | str)


def _loaded(path: Path, wanted: Compilation) -> Executable:
    with np.load(path, allow_pickle=False) as archive:  # a zip file has checksums
        code, memory = archive["code"].tobytes(), int(archive["memory"])
        constants = [archive[f"arr_{i}"].view(x) for i, x in enumerate(archive["dtypes"])]
        calls_out = bool(archive["calls_out"])
    with contextlib.suppress(OSError):  # the disk may be read-only
        os.utime(path)
    if calls_out:
        wanted.lower()  # JAX sets up a library such as LAPACK when it first lowers a call to it
    return Executable(internals.deserialized(code, constants, wanted.devices[0]), memory)


def _store(path: Path, compiled: jax.stages.Compiled, memory: int, room: int) -> None:
    code, constants, calls_out = internals.serialized(compiled)
    if len(code) + sum(x.nbytes for x in constants) > room:
        return
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        with temporary.open("wb") as file:
            dtypes = [x.dtype.name for x in constants]  # the archive would forget bfloat16
            facts: Any = {"memory": memory, "dtypes": dtypes, "calls_out": calls_out}
            np.savez(file, *constants, code=np.frombuffer(code, np.uint8), **facts)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    files = [(x.stat(), x) for x in path.parent.iterdir()]
    for status, file in sorted(files, key=lambda x: -x[0].st_mtime):
        if status.st_size > room:
            file.unlink(missing_ok=True)
        else:
            room -= status.st_size
