"""A study's statistics and tables, on made-up curves."""

import io
import shutil
import subprocess
import warnings

import numpy as np
import pandas as pd
import pytest
from made_up import EPISODES, ending_at, runs, study_of, tried
from scipy import stats

import lsvi_jax as lj
from lsvi_jax.results import statistics
from lsvi_jax.results import tables as markup
from lsvi_jax.results.curves import curves
from lsvi_jax.results.statistics import rank, solved_at
from lsvi_jax.studies.entries import Entry, StudyJob, choose

NOISE = np.random.default_rng(0).normal(size=(4, 21))


def test_differences_are_paired_within_a_problem_and_corrected():
    finals = 10 + NOISE + np.arange(4)[:, None]
    agents = dict(zip("abcd", finals, strict=True))
    problems = {n: {a: ending_at(n * x) for a, x in agents.items()} for n in (1, 5)}
    table = study_of({f"times {n}": own for n, own in problems.items()}).table
    assert table["difference"].isna().tolist() == [True, False, False, False] * 2
    expected = stats.ttest_rel(5 * finals[2], 5 * finals[0]).confidence_interval(1 - 0.05 / 6)
    assert table.loc[6, ["difference_low", "difference_high"]].tolist() == pytest.approx(expected)
    own = stats.ttest_1samp(5 * finals[2], 0).confidence_interval()
    assert table.loc[6, ["final_low", "final_high"]].tolist() == pytest.approx(own)


@pytest.mark.parametrize("shape", [(7,), (20,), (33,), (9, 4)])
def test_the_median_and_interquartile_mean_against_scipy(shape):
    finals = np.random.default_rng(len(shape)).lognormal(size=shape)
    finals.flat[3] = np.nan
    row, sound = study_of({"p": {"a": ending_at(finals)}}).table.iloc[0], finals[finals > 0]
    assert (row["median"], row["iqm"]) == pytest.approx(
        (np.median(sound), stats.trim_mean(sound, 0.25))
    )
    assert row["iqm_low"] < row["iqm"] < row["iqm_high"]


def test_bootstrap_intervals_cover_even_when_instances_differ():
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        finals = rng.normal(size=(12, 1)) + 0.1 * rng.normal(size=(12, 5))
        row = rank(curves(runs(finals[..., None], [100])), "iqm", 0.9, 0.1).iloc[0]
        covered.append(row["low"] <= 0 <= row["high"])
    assert np.mean(covered) == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize(
    ("statistic", "seeds", "agents"), [("iqm", 5, 2), ("median", 6, 3), ("mean", 1, 2)]
)
def test_no_mark_without_an_interval_and_the_table_says_why(statistic, seeds, agents):
    finals = {f"a{i}": ending_at(143 * 23**i + NOISE[i, :seeds]) for i in range(agents)}
    study = study_of({"p": finals})
    note, table = study.to_latex(statistic).split("\n", 1)
    assert "underline" not in table
    assert "textbf" not in table
    assert "On p there are too few seeds to compare agents" in note


def standings(*finals, statistic="mean"):
    found = [curves(runs(np.asarray(own, float)[..., None], [100]))[0] for own in finals]
    return rank(found, statistic, 0.95, 0.1)["standing"].tolist()


def test_neither_a_survivor_nor_rounding_earns_a_mark():
    sound = 10 + NOISE[0, :8]
    assert standings([1] + [np.nan] * 7, sound, sound + 9) == ["", "best", "worse"]
    assert standings([1] * 7 + [np.nan], sound, sound + 9) == ["", "", "worse"]
    for statistic in ("mean", "iqm"):
        for score in (0, 5):
            assert standings([score] * 8, [score + 1e-12] * 8, statistic=statistic)[1] == "tied"
        assert standings([5] * 8, [6] * 8, statistic=statistic) == ["best", "worse"]
    assert standings([5, 5], [6, 6]) == ["", ""]  # two runs that learn, and two that do not


@pytest.mark.parametrize(
    ("agents", "mean", "iqm"), [(2, 3, 6), (3, 4, 7), (5, 3, 9), (10, 3, 11), (20, 3, 13)]
)
def test_the_fewest_seeds_that_give_marks_are_those_in_the_manual(agents, mean, iqm):
    finals = 100 * np.arange(agents)[:, None] + np.random.default_rng(0).random((agents, 13))
    for statistic, seeds in (("mean", mean), ("iqm", iqm)):
        assert not any(standings(*finals[:, : seeds - 1], statistic=statistic))
        marks = standings(*finals[:, :seeds], statistic=statistic)
        assert (marks[0], marks[-1]) == ("best", "worse")


def normal(rng, shape):
    return rng.normal(size=shape[1:]) + rng.normal(size=shape)  # a seed's luck is shared


