"""Pure functions: arrays in, arrays out, in the inputs' dtype, under any jit, vmap or grad."""

from lsvi_jax.kernels.offline import (
    ValueIteration,
    backward_value_iteration,
    pessimistic_value_iteration,
)
from lsvi_jax.kernels.ridge import RidgeFit, elliptical_bonus, ridge_regression

__all__ = [
    "RidgeFit",
    "ValueIteration",
    "backward_value_iteration",
    "elliptical_bonus",
    "pessimistic_value_iteration",
    "ridge_regression",
]
