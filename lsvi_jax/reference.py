"""The paper's algorithm in plain float64 NumPy, refitting from the raw history for every plan.

It is slow on purpose and shares no code with the library, which is tested against it. A model is
anything with `features` [S,A,d] or [H,S,A,d], `rewards` [H,S,A], `initial` [S], `reward_noise` and
`backup(step, values)`, as `LinearMDP` has. A Q of −inf marks a forbidden action. A switching model
is anything with such `models` and the episodes `at` which they change.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["History", "greedy_policy", "q_values", "regret", "run"]

Model = Any  # as described above: this file imports none of the library's classes


class History(NamedTuple):
    """Finished episodes: `states`, `actions`, `rewards` and `next_states`, each [episodes, H]."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray


def q_values(
    features: ArrayLike,
    history: History,
    *,
    bonus_scale: ArrayLike,
    ridge: float,
    cap: ArrayLike | None = None,
    pooled: bool = False,
    perturbations: np.ndarray | None = None,
    available: ArrayLike | None = None,
) -> np.ndarray:
    """Return the plan Q, [H,S,A].

    Args:
        features: φ, [S,A,d] or [H,S,A,d].
        history: the episodes so far.
        bonus_scale: β; it may have a value for each step.
        ridge: Σ starts at ridge·I.
        cap: the upper limit of Q, by default H; it may have a value for each step.
        pooled: fit each step on the data of all.
        perturbations: [H,M,d]. They are added to the weights, and Q takes the best.
        available: [S,A] or [H,S,A]. Q is −inf where it is false.
    """
    features = np.asarray(features, np.float64)
    states, actions, rewards, next_states = map(np.asarray, history)
    (S, A, d), H = features.shape[-3:], states.shape[1]
    features = np.broadcast_to(features, (H, S, A, d))
    available = np.broadcast_to(True if available is None else available, (H, S, A))
    scales, caps = np.broadcast_to(bonus_scale, H), np.broadcast_to(H if cap is None else cap, H)
    q, values = np.zeros((H, S, A)), np.zeros(S)
    for h in reversed(range(H)):
        steps = np.arange(H) if pooled else [h]
        table = features[h].reshape(S * A, d)
        phi = features[steps, states[:, steps], actions[:, steps]].reshape(-1, d)
        targets = rewards[:, steps].ravel() + values[next_states[:, steps].ravel()]
        sigma = ridge * np.eye(d) + phi.T @ phi
        w = np.linalg.solve(sigma, phi.T @ targets)
        variances = np.sum(table * np.linalg.solve(sigma, table.T).T, axis=1)
        draws = w[None] if perturbations is None else w + perturbations[h]
        optimistic = (draws @ table.T).max(axis=0) + scales[h] * np.sqrt(np.maximum(variances, 0))
        q[h] = np.where(available[h], np.minimum(caps[h], optimistic).reshape(S, A), -np.inf)
        values = q[h].max(axis=1)
    return q


def greedy_policy(q: np.ndarray, *, reward_size: float = 1.0, epsilon: float = 0.0) -> np.ndarray:
    """Return action probabilities [H,S,A]: uniform over the best actions.

    Args:
        q: a plan, [H,S,A].
        reward_size: an action within 1e-6·H·reward_size of the best ties with it.
        epsilon: the chance that the action is instead uniform over those whose Q is not −inf.
    """
    best = q >= q.max(axis=2, keepdims=True) - 1e-6 * len(q) * reward_size
    allowed = q > -np.inf
    greedy, uniform = (chosen / chosen.sum(axis=2, keepdims=True) for chosen in (best, allowed))
    return (1 - epsilon) * greedy + epsilon * uniform


def _in_force(model: Model, finished: int) -> Model:
    if not hasattr(model, "models"):
        return model
    return model.models[sum(finished >= switch for switch in model.at)]


def regret(model: Model, policy: np.ndarray, *, finished: int = 0) -> float:
    """Return V* − V^π under the start distribution.

    Args:
        model: a finite or a switching model.
        policy: action probabilities [H,S,A].
        finished: the episodes played before, which decide the model in force.
    """
    model = _in_force(model, finished)
    best = followed = np.zeros(len(model.initial))
    for h in reversed(range(len(policy))):
        best = model.backup(h, best).max(axis=1)
        followed = (policy[h] * np.where(policy[h] == 0, 0, model.backup(h, followed))).sum(axis=1)
    return float(model.initial @ (best - followed))


def run(
    model: Model, *, episodes: int, bonus_scale: float, ridge: float, seed: int = 0
) -> tuple[np.ndarray, History]:
    """Run LSVI-UCB once. Return the cumulative regret after each episode, and the history.

    Args:
        model: a finite or a switching model.
        episodes: the length of the run.
        bonus_scale, ridge: as in `q_values`.
        seed: of NumPy's draws, so a run matches the library's in distribution only.
    """
    rng = np.random.default_rng(seed)
    means = np.array([one.rewards for one in getattr(model, "models", [model])])
    _, H, S, A = means.shape
    features, available = model.features, getattr(model, "available", None)
    features = np.broadcast_to(features, (H, S, A, features.shape[-1]))
    cap, size = H * max(1.0, means.max()), max(1.0, np.abs(means).max())
    data = History(*(np.zeros((episodes, H), kind) for kind in (int, int, float, int)))
    losses = np.zeros(episodes)

    @functools.cache
    def table(now: Model, h: int) -> np.ndarray:
        """Return P_h as [S,A,S]: the expected value of a V that is 1 in one state."""
        return np.stack([now.backup(h, v) - now.rewards[h] for v in np.eye(S)], axis=2)

    for k in range(episodes):
        past = History(*(field[:k] for field in data))
        q = q_values(
            features, past, bonus_scale=bonus_scale, ridge=ridge, cap=cap, available=available
        )
        policy, now = greedy_policy(q, reward_size=size), _in_force(model, k)
        losses[k] = regret(now, policy)
        s, factors = rng.choice(S, p=now.initial), getattr(now, "transition_factors", None)
        for h in range(H):
            a = rng.choice(A, p=policy[h, s])
            p = table(now, h)[s, a] if factors is None else features[h, s, a] @ factors[h]
            p = np.maximum(p, 0)
            s_next = rng.choice(S, p=p / p.sum())
            if now.reward_noise == "bernoulli":
                r = float(rng.random() < now.rewards[h, s, a])
            else:
                r = now.rewards[h, s, a] + now.reward_noise * rng.normal()
            for field, value in zip(data, (s, a, r, s_next), strict=True):
                field[k, h] = value
            s = s_next
    return losses.cumsum(), data
