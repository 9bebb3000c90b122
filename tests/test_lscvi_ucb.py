"""The agent for problems without a horizon, against plain NumPy and against exact values."""

import jax
import numpy as np
import pytest
from support import DENSE, as_simulator, history, laid_out, sweep

import lsvi_jax as lj

MASK = np.arange(15).reshape(5, 3) % 4 != 0
ARRAYS = DENSE.features, DENSE.transition_factors[0], DENSE.reward_weights[0]
MODELS = {
    "dense": lj.LinearMDP(*ARRAYS, horizon=2, available=MASK),
    "one-hot": lj.envs.river_swim(3, 2),
}


def q_by_numpy(mdp, data, *, bonus_scale, ridge, lookahead, span):
    s, a, r, s_next = (np.ravel(x) for x in data)
    table, gamma = np.asarray(mdp.features, float), 1 - 1 / lookahead
    phi, available = table[s, a], np.broadcast_to(mdp.available, mdp.rewards.shape)[0]
    inverse = np.linalg.inv(ridge * np.eye(mdp.dim) + phi.T @ phi)
    bonus = bonus_scale * np.sqrt(np.einsum("sai,ij,saj->sa", table, inverse, table))
    v = np.full(mdp.states, float(lookahead))
    for _ in range(5 * lookahead):
        w = inverse @ phi.T @ (r + gamma * (v[s_next] - v.min()))
        q = np.minimum(lookahead, table @ w + gamma * v.min() + bonus)
        q = np.where(available, q, -np.inf)
        v = np.minimum(q.max(axis=1), q.max(axis=1).min() + span)
    return q


@pytest.mark.parametrize("name", MODELS)
def test_its_plans_and_their_times_against_numpy(name):
    mdp, fields = MODELS[name], {"bonus_scale": 0.3, "ridge": 0.25, "lookahead": 8}
    keep, grid = ["trajectories", "snapshots", "switches"], {"span": [0.02, 100]}
    agent = lj.LSCVIUCB(**fields, span=1)
    result = sweep(mdp, agent, episodes=60, seeds=1, keep=keep, grid=grid).sel(seed=0)
    assert abs(result["q_snapshots"].diff("span")).max() > 0.01
    for clip in grid["span"]:
        run, last, switches = result.sel(span=clip), 0.25**mdp.dim, 0
        for k in range(1, 60):
            data = history(run, k)
            expected = q_by_numpy(mdp, data, **fields, span=clip)
            np.testing.assert_allclose(run["q_snapshots"][k - 1], [expected] * 2, atol=1e-4)
            phi = mdp.features[data.states, data.actions].reshape(-1, mdp.dim)
            det = np.linalg.det(0.25 * np.eye(mdp.dim) + phi.T @ phi)
            if det > 2 * last * (1 + 1e-9):
                last, switches = det, switches + 1
            assert run["switches"][k] == switches
        assert 3 < switches < 30


def test_with_exact_data_and_no_bonus_it_finds_the_discounted_optimum():
    # Stay and earn 0.5, or move on for nothing to a state that pays 1 for ever.
    moves = np.eye(2)[[[0, 1], [1, 1]]]
    task = lj.from_tables(moves, [[0.5, 0], [1, 1]], horizon=4).task
    every_pair = lj.Trajectory([0, 0, 1, 1], [0, 1, 0, 1], [0.5, 0, 1, 1], [0, 1, 1, 1])
    for lookahead, expected in (10, [0.5 + 0.9 * 9, 9]), (1.25, [0.625, 0.25]):
        agent = lj.LSCVIUCB(0, 1e-8, lookahead=lookahead)
        state = agent.update(task, agent.init(task), every_pair)
        q = agent.plan(task, state, jax.random.key(0)).q_values
        np.testing.assert_allclose(q[0, 0], expected, atol=1e-3)


def test_its_state_does_not_grow_with_the_steps():
    task = MODELS["dense"].task
    short, long = (
        jax.eval_shape(lambda n=n: lj.LSCVIUCB().init(task, episodes=n)) for n in (1, 10**9)
    )
    assert jax.tree.leaves(short) == jax.tree.leaves(long)


def test_its_runs_never_wait_for_each_other_s_plans():
    stream = lj.interactions.Continuing(lj.envs.river_swim(horizon=1))
    agents = lj.LSCVIUCB(), lj.LSVIUCB()
    layouts = [laid_out(stream, agent, 10**6, 10**4)[1].tiling.layout for agent in agents]
    assert layouts == ["serial", "lanes"]


def test_what_it_refuses():
    for model, cause in (DENSE, "changes with the step"), (as_simulator(DENSE), "is a simulator"):
        with pytest.raises(ValueError, match=cause):
            sweep(model, lj.LSCVIUCB(), episodes=1, seeds=1)
    with pytest.raises(ValueError, match="lookahead must be from 1 to 10,000"):
        lj.LSCVIUCB(lookahead=0.99)
    with pytest.raises(TypeError, match="discount"):
        lj.LSCVIUCB(discount=0.99)
