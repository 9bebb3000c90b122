"""Have a model remember the call that made it, for its repr and for stored results."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
Model = TypeVar("Model")


def named_by_call(make: Callable[P, Model]) -> Callable[P, Model]:
    @functools.wraps(make)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Model:
        model = make(*args, **kwargs)
        call = inspect.signature(make).bind(*args, **kwargs)
        call.apply_defaults()
        given = ", ".join(f"{k}={v!r}" for k, v in call.arguments.items() if v is not None)
        object.__setattr__(model, "_source", f"{make.__name__}({given})")
        return model

    return wrapper
