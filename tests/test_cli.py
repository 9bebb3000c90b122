import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import DENSE, RIVER, final, sweep, table_of

import lsvi_jax as lj
from lsvi_jax.cli import options

SIZES = "--episodes 30 --seeds 4 --no-progress"
LAKE = "gym:FrozenLake-v1 --horizon 6"


def test_run_and_report(cli):
    status, out, err = cli(f"run river-swim {SIZES} --bonus-scale 0.3 1 --ridge 1e-3 --out a")
    expected = sweep(
        RIVER, lj.LSVIUCB(ridge=1e-3), episodes=30, seeds=4, grid={"bonus_scale": [0.3, 1]}
    )
    assert (status, err) == (0, "")
    assert "95% confidence interval" in out
    xr.testing.assert_equal(lj.load("a"), expected)
    np.testing.assert_allclose(pd.read_csv("a/summary.csv")["final"], final(expected).mean("seed"))
    assert Path("a/regret.png").read_bytes().startswith(b"\x89PNG")

    assert cli(f"run river-swim {SIZES} --agent lsvi-ucb rlsvi --max-memory 50MB --out b")[0] == 0
    assert cli("report a b --band simultaneous --log")[0] == 0
    table = pd.read_csv("report.csv")
    assert table["sweep"].tolist() == ["a", "a", "b", "b"]
    np.testing.assert_allclose(table["difference"][1:], table["final"][1:] - table["final"][0])


@pytest.mark.slow
@pytest.mark.optimised
def test_frozen_lake_reaches_the_prototype_s_rate(cli):
    words = "run gym:FrozenLake-v1 --horizon 20 --episodes 20000 --seeds 8 --bonus-scale 0.1"
    assert cli(f"{words} --ridge 0.001 --out b")[0] == 0
    assert pd.read_csv("b/summary.csv")["late_rate"].item() == pytest.approx(0.02, abs=0.006)


def test_envs_lists_every_problem(cli):
    out = cli("envs")[1]
    assert all(name.replace("_", "-") in out for name in lj.envs.__all__)


def test_models_from_files_and_functions(cli):
    parts = {k: getattr(DENSE, k) for k in ("features", "transition_factors", "reward_weights")}
    np.savez_compressed("factors.npz", **parts)
    tables = {"transitions": table_of(RIVER)[0].swapaxes(0, 1), "rewards": RIVER.rewards[0]}
    np.savez("tables.npz", **tables, layout="action-first", horizon=[20.0])
    Path("my_models.py").write_text("from lsvi_jax.envs import river_swim as make")
    for name, mdp in (("factors.npz", DENSE), ("tables.npz", RIVER), ("my_models:make", RIVER)):
        assert cli(f"run {name} {SIZES} --out {name[:3]}")[0] == 0
        assert float(lj.load(name[:3])["optimal_value"]) == pytest.approx(lj.optimal_value(mdp))


@pytest.mark.slow
def test_tune(cli):
    words = "tune river-swim --episodes 50 --budget 16 --bounds ridge=1e-5:1"
    words += " --evaluation-runs 4 --cap inf --out t"
    status, out, _ = cli(words)
    stored = json.loads(Path("t/tuning.json").read_text(), parse_constant=pytest.fail)
    assert float(stored["agent"]["cap"]) == np.inf
    assert (status, stored["runs"], stored["format_version"]) == (0, 16, 3)
    assert "4 fresh seeds" in out
    assert pd.read_csv("t/history.csv")["ridge"].iloc[-1] == pytest.approx(stored["agent"]["ridge"])
    assert "already holds" in cli(words)[2]


@pytest.mark.slow
def test_check(cli):
    status, out, _ = cli("check linear-q-star --horizon 3 --episodes 10 --seeds 2 --out c")
    assert status == 0
    assert "holds  Q* is linear" in out
    assert "FAILS  transitions are linear" in out
    assert Path("c/check.png").exists()
    assert "different experiment" in cli("check river-swim --out c")[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"run riverswim {SIZES} --out a", "Choose from combination-lock"),
        (f"run river-swim {SIZES} --ridge 0 --out a", "ridge must be positive"),
        (f"run river-swim {SIZES} --epsilon 0.1 --out a", "lsvi-ucb has no 'epsilon'"),
        (f"run river-swim {SIZES} --env-arg depth=3 --out a", "has no 'depth'"),
        (f"run river-swim {SIZES} --shard 5/3 --out a", "between 0 and 3"),
        (f"run river-swim {SIZES} --max-memory lots --out a", "not a size"),
        (f"run river-swim {SIZES} --out broken.npz", "must be a directory"),
        (f"run gym:FrozenLake-v1 {SIZES} --out a", "needs --horizon"),
        (f"run missing.npz {SIZES} --out a", "No such file"),
        (f"run broken.npz {SIZES} --out a", "not a readable .npz"),
        (f"run pickled.npz {SIZES} --out a", "not a readable .npz"),
        (f"run partial.npz {SIZES} --out a", "lacks rewards"),
        (f"run no_module:f {SIZES} --out a", "No module named"),
        (f"run os:getcwd {SIZES} --out a", "env must be a LinearMDP"),
        ("run river-swim --episodes 1e3 --seeds 1e9 --out a", "cannot fit"),
        ("run river-swim --episodes many --seeds 1 --out a", "not a whole number"),
        ("run river-swim --episodes 1.000 --seeds 1 --out a", "could mean 1 or 1000"),
        (f"run river-swim {SIZES} --env-arg states=12.000 --out a", "could mean 12 or 12000"),
        (f"run river-swim {SIZES} --max-memory 1.000MB --out a", "could mean"),
        (f"run river-swim {SIZES} --horizon 3 --env-arg horizon=4 --out a", "disagree"),
        (f"run river-swim {SIZES} --ridge 1 --grid ridge=2,3 --out a", "given in two ways"),
        (f"run river-swim {SIZES} --grid replan_every=2,3 --out a", "cannot vary"),
        (f"run river-swim {SIZES} --agent ucb --out a", "or give module:Class"),
        (f"run river-swim {SIZES} --agent nowhere:Mine --out a", "cannot be loaded"),
        (f"run river-swim {SIZES} --agent os:getcwd --out a", "must be the class of an agent"),
        (f"run {LAKE} {SIZES} --env-arg is_slippery=flase --out a", "must be true or false"),
        (f"run {LAKE} {SIZES} --env-arg map_name=8X8 --out a", "map_name='8X8'"),
        ("report a", "holds no sweep"),
        ("tune river-swim --episodes 9 --budget 8 --bounds ridge=2:1", "0 < low < high"),
        ("tune river-swim --episodes 9 --budget 8 --optimizer newton", "no optimiser 'newton'"),
        ("check image-lock", "finite model"),
    ],
)
def test_bad_input_gets_one_message(cli, words, message):
    Path("broken.npz").write_bytes(b"PK\x03\x04")
    np.savez("pickled.npz", transitions=np.array([{}]))
    np.savez("partial.npz", transitions=np.ones((1, 1, 1)))
    status, out, err = cli(words)
    assert status
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert not Path("a").exists()


