"""The picture of a tuning: its progress, and its path over the landscape."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from lsvi_jax.tuning.result import Tuning


def draw(tuning: Tuning, landscape: xr.DataArray | None, figure: Figure | None) -> Figure:
    if landscape is not None and not (
        isinstance(landscape, xr.DataArray)
        and landscape.ndim in (1, 2)
        and set(landscape.dims) <= set(tuning.bounds)
    ):
        raise ValueError("landscape must be a DataArray over one or two of the tuned fields")
    per_step = [name for name in tuning.bounds if tuning.history[name].ndim == 2]
    panels = 1 + (landscape is not None) + len(per_step)
    if figure is None:
        import matplotlib.pyplot as plt  # slow to import

        figure = plt.figure(layout="constrained")
    figure.set_size_inches(5.2 * panels, 4)
    axes = iter(figure.subplots(1, panels, squeeze=False)[0])
    _progress(next(axes), tuning)
    if landscape is not None:
        (_curve if landscape.ndim == 1 else _map)(next(axes), tuning, landscape)
    for name, ax in zip(per_step, axes, strict=True):
        ax.plot(tuning.history[name][0], "o--", label="start")
        ax.plot(tuning.history[name][-1], "o-", label="tuned")
        ax.set(xlabel="step", ylabel=name, yscale="log")
        ax.locator_params(axis="x", integer=True)
        ax.legend(fontsize="small")
    return figure


def _scale(values: Any) -> str:
    return "log" if 0 < 10 * np.nanmin(values) <= np.nanmax(values) else "linear"


def _progress(ax: Axes, tuning: Tuning) -> None:
    history = tuning.history
    ax.plot(history["runs"], history["value"], ".-", label="each batch, smoothed")
    mean, low, high = np.transpose([tuning.before, tuning.after])
    label = f"fresh seeds, {100 * tuning.level:g}% interval"
    ax.errorbar([0, tuning.runs], mean, (mean - low, high - mean), fmt="o", capsize=4, label=label)
    ax.set(xlabel="runs spent", ylabel=f"mean {tuning.measure}")
    ax.set_yscale(_scale([*history["value"].values, *mean]))
    ax.legend(fontsize="small")


def _map(ax: Axes, tuning: Tuning, landscape: xr.DataArray) -> None:
    y, x = map(str, landscape.dims)
    edges = [_cell_edges(landscape[name].values) for name in (x, y)]
    mesh = ax.pcolormesh(*edges, landscape.values, norm=_scale(landscape.values))
    ax.figure.colorbar(mesh, ax=ax, label=f"mean {tuning.measure}")
    xs, ys = tuning.history[x].values, tuning.history[y].values
    ax.plot(xs, ys, ".-", color="tab:red", lw=1)
    ax.plot(xs[0], ys[0], "o", color="white", mec="black", ms=8, label="start")
    ax.plot(xs[-1], ys[-1], "*", color="white", mec="black", ms=14, label="tuned")
    ax.set(xlabel=x, ylabel=y, xscale="log", yscale="log")
    ax.legend(fontsize="small")


def _cell_edges(centres: np.ndarray) -> np.ndarray:
    logs = np.pad(np.log(centres), 1, mode="reflect", reflect_type="odd")
    return np.exp((logs[1:] + logs[:-1]) / 2)


def _curve(ax: Axes, tuning: Tuning, landscape: xr.DataArray) -> None:
    name, history = str(landscape.dims[0]), tuning.history
    ax.plot(landscape[name], landscape, color="grey", label="landscape")
    ax.plot(history[name], history["value"], ".-", color="tab:red", lw=1, label="path")
    ax.plot(history[name][-1], tuning.after.mean, "*", color="black", ms=14, label="tuned")
    ax.set(xlabel=name, ylabel=f"mean {tuning.measure}", xscale="log")
    ax.set_yscale(_scale([*landscape.values, *history["value"].values]))
    ax.legend(fontsize="small")
