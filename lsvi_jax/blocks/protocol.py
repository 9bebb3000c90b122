"""What an algorithm is: traced fields with their valid ranges, static options, and methods."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable
from typing import ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from lsvi_jax.blocks.plan import Plan
from lsvi_jax.checks import real_array
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.primitives.pytrees import Scalar, static
from lsvi_jax.task import Task, Trajectory

T = TypeVar("T")


class Range(NamedTuple):
    """The values that a field may take: `words` for a message, and a test of each entry."""

    words: str
    holds: Callable[[np.ndarray], np.ndarray]
    whole: bool = False  # smoothing would leave the whole numbers, so these are never tuned
    limits: tuple[float, float] | None = None  # smoothing and tuning stay within these


POSITIVE = Range("positive", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Range("zero or positive", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = Range("between 0 and 1", lambda x: (x >= 0) & (x <= 1), limits=(0.0, 1.0))
OPEN_PROBABILITY = Range(
    "strictly between 0 and 1", lambda x: (x > 0) & (x < 1), limits=(0.0, 1 - 1e-9)
)
FRACTION = Range("above 0 and at most 1", lambda x: (x > 0) & (x <= 1), limits=(0.0, 1.0))
ABOVE_ONE = Range("above 1", lambda x: (x > 1) & (x < np.inf), limits=(1 + 1e-9, np.inf))
ANY = Range("a number or +infinity", lambda x: x > -np.inf)
REAL = Range("a number", lambda x: x >= -np.inf)
COUNT = Range(
    "a whole number from 1 to 2³⁰", lambda x: (x >= 1) & (x <= 2**30) & (x == x.round()), True
)


class Default(float):
    """A default for rewards of about 1. `Algorithm.in_units` turns it into a task's units."""

    __str__ = float.__repr__

    def __repr__(self) -> str:
        return f"Default({self})"


class TracedField(NamedTuple):
    """What a traced field accepts. One declared without `traced` takes any pytree of arrays."""

    valid: Range = REAL
    per_step: bool = False
    any_shape: bool = True
    optional: bool = True


def traced(*, default: T, valid: Range, per_step: bool = False, kw_only: bool = False) -> T:
    """Declare a field that holds one number, whose range is checked.

    Args:
        default: its value unless one is given. If that is None, the field may be left unset.
        valid: its range, such as `POSITIVE`. A `COUNT` is never smoothed or tuned.
        per_step: hold one number for each step instead, [H].
        kw_only: accept it only by name.
    """
    metadata = {"traced": TracedField(valid, per_step, False, default is None)}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


def traced_fields(agent: "Algorithm | type[Algorithm]") -> dict[str, TracedField]:
    """Return the fields that grids and gradients can vary without compiling again."""
    fields = (f for f in dataclasses.fields(agent) if not f.metadata.get("static"))
    return {f.name: f.metadata.get("traced", TracedField()) for f in fields}


def continuous_fields(agent: "Algorithm") -> dict[str, TracedField]:
    """Return the traced fields that can be smoothed: no whole numbers, booleans or containers."""
    types = {f.name: f.type for f in dataclasses.fields(agent)}

    def is_continuous(name: str, field: TracedField) -> bool:
        value = getattr(agent, name)
        if field.valid.whole or (field.any_shape and types[name] in (int, "int")):
            return False
        return value is None or (jax.tree_util.all_leaves([value]) and _is_real(value))

    return {name: x for name, x in traced_fields(agent).items() if is_continuous(name, x)}


def _is_real(leaf: PyTree) -> bool:
    return not hasattr(leaf, "dtype") or jnp.issubdtype(leaf.dtype, jnp.floating)


def map_reals(function: Callable[[Array], ArrayLike], tree: T) -> T:
    """Apply `function` to the leaves, except arrays of integers or booleans."""
    return jax.tree.map(lambda x: function(x) if _is_real(x) else x, tree)


