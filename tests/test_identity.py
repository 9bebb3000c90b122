"""The user's own code is part of an experiment. It is run from text here, as in a notebook."""

import dataclasses
import shutil
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import final, finish, python, sweep

import lsvi_jax as lj
from lsvi_jax.primitives.digest import digested

# One step, and arm a pays a/15. The agent pulls the arm that its code works out.
ARMS = lj.from_tables(np.ones((1, 16, 1)), np.arange(16)[None] / 15, horizon=1)
AGENT = """
import argparse, dataclasses, types
import jax, jax.numpy as jnp, numpy as np, optax
import lsvi_jax as lj

SHIFT, UNUSED = 1, 7
TABLE, CONFIG = np.arange(3), {"seeds": 10, "gain": 1}
ARGS = argparse.Namespace(beta=1)
DRAWN = np.random.default_rng(0).integers(4)
statistics = types.ModuleType("statistics")
exec("def double(x): return x * 2\\ndef idle(): return 21", vars(statistics))

@jax.jit
def shifted(x):
    return x + SHIFT

def scaled(x, args):
    return x * args.beta

@dataclasses.dataclass
class Helper:
    size: int = 1

class Mine(lj.Algorithm):
    level: float = 1.0
    optimiser: object = lj.static(default=optax.sgd(1.0))

    def init(self, task, *, episodes):
        return jnp.zeros(())

    def plan(self, task, count, key):
        step, _ = self.optimiser.update(-self.level, self.optimiser.init(self.level))
        arm = shifted(step) + scaled(jnp.asarray(TABLE)[1], ARGS) + statistics.double(count)
        arm = arm + Helper().size * CONFIG["gain"] + DRAWN
        return lj.Plan.from_q(-abs(jnp.arange(16) - arm)[None, None])

    def update(self, task, count, trajectory, plan):
        return jnp.minimum(count + 1, 1)
"""
SETTINGS = {"episodes": 3, "seeds": 2, "layout": "plain"}


def defined(text):
    scope = {"__name__": "__main__"}
    exec(text, scope)
    return scope


def edited(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


def last_arm(agent, **more):
    regret = sweep(ARMS, agent, **SETTINGS | more)["regret"].values
    return round(15 - 15 * (regret[0, -1] - regret[0, -2]))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    out = tmp_path_factory.mktemp("stored")
    assert last_arm(defined(AGENT)["Mine"](), out=out) == 9
    return out


@pytest.mark.parametrize(
    ("old", "new", "part", "arm"),
    [
        ("SHIFT, UNUSED = 1", "SHIFT, UNUSED = 2", "plan", 10),
        ("np.arange(3),", "np.arange(2, 5),", "plan", 11),
        ("beta=1", "beta=4", "plan", 12),
        ('"gain": 1', '"gain": 0', "plan", 8),
        ("default_rng(0)", "default_rng(1)", "plan", 7),
        ("x * 2", "x * 3", "plan", 10),
        ("size: int = 1", "size: int = 5", "plan", 13),
        ("sgd(1.0)", "sgd(2.0)", "plan", 10),
        ("count + 1, 1", "count + 1, 2", "update", 11),
        ("jnp.zeros(())", "jnp.full((), -2.0)", "init", 7),
    ],
)
def test_an_edit_changes_the_results_and_is_not_mixed_with_stored_runs(stored, old, new, part, arm):
    agent = defined(edited(AGENT, old, new))["Mine"]()
    with pytest.raises(ValueError, match=rf"behind Mine\.{part} has changed.*same_code"):
        last_arm(agent, out=stored, seeds=3)
    assert last_arm(agent) == arm


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNUSED = 1, 7", "UNUSED = 1, 8  # moved\n\n"),
        ('"seeds": 10', '"seeds": 20'),
        ("return 21", "return 22"),
        (
            "        arm = arm +",
            '        """Plan."""\n        unused = jnp.sin(arm)\n        arm = arm +',
        ),
        ("x):\n    return x + SHIFT", "renamed):\n    return renamed + SHIFT"),
        ("@jax.jit\n", ""),
    ],
)
def test_an_edit_that_cannot_matter_refuses_and_compiles_nothing(
    stored, old, new, tmp_path, played, compilations
):
    agent = defined(edited(AGENT, old, new))["Mine"]()
    out = shutil.copytree(stored, tmp_path / "out")
    with warnings.catch_warnings(action="error"):
        assert last_arm(agent, out=out, seeds=3) == 9
    assert sum(played) == 3
    assert not compilations


