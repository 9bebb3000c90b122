"""Finite models from Gymnasium's toy-text environments."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lsvi_jax.checks import real_array, whole_number
from lsvi_jax.models.finite import LinearMDP, from_parts
from lsvi_jax.models.parts import Parts, check_available, check_rows, require_size
from lsvi_jax.models.reading import require_even_rows
from lsvi_jax.models.source import named_by_call

# Gymnasium's wrappers that change no state, action or reward. `horizon` replaces a time limit.
_HARMLESS = {
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}


def make_gymnasium(name: str, **options: Any) -> Any:
    try:
        import gymnasium
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Gymnasium environments need the gymnasium extra: pip install gymnasium"
        ) from error
    try:
        return gymnasium.make(name, **options)
    except Exception as error:  # an environment's constructor can raise anything
        given = "".join(f", {key}={value!r}" for key, value in options.items())
        raise ValueError(
            f"Gymnasium cannot make {name!r}{given}: {type(error).__name__}: {error}"
        ) from error


@named_by_call
def from_gymnasium(env_or_id: Any, *, horizon: int) -> LinearMDP:
    """Read the table `P` and the start distribution of a toy-text environment.

    A terminated step leads to an added last state that pays nothing. An action pays its mean
    reward, and is forbidden in a state that does not list it. A wrapper that could change the
    problem is left out with a warning.

    Args:
        env_or_id: a Gymnasium environment, or its id, such as "FrozenLake-v1".
        horizon: the steps of an episode. It replaces a time limit.
    """
    horizon = whole_number("horizon", horizon)
    wrapped = make_gymnasium(env_or_id) if isinstance(env_or_id, str) else env_or_id
    env = getattr(wrapped, "unwrapped", wrapped)
    for needed in ("P", "initial_state_distrib"):
        if not hasattr(env, needed):
            raise ValueError(
                f"{env_or_id} has no `{needed}`, so it is not a toy-text table like FrozenLake's. "
                "Use from_tables, or write it as a Simulator"
            )
    if getattr(env, "fickle_passenger", False):
        raise ValueError("Taxi's fickle passenger is not in its table: pass fickle_passenger=False")
    _warn_of_wrappers(wrapped, env)
    return from_parts(_read_table(env.P, horizon), np.append(env.initial_state_distrib, 0))


def _warn_of_wrappers(wrapper: Any, env: Any) -> None:
    # A wrapper may keep state or draw numbers, so none can be safely applied to the table.
    dropped = []
    while wrapper is not env:
        kind = type(wrapper)
        if not (kind.__module__.startswith("gymnasium.") and kind.__name__ in _HARMLESS):
            dropped.append(kind.__name__)
        wrapper = getattr(wrapper, "env", env)
    if dropped:
        warnings.warn(
            f"the model is read from the bare environment's table, without the wrapper "
            f"{', '.join(dropped)}. Make that change in `env.unwrapped.P` or in the arguments of "
            "from_tables, or pass `env.unwrapped` to go without it",
            RuntimeWarning,
            stacklevel=4,
        )


def _numbered(name: str, entries: Any, high: int = 2**31 - 1) -> Iterator[tuple[int, Any]]:
    for key, entry in entries.items() if isinstance(entries, Mapping) else enumerate(entries):
        yield whole_number(name, key, 0, high), entry


def _read_table(table: Any, horizon: int) -> Parts:
    sink = len(table)
    outcomes = {
        (s, a): listed
        for s, by_action in _numbered("a state of P", table, sink - 1)
        for a, listed in _numbered(f"an action in P[{s}]", by_action)
    }
    actions = 1 + max((a for _, a in outcomes), default=0)
    require_size(horizon, sink + 1, actions)
    rewards, counts = np.zeros((1, sink + 1, actions)), np.zeros((1, sink + 1, actions), int)
    rows: dict[tuple[int, int], dict[int, float]] = {(sink, a): {sink: 1} for a in range(actions)}
    for (s, a), listed in outcomes.items():
        rows[s, a] = row = defaultdict(float)
        for probability, next_state, reward, terminated in listed:
            next_state = whole_number(f"a next state in P[{s}][{a}]", next_state, 0, sink - 1)
            row[sink if terminated else next_state] += probability
            rewards[0, s, a] += probability * reward
    for (s, a), row in rows.items():
        counts[0, s, a] = len(row)
    allowed = (counts > 0) & (rewards != -np.inf)
    check_available(allowed)
    require_even_rows(counts)

    shape = (*counts.shape, counts.max())
    successors, probabilities = np.zeros(shape, int), np.zeros(shape)
    for (s, a), row in rows.items():
        successors[0, s, a, : len(row)] = list(row)
        probabilities[0, s, a, : len(row)] = list(row.values())
    probabilities[~allowed] = np.arange(shape[-1]) == 0
    sums = real_array("the probabilities of P", probabilities).sum(axis=-1, keepdims=True)
    check_rows(sums[..., 0], probabilities.min(axis=-1), allowed)
    rewards = real_array("the rewards of P", np.where(allowed, rewards, 0))
    moves = {"successors": successors, "probabilities": probabilities / sums}
    return Parts(horizon, rewards, available=allowed, **moves)
