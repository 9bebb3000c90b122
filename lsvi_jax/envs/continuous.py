"""A linear MDP whose states fill the unit square."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.checks import seeded, whole_number
from lsvi_jax.envs.lookup import take
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.source import named_by_call

CELLS = 4  # along each side; every Ψ_h,i has a constant density on each cell
_NODES = 64  # along each side of a cell, for the integrals in V*
_MAX_FEATURES = 512


def draw_parameters(horizon: int, actions: int, dim: int, seed: int) -> tuple[np.ndarray, ...]:
    """Return the logits' slopes [2,A,d] and offsets [A,d], Ψ [H,d,cells] and θ [H,d]."""
    rng = seeded(seed)
    slopes, offsets = 5 * rng.normal(size=(2, actions, dim)), rng.normal(size=(actions, dim))
    factors = rng.dirichlet(np.full(CELLS**2, 0.1), (horizon, dim))
    drawn = slopes, offsets, factors, rng.random((horizon, dim))
    return tuple(array.astype(np.float32) for array in drawn)


def _optimal_value(slopes: Any, offsets: Any, factors: Any, weights: Any) -> float:
    """Return V* by backward induction: Q*_h is linear in φ, and only its cell means are needed."""
    line = (np.arange(CELLS * _NODES) + 0.5) / (CELLS * _NODES) - 0.5
    points = np.stack(np.meshgrid(line, line, indexing="ij"), axis=-1).reshape(-1, 2)
    phi = np.tensordot(points, slopes, 1) + offsets
    np.exp(phi, out=phi)
    phi /= phi.sum(axis=-1, keepdims=True)
    means = np.zeros(CELLS**2)
    for factor, theta in zip(factors[::-1], weights[::-1], strict=True):
        values = np.tensordot(phi, theta + factor @ means, 1).max(axis=1)
        means = values.reshape(CELLS, _NODES, CELLS, _NODES).mean(axis=(1, 3)).ravel()
    return float(means.mean())


@named_by_call
def continuous_linear(
    actions: int = 4, dim: int = 8, horizon: int = 10, *, seed: int = 0
) -> Simulator:
    """A random linear MDP on the unit square, one for each seed. The start is uniform.

    φ(s,a) is a softmax of linear functions of s, and the next state is drawn from the mixture
    Σ_i φ_i(s,a)·Ψ_h,i of densities. V* comes from the midpoint rule on 256×256 points.

    Args:
        actions, dim, horizon: the numbers of actions, features and steps.
        seed: picks the instance.
    """
    actions, dim = whole_number("actions", actions), whole_number("dim", dim)
    horizon = whole_number("horizon", horizon, high=1000)
    if actions * dim > _MAX_FEATURES:
        raise ValueError(f"actions × dim must be at most {_MAX_FEATURES}, not {actions * dim:,}")
    slopes, offsets, factors, weights = draw_parameters(horizon, actions, dim, seed)
    cdfs = factors.cumsum(axis=-1)

    def features(state: Array, h: Any = None) -> Array:
        return jax.nn.softmax((state[0] - 0.5) * slopes[0] + (state[1] - 0.5) * slopes[1] + offsets)

    def step(key: PRNGKeyArray, state: Array, action: Array, h: Array) -> Any:
        phi, u = take(features(state), action), jax.random.uniform(key, (3,), jnp.float32)
        cdf = jnp.matmul(phi, take(jnp.asarray(cdfs), h), precision="highest")
        cell = jnp.sum(cdf[:-1] <= u[0] * cdf[-1], dtype=jnp.int32)
        corner = jnp.stack([cell // CELLS, cell % CELLS]).astype(jnp.float32)
        reward = jnp.matmul(take(jnp.asarray(weights), h), phi, precision="highest")
        return (corner + u[1:]) / CELLS, reward, False

    return Simulator(
        lambda key: jax.random.uniform(key, (2,), jnp.float32),
        step,
        features,
        horizon=horizon,
        optimal_value=_optimal_value(slopes, offsets, factors, weights),
    )
