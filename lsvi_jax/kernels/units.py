"""The units of a problem's rewards: those of an agent's defaults, and that of a tie.

A tie's tolerance has to exceed Q's rounding and stay far below any real difference.
"""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from lsvi_jax.primitives.precision import namespace
from lsvi_jax.primitives.pytrees import Scalar

Numbers = TypeVar("Numbers", bound=Array | np.ndarray)  # NumPy's, unless the model is traced
RELATIVE = 1e-6  # a tie's tolerance, as a share of the largest value
_ORDINARY = 128  # sizes within this factor of each other count as alike
SMALL = 2**-8  # rewards below this are taken to be in other units
_NEAR_ONE = 0.7, 1.25  # a largest reward in this range, or a typical cost, counts as 1
_RARE = 8  # a reward this many times the typical one is an exception
_LEAST_RARITY = 1e-3  # a smaller default ridge would cost accuracy


def reward_units(
    rewards: Numbers, noise: ArrayLike, normalised: ArrayLike
) -> tuple[Numbers, Numbers, Numbers]:
    """Return a `Task`'s `reward_unit`, `reward_bound` and `rarity`.

    Args:
        rewards: the means along the last axis, with NaN for those that no policy can meet.
        noise: the standard deviation of a reward.
        normalised: whether the rewards are known to be on the scale of 1.
    """
    xp, sizes = namespace(rewards, noise, normalised), abs(rewards)
    best = xp.nanmax(rewards, axis=-1, initial=0)
    normalised = xp.logical_or(normalised, is_near_one(best))
    if xp is np and np.all(normalised):  # saves sorting
        return xp.ones_like(best), xp.maximum(1, best), xp.ones_like(best)
    # Among costs a zero is only where the paying stops. Among gains it says that they are sparse.
    typical = _median(xp.where((best[..., None] == 0) & (sizes == 0), np.nan, sizes))
    # Beside a far larger gain, a step's small cost is only a detail.
    matters = (typical * _ORDINARY > best) & ((typical * _RARE < best) | (typical > _RARE * best))
    span = best + xp.minimum(best, -xp.nanmin(rewards, axis=-1, initial=0))  # without penalties
    unit = xp.maximum(xp.where(matters, typical, span), noise)
    rarity = xp.where(unit * _RARE < best, (unit / xp.where(best > 0, best, 1)) ** 2, 1)
    unit = xp.where(normalised | (unit == 0) | ((best == 0) & is_near_one(unit)), 1, unit)
    rarity = xp.where(normalised, 1, xp.maximum(rarity, _LEAST_RARITY))
    gainful = xp.logical_not(normalised) & (best > 0) & (typical <= _RARE * best)
    return unit, xp.maximum(best, xp.where(gainful, noise, unit)), rarity


def is_near_one(size: Array | np.ndarray) -> Array | np.ndarray:
    return (size >= _NEAR_ONE[0]) & (size <= _NEAR_ONE[1])


def _median(sizes: Numbers) -> Numbers:
    """Return the upper median of the last axis without its NaNs, or NaN if there is no other."""
    xp = namespace(sizes)
    middle = (~xp.isnan(sizes)).sum(axis=-1, keepdims=True) // 2
    return xp.take_along_axis(xp.sort(sizes, axis=-1), middle, axis=-1)[..., 0]


def reward_size(rewards: Numbers) -> Numbers:
    """Return the largest |reward| along the last axis, without penalties that dwarf the gains.

    An ordinary size below 1 counts as 1.
    """
    xp, sizes, best = namespace(rewards), abs(rewards), rewards.max(axis=-1)
    unit = xp.where(best > 0, best, sizes.min(axis=-1, where=sizes > 0, initial=np.inf))
    size = sizes.max(axis=-1, where=sizes <= _ORDINARY * unit[..., None], initial=0)
    return xp.where((size > 0) & (size < SMALL), size, xp.maximum(size, 1.0))


def tolerance_under(cap: Scalar, horizon: int, size: Array) -> Array:
    """Return the tolerance for an agent with this cap, which shows the units where they are odd."""
    usual = horizon * size
    ordinary = (size >= 1) & (size <= _ORDINARY) & (cap * _ORDINARY >= usual)
    telling = (cap > 0) & (cap <= _ORDINARY * usual) & ~ordinary
    return jnp.where(telling, RELATIVE * cap, RELATIVE * horizon * size)


def least_tying(values: Array, tolerance: Array) -> Array:
    """Return the least Q that ties with `values`. A very negative value rounds more coarsely.

    Nothing ties with a value that is not finite: the result is then NaN.
    """
    coarse, usual = -RELATIVE * values, tolerance.astype(values.dtype)
    return values - (jnp.where(coarse > usual, coarse, usual) + 0 * values)
