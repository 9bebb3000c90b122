"""OPSE and Ghosh et al.'s agent on a stream whose constraint must hold in every episode.

From "Provably Efficient RL under Episode-Wise Safety in Constrained MDPs with Linear Function
Approximation".

A stream's buffer has six levels, and a step pays 1 unless it is empty. Of an episode's four
actions, each fast or slow, at least 2.4 must be slow in expectation. Violation adds up each
episode's shortfall from that, and regret its shortfall from the best policy that meets it. OPSE
plays slow throughout unless it is sure of the constraint, while the other agent is optimistic.

The published figures are means of one run on each of ten instances, read from the vector plot in
matsuolab/Episode-Wise-Safe-Linear-CMDP. We repeat that whole experiment. As in the authors' code,
the entropy term of OPSE's value is weighted by the policy twice.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from rows import Published, Row, draw_rows, mean_of
from scipy import optimize

import lsvi_jax as lj

STOPS = [2_000, 5_000, 10_000]
PUBLISHED = {  # the mean over one run on each instance, and half the last digit that was read
    ("OPSE", "regret"): ([860, 1490, 2270], 5),
    ("Ghosh et al.", "regret"): ([114, 172, 312], 0.5),
    ("Ghosh et al.", "violation"): ([1041, 1830, 2701], 0.5),
}
MU = [0.8369, 0.7810, 0.7545, 0.5035, 0.7187, 0.7644, 0.7812, 0.8469, 0.8727, 0.7167]
RHO = [0.1848, 0.2495, 0.3496, 0.3342, 0.3373, 0.2851, 0.2894, 0.1567, 0.3346, 0.1736]
H, S, THRESHOLD = 4, 6, 2.4
REWARDS = np.outer(np.arange(S) >= 1, np.ones(2))
UTILITY = SAFE = np.tile([0.0, 1.0], (S, 1))  # action 0 is fast, and action 1 is slow and safe


class Stream(lj.Interaction):
    mdp: lj.LinearMDP
    optimum: float

    def init(self, agent, key, *, episodes):
        return agent.init(self.mdp.task, episodes=episodes)

    def step(self, agent, state, key):
        task, (planning, playing) = self.mdp.task, jax.random.split(key)
        plan = agent.plan(task, state, planning)
        visits = lj.occupancy(self.mdp, plan)
        return agent.update(task, state, lj.play(self.mdp, plan, playing), plan), {
            "regret": jnp.maximum(0, self.optimum - (visits * REWARDS).sum()),
            "violation": jnp.maximum(0, THRESHOLD - (visits * UTILITY).sum()),
        }


def stream(mu, rho):
    """Return an instance. By duality, its optimum is the least V* of r + λ·g, less λ·threshold."""
    q, level = np.array([[mu], [1 - mu]]), np.arange(S)
    rises, falls = (1 - rho) * q, rho * (1 - q)
    up, same, down = (np.eye(S)[(level + i).clip(0, S - 1), None] for i in (1, 0, -1))
    moves = rises * up + falls * down + (1 - rises - falls) * same
    mdp = lj.from_tables(moves, REWARDS, horizon=H)

    def dual(price):
        return lj.optimal_value(mdp.with_rewards(REWARDS + price * UTILITY)) - price * THRESHOLD

    return Stream(mdp, optimize.minimize_scalar(dual, bounds=(0, H)).fun)


class Ghosh(lj.Algorithm):
    """A softmax of Q_r + λ·Q_g, for the least λ whose optimistic utility meets the threshold."""

    bonus_scale: float = 2.0
    temperature: float = 0.1
    tables = 3

    def init(self, task, *, episodes):
        return lj.Regression.empty(task, 1.0, episodes=episodes)

    def update(self, task, data, trajectory, plan):
        return data.add(task, trajectory)

    def q(self, price, left, u, later):
        """Return the softmax's argument, Q_g and any other Qs, from P̂V of each of those Qs."""
        g, r = ((self.bonus_scale * u + x).clip(0, left) for x in later)
        return REWARDS + r + price * (UTILITY + g), UTILITY + g, REWARDS + r

    def policy(self, h, q):
        return jax.nn.softmax(q[0] / self.temperature)

    def gives_up(self, enough):
        return False

    def plan(self, task, data, key):
        def solve(price):
            def fit(h, next_values):
                return data.fit(h, next_values[1:], rewards=False)

            def q(h, weights, phi):
                return self.q(price, H - h, phi.width(), [phi.predict(w) for w in weights])

            plan = lj.backward_pass(task, data, fit, q, tables=self.tables, policy=self.policy)
            return plan.probabilities, plan.value(0, 0)[1] >= THRESHOLD

        def halve(_, ends):
            middle = ends.mean()
            return jnp.where(np.array([False, True]) == solve(middle)[1], middle, ends)

        policy, enough = solve(jax.lax.fori_loop(0, 20, halve, jnp.float32([0, 300]))[1])
        safe = (data.episodes == 0) | self.gives_up(enough)
        return lj.Plan.from_probabilities(jnp.where(safe, SAFE, policy))


class OPSE(Ghosh):
    """Pessimistic about the utility, with a third Q that makes up for the exploration so lost."""

    tables = 4

    def q(self, price, left, u, later):
        bonus, kappa = self.bonus_scale * u, self.temperature
        g = UTILITY + (later[0] - bonus).clip(0, left)
        r = REWARDS + (later[1] + bonus).clip(0, left * (1 + kappa * np.log(2)))
        dagger = u + (later[2] + bonus).clip(0, left)
        score = r + dagger + price * g
        pi = self.policy(None, [score])
        return score, g, r - kappa * xlogy(pi, pi), dagger  # V_r has π twice, as the authors' code

    def gives_up(self, enough):
        return ~enough


def run(short, ax):
    streams, agents = list(map(stream, MU, RHO)), {"OPSE": OPSE(), "Ghosh et al.": Ghosh()}
    stops, seeds = (STOPS[:1], 8) if short else (STOPS, 16)
    result = lj.sweep(
        streams, agents, episodes=stops[-1], seeds=seeds, record_at=stops, progress=False
    )
    means, series = result.mean("instance", skipna=False), {}
    for (agent, measure), (values, precision) in PUBLISHED.items():
        series[f"{agent}: {measure}"] = [
            mean_of(
                f"{agent}: {measure} after {k} episodes",
                means[measure].sel(agent=agent, episode=k),
                Published(value, runs=1, precision=precision),
            )
            for k, value in zip(stops, values, strict=False)
        ]
    draw_rows(ax, stops, series)
    ax.set(xlabel="episode", ylabel="mean over ten instances")
    worst = result["violation"].sel(agent="OPSE").values.max()
    safe = Row("OPSE: largest violation of any run", worst, seeds, published=0, margin=1e-3)
    return [*(row for rows in series.values() for row in rows), safe]
