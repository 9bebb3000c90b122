"""Models as pytrees, and the pure functions of them, against dense NumPy and sampling."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import lsvi_jax as lj
from lsvi_jax.models.prepare import prepared, stack_size

H, S, A, D = 3, 5, 2, 3
KEY = jax.random.key(0)
MASK = np.arange(S * A).reshape(S, A) % 4 != 1


def draw(seed):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(D), (S, A)), rng.dirichlet(np.ones(S), (H, D)), rng.random((H, D))


def kinds():
    """Yield each kind of model, with its transitions as [H,S,A,S]."""
    rng, (phi, psi, theta) = np.random.default_rng(1), draw(0)
    start, rewards = rng.dirichlet(np.ones(S)), rng.normal(size=(S, A))
    dense = np.einsum("sad,hdt->hsat", phi, psi)
    yield "factored", (lj.LinearMDP(phi, psi, theta, initial=start), dense)
    yield "masked", (lj.from_tables(dense, rewards, available=MASK, initial=start), dense)
    few = 0.25 * np.eye(S)[rng.integers(S, size=(S, A, 4))].sum(axis=2)
    matrix = scipy.sparse.csr_array(few.reshape(-1, S))
    yield "sparse", (lj.from_tables(matrix, rewards, horizon=H), np.stack([few] * H))


KINDS = dict(kinds())
each_kind = pytest.mark.parametrize(("mdp", "table"), KINDS.values(), ids=KINDS)
both_precisions = pytest.mark.parametrize("x64", [False, True])


def some_policy(mdp):
    weights = np.random.default_rng(2).random((H, S, A)) * mdp.available
    return weights / weights.sum(axis=2, keepdims=True)


def visits_of(mdp, table, policy):
    here, visits = mdp.initial, []
    for h in range(H):
        visits.append(here[:, None] * policy[h])
        here = np.einsum("sa,sat->t", visits[-1], table[h])
    return np.array(visits)


def optimum_of(mdp, table, rewards):
    values = np.zeros(S)
    for h in reversed(range(H)):
        values = np.where(mdp.available[h], rewards[h] + table[h] @ values, -np.inf).max(axis=1)
    return mdp.initial @ values


@each_kind
@both_precisions
def test_values_are_exact_whether_concrete_traced_or_prepared(mdp, table, x64):
    policy, other = some_policy(mdp), np.random.default_rng(3).normal(size=(H, S, A))
    visits, best = visits_of(mdp, table, policy), optimum_of(mdp, table, mdp.rewards)
    value, other_value = (visits * mdp.rewards).sum(), (visits * other).sum()
    wanted = visits, best, value, optimum_of(mdp, table, other), other_value

    def everything(mdp, policy, other):
        changed = mdp.with_rewards(other)
        values = [(lj.optimal_value(m), lj.policy_value(m, policy)) for m in (mdp, changed)]
        return lj.occupancy(mdp, policy), *values[0], *values[1]

    def require(found, tolerance):
        for one, right in zip(found, wanted, strict=True):
            np.testing.assert_allclose(one, right, atol=tolerance, rtol=0)

    with jax.enable_x64(x64):
        require(everything(mdp, policy, other), 1e-13)
        require(jax.jit(everything)(mdp, policy.copy(), other), 1e-13 if x64 else 2e-6)
        plan = lj.Plan.from_probabilities(policy)
        require(everything(mdp, plan, other), 1e-6)
        require(jax.jit(everything)(prepared(mdp), plan, other), 2e-6)


@each_kind
def test_a_loop_scores_a_plan_with_ties_and_epsilon(mdp, table):
    q = np.random.default_rng(4).integers(2, size=(H, S, A))
    best = (q == np.where(mdp.available, q, -1).max(axis=2, keepdims=True)) & mdp.available
    greedy, uniform = (x / x.sum(axis=2, keepdims=True) for x in (best, mdp.available))
    visits = visits_of(mdp, table, 0.75 * greedy + 0.25 * uniform)
    score = jax.jit(lambda *x: (lj.occupancy(*x), lj.policy_value(*x)))
    found = score(prepared(mdp), lj.Plan.from_q(q, epsilon=0.25))
    np.testing.assert_allclose(found[0], visits, atol=1e-6)
    assert found[1] == pytest.approx((visits * mdp.rewards).sum(), abs=2e-6)


def test_gradients_are_the_occupancy_and_the_policy_gradient():
    mdp, table = KINDS["factored"]
    policy = some_policy(mdp)

    def value(rewards, policy):
        return lj.policy_value(mdp.with_rewards(rewards), policy)

    by_reward, by_chance = jax.jit(jax.grad(value, (0, 1)))(mdp.rewards, policy)
    visits = visits_of(mdp, table, policy)
    np.testing.assert_allclose(by_reward, visits, atol=1e-6)
    np.testing.assert_allclose(by_chance[-1], visits[-1].sum(1)[:, None] * mdp.rewards[-1], 1e-5)

    phi, psi, theta = draw(0)

    def best(share):
        return lj.optimal_value(lj.LinearMDP(phi, share * psi + (1 - share) / S, theta))

    slope = (best(0.5 + 1e-6) - best(0.5 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(best))(0.5) == pytest.approx(slope, rel=1e-3)


def test_stacks_agree_with_their_members_however_they_are_made():
    members = [lj.LinearMDP(*draw(seed)) for seed in range(3)]
    wanted = [lj.optimal_value(mdp) for mdp in members]
    joined = jax.tree.map(lambda *x: np.stack(x), *members)
    mapped = jax.vmap(lj.LinearMDP)(*map(np.stack, zip(*map(draw, range(3)), strict=True)))
    assert (stack_size(joined), stack_size(mapped), stack_size(members[0])) == (3, 3, None)
    for found in (*map(lj.optimal_value, (joined, mapped)), jax.vmap(lj.optimal_value)(joined)):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)
    second = jax.tree.map(lambda x: x[1], joined)
    assert second._identity == members[1]._identity != joined._identity
    one, row = prepared(members[1]), jax.tree.map(lambda x: x[1], prepared(joined))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-7), one, row)
    with jax.enable_x64(True):
        inside = jax.jit(lambda *x: prepared(lj.LinearMDP(*x)))(*draw(1))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-7), one, inside)
    with pytest.raises(ValueError, match=r"takes one model.*jax\.vmap"):
        lj.play(joined, np.eye(A)[[0] * S], KEY)


def test_an_invalid_model_is_nan_when_traced_and_explained_when_concrete():
    phi, psi, theta = draw(0)
    signed = psi + 9 * (np.eye(S)[0] - np.eye(S)[1])
    stack = jax.vmap(lambda psi: lj.LinearMDP(phi, psi, theta))(np.stack([psi, 2 * psi, signed]))

    def results(mdp):
        policy = np.full((S, A), 1 / A)
        return lj.optimal_value(mdp), lj.occupancy(mdp, policy), lj.play(mdp, policy, KEY).rewards

    for found in jax.jit(jax.vmap(results))(stack):
        assert np.isnan(found).reshape(3, -1).mean(axis=1).tolist() == [0, 1, 1]
    with pytest.raises(ValueError, match="in instance 2, the transitions at step 0"):
        lj.optimal_value(stack)


def test_sparse_tables_stay_sparse():
    states = 50_000
    pairs = np.arange(2 * states)
    moves = scipy.sparse.csr_array((np.ones(2 * states), (pairs, (pairs + 1) // 2 % states)))
    ring = lj.from_tables(moves, np.arange(states) == 3, horizon=5)
    assert max(x.size for x in jax.tree.leaves(ring)) == 2 * states
    assert jax.jit(lj.optimal_value)(ring) == 2


def test_misuse_under_jit_names_a_remedy():
    from jax.experimental.sparse import BCOO

    table = KINDS["sparse"][1][0]
    with pytest.raises(TypeError, match=r"horizon.*static"):
        jax.jit(lambda n: lj.from_tables(table, np.ones(S), horizon=n))(3)
    with pytest.raises(TypeError, match=r"scipy\.sparse"):
        lj.from_tables(BCOO.fromdense(table), np.ones(S), horizon=3)


def test_a_repeated_sparse_reward_is_refused():
    twice = ([0, 0, 1], [1, 1, 1])
    moves, rewards = (scipy.sparse.coo_array((x, twice)) for x in ([0.5, 0.5, 1], [1.0, 1, 0]))
    with pytest.raises(ValueError, match="state 0, action 0, next state 1 more than once"):
        lj.from_tables(moves, rewards, horizon=2)


def test_a_switching_model_passes_through_jit_and_stacks():
    phi, psi, theta = draw(0)

    def make(scale, at):
        return lj.switching([lj.LinearMDP(phi, psi, x * theta) for x in (1, scale)], [at])

    stack = jax.vmap(make)(jnp.array([2.0, 3, 4]), jnp.array([5, 9, 0]))
    found = jax.jit(jax.vmap(lambda model: model.during(7, lj.optimal_value)))(stack)
    best = lj.optimal_value(lj.LinearMDP(phi, psi, theta))
    np.testing.assert_allclose(found, [2 * best, best, np.nan], rtol=1e-5)


@each_kind
def test_episodes_and_moves_follow_the_model(mdp, table):
    policy, keys = some_policy(mdp), jax.random.split(KEY, 4000)
    seen = jax.jit(jax.vmap(lambda key: lj.play(mdp, policy, key)))(keys)
    met = np.eye(S * A)[seen.states * A + seen.actions].mean(axis=0).reshape(H, S, A)
    np.testing.assert_allclose(met, visits_of(mdp, table, policy), atol=0.03)
    assert not met[~mdp.available].any()
    np.testing.assert_array_equal(seen.states[:, 1:], seen.next_states[:, :-1])
    np.testing.assert_allclose(seen.rewards, mdp.rewards[range(H), seen.states, seen.actions], 1e-6)
    rewards, reached = jax.jit(jax.vmap(lambda key: lj.sample(mdp, 1, 3, 1, key)))(keys)
    np.testing.assert_allclose(np.eye(S)[reached].mean(axis=0), table[1, 3, 1], atol=0.03)
    np.testing.assert_allclose(rewards, mdp.rewards[1, 3, 1], 1e-6)


@pytest.mark.parametrize(("noise", "spread"), [(0.25, 0.25), ("bernoulli", 0.4)])
def test_a_sampled_reward_has_its_noise(noise, spread):
    coin = lj.from_tables(np.full((2, 1, 2), 0.5), [0.2, 0.2], horizon=1, reward_noise=noise)
    draws = jax.vmap(lambda key: lj.sample(coin, 0, 0, 0, key))
    rewards, reached = jax.jit(draws)(jax.random.split(KEY, 4000))
    found = np.mean(rewards), np.std(rewards), np.corrcoef(rewards, reached)[0, 1] / 2
    np.testing.assert_allclose(found, [0.2, spread, 0], atol=0.03)


def test_a_bad_start_move_or_policy():
    mdp, _ = KINDS["masked"]
    plan = lj.Plan.from_q(np.tile([0.0, 1.0], (H, S, 1)))
    first = lj.play(mdp, plan, KEY, start=2)
    assert (first.states[0], first.actions[0]) == (2, 0)  # the better action is forbidden there
    starts = jax.vmap(lambda s: lj.play(mdp, plan, KEY, start=s).rewards[0])
    assert np.isnan(jax.jit(starts)(jnp.array([2, -1, S]))).tolist() == [False, True, True]
    moves = jax.vmap(lambda a: lj.sample(mdp, 0, 2, a, KEY)[0])
    assert np.isnan(jax.jit(moves)(jnp.arange(3))).tolist() == [False, True, True]
    assert np.isnan(jax.jit(lj.play)(mdp, np.ones((S, A)), KEY).rewards).all()
    for message, call in {
        "start must be between 0 and 4": lambda: lj.play(mdp, plan, KEY, start=S),
        "action 1 is forbidden": lambda: lj.sample(mdp, 0, 2, 1, KEY),
        "jax.vmap for many": lambda: lj.sample(mdp, 0, np.arange(2), 1, KEY),
        "the plan is for": lambda: lj.play(mdp, lj.Plan.from_q(np.ones((H, 1, A))), KEY),
        "plays a forbidden action": lambda: lj.play(mdp, np.full((S, A), 0.5), KEY),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


PAY = 1.0


def walker(pace=1.0):
    return lj.Simulator(
        lambda key: jnp.float32(0),
        lambda key, x, a, h: (x + pace * a, PAY * x, False),
        lambda x, h: jnp.eye(2) + 0 * x,
        horizon=H,
        optimal_value=3 * pace,
    )


def onwards(model):
    return lj.Plan.from_function(model.task, lambda h, view: view.features[:, 1])


def test_a_simulator_is_played_as_it_is_now(monkeypatch):
    model = walker()
    plan, jitted, ready = onwards(model), jax.jit(lj.play), prepared(model)
    assert lj.play(model, plan, KEY, start=4).rewards.tolist() == [4, 5, 6]
    assert jitted(model, plan, KEY).rewards.tolist() == [0, 1, 2]
    assert jax.tree.structure(walker()) == jax.tree.structure(model)
    monkeypatch.setitem(globals(), "PAY", 2.0)
    for found in (jitted(model, plan, KEY), lj.play(model, plan, KEY), lj.play(ready, plan, KEY)):
        assert found.rewards.tolist() == [0, 2, 4]
    with pytest.raises(ValueError, match="start must be a state"):
        lj.play(model, plan, KEY, start=(1, 2))
    with pytest.raises(TypeError, match="from_function"):
        lj.play(model, np.eye(2), KEY)


@both_precisions
@pytest.mark.slow
def test_simulators_stack_through_what_they_close_over(x64):
    def earned(model):
        return lj.play(model, onwards(model), KEY).rewards.sum()

    paces = np.float32([1, 2])
    stack = jax.vmap(walker)(paces)
    assert (stack_size(stack), stack.dim, stack.optimal_value.tolist()) == (2, 2, [3, 6])
    with jax.enable_x64(x64):
        assert jax.vmap(earned)(prepared(stack)).tolist() == [3, 6]
        assert jax.grad(lambda pace: earned(walker(pace)))(paces[0]) == 3
    assert stack._identity != jax.vmap(walker)(paces + np.float32([0, 1]))._identity


def test_models_can_be_sent_to_a_worker():
    import cloudpickle

    with pytest.raises(TypeError, match="Pass a list of them"):
        cloudpickle.dumps(jax.vmap(walker)(np.float32([1, 2])))
    for model in (KINDS["factored"][0], lj.envs.switching_linear(3, 2, 2, 2), walker()):
        sent = pickle.loads(cloudpickle.dumps(prepared(model)))
        assert jax.tree.structure(sent) == jax.tree.structure(prepared(model))
