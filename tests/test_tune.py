import functools
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from support import DENSE, RIVER
from test_cluster import connected
from tunable import CHOICE, TARGET, Aim, miss_chances

import lsvi_jax as lj
from lsvi_jax.sweeps.engine import Engine

tune = functools.partial(lj.tune, progress=False)
QUICK = {"episodes": 40, "budget": 50, "evaluation_runs": 8}


@pytest.mark.slow
@pytest.mark.optimised
def test_river_swim_reaches_its_target():
    # About one run in a hundred has ten times the regret, so a few would judge by luck.
    found = tune(RIVER, lj.LSVIUCB(1, 1), episodes=1000, budget=640, evaluation_runs=512)
    assert found.before.mean == pytest.approx(3198, rel=0.02)  # the prototype's figure
    assert found.after.low < found.after.mean < found.after.high < 180
    assert found.runs == found.history["runs"][-1] == 640
    path = found.plot().axes[1].lines[0]
    np.testing.assert_array_equal(path.get_ydata(), found.history["bonus_scale"])
    along = found.plot(found.landscape("bonus_scale", points=2)).axes[1]
    assert along.get_title() == f"landscape at ridge = {found.history['ridge'][-1].item():.3g}"


def test_the_same_seed_gives_the_same_answer():
    a, b, c = (tune(DENSE, lj.LSVIUCB(), seed=seed, **QUICK) for seed in (1, 1, 2))
    xr.testing.assert_identical(a.history, b.history)
    assert (a.agent, a.after) == (b.agent, b.after)
    assert a.agent != c.agent
    assert a.runs == 48


def test_any_optimiser_follows_the_slope_within_the_bounds():
    settings = {"fields": ["bonus_scale"], "bounds": {"bonus_scale": (1.5, 3)}}
    found = tune(DENSE, lj.LSVIUCB(2, 0.1), optimizer=optax.sgd(0.5), **settings, **QUICK)
    path = found.history
    steps = np.exp(-0.5 * path["bonus_scale_slope"] / path["value"])
    expected = np.clip(path["bonus_scale"] * steps, 1.5, 3)
    np.testing.assert_allclose(path["bonus_scale"][1:], expected[:-1])
    assert path["bonus_scale"].min() == 1.5
    assert found.agent.ridge == 0.1


def test_multi_steps_moves_by_the_mean_of_two_slopes():
    optimizer = optax.MultiSteps(optax.sgd(0.5), 2)
    path = tune(DENSE, lj.LSVIUCB(2), optimizer=optimizer, fields=["bonus_scale"], **QUICK).history
    slope = (path["bonus_scale_slope"] / path["value"])[:2].mean().item()
    np.testing.assert_allclose(path["bonus_scale"][:3], [2, 2, 2 * np.exp(-0.5 * slope)])


@pytest.mark.slow
@pytest.mark.parametrize("agent", [lj.EpsilonGreedy(0.9), lj.RLSVI(5), lj.LSVIPHE(5)], ids=repr)
def test_every_agent_can_be_tuned(agent):
    assert tune(DENSE, agent, episodes=200, budget=200).change.high < 0


@pytest.mark.slow
def test_per_step_scales():
    agent = lj.LSVIUCB(3, 0.1, step_scales=np.ones(4))
    found = tune(DENSE, agent, episodes=200, budget=200, fields=["step_scales"])
    assert len(np.unique(found.agent.step_scales)) == 4
    assert found.change.high < 0
    assert found.plot().axes[-1].get_ylabel() == "step_scales"


@pytest.mark.slow
def test_a_family_is_judged_on_fresh_instances():
    asked = []

    def make(seed):
        asked.append(seed)
        return lj.envs.random_linear(5, 3, 4, 4, seed=seed)

    found = tune(make, lj.LSVIUCB(), held_out=4, **QUICK)
    assert len(asked) == len(set(asked)) == 4 + 48 // 2
    assert "on 4 fresh instances" in repr(found)
    family = [make(seed) for seed in range(8)]
    judged = tune(family, lj.LSVIUCB(), **QUICK).evaluation["optimal_value"]
    np.testing.assert_array_equal(judged, [lj.optimal_value(mdp) for mdp in family[-2:]])


@pytest.mark.slow
def test_a_field_of_any_shape_finds_a_target_of_either_sign():
    found = tune(CHOICE, Aim(), episodes=1, budget=1200, fields=["point"], evaluation_runs=2)
    np.testing.assert_allclose(found.agent.point, TARGET, atol=0.15)
    assert found.history["point"].dims == ("iteration", "point_axis_0", "point_axis_1")
    assert found.plot().axes[-1].get_ylabel() == "tuned point"


