"""Files that commit da2ac4e stored in format 2: they open, resume and grow, to its numbers.

Only public names and the documented layout of the files are used, so that this outlives any
change inside the package. test_samples.py does the same for format 1.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from samples.experiments2 import COMMAND, STOPPED, STUDY, SWEEPS, TUNINGS
from support import read, sweep

import lsvi_jax as lj

FORMAT2 = Path(__file__).parent / "samples" / "format2"
MARK = 64


def unpack(name, root):
    shutil.unpack_archive(FORMAT2 / f"{name}.zip", root)
    return root / "stored"


def mark_checkpoints(out):
    """Add to the stored runs' total reward, which a run that is played again would not show.

    Return their seeds, and the episodes that they have played.
    """
    seeds, done = set(), set()
    for path in out.glob("pieces/*.npz"):
        with np.load(path) as file:
            arrays = dict(file)
        np.savez(path, **arrays | {"state/reward": arrays["state/reward"] + MARK})
        seeds.update(arrays["seeds"].tolist())
        done.add(int(arrays["done"]))
    (episode,) = done
    return sorted(seeds), episode


def assert_carried_on(result, root, env, episode):
    expected = read(root / "continued.nc").sel(seed=result["seed"])
    marks = MARK * ((expected["seed"] < 2) & (expected["episode"] > episode))
    expected["cumulative_reward"] += marks
    if isinstance(env, lj.Simulator) and "regret" in expected:  # estimated from the rewards
        expected["regret"] -= marks
    # One different action would move a reward or a regret by far more than this.
    xr.testing.assert_allclose(result[list(expected)], expected, rtol=1e-5, atol=1e-4)
    assert not result["failed"].any()


def assert_table(study, path):
    expected = pd.read_csv(path, index_col=0)
    for column in ("env", "agent"):
        assert list(study.table[column]) == list(expected[column])
    for column in ("bonus_scale", "final"):
        np.testing.assert_allclose(study.table[column], expected[column], rtol=1e-5)


def test_every_sample_is_tested():
    stored = {path.stem for path in FORMAT2.glob("*.zip")}
    assert stored == {*SWEEPS, *STOPPED, *TUNINGS, "study", "tune_command"}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_result_opens_and_is_joined_again_from_its_pieces(name, tmp_path):
    out = unpack(name, tmp_path)
    expected = read(out / "results.nc")
    assert expected.attrs["format_version"] == 2
    xr.testing.assert_identical(lj.load(out), expected)
    (out / "results.nc").unlink()
    joined = lj.load(out)
    xr.testing.assert_equal(joined[list(expected)], expected)
    assert json.loads(joined.attrs["versions"])["lsvi-jax"] == "0.1.0" != lj.__version__


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_sweep_says_what_is_missing(name, tmp_path):
    with pytest.raises(ValueError, match="2 of 2 runs are missing"):
        lj.load(unpack(name, tmp_path))


def test_a_study_opens(tmp_path):
    assert_table(lj.load(unpack("study", tmp_path)), tmp_path / "stored.csv")


def test_the_files_of_tune_open_and_are_not_overwritten(tmp_path, cli):
    out = unpack("tune_command", tmp_path)
    before = (out / "tuning.json").read_text()
    assert "already holds" in cli(f"{COMMAND} --out stored")[2]
    assert (out / "tuning.json").read_text() == before
    stored = json.loads(before)
    assert getattr(lj, stored["type"])(**stored["agent"]).ridge == stored["agent"]["ridge"]
    final = lj.load(out / "evaluation")["regret"].isel(episode=-1)
    means = sorted(stored[end]["mean"] for end in ("before", "after"))
    np.testing.assert_allclose(np.sort(final.mean("seed").values.ravel()), means, rtol=1e-5)
    assert lj.load(out).agent.ridge == pytest.approx(stored["agent"]["ridge"])


def test_a_tuning_opens(tmp_path):
    tuned, expected = lj.load(unpack("tuning", tmp_path)), read(tmp_path / "continued.nc")
    expected = expected.drop_vars(["ridge_slope", "bonus_scale_slope"])  # format 2 stored none
    found = tuned.history.assign(before=tuned.before.mean, after=tuned.after.mean)
    xr.testing.assert_allclose(found[list(expected)], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_more_episodes(name, tmp_path):
    out, (settings, stored, episodes) = unpack(name, tmp_path), SWEEPS[name]
    assert mark_checkpoints(out) == ([0, 1], stored)
    # A new seed must draw what the release drew. It may compile again, so few samples get one.
    seeds = 3 if name in ("family", "switching", "slots_of_many_states", "per_action_masked") else 2
    result = sweep(**settings, episodes=episodes, seeds=seeds, out=out)
    assert_carried_on(result, tmp_path, settings["env"], stored)


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_sweep_resumes(name, tmp_path):
    out = unpack(name, tmp_path)
    assert mark_checkpoints(out) == ([0, 1], 300)
    result = sweep(**STOPPED[name], episodes=520, seeds=2, out=out)
    assert_carried_on(result, tmp_path, STOPPED[name]["env"], 300)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a best value lies on the edge")
def test_a_study_gains_a_seed(tmp_path):
    out = unpack("study", tmp_path)
    before = {path: path.read_bytes() for path in out.rglob("pieces/*.npz")}
    assert_table(lj.compare(**STUDY, seeds=3, out=out, progress=False), tmp_path / "continued.csv")
    # The new runs lie beside the stored ones, and no sweep was begun afresh elsewhere.
    assert {path.parent for path in out.rglob("pieces/*.npz")} == {path.parent for path in before}
    assert all(path.read_bytes() == data for path, data in before.items())


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNINGS)
def test_a_tuning_resumes(name, tmp_path):
    out, (settings, stored) = unpack(name, tmp_path), TUNINGS[name]
    with np.load(out / "descent.npz") as file:
        losses = file["losses"]
    assert len(losses) == stored
    tuned, expected = lj.tune(**settings, out=out, progress=False), read(tmp_path / "continued.nc")
    found = tuned.history.assign(before=tuned.before.mean, after=tuned.after.mean)
    xr.testing.assert_allclose(found[list(expected)], expected, rtol=1e-3, atol=1e-4)
    with np.load(out / "descent.npz") as file:
        np.testing.assert_array_equal(file["losses"][:stored], losses)
