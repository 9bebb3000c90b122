"""Train a small network in the place of the bonus, by each of the two gradients of regret."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import lsvi_jax as lj

EPISODES, RUNS, RIDGE = 200, 64, 0.1  # RUNS are those behind one gradient
FIRST = np.vstack([np.random.default_rng(0).normal(size=(4, 8)), np.zeros(8)])  # a scale of 1


class Learnt(lj.Algorithm):
    """LSVI-UCB whose bonus scale is a network of the width, the step and the episode."""

    weights: jax.Array  # [5, hidden]: three inputs, the biases, and the output
    soft: bool = lj.static(default=False)

    def init(self, task: lj.Task, *, episodes: int) -> lj.Regression:
        return lj.Regression.empty(task, RIDGE)

    def plan(self, task: lj.Task, data: lj.Regression, key: jax.Array) -> lj.Plan:
        def q(h: jax.Array, fitted: jax.Array, phi: tuple) -> jax.Array:
            width, (a, b, c, bias, out) = phi.width(), self.weights.astype(jnp.float32)
            when = jnp.float32([h / task.horizon, data.episodes / EPISODES])
            hidden = jnp.tanh(a * width[..., None] + b * when[0] + c * when[1] + bias)
            scale = jnp.exp(jnp.sum(hidden * out, axis=-1))
            return jnp.minimum(task.horizon, phi.predict(fitted) + scale * width)

        policy = (lambda h, q: jax.nn.softmax(q / 0.03)) if self.soft else None
        return lj.backward_pass(task, data, data.fit, q, policy=policy)

    def update(self, task: lj.Task, data: lj.Regression, seen: tuple, _: lj.Plan) -> lj.Regression:
        return data.add(task, seen)


def family(seeds: range) -> lj.LinearMDP:
    models = (lj.envs.random_linear(8, 3, 4, 5, seed=x, reward_noise="bernoulli") for x in seeds)
    return jax.tree.map(lambda *rows: np.stack(rows), *models)


def at_one_key(weights: jax.Array, mdps: lj.LinearMDP, key: jax.Array) -> jax.Array:
    rows = jax.random.choice(key, len(mdps.initial), (RUNS,))
    picked, agent = jax.tree.map(lambda x: jnp.asarray(x)[rows], mdps), Learnt(weights, soft=True)
    play = jax.vmap(lambda mdp, key: lj.run(mdp, agent, key, episodes=EPISODES))
    return play(picked, jax.random.split(key, RUNS))["regret"][:, -1].mean()


def smoothed(weights: jax.Array, mdps: lj.LinearMDP, key: jax.Array) -> jax.Array:
    options = {"episodes": EPISODES, "runs": RUNS, "smoothing": 0.1, "additive": ["weights"]}
    return lj.expected_regret(mdps, Learnt(weights), key, **options)


def train(slope: Callable, mdps: lj.LinearMDP, steps: int) -> Learnt:
    weights, adam = FIRST, optax.adam(optax.cosine_decay_schedule(0.03, steps))
    state = adam.init(weights)
    for key in jax.random.split(jax.random.key(0), steps):
        change, state = adam.update(slope(weights, mdps, key), state)
        weights = optax.apply_updates(weights, change)
    return Learnt(weights)


def main(steps: int = 150, instances: int = 256) -> pd.DataFrame:
    known, new = family(range(instances)), family(range(1000, 1000 + instances))
    grid = {"bonus_scale": np.geomspace(0.1, 3, 10), "ridge": [0.001, 0.01, 0.1, 1]}
    tried = lj.sweep(known, lj.LSVIUCB(), episodes=EPISODES, seeds=1, grid=grid)
    ends = tried["regret"].isel(episode=-1).mean(["instance", "seed"]).to_series()
    agents = {
        "tuned LSVI-UCB": lj.LSVIUCB(*ends.idxmin()),
        "untrained": Learnt(FIRST),
        "trained by lj.run": train(jax.jit(jax.grad(at_one_key)), known, steps),
        "trained by expected_regret": train(jax.grad(smoothed), known, steps),
    }
    result = lj.sweep(new, agents, episodes=EPISODES, seeds=4)
    lj.plot_regret(result).savefig("learnt_bonus.png")
    return lj.summary(result).set_index("agent")[["final", "final_low", "final_high"]]


if __name__ == "__main__":
    print(main())
