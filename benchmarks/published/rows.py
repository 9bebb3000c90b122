"""What a reproduction reports, and when it agrees with the published figure.

The margin of agreement is the larger of the two figures' joint noise and the precision of a reading
from a plot. A published figure with neither a standard error nor a count of runs has no noise.

A verdict is "agrees" within the margin, and "disagrees" outside it but in the row's `expected`
range. Where nothing was published it is "as expected" in that range, or "-" without one. Anything
else, and any NaN, is "FAILS".
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

# Three standard errors of a normal law. With two, some of the forty rows would fail by chance.
LEVEL = 0.9973


class Published(NamedTuple):
    value: float
    error: float = 0.0  # its standard error, if that was published
    runs: float = math.inf  # or else its runs, which are taken to vary as ours do
    precision: float = 0.0  # how far off a reading from a plot may be


class Row(NamedTuple):
    what: str
    ours: float
    runs: int
    low: float = math.nan  # of our 95% interval
    high: float = math.nan
    published: float | None = None
    margin: float = math.nan  # the largest gap from it that counts as agreement
    # What ours must lie in where nothing was published, or where the docs report a disagreement.
    expected: tuple[float, float] | None = None

    @property
    def verdict(self):
        if math.isnan(self.ours):
            return "FAILS"
        if self.published is not None and abs(self.ours - self.published) <= self.margin:
            return "agrees"
        if self.expected and self.expected[0] <= self.ours <= self.expected[1]:
            return "as expected" if self.published is None else "disagrees"
        return "-" if self.published is None and not self.expected else "FAILS"


def mean_of(what, samples, published=None, expected=None):
    """Return the row for a mean over independent runs, with Student's t interval."""
    samples = np.ravel(samples).astype(float)
    runs, mean, variance = len(samples), samples.mean(), samples.var(ddof=1)
    half = stats.t.ppf(0.975, runs - 1) * math.sqrt(variance / runs)
    row = Row(what, mean, runs, mean - half, mean + half, expected=expected)
    if published is None:
        return row
    joint = math.sqrt(variance / runs + variance / published.runs + published.error**2)
    margin = max(stats.t.ppf((1 + LEVEL) / 2, runs - 1) * joint, published.precision)
    return row._replace(published=published.value, margin=margin)


def first_episode(happened):
    """Return the first episode, from 1, that is true in each row; infinity if none is."""
    return np.where(happened.any(axis=-1), happened.argmax(axis=-1) + 1, np.inf)


def draw_rows(ax, x, series):
    """Draw each named list of rows: our means with their intervals, and the published values."""
    for (name, rows), style in zip(series.items(), ("o-", "s--", "^:"), strict=False):
        ours, halves = [row.ours for row in rows], [row.high - row.ours for row in rows]
        bars = ax.errorbar(x, ours, halves, fmt=style, markersize=4, capsize=3, label=name)
        ax.plot(x, [row.published for row in rows], "x", color=bars[0].get_color(), markersize=9)
    ax.plot([], "kx", markersize=9, label="published")
    ax.set_ylim(0, None)
    ax.legend()
