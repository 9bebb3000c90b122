"""Each step of the analysis, where it holds and where it rightly fails."""

import io

import numpy as np
import pytest
from scipy.linalg import hadamard
from support import DENSE, MANY_STATES, final, history, sweep, table_of

import lsvi_jax as lj
from lsvi_jax import reference, theory
from lsvi_jax.theory.diagnostics import run_verdicts
from lsvi_jax.theory.terms import TERMS

BLURRED = lj.from_tables(table_of(DENSE), DENSE.rewards, features=DENSE.features[..., :2])
CHAIN = lj.envs.river_swim(3, 4)
VALUES = np.arange(5.0)


def drawn(figure):
    figure.savefig(io.BytesIO(), dpi=20)
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def failing(mdp, agent, episodes=150):
    found = theory.diagnose(mdp, agent, episodes=episodes, seeds=20)
    return {verdict.claim for verdict in run_verdicts(found, 0.05) if not verdict.holds}


@pytest.mark.parametrize(
    "mdp", [DENSE, lj.envs.hard_chain(horizon=4), lj.envs.river_swim(5, 3)], ids=repr
)
def test_closure_holds_in_a_linear_model(mdp):
    table, weights = table_of(mdp), theory.backup_weights(mdp, 1, VALUES)
    np.testing.assert_allclose(
        mdp.features @ weights, mdp.rewards[1] + table[1] @ VALUES, atol=1e-12
    )
    policy = np.random.default_rng(0).dirichlet(np.ones(mdp.actions), (mdp.horizon, 5))
    parts = theory.policy_factors(mdp, policy)
    chain = parts["features"].values @ parts["transition_factors"].values
    np.testing.assert_allclose(chain, np.einsum("hsa,hsat->hst", policy, table), atol=1e-12)
    report = theory.linearity(mdp)
    assert all(report[name] for name in report if name.startswith(("linear_", "bounded_")))


def test_closure_fails_with_too_few_features_and_norms_with_large_ones():
    report = theory.linearity(DENSE, DENSE.features[..., :2])
    rows, rewards = BLURRED.features.reshape(-1, 2), DENSE.rewards[0].ravel()
    residual = rewards - rows @ np.linalg.lstsq(rows, rewards)[0]
    assert report["reward_error"][0] == pytest.approx(np.abs(residual).max())
    assert not any(report[name] for name in report if name.startswith("linear_"))
    assert drawn(theory.plot_linearity(report)) == ["rewards", "transitions", "Q*"]
    with pytest.raises(ValueError, match="not linear"):
        theory.backup_weights(BLURRED, 0, VALUES)
    with pytest.raises(ValueError, match="not linear"):
        theory.policy_factors(BLURRED, np.full((5, 3), 1 / 3))
    scaled = theory.linearity(DENSE, 3 * DENSE.features)
    assert scaled["linear_transitions"]
    assert not scaled["bounded_norms"]


def test_linucb_s_radius_follows_the_data():
    bandit = lj.envs.linear_bandit(contexts=3)
    agent, keep = lj.LinUCB(0.1, 1.5, 0.02, 0.5), ["trajectories", "q_values"]
    run = sweep(bandit, agent, episodes=100, seeds=1, keep=keep).sel(seed=0)
    phi = bandit.features[run["states"][:, 0], run["actions"][:, 0]]
    volume = np.linalg.det(0.5 * np.eye(5) + phi.T @ phi) ** 0.5 * 0.5 ** (-5 / 2)
    radius = 0.1 * np.sqrt(2 * np.log(volume / 0.02)) + 0.5**0.5 * 1.5
    q = reference.q_values(bandit.features, history(run), bonus_scale=radius, ridge=0.5, cap=np.inf)
    np.testing.assert_allclose(run["q_values"], q, atol=1e-5)


@pytest.mark.slow
def test_frozen_linucb_is_lsvi_ucb_and_only_an_honest_radius_covers():
    bandit = lj.envs.linear_bandit(reward_noise=1.0)
    agents = {"a": lj.LinUCB(0, 0.5, ridge=4), "b": lj.LSVIUCB(1, 4, cap=np.inf)}
    np.testing.assert_array_equal(*final(sweep(bandit, agents, episodes=200, seeds=4)))
    assert "|error| ≤ bonus" not in failing(bandit, lj.LinUCB(noise=1.0))
    assert "|error| ≤ bonus" in failing(bandit, lj.LinUCB(noise=0.01))


@pytest.mark.slow
def test_the_hypercube_costs_d_root_k():
    def family(episodes):
        return [lj.envs.hypercube(4, episodes, seed=i, reward_noise=1) for i in range(8)]

    settings = {"vary": "episodes", "values": [100, 400, 1600], "seeds": 16, "progress": False}
    study = theory.scaling(family, lj.LinUCB(), **settings)
    # A random sign is wrong half the time, and then costs 2/√K.
    np.testing.assert_allclose(study["regret"].sel(agent="uniform policy"), [40, 80, 160])
    assert study["exponent"].sel(agent="LinUCB") == pytest.approx(0.5, abs=0.1)
    assert drawn(theory.plot_scaling(study))[-1] == "d·√K"


