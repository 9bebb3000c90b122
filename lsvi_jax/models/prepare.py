"""Give models the tables that a compiled loop reads, so that it does not derive them in each turn.

A prepared model is still a model, with those tables as further leaves. A loop asks of it `task`,
`during(episode, function)` and, of the model then in force, `play(act, key)` and, if that is
finite, `episode_regret(policy)`. A switching model also has `switches_at(episode)`.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import ParamSpec, TypeGuard, TypeVar

import jax

from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.switching import Switching

Model = LinearMDP | Switching | Simulator
P = ParamSpec("P")
T = TypeVar("T")


def is_model(value: object) -> TypeGuard[Model]:
    return isinstance(value, Model)


def prepared(tree: T, *, solved: bool = True) -> T:
    """Return `tree` with every model in it prepared. One that is already stays as it is.

    A concrete model is checked and prepared once, in NumPy, and so is a whole stack of them. A
    traced one is prepared in JAX, in float64 if that is enabled, and holds NaN if it is invalid.

    Solving can take longer than a refusal should. Unless it is `solved`, a model has the same
    structure and shapes, but its regrets and values may be wrong.
    """

    def prepare(x: object) -> object:
        if isinstance(x, LinearMDP) and not solved:
            return x._outline
        return x._prepared if is_model(x) else x

    return jax.tree.map(prepare, tree, is_leaf=is_model)


def stack_size(model: Model) -> int | None:
    """Return how many instances are stacked along the leaves' first axis; None for one model.

    A stack's `_identity` digests all its instances at once.
    """
    if len(shape := model._stack) > 1:
        raise ValueError(
            f"a family is a stack with one axis, not of shape {shape}. Flatten it with "
            f"jax.tree.map(lambda x: x.reshape({math.prod(shape)}, *x.shape[{len(shape)}:]), stack)"
        )
    if shape == (0,):
        raise ValueError("the stack of models is empty; give at least one")
    return shape[0] if shape else None


def named_by_call(make: Callable[P, T]) -> Callable[P, T]:
    """Have a model remember the call that made it, for its repr and for stored results."""

    @functools.wraps(make)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        model = make(*args, **kwargs)
        call = inspect.signature(make).bind(*args, **kwargs)
        call.apply_defaults()
        given = ", ".join(f"{k}={v!r}" for k, v in call.arguments.items() if v is not None)
        object.__setattr__(model, "_source", f"{make.__name__}({given})")
        return model

    return wrapper
