"""Sweeps of models with masks, step features, Bernoulli rewards and switches, and pooled
simulators, replayed through the NumPy reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
from support import DENSE, RIVER, final, history, sweep, table_of

import lsvi_jax as lj
from lsvi_jax import reference
from lsvi_jax.models.switching import switching
from lsvi_jax.models.values import uniform_policy

_rng = np.random.default_rng(0)
PHI, PSI, THETA = DENSE.features, DENSE.transition_factors, DENSE.reward_weights
MASK = _rng.random((4, 5, 3)) < 0.5
MASK[..., 2] |= ~MASK.any(axis=2)
# A forbidden action looks best, so that any maximum which takes it in goes wrong.
TEMPTING = np.where(MASK[..., None], _rng.dirichlet(np.ones(4), (4, 5, 3)), 3)
NO_REST = np.arange(12).reshape(6, 2) % 6 != 0
ROWS = sp.csr_array((table_of(RIVER)[0] * NO_REST[..., None]).reshape(12, 6))
OTHER = lj.LinearMDP(PHI, PSI[::-1], 1 - THETA, initial=np.full(5, 0.2), reward_noise="bernoulli")
SWITCHING = switching([DENSE, OTHER, DENSE], at=[7, 18])
MODELS = {
    "mask": lj.LinearMDP(PHI, PSI, THETA, available=MASK),
    "mask and step features": lj.LinearMDP(TEMPTING, PSI, THETA, available=MASK),
    "sparse, −inf and costs": lj.from_tables(
        ROWS, np.where(NO_REST, RIVER.rewards[0] - 1, -np.inf), horizon=20
    ),
    "step features on tables": lj.from_tables(
        table_of(DENSE), DENSE.rewards, features=TEMPTING / 6
    ),
    "switching, to Bernoulli rewards": SWITCHING,
    "switching, from factors to tables": switching(
        [
            DENSE,
            lj.from_tables(np.eye(5)[_rng.integers(5, size=(5, 3))], OTHER.rewards, features=PHI),
        ],
        at=[11],
    ),
    "switching, to more next states": switching(
        [RIVER, lj.from_tables(_rng.dirichlet(np.ones(6), (6, 2)), _rng.random(6), horizon=20)],
        [11],
    ),
}
AGENTS = {
    "lsvi-ucb": lj.LSVIUCB(),
    "epsilon-greedy": lj.EpsilonGreedy(0.5),
    "rlsvi": lj.RLSVI(),
    "lsvi-phe": lj.LSVIPHE(),
}
KEEP = ["trajectories", "snapshots"]


def replay(model, layout=None, episodes=30):
    settings = {"bonus_scale": 0.3, "ridge": 0.01, "cap": float(model.horizon)}
    result = sweep(
        model, lj.LSVIUCB(**settings), episodes=episodes, seeds=2, keep=KEEP, layout=layout
    )
    run, allowed = result.sel(seed=1), model.available
    plans, losses = run["q_snapshots"].values.astype(float), np.diff(run["regret"])
    for k in range(1, episodes):
        q = reference.q_values(model.features, history(run, k), available=allowed, **settings)
        np.testing.assert_allclose(plans[k - 1][allowed], q[allowed], atol=1e-3 * model.horizon)
        # The next episode follows that plan, and is charged its regret on the model in force.
        policy = reference.greedy_policy(np.where(allowed, plans[k - 1], -np.inf))
        assert policy[range(model.horizon), run["states"][k], run["actions"][k]].all()
        assert losses[k - 1] == pytest.approx(
            reference.regret(model, policy, finished=k), 1e-4, 1e-5
        )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_q_and_regret_at_every_episode(name):
    replay(MODELS[name])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tiled", "wide"])
@pytest.mark.parametrize("name", ["mask and step features", "switching, to Bernoulli rewards"])
def test_other_layouts(name, layout):
    replay(MODELS[name], layout)


def simulated(mdp, **options):
    """Return a finite model as a simulator, which reads the step only if the model does."""
    tables = table_of(mdp).clip(0), mdp.rewards, mdp.available
    chances, rewards, allowed = map(jnp.asarray, tables)

    def at(table, h):
        return table[0 if mdp.stationary else h]

    def step(key, s, a, h):
        s_next = jax.random.choice(key, mdp.states, p=at(chances, h)[s, a])
        return s_next, at(rewards, h)[s, a], False

    functions = lambda key: jnp.int32(0), step, lambda s, h: jnp.asarray(mdp.features)[s]
    masks = {} if mdp.available.all() else {"available": lambda s, h: at(allowed, h)[s]}
    return lj.Simulator(*functions, horizon=mdp.horizon, **masks, **options)


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("kind", ["dense", "one-hot", "simulator"])
def test_no_agent_plays_a_forbidden_action(kind, agent):
    mdp = MODELS["sparse, −inf and costs" if kind == "one-hot" else "mask"]
    env = simulated(mdp) if kind == "simulator" else mdp
    result = sweep(env, AGENTS[agent], episodes=40, seeds=8, keep=["trajectories"])
    states, actions = (result[name].values for name in ("states", "actions"))
    assert mdp.available[np.arange(mdp.horizon), states, actions].all()
    assert not result["failed"].any()
    assert np.isfinite(result["cumulative_reward"]).all()


def test_random_moves_are_uniform_over_the_available_actions():
    mdp = MODELS["mask"]
    result = sweep(mdp, lj.EpsilonGreedy(1.0), episodes=40, seeds=100, keep=["trajectories"])
    policy = uniform_policy(mdp)
    np.testing.assert_allclose(final(result), 40 * reference.regret(mdp, policy), rtol=1e-5)
    chances = policy[np.arange(4), result["states"].values].reshape(-1, 3).sum(axis=0)
    excess = np.bincount(result["actions"].values.ravel()) - chances
    assert (np.abs(excess) < 4.5 * np.sqrt(chances)).all()


def test_episodes_are_drawn_from_the_model_in_force():
    result = sweep(SWITCHING, lj.EpsilonGreedy(1.0), episodes=25, seeds=200, keep=["trajectories"])
    s, a, r, s_next = (result[name].values for name in reference.History._fields)
    steps, second = np.arange(4), (np.arange(25) >= 7) & (np.arange(25) < 18)
    np.testing.assert_array_equal((s[..., 0] != 0).any(axis=0), second)
    np.testing.assert_allclose(r[:, ~second], DENSE.rewards[steps, s, a][:, ~second], rtol=1e-6)
    paid, means = r[:, second].ravel(), OTHER.rewards[steps, s, a][:, second].ravel()
    assert set(paid) == {0, 1}
    # Each draw has its own mean, whatever next state was drawn beside it.
    for part in (means < np.median(means), means > np.median(means), s_next[:, second].ravel() < 2):
        assert abs((paid - means)[part].mean()) < 4.5 * 0.5 / np.sqrt(part.sum())
    chances = table_of(OTHER)[0, s[:, second, 0], a[:, second, 0]].sum(axis=(0, 1))
    excess = np.bincount(s_next[:, second, 0].ravel(), minlength=5) - chances
    assert (np.abs(excess) <= 4.5 * np.sqrt(chances) + 1).all()
    gaps = [
        reference.regret(SWITCHING, uniform_policy(DENSE)[[0] * 4], finished=k) for k in range(25)
    ]
    np.testing.assert_allclose(result["regret"][0], np.cumsum(gaps), rtol=1e-5)


def test_the_agent_is_not_told_of_a_switch():
    same = switching([DENSE] * 3, at=SWITCHING.at)
    a, b = (sweep(env, lj.LSVIUCB(), episodes=25, seeds=2) for env in (same, DENSE))
    np.testing.assert_allclose(a["regret"], b["regret"], rtol=1e-5)


def test_resuming_before_at_and_across_a_switch(tmp_path):
    settings = {"seeds": 2, "keep": ["state"], "out": tmp_path}
    for episodes in (5, 7, 25):
        resumed = sweep(SWITCHING, lj.LSVIUCB(), episodes=episodes, **settings)
    whole = sweep(SWITCHING, lj.LSVIUCB(), episodes=25, seeds=2)
    xr.testing.assert_equal(resumed["regret"], whole["regret"])
    with pytest.raises(ValueError, match="different experiment"):
        sweep(switching(SWITCHING.models, at=[8, 18]), lj.LSVIUCB(), episodes=25, **settings)


@pytest.mark.slow
def test_the_exponent_of_the_uniform_policy_s_dynamic_regret():
    agent, options = lj.EpsilonGreedy(1.0), {"seeds": 2, "progress": False}
    fit = lj.theory.scaling(SWITCHING, agent, vary="episodes", values=[5, 12, 25], **options)
    np.testing.assert_allclose(*fit["regret"], rtol=1e-5)


@pytest.mark.parametrize(
    ("available", "pooled"),
    [(None, True), (MASK[0], True), (MASK, False)],
    ids=["pooled", "both", "mask"],
)
@pytest.mark.slow
def test_a_simulator_s_weights_are_the_reference_s(available, pooled):
    mdp = lj.LinearMDP(PHI, PSI[0], THETA[0], horizon=4, available=available)
    settings = {"bonus_scale": 0.3, "ridge": 0.01, "cap": 4.0, "pooled": pooled}
    keep = ["trajectories", "weights"]
    run = sweep(simulated(mdp), lj.LSVIUCB(**settings), episodes=40, seeds=2, keep=keep).sel(seed=1)
    expected = reference.q_values(PHI, history(run), available=available, **settings)
    roots = np.broadcast_to(run["inverse_root"], (4, 4, 4))
    widths = np.linalg.norm(np.einsum("hij,saj->hsai", roots, PHI), axis=3)
    q = np.minimum(np.einsum("hd,sad->hsa", run["weights"], PHI) + 0.3 * widths, 4)
    np.testing.assert_allclose(q[mdp.available], expected[mdp.available], atol=4e-3)


def test_pooling_is_refused_where_steps_differ():
    by_step = lj.LinearMDP(PHI, PSI[0], THETA[0], available=MASK)
    for env in (by_step, simulated(DENSE), SWITCHING):
        with pytest.raises(ValueError, match="same at every step"):
            sweep(env, lj.LSVIUCB(pooled=True), episodes=5, seeds=1)
