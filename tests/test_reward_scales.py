"""The algorithm depends neither on the rewards' units nor on a reward that no run meets."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from support import DENSE, RIVER, final, sweep, table_of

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


def bandit(rewards, horizon=1, **options):
    return lj.from_tables(np.ones((1, len(rewards), 1)), [rewards], horizon=horizon, **options)


@pytest.mark.parametrize("c", [0.001, 0.03, 7, 1000])
@pytest.mark.parametrize(
    ("rewards", "unit", "bound", "rarity"),
    [
        ([0.5, 1], 1, 1, 1),
        ([0, 0, 0.005, 1], 1, 1, 1),  # sparse gains
        ([-0.001, -0.001, -0.001, 1], 1.001, 1, 1),  # a cost that is a detail
        ([-1, 1], 2, 1, 1),
        ([-10, -1, -1, -1, 20], 1, 20, 1 / 400),  # as in Taxi
        ([-100, -1, -1, 0, 0, 0], 1, 1, 1),  # as in CliffWalking
        ([-100, -100, 2], 100, 100, 1),
        ([-1e6, 0, 0, 0, 3], 6, 3, 1),  # a penalty
    ],
)
def test_the_units_of_a_task(rewards, unit, bound, rarity, c):
    task = bandit(c * np.array(rewards)).task
    assert (task.reward_unit, task.reward_bound) == pytest.approx((c * unit, c * bound))
    assert task.rarity == pytest.approx(rarity)


def test_the_unit_is_one_on_bundled_problems_and_where_the_largest_reward_is_near_it():
    e, near = lj.envs, [bandit([-9, -0.05, -0.05, x]) for x in (0.7, 1, 1.25)]
    small = e.hypercube(), e.linear_bandit(1), e.random_linear(1, 1, 1, 1), e.linear_q_star()
    coins = bandit([0.01, 0.02], reward_noise="bernoulli")
    for model in (*near, *small, coins, bandit([0, 0]), e.deep_sea(), e.switching_linear()):
        task = model.task
        assert (task.reward_unit, task.reward_bound, task.rarity) == (1, task.max_reward, 1)
    assert e.hypercube().with_rewards(np.full((1, 16), 5)).task.reward_unit == 5
    assert bandit([0, 5], reward_noise=8).task.reward_unit == 8
    assert with_island(1e3).task.reward_unit == 1
    assert lj.switching([bandit([0, 3]), bandit([0, 6])], at=[5]).task.reward_unit == 6


def test_a_stream_counts_the_rewards_that_one_round_cannot_reach():
    brief = lj.from_tables(P, 100 * R, horizon=1)
    assert brief.task.reward_bound == 0.5
    task = lj.interactions.Continuing(brief).env.task
    assert (task.reward_unit, task.reward_bound) == (100, 100)
    assert lj.from_tables(P, R, horizon=1).task.reward_unit == 1


def test_a_traced_model_and_a_stack_have_the_units_of_a_concrete_one():
    rewards = np.array([[-10, -1, -1, -1, 20], [-7, -3, 0, 0, -3], [0, 0, 0, 0.1, 1.0]])

    def units(task):
        return task.reward_unit, task.reward_bound, task.rarity

    expected = np.transpose([units(bandit(x).task) for x in rewards])
    traced = jax.jit(jax.vmap(lambda x: units(bandit(x).task)))(rewards)
    np.testing.assert_allclose(traced, expected, rtol=1e-6)
    stack = jax.tree.map(lambda *x: np.stack(x), *map(bandit, rewards))
    np.testing.assert_allclose(units(stack.task), expected)


AGENTS = [
    lj.LSVIUCB(),
    *(
        pytest.param(getattr(lj, name)(), marks=pytest.mark.slow)
        for name in [
            "EpsilonGreedy",
            "RLSVI",
            "LSVIPHE",
            "LSVIUCBPlusPlus",
            "LMCLSVI",
            "UCBVI",
            "PSRL",
            "LSCVIUCB",
        ]
    ),
]


@pytest.mark.parametrize("agent", AGENTS, ids=lambda x: type(x).__name__)
def test_every_agent_s_defaults_give_the_same_runs_in_any_unit(agent):
    for offset in (0, -1):  # gains, and costs
        units = [1, 2.0**-10, 2.0**10]  # these round exactly alike
        models = [RIVER.with_rewards(unit * (R + offset)) for unit in units]
        ones, *others = (final(sweep(model, agent, episodes=150, seeds=6)) for model in models)
        for found, unit in zip(others, units[1:], strict=True):
            np.testing.assert_allclose(found / unit, ones, rtol=1e-6)


@pytest.mark.parametrize("agent", [lj.LSVIUCB(), lj.LinUCB()], ids=repr)
def test_a_rare_large_reward_does_not_end_the_search_for_a_larger(agent):
    result = sweep(bandit([1] * 8 + [50, 60]), agent, episodes=200, seeds=16, record_at=[100])
    assert result["regret"].diff("episode").max() < 50  # settling for 50 would lose 1,000


DOLLARS = RIVER.with_rewards(128 * R)


def used(result, name=""):
    return json.loads(result.attrs["config"])["agents"][name]


def test_a_given_number_keeps_its_meaning_and_the_result_records_the_others():
    default, given = (sweep(DOLLARS, x, **SIZES) for x in (lj.LSVIUCB(), lj.LSVIUCB(38.4, 1e-4)))
    assert used(default) == used(given)
    xr.testing.assert_equal(default, given)
    on_a_grid = sweep(DOLLARS, lj.LSVIUCB(), grid={"bonus_scale": [0.3, 38.4]}, **SIZES)
    np.testing.assert_array_equal(final(on_a_grid)[1], final(default))
    np.testing.assert_array_equal(
        final(on_a_grid)[0], final(sweep(DOLLARS, lj.LSVIUCB(0.3), **SIZES))
    )
    assert final(on_a_grid)[0].mean() > 5 * final(default).mean()
    assert used(sweep([RIVER, DOLLARS], lj.LSVIUCB(), **SIZES))["bonus_scale"] == [0.3, 38.4]


def test_the_command_says_what_the_defaults_came_to(cli):
    words = "--episodes 600 --seeds 6 --no-progress"
    out = cli(f"run test_reward_scales:DOLLARS {words} --out a")[1]
    assert "LSVIUCB's defaults in this unit of reward: bonus_scale=38.4\n" in out
    assert "defaults" not in cli(f"run river-swim {words} --out b")[1]


@pytest.mark.slow
def test_the_theory_s_bounds_use_the_size_of_the_rewards_and_the_ridge_in_force():
    mdp, sizes = bandit([1] * 8 + [20, 25]), {"episodes": 50, "seeds": 20}
    found = lj.theory.diagnose(mdp, lj.LSVIUCB(), **sizes).isel(episode=-1)
    assert found["potential_bound"] == pytest.approx(20 * np.log1p(50 / (10 * 1e-4 / 25**2)))
    assert found["rate"] == pytest.approx(25 * np.sqrt(10**3 * 50))
    study = lj.theory.optimism(mdp, lj.LSVIUCB(), bonus_scales=[1], **sizes)
    assert study["paper_bonus_scale"] == pytest.approx(25 * 10 * np.sqrt(np.log(1000 / 0.05)))


def test_a_default_stays_one_until_it_is_replaced():
    task, copied = bandit([-1, -1, -1, 20]).task, jax.tree.map(np.asarray, lj.LSVIUCB())
    for agent in (lj.LSVIUCB(), copied, pickle.loads(pickle.dumps(lj.LSVIUCB()))):
        assert agent.replace(cap=5).in_units(DOLLARS.task).bonus_scale == pytest.approx(38.4)
        assert agent.replace(bonus_scale=0.3).in_units(DOLLARS.task).bonus_scale == 0.3
        assert agent.in_units(task).ridge == pytest.approx(1e-4 / 400)
        assert agent.replace(bonus_scale=0.3).in_units(task).ridge == 1e-4
    assert lj.LSVIUCB.scaled_to(DOLLARS, ridge=1) == lj.LSVIUCB(38.4, 1, cap=2560)


def test_defaults_follow_the_unit_in_a_loop_by_hand():
    def first_plan(mdp):
        agent = lj.LSVIUCB(cap=np.inf)
        return agent.plan(mdp.task, agent.init(mdp.task), jax.random.key(0)).q_values

    np.testing.assert_allclose(first_plan(DOLLARS), 128 * 0.3 / 1e-4**0.5, rtol=1e-6)


@pytest.mark.slow
def test_defaults_follow_a_traced_model_in_a_run():
    def regret(unit):
        mdp = lj.from_tables(P, unit * R, horizon=20)
        return lj.run(mdp, lj.LSVIUCB(), jax.random.key(0), episodes=300)["regret"][-1] / unit

    found = jax.jit(jax.vmap(regret))(np.array([1, 2.0**-10, 2.0**10]))
    np.testing.assert_allclose(found, found[0], rtol=1e-6)


def test_tuning_starts_from_the_defaults_in_the_problem_s_unit():
    ones, dollars = (
        lj.tune(x, lj.LSVIUCB(), episodes=60, budget=16, evaluation_runs=4, progress=False)
        for x in (RIVER.with_rewards(R), DOLLARS)
    )
    assert dollars.initial.bonus_scale == pytest.approx(38.4)
    assert dollars.agent.bonus_scale == pytest.approx(128 * ones.agent.bonus_scale, rel=1e-4)
    assert dollars.bounds["bonus_scale"] == pytest.approx((128e-6, 128e6))


def arms(means, noise=0.0, chance=1.0, **options):
    """A bandit of four arms as a simulator. An arm pays its mean by `chance`, or nothing."""
    numbers = np.array([*means, noise, chance], np.float32)

    def step(key, state, action, h):
        *paid, noise, chance = jnp.asarray(numbers)
        won = jax.random.uniform(key) < chance
        reward = won * jnp.stack(paid)[action] / chance + noise * jax.random.normal(key)
        return state, reward, False

    return lj.Simulator(lambda key: 0, step, lj.features.one_hot(1, 4), horizon=1, **options)


def test_a_simulator_that_pays_more_than_it_says_is_refused_and_a_lucky_one_is_not():
    sizes = {"episodes": 300, "seeds": 4}
    honest = [arms([2, 5, 0, 0], max_reward=5), arms([0.002, 0.005, 0, 0], max_reward=0.005)]
    lucky = [arms([0, 1, 1, 1], noise=1), arms([0, 1, 1, 1], chance=0.02)]
    result = sweep(honest + lucky, lj.LSVIUCB(), **sizes)
    assert not result["failed"].any()
    earned = result["cumulative_reward"][:2, :, -1].mean("seed") / [5, 0.005]
    assert (earned > 290).all()
    for wrong in (arms([2, 5, 0, 0]), arms([0, 5, 0, 0], 1, 0.5, max_reward=2)):
        with pytest.raises(ValueError, match="pays more than its max_reward"):
            sweep([wrong, *honest, *lucky], lj.LSVIUCB(), **sizes)


@pytest.mark.slow
def test_a_run_on_such_a_simulator_is_nan_unless_the_agent_has_its_own_cap():
    env, key = arms([2, 5, 0, 0], optimal_value=5), jax.random.key(0)
    assert np.isnan(lj.run(env, lj.LSVIUCB(), key, episodes=50)["regret"][-1])
    assert lj.run(env, lj.LSVIUCB(cap=5), key, episodes=50)["regret"][-1] < 20


def test_a_simulator_s_costs_set_its_unit():
    for options in ({}, {"max_reward": 0}, {"max_reward": -50}):
        assert arms([-50, -100, -100, -100], **options).task.reward_unit == 100
    assert arms([0, 0, 0, 0], noise=0.5, max_reward=10).task.reward_unit == 10
    assert arms([-0.01, -0.01, -0.01, -0.01]).task.reward_unit == 1  # a goal may lie beyond
    assert lj.envs.mountain_car().task.reward_unit == 1

    def unit(cost):
        def step(key, state, action, h):
            return state, -cost, False

        return lj.Simulator(
            lambda key: 0, step, lambda s, h: jnp.eye(2), horizon=2
        ).task.reward_unit

    np.testing.assert_allclose(jax.jit(jax.vmap(unit))(np.array([1.0, 30.0])), [1, 30])


def test_a_run_that_meets_a_state_without_an_action_fails_and_says_why():
    def step(key, state, action, h):  # random actions hardly ever get far
        return (state + 1) * (action == 0), 1.0 * (action == 0), False

    env = lj.Simulator(
        *(lambda key: 0, step, lambda s, h: jnp.eye(8)),
        horizon=7,
        available=lambda s, h: jnp.full(8, s < 5),
    )
    with pytest.warns(RuntimeWarning) as caught:
        result = sweep(env, lj.LSVIUCB(), episodes=100, seeds=2)
    assert "no available action in a state" in str(caught[0].message)
    assert result["failed"].all()
    assert not np.isinf(result["cumulative_reward"]).any()
