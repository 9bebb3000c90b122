"""Gymnasium's environments: a finite model if a table describes one, and else a simulator."""

import contextlib
import functools
import inspect
import io
import itertools
import math
import pickle
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from lsvi_jax.checks import real_array, real_number, whole_number
from lsvi_jax.features import one_hot
from lsvi_jax.models.finite import LinearMDP, from_parts
from lsvi_jax.models.host import Host
from lsvi_jax.models.parts import Parts, check_available, check_rows, checked_sizes
from lsvi_jax.models.prepare import P, T, named_by_call
from lsvi_jax.models.reading import in_slots
from lsvi_jax.models.sample import require_actions
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.stepping import OfState

if TYPE_CHECKING:
    from gymnasium import Env, Space
    from gymnasium.envs.registration import EnvSpec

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


def make_gymnasium(name: "str | EnvSpec", /, **options: Any) -> Any:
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


def _also_as_env_or_id(function: Callable[P, T]) -> Callable[P, T]:
    """Accept the name that earlier releases documented for the first argument."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if "env_or_id" in options:
            options["env"] = options.pop("env_or_id")
        return function(*arguments, **options)

    return call


@_also_as_env_or_id
@named_by_call
def from_gymnasium(
    env: "str | Env | Callable[[], Env]",
    *,
    horizon: int,
    features: OfState | None = None,
    repeat: int = 1,
    max_reward: float = 1.0,
    optimal_value: float | None = None,
) -> LinearMDP | Simulator:
    """Return a simulator that plays a Gymnasium environment, wrappers and all, or else its table.

    Without `features` and `repeat`, a toy-text environment that follows its table `P` becomes a
    finite model, whose regret is exact. There a terminated step leads to an added last state that
    pays nothing, reward wrappers are applied, and `horizon` replaces a time limit.

    Args:
        env: an id such as "CartPole-v1", a function that makes an environment, or an environment,
            of which each run gets a copy.
        horizon: the decisions that the agent plans for. Keep it within any time limit.
        features: `features(observation, h) -> [A,d]` in JAX, such as a map from
            `lsvi_jax.features`. The observation keeps its tuples and dicts, with numbers in 32 bits
            and None for text. Discrete observations have one-hot features by default.
        repeat: the environment's steps for which each action is held; their rewards add up.
        max_reward: for a simulator, the largest mean reward of one of the environment's steps.
        optimal_value: for a simulator, V*, if known.
    """
    horizon, repeat = whole_number("horizon", horizon), whole_number("repeat", repeat)
    bound = repeat * real_number("max_reward", max_reward)
    with contextlib.ExitStack() as stack:
        make = functools.partial(make_gymnasium, env) if isinstance(env, str) else env
        one: Any = make() if callable(make) else make
        if callable(make) and hasattr(one, "close"):
            stack.callback(one.close)
        if features is None and repeat == 1:
            with contextlib.suppress(NotATableError):
                return faithful_model(one, horizon)
        actions = actions_of(one)
        features = _one_hot(one.observation_space, len(actions)) if features is None else features
        if isinstance(env, str):  # another process may not have registered the id
            make = functools.partial(make_gymnasium, one.spec)
        host = Host(
            make if callable(make) else _Copier(one), _made_of(one), actions, horizon, repeat
        )
    if not host.repeatable:
        warnings.warn(
            f"{one} played fixed episodes differently the second time, so it ignores the seed of "
            "reset or remembers earlier episodes. Its runs may not be reproducible, and a stored "
            "sweep may refuse to resume. Draw from self.np_random after super().reset(seed=seed)",
            RuntimeWarning,
            stacklevel=3,
        )
    if (limit := _time_limit(one)) <= (horizon - 1) * repeat:
        warnings.warn(
            f"{one} cuts every episode off after {limit} steps, but the agent plans for {horizon} "
            "decisions. It may put off its reward until steps that never come. Pass "
            f"horizon={math.ceil(limit / repeat)}, unless that is what you study",
            RuntimeWarning,
            stacklevel=3,
        )
    seen, masked = host.blank.observation, host.blank.available is not None
    require_actions(features, seen, len(actions))
    return Simulator(
        host.reset,
        host.step,
        lambda state, h: features(state.last.observation, h),
        horizon=horizon,
        available=(lambda state, h: state.last.available) if masked else None,
        observe=(lambda state, h: state.last.observation) if hasattr(seen, "shape") else None,
        max_reward=bound,
        optimal_value=optimal_value,
        _host=host,
    )


def _layers(env: Any) -> list[Any]:
    """Return the wrappers, outermost first, and then the environment itself."""
    return [env] if env is getattr(env, "unwrapped", env) else [env, *_layers(env.env)]


def _time_limit(env: "Env") -> float:
    from gymnasium.wrappers import TimeLimit

    limits = (x._max_episode_steps for x in _layers(env) if isinstance(x, TimeLimit))
    return min(limits, default=math.inf)


def actions_of(env: "Env") -> range:
    if (space := getattr(env, "action_space", None)) is None:
        raise TypeError(
            "env must be a Gymnasium environment with an action_space, its id or a function that "
            f"makes one, not {env!r:.60}"
        )
    from gymnasium.spaces import Box, Discrete

    if not isinstance(space, Discrete):
        wrapper = "DiscretizeAction(env, bins)" if isinstance(space, Box) else "TransformAction"
        raise ValueError(
            f"{env} has the action space {space}, but the agents need a Discrete one. Wrap it in "
            f"gymnasium.wrappers.{wrapper}"
        )
    return range(space.start, space.start + space.n)


def _one_hot(space: "Space", actions: int) -> OfState:
    from gymnasium import spaces

    def ranges(part: "Space") -> list[tuple[int, int]]:
        if isinstance(part, spaces.Discrete):
            return [(int(part.start), int(part.n))]
        if isinstance(part, spaces.MultiDiscrete):
            return list(zip(part.start.ravel().tolist(), part.nvec.ravel().tolist(), strict=True))
        if isinstance(part, spaces.Tuple | spaces.Dict):
            return [x for inner in jax.tree.leaves(part.spaces) for x in ranges(inner)]
        raise ValueError(
            f"the observations are not discrete but {space}, so they need features=, such as "
            "lj.features.radial_basis(low, high, actions) or, in the shell, radial-basis"
        )

    starts, sizes = zip(*ranges(space), strict=True)
    try:
        unit = one_hot(math.prod(sizes), actions)
    except ValueError as error:
        raise ValueError(
            f"{space} is too large for one-hot features ({error}). Pass features="
        ) from None

    def features(observation: PyTree, h: Array) -> Array:
        digits = jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(observation)])
        digits = digits.astype(jnp.int32) - np.array(starts, np.int32)
        inside = ((digits >= 0) & (digits < np.array(sizes))).all()
        return unit(jnp.where(inside, jnp.ravel_multi_index(tuple(digits), sizes, "clip"), -1))

    return features


def _made_of(env: "Env") -> dict[str, str]:
    """Return the plain arguments that each layer has kept, unless they are its defaults."""
    found = {}
    for layer in _layers(env):
        kind, kept = type(layer).__name__, {k.lstrip("_"): x for k, x in vars(layer).items()}
        if kind in _HARMLESS - {"TimeLimit"}:
            continue
        known = inspect.signature(type(layer).__init__).parameters
        given = getattr(layer.spec, "kwargs", {}) if layer is env.unwrapped else {}
        for name, x in ({k: kept[k] for k in known.keys() & kept.keys()} | given).items():
            usual = name in known and repr(known[name].default) == repr(x)
            if _is_plain(x) and not usual and name != "render_mode":
                found[f"{kind}.{name}"] = repr(x)
    return found


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str)


class _Copier:
    """Makes copies of an environment as it is now.

    Under `copy.deepcopy`, a wrapper's function that reads the environment would read the original.
    """

    def __init__(self, env: "Env") -> None:
        import cloudpickle

        self._classes: list[type] = []  # these stay out: loading a class overwrites its methods
        saver = type("Saver", (cloudpickle.Pickler,), {"persistent_id": self._kept})
        remedy = "Pass a function that makes it"
        try:
            saver(buffer := io.BytesIO()).dump(env)
            self._bytes = buffer.getvalue()
            copy = self()
        except Exception as error:  # a user's object can raise anything
            raise ValueError(f"{env} cannot be copied ({error}). {remedy}") from error
        with contextlib.closing(copy):  # an `EzPickle` is made anew from its arguments
            for name, x in vars(env.unwrapped).items():
                if _is_plain(x) and repr(getattr(copy.unwrapped, name, None)) != repr(x):
                    raise ValueError(f"a copy of {env} would lose its {name}. {remedy}")

    def _kept(self, value: object) -> int | None:
        if not isinstance(value, type):
            return None
        self._classes.append(value)
        return len(self._classes) - 1

    def __call__(self) -> "Env":
        loader = type("Loader", (pickle.Unpickler,), {"persistent_load": self._classes.__getitem__})
        return loader(io.BytesIO(self._bytes)).load()


def faithful_model(env: Any, horizon: int) -> LinearMDP:
    """Return the model in an environment's table, or raise `NotATableError`."""
    bare = getattr(env, "unwrapped", env)
    if not (hasattr(bare, "P") and hasattr(bare, "initial_state_distrib")):
        fault = "it lacks `P` or `initial_state_distrib`, so it is not a toy-text table"
    elif getattr(bare, "fickle_passenger", False):
        fault = "Taxi's fickle passenger is not in its table"
    else:
        with _borrowed(env) as layers:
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
    raise NotATableError(f"{env} cannot be read as a table: {fault}")


@contextlib.contextmanager
def _borrowed(env: Any) -> Iterator[list[Any]]:
    """Yield the layers that can change the problem, outermost first, and restore them afterwards.

    A copy would not do, since a wrapper's function may read the original.
    """

    def is_harmless(kind: type) -> bool:
        return kind.__module__.startswith("gymnasium.") and kind.__name__ in _HARMLESS

    *wrappers, bare = _layers(env)
    layers = [*(x for x in wrappers if not is_harmless(type(x))), bare]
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
