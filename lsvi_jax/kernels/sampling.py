"""Random draws. None lands on an outcome of probability zero."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.products import project, total
from lsvi_jax.primitives.replaceable import replaceable


def open_uniforms(key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    """Return two vectors of float64 draws strictly inside (0, 1), from 32 random bits each."""
    high, low = random_words(key, count)
    return unit_interval(high), unit_interval(low)


@replaceable
def random_words(key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    """Return two vectors of 32 random bits each."""
    # The halves of random.bits(key, dtype=uint64), which a caller without float64 cannot compile.
    words = jax.random.key_data(jax.random.split(key, count))
    return words[:, 0], words[:, 1]


@replaceable
def normals(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    return jax.random.normal(key, shape, jnp.float32)


def unit_interval(bits: Array) -> Array:
    return (bits.astype(jnp.float64) + 0.5) * 2.0**-32


@replaceable
def draw(cdfs: Float[Array, "... outcomes"], u: Array, *index: Array) -> Int[Array, ""]:
    """Return an outcome from the cumulative weights cdfs[index], which need not end at one."""
    cdf = take(cdfs, *index)
    return count_up_to(cdf[:-1], u * cdf[-1])


def search_tree(cdfs: Array) -> list[Array]:
    """Arrange cumulative factors [...,steps,dim,outcomes] for `draw_mixed`.

    Each level is [steps, nodes, dim, children], and holds every child's last outcome.
    """
    size = cdfs.shape[-1]
    depth = max(1, -(-(size - 1).bit_length() // 4))
    fan, levels = 8 if size <= 8**depth else 16, []
    for span in (fan**power for power in reversed(range(depth))):
        nodes = -(-size // (span * fan))
        ends = np.minimum(np.arange(1, nodes * fan + 1) * span, size) - 1
        level = cdfs.take(ends, axis=-1, mode="clip")
        levels.append(level.reshape(*cdfs.shape[:-1], nodes, fan).swapaxes(-3, -2))
    return levels


def draw_mixed(tree: list[Array], h: Array, weights: Array, u: Array) -> Int[Array, ""]:
    """Return an outcome of Σ_i weights[i]·factor[h, i], comparing a whole vector at each level."""
    node, target = jnp.int32(0), None
    for level in tree:
        cdf = project(weights, level, h, node)
        target = u * cdf[-1] if target is None else target
        node = node * len(cdf) + count_up_to(cdf[:-1], target)
    return node


def count_up_to(values: Array, limit: Array) -> Int[Array, ""]:
    return total((values <= limit).astype(jnp.int32))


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
