import functools

import numpy as np
import optax
import pytest
import xarray as xr
from support import DENSE, RIVER

import lsvi_jax as lj

tune = functools.partial(lj.tune, progress=False)
QUICK = {"episodes": 40, "budget": 50, "evaluation_runs": 8}


def test_river_swim_reaches_its_target():
    found = tune(RIVER, lj.LSVIUCB(1, 1), episodes=1000, budget=640)
    assert found.before.mean == pytest.approx(3198, rel=0.02)  # the prototype's figure
    assert found.after.low < found.after.mean < found.after.high < 180
    assert found.runs == found.history["runs"][-1] == 640
    path = found.plot().axes[1].lines[0]
    np.testing.assert_array_equal(path.get_ydata(), found.history["bonus_scale"])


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


@pytest.mark.parametrize("agent", [lj.EpsilonGreedy(0.9), lj.RLSVI(5), lj.LSVIPHE(5)], ids=repr)
def test_every_agent_can_be_tuned(agent):
    assert tune(DENSE, agent, episodes=200, budget=200).change.high < 0


def test_per_step_scales():
    agent = lj.LSVIUCB(3, 0.1, step_scales=np.ones(4))
    found = tune(DENSE, agent, episodes=200, budget=200, fields=["step_scales"])
    assert len(np.unique(found.agent.step_scales)) == 4
    assert found.change.high < 0
    assert found.plot().axes[-1].get_ylabel() == "step_scales"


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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bounds": {"ridge": (1, 0.1)}}, "0 < low < high"),
        ({"bounds": {"ridge": (1, 2)}}, "outside its bounds"),
        ({"bounds": {"beta": (1, 2)}}, "bounds names 'beta'"),
        ({"fields": ["replan_every"]}, "cannot be tuned: the tunable fields"),
        ({"agent": lj.LSVIUCB(0)}, "bonus_scale cannot be tuned from 0"),
        ({"batch": 3}, "must be even"),
        ({"optimizer": "adam"}, "optax optimiser"),
        ({"agent": lj.LSVIUCB(1, 1e-300)}, "gradient is not finite"),
    ],
)
def test_bad_input_names_the_cause(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tune(**{"env": RIVER, "agent": lj.LSVIUCB(), **QUICK} | change)
