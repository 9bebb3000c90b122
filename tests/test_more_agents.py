"""UCBVI, PSRL, LMC-LSVI, LSVI-UCB++ and forgetting, each against plain NumPy or an exact law."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import DENSE, RIVER, as_simulator, final, history, random_history, sweep, table_of

import lsvi_jax as lj
from lsvi_jax import reference
from lsvi_jax.kernels.sampling import log_gamma

slow = pytest.mark.slow
_rng = np.random.default_rng(0)
H, S, A = 4, 5, 3
MASK = _rng.random((H, S, A)) < 0.6
MASK[..., 2] |= ~MASK.any(axis=2)
# A forbidden action looks best, so that any maximum which takes it in goes wrong.
_TEMPTING = np.where(MASK[..., None], _rng.dirichlet(np.ones(4), (H, S, A)), 3)
STEPWISE = lj.LinearMDP(_TEMPTING, DENSE.transition_factors, DENSE.reward_weights, available=MASK)
TABULAR = lj.from_tables(table_of(DENSE), DENSE.rewards, available=MASK)
KEY = jax.random.key(0)


def allowed_history(mdp, episodes):
    data = random_history(mdp, episodes)
    return data._replace(
        actions=(mdp.available * _rng.random((episodes, H, S, A))).argmax(axis=3)[
            np.arange(episodes)[:, None], np.arange(H), data.states
        ]
    )


def replayed(agent, task, data, read=lambda plan: plan.q_values):
    """Feed an agent fixed episodes. Return its last state, and what it planned before each."""

    def episode(state, steps):
        plan = agent.plan(task, state, KEY)
        return agent.update(task, state, lj.Trajectory(*steps), plan), read(plan)

    def run(data):
        return jax.lax.scan(episode, agent.init(task, episodes=len(data[0])), data)

    with jax.enable_x64():
        return jax.jit(run)(tuple(data))


def features_of(mdp):
    return np.broadcast_to(mdp.features, (H, S, A, mdp.dim))


def test_ucbvi_against_counts():
    data, q = allowed_history(TABULAR, 25), np.zeros((H, S, A))
    found = replayed(lj.UCBVI(0.2), TABULAR.task, data)[1][-1]
    values = np.zeros(S)
    for h in reversed(range(H)):
        for s, a in np.ndindex(S, A):
            rows = np.flatnonzero((data.states[:-1, h] == s) & (data.actions[:-1, h] == a))
            n, m = len(rows), H - h
            q[h, s, a] = values.mean() + m
            if n:
                targets = data.rewards[rows, h] + values[data.next_states[rows, h]]
                q[h, s, a] = targets.mean() + 0.2 * min(n**-0.5 + m / n, m)
        q[h] = np.where(MASK[h], np.minimum(H, q[h]), -np.inf)
        values = q[h].max(axis=1)
    np.testing.assert_allclose(found, q, atol=1e-5)


def test_gamma_draws_follow_the_law():
    shapes = np.array([0.05, 0.5, 1, 7, 1e6], np.float32)
    draws = np.asarray(log_gamma(KEY, jnp.tile(shapes, (40_000, 1))), float)
    for shape, sample in zip(shapes, draws.T, strict=True):
        assert stats.kstest(sample, stats.loggamma(float(shape)).cdf).pvalue > 1e-3


@slow
@pytest.mark.parametrize(("mdp", "noise_count"), [(TABULAR, None), (RIVER, 3.0)])
def test_psrl_plans_for_a_draw_from_the_posterior(mdp, noise_count):
    agent = lj.PSRL(0.5, prior_mean=1, prior_count=2, concentration=3, noise_count=noise_count)
    data = allowed_history(mdp, 30) if mdp is TABULAR else random_history(mdp, 4)
    state, _ = replayed(agent, mdp.task, data, lambda plan: None)

    def draw_and_plan(key):
        plan = agent.plan(mdp.task, state, key)
        return agent.draw_model(state, key), plan.q_values

    with jax.enable_x64():
        draws, q = jax.lax.map(draw_and_plan, jax.random.split(KEY, 1000))
    moves, rewards = (np.asarray(x, float) for x in draws)

    s, a, step = data.states[0, 1], data.actions[0, 1], 0 if mdp.stationary else 1
    met = (data.states == s) & (data.actions == a)
    met &= mdp.stationary or np.arange(H) == 1
    r, n, prior = data.rewards[met], met.sum(), 3 / mdp.states
    hits = (data.next_states[met] == data.next_states[0, 1]).sum()
    chance = stats.beta(prior + hits, 3 - prior + n - hits)
    assert stats.kstest(moves[:, data.next_states[0, 1], step, s, a], chance.cdf).pvalue > 1e-3
    mean = (2 + r.sum()) / (2 + n)
    law = stats.norm(mean, 0.5 / np.sqrt(2 + n))
    if noise_count:
        squares = 3 * 0.5**2 + n * r.var() + 2 * n * (r.mean() - 1) ** 2 / (2 + n)
        law = stats.t(3 + n, mean, np.sqrt(squares / (3 + n) / (2 + n)))
    assert stats.kstest(rewards[:, step, s, a], law.cdf).pvalue > 1e-3

    table = np.moveaxis(moves[0] / moves[0].sum(axis=0), 0, -1)
    drawn = lj.from_tables(
        np.broadcast_to(table, (mdp.horizon, *table.shape[1:])),
        np.broadcast_to(rewards[0], mdp.rewards.shape),
        available=mdp.available,
    )
    np.testing.assert_allclose(q[0], drawn.optimal_q, atol=1e-4)


@slow
@pytest.mark.parametrize("mdp", [STEPWISE, TABULAR], ids=["dense", "one-hot"])
def test_lmc_lsvi_has_the_law_of_its_noisy_steps(mdp):
    agent, data, runs = lj.LMCLSVI(4, 0.5, updates=5), allowed_history(mdp, 20), 4000
    state, _ = replayed(agent, mdp.task, data, lambda plan: None)
    with jax.enable_x64():
        plan = jax.jit(jax.vmap(functools.partial(agent.plan, mdp.task, state)))
        plans = plan(jax.random.split(KEY, runs))

    def flat(weights):  # one-hot weights are [A,S]
        weights = np.asarray(weights, float)
        return weights.mT.reshape(*weights.shape[:-2], -1) if mdp is TABULAR else weights

    weights, values, table = flat(plans.extra), np.zeros((runs, S)), features_of(mdp)
    for h in reversed(range(H)):
        phi = table[h, data.states[:, h], data.actions[:, h]]
        sigma = 0.5 * np.eye(mdp.dim) + phi.T @ phi
        b = (data.rewards[:, h] + values[:, data.next_states[:, h]]) @ phi
        eta, mean, covariance = 0.25 / np.linalg.norm(sigma, 2), flat(state.weights)[h], 0 * sigma
        for _ in range(5):
            mean = mean - 2 * eta * (mean @ sigma - b)
            shrink = np.eye(mdp.dim) - 2 * eta * sigma
            covariance = shrink @ covariance @ shrink + 2 * eta / 4 * np.eye(mdp.dim)
        white = np.linalg.solve(np.linalg.cholesky(covariance), (weights[:, h] - mean).T)
        np.testing.assert_allclose(white.mean(axis=1), 0, atol=0.08)
        np.testing.assert_allclose(white @ white.T / runs, np.eye(mdp.dim), atol=0.1)
        q = np.einsum("sad,nd->nsa", table[h], weights[:, h]).clip(0, H - h)
        q = np.where(MASK[h], q, -np.inf)
        np.testing.assert_allclose(np.asarray(plans.q_values)[:, h], q, atol=1e-4)
        values = q.max(axis=2)


def plus_plus_by_numpy(mdp, data):
    """Yield Q before each episode, with the constants of PLUS_PLUS."""
    table, ridge, (beta, bar, tilde) = features_of(mdp), 0.1, (0.7, 0.4, 2)
    upper, lower = np.full((H + 1, S, A), float(H)), np.zeros((H + 1, S, A))
    upper[H], c, last = 0, np.zeros(data.rewards.shape), np.full(H, ridge**mdp.dim)
    mask = np.concatenate([mdp.available, np.ones((1, S, A), bool)])
    phi = table[np.arange(H), data.states, data.actions]
    for k in range(len(c)):
        sigma = ridge * np.eye(mdp.dim) + np.einsum("kh,khi,khj->hij", c, phi, phi)
        due = (np.linalg.det(sigma) >= 2 * last).any()
        last = np.linalg.det(sigma) if due else last
        for h in reversed(range(H)):
            high, low = (
                np.where(mask[h + 1], q[h + 1], -np.inf).max(axis=1)[data.next_states[:, h]]
                for q in (upper, lower)
            )
            targets = np.stack([data.rewards[:, h], high, low, high**2], axis=1)
            fits = table[h] @ np.linalg.solve(sigma[h], (c[:, h] * phi[:, h].T) @ targets)
            u = np.sqrt(np.sum(table[h] @ np.linalg.inv(sigma[h]) * table[h], axis=2))
            if due:
                upper[h] = np.minimum(upper[h], fits[..., 0] + fits[..., 1] + beta * u)
                lower[h] = np.maximum(lower[h], fits[..., 0] + fits[..., 2] - bar * u)
            pair = data.states[k, h], data.actions[k, h]
            (_, high, low, square), u = fits[pair], u[pair]
            v = np.clip(square, 0, H**2) - np.clip(high, -H, H) ** 2
            E = min(tilde * u, H**2) + min(2 * H * bar * u, H**2)
            D = min(4 * 0.05 * (high - low + 2 * bar * u), 0.05 * H)
            c[k, h] = 1 / max(np.sqrt(max(v + 0.1 * E + D, 0) + 0.2), 0.2, 0.8 * np.sqrt(u)) ** 2
        yield np.where(mask, upper, -np.inf)[:H]


PLUS_PLUS = lj.LSVIUCBPlusPlus(
    0.7, 0.1, lower_scale=0.4, square_scale=2, error_scale=0.1, gap_scale=0.05, width_scale=0.8,
    variance_floor=0.2, memory=32,
)  # fmt: skip


@slow
@pytest.mark.parametrize("form", ["dense", "one-hot", "simulator"])
def test_lsvi_ucb_plus_plus_against_numpy(form):
    mdp = {"dense": STEPWISE, "one-hot": TABULAR, "simulator": DENSE}[form]
    data = allowed_history(mdp, 40)
    expected = np.array(list(plus_plus_by_numpy(mdp, data)))
    if form == "simulator":
        seen = data._replace(
            states=np.float32(mdp.features[data.states]),
            next_states=np.float32(mdp.features[data.next_states]),
        )

        def read(plan):
            at = jax.vmap(jax.vmap(plan.q, (None, 0)), (0, None))
            return at(jnp.arange(H), mdp.features)

        _, found = replayed(PLUS_PLUS, as_simulator(mdp).task, seen, read)
    else:
        _, found = replayed(PLUS_PLUS, mdp.task, data)
    assert 5 < (expected[1:] != expected[:-1]).any(axis=(1, 2, 3)).sum() < 32
    np.testing.assert_allclose(found, expected, atol=1e-4)


@slow
@pytest.mark.parametrize(
    ("agent", "mdp"),
    [
        (lj.UCBVI(), TABULAR),
        (lj.PSRL(), TABULAR),
        (lj.LMCLSVI(), STEPWISE),
        (lj.LSVIUCBPlusPlus(), STEPWISE),
    ],
    ids=lambda x: type(x).__name__,
)
def test_the_defaults_learn(agent, mdp):
    # A forbidden action would cost infinite regret.
    regret = sweep(mdp, agent, episodes=1000, seeds=5, record_at=[900])["regret"]
    uniform = reference.regret(mdp, MASK / MASK.sum(axis=2, keepdims=True))
    assert regret.diff("episode").mean(skipna=False) / 100 < 0.2 * uniform


def test_lmc_lsvi_lowers_its_floor_for_negative_rewards():
    data = allowed_history(TABULAR, 30)
    costs, played = data._replace(rewards=-np.ones_like(data.rewards)), data.actions[0, -1]
    for floor, expected in (None, -1), (0.0, 0):
        _, q = replayed(lj.LMCLSVI(1e6, floor=floor), TABULAR.task, costs)
        assert q[-1][-1, data.states[0, -1], played] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("agent", [lj.UCBVI(), lj.PSRL()], ids=["UCBVI", "PSRL"])
def test_tabular_agents_refuse_other_models(agent):
    for model, cause in (DENSE, "has other features"), (as_simulator(DENSE), "is a simulator"):
        with pytest.raises(ValueError, match=f"{type(agent).__name__} needs a tabular.*{cause}"):
            sweep(model, agent, episodes=5, seeds=1)
    with pytest.raises(ValueError, match="PSRL would draw 18,000,000"):
        sweep(lj.envs.river_swim(3000, 2), lj.PSRL(), episodes=5, seeds=1)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (lj.UCBVI, "bonus_scale", -1),
        (lj.PSRL, "concentration", 0),
        (lj.PSRL, "prior_mean", np.inf),
        (lj.PSRL, "noise_count", np.nan),
        (lj.LMCLSVI, "step_size", 1.5),
        (lj.LMCLSVI, "updates", 0),
        (lj.LMCLSVI, "inverse_temperature", "hot"),
        (lj.LSVIUCBPlusPlus, "variance_floor", 0),
        (lj.LSVIUCBPlusPlus, "memory", 0),
        (lj.LSVIUCB, "discount", 1.1),
        (lj.LSVIUCB, "restart_every", 0),
    ],
)
def test_a_bad_hyperparameter_is_named(kind, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        kind(**{name: value})


def discounted_by_numpy(data, discount, bonus_scale, ridge):
    q, values, table = np.zeros((H, S, A)), np.zeros(S), DENSE.features
    for h in reversed(range(H)):
        gram, squared, b = np.zeros((4, 4)), np.zeros((4, 4)), np.zeros(4)
        for s, a, r, s_next in zip(*(x[:, h] for x in data), strict=True):
            phi = table[s, a]
            gram = discount * gram + np.outer(phi, phi)
            squared = discount**2 * squared + np.outer(phi, phi)
            b = discount * b + phi * (r + values[s_next])
        inverse = np.linalg.inv(gram + ridge * np.eye(4))
        norm = inverse @ (squared + ridge * np.eye(4)) @ inverse
        width = np.sqrt(np.sum(table @ norm * table, axis=2))
        q[h] = np.minimum(H, table @ inverse @ b + bonus_scale * width)
        values = q[h].max(axis=1)
    return q


@slow
@pytest.mark.parametrize("option", [{"discount": 0.95}, {"restart_every": 45}], ids=str)
def test_forgetting_matches_numpy_and_beats_remembering(option):
    other = lj.LinearMDP(DENSE.features, DENSE.transition_factors, 1 - DENSE.reward_weights)
    settings, keep = {"bonus_scale": 0.1, "ridge": 0.001}, ["trajectories", "snapshots"]
    model = lj.switching([DENSE, other], at=[500])

    def play(**option):
        return sweep(model, lj.LSVIUCB(**settings, **option), episodes=1000, seeds=4, keep=keep)

    result = play(**option)
    run = result.sel(seed=0)
    for k in [1, 44, 45, 46, 499, 500, 501, 540, 999]:
        first = k - k % option.get("restart_every", 1000)
        past = reference.History(*(x[first:] for x in history(run, k)))
        q = discounted_by_numpy(past, option.get("discount", 1), **settings)
        np.testing.assert_allclose(run["q_snapshots"][k - 1], q, atol=1e-3)
        policy = reference.greedy_policy(run["q_snapshots"].values[k - 1].astype(float))
        loss = float(run["regret"][k] - run["regret"][k - 1])
        assert loss == pytest.approx(reference.regret(model, policy, finished=k), abs=1e-4)
    # A discount of 1 is plain LSVI-UCB, and needs no further compilation.
    assert final(result).mean() < 0.5 * final(play(discount=1.0)).mean()
