"""The steps of LSVI-UCB's analysis, measured on real runs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from lsvi_jax.agents.lsvi import LSVIUCB
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import (
    MAX_LISTED,
    Seeds,
    probability_level,
    real_array,
    whole_number,
    whole_numbers,
)
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.parts import ROW_TOLERANCE
from lsvi_jax.models.values import require_finite
from lsvi_jax.primitives.indexing import take_each
from lsvi_jax.primitives.precision import as_jax
from lsvi_jax.runs.interaction import Episode, Observer, Records
from lsvi_jax.theory.closure import tolerance
from lsvi_jax.theory.terms import TERMS, Anatomist, Data, Truth, dissect, watch

_SUMMED = ("bonus_sum", "expected_bonus_sum")


def _reward_range(mdp: LinearMDP) -> float:
    """Return R. The paper's rewards are at most 1, and its bonus and bound grow with them."""
    return max(1.0, float(np.abs(mdp.rewards).max()))


def _residual(parts: Records) -> Array:
    return parts["difference"] - sum(parts[name] for name in TERMS)


def _every(episodes: int) -> np.ndarray:
    if (last := whole_number("episodes", episodes)) > MAX_LISTED:
        raise ValueError(f"every episode is recorded, so episodes must be at most {MAX_LISTED:,}")
    return np.arange(1, last + 1)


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
    chosen = np.sort(whole_numbers("episodes", episodes, 1, 2**31 - 1))
    return watch(mdp, agent, observer, seeds, chosen, progress).drop_vars("regret")


class OptimismMargin(Observer):
    optimal_q: Float[Array, "steps actions states"]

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

        Over episode: `potential_bound`, 2d·log(1 + K/(d·ridge)), and `rate`, R·√(d³H⁴K), where R
        is the largest |mean reward|, or 1 if that is more.
    """
    observer = Anatomist(Truth.of(require_finite(mdp)), _scalars)
    found = watch(mdp, agent, observer, seeds, _every(episodes), progress)
    rounding, d, k = tolerance(mdp), mdp.dim, found["episode"].astype(float)
    used = vars(agent.in_units(mdp.task))
    samples, ridge = k * (mdp.horizon if used["pooled"] else 1), float(used["ridge"])
    return (
        found.assign({name: found[name].cumsum("episode", skipna=False) for name in _SUMMED})
        .assign(
            bounded=found["bound_margin"] >= -rounding,
            covered=found["bonus_margin"] >= -rounding,
            optimistic=found["optimism_margin"] >= -rounding,
            potential_bound=2 * d * np.log1p(samples / (d * ridge)),
            rate=_reward_range(mdp) * d**1.5 * mdp.horizon**2 * k**0.5,
        )
        .drop_vars(["bound_margin", "bonus_margin"])
        .assign_attrs(tolerance=rounding)
    )


# How large a bonus optimism really needs.


_FACTOR, _MOST_STEPS, _BISECTIONS = 4, 12, 5  # the search ends within 4^(1/32), or 4.4%


def _search(holds: Callable[[float], bool], scale: float) -> None:
    """Step from `scale` until the verdict changes, then bisect."""
    first = holds(scale)
    for _ in range(_MOST_STEPS):
        previous, scale = scale, scale / _FACTOR if first else scale * _FACTOR
        if holds(scale) != first:
            break
    else:
        holds(0.0)
        return
    low, high = sorted((previous, scale))
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)


def optimism(
    mdp: LinearMDP,
    agent: LSVIUCB,
    *,
    episodes: int,
    seeds: Seeds,
    delta: float = 0.05,
    bonus_scales: ArrayLike | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Find the smallest `bonus_scale` that keeps Q̄ ≥ Q* throughout a run with probability 1 − δ.

    Args:
        mdp: a finite model.
        agent: an `LSVIUCB`. Its other fields stay as they are.
        episodes: the length of each run.
        seeds: a count, or a list of them. Every value is tried on the same ones.
        delta: δ.
        bonus_scales: the values to try; by default a bisection that starts at the paper's.
        progress: whether to show a progress bar.

    Returns:
        Over `bonus_scale`: `failure_rate`, the share of seeds that ever lose optimism, with its
        exact 95% interval `low` to `high`. Scalars: `delta`; `smallest_bonus_scale`, from which on
        every value tried has a rate of at most δ, or NaN; `paper_bonus_scale`, R·d·H·√log(2dKH/δ),
        with R as in `diagnose`; and their ratio `constant`, the c that the paper leaves open.
    """
    from scipy.stats import binomtest

    if not isinstance(agent, LSVIUCB):
        raise TypeError(
            f"optimism varies the bonus_scale of an LSVIUCB, not of {agent!r:.60}. For any other "
            "agent, read `optimistic` in diagnose"
        )
    delta, dim = probability_level("delta", delta), require_finite(mdp).dim
    count = whole_number("seeds", seeds) if np.ndim(seeds) == 0 else len(np.asarray(seeds))
    if count * delta < 1 - 1e-9:
        raise ValueError(
            f"{count} seeds cannot show a failure rate of {delta:g}: use at least "
            f"{math.ceil(1 / delta - 1e-9)}, or a larger delta"
        )
    paper = LSVIUCB.theoretical(dim=dim, horizon=mdp.horizon, episodes=episodes, delta=delta)
    paper = _reward_range(mdp) * float(paper.bonus_scale)
    failures: dict[float, int] = {}
    observer = OptimismMargin(as_jax(mdp.optimal_q).mT)

    def holds(scale: float) -> bool:
        one = agent.replace(bonus_scale=scale)
        found = watch(mdp, one, observer, seeds, _every(episodes), progress)
        margins = found["optimism_margin"]
        failures[scale] = count - int((margins >= -tolerance(mdp)).all("episode").sum())
        return failures[scale] / count <= delta

    if bonus_scales is None:
        _search(holds, paper)
    else:
        given = np.unique(real_array("bonus_scales", bonus_scales))
        if not given.size or given[0] < 0:
            raise ValueError(f"bonus_scales must list values of zero or more, not {given}")
        for scale in given.tolist():
            holds(scale)
    scales = np.array(sorted(failures))
    rates = np.array([failures[scale] for scale in scales]) / count
    limits = np.array([binomtest(failures[scale], count).proportion_ci() for scale in scales])
    safe = scales[np.logical_and.accumulate(rates[::-1] <= delta)[::-1]]
    smallest = safe[0] if safe.size else np.nan
    curves = {"failure_rate": rates, "low": limits[:, 0], "high": limits[:, 1]}
    scalars = {
        "delta": delta,
        "smallest_bonus_scale": smallest,
        "paper_bonus_scale": paper,
        "constant": smallest / paper,
    }
    return xr.Dataset(
        {name: ("bonus_scale", x) for name, x in curves.items()} | scalars,
        {"bonus_scale": scales},
        {"model": repr(mdp), "seeds": count, "episodes": int(episodes)},
    )


