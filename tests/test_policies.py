"""Plans as tables of probabilities, and backward passes that follow a policy, against NumPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from algorithms import PlainUCB
from scipy.special import softmax
from support import DENSE, as_simulator, final, random_history, sweep, table_of

import lsvi_jax as lj
from lsvi_jax import reference

H, S, A = DENSE.rewards.shape
RNG = np.random.default_rng(0)
ALLOWED = np.array([[1, 1, 1], [0, 1, 1], [1, 0, 1], [0, 0, 1], [1, 1, 0]], bool)
MASKED = lj.LinearMDP(
    DENSE.features, DENSE.transition_factors, DENSE.reward_weights, available=ALLOWED
)
# A forbidden action is made to look far the best, so that it would take all of a softmax.
KNOWN = RNG.random((S, A)) + 1000 * ~ALLOWED
LOG = random_history(DENSE, 6)


def expected_pass(policy, known):
    """Two tables, of which the second has known rewards, with ridge 1 and a bonus of ±0.3."""
    phi, values, found = DENSE.features, np.zeros((2, S)), []
    for h in reversed(range(H)):
        x = phi[LOG.states[:, h], LOG.actions[:, h]]
        inverse = np.linalg.inv(np.eye(DENSE.dim) + x.T @ x)
        bonus = 0.3 * np.sqrt(np.einsum("sai,ij,saj->sa", phi, inverse, phi))
        first, second = values[:, LOG.next_states[:, h]]
        q = phi @ inverse @ x.T @ (LOG.rewards[:, h] + first) + bonus
        tables = np.stack([q, known + phi @ inverse @ x.T @ second - bonus])
        chances = policy(h, tables) * ALLOWED
        chances /= chances.sum(axis=1, keepdims=True)
        values = (chances * tables).sum(axis=2)
        found.insert(0, (np.where(ALLOWED, q, -np.inf), values, chances))
    return map(np.array, zip(*found, strict=True))


def soft(multiplier):
    return lambda h, q: softmax(np.where(ALLOWED, (q[0] + multiplier * q[1]) / 0.1, -np.inf), 1)


def our_pass(task, episodes, policy, known):
    empty = lj.Regression.empty(task, 1.0, episodes=6)
    data, _ = jax.lax.scan(lambda data, seen: (data.add(task, seen), None), empty, episodes)

    def fit(h, values):
        return data.fit(h, values[0]), data.fit(h, values[1], rewards=False)

    def q(h, weights, phi):
        bonus = 0.3 * phi.width()
        return phi.predict(weights[0]) + bonus, known + phi.predict(weights[1]) - bonus

    return lj.backward_pass(task, data, fit, q, tables=2, policy=policy)


def test_a_policy_with_two_tables_a_mask_and_known_rewards_and_its_derivative():
    table = RNG.random((H, S, A))

    @jax.jit
    def plans(multiplier):
        def made(policy):
            return our_pass(MASKED.task, lj.Trajectory(*LOG), policy, KNOWN)

        def utility(multiplier):
            plan = made(lambda h, q: jax.nn.softmax((q[0] + multiplier * q[1]) / 0.1))
            return plan.value(0, 0)[1], plan

        slope, plan = jax.grad(utility, has_aux=True)(multiplier)
        greedy = made(lambda h, q: jax.nn.one_hot((q[0] - q[1]).argmax(axis=-1), A))
        return slope, (plan, made(lambda h, q: jnp.asarray(table)[h]), greedy)

    def greedy(h, q):
        return np.eye(A)[np.where(ALLOWED, q[0] - q[1], -np.inf).argmax(axis=1)]

    def utility(multiplier):
        return list(expected_pass(soft(multiplier), KNOWN))[1][0, 1, 0]

    for multiplier in (0.0, 0.4):
        with jax.enable_x64():
            slope, found = plans(multiplier)
        for plan, policy in zip(
            found, (soft(multiplier), lambda h, q: table[h], greedy), strict=True
        ):
            q, values, chances = expected_pass(policy, KNOWN)
            np.testing.assert_allclose(plan.q_values, q, atol=1e-4)
            np.testing.assert_allclose(np.stack(plan.values, axis=1), values, atol=1e-4)
            np.testing.assert_allclose(plan.probabilities, chances, atol=1e-4)
            assert not plan.probabilities[:, ~ALLOWED].any()
        rise = utility(multiplier + 1e-5) - utility(multiplier - 1e-5)
        assert slope == pytest.approx(rise / 2e-5, rel=1e-3)


def test_a_policy_on_a_simulator_gives_the_same_values_and_is_played():
    phi, draws = DENSE.features, (np.arange(1000) + 0.5) / 1000
    idle = lambda key: 0, lambda key, s, a, h: (s, 0, False), lambda s, h: phi[0]
    task = lj.Simulator(*idle, horizon=H, available=lambda s, h: ALLOWED[0]).task
    s, a, r, s_next = LOG
    episodes = lj.Trajectory(phi[s], a, r, phi[s_next], next_available=ALLOWED[s_next])

    @jax.jit
    def played(episodes):
        episodes = episodes._replace(
            states=jnp.float32(episodes.states), next_states=jnp.float32(episodes.next_states)
        )
        plan = our_pass(task, episodes, lambda h, q: jax.nn.softmax((q[0] + 0.4 * q[1]) / 0.1), 0)

        def at(features, available):
            view, dithered = plan.view(features, available), plan.replace(epsilon=0.3)
            actions = jax.vmap(lambda u: dithered.act(0, view, u))(draws)
            return plan.value(0, view), jax.nn.one_hot(actions, A).mean(axis=0)

        return jax.vmap(at)(phi, ALLOWED)

    with jax.enable_x64():
        found, shares = played(episodes)
    _, values, chances = expected_pass(soft(0.4), 0)
    uniform = ALLOWED / ALLOWED.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(found, values[0], atol=1e-4)
    np.testing.assert_allclose(shares, 0.7 * chances[0] + 0.3 * uniform, atol=2e-3)


def test_probabilities_of_each_kind_of_plan():
    q, task = np.broadcast_to([1.0, 3, 3], (H, S, A)), MASKED.task
    uniform = ALLOWED / ALLOWED.sum(axis=1, keepdims=True)
    best = ALLOWED * [0, 1, 1] / (ALLOWED * [0, 1, 1]).sum(axis=1, keepdims=True)
    weighed = q * ALLOWED / (q * ALLOWED).sum(axis=2, keepdims=True)
    many = np.arange(40) % 20 == 19

    @jax.jit
    def tables(q):
        greedy, drawn = lj.Plan.from_q(q), lj.Plan.from_probabilities(q)
        plans = (
            greedy.replace(epsilon=0.3),
            greedy.settled(task).replace(epsilon=0.3),
            drawn,
            drawn.replace(epsilon=0.3).settled(task),
            lj.Plan.from_q(jnp.broadcast_to(many, (H, S, 40))),
        )
        return [plan.probabilities for plan in plans]

    expected = [0.1, 0.45, 0.45], 0.7 * best + 0.3 * uniform, q / 7
    expected += 0.7 * weighed + 0.3 * uniform, many / 2
    for found, chances in zip(tables(q), expected, strict=True):
        np.testing.assert_allclose(found, np.broadcast_to(chances, found.shape), atol=1e-6)


class Leaning(PlainUCB):
    def plan(self, task, data, key):
        def q(h, weights, phi):
            return phi.predict(weights)

        return lj.backward_pass(task, data, data.fit, q, policy=lambda h, q: jnp.arange(A))


@pytest.mark.parametrize("layout", ["lanes", pytest.param("serial", marks=pytest.mark.slow)])
def test_a_sweep_plays_and_scores_a_policy(layout):
    result = sweep(DENSE, Leaning(), episodes=2000, seeds=2, layout=layout)
    loss = reference.regret(DENSE, np.broadcast_to([0, 1 / 3, 2 / 3], (H, S, A)))
    np.testing.assert_allclose(final(result), 2000 * loss, rtol=1e-5)
    earned = result["cumulative_reward"].isel(episode=-1).mean() / 2000
    assert earned == pytest.approx(lj.optimal_value(DENSE) - loss, abs=0.02)


@pytest.mark.parametrize("layout", ["lanes", pytest.param("serial", marks=pytest.mark.slow)])
def test_q_sees_the_whole_table_in_every_layout(layout):
    shapes = set()

    class Curious(PlainUCB):
        def plan(self, task, data, key):
            def q(h, weights, phi):
                shapes.update([phi.predict(weights).shape, phi.width().shape])
                return phi.predict(weights)

            return lj.backward_pass(task, data, data.fit, q)

    sweep(DENSE, Curious(), episodes=2, seeds=2, layout=layout)
    assert shapes == {(S, A)}


@pytest.mark.parametrize("uniform", [False, True])
def test_a_backward_pass_on_a_model_of_one_s_own(uniform):
    moves = jnp.asarray(table_of(DENSE), jnp.float32)

    def backup(h, values):
        return jnp.asarray(DENSE.rewards)[h] + moves[h] @ values

    policy = (lambda h, q: jnp.ones(A)) if uniform else None
    plan = lj.backward_pass(MASKED.task, None, backup, lambda h, q, phi: q, policy=policy)
    loss = reference.regret(MASKED, np.tile(ALLOWED / ALLOWED.sum(1, keepdims=True), (H, 1, 1)))
    expected = lj.optimal_value(MASKED) - uniform * loss
    assert plan.values[0] @ MASKED.initial == pytest.approx(expected, abs=1e-5)


@jax.enable_x64(True)
def test_a_plan_refuses_a_step_or_a_state_out_of_range():
    agent, key, simulator = PlainUCB(), jax.random.key(0), as_simulator(DENSE)

    def read(task, step, state, method):
        plan = agent.plan(task, agent.init(task, episodes=1), key)
        return (
            agent.act(plan, step, state, key)
            if method == "act"
            else getattr(plan, method)(step, state)
        )

    cases = (DENSE, H, 0), (DENSE, -1, 0), (DENSE, 0, S), (simulator, H, DENSE.features[0])
    for (env, step, state), method in itertools.product(cases, ("q", "value", "act")):
        with pytest.raises(IndexError, match="must be between 0 and"):
            jax.eval_shape(functools.partial(read, env.task, step, state, method))
