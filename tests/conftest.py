import gc
import os

import jax.monitoring
import matplotlib.pyplot as plt
import pytest

from lsvi_jax.backends import executables, xla
from lsvi_jax.primitives.digest import Memo

os.environ["MPLBACKEND"] = "Agg"  # for the processes that tests start
plt.switch_backend("Agg")
gc.set_threshold(100_000)  # tracing makes many objects, and collecting them often takes a tenth
_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compiled.append(event)
)


_programs = {False: Memo(256), True: Memo(256)}
_LEVEL = "xla_backend_optimization_level"
_usual_level = xla.CPU_OPTIONS[_LEVEL]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Leave out LLVM's optimisations, which are half of a compilation and speed only long runs.

    The layout and XLA's program stay the same. A test marked `optimised` gets users' machine code.
    """
    optimised = item.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not optimised)
    xla.CPU_OPTIONS[_LEVEL] = _usual_level if optimised else 0
    executables.in_memory = _programs[optimised]


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory, worker_id):
    """Keep compiled programs out of the user's own cache, in one that all workers share."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent
    os.environ.setdefault("LSVI_JAX_CACHE_DIR", str(folder / "cache"))


@pytest.fixture
def uncached(monkeypatch):
    """Compile afresh, and keep nothing: for a test that changes how programs are made."""
    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", "0")
    monkeypatch.setattr(executables, "in_memory", Memo(128))


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one with every compilation. Nothing is loaded from disk instead."""
    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", "0")
    _compiled.clear()
    return _compiled


@pytest.fixture
def replayed():
    """The episodes that sweeps compute again to check a directory, if `played` is counting."""
    return []


@pytest.fixture
def played(monkeypatch, replayed):
    """The other episodes that sweeps really compute."""
    from lsvi_jax.sweeps import replay
    from lsvi_jax.sweeps.engine import Engine

    counts, advance, differing = [], Engine.advance, replay._Stored.differing

    def counted(engine, piece, until):
        counts.append(len(piece.runs) * (until - piece.done))
        return advance(engine, piece, until)

    def apart(*arguments):
        before, found = len(counts), differing(*arguments)
        replayed.extend(counts.pop() for _ in counts[before:])
        return found

    monkeypatch.setattr(Engine, "advance", counted)
    monkeypatch.setattr(replay._Stored, "differing", apart)
    return counts


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in this process, in an empty directory. Return (status, out, err)."""
    from lsvi_jax.cli import main

    monkeypatch.chdir(tmp_path)

    def run(words):
        try:
            status = main.main(words.split() if isinstance(words, str) else words)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
