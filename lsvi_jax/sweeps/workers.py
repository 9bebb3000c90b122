"""Who does the work: this process's threads, or the workers of a Dask cluster."""

import concurrent.futures
import time
from collections.abc import Collection
from typing import Any

from lsvi_jax.results.pieces import Piece
from lsvi_jax.sweeps.engine import advance
from lsvi_jax.sweeps.layout import Layout
from lsvi_jax.sweeps.machine import Machine
from lsvi_jax.sweeps.request import Request


def _timed(request: Request, layout: Layout, piece: Piece, until: int) -> tuple[Piece, float]:
    began = time.perf_counter()
    return advance(request, layout, piece, until), time.perf_counter() - began


def _remote(request: Request, layout: Layout, piece: Piece, until: int) -> tuple[Piece, float]:
    piece, seconds = _timed(request, layout, piece, until)
    return piece.on_host(), seconds


def _hold(request: Request) -> Request:
    return request


class Threads:
    task_seconds = 0.5  # short enough for a lively progress bar and a prompt Ctrl-C

    def __init__(self, request: Request) -> None:
        self.request, self.machine = request, Machine.local()
        self.pool = concurrent.futures.ThreadPoolExecutor(self.machine.threads)

    def slots(self, layout: Layout) -> int:
        return layout.threads

    def submit(self, layout: Layout, piece: Piece, until: int) -> Any:
        return self.pool.submit(_timed, self.request, layout, piece, until)

    def wait(self, futures: Collection[Any]) -> Collection[Any]:
        return concurrent.futures.wait(futures, return_when="FIRST_COMPLETED").done

    def close(self, futures: Collection[Any]) -> None:
        self.pool.shutdown(cancel_futures=True)


class Cluster:
    """Tasks carry their inputs and return their results, so workers need no shared disk.

    Dask runs a lost worker's tasks again elsewhere.
    """

    task_seconds = 2.0  # long enough to hide the scheduler

    def __init__(self, request: Request, client: Any) -> None:
        if not all(hasattr(client, name) for name in ("submit", "nthreads", "wait_for_workers")):
            raise TypeError(f"client must be a dask.distributed.Client, not {client!r:.60}")
        self.client, self.request, self._held = client, request, None
        machine = client.submit(Machine.local, pure=False).result()
        self.machine = machine._replace(threads=self._threads(), memory=machine.memory)

    def _threads(self) -> int:
        return max(1, sum(self.client.nthreads().values()))

    def slots(self, layout: Layout) -> int:
        # Twice the threads, so that no worker idles while a result travels.
        return 2 * self._threads()

    def submit(self, layout: Layout, piece: Piece, until: int) -> Any:
        if self._held is None:
            # Sent once, and as a task: scattered data would die with its worker.
            self._held = self.client.submit(_hold, self.request, pure=False)
        return self.client.submit(_remote, self._held, layout, piece, until, pure=False)

    def wait(self, futures: Collection[Any]) -> Collection[Any]:
        from distributed import wait

        return wait(list(futures), return_when="FIRST_COMPLETED").done  # pyright: ignore

    def close(self, futures: Collection[Any]) -> None:
        self.client.cancel(list(futures))


Workers = Threads | Cluster
