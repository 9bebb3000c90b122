"""Which of JAX's remembered traces still hold, given that a user may have edited code since."""

import contextlib
import inspect
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from lsvi_jax.backends.internals import user_context

# JAX remembers the trace of a jitted function or a loop's body, although a global that it read may
# have changed since. Within `edition(value)` it trusts only traces made under the same value.
edition = user_context()
# Stands for one call of `sweep`, `compare` or `tune`, during which the user's code does not change.
this_call: ContextVar[object | None] = ContextVar("this_call", default=None)


def edition_of(*arguments: Any) -> contextlib.AbstractContextManager[Any]:
    """Let a function of ours reuse old traces, if its arguments lead to no code of the user's."""
    reusable = edition.value is not None and is_built_in(jax.tree.structure(arguments))
    return edition(None) if reusable else contextlib.nullcontext()


def is_built_in(structure: Any, *allowed: type) -> bool:
    """Say whether a pytree has no class and no function of the user's, so that none can change."""
    return _is_ours(structure.node_data(), allowed) and all(
        is_built_in(child, *allowed) for child in structure.children()
    )


def _is_ours(value: Any, allowed: tuple[type, ...]) -> bool:
    if isinstance(value, tuple | list):
        return all(_is_ours(x, allowed) for x in value)
    if not isinstance(value, type):
        plain = bool | int | float | str | np.generic | np.dtype | jax.ShapeDtypeStruct | None
        return isinstance(value, (plain, *allowed))
    members = (x for base in value.__mro__ for name, x in vars(base).items() if name[:2] != "__")
    homes = {x.__globals__.get("__name__") for x in members if inspect.isfunction(x)}
    homes |= {base.__module__ for base in value.__mro__}
    return {str(x).partition(".")[0] for x in homes} <= {"lsvi_jax", "builtins", "collections"}
