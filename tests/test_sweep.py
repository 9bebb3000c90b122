"""The dataset, the random streams, memory, layouts and bad arguments."""

import gc
import re
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import xarray as xr
from algorithms import PlainUCB
from support import DENSE, RIVER, final, laid_out, sweep

import lsvi_jax as lj
from lsvi_jax.backends import executables, tuned
from lsvi_jax.primitives.digest import Memo
from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.sweeps import driver, engine, request, tiling, workers

AGENT = lj.LSVIUCB()
FAMILY = [lj.envs.random_linear(5, 3, 4, 4, seed=seed) for seed in range(3)]
GPU = tiling.Machine("gpu", 1, 1, 40 * 2**30)


def test_the_dataset():
    grid = {"ridge": [1.0, 0.1], "bonus_scale": [0, 1, 2]}
    result = sweep(FAMILY, AGENT, episodes=20, seeds=[7, 2**32 - 1], grid=grid, record_at=[9, 3])
    sizes = {"instance": 3, "ridge": 2, "bonus_scale": 3, "seed": 2, "episode": 3}
    assert list(result["regret"].sizes.items()) == list(sizes.items())
    assert result["episode"].values.tolist() == [3, 9, 20]
    assert result["seed"].values.tolist() == [7, 2**32 - 1]
    np.testing.assert_allclose(result["optimal_value"], list(map(lj.optimal_value, FAMILY)))
    alone = sweep(FAMILY[0], lj.LSVIUCB(2, 0.1), episodes=20, seeds=[7])
    chosen = result["regret"].sel(instance=0, ridge=0.1, bonus_scale=2, seed=7)
    np.testing.assert_allclose(chosen, alone["regret"].sel(seed=7, episode=[3, 9, 20]), rtol=1e-6)


def test_each_instance_has_its_own_model_and_stream():
    few, many = (sweep([*FAMILY, FAMILY[0]], AGENT, episodes=20, seeds=n) for n in (2, 9))
    np.testing.assert_allclose(final(few), final(many)[:, :2], rtol=1e-6)
    assert len(np.unique(final(few))) == 8


def test_a_family_of_differing_sparsity():
    models = [lj.envs.river_swim(6, 6), lj.envs.deep_sea(6)]
    together = sweep(models, AGENT, episodes=30, seeds=2)
    for i, model in enumerate(models):  # a run's draws follow its instance's index
        alone = sweep([model, model], AGENT, episodes=30, seeds=2)
        np.testing.assert_allclose(final(together)[i], final(alone)[i])


@pytest.mark.parametrize("episodes", [1, 999, 1001, 54_321, 10**9])
def test_the_default_records_suit_a_log_axis(episodes):
    recorded = request.default_record_at(episodes)
    assert (recorded[0], recorded[-1]) == (1, episodes)
    assert min(episodes, 500) <= len(recorded) <= 1001
    assert (np.diff(recorded) <= np.maximum(1, recorded[:-1] / 4)).all()


def test_a_second_sweep_compiles_nothing(compilations):
    sweep(DENSE, AGENT, episodes=10, seeds=4)
    compilations.clear()
    sweep(FAMILY[1], lj.LSVIUCB(2, 3), episodes=3000, seeds=7, grid={"ridge": [1, 2]})
    assert not compilations
    jax.jit(lambda x: x + 1)(1.0)
    assert compilations  # the counter does count


def test_the_caller_s_settings_neither_change_nor_matter(compilations, monkeypatch):
    class Twin(lj.RLSVI):
        """Another class, so that its sweep is traced anew."""

    before, plain = dict(jax.config.values), sweep(DENSE, lj.RLSVI(), episodes=30, seeds=2)
    assert dict(jax.config.values) == before
    settings = {
        "jax_enable_x64": True,
        "jax_numpy_rank_promotion": "raise",
        "jax_numpy_dtype_promotion": "strict",
        "jax_threefry_partitionable": False,
        "jax_default_prng_impl": "rbg",
    }
    compilations.clear()
    monkeypatch.setattr(executables, "in_memory", Memo(1))  # and compiled anew
    try:
        for name, value in settings.items():  # for all threads, which a context would not reach
            jax.config.update(name, value)
        xr.testing.assert_equal(sweep(DENSE, Twin(), episodes=30, seeds=2), plain)
    finally:
        for name in settings:
            jax.config.update(name, before[name])
    assert compilations


