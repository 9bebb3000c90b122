"""Exact values, theory and the reference, with masks, step features and switches."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, RIVER, random_history, table_of

import lsvi_jax as lj
from lsvi_jax import reference, theory
from lsvi_jax.models.switching import switching
from lsvi_jax.models.values import uniform_policy
from lsvi_jax.theory.exponents import _uniform_regret

PSI, THETA = DENSE.transition_factors, DENSE.reward_weights


def drawn(seed):
    """Return a model with step features and a mask, the same as tables, and its true tables."""
    rng = np.random.default_rng(seed)
    mask = rng.random((4, 5, 3)) < 0.5
    mask[..., 0] |= ~mask.any(axis=2)
    phi = np.where(mask[..., None], rng.dirichlet(np.ones(4), (4, 5, 3)), rng.normal(size=4))
    psi = np.eye(5)[rng.integers(5, size=(4, 4))]
    table, rewards = np.einsum("hsad,hdt->hsat", phi, psi), np.einsum("hsad,hd->hsa", phi, THETA)
    models = (
        lj.LinearMDP(phi, psi, THETA, available=mask),
        lj.from_tables(table, np.where(mask, rewards, -np.inf), features=phi),
    )
    return models, table, rewards, mask


def random_policies(mdp, *batch):
    weights = np.random.default_rng(0).random((*batch, *mdp.rewards.shape)) * mdp.available
    return weights / weights.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("seed", range(5))
def test_values_and_reachable_states_against_plain_loops(seed):
    models, table, rewards, mask = drawn(seed)
    policy = random_policies(models[0])

    def value(h, s, best):
        if h == 4:
            return 0
        later = [value(h + 1, t, best) for t in range(5)]
        q = {a: rewards[h, s, a] + table[h, s, a] @ later for a in np.flatnonzero(mask[h, s])}
        return max(q.values()) if best else sum(policy[h, s, a] * q[a] for a in q)

    reached = [{0}]
    for h in range(3):
        moves = itertools.product(reached[h], range(3), range(5))
        reached.append({t for s, a, t in moves if mask[h, s, a] and table[h, s, a, t] > 0})
    best, followed = value(0, 0, True), value(0, 0, False)
    for mdp in models:
        assert (lj.optimal_value(mdp), lj.policy_value(mdp, policy)) == pytest.approx(
            (best, followed)
        )
        assert reference.regret(mdp, policy) == pytest.approx(best - followed)
        assert [set(np.flatnonzero(step)) for step in mdp._parts.reachable()] == reached


def test_reachable_states_of_bundled_models():
    np.testing.assert_array_equal(RIVER._parts.reachable(), np.tri(20, 6))
    chain = lj.envs.hard_chain()  # signed factors
    np.testing.assert_array_equal(chain._parts.reachable()[:, :-1], np.eye(5))


def test_stationary_counts_masks_and_features():
    phi, mask = DENSE.features, np.eye(3)[[0] * 5]
    assert lj.LinearMDP(phi, PSI[0], THETA[0], available=[mask] * 2).stationary
    assert not lj.LinearMDP(phi, PSI[0], 0 * THETA[0], available=[mask, 1 - mask]).stationary
    assert not lj.from_tables(table_of(DENSE)[0], np.zeros(5), features=[phi, -phi]).stationary


@pytest.mark.parametrize("mdp", [*drawn(0)[0], RIVER], ids=["factors", "tables", "river"])
def test_policy_value_over_a_batch_and_under_transformations(mdp):
    policies = random_policies(mdp, 2, 3)
    singles = [[lj.policy_value(mdp, one) for one in row] for row in policies]
    assert type(singles[0][0]) is float
    np.testing.assert_allclose(lj.policy_value(mdp, policies), singles, rtol=1e-14)
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda p: lj.policy_value(mdp, p).sum())))
    first, other = policies[0, 0], policies[1, 1]
    values, slopes = both(np.array([policies[0], 2 * policies[0]]))
    assert values[0] == pytest.approx(sum(singles[0]), rel=1e-5)
    change = lj.policy_value(mdp, first + 1e-6 * (other - first)) - singles[0][0]
    assert (slopes[0, 0] * (other - first)).sum() == pytest.approx(change / 1e-6, rel=1e-3)
    assert np.isnan(values[1])
    assert np.isnan(slopes[1]).any()


def test_a_traced_policy_keeps_its_precision_and_may_ignore_the_step():
    policy = np.full((6, 2), 0.5)
    with jax.enable_x64(True):
        value = float(jax.jit(lambda p: lj.policy_value(RIVER, p))(jnp.asarray(policy)))
    assert value == pytest.approx(lj.policy_value(RIVER, policy), rel=1e-13)
    assert lj.policy_value(RIVER, np.array([[policy]] * 3)) == pytest.approx([value] * 3)
    with pytest.raises(ValueError, match=r"A batch is \[...,H,S,A\]"):
        lj.policy_value(RIVER, [policy] * 3)


def test_weight_on_a_forbidden_action():
    mdp, everywhere = drawn(0)[0][0], np.full((4, 5, 3), 1 / 3)
    with pytest.raises(ValueError, match=r"policy \[1\] at step 0, state \d plays a forbidden"):
        lj.policy_value(mdp, [uniform_policy(mdp), everywhere])
    assert np.isnan(jax.jit(lambda p: lj.policy_value(mdp, p))(everywhere))


def test_closure_looks_only_at_available_actions_and_each_step_s_features():
    models, table, _, mask = drawn(1)
    values = np.arange(5.0)
    for mdp in models:
        report = theory.linearity(mdp, values=values)
        assert report["linear_rewards"] & report["linear_transitions"] & report["linear_optimal_q"]
        assert (report["backup_error"].max() < 1e-12) & (report["feature_norm"] <= 1)
        assert not theory.linearity(mdp, mdp.features[0])["linear_rewards"]
        fitted = mdp.features[2] @ theory.backup_weights(mdp, 2, values)
        np.testing.assert_allclose(fitted[mask[2]], mdp.backup(2, values)[mask[2]])
        policy = random_policies(mdp)
        factors = theory.policy_factors(mdp, policy)
        chain = factors["features"].values @ factors["transition_factors"].values
        np.testing.assert_allclose(chain, np.einsum("hsa,hsat->hst", policy, table), atol=1e-12)


def test_survival_cannot_use_a_forbidden_action():
    stay_or_fall = [[[1, 0], [0.5, 0.5], [0, 1]], [[0, 1]] * 3]
    found = theory.survival(lj.from_tables(stay_or_fall, [[-np.inf, 0, 0], [0, 0, 0]], horizon=3))
    np.testing.assert_allclose(
        [found["best"], found["uniform"]], [[1, 0.5, 0.25], [1, 0.25, 1 / 16]]
    )


def test_the_reference_with_a_mask_and_step_features_worked_on_paper():
    # One episode of action 0 with rewards of 1, where φ is 1 and then 2. Action 1 would be better,
    # but is forbidden at the last step. Step 1: w = 2/5. Step 0: w = (1 + 4/5)/2.
    zeros, features = np.zeros((1, 2), int), np.array([[1.0, 3], [2, 9]]).reshape(2, 1, 2, 1)
    data = reference.History(zeros, zeros, np.ones((1, 2)), zeros)
    mask = [[[True, True]], [[True, False]]]
    q = reference.q_values(features, data, bonus_scale=0, ridge=1, cap=9, available=mask)
    np.testing.assert_allclose(q[:, 0], [[0.9, 2.7], [0.8, -np.inf]])
    np.testing.assert_allclose(reference.greedy_policy(q, epsilon=0.2)[:, 0], [[0.1, 0.9], [1, 0]])


def test_step_features_in_the_reference_equal_a_copy_of_the_states_for_each_step():
    phi, data = drawn(2)[0][0].features, random_history(DENSE, 10)
    copies = data._replace(
        states=data.states + 5 * np.arange(4),
        next_states=data.next_states + 5 * (np.arange(1, 5) % 4),
    )
    q = reference.q_values(phi, data, bonus_scale=0.3, ridge=0.1)
    wide = reference.q_values(phi.reshape(20, 3, 4), copies, bonus_scale=0.3, ridge=0.1)
    np.testing.assert_allclose(q, wide.reshape(4, 4, 5, 3)[range(4), range(4)])


def bandit(*means, **options):
    return lj.from_tables(np.ones((1, len(means), 1)), [means], horizon=1, **options)


def test_the_reference_s_runs_switch_draw_bernoulli_rewards_and_obey_masks():
    first, second = bandit(1, 0, -np.inf), bandit(0.25, 0.75, -np.inf, reward_noise="bernoulli")
    regret, data = reference.run(
        switching([first, second], 20), episodes=120, bonus_scale=1, ridge=1
    )
    actions, rewards = data.actions[:, 0], data.rewards[:, 0]
    assert (set(actions), set(rewards)) == ({0, 1}, {0, 1})
    np.testing.assert_array_equal(rewards[:20], 1 - actions[:20])
    assert rewards[20:][actions[20:] == 1].mean() == pytest.approx(0.75, abs=0.15)
    np.testing.assert_allclose(np.diff(regret)[18:20], [0, 0.5])  # it still plays action 0


def test_the_uniform_policy_s_dynamic_regret():
    model = switching([bandit(1, 0, -np.inf), bandit(0, 4, -np.inf)], at=[10])
    np.testing.assert_allclose(_uniform_regret(model, np.array([4, 10, 13])), [2, 5, 11])
    np.testing.assert_allclose(_uniform_regret(model, np.array([4])), [2])


def test_switched_models_may_differ_in_all_that_the_agent_is_not_told():
    tables = lj.from_tables(
        table_of(DENSE), 1 - DENSE.rewards, features=DENSE.features, reward_noise="bernoulli"
    )
    model = switching([DENSE, tables, DENSE], at=np.array([[5], [9]]))
    assert (model.at, model.dim, model.stationary) == ((5, 9), 4, False)
    assert model._identity != switching([DENSE, tables, DENSE], at=[5, 10])._identity
    explicit = lj.LinearMDP(RIVER.features, RIVER.transition_factors, RIVER.reward_weights)
    assert switching([RIVER, explicit], at=3).stationary
    for function in (lj.optimal_value, theory.linearity, theory.survival):
        with pytest.raises(TypeError, match="Pass one of its `models`"):
            function(model)


@pytest.mark.parametrize(
    ("models", "at", "message"),
    [
        (DENSE, 5, "a list of two or more"),
        ([DENSE, RIVER], 5, "states is 5 in models.0. and 6 in models.1."),
        ([DENSE, lj.envs.random_linear(5, 3, 4, 4, seed=1)], 5, "different features"),
        ([bandit(0, 1), bandit(0, -np.inf)], 5, "different available actions"),
        ([DENSE] * 3, 5, "3 models need 2 in at="),
        ([DENSE] * 3, [5, 3], "at must increase"),
        ([DENSE] * 2, 0, "between 1 and"),
        ([DENSE] * 2, 2.5, "whole numbers"),
    ],
)
def test_bad_switches_name_the_cause(models, at, message):
    with pytest.raises(ValueError, match=message):
        switching(models, at)
