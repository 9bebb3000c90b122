"""Plot how far from optimal a policy fitted to a log is, by the log's size.

Each log comes from the optimal policy with a share of random actions. A point is the exact
shortfall of the fitted policy, averaged over many logs.
"""

import argparse

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import lsvi_jax as lj

SIZES, LOGS = (10, 30, 100, 300, 1000), 100
RANDOM_SHARES = {"narrow: 10% random actions": 0.1, "broad: 50%": 0.5, "uniform: 100%": 1.0}
SCALES = {"no pessimism": 0.0, "bonus_scale 0.3": 0.3, "bonus_scale 1": 1.0}
MDP = lj.envs.random_linear(reward_noise="bernoulli")


def collect(rng, policy):
    """Return LOGS logs of the largest size, each field as [log, episode, step]."""

    def draw(chances):
        return (chances.cumsum(axis=-1)[..., :-1] < rng.random((*chances.shape[:-1], 1))).sum(-1)

    s, steps = np.zeros((LOGS, SIZES[-1]), int), []
    for h in range(MDP.horizon):
        a = draw(policy[h, s])
        s_next = draw(MDP.features[s, a] @ MDP.transition_factors[h])
        steps.append((s, a, 1.0 * (rng.random(s.shape) < MDP.rewards[h, s, a]), s_next))
        s = s_next
    return [np.stack(field, axis=-1) for field in zip(*steps, strict=True)]


@jax.jit
def fit_all(logs, scale):
    def fit(*log):
        return lj.pessimistic_value_iteration(MDP.features, *log, bonus_scale=scale, ridge=0.1)

    return jax.vmap(fit)(*logs).q_values


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="offline.png")
    path, figure = parser.parse_args().out, Figure((7.5, 2.8), layout="constrained")
    axes, best = figure.subplots(1, 3, sharey=True), np.eye(MDP.actions)[MDP.optimal_q.argmax(2)]
    for ax, (title, share) in zip(axes, RANDOM_SHARES.items(), strict=True):
        s, *rest = collect(np.random.default_rng(0), (1 - share) * best + share / MDP.actions)
        for (label, scale), marker in zip(SCALES.items(), "os^", strict=True):
            gaps = []
            for size in SIZES:  # padding gives every size one shape, so this compiles once
                logs = np.where(np.arange(SIZES[-1])[:, None] < size, s, -1), *rest
                policies = map(lj.reference.greedy_policy, np.asarray(fit_all(logs, scale), float))
                gaps.append([lj.reference.regret(MDP, policy) for policy in policies])
            means, halves = np.mean(gaps, axis=1), 1.96 * stats.sem(gaps, axis=1)
            print(f"{title:28}{label:18}", *(f"{x:.4f}" for x in means))
            ax.errorbar(SIZES, means, halves, marker=marker, markersize=4, label=label)
        ax.set(xscale="log", yscale="log", xlabel="episodes in the log")
        ax.set_title(title, fontsize=10)
    axes[0].set_ylabel("V* − value of the policy")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
