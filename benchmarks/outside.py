"""LSVI-UCB as a user would write it, from public names alone."""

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
