"""Agents as pytrees: traced hyperparameters with their valid ranges, and static options."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
import numpy as np

from lsvi_jax.checks import real_array
from lsvi_jax.kernels.compilation import is_traced
from lsvi_jax.task import static

T = TypeVar("T")


class Range(NamedTuple):
    words: str
    holds: Callable[[np.ndarray], Any]


POSITIVE = Range("positive", lambda x: (x > 0) & (x < np.inf))
NON_NEGATIVE = Range("zero or positive", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = Range("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
OPEN_PROBABILITY = Range("strictly between 0 and 1", lambda x: (x > 0) & (x < 1))
ABOVE_ONE = Range("above 1", lambda x: (x > 1) & (x < np.inf))
ANY = Range("a number or +infinity", lambda x: x > -np.inf)


def traced(*, default: Any, valid: Range, per_step: bool = False, kw_only: bool = False) -> Any:
    """Declare a hyperparameter that grids and gradients can vary without compiling again."""
    metadata = {"valid": valid, "per_step": per_step}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


def traced_fields(agent: Any) -> dict[str, dataclasses.Field[Any]]:
    return {f.name: f for f in dataclasses.fields(agent) if "valid" in f.metadata}


def checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """Return a hyperparameter's value as floats. Traced values cannot be checked."""
    if value is None and field.default is None:
        return None
    if is_traced(value):
        return jax.numpy.asarray(value)
    array, valid = real_array(field.name, value, infinite=True), field.metadata["valid"]
    if not np.all(fine := valid.holds(array)):
        raise ValueError(f"{field.name} must be {valid.words}, not {array[~fine][0]:g}")
    return array if array.ndim else float(array)


@dataclass_transform(frozen_default=True, field_specifiers=(traced, static))
def agent_class(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree of its traced fields."""
    cls = dataclasses.dataclass(frozen=True)(cls)
    leaves = tuple(traced_fields(cls))
    options = tuple(f.name for f in dataclasses.fields(cls) if f.name not in leaves)  # pyright: ignore[reportArgumentType]

    def flatten(agent: T) -> Any:
        children = [(jax.tree_util.GetAttrKey(name), getattr(agent, name)) for name in leaves]
        return children, tuple(getattr(agent, name) for name in options)

    def unflatten(fixed: Any, children: Any) -> T:
        # Skips the checks: a gradient or an optimiser's state has an agent's structure too.
        agent = object.__new__(cls)
        vars(agent).update(zip(options + leaves, (*fixed, *children), strict=True))
        return agent

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls
