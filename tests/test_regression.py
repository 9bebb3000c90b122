"""The public regression statistics, in each of their forms, against NumPy on the raw samples."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, as_simulator, rank_deficient, table_of

import lsvi_jax as lj

H, K, RIDGE = 4, 12, 1e-3
STATIONARY = lj.LinearMDP(
    DENSE.features, DENSE.transition_factors[0], DENSE.reward_weights[0], horizon=H
)
_RNG = np.random.default_rng(1)
PSI = jnp.asarray(_RNG.dirichlet([1, 1], 5), jnp.float32)
OWN_COORDINATES = lj.features.from_function(lambda s: PSI[s], 3, max_norm=1)
_OWN = np.einsum("ab,sk->sabk", np.eye(3), PSI).reshape(5, 3, 6)
MODELS = {
    "dense": rank_deficient(STATIONARY),
    "one-hot": lj.envs.river_swim(4, H),
    "per-action": lj.LinearMDP(_OWN, _RNG.dirichlet([1] * 5, 6), _RNG.random(6), horizon=H),
}
slow = pytest.mark.slow


def samples(mdp):
    rng, chances = np.random.default_rng(0), table_of(mdp)[0].clip(0)
    s, a = rng.integers(mdp.states, size=(K, H)), rng.integers(mdp.actions, size=(K, H))
    s_next = (chances[s, a].cumsum(axis=-1)[..., :-1] < rng.random((K, H, 1))).sum(axis=-1)
    return s, a, rng.random((K, H)), s_next, rng.random((K, H)) * (rng.random((K, H)) > 0.2)


def by_numpy(mdp, data, discount, pooled):
    """Return Q for the targets r + V(s') with a bonus, and for V(s')² alone, and each Σ."""
    s, a, r, s_next, c = data
    decay = (discount or 1) ** np.arange(K - 1, -1, -1.0)[:, None]
    table, values, found = mdp.features, np.zeros(mdp.states), []
    for h in reversed(range(H)):
        step = slice(None) if pooled else slice(h, h + 1)
        phi, later = table[s[:, step], a[:, step]], values[s_next[:, step]]
        sigma, tilde = (
            RIDGE * np.eye(mdp.dim) + np.einsum("kh,khi,khj->ij", c[:, step] * x, phi, phi)
            for x in (decay, decay**2)
        )
        solved = table @ np.linalg.inv(sigma)
        first, second = (
            solved @ np.einsum("kh,khi->i", c[:, step] * decay * y, phi)
            for y in (r[:, step] + later, later**2)
        )
        width = np.einsum("sai,ij,saj->sa", solved, tilde, solved) ** 0.5
        values = np.minimum(first + 0.01 * width, H).max(axis=1)
        found.insert(0, (np.minimum(first + 0.01 * width, H), second, width, sigma))
    return map(np.array, zip(*found, strict=True))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("dense", {}),
        ("one-hot", {"discount": 0.8}),
        pytest.param("simulator", {"discount": 0.8}, marks=slow),
        pytest.param("dense", {"discount": 0.8, "pooled": True}, marks=slow),
        pytest.param("dense", {"plan_every": 100, "keep": ["gram"]}, marks=slow),
        pytest.param("one-hot", {"pooled": True}, marks=slow),
        pytest.param("simulator", {}, marks=slow),
        pytest.param("simulator", {"pooled": True}, marks=slow),
        ("per-action", {}),
        pytest.param("per-action", {"discount": 0.8}, marks=slow),
        pytest.param("per-action", {"pooled": True}, marks=slow),
    ],
    ids=str,
)
@jax.enable_x64(True)
def test_weights_discounts_and_several_targets(form, options):
    mdp = MODELS.get(form, MODELS["dense"])
    task = as_simulator(mdp).task if form == "simulator" else mdp.task
    if form == "per-action":
        task = dataclasses.replace(as_simulator(mdp), features=OWN_COORDINATES).task
        assert task.action_dim == 2
    data, table = samples(mdp), jnp.asarray(mdp.features)
    options = {"keep": ["widths", "gram", "log_det"]} | options
    shown = (lambda s: table[s].astype(jnp.float32)) if task.states is None else (lambda s: s)

    def episode(s, a, r, s_next):
        return lj.Trajectory(shown(s), a, r, shown(s_next))

    @jax.jit
    def learn(data):
        def add(sofar, one):
            return sofar.add(task, episode(*one[:4]), one[4]), None

        empty = lj.Regression.empty(task, RIDGE, episodes=K, **options)
        fitted = jax.lax.scan(add, empty, data)[0]

        def fit(h, values):
            return fitted.fit(h, values[0]), fitted.fit(h, values[0] ** 2, rewards=False)

        def q(h, w, phi):
            return jnp.minimum(phi.predict(w[0]) + 0.01 * phi.width(), H), phi.predict(w[1])

        plan = lj.backward_pass(task, fitted, fit, q, tables=2)
        rows = jax.vmap(lambda h: jax.vmap(lambda s: plan.q(h, shown(s)))(jnp.arange(mdp.states)))
        last, ones = (
            fitted.along(task, episode(*(x[-1] for x in data[:4]))),
            jnp.ones(fitted.weight_shape),
        )
        results = last.predict(plan.extra[1]), last.width(), fitted.gram_product(1, ones).T.ravel()
        return rows(jnp.arange(H)), *results, fitted.log_det

    q, second, width, product, log_det = learn(data)
    *expected, sigma = by_numpy(mdp, data, options.get("discount"), options.get("pooled"))
    played = range(H), data[0][-1], data[1][-1]
    np.testing.assert_allclose(q, expected[0], atol=2e-4)
    np.testing.assert_allclose(second, expected[1][played], atol=2e-3)
    np.testing.assert_allclose(width, expected[2][played], rtol=1e-4)
    np.testing.assert_allclose(product, sigma[1].sum(axis=1), rtol=1e-5, atol=1e-6)
    if log_det is not None:
        np.testing.assert_allclose(
            log_det, np.linalg.slogdet(sigma / RIDGE)[1][: len(log_det)], 1e-5
        )


@pytest.mark.parametrize("form", ["dense", "one-hot"])
@jax.enable_x64(True)
@pytest.mark.optimised
def test_a_million_steps_of_horizon_one_stay_accurate(form):
    full, steps = MODELS[form], 10**6
    mdp = lj.LinearMDP(full.features, full.transition_factors[0], full.reward_weights[0], horizon=1)
    rng, chances = np.random.default_rng(0), table_of(mdp)[0].clip(0).cumsum(axis=-1)
    s, a = rng.integers(mdp.states, size=steps), rng.integers(mdp.actions, size=steps)
    r, s_next = rng.random(steps), (chances[s, a, :-1] < rng.random((steps, 1))).sum(axis=1)
    values = 1000 + np.arange(mdp.states)  # as large as under a discount of 0.999
    empty = lj.Regression.empty(mdp.task, RIDGE, pooled=True, weighted=False)  # with no capacity
    assert mdp.task.tabular == (form == "one-hot")

    def add(data, step):
        return data.add(mdp.task, lj.Trajectory(*step)), None

    data = jax.lax.scan(add, empty, [x[:, None] for x in (s, a, r, s_next)])[0]
    phi, table = mdp.features[s, a], mdp.features
    solved = table @ np.linalg.inv(RIDGE * np.eye(mdp.dim) + phi.T @ phi)
    points = data.points(mdp.task, 0)
    expected = solved @ (phi.T @ (r + values[s_next]))
    np.testing.assert_allclose(points.predict(data.fit(0, values)), expected, rtol=2e-6)
    np.testing.assert_allclose(points.variance(), (solved * table).sum(axis=2), rtol=1e-4)


def test_a_one_hot_regression_takes_next_states_that_its_model_does_not_list():
    mdp, agent = lj.envs.river_swim(12, H), lj.LSVIUCB(0.1, RIDGE)  # with three slots
    rng, state = np.random.default_rng(0), agent.init(mdp.task)
    s, a = rng.integers(3, size=(60, H)), rng.integers(2, size=(60, H))
    data = lj.reference.History(s, a, rng.random((60, H)), rng.choice([1, 2, 9], (60, H)))
    for episode in zip(*data, strict=True):
        state = agent.update(mdp.task, state, lj.Trajectory(*episode))
    expected = lj.reference.q_values(mdp.features, data, bonus_scale=0.1, ridge=RIDGE)
    found = agent.plan(mdp.task, state, jax.random.key(0)).q_values
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_next_states_that_a_one_hot_model_cannot_produce_are_flagged():
    mdp, agent = lj.envs.deep_sea(4), lj.LSVIUCB()  # each action has one next state
    state, zeros, sound = agent.init(mdp.task), np.zeros(4, int), []
    for reached in (1, 1, 2):
        state = agent.update(mdp.task, state, lj.Trajectory(zeros, zeros, zeros, zeros + reached))
        sound.append(np.isfinite(agent.plan(mdp.task, state, jax.random.key(0)).q_values).all())
    assert sound == [True, True, False]


@jax.enable_x64(True)
def test_misuse_names_the_cause():
    task, zeros = DENSE.task, np.zeros(H, int)
    seen, empty = lj.Trajectory(zeros, zeros, zeros, zeros), lj.Regression.empty(task, 1)
    for call, message in (
        (lambda: empty.add(task, seen, np.ones(3)), "each of the 4 steps"),
        (lambda: lj.Regression.empty(task, 1, weighted=False).add(task, seen, 2), "weighted=False"),
        (lambda: empty.fit(0, np.ones(4)), r"shape \(5,\)"),
        (lambda: empty.gram_product(0, np.ones(4)), "keep="),
        (lambda: lj.Regression.empty(task, 1, keep=["all"]), "choose from widths"),
        (lambda: lj.Regression.empty(task, 1, pooled=True), "same at every step"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("form", ["dense", "one-hot", "simulator"])
@jax.enable_x64(True)
def test_a_python_step_out_of_range_is_refused(form):
    mdp = MODELS.get(form, MODELS["dense"])
    task = as_simulator(mdp).task if form == "simulator" else mdp.task
    data = lj.Regression.empty(task, 1, episodes=K, keep=["gram"])
    ones = np.ones(data.weight_shape)
    for h in (H, -1):
        for call, given in (
            (data.fit, data.zero_values()),
            (data.solve, ones),
            (data.gram_product, ones),
            (data.draw, jax.random.key(0)),
        ):
            with pytest.raises(IndexError, match=f"between 0 and 3, not {h}"):
                jax.eval_shape(functools.partial(call, h), given)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"pooled": True, "discount": 0.8}, marks=slow)], ids=str
)
@jax.enable_x64(True)
def test_a_function_of_v_counts_at_the_last_step_and_where_a_simulator_ends(options):
    mdp = MODELS["dense"]
    task, (s, a, r, s_next, c) = as_simulator(mdp).task, samples(mdp)
    ends = np.random.default_rng(2).random((K, H)) < 0.3
    reached = np.where(ends[..., None, None], 0, mdp.features[s_next])
    log = lj.Trajectory(mdp.features[s].astype("f4"), a, r, reached.astype("f4"))

    @jax.jit
    def weights(log):
        empty = lj.Regression.empty(task, 0.1, episodes=K, **options)
        data = jax.lax.scan(lambda data, x: (data.add(task, *x), None), empty, (log, c))[0]
        fit = functools.partial(data.fit, rewards=False)
        # V is 1 in every state, and 0 after the end.
        blocks = lambda h, v: fit(h, jnp.exp(v)), lambda h, w, phi: 1 + 0 * phi.width()
        return lj.backward_pass(task, data, *blocks).extra

    weight = c * options.get("discount", 1) ** np.arange(K - 1, -1, -1.0)[:, None]
    for h, found in enumerate(weights(log)):
        step = np.s_[:, :] if options else np.s_[:, h : h + 1]
        phi, targets = mdp.features[s, a][step], np.where(ends | (h == H - 1), 1, np.e)[step]
        sigma = 0.1 * np.eye(mdp.dim) + np.einsum("kh,khi,khj->ij", weight[step], phi, phi)
        b = np.einsum("kh,khi->i", weight[step] * targets, phi)
        np.testing.assert_allclose(found, np.linalg.solve(sigma, b), atol=1e-5)
