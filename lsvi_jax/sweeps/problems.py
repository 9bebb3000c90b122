"""What is given as `env`, checked and numbered: models or interactions, a family, or a function."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

import jax
import numpy as np

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import real_array
from lsvi_jax.models.parametric import (
    Make,
    by_instance,
    made_at,
    names_taken,
    require_callable_with,
    sharing_code,
)
from lsvi_jax.models.prepare import Model, is_model, prepared, stack_size
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.digest import Memo
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.primitives.pytrees import by_path, signature, stacked, without_keys
from lsvi_jax.results.config import Config, vars_of
from lsvi_jax.runs.interaction import Interaction, models_in
from lsvi_jax.runs.loop import Episodes, is_episodic
from lsvi_jax.runs.mistakes import require_methods
from lsvi_jax.task import Task

Problem = Model | Interaction
# A problem, a family of equally shaped ones, or a function that makes either from named parameters.
Env = Problem | Sequence[Problem] | Callable[..., Problem | Sequence[Problem]]


def is_family(env: object) -> bool:
    if is_model(env):
        return stack_size(env) is not None
    return isinstance(env, Iterable) and not isinstance(env, str | Interaction)


def members_of(env: Any) -> list[Any]:
    """Return one problem, or the instances of a family, as a checked list."""
    if is_model(env) and (size := stack_size(env)) is not None:
        on_host = jax.device_get(env)
        return [jax.tree.map(lambda x, i=i: x[i], on_host) for i in range(size)]
    members = list(env) if is_family(env) and isinstance(env, Iterable) else [env]
    if not members:
        raise ValueError("env is an empty sequence; give at least one model")
    first = shape_of(as_interaction(members[0]))
    for i, member in enumerate(members[1:], 1):
        if (shape := shape_of(as_interaction(member))) != first:
            raise ValueError(
                f"instances must have equal shapes, but instance 0 has {first} and instance {i} "
                f"has {shape}. Sweep them separately"
            )
    return members


def as_interaction(problem: object) -> Interaction:
    """Return a problem as the loop takes it."""
    if not isinstance(problem, Problem):
        raise TypeError(
            "env must be a LinearMDP, a Simulator, an instance of your own subclass of "
            f"lj.Interaction, or a sequence of them, not {problem!r:.60}"
        )
    for model in models_in(problem):
        if isinstance(model, Simulator):
            prepared(model, solved=False)  # traces it again, since what it reads may have changed
    if not isinstance(problem, Interaction):
        return Episodes(problem)
    require_methods(problem, ("init", "step"))
    fields = jax.tree.map(lambda x: None if is_model(x) else x, problem, is_leaf=is_model)
    for name, leaf in by_path(fields).items():
        if not isinstance(leaf, int | float) and getattr(leaf, "dtype", "O") in ("O", object):
            raise TypeError(
                f"{type(problem).__name__}.{name} must hold models or numbers, not {leaf!r:.60}. "
                "Declare any other field with lj.static()"
            )
    return problem


def shape_of(env: Interaction) -> dict[str, Any]:
    """Return what the instances of a family have in common."""
    kind = {} if type(env) is Episodes else {"type": type(env).__name__}
    if not isinstance(env, Episodes):
        return kind
    return kind | {k: getattr(env.env.task, k) for k in ("states", "actions", "dim", "horizon")}


def check_agent(agent: object, problems: Iterable[Problem]) -> None:
    if not isinstance(agent, Algorithm):
        raise TypeError(
            f"agent must be an agent such as LSVIUCB(), or an instance of your own subclass of "
            f"lj.Algorithm, not {agent!r:.60}"
        )
    require_methods(agent, ("init", "plan", "update"))
    # Of several models in an interaction, only its own code knows which the agent meets.
    tasks = (models[0].task for models in map(models_in, problems) if len(models) == 1)
    for task in {signature(task): task for task in tasks}.values():
        agent.check(task)


def ready(tree: Any, *, solved: bool = True) -> Any:
    """Return inputs as a compiled loop takes them: models prepared, and NumPy for what is known."""

    def array(x: Any) -> Any:
        return x if is_traced(x) else np.asarray(x).view()  # a view, as `unshared` explains

    return jax.tree.map(array, without_keys(prepared(tree, solved=solved)))


_scaled_defaults = ContextVar("scaled_defaults", default=True)


@contextlib.contextmanager
def with_defaults_of(stored: Config | None) -> Iterator[None]:
    """Let work that was stored before defaults had units carry on with the numbers that it had."""
    token = _scaled_defaults.set(_scaled_defaults.get() and (not stored or stored.scaled_defaults))
    try:
        yield
    finally:
        _scaled_defaults.reset(token)


def _in_units_of_one(node: Any) -> Any:
    if isinstance(node, Task):
        one = np.ones_like(node.rarity)
        return dataclasses.replace(node, reward_unit=one, reward_bound=node.max_reward, rarity=one)
    if isinstance(node, Simulator):  # nor was it held to its max_reward, or were its moves counted
        node, task = (
            copy.copy(node),
            dataclasses.replace(_in_units_of_one(node.task), one_hot=False),
        )
        unlimited = np.full_like(node.max_reward, np.inf)
        vars(node).update(task=task, max_reward=unlimited)
    return node


@dataclasses.dataclass(frozen=True)
class Problems:
    """Problem i is row i // len(members) of member i % len(members). A stack stays stacked."""

    members: list[Interaction]
    rows: int | None = None  # in each member, if they are stacks
    scaled_defaults: bool = dataclasses.field(default_factory=_scaled_defaults.get)

    @classmethod
    def of(cls, made: Sequence[Any]) -> Self:
        """Number the instances of several envs, by instance first."""
        sizes = {stack_size(env) if is_model(env) else None for env in made}
        if None not in sizes and len(sizes) == 1:
            return cls(list(map(as_interaction, made)), sizes.pop())
        members = (one for row in by_instance(map(members_of, made)) for one in row)
        wrapped = [x if isinstance(x, Interaction) else Episodes(x) for x in members]
        return cls(sharing_code(wrapped))

    def __len__(self) -> int:
        return len(self.members) * (self.rows or 1)

    @property
    def episodic(self) -> bool:
        return is_episodic(self.members[0])

    @functools.cached_property
    def alike(self) -> list[np.ndarray]:
        """The problems of each structure, which can share a compilation."""
        found = defaultdict(list)
        for i in range(len(self.members)):
            found[signature(self._member(i, False))].append(i)
        rows = len(self.members) * np.arange(self.rows or 1)[:, None]
        return [(rows + members).ravel() for members in found.values()]

    @functools.cached_property
    def _ready(self) -> Memo[Interaction]:
        return Memo(2 * len(self.members))

    def _member(self, i: int, solved: bool) -> Interaction:
        """Prepare a member once, however many threads ask. A simulator has nothing to solve."""
        member = self.members[i]
        solved = solved and not all(isinstance(x, Simulator) for x in models_in(member))

        def prepare() -> Interaction:
            found = ready(member, solved=solved)
            if self.scaled_defaults:
                return found
            return jax.tree.map(
                _in_units_of_one, found, is_leaf=lambda x: isinstance(x, Task | Simulator)
            )

        return self._ready.get((i, solved), prepare)

    @functools.cached_property
    def units(self) -> Task | None:
        """A task whose units are arrays over the problems; None if each of them is 1 or unknown.

        Of several models in an interaction, only its own code knows which the agent meets.
        """
        models = [models_in(self._member(i, False)) for i in range(len(self.members))]
        if not self.scaled_defaults or any(len(found) != 1 for found in models):
            return None
        names = "reward_unit", "reward_bound", "rarity", "max_reward"
        tasks = [model.task for (model,) in models]
        units = {k: np.transpose([getattr(x, k) for x in tasks]).ravel() for k in names}
        ones = (units["reward_unit"] == 1) & (units["rarity"] == 1)
        return None if ones.all() else dataclasses.replace(tasks[0], **units)

    def one(self, problem: int, *, solved: bool = True) -> Interaction:
        row, i = divmod(int(problem), len(self.members))
        member = self._member(i, solved)
        return member if self.rows is None else jax.tree.map(lambda x: x[row, ...], member)

    def stack(self, problems: np.ndarray) -> Interaction:
        """Return problems of one structure, along a first axis."""
        if self.rows is None or len(self.members) > 1:
            return stacked([self.one(problem) for problem in problems])
        in_order = (np.diff(problems) == 1).all()  # then no table is copied
        rows = slice(problems[0], problems[-1] + 1) if in_order else problems
        return jax.tree.map(lambda x: x[rows], self._member(0, True))

    def __getstate__(self) -> dict[str, Any]:
        return vars_of(self)  # a worker prepares its own


