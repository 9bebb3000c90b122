"""One plot for each step of the analysis. Each returns its matplotlib Figure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lsvi_jax.checks import whole_number
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.values import require_finite
from lsvi_jax.results.styles import axes_legend, literal, row_of_axes
from lsvi_jax.theory.exponents import UNIFORM
from lsvi_jax.theory.terms import TABLE, TERMS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

_LIMIT: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


def _require(result: object, variable: str, source: str, *kept: str) -> None:
    if not isinstance(result, xr.Dataset) or variable not in result:
        raise ValueError(f"this plot needs the result of {source}, which has `{variable}`")
    for dim in set(kept) - set(result[variable].dims):
        raise ValueError(f"this plot needs the dimension {dim!r}: select with a list to keep it")


def _over_seeds(ax: Axes, curve: xr.DataArray, label: str, **style: Any) -> ColorType:
    """Draw the median and the range. A bound has to hold in every seed, not for their mean."""
    values = curve.transpose(..., "episode").values.reshape(-1, curve.sizes["episode"])
    low, middle, high = np.percentile(values, [0, 50, 100], axis=0, method="nearest")
    (line,) = ax.plot(curve["episode"], middle, label=label, **style)
    ax.fill_between(curve["episode"], low, high, color=line.get_color(), alpha=0.15, lw=0)
    return line.get_color()


def _finish(ax: Axes, note: str = "", **settings: Any) -> None:
    ax.set(**settings)
    ax.legend(title=note or None, fontsize="small", title_fontsize="small")
    if settings.get("xlabel") == "step":
        ax.locator_params(axis="x", integer=True)


def _sound(result: xr.Dataset) -> tuple[xr.Dataset, str]:
    """Return the runs that did not fail, and a note on what a band over them is."""
    if "seed" not in result.dims:
        return result, "one seed"
    failed = result["failed"].values
    if failed.all():
        raise ValueError("every run met a NaN or an overflow, so there is nothing to plot")
    count = int((~failed).sum())
    note = f"median and range of {count} seeds" if count > 1 else "one seed"
    return result.isel(seed=~failed), note


def plot_linearity(report: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Plot `linearity`'s errors at each step.

    Args:
        report: what `linearity` returned.
        ax: the matplotlib axes to draw on; by default a new figure's.
    """
    _require(report, "optimal_q_error", "linearity", "step")
    figure, (ax,) = row_of_axes(ax)
    names = {
        "reward": "rewards",
        "transition": "transitions",
        "optimal_q": "Q*",
        "backup": "r + P·V",
    }
    for (name, label), marker in zip(names.items(), "osx^", strict=True):
        if (errors := report.get(f"{name}_error")) is not None:
            ax.plot(report["step"], errors, marker=marker, label=label)
    top = max(ax.get_ylim()[1], 0.01)  # or rounding would fill the plot
    _finish(ax, xlabel="step", ylabel="largest error of the linear fit", ylim=(-top / 20, top))
    return figure


