"""Functions for which a back end may have a faster form with the same meaning."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from lsvi_jax.backends.internals import user_context

P = ParamSpec("P")
T = TypeVar("T")
Forms = Mapping[Callable[..., Any], Callable[..., Any]]
# Part of the key of jit's cache, so code traced with one layout's forms never serves another.
_forms = user_context(frozenset())
_as_dict = functools.cache(dict)


def replaceable(function: Callable[P, T]) -> Callable[P, T]:
    """Mark `function` as a specification. It runs as written unless a back end replaces it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return _as_dict(_forms.value).get(call, function)(*args, **kwargs)

    return call


def as_written(function: Callable[P, T]) -> Callable[P, T]:
    """Return a replaceable function's own body, for a form that handles only some cases."""
    return vars(function)["__wrapped__"]


def replaced(forms: Forms) -> AbstractContextManager[None]:
    """Have each function among the keys of `forms` call its value, in this thread."""
    return _forms(frozenset(forms.items()))
