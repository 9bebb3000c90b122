"""Sum up the measurements as a list of claims that hold or fail."""

from typing import Any, NamedTuple

import xarray as xr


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

    def verdict(claim: str, kept: Any, allowed: float, evidence: str) -> Verdict:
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
