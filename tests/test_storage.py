"""Directories: storing, extending, damage, shards and other experiments."""

import json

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
    assert (config["format_version"], config["agents"]["ü"]["bonus_scale"]) == (2, 1)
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
