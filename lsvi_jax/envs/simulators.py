"""The bundled simulators: a linear MDP on the unit square, the mountain car, and two locks.

Stored sweeps know each by the numbers in its traced code, so those must not change.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from lsvi_jax.checks import real_number, seeded, whole_number
from lsvi_jax.features import from_function, one_hot, radial_basis
from lsvi_jax.models.prepare import named_by_call
from lsvi_jax.models.sample import require_actions
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.stepping import Move, OfState

CELLS = 4  # along each side of the square; every Ψ_h,i has a constant density on each cell
_NODES = 64  # along each side of a cell, for the integrals in V*
_MAX_FEATURES = 512
LEFT, RIGHT, GOAL, MAX_SPEED, FORCE, GRAVITY = -1.2, 0.6, 0.5, 0.07, 0.001, 0.0025  # of the car
DEAD = 2  # in a lock, the hidden states 0 and 1 are alive
SIDE, SQUARE, _HALF = 32, 8, 16  # in pixels: an image, its bright square and a quadrant
_DECOY = 0.1


def _take(table: ArrayLike, *index: ArrayLike) -> Array:
    """Return table[index]. Plain indexing would add numbers to the traced code."""
    found = jnp.asarray(table)
    for i in index:
        found = lax.dynamic_index_in_dim(found, i, keepdims=False, allow_negative_indices=False)
    return found


def draw_square(horizon: int, actions: int, dim: int, seed: int) -> tuple[np.ndarray, ...]:
    """Return the logits' slopes [2,A,d] and offsets [A,d], Ψ [H,d,cells] and θ [H,d]."""
    rng = seeded(seed)
    slopes, offsets = 5 * rng.normal(size=(2, actions, dim)), rng.normal(size=(actions, dim))
    factors = rng.dirichlet(np.full(CELLS**2, 0.1), (horizon, dim))
    drawn = slopes, offsets, factors, rng.random((horizon, dim))
    return tuple(array.astype(np.float32) for array in drawn)


