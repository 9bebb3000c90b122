"""Finite models: known values, the faults reported for other tools, and bad input."""

import tracemalloc

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, RIVER, table_of

import lsvi_jax as lj

P, R = table_of(RIVER)[0], RIVER.rewards[0]
TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
CLIFF = next(name for name in gymnasium.registry if name.startswith("CliffWalking-"))


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


def test_river_swim_is_the_published_one():
    assert lj.optimal_value(RIVER) == pytest.approx(3.397264, abs=1e-6)
    np.testing.assert_allclose(P[2, 1], [0, 0.05, 0.6, 0.35, 0, 0])
    np.testing.assert_allclose([P[0, 1, :2], P[5, 1, 4:]], [[0.4, 0.6], [0.4, 0.6]])
    assert lj.policy_value(RIVER, np.eye(2)[[0] * 6]) == pytest.approx(20 * 0.005)


def test_steps_and_a_start_distribution_worked_on_paper():
    swap, stay = np.eye(2)[[[0, 1], [1, 0]]], np.eye(2)[[[0, 0], [1, 1]]]
    mdp = lj.from_tables([swap, stay], [[[1, 0], [0, 0]], [[0, 0], [2, 4]]], initial=[0.25, 0.75])
    assert lj.optimal_value(mdp) == pytest.approx(4)
    assert lj.policy_value(mdp, np.eye(2)[[0, 0]]) == pytest.approx(0.25 * 1 + 0.75 * 2)


@pytest.mark.parametrize("seed", range(20))
def test_deep_sea_needs_its_own_sequence_of_actions(seed):
    size = 2 + seed % 9
    mdp = lj.envs.deep_sea(size, seed=seed)
    assert (mdp.states, mdp.horizon) == (size, size)
    assert lj.optimal_value(mdp) == pytest.approx(0.99)
    assert all(lj.policy_value(mdp, np.eye(2)[[a] * size]) <= 0 for a in (0, 1))
    np.testing.assert_array_equal(mdp.rewards, lj.envs.deep_sea(horizon=size, seed=seed).rewards)


def test_a_random_policy_rarely_opens_the_lock():
    lock = lj.envs.combination_lock(5, 3)
    assert lj.optimal_value(lock) == 1
    assert lj.policy_value(lock, np.full((2, 3), 1 / 3)) == pytest.approx(3.0**-5)


def test_frozen_lake_adds_up_repeated_next_states():
    lake = lj.from_gymnasium("FrozenLake-v1", horizon=20)
    assert table_of(lake)[0, 0, 0, 0] == pytest.approx(2 / 3)
    assert lake.rewards[0, 14, 2] == pytest.approx(1 / 3)


def test_a_terminated_step_leads_to_a_sink():
    assert lj.optimal_value(lj.from_gymnasium(CLIFF, horizon=20)) == pytest.approx(-13)


def test_taxi_starts_in_300_states():
    taxi = lj.from_gymnasium(gymnasium.make(TAXI), horizon=30)
    assert np.count_nonzero(taxi.initial) == 300
    assert lj.optimal_value(taxi) == pytest.approx(7.93, abs=0.005)


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, jnp.asarray, np.asfortranarray, lambda x: x.astype(">f4")]
)
def test_arrays_as_users_hold_them(convert):
    value = lj.optimal_value(lj.from_tables(convert(P.copy()), convert(R.copy()), horizon=20))
    assert value == pytest.approx(3.397264, abs=1e-5)


def test_action_first_tables():
    with pytest.raises(ValueError, match="layout='action-first'"):
        lj.from_tables(P.swapaxes(0, 1), R, horizon=20)
    mdp = lj.from_tables(P.swapaxes(0, 1), R, horizon=20, layout="action-first")
    np.testing.assert_allclose(mdp.optimal_q, RIVER.optimal_q)


def test_factors_and_tables_agree():
    tables = lj.from_tables(table_of(DENSE), DENSE.rewards, features=DENSE.features)
    np.testing.assert_allclose(tables.optimal_q, DENSE.optimal_q)


def test_a_low_rank_model_never_builds_its_table():
    tracemalloc.start()
    lj.optimal_value(lj.envs.random_linear(states=20_000, actions=2, dim=4, horizon=2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000**2 * 2 * 8 / 100


def test_a_model_does_not_change_with_its_arguments():
    rewards = R.copy()
    mdp = lj.from_tables(P, rewards, horizon=20)
    rewards[:] = 0
    assert lj.optimal_value(mdp) == pytest.approx(3.397264)


PARTS = DENSE.features, DENSE.transition_factors, DENSE.reward_weights
BAD = {
    "step 1, state 3, action 1 sum to 0.9": lambda: lj.from_tables(
        changed([P, P], (1, 3, 1), 0.9 * P[3, 1]), R
    ),
    "negative probability": lambda: lj.from_tables(
        changed(P, (0, 0), [1.5, -0.5, 0, 0, 0, 0]), R, horizon=2
    ),
    r"rewards must not be NaN.*\[2, 1\]": lambda: lj.from_tables(
        P, changed(R, (2, 1), np.nan), horizon=2
    ),
    "pass horizon=": lambda: lj.from_tables(P, R),
    "horizon is ambiguous": lambda: lj.from_tables([P, P], R, horizon=3),
    "rewards must have shape": lambda: lj.from_tables(P, R.T, horizon=2),
    "ragged": lambda: lj.from_tables(P, [[0, 1], [0]], horizon=2),
    "initial must be non-negative and sum to 1": lambda: lj.LinearMDP(*PARTS, initial=[0.5] * 5),
    "initial must be a distribution": lambda: lj.LinearMDP(*PARTS, initial=2),
    "reward_noise": lambda: lj.LinearMDP(*PARTS, reward_noise=-1),
    "step 0, state 0, action 0 sum to 2": lambda: lj.LinearMDP(2 * PARTS[0], *PARTS[1:]),
    "transition_factors must have shape": lambda: lj.LinearMDP(PARTS[0], PARTS[1].mT, PARTS[2]),
    "above the limit": lambda: lj.envs.river_swim(10**6, 10**6),
    "need features=": lambda: lj.from_gymnasium("CartPole-v1", horizon=5),
    "cannot make 'Nowhere-v0'": lambda: lj.from_gymnasium("Nowhere-v0", horizon=5),
    "is no distribution": lambda: lj.policy_value(RIVER, np.ones((6, 2))),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_models_name_the_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
