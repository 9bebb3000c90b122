"""An algorithm's fields: numbers that are traced, with their valid ranges, and static options."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from lsvi_jax.checks import real_array
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.primitives.pytrees import static

T = TypeVar("T")


class Range(NamedTuple):
    """The values that a field may take: `words` for a message, and a test of each entry."""

    words: str
    holds: Callable[[Any], Any]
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


class Traced(NamedTuple):
    """What a traced field accepts. One declared without `traced` takes any pytree of arrays."""

    valid: Range = REAL
    per_step: bool = False
    any_shape: bool = True
    optional: bool = True


def traced(*, default: Any, valid: Range, per_step: bool = False, kw_only: bool = False) -> Any:
    """Declare a field that holds one number, whose range is checked.

    Args:
        default: its value unless one is given. If that is None, the field may be left unset.
        valid: its range, such as `POSITIVE`. A `COUNT` is never smoothed or tuned.
        per_step: hold one number for each step instead, [H].
        kw_only: accept it only by name.
    """
    metadata = {"traced": Traced(valid, per_step, False, default is None)}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


def traced_fields(agent: Any) -> dict[str, Traced]:
    """Return the fields that grids and gradients can vary without compiling again."""
    plain = getattr(agent, "_plain_static", ())
    fields = (f for f in dataclasses.fields(agent) if not f.metadata.get("static"))
    return {f.name: f.metadata.get("traced", Traced()) for f in fields if f.name not in plain}


def continuous_fields(agent: Any) -> dict[str, Traced]:
    """Return the traced fields that can be smoothed: no whole numbers, booleans or containers."""
    types = {f.name: f.type for f in dataclasses.fields(agent)}

    def is_continuous(name: str, field: Traced) -> bool:
        value = getattr(agent, name)
        if field.valid.whole or (field.any_shape and types[name] in (int, "int")):
            return False
        return value is None or (jax.tree_util.all_leaves([value]) and _is_real(value))

    return {name: x for name, x in traced_fields(agent).items() if is_continuous(name, x)}


def _is_real(leaf: Any) -> bool:
    return not hasattr(leaf, "dtype") or jnp.issubdtype(leaf.dtype, jnp.floating)


def map_reals(function: Callable[[Any], Any], tree: T) -> T:
    """Apply `function` to the leaves, except arrays of integers or booleans."""
    return jax.tree.map(lambda x: function(x) if _is_real(x) else x, tree)


def checked(agent: T) -> T:
    """Return the agent with NumPy leaves. Values that arrived by tree arithmetic are checked."""
    rebuilt = agent.replace()  # pyright: ignore[reportAttributeAccessIssue]
    return jax.tree.map(lambda x: x if is_traced(x) else np.asarray(x), rebuilt)


def checked_value(name: str, field: Traced, value: Any) -> Any:
    """Return a field's value, with its real numbers in float64. Traced values cannot be checked."""
    if (value is None and field.optional) or isinstance(value, Default):
        return value
    try:
        if field.any_shape and isinstance(value, bool):
            raise TypeError(f"{name} must hold real numbers, not {value}")
        if field.any_shape and not _is_one_real_array(value):
            return jax.tree.map(functools.partial(_as_given, name), value)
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


def _is_one_real_array(value: Any) -> bool:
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


def _as_given(name: str, leaf: Any) -> Any:
    if is_traced(leaf):
        return leaf
    array = np.array(leaf)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} must hold real numbers, not {leaf!r:.60}")
    array = array.astype(np.float64) if _is_real(array) else array
    array.flags.writeable = False
    return array


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, Default) else value


def make_pytree(cls: Any) -> None:
    """Make `cls` a frozen dataclass, and a pytree of its traced fields."""
    # A subclass may give a new default, even without an annotation. The field keeps its kind.
    for old in dataclasses.fields(cls):
        value = vars(cls).get(old.name, old)
        if not isinstance(value, dataclasses.Field | property):
            cls.__annotations__.setdefault(old.name, old.type)
            kept: Any = {"kw_only": old.kw_only, "metadata": old.metadata}
            setattr(cls, old.name, dataclasses.field(default=value, **kept))
    dataclasses.dataclass(frozen=True)(cls)

    # The fields are read on each call: a class sent to a cluster gets them only after this.
    def flatten(agent: Any) -> Any:
        leaves = traced_fields(cls)
        children = [
            (jax.tree_util.GetAttrKey(name), _plain(getattr(agent, name))) for name in leaves
        ]
        names = [f.name for f in dataclasses.fields(cls) if f.name not in leaves]
        names += ["_defaults"] * bool(getattr(agent, "_defaults", ()))
        return children, tuple((name, getattr(agent, name)) for name in names)

    def unflatten(options: Any, children: Any) -> Any:
        # Skips the checks: a gradient or an optimiser's state has an agent's structure too.
        agent = object.__new__(cls)
        vars(agent).update(options, **dict(zip(traced_fields(cls), children, strict=True)))
        return agent

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


@dataclass_transform(frozen_default=True, field_specifiers=(traced, static))
def agent_class(cls: type[T]) -> type[T]:
    """Make every field static that `traced` does not declare, as programs that use this expect."""
    fields = dataclasses.fields(cls)  # pyright: ignore[reportArgumentType]
    cls._plain_static = tuple(f.name for f in fields if not f.metadata)  # pyright: ignore[reportAttributeAccessIssue]
    return cls