def skewed(rng, shape):
    return rng.lognormal(sigma=1.5, size=shape)


def stuck_or_not(rng, shape):
    return 100 * (rng.random(shape) < 0.5) + rng.normal(size=shape)


def false_alarms(draw, agents, seeds, statistic, trials):
    """Return the share of tables that call one of some equal agents worse."""
    rng, count = np.random.default_rng(agents), 0
    for _ in range(trials):
        values = draw(rng, (agents, seeds, 1))
        scores, draws = values.mean(axis=(1, 2)), None
        if statistic != "mean":
            scores, draws = statistics._bootstrap(values, statistic)
        count += "worse" in statistics._standings(values, scores, draws, 0.95)
    return count / trials


@pytest.mark.parametrize(
    ("draw", "agents", "seeds", "statistic", "trials"),
    [
        (normal, 2, 16, "mean", 1000),
        (normal, 3, 4, "mean", 1000),
        (normal, 10, 16, "mean", 500),
        (normal, 20, 120, "mean", 400),
        (stuck_or_not, 2, 3, "mean", 1000),
        (stuck_or_not, 5, 2, "mean", 100),
        (skewed, 5, 8, "mean", 500),
        (stuck_or_not, 20, 5, "mean", 150),
        (normal, 2, 12, "iqm", 200),
        (stuck_or_not, 4, 12, "median", 100),
    ],
)
def test_equal_agents_are_called_worse_in_at_most_5_percent_of_tables(
    draw, agents, seeds, statistic, trials
):
    noise = 2 * np.sqrt(0.05 * 0.95 / trials)
    assert false_alarms(draw, agents, seeds, statistic, trials) <= 0.05 + noise


@pytest.mark.parametrize("statistic", ["mean", "median", "iqm"])
def test_a_real_gap_is_found_among_twenty_agents(statistic):
    finals = normal(np.random.default_rng(0), (20, 24))
    finals[7] += 4
    marks = standings(*finals, statistic=statistic)
    assert [i for i, mark in enumerate(marks) if mark == "worse"] == [7]


def stuck_until(*episodes):
    return runs(np.minimum(EPISODES, np.array(episodes, float)[:, None]))


def test_episodes_to_solve():
    result = stuck_until(0, 20, 35, 90, 95, 100, 10, np.nan)
    result["regret"][1, 70:] += 1  # one slip is no relapse
    result["regret"][6, 50:] += np.minimum(EPISODES[:50], 10)  # ten in a row are
    expected = [0, 20, 35, 90, np.inf, np.inf, 60, np.nan]
    np.testing.assert_array_equal(solved_at(curves(result)[0], 0.1)[0], expected)
    study = study_of({"p": {"a": result, "b": stuck_until(*[100] * 8)}})
    assert study.table["solved_at"].tolist() == [60, np.inf]
    assert study.table["unsolved"].tolist() == [2 / 7, 1]
    assert "(29% never) (1 failed) |\n| b | ∞ (100% never)" in study.to_markdown("solved_at")
    for unreadable in (result.sel(episode=[10, 100]), result.drop_vars("optimal_value")):
        assert np.isnan(solved_at(curves(unreadable)[0], 0.1)).all()


def test_the_best_is_marked_with_those_that_pairing_cannot_tell_from_it():
    luck = 100 + 30 * NOISE[0]  # hides every difference unless runs are paired
    wobble = (NOISE[1] - NOISE[1].mean()) / stats.sem(NOISE[1])
    finals = {"far": luck + 5, "best": luck, "near": luck + wobble + 2.8, "past": luck + wobble + 3}
    # With 20 degrees of freedom, t must exceed 2.09 for one comparison and 2.93 for all six pairs.
    study = study_of({"p": {name: ending_at(x) for name, x in finals.items()}})
    assert study.table["standing"].tolist() == ["worse", "best", "tied", "worse"]
    cell = f"{luck.mean():.0f} $\\pm$ {2.086 * stats.sem(luck):.0f}"
    assert f"best & \\textbf{{{cell}}} \\\\\nnear & \\underline{{" in study.to_latex()
    assert study.to_latex(transpose=True).splitlines()[3].startswith("Problem & far & best")
    assert "| far | 1" in study.to_markdown("iqm")  # unmarked, since resampling is paired too


