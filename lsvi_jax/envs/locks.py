"""Combination locks whose state is hidden behind noisy images, or rotated noisy vectors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.checks import real_number, seeded, whole_number
from lsvi_jax.envs.lookup import take
from lsvi_jax.features import from_function, one_hot
from lsvi_jax.models.prepare import named_by_call
from lsvi_jax.models.sample import require_actions
from lsvi_jax.models.simulator import Simulator

SIDE, SQUARE = 32, 8
BAD = 2  # hidden states 0 and 1 are good
_HALF = SIDE // 2


class LockState(NamedTuple):
    hidden: Int[Array, ""]
    image: Float[Array, "32 32"]


def quadrant_attention(image: Float[Array, "32 32"]) -> Float[Array, " 4"]:
    """Return a softmax of the quadrants' brightness. It knows nothing of what they stand for."""
    halves = np.repeat(np.eye(2, dtype=np.float32), _HALF, axis=1)
    sums = jnp.einsum("ai,ij,bj->ab", halves, image, halves, precision="highest")
    return jax.nn.softmax(sums.ravel() / 4)


def draw_parameters(horizon: int, actions: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each hidden state's secret action [H,3] and its quadrant's corner [H+1,3,2]."""
    rng = seeded(seed)
    secrets = np.full((horizon, 3), -1, np.int32)
    secrets[:, :BAD] = rng.integers(actions, size=(horizon, 2))
    quadrants = rng.permuted(np.tile(np.arange(4), (horizon + 1, 1)), axis=1)[:, :3]
    return secrets, _HALF * np.stack(np.divmod(quadrants, 2), axis=-1).astype(np.int32)


@named_by_call
def image_lock(
    horizon: int = 10,
    actions: int = 10,
    *,
    seed: int = 0,
    noise: float = 0.5,
    features: Callable[[Array, Array], Any] | None = None,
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
    secrets, corners = draw_parameters(horizon, actions, seed)
    see = from_function(quadrant_attention, actions) if features is None else features
    require_actions(see, jax.ShapeDtypeStruct((SIDE, SIDE), jnp.float32), actions)

    def arrive(key: PRNGKeyArray, on_track: Any, h: Any) -> LockState:
        # One draw serves the whole step: a byte for each pixel, then a word for each choice.
        words = jax.random.bits(key, (SIDE**2 // 4 + 16,), jnp.uint32)
        choices = (words[:3] % np.array([2, *[_HALF - SQUARE + 1] * 2], np.uint32)).astype(
            jnp.int32
        )
        hidden = jnp.where(on_track, choices[0], BAD)
        corner = take(jnp.asarray(corners), h, hidden) + choices[1:]
        offsets = np.arange(SIDE, dtype=np.int32)[None] - corner[:, None]
        # Without the barrier, the square's place is looked up again for each pixel.
        rows, columns = jax.lax.optimization_barrier((offsets >= 0) & (offsets < SQUARE))
        levels = (words[None, 16:] >> np.array([[0], [8], [16], [24]], np.uint32)) & 255
        speckle = (levels.astype(jnp.float32).reshape(SIDE, SIDE) - 127.5) * (noise / 128)
        return LockState(hidden, (rows[:, None] & columns[None]).astype(jnp.float32) + speckle)

    def step(key: PRNGKeyArray, state: LockState, action: Array, h: Array) -> Any:
        on_track = action == take(jnp.asarray(secrets), h, state.hidden)
        return arrive(key, on_track, h + 1), on_track & (h == horizon - 1), False

    return Simulator(
        lambda key: arrive(key, True, 0),
        step,
        lambda state, h: see(state.image, h),
        horizon=horizon,
        optimal_value=1.0 if noise <= 0.5 else None,
        observe=lambda state, h: state.image,
    )


DEAD = 2  # hidden states 0 and 1 are alive
_DECOY = 0.1


class RotatedState(NamedTuple):
    hidden: Int[Array, ""]
    observation: Float[Array, " size"]


def _hadamard(least: int) -> np.ndarray:
    """Return Sylvester's ±1 matrix of the first size, a power of two, that reaches `least`."""
    return functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (least - 1).bit_length())


@named_by_call
def rotated_lock(
    horizon: int = 6,
    actions: int = 10,
    *,
    seed: int = 0,
    noise: float = 0.1,
    features: Callable[[Array, Array], Any] | None = None,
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
    horizon = whole_number("horizon", horizon, high=1000)
    actions, noise = whole_number("actions", actions, 2, 1024), real_number("noise", noise, low=0)
    secrets = np.full((horizon, 3), -1, np.int32)
    secrets[:, :DEAD] = seeded(seed).integers(actions, size=(horizon, 2))
    # Row i is what code i adds to an observation. The last is for the state after the last step.
    rotation = _hadamard(horizon + 4)[: horizon + 4].astype(np.float32)
    if features is not None:
        require_actions(features, jax.ShapeDtypeStruct(rotation.shape[1:], jnp.float32), actions)
    true, codes = one_hot(3, actions), np.arange(horizon + 4, dtype=np.int32)

    def arrive(key: PRNGKeyArray, alive: Any, h: Any) -> tuple[RotatedState, Array]:
        # One draw serves the whole step: the noise, and two coins from signs.
        draws = jax.random.normal(key, (horizon + 5,), jnp.float32)
        hidden = jnp.where(alive, (draws[-1] > 0).astype(jnp.int32), DEAD)
        signal = ((codes == hidden) | (codes == 3 + h)).astype(jnp.float32)
        noisy = signal + jnp.where(codes < horizon + 3, noise * draws[:-1], 0)
        return RotatedState(hidden, jnp.matmul(noisy, rotation, precision="highest")), draws[-2] > 0

    def step(key: PRNGKeyArray, state: RotatedState, action: Array, h: Array) -> Any:
        right = action == take(jnp.asarray(secrets), h, state.hidden)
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
