"""`compare` and its command, against sweeps written out by hand."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import DENSE, RIVER, final, sweep

import lsvi_jax as lj
from lsvi_jax.cli.compare import read_study
from lsvi_jax.sweeps import driver
from lsvi_jax.sweeps.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore:a best value lies on the edge")
ROOT = Path(__file__).parents[1]
FAMILY = [lj.envs.random_linear(5, 3, 4, 4, seed=seed) for seed in range(5)]
SCALES = [3, 0.1, 0.5]
AGENTS = {"UCB": (lj.LSVIUCB(ridge=0.01), {"bonus_scale": SCALES}), "Fixed": lj.LSVIUCB(2.0)}


def compare(problems=None, agents=AGENTS, **options):
    sizes = {"episodes": 30, "selection_seeds": 3, "seeds": 4, "progress": False}
    return lj.compare(problems or {"Dense": DENSE}, agents, **sizes | options)


@pytest.fixture
def played(monkeypatch):
    """A list that gains the number of episodes in each piece of work done."""
    counts, extended = [], driver._extended

    def counting(old, new):
        counts.append(len(new.runs) * (new.done - old.done))
        return extended(old, new)

    monkeypatch.setattr(driver, "_extended", counting)
    return counts


@pytest.mark.slow
def test_a_study_equals_its_sweeps_written_out(capsys):
    study = compare({"River": RIVER, "Family": FAMILY}, progress=True)
    agent, seeds = AGENTS["UCB"][0], 2**31 + np.arange(3)
    for name, choosing, judging in (("River", RIVER, RIVER), ("Family", FAMILY[:2], FAMILY[2:])):
        tried = sweep(choosing, agent, episodes=30, seeds=seeds, grid={"bonus_scale": SCALES})
        means = final(tried).mean([dim for dim in final(tried).dims if dim != "bonus_scale"])
        best = means.idxmin().item()
        agents = {"UCB": agent.replace(bonus_scale=best), "Fixed": AGENTS["Fixed"]}
        expected = sweep(judging, agents, episodes=30, seeds=4)
        if name == "Family":
            expected["instance"] = [2, 3, 4]
        xr.testing.assert_allclose(study.results[name], expected)
        np.testing.assert_allclose(final(study.selection[name]["UCB"]), final(tried))
        rows = study.table[study.table["env"] == name].reset_index()
        assert rows["bonus_scale"][0] == best
        pd.testing.assert_frame_equal(rows[list(lj.summary(expected))], lj.summary(expected))
    assert study.table["selection_runs"].tolist() == [9, 0, 18, 0]
    # One bar, over 30 episodes of 9 + 18 runs that choose and 2 · (4 + 12) that judge.
    frames = capsys.readouterr().err.replace("\r", "\n").split("\n")
    assert all("/1.77k" in frame for frame in frames if frame.strip())
    assert any("1.77k/1.77k" in frame for frame in frames)


@pytest.mark.slow
def test_a_stored_study_computes_only_what_is_new(tmp_path, played):
    def runs(*problems, **options):
        played.clear()
        study = compare(*problems, out=tmp_path, **options)
        pd.testing.assert_frame_equal(lj.load(tmp_path).table, study.table)
        return sum(played) / 30

    problems, more = {"Dense": DENSE, "../dense": FAMILY[1]}, {"ucb": lj.LSVIUCB(0.3), **AGENTS}
    assert runs() == 9 + 4 + 4
    assert runs() == 0
    assert runs(None, more) == 4
    assert runs(problems, more) == 9 + 3 * 4
    assert runs() == 0  # and what it leaves out stays on disk:
    assert runs(problems, more, seeds=5) == 6
    wider = more | {"UCB": (AGENTS["UCB"][0], {"bonus_scale": [*SCALES, 100]})}
    assert runs(problems, wider, seeds=5) == 2 * 12  # the choice stands, and so its judging

    before, files = lj.load(tmp_path).table, set(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=r"agent 'UCB' on 'Dense'.*different experiment"):
        compare({"Dense": FAMILY[2]}, {"new": lj.LSVIUCB(), **AGENTS}, out=tmp_path, seeds=5)
    assert set(tmp_path.rglob("*")) == files
    pd.testing.assert_frame_equal(lj.load(tmp_path).table, before)


@pytest.mark.slow
def test_an_edited_agent_is_redone_alone_as_the_message_says(tmp_path, played, monkeypatch):
    factor = [1]

    class Mine(lj.LSVIUCB):
        @property
        def bid(self):
            return factor[0] * self.bonus_scale

    class Bidding(Paying):
        def step(self, agent, state, key):
            return state, {"cost": self.price * getattr(agent, "bid", agent.bonus_scale)}

    problems, agents = {"a": Bidding(1.0), "b": Bidding(2.0)}, AGENTS | {"Mine": Mine(1.0)}
    before = compare(problems, agents, out=tmp_path).table
    factor[0] = 3
    with pytest.raises(ValueError, match=r"'Mine'.*To run only this agent again") as refusal:
        compare(problems, agents, out=tmp_path)
    pattern = re.search(r"or delete (\S+)\. If", str(refusal.value))[1]
    for folder in tmp_path.glob(str(Path(pattern).relative_to(tmp_path))):
        shutil.rmtree(folder)

    compiled, compile_ = set(), Engine.compile

    def noting(self):
        compiled.update(map(type, self.table.agents))
        return compile_(self)

    monkeypatch.setattr(Engine, "compile", noting)
    played.clear()
    after = compare(problems, agents, out=tmp_path).table
    assert (sum(played), compiled) == (30 * 2 * 4, {Mine})
    np.testing.assert_allclose(after["final"] / before["final"], [1, 1, 3] * 2)


@pytest.mark.slow
def test_an_observed_measure_chooses_and_is_stored(tmp_path, cli):
    def observe(episode):
        return {"lefts": (episode.trajectory.actions == 0).sum()}

    options = {"observe": observe, "measure": ["lefts", "regret"], "maximize": {"lefts": True}}
    study = compare(agents={"UCB": AGENTS["UCB"]}, out=tmp_path / "s", **options)
    tried = study.selection["Dense"]["UCB"]["lefts"].isel(episode=-1).mean("seed")
    assert tried.max() > tried.min()
    assert study.table["bonus_scale"].item() == tried.idxmax().item()
    assert study.table["lefts_final"].item() == study.results["Dense"]["lefts"][..., -1].mean()
    assert lj.load(tmp_path / "s").to_latex() == study.to_latex()
    assert cli("report s --measure lefts --minimize --chosen")[0] == 0
    assert "Mean lefts after 30" in Path("report.md").read_text("utf-8")
    stored = next(tmp_path.glob("s/runs/*/*/evaluation*"))
    out = cli(["report", str(stored), "--measure", "regret", "lefts", "--maximize", "lefts"])[1]
    assert "cumulative regret and lefts (higher is better)" in out


class Paying(lj.Interaction):
    """Pays `price` for each unit of the agent's bonus, and measures no regret."""

    price: float

    def init(self, agent, key, *, episodes):
        return ()

    def step(self, agent, state, key):
        return state, {"cost": self.price * agent.bonus_scale, "reward": agent.bonus_scale}


