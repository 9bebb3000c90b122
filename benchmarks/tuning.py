"""Compare `lj.tune` with random search and Optuna's TPE at an equal budget of runs.

Each method's choice is judged on the same seeds, which none of them saw. The exit status is 1 if
`lj.tune` misses a target on two parameters with any tuning seed.
"""

import sys

import harness
import numpy as np
import optuna

import lsvi_jax as lj

EPISODES, BUDGET, JUDGING_SEEDS = 1000, 640, 64
SEEDS_PER_TRIAL = 4
SCALE_RANGE, RIDGE_RANGE = (1e-2, 10.0), (1e-6, 10.0)  # log-uniform, for the two searches
# The second is the model of the small workload.
MODELS = {"river-swim": lj.envs.river_swim(6, 20), "small": lj.envs.random_linear(12, 4, 8, 10)}
TARGETS = {"river-swim": 180, "small": 45}


def mean_regret(model, agent, seeds):
    result = lj.sweep(
        model, agent, episodes=EPISODES, seeds=seeds, record_at=[EPISODES], progress=False
    )
    return float(result["regret"].values.mean())


def by_gradient(model, start, fields, seed):
    return lj.tune(
        model,
        start,
        episodes=EPISODES,
        budget=BUDGET,
        seed=seed,
        fields=fields,
        evaluation_runs=2,
        progress=False,
    ).agent


def by_search(sampler):
    def search(model, start, fields, seed):
        # Every trial gets the same seeds, which sharpens their comparison.
        seeds = 1000 + SEEDS_PER_TRIAL * seed + np.arange(SEEDS_PER_TRIAL)

        def agent_of(trial):
            def scale(name):
                return trial.suggest_float(name, *SCALE_RANGE, log=True)

            agent = start.replace(ridge=trial.suggest_float("ridge", *RIDGE_RANGE, log=True))
            if "step_scales" in fields:
                return agent.replace(step_scales=[scale(f"h{h}") for h in range(model.horizon)])
            return agent.replace(bonus_scale=scale("bonus_scale"))

        study = optuna.create_study(sampler=sampler(seed=seed))
        study.optimize(
            lambda trial: mean_regret(model, agent_of(trial), seeds), BUDGET // SEEDS_PER_TRIAL
        )
        return agent_of(study.best_trial)

    return search


METHODS = {
    "gradient": by_gradient,
    "random": by_search(optuna.samplers.RandomSampler),
    "tpe": by_search(optuna.samplers.TPESampler),
}


def compare(tuning_seeds):
    for fields in (["bonus_scale", "ridge"], ["step_scales", "ridge"]):
        for name, model in MODELS.items():
            scales = np.ones(model.horizon) if "step_scales" in fields else None
            start = lj.LSVIUCB(bonus_scale=1.0, ridge=1.0, step_scales=scales)
            count = sum(np.size(getattr(start, field)) for field in fields)
            for method, choose in METHODS.items():
                agents = [choose(model, start, fields, seed) for seed in range(tuning_seeds)]
                regrets = [round(mean_regret(model, agent, JUDGING_SEEDS), 2) for agent in agents]
                print(
                    f"{name:11}{count:3} parameters  {method:9}{np.mean(regrets):7.1f} "
                    f"({min(regrets):.1f} to {max(regrets):.1f})",
                    flush=True,
                )
                yield {"model": name, "parameters": count, "method": method, "regrets": regrets}


def main():
    parser = harness.parser(__doc__)
    arguments = parser.parse_args()  # each repeat is a tuning seed
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    report = harness.Report("tuning", arguments.out)
    report.figures["results"] = list(compare(arguments.repeats))
    for row in report.figures["results"]:
        if row["method"] == "gradient" and row["parameters"] == 2:
            name = row["model"]
            report.require(f"{name}: worst tuned regret", max(row["regrets"]), most=TARGETS[name])
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
