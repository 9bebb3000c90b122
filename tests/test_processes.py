"""Real processes: kills, a full disk, several devices, and two at once."""

import json
import signal
import time

import numpy as np
import pytest
import xarray as xr
from support import RIVER, finish, python, sweep

import lsvi_jax as lj
from lsvi_jax.results.directory import Directory

pytestmark = [pytest.mark.slow, pytest.mark.optimised]
EPISODES, SEEDS = 120_000, 7
# The command line, saving after every block so that a test need not wait for it.
MAIN = """
import sys
from lsvi_jax.cli.main import main
from lsvi_jax.sweeps import sweep, workers
sweep.SAVE_SECONDS, workers.Threads.task_seconds = 0, 0.05
{setup}
sys.exit(main(sys.argv[1:]))
"""


def start(out, *more, setup="", devices=1):
    words = f"run river-swim --episodes {EPISODES} --seeds {SEEDS} --no-progress".split()
    return python("-c", MAIN.format(setup=setup), *words, "--out", out, *more, devices=devices)


def progress(out):
    directory = Directory(out)
    config = directory.requested()
    return np.zeros(1) if config is None else directory.survey(config).done


def wait_for_a_checkpoint(process, out, beyond=0):
    deadline = time.monotonic() + 200
    while progress(out).sum() <= beyond:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def uninterrupted():
    return sweep(RIVER, lj.LSVIUCB(), episodes=EPISODES, seeds=SEEDS)


def test_a_sweep_killed_in_every_way_ends_bit_for_bit(tmp_path, uninterrupted):
    for stop, status in ((signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)):
        before = progress(tmp_path).sum()
        # A background shell ignores SIGINT, and its children inherit that.
        process = start(
            tmp_path, setup="import signal; signal.signal(2, signal.default_int_handler)"
        )
        wait_for_a_checkpoint(process, tmp_path, before)
        process.send_signal(stop)
        assert "Traceback" not in finish(process, status)[1]
        assert before < progress(tmp_path).sum() < EPISODES * SEEDS
    with pytest.raises(ValueError, match="incomplete"):
        lj.load(tmp_path)
    finish(start(tmp_path))
    xr.testing.assert_identical(lj.load(tmp_path), uninterrupted)
    assert not list(tmp_path.rglob("*.part"))
    assert {"results.nc", "summary.csv", "regret.png"} < {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("limit", [20_000, 135_000], ids=["in a piece", "while joining"])
def test_a_full_disk(tmp_path, uninterrupted, limit):
    setup = (
        "import jax, resource; jax.config.update('jax_enable_compilation_cache', False);"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    )
    err = finish(start(tmp_path, setup=setup), 1)[1]
    assert err.startswith("lsvi-jax: error: there is no space left")
    assert err.count("\n") == 1
    resumed = sweep(RIVER, lj.LSVIUCB(), episodes=EPISODES, seeds=SEEDS, out=tmp_path)
    xr.testing.assert_identical(resumed, uninterrupted)


def test_a_sweep_begun_on_four_devices_resumes_on_one(tmp_path, uninterrupted):
    process = start(tmp_path, devices=4)
    wait_for_a_checkpoint(process, tmp_path)
    process.kill()
    finish(process, -9)
    assert 0 < progress(tmp_path).sum() < EPISODES * SEEDS
    resumed = sweep(RIVER, lj.LSVIUCB(), episodes=EPISODES, seeds=SEEDS, out=tmp_path)
    xr.testing.assert_allclose(resumed, uninterrupted)


def test_four_devices_share_a_run_count_that_they_do_not_divide():
    code = """
import json, lsvi_jax as lj
from lsvi_jax.sweeps.engine import TileProgram
used, call = set(), TileProgram.advance
def watched(self, runs, state, *rest, **options):
    used.update(shard.device.id for shard in state["reward"].addressable_shards)
    return call(self, runs, state, *rest, **options)
TileProgram.advance = watched
results = [lj.sweep(lj.envs.river_swim(), lj.LSVIUCB(), episodes=50, seeds=37, layout=layout)
           for layout in (None, "wide")]
print(json.dumps([len(used), [x.regret.values.tolist() for x in results]]))
"""
    devices, regrets = json.loads(finish(python("-c", code, devices=4))[0])
    expected = sweep(RIVER, lj.LSVIUCB(), episodes=50, seeds=37)["regret"]
    assert devices == 4
    np.testing.assert_allclose(regrets, [expected, expected], rtol=1e-5)


def test_processes_on_one_directory(tmp_path, uninterrupted):
    first, second = (start(tmp_path, "--shard", f"{i}/2") for i in (0, 1))
    while not list(tmp_path.glob("pieces/shard0of2-*.npz")) and first.poll() is None:
        time.sleep(0.02)
    first.send_signal(signal.SIGSTOP)  # so that it is certainly still at work
    try:
        with pytest.raises(ValueError, match="another process"):
            sweep(RIVER, lj.LSVIUCB(), episodes=EPISODES, seeds=SEEDS, out=tmp_path, shard="0/2")
    finally:
        first.send_signal(signal.SIGCONT)
    finish(first), finish(second)
    xr.testing.assert_identical(lj.load(tmp_path), uninterrupted)


def test_the_command_keeps_a_private_compilation_cache_and_mends_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("LSVI_JAX_CACHE_DIR")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    words = ["-m", "lsvi_jax", "run", "deep-sea", "--episodes=9", "--seeds=2", "--no-progress"]
    listings = []
    for out in "ab":
        assert finish(python(*words, "--out", tmp_path / out))[1] == ""
        listings.append(sorted((tmp_path / "lsvi-jax").glob("programs/*")))
    assert listings[0] == listings[1] != []
    assert (tmp_path / "lsvi-jax/programs").stat().st_mode & 0o777 == 0o700

    for entry in listings[0]:
        entry.write_bytes(entry.read_bytes()[:100])
    monkeypatch.setenv("MPLBACKEND", "a notebook's")
    assert finish(python(*words, "--out", tmp_path / "c"))[1] == ""
    assert all(entry.stat().st_size > 100 for entry in listings[0])
    assert (tmp_path / "c" / "regret.png").exists()


def test_a_simulator_on_four_devices(tmp_path):
    words = "run continuous-linear --horizon 3 --episodes 20 --seeds 7 --no-progress --out"
    finish(python("-m", "lsvi_jax", *words.split(), tmp_path, devices=4))
    expected = sweep(lj.envs.continuous_linear(horizon=3), lj.LSVIUCB(), episodes=20, seeds=7)
    xr.testing.assert_allclose(lj.load(tmp_path), expected)
