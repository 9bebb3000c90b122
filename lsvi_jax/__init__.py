"""LSVI-UCB on linear MDPs in JAX: batched over seeds, instances and hyperparameters."""

import importlib.metadata

from lsvi_jax import envs, features, reference, theory
from lsvi_jax.agents.base import Agent
from lsvi_jax.agents.explorers import LSVIPHE, LSVIUCB, RLSVI, EpsilonGreedy, LinUCB
from lsvi_jax.envs.gym import from_gymnasium
from lsvi_jax.envs.gymnax import from_gymnax
from lsvi_jax.kernels import backward_value_iteration, elliptical_bonus, ridge_regression
from lsvi_jax.models.finite import LinearMDP, from_tables
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.values import optimal_value, policy_value
from lsvi_jax.results.directory import load
from lsvi_jax.results.plots import plot_final, plot_regret
from lsvi_jax.results.statistics import confidence_band
from lsvi_jax.results.tables import summary
from lsvi_jax.sweeps.sweep import sweep
from lsvi_jax.task import Trajectory
from lsvi_jax.tuning.gradient import estimate_regret, expected_regret
from lsvi_jax.tuning.tune import tune

__version__ = importlib.metadata.version("lsvi-jax")

__all__ = [
    "LSVIPHE",
    "LSVIUCB",
    "RLSVI",
    "Agent",
    "EpsilonGreedy",
    "LinUCB",
    "LinearMDP",
    "Simulator",
    "Trajectory",
    "backward_value_iteration",
    "confidence_band",
    "elliptical_bonus",
    "envs",
    "estimate_regret",
    "expected_regret",
    "features",
    "from_gymnasium",
    "from_gymnax",
    "from_tables",
    "load",
    "optimal_value",
    "plot_final",
    "plot_regret",
    "policy_value",
    "reference",
    "ridge_regression",
    "summary",
    "sweep",
    "theory",
    "tune",
]