def _optimal_value(
    slopes: np.ndarray, offsets: np.ndarray, factors: np.ndarray, weights: np.ndarray
) -> float:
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
    slopes, offsets, factors, weights = draw_square(horizon, actions, dim, seed)
    cdfs = factors.cumsum(axis=-1)

    def features(state: Array, h: Array | None = None) -> Array:
        return jax.nn.softmax((state[0] - 0.5) * slopes[0] + (state[1] - 0.5) * slopes[1] + offsets)

    def step(key: PRNGKeyArray, state: Array, action: Array, h: Array) -> Move:
        phi, u = _take(features(state), action), jax.random.uniform(key, (3,), jnp.float32)
        cdf = jnp.matmul(phi, _take(cdfs, h), precision="highest")
        cell = jnp.sum(cdf[:-1] <= u[0] * cdf[-1], dtype=jnp.int32)
        corner = jnp.stack([cell // CELLS, cell % CELLS]).astype(jnp.float32)
        reward = jnp.matmul(_take(weights, h), phi, precision="highest")
        return (corner + u[1:]) / CELLS, reward, False

    return Simulator(
        lambda key: jax.random.uniform(key, (2,), jnp.float32),
        step,
        features,
        horizon=horizon,
        optimal_value=_optimal_value(slopes, offsets, factors, weights),
    )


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
    horizon: int = 20, repeat: int = 10, *, features: OfState | None = None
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
        position = jax.random.uniform(key, (), jnp.float32, -0.6, -0.4)
        return jnp.zeros(2, jnp.float32).at[0].set(position)

    def step(key: PRNGKeyArray, state: Array, action: Array, h: Array) -> Move:
        def once(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            state, reward, over = carry
            moved, arrived = _drive(state, action)
            reward = jnp.where(over, reward, reward - 1)
            return jnp.where(over, state, moved), reward, over | arrived

        return lax.fori_loop(0, repeat, once, (state, jnp.float32(0), jnp.asarray(False)))

    car = Simulator(reset, step, features, horizon=horizon, observe=lambda state, h: state)
    vars(car)["_normalised"] = True  # the unit is the cost of one of Gymnasium's steps
    return car


class LockState(NamedTuple):
    hidden: Int[Array, ""]
    image: Float[Array, "32 32"]


def quadrant_attention(image: Float[Array, "32 32"]) -> Float[Array, " 4"]:
    """Return a softmax of the quadrants' brightness. It knows nothing of what they stand for."""
    halves = np.repeat(np.eye(2, dtype=np.float32), _HALF, axis=1)
    sums = jnp.einsum("ai,ij,bj->ab", halves, image, halves, precision="highest")
    return jax.nn.softmax(sums.ravel() / 4)


def draw_lock(horizon: int, actions: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each hidden state's secret action [H,3], and its quadrant's corner [H+1,3,2]."""
    rng = seeded(seed)
    secrets = np.full((horizon, 3), -1, np.int32)
    secrets[:, :DEAD] = rng.integers(actions, size=(horizon, 2))
    quadrants = rng.permuted(np.tile(np.arange(4), (horizon + 1, 1)), axis=1)[:, :3]
    return secrets, _HALF * np.stack(np.divmod(quadrants, 2), axis=-1).astype(np.int32)


@named_by_call
def image_lock(
    horizon: int = 10,
    actions: int = 10,
    *,
    seed: int = 0,
    noise: float = 0.5,
    features: OfState | None = None,
) -> Simulator:
    """A combination lock with two good hidden states and one bad, seen as 32×32 images.

    At each step each good state has one secret action, which leads to either good state. Any other
    leads to the bad state for good. The last secret action pays 1. An image shows a bright square
    somewhere in a quadrant; which quadrant stands for which state changes with the step.

    Args:
        horizon: the steps, and so the length of the lock.
        actions: the choices at each step.
        seed: fixes the secret actions and the quadrants.
        noise: each pixel gets uniform noise of up to this size; the square's brightness is 1. Up
            to 0.5 an image determines the state, so V* = 1. Beyond that V* is not given.
        features: `features(image, h) -> [A,d]`; by default a softmax over the quadrants.
    """
    horizon = whole_number("horizon", horizon, high=10**4)
    actions, noise = whole_number("actions", actions, 2, 1024), real_number("noise", noise, low=0)
    secrets, corners = draw_lock(horizon, actions, seed)
    see = from_function(quadrant_attention, actions) if features is None else features
    require_actions(see, jax.ShapeDtypeStruct((SIDE, SIDE), jnp.float32), actions)

    def arrive(key: PRNGKeyArray, on_track: ArrayLike, h: Array | int) -> LockState:
        # One draw serves the whole step: a byte for each pixel, then a word for each choice.
        words = jax.random.bits(key, (SIDE**2 // 4 + 16,), jnp.uint32)
        options = np.array([2, *[_HALF - SQUARE + 1] * 2], np.uint32)
        choices = (words[:3] % options).astype(jnp.int32)
        hidden = jnp.where(on_track, choices[0], DEAD)
        corner = _take(corners, h, hidden) + choices[1:]
        offsets = np.arange(SIDE, dtype=np.int32)[None] - corner[:, None]
        # Without the barrier, the square's place is looked up again for each pixel.
        rows, columns = lax.optimization_barrier((offsets >= 0) & (offsets < SQUARE))
        levels = (words[None, 16:] >> np.array([[0], [8], [16], [24]], np.uint32)) & 255
        speckle = (levels.astype(jnp.float32).reshape(SIDE, SIDE) - 127.5) * (noise / 128)
        return LockState(hidden, (rows[:, None] & columns[None]).astype(jnp.float32) + speckle)

    def step(key: PRNGKeyArray, state: LockState, action: Array, h: Array) -> Move:
        on_track = action == _take(secrets, h, state.hidden)
        return arrive(key, on_track, h + 1), on_track & (h == horizon - 1), False

    return Simulator(
        lambda key: arrive(key, True, 0),
        step,
        lambda state, h: see(state.image, h),
        horizon=horizon,
        optimal_value=1.0 if noise <= 0.5 else None,
        observe=lambda state, h: state.image,
    )


class RotatedState(NamedTuple):
    hidden: Int[Array, ""]
    observation: Float[Array, " size"]


@named_by_call
def rotated_lock(
    horizon: int = 6,
    actions: int = 10,
    *,
    seed: int = 0,
    noise: float = 0.1,
    features: OfState | None = None,
) -> Simulator:
    """A combination lock with two live hidden states and one dead, seen as noisy rotated vectors.

    At each step each live state has one secret action, which leads to either live state. The last
    one pays 1. Any other pays 0.1 half the time, and leads to the dead state for good. An
    observation is the one-hot codes of the hidden state and of the step, plus noise, times a
    Hadamard matrix. V* = 1 is the value for an agent that knows the hidden state.

    Args:
        horizon: the steps, and so the length of the lock.
        actions: the choices at each step.
        seed: fixes the secret actions.
        noise: the standard deviation of the Gaussian noise on each of the H + 3 codes.
        features: `features(observation, h) -> [A,d]`. The default is the true features, one-hot
            in the hidden state and the action, which give away what an observation hides.
    """
    from scipy.linalg import hadamard

    horizon = whole_number("horizon", horizon, high=1000)
    actions, noise = whole_number("actions", actions, 2, 1024), real_number("noise", noise, low=0)
    secrets, _ = draw_lock(horizon, actions, seed)
    # Row i is what code i adds to an observation. The last is for the state after the last step.
    rotation = hadamard(1 << (horizon + 3).bit_length())[: horizon + 4].astype(np.float32)
    if features is not None:
        require_actions(features, jax.ShapeDtypeStruct(rotation.shape[1:], jnp.float32), actions)
    true, codes = one_hot(3, actions), np.arange(horizon + 4, dtype=np.int32)

    def arrive(key: PRNGKeyArray, alive: ArrayLike, h: Array | int) -> tuple[RotatedState, Array]:
        # One draw serves the whole step: the noise, and two coins from signs.
        draws = jax.random.normal(key, (horizon + 5,), jnp.float32)
        hidden = jnp.where(alive, (draws[-1] > 0).astype(jnp.int32), DEAD)
        signal = ((codes == hidden) | (codes == 3 + h)).astype(jnp.float32)
        noisy = signal + jnp.where(codes < horizon + 3, noise * draws[:-1], 0)
        return RotatedState(hidden, jnp.matmul(noisy, rotation, precision="highest")), draws[-2] > 0

    def step(key: PRNGKeyArray, state: RotatedState, action: Array, h: Array) -> Move:
        right = action == _take(secrets, h, state.hidden)
        reached, lucky = arrive(key, right, h + 1)
        decoy = _DECOY * (lucky & (state.hidden != DEAD))
        return reached, jnp.where(right, h == horizon - 1, decoy), False

    return Simulator(
        lambda key: arrive(key, True, 0)[0],
        step,
        lambda state, h: true(state.hidden) if features is None else features(state.observation, h),
        horizon=horizon,
        optimal_value=1.0,
        observe=lambda state, h: state.observation,
    )
