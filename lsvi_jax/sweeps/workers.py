"""Who does the work: this process's threads, or the workers of a Dask cluster."""

import concurrent.futures
import contextlib
import dataclasses
import time
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from lsvi_jax.results.pieces import Piece
from lsvi_jax.sweeps.engine import advance
from lsvi_jax.sweeps.identity import library_versions
from lsvi_jax.sweeps.machine import Machine
from lsvi_jax.sweeps.request import Request
from lsvi_jax.sweeps.tiling import Tiling

_POLL_SECONDS = 2.0
_PAUSED_SECONDS = 60.0  # a worker paused for this long has nothing left to free
_RESIDENT_BYTES = 500 * 2**20  # Python, JAX and its compiler, in a worker


def _timed(request: Request, tiling: Tiling, piece: Piece, until: int) -> tuple[Piece, float]:
    began = time.perf_counter()
    piece, libraries = advance(request, tiling, piece, until), library_versions().items()
    return dataclasses.replace(piece, libraries=frozenset(libraries)), time.perf_counter() - began


class _Held:
    """A sweep on a Dask worker, where no more chunks may run at once than its budget allows."""

    def __init__(self, request: Request, threads: int) -> None:
        self.request, self.threads = request, threads
        self.pool = concurrent.futures.ThreadPoolExecutor(threads)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (self.request, self.threads)


def _remote(held: _Held, tiling: Tiling, piece: Piece, until: int) -> tuple[Piece, float]:
    piece, seconds = held.pool.submit(_timed, held.request, tiling, piece, until).result()
    return piece.on_host(), seconds


def _describe_worker(cores: int, neighbours: int, device: str | None) -> tuple[Machine, float]:
    """Return the machine, and the share of its memory limit at which Dask pauses it."""
    import dask.config

    pause = dask.config.get("distributed.worker.memory.pause") or 0.8
    return Machine.local(cores, neighbours, device), pause


class Threads:
    task_seconds = 0.5  # short enough for a lively progress bar and a prompt Ctrl-C

    def __init__(self, request: Request, device: str | None = None) -> None:
        self.request, self.machine = request, Machine.local(device=device)
        self.pool = concurrent.futures.ThreadPoolExecutor(self.machine.threads)

    def slots(self, tiling: Tiling) -> int:
        return tiling.threads

    def submit(self, tiling: Tiling, piece: Piece, until: int) -> Any:
        return self.pool.submit(_timed, self.request, tiling, piece, until)

    def wait(self, futures: Collection[Any]) -> Collection[Any]:
        return concurrent.futures.wait(futures, return_when="FIRST_COMPLETED").done

    def close(self, futures: Collection[Any]) -> None:
        self.pool.shutdown(cancel_futures=True)


class Cluster:
    """Tasks carry their inputs and return their results, so workers need no shared disk.

    Dask runs a lost worker's tasks again elsewhere.
    """

    task_seconds = 2.0  # long enough to hide the scheduler

    def __init__(self, request: Request, client: Any, device: str | None = None) -> None:
        if not all(hasattr(client, name) for name in ("submit", "nthreads", "wait_for_workers")):
            raise TypeError(f"client must be a dask.distributed.Client, not {client!r:.60}")
        self.client, self.request, self._held = client, request, None
        self._paused_since = None
        self._threads = 0  # at work at once on each worker
        workers = self._present()
        hosts = [worker["host"] for worker in workers]
        cores, neighbours = min(w["nthreads"] for w in workers), max(map(hosts.count, hosts))
        asked = client.submit(_describe_worker, cores, neighbours, device, pure=False)
        machine, pause = self._finished([asked]).pop().result()
        memory = machine.memory
        for limit in filter(None, (worker["memory_limit"] for worker in workers)):
            # A third is left for the states that are queued, or on their way back.
            memory = min(memory, max(limit // 16, int(pause * limit - _RESIDENT_BYTES) * 2 // 3))
        self.machine = machine._replace(memory=memory, workers=len(workers))

    def _present(self) -> list[dict[str, Any]]:
        """Return Dask's account of each worker, once there is one."""
        said = False
        while not self.client.nthreads() or not (workers := self._accounts()):
            if not said:
                message = "the Dask cluster has no workers. The sweep waits for one to join"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            said = True
            time.sleep(0.2)
        return workers

    def _accounts(self) -> list[dict[str, Any]]:
        return list(self.client.scheduler_info(n_workers=-1)["workers"].values())

    def slots(self, tiling: Tiling) -> int:
        each = max(1, tiling.threads // self.machine.workers)
        self._threads = min(self._threads or each, each)
        # Twice the threads, so that no worker idles while a result travels.
        return 2 * each * max(1, len(self.client.nthreads()))

    def submit(self, tiling: Tiling, piece: Piece, until: int) -> Any:
        with warnings.catch_warnings():
            # Dask's advice is to scatter, but scattered data would die with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            if self._held is None:
                self._held = self.client.submit(_Held, self.request, self._threads or 1, pure=False)
            return self.client.submit(_remote, self._held, tiling, piece, until, pure=False)

    def _finished(self, futures: Collection[Any]) -> set[Any]:
        from distributed import wait

        while True:
            with self.client.as_current(), contextlib.suppress(TimeoutError):
                done = wait(list(futures), _POLL_SECONDS, "FIRST_COMPLETED").done  # pyright: ignore
                self._paused_since = None
                return done
            if any(worker["status"] != "paused" for worker in self._present()):
                self._paused_since = None
                continue
            self._paused_since = self._paused_since or time.monotonic()
            if time.monotonic() - self._paused_since > _PAUSED_SECONDS:
                raise MemoryError(
                    "Dask has paused every worker for lack of memory. Lower max_memory, or raise "
                    "the workers' memory_limit"
                )

    def wait(self, futures: Collection[Any]) -> Collection[Any]:
        return self._finished(futures)

    def close(self, futures: Collection[Any]) -> None:
        if self.client.status == "running":
            self.client.cancel(list(futures))


@contextlib.contextmanager
def cluster_failures(client: Any, *, saved: bool) -> Iterator[None]:
    """Turn the loss of a scheduler, or of worker after worker, into one message."""
    if client is None:
        yield
        return
    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm.core import CommClosedError

    then = (
        "The work so far is saved, and the same sweep carries on from there"
        if saved
        else "With out=, a sweep can carry on after this"
    )
    lost = concurrent.futures.CancelledError, ClosedClientError, CommClosedError
    try:
        yield
    except KilledWorker as error:
        raise MemoryError(
            "several Dask workers died on the same runs, most likely for lack of memory. Lower "
            f"max_memory, or raise their memory_limit. {then}"
        ) from error
    except Exception as error:
        if not isinstance(error, lost) and getattr(client, "status", "running") == "running":
            raise
        raise ConnectionError(
            f"the Dask scheduler was lost, or it cancelled the work. {then}"
        ) from None


Workers = Threads | Cluster
