"""Let simulators that do the same share their compilations, whatever their parameters' values."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from lsvi_jax.backends.internals import eval_context
from lsvi_jax.models.programs import digest_program, key_and_index
from lsvi_jax.primitives.precision import float64_scope, is_traced

FUNCTIONS = ("reset", "step", "features", "available", "observe")


class Code:
    """One object for all the simulators whose functions trace alike. Compilations are keyed on it.

    It runs the functions that were traced last: earlier ones may read a global that has changed.
    """

    recipe: "Recipe"
    settings: dict[str, Any]  # the Simulator's other arguments, and None for a function it lacks
    optimum_varies: bool  # whether `optimal_value` depends on the parameters
    sampler: Callable[..., Any] | None = None  # compiled by `random_episodes`


_known: weakref.WeakValueDictionary[Hashable, Code] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """How to make a simulator inside compiled code, from parameters shaped as those in `like`."""

    make: Callable[..., Any]
    like: Mapping[str, np.ndarray]
    x64: bool

    def simulator(self, parameters: Mapping[str, Any]) -> Any:
        if not self.x64:
            narrow = {"f": np.float32, "i": np.int32}
            parameters = {k: x.astype(narrow[x.dtype.kind]) for k, x in parameters.items()}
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
            found.update(horizon=model.horizon, max_reward=model.max_reward, varies=varies)
            found.update(optimal_value=0.0 if varies else best)
            views = [f(state, h) for f in (model.features, model.available, model.observe) if f]
            return model.reset(key), model.step(key, state, action, h), views, [best] * varies

        with eval_context(), float64_scope(), jax.enable_x64(self.x64):
            like = {k: x.copy() for k, x in self.like.items()}
            key, index = key_and_index()
            state = jax.eval_shape(start, like, key)
            trace = jax.make_jaxpr(everything, return_shape=True)
            program, result = trace(like, key, state, index, index)
        # A callback's Python cannot be compared, so it is shared only by its own simulator.
        digest = digest_program(program, owner=id(getattr(self.make, "__self__", self.make)))
        absent = tuple(name for name in FUNCTIONS if name in found)
        structure = jax.tree.structure((like, result))
        code = _known.setdefault((digest, structure, absent, found["horizon"], self.x64), Code())
        code.recipe, code.optimum_varies, code.settings = self, found.pop("varies"), found
        return code

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "code"}
