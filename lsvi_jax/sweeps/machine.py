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
        # Some allocators report nothing. Nearly every GPU has 4 GiB.
        limit = min((device.memory_stats() or {}).get("bytes_limit", 2**32) for device in devices)
        return cls.accelerator(devices[0].platform, len(devices), limit)

    @classmethod
    def accelerator(cls, backend: str, devices: int, limit: int) -> "Machine":
        # One thread's chunk runs while the other's records travel to the host.
        return cls(backend, devices, 2, limit * devices * 3 // 4)


def local_devices(device: str | None = None) -> list[Any]:
    """Return this process's devices of a kind: by default JAX's own choice, if that has float64."""
    try:
        devices = jax.local_devices(backend=device)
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
