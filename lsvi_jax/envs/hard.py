"""Instances from lower bounds."""

import numpy as np

from lsvi_jax.checks import seeded, whole_number
from lsvi_jax.envs.bandits import MAX_SIGNS, corners
from lsvi_jax.models.finite import LinearMDP, from_parts
from lsvi_jax.models.parts import Parts, checked_sizes
from lsvi_jax.models.source import named_by_call

_GAMMA = 0.25
_DIMS = (16, 32, 64, 128, 256)


@named_by_call
def linear_q_star(dim: int = 16, horizon: int = 5, *, seed: int = 0) -> LinearMDP:
    """Q* is linear in the features, but the model is not (Wang, Wang and Kakade, 2021).

    There are m = 2·dim nearly orthogonal unit vectors v, a state and an action for each, and a
    sink, which is the last state. Q* = φ·v[a*] for a hidden a*. A small instance illustrates
    the lower bound and does not prove it: that takes exponentially many vectors.

    Args:
        dim: the number of features.
        horizon: the steps of an episode.
        seed: picks a*.
    """
    from scipy.linalg import hadamard

    dim = whole_number("dim", dim)
    if dim not in _DIMS:
        raise ValueError(f"dim must be one of {_DIMS}, the sizes of its Hadamard matrix, not {dim}")
    m = 2 * dim
    horizon, _, _ = checked_sizes(horizon, m + 1, m)
    vectors = np.concatenate([np.eye(dim), hadamard(dim) / np.sqrt(dim)])
    hidden, index = seeded(seed).integers(m), np.arange(m)
    # State i has no action i, so that column repeats the next one.
    target = np.where(index[:, None] == index, (index + 1) % m, index)
    p = np.take_along_axis(vectors @ vectors.T, target, axis=1) + 2 * _GAMMA
    # The sink is one more row with p = 0: no features, no reward and no way out.
    target, p = np.pad(target, ((0, 1), (0, 0))), np.pad(p, ((0, 1), (0, 0)))
    features = p[..., None] * vectors[target]
    rewards = np.tile(np.where(target == hidden, p, -2 * _GAMMA * p), (horizon, 1, 1))
    rewards[-1] = features @ vectors[hidden]
    survives = np.where(target == hidden, 0, p)
    successors = np.stack([target, np.full_like(target, m)], axis=-1)
    chances = np.stack([survives, 1 - survives], axis=-1)
    initial = np.append(np.full(m, 1 / m), 0)
    parts = Parts(
        horizon, rewards, features[None], successors=successors[None], probabilities=chances[None]
    )
    return from_parts(parts.replace(normalised=True), initial)


@named_by_call
def hard_chain(dim: int = 4, horizon: int = 5, episodes: int = 20, *, seed: int = 0) -> LinearMDP:
    """A chain of hypercube bandits (after Zhou, Gu and Szepesvári, 2021), as a linear MDP.

    At step h, action a in {±1}^(dim−2) reaches an absorbing goal, which is the last state and pays
    1 a step, with probability 1/H + μ_h·a; otherwise the chain goes on. Each entry of μ_h has a
    hidden sign and the size min(1/√(H·episodes), 1/(H·(dim−2))).

    Args:
        dim: the number of features.
        horizon: the steps of an episode.
        episodes: the length of the run for which it is hard.
        seed: fixes the hidden signs.
    """
    signs = whole_number("dim", dim, 3, MAX_SIGNS + 2) - 2
    horizon = whole_number("horizon", horizon, 2, 1000)
    _, states, actions = checked_sizes(horizon, horizon + 1, 2**signs)
    size = min(1 / np.sqrt(horizon * whole_number("episodes", episodes)), 1 / (horizon * signs))
    mu = size * seeded(seed).choice([-1.0, 1.0], (horizon, signs))
    # Half of ‖φ‖² = 1 goes to the constant and half to the action; the goal has its own axis.
    scales = np.sqrt(np.append(0.5, np.full(signs, 0.5 / signs)))
    features = np.zeros((states, actions, signs + 2))
    features[:-1, :, :-1] = np.column_stack([np.ones(actions), corners(signs)]) * scales
    features[-1, :, -1] = 1
    to_goal = np.column_stack([np.full(horizon, 1 / horizon), mu])
    steps, factors = np.arange(horizon), np.zeros((horizon, signs + 2, states))
    factors[:, :-1, -1], factors[:, -1, -1] = to_goal / scales, 1
    factors[steps, :-1, np.minimum(steps + 1, horizon - 1)] = (
        np.eye(signs + 1)[0] - to_goal
    ) / scales
    return LinearMDP(features, factors, np.eye(signs + 2)[-1])
