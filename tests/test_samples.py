"""Files that the first release stored: they open, resume and grow, to that release's numbers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from samples.experiments import COMMANDS, EXPERIMENTS, INTERRUPTED, LARGE
from support import DENSE, sweep

import lsvi_jax as lj
from lsvi_jax.results import pieces
from lsvi_jax.results.directory import Directory

FORMAT1 = Path(__file__).parent / "samples" / "format1"


def unpack(name, root):
    shutil.unpack_archive(FORMAT1 / f"{name}.zip", root)
    return root / "stored"


def assert_as_released(result, root):
    # One different action would move a reward or a regret by far more than this.
    xr.testing.assert_allclose(result, lj.load(root / "continued.nc"), rtol=1e-5, atol=1e-4)


def test_format_1_results_open():
    result = lj.load(FORMAT1 / "dense" / "results.nc")
    assert dict(result["regret"].sizes) == {"agent": 3, "seed": 2, "episode": 5}
    assert set(result) == {"regret", "cumulative_reward", "optimal_value", "failed"}
    # Before any data every action ties, so the first episode costs what the uniform policy does.
    assert float(result["optimal_value"]) == pytest.approx(1.4375)
    np.testing.assert_allclose(result["regret"][..., 0], 1.4375 - 0.96875, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_small_checkpoints_carry_on(name, tmp_path, played):
    out = shutil.copytree(FORMAT1 / name, tmp_path / name)
    stored = lj.load(out)
    longer = sweep(**EXPERIMENTS[name], episodes=12, out=out)
    assert sum(played) == 7 * stored["failed"].size
    xr.testing.assert_equal(longer.sel(episode=stored["episode"]), stored)
    xr.testing.assert_allclose(
        longer, sweep(**EXPERIMENTS[name], episodes=12, out=tmp_path / "new")
    )


@pytest.mark.parametrize("name", LARGE)
def test_a_result_opens_whole_and_is_joined_again_from_its_pieces(name, tmp_path):
    out = unpack(name, tmp_path)
    expected = xr.load_dataset(out / "results.nc", engine="h5netcdf")
    xr.testing.assert_identical(lj.load(out), expected)
    (out / "results.nc").unlink()
    joined = lj.load(out)
    xr.testing.assert_equal(joined, expected)
    assert joined.attrs["versions"] == expected.attrs["versions"]


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE)
def test_more_episodes_and_then_more_seeds(name, tmp_path, played):
    out, (settings, stored, episodes) = unpack(name, tmp_path), LARGE[name]
    longer = sweep(**settings, episodes=episodes, out=out)
    assert sum(played) == (episodes - stored) * longer["failed"].size
    assert_as_released(longer, tmp_path)
    played.clear()
    wider = sweep(**settings | {"seeds": 3}, episodes=episodes, out=out)
    assert sum(played) == episodes * wider.sizes["agent"]
    xr.testing.assert_equal(wider.sel(seed=[0, 1]), longer)


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE)
def test_fresh_runs_are_those_of_the_release(name, tmp_path):
    unpack(name, tmp_path)
    settings, _, episodes = LARGE[name]
    if name == "many_states":  # its largest reward is 0.5, for which the defaults have changed
        cap = settings["env"].horizon
        settings = settings | {"agent": {"tracked": lj.LSVIUCB(0.3, 1e-4, cap=cap)}}
    assert_as_released(sweep(**settings, episodes=episodes, out=tmp_path / "new"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_sweep_resumes(name, tmp_path, played):
    directory, settings = Directory(unpack(name, tmp_path)), INTERRUPTED[name]
    left = settings["episodes"] - directory.survey(directory.requested()).done
    assert ((left > 0) & (left < settings["episodes"])).any()
    with pytest.raises(ValueError, match="incomplete"):
        lj.load(directory.path)
    assert_as_released(sweep(**settings, out=directory.path), tmp_path)
    assert sum(played) == left.sum()


def test_a_state_keeps_its_format_when_it_is_stored_again(tmp_path):
    directory = Directory(unpack("table", tmp_path))
    config = directory.requested()
    old = pieces.read(next(directory.pieces.glob("*.npz")), config)
    moved = pieces.join([old.rows(slice(1)), old.rows(slice(1))])
    assert pieces.read(directory.save(moved, config, "all"), config).version == 1
    assert old.kind != pieces.Piece(old.runs, old.done, old.records, old.finals, old.state).kind


def test_the_files_of_tune_open_and_are_not_overwritten(tmp_path, cli):
    out = unpack("tune", tmp_path)
    before = (out / "tuning.json").read_text()
    assert "already holds" in cli(f"{COMMANDS['tune']} --out stored")[2]
    assert (out / "tuning.json").read_text() == before
    stored = json.loads(before)
    assert getattr(lj, stored["type"])(**stored["agent"]).cap == np.inf


@pytest.mark.slow
def test_a_check_is_recognised_and_gives_the_same_numbers(tmp_path, cli):
    path = unpack("check", tmp_path) / "check.nc"
    with xr.open_datatree(path, engine="h5netcdf") as tree:
        stored = {name: node.to_dataset().load() for name, node in tree.children.items()}
    assert "different experiment" in cli(f"{COMMANDS['check']} --ridge 1 --out stored")[2]
    assert cli(f"{COMMANDS['check']} --out stored")[0] == 0
    with xr.open_datatree(path, engine="h5netcdf") as tree:
        for name, old in stored.items():
            xr.testing.assert_allclose(tree[name].to_dataset()[list(old)], old, atol=1e-3)


@pytest.mark.slow
def test_runs_that_the_release_got_wrong_are_not_extended(tmp_path):
    out, settings = shutil.copytree(FORMAT1 / "dense", tmp_path / "a"), EXPERIMENTS["dense"]

    class LSVIUCB(lj.LSVIUCB):  # under the stored name; the release ignored the override
        def update(self, task, state, trajectory, plan):
            return state

    agents = settings["agent"] | {"every": LSVIUCB(0.5, 1, cap=0.3)}
    with pytest.raises(
        ValueError, match=r"LSVIUCB \(agent 'every'\) no longer computes its stored runs"
    ):
        sweep(**settings | {"agent": agents}, episodes=12, out=out)
    assert lj.load(out).sizes["episode"] == 5


@pytest.mark.parametrize("change", [lambda x: x[:, 1:], lambda x: x[..., None], np.float32])
def test_a_checkpoint_array_of_the_wrong_shape_or_type_is_refused(tmp_path, change):
    settings = {"seeds": 2, "keep": "state", "out": tmp_path}
    sweep(DENSE, lj.LSVIUCB(), episodes=3, **settings)
    for path in tmp_path.glob("pieces/*.npz"):
        arrays = dict(np.load(path))
        np.savez(path, **arrays | {"state/agent.roots": change(arrays["state/agent.roots"])})
    with pytest.raises(
        ValueError, match=r"agent\.roots is float.* there and float64\[4, 4, 4\] here"
    ):
        sweep(DENSE, lj.LSVIUCB(), episodes=6, **settings)