@pytest.mark.parametrize("draw", [normal, skewed, stuck_or_not])
@pytest.mark.parametrize(("agents", "seeds"), [(2, 6), (3, 5), (5, 12)])
def test_a_mark_agrees_with_the_intervals_beside_it(draw, agents, seeds):
    rng, seen = np.random.default_rng(0), set()
    for trial in range(60):
        finals = draw(rng, (agents, seeds))
        finals += rng.uniform(0, 3) * finals.std() * rng.random((agents, 1))
        found = [curves(runs(own[:, None], [100]), maximize=trial % 2 == 0)[0] for own in finals]
        marks = rank(found, "mean", 0.95, 0.1)["standing"].tolist()
        table, best = statistics.differences(found, marks, 0.95), marks.index("best")
        for i in set(range(agents)) - {best}:
            row = {name: column[i] for name, column in table.items()}
            assert row["from_best"] == pytest.approx((finals[i] - finals[best]).mean())
            assert (row["from_best_low"] <= 0 <= row["from_best_high"]) == (marks[i] == "tied")
            if i and marks[i] == "tied" and marks[0] != "worse":
                assert row["difference_low"] <= 0 <= row["difference_high"]
        seen.update(marks)
    assert seen == {"best", "tied", "worse"}


def test_a_tie_by_shuffling_or_by_rounding_has_an_interval_that_reaches_zero():
    lucky = np.array([100.0] * 5 + [0, 0, 0])  # t is 3.4, yet five heads come once in 16 times
    assert stats.ttest_1samp(lucky, 0).confidence_interval().low > 0
    for gap in (lucky, 1e-12):
        agents = {"a": ending_at(np.zeros(8)), "b": ending_at(np.zeros(8) + gap)}
        row = study_of({"p": agents}).table.loc[1]
        assert row[["standing", "difference_low", "from_best_low"]].tolist() == ["tied", 0, 0]


def test_runs_that_never_solve_count_as_the_worst():
    agents = {
        "quick": stuck_until(*[10] * 30, 100, 100),
        "rash": stuck_until(*[10] * 18, *[100] * 14),
        "sure": stuck_until(*range(20, 52)),
        "slow": stuck_until(*range(50, 82)),
    }
    rows = study_of({"p": agents}).to_markdown("solved_at").splitlines()[2:6]
    assert [row.split()[3] for row in rows] == ["*10", "10", "**36", "66"]
    level = study_of({"p": {"quick": agents["quick"], "sure": stuck_until(*[10] * 32)}})
    assert "| quick | *10 [10, 10]* (6% never) |\n| sure | **10 " in level.to_markdown("solved_at")


def test_equal_agents_that_may_never_solve_are_seldom_called_worse():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        values = np.where(rng.random((3, 16, 1)) < 0.2, np.inf, rng.lognormal(size=(3, 16, 1)))
        marks = statistics._standings_by_solving(
            values, *statistics._bootstrap(values, "median"), 0.95
        )
        alarms += "worse" in marks
    assert alarms <= 5


def test_the_seeds_are_counted_and_the_unit_is_named():
    def both(finals):
        return (result := ending_at(finals)).assign(days=result["regret"].drop_attrs())

    study = study_of({"shop": {"a": both(NOISE[0])}, "farms": {"a": both(NOISE[:3, :1])}})
    head, *_, note = study.to_markdown(unit="$").splitlines()
    assert head == r"| Agent | shop (\$) | farms (\$) |"
    assert note.startswith(r"Mean cumulative regret in \$ after 100 episodes")
    assert "interval over 21 seeds or 3 instances of 1 seed." in note
    latex = study.to_latex(measure=["regret", "days"], unit={"shop": "%", "days": "d"})
    assert r"shop (regret, \%) & shop (days, d) & farms (regret) & farms (days, d)" in latex
    assert "over 21 seeds" in latex
    figure = study.plot(unit={"shop": "kg"})
    assert [x.get_ylabel() for x in figure.axes] == ["cumulative regret in kg", "cumulative regret"]
    assert "21 seeds or 3 instances" in figure.legends[0].get_title().get_text()
    assert "kg" not in study._showing(unit="kg").to_markdown(measure="days")
    with pytest.raises(ValueError, match="unit names 'shp', but the study has shop"):
        study.to_latex(unit={"shp": "kg"})


@pytest.mark.parametrize(
    ("field", "values", "open_ends"),
    [
        ("epsilon", [0, 0.1, 1], []),
        ("epsilon", [0.1, 0.5], [0.1, 0.5]),
        ("ridge", [1e-12, 1], [1e-12, 1]),
        ("discount", [0.9, 1], [0.9]),
        ("round_length", [1, 50], [50]),
    ],
)
def test_the_end_of_a_field_s_range_is_no_edge(field, values, open_ends):
    agent = lj.DecoderUCB() if field == "round_length" else lj.EpsilonGreedy()
    job = StudyJob(None, agent, {field: values}, None, None)
    entries = [
        Entry(None, job.grid, {field: x}, None, None, job.at_limit({field: x})) for x in values
    ]
    assert [entry.chosen[field] for entry in entries if entry.edges] == open_ends