def test_the_same_class_after_its_globals_or_its_methods_have_changed():
    scope = defined(AGENT)
    agent, key = scope["Mine"](), jax.random.key(0)

    def regrets():
        options = {"episodes": 1, "layout": "plain"}
        expected = lj.expected_regret(ARMS, agent, key, runs=2, smoothing=0, **options)
        swept = final(sweep(ARMS, agent, seeds=2, **options)).mean()
        alone = lj.run(ARMS, agent, key, episodes=1)["regret"][0]
        return {round(15 * float(x)) for x in (expected, swept, alone)}

    assert regrets() == {15 - 7}
    scope["SHIFT"] = 3  # read inside a function that the user has jitted
    assert regrets() == {15 - 9}
    scope["Mine"].plan = lambda self, task, count, key: lj.Plan.from_q(np.eye(16)[None, None, 2])
    assert regrets() == {15 - 2}


def test_a_method_assigned_to_a_built_in_agent(monkeypatch):
    assert last_arm(lj.EpsilonGreedy(0.0)) != 14
    best = np.eye(16)[None, None, 14]
    monkeypatch.setattr(lj.EpsilonGreedy, "plan", lambda *_: lj.Plan.from_q(best))
    assert last_arm(lj.EpsilonGreedy(0.0)) == 14


def test_an_edited_observer(tmp_path):
    scope, agent = {"factor": 2}, defined(AGENT)["Mine"]()

    def observe(episode):
        return {"seen": scope["factor"] * episode.number}

    def seen(**more):
        return sweep(ARMS, agent, observe=observe, **SETTINGS | more)["seen"].values[0].tolist()

    assert seen(out=tmp_path) == [2, 4, 6]
    scope["factor"] = 3
    assert seen() == [3, 6, 9]
    with pytest.raises(ValueError, match="behind the observer has changed"):
        seen(out=tmp_path)


def test_code_that_reads_the_episodes_can_still_be_extended(tmp_path):
    text = edited(AGENT, "jnp.zeros(())", "jnp.zeros(()) * episodes")
    for episodes in (3, 5):
        assert last_arm(defined(text)["Mine"](), out=tmp_path, episodes=episodes) == 9


def test_python_behind_a_callback_is_run_as_it_is_now_and_judged_by_a_replay(tmp_path):
    called = "jax.pure_callback(lambda: np.float32(DRAWN), np.float32(0), vmap_method='sequential')"
    scope = defined(edited(AGENT, "] + DRAWN", f"] + {called}"))
    assert last_arm(scope["Mine"](), out=tmp_path) == 9
    assert last_arm(scope["Mine"](), out=tmp_path, seeds=3) == 9
    scope["DRAWN"] = 0
    assert last_arm(scope["Mine"]()) == 6
    with pytest.raises(ValueError, match="Mine no longer computes its stored runs"):
        last_arm(scope["Mine"](), out=tmp_path, seeds=3)


def test_an_edited_agent_of_a_study_or_a_tuning(tmp_path):
    def tuned(text):
        options = {"episodes": 1, "budget": 4, "evaluation_runs": 2, "layout": "plain"}
        return lj.tune(ARMS, defined(text)["Mine"](), out=tmp_path / "t", progress=False, **options)

    def compared(text):
        agents = {"mine": defined(text)["Mine"]()}
        return lj.compare({"arms": ARMS}, agents, out=tmp_path / "s", progress=False, **SETTINGS)

    for call in (tuned, compared):
        call(AGENT)
        with pytest.raises(ValueError, match=r"behind Mine\.plan has changed"):
            call(edited(AGENT, "beta=1", "beta=2"))


