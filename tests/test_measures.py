"""Any variable as the measure, on made-up results of an interaction."""

import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from made_up import study_of
from scipy import stats

import lsvi_jax as lj
from lsvi_jax.results import curves
from lsvi_jax.results.tables import format_summary
from lsvi_jax.studies.entries import choose

ROUNDS = np.arange(1, 101)
LUCK = np.random.default_rng(0).uniform(1, 1.2, (8, 1))


def played(regret, violation):
    """Regret grows as a root, and violation as a line. The gap is a level."""

    def variable(values, name, kind, *own):
        return ("seed", "episode", *own), values, {"long_name": name, "kind": kind}

    costs = (LUCK * ROUNDS)[..., None] * [1, 2]
    variables = {
        "regret": variable(regret * LUCK * ROUNDS**0.5, "cumulative regret", "total"),
        "violation": variable(violation * LUCK * ROUNDS, "cumulative violation", "total"),
        "gap": variable(regret * LUCK / ROUNDS, "gap", "level"),
        "test_reward": variable(regret * LUCK * ROUNDS, "test reward", "total"),
        "costs": variable(costs, "costs", "total", "costs_axis_0"),
        "failed": ("seed", np.zeros(8, bool)),
    }
    return xr.Dataset(
        variables, {"seed": range(8), "episode": ("episode", ROUNDS, {"long_name": "round"})}
    )


AGENTS = {"bold": played(1, 5), "safe": played(3, -1)}
STUDY = study_of({"p": AGENTS})
RESULT = STUDY.results["p"]


def test_a_summary_and_a_band_of_another_measure():
    row = lj.summary(RESULT, measure="violation").iloc[0]
    interval = stats.ttest_1samp(500 * LUCK[:, 0], 0).confidence_interval()
    assert (row["final_low"], row["final_high"]) == pytest.approx(interval)
    assert (row["late_rate"], row["exponent"]) == pytest.approx((5 * LUCK.mean(), 1))
    band = lj.confidence_band(RESULT, measure="violation").sel(agent="bold", episode=100)
    assert (band["low"], band["high"]) == pytest.approx(interval)
    assert row["measure"] == band.attrs["of"] == "cumulative violation"


def test_columns_that_make_no_sense_are_left_out():
    def has(measure):
        columns = STUDY.to_csv(measure=measure).splitlines()[0].split(",")
        return [name in columns for name in ("late_rate", "exponent", "solved_at")]

    assert has("regret") == [True, True, False]  # rounds have no V*
    assert has("violation") == [True, True, False]
    assert has("test_reward") == [True, False, False]
    assert has("gap") == [False, False, False]
    with pytest.raises(ValueError, match="solved_at is read from regret"):
        STUDY.to_latex("solved_at", measure="gap")


@pytest.mark.parametrize(
    ("measure", "maximize", "best"),
    [
        (None, None, "bold"),
        (None, True, "safe"),
        ("violation", None, "safe"),
        ("violation", True, "bold"),
        ("test_reward", None, "safe"),
        ("test_reward", False, "bold"),
    ],
)
def test_less_is_better_unless_it_is_a_reward_or_the_caller_says(measure, maximize, best):
    assert f"| {best} | **" in STUDY.to_markdown(measure=measure, maximize=maximize)
    selection = RESULT.rename(agent="cap").assign_coords(cap=[0, 1])
    assert choose({"cap": [0, 1]}, selection, measure, maximize) == {"cap": int(best == "safe")}


def test_two_measures_side_by_side():
    both = ["regret", "violation"]
    table = lj.summary(RESULT, measure=both)
    for name in both:
        assert table[f"{name}_final"].tolist() == lj.summary(RESULT, measure=name)["final"].tolist()
    assert format_summary(table).split()[:5] == ["agent", "rounds", "runs", "regret", "regret"]
    head, _, bold, safe, _, note = STUDY.to_markdown(measure=both).splitlines()
    assert head == "| Agent | p (regret) | p (violation) |"
    assert ["**" in cell for row in (bold, safe) for cell in row.split("|")[2:4]] == [1, 0, 0, 1]
    assert note.startswith("Mean cumulative regret and cumulative violation after 100 rounds")
    for figure in (lj.plot_regret(RESULT, measure=both), STUDY.plot(measure=both)):
        assert [ax.get_ylabel() for ax in figure.axes] == [f"cumulative {name}" for name in both]
        assert {ax.get_xlabel() for ax in figure.axes} == {"round"}
        assert figure.axes[1].lines[1].get_ydata()[-1] == pytest.approx(-100 * LUCK.mean())


