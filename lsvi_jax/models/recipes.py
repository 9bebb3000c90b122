"""Let simulators that do the same share their compilations, whatever their parameters' values."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID, uuid4

import jax
import jax.numpy as jnp
import numpy as np

from lsvi_jax.backends.internals import eval_context, forget_conversion, is_tracer
from lsvi_jax.primitives.digest import Program, array_digest, edition, hashed, this_call
from lsvi_jax.primitives.precision import float64_scope

FUNCTIONS = ("reset", "step", "features", "available", "observe")


def key_and_index() -> tuple[Any, Any]:
    """Return arguments to trace with. Real ones would have to be compiled."""
    key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    return key, jax.ShapeDtypeStruct((), jnp.int32)


@dataclasses.dataclass(eq=False)
class Code:
    """One object for all the simulators whose functions trace alike. Compilations are keyed on it.

    It runs the functions that were traced last: earlier ones may read a global that has changed.
    """

    form: str  # a digest of all but the constants' values
    constants: dict[str, str]  # the digest of each
    settings: dict[str, Any]  # the horizon, and None for each function that the Simulator lacks
    recipe: "Recipe"
    values: dict[str, Any] = dataclasses.field(default_factory=dict)  # of some of the constants


_known: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
# The NumPy constants of the latest call. Held here, they are the ones that it also compiles.
_constants: dict[object, list[np.ndarray]] = {}
_owners: weakref.WeakKeyDictionary[Any, UUID] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """How to make a simulator inside compiled code, from parameters shaped as those in `like`.

    It is a simulator's static part, equal to any other whose functions traced alike.
    """

    make: Callable[..., Any]
    like: Mapping[str, Any]
    x64: bool

    def simulator(self, parameters: Mapping[str, Any]) -> Any:
        if not self.x64:
            narrow = {"float64": np.float32, "int64": np.int32}
            parameters = {
                k: x.astype(narrow[str(x.dtype)]) if str(x.dtype) in narrow else x
                for k, x in parameters.items()
            }
        with jax.enable_x64(self.x64):
            return self.make(**parameters)

    @functools.cached_property
    def code(self) -> Code:
        """Trace the functions as they are now. This compiles nothing."""
        now = _traced(self)
        form = _form(self, now)
        constants = {name: array_digest(x) for name, x in now.constants.items()}
        code = _known.setdefault(hashed(form, constants), Code(form, constants, now.settings, self))
        code.recipe = self
        return code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.code is other.code

    def __hash__(self) -> int:
        return hash(self.code)

    def __repr__(self) -> str:
        return f"Recipe({hashed(self.code.form, self.code.constants)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "code"}


class _Functions(NamedTuple):
    programs: dict[str, Program]  # each takes the recipe's parameters first
    constants: dict[str, Any]  # of all the programs, under names that no parameter has
    arguments: dict[str, Any]  # the shapes that each was traced with
    settings: dict[str, Any]  # as in `Code`


def _traced(recipe: Recipe) -> _Functions:
    found = _Functions({}, {}, {}, {})

    def stepped(parameters: Any, key: Any, index: Any) -> Any:
        """After a step, a Python number in the state has taken on its dtype."""
        model = recipe.simulator(parameters)
        found.settings.update({k: None for k in FUNCTIONS if getattr(model, k) is None})
        found.settings.update(horizon=model.horizon)
        state = model.reset(key)
        moved = model.step(key, state, index, index)[0]
        return jax.tree.map(functools.partial(jnp.where, True), state, moved)

    def call(name: str, parameters: Any, *arguments: Any) -> Any:
        return getattr(recipe.simulator(parameters), name)(*arguments)

    now = this_call.get() or object()
    for earlier in _constants.keys() - {now}:
        for constant in _constants.pop(earlier, ()):
            forget_conversion(constant)
    with eval_context(), float64_scope(), jax.enable_x64(recipe.x64), edition(this_call.get()):
        like = {k: _abstract(x) for k, x in recipe.like.items()}
        key, index = key_and_index()
        state = jax.eval_shape(stepped, like, key, index)
        found.arguments.update(reset=(key,), step=(key, state, index, index))
        for name in (x for x in FUNCTIONS if x not in found.settings):
            arguments = found.arguments.setdefault(name, (state, index))
            program, captured = Program.of(functools.partial(call, name), like, *arguments)
            found.programs[name], constants = program, [*captured, *program.opened[1]]
            found.constants.update({f"{name}/{len(like)}/{i}": x for i, x in enumerate(constants)})
    arrays = (x for x in found.constants.values() if isinstance(x, np.ndarray))
    _constants.setdefault(now, []).extend(arrays)
    return found


def _form(recipe: Recipe, functions: _Functions) -> str:
    forms, _, opaque = zip(*(x.opened for x in functions.programs.values()), strict=True)
    # A callback's Python cannot be compared, so it is shared only by its own simulator.
    maker = getattr(recipe.make, "__self__", recipe.make)
    owner = any(opaque) and _owners.setdefault(maker, uuid4())
    return hashed(*forms, owner, sorted(recipe.like), functions.settings, recipe.x64)


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(x.shape, dtype)


@dataclasses.dataclass(eq=False)
class _Converted:
    """Makes a simulator from its traced functions, with parameters in the place of constants."""

    source: Recipe | None  # from which another process traces them
    functions: _Functions | None = None

    def __call__(self, **given: Any) -> Any:
        if self.functions is None:
            assert self.source is not None
            self.functions = _traced(self.source)
        programs, constants, shapes, settings = self.functions
        own, state = {k: x for k, x in given.items() if k not in constants}, shapes["step"][1]

        def typed(like: Any, values: Any) -> Any:
            return jax.tree.map(lambda x, y: jnp.asarray(y, x.dtype), like, values)

        def call(name: str, *arguments: Any) -> Any:
            values = [given.get(k, x) for k, x in constants.items() if k.startswith(name)]
            arguments = (*arguments, 0)[: len(shapes[name])]  # a feature map's h may be left off
            return programs[name](values, own, typed(shapes[name], arguments))

        def step(*arguments: Any) -> Any:
            moved, *rest = call("step", *arguments)
            return typed(state, moved), *rest

        functions = {name: functools.partial(call, name) for name in programs}
        functions |= {"reset": lambda key: typed(state, call("reset", key)), "step": step}
        return types.SimpleNamespace(**functions, **settings, _x64=jax.enable_x64.value)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.source is None:
            raise TypeError(
                "simulators that were stacked by jax.vmap cannot be sent to another process. Pass "
                "a list of them, or let env be a function of the parameters on the grid"
            )
        return _Converted, (self.source,)


def closure_converted(recipe: Recipe) -> tuple[Recipe, dict[str, Any]]:
    """Return a recipe whose parameters are the caller's traced values that the functions read."""
    functions = _traced(recipe)
    parameters = {name: x for name, x in functions.constants.items() if is_tracer(x)}
    functions.constants.update(dict.fromkeys(parameters))
    like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in parameters.items()}
    return Recipe(_Converted(None, functions), like, recipe.x64), parameters


