"""RLSVI on the chain (Osband, Van Roy and Wen, 2016, section 6.1.1)."""

import math

import jax
import numpy as np
from rows import Row, draw_rows, first_episode, mean_of
from scipy import stats

import lsvi_jax as lj

PUBLISHED = {25: 180, 50: 400, 100: 800}  # episodes until 10 rewards, read from a plot
DIM = 10
AGENT = lj.RLSVI(noise_scale=0.1, ridge=0.01, cap=math.inf)


def chains(size, count):
    """Return the chain with `count` random bases, each of which spans Q*."""
    states, transitions = np.arange(size), np.zeros((size, 2, size))
    transitions[states, :, np.maximum(states - 1, 0)] = 1, 1 / size
    transitions[states, 1, np.minimum(states + 1, size - 1)] = 1 - 1 / size
    rewards = np.outer(states == size - 1, np.ones(2))
    q = lj.from_tables(transitions, rewards, horizon=size).optimal_q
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
        rows.append(mean_of(what, np.minimum(needed, episodes), PUBLISHED[size]))
        median = stats.quantile_test(needed).confidence_interval()
        notes.append(Row(f"N = {size}: their median", None, np.median(needed), *median, count))
        what = f"N = {size}: runs cut off at {episodes} episodes"
        notes.append(Row(what, None, np.isinf(needed).sum(), math.nan, math.nan, count))
        if size == 100:
            error, what = largest_error(family[0], 1000), "N = 100: largest error of Q"
            notes.append(Row(what, None, error, math.nan, math.nan, 1, accepted=(0, 0.001 * size)))
    draw_rows(ax, list(counts), rows, "published, read from a plot")
    ax.set(xlabel="length of the chain", ylabel="episodes until 10 rewards")
    return rows + notes
