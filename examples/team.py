"""Several copies of any agent play side by side, and share their episodes every n rounds."""

from typing import Any

import jax
import jax.numpy as jnp

import lsvi_jax as lj


class Team(lj.Interaction):
    mdp: lj.LinearMDP
    share_every: int = 10
    members: int = lj.static(default=8)  # static, because it is the size of an array

    def init(self, agent: lj.Algorithm, key: jax.Array, *, episodes: int) -> tuple:
        pooled = agent.init(self.mdp.task, episodes=self.members * episodes)
        return jax.tree.map(lambda x: jnp.stack([x] * self.members), pooled), pooled, 0

    def step(self, agent: lj.Algorithm, state: tuple, key: jax.Array) -> tuple:
        (own, pooled, rounds), task = state, self.mdp.task

        def take_turn(pooled: Any, member: tuple) -> tuple:
            learnt, (planning, playing) = member[0], jax.random.split(member[1])
            plan = agent.plan(task, learnt, planning)
            seen = lj.play(self.mdp, plan, playing)
            regret = lj.optimal_value(self.mdp) - lj.policy_value(self.mdp, plan)
            learnt, pooled = (agent.update(task, x, seen, plan) for x in (learnt, pooled))
            return pooled, (learnt, regret)

        # `pooled` learns from every episode, but no member reads it until they share.
        keys = jax.random.split(key, self.members)
        pooled, (own, regrets) = jax.lax.scan(take_turn, pooled, (own, keys))
        share = (rounds + 1) % self.share_every == 0
        own = jax.tree.map(lambda new, old: jnp.where(share, new, old), pooled, own)
        return (own, pooled, rounds + 1), {"regret_per_member": regrets.mean()}


if __name__ == "__main__":
    team, agent = Team(lj.envs.random_linear(reward_noise="bernoulli")), lj.LSVIUCB(1.0, ridge=0.1)
    grid = {"share_every": [1, 50, 250, 1000]}  # 1000 is too late to help
    lj.plot_regret(lj.sweep(team, agent, episodes=1000, seeds=16, grid=grid)).savefig("team.png")
