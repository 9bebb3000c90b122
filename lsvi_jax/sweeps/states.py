"""A run's state as named arrays, which is how it passes between calls and into a checkpoint."""

from typing import Any

import jax

from lsvi_jax import rollout
from lsvi_jax.primitives.pytrees import by_path, is_key
from lsvi_jax.rollout import Run, RunState

Named = dict[str, Any]


def named(state: RunState) -> Named:
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in by_path(state).items()}


def restored(arrays: Named, run: Run, episodes: int) -> RunState:
    """Undo `named`."""
    like = jax.eval_shape(lambda: rollout.start(run, episodes))
    leaves = [
        jax.random.wrap_key_data(arrays[name]) if is_key(x) else arrays[name]
        for name, x in by_path(like).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
