"""The layouts that ask nothing of the compiler."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lsvi_jax.runs.interaction import Run

# (run, the run's own state, what is common to all runs) -> (its next state, its records)
Function = Callable[[Run, Any, Any], tuple[Any, Any]]
PADDING = np.uint32(2**32 - 1)  # the instance number of the runs that fill up a tile


def vmapped(function: Function, shared: bool) -> Function:
    axes: Any = (None if shared else 0, 0, 0, None)
    return jax.vmap(function, (Run(*axes), 0, None))


def in_python(function: Function, shared: bool) -> Function:
    """One run after another on concrete values, for `jax.disable_jit`: a debugger sees numbers."""

    def call(runs: Run, own: Any, common: Any) -> Any:
        def one(i: int) -> Any:
            varied = None if shared else runs.env, runs.agent, runs.stream, own
            env, agent, stream, state = jax.tree.map(lambda x: x[i], varied)
            run = Run(runs.env if shared else env, agent, stream, runs.observer)
            return function(run, state, common)

        return jax.tree.map(lambda *rows: jnp.stack(rows), *map(one, range(len(runs.stream))))

    return call
