"""What a sweep says before and while it runs, and the memory that it finds."""

import io
import sys
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, RIVER, finish, history, python, rank_deficient, sweep, table_of

import lsvi_jax as lj
from lsvi_jax.progress import progress_bar
from lsvi_jax.sweeps.advice import MAX_CONDITION, advise
from lsvi_jax.sweeps.request import make_request

U = lj.LSVIUCB()
LONG = lj.LinearMDP(
    DENSE.features * 1e6, DENSE.transition_factors / 1e6, DENSE.reward_weights / 1e6
)
RICH = lj.from_tables(table_of(RIVER)[0], 4 * RIVER.rewards[0], horizon=10)  # the cap is 40


def advice(env, agent, **grid):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        advise(make_request(env, agent, 10, 1, grid, None, ()))
    return " ".join(str(warning.message) for warning in caught)


def test_a_setting_outside_the_accuracy_promise():
    assert "‖φ‖²/ridge is 1e+16" in advice(RIVER, U.replace(ridge=1e-16))
    assert "ridge 1e-12" in advice(DENSE, U, ridge=[1, 1e-12])
    assert "agent 'b'" in advice([DENSE, LONG], {"a": U.replace(ridge=1e8), "b": lj.RLSVI()})
    with pytest.warns(RuntimeWarning, match="promised only up to") as caught:
        sweep(DENSE, U.replace(ridge=1e-10), episodes=30, seeds=2)
    assert caught[0].filename == __file__


def test_a_simulator_is_judged_by_its_sample_episodes():
    def step(key, state, action, h):
        return state + 1, 0.0, False

    env = lj.Simulator(lambda key: 0, step, lambda s, h: 1e3 * s * jnp.eye(2), horizon=3)
    assert "‖φ‖ = 2e+03" in advice(env, U)


def test_ordinary_settings_get_no_warning():
    agents = {str(i): x for i, x in enumerate([U, lj.RLSVI(), lj.LSVIPHE(), lj.EpsilonGreedy()])}
    assert advice(DENSE, agents) == advice(RIVER, U, ridge=[1e-8, 10], bonus_scale=[0.01]) == ""
    assert advice(LONG, U.replace(ridge=1e8)) == ""


def test_a_bonus_too_small_for_the_rewards():
    assert "is 30 and Q can reach 40" in advice(RICH, U)
    assert "scaled_to" in advice(RICH, U.replace(cap=np.inf), bonus_scale=[0.1, 0.2])
    for enough in (U.replace(bonus_scale=0.4), U.replace(cap=25), lj.EpsilonGreedy()):
        assert advice(RICH, enough) == ""
    assert advice(RICH, U, bonus_scale=[0.1, 1]) == ""


@pytest.mark.slow
def test_q_is_accurate_at_the_last_setting_without_a_warning():
    mdp = rank_deficient(DENSE)
    ridge = (mdp.features**2).sum(axis=-1).max() / MAX_CONDITION
    keep = ["trajectories", "q_values"]
    run = sweep(mdp, U.replace(ridge=ridge), episodes=3000, seeds=1, keep=keep).isel(seed=0)
    expected = lj.reference.q_values(mdp.features, history(run), bonus_scale=0.3, ridge=ridge)
    assert np.abs(run["q_values"] - expected).max() < 0.001 * mdp.horizon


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
