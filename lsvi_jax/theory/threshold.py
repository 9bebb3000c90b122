"""How large a bonus optimism really needs."""

import math
from collections.abc import Callable

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from lsvi_jax.agents.lsvi_ucb import LSVIUCB
from lsvi_jax.checks import probability_level, real_array, whole_number
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.values import require_finite
from lsvi_jax.theory.closure import tolerance
from lsvi_jax.theory.diagnostics import OptimismMargin, Seeds
from lsvi_jax.theory.watch import watch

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
        every value tried has a rate of at most δ, or NaN; `paper_bonus_scale`, d·H·√log(2dKH/δ);
        and their ratio `constant`, the c that the paper leaves open.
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
    failures: dict[float, int] = {}
    observer = OptimismMargin(mdp.optimal_q.swapaxes(1, 2))

    def holds(scale: float) -> bool:
        one = agent.replace(bonus_scale=scale)
        found = watch(mdp, one, observer, seeds, episodes, every=True, progress=progress)
        margins = found["optimism_margin"]
        failures[scale] = count - int((margins >= -tolerance(mdp)).all("episode").sum())
        return failures[scale] / count <= delta

    if bonus_scales is None:
        _search(holds, paper.bonus_scale)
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
        "paper_bonus_scale": paper.bonus_scale,
        "constant": smallest / paper.bonus_scale,
    }
    return xr.Dataset(
        {name: ("bonus_scale", x) for name, x in curves.items()} | scalars,
        {"bonus_scale": scales},
        {"model": repr(mdp), "seeds": count, "episodes": int(episodes)},
    )
