"""Interactions and measures on the command line and in a study file, against sums on paper."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import sweep

import lsvi_jax as lj

SIZES = "--episodes 10 --seeds 2 --no-progress"
TOLLS = """
import jax.numpy as jnp
import lsvi_jax as lj

class Toll(lj.Interaction):
    price: float = 1.0

    def init(self, agent, key, *, episodes):
        return jnp.zeros(())

    def step(self, agent, state, key):
        miss = jnp.log(agent.bonus_scale / self.price) ** 2
        return state, {"paid": self.price, "miss": 1 + miss}

calls = []
def make(seed=0, times=1):
    calls.append(seed)
    return Toll(times * (seed + 1.0))

one, several = Toll(2.0), [Toll(2.0), Toll(3.0)]
"""


@pytest.fixture(autouse=True)
def _tolls(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("tolls.py").write_text(TOLLS)
    yield
    sys.modules.pop("tolls", None)


@pytest.mark.parametrize(
    ("words", "prices"),
    [
        ("one", 2),
        ("several", [2, 3]),
        ("Toll --env-arg price=4", 4),
        ("one --env-arg price=5", 5),
        ("make --instances 2 --env-arg times=3", [3, 6]),
        ("make --grid times=2,7", [2, 7]),
        ("make --grid price=2,7", [2, 7]),
        ("make --grid times=1,2 --env-arg price=9", [9, 9]),
    ],
)
def test_every_way_to_name_an_interaction(cli, words, prices):
    assert cli(f"run tolls:{words} {SIZES} --measure paid --out a")[::2] == (0, "")
    paid = lj.load("a")["paid"].isel(episode=-1, seed=0)
    np.testing.assert_allclose(paid, np.multiply(10, prices))
    table = pd.read_csv("a/summary.csv")
    assert set(table["measure"]) == {"cumulative paid"}
    assert table["final"].mean() == pytest.approx(10 * np.mean(prices))
    if words == "make --grid price=2,7":  # a function may draw at random, so it is called once
        assert sys.modules["tolls"].calls == [0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tolls:make --grid cost=1,2", "no 'cost'; it has seed, times, price. An agent's fields"),
        ("tolls:one --horizon 3", "no 'horizon'; it has price"),
        ("tolls:one --env-arg price=1 --grid price=2,3", "given in two ways"),
        ("tolls:one --continuing", "Continuing needs a finite model"),
        ("image-lock --continuing", "Continuing needs a finite model"),
        ("tolls:none", "has no attribute 'none'"),
    ],
)
def test_bad_input_gets_one_message(cli, words, message):
    status, out, err = cli(f"run {words} {SIZES} --out a")
    assert (status, out, err.count("\n"), Path("a").exists()) == (1, "", 1, False)
    assert message in err


STUDY = """
episodes = 10
seeds = 2
selection_seeds = 2
measure = ["miss", "paid"]
[problems.Toll]
env = "tolls:one"
grid.price = [1, 4]
[agents.UCB]
agent = "lsvi-ucb"
bonus_scale = [0.5, 1, 4, 9]
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a best value lies on the edge")
def test_a_study_chooses_by_the_file_s_measure_or_the_flag_s(cli):
    Path("study.toml").write_text(STUDY)
    assert cli("compare study.toml --out a --no-progress")[0] == 0
    table = pd.read_csv("a/table.csv")[["bonus_scale", "miss_final", "paid_final"]]
    assert table.values.tolist() == [[1, 10, 10], [4, 10, 40]]
    assert cli("compare study.toml --out b --no-progress --maximize miss")[0] == 0
    assert pd.read_csv("b/table.csv")["bonus_scale"].tolist() == [9, 0.5]


@pytest.mark.slow
def test_tune_follows_the_measure_and_moves_only_the_fields_named(cli):
    words = "tune tolls:one --episodes 10 --budget 160 --evaluation-runs 2 --measure miss"
    assert cli(f"{words} --fields bonus_scale --out a")[0] == 0
    stored = json.loads(Path("a/tuning.json").read_text())
    assert stored["agent"]["bonus_scale"] == pytest.approx(2, rel=0.1)
    assert stored["parameters"] == {}
    assert cli(f"{words} --fields price --parameter price=1 --bonus-scale 3 --out b")[0] == 0
    stored = json.loads(Path("b/tuning.json").read_text())
    assert stored["parameters"]["price"] == pytest.approx(3, rel=0.1)


@pytest.mark.slow
def test_a_stream_counts_steps(cli):
    stream = lj.interactions.Continuing(lj.envs.river_swim(horizon=3))
    expected = sweep(stream, lj.LSVIUCB(), episodes=10, seeds=2)
    status, out, _ = cli(f"run river-swim --horizon 3 --continuing {SIZES} --out a")
    assert (status, "steps" in out, "episodes" in out) == (0, True, False)
    xr.testing.assert_equal(lj.load("a"), expected)
    assert pd.read_csv("a/summary.csv")["steps"].item() == 30

    problem = '[problems.P]\nenv = "river-swim"\nhorizon = 3\ncontinuing = true\n'
    text = f'episodes = 10\nseeds = 2\n{problem}[agents.A]\nagent = "lsvi-ucb"'
    Path("study.toml").write_text(text)
    assert cli("compare study.toml --out b --no-progress")[0] == 0
    np.testing.assert_allclose(lj.load("b").results["P"]["regret"][0], expected["regret"])
    assert "30 steps" in Path("b/table.md").read_text("utf-8")
    Path("study.toml").write_text(text.replace("true", '"flase"'))
    assert "continuing must be true or false" in cli("compare study.toml --out c")[2]
