"""LSVI-UCB and the episodic loop as a user would write them, from public names alone."""

import jax
import jax.numpy as jnp

import lsvi_jax as lj


class OutsideUCB(lj.Algorithm):
    bonus_scale: float = 0.3
    ridge: float = 1e-4

    def init(self, task, *, episodes):
        return lj.Regression.empty(task, self.ridge, episodes=episodes)

    def plan(self, task, data, key):
        def q(h, weights, phi):
            return jnp.minimum(task.horizon, phi.predict(weights) + self.bonus_scale * phi.width())

        return lj.backward_pass(task, data, data.fit, q)

    def update(self, task, data, trajectory, plan):
        return data.add(task, trajectory)


class Episodic(lj.Interaction):
    mdp: lj.LinearMDP

    def init(self, agent, key, *, episodes):
        return agent.init(self.mdp.task, episodes=episodes)

    def step(self, agent, state, key):
        task, (planning, playing) = self.mdp.task, jax.random.split(key)
        plan = agent.plan(task, state, planning)
        seen = lj.play(self.mdp, plan, playing)
        regret = lj.optimal_value(self.mdp) - lj.policy_value(self.mdp, plan)
        return agent.update(task, state, seen, plan), {"regret": regret}
