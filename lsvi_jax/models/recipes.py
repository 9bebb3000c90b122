"""Let simulators that do the same share their compilations, whatever their parameters' values."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID, uuid4

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from lsvi_jax.backends.internals import eval_context, forget_conversion
from lsvi_jax.models.parts import AnyArray
from lsvi_jax.models.stepping import Functions
from lsvi_jax.primitives.digest import Program, array_digest, edition, hashed, this_call
from lsvi_jax.primitives.precision import float64_scope

FUNCTIONS = ("reset", "step", "features", "available", "observe")
Parameters = dict[str, AnyArray]

_known: weakref.WeakValueDictionary[str, "Code"] = weakref.WeakValueDictionary()
# The NumPy constants of the latest call. Held here, they are the ones that it also compiles.
_constants: dict[object, list[np.ndarray]] = {}
_owners: weakref.WeakKeyDictionary[object, UUID] = weakref.WeakKeyDictionary()


def key_and_index() -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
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
    settings: dict[str, Any]  # the horizon, the host, and None for each function that it lacks
    recipe: "Recipe"
    values: Parameters = dataclasses.field(default_factory=dict)  # of some of the constants


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """How to make a simulator inside compiled code, from parameters shaped as those in `like`.

    It is a simulator's static part, equal to any other whose functions traced alike.
    """

    make: Callable[..., Functions]
    like: Mapping[str, AnyArray | jax.ShapeDtypeStruct]
    x64: bool

    def functions(self, parameters: Parameters) -> Functions:
        if not self.x64:
            narrow = {"float64": np.float32, "int64": np.int32}
            parameters = {
                k: x.astype(narrow[str(x.dtype)]) if str(x.dtype) in narrow else x
                for k, x in parameters.items()
            }
        with jax.enable_x64(self.x64):
            return self.make(**parameters)

    def call(self, name: str, parameters: Parameters, *arguments: PyTree) -> PyTree:
        return getattr(self.functions(parameters), name)(*arguments)

    @functools.cached_property
    def code(self) -> Code:
        """Trace the functions as they are now. This compiles nothing."""
        now = _traced(self)
        constants = {name: array_digest(x) for name, x in now.constants.items()}
        new = Code(now.form, constants, now.settings, self)
        code = _known.setdefault(hashed(now.form, constants), new)
        code.recipe = self
        return code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.code is other.code

    def __hash__(self) -> int:
        return hash(self.code)

    def __repr__(self) -> str:
        return f"Recipe({hashed(self.code.form, self.code.constants)})"

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name != "code"}


class _Trace(NamedTuple):
    """A recipe's functions as they were traced once. It holds their constants: never keep it."""

    programs: dict[str, Program]  # each takes the recipe's parameters first
    constants: dict[str, Any]  # of all the programs, under names that no parameter has
    arguments: dict[str, PyTree]  # the shapes that each was traced with
    form: str  # this and the settings are as in `Code`
    settings: dict[str, Any]


def _traced(recipe: Recipe) -> _Trace:
    programs, constants, settings = {}, {}, {}

    def stepped(parameters: Parameters, key: jax.Array, index: jax.Array) -> PyTree:
        """After a step, a Python number in the state has taken on its dtype."""
        made = recipe.functions(parameters)
        lacking = {name: None for name in FUNCTIONS if getattr(made, name) is None}
        settings.update(lacking, horizon=made.horizon, _host=made._host)
        state = made.reset(key)
        moved = made.step(key, state, index, index)[0]
        return jax.tree.map(functools.partial(jnp.where, True), state, moved)

    now = this_call.get() or object()
    for earlier in _constants.keys() - {now}:
        for constant in _constants.pop(earlier, ()):
            forget_conversion(constant)
    with eval_context(), float64_scope(), jax.enable_x64(recipe.x64), edition(this_call.get()):
        like = {k: _abstract(x) for k, x in recipe.like.items()}
        key, index = key_and_index()
        state = jax.eval_shape(stepped, like, key, index)
        arguments = {name: (state, index) for name in FUNCTIONS if name not in settings}
        arguments |= {"reset": (key,), "step": (key, state, index, index)}
        for name, given in arguments.items():
            programs[name], captured = Program.of(
                functools.partial(recipe.call, name), like, *given
            )
            for i, constant in enumerate([*captured, *programs[name].opened[1]]):
                constants[f"{name}/{len(like)}/{i}"] = constant
    _constants.setdefault(now, []).extend(
        x for x in constants.values() if isinstance(x, np.ndarray)
    )
    forms, _, opaque = zip(*(x.opened for x in programs.values()), strict=True)
    # A callback's Python cannot be compared, so it is shared only by its own simulator.
    maker = getattr(recipe.make, "__self__", recipe.make)
    owner = any(opaque) and _owners.setdefault(maker, uuid4())
    form = hashed(*forms, owner, sorted(like), settings, recipe.x64)
    return _Trace(programs, constants, arguments, form, settings)


def _abstract(x: AnyArray | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(x.shape, dtype)


@dataclasses.dataclass(eq=False)
class _Converted:
    """Makes a simulator's functions from their trace, with parameters in the place of constants."""

    source: Recipe | None  # from which another process traces them
    trace: _Trace | None = None

    def __call__(self, **given: AnyArray) -> Functions:
        if self.trace is None:
            assert self.source is not None
            self.trace = _traced(self.source)
        programs, constants, shapes, _, settings = self.trace
        own, state = {k: x for k, x in given.items() if k not in constants}, shapes["step"][1]

        def typed(like: PyTree, values: PyTree) -> PyTree:
            return jax.tree.map(lambda x, y: jnp.asarray(y, x.dtype), like, values)

        def call(name: str, *arguments: PyTree) -> PyTree:
            values = [given.get(k, x) for k, x in constants.items() if k.startswith(name)]
            arguments = (*arguments, 0)[: len(shapes[name])]  # a feature map's h may be left off
            return programs[name](values, own, typed(shapes[name], arguments))

        def step(*arguments: PyTree) -> PyTree:
            moved, *rest = call("step", *arguments)
            return typed(state, moved), *rest

        others = {k: functools.partial(call, k) for k in programs.keys() - {"reset", "step"}}
        return Functions(lambda key: typed(state, call("reset", key)), step, **others, **settings)

    def __reduce__(self) -> tuple[object, ...]:
        if self.source is None:
            raise TypeError(
                "simulators that were stacked by jax.vmap cannot be sent to another process. Pass "
                "a list of them, or let env be a function of the parameters on the grid"
            )
        return _Converted, (self.source,)


def opened(recipe: Recipe, chosen: Callable[[AnyArray], bool]) -> tuple[Recipe, Parameters, str]:
    """Return a recipe with the `chosen` constants as parameters, their values and its form."""
    trace = _traced(recipe)
    values = {name: _kept(x) for name, x in trace.constants.items() if chosen(x)}
    trace.constants.update(dict.fromkeys(values))  # a recipe is static, so it may hold no tracer
    like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in values.items()}
    return Recipe(_Converted(None, trace), {**recipe.like, **like}, recipe.x64), values, trace.form


def common_recipe(recipes: Sequence[Recipe]) -> tuple[Recipe, list[Parameters]]:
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


def _kept(x: AnyArray) -> AnyArray:
    """Copy a NumPy array, which its owner may write to."""
    return x if isinstance(x, jax.Array) else np.array(x, jax.typeof(x).dtype)
