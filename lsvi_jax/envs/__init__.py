"""The bundled problems."""

from lsvi_jax.envs.bandits import hypercube, linear_bandit
from lsvi_jax.envs.continuous import continuous_linear
from lsvi_jax.envs.control import mountain_car
from lsvi_jax.envs.grids import gridworld
from lsvi_jax.envs.hard import hard_chain, linear_q_star
from lsvi_jax.envs.images import image_lock
from lsvi_jax.envs.linear import misspecified_linear, random_linear, switching_linear
from lsvi_jax.envs.problems import combination_lock, deep_sea, river_swim, stochastic_deep_sea
from lsvi_jax.envs.rotated import rotated_lock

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
