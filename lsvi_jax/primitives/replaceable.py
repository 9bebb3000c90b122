"""Functions for which a back end may have a faster form with the same meaning."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Forms = Mapping[Callable[..., Any], Callable[..., Any]]
_forms: contextvars.ContextVar[Forms | None] = contextvars.ContextVar("forms", default=None)


def replaceable(function: Callable[P, T]) -> Callable[P, T]:
    """Mark `function` as a specification. It runs as written unless a back end replaces it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (_forms.get() or {}).get(call, function)(*args, **kwargs)

    return call


def as_written(function: Callable[P, T]) -> Callable[P, T]:
    """Return a replaceable function's own body, for a form that handles only some cases."""
    return vars(function)["__wrapped__"]


@contextlib.contextmanager
def replaced(forms: Forms) -> Iterator[None]:
    token = _forms.set(forms)
    try:
        yield
    finally:
        _forms.reset(token)
