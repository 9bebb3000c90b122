"""The fast path's own trajectories, replayed through the NumPy reference."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, MANY_STATES, RIVER, final, history, rank_deficient, sweep, table_of

import lsvi_jax as lj
from lsvi_jax import reference
from lsvi_jax.backends import late_regret

pytestmark = pytest.mark.optimised
RIDGES = [1e-4, 1e-2, 10.0]
LARGER = lj.envs.random_linear(70, 5, 12, 3)  # scored forward, and sampled on two levels
_rng = np.random.default_rng(0)


def own_coordinates():
    """Three actions have 3, 2 and 3 of the coordinates, in no order."""
    rng = np.random.default_rng(0)
    owner, moves = rng.permutation([0, 0, 0, 1, 1, 2, 2, 2]), rng.dirichlet([0.1] * 130, (130, 3))
    features = rng.random((130, 3, 8)) * (owner == np.arange(3)[:, None]) / 2
    return lj.from_tables(moves, rng.random((130, 3)), horizon=3, features=features)


def late_features():
    """Half of the features belong to a state that is met once in 30,000 episodes."""
    rng = np.random.default_rng(0)
    features = np.zeros((5, 3, 8))
    features[:4, :, :4], features[4, :, 4:] = np.split(rng.dirichlet(np.ones(4), (5, 3)), [4])
    factors = np.pad(rng.dirichlet(np.ones(4), (4, 8)), ((0, 0), (0, 0), (0, 1))) * (1 - 1e-5)
    factors[..., 4], basis = 1e-5, np.linalg.qr(rng.normal(size=(8, 8)))[0]
    return lj.LinearMDP(features @ basis.T, basis @ factors, rng.random((4, 8)) @ basis.T)


MODELS = {
    "dense": DENSE,
    "rank-deficient": rank_deficient(DENSE),
    "larger": LARGER,
    "many states": MANY_STATES,
    "many actions and features": lj.envs.random_linear(9, 18, 44, 2, reward_noise=0.3),
    "one-hot": RIVER,
    "one-hot, every next state": lj.from_tables(
        _rng.dirichlet(np.ones(18), (3, 18, 2)),
        _rng.normal(size=(3, 18, 2)) * 4,
        initial=_rng.dirichlet(np.ones(18)),
    ),
    "misspecified": lj.from_tables(
        table_of(DENSE), DENSE.rewards, features=DENSE.features[..., :2]
    ),
    "one-hot, in slots": lj.envs.river_swim(12, 4),
    "one of everything": lj.LinearMDP([[[0.5]]], [[2.0]], [1.0], horizon=1),
}


def replay(mdp, layout=None, episodes=60):
    keep, grid = ["trajectories", "snapshots"], {"ridge": RIDGES}
    agent, size = lj.LSVIUCB(0.3), max(1, np.abs(mdp.rewards).max())
    result = sweep(mdp, agent, episodes=episodes, seeds=2, grid=grid, keep=keep, layout=layout)
    cap, features = mdp.horizon * mdp.task.reward_bound, mdp.features
    for ridge in RIDGES:
        run = result.sel(ridge=ridge, seed=1)
        plans, losses = run["q_snapshots"].values, np.diff(run["regret"])
        for k in range(1, episodes):
            q = reference.q_values(features, history(run, k), bonus_scale=0.3, ridge=ridge, cap=cap)
            assert np.abs(plans[k - 1] - q).max() < 1e-3 * mdp.horizon * size
            # The next episode follows that plan, and is charged that plan's regret.
            policy = reference.greedy_policy(plans[k - 1].astype(float), reward_size=size)
            states, actions = run["states"].values[k], run["actions"].values[k]
            assert policy[range(mdp.horizon), states, actions].all()
            assert losses[k - 1] == pytest.approx(reference.regret(mdp, policy), 1e-5, 1e-6 * size)
        np.testing.assert_allclose(run["cumulative_reward"], run["rewards"].sum("step").cumsum())


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in ("dense", "one-hot"))) for x in MODELS],
)
def test_q_and_regret_at_every_episode(name):
    replay(MODELS[name])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, "lanes") for name in MODELS if name != "many actions and features"),
        *itertools.product(["larger", "many states", "one-hot"], ["tiled", "wide"]),
    ],
)
@pytest.mark.slow
def test_the_layouts_of_many_runs_of_large_models_and_of_a_gpu(name, layout):
    replay(MODELS[name], layout, episodes=25)


@pytest.mark.slow
def test_a_tile_of_many_states_with_long_features():
    replay(lj.envs.random_linear(260, 2, 48, 2), "tiled", episodes=25)


def random_tables(steps, states, actions, successors):
    rng = np.random.default_rng(0)
    moves = rng.random((steps, states, actions, states))
    moves *= moves >= np.sort(moves)[..., -successors, None]
    return lj.from_tables(
        np.broadcast_to(moves / moves.sum(axis=-1, keepdims=True), (3, states, actions, states)),
        rng.random((states, actions)),
        features=rng.dirichlet(np.ones(3), (states, actions)),
        available=(rng.random((states, actions)) < 0.8) | (np.arange(actions) == actions - 1),
    )


def assert_exact_regret(mdp, layout, episodes):
    options = {"episodes": episodes, "seeds": 2, "keep": ["snapshots"], "layout": layout}
    run = sweep(mdp, lj.LSVIUCB(0.3, 0.01), **options).sel(seed=1)
    policies = [reference.greedy_policy(q.astype(float)) for q in run["q_snapshots"].values[:-1]]
    assert (policies[0] > 0).sum(axis=2).max() > 2  # ties
    expected = [reference.regret(mdp, policy) for policy in policies]
    np.testing.assert_allclose(np.diff(run["regret"]), expected, rtol=1e-4)


@pytest.fixture
def scored_late(monkeypatch, uncached):
    """Whether each program that was made puts off the scoring."""
    choices, pays = [], late_regret._pays
    monkeypatch.setattr(late_regret, "_pays", lambda *x: choices.append(pays(*x)) or choices[-1])
    return choices


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((3, 70, 8, 8), "tiled"), ((1, 40, 34, 8), "serial"), ((3, 70, 8, 70), "serial")],
)
@pytest.mark.slow
def test_regret_from_the_whole_rows_of_a_table(shape, layout, scored_late):
    mdp = random_tables(*shape)
    assert len(mdp._prepared._tables.dynamics.rows) == shape[0]
    assert_exact_regret(mdp, layout, episodes=12)
    assert not any(scored_late)


@pytest.mark.parametrize("shape", [(3, 130, 4, 19), (1, 40, 4, 40), (1, 600, 34, 2)])
@pytest.mark.slow
def test_regret_of_policies_that_are_scored_together(shape, scored_late):
    assert_exact_regret(random_tables(*shape), "serial", episodes=37)
    assert set(scored_late) == {True}


class Adding(lj.Observer):
    def init(self, task, agent, state):
        return 0.0

    def update(self, memory, episode):
        return memory + episode.regret

    def record(self, memory, episode):
        return {"sum": memory, "now": episode.regret}


@pytest.mark.slow
def test_scoring_together_does_not_depend_on_records_or_stops(tmp_path, scored_late):
    family = [mdp := random_tables(1, 130, 4, 10), mdp.with_rewards(-np.eye(130, 4))]
    agent, options = lj.EpsilonGreedy(0.2), {"seeds": 2, "layout": "serial"}
    whole = sweep(family, agent, episodes=70, **options)["regret"]
    options |= {"out": tmp_path, "keep": ["state"], "observe": Adding()}
    sweep(family, agent, episodes=21, record_at=[3, 16, 17], **options)
    resumed = sweep(family, agent, episodes=70, record_at=[3, 16, 17, 21, 55], **options)
    np.testing.assert_array_equal(resumed["regret"], whole.sel(episode=resumed["episode"]))
    np.testing.assert_allclose(resumed["sum"], resumed["regret"], rtol=1e-5)
    assert set(scored_late) == {True}
    plain = sweep(family, agent, episodes=70, seeds=2, layout="plain")["regret"]
    np.testing.assert_allclose(whole, plain, rtol=1e-5)


class Sours(lj.Algorithm):
    """Has a new mixed policy in each episode, and none from the episode `last` on."""

    last: float = 21.0

    def init(self, task, *, episodes):
        return 0

    def plan(self, task, done, key):
        chances = jax.random.uniform(key, (task.horizon, task.states, task.actions), jnp.float32)
        return lj.Plan.from_probabilities(chances * jnp.where(done < self.last, 1, jnp.nan))

    def update(self, task, done, trajectory, plan):
        return done + 1


@pytest.mark.slow
def test_a_failure_spares_the_episodes_that_are_scored_with_it(scored_late):
    def regret(**options):
        return lj.run(
            random_tables(1, 130, 4, 10), Sours(), jax.random.key(0), episodes=40, **options
        )

    late = regret()["regret"]
    assert scored_late[-1]
    assert np.isfinite(late).tolist() == [True] * 21 + [False] * 19
    watched = regret(observe=Adding())
    np.testing.assert_array_equal(watched["regret"], late)
    np.testing.assert_allclose(watched["sum"], late, rtol=1e-5)
    np.testing.assert_allclose(np.cumsum(watched["now"]), late, rtol=1e-5)


@pytest.mark.parametrize("layout", [None, "lanes"])
@pytest.mark.parametrize("name", ["rank-deficient", "one-hot"])
@pytest.mark.slow
def test_q_after_100_000_episodes(name, layout, **options):
    mdp, keep = MODELS[name], ["trajectories", "q_values"]
    settings = {"grid": {"ridge": [1e-4, 10]}, "keep": keep, "layout": layout}
    result = sweep(mdp, lj.LSVIUCB(**options), episodes=10**5, seeds=1, **settings)
    for ridge in (1e-4, 10):
        run = result.sel(ridge=ridge, seed=0)
        expected = reference.q_values(mdp.features, history(run), bonus_scale=0.3, ridge=ridge)
        assert np.abs(run["q_values"] - expected).max() < 1e-3 * mdp.horizon


@pytest.mark.parametrize("layout", [None, "lanes"])
@pytest.mark.slow
def test_q_with_features_that_appear_late_and_a_bonus_of_h(layout):
    mdp, grid = late_features(), {"ridge": [1e-4, 10], "bonus_scale": [0.3, 4]}
    settings = {"grid": grid, "keep": ["trajectories", "q_values"], "layout": layout}
    result = sweep(mdp, lj.LSVIUCB(), episodes=10**5, seeds=1, **settings)
    for ridge, scale in itertools.product(*grid.values()):
        run = result.sel(ridge=ridge, bonus_scale=scale, seed=0)
        assert (run["states"] == 4).any("step").values.argmax() > 10_000
        expected = reference.q_values(mdp.features, history(run), bonus_scale=scale, ridge=ridge)
        assert np.abs(run["q_values"] - expected).max() < 1e-3 * mdp.horizon


@pytest.mark.slow
def test_actions_with_coordinates_of_their_own():
    mdp, keep = own_coordinates(), ["trajectories", "q_values"]
    assert mdp.task.features.own.coordinates.shape == (3, 3)
    replay(mdp, "serial", episodes=25)
    agent = lj.LSVIUCB(0.3, 0.01, pooled=True)
    run = sweep(mdp, agent, episodes=50, seeds=1, keep=keep, layout="serial").sel(seed=0)
    expected = reference.q_values(
        mdp.features, history(run), bonus_scale=0.3, ridge=0.01, pooled=True
    )
    np.testing.assert_allclose(run["q_values"], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["rank-deficient", "larger"])
@pytest.mark.slow
def test_q_of_rare_plans_after_100_000_episodes(name):
    test_q_after_100_000_episodes(name, None, replan_every=50)


def test_the_reference_on_a_case_worked_on_paper():
    # One state and action with φ = 1. Step 1: w = (1 + 0)/3. Step 0: w = (0 + 1 + 2·V₁)/3.
    zeros = np.zeros((2, 2), int)
    data = reference.History(zeros, zeros, np.array([[0.0, 1], [1, 0]]), zeros)
    last = 1 / 3 + 0.5 / math.sqrt(3)
    first = (1 + 2 * last) / 3 + 0.5 / math.sqrt(3)
    q = reference.q_values([[[1.0]]], data, bonus_scale=0.5, ridge=1.0)
    np.testing.assert_allclose(q.ravel(), [first, last])


def test_mean_regret_agrees_with_the_reference_s_own_runs():
    settings = {"bonus_scale": 0.3, "ridge": 0.01}
    theirs = [reference.run(DENSE, episodes=40, seed=i, **settings)[0][-1] for i in range(40)]
    ours = final(sweep(DENSE, lj.LSVIUCB(**settings), episodes=40, seeds=1000))
    assert abs(ours.mean() - np.mean(theirs)) < 4 * ours.std() / math.sqrt(40)


def test_the_prototype_s_regrets_on_river_swim():
    grid = {"bonus_scale": [1, 3]}
    result = sweep(RIVER, lj.LSVIUCB(ridge=1e-3), episodes=2000, seeds=32, grid=grid)
    np.testing.assert_allclose(final(result).mean("seed"), [310, 1300], rtol=0.05)


@pytest.mark.parametrize("mdp", [DENSE, LARGER, MODELS["one-hot, every next state"]])
def test_episodes_are_drawn_from_the_model(mdp):
    """With every Q at the cap, the actions are uniform too."""
    agent, keep = lj.LSVIUCB(1e6, 1.0), ["trajectories", "snapshots"]
    result = sweep(mdp, agent, episodes=50, seeds=200, keep=keep)
    s, a, s_next = (
        result[name].values[..., 1].ravel() for name in ("states", "actions", "next_states")
    )
    for drawn, chances in (
        (result["states"].values[..., 0].ravel(), np.tile(mdp.initial, (len(s), 1))),
        (a, np.full((len(a), mdp.actions), 1 / mdp.actions)),
        (s_next, table_of(mdp)[1, s, a]),
    ):
        excess = np.bincount(drawn, minlength=chances.shape[1]) - chances.sum(axis=0)
        assert (np.abs(excess) <= 4.5 * np.sqrt(chances.sum(axis=0)) + 1).all()
    uniform = lj.optimal_value(mdp) - lj.policy_value(
        mdp, np.full(mdp.rewards.shape, 1 / mdp.actions)
    )
    np.testing.assert_allclose(final(result), 50 * uniform, rtol=1e-5)


def test_reward_noise_has_the_stated_size():
    mdp, keep = MODELS["many actions and features"], ["trajectories", "snapshots"]
    result = sweep(mdp, lj.LSVIUCB(), episodes=60, seeds=50, keep=keep)
    noise = result["rewards"].values - mdp.rewards[[0, 1], result["states"], result["actions"]]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.3), abs=0.015)


def test_a_million_small_terms_add_up():
    bandit = lj.from_tables(np.ones((1, 2, 1)), [[0, 2e-4]], horizon=1)
    result = sweep(bandit, lj.EpsilonGreedy(1.0), episodes=10**6, seeds=1)
    np.testing.assert_allclose(result["regret"][0], 1e-4 * result["episode"], rtol=1e-6)
