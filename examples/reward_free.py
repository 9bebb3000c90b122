"""Explore without rewards, then plan for new ones (Wang, Du, Yang and Salakhutdinov, 2020)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import lsvi_jax as lj


class RewardFree(lj.Interaction):
    mdp: lj.LinearMDP  # its own rewards are zero
    goals: jax.Array  # the new rewards, [goals,S,A]

    def init(self, agent: lj.Algorithm, key: jax.Array, *, episodes: int) -> Any:
        return agent.init(self.mdp.task, episodes=episodes)

    def step(self, agent: lj.Algorithm, state: Any, key: jax.Array) -> tuple:
        task, (planning, playing) = self.mdp.task, jax.random.split(key)
        plan = agent.plan(task, state, planning)
        return agent.update(task, state, lj.play(self.mdp, plan, playing), plan), {}

    def report(self, agent: "Explorer", state: Any) -> dict:
        def gap(rewards: jax.Array) -> jax.Array:  # no state is returned, so no goal is remembered
            mdp, plan = self.mdp.with_rewards(rewards), agent.solve(self.mdp.task, state, rewards)
            return lj.optimal_value(mdp) - lj.policy_value(mdp, plan)

        return {"worst_suboptimality": jax.vmap(gap)(self.goals).max()}


class Explorer(lj.Algorithm):
    bonus_scale: float = 0.3
    epsilon: float = 0.0  # the chance of a random action while it explores

    def init(self, task: lj.Task, *, episodes: int) -> lj.Regression:
        return lj.Regression.empty(task, 0.001, episodes=episodes)

    def solve(self, task: lj.Task, data: lj.Regression, rewards: jax.Array | None) -> lj.Plan:
        def q(h: jax.Array, weights: jax.Array, phi: Any) -> jax.Array:
            bonus = jnp.minimum(self.bonus_scale * phi.width(), task.horizon)
            reward = bonus / task.horizon if rewards is None else rewards
            return jnp.minimum(reward + phi.predict(weights) + bonus, task.horizon)

        return lj.backward_pass(task, data, data.fit, q)

    def plan(self, task: lj.Task, data: lj.Regression, key: jax.Array) -> lj.Plan:
        return self.solve(task, data, None).replace(epsilon=self.epsilon)

    def update(self, task: lj.Task, data: lj.Regression, seen: lj.Trajectory, plan: lj.Plan) -> Any:
        return data.add(task, seen)


if __name__ == "__main__":
    river = lj.envs.river_swim(states=6, horizon=20).with_rewards(np.zeros((6, 2)))
    goals = np.eye(6)[1:, :, None].repeat(2, axis=2)  # each pays 1 in one state beyond the start
    agents = {"led by the bonus": Explorer(), "random actions": Explorer(epsilon=1)}
    rounds = np.unique(np.geomspace(10, 10_000, 40).astype(int))
    result = lj.sweep(RewardFree(river, goals), agents, episodes=10_000, seeds=32, record_at=rounds)
    lj.plot_regret(result, log=True).savefig("reward_free.png")
