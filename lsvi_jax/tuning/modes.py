"""Cosine modes: coordinates in which an array of scales moves mostly as a whole.

With noise of its own on each of n scales, their common level is explored at only σ/√n, while each
scale takes a random walk. So the constant mode has the amplitude 1, and mode j only 0.3/j.
"""

import dataclasses
import functools

import numpy as np
import scipy.fft

_FIRST_AMPLITUDE = 0.3


@dataclasses.dataclass(frozen=True)
class Modes:
    """Entry i of n is Σ_j z_j · amplitude_j · cos(πj(i + ½)/n), along each axis of `shape`."""

    shape: tuple[int, ...]

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        """The Euclidean length of each mode."""
        along = [
            np.append(n**0.5, _FIRST_AMPLITUDE / np.arange(1, n) * (n / 2) ** 0.5)
            for n in self.shape
        ]
        return functools.reduce(np.multiply.outer, along)

    def _synthesis(self, weights: np.ndarray) -> np.ndarray:
        axes = range(-len(self.shape), 0)
        return np.asarray(scipy.fft.idctn(weights, axes=axes, norm="ortho"))

    def entries(self, coordinates: np.ndarray) -> np.ndarray:
        return self._synthesis(coordinates * self._lengths)

    def coordinates(self, entries: np.ndarray) -> np.ndarray:
        return np.asarray(scipy.fft.dctn(entries, norm="ortho")) / self._lengths

    def entry_slopes(self, slopes: np.ndarray) -> np.ndarray:
        """Turn a gradient in the coordinates into the gradient in the entries."""
        return self._synthesis(slopes / self._lengths)