def opened(recipe: Recipe) -> tuple[Recipe, dict[str, Any], str]:
    """Return a recipe that takes every constant as a parameter, those constants, and its form."""
    functions = _traced(recipe)
    constants = {k: x if is_tracer(x) else _kept(x) for k, x in functions.constants.items()}
    converted = Recipe(_Converted(None, functions), {**recipe.like, **constants}, recipe.x64)
    return converted, constants, _form(recipe, functions)


def common_recipe(recipes: Sequence[Recipe]) -> tuple[Recipe, list[dict[str, Any]]]:
    """Return one recipe for several of one form, and the further parameters that make it each.

    The constants on which they agree stay in the code, where the compiler can use their values.
    """
    first, codes = recipes[0], [recipe.code for recipe in recipes]
    names = [k for k in first.code.constants if len({code.constants[k] for code in codes}) > 1]
    for recipe in recipes:
        if missing := set(names) - recipe.code.values.keys():
            constants = _traced(recipe).constants
            recipe.code.values.update({name: _kept(constants[name]) for name in missing})
    values = [{name: code.values[name] for name in names} for code in codes]
    return Recipe(_Converted(first), {**first.like, **values[0]}, first.x64), values


def _kept(x: Any) -> Any:
    """Copy a NumPy array, which its owner may write to."""
    return x if isinstance(x, jax.Array) else np.array(x, jax.typeof(x).dtype)
