"""What all figures share: the look of curves, names, axes, panels and the legend."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.results.curves import Curve, setting_text
from lsvi_jax.results.tables import latex_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend
    from matplotlib.typing import ColorType

T = TypeVar("T")
PerCurve = Mapping[str, T] | Sequence[T] | None
Size = str | tuple[float, float]
WIDTHS = {"column": 3.25, "page": 6.75}  # inches, in a two-column paper
_POINTS = 8
_NARROWEST, _TALLEST = 1.55, 1.9  # inches for one panel with its ticks
_MOST_LABELS = 30
_TICK_INCHES = 0.27

# Okabe and Ito's colours for colour-blind readers, with grey for yellow and black, which vanish
# on a white or a dark background.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F7F")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)))
# The three counts share no factor, so without colour 36 curves still differ in dash or marker.
_MARKERS = ("o", "s", "^", "D", "v", "X", "P", "<", ">")


def line_style(index: int) -> dict[str, Any]:
    """Return the look of the curve at this position, whatever matplotlib's style."""
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 4,
        "markeredgewidth": 0.5,
    }


def literal(text: object) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    from matplotlib import rcParams

    if rcParams["text.usetex"]:
        return latex_text(str(text))
    return str(text).replace("$", r"\$") if rcParams["text.parse_math"] else str(text)


def _parts(curve: Curve) -> list[str]:
    return [setting_text(*pair) for pair in curve.setting.items()]


def _for_each(what: str, given: PerCurve[T], found: Sequence[Curve]) -> list[T | None]:
    """Return each curve's entry in a list, or in a mapping from labels or parts of labels."""
    if given is None:
        return [None] * len(found)
    if not isinstance(given, Mapping):
        if isinstance(given, str) or len(given) != len(found):
            raise ValueError(f"{what} must be a mapping or a list of {len(found)}, not {given!r}")
        return list(given)
    names = [[curve.label, *_parts(curve)] for curve in found]
    known = dict.fromkeys(name for own in names for name in own[1:])
    for name in given.keys() - known.keys() - {own[0] for own in names}:
        raise ValueError(f"{what} names {name!r}, but the curves have {', '.join(known)}")
    return [next((given[name] for name in own if name in given), None) for own in names]


def labels_of(found: Sequence[Curve], given: PerCurve[str]) -> list[str]:
    """Return labels for matplotlib. Names stay literal, and what `given` says may hold math."""
    entries = _for_each("labels", given, found)
    labels = []
    for curve, entry in zip(found, entries, strict=True):
        if isinstance(given, Mapping) and curve.label not in given:
            entry = ", ".join(given.get(part, literal(part)) for part in _parts(curve))
        labels.append(literal(curve.label) if entry is None else str(entry))
    return labels


def styles_of(
    found: Sequence[Curve], colors: PerCurve[ColorType], first: int = 0
) -> list[dict[str, Any]]:
    return [
        line_style(first + i) | ({} if colour is None else {"color": colour})
        for i, colour in enumerate(_for_each("colors", colors, found))
    ]


