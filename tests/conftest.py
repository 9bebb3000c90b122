import os
import tempfile

import jax.monitoring
import pytest

os.environ["MPLBACKEND"] = "Agg"
_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compiled.append(event)
)


@pytest.fixture(scope="session", autouse=True)
def _private_cache():
    """Keep the command line's compilation cache out of the user's own."""
    with tempfile.TemporaryDirectory() as path, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", path)
        yield


@pytest.fixture
def compilations():
    """A list that grows by one with every compilation."""
    _compiled.clear()
    return _compiled


@pytest.fixture
def played(monkeypatch):
    """The episodes that sweeps really compute."""
    from lsvi_jax.sweeps import workers

    counts, advance = [], workers.advance

    def counted(request, layout, piece, until):
        counts.append(len(piece.runs) * (until - piece.done))
        return advance(request, layout, piece, until)

    monkeypatch.setattr(workers, "advance", counted)
    return counts


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in this process, in an empty directory. Return (status, out, err)."""
    from lsvi_jax.cli import cache, main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "use_compilation_cache", lambda: None)

    def run(words):
        try:
            status = main.main(words.split() if isinstance(words, str) else words)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
