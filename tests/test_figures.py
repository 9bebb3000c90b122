"""What a reader needs of a figure, on made-up curves."""

import io
import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from made_up import ending_at, study_of, tried

import lsvi_jax as lj


def study(agents, **attrs):
    own = {f"agent number {i}": ending_at([i + 1, i + 2], **attrs) for i in range(agents)}
    return study_of(dict.fromkeys(["RiverSwim", "DeepSea", "Random linear"], own))


def texts(legend):
    return [text.get_text() for text in legend.get_texts()]


@pytest.mark.parametrize(
    ("agents", "figsize"), [(5, (6.75, 2.2)), (2, "column"), (19, "column"), (19, "page")]
)
def test_panels_stay_readable_above_one_legend(agents, figsize):
    figure = study(agents).plot(figsize=figsize)
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert len(texts(legend)) == agents
    assert figure.get_figwidth() == (3.25 if figsize == "column" else 6.75)
    boxes = [ax.get_tightbbox() for ax in figure.axes] + [legend.get_window_extent()]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert min(min(ax.bbox.size) for ax in figure.axes) > 0.9 * figure.dpi


def test_an_agent_looks_the_same_in_every_panel_and_style_and_differs_without_colour():
    def looks(ax):
        return [(x.get_color(), x._unscaled_dash_pattern, x.get_marker()) for x in ax.lines]

    found = [looks(ax) for ax in study(19).plot().axes]
    with plt.style.context("grayscale"):
        found += [looks(lj.plot_regret(study(19).results["DeepSea"]).axes[0])]
    assert all(own == found[0] for own in found)
    assert len({str(look[1:]) for look in found[0]}) == 19


def test_names_are_literal_and_labels_may_hold_math():
    made = study_of({r"$\no{$": {r"_$\broken{$": ending_at([1, 2]), "b": ending_at([2, 3])}})
    figure = made.plot(labels={"b": r"$\beta$"}, colors={"b": "red"})
    for kind in ("pdf", "svg", "png"):
        figure.savefig(io.BytesIO(), format=kind)
    assert texts(figure.legends[0]) == [r"_\$\broken{\$", r"$\beta$"]
    assert figure.axes[0].lines[1].get_color() == "red"


def test_plot_regret_s_legend_labels_and_colours():
    result = study(2).results["DeepSea"].expand_dims(ridge=[0.1, 1])
    colors = {"ridge=1": "red"}
    (ax,) = lj.plot_regret(result, labels={"agent number 0": "$A$"}, colors=colors).axes
    assert texts(ax.get_legend())[::3] == ["ridge=0.1, $A$", "ridge=1, agent number 1"]
    assert [line.get_color() == "red" for line in ax.lines] == [False, False, True, True]
    (ax,) = lj.plot_regret(result, labels=list("abcd"), legend=False).axes
    assert (ax.get_legend(), ax.get_legend_handles_labels()[1]) == (None, list("abcd"))
    lj.plot_regret(ending_at([1, 2]), ax=ax)
    assert len({line.get_color() for line in ax.lines}) == 5
    with pytest.raises(ValueError, match=r"colors names 'x', but the curves have ridge=0\.1"):
        lj.plot_regret(result, colors={"x": "red"})
    with pytest.raises(ValueError, match="a list of 4"):
        lj.plot_regret(result, labels=["a"])


def test_a_long_legend_neither_covers_the_curves_nor_crushes_a_panel():
    result = study(19).results["DeepSea"]
    figure = lj.plot_regret(result)
    figure.draw_without_rendering()
    assert not figure.axes[0].get_legend().get_window_extent().overlaps(figure.axes[0].bbox)
    figure, axes = plt.subplots(1, 3, figsize=(6.75, 2.2), layout="constrained")
    for ax in axes:
        lj.plot_regret(result, ax=ax)
    figure.draw_without_rendering()
    assert min(axes[0].bbox.size) > 1.3 * figure.dpi


