"""LSVI-UCB after a log of 500 episodes, against the same agent with none."""

import jax
import numpy as np

import lsvi_jax as lj


def logs_of(mdp: lj.LinearMDP, policy: np.ndarray, seeds: int, episodes: int) -> lj.Trajectory:
    """Return a log for each seed, [seeds, episodes, H], so that the band covers a log's luck."""
    play = jax.vmap(jax.vmap(lambda key: lj.play(mdp, policy, key)))
    return jax.jit(play)(jax.random.split(jax.random.key(2**31), (seeds, episodes)))


def starts(mdp: lj.LinearMDP, *, seeds: int, logged: int) -> dict:
    uniform = np.full((mdp.states, mdp.actions), 1 / mdp.actions)
    expert = np.eye(mdp.actions)[mdp.optimal_q.argmax(axis=-1)]
    found = {"cold start": mdp}
    for name, policy in {"log of an expert": expert, "log of random actions": uniform}.items():
        found[name] = lj.interactions.WarmStart(mdp, logs_of(mdp, policy, seeds, logged))
    return found


if __name__ == "__main__":
    mdp, agent = lj.envs.random_linear(reward_noise="bernoulli"), lj.LSVIUCB(1.0, ridge=0.1)
    results = {
        name: lj.sweep(env, agent, episodes=2000, seeds=64)
        for name, env in starts(mdp, seeds=64, logged=500).items()
    }
    lj.plot_regret(results).savefig("warm_start.png")
