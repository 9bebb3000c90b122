"""The test that every algorithm should pass, for people to run on their own."""

import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from lsvi_jax.backends.layouts import tuned_layouts
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.envs import continuous_linear, random_linear, river_swim
from lsvi_jax.models.prepare import Model
from lsvi_jax.sweeps.problems import members_of
from lsvi_jax.sweeps.sweep import sweep

_SEEDS = 5


def check_algorithm(
    agent: Algorithm, models: Model | Iterable[Model] | None = None, *, episodes: int = 20
) -> None:
    """Run an algorithm briefly, and raise an error that explains any promise that it breaks.

    On each model, the shapes must be right and no run may meet a NaN. A run must not depend on
    its neighbours or on earlier calls, must come out the same in every layout that a sweep may
    choose, and must carry on from a checkpoint. Whether the algorithm learns is not tested.

    Args:
        agent: the algorithm, with the values of its fields to try.
        models: by default a small model with general features, a tabular one and a simulator.
        episodes: the length of each run.
    """
    if models is None:
        models = random_linear(5, 3, 4, 4), river_swim(), continuous_linear(horizon=3)
    for model in models if isinstance(models, Iterable) else [models]:
        try:
            _check_on(agent, members_of(model)[0], episodes)
        except ValueError as error:
            error.add_note(f"check_algorithm was trying {model!r}. Choose others with models=")
            raise


def _check_on(agent: Algorithm, model: Model, episodes: int) -> None:
    def run(**changes: Any) -> xr.Dataset:
        settings: Any = {"episodes": episodes, "seeds": _SEEDS, "layout": "serial"} | changes
        return sweep(model, agent, **settings, progress=False)

    def require(holds: object, fault: str) -> None:
        if not holds:
            raise AssertionError(f"{type(agent).__name__} on {model!r}: {fault}")

    def agreeing(one: xr.Dataset, other: xr.Dataset) -> np.ndarray:
        rewards = (x["cumulative_reward"].values for x in xr.align(one, other))
        return np.isclose(*rewards, rtol=1e-6, atol=0).all(axis=1)

    first = run()
    require(not first["failed"].any(), "a run met a NaN, an overflow or an invalid policy")
    require(
        agreeing(first, run(seeds=[_SEEDS - 1])).all(),
        "a run depends on more than its seed. The methods must be pure: draw random numbers only "
        "from the key, and keep no counters in Python",
    )
    # Rounding may send a few runs another way.
    plain = run(layout="plain")
    for layout in tuned_layouts(model.task.states is not None):
        require(
            agreeing(plain, first if layout == "serial" else run(layout=layout)).mean() > 0.5,
            f"most runs differ between the layouts 'plain' and {layout!r}. The methods must be "
            "pure: no NumPy random numbers, no counters in Python, and no decisions that hang on "
            "the last digits",
        )
    with tempfile.TemporaryDirectory() as out:
        require(agreeing(first, run(keep=["state"], out=out)).all(), "a stored run differs")
        longer = run(episodes=episodes + 1, keep=["state"], out=out)
        require(not longer["failed"].any(), "a run fails after resuming from a checkpoint")
        fresh = run(episodes=episodes + 1)
        # An algorithm that reads `episodes` may rightly differ from the start.
        same_start = agreeing(first, fresh)
        require(agreeing(longer, fresh)[same_start].all(), "a resumed run differs from a whole one")