# Sum up the measurements as a list of claims that hold or fail.


class Verdict(NamedTuple):
    claim: str
    holds: bool
    evidence: str


def _largest(values: xr.DataArray) -> str:
    return f"{float(values.max()):.3g}" if values.size else "0"


def model_verdicts(report: xr.Dataset) -> list[Verdict]:
    """Judge the result of `linearity`."""
    early = report.isel(step=slice(-1))  # nothing follows the last step
    norms = (
        f"‖φ‖ {_largest(report['feature_norm'])}, ‖θ‖ {_largest(report['weight_norm'])}, "
        f"‖Ψ(S)‖ {_largest(early['factor_norm'])}, √d {_largest(report['dim'] ** 0.5)}"
    )
    rows = (
        ("rewards are linear", "linear_rewards", report["reward_error"]),
        ("transitions are linear", "linear_transitions", early["transition_error"]),
        ("Q* is linear", "linear_optimal_q", report["optimal_q_error"]),
    )
    return [
        *(Verdict(claim, bool(report[name]), f"off by {_largest(x)}") for claim, name, x in rows),
        Verdict("mean rewards lie in [0, 1]", bool(report["bounded_rewards"]), ""),
        Verdict("‖φ‖ ≤ 1 and ‖θ‖, ‖Ψ(S)‖ ≤ √d", bool(report["bounded_norms"]), norms),
    ]


def run_verdicts(diagnosis: xr.Dataset, delta: float) -> list[Verdict]:
    """Judge the result of `diagnose`. Claims about chance may fail in a share `delta` of seeds."""
    d, last, rounding = diagnosis, diagnosis.isel(episode=-1), diagnosis.attrs["tolerance"]

    def verdict(claim: str, kept: xr.DataArray, allowed: float, evidence: str) -> Verdict:
        lost = ~kept.all("episode") | d["failed"]
        seeds = f"fails in {int(lost.sum())} of {lost.size} seeds"
        return Verdict(claim, bool(lost.mean() <= allowed), f"{seeds}; {evidence}")

    def against(name: str, limit: xr.DataArray, source: xr.Dataset = d) -> str:
        return f"up to {_largest(source[name])} against {_largest(limit)}"

    return [
        verdict(
            "the terms sum to Q − Q^π",
            d["residual"] <= rounding,
            0,
            f"off by {_largest(d['residual'])}",
        ),
        verdict(
            "error ratio ≤ noise norm + ridge's bias",
            d["bounded"],
            0,
            against("error_ratio", d["error_bound"]),
        ),
        verdict("|error| ≤ bonus", d["covered"], delta, against("error_ratio", d["bonus_scale"])),
        verdict(
            "optimism: Q ≥ Q* everywhere",
            d["optimistic"],
            delta,
            f"least Q − Q* is {float(d['optimism_margin'].min()):.3g}",
        ),
        verdict(
            "regret ≤ 2 × expected bonuses",
            d["regret"] <= 2 * d["expected_bonus_sum"] + rounding * d["episode"],
            delta,
            against("regret", 2 * last["expected_bonus_sum"], last),
        ),
        verdict(
            "potential ≤ 2d·log(1 + K/(d·ridge))",
            d["potential"] <= d["potential_bound"],
            0,
            against("potential", last["potential_bound"], last),
        ),
    ]