def plot_survival(chances: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Plot `survival` on a log axis, where exponential decay is a straight line.

    Args:
        chances: what `survival` returned.
        ax: the matplotlib axes to draw on; by default a new figure's.
    """
    _require(chances, "best", "survival", "step")
    figure, (ax,) = row_of_axes(ax)
    for name in ("best", "uniform"):
        ax.plot(chances["step"], chances[name], marker="o", label=f"{name} policy")
    _finish(ax, xlabel="step", ylabel="chance of being outside the sink", yscale="log")
    return figure


def plot_decomposition(terms: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Stack `decompose`'s terms at each step of its last episode.

    They are averaged over whatever else is left, so select a seed, state or action first to see it.

    Args:
        terms: what `decompose` returned.
        ax: the matplotlib axes to draw on; by default a new figure's.
    """
    _require(terms, "next_step_error", "decompose", "step")
    terms = _sound(terms)[0]
    terms = terms.isel(episode=-1) if "episode" in terms.dims else terms
    others = [str(dim) for dim in terms.dims if dim != "step"]
    means = terms.mean(others)
    figure, (ax,) = row_of_axes(ax)
    steps, above, below = means["step"].values, 0, 0
    for i, name in enumerate(TERMS):
        values = means[name].values
        if name in ("misspecification", "perturbation") and np.abs(values).max() < 1e-9:
            continue
        bottom = np.where(values >= 0, above, below)
        ax.bar(steps, values, bottom=bottom, color=f"C{i}", label=name.replace("_", " "))
        above, below = above + np.maximum(values, 0), below + np.minimum(values, 0)
    ax.use_sticky_edges = False
    ax.plot(steps, means["difference"], "ko", label=r"$\bar Q - Q^\pi$")
    note = f"mean over {', '.join(others)}" if others else ""
    _finish(ax, note, xlabel="step", ylabel=f"terms in episode {int(terms['episode']):,}")
    return figure


def plot_concentration(diagnosis: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Plot `diagnose`'s error ratio beside its bound and the multiplier that has to cover it.

    Args:
        diagnosis: what `diagnose` returned.
        ax: the matplotlib axes to draw on; by default a new figure's.
    """
    _require(diagnosis, "error_ratio", "diagnose", "episode")
    runs, note = _sound(diagnosis)
    figure, (ax,) = row_of_axes(ax)
    _over_seeds(ax, runs["error_ratio"], r"largest |error| / $\|\phi\|_{\Sigma^{-1}}$")
    _over_seeds(ax, runs["noise_norm"], "self-normalised noise norm")
    _over_seeds(ax, runs["error_bound"], "noise norm + ridge's bias", linestyle=":")
    _over_seeds(ax, runs["bonus_scale"], "multiplier of the bonus", **_LIMIT)
    _finish(ax, note, xlabel="episode", xscale="log", ylabel="largest over the steps")
    return figure


def plot_optimism(study: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Plot `optimism`'s failure rate against the bonus, beside δ and the paper's value.

    Args:
        study: what `optimism` returned.
        ax: the matplotlib axes to draw on; by default a new figure's.
    """
    _require(study, "failure_rate", "optimism", "bonus_scale")
    figure, (ax,) = row_of_axes(ax)
    scales, rate = study["bonus_scale"].values, study["failure_rate"]
    spread = np.array([rate - study["low"], study["high"] - rate])
    ax.errorbar(scales, rate, spread, marker="o", capsize=2, label="measured, 95% interval")
    ax.axhline(float(study["delta"]), label=f"δ = {float(study['delta']):g}", **_LIMIT)
    marks = {"smallest_bonus_scale": "smallest that holds", "paper_bonus_scale": "paper's, c = 1"}
    for i, (name, label) in enumerate(marks.items()):
        if np.isfinite(value := float(study[name])):
            ax.axvline(value, color=f"C{i + 2}", label=f"{label}: {value:.3g}")
    if scales[0] > 0:
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=scales[1] if len(scales) > 1 else 1)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    _finish(ax, xlabel="bonus_scale", ylabel="share of runs that ever lose optimism")
    return figure


def plot_regret_bound(diagnosis: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Plot `diagnose`'s regret, bonuses and elliptical potential with the bounds on them.

    Args:
        diagnosis: what `diagnose` returned.
        ax: the matplotlib axes to draw on; by default a new figure's.
    """
    _require(diagnosis, "potential", "diagnose", "episode")
    runs, note = _sound(diagnosis)
    figure, (ax,) = row_of_axes(ax)
    episodes = runs["episode"]
    ax.plot(episodes, runs["rate"], label=r"$\sqrt{d^3 H^4 K}$, without logarithms", **_LIMIT)
    _over_seeds(ax, runs["bonus_sum"], "sum of bonuses")
    _over_seeds(ax, runs["regret"], "regret")
    colour = _over_seeds(ax, runs["potential"], "elliptical potential")
    bound = r"$2d\,\log(1 + K/(d \cdot \mathrm{ridge}))$"
    ax.plot(episodes, runs["potential_bound"], label=bound, color=colour, ls="--", lw=1)
    _finish(ax, note, xlabel="episode", xscale="log", yscale="log", ylabel="sum so far")
    return figure


def plot_scaling(study: xr.Dataset, *, ax: Axes | None = None) -> Figure:
    """Plot `scaling`'s regrets and exponents on log axes; for a bandit, d·√K too.

    Args:
        study: what `scaling` returned.
        ax: the matplotlib axes to draw on; by default a new figure's.
    """
    _require(study, "exponent", "scaling", "agent")
    figure, (ax,) = row_of_axes(ax)
    vary, handles, labels = study.attrs["vary"], [], []
    sizes = study[vary].values
    for name in study["agent"].values:
        one = study.sel(agent=name)
        style: Any = {"color": "grey"} if name == UNIFORM else {}
        spread = one["regret_high"] - one["regret"]
        handles.append(ax.errorbar(sizes, one["regret"], spread, marker="o", capsize=3, **style))
        slope, half = float(one["exponent"]), float(one["exponent_high"] - one["exponent"])
        labels.append(f"{name}: {slope:.2f}" + (f" ± {half:.2f}" if np.isfinite(half) else ""))
    if (study["horizon"] == 1).all():
        handles += ax.plot(sizes, study["dim"] * study["episodes"] ** 0.5, **_LIMIT)
        labels.append("d·√K")
    level, over = study.attrs["level"], study.attrs["over"]
    note = f"exponents, {100 * level:g}% intervals over {over}s"
    axes_legend(ax, handles, list(map(literal, labels)), note)
    ax.set(xlabel=vary, ylabel="mean regret", xscale="log", yscale="log")
    ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
    ax.set_xticks([], minor=True)
    return figure


def plot_snapshots(
    result: xr.Dataset,
    mdp: LinearMDP,
    *,
    step: int = 0,
    state: int | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot optimism shrinking: each action's Q − Q* and bonus.

    Args:
        result: a sweep with keep=["snapshots"]. Select one agent, instance and grid point first.
        mdp: the model that it played.
        step: the step to show.
        state: the state to show; by default the likeliest start.
        ax: the matplotlib axes to draw on; by default a new figure's.
    """
    _require(result, "q_snapshots", "sweep(..., keep=['snapshots'])", "episode", *TABLE)
    q, shape = result["q_snapshots"], require_finite(mdp).optimal_q.shape
    if extra := [dim for dim in q.dims if dim not in ("seed", "episode", *TABLE)]:
        raise ValueError(f"choose one value of {extra} with .sel(...) first")
    if (found := tuple(q.sizes[dim] for dim in TABLE)) != shape:
        raise ValueError(
            f"the snapshots have shape {found} and the model {shape}: pass the swept one"
        )
    step = whole_number("step", step, 0, mdp.horizon - 1)
    state = whole_number("state", mdp.initial.argmax() if state is None else state, 0, shape[1] - 1)
    runs, note = _sound(result.isel(step=step, state=state))
    optimal = mdp.optimal_q[step, state]
    figure, (ax,) = row_of_axes(ax)
    ranked = np.argsort(-optimal, kind="stable")
    # With many actions, a few from the best to the worst stand for all.
    for rank in np.unique(np.linspace(0, len(ranked) - 1, 4).round().astype(int)):
        action = ranked[rank]
        one, name = runs.isel(action=action), f"action {action}" + (" (best)" if rank == 0 else "")
        excess = one["q_snapshots"] - optimal[action]
        colour = _over_seeds(ax, excess, f"{name}: Q − Q*", marker=".")
        _over_seeds(ax, one["bonus_snapshots"], "its bonus", color=colour, linestyle=":")
    ax.axhline(0, **_LIMIT)
    ax.set_yscale("symlog", linthresh=0.01 * mdp.horizon * float(mdp.task.reward_unit))
    _finish(ax, note, xlabel="episode", xscale="log", ylabel=f"at step {step}, state {state}")
    return figure
