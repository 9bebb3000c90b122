"""Learn to decode a hidden state from observations, by predicting what comes next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.primitives.products import dot

_RIDGE = 0.01  # of the prediction
_FIRST_LOGITS = 0.3  # their standard deviation before training


class Samples(NamedTuple):
    """The latest transitions of one step, for each action. Slots not yet filled hold zeros."""

    observations: Float[Array, "actions slots size"]
    rewards: Float[Array, "actions slots"]
    next_observations: Float[Array, "actions slots size"]
    counts: Int[Array, " actions"]  # of all that were ever stored

    @property
    def filled(self) -> Float[Array, "actions slots"]:
        """1 where a slot holds a transition, else 0."""
        return (jnp.arange(self.rewards.shape[1]) < self.counts[:, None]).astype(jnp.float32)

    def standardised(self, x: Float[Array, "actions slots size"]) -> tuple[Array, Array, Array]:
        """Return (x − centre)/scale, with mean 0 and mean square length 1; centre; and scale."""
        filled = self.filled[..., None]
        count = jnp.maximum(filled.sum(), 1)
        centre = (x * filled).sum(axis=(0, 1)) / count
        x = (x - centre) * filled
        scale = jnp.sqrt(jnp.sum(x**2) / count)
        scale = jnp.where(scale > 0, scale, 1)
        return x / scale, centre, scale


class Decoder(NamedTuple):
    """z = softmax(weights·x + biases): the chance of each hidden state."""

    weights: Float[Array, "latents size"]
    biases: Float[Array, " latents"]

    def __call__(self, x: Float[Array, "size points"]) -> Float[Array, "latents points"]:
        # Points go last, so that the softmax works on long rows.
        return jax.nn.softmax(dot(self.weights, x) + self.biases[:, None], axis=0)


def prediction_loss(z: Float[Array, "actions latents slots"], targets: Array) -> Float[Array, ""]:
    """Return Σ_a min_W ‖z_aᵀW − y_a‖² + ridge·‖W‖², less the constant ‖y‖²."""
    gram = dot(z, z.mT) + _RIDGE * jnp.eye(z.shape[1], dtype=z.dtype)
    sums = dot(z, targets)
    # W is a minimum, so the gradient is exact without going through it.
    w = lax.stop_gradient(dot(jnp.linalg.inv(lax.stop_gradient(gram)), sums))
    return jnp.sum(gram * dot(w, w.mT)) - 2 * jnp.sum(w * sums)


def trained(old: Decoder, samples: Samples, key: PRNGKeyArray, steps: int, rate: Array) -> Decoder:
    """Train a decoder from a random start with Adam. Return it if it predicts better than `old`."""
    import optax  # slow to import, and few programs need it

    filled, size = samples.filled, old.weights.shape[1]
    inputs, centre, scale = samples.standardised(samples.observations)
    outcomes = samples.next_observations, samples.rewards[..., None]
    targets = jnp.concatenate([samples.standardised(outcomes[0])[0], outcomes[1]], axis=-1)

    def loss(decoder: Any, x: Float[Array, "size points"]) -> Array:
        z = decoder(x).reshape(-1, *filled.shape) * filled
        return prediction_loss(z.swapaxes(0, 1), targets)

    # Adam moves every weight by about its rate, and so a logit by √size times that.
    adam, columns = optax.adam(rate.astype(jnp.float32) * size**-0.5), inputs.reshape(-1, size).T

    def descend(_: Array, carry: Any) -> Any:
        change, moments = adam.update(jax.grad(loss)(carry[0], columns), carry[1])
        return optax.apply_updates(carry[0], change), moments

    drawn = _FIRST_LOGITS * jax.random.normal(key, old.weights.shape, jnp.float32)
    first = Decoder(drawn, jnp.zeros_like(old.biases))
    weights, biases = lax.fori_loop(0, steps, descend, (first, adam.init(first)))[0]
    new = Decoder(weights / scale, biases - dot(weights, centre) / scale)

    raw = samples.observations.reshape(-1, size).T
    worse = loss(new, raw) > loss(old, raw)  # a NaN is kept, and fails the run
    return jax.tree.map(lambda x, y: jnp.where(worse, x, y), old, new)
