"""RLSVI on the chain (Osband, Van Roy and Wen, 2016, section 6.1.1).

An episode has N steps on a chain of N states, and pays 1 if its last step is at the far end. Each
run has its own ten random features that span Q*. The measure is the episodes until ten rewards,
and a run that needs more than 40·N counts as that many.

The features are so large that at N = 100 `sweep` warns of the accuracy, so Q is compared with a
float64 refit there. Rounding can still change an action, and the means can differ by a few percent
between processors.
"""

import math

import jax
import numpy as np
from rows import Published, Row, draw_rows, first_episode, mean_of

import lsvi_jax as lj

PUBLISHED = {25: 180, 50: 400, 100: 800}  # episodes until 10 rewards, read from a plot
DIM = 10
AGENT = lj.RLSVI(noise_scale=0.1, ridge=0.01, cap=math.inf)


def chains(size, count):
    """Return the chain with `count` random bases, each of which spans Q*."""
    states, transitions = np.arange(size), np.zeros((size, 2, size))
    transitions[states, :, np.maximum(states - 1, 0)] = 1, 1 / size
    transitions[states, 1, np.minimum(states + 1, size - 1)] = 1 - 1 / size
    # Only the last step pays. Paying at every step would give the same runs but a Q* of up to N in
    # states that cannot be reached, which would shrink the basis's useful direction.
    rewards = np.zeros((size, size, 2))
    rewards[-1, -1] = 1
    q = lj.from_tables(transitions, rewards).optimal_q
    for seed in range(count):
        span, basis = np.random.default_rng(seed).normal(size=(2, q.size, DIM))
        span[:, 0], span[:, 1], basis[:, 0] = 1, q.ravel(), 1
        basis = span @ np.linalg.lstsq(span, basis)[0]
        basis *= q.size / np.linalg.norm(basis, axis=0)
        yield lj.from_tables(transitions, rewards, features=basis.reshape(*q.shape, DIM))


def largest_error(chain, episodes):
    """Return how far Q is from a float64 refit after a run. The features are very large."""
    run = lj.sweep(chain, AGENT, episodes=episodes, seeds=1, keep=["trajectories"], progress=False)
    history = lj.reference.History(*(run[x].values[0] for x in lj.reference.History._fields))
    state = AGENT.init(chain.task)
    for episode in zip(*history, strict=True):
        state = AGENT.update(chain.task, state, lj.Trajectory(*episode))
    plan = AGENT.plan(chain.task, state, jax.random.key(0))
    noise = np.asarray(plan.extra.draws, float) - np.asarray(plan.extra.weights, float)[:, None]
    expected = lj.reference.q_values(
        chain.features, history, bonus_scale=0, ridge=0.01, cap=math.inf, perturbations=noise
    )
    return np.abs(plan.q_values - expected).max()


def run(short, ax):
    rows, notes, counts = [], [], {25: 48} if short else dict.fromkeys(PUBLISHED, 100)
    for size, count in counts.items():
        episodes, family = 40 * size, list(chains(size, count))
        every = np.arange(1, episodes + 1)
        result = lj.sweep(
            family, AGENT, episodes=episodes, seeds=1, record_at=every, progress=False
        )
        needed = first_episode(result["cumulative_reward"].values >= 10).ravel()
        what = f"N = {size}: episodes until 10 rewards"
        published = Published(PUBLISHED[size], precision=5)
        rows.append(mean_of(what, np.minimum(needed, episodes), published))
        what = f"N = {size}: runs cut off at {episodes} episodes"
        notes.append(Row(what, np.isinf(needed).sum(), count))
        if size == 100:
            error, what = largest_error(family[0], 1000), "N = 100: largest error of Q"
            notes.append(Row(what, error, 1, expected=(0, 0.001 * size)))
    draw_rows(ax, list(counts), {"RLSVI": rows})
    ax.set(xlabel="length of the chain", ylabel="episodes until 10 rewards")
    return rows + notes
