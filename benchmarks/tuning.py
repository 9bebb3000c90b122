"""Compare `lj.tune` with random search, TPE and CMA-ES at an equal budget of runs.

Each method's choice is judged on the same seeds, which none of them saw. The exit status is 1 if
`lj.tune` misses a target.
"""

import sys
from typing import NamedTuple

import harness
import jax.numpy as jnp
import numpy as np
import optuna
from own_tables import inventory

import lsvi_jax as lj

JUDGING_SEEDS = 64
SEEDS_PER_TRIAL = 4
STAGES = (10, 30, 100, 300)  # the episodes after which a new stage of learning begins
RIVER = lj.envs.river_swim(6, 20)
SMALL = lj.envs.random_linear(12, 4, 8, 10)  # the model of the small workload


class StagedUCB(lj.LSVIUCB):
    """A scale of the bonus for each step and stage of learning."""

    scales: np.ndarray = None

    def _bonus_scales(self, task, state, episode):
        stage = jnp.sum(episode >= jnp.array(STAGES))
        return jnp.where(stage == jnp.arange(len(STAGES) + 1), self.scales, 0).sum(axis=1)


class Case(NamedTuple):
    model: lj.LinearMDP
    start: lj.LSVIUCB
    field: str  # is tuned beside the ridge
    episodes: int = 1000
    budget: int = 640
    ranges: tuple = (1e-2, 10.0), (1e-6, 10.0)  # of the field and the ridge, for the searches
    bounded: bool = False  # whether `tune` is given those too


IN_DOLLARS = (1e-2, 1e3), (1e-6, 10.0)
CASES = {
    "river-swim": (RIVER, lj.LSVIUCB(1.0, 1.0), "bonus_scale"),
    "small": (SMALL, lj.LSVIUCB(1.0, 1.0), "bonus_scale"),
    "river-swim-steps": (RIVER, lj.LSVIUCB(1.0, 1.0, step_scales=np.ones(20)), "step_scales"),
    "small-steps": (SMALL, lj.LSVIUCB(1.0, 1.0, step_scales=np.ones(10)), "step_scales"),
    "river-swim-stages": (RIVER, StagedUCB(1.0, 1.0, np.ones((20, len(STAGES) + 1))), "scales"),
    "inventory": (inventory()[0], lj.LSVIUCB(1.0, 1.0), "bonus_scale", 200, 320, IN_DOLLARS, True),
}
WORST = {"river-swim": 180, "small": 45, "river-swim-steps": 160}
MEDIAN = {"river-swim-steps": 135}


def mean_regret(case, agent, seeds):
    options = {"episodes": case.episodes, "record_at": [case.episodes], "progress": False}
    result = lj.sweep(case.model, agent, seeds=seeds, **options)
    return float(result["regret"].values.mean())


def by_gradient(case, seed):
    fields = [case.field, "ridge"]
    return lj.tune(
        case.model,
        case.start,
        episodes=case.episodes,
        budget=case.budget,
        seed=seed,
        fields=fields,
        bounds=dict(zip(fields, case.ranges, strict=True)) if case.bounded else None,
        evaluation_runs=2,
        progress=False,
    ).agent


def by_search(sampler):
    def search(case, seed):
        start, field, (scale_range, ridge_range) = case.start, case.field, case.ranges
        # Every trial gets the same seeds, which sharpens their comparison.
        seeds = 1000 + SEEDS_PER_TRIAL * seed + np.arange(SEEDS_PER_TRIAL)

        def agent_of(trial):
            ridge, like = (
                trial.suggest_float("ridge", *ridge_range, log=True),
                getattr(start, field),
            )
            names = [f"h{i}" for i in range(np.size(like))]
            scales = [trial.suggest_float(name, *scale_range, log=True) for name in names]
            return start.replace(ridge=ridge, **{field: np.reshape(scales, np.shape(like))})

        study = optuna.create_study(sampler=sampler(seed=seed))
        study.optimize(
            lambda trial: mean_regret(case, agent_of(trial), seeds), case.budget // SEEDS_PER_TRIAL
        )
        return agent_of(study.best_trial)

    return search


METHODS = {
    "gradient": by_gradient,
    "random": by_search(optuna.samplers.RandomSampler),
    "tpe": by_search(optuna.samplers.TPESampler),
    "cma-es": by_search(optuna.samplers.CmaEsSampler),
}


def regrets_of(case, method, tuning_seeds):
    setting = Case(*CASES[case])
    start, field = setting.start, setting.field
    agents = [METHODS[method](setting, seed) for seed in range(tuning_seeds)]
    regrets = [round(mean_regret(setting, agent, JUDGING_SEEDS), 2) for agent in agents]
    print(
        f"{case:18}{np.size(getattr(start, field)) + 1:4} parameters  {method:9}"
        f"mean {np.mean(regrets):.1f}, median {np.median(regrets):.1f} "
        f"({min(regrets):.1f} to {max(regrets):.1f})",
        flush=True,
    )
    return regrets


def main():
    parser = harness.parser(__doc__)  # each repeat is a tuning seed
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    report = harness.Report("tuning", arguments.out)
    for case in arguments.cases:
        found = {name: regrets_of(case, name, arguments.repeats) for name in arguments.methods}
        report.figures[case] = found
        if (ours := found.get("gradient")) is None:
            continue
        if case in WORST:
            report.require(f"{case}: worst tuned regret", max(ours), most=WORST[case])
        if case in MEDIAN:
            report.require(f"{case}: median tuned regret", np.median(ours), most=MEDIAN[case])
        if case == "small-steps" and "tpe" in found:
            report.require(f"{case}: mean against TPE's", np.mean(ours), most=np.mean(found["tpe"]))
        if case == "inventory" and "tpe" in found:
            report.require(
                f"{case}: mean over TPE's", np.mean(ours) / np.mean(found["tpe"]), most=1.03
            )
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
