"""Directories: storing, extending, damage, shards and other experiments."""

import fcntl
import json
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
from support import DENSE, sweep

import lsvi_jax as lj
from lsvi_jax.results import dataset

AGENT = lj.LSVIUCB()


def run(out=None, **changes):
    return sweep(**{"env": DENSE, "agent": AGENT, "episodes": 30, "seeds": 6, "out": out} | changes)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_stored_results_are_the_ones_in_memory(tmp_path):
    settings = {
        "env": [DENSE, DENSE],
        "agent": {"=a $b$": AGENT, "ü": AGENT.replace(bonus_scale=1)},
        "grid": {"ridge": [1, 0.1]},
        "seeds": [9, 3],
        "keep": ["trajectories", "snapshots"],
    }
    run(tmp_path / "a b", **settings)
    loaded = lj.load(tmp_path / "a b")
    xr.testing.assert_identical(loaded, run(**settings))
    config = json.loads(loaded.attrs["config"])
    assert (config["format_version"], config["agents"]["ü"]["bonus_scale"]) == (3, 1)
    assert config["versions"]["lsvi-jax"] == lj.__version__


def test_a_large_result_stays_on_disk(tmp_path, monkeypatch):
    expected = lj.summary(run(tmp_path))
    monkeypatch.setattr(dataset, "EAGER_BYTES", 0)
    with lj.load(tmp_path) as lazy:
        assert lj.summary(lazy).equals(expected)
        lj.plot_regret(lazy, band="simultaneous")
        assert not lazy["regret"].variable._in_memory


def test_more_seeds_reuse_the_finished_ones(tmp_path, played):
    run(tmp_path)
    run(tmp_path)
    more = run(tmp_path, seeds=10)
    assert sum(played) == 10 * 30
    xr.testing.assert_equal(more, run(seeds=10))


@pytest.mark.parametrize(("keep", "work"), [(["state"], 2500), ([], 1200 + 2500)])
def test_more_episodes_continue_runs_whose_state_was_kept(tmp_path, played, keep, work):
    run(tmp_path, episodes=1200, keep=keep)
    longer = run(tmp_path, episodes=2500, keep=keep)
    assert sum(played) == 6 * work
    xr.testing.assert_equal(longer, run(episodes=2500))


def test_states_outlast_a_call_that_does_not_ask_for_them(tmp_path, played):
    run(tmp_path, keep="state")
    run(tmp_path, episodes=40)
    longer = run(tmp_path, episodes=50)
    assert sum(played) == 6 * 50
    xr.testing.assert_equal(longer, run(episodes=50))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agent": AGENT.replace(ridge=0.5)}, "agent ridge is 0.0001 there and 0.5 here"),
        ({"agent": lj.RLSVI()}, "agent type is LSVIUCB there and RLSVI here"),
        ({"env": lj.envs.random_linear(5, 3, 4, 4, seed=1)}, "model features is"),
        ({"grid": {"cap": [1, 2]}}, "grid cap"),
        ({"seeds": 2}, "would drop 4 of its 6 seeds"),
        ({"episodes": 10}, "would drop its episodes after 10"),
    ],
)
def test_another_experiment_is_refused_and_nothing_is_touched(tmp_path, change, message):
    run(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(tmp_path, **change)
    assert contents(tmp_path) == before


def test_a_stranger_s_files_are_left_alone(tmp_path):
    (tmp_path / "results.nc").write_text("mine")
    with pytest.raises(ValueError, match="in the way"):
        run(tmp_path)
    assert contents(tmp_path) == {tmp_path / "results.nc": b"mine"}


def flip_a_bit(data):
    at = data.index(b"records/regret") + 400
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-50], flip_a_bit])
def test_a_damaged_piece_is_computed_again(tmp_path, played, damage):
    run(tmp_path, shard=(0, 2))
    (piece,) = (tmp_path / "pieces").glob("*.npz")
    run(tmp_path, shard=(1, 2))
    piece.write_bytes(damage(piece.read_bytes()))
    played.clear()
    with pytest.warns(UserWarning, match="is damaged"):
        mended = run(tmp_path)
    assert sum(played) == 3 * 30
    xr.testing.assert_equal(mended, run())


def test_a_damaged_result_is_joined_again(tmp_path):
    expected = run(tmp_path)
    (tmp_path / "results.nc").write_bytes(b"\x89HDF")
    with pytest.raises(ValueError, match="damaged"):
        lj.load(tmp_path / "results.nc")
    xr.testing.assert_identical(lj.load(tmp_path), expected)


def test_shards_join_and_say_what_is_missing(tmp_path, played):
    run(tmp_path, seeds=7, shard="1/3")
    with pytest.raises(ValueError, match=r"5 of 7 runs .* seeds 0–1, 4–6; .* shards: 0/3, 2/3"):
        lj.load(tmp_path)
    run(tmp_path, seeds=7, shard="2/3")
    run(tmp_path, seeds=7, shard="3/3")
    assert sum(played) == 7 * 30
    xr.testing.assert_equal(lj.load(tmp_path), run(seeds=7))


