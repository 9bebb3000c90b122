"""A figure for a paper: a panel for each problem above one shared legend."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lsvi_jax.results.styles import plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Size = str | tuple[float, float]
WIDTHS = {"column": 3.25, "page": 6.75}  # inches, in a two-column paper
_POINTS = 8
_NARROWEST, _TALLEST = 1.55, 1.9  # inches for one panel with its ticks


def panels(titles: Sequence[str], size: Size, figure: Figure | None) -> tuple[Figure, list[Axes]]:
    """Return a figure with titled panels, in as many rows as they need to stay readable."""
    if isinstance(size, str) and size not in WIDTHS:
        raise ValueError(f"figsize must be 'column', 'page' or inches (w, h), not {size!r}")
    width = WIDTHS[size] if isinstance(size, str) else size[0]
    rows = math.ceil(len(titles) / max(1, int(width / _NARROWEST)))
    columns = math.ceil(len(titles) / rows)
    if figure is None:
        import matplotlib.pyplot as plt  # slow to import, and most sweeps plot nothing

        figure = plt.figure()
    height = rows * min(0.8 * width / columns, _TALLEST) + 0.3
    figure.set_size_inches(width, height if isinstance(size, str) else size[1])
    figure.set_layout_engine("constrained", w_pad=0.03, h_pad=0.03)
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(len(titles))]
    for ax, title in zip(axes, titles, strict=True):
        lines = textwrap.wrap(title, int(14 * width / columns))
        ax.set_title("\n".join(map(plain, lines)), size=_POINTS, pad=3)
        ax.tick_params(which="both", labelsize=_POINTS - 1, pad=1.5)
        for axis in (ax.xaxis, ax.yaxis):
            axis.get_offset_text().set_fontsize(_POINTS - 1)
    return figure, axes


def label_axes(axes: Sequence[Axes], x: str, ys: Sequence[str]) -> None:
    """Label the outer axes, and any other y axis that shows something else than its neighbour."""
    spec: Any = axes[0].get_subplotspec()
    columns = spec.get_geometry()[1]
    for i, ax in enumerate(axes):
        if i + columns >= len(axes):
            ax.set_xlabel(plain(x), size=_POINTS, labelpad=1.5)
        if i % columns == 0 or ys[i] != ys[i - 1]:
            lines = textwrap.wrap(ys[i], 24)
            ax.set_ylabel("\n".join(map(plain, lines)), size=_POINTS, labelpad=2)


def shared_legend(
    figure: Figure, handles: Sequence[Any], labels: Sequence[str], note: str, *, grow: bool
) -> None:
    """Put one legend under the panels, in the fewest rows that fit. `grow` adds room for it."""
    for rows in range(1, len(handles) + 1):
        box = figure.legend(
            handles,
            ["x"] * len(handles),
            loc="outside lower center",
            ncols=math.ceil(len(handles) / rows),
            title=plain(note),
            fontsize=_POINTS - 1,
            title_fontsize=_POINTS - 1,
            frameon=False,
            handlelength=3.2,
            handletextpad=0.5,
            columnspacing=1.2,
            labelspacing=0.25,
            borderpad=0,
            borderaxespad=0.2,
        )
        # Set afterwards, since a legend drops any label that starts with an underscore.
        for text, label in zip(box.get_texts(), labels, strict=True):
            text.set_text(label)
        extent = box.get_window_extent()
        if extent.width <= 0.98 * figure.bbox.width or rows == len(handles):
            figure.set_figheight(figure.get_figheight() + grow * extent.height / figure.dpi)
            return
        box.remove()