def checked_value(name: str, field: TracedField, value: PyTree) -> PyTree:
    """Return a field's value, with its real numbers in float64. Traced values cannot be checked."""
    if (value is None and field.optional) or isinstance(value, Default):
        return value
    try:
        if field.any_shape and isinstance(value, bool):
            raise TypeError(f"{name} must hold real numbers, not {value}")
        if field.any_shape and not _is_one_real_array(value):
            return jax.tree.map(functools.partial(_checked_leaf, name), value)
        if is_traced(value):
            array = jnp.asarray(value)
            return array if _is_real(array) else array.astype(float)
        array = real_array(name, value, infinite=True)
    except TypeError as error:
        hint = f". Declare any other field as {name}: ... = lj.static(default=...)"
        raise TypeError(f"{error}{hint * field.any_shape}") from None
    if not np.all(fine := field.valid.holds(array)):
        raise ValueError(f"{name} must be {field.valid.words}, not {array[~fine][0]:g}")
    return array if array.ndim else float(array)


def _is_one_real_array(value: PyTree) -> bool:
    """Say whether `value` spells an array of reals, as numbers in lists or in tuples do."""
    if type(value) not in (list, tuple):
        is_leaf = jax.tree_util.all_leaves([value])
        return is_leaf and (isinstance(value, np.number) or _is_real(value))
    items = jax.tree.leaves(value, is_leaf=lambda x: type(x) not in (list, tuple))
    if not jax.tree_util.all_leaves(items):
        return False
    if type(value) is list:
        shapes = {np.shape(x) for x in items}
        return shapes <= {()} or (len(shapes) == 1 and all(map(_is_real, items)))
    rows = {jax.tree.structure(row).num_leaves for row in value}
    return len(rows) <= 1 and not any(map(np.ndim, items))


def _checked_leaf(name: str, leaf: PyTree) -> PyTree:
    if is_traced(leaf):
        return leaf
    array = np.array(leaf)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} must hold real numbers, not {leaf!r:.60}")
    array = array.astype(np.float64) if _is_real(array) else array
    array.flags.writeable = False
    return array


def make_pytree(cls: type) -> None:
    """Make `cls` a frozen dataclass, and a pytree of its traced fields."""
    # A subclass may give a new default, even without an annotation. The field keeps its kind.
    for old in dataclasses.fields(cls):
        value = vars(cls).get(old.name, old)
        if not isinstance(value, dataclasses.Field | property):
            cls.__annotations__.setdefault(old.name, old.type)
            new = dataclasses.field(default=value, kw_only=bool(old.kw_only), metadata=old.metadata)
            setattr(cls, old.name, new)
    dataclasses.dataclass(frozen=True)(cls)

    # The fields are read on each call: a class sent to a cluster gets them only after this.
    def flatten(agent: object) -> tuple[PyTree, Hashable]:
        leaves = {name: getattr(agent, name) for name in traced_fields(cls)}
        leaves |= {name: float(x) for name, x in leaves.items() if isinstance(x, Default)}
        children = [(jax.tree_util.GetAttrKey(name), x) for name, x in leaves.items()]
        names = [f.name for f in dataclasses.fields(cls) if f.name not in leaves]
        names += ["_defaults"] * bool(getattr(agent, "_defaults", ()))
        return children, tuple((name, getattr(agent, name)) for name in names)

    def unflatten(options: PyTree, children: PyTree) -> object:
        # Skips the checks: a gradient or an optimiser's state has an agent's structure too.
        agent = object.__new__(cls)
        vars(agent).update(options, **dict(zip(traced_fields(cls), children, strict=True)))
        return agent

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


