"""The dataset, the random streams, memory, layouts and bad arguments."""

import re

import jax
import numpy as np
import pytest
import xarray as xr
from support import DENSE, RIVER, final, finish, python, sweep

import lsvi_jax as lj
from lsvi_jax.kernels.compilation import float64_scope
from lsvi_jax.sweeps import layout, machine, request, schedule, workers
from lsvi_jax.sweeps.program import Program, over_runs

AGENT = lj.LSVIUCB()
FAMILY = [lj.envs.random_linear(5, 3, 4, 4, seed=seed) for seed in range(3)]
GPU = machine.Machine("gpu", 1, 1, 40 * 2**30)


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
    np.testing.assert_allclose(
        final(together)[0], final(sweep(models[0], AGENT, episodes=30, seeds=2))
    )


@pytest.mark.parametrize("episodes", [1, 999, 1001, 54_321, 10**9])
def test_the_default_records_suit_a_log_axis(episodes):
    recorded = request.default_record_at(episodes)
    assert (recorded[0], recorded[-1]) == (1, episodes)
    assert min(episodes, 500) <= len(recorded) <= 1001
    assert (np.diff(recorded) <= np.maximum(1, recorded[:-1] / 4)).all()


def test_a_second_sweep_compiles_nothing(compilations):
    sweep(DENSE, AGENT, episodes=10, seeds=4)
    compilations.clear()
    sweep(FAMILY[1], lj.LSVIUCB(2, 3), episodes=3000, seeds=37, grid={"ridge": [1, 2]})
    assert not compilations
    jax.jit(lambda x: x + 1)(1.0)
    assert compilations  # the counter does count


def test_the_caller_s_settings_neither_change_nor_matter():
    before, plain = dict(jax.config.values), sweep(DENSE, lj.RLSVI(), episodes=30, seeds=2)
    assert dict(jax.config.values) == before
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
    ):
        xr.testing.assert_equal(sweep(DENSE, lj.RLSVI(), episodes=30, seeds=2), plain)


def test_importing_starts_no_backend_and_changes_no_setting():
    code = (
        "import jax; before = dict(jax.config.values); import lsvi_jax;"
        "assert all(jax.config.values[k] == v for k, v in before.items());"
        "jax.config.update('jax_num_cpu_devices', 3); print(jax.device_count())"
    )
    assert finish(python("-c", code))[0] == "3\n"


@pytest.mark.parametrize("kind", ["serial", "wide"])
def test_37_runs_in_chunks_of_8(kind, monkeypatch):
    whole = sweep(DENSE, AGENT, episodes=40, seeds=37)
    monkeypatch.setattr(layout, "_CPU_TILE", 8)
    monkeypatch.setattr(layout, "_WIDE_TILE", 8)
    monkeypatch.setattr(workers.Threads, "task_seconds", 0)  # and in blocks of one episode
    monkeypatch.setattr(schedule, "_LONGEST_BLOCK", 0)
    chunked = sweep(DENSE, AGENT, episodes=40, seeds=37, layout=kind)
    xr.testing.assert_allclose(chunked, whole, rtol=1e-5)
    assert lj.summary(chunked)["runs"].item() == 37


def laid_out(mdp, seeds, hardware, budget, episodes=250):
    made = request.make_request(mdp, AGENT, episodes, seeds, None, None, ())
    return made, layout.choose_layout(made, 0, seeds, hardware, None, budget, 0.5)


def test_the_memory_budget_limits_the_runs_in_progress():
    mdp, cpu = lj.envs.random_linear(100, 10, 16, 20), machine.Machine("cpu", 1, 8, 0)
    for budget in (10**7, 10**8, 10**9):
        made, chosen = laid_out(mdp, 10**5, cpu, budget)
        assert 0 < 4 * chosen.threads * chosen.tile * layout.footprint(made, 0).state <= budget
    small = sweep(DENSE, AGENT, episodes=40, seeds=9, max_memory=60_000)
    xr.testing.assert_equal(small, sweep(DENSE, AGENT, episodes=40, seeds=9))


def test_a_run_s_state_does_not_grow_with_the_episodes_or_hold_one_hot_squares():
    mdp = lj.envs.river_swim(500, 10)
    short, long = (layout.footprint(laid_out(mdp, 1, GPU, 2**32, k)[0], 0) for k in (10, 10**7))
    assert short.state == long.state < mdp.dim**2


def test_a_gpu_gets_one_wide_tile_without_tf32_or_callbacks():
    made, chosen = laid_out(lj.envs.random_linear(100, 10, 16, 20), 65536, GPU, GPU.memory)
    assert (chosen.kind, chosen.tile) == ("wide", 16384)
    program, runs = (
        Program("wide", True, 1, frozenset(), 0),
        made.inputs(np.arange(4), shared=True),
    )
    with float64_scope():
        state = jax.eval_shape(over_runs(program.start, "wide", True), runs, None, None)[0]
        traced = jax.jit(over_runs(program.advance, "wide", True)).trace(
            runs, state, (np.arange(3, dtype=np.int32), np.int32(2))
        )
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall("stablehlo.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert not re.search("callback|custom_call|stablehlo.(send|recv|infeed|outfeed)", text)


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
        ({"shard": "0/2"}, "pass out="),
        ({"seeds": 10**9}, "cannot fit in memory"),
        ({"seeds": 10**6, "episodes": 10**7, "keep": ["trajectories"]}, "Pass out="),
    ],
)
def test_bad_arguments_are_refused_before_compiling(change, message, compilations):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**{"env": DENSE, "agent": AGENT, "episodes": 10, "seeds": 2} | change)
    assert not compilations
