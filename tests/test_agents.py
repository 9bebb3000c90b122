"""One contract for every agent, each against the reference, and the options they share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, RIVER, final, history, random_history, rank_deficient, sweep

import lsvi_jax as lj
from lsvi_jax import reference
from lsvi_jax.models.values import uniform_policy

AGENTS = {
    "lsvi-ucb": lj.LSVIUCB(),
    "epsilon-greedy": lj.EpsilonGreedy(),
    "rlsvi": lj.RLSVI(),
    "lsvi-phe": lj.LSVIPHE(),
}
STATIONARY = lj.LinearMDP(
    DENSE.features, DENSE.transition_factors[0], DENSE.reward_weights[0], horizon=4
)
every_agent = pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)


def fed(agent, mdp, data):
    """Return the agent's state after some episodes, in a scan of the caller's own."""

    def learn(state, episode):
        return agent.update(mdp.task, state, lj.Trajectory(*episode)), None

    return jax.lax.scan(learn, agent.init(mdp.task), jax.tree.map(jnp.asarray, tuple(data)))[0]


def late_regret(mdp, agent, episodes=3000):
    """Return the regret of late episodes, as a share of the uniform policy's."""
    result = sweep(mdp, agent, episodes=episodes, seeds=8, record_at=[episodes - 200])
    uniform = lj.policy_value(mdp, np.broadcast_to(uniform_policy(mdp), mdp.rewards.shape))
    return float(result["regret"].diff("episode").mean()) / 200 / (lj.optimal_value(mdp) - uniform)


@every_agent
def test_the_contract(agent, compilations):
    leaves, structure = jax.tree.flatten(agent)
    assert jax.tree.unflatten(structure, leaves) == agent
    assert jax.jit(lambda a: a.ridge * 2)(agent) == pytest.approx(2 * agent.ridge)
    with pytest.raises(ValueError, match="ridge must be positive"):
        agent.replace(ridge=0)
    first = sweep(DENSE, agent, episodes=50, seeds=3)
    compilations.clear()
    again = sweep(DENSE, agent, episodes=50, seeds=[2], grid={"ridge": [5.0, agent.ridge]})
    assert not compilations
    np.testing.assert_array_equal(again["regret"][1, 0], first["regret"][2])
    assert (first["regret"].diff("episode") >= 0).all()
    assert late_regret(DENSE, agent) < 0.5


@pytest.mark.parametrize("name", sorted({*lj.envs.__all__} - {"mountain_car"}))  # see test_problems
@pytest.mark.slow
@pytest.mark.optimised
def test_the_defaults_learn_on_every_bundled_problem(name):
    env = getattr(lj.envs, name)()
    env = getattr(env, "models", [env])[0]  # of a switching one
    if isinstance(env, lj.LinearMDP):
        assert late_regret(env, lj.LSVIUCB()) < 0.25
        return
    regret = sweep(env, lj.LSVIUCB(), episodes=700, seeds=2, record_at=[20, 600])["regret"]
    early, before, last = regret.mean("seed").values
    assert (last - before) / 100 < 0.3 * early / 20


@pytest.mark.parametrize("name", ["rlsvi", "lsvi-phe"])
@pytest.mark.parametrize("mdp", [RIVER, lj.envs.deep_sea()], ids=repr)
@pytest.mark.slow
@pytest.mark.optimised
def test_randomised_defaults_explore_deeply(name, mdp):
    assert late_regret(mdp, AGENTS[name]) < 0.25


@pytest.mark.optimised
def test_deep_sea_defeats_epsilon_greedy():
    assert late_regret(lj.envs.deep_sea(16), lj.EpsilonGreedy()) > 0.9


