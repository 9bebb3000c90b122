"""Let simulators that do the same share their compilations, whatever their parameters' values."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lsvi_jax.backends.internals import Traced, eval_context, is_tracer, traced
from lsvi_jax.models.programs import digest_program, key_and_index
from lsvi_jax.primitives.digest import hashed
from lsvi_jax.primitives.editions import edition, this_call
from lsvi_jax.primitives.precision import float64_scope, is_traced

FUNCTIONS = ("reset", "step", "features", "available", "observe")


class Code:
    """One object for all the simulators whose functions trace alike. Compilations are keyed on it.

    It runs the functions that were traced last: earlier ones may read a global that has changed.
    """

    recipe: "Recipe"
    digest: str
    settings: dict[str, Any]  # the Simulator's other arguments, and None for a function it lacks
    sampler: Callable[..., Any] | None = None  # compiled by `random_episodes`


_known: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """How to make a simulator inside compiled code, from parameters shaped as those in `like`.

    It is a simulator's static part, equal to any other whose functions traced alike.
    """

    make: Callable[..., Any]
    like: Mapping[str, Any]
    x64: bool
    converted: bool = False  # made by `closure_converted`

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
        found: dict[str, Any] = {}

        def start(parameters: Any, key: Any) -> Any:
            return self.simulator(parameters).reset(key)

        def everything(parameters: Any, key: Any, state: Any, action: Any, h: Any) -> Any:
            model = self.simulator(parameters)
            found.update({k: None for k in FUNCTIONS if getattr(model, k) is None})
            best, varies = model.optimal_value, is_traced(model.optimal_value)
            found.update(horizon=model.horizon, max_reward=model.max_reward)
            found.update(optimal_value=0.0 if varies else best)
            views = [f(state, h) for f in (model.features, model.available, model.observe) if f]
            return model.reset(key), model.step(key, state, action, h), views, [best] * varies

        with eval_context(), float64_scope(), jax.enable_x64(self.x64), edition(this_call.get()):
            like = {k: _abstract(x) for k, x in self.like.items()}
            key, index = key_and_index()
            state = jax.eval_shape(start, like, key)
            trace = jax.make_jaxpr(everything, return_shape=True)
            program, result = trace(like, key, state, index, index)
        # A callback's Python cannot be compared, so it is shared only by its own simulator.
        digest = digest_program(program, owner=id(getattr(self.make, "__self__", self.make)))
        absent = tuple(name for name in FUNCTIONS if name in found)
        structure = jax.tree.structure((like, result))
        identity = digest, structure, absent, found["horizon"], self.x64
        code = _known.setdefault(identity, Code())
        code.recipe, code.settings, code.digest = self, found, hashed(*identity)
        return code

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.code is other.code

    def __hash__(self) -> int:
        return hash(self.code)

    def __repr__(self) -> str:
        return f"Recipe({self.code.digest})"

    def __getstate__(self) -> dict[str, Any]:
        if self.converted:
            raise TypeError(
                "simulators that were stacked by jax.vmap cannot be sent to another process. Pass "
                "a list of them, or let env be a function of the parameters on the grid"
            )
        return {name: x for name, x in vars(self).items() if name != "code"}


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(x.shape, dtype)


def closure_converted(simulator: Any) -> tuple[Recipe, dict[str, Any]]:
    """Return a recipe whose parameters are the caller's traced values that the functions read."""
    kind, settings = type(simulator), {"horizon": simulator.horizon}
    with float64_scope(), jax.enable_x64(simulator._x64):
        key, index = key_and_index()
        # After a step, a Python number from `reset` has taken on its dtype.
        state = jax.eval_shape(
            lambda k, i: simulator.step(k, simulator.reset(k), i, i)[0], key, index
        )
        arguments = {"reset": (key,), "step": (key, state, index, index)}
        programs = {
            name: traced(function, arguments.get(name, (state, index)))
            for name in FUNCTIONS
            if (function := getattr(simulator, name)) is not None
        }
    parameters = {}
    for name, program in programs.items():
        for i in [i for i, x in enumerate(program.consts) if is_tracer(x)]:
            parameters[f"{name}_{i}"], program.consts[i] = program.consts[i], None

    def call(program: Traced, *arguments: Any) -> Any:
        pairs = zip(jax.tree.leaves(arguments), program.jaxpr.invars, strict=True)
        return program(*(jnp.asarray(x, var.aval.dtype) for x, var in pairs))

    def make(**given: Any) -> Any:
        functions = {}
        for name, program in programs.items():
            consts = [given.get(f"{name}_{i}", x) for i, x in enumerate(program.consts)]
            functions[name] = functools.partial(call, program._replace(consts=consts))
        return kind(**functions, **settings)

    like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in parameters.items()}
    return Recipe(make, like, simulator._x64, converted=True), parameters
