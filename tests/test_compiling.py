"""How often programs are compiled, on which threads, and where they are kept."""

import os
import threading

import jax
import numpy as np
import pytest
from support import finish, python, sweep
from test_identity import AGENT, ARMS, defined, edited, last_arm

import lsvi_jax as lj
from lsvi_jax.backends import executables
from lsvi_jax.primitives.memo import Memo
from lsvi_jax.sweeps import machine, program


def mine(beta=1):
    return defined(edited(AGENT, "beta=1", f"beta={beta}"))["Mine"]()


@pytest.fixture
def lowered(monkeypatch, uncached):
    """A list that grows by one for each of our programs that is made."""
    made, lower = [], program.Program._lowered

    def counted(self, name, advance):
        made.append(name)
        return lower(self, name, advance)

    monkeypatch.setattr(program.Program, "_lowered", counted)
    return made


def test_one_program_whatever_the_seeds_the_grid_or_the_episodes(lowered, compilations):
    mdp, agent = lj.envs.random_linear(5, 3, 4, 4), lj.LSVIUCB()
    sweep(mdp, agent, episodes=20, seeds=1)
    sweep(mdp, agent, episodes=50, seeds=48, record_at=[10])
    sweep(mdp, agent, episodes=20, seeds=16, grid={"ridge": [0.1, 0.2, 0.3, 0.4, 0.5]})
    sweep(lj.envs.random_linear(5, 3, 4, 4, seed=1), agent.replace(ridge=1), episodes=9, seeds=300)
    assert lowered == ["advance"]
    assert len(compilations) == 1


def test_a_study_has_one_program_for_each_pair_and_an_edit_adds_one(lowered):
    def compare(beta):
        grid = {"level": [0.0, 1.0, 2.0]}
        agents = {"first": (mine(), grid), "second": (mine(beta), grid)}
        with pytest.warns(UserWarning, match="edge"):
            lj.compare({"arms": ARMS}, agents, episodes=3, seeds=48, progress=False)

    compare(2)
    assert len(lowered) == 2
    compare(3)
    assert len(lowered) == 3


def test_programs_are_compiled_side_by_side_and_the_bar_says_so(uncached, monkeypatch, capsys):
    both, lower = threading.Barrier(2, timeout=120), program.Program._lowered

    def together(self, name, advance):
        both.wait()
        return lower(self, name, advance)

    monkeypatch.setattr(program.Program, "_lowered", together)
    monkeypatch.setattr(machine.joblib, "cpu_count", lambda: 2)
    for said in (True, False):
        lj.sweep(ARMS, {"a": mine(), "b": mine(2)}, episodes=3, seeds=2, layout="plain")
        assert ("compiling" in capsys.readouterr().err) == said


STORED = """
import os, sys, jax, jax.numpy as jnp, jax.monitoring, lsvi_jax as lj
from algorithms import Softmax
from lsvi_jax.backends import executables
compiled, settings = [], dict(jax.config.values)
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and compiled.append(event))
class Constant(Softmax):  # it calls LAPACK, and holds large constants of several types
    def plan(self, task, state, key):
        shift = jnp.asarray(__import__("numpy").arange(5000.0))[state["k"]]
        with jax.enable_x64(False):
            waves = jnp.sin(__import__("numpy").arange(4000.0))
        shift += waves[state["k"]] + jax.random.uniform(KEYS[state["k"]]) + HALVES[state["k"]]
        return super().plan(task, state | {"sums": state["sums"] * shift}, key)
KEYS, HALVES = jax.random.split(jax.random.key(0), 3000), jnp.arange(5000, dtype=jnp.bfloat16)
compiled.clear()
mdp = lj.envs.random_linear(5, 3, 4, 4)
result = lj.sweep(mdp, Constant(), episodes=9, seeds=2, layout="plain", progress=False)
assert settings == {k: x for k, x in jax.config.values.items() if k in settings}
print(len(compiled), result.regret.values.sum())
"""


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_jax_s_settings_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("LSVI_JAX_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    first, second = (finish(python("-c", STORED, cwd=os.path.dirname(__file__))) for _ in range(2))
    assert first[0].split()[0] == "1"
    assert second[0].split() == ["0", first[0].split()[1]]
    assert second[1] == ""


@pytest.fixture
def unshared_jax_cache():
    """Keep JAX's own cache, which CI turns on, from answering first."""
    from jax.experimental.compilation_cache import compilation_cache

    folder = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()


def test_the_disk_cache_has_a_limit_a_switch_and_one_owner(
    lowered, unshared_jax_cache, tmp_path, monkeypatch
):
    def made_anew(beta):
        monkeypatch.setattr(executables, "in_memory", Memo(128))
        lowered.clear()
        assert last_arm(mine(beta)) == 8 + beta
        return bool(lowered)

    monkeypatch.setenv("LSVI_JAX_CACHE_DIR", str(tmp_path))
    assert made_anew(1)
    assert not list(tmp_path.iterdir())  # it is off

    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", "10MB")
    assert [made_anew(1), made_anew(1)] == [True, False]
    (first,) = (tmp_path / "programs").iterdir()
    np.load(first, allow_pickle=False)["code"]

    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", str(first.stat().st_size * 3 // 2))
    assert [made_anew(2), made_anew(2)] == [True, False]
    assert not first.exists()

    (tmp_path / "programs").chmod(0o777)
    assert made_anew(2)
    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", "plenty")
    with pytest.raises(ValueError, match="LSVI_JAX_CACHE_SIZE must be a size"):
        made_anew(2)