@pytest.mark.parametrize(("switches", "marked"), [([20, 70, 500], [20, 70]), (np.int64(20), [20])])
def test_changes_of_model_are_marked(switches, marked):
    made = study(2, switch_episodes=switches)
    alone, figure = lj.plot_regret(made.results["DeepSea"]).axes[0], made.plot()
    for ax, legend in ((alone, alone.get_legend()), (figure.axes[1], figure.legends[0])):
        assert [line.get_xdata()[0] for line in ax.lines[2:]] == marked
        assert texts(legend)[-1] == "model changes"


@pytest.mark.parametrize(
    "caps", [[5, np.inf], [1, 2, np.inf], [0, 0.1, 10, np.inf], [0, 1e-3, 1], [-1, 100, np.inf]]
)
def test_every_value_of_a_parameter_is_shown(caps):
    finals = np.arange(2.0 * len(caps)).reshape(-1, 2)
    (ax,) = lj.plot_final(tried(finals[::-1], cap=caps[::-1])).axes
    x, y = ax.lines[0].get_xydata().T
    np.testing.assert_allclose(y, finals.mean(axis=1))
    assert (np.diff([ax.get_xlim()[0], *x, ax.get_xlim()[1]]) > 0).all()
    ticks = {t.get_text(): t.get_position()[0] for t in ax.get_xticklabels()}
    assert [ticks[f"{cap:g}"] for cap in caps] == pytest.approx(x)


def test_a_model_that_always_switches_leaves_the_bands_in_view():
    (ax,) = lj.plot_regret(ending_at([1, 2], switch_episodes=np.arange(1, 100))).axes
    (ticks,) = ax.lines[1:]
    assert (ticks.get_linestyle(), set(ticks.get_ydata())) == ("None", {1})


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("first", [0, 20, 60])
def test_no_tick_labels_overprint_in_a_column(log, first):
    agents = {
        n: ending_at([x, x + 1]).isel(episode=slice(first, None)) for n, x in enumerate((3, 4))
    }
    agents = {str(name): result for name, result in agents.items()}
    figure = study_of({"p": agents, "q": agents}).plot(figsize="column", log=log)
    figure.draw_without_rendering()
    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        labels = [tick.label1 for tick in axis._update_ticks() if tick.label1.get_text()]
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) >= 2
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_one_bad_value_does_not_squash_the_optima():
    def scale(worst, **options):
        selection = tried([[2, 2], [1, 1], [worst, worst]], cap=[1.0, 2, 3])
        made = study_of({"p": {"a": ending_at([1, 2])}}, {"a": selection})
        return made.plot_sensitivity(**options).axes[0].get_yscale()

    assert (scale(500), scale(5), scale(500, log=False)) == ("log", "linear", "linear")


def test_sensitivity_runs_through_the_chosen_point():
    finals = np.array([[9, 7, 8], [6, 1, 4]])[..., None] + [0, 1]
    selections = {
        "ucb": tried(finals, ridge=[2.0, 1], bonus_scale=[3, 1, 0.5]),
        "greedy": tried([[3, 3], [2, 2]], epsilon=[0.5, 1]),
    }
    made = study_of({"p": dict.fromkeys(["plain", *selections], ending_at([1, 2]))}, selections)
    figure = made.plot_sensitivity()
    assert [ax.get_xlabel() for ax in figure.axes] == ["ridge", "bonus_scale", "epsilon"]
    (ridge,), (bonus,), (greedy,) = (ax.lines for ax in figure.axes)
    assert ridge.get_xydata().tolist() == [[1, 1.5], [2, 7.5]]
    assert bonus.get_xydata().tolist() == [[0.5, 4.5], [1, 1.5], [3, 6.5]]
    assert len({ax.get_ylim() for ax in figure.axes}) == 1
    assert texts(figure.legends[0]) == ["ucb", "greedy"]
    assert "2 seeds" in figure.legends[0].get_title().get_text()
    assert greedy.get_color() == made.plot().axes[0].lines[2].get_color()
    figure = made.plot_sensitivity(against={"ucb": "bonus_scale"})
    assert [ax.get_xlabel() for ax in figure.axes] == ["bonus_scale", "epsilon"]
    with pytest.raises(ValueError, match="does not vary 'cap'; it varies ridge, bonus_scale"):
        made.plot_sensitivity(against={"ucb": "cap"})
