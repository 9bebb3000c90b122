"""`jax.grad` of `lj.run`, against NumPy and finite differences, and the two names made for it."""

import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from support import DENSE, as_simulator, final, sweep, table_of

import lsvi_jax as lj

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
S, A, H, EPISODES, RECORDED = 5, 3, 4, 14, [3, 8, 14]
SHOWN = RNG.normal(size=(S, A, 3)) / 2
SHOWN[1, 0] = SHOWN[-1] = 0
MOVES = RNG.dirichlet(np.ones(S), (S, A))
MOVES[-1] = np.arange(S) == S - 1  # a terminal state, whose features are zero
ALLOWED = np.arange(S * A).reshape(S, A) % 7 != 2
ALLOWED[-1, 1:] = False  # where the best actions tie, V* has a kink
MASKED = lj.from_tables(MOVES, np.zeros((S, A)), horizon=H, available=ALLOWED)
WIDE = np.tile(DENSE.features, 2)
WEIGHTS = {"regret": RNG.random(3), "start": RNG.random(3)}
run = functools.partial(lj.run, episodes=EPISODES)


def replayed(x, states, actions, next_states):
    """Return the records of soft LSVI-UCB on given episodes, in float64 from the equations."""
    phi, rewards = x["features"], x["rewards"]
    cap, best, regrets, starts = H * max(1, rewards[ALLOWED].max()), np.zeros(S), [], []
    for _ in range(H):
        best = np.where(ALLOWED, rewards + MOVES @ best, -np.inf).max(axis=1)
    for k in range(EPISODES):
        hoped = true = np.zeros(S)
        for h in reversed(range(H)):
            pairs = states[:k, h], actions[:k, h]
            inverse = np.linalg.inv(x["ridge"] * np.eye(3) + phi[pairs].T @ phi[pairs])
            w = inverse @ phi[pairs].T @ (rewards[pairs] + hoped[next_states[:k, h]])
            width = np.sqrt(np.einsum("sai,ij,saj->sa", phi, inverse, phi))
            q = np.minimum(cap, phi @ w + x["bonus_scale"] * width)
            policy = ALLOWED * np.exp((q - q.max(axis=1, keepdims=True)) / x["temperature"])
            policy /= policy.sum(axis=1, keepdims=True)
            hoped, true = (policy * q).sum(1), (policy * (rewards + MOVES @ true)).sum(1)
        regrets.append(best[0] - true[0])
        starts.append(hoped[0])
    return {"regret": np.cumsum(regrets), "start": np.array(starts)}


def mixed(records):
    rows = np.array(RECORDED) - 1
    return sum(records[name][..., rows] @ weights for name, weights in WEIGHTS.items()).sum()


def watch(episode):
    seen = episode.trajectory
    steps = jnp.stack([seen.states, seen.actions, seen.next_states])
    return {"steps": steps, "start": episode.plan.values[0, 0]}


@jax.jit
@functools.partial(jax.grad, has_aux=True)
def slopes_of_two_runs(x):
    mdp = MASKED.with_features(x["features"]).with_rewards(x["rewards"])
    agent = lj.LSVIUCB(x["bonus_scale"], x["ridge"], temperature=x["temperature"])
    records = jax.vmap(lambda key: run(mdp, agent, key, observe=watch))(jax.random.split(KEY))
    return mixed(records), records


def point(ridge=0.1, unit=1):
    rewards = unit * np.random.default_rng(1).random((S, A)) * (np.arange(S) < S - 1)[:, None]
    fields = {"bonus_scale": 0.4 * unit, "ridge": ridge, "temperature": 0.3 * unit}
    return jax.tree.map(np.float32, {"features": SHOWN, "rewards": rewards} | fields)


def nudged(x, name, step):
    return x | {name: x[name] + step}


# At the small ridge an untried Q is at its cap. With the large unit, that cap follows a reward.
@pytest.mark.parametrize(("ridge", "unit"), [(0.1, 1), (1e-4, 1), (1e-4, 5)])
def test_the_gradient_is_that_of_the_equations_in_float64(ridge, unit):
    found, records = slopes_of_two_runs(point(ridge, unit))
    x, logs = jax.tree.map(np.float64, point(ridge, unit)), np.swapaxes(records["steps"], 1, 2)

    def both(x):
        return jax.tree.map(
            lambda *rows: np.stack(rows), *(replayed(x, *np.array(y)) for y in logs)
        )

    for name, expected in both(x).items():
        np.testing.assert_allclose(records[name], expected, rtol=1e-4)
    assert (records["steps"][:, :, 0] == S - 1).any()
    assert (ridge < 0.1) == np.isclose(records["start"][0, 0], H * max(1, x["rewards"].max()), 0.5)
    for name, value in x.items():
        size = 1e-4 * ridge if name == "ridge" else 1e-7
        steps = size * np.eye(np.size(value)).reshape(-1, *np.shape(value))
        ends = [[mixed(both(nudged(x, name, sign * y))) for sign in (1, -1)] for y in steps]
        expected = (np.subtract(*np.transpose(ends)) / (2 * size)).reshape(np.shape(value))
        assert abs(expected).max() > 0.01
        np.testing.assert_allclose(found[name], expected, atol=1e-3 * abs(expected).max())


