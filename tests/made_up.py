"""Studies of made-up curves, for testing tables and figures without a sweep."""

import numpy as np
import xarray as xr

from lsvi_jax.studies.entries import Entry, Key, choose
from lsvi_jax.studies.study import Study

EPISODES = np.arange(1, 101)


def runs(regret, episodes=EPISODES, **attrs):
    """Return the Dataset of [instances?, seeds, episodes], on a problem with V* = 1."""
    dims = ("instance", "seed", "episode")[-regret.ndim :]
    coords = {dim: np.arange(n) for dim, n in zip(dims, regret.shape, strict=True)}
    variables = {"regret": (dims, regret, {"long_name": "cumulative regret"}), "optimal_value": 1.0}
    return xr.Dataset(variables, coords | {"episode": episodes}, attrs)


def ending_at(finals, **attrs):
    return runs(np.asarray(finals, float)[..., None] * np.sqrt(EPISODES / 100), **attrs)


def tried(finals, **grid):
    """Return selection runs from [*grid, seeds]."""
    finals, dims = np.asarray(finals, float), (*grid, "seed")
    variables = {"regret": ((*dims, "episode"), finals[..., None]), "failed": (dims, finals < 0)}
    return xr.Dataset(variables, grid | {"seed": range(finals.shape[-1]), "episode": [100]})


def study_of(problems, selections=None):
    """Return a Study from {problem: {agent: Dataset}} and {agent: `tried`}."""
    entries = []
    for env, agents in problems.items():
        for agent, result in agents.items():
            selection = (selections or {}).get(agent)
            dims = selection["failed"].dims[:-1] if selection else ()
            grid = {dim: selection[dim].values.tolist() for dim in dims}
            chosen = choose(grid, selection)
            entries.append(Entry(Key(env, {}, agent), grid, chosen, selection, result))
    return Study(entries, 0.95, 0.1)
