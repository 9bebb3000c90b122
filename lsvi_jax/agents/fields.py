"""An algorithm's fields: numbers that are traced, with their valid ranges, and static options."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
import numpy as np

from lsvi_jax.checks import real_array
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.primitives.pytrees import static

T = TypeVar("T")


class Range(NamedTuple):
    words: str
    holds: Callable[[np.ndarray], Any]


POSITIVE = Range("positive", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Range("zero or positive", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = Range("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
OPEN_PROBABILITY = Range("strictly between 0 and 1", lambda x: (x > 0) & (x < 1))
FRACTION = Range("above 0 and at most 1", lambda x: (x > 0) & (x <= 1))
ABOVE_ONE = Range("above 1", lambda x: (x > 1) & (x < np.inf))
ANY = Range("a number or +infinity", lambda x: x > -np.inf)
REAL = Range("a number", lambda x: x >= -np.inf)


class Traced(NamedTuple):
    """What a traced field accepts. One declared without `traced` takes any array."""

    valid: Range = REAL
    per_step: bool = False
    any_shape: bool = True
    optional: bool = True


def traced(*, default: Any, valid: Range, per_step: bool = False, kw_only: bool = False) -> Any:
    """Declare one number in a valid range or, with `per_step`, one for each step."""
    metadata = {"traced": Traced(valid, per_step, False, default is None)}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


def traced_fields(agent: Any) -> dict[str, Traced]:
    """Return the fields that grids and gradients can vary without compiling again."""
    plain = getattr(agent, "_plain_static", ())
    fields = (f for f in dataclasses.fields(agent) if not f.metadata.get("static"))
    return {f.name: f.metadata.get("traced", Traced()) for f in fields if f.name not in plain}


def checked(name: str, field: Traced, value: Any) -> Any:
    """Return a hyperparameter's value as floats. Traced values cannot be checked."""
    if value is None and field.optional:
        return None
    if is_traced(value):
        return jax.numpy.asarray(value)
    try:
        if field.any_shape and isinstance(value, bool):
            raise TypeError(f"{name} must hold real numbers, not {value}")
        array = real_array(name, value, infinite=True)
    except TypeError as error:
        hint = f". Declare any other field as {name}: ... = lj.static(default=...)"
        raise TypeError(f"{error}{hint * field.any_shape}") from None
    if not np.all(fine := field.valid.holds(array)):
        raise ValueError(f"{name} must be {field.valid.words}, not {array[~fine][0]:g}")
    return array if array.ndim else float(array)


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
        children = [(jax.tree_util.GetAttrKey(name), getattr(agent, name)) for name in leaves]
        names = (f.name for f in dataclasses.fields(cls) if f.name not in leaves)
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
