"""Exact gamma and Dirichlet draws, a whole array at a time.

`jax.random.gamma` runs a loop of its own for each entry, which is slow on a CPU.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from lsvi_jax.kernels.sampling import random_words


def log_gamma(key: PRNGKeyArray, shape: Float[Array, "*entries"]) -> Float[Array, "*entries"]:
    """Return the logarithms of draws from Gamma(shape, 1), by Marsaglia and Tsang (2000).

    It draws for shape + 1 and multiplies by U^(1/shape), so a tiny shape does not underflow.
    """
    # Short last axes would leave the vector units idle. Below the floor, log(U)/shape overflows.
    flat = jnp.maximum(shape.ravel(), 1e-36)
    d = flat + 2 / 3

    def uniforms(key: PRNGKeyArray) -> list[Array]:
        # Hashing is much of the cost, and `uniform` would use only one of each hash's two words.
        return [
            ((word >> 9).astype(d.dtype) + 0.5) * 2.0**-23 for word in random_words(key, len(d))
        ]

    def propose(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        key, now = jax.random.split(carry[0])
        for_x, u = uniforms(now)
        x = 2**0.5 * lax.erf_inv(2 * for_x - 1)
        t = x * lax.rsqrt(9 * d)
        log_v = 3 * jnp.log1p(jnp.maximum(t, -1))
        # x²/2 + d·(1 − v + log v) for v = (1 + t)³, arranged so that a large d does not cancel.
        bound = x * x / 6 + d * (log_v - 3 * t - t**3)
        proposed = jnp.where(jnp.log(u) > bound, -jnp.inf, log_v)
        return key, jnp.where(carry[1] == -jnp.inf, proposed, carry[1])

    key, boost = jax.random.split(key)
    pending = key, jnp.full_like(d, -jnp.inf)
    _, log_v = lax.while_loop(lambda carry: (carry[1] == -jnp.inf).any(), propose, pending)
    return (jnp.log(d) + log_v + jnp.log(uniforms(boost)[0]) / flat).reshape(shape.shape)


def dirichlet(key: PRNGKeyArray, counts: Float[Array, "outcomes *rest"]) -> Array:
    """Return draws from Dirichlet distributions over the first axis."""
    return jax.nn.softmax(log_gamma(key, counts), axis=0)