@pytest.mark.parametrize("wrong", [{"ridge": 1e-12}, {"temperature": -1}, {"bonus_scale": -0.1}])
def test_a_run_that_fails_has_no_finite_slope(wrong):
    found, records = slopes_of_two_runs(point() | jax.tree.map(np.float32, wrong))
    assert np.isnan(records["regret"][:, -1]).all()
    assert np.isnan(found["features"]).all()


class Warmed(lj.Algorithm):
    """Its bonus is a small network of the width."""

    layers: tuple

    def init(self, task, *, episodes):
        return lj.Regression.empty(task, 0.5)

    def plan(self, task, data, key):
        def q(h, weights, phi):
            hidden = jnp.tanh(phi.width()[..., None] * self.layers[0])
            return phi.predict(weights) + hidden @ self.layers[1]

        return lj.backward_pass(task, data, data.fit, q, policy=lambda h, q: jax.nn.softmax(3 * q))

    def update(self, task, data, trajectory, plan):
        return data.add(task, trajectory)


class Taxed(lj.Interaction):
    mdp: lj.LinearMDP
    tax: float

    def init(self, agent, key, *, episodes):
        return agent.init(self.mdp.task, episodes=episodes)

    def step(self, agent, state, key):
        plan = agent.plan(self.mdp.task, state, key)
        seen = lj.play(self.mdp, plan, key)
        seen = seen.replace(rewards=seen.rewards * (1 - self.tax))
        regret = lj.optimal_value(self.mdp) - lj.policy_value(self.mdp, plan)
        return agent.update(self.mdp.task, state, seen, plan), {"regret": regret}


def own_code(x):
    return Taxed(lj.envs.river_swim(3, 4), x[0]), Warmed((x[1:3], x[3:]))


def rare_plans(x):
    factors = x[0] * DENSE.transition_factors + (1 - x[0]) / S
    mdp = lj.LinearMDP(DENSE.features, factors, x[1] * DENSE.reward_weights)
    agent = lj.RLSVI(x[2], temperature=x[3], replan_every=3)
    return mdp.with_features(SHOWN + x[4]), agent


@pytest.mark.slow
@pytest.mark.parametrize("made", [own_code, rare_plans])
def test_the_gradient_is_the_finite_difference_at_the_same_key(made):
    def regret(x):
        return run(*made(x), KEY, record_at=[5])["regret"] @ np.array([2.0, 1.0])

    x, steps = np.array([0.3, 0.8, 0.5, 0.4, 0.6]), 2e-4 * np.eye(5)
    with jax.enable_x64():
        values, slopes = jax.vmap(jax.value_and_grad(regret))(x + np.vstack([steps, -steps]))
    assert slopes.dtype == np.float64
    expected = np.subtract(*np.split(np.array(values), 2)) / 4e-4
    assert abs(expected).min() > 0.005
    np.testing.assert_allclose(np.mean(np.array(slopes), axis=0), expected, rtol=0.01, atol=0.001)


