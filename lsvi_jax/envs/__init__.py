"""The bundled problems."""

from lsvi_jax.envs.linear import (
    hard_chain,
    hypercube,
    linear_bandit,
    linear_q_star,
    misspecified_linear,
    random_linear,
    switching_linear,
)
from lsvi_jax.envs.problems import (
    combination_lock,
    deep_sea,
    gridworld,
    river_swim,
    stochastic_deep_sea,
)
from lsvi_jax.envs.simulators import continuous_linear, image_lock, mountain_car, rotated_lock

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