def parameter_axis(ax: Axes, values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Choose the scale of the x axis, and return where on it any of `values` goes.

    Infinity, and zero on a log axis, get a labelled place one step beyond the other values.
    """
    if values.dtype.kind not in "fiu":
        return lambda names: np.array([literal(name) for name in names])
    values = np.unique(values.astype(np.float64))
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    log = len(positive) > 1 and finite[0] >= 0 and 10 * positive[0] <= positive[-1]
    ax.set_xscale("log" if log else "linear")
    ordinary = positive if log else finite
    if len(ordinary) == len(values):
        return np.asarray
    line = np.log10(ordinary) if log else ordinary if len(ordinary) else np.zeros(1)
    step = np.ptp(line) / min(len(line) - 1, 4) if len(line) > 1 else 1
    ends = np.array([line[0] - step, line[-1] + step])
    low, high = 10**ends if log else ends

    def place(x: np.ndarray) -> np.ndarray:
        return np.clip(x, low, high)

    ticks, beyond = ordinary, np.setdiff1d(values, ordinary)
    if len(ordinary) > 5:
        inside = ax.xaxis.get_major_locator().tick_values(ordinary[0], ordinary[-1])
        ticks = np.array([tick for tick in inside if ordinary[0] <= tick <= ordinary[-1]])
    inches = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
    room = max(1, int(inches / _TICK_INCHES))
    if (stride := -(-(len(ticks) + len(beyond)) // room)) > 1:
        ticks = ticks[stride // 2 :: stride]
    ticks = np.union1d(ticks, beyond)
    ax.set_xticks(place(ticks), [f"{tick:.3g}" for tick in ticks])
    ax.set_xticks([], minor=True)
    return place


def spans_a_decade(values: ArrayLike) -> bool:
    """Whether a log axis suits these values."""
    finite = np.asarray(values)[np.isfinite(values)]
    return bool(finite.size and 0 < 10 * finite.min() <= finite.max())


def short_ticks(axis: Any) -> None:
    """Label few ticks, and write 20000 as 20k, so that the numbers fit a narrow panel."""
    from matplotlib import ticker

    low, high = sorted(axis.get_view_interval())
    most = 5 if axis.axis_name == "y" else 3
    axis.set_minor_formatter(ticker.NullFormatter())
    if axis.get_scale() == "log" and high > 100 * low:
        axis.set_major_locator(ticker.LogLocator(numticks=most + 2))
        return
    if axis.get_scale() == "log" and high > 5 * low:
        subs = (1, 2, 5) if most > 3 or high < 20 * low else (1, 3)
        axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=9))
    else:
        axis.set_major_locator(ticker.MaxNLocator(most, steps=[1, 2, 2.5, 5, 10]))
    if max(-low, high) >= 4000:
        axis.set_major_formatter(ticker.EngFormatter(sep=""))
    elif axis.get_scale() == "log":
        axis.set_major_formatter("{x:g}")


def new_figure(**options: Any) -> Figure:
    import matplotlib.pyplot as plt  # slow to import, and most sweeps plot nothing

    return plt.figure(**options)


def row_of_axes(given: Axes | Sequence[Axes] | None, count: int = 1) -> tuple[Figure, list[Axes]]:
    """Return a figure and axes for that many measures: those given, or new ones."""
    if given is None:
        given = new_figure(figsize=row_size(count), layout="constrained").subplots(1, count)
    axes = list(np.ravel(np.array(given, object)))
    if len(axes) != count:
        raise ValueError(f"ax must hold one Axes for each measure: {count}, not {len(axes)}")
    return axes[0].figure, axes


def row_size(count: int) -> tuple[float, float]:
    return max(7, 5 * count), 4.2


def panels(
    titles: Sequence[str], size: Size, figure: Figure | None, row: int = 1
) -> tuple[Figure, list[Axes]]:
    """Return a figure with titled panels, in as many rows as they need to stay readable.

    If `row` is several, and that many fit, each row has that many.
    """
    if isinstance(size, str) and size not in WIDTHS:
        raise ValueError(f"figsize must be 'column', 'page' or inches (w, h), not {size!r}")
    width = WIDTHS[size] if isinstance(size, str) else size[0]
    most = max(1, int(width / _NARROWEST))
    rows = math.ceil(len(titles) / (row if 1 < row <= most else most))
    columns = math.ceil(len(titles) / rows)
    figure = figure or new_figure()
    height = rows * min(0.8 * width / columns, _TALLEST) + 0.3
    figure.set_size_inches(width, height if isinstance(size, str) else size[1])
    figure.set_layout_engine("constrained", w_pad=0.03, h_pad=0.03)
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(len(titles))]
    for ax, title in zip(axes, titles, strict=True):
        lines = textwrap.wrap(title, int(14 * width / columns))
        ax.set_title("\n".join(map(literal, lines)), size=_POINTS, pad=3)
        ax.tick_params(which="both", labelsize=_POINTS - 1, pad=1.5)
        for axis in (ax.xaxis, ax.yaxis):
            axis.get_offset_text().set_fontsize(_POINTS - 1)
    return figure, axes


def label_panels(axes: Sequence[Axes], xs: Sequence[str], ys: Sequence[str]) -> None:
    """Label the outer axes, and any other that shows something else than its neighbour."""
    spec: Any = axes[0].get_subplotspec()
    columns = spec.get_geometry()[1]
    for i, ax in enumerate(axes):
        if i + columns >= len(axes) or xs[i] != xs[i + columns]:
            ax.set_xlabel(literal(xs[i]), size=_POINTS, labelpad=1.5)
        if i % columns == 0 or ys[i] != ys[i - 1]:
            lines = textwrap.wrap(ys[i], 24)
            ax.set_ylabel("\n".join(map(literal, lines)), size=_POINTS, labelpad=2)


def _legend(
    parent: Any, handles: Sequence[Any], labels: Sequence[str], note: str, **look: Any
) -> Legend:
    title = "\n".join(map(literal, note.splitlines()))
    look |= {"title": title, "title_fontsize": look["fontsize"], "handlelength": 3.2}
    box = parent.legend(handles, ["x"] * len(handles), **look)
    # Set afterwards, since a legend drops any label that starts with an underscore.
    for text, label in zip(box.get_texts(), labels, strict=False):
        text.set_text(label)
    return box


def axes_legend(
    ax: Axes, handles: Sequence[Any], labels: Sequence[str], note: str, place: str = "best"
) -> None:
    """Put a legend at one of matplotlib's places, or "beside" the axes."""
    count = len(handles)
    if count > _MOST_LABELS:
        note += f"\nfirst {_MOST_LABELS} of {count} curves"
    look: dict[str, Any] = {"loc": place, "ncols": 1 + (count > 12), "fontsize": "small"}
    if beside := place == "beside":
        look = {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "borderaxespad": 0}
        look["fontsize"] = "small" if count <= 16 else "x-small"
        look["labelspacing"] = 0.5 if count <= 22 else 0.15
    box = _legend(ax, handles[:_MOST_LABELS], labels, note, **look)
    box.set_in_layout(beside)  # or a small panel would shrink to a sliver under its legend


def panels_legend(
    figure: Figure, handles: Sequence[Any], labels: Sequence[str], note: str, *, grow: bool
) -> None:
    """Put one legend under the panels, in the fewest rows that fit. `grow` adds room for it."""
    look = {"loc": "outside lower center", "fontsize": _POINTS - 1, "frameon": False}
    look |= {"handletextpad": 0.5, "columnspacing": 1.2, "labelspacing": 0.25}
    look |= {"borderpad": 0, "borderaxespad": 0.2}
    for rows in range(1, len(handles) + 1):
        box = _legend(figure, handles, labels, note, ncols=math.ceil(len(handles) / rows), **look)
        extent = box.get_window_extent()
        if extent.width <= 0.98 * figure.bbox.width or rows == len(handles):
            figure.set_figheight(figure.get_figheight() + grow * extent.height / figure.dpi)
            return
        box.remove()
