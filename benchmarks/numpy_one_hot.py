"""LSVI-UCB on a stationary table as a NumPy expert would write it: all runs at once, in float64.

It knows that the features are one-hot, so Σ is a table of counts, and it counts only the next
states that the true model allows.
"""

import numpy as np


def regret(transitions, rewards, horizon, episodes, runs, bonus_scale, ridge):
    """Return each run's regret from state 0, for `transitions` [S,A,S] and `rewards` [S,A]."""
    (S, A), H, rng, run = rewards.shape, horizon, np.random.default_rng(0), np.arange(runs)
    slots = (transitions > 0).sum(axis=2).max()
    successors = np.argsort(-transitions, axis=2)[..., :slots]
    cdfs = np.take_along_axis(transitions, successors, axis=2).cumsum(axis=2)
    reached, table = successors.transpose(2, 1, 0), transitions.swapaxes(0, 1).reshape(A * S, S)
    means, best = rewards.T[..., None], np.zeros(S)
    for _ in range(H):
        best = (rewards + transitions @ best).max(axis=1)

    counts, visits = np.zeros((H, slots, A, S, runs)), np.full((H, A, S, runs), ridge)
    earned, policy, total = np.zeros_like(visits), np.empty_like(visits), np.zeros(runs)
    for _ in range(episodes):
        optimistic = true = np.zeros((S, runs))
        inverse = 1 / visits
        known = earned * inverse + bonus_scale * np.sqrt(inverse)
        for h in reversed(range(H)):
            q = np.minimum(known[h] + (counts[h] * optimistic[reached]).sum(axis=0) * inverse[h], H)
            optimistic = q.max(axis=0)
            ties = q >= optimistic - 1e-6 * H
            policy[h] = ties / ties.sum(axis=0)
            true = (policy[h] * (means + (table @ true).reshape(A, S, runs))).sum(axis=0)
        total += best[0] - true[0]
        s, (u, v) = np.zeros(runs, int), rng.random((2, H, runs, 1))
        for h in range(H):
            a = (policy[h, :-1, s, run].cumsum(axis=1) <= u[h]).sum(axis=1)
            slot = (cdfs[s, a, :-1] <= v[h]).sum(axis=1)
            counts[h, slot, a, s, run] += 1
            visits[h, a, s, run] += 1
            earned[h, a, s, run] += rewards[s, a]
            s = successors[s, a, slot]
    return total