def parameter_axis(name: str, given: object) -> np.ndarray:
    """Return a parameter's values. Unlike an agent's, whole numbers and text stay what they are."""
    values = given if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    listed = values if isinstance(values, list) else [values]
    texts = {isinstance(x, str) for x in listed}
    if len(texts) != 1:
        raise ValueError(f"{name} must be a non-empty list of distinct numbers or strings")
    if texts == {False} and not all(isinstance(x, bool | np.bool_) for x in listed):
        real_array(f"the grid of {name}", listed, infinite=True)
    axis = np.array(listed)
    if axis.ndim == 1 and len(np.unique(axis)) < len(axis):
        raise ValueError(f"{name} must be a non-empty list of distinct numbers or strings")
    return axis


def fields_of(env: object) -> list[str]:
    """Return the fields that can be set on an interaction, or on a list of them."""
    first = env[0] if isinstance(env, Sequence) and len(env) else env
    fields = dataclasses.fields(first) if isinstance(first, Interaction) else ()
    return [field.name for field in fields if field.init]


def as_function(env: Any) -> Make:
    """Return what makes `env` from its parameters. An interaction's are its fields."""
    return env if callable(env) else functools.partial(_replaced, env)


def _replaced(env: Any, /, **fields: Any) -> Any:
    if not fields:
        return env
    if isinstance(env, Interaction):
        return env.replace(**fields)
    return [x.replace(**fields) for x in env]


def problem_axes(env: Any, grid: Mapping[str, Any], agents: Iterable[Any]) -> dict[str, np.ndarray]:
    """Return the axes of `grid` that `env` takes."""
    fields = {name for agent in agents if isinstance(agent, Algorithm) for name in vars_of(agent)}
    names = (
        names_taken(env, grid, fields) if callable(env) else [*filter(fields_of(env).count, grid)]
    )
    for name in fields.intersection(names):
        raise ValueError(
            f"both env and an agent take {name!r}. Rename env's, to say which is meant"
        )
    if "seed" in names:
        raise ValueError(
            "a result has its own 'seed'. For several instances, let env return a list"
        )
    if callable(env):
        require_callable_with(env, names, "Give its parameters' values in grid")
    return {name: parameter_axis(name, grid[name]) for name in names}


def points_of(axes: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """Return every combination of values, with the last parameter varying fastest."""
    rows = (axis.tolist() if axis.ndim == 1 else list(axis) for axis in axes.values())
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*rows)]


def made_over(make: Make, axes: Mapping[str, np.ndarray]) -> list[Any]:
    return made_at(make, points_of(axes))
