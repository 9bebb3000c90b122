"""OPPO and POWERS on a linear mixture MDP (He, Zhou and Gu, 2022).

The transitions are an unknown combination of known ones. 21 states lie in a line beside a goal, and
each of 16 actions has its own small chance of reaching it. Steps begun in the goal pay 1. The
published figures are from the runs stored in the authors' repository, uclaml/POWERS.
"""

import jax
import jax.numpy as jnp
import numpy as np
from rows import Published, draw_rows, mean_of

import lsvi_jax as lj

STOPS = [250, 500, 1000]
PUBLISHED = {  # total reward and its standard error, from the authors' 20 stored runs
    "OPPO": [(1860, 25), (3978, 39), (8557, 63)],
    "POWERS": [(1961, 36), (4117, 53), (8719, 67)],
}
H, GOAL, THETA = 20, 21, np.array([0.01, 0.01, 0.01, 0.01, 1])
# As in the authors' code: binary digits aligned left, which repeats some corners of the cube.
ACTIONS = np.array([[1 if bit == "1" else -1 for bit in f"{i:b}".ljust(4)] for i in range(16)])
# A state leads to the next in line or to the goal. φ of each of those two moves, [S,A,d]:
NEXT = np.minimum(np.arange(GOAL + 1) + 1, H)
TO_NEXT = np.tile(np.c_[-ACTIONS, np.full(16, 0.95)], (GOAL + 1, 1, 1))
TO_GOAL = np.tile(np.c_[ACTIONS, np.full(16, 0.05)], (GOAL + 1, 1, 1))
TO_NEXT[GOAL], TO_GOAL[GOAL] = 0, np.eye(5)[4]
REWARDS = np.outer(np.arange(GOAL + 1) == GOAL, np.ones(16))


def line():
    transitions = np.zeros((GOAL + 1, 16, GOAL + 1))
    transitions[range(GOAL + 1), :, NEXT] = TO_NEXT @ THETA
    transitions[:, :, GOAL] = TO_GOAL @ THETA
    return lj.from_tables(transitions, REWARDS, horizon=H)


def mixed(values):
    """Return x(s,a) = Σ φ(s'|s,a)·V(s'), [S,A,d]."""
    return TO_NEXT * values[NEXT, None, None] + TO_GOAL * values[GOAL]


class OPPO(lj.Algorithm):
    """Optimistic policy optimisation, with known rewards. The state is the fits and log π."""

    bonus_scale: float = 2.75

    def empty(self):
        return (lj.Ridge.empty(len(THETA), steps=H),)

    def learn(self, fits, values, s, a, reached):
        return (fits[0].add(mixed(values)[s, a], values[reached]),)

    def init(self, task, *, episodes):
        return self.empty(), jnp.zeros((H, task.states, task.actions))

    def plan(self, task, state, key):
        return lj.Plan.from_probabilities(jax.nn.softmax(state[1]))

    def update(self, task, state, seen, plan):
        (stacks, logits), old = state, plan.probabilities

        def fit(h, values):
            move = seen.states[h], seen.actions[h], seen.next_states[h]
            fits, x = self.learn([stack.at(h) for stack in stacks], values, *move), mixed(values)
            q = REWARDS + fits[0].predict(x) + self.bonus_scale * fits[0].width(x)
            return fits, q.clip(0, H - h)

        done = lj.backward_pass(
            task, None, fit, lambda h, fitted, _: fitted[1], policy=lambda h, q: old[h]
        )
        stacks, q = done.extra
        return stacks, logits + q


class POWERS(OPPO):
    """OPPO with each sample weighted by a bound on its variance, from fits of V and V²."""

    bonus_scale: float = 0.35

    def empty(self):
        return super().empty() * 3

    def learn(self, fits, values, s, a, reached):
        x, x2, y = mixed(values)[s, a], mixed(values**2)[s, a], values[reached]
        first, second = fits[1].add(x, y), fits[2].add(x2, y**2)
        variance = second.predict(x2).clip(0, H**2) - first.predict(x).clip(0, H) ** 2
        bound = jnp.maximum(H**2 / len(x), variance + 0.45 * (first.width(x) + second.width(x2)))
        return fits[0].add(x, y, 1 / bound), first, second


def run(short, ax):
    agents, seeds = {"OPPO": OPPO(), "POWERS": POWERS()}, 16 if short else 100
    result = lj.sweep(
        line(), agents, episodes=STOPS[-1], seeds=seeds, record_at=STOPS, progress=False
    )
    series = {
        name: [
            mean_of(
                f"{name}: total reward after {k} episodes",
                result["cumulative_reward"].sel(agent=name, episode=k),
                Published(*published),
            )
            for k, published in zip(STOPS, PUBLISHED[name], strict=True)
        ]
        for name in agents
    }
    draw_rows(ax, STOPS, series)
    ax.set(xlabel="episode", ylabel="total reward")
    return [row for rows in series.values() for row in rows]
