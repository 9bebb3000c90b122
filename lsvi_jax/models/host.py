"""Environments in ordinary Python, which compiled code steps by one call for a whole tile of runs.

JAX may drop, merge or repeat such a call, so it is a pure function of each run's journal: the seed
of its reset and its actions since. The live environments are only a cache of where journals lead.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree, UInt32

from lsvi_jax.primitives.digest import array_digest, edition
from lsvi_jax.primitives.products import most_of_any_run

if TYPE_CHECKING:
    from gymnasium import Env

# The run's instance and seed, and the episode from 1, or 0 if unknown. Instance IDLE is not played.
Origin = UInt32[Array, " 3"]
Tile = list["Env | None"]
IDLE, _RESET = np.uint32(2**32 - 1), np.uint32(2**32 - 2)  # both also stand in an action's place
_EPISODE, _SEED, _COUNT, _ACTIONS = 2, 3, 4, 5  # the places in a journal, which an origin begins
_PROBES = 4


class Step(NamedTuple):
    observation: PyTree
    reward: PyTree
    terminated: PyTree
    truncated: PyTree
    available: PyTree  # None unless the environment gives masks


class Position(NamedTuple):
    """A simulator's state."""

    journal: UInt32[Array, " entries"]
    last: Step


class Host:
    """Makes, steps and closes the copies of one environment."""

    def __init__(
        self,
        make: Callable[[], "Env"],
        arguments: dict[str, str],
        actions: range,
        horizon: int,
        repeat: int,
    ) -> None:
        self.make, self.arguments, self.actions = make, arguments, actions
        self.horizon, self.repeat = horizon, repeat
        first = self._probe(together=False)
        self._digest = _digest(first)
        # It must do the same whatever its copy has played before, and whatever plays beside it.
        self.repeatable = _digest(self._probe(together=True)) == self._digest
        masked = any(step.available is not None for step in first)
        seen = jax.tree.map(lambda *xs: _narrow(np.stack(xs)), *(x.observation for x in first))
        mask = np.ones(len(actions), bool) if masked else None
        self.blank = Step(seen, np.float32(0), np.True_, np.False_, mask)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        local = "_tiles", "_lock", "_watchers", "_call", "_failure", "is_stale"
        return {name: x for name, x in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._tiles: list[tuple[Hashable, Tile]] = []  # those not being stepped, and where they are
        self._lock, self._watchers, self._call = threading.Lock(), 0, jax.jit(self._traced_call)
        self._failure: BaseException | None = None
        weakref.finalize(self, _close, self._tiles)

    @functools.cached_property
    def is_stale(self) -> bool:
        """Whether this process has other code for it than the one that sent it."""
        return self.repeatable and _digest(self._probe(together=False)) != self._digest

    def _probe(self, together: bool) -> list[Step]:
        """Play fixed episodes: in turn on one copy, or side by side on a copy each."""
        envs = [self.make() for _ in range(_PROBES if together else 1)]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ValueError("env must make a new environment in each call, not return the same")

        def episode(env: "Env", seed: int) -> Iterator[Step]:
            rng = np.random.default_rng(seed)
            yield (step := self._reset(env, seed))
            for _ in range(self.horizon):
                allowed = np.ones(len(self.actions)) if step.available is None else step.available
                if step.terminated or step.truncated or not allowed.any():
                    return
                yield (step := self._step(env, int(rng.choice(np.flatnonzero(allowed)))))

        episodes = [episode(envs[seed % len(envs)], seed) for seed in range(_PROBES)]
        try:
            begun = [[next(steps)] if together else [] for steps in episodes]
            return [x for pair in zip(begun, episodes, strict=True) for xs in pair for x in xs]
        finally:
            _close([(None, [*envs])])

    def _reset(self, env: "Env", seed: int) -> Step:
        seen, info = env.reset(seed=seed)
        return Step(_arrays(seen), 0.0, False, False, _mask(info))

    def _step(self, env: "Env", action: int) -> Step:
        total, left = 0.0, self.repeat
        while True:
            seen, reward, terminated, truncated, info = env.step(self.actions[action])
            total, left = total + float(reward), left - 1
            if terminated or truncated or not left:
                return Step(_arrays(seen), total, bool(terminated), bool(truncated), _mask(info))

    # The simulator's functions.

    def reset(self, key: PRNGKeyArray, origin: Origin | None = None) -> Position:
        origin = jnp.zeros(3, jnp.uint32) if origin is None else origin
        seed = jax.random.bits(key, (1,), jnp.uint32) >> 1
        journal = jnp.concatenate([origin, seed, jnp.zeros(1 + self.horizon, jnp.uint32)])
        return self._moved(journal, origin[0] != IDLE, _RESET)

    def step(
        self, key: PRNGKeyArray, state: Position, action: Array, h: Array
    ) -> tuple[Position, Array, Array]:
        live = ~(state.last.terminated | state.last.truncated)
        if state.last.available is not None:  # a run that has failed may choose anything
            live &= state.last.available[action]
        state = self._moved(state.journal, live, jnp.asarray(action, jnp.uint32))
        return state, state.last.reward, state.last.terminated

    def _moved(self, journal: Array, live: Bool[Array, ""], command: Array | np.uint32) -> Position:
        with edition(None):  # JAX reuses the trace, and so a sweep reuses its compilation
            return self._call(jnp.append(journal, jnp.where(live, command, IDLE)))

    def _traced_call(self, request: Array) -> Position:
        still = Position(request[:-1], jax.tree.map(jnp.asarray, self.blank))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), still)
        call = functools.partial(jax.pure_callback, self._serve, shapes, vmap_method="expand_dims")
        return lax.cond(most_of_any_run(request[-1] != IDLE), call, lambda _: still, request)

    # What they call.

    def _serve(self, request: Array) -> Position:
        rows = np.array(request).reshape(-1, request.shape[-1])
        found = jax.tree.map(lambda x: np.full((len(rows), *x.shape), x), self.blank)
        try:
            self._advance(rows[:, :-1], rows[:, -1], found)
        except BaseException as error:  # JAX would keep only its text
            with self._lock:
                if not self._watchers:
                    raise
                self._failure = self._failure or error
        lead, moved = request.shape[:-1], Position(rows[:, :-1], found)  # pyright: ignore[reportArgumentType]
        return jax.tree.map(lambda x: x.reshape((*lead, *x.shape[1:])), moved)

    def _advance(self, journals: np.ndarray, commands: np.ndarray, found: Step) -> None:
        """Carry out each run's command. Write it in its journal, and what followed in `found`."""
        live, steps = np.flatnonzero(commands != IDLE), []
        starting = _RESET in commands
        with self._lock:
            place = _before_reset(journals, 0) if starting else journals.tobytes()
            at = next((i for i, (known, _) in enumerate(self._tiles) if known == place), None)
            envs: Tile = [None] * len(journals) if at is None else self._tiles.pop(at)[1]
        place = None
        try:
            for i, command in zip(live.tolist(), commands[live].tolist(), strict=True):
                if self._failure is not None:
                    return
                steps.append(self._obey(envs, i, journals, command))
            _write(steps, found, live)
            if not starting:
                journals[live, _ACTIONS + journals[live, _COUNT]] = commands[live]
                journals[live, _COUNT] += 1
            over = found.terminated | found.truncated | (journals[:, _COUNT] == self.horizon)
            place = _before_reset(journals, 1) if over.all() else journals.tobytes()
        finally:
            with self._lock:
                self._tiles.append((place, envs))
                if len(self._tiles) > _most_tiles():  # the oldest are those of finished runs
                    _close([self._tiles.pop(0)])

    def _obey(self, envs: Tile, i: int, journals: np.ndarray, command: int) -> Step:
        try:
            if (env := envs[i]) is not None and command < len(self.actions):
                return self._step(env, command)
            env = envs[i] = self.make() if env is None else env
            step = self._reset(env, int(journals[i, _SEED]))
            for action in _played(journals[i], command):
                step = self._step(env, action)
            return step
        except Exception as error:
            instance, seed, episode, reset = journals[i, :_COUNT].tolist()
            run = f"seed {seed}{f' on instance {instance}' * bool(instance)}"
            actions = [self.actions[a] for a in _played(journals[i], command)]
            error.add_note(
                f"The environment raised this{f' in episode {episode} of {run}' * bool(episode)}: "
                f"reset(seed={reset}), then the actions {actions}"
            )
            raise

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with self._lock:
            self._watchers += 1
        try:
            yield
            if self._failure is not None:
                raise self._failure
        except BaseException as error:
            self._failure = self._failure or error  # which stops the other threads' tiles too
            raise
        finally:
            with self._lock:
                self._watchers -= 1
                if not self._watchers:
                    self._failure = None
                    _close(self._tiles)


