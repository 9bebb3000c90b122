"""RF-UCRL's reward-free exploration of a double chain (Kaufmann et al., 2021, Figure 2).

RF-UCRL explores a line of states from its middle, and sees no reward. The measure is the error of
V* when the true reward is joined to the estimated transitions. The generative baseline may sample
any state and action. Those errors are noisy, so the visits to each state are compared too.

The published figures are read from the plot's vector paths, and samples are rounded up to whole
episodes. The chance of a slip is that of the authors' code, omardrwch/reward-free-ucrl, since the
one in the paper's text does not fit its plot.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from rows import Published, draw_rows, mean_of

import lsvi_jax as lj

SAMPLES, PUBLISHED_RUNS = [1_000, 3_162, 10_000, 31_622], 48
ERRORS = {"RF-UCRL": [0.332, 0.147, 0.080, 0.045], "generative": [0.243, 0.165, 0.090, 0.052]}
VISITS = {0: 81.5, 5: 120.0, 10: 196.3, 15: 354.2, 20: 196.1, 25: 118.8, 30: 80.4}
VISITS_AFTER = 5_000
S, A, H, GAMMA = 31, 2, 20, 0.99
SLIP = 0.05  # as in the authors' code. Their text says 0.1


def double_chain():
    left, right = (np.eye(S)[(np.arange(S) + i).clip(0, S - 1)] for i in (-1, 1))
    moves = np.stack([left + SLIP * (right - left), right + SLIP * (left - right)], axis=1)
    rewards = np.zeros((H, S, A))
    rewards[:, -1] = np.outer(GAMMA ** np.arange(H), moves[-1, :, -1])
    return lj.from_tables(moves, rewards, initial=np.eye(S)[S // 2])


def estimate(counts):
    n = counts.sum(axis=2, keepdims=True)
    return jnp.where(n > 0, counts / jnp.maximum(n, 1), 1 / S)


class RFUCRL(lj.Algorithm):
    """Greedy in a bound E on the error of any policy's value. The state counts each (s, a, s')."""

    delta: float = 0.1

    def init(self, task, *, episodes):
        return jnp.zeros((S, A, S))

    def plan(self, task, counts, key):
        n, moves = counts.sum(axis=2), estimate(counts)
        beta = jnp.log(2 * S * A * H / self.delta) + (S - 1) * (1 + jnp.log1p(n / (S - 1)))
        bonus = jnp.sqrt(beta / jnp.maximum(1, n))

        def bound(h, later):
            return GAMMA * ((1 - GAMMA ** (H - h)) / (1 - GAMMA) * bonus + moves @ later)

        return lj.backward_pass(task, None, bound, lambda h, e, _: e)

    def update(self, task, counts, seen, plan):
        return counts.at[seen.states, seen.actions, seen.next_states].add(1)


class Exploring(lj.Interaction):
    """Play episodes, and report how well the counts predict V* for the true reward."""

    mdp: lj.LinearMDP

    def init(self, agent, key, *, episodes):
        return agent.init(self.mdp.task, episodes=episodes)

    def step(self, agent, counts, key):
        task, (planning, playing) = self.mdp.task, jax.random.split(key)
        plan = agent.plan(task, counts, planning)
        return agent.update(task, counts, lj.play(self.mdp, plan, playing), plan), {}

    def report(self, agent, counts):
        model = lj.from_tables(estimate(counts), self.mdp.rewards, initial=self.mdp.initial)
        error = abs(lj.optimal_value(model) - lj.optimal_value(self.mdp))
        return {"error": error, "visits": counts.sum(axis=(1, 2))}


class Generative(Exploring):
    """In place of an episode, sample the H pairs that have the fewest samples, with random ties."""

    def step(self, agent, counts, key):
        ties, draws = jax.random.split(key)
        order = jnp.argsort(counts.sum(axis=2).ravel() + jax.random.uniform(ties, (S * A,)))
        s, a = jnp.divmod(order[:H], A)
        sample = jax.vmap(lambda s, a, key: lj.sample(self.mdp, 0, s, a, key))
        seen = lj.Trajectory(s, a, *sample(s, a, jax.random.split(draws, H)))
        return agent.update(self.mdp.task, counts, seen, None), {}


def run(short, ax):
    samples, seeds = (SAMPLES[:3], 48) if short else (SAMPLES, 400)
    rounds = {n: math.ceil(n / H) for n in sorted([*samples, VISITS_AFTER])}
    options = {"episodes": rounds[samples[-1]], "record_at": list(rounds.values()), "seeds": seeds}
    results = {
        name: lj.sweep(kind(double_chain()), RFUCRL(), progress=False, **options)
        for name, kind in [("RF-UCRL", Exploring), ("generative", Generative)]
    }
    series = {
        name: [
            mean_of(
                f"{name}: error after {n} samples",
                result["error"].sel(episode=rounds[n]),
                Published(value, runs=PUBLISHED_RUNS, precision=0.0005),
            )
            for n, value in zip(samples, ERRORS[name], strict=False)
        ]
        for name, result in results.items()
    }
    draw_rows(ax, samples, series)
    ax.set(xlabel="samples", ylabel="error of the estimated V*", xscale="log")
    visits = results["RF-UCRL"]["visits"].sel(episode=rounds[VISITS_AFTER]).values
    return [row for rows in series.values() for row in rows] + [
        mean_of(
            f"RF-UCRL: visits to state {s}",
            visits[:, s],
            Published(value, runs=PUBLISHED_RUNS, precision=0.05),
        )
        for s, value in VISITS.items()
    ]
