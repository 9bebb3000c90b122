"""The combination lock of BRIEE (Zhang et al., 2022), seen through noise and a rotation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.checks import real_number, seeded, whole_number
from lsvi_jax.envs.lookup import take
from lsvi_jax.features import one_hot
from lsvi_jax.models.conformance import require_actions
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.source import named_by_call

DEAD = 2  # hidden states 0 and 1 are alive
_DECOY = 0.1


class LockState(NamedTuple):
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

    def arrive(key: PRNGKeyArray, alive: Any, h: Any) -> tuple[LockState, Array]:
        # One draw serves the whole step: the noise, and two coins from signs.
        draws = jax.random.normal(key, (horizon + 5,), jnp.float32)
        hidden = jnp.where(alive, (draws[-1] > 0).astype(jnp.int32), DEAD)
        signal = ((codes == hidden) | (codes == 3 + h)).astype(jnp.float32)
        noisy = signal + jnp.where(codes < horizon + 3, noise * draws[:-1], 0)
        return LockState(hidden, jnp.matmul(noisy, rotation, precision="highest")), draws[-2] > 0

    def step(key: PRNGKeyArray, state: LockState, action: Array, h: Array) -> Any:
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
