"""Summaries, bands and plots, on curves whose truth is known."""

import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from support import DENSE, final, random_history, sweep

import lsvi_jax as lj
from lsvi_jax.interactions import WarmStart
from lsvi_jax.results import curves
from lsvi_jax.results.tables import write_csv
from lsvi_jax.sweeps.request import default_record_at, make_request

EPISODES = np.arange(1, 101)


def made(values, *dims, **coords):
    coords |= {"seed": np.arange(values.shape[-2]), "episode": EPISODES}
    return xr.Dataset({"regret": ((*dims, "seed", "episode"), values)}, coords)


def walks(*shape, seed=0):
    """Return curves whose mean is the episode number."""
    return np.random.default_rng(seed).normal(1, 1, (*shape, 100)).cumsum(axis=-1)


@pytest.mark.slow
def test_bands_cover_as_often_as_they_claim():
    trials = made(walks(400, 12), "trial", trial=np.arange(400))
    covered = {}
    for band in ("pointwise", "simultaneous"):
        found = lj.confidence_band(trials, band=band, level=0.9)
        covered[band] = (found["low"] <= EPISODES) & (found["high"] >= EPISODES)
    assert covered["pointwise"].mean() == pytest.approx(0.9, abs=0.03)
    assert covered["pointwise"].all("episode").mean() < 0.6
    assert covered["simultaneous"].all("episode").mean() == pytest.approx(0.9, abs=0.05)


def test_the_summary_against_scipy(monkeypatch):
    monkeypatch.setattr(curves, "BLOCK_VALUES", 300)  # three runs at a time
    a, b = walks(20), walks(30, seed=1) + 5
    row = lj.summary({"a": made(a), "b": made(b)}).iloc[1]
    interval = stats.ttest_1samp(b[:, -1], 0).confidence_interval()
    paired = stats.ttest_rel(b[:20, -1], a[:, -1]).confidence_interval()
    assert (row["final_low"], row["final_high"]) == pytest.approx(interval)
    assert (row["difference_low"], row["difference_high"], row["pairs"]) == pytest.approx(
        (*paired, 20)
    )
    assert (row["q10"], row["q50"]) == pytest.approx(np.percentile(b[:, -1], [10, 50]))
    band = lj.confidence_band(made(b)).isel(episode=-1)
    assert (band["low"], band["high"]) == pytest.approx(interval)


def test_the_exponent_of_a_power_law():
    values = np.array([[1.0], [2], [3]]) * EPISODES**0.5
    assert lj.summary(made(values))["exponent"].item() == pytest.approx(0.5)


def test_a_family_s_interval_is_over_instances():
    values = walks(5, 40) + 50 * np.arange(5)[:, None, None]
    row = lj.summary(made(values, "instance", instance=np.arange(5))).iloc[0]
    interval = stats.ttest_1samp(values[..., -1].mean(axis=1), 0).confidence_interval()
    assert (row["final_low"], row["final_high"]) == pytest.approx(interval)


def test_failed_runs_are_counted_and_left_out():
    values = walks(5)
    values[0, 50:] = np.nan
    row = lj.summary(made(values)).iloc[0]
    assert (row["failed"], row["final"]) == pytest.approx((1, values[1:, -1].mean()))
    np.testing.assert_allclose(lj.confidence_band(made(values))["mean"], values[1:].mean(axis=0))


@pytest.mark.parametrize(
    ("seeds", "band", "title"),
    [
        (1, "pointwise", "one sample, so no band"),
        (5, "pointwise", "mean, 95% pointwise confidence band"),
        (5, "simultaneous", "mean, 95% simultaneous confidence band"),
    ],
)
def test_every_band_says_what_it_is(seeds, band, title):
    (ax,) = lj.plot_regret(made(walks(seeds)), band=band).axes
    assert ax.get_legend().get_title().get_text() == title
    assert len(ax.collections) == (seeds > 1)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), walks(seeds).mean(axis=0))


def test_final_regret_against_one_or_two_hyperparameters():
    values = walks(2, 3, 4)
    result = made(values, "ridge", "bonus_scale", ridge=[1, 0.1], bonus_scale=[1, 2, 3])
    means = values[..., -1].mean(axis=-1)
    np.testing.assert_allclose(lj.plot_final(result).axes[0].images[0].get_array(), means[::-1])
    line = lj.plot_final(result.sel(ridge=1)).axes[0].lines[0]
    np.testing.assert_allclose(line.get_ydata().astype(float), means[0])
    with pytest.raises(ValueError, match="needs a grid"):
        lj.plot_final(result.sel(ridge=1, bonus_scale=1))


def test_names_stay_text(tmp_path):
    results = {"=1+1": made(walks(3)), r"_$\broken{$": made(walks(3))}
    figure = lj.plot_regret(results)
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_legend().get_texts()[1].get_text() == r"_\$\broken{\$ (3 seeds)"
    write_csv(lj.summary(results), tmp_path / "table.csv")
    assert pd.read_csv(tmp_path / "table.csv")["sweep"][0] == "'=1+1"


