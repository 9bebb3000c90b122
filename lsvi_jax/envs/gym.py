"""Finite models from Gymnasium's toy-text environments."""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lsvi_jax.checks import real_array, whole_number
from lsvi_jax.models.finite import LinearMDP, from_parts
from lsvi_jax.models.parts import Parts, check_available, check_rows, checked_sizes
from lsvi_jax.models.prepare import named_by_call
from lsvi_jax.models.reading import in_slots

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
_ROUNDS, _ROUND_STEPS, _TRIES = 20, 1000, 30  # how long an environment is compared with its table


class NotATableError(ValueError):
    """A table cannot stand for this environment."""


class Outcome(NamedTuple):
    chance: float
    state: int  # the added last state, if the episode ends
    reward: float


Table = dict[tuple[int, int], list[Outcome]]  # for each state and action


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
    reward, and is forbidden in a state that does not list it. Reward wrappers are applied to the
    table. An environment with code of your own is played, and refused if it does not follow that.

    Args:
        env_or_id: a Gymnasium environment, or its id, such as "FrozenLake-v1".
        horizon: the steps of an episode. It replaces a time limit.
    """
    horizon = whole_number("horizon", horizon)
    env = make_gymnasium(env_or_id) if isinstance(env_or_id, str) else env_or_id
    return faithful_model(env, horizon)


def faithful_model(env: Any, horizon: int) -> LinearMDP:
    """Return the model in an environment's table, or raise `NotATableError`."""
    bare = getattr(env, "unwrapped", env)
    if not (hasattr(bare, "P") and hasattr(bare, "initial_state_distrib")):
        fault = "it lacks `P` or `initial_state_distrib`, so it is not a toy-text table"
    elif getattr(bare, "fickle_passenger", False):
        fault = "Taxi's fickle passenger is not in its table, so pass fickle_passenger=False"
    else:
        with _borrowed(env, bare) as layers:
            table = _read_table(bare.P)
            model = _model(table, bare, horizon)
            # Gymnasium's own environments draw from their tables. An object without steps is one.
            stock = type(bare).__module__.startswith("gymnasium.envs.toy_text.")
            stock &= not {"step", "reset"} & vars(bare).keys()
            if (stock and len(layers) == 1) or not hasattr(bare, "step"):
                return model
            try:
                layers[0].reset(seed=0)
                table = _with_wrappers(table, layers)
                model = _model(table, bare, horizon)
                fault = next(_Comparison(layers, table, model).differences(), None)
            except Exception as error:  # a user's code can raise anything
                fault = f"playing it raised {type(error).__name__}: {error}"
        if fault is None:
            return model
    raise NotATableError(
        f"{env} cannot be read as a table: {fault}. Build its true tables with from_tables, or "
        "write it as a Simulator"
    )


@contextlib.contextmanager
def _borrowed(env: Any, bare: Any) -> Iterator[list[Any]]:
    """Yield the layers that can change the problem, outermost first, and restore them afterwards.

    A copy would not do, since a wrapper's function may read the original.
    """
    layers = []
    while env is not bare:
        if not (type(env).__module__.startswith("gymnasium.") and type(env).__name__ in _HARMLESS):
            layers.append(env)
        env = env.env
    layers.append(bare)
    saved = [dict(vars(layer)) for layer in layers]
    try:
        for outer, inner in itertools.pairwise(layers):
            outer.env = inner
        vars(bare)["render_mode"] = None
        yield layers
    finally:
        for layer, fields in zip(layers, saved, strict=True):
            vars(layer).clear()
            vars(layer).update(fields)


def _with_wrappers(table: Table, layers: list[Any]) -> Table:
    from gymnasium import RewardWrapper

    def wrapped(reward: float) -> float:
        for layer in reversed(layers):
            if isinstance(layer, RewardWrapper) and reward != -np.inf:
                reward = float(layer.reward(reward))
        return reward

    return {k: [x._replace(reward=wrapped(x.reward)) for x in row] for k, row in table.items()}


