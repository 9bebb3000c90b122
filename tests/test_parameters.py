"""`env` as a function of named parameters."""

import functools
import gc
import json
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from support import final, sweep
from tunable import CHOICE, Aim, Idle, walk

import lsvi_jax as lj

UCB, KEY, SIZES = lj.LSVIUCB(0.3, 0.1), jax.random.key(0), {"episodes": 20, "seeds": 3}
IDLE, TOLL = Idle(), 1.0


def choice(prize, instances=None):
    def one(scale):
        return lj.from_tables(np.ones((1, 2, 1)), np.array([[0.0, scale * prize]]), horizon=3)

    return one(1) if instances is None else [one(i + 1) for i in range(instances)]


def test_a_finite_model_for_each_value(tmp_path, compilations):
    unit = final(sweep(CHOICE, Aim(), **SIZES)).mean().item()
    compilations.clear()
    grid = {"odds": [[1.0] * 3, [3.2] * 3], "prize": [0.5, 0.25]}
    result = sweep(choice, Aim(), grid=grid, out=tmp_path, **SIZES)
    assert not compilations
    assert result.regret.dims == ("odds", "prize", "seed", "episode")
    assert result.attrs["problem_parameters"] == "prize"
    np.testing.assert_allclose(result.optimal_value, [1.5, 0.75])
    expected = unit * np.outer([1, 2.1 / 4.3], [0.5, 0.25])
    np.testing.assert_allclose(final(result).mean("seed"), expected, rtol=1e-5)
    assert lj.load(tmp_path).identical(result)
    # Each row is compared with the first of its own problem.
    differences = lj.summary(result)["difference"].values
    np.testing.assert_allclose(differences[2:], expected[1] - expected[0], rtol=1e-5)
    with pytest.raises(ValueError, match="different experiment"):
        sweep(lambda prize: choice(2 * prize), Aim(), grid=grid, out=tmp_path, **SIZES)


def test_a_function_may_make_a_family():
    result = sweep(
        functools.partial(choice, instances=2), Aim(), grid={"prize": [0.1, 0.3]}, **SIZES
    )
    assert result.optimal_value.dims == ("instance", "prize")
    np.testing.assert_allclose(result.optimal_value, [[0.3, 0.9], [0.6, 1.8]])
    shares = (final(result) / result.optimal_value).values
    np.testing.assert_allclose(shares, shares[0, 0, 0], rtol=1e-5)


def test_text_as_a_parameter(tmp_path):
    def named(size):
        return choice({"small": 0.1, "large": 1.0}[size])

    sweep(named, Aim(), grid={"size": ["small", "large"]}, out=tmp_path, **SIZES)
    assert lj.load(tmp_path).optimal_value.sel(size="large") == 3


@pytest.mark.slow
def test_widths_share_one_compilation_and_equal_separate_sweeps(compilations):
    sweep(walk, UCB, grid={"width": [0.4]}, **SIZES)
    compilations.clear()
    widths = np.geomspace(0.125, 4, 16)
    result = sweep(walk, UCB, grid={"ridge": [0.1, 1], "width": widths}, **SIZES)
    assert not compilations
    assert len(np.unique(final(result).sel(ridge=0.1).mean("seed"))) > 3
    alone = sweep(walk(widths[0]), UCB, **SIZES)
    np.testing.assert_allclose(result.regret[0, 0], alone.regret, atol=1e-4)


@pytest.mark.slow
def test_a_size_compiles_for_each_value_and_the_rest_stays_traced(compilations):
    grid = {"steps": [2, 3], "toll": [0.5, 2.0]}
    result = sweep(walk, IDLE, grid=grid, **SIZES)
    expected = [[20 * (toll + steps * toll**2) for toll in grid["toll"]] for steps in grid["steps"]]
    np.testing.assert_allclose(final(result).mean("seed"), expected)
    compilations.clear()
    sweep(walk, IDLE, grid=grid | {"toll": [0.7]}, **SIZES)
    assert not compilations
    with pytest.raises(ValueError, match="needs models of equal shapes"):
        sweep(walk, IDLE, grid=grid, keep=["trajectories"], **SIZES)


@pytest.mark.slow
def test_an_identical_simulator_compiles_nothing_and_is_not_kept(compilations):
    first = walk(0.125)
    expected, gone = sweep(first, UCB, **SIZES), weakref.ref(first)
    del first
    compilations.clear()
    assert sweep(walk(0.125), UCB, **SIZES).identical(expected)
    assert not compilations
    gc.collect()
    assert gone() is None


@pytest.mark.slow
@pytest.mark.parametrize("agent", [IDLE, UCB], ids=["own", "built in"])
def test_a_changed_global_is_never_stale(agent, monkeypatch):
    toll = jax.jit(lambda s: s - TOLL)  # JAX would remember this trace

    def reading():
        functions = lambda k: 0, lambda k, s, a, h: (s, toll(s), False), lj.features.one_hot(1, 2)
        return lj.Simulator(*functions, horizon=1, optimal_value=0)

    kept = reading()
    assert (final(sweep(kept, agent, **SIZES)) == 20).all()
    monkeypatch.setitem(globals(), "TOLL", 2.0)
    for model in (reading(), kept):
        assert (final(sweep(model, agent, **SIZES)) == 40).all()


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_the_derivative_in_a_simulator_s_parameter(transform):
    def regret(toll):
        settings = {"episodes": 2, "runs": 4000, "smoothing": {"toll": 0.3}}
        return lj.expected_regret(walk, IDLE, KEY, parameters={"toll": toll}, **settings)

    # A run's regret is 2·(t + 3t²), and t = 0.5·exp(0.3ε) has lognormal moments.
    first, second = np.exp(0.3**2 / 2), np.exp(2 * 0.3**2)
    value, slope = transform(jax.value_and_grad(regret))(0.5)
    assert value == pytest.approx(2 * (0.5 * first + 0.75 * second), rel=0.02)
    assert slope == pytest.approx(2 * (first + 3 * second), rel=0.1)