def test_bounds_let_a_positive_start_cross_zero():
    start, bounds = Aim(np.ones((3, 2))), {"point": (-1.5, 3)}
    found = tune(CHOICE, start, episodes=1, budget=800, fields="point", bounds=bounds)
    np.testing.assert_allclose(found.agent.point, TARGET.clip(-1.5), atol=0.3)


@pytest.mark.slow
def test_slopes_from_cosine_modes_against_finite_differences():
    agent, still = Aim(odds=np.array([0.3, 1, 4])), optax.sgd(0.0)
    settings = {"episodes": 1, "budget": 40000, "batch": 2000, "evaluation_runs": 2}
    slopes = tune(CHOICE, agent, fields="odds", optimizer=still, **settings).history["odds_slope"]
    # The docs' noise: each entry's logarithm is normal, with this standard deviation.
    waves = np.cos(np.pi * np.outer(np.arange(3) + 0.5, [1, 2]) / 3) * 0.3 / [1, 2]
    spread = 0.3 * np.sqrt(1 + (waves**2).sum(axis=1))
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)
    odds = agent.odds * np.exp(nodes[:, None] * spread)
    up, down = (weights @ miss_chances(agent.point, odds * np.exp(d)) for d in (1e-4, -1e-4))
    expected, error = (up - down) / 2e-4 / weights.sum(), slopes[:-1].std("iteration") / 19**0.5
    assert (abs(slopes[:-1].mean("iteration") - expected) < 4 * error).all()
    assert error.max() < 0.15 * abs(expected).max()


STORED = {"episodes": 2, "budget": 40, "evaluation_runs": 2}


class Well(Aim):
    """Regret is flat but for a well around `scale` = 30. Above 200 a run fails."""

    scale: float = 10.0

    def plan(self, task, state, key):
        miss = jnp.minimum(0.9, 0.1 + jnp.log(self.scale / 30) ** 2 / 8)
        miss = jnp.where(self.scale > 200, jnp.nan, miss)
        return lj.Plan.from_probabilities(jnp.tile(jnp.stack([miss, 1 - miss]), (3, 1, 1)))


WIDE = {"episodes": 1, "budget": 160, "fields": "scale", "evaluation_runs": 2}


def test_the_search_leaves_a_plateau_passes_failures_and_resumes(tmp_path, played):
    found = tune(CHOICE, Well(scale=3e-4), out=tmp_path, **WIDE)
    assert found.agent.scale == pytest.approx(30, rel=0.1)
    assert found.history["value"][:20].isnull().any()
    np.testing.assert_array_equal(found.history["scale_slope"][:40].isnull(), np.arange(40) < 20)
    again = tune(CHOICE, Well(scale=3e-4), out=tmp_path, **WIDE)
    assert sum(played) == 160 + 2 * 2
    for other in (again, lj.load(tmp_path)):
        xr.testing.assert_allclose(other.history, found.history)
    bounded = tune(CHOICE, Well(scale=0.01), bounds={"scale": (0.01, 5)}, **WIDE)
    assert bounded.history["scale"].max() == bounded.agent.scale == 5


def test_a_tuning_that_began_without_a_search_carries_on_without(tmp_path):
    adam = optax.adam(optax.cosine_decay_schedule(0.6, 40, alpha=0.05), b1=0.5, b2=0.7)
    stored = tune(CHOICE, Well(scale=5), optimizer=adam, out=tmp_path, **WIDE).history
    assert stored["scale_slope"][:40].notnull().all()
    xr.testing.assert_identical(tune(CHOICE, Well(scale=5), out=tmp_path, **WIDE).history, stored)


def test_an_interrupted_tuning_resumes(tmp_path, played, monkeypatch):
    expected, advance = tune(CHOICE, Aim(), **STORED), Engine.advance

    def interrupted(*arguments):
        if sum(played) >= 3 * 4 * 2:
            raise KeyboardInterrupt
        return advance(*arguments)

    played.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            tune(CHOICE, Aim(), out=tmp_path, **STORED)
    for _ in range(2):
        found = tune(CHOICE, Aim(), out=tmp_path, **STORED)
        xr.testing.assert_identical(found.history, expected.history)
        assert found.after == expected.after
        assert sum(played) == (40 + 2 * 2) * 2  # nothing was played twice
    for change in ({"seed": 1}, {"optimizer": optax.sgd(1.0)}, {"agent": Aim(odds=(1, 1, 2))}):
        with pytest.raises(ValueError, match="holds a different experiment"):
            tune(**{"env": CHOICE, "agent": Aim(), "out": tmp_path, **STORED} | change)
    with pytest.raises(ValueError, match=r"budget\D+40\D+80"):
        tune(CHOICE, Aim(), out=tmp_path, **STORED | {"budget": 80})
    xr.testing.assert_allclose(lj.load(tmp_path).history, expected.history)
    (tmp_path / "descent.npz").write_bytes(b"PK")
    with pytest.raises(ValueError, match="is damaged"):
        tune(CHOICE, Aim(), out=tmp_path, **STORED)