def test_runs_that_never_learn_decide_the_mean_but_not_the_median():
    risky = np.r_[10 + NOISE[0, :18], 1000, 1000, 1000]
    study = study_of({"p": {"risky": ending_at(risky), "safe": ending_at(20 + NOISE[1])}})
    assert "| safe | **" in study.to_markdown()
    assert "| risky | **" in study.to_markdown("iqm")


def test_where_only_rewards_are_known_more_is_better():
    def rewards(result):
        return result.rename(regret="cumulative_reward")

    agents = {"low": rewards(ending_at(5 + NOISE[0])), "high": rewards(ending_at(9 + NOISE[1]))}
    study = study_of({"p": agents}, {"low": rewards(tried([[1], [3], [2]], ridge=[1.0, 2, 3]))})
    assert study.table["standing"].tolist() == ["worse", "best"]
    assert study.table["ridge"][0] == 2


def test_a_choice_avoids_failures_and_ties_do_not_go_to_the_edge():
    grid = {"cap": [3.0, 1.0, 2.0, 4.0]}
    assert choose(grid, tried([[5, 5], [1, np.nan], [6, 3], [9, 9]], **grid)) == {"cap": 2}
    assert choose({"cap": [1.0, 2.0, 3.0]}, tried(np.ones((3, 2)), cap=[1, 2, 3])) == {"cap": 2}
    selection = tried([[[4], [5], [6]], [[3], [1], [2]]], ridge=[2.0, 1], cap=[1.0, 2, 3])
    row = study_of({"p": {"a": ending_at([1, 2])}}, {"a": selection}).table.iloc[0]
    assert row[["ridge", "cap", "on_edge", "selection_runs"]].tolist() == [1, 2, "ridge", 6]


NAMES = ["=1+1", r"a_b & 50% #1 {x} $y$ \z ~^", "[v2] a|b <c> --d", "*ε-greedy, β ≥ 1, 8×8, café"]


def awkward():
    agents = {name: ending_at(NOISE[i] - i) for i, name in enumerate(NAMES)}
    return study_of({"R&D\n100%": agents})


def test_names_stay_text_in_csv_and_markdown():
    study = awkward()
    assert pd.read_csv(io.StringIO(study.to_csv()))["agent"].tolist() == ["'=1+1", *NAMES[1:]]
    assert r"| \[v2\] a\|b \<c\> --d | " in study.to_markdown()
    assert "\n$\\beta$ & " in study.to_latex(labels={"=1+1": r"$\beta$"})
    with pytest.raises(ValueError, match="labels names 'x'"):
        study.to_latex(labels={"x": "y"})
    with pytest.raises(ValueError, match="statistic must be one of mean, median"):
        study.to_latex("mode")


def test_latex_spells_accents_and_stars_and_warns_of_what_it_cannot_print():
    def name(text, **options):
        return study_of({"p": {text: ending_at([1, 2])}}).to_latex(**options).splitlines()[5]

    with warnings.catch_warnings(action="error"):
        assert name("β̂★").startswith(r"\ensuremath{\hat{\ensuremath{\beta}}}\ensuremath{\star} &")
        assert name("探索", labels={"探索": "Explore"}).startswith("Explore &")
    for text in ("探", "ℝ", "þ"):
        with pytest.warns(UserWarning, match=f"may not print '{text}'.*labels="):
            name(text)


def test_the_table_can_show_the_chosen_values_and_what_they_cost():
    selection = tried([[[4] * 3, [5] * 3], [[3] * 3, [1] * 3]], ridge=[2.0, 1], cap=[1, np.inf])
    study = study_of({"p": {"a": ending_at([1, 2]), "b": ending_at([1, 2])}}, {"a": selection})
    head, _, a, b = study.to_latex(chosen=True, labels={"ridge": r"$\lambda$"}).splitlines()[3:7]
    assert head == r"Agent & p & p (chosen) \\"
    assert a.endswith(r"& $\lambda$ = 1, cap = $\infty$ (12 runs) \\")
    assert b.endswith(r"& -- \\")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_the_tables(tmp_path):
    study = awkward()
    solving = study_of({"p": {"a": stuck_until(*range(30, 110, 10), np.nan)}})
    tables = study.to_latex(), study.to_latex("iqm", transpose=True), solving.to_latex("solved_at")
    letters = [*filter(markup._PRINTABLE.match, map(chr, range(0x3000))), "β̂", "x̄", "Σ̃", "★"]
    tables += (markup.latex_text(" ".join(letters)),)
    body = "\n".join([r"\documentclass{article}\usepackage{booktabs}\begin{document}", *tables])
    (tmp_path / "t.tex").write_text(body + r"\end{document}", "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "t.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout[-1500:]
    assert b"Missing character" not in (tmp_path / "t.log").read_bytes()
