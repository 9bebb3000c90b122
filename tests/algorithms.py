"""Algorithms written as a user would, from public names alone."""

import jax
import jax.numpy as jnp

import lsvi_jax as lj


class PlainUCB(lj.Algorithm):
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


class Softmax(lj.Algorithm):
    """Uses no building block, and what a native loop cannot hold: scatters, sorts and solves."""

    temperature: float = 0.5
    offsets: tuple = (0.0, 0.0, 0.0)
    top: int = lj.static(default=2)

    def init(self, task, *, episodes):
        shape = task.horizon, task.states, task.actions
        return {
            "sums": jnp.zeros(shape),
            "rewards": jnp.zeros(episodes),
            "k": 0,
            "key": jax.random.key(1),
        }

    def plan(self, task, state, key):
        phi = task.features_at(0).reshape(-1, task.dim)
        hat = phi @ jnp.linalg.solve(phi.T @ phi + jnp.eye(task.dim), phi.T)
        scores = (state["sums"].reshape(task.horizon, -1) @ hat).reshape(state["sums"].shape)
        scores = jnp.tanh(scores) + self.offsets + jax.random.normal(state["key"], scores.shape)
        kept = scores >= jnp.sort(scores)[..., -self.top, None]
        return lj.Plan.from_probabilities(kept * jnp.exp(scores / self.temperature), extra=key)

    def update(self, task, state, trajectory, plan):
        where = jnp.arange(task.horizon), trajectory.states, trajectory.actions
        return {
            "sums": state["sums"].at[where].add(trajectory.rewards),
            "rewards": state["rewards"].at[state["k"]].set(trajectory.rewards.sum()),
            "k": state["k"] + 1,
            "key": plan.extra,
        }
