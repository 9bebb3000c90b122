"""After an upgrade, a replay of stored runs decides whether a directory belongs to the code."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from support import DENSE, finish, python, sweep
from test_identity import ARMS, defined, edited

import lsvi_jax as lj
from lsvi_jax.primitives.digest import hashed
from lsvi_jax.sweeps import identity
from lsvi_jax.sweeps.engine import Engine
from lsvi_jax.tuning import space

AGENT = """
import jax, jax.numpy as jnp, lsvi_jax as lj
class Mine(lj.Algorithm):
    level: float = 1.0
    def init(self, task, *, episodes):
        return {"k": jnp.zeros(()), "sum": jnp.zeros(())}
    def plan(self, task, state, key):
        odds = jnp.exp(self.level * jax.random.uniform(key, (16,)))
        return lj.Plan.from_probabilities(odds[None, None])
    def update(self, task, state, trajectory, plan):
        return {"k": state["k"] + 1, "sum": state["sum"] + trajectory.rewards.sum()}
"""
EPISODES = 40
SETTINGS = {"episodes": EPISODES, "seeds": 16, "layout": "plain"}
REFUSAL = r"Mine.* no longer computes its stored runs.*same_code"


def mine(*edit):
    return defined(edited(AGENT, *edit) if edit else AGENT)["Mine"]()


def late():
    """Differs by a hundredth, in the last episode and at levels above 0.5."""
    return mine(
        "self.level *", "self.level * (1 + 0.01 * (state['k'] == 39) * (self.level > 0.5)) *"
    )


@pytest.fixture
def upgrade(monkeypatch):
    """From then on every trace is another, as with a new JAX."""

    def install(traces_differ=True):
        monkeypatch.setattr(identity, "TRACER", "jax 9")
        if traces_differ:
            monkeypatch.setattr(identity, "hashed", lambda *parts: hashed("jax 9", *parts))

    return install


def run(agent, out, **more):
    return sweep(ARMS, agent, out=out, **SETTINGS | more)


def files(out):
    return {path: path.read_bytes() for path in out.rglob("*.*") if path.suffix != ".lock"}


def test_an_upgrade_alone_replays_a_few_runs_once_with_the_same_program(
    tmp_path, upgrade, replayed, played, compilations
):
    stored = run(mine(), tmp_path, keep="state")
    upgrade()
    for counts in (played, compilations):
        counts.clear()
    for _ in range(2):
        longer = run(mine(), tmp_path, keep="state", episodes=50, seeds=17)
    assert (sum(replayed), sum(played), len(compilations)) == (8 * EPISODES, 16 * 10 + 50, 0)
    assert longer.sel(seed=stored["seed"], episode=stored["episode"]).equals(stored)


def test_equal_digests_need_no_replay_unless_the_task_differs(
    tmp_path, upgrade, played, replayed, monkeypatch
):
    run(mine(), tmp_path)
    upgrade(traces_differ=False)
    run(mine(), tmp_path)
    assert not replayed
    monkeypatch.setattr("lsvi_jax.models.loop.RELATIVE", 0.01)  # the tolerance of a tie
    arms = lj.from_tables(np.ones((1, 16, 1)), np.arange(16)[None] / 15, horizon=1)
    sweep(arms, mine(), out=tmp_path, **SETTINGS)
    assert replayed


@pytest.mark.parametrize("more", [{}, {"seeds": 20}, {"episodes": 50}], ids=str)
@pytest.mark.parametrize("pieces", [True, False])
def test_a_late_and_small_edit_is_refused_and_named(tmp_path, upgrade, more, pieces):
    run({"same": mine(), "other": mine()}, tmp_path)
    if not pieces:
        shutil.rmtree(tmp_path / "pieces")
    upgrade()
    before, agents = files(tmp_path), {"same": mine(), "other": late()}
    with pytest.raises(ValueError, match=r"experiment: Mine \(agent 'other'\) no longer computes"):
        run(agents, tmp_path, **more)
    assert files(tmp_path) == before
    trusted = run(agents, tmp_path, same_code=True, **more)
    assert run(agents, tmp_path, **more).equals(trusted)


def test_an_edit_that_acts_at_one_point_of_the_grid(tmp_path, upgrade):
    settings = {"grid": {"level": [*np.linspace(0.1, 0.4, 7), 1]}, "seeds": 4}
    run(mine(), tmp_path, **settings)
    upgrade()
    with pytest.raises(ValueError, match="4 of the 32 replayed differ"):
        run(late(), tmp_path, **settings)


@pytest.mark.parametrize(
    ("astray", "accepted"), [([1], True), ([0, 3, 9], True), (range(2, 9), False)]
)
def test_rounding_may_send_a_few_runs_another_way(tmp_path, upgrade, astray, accepted):
    run(mine(), tmp_path)
    for path in tmp_path.glob("pieces/*.npz"):
        arrays = dict(np.load(path))
        arrays["records/regret"] *= 1 + 3e-7
        arrays["records/regret"][np.isin(arrays["seeds"], astray), 20:] += 0.1
        np.savez(path, **arrays)
    upgrade()
    if accepted:
        assert run(mine(), tmp_path, seeds=17).sizes["seed"] == 17
    else:
        with pytest.raises(ValueError, match="7 of the 16 replayed differ"):
            run(mine(), tmp_path, seeds=17)


def test_checkpoints_without_a_record_count(tmp_path, upgrade, monkeypatch, played, replayed):
    advance, settings = Engine.advance, {"episodes": 100, "record_at": [100], "seeds": 4}

    def stopping(engine, piece, until):
        if piece.done:
            raise KeyboardInterrupt
        return advance(engine, piece, EPISODES)

    monkeypatch.setattr(Engine, "advance", stopping)
    with pytest.raises(KeyboardInterrupt):
        run(mine(), tmp_path, **settings)
    monkeypatch.setattr(Engine, "advance", advance)
    upgrade()
    # The second has given the same runs so far, but would misread their state.
    for agent in (late(), mine("+ trajectory", "- trajectory")):
        with pytest.raises(ValueError, match=REFUSAL):
            run(agent, tmp_path, **settings)
    replayed.clear()
    assert run(mine(), tmp_path, **settings).equals(run(mine(), None, **settings))
    assert sum(replayed) == 4 * EPISODES


def test_code_that_reads_the_episodes_is_replayed_at_the_stored_length(tmp_path, upgrade):
    agent = mine("self.level *", "self.level * state['of'] *")
    init, update = type(agent).init, type(agent).update
    type(agent).init = lambda *x, episodes: init(*x, episodes=1) | {"of": episodes / 40}
    type(agent).update = lambda *x: x[2] | update(*x)
    stored = run(agent, tmp_path)
    upgrade()
    assert not run(agent, tmp_path, episodes=80).sel(episode=stored["episode"]).equals(stored)


def test_a_shard_of_another_version_that_is_still_running(tmp_path, upgrade):
    run(mine(), tmp_path, shard="0/2")
    upgrade()
    running = FileLock(tmp_path / "pieces" / ".shard0of2.lock")
    with running, pytest.raises(ValueError, match="another lsvi_jax or JAX is still running"):
        run(mine(), tmp_path, shard="1/2")
    assert run(mine(), tmp_path, shard="1/2").equals(run(mine(), None))


def test_an_agent_without_stored_runs_may_change(tmp_path, upgrade):
    run({"a": mine(), "b": mine()}, tmp_path, shard="0/2")
    upgrade()
    agents = {"a": mine(), "b": late()}
    assert run(agents, tmp_path).equals(run(agents, None))


def tuned(agent, out, **more):
    settings = {"episodes": EPISODES, "budget": 24, "evaluation_runs": 2, "layout": "plain"}
    return lj.tune(ARMS, agent, out=out, progress=False, **settings, **more).history


def compared(agent, out, **more):
    return lj.compare(
        {"arms": ARMS}, {"a": agent}, out=out, progress=False, **SETTINGS, **more
    ).table


@pytest.mark.parametrize("job", [tuned, compared])
def test_a_tuning_and_a_study(job, tmp_path, upgrade, played, replayed):
    stored = job(mine(), tmp_path)
    shutil.rmtree(tmp_path / "evaluation", ignore_errors=True)  # so a tuning's own file decides
    upgrade()
    before = files(tmp_path)
    with pytest.raises(ValueError, match=REFUSAL):
        job(mine("self.level *", "1.1 * self.level *"), tmp_path)
    assert files(tmp_path) == before
    for replays in (True, False):
        played.clear()
        replayed.clear()
        assert job(mine(), tmp_path).equals(stored)
        assert (sum(played + replayed) >= 8 * EPISODES) == replays


def test_a_finished_tuning_whose_optimizer_now_rounds_otherwise(tmp_path, upgrade, monkeypatch):
    stored, stepped = tuned(mine(), tmp_path), space.Axis.stepped
    upgrade()
    monkeypatch.setattr(space.Axis, "stepped", lambda *x: stepped(*x) * (1 + 1e-14))
    assert tuned(mine(), tmp_path)["level"][-1] == stored["level"][-1]


@pytest.mark.slow
def test_a_bundled_agent_edited_in_a_clone(tmp_path):
    sweep(DENSE, lj.LSVIUCB(), episodes=50, seeds=4, out=tmp_path / "out")
    clone = shutil.copytree(Path(lj.__file__).parent, tmp_path / "lsvi_jax")
    with (clone / "agents" / "lsvi.py").open("a") as file:
        file.write("usual = LSVIUCB._bonus_scales\n")
        file.write("LSVIUCB._bonus_scales = lambda *arguments: 1.02 * usual(*arguments)\n")
    code = "import lsvi_jax as lj; lj.sweep(lj.envs.random_linear(5, 3, 4, 4), lj.LSVIUCB(), "
    code += "episodes=50, seeds=4, out='out', progress=False)"
    assert "LSVIUCB no longer computes" in finish(python("-c", code, cwd=tmp_path), 1)[1]
