"""What a run is made of, and what a user adds to it.

An `Observer` watches the episodes. An `Interaction` takes their place, and its rounds are played
by the functions at the end of this file.
"""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm, make_pytree
from lsvi_jax.checks import whole_number
from lsvi_jax.models.host import IDLE, Host
from lsvi_jax.models.prepare import Model, is_model
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.task import Task, Trajectory

Records = dict[str, Array]
PADDING = IDLE  # the instance number of the runs that fill up a tile


class Episode(NamedTuple):
    """All that happened in one episode of one run."""

    number: Int[Array, ""]  # from 1, as in a result's `episode`
    task: Task
    agent: Algorithm  # with this run's values from the grid
    state: PyTree  # the agent's, before the episode
    plan: Plan  # that was followed
    replanned: Bool[Array, ""]  # whether that plan was made for this episode
    trajectory: Trajectory
    next_state: PyTree
    regret: Float[Array, ""]  # exact, of this episode alone; 0 in a simulator
    true_states: tuple[PyTree, PyTree]  # the environment's own, before and after each step


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
@dataclasses.dataclass(frozen=True, eq=False)
class Observer:
    """Subclass this to record a quantity that needs a memory, such as a running sum.

    Fields are arrays, or pytrees of them, unless declared `static`. The methods describe one run
    in ordinary JAX, with float64 on, and cannot change the run.
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        pytree(cls)

    def init(self, task: Task, agent: Algorithm, state: PyTree) -> PyTree:
        """Return the memory before the first episode: any pytree of arrays.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            agent: the algorithm, with this run's values from the grid.
            state: the agent's, before any data.
        """
        return None

    def update(self, memory: PyTree, episode: Episode) -> PyTree:
        """Return the memory after an episode. It is called for every episode.

        Args:
            memory: what `init` or the last `update` returned.
            episode: has its `number`, `task`, `agent`, `state`, `plan`, `replanned`, `trajectory`,
                `next_state`, `regret` and `true_states`.
        """
        return memory

    def record(self, memory: PyTree, episode: Episode) -> Mapping[str, ArrayLike]:
        """Return named arrays. It is called after `update`, for the recorded episodes only.

        Args:
            memory: what `update` returned for this episode.
            episode: as in `update`.
        """
        raise NotImplementedError


class FunctionObserver(Observer):
    function: Callable[[Episode], Mapping[str, ArrayLike]] = static()

    def record(self, memory: PyTree, episode: Episode) -> Mapping[str, ArrayLike]:
        return self.function(episode)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
@dataclasses.dataclass(frozen=True, eq=False)
class Interaction:
    """Subclass this, declare the fields as in a dataclass, and write `init` and `step`.

    An interaction stands wherever an env does, and `episodes` then counts its rounds. A field
    holds a model, a number or any pytree of arrays, and can go on a grid. Declare any other with
    `static`. The methods describe one run in ordinary JAX, and are called with float64 on.
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        for name in ("__repr__", "__eq__", "__hash__"):  # a dataclass's own would go through arrays
            setattr(cls, name, getattr(cls, name))
        make_pytree(cls)

    def __post_init__(self) -> None:
        """A number takes its field's type, so that 2 and 2.0 are the same experiment."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name, None)
            if not isinstance(value, numbers.Real) or isinstance(value, bool):
                continue
            if field.type in (float, "float"):
                vars(self)[field.name] = float(value)
            elif field.type in (int, "int"):
                vars(self)[field.name] = whole_number(field.name, value, -(2**63), 2**63 - 1)

    def init(self, agent: Algorithm, key: PRNGKeyArray, *, episodes: int) -> PyTree:
        """Return the state before the first round: any pytree of arrays.

        Args:
            agent: the algorithm, with this run's values from the grid.
            key: for any random draws.
            episodes: the most rounds that will be played.
        """
        raise NotImplementedError

    def step(
        self, agent: Algorithm, state: PyTree, key: PRNGKeyArray
    ) -> tuple[PyTree, Mapping[str, ArrayLike]]:
        """Play one round. Return the next state, and named amounts, which are summed over rounds.

        An agent that replans on a schedule is refused unless this asks `agent.plan_is_due`.

        Args:
            agent: the algorithm, with this run's values from the grid.
            state: what `init` or the last `step` returned.
            key: a new one in each round.
        """
        raise NotImplementedError

    def report(self, agent: Algorithm, state: PyTree) -> Mapping[str, ArrayLike]:
        """Optional: return named levels, which are kept as they are, after a recorded round.

        Args:
            agent: the algorithm, with this run's values from the grid.
            state: what that round's `step` returned.
        """
        return {}

    def replace(self, **fields: PyTree) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **fields)

    def _check_seeds(self, seeds: int | list[int]) -> None:
        """Refuse a sweep whose seeds do not suit the fields."""

    @property
    def _steps_per_round(self) -> int | None:
        """Results count steps if the rounds are stretches of one unbroken stream."""
        return None

    def __repr__(self) -> str:
        def brief(value: PyTree) -> str:
            if is_model(value) or isinstance(value, int | float | str | np.generic | None):
                return str(value)
            return f"array{list(value.shape)}" if hasattr(value, "shape") else "…"

        fields = (f"{f.name}={brief(getattr(self, f.name))}" for f in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(fields)})"


def models_in(tree: PyTree) -> list[Model]:
    return [x for x in jax.tree.leaves(tree, is_leaf=is_model) if is_model(x)]


def hosts_in(tree: PyTree) -> list[Host]:
    return [x._host for x in models_in(tree) if isinstance(x, Simulator) and x._host is not None]


class Run(NamedTuple):
    """What stays the same through a run."""

    env: Any  # an Interaction, whose models are prepared
    agent: Algorithm
    stream: UInt32[Array, " 2"]  # the instance's index and the seed: the source of every draw
    observer: Observer | None = None

    @property
    def key(self) -> PRNGKeyArray:
        return jax.random.wrap_key_data(self.stream, impl="threefry2x32")

    @property
    def simulated(self) -> bool:
        return any(isinstance(model, Simulator) for model in models_in(self.env))

    @classmethod
    def axes(cls, axis: int, shared: bool) -> Self:
        """Say where a stack of runs has its axis, as vmap asks. They may all share one env."""
        return cls._make((None if shared else axis, axis, axis, None))

    def each(self, function: Callable[[Array], Array], shared: bool) -> Self:
        """Apply `function` to those arrays of a stack of runs that have that axis."""
        env = self.env if shared else jax.tree.map(function, self.env)
        agent, stream = jax.tree.map(function, (self.agent, self.stream))
        return self._replace(env=env, agent=agent, stream=stream)


# (run, the run's own state, what is common to all runs) -> (its next state, its records)
Function = Callable[[Run, PyTree, PyTree], tuple[PyTree, PyTree]]


def vmapped(function: Function, shared: bool) -> Function:
    return jax.vmap(function, (Run.axes(0, shared), 0, None))


class Rounds(NamedTuple):
    """What a run carries from one round to the next. Checkpoints store it by field name."""

    state: PyTree
    totals: dict[str, Float[Array, "..."]]  # empty at the start; all NaN once one is not finite


def start(run: Run, episodes: int) -> Rounds:
    return Rounds(as_arrays(run.env.init(run.agent, run.key, episodes=episodes)), {})


def play(run: Run, before: Rounds, number: Array) -> tuple[Rounds, None]:
    """Play round `number`, counted from 0."""
    # Counting down keeps these keys apart from those that `init` splits off the same root.
    key = jax.random.fold_in(run.key, ~jnp.asarray(number).astype(jnp.uint32))
    state, amounts = run.env.step(run.agent, before.state, key)
    totals = {k: before.totals.get(k, 0) + jnp.asarray(x, jnp.float64) for k, x in amounts.items()}
    sound = jnp.isfinite(sum(x.sum() for x in totals.values()))
    totals = {name: jnp.where(sound, x, jnp.nan) for name, x in totals.items()}
    return Rounds(as_arrays(state), totals), None


def of_state(run: Run, after: Rounds, done: Array, keep: frozenset[str]) -> Records:
    levels = run.env.report(run.agent, after.state)
    for name in levels.keys() & after.totals.keys():
        raise ValueError(f"both step and report return {name!r}. Give one of them another name")
    return after.totals | as_arrays(dict(levels))


def as_arrays(tree: PyTree) -> PyTree:
    """Give Python numbers a definite dtype, as a checkpoint will."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)
