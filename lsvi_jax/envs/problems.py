"""The bundled finite problems."""

import numpy as np

from lsvi_jax.checks import seeded, whole_number
from lsvi_jax.models.finite import LinearMDP, from_parts
from lsvi_jax.models.parts import Parts, checked_sizes, require_size
from lsvi_jax.models.reading import Noise
from lsvi_jax.models.source import named_by_call


@named_by_call
def river_swim(states: int = 6, horizon: int = 20, *, reward_noise: Noise = 0.0) -> LinearMDP:
    """RiverSwim: a small sure reward on the left, a large one upstream on the right.

    Args:
        states: the length of the river. An episode starts at its left end.
        horizon: the steps of an episode.
        reward_noise: the standard deviation of Gaussian noise on rewards, or "bernoulli".
    """
    horizon, states, _ = checked_sizes(horizon, whole_number("states", states, low=2), 2)
    left, right = 0, 1
    moves = np.arange(states)[:, None, None] + np.array([-1, 0, 1])
    successors = np.broadcast_to(np.clip(moves, 0, states - 1), (states, 2, 3))
    probabilities = np.zeros((states, 2, 3))
    probabilities[:, left] = 1, 0, 0
    probabilities[:, right] = 0.05, 0.6, 0.35
    probabilities[0, right] = 0, 0.4, 0.6
    probabilities[-1, right] = 0.4, 0.6, 0
    rewards = np.zeros((1, states, 2))
    rewards[0, 0, left], rewards[0, -1, right] = 0.005, 1
    parts = Parts(horizon, rewards, successors=successors[None], probabilities=probabilities[None])
    return from_parts(parts, reward_noise=reward_noise)


@named_by_call
def deep_sea(size: int | None = None, *, horizon: int | None = None, seed: int = 0) -> LinearMDP:
    """DeepSea from bsuite: only going right at every step pays, and each such move costs.

    Args:
        size: the rows and the columns, 10 by default. The row is the step and the column the state.
        horizon: another name for the size.
        seed: fixes which action means right in each cell.
    """
    return from_parts(_sea(size, horizon, seed))


@named_by_call
def stochastic_deep_sea(
    size: int | None = None, *, horizon: int | None = None, seed: int = 0, reward_noise: float = 0.0
) -> LinearMDP:
    """DeepSea with bsuite's wind: a move to the right stays in its column with chance 1/size.

    Transitions and mean rewards are bsuite's. Its unit noise on the rewards of the last row's two
    corners is left out.

    Args:
        size, horizon, seed: as in `deep_sea`.
        reward_noise: the standard deviation of Gaussian noise on every reward.
    """
    calm = _sea(size, horizon, seed)
    n, intended = calm.horizon, calm.successors
    blown = (calm.rewards != 0) / n  # a move to the right always costs
    stays = np.broadcast_to(np.arange(n)[:, None, None], intended.shape)
    windy = calm.replace(
        successors=np.concatenate([intended, stays], -1),
        probabilities=np.stack([1 - blown, blown], -1),
    )
    return from_parts(windy, reward_noise=reward_noise)


def _sea(size: int | None, horizon: int | None, seed: int) -> Parts:
    if size is not None and horizon is not None and size != horizon:
        raise ValueError(f"DeepSea's size is its horizon, but they are {size} and {horizon}")
    chosen = next(n for n in (size, horizon, 10) if n is not None)
    n = whole_number("size", chosen, low=2)
    require_size(n, n, 2)
    rng = seeded(seed)
    right = rng.integers(2, size=(n, n))
    while np.ptp(right.diagonal()) == 0:  # or one constant action would solve it
        right = rng.integers(2, size=(n, n))
    goes_right = right[:, :, None] == np.arange(2)
    column = np.arange(n)[:, None]
    successors = np.clip(column + np.where(goes_right, 1, -1), 0, n - 1)[..., None]
    rewards = goes_right * ((column == n - 1) - 0.01 / n)
    return Parts(n, rewards, successors=successors, probabilities=np.ones(successors.shape))


@named_by_call
def combination_lock(horizon: int = 10, actions: int = 4, *, seed: int = 0) -> LinearMDP:
    """A combination lock: one secret action at each step, and a reward of 1 for all of them.

    State 0 is on track. Any other action leads to state 1, from which there is no return.

    Args:
        horizon: the steps, and so the length of the secret.
        actions: the choices at each step.
        seed: fixes the secret actions.
    """
    horizon, _, actions = checked_sizes(horizon, 2, actions)
    secret = seeded(seed).integers(actions, size=horizon)
    successors = np.ones((horizon, 2, actions, 1), int)
    successors[np.arange(horizon), 0, secret] = 0
    rewards = np.zeros((horizon, 2, actions))
    rewards[-1, 0, secret[-1]] = 1
    certain = np.ones(successors.shape)
    return from_parts(Parts(horizon, rewards, successors=successors, probabilities=certain))