@dataclass_transform(frozen_default=True, field_specifiers=(traced, static, dataclasses.field))
@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Subclass this, declare the fields as in a dataclass, and write `init`, `plan` and `update`.

    A field is traced: it holds numbers, or any pytree of arrays, that reach the methods as JAX
    arrays. So a number can go on a grid or be tuned. Declare any other field with `static`. The
    methods describe one run in ordinary JAX. A sweep calls them with float64 on: in each episode
    `plan`, and afterwards `update`.
    """

    # Whether a plan costs many episodes' work, and comes at times that differ from run to run.
    _rare_long_plans: ClassVar[bool] = False
    # The fields that hold a `Default`, or a multiple of one that tree arithmetic has made.
    _defaults: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        make_pytree(cls)

    def __post_init__(self) -> None:
        for name, field in traced_fields(self).items():
            object.__setattr__(self, name, checked_value(name, field, getattr(self, name)))
        marked = (k for k in traced_fields(self) if isinstance(getattr(self, k), Default))
        vars(self)["_defaults"] = tuple(marked)

    def init(self, task: Task, *, episodes: int) -> PyTree:
        """Return the state before any data: any pytree of arrays.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            episodes: the most that will be played.
        """
        raise NotImplementedError

    def plan(self, task: Task, state: PyTree, key: PRNGKeyArray, /) -> Plan:
        """Return the plan for the next episode. What `update` needs of it goes in `plan.extra`.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            state: what `init` or the last `update` returned.
            key: for any random draws.
        """
        raise NotImplementedError

    def update(
        self, task: Task, state: PyTree, trajectory: Trajectory | PyTree, plan: Plan, /
    ) -> PyTree:
        """Return the state after an episode that followed `plan`, with the same shapes.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            state: what `init` or the last `update` returned.
            trajectory: what the episode showed. An `Interaction` may pass other feedback.
            plan: the one that it followed.
        """
        raise NotImplementedError

    def plan_is_due(self, task: Task, state: PyTree, plan: Plan) -> ArrayLike:
        """Optional: say whether to plan again, or to follow `plan` for one more episode.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            state: what `init` or the last `update` returned.
            plan: the one in force.
        """
        return True

    def act(
        self,
        plan: Plan,
        step: ArrayLike,
        state: ArrayLike,
        key: PRNGKeyArray,
        *,
        available: ArrayLike | None = None,
        observation: ArrayLike | None = None,
    ) -> Array:
        """Return the action that a plan takes.

        Args:
            plan: from `plan`.
            step: h, counted from 0.
            state: its index or, in a simulator, its features [A,d].
            key: for ties and random actions.
            available: the state's allowed actions, [A], in a simulator that has a mask.
            observation: the state's observation, in a simulator that has them.
        """
        u = jax.random.uniform(key, (), jnp.float32)
        return plan.act(step, plan.view(state, available, observation), u)

    def check(self, task: Task) -> None:
        """Raise a ValueError if this algorithm does not suit the task. Overrides call this too."""
        for name, field in traced_fields(self).items():
            value = getattr(self, name)
            if value is None or field.any_shape:
                continue
            if field.per_step and np.shape(value) != (task.horizon,):
                raise ValueError(
                    f"{name} needs one value for each of the {task.horizon} steps, "
                    f"not shape {np.shape(value)}"
                )
            if not field.per_step and np.ndim(value):
                raise ValueError(
                    f"{name} must be one number, not shape {np.shape(value)}. "
                    f"To try several, pass grid={{{name!r}: [...]}} to sweep, or map lj.run over "
                    "them with jax.vmap"
                )

    def replace(self, **fields: PyTree) -> Self:
        """Return a copy with some fields changed."""
        new = dataclasses.replace(self, **fields)
        kept = {*self._defaults} - fields.keys() | {*new._defaults}
        vars(new)["_defaults"] = tuple(name for name in traced_fields(new) if name in kept)
        return new

    def in_units(self, task: Task) -> Self:
        """Return a copy whose defaults are numbers in the units of a task's rewards.

        The built-in agents do this themselves. A number that you gave stays as it is.

        Args:
            task: the problem, such as `mdp.task`.
        """
        if not self._defaults:
            return self
        new = self._as_given(self._defaults)
        units = self._units(task).items()
        vars(new).update({k: getattr(new, k) * x for k, x in units if k in self._defaults})
        return new

    def _units(self, task: Task) -> dict[str, Scalar]:
        """Return the factor of each field that has a `Default`."""
        return {}

    def _with_ridge(self, task: Task, **units: Scalar) -> dict[str, Scalar]:
        """Add the ridge's factor, which makes up for a default scale and for no given one."""
        return units | {"ridge": task.rarity if units.keys() <= {*self._defaults} else 1}

    def _as_given(self, names: Collection[str]) -> Self:
        """Return a copy in which these fields mean what they say. Nothing is checked."""
        new = jax.tree.map(lambda x: x, self)
        vars(new)["_defaults"] = tuple(name for name in self._defaults if name not in names)
        return new

    def _as_released(self) -> Self:
        """Return this agent with the default method of work that lacks `scaled_defaults`."""
        return self

    @property
    def keeps_plans(self) -> bool:
        """Whether a plan can outlast its episode."""
        return overrides(self, "plan_is_due")


def overrides(agent: Algorithm, method: str, base: type[Algorithm] = Algorithm) -> bool:
    return getattr(type(agent), method) is not getattr(base, method)
