"""How close to the best Q an action must be to tie with it.

The tolerance has to exceed Q's rounding and stay far below any real difference, in whatever units
the rewards have.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from lsvi_jax.primitives.precision import namespace

RELATIVE = 1e-6
_ORDINARY = 128  # sizes within this factor of each other count as alike
_SMALL = 2**-8  # rewards below this are taken to be in other units


def reward_size(rewards: Any) -> Any:
    """Return the largest |reward| along the last axis, without penalties that dwarf the gains.

    An ordinary size below 1 counts as 1.
    """
    xp, sizes, best = namespace(rewards), abs(rewards), rewards.max(axis=-1)
    unit = xp.where(best > 0, best, sizes.min(axis=-1, where=sizes > 0, initial=np.inf))
    size = sizes.max(axis=-1, where=sizes <= _ORDINARY * unit[..., None], initial=0)
    return xp.where((size > 0) & (size < _SMALL), size, xp.maximum(size, 1.0))


def tolerance_under(cap: Array, horizon: int, size: Array) -> Array:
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