def test_a_stored_sample_resumes(tmp_path, played):
    """It holds the first five of twelve iterations."""
    shutil.copy(Path(__file__).parent / "samples/descent2.npz", tmp_path / "descent.npz")
    found = tune(DENSE, lj.LSVIUCB(), out=tmp_path, **QUICK)
    assert sum(played) == ((2 + 7) * 4 + 2 * 8) * 40  # two stored iterations are replayed
    xr.testing.assert_allclose(found.history, tune(DENSE, lj.LSVIUCB(), **QUICK).history, rtol=1e-4)


def test_tuning_stays_within_the_accuracy_promise():
    settings = {"fields": "ridge", "optimizer": optax.sgd(0.0), **QUICK}
    least = (DENSE.features**2).sum(axis=-1).max() / 1e9
    found = tune(DENSE, lj.LSVIUCB(0.3, 1.01 * least), **settings)  # smoothing would leave it
    assert np.isfinite(found.history["value"][:-1]).all()


@pytest.mark.slow
def test_a_switching_model_has_dynamic_regret():
    swapped = lj.from_tables(np.ones((1, 2, 1)), np.array([[1.0, 0.0]]), horizon=3)
    model, start = lj.switching([CHOICE, swapped], at=[1]), Aim()
    found = tune(model, start, episodes=4, budget=80, fields="odds", evaluation_runs=2)
    miss = miss_chances(start.point, start.odds).sum()
    assert found.before.mean == pytest.approx(miss + 3 * (3 - miss), rel=1e-5)
    assert found.history["value"][0] == pytest.approx(found.before.mean, rel=0.02)
    assert (found.agent.odds < 0.2).all()  # missing is right for most of the run


@pytest.mark.slow
@pytest.mark.optimised
def test_on_a_cluster(played):
    with connected(n_workers=1) as client:
        found = tune(DENSE, lj.LSVIUCB(), client=client, **QUICK)
    assert not played
    xr.testing.assert_identical(found.history, tune(DENSE, lj.LSVIUCB(), **QUICK).history)


@pytest.mark.filterwarnings("ignore:tuning tries")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bounds": {"ridge": (1, 0.1)}}, "0 < low < high"),
        ({"bounds": {"ridge": (1, 2)}}, "outside its bounds"),
        ({"bounds": {"beta": (1, 2)}}, "bounds names 'beta'"),
        ({"fields": ["replan_every"]}, "cannot be tuned: the tunable fields"),
        ({"agent": lj.LSVIUCB(0)}, "bonus_scale cannot be tuned from 0"),
        ({"additive": ["ridge"]}, "must be positive, so it cannot be additive"),
        ({"parameters": {"width": 1}}, "needs env to be a function"),
        ({"device": "tpu"}, "device must be"),
        ({"max_memory": 100}, "Raise max_memory"),
        ({"batch": 3}, "must be even"),
        ({"optimizer": "adam"}, "optax optimiser"),
        ({"optimizer": optax.lbfgs()}, "A line search needs more evaluations"),
        ({"optimizer": optax.lookahead(optax.sgd(1), 2, 0.5)}, "lookahead a second point"),
        ({"agent": lj.LSVIUCB(1, 1e-300)}, "Q is accurate only while"),
        ({"agent": lj.LSVIUCB(1e300, cap=np.inf)}, "gradient is not finite"),
    ],
)
def test_bad_input_names_the_cause(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tune(**{"env": DENSE, "agent": lj.LSVIUCB(), **QUICK} | change)


@pytest.mark.slow
def test_a_tuning_that_ends_worse_than_it_began_keeps_the_start(tmp_path):
    uphill = {
        "fields": ["bonus_scale"],
        "optimizer": optax.scale(2.0),
        "bounds": {"bonus_scale": (1, 9)},
    }
    sizes = {"episodes": 200, "budget": 40, "evaluation_runs": 16}
    tuned = tune(DENSE, lj.LSVIUCB(2, 0.1), out=tmp_path, **sizes, **uphill)
    for result in (tuned, lj.load(tmp_path)):
        assert result.history["bonus_scale"][-2] > 3
        assert result.agent.bonus_scale == result.history["bonus_scale"][-1] == 2
        assert result.rejected.low > result.before.high
        assert (result.after, result.change) == (result.before, (0, 0, 0))
        assert "the start is kept" in repr(result)
