"""PSRL on RiverSwim (Osband, Russo and Van Roy, 2013, Table 1)."""

from rows import mean_of

import lsvi_jax as lj

PUBLISHED, STANDARD_ERROR = 68.8, 14  # after 500 episodes, over 20 runs
# Dirichlet 1/S, and normal-gamma rewards with mean 1, count 1, shape ½ and rate ½.
AGENT = lj.PSRL(noise_scale=1, noise_count=1, prior_mean=1, prior_count=1, concentration=1)


def run(short, ax):
    river = lj.envs.river_swim()
    result = lj.sweep(river, AGENT, episodes=500, seeds=24 if short else 1000, progress=False)
    last = result.isel(episode=-1)
    received = 500 * lj.optimal_value(river) - last["cumulative_reward"]
    lj.plot_regret(result, ax=ax, labels=["ours, exact regret"])
    label = "published, ± one standard error"
    ax.errorbar([500], [PUBLISHED], [STANDARD_ERROR], fmt="kx", capsize=3, label=label)
    ax.set_xlim(0, 520)
    ax.legend(loc="lower right")
    # Luck in the rewards received is so large that only the exact regret can show a fault.
    return [
        mean_of("regret against the rewards received", received, PUBLISHED, (-100, 250)),
        mean_of("exact regret", last["regret"], accepted=(PUBLISHED / 2, PUBLISHED * 2)),
    ]
