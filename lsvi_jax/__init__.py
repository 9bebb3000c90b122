"""LSVI-UCB on linear MDPs in JAX: batched over seeds, instances and hyperparameters."""

__version__ = "0.2.0"

from lsvi_jax import envs, features, reference, theory
from lsvi_jax.agents.decoder_ucb import DecoderUCB
from lsvi_jax.agents.epsilon_greedy import EpsilonGreedy
from lsvi_jax.agents.lin_ucb import LinUCB
from lsvi_jax.agents.lmc_lsvi import LMCLSVI
from lsvi_jax.agents.lsvi_ucb import LSVIUCB
from lsvi_jax.agents.lsvi_ucb_plus_plus import LSVIUCBPlusPlus
from lsvi_jax.agents.psrl import PSRL
from lsvi_jax.agents.randomised import LSVIPHE, RLSVI
from lsvi_jax.agents.ucbvi import UCBVI
from lsvi_jax.blocks.backward import backward_pass
from lsvi_jax.blocks.base import Agent
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.envs.gym import from_gymnasium
from lsvi_jax.envs.gymnax import from_gymnax
from lsvi_jax.kernels import (
    backward_value_iteration,
    elliptical_bonus,
    pessimistic_value_iteration,
    ridge_regression,
)
from lsvi_jax.kernels.ridge import Ridge
from lsvi_jax.models.finite import LinearMDP, from_tables
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.switching import switching
from lsvi_jax.models.values import optimal_value, policy_value
from lsvi_jax.observers import Observer
from lsvi_jax.primitives.pytrees import static
from lsvi_jax.results.plots import plot_final, plot_regret
from lsvi_jax.results.statistics import confidence_band
from lsvi_jax.results.tables import summary
from lsvi_jax.studies.compare import compare
from lsvi_jax.studies.storage import load
from lsvi_jax.sweeps.contract import check_algorithm
from lsvi_jax.sweeps.sweep import sweep
from lsvi_jax.task import Trajectory
from lsvi_jax.tuning.gradient import estimate_regret, expected_regret
from lsvi_jax.tuning.tune import tune

__all__ = [
    "LMCLSVI",
    "LSVIPHE",
    "LSVIUCB",
    "PSRL",
    "RLSVI",
    "UCBVI",
    "Agent",
    "Algorithm",
    "DecoderUCB",
    "EpsilonGreedy",
    "LSVIUCBPlusPlus",
    "LinUCB",
    "LinearMDP",
    "Observer",
    "Plan",
    "Regression",
    "Ridge",
    "Simulator",
    "Trajectory",
    "backward_pass",
    "backward_value_iteration",
    "check_algorithm",
    "compare",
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
    "pessimistic_value_iteration",
    "plot_final",
    "plot_regret",
    "policy_value",
    "reference",
    "ridge_regression",
    "static",
    "summary",
    "sweep",
    "switching",
    "theory",
    "tune",
]
