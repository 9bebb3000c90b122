"""Measure agents on instances: runs with values of their own, also under jit, and whole sweeps."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float
from tqdm import tqdm

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.models.parametric import Make, sharing_code
from lsvi_jax.models.prepare import is_model
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.indexing import argmax
from lsvi_jax.primitives.precision import is_traced, packed, unpacked
from lsvi_jax.primitives.pytrees import signature, with_keys
from lsvi_jax.results.config import vars_of
from lsvi_jax.results.pieces import Piece, estimated_regret
from lsvi_jax.sweeps.driver import Driver, Resources
from lsvi_jax.sweeps.problems import Env, Problem, Problems, members_of, ready
from lsvi_jax.sweeps.request import Agents, optimum
from lsvi_jax.sweeps.run import run_with
from lsvi_jax.sweeps.sweep import sweep
from lsvi_jax.sweeps.table import RunTable
from lsvi_jax.tuning.estimator import Numbers, Values
from lsvi_jax.tuning.instances import Instance, Parameters, as_typed, untraceable

_WORTH_A_VMAP = 8  # fewer finite models are quicker to make one by one


class Runs(NamedTuple):
    """Every array has the runs on its first axis."""

    fields: Values  # those of the agent's that differ from run to run
    parameters: Values  # likewise, the problem's
    instances: Numbers
    streams: Numbers  # as in `Run`


class Evaluator(NamedTuple):
    """Finds the last value of a measure on some instances, by the driver."""

    instances: list[Instance]
    measure: str  # a variable of a sweep's result
    episodes: int
    resources: Resources

    def finals(self, agent: Algorithm, runs: Runs, bar: tqdm, *, saved: bool = False) -> np.ndarray:
        """Return the measure of each of these runs."""
        measure, episodes = self.measure, self.episodes
        problems, places = _problems(self.instances, runs)
        table = RunTable(
            shape=places.shape,
            agent=np.zeros(1, int),
            problem=places,
            instance=np.asarray(runs.streams[:, 0]),
            seed=np.asarray(runs.streams[:, 1]),
            fields={name: np.asarray(x) for name, x in runs.fields.items()},
            agents=[ready(agent)],
            problems=problems,
            episodes=episodes,
            record_at=np.array([episodes]),
        )
        recorded = table.footprint(0, places[0]).loop.of_state
        estimated = measure == "regret" and problems.episodic and measure not in recorded
        name, values = "cumulative_reward" if estimated else measure, np.empty(len(table))
        _require_measure(name, {k: x.shape for k, x in recorded.items()})

        def accept(piece: Piece) -> None:
            if piece.done == episodes:
                values[piece.runs] = piece.records[name][:, -1]

        Driver(table, self.resources, saved=saved).run([Piece(np.arange(len(table)))], accept, bar)
        if not estimated:
            return values
        members: Any = problems.members
        best = np.array([optimum(x.env) for x in members], np.float64).T.ravel()
        return estimated_regret(best[places], table.recorded, values[:, None])[:, 0]

    def before_and_after(
        self, settings: dict[str, tuple[Algorithm, Parameters]], out: Path | None, **options: Any
    ) -> xr.Dataset:
        """Return the runs of each agent at its parameters, along the dimension `agent`."""
        env = functools.partial(self._env, len(self.instances) > 1)
        if not settings["before"][1]:
            agents = {name: agent for name, (agent, _) in settings.items()}
            return self._sweep(env(), agents, {}, {}, out=out, **options)
        parts = [
            self._sweep(env, {name: agent}, values, {}, out=out and out / name, **options)
            for name, (agent, values) in settings.items()
        ]
        return joined(parts)

    def over(
        self, grid: Values, agent: Algorithm, parameters: Parameters, runs: int
    ) -> xr.DataArray:
        """Return the mean over `runs` at each point of a grid. A family uses its first ones."""
        used = self.instances[:runs]
        env = functools.partial(self._replace(instances=used)._env, True)
        held = {name: value for name, value in parameters.items() if name not in grid}
        options = {"seeds": -(-runs // len(used)), "record_at": [self.episodes], "progress": False}
        result = self._sweep(env if parameters else env(), agent, held, grid, **options)
        return result[self.measure].isel(episode=-1).mean(["instance", "seed"], skipna=False)

    def _env(self, listed: bool, /, **values: float | np.ndarray) -> Problem | list[Problem]:
        problems = [make(**values) if values else problem for problem, make in self.instances]
        return problems if listed else problems[0]

    def _sweep(
        self, env: Env, agent: Agents, held: Parameters, grid: Values, **more: Any
    ) -> xr.Dataset:
        """Sweep with the parameters `held` at one value each, which gives them no dimension."""
        axes = {**grid, **{name: [value] for name, value in held.items()}}
        more |= vars_of(self.resources)
        result = sweep(env, agent, episodes=self.episodes, grid=axes, **more)
        return result.isel(dict.fromkeys(held, 0), drop=True)


def joined(parts: list[xr.Dataset]) -> xr.Dataset:
    """Join the sweeps before and after, whose problems differ."""
    both = xr.concat(parts, "agent", data_vars="all", join="exact")
    both.attrs = {"versions": both.attrs["versions"], "problem_parameters": "agent"}
    return both


def _require_measure(name: str, shapes: dict[str, tuple[int, ...]]) -> None:
    if name not in shapes:
        raise ValueError(f"there is no measure {name!r}. Pass measure=, one of {', '.join(shapes)}")
    if shapes[name]:
        raise ValueError(f"measure must be one number, but {name} has shape {shapes[name]}")


def _problems(instances: Sequence[Instance], runs: Runs) -> tuple[Problems, np.ndarray]:
    """Return the problems that the runs meet, and each run's place among them."""
    used, places = np.unique(runs.instances, return_inverse=True)
    if not runs.parameters:
        return Problems.of([[instances[i].problem for i in used]]), places
    own = [np.flatnonzero(places == i) for i in range(len(used))]
    rows, first = max(map(len, own)), instances[used[0]].problem
    try:
        if isinstance(first, Simulator) or (is_model(first) and rows >= _WORTH_A_VMAP):
            values = ({k: x[np.resize(i, rows)] for k, x in runs.parameters.items()} for i in own)
            stacks = [_stack(instances[i], x) for i, x in zip(used, values, strict=True)]
            if None not in stacks:
                for i in own:
                    places[i] += len(used) * np.arange(len(i))
                problems = Problems.of(stacks)
                _ = problems.alike  # checks the models
                return problems, places
        made = [
            instances[i].make(**as_typed({k: x[run] for k, x in runs.parameters.items()}))
            for run, i in enumerate(runs.instances.tolist())
        ]
        return Problems.of([made]), np.arange(len(made))
    except ValueError as error:
        raise ValueError(
            f"env refuses perturbed values of its parameters: {error}. Use less smoothing or, in "
            "tune, give them bounds"
        ) from error


