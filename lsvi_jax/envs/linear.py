"""Random linear MDPs: exact, changing between episodes, or only nearly linear."""

import numpy as np

from lsvi_jax.checks import real_number, seeded, whole_number
from lsvi_jax.models.finite import LinearMDP, from_parts
from lsvi_jax.models.parts import MAX_TABLE, Parts, checked_sizes, require_entries
from lsvi_jax.models.reading import Noise
from lsvi_jax.models.source import named_by_call
from lsvi_jax.models.switching import Switching, switching


def _sizes(states: int, actions: int, dim: int, horizon: int) -> tuple[int, int, int, int]:
    horizon, states, actions = checked_sizes(horizon, states, actions)
    dim = whole_number("dim", dim)
    require_entries("states × actions × dim", states * actions * dim)
    require_entries("horizon × dim × states", horizon * dim * states)
    return states, actions, dim, horizon


def _draw_features(rng: np.random.Generator, states: int, actions: int, dim: int) -> np.ndarray:
    return rng.dirichlet(np.full(dim, 0.2), (states, actions))


def _draw_model(rng: np.random.Generator, features: np.ndarray, horizon: int) -> Parts:
    states, _, dim = features.shape
    factors = rng.dirichlet(np.full(states, 0.1), (horizon, dim))
    weights = rng.random((horizon, dim))
    return Parts(horizon, None, features[None], factors, weights, normalised=True)


@named_by_call
def random_linear(
    states: int = 12,
    actions: int = 4,
    dim: int = 8,
    horizon: int = 10,
    *,
    seed: int = 0,
    reward_noise: Noise = 0.0,
) -> LinearMDP:
    """A random linear MDP with features on the simplex, one for each seed.

    Args:
        states, actions, dim, horizon: the numbers of states, actions, features and steps.
        seed: picks the instance.
        reward_noise: the standard deviation of Gaussian noise on rewards, or "bernoulli".
    """
    (states, actions, dim, horizon), rng = _sizes(states, actions, dim, horizon), seeded(seed)
    features = _draw_features(rng, states, actions, dim)
    return from_parts(_draw_model(rng, features, horizon), reward_noise=reward_noise)


@named_by_call
def switching_linear(
    states: int = 12,
    actions: int = 4,
    dim: int = 8,
    horizon: int = 10,
    *,
    period: int = 1000,
    switches: int = 2,
    seed: int = 0,
    reward_noise: Noise = 0.0,
) -> Switching:
    """A linear MDP whose transitions and rewards are drawn anew after every `period` episodes.

    It starts as `random_linear` with the same seed, and keeps its features.

    Args:
        states, actions, dim, horizon, seed, reward_noise: as in `random_linear`.
        period: the episodes between two changes.
        switches: how many changes there are.
    """
    (states, actions, dim, horizon), rng = _sizes(states, actions, dim, horizon), seeded(seed)
    period, count = whole_number("period", period), whole_number("switches", switches, 1, 1000) + 1
    size = count * horizon * states * max(actions, dim)
    require_entries("(switches + 1) × horizon × states × max(actions, dim)", size)
    features = _draw_features(rng, states, actions, dim)
    drawn = [_draw_model(rng, features, horizon) for _ in range(count)]
    models = [from_parts(parts, reward_noise=reward_noise) for parts in drawn]
    return switching(models, period * np.arange(1, count))


@named_by_call
def misspecified_linear(
    states: int = 12,
    actions: int = 4,
    dim: int = 8,
    horizon: int = 10,
    *,
    misspecification: float = 0.05,
    seed: int = 0,
    reward_noise: Noise = 0.0,
) -> LinearMDP:
    """A random MDP that is linear in its features only up to an error ζ, the `misspecification`.

    It is `random_linear` with the same seed, except that with chance ζ each step, state and action
    has a next state and a reward of its own, which no feature reveals. So transitions (in total
    variation) and rewards are within ζ of linear, as Jin et al. (2020) assume of such a model.

    Args:
        states, actions, dim, horizon, seed, reward_noise: as in `random_linear`.
        misspecification: ζ, from 0 to 1.
    """
    (states, actions, dim, horizon), rng = _sizes(states, actions, dim, horizon), seeded(seed)
    zeta = real_number("misspecification", misspecification, 0, 1)
    require_entries("horizon × states² × actions", horizon * states**2 * actions, MAX_TABLE // 8)
    features, pairs = _draw_features(rng, states, actions, dim), (horizon, states, actions)
    exact = _draw_model(rng, features, horizon)
    elsewhere = rng.integers(states, size=(*pairs, 1)) == np.arange(states)
    table = (1 - zeta) * (features @ exact.factors[:, None]) + zeta * elsewhere
    rewards = (1 - zeta) * np.einsum("sad,hd->hsa", features, exact.weights) + zeta * rng.random(
        pairs
    )
    parts = Parts(horizon, rewards, features[None], probabilities=table, normalised=True)
    return from_parts(parts, reward_noise=reward_noise)
