"""What a sweep says before and while it runs, and the memory that it finds."""

import io
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, RIVER, finish, history, python, random_history, rank_deficient, sweep

import lsvi_jax as lj
from lsvi_jax.progress import progress_bar
from lsvi_jax.sweeps.request import MAX_CONDITION, advise, make_request

U = lj.LSVIUCB()
LONG = lj.LinearMDP(
    DENSE.features * 1e6, DENSE.transition_factors / 1e6, DENSE.reward_weights / 1e6
)


def advice(env, agent, **grid):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        advise(make_request(env, agent, 10, 1, grid, None, ()))
    return " ".join(str(warning.message) for warning in caught)


def test_a_setting_that_would_lose_accuracy_is_refused():
    with pytest.raises(ValueError, match=r"ridge 1e-12 .* at most 1e\+09"):
        advice(DENSE, U, ridge=[1, 1e-12])
    with pytest.raises(ValueError, match=r"RLSVI has ridge 0\.001"):
        advice([DENSE, LONG], {"a": U.replace(ridge=1e8), "b": lj.RLSVI()})
    key = jax.random.key(0)
    with pytest.raises(ValueError, match="scale the features down"):
        lj.run(LONG, U, key, episodes=30)
    with pytest.raises(ValueError, match="scale the features down"):
        lj.expected_regret(LONG, U, key, episodes=30, runs=2)
    with pytest.raises(ValueError, match="scale the features down"):
        lj.tune(LONG, U, episodes=30, budget=8)


@pytest.mark.parametrize("options", [{}, {"pooled": True}, {"discount": 0.9}, {"plan_every": 99}])
def test_any_regression_that_would_lose_accuracy_gives_nan(options):
    steady = lj.LinearMDP(LONG.features, LONG.transition_factors[0], np.zeros(4), horizon=4)
    seen = lj.Trajectory(*(x[0] for x in random_history(steady, 1)))

    def fitted(ridge):
        data = lj.Regression.empty(steady.task, ridge, **options).add(steady.task, seen)
        return data.fit(0, data.zero_values())

    with jax.enable_x64():
        weights = jax.jit(jax.vmap(fitted))(np.array([1e-4, 1e4]))
    assert np.isnan(weights[0]).all()
    assert np.isfinite(weights[1]).all()


def test_a_simulator_is_judged_by_its_sample_episodes():
    def step(key, state, action, h):
        return state + 1, 0.0, False

    env = lj.Simulator(lambda key: 0, step, lambda s, h: 1e3 * s * jnp.eye(2), horizon=3)
    with pytest.raises(ValueError, match=r"‖φ‖ = 2e\+03"):
        advice(env, U)


def test_ordinary_settings_pass_in_silence():
    agents = {str(i): x for i, x in enumerate([U, lj.RLSVI(), lj.LSVIPHE(), lj.EpsilonGreedy()])}
    assert advice(DENSE, agents) == advice(RIVER, U, ridge=[1e-16, 10], bonus_scale=[0.01]) == ""
    assert advice(LONG, U.replace(ridge=1e8)) == ""


@pytest.mark.slow
def test_q_is_accurate_at_the_last_setting_that_is_allowed():
    mdp = rank_deficient(DENSE)
    ridge = (mdp.features**2).sum(axis=-1).max() / MAX_CONDITION
    keep = ["trajectories", "q_values"]
    grid = {"bonus_scale": [0.3, mdp.horizon]}
    result = sweep(mdp, U.replace(ridge=ridge), episodes=3000, seeds=1, keep=keep, grid=grid)
    for scale in grid["bonus_scale"]:
        run = result.sel(seed=0, bonus_scale=scale)
        q = lj.reference.q_values(mdp.features, history(run), bonus_scale=scale, ridge=ridge)
        assert np.abs(run["q_values"] - q).max() < 0.001 * mdp.horizon


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_carriage_returns(monkeypatch, terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    with progress_bar(True, total=100, unit="runs") as bar:
        for _ in range(100):
            bar.update()
    assert ("\r" in stream.getvalue()) == terminal
    assert "100/100" in stream.getvalue()
    assert stream.getvalue().count("\n") <= 3


@pytest.mark.slow
def test_tqdm_disable_is_obeyed(monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    code = "from lsvi_jax.progress import *; progress_bar(True, total=1, unit='runs').close()"
    assert finish(python("-c", code)) == ("", "")


def test_a_discount_in_a_stream_is_not_taken_for_one_of_the_rewards():
    stream, forgetful = lj.interactions.Continuing(RIVER), lj.LSVIUCB(discount=0.99)
    assert "forget old data" in advice(stream, forgetful)
    assert "LSCVIUCB(lookahead=" in advice(stream, lj.EpsilonGreedy(), discount=[0.9, 1])
    assert advice(RIVER, forgetful) == advice(stream, U) == advice(stream, U, discount=[1]) == ""
