"""The command line's cache of compiled code."""

import contextlib
import platform
import re
from pathlib import Path

import jax
import platformdirs


def use_compilation_cache() -> None:
    if _directory() is not None:
        return
    if jax.__version_info__ < (0, 10, 2):  # XLA logs an error for each entry that it loads
        return
    # The cache holds machine code: only its owner may write it, and only this host reads it.
    root = platformdirs.user_cache_path("lsvi-jax")
    with contextlib.suppress(OSError):  # a read-only home only costs the time to compile
        root.mkdir(parents=True, exist_ok=True)
        root.chmod(0o700)
        jax.config.update("jax_compilation_cache_dir", str(root / platform.node()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _directory() -> str | None:
    return jax.config.jax_compilation_cache_dir  # pyright: ignore[reportAttributeAccessIssue]


def discard_if_damaged(warning: str) -> bool:
    """If JAX warns that it cannot read an entry, delete it and say so: JAX never replaces one.

    The warning names only the function, so its entries for other shapes go too.
    """
    match = re.match(r"Error reading persistent compilation cache entry for '([\w.-]+)'", warning)
    if match is None or (directory := _directory()) is None:
        return False
    entries = list(Path(directory).glob(f"{match[1]}-*-cache"))
    try:
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)
