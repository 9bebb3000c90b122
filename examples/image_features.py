"""Train a network to turn images into features, by the gradient of regret through whole runs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr

import lsvi_jax as lj

STATES, ACTIONS, DIM, SIDE, EPISODES = 30, 4, 6, 12, 60
SLANTS = np.random.default_rng(0).normal(0, 4, (2, ACTIONS * DIM))  # shared by the whole family
PIXELS = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j].reshape(2, -1).T


def instance(seed: int) -> tuple[lj.LinearMDP, np.ndarray]:
    """Return a model and each state's image. Of two spots, only the brighter one's place counts."""
    rng = np.random.default_rng(seed)
    places = rng.uniform(-1, 1, (2, STATES, 2))
    bright, dim = np.exp(-10 * ((places[:, :, None] - PIXELS) ** 2).sum(axis=-1))
    true = np.exp(places[0] @ SLANTS).reshape(STATES, ACTIONS, DIM)
    moves, start = rng.dirichlet(np.full(STATES, 0.1), DIM), np.full(STATES, 1 / STATES)
    true /= true.sum(axis=-1, keepdims=True)
    mdp = lj.LinearMDP(true, moves, rng.random(DIM), horizon=5, initial=start)
    return mdp, rng.normal(bright + 0.4 * dim, 0.1)


def network(weights: list, images: jax.Array) -> jax.Array:
    out = (jax.nn.gelu(images @ weights[0]) @ weights[1]).reshape(-1, ACTIONS, DIM)
    return out / jnp.linalg.norm(out, axis=-1, keepdims=True)


def regret(weights: list, mdp: lj.LinearMDP, images: jax.Array, key: jax.Array) -> jax.Array:
    seen = mdp.with_features(network(weights, images))
    agent = lj.LSVIUCB(0.1, 0.01, temperature=0.03)
    return lj.run(seen, agent, key, episodes=EPISODES)["regret"][-1]


def train(weights: list, steps: int, batch: int = 8) -> list:
    """Each step meets new instances, numbered from 1,000."""
    slope = jax.jit(jax.grad(lambda *x: jax.vmap(regret, (None, 0, 0, 0))(*x).mean()))
    rate = optax.cosine_decay_schedule(0.02, steps)
    adam = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))  # some slopes are huge
    state, update = adam.init(weights), jax.jit(adam.update)
    for step in range(steps):
        made = (instance(1000 + step * batch + i) for i in range(batch))
        mdps, images = jax.tree.map(lambda *rows: np.stack(rows), *made)
        keys = jax.random.split(jax.random.key(step), batch)
        change, state = update(slope(weights, mdps, images, keys), state)
        weights = optax.apply_updates(weights, change)
    return weights


def judge(weights: list | None, instances: int) -> xr.Dataset:
    """Play the greedy agent on new instances, at its best fields. None gives the true features."""
    made = map(instance, range(instances))
    mdps = [x.with_features(network(weights, seen) if weights else x.features) for x, seen in made]
    grid = {"bonus_scale": [0.01, 0.03, 0.1, 0.3, 1], "ridge": [0.0001, 0.001, 0.01, 0.1]}
    result = lj.sweep(mdps, lj.LSVIUCB(), episodes=EPISODES, seeds=2, grid=grid)
    ends = result["regret"].isel(episode=-1).mean(["instance", "seed"])
    bonus_scale, ridge = ends.to_series().idxmin()
    return result.sel(bonus_scale=bonus_scale, ridge=ridge, drop=True)


def main(steps: int = 400, instances: int = 128) -> dict[str, float]:
    rng = np.random.default_rng(0)
    first = [rng.normal(0, 1 / SIDE, (SIDE**2, 64)), rng.normal(0, 1 / 8, (64, ACTIONS * DIM))]
    networks = {"untrained": first, "true features": None, "learnt": train(first, steps)}
    results = {name: judge(weights, instances) for name, weights in networks.items()}
    lj.plot_regret(results).savefig("image_features.png")
    return {name: round(float(x["regret"][..., -1].mean()), 1) for name, x in results.items()}


if __name__ == "__main__":
    print(main())
