"""`lsvi-jax bench`, and its NumPy against the plain reference."""

import re

import numpy as np
import pytest
from support import DENSE, final, sweep, table_of

import lsvi_jax as lj
from lsvi_jax import reference
from lsvi_jax.cli import bench

_rng = np.random.default_rng(0)
MASK = (_rng.random((4, 5, 3)) < 0.6) | (np.arange(3) == 1)
OTHER = lj.LinearMDP(DENSE.features, DENSE.transition_factors, 1 - DENSE.reward_weights)
MODELS = {
    "factors": DENSE,
    "other features": DENSE.with_features(_rng.random((5, 3, 2))),
    "lists": lj.envs.river_swim(12, 4),
    "masks and noise": lj.from_tables(
        table_of(DENSE), DENSE.rewards, available=MASK, reward_noise="bernoulli"
    ),
    "a switch": lj.switching([DENSE, OTHER], at=[10]),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_batched_numpy_has_the_reference_s_mean_regret(name):
    mdp, settings = MODELS[name], {"bonus_scale": 0.3, "ridge": 0.1}
    found = bench.batched_numpy(mdp, lj.LSVIUCB(**settings, cap=mdp.horizon), 20, 2000)
    runs = [reference.run(mdp, episodes=20, seed=i, **settings)[0][-1] for i in range(30)]
    assert abs(found.mean() - np.mean(runs)) <= 4 * found.std() / 30**0.5 + 1e-9
    assert found.std() < found.mean()


@pytest.mark.parametrize("features", [None, _rng.random((6, 2, 3))], ids=["counts", "features"])
def test_pooled_it_has_a_sweep_s_mean_regret(features):
    river = lj.envs.river_swim(6, 8)
    mdp = lj.from_tables(table_of(river)[0], river.rewards[0], horizon=8, features=features)
    agent = lj.LSVIUCB(0.3, 0.1, pooled=True)
    expected = final(sweep(mdp, agent, episodes=40, seeds=500)).values
    pooled, apart = (bench.batched_numpy(mdp, x, 40, 500) for x in (agent, lj.LSVIUCB(0.3, 0.1)))
    error = 4 * np.sqrt((pooled.var() + expected.var()) / 500)
    assert abs(pooled.mean() - expected.mean()) < error < abs(apart.mean() - expected.mean())


def test_the_break_even_count_allows_for_numpy_s_overhead():
    # NumPy takes 1 + n/4 seconds for n runs, and a sweep 5 + n/8: both take 9 for 32.
    for runs in (8, 64):
        assert bench.break_even(runs, 5, runs / 8, 1 + runs / 4, 1.25) == 32
    assert bench.break_even(2, 5, 0.25, 1.5, 1.25) is None
    assert bench.break_even(64, 5, 20, 17, 1.25) is None


def test_few_seeds_raise_no_false_alarm():
    rng = np.random.default_rng(0)
    assert all(abs(a.mean() - b.mean()) < bench.by_chance(a, b) for a, b in rng.random((500, 2, 2)))
    assert bench.by_chance(*rng.normal(size=(2, 20_000))) == pytest.approx(4 / 100, rel=0.02)


def test_the_command_prints_both_speeds_and_notices_a_wrong_regret(cli, monkeypatch):
    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", "0")
    status, out, _ = cli("bench river-swim --episodes 30 --seeds 16")
    assert (status, len(re.findall("episodes/s", out))) == (0, 2)
    assert re.search("(?s)s of compiling.*regrets agree", out)
    right = bench.batched_numpy
    monkeypatch.setattr(bench, "batched_numpy", lambda *given: right(*given) / 2)
    status, out, _ = cli("bench river-swim --episodes 30 --seeds 16")
    assert (status, "regrets differ" in out) == (1, True)
    assert "needs one finite model" in cli("bench continuous-linear")[2]