@pytest.mark.parametrize("seed", range(3))
def test_linear_q_star_is_not_enough(seed):
    mdp, vectors = (
        lj.envs.linear_q_star(16, 8, seed=seed),
        np.vstack([np.eye(16), hadamard(16) / 4]),
    )
    errors = [np.abs(mdp.optimal_q - mdp.features @ v).max() for v in vectors]
    assert min(errors) < 1e-12
    values = np.append(np.random.default_rng(0).random(32), 0)  # zero at the sink
    report = theory.linearity(mdp, values=values)
    assert report["linear_optimal_q"]
    assert report["backup_error"].min() > 0.05
    chances = theory.survival(mdp)
    assert (chances["best"] <= 0.75 ** np.arange(8) + 1e-12).all()
    assert (chances["best"] >= chances["uniform"] - 1e-12).all()
    assert len(drawn(theory.plot_survival(chances))) == 2


def test_survival_need_not_fall():
    np.testing.assert_array_equal(theory.survival(lj.envs.combination_lock(4))["best"], 1)


@pytest.mark.slow
def test_each_term_against_numpy():
    agent, k, h = lj.LSVIUCB(1.5, 0.5), 12, 0
    run = sweep(DENSE, agent, episodes=k, seeds=[3], keep=["trajectories", "snapshots"]).sel(seed=3)
    terms = theory.decompose(DENSE, agent, episodes=[k + 1], seeds=[3])
    data, table, features = history(run), table_of(DENSE), DENSE.features
    q = reference.q_values(features, data, bonus_scale=1.5, ridge=0.5)
    policy, followed, values = reference.greedy_policy(q), np.zeros(5), q[h + 1].max(axis=1)
    for later in (3, 2, 1):
        followed = (policy[later] * DENSE.backup(later, followed)).sum(axis=1)
    w = DENSE.reward_weights[h] + DENSE.transition_factors[h] @ values
    phi = features[data.states[:, h], data.actions[:, h]]
    inverse = np.linalg.inv(0.5 * np.eye(4) + phi.T @ phi)
    noise = phi.T @ (data.rewards[:, h] + values[data.next_states[:, h]] - phi @ w)
    expected = {
        "difference": q[h] - DENSE.backup(h, followed),
        "next_step_error": table[h] @ (values - followed),
        "bonus": 1.5 * np.einsum("sai,ij,saj->sa", features, inverse, features) ** 0.5,
        "estimation_error": features @ inverse @ noise,
        "ridge_bias": -0.5 * features @ inverse @ w,
        "misspecification": 0,
        "residual": 0,
    }
    for name, value in expected.items():
        np.testing.assert_allclose(terms[name][0, 0, h], value, atol=1e-5, err_msg=name)
    assert "ridge bias" in drawn(theory.plot_decomposition(terms))


@pytest.mark.parametrize(
    ("mdp", "agent", "extra"),
    [
        (CHAIN, lj.LSVIUCB(3, 1, pooled=True, replan_every=3), "cap_effect"),
        (BLURRED, lj.LSVIUCB(), "misspecification"),
        (DENSE, lj.LSVIPHE(replan_growth=2), "perturbation"),
    ],
)
@pytest.mark.slow
def test_the_terms_sum_only_with_those_that_sketches_drop(mdp, agent, extra):
    terms = theory.decompose(mdp, agent, episodes=[2, 8, 50], seeds=3)
    assert np.abs(terms["difference"] - sum(terms[name] for name in TERMS)).max() < 1e-4
    assert np.abs(terms[extra]).max() > 0.01


@pytest.mark.slow
@pytest.mark.optimised
def test_the_analysis_holds_with_a_large_bonus_and_fails_without():
    assert not failing(DENSE, lj.LSVIUCB(16, 1))
    assert failing(DENSE, lj.LSVIUCB(0.01, 1)) == {
        "|error| ≤ bonus",
        "optimism: Q ≥ Q* everywhere",
        "regret ≤ 2 × expected bonuses",
    }
    assert "error ratio ≤ noise norm + ridge's bias" in failing(BLURRED, lj.LSVIUCB(16, 1))


@pytest.mark.slow
@pytest.mark.optimised
def test_the_analysis_holds_where_only_reached_next_states_are_read():
    terms = theory.decompose(MANY_STATES, lj.LSVIUCB(0.3, 1), episodes=[2, 50], seeds=3)
    assert np.abs(terms["difference"] - sum(terms[name] for name in TERMS)).max() < 1e-4
    assert not failing(MANY_STATES, lj.LSVIUCB(16, 1))


