"""Rewards that an adversary picks, and optimistic policy optimisation after Cai et al. (2020)."""

from typing import Any

import jax
import jax.numpy as jnp

import lsvi_jax as lj


class Adversarial(lj.Interaction):
    mdp: lj.LinearMDP

    def init(self, agent: lj.Algorithm, key: jax.Array, *, episodes: int) -> tuple:
        return agent.init(self.mdp.task, episodes=episodes), jnp.zeros_like(self.mdp.rewards), 0.0

    def step(self, agent: lj.Algorithm, state: tuple, key: jax.Array) -> tuple:
        (learnt, offered, earned), (planning, playing), mdp = state, jax.random.split(key), self.mdp
        plan = agent.plan(mdp.task, learnt, planning)
        visits = lj.occupancy(mdp, plan)
        # At each step, the feature from which the policy would earn most pays nothing.
        income = jnp.einsum("hsa,sad->hd", visits, mdp.features) * mdp.reward_weights
        weights = mdp.reward_weights * (1 - jax.nn.one_hot(income.argmax(axis=1), mdp.dim))
        rewards = jnp.einsum("sad,hd->hsa", mdp.features, weights)
        seen = lj.play(mdp.with_rewards(rewards), plan, playing)
        learnt = agent.update(mdp.task, learnt, (seen, rewards), plan)  # revealed only now
        return (learnt, offered + rewards, earned + (visits * rewards).sum()), {}

    def report(self, agent: lj.Algorithm, state: tuple) -> dict:
        _, offered, earned = state  # the best fixed policy is the best for the summed rewards
        return {"regret": lj.optimal_value(self.mdp.with_rewards(offered)) - earned}


class PolicyOptimisation(lj.Algorithm):
    step_size: float = 0.03
    bonus_scale: float = 0.1

    def init(self, task: lj.Task, *, episodes: int) -> tuple:
        data = lj.Regression.empty(task, 0.01, episodes=episodes)
        return data, jnp.zeros((task.horizon, task.states, task.actions))

    def plan(self, task: lj.Task, state: tuple, key: jax.Array) -> lj.Plan:
        return lj.Plan.from_probabilities(jax.nn.softmax(self.step_size * state[1]))

    def update(self, task: lj.Task, state: tuple, feedback: tuple, plan: lj.Plan) -> tuple:
        (data, summed_q), (seen, rewards), policy = state, feedback, plan.probabilities

        def fit(h: jax.Array, next_values: jax.Array) -> jax.Array:
            return data.fit(h, next_values, rewards=False)  # only the transitions are unknown

        def q(h: jax.Array, weights: jax.Array, phi: Any) -> jax.Array:
            later = phi.predict(weights) + self.bonus_scale * phi.width()
            return rewards[h] + later.clip(0, task.horizon - h - 1)

        evaluated = lj.backward_pass(task, data, fit, q, policy=lambda h, q: policy[h])
        return data.add(task, seen), summed_q + evaluated.q_values


if __name__ == "__main__":
    problem, grid = Adversarial(lj.envs.random_linear()), {"step_size": [0, 0.003, 0.03, 1000]}
    result = lj.sweep(problem, PolicyOptimisation(), episodes=20_000, seeds=8, grid=grid)
    result["regret"].attrs["long_name"] = "regret against the best fixed policy"
    lj.plot_regret(result, log=True).savefig("adversarial.png")
