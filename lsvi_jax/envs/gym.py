"""Finite models from Gymnasium's toy-text environments."""

from collections import defaultdict
from typing import Any

import numpy as np

from lsvi_jax.checks import real_array, whole_number
from lsvi_jax.models.finite import LinearMDP, from_successors, require_size
from lsvi_jax.models.source import named_by_call
from lsvi_jax.models.transitions import Successors, check_rows


def make_gymnasium(name: str, **options: Any) -> Any:
    try:
        import gymnasium
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Gymnasium environments need the gymnasium extra: pip install gymnasium"
        ) from error
    try:
        return gymnasium.make(name, **options)
    except gymnasium.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from error


@named_by_call
def from_gymnasium(env_or_id: Any, *, horizon: int) -> LinearMDP:
    """Read the table `P` and the start distribution of a toy-text environment.

    A terminated step leads to an added last state that pays nothing. An action pays its mean
    reward. Wrappers, time limits among them, are ignored.
    """
    horizon = whole_number("horizon", horizon)
    env = make_gymnasium(env_or_id) if isinstance(env_or_id, str) else env_or_id
    env = getattr(env, "unwrapped", env)
    for needed in ("P", "initial_state_distrib"):
        if not hasattr(env, needed):
            raise ValueError(
                f"{env_or_id} has no `{needed}`, so it is not a toy-text table like FrozenLake's. "
                "Use from_tables, or write it as a Simulator"
            )
    if getattr(env, "fickle_passenger", False):
        raise ValueError("Taxi's fickle passenger is not in its table: pass fickle_passenger=False")

    sink, actions = len(env.P), len(env.P[0])
    require_size(horizon, sink + 1, actions)
    rewards = np.zeros((1, sink + 1, actions))
    rows: dict[tuple[int, int], dict[int, float]] = {(sink, a): {sink: 1} for a in range(actions)}
    for s, a in np.ndindex(sink, actions):
        rows[s, a] = row = defaultdict(float)
        for probability, next_state, reward, terminated in env.P[s][a]:
            next_state = whole_number(f"a next state in P[{s}][{a}]", next_state, 0, sink - 1)
            row[sink if terminated else next_state] += probability
            rewards[0, s, a] += probability * reward

    shape = (1, sink + 1, actions, max(map(len, rows.values())))
    successors, probabilities = np.zeros(shape, int), np.zeros(shape)
    for (s, a), row in rows.items():
        successors[0, s, a, : len(row)] = list(row)
        probabilities[0, s, a, : len(row)] = list(row.values())
    sums = real_array("the probabilities of P", probabilities).sum(axis=-1, keepdims=True)
    check_rows(0, sums[0, ..., 0], probabilities[0].min(axis=-1))
    transitions = Successors(successors, probabilities / sums)
    initial = np.append(env.initial_state_distrib, 0)
    return from_successors(transitions, real_array("the rewards of P", rewards), horizon, initial)
