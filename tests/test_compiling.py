"""How often programs are compiled, on which threads, and where they are kept."""

import errno
import os
import platform
import sys
import threading
import types

import jax
import numpy as np
import pytest
from jaxlib import _jax, xla_client
from support import finish, python, sweep
from test_identity import AGENT, ARMS, defined, edited, last_arm

import lsvi_jax as lj
from lsvi_jax.backends import executables, hardware, internals
from lsvi_jax.cli import options
from lsvi_jax.sweeps import engine, tiling


def mine(beta=1):
    return defined(edited(AGENT, "beta=1", f"beta={beta}"))["Mine"]()


@pytest.fixture
def lowered(monkeypatch, uncached):
    """A list that grows by one for each of our programs that is made."""
    made, lower = [], engine.TileProgram._lowered

    def counted(self, name, advance):
        made.append(name)
        return lower(self, name, advance)

    monkeypatch.setattr(engine.TileProgram, "_lowered", counted)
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
    both, lower = threading.Barrier(2, timeout=120), engine.TileProgram._lowered

    def together(self, name, advance):
        both.wait()
        return lower(self, name, advance)

    monkeypatch.setattr(engine.TileProgram, "_lowered", together)
    monkeypatch.setattr(tiling.joblib, "cpu_count", lambda: 2)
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
def jax_cache():
    """Set JAX's own cache. It starts off, since CI turns it on and it would answer first."""
    from jax.experimental.compilation_cache import compilation_cache

    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = [jax.config.values[name] for name in names]

    def use(*values):
        for name, value in zip(names, values, strict=True):
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(None, 0)
    yield use
    use(*before)


@pytest.fixture
def disk(uncached, jax_cache, tmp_path, monkeypatch):
    """The folder of an empty cache."""
    monkeypatch.setenv("LSVI_JAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", "10MB")
    return tmp_path / "programs"


def test_the_disk_cache_has_a_limit_a_switch_and_one_owner(lowered, disk, monkeypatch):
    def made_anew(beta):
        executables.in_memory.clear()
        lowered.clear()
        assert last_arm(mine(beta)) == 8 + beta
        return bool(lowered)

    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", "0")
    assert made_anew(1)
    assert not disk.exists()

    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", "10MB")
    assert [made_anew(1), made_anew(1)] == [True, False]
    (first,) = disk.iterdir()
    np.load(first, allow_pickle=False)["code"]

    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", str(first.stat().st_size * 3 // 2))
    assert [made_anew(2), made_anew(2)] == [True, False]
    assert not first.exists()

    disk.chmod(0o777)
    assert made_anew(2)
    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", "plenty")
    with pytest.raises(ValueError, match="LSVI_JAX_CACHE_SIZE must be a size"):
        made_anew(2)


def compiles(length=3):
    """Ask for a tiny program as a new process would, check its answer, and say if it was made."""
    made, table = [], np.random.default_rng(0).random(length, np.float32)

    def lower():
        return jax.jit(lambda x: [2 * x + table], donate_argnums=0).lower(table)

    def compile():
        made.append(length)
        return lower().compile(), True

    executables.in_memory.clear()
    recipe = executables.Compilation((length,), (jax.devices()[0],), lower, compile, True)
    (answer,) = executables.executable(recipe).call(np.ones_like(table))
    np.testing.assert_array_equal(answer, 2 + table)
    return bool(made)


def test_equal_nodes_share_programs(disk, monkeypatch):
    assert compiles()
    monkeypatch.setattr(platform, "node", lambda: "another")
    assert not compiles()
    monkeypatch.setattr(internals, "compiler_target", lambda device: 0)
    assert compiles()


@pytest.mark.skipif(hardware.vector_lanes() < 8, reason="needs AVX")
def test_a_processor_is_known_by_its_instructions(monkeypatch):
    code = "import jax, lsvi_jax.backends.internals as x;print(x.compiler_target(*jax.devices()))"
    here = internals.compiler_target(jax.devices()[0])
    assert int(finish(python("-c", code))[0]) == here
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=SSE4_2")
    assert int(finish(python("-c", code))[0]) != here