@pytest.mark.slow
def test_another_process_finds_the_same_code(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    out = shutil.copytree(stored, tmp_path / "out")
    code = "from test_identity import *; last_arm(defined(AGENT)['Mine'](), out=sys.argv[1])"
    finish(python("-W", "error::RuntimeWarning", "-c", code, out, cwd=Path(__file__).parent))


@pytest.mark.slow
@pytest.mark.optimised
def test_a_module_edited_after_a_dask_worker_imported_it(tmp_path, monkeypatch):
    from test_cluster import connected

    (tmp_path / "my_agents.py").write_text(AGENT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_agents", raising=False)
    import my_agents

    with connected(n_workers=1) as client:
        assert last_arm(my_agents.Mine(), client=client) == 9
        my_agents.ARGS.beta = 4
        assert last_arm(my_agents.Mine(), client=client) == 12


SIMULATOR = """
import jax.numpy as jnp, lsvi_jax as lj
def step(key, x, action, h):
    x = x + action
    return x, jnp.where(x > 100, 0.5, 0.25 * action), False
def vector(x):
    return jnp.stack([1.0, jnp.minimum(x, 50)])
features = lj.features.from_function(vector, 2)
env = lj.Simulator(lambda key: jnp.float32(0), step, features, horizon=2)
"""


@pytest.mark.slow
def test_a_simulator_edited_where_no_sample_episode_goes(tmp_path, played):
    def run(text, **more):
        env = defined(text)["env"]
        return sweep(env, lj.LSVIUCB(), episodes=5, seeds=2, out=tmp_path, **more)

    run(SIMULATOR)
    changed = edited(SIMULATOR, "x > 100", "x >= 100")  # the same numbers, and other logic
    for text in (edited(SIMULATOR, "50", "60"), changed):
        with pytest.raises(ValueError, match=r"behind the model has changed.*same_code"):
            run(text)
    run(changed, same_code=True)
    assert run("\n\n" + changed).identical(lj.load(tmp_path))
    assert sum(played) == 2 * 5


def paying(reward):
    """One state, one step and two actions."""
    functions = lambda k: 0, lambda k, s, a, h: (s, reward(a), False), lj.features.one_hot(1, 2)
    return lj.Simulator(*functions, horizon=1, max_reward=5)


def test_plans_whose_jitted_functions_hold_other_weights():
    task, act = paying(lambda a: 0.0).task, jax.jit(lj.LSVIUCB().act)

    def plan(weights):
        return lj.Plan.from_function(task, jax.jit(lambda h, view: view.features @ weights))

    plans = [plan(np.float32(weights)) for weights in ([1, 0], [0, 1], [1, 0])]
    assert [act(x, 0, np.eye(2), jax.random.key(0)) for x in plans] == [0, 1, 0]
    first, second, again = map(jax.tree.structure, plans)
    assert first == again != second


@pytest.mark.slow
def test_a_jitted_function_of_a_simulator_is_known_whatever_its_name():
    scope = defined("import jax\n@jax.jit\ndef reward_callback(action): return 0.0 * action")
    env = paying(lambda action: scope["reward_callback"](action))

    def earned():
        return sweep(env, lj.LSVIUCB(), **SETTINGS)["cumulative_reward"].values[0, -1] / 3

    assert earned() == 0
    exec("@jax.jit\ndef reward_callback(action): return 5.0 + 0 * action", scope)
    assert earned() == 5


def test_a_callback_is_opaque_whatever_its_repr():
    @dataclasses.dataclass(frozen=True)
    class Halve:
        def __call__(self, x):
            return x / 2

    assert digested(lambda x: jax.pure_callback(Halve(), x, x), np.float32(1))[0].opaque


def test_writing_into_an_array_that_a_simulator_reads_takes_effect():
    prizes = np.array([0.5, 0.5])  # float64, of which JAX remembers a float32 copy

    def step(key, state, action, h):
        return state, jnp.asarray(prizes)[action], False

    env = lj.Simulator(lambda key: 0, step, lambda s, h: jnp.eye(2), horizon=1)
    for prize in (0.5, 0.25):
        prizes[:] = prize
        result = sweep(env, lj.LSVIUCB(), episodes=4, seeds=1)
        assert result["cumulative_reward"][0, -1] == 4 * prize
