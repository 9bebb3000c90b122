"""Problems that differ only in numbers: a function of named parameters, or a family."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from lsvi_jax.models.prepare import is_model
from lsvi_jax.models.recipes import Recipe, common_recipe
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.precision import is_traced

Make = Callable[..., PyTree]  # returns a problem, or a family of them
Point = Mapping[str, ArrayLike]  # a value for each parameter
T = TypeVar("T")


def names_taken(make: Make, names: Iterable[str], others: Iterable[str] = ()) -> list[str]:
    """Return the `names` that `make` takes. With **kwargs, that is all but the `others`."""
    arguments = inspect.signature(make).parameters.values()
    named = {x.name for x in arguments if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    anything, others = any(x.kind is x.VAR_KEYWORD for x in arguments), set(others)
    return [name for name in names if name in named or (anything and name not in others)]


def require_callable_with(make: Make, names: Iterable[str], remedy: str) -> None:
    names = list(names)
    try:
        inspect.signature(make).bind(**dict.fromkeys(names))
    except TypeError as error:
        call = ", ".join(f"{name}=..." for name in names)
        raise TypeError(
            f"env is a function, but it cannot be called as env({call}): {error}. {remedy}"
        ) from error


def by_instance(families: Iterable[Iterable[T]]) -> list[tuple[T, ...]]:
    """Given a family for each point, return each instance at all the points."""
    listed = [list(family) for family in families]
    if len(set(map(len, listed))) > 1:
        raise ValueError("env must return equally many instances for all values of its parameters")
    return list(zip(*listed, strict=True))


def _member(make: Make, index: int, /, **parameters: ArrayLike) -> PyTree:
    return list(make(**parameters))[index]


def _numbers(value: ArrayLike) -> np.ndarray:
    array = np.array(value)
    fits = array.dtype.kind == "i" and (array == array.astype(np.int32)).all()
    return array.astype(np.int32 if fits else np.float64)


def made_at(make: Make, points: Sequence[Point]) -> list[PyTree]:
    """Return `make(**point)` for each point, a model or a list of them.

    Simulators share their code across every parameter that JAX can trace.
    """
    made = [make(**point) for point in points]
    if not all(isinstance(x, Iterable) and not isinstance(x, str) for x in made):
        return _sharing(make, points, made)
    instances = enumerate(by_instance(made))
    columns = [_sharing(functools.partial(_member, make, i), points, list(x)) for i, x in instances]
    return [[column[at] for column in columns] for at in range(len(points))]


def _sharing(make: Make, points: Sequence[Point], models: list[PyTree]) -> list[PyTree]:
    # A Python environment needs its parameters as numbers.
    if not all(isinstance(model, Simulator) and model._host is None for model in models):
        return models
    recipes: dict[Hashable, Recipe | None] = {}

    def recipe(at: int, traced: list[str]) -> Recipe | None:
        fixed = {name: x for name, x in points[at].items() if name not in traced}
        key = tuple(traced), *(np.array(x).tobytes() for x in fixed.values())
        if key not in recipes:
            like = {name: _numbers(points[at][name]) for name in traced}
            recipes[key] = found = Recipe(functools.partial(make, **fixed), like, models[at]._x64)
            try:
                _ = found.code
            except Exception:  # it works on numbers, so it needs them: for a size, or in an `if`
                recipes[key] = None
        return recipes[key]

    traced: list[str] = []
    for name, value in points[0].items():
        if np.array(value).dtype.kind in "if" and recipe(0, [*traced, name]):
            traced.append(name)
    shared = []
    for at, model in enumerate(models):
        if traced and (found := recipe(at, traced)):
            model = model._made_by(found, {name: _numbers(points[at][name]) for name in traced})
        shared.append(model)
    return shared


def sharing_code(problems: list[T]) -> list[T]:
    """Give one recipe to the simulators in `problems` that differ only in their constants."""
    if len(problems) == 1 or jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        return problems
    leaves, structure = jax.tree.flatten(problems, is_leaf=is_model)
    alike: dict[str, dict[int, Recipe]] = defaultdict(dict)
    for i, model in enumerate(leaves):
        if isinstance(model, Simulator) and not model._stack and not is_traced(model):
            alike[model._recipe.code.form][i] = model._recipe
    families = [recipes for recipes in alike.values() if len(set(recipes.values())) > 1]
    for recipes in families:
        with contextlib.suppress(Exception):  # each can still be compiled by itself
            recipe, values = common_recipe(list(recipes.values()))
            _ = recipe.code
            for i, own in zip(recipes, values, strict=True):
                leaves[i] = leaves[i]._made_by(recipe, leaves[i]._parameters | own)
    return structure.unflatten(leaves) if families else problems
