"""The hardware that does the runs, and its memory."""

from typing import NamedTuple

import jax
import joblib
import psutil


class Machine(NamedTuple):
    backend: str
    devices: int
    threads: int  # chunks at work at once
    memory: int  # the default budget, in bytes
    workers: int = 1  # processes like this one; the fields above describe each

    @classmethod
    def local(cls) -> "Machine":
        devices = jax.local_devices()
        if devices[0].platform == "cpu":
            # XLA keeps a loop on one core, so each core is given its own chunk.
            threads = max(1, joblib.cpu_count() // len(devices))
            return cls("cpu", len(devices), threads, min(free_memory() // 4, threads * 2**31))
        limit = min(device.memory_stats()["bytes_limit"] for device in devices)
        return cls(devices[0].platform, len(devices), 1, limit * len(devices) // 2)


def free_memory() -> int:
    return psutil.virtual_memory().available
