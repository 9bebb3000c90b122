"""The regret of a soft LSVI-UCB whose features come from images, for JAX to differentiate as it is.

It is in float32 and keeps all that the backward pass needs, which both favour it.
"""

import jax
import jax.numpy as jnp
from jax import lax

S, A, D, H, EPISODES, SIDE = 30, 4, 6, 5, 60, 12
BONUS, RIDGE, TEMPERATURE, BATCH = 0.3, 0.1, 0.1, 8
MIXING = 4 * jax.random.normal(jax.random.key(1), (A, D, 2))


def instance(key):
    """A state is a bright spot, whose place sets its true features, beside a dim one and noise."""
    where, decoy, noise, moves, pays = jax.random.split(key, 5)
    place = jax.random.uniform(where, (S, 2), minval=-1)
    true = jax.nn.softmax(jnp.einsum("adi,si->sad", MIXING, place))
    grid = jnp.stack(jnp.meshgrid(*2 * [jnp.linspace(-1, 1, SIDE)]), -1).reshape(-1, 2)

    def spot(at):
        return jnp.exp(-jnp.sum((grid - at[:, None]) ** 2, -1) / 0.1)

    images = spot(place) + 0.4 * spot(jax.random.uniform(decoy, (S, 2), minval=-1))
    images += 0.1 * jax.random.normal(noise, images.shape)
    transitions = true @ jax.nn.softmax(2.5 * jax.random.normal(moves, (D, S)))
    return images, true, transitions, true @ jax.random.uniform(pays, (D,))


def start(key):
    first, second = jax.random.split(key)
    return jax.random.normal(first, (SIDE**2, 64)) / SIDE, jax.random.normal(
        second, (64, A * D)
    ) / 8


def features(parameters, images):
    out = jax.nn.gelu(images @ parameters[0]) @ parameters[1]
    out = out.reshape(S, A, D)
    return out / jnp.linalg.norm(out, axis=-1, keepdims=True)


def soft_regret(parameters, key):
    made, played = jax.random.split(key)
    images, _, transitions, rewards = instance(made)
    phi = features(parameters, images)

    def value(choose, policies):
        def back(v, policy):
            return choose(policy, rewards + transitions @ v), None

        return lax.scan(back, jnp.zeros(S), policies, length=H, reverse=True)[0].mean()

    best = value(lambda _, q: q.max(-1), None)

    def episode(data, key):
        def backup(v, step):
            gram, reward_sums, flows = step
            inverse = jnp.linalg.inv(gram)
            width = jnp.sqrt(jnp.einsum("sai,ij,saj->sa", phi, inverse, phi))
            q = jnp.minimum(H, phi @ (inverse @ (reward_sums + flows @ v)) + BONUS * width)
            policy = jax.nn.softmax(q / TEMPERATURE)
            return jnp.sum(policy * q, -1), policy

        def move(s, step):
            policy, (acts, lands) = step[0], jax.random.split(step[1])
            a = jax.random.categorical(acts, jnp.log(lax.stop_gradient(policy[s])))
            after = jax.random.categorical(lands, jnp.log(transitions[s, a]))
            return after, (s, a, after)

        _, policies = lax.scan(backup, jnp.zeros(S), data, reverse=True)
        keys = jax.random.split(key, H + 1)
        _, (s, a, after) = lax.scan(
            move, jax.random.randint(keys[H], (), 0, S), (policies, keys[:H])
        )
        x = phi[s, a]
        seen = (
            x[:, :, None] * x[:, None],
            x * rewards[s, a, None],
            x[:, :, None] * jax.nn.one_hot(after, S)[:, None],
        )
        return jax.tree.map(jnp.add, data, seen), best - value(
            lambda p, q: jnp.sum(p * q, -1), policies
        )

    empty = jnp.tile(RIDGE * jnp.eye(D), (H, 1, 1)), jnp.zeros((H, D)), jnp.zeros((H, D, S))
    return lax.scan(episode, empty, jax.random.split(played, EPISODES))[1].sum()