def test_epsilon_greedy_against_the_reference():
    keep = ["trajectories", "snapshots"]
    run = sweep(DENSE, lj.EpsilonGreedy(0.3, 0.5), episodes=400, seeds=1, keep=keep).sel(seed=0)
    greedy = []
    for k in range(1, 400):
        q = reference.q_values(DENSE.features, history(run, k), bonus_scale=0, ridge=0.5)
        np.testing.assert_allclose(run["q_snapshots"][k - 1], q, atol=1e-4)
        loss = reference.regret(DENSE, reference.greedy_policy(q, epsilon=0.3))
        assert float(run["regret"][k] - run["regret"][k - 1]) == pytest.approx(loss, abs=1e-5)
        greedy += [q[range(4), run["states"][k]].argmax(axis=1) == run["actions"][k]]
    assert np.mean(greedy) == pytest.approx(0.7 + 0.3 / 3, abs=0.04)


@pytest.mark.parametrize("mdp", [DENSE, lj.envs.river_swim(3, 3)], ids=["dense", "one-hot"])
@pytest.mark.parametrize("agent", [lj.RLSVI(0.5, 0.3), lj.LSVIPHE(0.5, 0.3, 3)], ids=repr)
def test_randomised_agents_against_the_reference(agent, mdp):
    data, keys = random_history(mdp, 20), jax.random.split(jax.random.key(0), 3000)
    plans = jax.vmap(functools.partial(agent.plan, mdp.task, fed(agent, mdp, data)))(keys)
    q, weights = np.asarray(plans.q_values, float), np.asarray(plans.extra.draws, float)
    if mdp.task.features is None:
        weights = weights.swapaxes(-1, -2).reshape(*weights.shape[:3], -1)
    values, noise = np.pad(q.max(axis=3), ((0, 0), (0, 1), (0, 0))), np.empty(weights.shape)
    for h in range(mdp.horizon):
        phi = mdp.features[data.states[:, h], data.actions[:, h]]
        sigma = 0.3 * np.eye(mdp.dim) + phi.T @ phi
        targets = data.rewards[:, h] + values[:, h + 1, data.next_states[:, h]]
        noise[:, h] = weights[:, h] - np.linalg.solve(sigma, phi.T @ targets.T).T[:, None]
        noise_in_units = noise[:, h] @ np.linalg.cholesky(sigma) / 0.5
        white = noise_in_units.reshape(len(keys), -1)  # all the draws are independent N(0, 1)
        np.testing.assert_allclose(white.T @ white / len(keys), np.eye(white.shape[1]), atol=0.1)
    expected = reference.q_values(
        mdp.features, data, bonus_scale=0, ridge=0.3, perturbations=noise[0]
    )
    np.testing.assert_allclose(q[0], expected, atol=1e-4)


@pytest.mark.parametrize("mdp", [STATIONARY, lj.envs.river_swim(3, 4)], ids=["dense", "one-hot"])
def test_the_options_against_the_reference(mdp):
    scales = np.array([1, 2, 0.5, 3])
    agent = lj.LSVIUCB(
        2.0, 0.01, cap=3, tight_cap=True, pooled=True, step_scales=scales, bonus_growth=0.5
    )
    keep = ["trajectories", "q_values"]
    run = sweep(mdp, agent, episodes=99, seeds=1, keep=keep).sel(seed=0)
    settings = {"bonus_scale": 2 * scales / 4, "ridge": 0.01, "cap": [3, 2.25, 1.5, 0.75]}
    expected = reference.q_values(mdp.features, history(run), pooled=True, **settings)
    np.testing.assert_allclose(run["q_values"], expected, atol=1e-4)


def determinant_schedule(run):
    phi = DENSE.features[run["states"], run["actions"]]
    sigma = 0.1 * np.eye(4) + np.cumsum(phi[..., None] * phi[..., None, :], axis=0)
    planned, last = [0], np.full(4, 0.1**4)
    for k, dets in enumerate(np.linalg.det(sigma[:-1]), 1):
        if (dets >= 3 * last).any():
            planned, last = [*planned, k], dets
    return planned