def test_a_program_larger_than_the_limit_is_not_stored_and_empties_nothing(disk, monkeypatch):
    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", "100kB")
    assert [compiles(), compiles(50_000), compiles(50_000), compiles()] == [True, True, True, False]
    assert len(list(disk.iterdir())) == 1


def test_a_read_only_cache_is_read(disk, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    assert compiles()
    for owner, name in (os, "utime"), (os, "mkdir"), (np, "savez"):
        monkeypatch.setattr(owner, name, refuse)
    if disk.stat().st_uid == 0:  # as in a container whose image root has built
        monkeypatch.setattr(os, "getuid", lambda: 1000)
    assert [compiles(), compiles(4), compiles(4)] == [False, True, True]


def test_what_jax_s_own_cache_passes_over_is_stored_and_what_it_answers_is_not(disk, jax_cache):
    jax_cache(str(disk.with_name("jax")), 60)
    assert [compiles(), compiles()] == [True, False]
    jax_cache(str(disk.with_name("jax")), 0)
    assert [compiles(4), compiles(4)] == [True, False]
    for file in disk.iterdir():
        file.unlink()
    assert compiles(4)
    assert not list(disk.iterdir())


@pytest.mark.parametrize(("text", "size"), [("500MB", 5 * 10**8), ("2Gi", 2**31), ("1e6", 10**6)])
def test_a_size_has_one_meaning(text, size, monkeypatch):
    monkeypatch.setenv("LSVI_JAX_CACHE_SIZE", text)
    assert executables.size_limit() == options.size(text) == size


def take_away(monkeypatch, owner, name):
    """Hide a name from the package alone, as a JAX that had moved it would still work itself."""
    real, is_module = vars(owner).get(name), isinstance(owner, types.ModuleType)

    class Moved:
        def __get__(self, instance, kind):
            if sys._getframe(1).f_globals["__name__"].startswith("lsvi_jax"):
                raise AttributeError(name)
            return real if is_module else real.__get__(instance, kind)

        def __set__(self, instance, value):
            real.__set__(instance, value)

    assert real is not None
    if is_module:
        monkeypatch.setattr(owner, "__class__", type("Later", (type(owner),), {name: Moved()}))
    else:
        monkeypatch.setattr(owner, name, Moved())


TO_STORE = [
    (jax.stages.Compiled, "_params"),
    (jax.stages.Compiled, "runtime_executable"),
    (jax._src.stages.CompiledCallParams, "const_args"),
    (_jax.LoadedExecutable, "hlo_modules"),
    (_jax.LoadedExecutable, "serialize"),
]
TO_LOAD = [
    (xla_client, "get_topology_for_devices"),
    (xla_client, "DeviceList"),
    (xla_client, "batched_device_put"),
    (_jax, "ExecuteResults"),
    (_jax.DeviceTopology, "fingerprint"),
    (_jax.Client, "platform_version"),
    (_jax.Client, "deserialize_executable"),
    (_jax.LoadedExecutable, "execute_sharded"),
    (_jax.ExecuteResults, "disassemble_into_single_device_arrays"),
]


@pytest.mark.parametrize("gone", TO_STORE + TO_LOAD, ids=lambda gone: gone[1])
def test_without_a_private_name_programs_are_compiled(gone, disk, monkeypatch):
    assert compiles()
    take_away(monkeypatch, *gone)
    assert compiles() == (gone in TO_LOAD)
    assert [compiles(4), compiles(4)] == [True, True]


def test_a_sweep_is_right_without_the_names_that_load_its_stored_program(disk, monkeypatch):
    assert last_arm(mine()) == 9
    executables.in_memory.clear()
    for gone in *TO_STORE, TO_LOAD[-1]:
        take_away(monkeypatch, *gone)
    assert last_arm(mine()) == 9