@contextlib.contextmanager
def hosting(hosts: Iterable[Host | None]) -> Iterator[None]:
    """Raise what an environment raises inside. The last to leave closes the environments.

    After an exception every episode ends at once, so nothing computed inside may be used.
    """
    with contextlib.ExitStack() as stack:
        for host in filter(None, hosts):
            stack.enter_context(host.watched())
        yield


@functools.cache
def _most_tiles() -> int:
    return (joblib.cpu_count() + 1) * jax.local_device_count()


def _before_reset(journals: np.ndarray, later: int) -> Hashable:
    """Name a tile between two episodes, so that each run gets its own environment back."""
    episode = int(journals[0, _EPISODE])
    return (journals[:, :_EPISODE].tobytes(), episode + later) if episode else len(journals)


def _played(journal: np.ndarray, command: int) -> list[int]:
    return [] if command == _RESET else [*journal[_ACTIONS:][: journal[_COUNT]].tolist(), command]


def _close(tiles: list[tuple[Hashable, Tile]]) -> None:
    while tiles:
        for env in tiles.pop()[1]:
            if env is not None:
                env.close()


def _arrays(seen: object) -> PyTree:
    """Copy an observation, since its array may be written to again. Text becomes None."""
    if isinstance(seen, np.ndarray) or not isinstance(seen, tuple | Mapping):
        return array if (array := np.array(seen)).dtype.kind in "biuf" else None
    if isinstance(seen, Mapping):
        return {name: _arrays(x) for name, x in seen.items()}
    return getattr(seen, "_make", tuple)(map(_arrays, seen))


def _mask(info: Mapping[str, object]) -> np.ndarray | None:
    return np.array(info["action_mask"], bool) if "action_mask" in info else None


def _narrow(stack: np.ndarray) -> np.ndarray:
    with jax.enable_x64(False):  # JAX's own threads, which make the calls, may have it off
        return np.zeros(stack.shape[1:], jax.dtypes.canonicalize_dtype(stack.dtype))


def _digest(steps: list[Step]) -> list[str]:
    return list(map(array_digest, jax.tree.leaves(steps)))


def _write(steps: list[Step], found: Step, rows: np.ndarray) -> None:
    def write(table: np.ndarray, *values: np.ndarray) -> None:
        table[rows] = np.array(values).astype(table.dtype, casting="same_kind", copy=False)

    if found.available is not None:
        everything = found.available[0].copy()
        steps = [x._replace(available=everything) if x.available is None else x for x in steps]
    try:
        jax.tree.map(write, found, *steps)
    except (ValueError, TypeError) as error:
        raise ValueError(
            "the environment's observations and action masks must keep the structure, shapes and "
            f"kinds of number that they had in its first episodes: {error}"
        ) from error