def _stack(instance: Instance, parameters: Values) -> Problem | None:
    """Make a model for each row of `parameters` at once; None if its function needs numbers."""
    try:
        return jax.vmap(lambda own: instance.make(**own))(jax.tree.map(jnp.asarray, parameters))
    except Exception as error:  # the user's code can raise anything
        if isinstance(instance.problem, Simulator):  # each would need a compilation of its own
            raise untraceable(parameters, error) from error
        return None


def traced_values(
    make: Make, measure: str, episodes: int, resources: Resources, agent: Algorithm, runs: Runs
) -> Float[Array, " runs"]:
    """Do as `Evaluator.finals` on traced arrays. `make(**parameters)` returns the instances.

    The driver cannot be called from here: JAX code inside a callback can deadlock. Needs float64.
    """

    def one(fields: Values, parameters: Values, instance: Numbers, stream: Numbers) -> Array:
        own = jax.tree.map(jnp.asarray, agent)
        vars(own).update(fields)  # not through `replace`: a user's own checks expect numbers
        key = jax.random.wrap_key_data(jnp.asarray(stream), impl="threefry2x32")
        alike = defaultdict(dict)
        members = sharing_code(members_of(make(**parameters)))
        members = [x if is_traced(x) else with_keys(ready(x)) for x in members]
        for i, member in enumerate(members):
            alike[signature(jax.tree.map(_as_array, member))][i] = member

        def value(group: dict[int, Problem]) -> Array:
            env, *others = group.values()
            if others:
                row = argmax(jnp.equal(np.array(list(group)), instance))
                env = jax.tree.map(functools.partial(_pick, row), env, *others)
            found = run_with(resources, env, own, key, episodes, [episodes])
            _require_measure(measure, {name: x.shape[1:] for name, x in found.items()})
            return jnp.where(jnp.isin(instance, np.array(list(group))), found[measure][0], 0)

        return sum(map(value, alike.values()), jnp.zeros((), jnp.float64))

    return jax.vmap(one)(*runs)


def _as_array(x: Any) -> Numbers:
    return x if hasattr(x, "dtype") else np.asarray(x)


def _pick(row: Array, *leaves: Numbers) -> Array:
    known = all(isinstance(x, np.ndarray) for x in leaves)
    return jnp.asarray(unpacked(packed(np.stack(leaves))) if known else jnp.stack(leaves))[row]