@pytest.mark.slow
@pytest.mark.optimised
def test_the_potential_bound_needs_short_features():
    # With ‖φ‖ = 1000 every new direction adds 1, whatever the ridge.
    long = lj.LinearMDP(
        1e3 * DENSE.features, DENSE.transition_factors / 1e3, DENSE.reward_weights / 1e3
    )
    assert "potential ≤ 2d·log(1 + K/(d·ridge))" in failing(long, lj.LSVIUCB(16, 1))


@pytest.mark.slow
@pytest.mark.optimised
def test_diagnostics_describe_the_sweep_s_own_runs():
    agent = lj.LSVIUCB(1.5, 0.5)
    found = theory.diagnose(DENSE, agent, episodes=150, seeds=20)
    result = sweep(DENSE, agent, episodes=150, seeds=20, keep=["trajectories", "snapshots"])
    np.testing.assert_allclose(found["regret"], result["regret"], rtol=1e-5)
    margins = (result["q_snapshots"] - DENSE.optimal_q).min(["step", "state", "action"])
    np.testing.assert_allclose(found["optimism_margin"][:, 1:], margins[:, :-1], atol=1e-5)
    phi = DENSE.features[result["states"][0], result["actions"][0]]
    outer = phi[..., None] * phi[..., None, :]
    inverse = np.linalg.inv(0.5 * np.eye(4) + outer.cumsum(axis=0) - outer)
    leverage = np.einsum("khi,khij,khj->kh", phi, inverse, phi)
    np.testing.assert_allclose(found["bonus_sum"][0, -1], 1.5 * np.sqrt(leverage).sum(), rtol=1e-5)
    np.testing.assert_allclose(found["potential"][0, -1], np.minimum(leverage, 1).sum(axis=0).max())
    assert len(drawn(theory.plot_regret_bound(found))) == 5
    assert len(drawn(theory.plot_concentration(found))) == 4
    assert "its bonus" in drawn(theory.plot_snapshots(result, DENSE))


@pytest.mark.slow
@pytest.mark.optimised
def test_the_smallest_optimistic_bonus():
    study = theory.optimism(DENSE, lj.LSVIUCB(ridge=1), episodes=150, seeds=20, delta=0.1)
    smallest = float(study["smallest_bonus_scale"])
    assert study["paper_bonus_scale"] == pytest.approx(16 * np.log(2 * 16 * 150 / 0.1) ** 0.5)
    for scale, holds in ((smallest, True), (smallest / 1.05, False)):
        found = theory.diagnose(DENSE, lj.LSVIUCB(scale, 1), episodes=150, seeds=20)
        assert (found["optimistic"].all("episode").sum() >= 18) == holds
    assert "δ = 0.1" in drawn(theory.plot_optimism(study))


@pytest.mark.slow
@pytest.mark.optimised
def test_the_hard_chain_and_what_the_uniform_policy_shows():
    mdp = lj.envs.hard_chain(dim=4, horizon=5, episodes=80)
    np.testing.assert_allclose(np.sort(table_of(mdp)[0, 0, :, -1]), [0.1, 0.2, 0.2, 0.3])
    settings = {"vary": "episodes", "values": [200, 800, 3200], "seeds": 8, "progress": False}
    shrinking = theory.scaling(lambda k: lj.envs.hard_chain(episodes=k), lj.LSVIUCB(), **settings)
    fixed = theory.scaling(lj.envs.hard_chain(), lj.LSVIUCB(1.5, 0.01), **settings)
    assert shrinking["exponent"].sel(agent="uniform policy") == pytest.approx(0.5, abs=0.05)
    assert fixed["exponent"].sel(agent="uniform policy") == pytest.approx(1)
    assert fixed["exponent_high"].sel(agent="LSVIUCB") < 0.8


@pytest.mark.slow
def test_scaling_in_the_dimension():
    def family(dim):
        return lj.envs.hypercube(dim, 100)

    study = theory.scaling(family, lj.LinUCB(), vary="dim", values=[2, 4], episodes=100, seeds=4)
    assert study["exponent"].sel(agent="uniform policy") == pytest.approx(1)


@pytest.mark.slow
def test_scaling_in_the_horizon():
    def family(horizon):  # one state, where one of two actions pays 1: a coin loses H/2
        return lj.from_tables(np.ones((1, 2, 1)), [[0, 1]], horizon=horizon)

    study = theory.scaling(family, lj.LSVIUCB(), vary="horizon", values=[2, 6], episodes=9, seeds=4)
    np.testing.assert_allclose(study["regret"].sel(agent="uniform policy"), [9, 27])
    assert study["exponent"].sel(agent="uniform policy") == pytest.approx(1)
    expected = [final(sweep(family(h), lj.LSVIUCB(), episodes=9, seeds=4)).mean() for h in (2, 6)]
    slope = np.log(expected[1] / expected[0]) / np.log(3)
    assert study["exponent"].sel(agent="LSVIUCB") == pytest.approx(slope)
