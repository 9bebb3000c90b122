"""The algorithm depends neither on the rewards' units nor on a reward that no run meets."""

import numpy as np
import pytest
from support import DENSE, RIVER, as_simulator, final, sweep, table_of

import lsvi_jax as lj

P, R = table_of(RIVER)[0], RIVER.rewards[0]
SIZES = {"episodes": 600, "seeds": 6}


def scaled(mdp, unit):
    if mdp is RIVER:
        return lj.from_tables(P, unit * R, horizon=20)
    return lj.LinearMDP(mdp.features, mdp.transition_factors, unit * mdp.reward_weights)


def regrets(mdp, unit):
    agent = lj.LSVIUCB(0.3 * unit, cap=mdp.horizon * unit)
    return final(sweep(scaled(mdp, unit), agent, **SIZES)).values / unit


@pytest.mark.parametrize("mdp", [DENSE, RIVER], ids=repr)
def test_other_units_give_the_same_runs(mdp):
    rng, expected = np.random.default_rng(0), regrets(mdp, 1)
    for power in rng.integers(8, 40, 6) * np.array([1, -1] * 3):  # these round exactly alike
        np.testing.assert_allclose(regrets(mdp, 2.0**power), expected, rtol=1e-12)
    for unit in (1e-6, 0.05, 30, 1e6, *10 ** rng.uniform(-9, 9, 4)):
        assert regrets(mdp, unit).mean() == pytest.approx(expected.mean(), rel=0.05)


def with_island(reward, chance=0.0):
    """Return RiverSwim and one more state, which going left in state 3 reaches by this chance."""
    table, rewards = np.pad(P, ((0, 1), (0, 0), (0, 1))), np.pad(R, ((0, 1), (0, 0)))
    table[6, :, 0], rewards[6] = 1, reward
    table[3, 0, [2, 6]] = 1 - chance, chance
    return lj.from_tables(table, rewards, horizon=20)


def test_a_reward_that_no_run_meets_changes_nothing():
    expected = final(sweep(RIVER, lj.LSVIUCB(), **SIZES))
    signs = np.array([1, -1] * 3)
    for reward in (-1e6, *signs * 10 ** np.random.default_rng(1).uniform(0, 12, 6)):
        found = final(sweep(with_island(reward), lj.LSVIUCB(), **SIZES))
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("penalty", [-1e3, -1e6, -1e9])
def test_a_large_penalty_that_runs_meet_does_not_blur_the_other_actions(penalty):
    result = sweep(with_island(penalty, 1), lj.LSVIUCB(), episodes=2000, seeds=6, record_at=[1500])
    assert result["cumulative_reward"][:, 0].max() < penalty / 2
    assert result["regret"].diff("episode").median() / 500 < 0.05  # the uniform policy loses 3.35


def test_ordinary_rewards_keep_the_released_tolerance():
    taxi_like = lj.from_tables(np.ones((1, 3, 1)), [[-100, -1, 20]], horizon=5)
    for mdp, size in ((RIVER, 1), (DENSE, 1), (scaled(DENSE, 0.1), 1), (taxi_like, 100)):
        assert mdp.task.tolerance == pytest.approx(1e-6 * mdp.horizon * size)


def test_a_scaled_setting_gives_the_same_regret_in_any_units():
    def per_unit(unit):
        mdp = scaled(RIVER, unit)
        return final(sweep(mdp, lj.LSVIUCB.scaled_to(mdp), **SIZES)).mean().item() / unit

    for unit in (0.003, 0.01, 0.1, 0.5, 30, 1e6):
        assert per_unit(unit) == pytest.approx(per_unit(1), rel=0.05)


@pytest.mark.parametrize("unit", [1e-5, 0.1, 1, 1e3])
def test_the_unit_of_a_scaled_setting(unit):
    def cap(rewards):
        return lj.LSVIUCB.scaled_to(lj.from_tables(np.ones((1, 3, 1)), [rewards], horizon=5)).cap

    assert cap(unit * np.array([-100, -1, 20])) == pytest.approx(100 * unit)
    assert cap(unit * np.array([-100, -1, -1])) == pytest.approx(5 * unit)
    assert cap([0, 0, 0]) == 5
    assert lj.LSVIUCB.scaled_to(with_island(unit)).cap == pytest.approx(20)
    changing = lj.switching([scaled(RIVER, unit), scaled(RIVER, 2 * unit)], at=[5])
    assert lj.LSVIUCB.scaled_to(changing).cap == pytest.approx(40 * unit)
    simulator = as_simulator(DENSE, max_reward=unit)
    assert lj.LSVIUCB.scaled_to(simulator).cap == pytest.approx(4 * unit)


def test_a_setting_scaled_to_the_model_learns_where_the_defaults_do_not():
    # pymdptoolbox's forest(5): wait and grow, with a chance of fire, or cut.
    wait, cut = 0.9 * np.eye(5)[[1, 2, 3, 4, 4]], np.eye(5)[[0] * 5]
    rewards = np.column_stack([[0, 0, 0, 0, 4], [0, 1, 1, 1, 2]])
    forest = lj.from_tables(np.stack([wait + 0.1 * cut, cut], axis=1), rewards, horizon=10)
    agents = {"default": lj.LSVIUCB(), "scaled": lj.LSVIUCB.scaled_to(forest)}
    with pytest.warns(RuntimeWarning, match="'default' is too small"):
        result = sweep(forest, agents, episodes=5000, seeds=16, record_at=[4500])
    default, fitting = result["regret"].diff("episode").mean("seed").squeeze() / 500
    assert fitting < 0.1 * default
