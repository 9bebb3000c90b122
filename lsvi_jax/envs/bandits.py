"""Linear bandits, as models of horizon 1. A state is a context: one set of actions."""

import numpy as np

from lsvi_jax.checks import seeded, whole_number
from lsvi_jax.models.finite import LinearMDP, from_parts
from lsvi_jax.models.parts import Parts, require_entries
from lsvi_jax.models.source import named_by_call

MAX_SIGNS = 16  # a hypercube lists all its 2^n corners as actions


def corners(dim: int) -> np.ndarray:
    """Return {±1}^dim as rows."""
    return 2.0 * (np.arange(2**dim)[:, None] >> np.arange(dim) & 1) - 1


def _bandit(features: np.ndarray, weights: np.ndarray, reward_noise: float) -> LinearMDP:
    contexts, actions, _ = features.shape
    # No step follows, so the next state is arbitrary.
    shape = (1, contexts, actions, 1)
    nowhere = {"successors": np.zeros(shape, int), "probabilities": np.ones(shape)}
    initial = np.full(contexts, 1 / contexts)
    parts = Parts(1, (features @ weights)[None], features[None], normalised=True, **nowhere)
    return from_parts(parts, initial, reward_noise)


@named_by_call
def linear_bandit(
    actions: int = 20, dim: int = 5, contexts: int = 1, *, seed: int = 0, reward_noise: float = 0.1
) -> LinearMDP:
    """A linear bandit whose θ and actions are random unit vectors.

    Args:
        actions: how many an episode offers.
        dim: the number of features.
        contexts: how many sets of actions there are. Each episode draws one uniformly.
        seed: picks the instance.
        reward_noise: the standard deviation of Gaussian noise on rewards.
    """
    actions, dim = whole_number("actions", actions), whole_number("dim", dim)
    contexts, rng = whole_number("contexts", contexts), seeded(seed)
    require_entries("contexts × actions × dim", contexts * actions * dim)
    weights, features = rng.normal(size=dim), rng.normal(size=(contexts, actions, dim))
    features /= np.linalg.norm(features, axis=2, keepdims=True)
    return _bandit(features, weights / np.linalg.norm(weights), reward_noise)


@named_by_call
def hypercube(
    dim: int = 4, episodes: int = 100, *, seed: int = 0, reward_noise: float = 0.1
) -> LinearMDP:
    """The hypercube bandit: action a in {±1}^dim pays a·s/√episodes, for hidden signs s.

    φ = a/√dim, so ‖θ‖ = dim/√episodes. With `reward_noise=1` this is the instance of the d·√K lower
    bound: a run of `episodes` is too short to be sure of any sign.

    Args:
        dim: the number of features; there are 2^dim actions.
        episodes: the length of the run for which it is hard.
        seed: fixes the hidden signs.
        reward_noise: the standard deviation of Gaussian noise on rewards.
    """
    dim, episodes = whole_number("dim", dim, high=MAX_SIGNS), whole_number("episodes", episodes)
    signs = seeded(seed).choice([-1.0, 1.0], dim)
    return _bandit(corners(dim)[None] / np.sqrt(dim), signs * np.sqrt(dim / episodes), reward_noise)
