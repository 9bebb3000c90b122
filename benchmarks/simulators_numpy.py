"""LSVI-UCB on a stored history as a NumPy expert would write it, and two simulators for it.

All runs advance at once, Σ⁻¹ and the stored states' variances get rank-one updates, only the
filled part of the history is read, and one BLAS product for each step serves both the plan and
the variances. It is float64, since those updates cancel in float32 at a small ridge.
"""

import numpy as np

from lsvi_jax.envs import continuous, locks


def softmax(logits):
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


class ContinuousLinear:
    """`lj.envs.continuous_linear()`. Both methods return features, [runs,A,d]."""

    horizon, actions, dim = 10, 4, 8

    def __init__(self):
        drawn = continuous.draw_parameters(self.horizon, self.actions, self.dim, seed=0)
        slopes, self.offsets, factors, self.weights = (x.astype(float) for x in drawn)
        self.slopes, self.cdfs = slopes.reshape(2, -1), factors.cumsum(axis=-1)[..., :-1]

    def see(self, states):
        logits = ((states - 0.5) @ self.slopes).reshape(-1, self.actions, self.dim)
        return softmax(logits + self.offsets)

    def reset(self, rng, runs):
        return self.see(rng.random((runs, 2)))

    def step(self, rng, h, actions, phi):
        u = rng.random((len(phi), 3))
        cells = (phi @ self.cdfs[h] <= u[:, :1]).sum(axis=1)
        corners = np.stack(np.divmod(cells, continuous.CELLS), axis=1)
        return self.see((corners + u[:, 1:]) / continuous.CELLS), phi @ self.weights[h]


class ImageLock:
    """`lj.envs.image_lock()`, with the same 8-bit noise."""

    horizon, actions, dim = 10, 10, 40

    def __init__(self):
        self.secrets, self.corners = locks.draw_parameters(self.horizon, self.actions, seed=0)
        self.halves = np.repeat(np.eye(2, dtype=np.float32), 16, axis=1)

    def arrive(self, rng, h, on_track):
        runs = len(on_track)
        self.hidden = np.where(on_track, rng.integers(2, size=runs), locks.BAD)
        corners = self.corners[h, self.hidden] + rng.integers(9, size=(runs, 2))
        offsets = np.arange(32) - corners.T[..., None]
        rows, columns = (offsets >= 0) & (offsets < 8)
        levels = rng.bit_generator.random_raw(runs * 128).view(np.uint8).reshape(runs, 32, 32)
        image = (levels - np.float32(127.5)) * np.float32(0.5 / 128)
        image += rows[:, :, None] & columns[:, None]
        attention = softmax((self.halves @ image @ self.halves.T).reshape(runs, 4) / 4)
        attention /= np.linalg.norm(attention, axis=1, keepdims=True)
        phi = np.zeros((runs, self.actions, self.actions, 4))
        phi[:, range(self.actions), range(self.actions)] = attention[:, None]
        return phi.reshape(runs, self.actions, self.dim)

    def reset(self, rng, runs):
        return self.arrive(rng, 0, np.ones(runs, bool))

    def step(self, rng, h, actions, phi):
        on_track = actions == self.secrets[h, self.hidden]
        return self.arrive(rng, h + 1, on_track), on_track * float(h == self.horizon - 1)


def total_rewards(env, episodes, runs, bonus_scale, ridge, seed):
    """Return each run's total reward."""
    H, A, d = env.horizon, env.actions, env.dim
    rng, run = np.random.default_rng(seed), np.arange(runs)
    inverse = np.tile(np.eye(d) / ridge, (H, runs, 1, 1))
    reward_sums, totals = np.zeros((H, runs, d)), np.zeros(runs)
    taken = np.zeros((H, runs, episodes, d))
    seen = np.zeros((H, A, runs, d, episodes))
    # Variances are stored times bonus_scale², which spares a pass.
    variances = np.zeros((H, A, runs, episodes))
    pair = np.zeros((H, runs, 2, d))  # the weights, and the gain that the variances still await

    for k in range(episodes):
        later = 0
        for h in reversed(range(H)):
            pair[h, :, 0] = (inverse[h] @ (reward_sums[h] + later)[..., None])[..., 0]
            if h == 0:
                break
            products = pair[h] @ seen[h, ..., :k]
            q, spare, known = products[:, :, 0], products[:, :, 1], variances[h, ..., :k]
            known -= np.square(spare, out=spare)
            q += np.sqrt(np.maximum(known, 0, out=spare), out=spare)
            values = np.minimum(q.max(axis=0), H)
            later = (values[:, None] @ taken[h - 1, :, :k])[:, 0]

        phis = env.reset(rng, runs)
        for h in range(H):
            directions = phis @ inverse[h]
            leverages = np.maximum(np.einsum("rad,rad->ra", directions, phis), 0)
            spread = bonus_scale**2 * leverages
            q = np.minimum((phis @ pair[h, :, 0, :, None])[..., 0] + np.sqrt(spread), H)
            best = q >= q.max(axis=1, keepdims=True) - 1e-6 * H
            actions = (best * rng.random((runs, A))).argmax(axis=1)
            phi = phis[run, actions]
            seen[h, ..., k], variances[h, ..., k] = phis.swapaxes(0, 1), spread.T
            phis, rewards = env.step(rng, h, actions, phi)
            gain = directions[run, actions] / np.sqrt(1 + leverages[run, actions, None])
            inverse[h] -= gain[:, :, None] * gain[:, None]
            pair[h, :, 1], taken[h, :, k] = bonus_scale * gain, phi
            reward_sums[h] += phi * rewards[:, None]
            totals += rewards
    return totals
