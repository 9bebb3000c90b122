"""The picture of a tuning: its progress, and its path over the landscape."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lsvi_jax.results.curves import value_text
from lsvi_jax.results.styles import literal, spans_a_decade

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BATCHES = "each batch of perturbed runs"
Tuning = Any  # `lj.Tuning`, whose file imports this one


def draw(tuning: Tuning, landscape: xr.DataArray | None, figure: Figure | None) -> Figure:
    if landscape is not None and not (
        isinstance(landscape, xr.DataArray)
        and landscape.ndim in (1, 2)
        and set(landscape.dims) <= set(tuning.bounds)
    ):
        raise ValueError("landscape must be a DataArray over one or two of the tuned fields")
    arrays = [name for name in tuning.bounds if tuning.history[name].ndim > 1]
    panels = 1 + (landscape is not None) + len(arrays)
    if figure is None:
        import matplotlib.pyplot as plt  # slow to import

        figure = plt.figure(layout="constrained")
    figure.set_size_inches(5.2 * panels, 4)
    axes = iter(figure.subplots(1, panels, squeeze=False)[0])
    _progress(next(axes), tuning)
    if landscape is not None:
        (_curve if landscape.ndim == 1 else _map)(ax := next(axes), tuning, landscape)
        ax.set_title(_held(tuning, landscape), size="small")
    for name, ax in zip(arrays, axes, strict=True):
        _entries(ax, tuning, name)
    return figure


def _held(tuning: Tuning, landscape: xr.DataArray) -> str:
    """Say where the landscape holds the other parameters, which the path does move."""
    names = [k for k in tuning.bounds if k in landscape.coords and k not in landscape.dims]
    held = [f"{name} = {value_text(landscape[name].item(), 3)}" for name in names]
    lines = textwrap.wrap(f"landscape at {', '.join(held)}", 60) if held else []
    return "\n".join(map(literal, lines))


def _spacing(tuning: Tuning, name: str) -> str:
    return "linear" if name in tuning.additive else "log"


def _entries(ax: Axes, tuning: Tuning, name: str) -> None:
    path = tuning.history[name]
    if path.ndim == 3:
        mesh = ax.pcolormesh(path.values[-1].T, norm=_spacing(tuning, name))
        ax.figure.colorbar(mesh, ax=ax, label=f"tuned {name}")
        ax.set(xlabel="first index", ylabel="second index")
        ax.locator_params(integer=True)
        return
    ax.plot(path.values[0].ravel(), "o--", label="start")
    ax.plot(path.values[-1].ravel(), "o-", label="tuned")
    ax.set(xlabel="step" if "step" in path.dims else "entry", ylabel=name)
    ax.set_yscale(_spacing(tuning, name))
    ax.locator_params(axis="x", integer=True)
    ax.legend(fontsize="small")


def _scale(values: Any) -> str:
    return "log" if spans_a_decade(values) else "linear"


def _progress(ax: Axes, tuning: Tuning) -> None:
    history = tuning.history
    ax.plot(history["runs"], history["value"], ".-", label=_BATCHES)
    mean, low, high = np.transpose([tuning.before, tuning.after])
    label = f"fresh seeds, {100 * tuning.level:g}% interval"
    ax.errorbar([0, tuning.runs], mean, (mean - low, high - mean), fmt="o", capsize=4, label=label)
    ax.set(xlabel="runs spent", ylabel=f"mean {tuning.measure}")
    ax.set_yscale(_scale([*history["value"].values, *mean]))
    ax.legend(fontsize="small")


def _map(ax: Axes, tuning: Tuning, landscape: xr.DataArray) -> None:
    y, x = map(str, landscape.dims)
    edges = [_cell_edges(landscape[name].values, name in tuning.additive) for name in (x, y)]
    mesh = ax.pcolormesh(*edges, landscape.values, norm=_scale(landscape.values))
    ax.figure.colorbar(mesh, ax=ax, label=f"mean {tuning.measure}")
    xs, ys = tuning.history[x].values, tuning.history[y].values
    ax.plot(xs, ys, ".-", color="tab:red", lw=1)
    ax.plot(xs[0], ys[0], "o", color="white", mec="black", ms=8, label="start")
    ax.plot(xs[-1], ys[-1], "*", color="white", mec="black", ms=14, label="tuned")
    ax.set(xlabel=x, ylabel=y, xscale=_spacing(tuning, x), yscale=_spacing(tuning, y))
    ax.legend(fontsize="small")


def _cell_edges(centres: np.ndarray, linear: bool) -> np.ndarray:
    wider = np.pad(centres if linear else np.log(centres), 1, mode="reflect", reflect_type="odd")
    edges = (wider[1:] + wider[:-1]) / 2
    return edges if linear else np.exp(edges)


def _curve(ax: Axes, tuning: Tuning, landscape: xr.DataArray) -> None:
    name, history = str(landscape.dims[0]), tuning.history
    ax.plot(landscape[name], landscape, color="grey", label="landscape")
    ax.plot(history[name], history["value"], ".-", color="tab:red", lw=1, label=_BATCHES)
    ax.plot(history[name][-1], tuning.after.mean, "*", color="black", ms=14, label="tuned")
    ax.set(xlabel=name, ylabel=f"mean {tuning.measure}", xscale=_spacing(tuning, name))
    ax.set_yscale(_scale([*landscape.values, *history["value"].values]))
    ax.legend(fontsize="small")
