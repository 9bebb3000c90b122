"""Who does the work: this process's threads, or the workers of a Dask cluster."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import sys
import sysconfig
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import joblib

from lsvi_jax.primitives.digest import TRACER, Memo
from lsvi_jax.results.pieces import Piece
from lsvi_jax.sweeps.engine import Engine, Group, Spare
from lsvi_jax.sweeps.identity import library_versions
from lsvi_jax.sweeps.table import RunTable
from lsvi_jax.sweeps.tiling import Machine, Tiling, local_devices

_POLL_SECONDS = 2.0
_PAUSED_SECONDS = 60.0  # a worker paused for this long has nothing left to free
_RESIDENT_BYTES = 500 * 2**20  # Python, JAX and its compiler, in a worker
_COMPILER_BYTES = 200 * 2**20  # for one program while it is compiled


def compiling_pool(budget: int) -> concurrent.futures.ThreadPoolExecutor:
    """XLA compiles a program on one core, so each core takes one, as far as the memory allows.

    One more thread keeps a core busy while the others wait for their turn to trace, in Python.
    """
    threads = max(1, min(joblib.cpu_count() + 1, budget // _COMPILER_BYTES))
    return concurrent.futures.ThreadPoolExecutor(threads, "lsvi_jax compiling")


def _timed(engine: Engine, piece: Piece, until: int) -> tuple[Piece, float]:
    engine.compile()
    began = time.perf_counter()
    piece, libraries = engine.advance(piece, until), library_versions().items()
    return dataclasses.replace(piece, libraries=frozenset(libraries)), time.perf_counter() - began


class StaleCodeError(RuntimeError):
    """A worker has imported a module of the user's that has been edited since."""


class _Held:
    """A table on a Dask worker, where no more chunks may run at once than its budget allows."""

    def __init__(self, table: RunTable | bytes, threads: int, tracer: str) -> None:
        self._given, self.whole = (table, threads, tracer), isinstance(table, bytes)
        self.pool, self.spare = concurrent.futures.ThreadPoolExecutor(threads), Spare()
        self.comparable, self.engines = tracer == TRACER, Memo[Engine](2**20)

    @functools.cached_property
    def table(self) -> Any:
        import cloudpickle

        table = self._given[0]
        return cloudpickle.loads(table) if isinstance(table, bytes) else table

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, self._given


def _remote(held: _Held, group: Group, piece: Piece, until: int) -> tuple[Piece, float]:
    try:
        engine = held.engines.get(group, lambda: Engine(held.table, group, spare=held.spare))
    except Exception as error:
        if held.whole:
            raise
        raise StaleCodeError from error  # the caller could trace it, so its code is another
    # Code that came whole is the right code, although a constant may have rounded differently here.
    if held.comparable and not held.whole and engine.size.digest != group.digest:
        raise StaleCodeError
    if not held.whole and any(host.is_stale for host in engine.hosts):
        raise StaleCodeError
    piece, seconds = held.pool.submit(_timed, engine, piece, until).result()
    return piece.on_host(), seconds


def _with_users_modules(table: RunTable) -> bytes:
    """Serialise a table with the code that it reaches in modules that are not installed."""
    import cloudpickle

    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    files = {name: getattr(module, "__file__", None) for name, module in [*sys.modules.items()]}
    names = {name for name, file in files.items() if file and not file.startswith(installed)}
    names -= {*cloudpickle.list_registry_pickle_by_value(), "__main__", "__mp_main__"}
    with contextlib.ExitStack() as stack:
        for name in names:
            if name == sys.modules[name].__name__ and name.partition(".")[0] != "lsvi_jax":
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return cloudpickle.dumps(table)


def _describe_worker(cores: int, neighbours: int, device: str | None) -> tuple[Machine, float]:
    """Return the machine, and the share of its memory limit at which Dask pauses it."""
    import dask.config

    pause = dask.config.get("distributed.worker.memory.pause") or 0.8
    return Machine.local(cores, neighbours, device), pause


class Threads:
    task_seconds = 0.5  # short enough for a lively progress bar and a prompt Ctrl-C

    def __init__(self, table: RunTable, device: str | None, saved: bool) -> None:
        self.machine, self._spare = Machine.local(device=device), Spare()
        options = {"devices": local_devices(device), "saved": saved, "spare": self._spare}
        self.engine = functools.cache(functools.partial(Engine, table, **options))
        self._pools = [concurrent.futures.ThreadPoolExecutor(self.machine.threads)]

    def compile(self, groups: Sequence[Group], budget: int) -> list[Any]:
        """Begin to compile what is not compiled yet, beside the runs. Return the futures."""
        self._pools.append(pool := compiling_pool(budget))
        engines = map(self.engine, groups)
        return [pool.submit(x.compile) for x in engines if not x.program.is_compiled()]

    def slots(self, tiling: Tiling) -> int:
        return tiling.threads

    def submit(self, group: Group, piece: Piece, until: int) -> Any:
        return self._pools[0].submit(_timed, self.engine(group), piece, until)

    def send_code(self) -> None:
        """This process has the code already."""

    def wait(self, futures: Collection[Any]) -> Collection[Any]:
        return concurrent.futures.wait(futures, return_when="FIRST_COMPLETED").done

    def close(self, futures: Collection[Any]) -> None:
        for pool in reversed(self._pools):
            pool.shutdown(cancel_futures=True)
        self._spare.clear()


class Cluster:
    """Tasks carry their inputs and return their results, so workers need no shared disk.

    Dask runs a lost worker's tasks again elsewhere.
    """

    task_seconds = 2.0  # long enough to hide the scheduler

    def __init__(self, table: RunTable, client: Any, device: str | None = None) -> None:
        if not all(hasattr(client, name) for name in ("submit", "nthreads", "wait_for_workers")):
            raise TypeError(f"client must be a dask.distributed.Client, not {client!r:.60}")
        self.client, self._held = client, None
        self._table: RunTable | bytes = table
        self._paused_since = None
        self._without_table: list[str] = []
        self._threads = 0  # at work at once on each worker
        workers = self._present()
        hosts = [worker["host"] for worker in workers]
        cores, neighbours = min(w["nthreads"] for w in workers), max(map(hosts.count, hosts))
        asked = client.submit(_describe_worker, cores, neighbours, device, pure=False)
        machine, pause = self.wait([asked]).pop().result()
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

    def compile(self, groups: Sequence[Group], budget: int) -> list[Any]:
        return []  # each worker compiles what its tasks need

    def send_code(self) -> None:
        """Send the user's code itself from now on, and not the names of its modules."""
        if not isinstance(self._table, bytes):
            self._table, self._held = _with_users_modules(self._table), None

    def submit(self, group: Group, piece: Piece, until: int) -> Any:
        with warnings.catch_warnings():
            # Dask's advice is to scatter, but scattered data would die with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            if self._held is None:
                given = self._table, self._threads or 1, TRACER
                self._held = self.client.submit(_Held, *given, pure=False)
                self._without_table = list(self.client.nthreads())
            # Dask gives tasks only to workers with their input, until the others steal some.
            where = [self._without_table.pop()] if self._without_table else None
            options = {"workers": where, "allow_other_workers": bool(where), "pure": False}
            return self.client.submit(_remote, self._held, group, piece, until, **options)

    def wait(self, futures: Collection[Any]) -> set[Any]:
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
