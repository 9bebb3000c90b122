"""Simulators with continuous states: a linear MDP on the unit square, and the mountain car."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from lsvi_jax.checks import seeded, whole_number
from lsvi_jax.envs.lookup import take
from lsvi_jax.features import radial_basis
from lsvi_jax.models.prepare import named_by_call
from lsvi_jax.models.sample import require_actions
from lsvi_jax.models.simulator import Simulator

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


LEFT, RIGHT, GOAL, MAX_SPEED = -1.2, 0.6, 0.5, 0.07
FORCE, GRAVITY = 0.001, 0.0025


def _drive(state: Float[Array, " 2"], action: Array) -> tuple[Float[Array, " 2"], Array]:
    """Return the next (position, velocity), and whether it is at the goal."""
    position, velocity = state
    velocity += FORCE * jnp.asarray(action - 1, state.dtype) - GRAVITY * jnp.cos(3 * position)
    velocity = jnp.clip(velocity, -MAX_SPEED, MAX_SPEED)
    position = jnp.clip(position + velocity, LEFT, RIGHT)
    velocity = jnp.where((position == LEFT) & (velocity < 0), 0, velocity)
    return jnp.stack([position, velocity]), (position >= GOAL) & (velocity >= 0)


@named_by_call
def mountain_car(
    horizon: int = 20, repeat: int = 10, *, features: Callable[[Array, Array], Any] | None = None
) -> Simulator:
    """Gymnasium's MountainCar-v0: swing a weak car out of a valley, at a cost of 1 a step.

    The state is (position, velocity), and the actions push left, not at all, and right. V* is not
    known, so results hold rewards and no regret.

    Args:
        horizon: the most decisions in an episode.
        repeat: Gymnasium's steps for which each action is held; their rewards add up. The
            defaults make its limit of 200 steps, and so does `mountain_car(200, 1)`.
        features: `features(state, h) -> [3,d]`; by default Gaussian bumps on a 5×5 grid.
    """
    repeat = whole_number("repeat", repeat, high=10**4)
    if features is None:
        features = radial_basis([LEFT, -MAX_SPEED], [RIGHT, MAX_SPEED], 3, centres=5)
    require_actions(features, jax.ShapeDtypeStruct((2,), jnp.float32), 3)

    def reset(key: PRNGKeyArray) -> Array:
        return (
            jnp.zeros(2, jnp.float32)
            .at[0]
            .set(jax.random.uniform(key, (), jnp.float32, -0.6, -0.4))
        )

    def step(key: PRNGKeyArray, state: Array, action: Array, h: Array) -> Any:
        def once(_: Array, carry: Any) -> Any:
            state, reward, over = carry
            moved, arrived = _drive(state, action)
            return (
                jnp.where(over, state, moved),
                jnp.where(over, reward, reward - 1),
                over | arrived,
            )

        return lax.fori_loop(0, repeat, once, (state, jnp.float32(0), jnp.asarray(False)))

    car = Simulator(reset, step, features, horizon=horizon, observe=lambda state, h: state)
    vars(car)["_normalised"] = True  # the unit is the cost of one of Gymnasium's steps
    return car
