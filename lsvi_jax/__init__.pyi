# The public names. `__init__.py` imports each from here when it is first used.

from . import agents as agents
from . import envs, features, interactions, reference, theory
from .agents.decoder_ucb import DecoderUCB
from .agents.lin_ucb import LinUCB
from .agents.lmc_lsvi import LMCLSVI
from .agents.lscvi_ucb import LSCVIUCB
from .agents.lsvi import LSVIUCB, Agent
from .agents.lsvi_ucb_plus_plus import LSVIUCBPlusPlus
from .agents.psrl import PSRL
from .agents.randomised import LSVIPHE, RLSVI, EpsilonGreedy
from .agents.ucbvi import UCBVI
from .blocks.backward import backward_pass
from .blocks.plan import Plan
from .blocks.protocol import Algorithm
from .blocks.regression import Regression
from .envs.gym import from_gymnasium
from .envs.gymnax import from_gymnax
from .kernels.offline import backward_value_iteration, pessimistic_value_iteration
from .kernels.ridge import Ridge, elliptical_bonus, ridge_regression
from .models.finite import LinearMDP, from_tables
from .models.playing import play, sample
from .models.simulator import Simulator
from .models.switching import switching
from .models.values import occupancy, optimal_gain, optimal_value, policy_value
from .primitives.pytrees import static
from .results.plots import plot_final, plot_regret
from .results.statistics import confidence_band
from .results.tables import summary
from .runs.interaction import Interaction, Observer
from .studies.compare import compare
from .studies.storage import load
from .studies.study import Study
from .sweeps.contract import check_algorithm
from .sweeps.run import run
from .sweeps.sweep import sweep
from .task import Task, Trajectory
from .tuning.estimator import RegretEstimate
from .tuning.gradient import estimate_regret, expected_regret
from .tuning.result import Tuning
from .tuning.tune import tune

__version__: str
__all__ = [
    "LMCLSVI",
    "LSCVIUCB",
    "LSVIPHE",
    "LSVIUCB",
    "PSRL",
    "RLSVI",
    "UCBVI",
    "Agent",
    "Algorithm",
    "DecoderUCB",
    "EpsilonGreedy",
    "Interaction",
    "LSVIUCBPlusPlus",
    "LinUCB",
    "LinearMDP",
    "Observer",
    "Plan",
    "Regression",
    "RegretEstimate",
    "Ridge",
    "Simulator",
    "Study",
    "Task",
    "Trajectory",
    "Tuning",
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
    "interactions",
    "load",
    "occupancy",
    "optimal_gain",
    "optimal_value",
    "pessimistic_value_iteration",
    "play",
    "plot_final",
    "plot_regret",
    "policy_value",
    "reference",
    "ridge_regression",
    "run",
    "sample",
    "static",
    "summary",
    "sweep",
    "switching",
    "theory",
    "tune",
]
