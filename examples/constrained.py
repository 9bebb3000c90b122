"""A budget on the expected cost, met by a primal-dual agent after Ghosh, Zhou and Shroff (2022)."""

from typing import Any

import jax
import numpy as np
from scipy.optimize import linprog

import lsvi_jax as lj


class Constrained(lj.Interaction):
    mdp: lj.LinearMDP
    costs: jax.Array  # [S,A]; the agent sees only those that it pays
    budget: float
    optimum: float  # it depends on the budget, so vary that through `problem`

    def init(self, agent: lj.Algorithm, key: jax.Array, *, episodes: int) -> Any:
        return agent.init(self.mdp.task, episodes=episodes)

    def step(self, agent: lj.Algorithm, state: Any, key: jax.Array) -> tuple:
        task, (planning, playing) = self.mdp.task, jax.random.split(key)
        plan = agent.plan(task, state, planning)
        seen, visits = lj.play(self.mdp, plan, playing), lj.occupancy(self.mdp, plan)
        paid = seen.replace(rewards=self.costs[seen.states, seen.actions])
        value, cost = (visits * self.mdp.rewards).sum(), (visits * self.costs).sum()
        amounts = {"regret": self.optimum - value, "violation": cost - self.budget}
        return agent.update(task, state, (seen, paid, self.budget), plan), amounts


class PrimalDual(lj.Algorithm):
    dual_step: float = 0.01
    bonus_scale: float = 0.1

    def init(self, task: lj.Task, *, episodes: int) -> tuple:
        empty = lj.Regression.empty(task, 0.01, episodes=episodes)
        return empty, empty, 0.0  # for rewards, for costs, and the price of a unit of cost

    def plan(self, task: lj.Task, state: tuple, key: jax.Array) -> lj.Plan:
        rewards, costs, price = state

        def fit(h: jax.Array, next_values: tuple) -> tuple:
            return rewards.fit(h, next_values[0]), costs.fit(h, next_values[1])

        def q(h: jax.Array, w: tuple, phi: Any) -> tuple:  # optimism: more reward, and less cost
            b, most = self.bonus_scale * phi.width(), task.horizon - h
            return (phi.predict(w[0]) + b).clip(0, most), (phi.predict(w[1]) - b).clip(0, most)

        def policy(h: jax.Array, q: tuple) -> jax.Array:
            return jax.nn.softmax(100 * (q[0] - price * q[1]))  # nearly greedy

        return lj.backward_pass(task, rewards, fit, q, tables=2, policy=policy)

    def update(self, task: lj.Task, state: tuple, feedback: tuple, plan: lj.Plan) -> tuple:
        (rewards, costs, price), (seen, paid, budget) = state, feedback
        price += self.dual_step * (plan.value(0, seen.states[0])[1] - budget)
        return rewards.add(task, seen), costs.add(task, paid), price.clip(0)


def problem(budget: float = 4.0, horizon: int = 10) -> Constrained:
    """The optimum is a linear program over the visits [H,S,A]: what enters a state leaves it."""
    mdp = lj.envs.random_linear(horizon=horizon)
    costs, (H, S, A) = mdp.features @ np.linspace(0, 1, mdp.dim), mdp.rewards.shape
    enter = np.einsum("hk,sad,kdt->htksa", np.eye(H, k=-1), mdp.features, mdp.transition_factors)
    flow = np.kron(np.eye(H * S), np.ones(A)) - enter.reshape(H * S, -1)
    start, spending = np.pad(mdp.initial, (0, H * S - S)), np.tile(costs.ravel(), (1, H))
    if not (best := linprog(-mdp.rewards.ravel(), spending, [budget], flow, start)).success:
        raise ValueError(f"no optimum for a budget of {budget}: {best.message}")
    return Constrained(mdp, costs, budget, -best.fun)


if __name__ == "__main__":
    grid = {"dual_step": [0, 0.001, 0.01]}  # 0 ignores the budget
    result = lj.sweep(problem(), PrimalDual(), episodes=5000, seeds=32, grid=grid)
    lj.plot_regret(result, measure=["regret", "violation"]).savefig("constrained.png")
