"""The steps of LSVI-UCB's analysis, measured on real runs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array
from numpy.typing import ArrayLike

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.parts import ROW_TOLERANCE
from lsvi_jax.models.values import require_finite
from lsvi_jax.primitives.indexing import take_each
from lsvi_jax.runs.interaction import Records
from lsvi_jax.runs.observers import Episode, Observer
from lsvi_jax.theory.closure import tolerance
from lsvi_jax.theory.terms import TERMS, Data, Truth, dissect
from lsvi_jax.theory.watch import Anatomist, watch

Seeds = int | Sequence[int] | np.ndarray
_SUMMED = ("bonus_sum", "expected_bonus_sum")


def _residual(parts: Records) -> Array:
    return parts["difference"] - sum(parts[name] for name in TERMS)


def _tables(truth: Truth, data: Data, played: Episode, potential: Array) -> Records:
    parts = dissect(played.task, truth, data, played.plan)
    tables = {name: parts[name] for name in ("difference", *TERMS)} | {"residual": _residual(parts)}
    return {name: table.mT for name, table in tables.items()}


def decompose(
    mdp: LinearMDP, agent: Algorithm, *, episodes: ArrayLike, seeds: Seeds, progress: bool = False
) -> xr.Dataset:
    """Split Q̄ − Q^π into its terms, for the plan followed in each of the listed `episodes`.

    Q̄ is the agent's Q, V̄ its maximum, π its policy, and w the weights of r + P·V̄. Each term is
    computed on its own, so `residual`, the left side less their sum, is a check.

    Args:
        mdp: a finite model.
        agent: an `Agent`, such as `LSVIUCB`.
        episodes: the numbers of the episodes to look at, from 1.
        seeds: a count, or a list of them, as in `sweep`.
        progress: whether to show a progress bar.

    Returns:
        Over (seed, episode, step, state, action): `difference` Q̄ − Q^π, `next_step_error`
        P·(V̄ − V^π), `bonus`, `estimation_error` φᵀΣ⁻¹·Σ φ_i·noise_i, `ridge_bias` −ridge·φᵀΣ⁻¹w,
        `cap_effect`, `misspecification` (zero in a linear model), `perturbation` (zero unless the
        agent draws its weights) and `residual`. All are zero at a forbidden action.
    """
    observer = Anatomist(Truth.of(require_finite(mdp)), _tables)
    return watch(mdp, agent, observer, seeds, episodes, every=False, progress=progress)


class OptimismMargin(Observer):
    optimal_q: Any  # [H,A,S]

    def record(self, memory: None, episode: Episode) -> Records:
        margins = episode.plan.q_values.mT - self.optimal_q
        return {"optimism_margin": jnp.where(self.optimal_q > -jnp.inf, margins, jnp.inf).min()}


def _scalars(truth: Truth, data: Data, played: Episode, potential: Array) -> Records:
    plan, seen, task = played.plan, played.trajectory, played.task
    parts = dissect(task, truth, data, plan)
    error, width, bonus = jnp.abs(parts["error"]), parts["width"], parts["bonus"]
    bound = parts["noise_norm"] + parts["bias_norm"]
    # Where φ = 0 no bonus can cover an error, but 0/0 is harmless.
    unseen = jnp.where(error > ROW_TOLERANCE * task.reward_size, jnp.inf, 0)
    scales = jnp.zeros(1) if plan.extra.bonus_scale is None else plan.extra.bonus_scale
    return OptimismMargin(truth.optimal_q).record(None, played) | {
        "residual": jnp.abs(_residual(parts)).max(),
        "misspecification": jnp.abs(parts["misspecification"]).max(),
        "error_ratio": jnp.where(width > 0, error / width, unseen).max(),
        "noise_norm": parts["noise_norm"].max(),
        "error_bound": bound.max(),
        "bound_margin": jnp.min(bound[:, None, None] * width - error),
        "bonus_margin": jnp.min(bonus - error),
        "bonus_scale": scales.max().astype(jnp.float64),
        "bonus_sum": take_each(bonus, seen.actions, seen.states).sum(),
        "expected_bonus_sum": parts["expected_bonus"][0],
        "potential": potential.max(),
    }


def diagnose(
    mdp: LinearMDP, agent: Algorithm, *, episodes: int, seeds: Seeds, progress: bool = False
) -> xr.Dataset:
    """Measure concentration, optimism and the regret bound in every episode of a sweep's runs.

    The error is φ·ŵ − (r + P·V̄), for the plan followed in that episode. Maxima and minima are over
    all steps, states and actions. Verdicts allow the rounding in the attribute `tolerance`.

    Args:
        mdp: a finite model.
        agent: an `Agent`, such as `LSVIUCB`.
        episodes: the length of each run.
        seeds: a count, or a list of them, as in `sweep`.
        progress: whether to show a progress bar.

    Returns:
        Over (seed, episode):

        - `residual` and `misspecification`: the largest sizes of those parts of `decompose`.
        - `error_ratio`, the largest |error| / ‖φ‖ in the Σ⁻¹ norm; `noise_norm`, the largest
          ‖Σ φ_i·noise_i‖ in that norm; `error_bound`, which adds ridge·‖w‖ in that norm; and
          `bounded`, whether each step's ratio is within its bound, as in any linear model.
        - `bonus_scale`, the multiplier in force, and `covered`, whether |error| ≤ bonus.
        - `optimism_margin`, the least Q̄ − Q*, and `optimistic`.
        - Summed over the episodes so far: `regret`, `bonus_sum` along the trajectories,
          `expected_bonus_sum` under the policies, and the largest step's elliptical `potential`.

        Over episode: `potential_bound`, 2d·log(1 + K/(d·ridge)), and `rate`, √(d³H⁴K).
    """
    observer = Anatomist(Truth.of(require_finite(mdp)), _scalars)
    found = watch(mdp, agent, observer, seeds, episodes, every=True, progress=progress)
    rounding, d, k = tolerance(mdp), mdp.dim, found["episode"].astype(float)
    samples = k * (mdp.horizon if vars(agent)["pooled"] else 1)
    ridge = float(vars(agent)["ridge"])
    return (
        found.assign({name: found[name].cumsum("episode", skipna=False) for name in _SUMMED})
        .assign(
            bounded=found["bound_margin"] >= -rounding,
            covered=found["bonus_margin"] >= -rounding,
            optimistic=found["optimism_margin"] >= -rounding,
            potential_bound=2 * d * np.log1p(samples / (d * ridge)),
            rate=d**1.5 * mdp.horizon**2 * k**0.5,
        )
        .drop_vars(["bound_margin", "bonus_margin"])
        .assign_attrs(tolerance=rounding)
    )