SQUARES = made(np.array([[1.0], [3]]) * EPISODES**2)


@pytest.mark.parametrize(
    ("recorded", "late_rate", "exponent"),
    [
        (EPISODES, 380, 2),  # 2·(100² − 90²)/10
        (EPISODES[::-1], 380, 2),
        ([10, 90, 100], 380, 2),
        ([1, 10, 100], np.nan, 2),
        ([90, 100], 380, np.nan),
        ([5, 50, 95, 100], np.nan, np.nan),
        ([88, 92, 100], 379.2, np.nan),  # read off the line between its two neighbours
        ([100], np.nan, np.nan),
    ],
)
def test_a_column_covers_its_stated_window_or_is_nan(recorded, late_rate, exponent):
    row = lj.summary(SQUARES.sel(episode=recorded)).iloc[0]
    found = row["final"], row["late_rate"], row["exponent"]
    assert found == pytest.approx((20000, late_rate, exponent), nan_ok=True)


def test_the_default_records_suffice_for_every_column():
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(2), np.log(2**31 - 1), 25))
    for last in [2, 11, 1001, 2**31 - 1, *lengths.astype(int)]:
        episodes = default_record_at(int(last))
        line = xr.Dataset({"regret": ("episode", 3.0 * episodes)}, {"episode": episodes})
        row = lj.summary(line).iloc[0]
        assert (row["late_rate"], row["exponent"]) == pytest.approx((3, 1)), last


def swept(env, offset):
    """Return made-up curves with the attributes of a real sweep."""
    config = make_request(env, lj.LSVIUCB(), 100, 3, None, None, ()).config
    result = made(walks(3) + offset).assign_attrs(format_version=1, config=config.to_json())
    return result.expand_dims(instance=range(len(env))) if isinstance(env, list) else result


def test_differences_stay_within_one_problem():
    a, b, c = (lj.envs.combination_lock(3, seed=seed) for seed in range(3))  # all have V* = 1
    problems = [a, b, a, b, [c, a], [c, b], [c, a, b]]
    table = lj.summary({str(i): swept(env, i**2) for i, env in enumerate(problems)})
    np.testing.assert_allclose(table["difference"], [np.nan, np.nan, 4, 8, np.nan, np.nan, 20])
    assert table["pairs"].tolist() == [0, 0, 3, 3, 0, 0, 2]


def test_what_tells_problems_apart_in_a_dataset_made_elsewhere():
    def differences(results):
        return lj.summary(results)["difference"].fillna(-1).round(9).tolist()

    one, two = made(walks(3)), made(walks(3) + 2)
    assert differences({"a": one, "b": two}) == [-1, 2]
    valued = {"a": one.assign(optimal_value=1), "b": two.assign(optimal_value=2)}
    named = {"a": one.assign_attrs(problem="river"), "b": two.assign_attrs(problem="sea")}
    assert differences(valued) == differences(named) == [-1, -1]
    values = walks(3) + np.array([[0, 10], [1, 30]])[..., None, None]
    both = made(values, "agent", "width", agent=["x", "y"], width=["thin", "wide"])
    both.attrs["problem_parameters"] = "width"
    assert differences(both) == [-1, -1, 1, 20]
    assert differences({w: both.sel(width=w) for w in ("thin", "wide")}) == [-1, 1, -1, 20]


def test_seeds_without_a_coordinate_are_paired_in_order():
    results = {name: made(walks(3) + i).drop_vars("seed") for i, name in enumerate("ab")}
    assert lj.summary(results).loc[1, ["difference", "pairs"]].tolist() == pytest.approx([1, 3])


def test_warm_starts_of_one_model_are_paired():
    def warm(seed=0, mdp=DENSE):
        return WarmStart(mdp, random_history(DENSE, 3, seed))

    sizes, other = {"episodes": 5, "seeds": 4}, lj.envs.random_linear(5, 3, 4, 4, seed=1)
    envs = {"cold": DENSE, "one": warm(0), "two": warm(1), "other": warm(0, other)}
    results = {name: sweep(env, lj.LSVIUCB(), **sizes) for name, env in envs.items()}
    results["grid"] = sweep(lambda log: warm(log), lj.LSVIUCB(), grid={"log": [0, 1]}, **sizes)
    cold, one, two = (final(results[name]).mean().item() for name in ("cold", "one", "two"))
    expected = np.array([np.nan, one, two, np.nan, one, two]) - cold
    np.testing.assert_allclose(lj.summary(results)["difference"], expected, atol=1e-6)
    assert lj.summary(results["grid"])["difference"][1] == pytest.approx(two - one)
    grid = {"which": [0, 1], "log": [0, 1]}
    mixed = sweep(
        lambda which, log: warm(log, [DENSE, other][which]), lj.LSVIUCB(), grid=grid, **sizes
    )
    assert lj.summary(mixed)["pairs"].tolist() == [0, 4, 0, 4]
