"""The hardware that does the runs, and its memory."""

import contextlib
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import joblib
import proclimits
import psutil

_SMALL_CARD = 2**32  # bytes that nearly every GPU has


class Machine(NamedTuple):
    backend: str
    devices: int
    threads: int  # chunks at work at once
    memory: int  # the default budget, in bytes
    workers: int = 1  # processes like this one; the fields above describe each

    @classmethod
    def local(
        cls, cores: int | None = None, neighbours: int = 1, device: str | None = None
    ) -> "Machine":
        """Describe this process, which may share its host's memory with others like it."""
        devices = local_devices(device)
        host = free_memory() // (4 * neighbours)
        if devices[0].platform == "cpu":
            # XLA keeps a loop on one core, so each core is given its own chunk.
            threads = max(1, (cores or joblib.cpu_count()) // len(devices))
            return cls("cpu", len(devices), threads, min(host, threads * 2**31))
        cards = cls.accelerator(devices[0].platform, len(devices), min(map(_free_on, devices)))
        return cards._replace(memory=min(cards.memory, host))  # states and records pass through it

    @classmethod
    def single(cls, backend: str) -> "Machine":
        """Describe one device with one thread, for runs that stay there."""
        if backend == "cpu":
            return cls.local(1, device=backend)._replace(devices=1)
        free = _SMALL_CARD
        with contextlib.suppress(ValueError):  # a program may be made for a GPU that is not here
            free = min(map(_free_on, local_devices(backend)))
        return cls.accelerator(backend, 1, free)._replace(threads=1)

    @classmethod
    def accelerator(cls, backend: str, devices: int, free: int) -> "Machine":
        # One thread's chunk runs while the other's records travel to the host.
        return cls(backend, devices, 2, free * devices * 3 // 4)


def _free_on(card: Any) -> int:
    stats = card.memory_stats() or {}
    limit = stats.get("bytes_limit")  # an allocator without a limit reports 0, or nothing
    return max(0, limit - stats.get("bytes_in_use", 0)) if limit else _SMALL_CARD


def local_devices(device: str | None = None) -> list[Any]:
    """Return this process's devices of a kind: by default JAX's own choice, if that has float64.

    Inside `jax.default_device` that is the one device named, or all of the kind named.
    """
    chosen = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    device, chosen = (device or chosen, None) if isinstance(chosen, str) else (device, chosen)
    try:
        named = chosen is not None and device in (None, chosen.platform)
        devices: list[Any] = [chosen] if named else jax.local_devices(backend=device)
    except RuntimeError as error:
        remedy = '. Install the cuda extra: pip install ".[cuda]"' * (device == "gpu")
        raise ValueError(f"JAX has no {device or 'device'} to run on ({error}){remedy}") from error
    if device is not None or devices[0].platform in ("cpu", "gpu"):
        return devices
    warnings.warn(
        f"runs need float64, which JAX's {devices[0].platform} device is not known to have, so "
        "they use the CPU. Set the environment variable JAX_PLATFORMS=cpu to keep all else there",
        RuntimeWarning,
        stacklevel=2,
    )
    return local_devices("cpu")


def free_memory() -> int:
    """Return the bytes that are free on the host, and under a container's or a job's limit."""
    free, job = psutil.virtual_memory().available, proclimits.get_memory_budget()
    return free if job is None else min(free, job.limit, job.available + _active_page_cache())


def _active_page_cache() -> int:
    """Return the job's recently read files: proclimits counts them as used, yet they give way."""
    if (cgroup := proclimits.describe().memory_limit_level) is not None:
        with contextlib.suppress(OSError):  # a job on Windows has no such file
            counts = Path(cgroup, "memory.stat").read_text()
            # Version 1 of cgroups also has a total, which includes the groups below.
            sizes = re.findall(r"(?m)^(?:total_)?active_file (\d+)", counts)
            return max(map(int, sizes), default=0)
    return 0