@pytest.mark.parametrize("kind", ["serial", "wide"])
@pytest.mark.slow
def test_37_runs_in_chunks_of_8(kind, monkeypatch):
    whole = sweep(DENSE, AGENT, episodes=40, seeds=37)
    monkeypatch.setattr(tiling, "_CPU_TILE", 8)
    monkeypatch.setattr(tiling, "_WIDEST_TILE", 8)
    monkeypatch.setattr(workers.Threads, "task_seconds", 0)  # and in blocks of one episode
    monkeypatch.setattr(driver, "_LONGEST_BLOCK", 0)
    chunked = sweep(DENSE, AGENT, episodes=40, seeds=37, layout=kind)
    xr.testing.assert_allclose(chunked, whole, rtol=1e-5)
    assert lj.summary(chunked)["runs"].item() == 37


class Hungry(PlainUCB):
    """It needs 80 kB for a moment, which its small state does not betray."""

    def plan(self, task, data, key):
        shift = jax.numpy.sort(jax.random.normal(key, (10**4,)))[0]
        return lj.Plan.from_q(shift + super().plan(task, data, key).q_values)


@pytest.mark.parametrize(
    ("agent", "name", "budget"),
    [
        (AGENT, "serial", 60_000),
        pytest.param(AGENT, "lanes", 100_000, marks=pytest.mark.slow),
        pytest.param(Hungry(), "plain", 6 * 10**5, marks=pytest.mark.slow),
    ],
)
def test_what_the_compiled_programs_take_stays_within_the_budget(
    agent, name, budget, monkeypatch, uncached
):
    taken, advance = [], engine.TileProgram.advance

    def measured(self, *arguments, **options):
        used = self.compiled().memory_analysis()
        taken.append(used.output_size_in_bytes + used.temp_size_in_bytes)
        return advance(self, *arguments, **options)

    monkeypatch.setattr(engine.TileProgram, "advance", measured)
    monkeypatch.setattr(tiling.joblib, "cpu_count", lambda: 1)
    free = sweep(DENSE, agent, episodes=2, seeds=64, layout=name)
    unlimited = max(taken)
    taken.clear()
    xr.testing.assert_allclose(
        sweep(DENSE, agent, episodes=2, seeds=64, layout=name, max_memory=budget), free
    )
    assert max(taken) <= budget < unlimited


def test_finished_groups_leave_nothing_on_the_device(monkeypatch):
    def live():
        return sum(x.nbytes for x in jax.live_arrays())

    def measured(*arguments, advance=engine.Engine.advance):
        piece = advance(*arguments)
        taken.append(live() - before)
        return piece

    monkeypatch.setattr(engine.Engine, "advance", measured)
    monkeypatch.setattr(tiling.joblib, "cpu_count", lambda: 1)
    gc.collect()
    taken, before = [], live()
    sweep(DENSE, dict.fromkeys("abcdefgh", AGENT), episodes=10, seeds=4)
    assert len(taken) == 8
    assert max(taken) == taken[0] > 0
    assert live() <= before


@pytest.mark.parametrize(
    "change",
    [
        {"env": lambda n: lj.envs.river_swim(n, 4), "grid": {"n": [4, 4000]}, "keep": ["state"]},
        # 1,000 × 100 × 48 numbers, twice on the disk: 38 MB of Q, and as much again of the bonus.
        {"agent": {"a": lj.UCBVI(), "b": AGENT}, "keep": ["snapshots"]},
    ],
)
def test_room_is_needed_for_a_later_group_s_output_too(change, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=60e6))
    usual = {"env": lj.envs.river_swim(6, 4), "agent": AGENT, "episodes": 100, "seeds": 1000}
    with pytest.raises(ValueError, match="space on the disk"):
        sweep(**usual | change, out=tmp_path)


def test_a_run_s_state_does_not_grow_with_the_episodes_or_hold_one_hot_squares():
    mdp = lj.envs.river_swim(500, 10)
    short, long = (laid_out(mdp, AGENT, k, 1, GPU)[0].footprint(0, 0) for k in (10, 10**7))
    assert short.state == long.state < mdp.dim**2


