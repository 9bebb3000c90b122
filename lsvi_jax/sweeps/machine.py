"""The hardware that does the runs, and its memory."""

from typing import NamedTuple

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
        try:
            devices = jax.local_devices(backend=device)
        except RuntimeError as error:
            remedy = '. Install the cuda extra: pip install ".[cuda]"' * (device == "gpu")
            raise ValueError(
                f"JAX has no {device or 'device'} to run on ({error}){remedy}"
            ) from error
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


def free_memory() -> int:
    """Return the bytes that are free on the host, and under a container's or a job's limit."""
    free, limited = psutil.virtual_memory().available, proclimits.get_memory_budget()
    return free if limited is None else min(free, limited.available)
