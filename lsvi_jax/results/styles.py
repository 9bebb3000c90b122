"""How curves, names and awkward axis values are drawn, alike in every plot."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lsvi_jax.results.curves import Curve, setting_text
from lsvi_jax.results.markup import latex_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PerCurve = Mapping[str, Any] | Sequence[Any] | None

# Okabe and Ito's colours for colour-blind readers, with grey for yellow and black, which vanish
# on a white or a dark background.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F7F")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)))
# The three counts share no factor, so without colour 36 curves still differ in dash or marker.
_MARKERS = ("o", "s", "^", "D", "v", "X", "P", "<", ">")
_TICK_INCHES = 0.27


def line_style(index: int) -> dict[str, Any]:
    """Return the look of the curve at this position, whatever matplotlib's style."""
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "markersize": 4,
        "markeredgewidth": 0.5,
    }


def plain(text: object) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    from matplotlib import rcParams

    if rcParams["text.usetex"]:
        return latex_text(str(text))
    return str(text).replace("$", r"\$") if rcParams["text.parse_math"] else str(text)


def _parts(curve: Curve) -> list[str]:
    return [setting_text(*pair) for pair in curve.setting.items()]


def for_each(what: str, given: PerCurve, found: Sequence[Curve]) -> list[Any]:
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


def labels_of(found: Sequence[Curve], given: PerCurve) -> list[str]:
    """Return labels for matplotlib. Names stay literal, and what `given` says may hold math."""
    entries = for_each("labels", given, found)
    labels = []
    for curve, entry in zip(found, entries, strict=True):
        if isinstance(given, Mapping) and curve.label not in given:
            entry = ", ".join(given.get(part, plain(part)) for part in _parts(curve))
        labels.append(plain(curve.label) if entry is None else str(entry))
    return labels


def styles_of(found: Sequence[Curve], colors: PerCurve, first: int = 0) -> list[dict[str, Any]]:
    return [
        line_style(first + i) | ({} if colour is None else {"color": colour})
        for i, colour in enumerate(for_each("colors", colors, found))
    ]


def parameter_axis(ax: Axes, values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Choose the scale of the x axis, and return where on it any of `values` goes.

    Infinity, and zero on a log axis, get a labelled place one step beyond the other values.
    """
    if values.dtype.kind not in "fiu":
        return lambda names: np.array([plain(name) for name in names])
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
    room = max(
        1, int(ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi / _TICK_INCHES)
    )
    if (stride := -(-(len(ticks) + len(beyond)) // room)) > 1:
        ticks = ticks[stride // 2 :: stride]
    ticks = np.union1d(ticks, beyond)
    ax.set_xticks(place(ticks), [f"{tick:.3g}" for tick in ticks])
    ax.set_xticks([], minor=True)
    return place