def test_a_gpu_gets_equal_wide_tiles_without_tf32_callbacks_or_cpu_tricks():
    mdp = lj.envs.random_linear(100, 10, 16, 20)
    table, group = laid_out(mdp, AGENT, 250, 20_000, GPU, budget=GPU.memory)
    assert (group.tiling.layout, group.tiling.tile) == ("wide", 10_000)
    runs, loop = table.inputs(np.arange(4), shared=True), table.footprint(0, 0).loop
    states = {k: jax.ShapeDtypeStruct((4, *x.shape), x.dtype) for k, x in loop.state.items()}
    with float64_scope():
        function = jax.jit(tuned.over_runs(loop.advance, "wide", True, "gpu"))
        traced = function.trace(runs, states, (np.int32(1), np.int32([0, 2])))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "optimization_barrier" in text
    assert not re.search("inlineable|xla_cpu", text)
    products = re.findall("stablehlo.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert not re.search("callback|custom_call|stablehlo.(send|recv|infeed|outfeed)", text)


def test_a_run_too_large_is_refused_before_its_model_is_solved():
    mdp = lj.envs.river_swim(6, 10**6)
    with pytest.raises(ValueError, match="Raise max_memory"):
        sweep(mdp, AGENT, episodes=10, seeds=1, max_memory=10**9)
    assert "optimal_q" not in vars(mdp)


def test_a_nan_in_one_run_is_flagged_and_the_others_finish():
    with pytest.warns(RuntimeWarning, match="2 of 4 runs met a NaN.*ridge=1e-300"):
        result = sweep(RIVER, AGENT, episodes=30, seeds=2, grid={"ridge": [1e-300, 0.1]})
    assert result["failed"].values.tolist() == [[True, True], [False, False]]
    assert final(result)[0].isnull().all()
    np.testing.assert_array_equal(
        final(result)[1], final(sweep(RIVER, AGENT.replace(ridge=0.1), episodes=30, seeds=2))
    )


def test_the_progress_bar_shows_rate_and_time_left(capsys):
    lj.sweep(DENSE, AGENT, episodes=10, seeds=4)
    assert re.search(r"100%.*<00:00, .* episodes/s", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"beta": [1]}}, "cannot vary 'beta'.*bonus_scale, ridge"),
        ({"grid": {"ridge": [1, 0]}}, "ridge must be positive"),
        ({"grid": {"ridge": []}}, "non-empty"),
        ({"grid": {"ridge": [1, 1]}}, "repeats 1"),
        ({"grid": {"replan_every": [1, 2]}}, "named agents"),
        ({"agent": {"a": AGENT, "b": lj.RLSVI()}, "grid": {"noise_scale": [1]}}, "lj.compare"),
        ({"episodes": 0}, "episodes must be between"),
        ({"episodes": 2.5}, "whole number"),
        ({"seeds": [-1]}, "seeds must be whole numbers"),
        ({"seeds": [2**32]}, "seeds must be whole numbers"),
        ({"seeds": True}, "seeds must be a whole number"),
        ({"record_at": [11]}, "record_at"),
        ({"keep": ["everything"]}, "choose from trajectories"),
        ({"env": [DENSE, RIVER]}, "equal shapes"),
        ({"env": "river-swim"}, "env must be a LinearMDP"),
        ({"agent": lj.LSVIUCB}, "agent must be an agent"),
        ({"max_memory": 100}, "Raise max_memory"),
        ({"device": "card"}, "'cpu' or 'gpu'"),
        ({"shard": "0/2"}, "pass out="),
        ({"seeds": 10**9}, "cannot fit in memory"),
        ({"env": lambda n: 1 / 0, "grid": {"n": range(10**6)}, "seeds": 1000}, "cannot fit"),
        ({"episodes": 10**9, "record_at": range(1, 10**9)}, "record_at is limited"),
        ({"seeds": 10**6, "episodes": 10**7, "keep": ["trajectories"]}, "Pass out="),
    ],
)
def test_bad_arguments_are_refused_before_compiling(change, message, compilations):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**{"env": DENSE, "agent": AGENT, "episodes": 10, "seeds": 2} | change)
    assert not compilations
