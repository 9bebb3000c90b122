"""The bundled linear problems: random MDPs, bandits, and instances from lower bounds.

A bandit is a model of horizon 1, whose state is a context: one set of actions.
"""

import numpy as np

from lsvi_jax.checks import real_number, seeded, whole_number
from lsvi_jax.models.finite import LinearMDP, from_parts
from lsvi_jax.models.parts import MAX_TABLE, Parts, checked_sizes, require_entries
from lsvi_jax.models.prepare import named_by_call
from lsvi_jax.models.reading import Noise
from lsvi_jax.models.switching import Switching, switching
from lsvi_jax.primitives.precision import as_numpy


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
    return Parts(
        horizon, features=features[None], factors=factors, weights=weights, normalised=True
    )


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
    psi, theta = as_numpy(exact.factors), as_numpy(exact.weights)
    table = (1 - zeta) * (features @ psi[:, None]) + zeta * elsewhere
    rewards = (1 - zeta) * np.einsum("sad,hd->hsa", features, theta) + zeta * rng.random(pairs)
    parts = Parts(horizon, rewards, features[None], probabilities=table, normalised=True)
    return from_parts(parts, reward_noise=reward_noise)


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
