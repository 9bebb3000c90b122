"""Argument checks whose messages name the argument and the cause."""

import contextlib
import numbers
import operator
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import humanfriendly
import numpy as np

if TYPE_CHECKING:
    from jax import Array

Shaped = TypeVar("Shaped", bound="np.ndarray | Array")
Seeds = int | Sequence[int] | np.ndarray  # a count, or a list
MAX_LISTED = 10**7


def whole_number(name: str, value: Any, low: int = 1, high: int = 2**31 - 1) -> int:
    """Return `value` as an int in [low, high]. A float such as 1e5 counts if it is whole."""
    if getattr(value, "shape", None) == ():
        try:
            value = value.item()
        except TypeError as error:
            raise TypeError(
                f"{name} must be a plain number, so it cannot be traced by jit, vmap or grad. Fix "
                "it outside them, or mark it static"
            ) from error
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not isinstance(value, numbers.Integral) and not float(value).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    number = int(value)  # pyright: ignore[reportArgumentType]
    if not low <= number <= high:
        raise ValueError(f"{name} must be between {low:,} and {high:,}, not {number:,}")
    return number


def byte_count(name: str, text: str) -> int:
    """Return the bytes in a size such as 1e6, 500MB or 2GiB. MB is 10⁶, and MiB is 2²⁰."""
    with contextlib.suppress(ValueError):
        return whole_number(name, float(text), 0, 2**62)
    try:
        # Kubernetes writes 2Gi for 2GiB, which would be read as 2GB.
        return humanfriendly.parse_size(re.sub(r"[iI]\s*$", "iB", text))
    except humanfriendly.InvalidSize:
        raise ValueError(f"{name} must be a size such as 500MB or 2GiB, not {text!r}") from None


def refuse_masked(name: str, value: object) -> None:
    """Refuse masked entries: NumPy and JAX would read whatever lies under the mask."""
    if any(map(np.ma.is_masked, value if isinstance(value, list | tuple) else [value])):
        raise ValueError(f"{name} has masked entries. Fill them in, or leave them out")


def real_array(name: str, value: object, *, infinite: bool = False) -> np.ndarray:
    """Return a read-only float64 copy of `value`, which must be real and, by default, finite."""
    refuse_masked(name, value)
    try:
        array = np.array(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its rows must all have the same length") from error
    except TypeError as error:
        raise TypeError(
            f"{name} must hold concrete numbers, not ones traced by jit, vmap or grad. Fix it "
            "outside them, or mark it static"
        ) from error
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} must hold real numbers, not {value!r:.60}")
    array = array.astype(np.float64, copy=False)
    bad = np.isnan(array) if infinite else ~np.isfinite(array)
    if bad.any():
        where = f" at index {np.argwhere(bad)[0].tolist()}" if array.ndim else ""
        raise ValueError(f"{name} must not be NaN or infinite, but is {array[bad][0]}{where}")
    array.flags.writeable = False
    return array


def real_number(name: str, value: object, low: float = -np.inf, high: float = np.inf) -> float:
    """Return `value` as a finite float in [low, high]."""
    array = real_array(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be one number, not an array of shape {array.shape}")
    if not low <= array <= high:
        raise ValueError(f"{name} must be between {low:g} and {high:g}, not {array:g}")
    return float(array)


def whole_numbers(name: str, values: object, low: int, high: int) -> np.ndarray:
    """Return a non-empty sequence of distinct whole numbers in [low, high] as int64."""
    if operator.length_hint(values) > MAX_LISTED:
        raise ValueError(f"{name} is limited to {MAX_LISTED:,} listed numbers")
    array = np.atleast_1d(real_array(name, values))
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{name} must be a flat, non-empty sequence, not of shape {array.shape}")
    bad = (array != np.floor(array)) | (array < low) | (array > high)
    if bad.any():
        raise ValueError(
            f"{name} must be whole numbers between {low:,} and {high:,}, not {array[bad][0]:.15g}"
        )
    require_distinct(name, array)
    return array.astype(np.int64)


def seeds_of(name: str, seeds: Any) -> int | list[int]:
    """Return a count, which stands for the seeds 0 … n−1, or a list of distinct seeds."""
    if not isinstance(seeds, Iterable) or isinstance(seeds, str) or not getattr(seeds, "ndim", 1):
        return whole_number(name, seeds, high=2**32)
    if isinstance(seeds, range) and seeds[MAX_LISTED:] and (seeds.start, seeds.step) == (0, 1):
        return seeds_of(name, seeds.stop)
    listed = seeds if hasattr(seeds, "ndim") or isinstance(seeds, range) else list(seeds)
    return whole_numbers(name, listed, 0, 2**32 - 1).tolist()


def require_distinct(name: str, values: np.ndarray) -> None:
    unique, counts = np.unique(values, return_counts=True)
    if (counts > 1).any():
        raise ValueError(f"{name} repeats {unique[counts > 1][0]:.15g}; list each value once")


def probability_level(name: str, value: object) -> float:
    """Return a probability strictly between 0 and 1."""
    level = real_number(name, value)
    if not 0 < level < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, not {level:g}")
    return level


def seeded(seed: object) -> np.random.Generator:
    """Return the generator of a checked seed."""
    return np.random.default_rng(whole_number("seed", seed, 0, 2**32 - 1))


def as_vector(array: Shaped, length: int) -> Shaped:
    """Flatten a row or a column of this length, as MATLAB holds a vector."""
    return cast(Shaped, array.ravel()) if array.shape in ((1, length), (length, 1)) else array