@pytest.mark.slow
def test_the_derivative_in_a_finite_model_s_parameter():
    def regret(prize):
        settings = {"episodes": 20, "runs": 400, "smoothing": {"prize": 0.1}}
        return lj.expected_regret(choice, Aim(), KEY, parameters={"prize": prize}, **settings)

    value, slope = jax.value_and_grad(regret)(0.5)
    unit = final(sweep(CHOICE, Aim(), **SIZES)).mean().item() * np.exp(0.1**2 / 2)
    assert value == pytest.approx(0.5 * unit, rel=0.01)
    assert slope == pytest.approx(unit, rel=0.3)
    with pytest.raises(TypeError, match="not into NumPy"):
        jax.jit(regret)(0.5)


@pytest.mark.slow
def test_a_finite_model_written_in_jax_is_built_for_all_runs_at_once():
    calls = []

    def arms(prize):
        calls.append(prize)
        return lj.from_tables(jnp.ones((1, 2, 1)), prize * jnp.array([[0, 1]]), horizon=3)

    def regret(env, prize):
        settings = {"episodes": 20, "runs": 64, "smoothing": {"prize": 0.1}}
        return lj.expected_regret(env, Aim(), KEY, parameters={"prize": prize}, **settings)

    expected = jax.value_and_grad(functools.partial(regret, choice))(0.5)  # run by run
    for transform in (lambda f: f), jax.jit:
        found = transform(jax.value_and_grad(functools.partial(regret, arms)))(0.5)
        np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert len(calls) < 10


@pytest.mark.slow
def test_tuning_a_parameter(tmp_path):
    settings = {"episodes": 20, "budget": 40, "evaluation_runs": 3, "progress": False}
    settings |= {"parameters": {"toll": 2}, "bounds": {"toll": (0.5, 4)}, "fields": []}
    found = lj.tune(walk, IDLE, out=tmp_path, **settings)
    assert found.parameters == {"toll": 0.5}
    assert (found.before.mean, found.after.mean) == (20 * (2 + 12), 20 * (0.5 + 0.75))
    landscape = found.landscape(points=3)
    np.testing.assert_allclose(landscape, 20 * (landscape.toll + 3 * landscape.toll**2), rtol=1e-5)
    xr.testing.assert_identical(
        lj.tune(walk, IDLE, out=tmp_path, **settings).history, found.history
    )
    with pytest.raises(TypeError, match="not into NumPy, a size"):
        lj.tune(lambda n: walk(steps=int(n)), IDLE, episodes=2, budget=4, parameters={"n": 3})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a best value lies on the edge")
def test_compare_shares_the_compilation_and_lets_agents_choose_features(tmp_path, compilations):
    sweep(walk, UCB, grid={"width": [0.4]}, **SIZES)
    compilations.clear()
    settings = SIZES | {"selection_seeds": 3, "progress": False}
    study = lj.compare({"walk": (walk, {"width": [0.2, 3.0]})}, {"UCB": UCB}, **settings)
    assert not compilations
    assert list(study.table["width"]) == [0.2, 3.0]
    agents = {"narrow": (UCB, {"width": [0.2, 0.3]}), "wide": (UCB, {"width": [3.0]})}
    chosen = lj.compare({"walk": walk}, agents, out=tmp_path, **settings)
    assert chosen.table["final"][1] == study.table["final"][1]
    assert chosen.table["pairs"][1] == 3
    assert lj.load(tmp_path).table.equals(chosen.table)
    with pytest.raises(ValueError, match="would change the problem's optimal value"):
        lj.compare({"choice": choice}, {"aim": (Aim(), {"prize": [0.1, 1]})}, **settings)


@pytest.mark.slow
def test_from_the_command_line(cli):
    words = (
        "run tunable:walk --episodes 20 --seeds 3 --grid toll=0.5,2 --agent tunable:Idle --out a"
    )
    assert cli(words)[0] == 0
    np.testing.assert_allclose(final(lj.load("a")).mean("seed"), [25, 280])
    assert "given in two ways" in cli(f"{words} --env-arg toll=1")[2]
    words = "tune tunable:walk --episodes 20 --budget 40 --evaluation-runs 3 --parameter toll=2"
    assert cli(f"{words} --agent tunable:Idle --fields toll --bounds toll=0.5:4 --out t")[0] == 0
    assert json.loads(Path("t/tuning.json").read_text())["parameters"] == {"toll": 0.5}


@pytest.mark.parametrize(
    ("env", "grid", "message"),
    [
        (choice, {}, r"cannot be called as env\(\)"),
        (choice, {"prize": [1, 1]}, "distinct"),
        (choice, {"prize": [1, jnp.nan]}, "NaN"),
        (choice, {"prize": [1], "price": [1]}, "cannot vary 'price'"),
        (choice, {"prize": [1], "instances": [1, 2]}, "equally many instances"),
        (lambda odds: CHOICE, {"odds": [1]}, "both env and an agent"),
        (lambda seed: CHOICE, {"seed": [1]}, "let env return a list"),
        (lambda step: CHOICE, {"step": [1]}, "has its own 'step'"),
        (CHOICE, {"prize": [1]}, "let env be a function"),
    ],
)
def test_bad_input_names_the_cause(env, grid, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(env, Aim(), grid=grid, **SIZES)
