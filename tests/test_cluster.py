"""A real Dask cluster of processes on loopback."""

import os
import signal

import pytest
import xarray as xr
from distributed import Client, LocalCluster
from support import RIVER, sweep

import lsvi_jax as lj
from lsvi_jax.results.dataset import Collector


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        yield client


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