@pytest.mark.slow
def test_a_family_of_interactions_is_judged_by_the_measure_named(tmp_path, played):
    problems = {"P": [Paying(price) for price in (1.0, 2.0, 3.0, 5.0)]}
    with pytest.raises(ValueError, match="pass measure= one of cost, reward"):
        compare(problems)
    assert not played
    table = compare(problems, measure=["cost", "reward"], out=tmp_path).table
    np.testing.assert_allclose(table["cost_final"], [30 * 4 * 0.1, 30 * 4 * 2], rtol=1e-6)
    played.clear()
    assert compare(problems, measure="reward", out=tmp_path).table["bonus_scale"][0] == 3
    assert sum(played) == 30 * 2 * 4  # only the new choice is judged
    assert "cumulative reward after 30 rounds" in lj.load(tmp_path).to_latex()


@pytest.mark.slow
def test_streams_with_rounds_of_different_lengths_count_their_own_steps():
    def stream(horizon):
        return lj.interactions.Continuing(lj.envs.river_swim(3, horizon))

    study = compare({"P": (stream, {"horizon": [1, 2]})}, {"Fixed": AGENTS["Fixed"]})
    assert (
        study.table["steps"].tolist()
        == lj.summary(study.results["P"])["steps"].tolist()
        == [30, 60]
    )
    assert [ax.lines[0].get_xdata()[-1] for ax in study.plot().axes] == [30, 60]
    assert "solved_at" not in study.table


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limit of 4,096 characters")
def test_a_path_that_is_too_long_is_refused_before_anything_runs(tmp_path, played):
    out = tmp_path.joinpath(*["x" * 19] * ((4040 - len(str(tmp_path))) // 20))
    with pytest.raises(ValueError, match="Choose a shorter out="):
        compare(out=out)
    assert not played


@pytest.mark.slow
def test_shards_and_interruptions_give_the_same_study(tmp_path, played, monkeypatch):
    problems = {"a": DENSE, "b": FAMILY[1]}
    expected = compare(problems).table
    played.clear()
    first = compare(problems, out=tmp_path, shard="1/3")
    assert first.incomplete.endswith("unfinished shards: 0/3, 2/3")
    for unfinished in (lambda: first.table, lambda: lj.load(tmp_path)):
        with pytest.raises(ValueError, match="incomplete"):
            unfinished()
    compare(problems, out=tmp_path, shard=(3, 3))
    pd.testing.assert_frame_equal(compare(problems, out=tmp_path, shard="2/3").table, expected)
    assert sum(played) == 30 * 2 * (9 + 4 + 4)

    counting = driver._extended

    def interrupt(old, new):  # once the first pair has its fifth seed
        if played:
            raise KeyboardInterrupt
        return counting(old, new)

    played.clear()
    with monkeypatch.context() as patch:
        patch.setattr(driver, "_extended", interrupt)
        with pytest.raises(KeyboardInterrupt):
            compare(problems, out=tmp_path, seeds=5)
    with pytest.warns(UserWarning, match="has not finished; this is the one before"):
        pd.testing.assert_frame_equal(lj.load(tmp_path).table, expected)
    assert compare(problems, out=tmp_path, seeds=5).table["runs"].tolist() == [5] * 4
    assert sum(played) == 30 * 4


@pytest.mark.slow
def test_a_problem_s_parameters_are_never_pooled():
    grid = {"bonus_scale": [0.1], "cap": [1e-3, 10]}
    with pytest.warns(UserWarning, match=r"edge.*cap=\S+ for agent 'UCB' on 'P, which=3'"):
        study = compare(
            {"P": (lambda which: FAMILY[which], {"which": [3, 0]})},
            {"UCB": (lj.LSVIUCB(), grid), "Fixed": AGENTS["Fixed"]},
        )
    result, table = study.results["P"], study.table
    assert result["regret"].dims == ("agent", "which", "seed", "episode")
    assert result["optimal_value"].values.tolist() == [lj.optimal_value(FAMILY[i]) for i in (3, 0)]
    assert table[["which", "pairs"]].values.tolist() == [[3, 0], [3, 4], [0, 0], [0, 4]]
    np.testing.assert_allclose(lj.summary(result)["difference"][2:], table["difference"][1::2])
    assert [ax.get_title() for ax in study.plot().axes] == ["P, which=3", "P, which=0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"selection_seeds": [3, 9]}, "overlap, first at 3"),
        ({"seeds": [2**31 + 1]}, "overlap"),
        ({"selection_seeds": 0}, "selection_seeds must be between"),
        ({"selection_seeds": 10**8}, "selection_seeds must be between 1 and 10,000,000"),
        ({"selection_seeds": range(9, 10**8)}, "selection_seeds is limited to 10,000,000"),
        ({"seeds": range(10**9)}, "runs"),
        ({"measure": ["regret", "regret"]}, "distinct names"),
        ({"measure": ["regret", "regert"]}, "on 'Dense': there is no measure 'regert'; choose"),
        ({"unit": 3}, "unit must be text"),
        ({"unit": {"Dens": "kg"}}, "unit names 'Dens'"),
        ({"maximize": "yes"}, "maximize must be"),
        ({"problems": {"F": [DENSE]}}, "agent 'UCB' on 'F': a grid needs instances to choose on"),
        ({"problems": {"F": [*FAMILY, FAMILY[1]]}}, "instance 1 chooses and instance 5 judges"),
        ({"problems": {"F": FAMILY}, "selection_instances": 5}, "'F': selection_instances"),
        ({"problems": [DENSE]}, "problems must be a mapping"),
        ({"problems": {"P": (DENSE, {"width": [1]})}}, "only a function"),
        ({"agents": AGENTS | {"Z": (lj.LSVIUCB(), {"epsilon": [1]})}}, "agent 'Z' on.*epsilon"),
        ({"agents": {}}, "agents is empty"),
        ({"shard": "9/2"}, "shard's index"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(tmp_path, played, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(out=tmp_path, **arguments)
    assert not played
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["table.tex", "sweep.json", "study.json"])
def test_a_stranger_s_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=r"not from (a study|lsvi_jax)"):
        compare(out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.filterwarnings("error:a best value lies on the edge")
def test_a_study_keeps_its_unit_and_does_not_advise_leaving_a_range(cli):
    problem = SAMPLE.split("instances =")[0]
    agent = '[agents.UCB]\nagent = "lsvi-ucb"\nbonus_scale = [0, 100]'
    Path("study.toml").write_text(f'unit = "dollars"\n{problem}{agent}')
    assert cli("compare study.toml --out new --no-progress")[0] == 0
    assert lj.load("new").table.loc[0, ["bonus_scale", "on_edge"]].tolist() == [0, ""]
    assert Path("new/table.md").read_text("utf-8") == lj.load("new").to_markdown()
    assert "Family (dollars)" in Path("new/table.tex").read_text("utf-8")
    assert cli("report new --unit euros")[0] == 0
    assert "regret in euros" in Path("report.md").read_text("utf-8")


SAMPLE = """
episodes = 30
selection_seeds = 3
seeds = 4
[problems.Family]
env = "random-linear"
states = 5
actions = 3
dim = 4
horizon = 4
instances = 4
[agents.UCB]
agent = "lsvi-ucb"
cap = [0.001, inf]
[agents.Fixed]
agent = "lsvi-ucb"
bonus_scale = 2
"""


@pytest.mark.slow
def test_the_command_and_the_stored_sample_agree(cli, played):
    shutil.unpack_archive(ROOT / "tests/samples/study1.zip", "old")
    stored = lj.load("old")
    Path("study.toml").write_text(SAMPLE)
    status, out, _ = cli("compare study.toml --out new --no-progress")
    assert (status, "Family" in out, stored.table["on_edge"][0]) == (0, True, "")
    table = pd.read_csv("new/table.csv")
    assert table["cap"][0] == stored.table["cap"][0] == np.inf
    np.testing.assert_allclose(table["final"], stored.table["final"], rtol=1e-4)
    assert Path("new/table.tex").read_text("utf-8") == stored.to_latex()
    assert Path("new/sensitivity.pdf").read_bytes().startswith(b"%PDF")
    json.loads(Path("new/study.json").read_text(), parse_constant=pytest.fail)

    for replayed in (3 * 8 * 30, 0):  # its three sweeps are checked, once
        played.clear()
        assert (cli("compare study.toml --out old --no-progress")[0], sum(played)) == (0, replayed)
    assert cli("report old --statistic iqm --level 0.8 --figsize column")[0] == 0
    assert "Interquartile mean" in (text := Path("report.md").read_text("utf-8"))
    assert "80% bootstrap" in text
    assert "reported alone" in cli("report old new")[2]
    Path("old/study.json").write_text('{"format_version": 99}')
    assert "Upgrade lsvi_jax" in cli("report old")[2]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "study.toml").write_bytes(text.encode(encoding))
    return read_study(tmp_path / "study.toml")


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_the_example_as_people_type_it(tmp_path):
    text = (ROOT / "examples/study.toml").read_text("utf-8")
    assert text in (ROOT / "docs/comparisons.md").read_text("utf-8")
    clean = read(tmp_path, text)
    assert (clean["episodes"], len(clean["problems"]["Random linear"])) == (1000, 16)
    assert clean["agents"]["ε-greedy"][1] == {"epsilon": [0.003, 0.01, 0.03, 0.1, 0.3]}
    for old, new in [
        ("\n", "\r\n"),
        ("episodes = 1000", "\ufeffEpisodes = 1e3"),
        ("selection_seeds = 8", 'selection-seeds = "8"'),
        ("0.001", '"1e-3"'),
        ("bonus_scale", "bonus-scale"),
    ]:
        assert repr(read(tmp_path, text.replace(old, new))) == repr(clean)
    with pytest.raises(ValueError, match="line 1 is not UTF-8"):
        read(tmp_path, text, "utf-16")


def test_a_file_may_name_code_beside_it(tmp_path):
    (tmp_path / "beside_the_study.py").write_text(
        "import lsvi_jax as lj\n"
        "def river(dry, states): return lj.envs.river_swim(states, 3 if dry else 4)\n"
        "from lsvi_jax import RLSVI as Mine\n"
    )
    study = read(
        tmp_path,
        'episodes = 9\nseeds = 2\n[problems.P]\nenv = "beside_the_study:river"\ndry = "FALSE"\n'
        'grid.states = [3, 5]\n[agents.A]\nagent = "beside_the_study:Mine"\nridge = 2',
    )
    make, grid = study["problems"]["P"]
    assert (make(states=5).states, make(states=5).horizon, grid) == (5, 4, {"states": [3, 5]})
    assert repr(study["agents"]["A"][0]) == repr(lj.RLSVI(ridge=2))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("episodes = 30", "episodes = 1.000", "episodes: '1.000'"),
        ("episodes = 30", "episodes = 1,000", "line 2"),
        ("episodes = 30", "episode = 30", "no key 'episode'. Did you mean episodes?"),
        ("episodes = 30", "", "episodes is missing"),
        ("episodes = 30", "episodes = 30\nEpisodes = 3", "episodes is given twice"),
        ("dim = 4", "dim = 4\nseeds = 9", "problems.Family: seeds applies to the whole study"),
        ("dim = 4", "dims = 4", "problems.Family: random-linear has no 'dims'"),
        ("dim = 4", "seed = 4", "seed is also set by instances"),
        ('"random-linear"', "random-linear", "line 6"),
        ('env = "random-linear"', "", "problems.Family: it needs a line such as env ="),
        ("[problems.Family]", "[[problems]]", "[problems.NAME]"),
        ("[agents.UCB]", "[agents.UCB-0.3]", 'needs quotes: write [agents."UCB-0.3"]'),
        ("[agents.Fixed]", "[agents.UCB.v1.2]", 'write [agents."UCB.v1.2"]'),
        ("[problems.Family]", "[problems.noise-0.1]", 'write [problems."noise-0.1"]'),
        ("bonus_scale = 2", "bonus = 2", "agents.Fixed: lsvi-ucb has no 'bonus'"),
        ("bonus_scale = 2", "bonus_scale = [1, -1]", "agent 'Fixed' on 'Family': bonus_scale"),
        ("bonus_scale = 2", "ridge = []", "agents.Fixed: ridge is an empty list"),
        ('"lsvi-ucb"', '"ucb"', "agents.UCB: invalid choice: 'ucb'"),
    ],
)
def test_a_mistake_in_the_file_is_named(cli, old, new, message):
    Path("study.toml").write_text(SAMPLE.replace(old, new))
    status, _, err = cli("compare study.toml --out out")
    assert (status, Path("out").exists()) == (1, False)
    assert message in err
