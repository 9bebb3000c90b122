"""PSRL on RiverSwim (Osband, Russo and Van Roy, 2013, Table 1).

The paper subtracts the rewards received from the optimal value, and its figure is so noisy that
this is a weak test. The authors' code plays the first step's policy at every step, where ours plays
each step's own.
"""

from rows import Published, mean_of

import lsvi_jax as lj

PUBLISHED = Published(68.8, error=14)  # after 500 episodes, over 20 runs
# Dirichlet 1/S, and normal-gamma rewards with mean 1, count 1, shape ½ and rate ½.
AGENT = lj.PSRL(noise_scale=1, noise_count=1, prior_mean=1, prior_count=1, concentration=1)


def run(short, ax):
    river = lj.envs.river_swim()
    result = lj.sweep(river, AGENT, episodes=500, seeds=24 if short else 1000, progress=False)
    last = result.isel(episode=-1)
    received = 500 * lj.optimal_value(river) - last["cumulative_reward"]
    lj.plot_regret(result, ax=ax, labels=["ours, exact regret"])
    label = "published, ± one standard error"
    ax.errorbar([500], [PUBLISHED.value], [PUBLISHED.error], fmt="kx", capsize=3, label=label)
    ax.set_xlim(0, 520)
    ax.legend(loc="lower right")
    # The two have the same mean, and the exact one has far less noise.
    return [
        mean_of("regret against the rewards received", received, PUBLISHED),
        mean_of("exact regret", last["regret"], PUBLISHED),
    ]