def test_loading_what_is_not_a_sweep(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no sweep"):
        lj.load(tmp_path)
    for attrs, message in (({}, "not written by lsvi_jax"), ({"format_version": 99}, "Upgrade")):
        xr.Dataset(attrs=attrs).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
        with pytest.raises(ValueError, match=message):
            lj.load(tmp_path / "other.nc")


def test_a_large_result_that_is_held_hides_nothing_and_stays_readable(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "EAGER_BYTES", 0)
    out = tmp_path / "a"
    held = run(out)
    pickled = pickle.dumps(held)
    xr.testing.assert_equal(pickle.loads(pickled), run())
    assert run(out, seeds=9).sizes["seed"] == lj.load(out).sizes["seed"] == 9
    with pytest.raises(ValueError, match="would drop 2 of its 9 seeds"):
        run(out, seeds=7)
    with pytest.raises(ValueError, match="has been replaced"):
        pickle.loads(pickled)
    shutil.rmtree(out)
    other = AGENT.replace(ridge=1)
    xr.testing.assert_equal(run(out, agent=other), run(agent=other))
    held.close()
    xr.testing.assert_equal(held.copy(deep=True), run())


def test_no_recorded_point_is_ever_deleted(tmp_path):
    first = run(tmp_path, episodes=1000, keep=["state"])
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="would drop 999 of its recorded"):
        run(tmp_path, episodes=1001, record_at=[1001], keep=["state"])
    assert contents(tmp_path) == before
    longer = run(tmp_path, episodes=2500, keep=["state"])
    assert 999 not in longer["episode"]
    xr.testing.assert_identical(lj.load(tmp_path / "results-1000.nc"), first)


def test_the_records_of_a_sweep_that_was_never_joined_are_kept(tmp_path, played):
    run(tmp_path, shard="0/2", keep=["state"])
    shard = contents(tmp_path / "pieces")
    run(tmp_path, episodes=31, record_at=[31], keep=["state"])
    assert shard.items() <= contents(tmp_path / "pieces").items()


def stored_at(path, name):
    with h5py.File(path) as file:
        array = file[name]
        return array.id.get_chunk_info(0).byte_offset if array.chunks else array.id.get_offset()


def flipped(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("name", ["results.nc", "renamed.nc"])
def test_a_flipped_bit_is_noticed_in_every_variable(tmp_path, name):
    result = run(tmp_path / "a", agent={"mine": AGENT}, grid={"ridge": [1, 2]})
    source = tmp_path / "a" / "results.nc"
    places = [stored_at(source, k) for k in result.variables if k != "agent"]
    data = source.read_bytes()
    places += [data.index(b"mine\0"), data.index(b'"bonus_scale": 0.3') + 17]
    for at in places:
        with pytest.raises(ValueError, match="damaged"):
            lj.load(flipped(shutil.copy(source, tmp_path / name), at))


def test_no_flipped_bit_changes_a_result(tmp_path):
    run(tmp_path / "a")
    source = tmp_path / "a" / "results.nc"
    for at in np.random.default_rng(0).integers(source.stat().st_size - 30, size=200):
        with pytest.raises(ValueError, match="damaged"):
            lj.load(flipped(shutil.copy(source, tmp_path / "copy.nc"), at))


@pytest.mark.parametrize("name", ["episode", "optimal_value", "seed", "regret"])
def test_a_flipped_bit_is_noticed_in_format_1(tmp_path, name):
    path = tmp_path / "results.nc"
    shutil.copy(Path(__file__).parent / "samples/format1/dense/results.nc", path)
    with pytest.raises(ValueError, match="damaged"):
        lj.load(flipped(path, stored_at(path, name)))


def test_a_selection_that_was_saved_again_is_not_damage(tmp_path):
    part = run(tmp_path).sel(seed=[1, 2])
    part.to_netcdf(tmp_path / "part.nc", engine="h5netcdf")
    xr.testing.assert_identical(lj.load(tmp_path / "part.nc"), part)


def test_an_infinite_setting_is_strict_json_and_resumes(tmp_path, played):
    for name, settings in {
        "field": {"agent": AGENT.replace(cap=float("inf"))},
        "grid": {"grid": {"cap": [2, float("inf")]}},
    }.items():
        result = run(tmp_path / name, **settings)
        for text in (result.attrs["config"], (tmp_path / name / "sweep.json").read_text()):
            json.loads(text, parse_constant=pytest.fail)
        played.clear()
        (tmp_path / name / "results.nc").unlink()
        xr.testing.assert_identical(lj.load(tmp_path / name), result)
        xr.testing.assert_identical(run(tmp_path / name, **settings), result)
        assert not played


def test_a_configuration_can_gain_keys(tmp_path, played):
    expected = run(tmp_path)
    (tmp_path / "results.nc").unlink()
    config = json.loads((tmp_path / "sweep.json").read_text())
    del config["default_records"], config["at_defaults"]
    for field in ("bonus_growth", "replan_every"):  # with the defaults None and 1
        del config["agents"][""][field]
    (tmp_path / "sweep.json").write_text(json.dumps(config | {"a later note": 1}))
    with pytest.raises(ValueError, match="replan_every is None there and 2 here"):
        run(tmp_path, agent=AGENT.replace(replan_every=2))
    xr.testing.assert_identical(run(tmp_path), expected)
    assert sum(played) == 6 * 30


def test_reading_takes_no_lock(tmp_path):
    expected = run(tmp_path)
    with (tmp_path / "results.nc").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # HDF5's own lock would now fail
        xr.testing.assert_identical(lj.load(tmp_path / "results.nc"), expected)
