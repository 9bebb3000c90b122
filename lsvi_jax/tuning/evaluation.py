"""Sweeps on the instances that judge a tuning."""

from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.results.config import vars_of
from lsvi_jax.sweeps.driver import Resources
from lsvi_jax.sweeps.sweep import sweep
from lsvi_jax.tuning.estimator import Values
from lsvi_jax.tuning.instances import Instance, as_env


def joined(parts: list[xr.Dataset]) -> xr.Dataset:
    """Join the sweeps before and after, whose problems differ."""
    both = xr.concat(parts, "agent", data_vars="all", join="exact")
    both.attrs = {"versions": both.attrs["versions"], "problem_parameters": "agent"}
    return both


class Evaluator(NamedTuple):
    instances: list[Instance]
    measure: str  # a variable of the result
    episodes: int
    resources: Resources

    def _sweep(self, env: Any, agent: Any, held: Values, grid: Values, **more: Any) -> xr.Dataset:
        """Sweep with the parameters `held` at one value each, which gives them no dimension."""
        grid = grid | {name: [value] for name, value in held.items()}
        result = sweep(
            env, agent, episodes=self.episodes, grid=grid, **vars_of(self.resources), **more
        )
        return result.isel(dict.fromkeys(held, 0), drop=True)

    def before_and_after(
        self, settings: dict[str, tuple[Algorithm, Values]], out: Path | None, **options: Any
    ) -> xr.Dataset:
        """Return the runs of each agent at its parameters, along the dimension `agent`."""
        parameters = settings["before"][1]
        env = as_env(self.instances, parameters, listed=len(self.instances) > 1)
        if not parameters:
            agents = {name: agent for name, (agent, _) in settings.items()}
            return self._sweep(env, agents, {}, {}, out=out, **options)
        parts = [
            self._sweep(env, {name: agent}, values, {}, out=out and out / name, **options)
            for name, (agent, values) in settings.items()
        ]
        return joined(parts)

    def over(self, grid: Values, agent: Algorithm, parameters: Values, runs: int) -> xr.DataArray:
        """Return the mean over `runs` at each point of a grid. A family uses its first ones."""
        used = self.instances[:runs]
        held = {name: value for name, value in parameters.items() if name not in grid}
        options = {"seeds": -(-runs // len(used)), "record_at": [self.episodes], "progress": False}
        result = self._sweep(as_env(used, parameters, listed=True), agent, held, grid, **options)
        return result[self.measure].isel(episode=-1).mean(["instance", "seed"], skipna=False)
