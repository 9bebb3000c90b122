"""A real Dask cluster of processes on loopback."""

import contextlib
import json
import os
import signal
import threading

import jax
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from support import RIVER, sweep

import lsvi_jax as lj
from lsvi_jax.results.dataset import Collector
from lsvi_jax.results.directory import Directory
from lsvi_jax.sweeps import driver, workers
from lsvi_jax.sweeps.request import make_request
from lsvi_jax.sweeps.sweep import Saver

pytestmark = [pytest.mark.slow, pytest.mark.optimised]
LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "worker_dashboard_address": None,
    "threads_per_worker": 1,
}


@contextlib.contextmanager
def connected(**settings):
    with (
        LocalCluster(**LOOPBACK | settings) as cluster,
        Client(cluster, set_as_default=False, timeout=5) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with connected(n_workers=2, memory_limit="2GiB") as client:
        yield client


def test_the_budget_applies_to_each_worker(client):
    request = make_request(RIVER, lj.LSVIUCB(), 10, 10**6, None, None, ())
    cluster = workers.Cluster(request.table, client)
    assert (cluster.machine.threads, cluster.machine.workers) == (1, 2)
    assert cluster.machine.memory < 2**30
    shared = driver.lay_out(request.table, cluster.machine, "wide", 2**24)[0][0].tiling
    cluster.machine = cluster.machine._replace(workers=1)
    assert (
        1
        < shared.tile
        == driver.lay_out(request.table, cluster.machine, "wide", 2**24)[0][0].tiling.tile
    )


def test_a_worker_killed_mid_sweep(client, monkeypatch):
    settings = {"episodes": 3000, "seeds": 150}
    expected = sweep(RIVER, lj.LSVIUCB(), **settings)
    victim, finished, accept = next(iter(client.run(os.getpid).values())), [], Collector.accept

    def watched(self, piece):
        if piece.done == 3000:
            if not finished:
                os.kill(victim, signal.SIGKILL)
            finished.extend(piece.runs)
        accept(self, piece)

    monkeypatch.setattr(Collector, "accept", watched)
    xr.testing.assert_identical(sweep(RIVER, lj.LSVIUCB(), client=client, **settings), expected)
    assert sorted(finished) == list(range(150))
    client.wait_for_workers(2)
    assert victim not in client.run(os.getpid).values()


def test_a_simulator_from_the_command_line(client, cli):
    words = "run continuous-linear --horizon 3 --episodes 20 --seeds 3 --no-progress"
    assert cli(f"{words} --scheduler {client.scheduler.address} --out far")[0] == 0
    near = sweep(lj.envs.continuous_linear(horizon=3), lj.LSVIUCB(), episodes=20, seeds=3)
    xr.testing.assert_allclose(lj.load("far"), near)


def test_a_worker_s_versions_are_the_ones_recorded(client, tmp_path):
    def claim(version):
        from lsvi_jax.sweeps.identity import library_versions

        library_versions()["jax"] = version

    sizes = {"episodes": 30, "out": tmp_path}
    client.run(claim, "0.0.1")
    with pytest.warns(RuntimeWarning, match=r"a Dask worker has jax 0\.0\.1"):
        result = sweep(RIVER, lj.LSVIUCB(), seeds=2, client=client, **sizes)
    client.run(claim, jax.__version__)
    assert json.loads(result.attrs["versions"])["jax"] == "0.0.1"
    more = sweep(RIVER, lj.LSVIUCB(), seeds=3, **sizes)
    assert json.loads(more.attrs["versions"])["jax"] == f"0.0.1, {jax.__version__}"


def test_a_small_worker_finishes_a_large_model(monkeypatch):
    # Blocks of one episode, so that the states travel as those of long runs do.
    monkeypatch.setattr(workers.Cluster, "task_seconds", 0)
    monkeypatch.setattr(driver, "_LONGEST_BLOCK", 0)
    mdp = lj.envs.random_linear(200, 4, 320, 20)
    with connected(n_workers=1, threads_per_worker=2, memory_limit="1GiB") as client:
        worker = client.run(os.getpid)
        result = sweep(mdp, lj.LSVIUCB(), episodes=3, seeds=32, client=client)
        assert client.run(os.getpid) == worker  # it was never restarted
    assert (result["regret"] > 0).all()


def test_waiting_for_a_worker_and_then_losing_the_scheduler(tmp_path, monkeypatch):
    settings = {"episodes": 3000, "seeds": 40, "out": tmp_path}
    monkeypatch.setattr(workers.Cluster, "task_seconds", 0.01)
    accept = Saver.accept
    with connected(n_workers=0, processes=False) as client, monkeypatch.context() as patch:

        def losing(self, piece):
            accept(self, piece)
            client.cluster.close()

        patch.setattr(Saver, "accept", losing)
        threading.Timer(3, client.cluster.scale, [1]).start()
        with (
            pytest.warns(RuntimeWarning, match="no workers"),
            pytest.raises(ConnectionError, match=r"scheduler was lost.*is saved"),
        ):
            sweep(RIVER, lj.LSVIUCB(), client=client, **settings)
    directory = Directory(tmp_path)
    assert directory.survey(directory.requested()).done.any()
    expected = sweep(RIVER, lj.LSVIUCB(), **settings | {"out": None})
    xr.testing.assert_identical(sweep(RIVER, lj.LSVIUCB(), **settings), expected)
