"""The bundled tabular problems."""

import numpy as np

from lsvi_jax.checks import real_number, seeded, whole_number
from lsvi_jax.models.finite import LinearMDP, from_parts
from lsvi_jax.models.parts import Parts, checked_sizes, require_entries
from lsvi_jax.models.prepare import named_by_call
from lsvi_jax.models.reading import Noise
from lsvi_jax.primitives.precision import as_numpy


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
    n, intended = calm.horizon, as_numpy(calm.successors)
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
    checked_sizes(n, n, 2)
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


MOVES = (-1, 0), (0, 1), (1, 0), (0, -1)  # up, right, down, left


def draw_open_cells(size: int, walls: float, seed: int) -> np.ndarray:
    """Return [size,size]: the cells that can be walked to from the top left corner."""
    from scipy.ndimage import label

    rng = seeded(seed)
    free = rng.random((size, size)) >= walls
    down = rng.permutation(np.arange(2 * (size - 1)) % 2)
    free[0, 0] = free[down.cumsum(), (1 - down).cumsum()] = True
    regions = np.empty(free.shape, int)
    label(free, output=regions)
    return regions == regions[0, 0]


@named_by_call
def gridworld(
    size: int = 5,
    horizon: int | None = None,
    *,
    walls: float = 0.2,
    slip: float = 0.1,
    seed: int = 0,
    reward_noise: Noise = 0.0,
) -> LinearMDP:
    """A square maze: from the top left corner to the bottom right, which pays 1 at every step.

    The states are the open cells, row by row, and the actions are up, right, down and left. A move
    into a wall or off the edge is forbidden. The goal is never left.

    Args:
        size: the cells along a side.
        horizon: by default 3·size. The goal is 2·(size − 1) moves away.
        walls: the chance that a cell is a wall. One shortest path is always kept open.
        slip: the chance that a move is replaced by a random one of those allowed.
        seed: fixes the walls.
        reward_noise: the standard deviation of Gaussian noise on rewards, or "bernoulli".
    """
    size = whole_number("size", size, low=2)
    horizon, _, _ = checked_sizes(3 * size if horizon is None else horizon, size**2, len(MOVES))
    require_entries("size²", size**2, 2**22)
    walls, slip = real_number("walls", walls, 0, 1), real_number("slip", slip, 0, 1)
    cells = np.argwhere(draw_open_cells(size, walls, seed))
    states = np.arange(len(cells))
    state_at = np.full((size + 2, size + 2), -1)  # with a wall all round
    state_at[*(cells.T + 1)] = states
    neighbours = np.column_stack([state_at[*(cells + move + 1).T] for move in MOVES])
    allowed = neighbours >= 0
    neighbours = np.where(allowed, neighbours, states[:, None])
    neighbours[-1] = states[-1]
    # Slot b is the move in direction b.
    at_random = allowed / allowed.sum(axis=1, keepdims=True)
    chances = (1 - slip) * np.eye(len(MOVES)) + slip * at_random[:, None]
    successors = np.broadcast_to(neighbours[:, None], chances.shape)
    rewards = np.zeros((1, *allowed.shape))
    rewards[0, -1] = 1
    moves = {"successors": successors[None], "probabilities": chances[None]}
    parts = Parts(horizon, rewards, available=allowed[None], **moves)
    return from_parts(parts, reward_noise=reward_noise)
