"""Files of format 3, with an interaction, a stream and a stack: they open and grow."""

import shutil

import pandas as pd
import pytest
import xarray as xr
from samples.experiments3 import ARCHIVE, CONTINUED, STORED, SWEEPS
from support import read, sweep

import lsvi_jax as lj


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", SWEEPS)
def test_a_result_opens_and_is_joined_again_from_its_pieces(name, root):
    expected = read(root / name / "results.nc")
    assert expected.attrs["format_version"] == 3
    xr.testing.assert_identical(lj.load(root / name), expected)
    (root / name / "results.nc").unlink()
    xr.testing.assert_equal(lj.load(root / name), expected)


def test_a_study_and_a_tuning_open(root):
    expected = pd.read_csv(root / "study.csv", index_col=0)[["agent", "bonus_scale", "final"]]
    found = lj.load(root / "study").table[list(expected)]
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    xr.testing.assert_allclose(lj.load(root / "tuning").history, read(root / "tuning.nc"))


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_more_episodes(name, root, played):
    longer = sweep(**SWEEPS[name], episodes=CONTINUED, seeds=2, keep=["state"], out=root / name)
    assert sum(played) == (CONTINUED - STORED) * longer["failed"].size
    xr.testing.assert_allclose(longer, read(root / f"{name}.nc"), rtol=1e-5, atol=1e-4)