def test_a_measure_with_axes_of_its_own():
    table = lj.summary(AGENTS, measure=["regret", "costs"])
    np.testing.assert_allclose(table["costs_final"], 100 * LUCK.mean() * np.array([1, 2, 1, 2]))
    np.testing.assert_allclose(table["regret_final"], 10 * LUCK.mean() * np.array([1, 1, 3, 3]))
    assert lj.summary(RESULT, measure="costs[1]")["final"][0] == pytest.approx(200 * LUCK.mean())
    with pytest.raises(ValueError, match=r'measure="costs\[0\]"'):
        STUDY.to_latex(measure="costs")


def test_without_regret_every_measure_is_shown_and_a_choice_needs_a_name():
    agents = {name: result.drop_vars(["regret", "test_reward"]) for name, result in AGENTS.items()}
    assert lj.summary(agents)["measure"][0] == "cumulative violation and gap"
    assert {"violation_standing", "gap_iqm"} <= set(study_of({"p": agents}).table)
    with pytest.raises(ValueError, match="pass measure= one of violation, gap, costs"):
        lj.confidence_band(agents["bold"])
    with pytest.raises(ValueError, match="no measure 'regret'; choose from violation"):
        lj.plot_regret(agents, measure="regret")


def test_a_failed_run_is_left_out_of_every_measure():
    result = AGENTS["bold"].assign(failed=("seed", np.arange(8) == 0))
    row = lj.summary(result, measure="gap").iloc[0]
    assert (row["failed"], row["final"]) == pytest.approx((1, LUCK[1:].mean() / 100))


@pytest.mark.parametrize("other", ["regret", "costs"])
def test_each_measure_counts_its_own_failed_runs(other):
    result = AGENTS["bold"].assign(gap=lambda x: x["gap"].where(x["seed"] < 4, np.inf))
    table = lj.summary(result, measure=[other, "gap"])
    counts = [f"{other}_runs", f"{other}_failed", "gap_runs", "gap_failed", "runs", "failed"]
    assert table.loc[0, counts].tolist() == [8, 0, 8, 4, 8, 4]
    assert table["gap_final"][0] == pytest.approx(LUCK[:4].mean() / 100)
    assert format_summary(table).count("failed") == format_summary(table).count("gap failed") == 1
    study = study_of({"p": {"a": result}})._showing(["regret", "gap"])
    assert study.table.loc[0, ["regret_failed", "gap_failed", "failed"]].tolist() == [0, 4, 4]
    assert "without 4 failed runs" in study.plot().legends[0].get_title().get_text()
    grid = result.expand_dims(cap=[1, 2])
    assert lj.plot_final(grid, measure="gap").axes[0].get_ylabel().endswith("without 8 failed runs")


def test_a_stream_counts_steps():
    agents = {k: x.assign_coords(steps=("episode", 20 * ROUNDS)) for k, x in AGENTS.items()}
    study, table = study_of({"p": agents}), lj.summary(agents, measure="violation")
    assert table.loc[0, ["steps", "late_rate"]].tolist() == pytest.approx([2000, LUCK.mean() / 4])
    assert {"steps", "late/step"} <= set(format_summary(table).split())
    assert "after 2,000 steps" in study.to_latex()
    for (ax,) in (lj.plot_regret(study.results["p"]).axes, study.plot().axes):
        assert (ax.get_xlabel(), ax.lines[0].get_xdata()[-1]) == ("step", 2000)
    grid = study.results["p"].rename(agent="cap").assign_coords(cap=[1, 2])
    assert lj.plot_final(grid).axes[0].get_ylabel().endswith("after 2,000 steps")


def test_a_large_family_is_read_in_few_blocks():
    values = np.random.default_rng(0).random((10_000, 1, 100)).cumsum(axis=-1)
    family = xr.Dataset({"regret": (("instance", "seed", "episode"), values)}, {"episode": ROUNDS})
    assert len(list(curves.curves(family)[0].blocks())) == 1
    assert lj.summary(family)["final"].item() == pytest.approx(values[..., -1].mean())


@pytest.mark.slow
def test_reading_results_needs_no_jax():
    names = "lj.load, lj.summary, lj.confidence_band, lj.plot_regret, lj.Study"
    code = f"import sys, lsvi_jax as lj; {names}; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
