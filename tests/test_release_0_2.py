"""What 0.2.0 stored with its defaults, on rewards far from 1, carries on with the same numbers."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from samples.experiments_0_2 import (
    ARCHIVE,
    CONTINUED,
    SEEDS,
    STORED,
    STUDY,
    SWEEPS,
    TUNING,
    UNFINISHED,
)
from support import read, sweep

import lsvi_jax as lj


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", SWEEPS)
def test_a_result_opens(name, root):
    xr.testing.assert_identical(lj.load(root / name), read(root / name / "results.nc"))


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_more_episodes_and_seeds(name, root, played):
    longer = sweep(**SWEEPS[name], episodes=CONTINUED, seeds=SEEDS, keep=["state"], out=root / name)
    assert sum(played) == (SEEDS * CONTINUED - 2 * STORED) * longer["failed"].size // SEEDS
    xr.testing.assert_allclose(longer, read(root / f"{name}.nc"), rtol=1e-5, atol=1e-4)


def test_an_unfinished_sweep_ends_as_it_began(root, played):
    settings = UNFINISHED | {"episodes": CONTINUED, "seeds": SEEDS}
    for _ in range(2):
        result = sweep(**settings, out=root / "unfinished")
        xr.testing.assert_allclose(result, read(root / "unfinished.nc"), rtol=1e-5)
        assert json.loads(result.attrs["config"])["agents"][""]["bonus_scale"] == 0.3
    assert sum(played) == SEEDS * (CONTINUED - STORED)
    assert json.loads(sweep(**settings).attrs["config"])["agents"][""]["bonus_scale"] == 30


@pytest.mark.slow
def test_a_study_opens_and_grows(root):
    def check(study, name):
        expected = pd.read_csv(root / name, index_col=0)[["agent", "ridge", "final"]]
        pd.testing.assert_frame_equal(study.table[list(expected)], expected, check_dtype=False)

    check(lj.load(root / "study"), "study.csv")
    with pytest.warns(UserWarning, match="edge"):
        grown = lj.compare(**STUDY, seeds=SEEDS, out=root / "study", progress=False)
    check(grown, "larger_study.csv")


def test_a_tuning_opens_and_is_judged_again(root):
    xr.testing.assert_allclose(lj.load(root / "tuning").history, read(root / "tuning.nc"))
    after = lj.load(root / "tuning").after
    shutil.rmtree(root / "tuning" / "evaluation")
    tuned = lj.tune(**TUNING, evaluation_runs=4, out=root / "tuning", progress=False)
    found = tuned.agent.bonus_scale, tuned.agent.ridge
    np.testing.assert_allclose(found, np.loadtxt(root / "tuned.txt"), rtol=1e-6)
    assert tuned.after.mean == pytest.approx(after.mean)
