"""A gridworld with walls, into which no move is allowed."""

import numpy as np

from lsvi_jax.checks import real_number, seeded, whole_number
from lsvi_jax.models.finite import LinearMDP, from_parts
from lsvi_jax.models.parts import Parts, checked_sizes, require_entries
from lsvi_jax.models.reading import Noise
from lsvi_jax.models.source import named_by_call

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
