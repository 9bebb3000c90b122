"""UCRL-VTR on a five-state river (Ayoub et al., 2020).

The algorithm is not part of the library. It is written here, on the public protocol.

The horizon of 20 is inferred, and we do not know how many runs the published plot averages. From
20,000 episodes on our regret is lower than the published one, for an unknown cause. Noise explains
the gap only if the plot has three runs or fewer.
"""

import jax
import jax.numpy as jnp
import numpy as np
from rows import Published, draw_rows, mean_of

import lsvi_jax as lj

# Read from a plot, which subtracts the rewards from this value. The exact V* is 5.5851.
PUBLISHED = {10_000: 44_000, 20_000: 71_000, 30_000: 86_000, 40_000: 96_000, 50_000: 102_000}
PUBLISHED_VALUE = 5.6013


class UCRLVTR(lj.Algorithm):
    """Value-targeted regression with one basis model for each (s, a, s'), and known rewards."""

    rewards: np.ndarray  # [S,A]
    delta: float = 1 / 50_000

    def init(self, task, *, episodes):
        S, A = task.states, task.actions
        inverses = jnp.broadcast_to(jnp.eye(S), (S, A, S, S))  # M⁻¹ for each pair
        return inverses, jnp.zeros((S, A, S)), jnp.zeros(())  # and b, and Σ ln det M

    def plan(self, task, state, key):
        (inverses, b, log_det), H = state, task.horizon
        theta = jnp.sum(inverses * b[:, :, None], axis=3)
        confidence = jnp.sqrt(2 * jnp.log(1 / self.delta) + log_det)

        def backup(x, h):  # x is V_{h+1}
            radius = np.sqrt(task.states * task.actions) + (H - h) / 2 * confidence
            width = jnp.sqrt(jnp.sum(jnp.sum(inverses * x, axis=3) * x, axis=2))
            q = jnp.clip(self.rewards + jnp.sum(theta * x, axis=2) + radius * width, 0, H)
            return q.max(axis=1), (q, x)

        _, (q, values) = jax.lax.scan(backup, jnp.zeros(task.states), jnp.arange(H), reverse=True)
        return lj.Plan.from_q(q, extra=values)

    def update(self, task, state, trajectory, plan):
        def add(state, step):  # M += x·xᵀ, by the Sherman–Morrison formula
            (inverses, b, log_det), (s, a, s_next, x) = state, step
            pair = jnp.outer(jnp.arange(task.states) == s, jnp.arange(task.actions) == a)[..., None]
            gain = jnp.sum(pair * jnp.sum(inverses * x, axis=3), axis=(0, 1))
            growth = 1 + jnp.sum(gain * x)
            inverses -= pair[..., None] * jnp.outer(gain / growth, gain)
            return (inverses, b + pair * x * x[s_next], log_det + jnp.log(growth)), None

        steps = trajectory.states, trajectory.actions, trajectory.next_states, plan.extra
        return jax.lax.scan(add, state, steps)[0]


def river():
    transitions, rewards = np.zeros((5, 2, 5)), np.zeros((5, 2))
    transitions[range(5), 0, [0, 0, 1, 2, 3]] = 1
    for s in 1, 2, 3:
        transitions[s, 1, s - 1 : s + 2] = 0.1, 0.6, 0.3
    transitions[0, 1, :2], transitions[4, 1, 3:] = (0.3, 0.7), (0.1, 0.9)
    rewards[0, 0], rewards[4, 1] = 0.005, 1
    return lj.from_tables(transitions, rewards, horizon=20)


def run(short, ax):
    model, stops, seeds = river(), list(PUBLISHED)[: 1 if short else None], 4 if short else 100
    agent = UCRLVTR(model.rewards[0])
    result = lj.sweep(
        model, agent, episodes=stops[-1], seeds=seeds, record_at=stops, progress=False
    )
    regret = PUBLISHED_VALUE * result["episode"] - result["cumulative_reward"]
    rows = []
    for k in stops:
        published = Published(PUBLISHED[k], precision=500)
        # Ours is known to fall up to 3% short after the first of these.
        known = None if k == 10_000 else (0.96 * published.value, published.value)
        rows.append(mean_of(f"regret after {k} episodes", regret.sel(episode=k), published, known))
    draw_rows(ax, stops, {"UCRL-VTR": rows})
    ax.set(xlabel="episode", ylabel="regret against the rewards received")
    return rows
