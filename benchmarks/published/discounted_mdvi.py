"""A discounted linear MDP with a generative model (Kitamura et al., 2023, section 7.1).

The algorithm is their mirror descent value iteration with weighted least squares. One state pays
1 and the other absorbs. Each iteration draws next states for a chosen set of pairs and fits Q. The
weighted form trusts a target less when V* of its next state varies more.

The measure is the gap (V* − max_a Q^π)/V* in the paying state, for the greedy policy π. The
published levels are from the plot in matsuolab/Variance-Weighted-MDVI. The lower one is at that
plot's resolution, so it only bounds ours. As in the authors' code, the fit divides its Gram matrix
by the weight once, and its targets twice.
"""

import jax
import jax.numpy as jnp
import numpy as np
from rows import Published, mean_of

import lsvi_jax as lj

# The mean gap from iteration 300 on, read by eye from a plot that resolves about 0.0002.
PUBLISHED, SETTLED = {"unweighted": 0.0068, "weighted by variance": 0.0002}, 300
GAMMA, A, DIM, DRAWS = 0.9, 30, 4, 100


def hard_instance(seed):
    actions, features = np.random.default_rng(seed).uniform(size=(A, 2)), np.zeros((2, A, DIM))
    features[0, :, 0], features[0, :, 2:], features[1, :, 1] = 1, actions, 1
    persists = np.array([GAMMA, 0, *0.01 * actions[-1]])
    factors = np.stack([persists, [1, 1, 0, 0] - persists], axis=1)
    return lj.LinearMDP(features, factors, np.eye(DIM)[0], horizon=1)


def variance_weights(mdp):
    """Return f for each pair, from the standard deviation of V*(s'). State 1 is worth nothing."""
    persists = (mdp.features @ mdp.transition_factors[0])[..., 0].ravel()
    deviation = lj.optimal_value(mdp, discount=GAMMA) * np.sqrt(persists * (1 - persists))
    return np.minimum(1 / (1 - GAMMA), (1 - GAMMA) ** -0.5 + deviation)


def design(phi, f):
    """Return the matrix from the pairs' targets to θ, for a design by Frank and Wolfe's method."""
    x, rho, excess = phi / f[:, None], np.full(len(f), 1 / len(f)), np.inf

    def leverages():
        return (x @ np.linalg.inv(x.T * rho @ x) * x).sum(axis=1)

    while excess > 0.01:
        found = leverages()
        excess = found.max() / DIM - 1
        rho[found.argmax()] += excess * DIM / ((DIM - 1) * found.max())
        rho /= rho.sum()
    rho *= leverages() >= DIM * (1 + 2 * excess - np.sqrt(3 * excess + 4 * excess**2))
    return np.linalg.solve(phi.T * (rho / f) @ phi, phi.T * (rho / f**2))  # f once, as published


def gaps(mdp, pairs, fit, keys):
    """Return the greedy policy's relative gap at each iteration. `fit` has a column a pair."""
    best = lj.optimal_value(mdp, discount=GAMMA)
    sample = jax.vmap(
        jax.vmap(lambda pair, key: lj.sample(mdp, 0, *divmod(pair, A), key)), (None, 0)
    )

    def iterate(thetas, key):
        q, old_q = (mdp.features @ theta for theta in thetas)
        values = q.max(axis=1) - GAMMA * old_q.max(axis=1)
        rewards, reached = sample(pairs, jax.random.split(key, (DRAWS, len(pairs))))
        theta = GAMMA * thetas[0] + fit @ (rewards + GAMMA * values[reached]).mean(axis=0)
        value = lj.policy_value(mdp, jax.nn.one_hot(q.argmax(axis=1), A), discount=GAMMA)
        improved = mdp.backup(0, GAMMA * jnp.array([value, 0]))[0].max()
        return (theta, thetas[0]), 1 - improved / best

    return jax.lax.scan(iterate, (jnp.zeros(DIM),) * 2, keys)[1]


def run(short, ax):
    count, iterations = (20, 400) if short else (100, 1000)
    models, rows = [hard_instance(seed) for seed in range(count)], []
    fits = np.array(
        [
            [
                design(mdp.features.reshape(-1, DIM), f)
                for f in (np.ones(2 * A), variance_weights(mdp))
            ]
            for mdp in models
        ]
    )
    # Sample only the pairs that a design keeps, padded to one length with some that it does not.
    unused = ~fits.any(axis=2)
    pairs = unused.argsort(axis=2, stable=True)[..., : (~unused).sum(axis=2).max()]
    fits = np.take_along_axis(fits, pairs[:, :, None], axis=3)
    with jax.enable_x64():
        keys = jax.random.split(jax.random.key(0), (count, 2, iterations))
        both = jax.jit(jax.vmap(gaps, (None, 0, 0, 0)))
        found = np.array([both(*each) for each in zip(models, pairs, fits, keys, strict=True)])
    for (name, level), curves in zip(PUBLISHED.items(), found.swapaxes(0, 1), strict=True):
        published = Published(level, runs=100, precision=0.0002)
        rows.append(mean_of(f"{name}: settled gap", curves[:, SETTLED:].mean(axis=1), published))
        ax.plot(curves.mean(axis=0), linewidth=0.8, label=name)
    ax.hlines(list(PUBLISHED.values()), SETTLED, iterations, "k", "--", label="published", zorder=3)
    ax.set(xlabel="iteration", ylabel="relative gap", ylim=(0, 0.012))
    ax.legend(ncols=3, loc="upper right")
    return rows
