"""The bundled problems."""

from lsvi_jax.envs.continuous import continuous_linear, mountain_car
from lsvi_jax.envs.linear import (
    hard_chain,
    hypercube,
    linear_bandit,
    linear_q_star,
    misspecified_linear,
    random_linear,
    switching_linear,
)
from lsvi_jax.envs.locks import image_lock, rotated_lock
from lsvi_jax.envs.problems import (
    combination_lock,
    deep_sea,
    gridworld,
    river_swim,
    stochastic_deep_sea,
)

__all__ = [
    "combination_lock",
    "continuous_linear",
    "deep_sea",
    "gridworld",
    "hard_chain",
    "hypercube",
    "image_lock",
    "linear_bandit",
    "linear_q_star",
    "misspecified_linear",
    "mountain_car",
    "random_linear",
    "river_swim",
    "rotated_lock",
    "stochastic_deep_sea",
    "switching_linear",
]
