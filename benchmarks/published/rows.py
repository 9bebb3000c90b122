"""What a reproduction reports."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats


class Row(NamedTuple):
    what: str
    published: float | None
    ours: float
    low: float  # of the 95% interval
    high: float
    runs: int
    # A loose range that only a fault should leave; by default a factor of 2 around `published`.
    accepted: tuple[float, float] | None = None

    def limits(self):
        usual = (self.published / 2, self.published * 2) if self.published else (0, math.inf)
        return self.accepted or usual

    def is_accepted(self):
        low, high = self.limits()
        return low <= self.ours <= high


def mean_of(what, samples, published=None, accepted=None):
    """Return the row for a mean over runs, with Student's t interval."""
    samples = np.ravel(samples).astype(float)
    mean, half = samples.mean(), stats.sem(samples) * stats.t.ppf(0.975, len(samples) - 1)
    return Row(what, published, mean, mean - half, mean + half, len(samples), accepted)


def first_episode(happened):
    """Return the first episode, from 1, that is true in each row; infinity if none is."""
    return np.where(happened.any(axis=-1), happened.argmax(axis=-1) + 1, np.inf)


def draw_rows(ax, x, rows, label):
    """Draw our means with their intervals, and the published values."""
    ours, halves = [row.ours for row in rows], [row.high - row.ours for row in rows]
    ax.errorbar(x, ours, halves, fmt="o-", capsize=3, label="ours, with a 95% interval")
    ax.plot(x, [row.published for row in rows], "kx", markersize=9, label=label, zorder=3)
    ax.set(xlim=(0, None), ylim=(0, None))
    ax.legend()
