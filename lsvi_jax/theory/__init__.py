"""Each step of LSVI-UCB's analysis as a measurement on a finite model, with its plot."""

from lsvi_jax.theory.closure import backup_weights, linearity, policy_factors, survival
from lsvi_jax.theory.diagnostics import decompose, diagnose, optimism
from lsvi_jax.theory.exponents import scaling
from lsvi_jax.theory.plots import (
    plot_concentration,
    plot_decomposition,
    plot_linearity,
    plot_optimism,
    plot_regret_bound,
    plot_scaling,
    plot_snapshots,
    plot_survival,
)

__all__ = [
    "backup_weights",
    "decompose",
    "diagnose",
    "linearity",
    "optimism",
    "plot_concentration",
    "plot_decomposition",
    "plot_linearity",
    "plot_optimism",
    "plot_regret_bound",
    "plot_scaling",
    "plot_snapshots",
    "plot_survival",
    "policy_factors",
    "scaling",
    "survival",
]