SOFT = lj.LSVIUCB(temperature=0.1)
REFUSED = {
    "a greedy agent": (lambda x: (DENSE, lj.LSVIUCB(x)), "regret", "bonus_scale.*temperature="),
    "its features, although its rewards have a slope": (
        lambda x: (DENSE.with_features(x * SHOWN).with_rewards(x * DENSE.rewards), lj.LSVIUCB()),
        "regret",
        "with env.features, so.*temperature=",
    ),
    "what was received": (
        lambda x: (DENSE, SOFT.replace(ridge=x)),
        "cumulative_reward",
        "cumulative_reward cannot move.*expected_regret",
    ),
    "a schedule": (
        lambda x: (DENSE, SOFT.replace(ridge=x, replan_determinant=x)),
        "regret",
        "with agent.replan_determinant, so",
    ),
    "a simulator": (
        lambda x: (as_simulator(DENSE), SOFT.replace(ridge=x)),
        "cumulative_reward",
        "simulator.*expected_regret",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_slope_that_could_only_be_zero_is_refused(case):
    made, name, message = REFUSED[case]

    def last(x):
        return run(*made(x), KEY)[name][-1]

    for x64, function in ((False, jax.jit(last)), (True, last)):
        with jax.enable_x64(x64), pytest.raises(TypeError, match=message):
            jax.eval_shape(jax.grad(function), 2.0)
    jax.eval_shape(jax.grad(lambda x: x * last(jax.lax.stop_gradient(x))), 2.0)


def test_there_is_no_second_derivative():
    slope = jax.grad(lambda x: run(DENSE, SOFT.replace(ridge=x), KEY)["regret"][-1])
    with pytest.raises(TypeError, match="no second derivative"):
        jax.eval_shape(jax.grad(slope), 2.0)


@pytest.mark.parametrize(
    "table", [SHOWN, RNG.random((H, S, A, 7)), np.eye(S * A).reshape(S, A, -1)], ids=np.shape
)
def test_other_features_leave_the_process_as_it_is(table):
    seen, uniform = DENSE.with_features(SHOWN[..., :2]).with_features(table), np.ones((S, A)) / A
    np.testing.assert_array_equal(seen.features, table)
    assert (seen.dim, seen.task.tabular) == (table.shape[-1], table.shape[-1] == S * A)
    np.testing.assert_allclose(seen.optimal_q, DENSE.optimal_q)
    np.testing.assert_allclose(lj.occupancy(seen, uniform), lj.occupancy(DENSE, uniform))
    tables = lj.from_tables(table_of(DENSE), DENSE.rewards, features=table)
    xr.testing.assert_allclose(lj.theory.linearity(seen), lj.theory.linearity(tables), atol=1e-6)
    assert not hasattr(seen, "transition_factors")


@pytest.mark.parametrize(
    "table", [SHOWN[1:], SHOWN[..., :0], np.ones((3, S, A, 2)), SHOWN + np.nan]
)
def test_features_that_do_not_fit_are_refused(table):
    with pytest.raises(ValueError, match="features"):
        DENSE.with_features(table)


def test_a_sweep_of_both_is_stored_and_resumed_and_cools_to_the_greedy_one(tmp_path):
    mdp, options = DENSE.with_features(WIDE), {"seeds": 4, "out": tmp_path}
    options["grid"] = {"temperature": [1e-60, 1e6]}
    sweep(mdp, lj.LSVIUCB(cap=np.inf), episodes=5, **options)
    cold, hot = final(sweep(mdp, lj.LSVIUCB(cap=np.inf), episodes=EPISODES, **options))
    tables = lj.from_tables(table_of(DENSE), DENSE.rewards, features=WIDE)
    greedy = sweep(tables, lj.LSVIUCB(cap=np.inf), episodes=EPISODES, seeds=4)
    np.testing.assert_allclose(cold, final(greedy), rtol=1e-4)
    uniform = lj.optimal_value(DENSE) - lj.policy_value(DENSE, np.ones((S, A)) / A)
    np.testing.assert_allclose(hot, EPISODES * uniform, rtol=1e-3)
    other = lj.LinearMDP(DENSE.features[::-1], DENSE.transition_factors, DENSE.reward_weights)
    for changed in (DENSE.with_features(SHOWN), other.with_features(WIDE)):
        with pytest.raises(ValueError, match=r"different experiment.*features"):
            sweep(changed, lj.LSVIUCB(cap=np.inf), episodes=EPISODES, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a best value lies on the edge")
def test_compare_and_tune_choose_a_temperature():
    mdp, agent = DENSE.with_features(WIDE), lj.LSVIUCB(cap=np.inf, temperature=1)
    options = {"episodes": EPISODES, "progress": False}
    tuned = lj.tune(mdp, agent, fields=["temperature"], budget=64, evaluation_runs=4, **options)
    assert tuned.agent.temperature < 0.5
    study = lj.compare(
        {"seen": mdp}, {"soft": (agent, {"temperature": [0.03, 9]})}, seeds=4, **options
    )
    assert "0.03" in study.table.to_string()


@pytest.fixture
def short_form(tmp_path, monkeypatch):
    def main(name, constants, **sizes):
        script = runpy.run_path(str(Path(__file__).parents[1] / f"examples/{name}.py"))
        script["main"].__globals__.update(constants)
        found = script["main"](**sizes)
        assert Path(f"{name}.png").exists()
        return found

    monkeypatch.chdir(tmp_path)
    return main


@pytest.mark.slow
def test_a_few_steps_of_training_improve_features_from_images(short_form):
    regret = short_form("image_features", {}, steps=30, instances=8)
    assert regret["true features"] < regret["learnt"] < 0.8 * regret["untrained"]


@pytest.mark.slow
def test_each_gradient_trains_the_bonus_its_own_way(short_form):
    regret = short_form("learnt_bonus", {"EPISODES": 100, "RUNS": 8}, steps=3, instances=4)["final"]
    assert regret.notna().all()
    assert regret.nunique() == 4
    assert regret.idxmin() == "tuned LSVI-UCB"