@pytest.mark.parametrize("fault", ["closed pipe", "ascii"])
@pytest.mark.slow
def test_a_fault_in_printing_loses_no_results(cli, monkeypatch, fault):
    reader, writer = os.pipe()
    if fault == "closed pipe":
        os.close(reader)
    with open(writer, "w", buffering=1, encoding="ascii") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert cli("check river-swim --episodes 30 --seeds 4 --out a --no-progress") == (0, "", "")
    assert Path("a/check.nc").is_file()
    if fault == "ascii":
        with open(reader) as printed:
            assert "30 episodes, \\u03b4 = " in printed.read()


@pytest.mark.slow
def test_a_progress_bar_without_a_reader_loses_no_results(cli, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    words = "tune river-swim --episodes 50 --budget 16 --evaluation-runs 4 --out t"
    with open(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        assert cli(words)[0] == 0
    assert json.loads(Path("t/tuning.json").read_text())["runs"] == 16


@pytest.mark.parametrize("word", ["FALSE", "False", "false", "no", "Off", "0"])
def test_every_way_to_ask_for_the_dry_lake(word):
    parser = argparse.ArgumentParser()
    options.add_env_arguments(parser)
    arguments = parser.parse_args(f"{LAKE} --env-arg is_slippery={word}".split())
    lake = options.problem_from(arguments).make()
    assert lj.optimal_value(lake) == 1  # the goal is six sure steps away


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("NONE", None),
        ("-Inf", -np.inf),
        ("[True, 1]", [True, 1]),
        ("['SF', 'FG']", ["SF", "FG"]),
        ('"false"', "false"),
        ("0,5", "0,5"),
        ("8x8", "8x8"),
    ],
)
def test_values_as_people_type_them(text, value):
    assert options.typed_value(text) == value


MINE = """
from lsvi_jax import LSVIUCB
from lsvi_jax.agents.fields import POSITIVE, traced

class Mine(LSVIUCB):
    boost: float = traced(default=1.0, valid=POSITIVE)

    def _bonus_scales(self, task, state, episode):
        return {body}
"""


@pytest.mark.slow
def test_an_agent_of_one_s_own_on_a_grid_and_after_an_edit(cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    words = f"run river-swim {SIZES} --agent my_agent:Mine --bonus-scale 0.25 --ridge 1 --out a"
    words += " --grid boost=2,4"
    Path("my_agent.py").write_text(MINE.format(body="self.boost * self.bonus_scale"))
    assert cli(words)[0] == 0
    grid = {"bonus_scale": [0.5, 1]}
    expected = sweep(RIVER, lj.LSVIUCB(ridge=1), episodes=30, seeds=4, grid=grid)
    np.testing.assert_allclose(lj.load("a")["regret"], expected["regret"], rtol=1e-5)

    Path("my_agent.py").write_text(MINE.format(body="self.bonus_scale * self.boost"))
    del sys.modules["my_agent"]
    assert "behind Mine.plan has changed" in cli(words)[2]
    assert cli(f"{words} --same-code")[0] == cli(words)[0] == 0
    del sys.modules["my_agent"]


@pytest.mark.parametrize(("command", "resumes"), [("check", False), ("run", True)])
def test_only_a_command_that_can_resume_says_so(cli, monkeypatch, command, resumes):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(options, "problem_from", interrupt)
    status, _, err = cli(f"{command} river-swim --episodes 1 --seeds 1 --out a")
    assert (status, "carries on" in err) == (130, resumes)


@pytest.mark.parametrize(
    ("text", "size"),
    [("2Gi", 2**31), ("2 GiB", 2**31), ("1.5mi", 3 * 2**19), ("2G", 2 * 10**9), ("1e6", 10**6)],
)
def test_sizes_as_schedulers_write_them(text, size):
    assert options.size(text) == size