class _Comparison:
    """Plays an environment, and says where it departs from its table."""

    def __init__(self, layers: list[Any], table: Table, model: LinearMDP) -> None:
        self.env, self.bare, self.table, self.model = layers[0], layers[-1], table, model
        self.starts, self.allowed = model.initial, model.available[0]
        self.end, self.visits = model.states - 1, np.zeros(self.allowed.shape)
        self.counts: Counter[Hashable] = Counter()
        self.state, self.step, self.evidence = self.end, 0, 0.0
        self.movable = True  # whether the state is the attribute `s`, as in Gymnasium's own

    def differences(self) -> Iterator[str]:
        rng = np.random.default_rng(0)
        for _ in range(_ROUNDS):  # whole episodes, which head for the pairs least tried
            q = self.model.with_rewards(rng.random(self.visits.shape) / (1 + self.visits)).optimal_q
            for _ in range(_ROUND_STEPS):
                yield from self._reset_if_over()
                untried = self.allowed[self.state] & (self.visits[self.state] == 0)
                yield from self._play(
                    (untried if untried.any() else q[self.step, self.state]).argmax()
                )
        needed = np.argwhere(
            self.model._parts.reachable().any(axis=0)[:-1, None] & self.allowed[:-1]
        )
        for s, a in needed.tolist() if self.movable else ():  # then each pair, wherever it lies
            for _ in range(_TRIES):
                if all(self.counts[s, a, x[1:]] or not x.chance for x in self.table[s, a]):
                    break
                yield from self._reset_if_over()
                self.state = self.bare.s = s
                yield from self._play(a)

    def _reset_if_over(self) -> Iterator[str]:
        if self.state == self.end or self.step == self.model.horizon:
            seen = self.env.reset()[0]
            if not (self._is_state(seen) and self.starts[int(seen)] > 0):
                yield f"its reset gave {seen!r:.60}, which `initial_state_distrib` does not list"
            self.state, self.step = int(seen), 0
            yield from self._weigh(("reset",), self.state, self.starts[self.state])

    def _play(self, action: int | np.integer) -> Iterator[str]:
        s, a = self.state, int(action)
        self.movable &= np.array_equal(getattr(self.bare, "s", -1), s)
        seen, reward, ended, cut, _ = self.env.step(a)
        self.step, self.visits[s, a] = self.step + 1, self.visits[s, a] + 1
        if cut and not ended and self.step < self.model.horizon:
            yield f"it cut an episode short after {self.step} steps"
        self.state = self.end if ended else int(seen) if self._is_state(seen) else -1
        listed = [x for x in self.table[s, a] if x.state == self.state and x.chance > 0]
        listed = [x for x in listed if math.isclose(x.reward, reward, rel_tol=1e-6)]
        if not listed:
            where = "ended the episode" if ended else f"led to {seen!r:.60}"
            yield f"action {a} in state {s} paid {reward} and {where}, unlike its table"
        yield from self._weigh((s, a), listed[0][1:], sum(x.chance for x in listed))

    def _is_state(self, seen: Any) -> bool:
        return np.shape(seen) == () and seen in range(self.end)

    def _weigh(self, trial: tuple[Hashable, ...], result: Hashable, chance: float) -> Iterator[str]:
        """Bet on the frequencies so far against the table's chances.

        If the table is right, the winnings ever reach e²⁰ with a chance below e⁻²⁰ (Ville, 1939).
        """
        guess = (self.counts[*trial, result] + 30 * chance) / (self.counts[trial] + 30)
        self.evidence += math.log(guess / chance)
        self.counts.update([trial, (*trial, result)])
        if self.evidence > 20:
            yield "its steps or resets do not have the chances that its table gives them"


def _numbered(name: str, entries: Any, high: int = 2**31 - 1) -> Iterator[tuple[int, Any]]:
    for key, entry in entries.items() if isinstance(entries, Mapping) else enumerate(entries):
        yield whole_number(name, key, 0, high), entry


def _read_table(table: Any) -> Table:
    sink = len(table)

    def outcome(s: int, a: int, chance: float, state: int, reward: float, ends: bool) -> Outcome:
        state = whole_number(f"a next state in P[{s}][{a}]", state, 0, sink - 1)
        return Outcome(chance, sink if ends else state, reward)

    return {
        (s, a): [outcome(s, a, *entry) for entry in listed]
        for s, by_action in _numbered("a state of P", table, sink - 1)
        for a, listed in _numbered(f"an action in P[{s}]", by_action)
    }


def _model(outcomes: Table, env: Any, horizon: int) -> LinearMDP:
    sink, actions = len(env.P), 1 + max((a for _, a in outcomes), default=0)
    checked_sizes(horizon, sink + 1, actions)
    rewards, counts = np.zeros((1, sink + 1, actions)), np.zeros((1, sink + 1, actions), int)
    rows: dict[tuple[int, int], dict[int, float]] = {(sink, a): {sink: 1} for a in range(actions)}
    for (s, a), listed in outcomes.items():
        rows[s, a] = row = defaultdict(float)
        for probability, next_state, reward in listed:
            row[next_state] += probability
            rewards[0, s, a] += probability * reward
    for (s, a), row in rows.items():
        counts[0, s, a] = len(row)
    allowed = (counts > 0) & (rewards != -np.inf)
    check_available(allowed)
    reached, chances = zip(*(x for pair in sorted(rows) for x in rows[pair].items()), strict=True)
    successors, probabilities = in_slots(counts, np.array(reached), np.array(chances), allowed)
    sums = real_array("the probabilities of P", probabilities).sum(axis=-1, keepdims=True)
    check_rows(sums[..., 0], probabilities.min(axis=-1), allowed)
    rewards = real_array("the rewards of P", np.where(allowed, rewards, 0))
    moves = {"successors": successors, "probabilities": probabilities / sums}
    parts = Parts(horizon, rewards, available=allowed, **moves)
    return from_parts(parts, np.append(env.initial_state_distrib, 0))