@pytest.mark.parametrize(
    ("option", "schedule"),
    [
        ({"replan_every": 25}, lambda run: [0, 25, 50, 75]),
        ({"replan_growth": 2}, lambda run: [0, 1, 2, 4, 8, 16, 32, 64]),
        ({"replan_determinant": 3}, determinant_schedule),
    ],
)
def test_replanning_against_the_reference(option, schedule):
    agent, keep = lj.LSVIUCB(0.5, 0.1, **option), ["trajectories", "switches"]
    run = sweep(DENSE, agent, episodes=80, seeds=1, keep=keep).sel(seed=0)
    planned, losses = schedule(run), np.diff(run["regret"], prepend=0)
    for k in range(80):
        made = [at for at in planned if at <= k]
        q = reference.q_values(DENSE.features, history(run, made[-1]), bonus_scale=0.5, ridge=0.1)
        assert losses[k] == pytest.approx(
            reference.regret(DENSE, reference.greedy_policy(q)), abs=1e-5
        )
        assert run["switches"][k] == len(made) - 1


def test_named_agents_are_the_same_runs():
    together = sweep(DENSE, AGENTS, episodes=50, seeds=3)
    assert together["regret"].dims == ("agent", "seed", "episode")
    alone = sweep(DENSE, AGENTS["rlsvi"], episodes=50, seeds=3)
    np.testing.assert_array_equal(final(together).sel(agent="rlsvi"), final(alone))


def test_the_theoretical_setting():
    agent = lj.LSVIUCB.theoretical(dim=4, horizon=5, episodes=100, delta=0.1, constant=0.5)
    assert (agent.bonus_scale, agent.ridge) == pytest.approx((10 * np.log(40_000) ** 0.5, 1))


@pytest.mark.parametrize("x64", [False, True])
def test_a_loop_of_the_user_s_own_is_as_accurate_as_a_sweep(x64):
    mdp, agent = rank_deficient(DENSE), lj.LSVIUCB(0.3, 1e-4)
    data = random_history(mdp, 3000)
    with jax.enable_x64(x64):
        plan = agent.plan(mdp.task, fed(agent, mdp, data), jax.random.key(0))
        action = agent.act(plan, 1, 2, jax.random.key(1))
    expected = reference.q_values(mdp.features, data, bonus_scale=0.3, ridge=1e-4)
    assert np.abs(plan.q_values - expected).max() < 1e-3 * mdp.horizon
    assert action == expected[1, 2].argmax()


def test_a_user_s_loop_with_bad_data():
    agent, data = lj.LSVIUCB(), random_history(DENSE, 2)
    with pytest.raises(ValueError, match="states need shape"):
        agent.update(DENSE.task, agent.init(DENSE.task), lj.Trajectory(*data))
    state = fed(agent, DENSE, data._replace(actions=data.actions + 3))
    assert not agent.plan(DENSE.task, state, jax.random.key(0)).is_finite()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ridge": -1}, "ridge must be positive"),
        ({"bonus_scale": np.nan}, "bonus_scale must not be NaN"),
        ({"bonus_scale": [1, 2]}, "pass grid="),
        ({"step_scales": [1, 2]}, "each of the 4 steps"),
        ({"replan_every": 2, "replan_growth": 2}, "choose one"),
        ({"replan_determinant": 1}, "above 1"),
        ({"pooled": True}, "same at every step"),
    ],
)
def test_bad_agents_name_the_cause(fields, message):
    with pytest.raises(ValueError, match=message):
        sweep(DENSE, lj.LSVIUCB(**fields), episodes=1, seeds=1)


@pytest.mark.slow
def test_the_weights_kept_are_the_fitted_ones_and_not_a_draw():
    run = sweep(DENSE, lj.RLSVI(5, 0.5), episodes=30, seeds=1, keep=["trajectories", "weights"])
    data = history(run.sel(seed=0))
    phi = DENSE.features[data.states[:, -1], data.actions[:, -1]]
    expected = np.linalg.solve(0.5 * np.eye(4) + phi.T @ phi, phi.T @ data.rewards[:, -1])
    np.testing.assert_allclose(run["weights"][0, -1], expected, atol=1e-5)
