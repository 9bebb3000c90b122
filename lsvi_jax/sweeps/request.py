"""Check a sweep's arguments, and turn run numbers into the inputs of those runs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from lsvi_jax.blocks.fields import checked_value, traced_fields
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import real_array, require_distinct, whole_number, whole_numbers
from lsvi_jax.mistakes import require_methods
from lsvi_jax.models.parametric import is_family
from lsvi_jax.models.prepare import Model, outline_of, prepared
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.switching import Switching
from lsvi_jax.models.values import optimal_value
from lsvi_jax.observers import FunctionObserver, Observer
from lsvi_jax.primitives.precision import is_traced, unshared
from lsvi_jax.primitives.pytrees import signature
from lsvi_jax.results.config import Config, vars_of
from lsvi_jax.rollout import Run
from lsvi_jax.sweeps.identity import (
    describe_agent,
    describe_model,
    fields_at_defaults,
    library_versions,
)
from lsvi_jax.sweeps.parameters import made_over, problem_axes

# A model, a family of equally shaped ones, or a function that makes either from named parameters.
Env = Model | Sequence[Model] | Callable[..., Model | Sequence[Model]]
KEEP = ("trajectories", "q_values", "snapshots", "weights", "switches", "state")
MAX_RUNS = 10**8
_RECORDS = 1000
_DIMENSIONS = (
    "agent",
    "instance",
    "seed",
    "episode",
    "step",
    "state",
    "action",
    "regret",
    "failed",
    "cumulative_reward",
    "optimal_value",
)
# The names that keeping something adds to a result.
_KEPT_NAMES = {
    "trajectories": ("states", "actions", "rewards", "next_states"),
    "q_values": ("q_values",),
    "weights": ("weights", "inverse_root", "feature", "row"),
    "switches": ("switches",),
}


def default_record_at(episodes: int) -> np.ndarray:
    """Return about 1,000 round episode numbers, spaced roughly evenly on a log axis.

    A longer sweep's choice among the same episodes is a subset, so that runs can be continued.
    """
    if episodes <= _RECORDS:
        return np.arange(1, episodes + 1)
    gaps = [step * 10**power for power in range(10) for step in (1, 5)]

    def chosen(density: int) -> np.ndarray:
        """Take every multiple of each gap until the next gap is 1/density of the episode."""
        ends = [min(episodes, density * wider) for wider in gaps[1:]]
        multiples = [np.arange(gap, end + 1, gap) for gap, end in zip(gaps, ends, strict=False)]
        return np.unique(np.concatenate(multiples))

    low, high = 1, _RECORDS
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if len(chosen(middle)) <= _RECORDS else (low, middle - 1)
    return np.union1d(chosen(low), [episodes])


def _shape(model: Model) -> dict[str, Any]:
    return {k: getattr(model.task, k) for k in ("states", "actions", "dim", "horizon")}


def models_of(env: Any) -> list[Model]:
    """Return one model or a family of equally shaped ones as a list."""
    single = isinstance(env, Model | str) or not isinstance(env, Iterable)
    models: list[Any] = [env] if single else list(cast(Any, env))
    if not models:
        raise ValueError("env is an empty sequence; give at least one model")
    shapes = []
    for model in models:
        if not isinstance(model, Model):
            raise TypeError(
                f"env must be a LinearMDP, a Simulator or a sequence of them, not {model!r:.60}"
            )
        if isinstance(model, Simulator):
            model._refresh()
        shapes.append(_shape(model))
        if shapes[-1] != shapes[0]:
            raise ValueError(
                f"instances must have equal shapes, but instance 0 has {shapes[0]} and instance "
                f"{len(shapes) - 1} has {shapes[-1]}. Sweep them separately"
            )
    return models


def _models_over(env: Any, axes: dict[str, np.ndarray]) -> tuple[list[Model], bool]:
    """Return the models by instance and then by parameters, and whether there are instances."""
    made = made_over(env, axes) if callable(env) else [env]
    families = [models_of(one) for one in made]
    if (
        len(
            {
                (is_family(x), isinstance(y[0], Simulator))
                for x, y in zip(made, families, strict=True)
            }
        )
        > 1
    ):
        raise ValueError("env must return the same kind of thing for all values of its parameters")
    return [model for row in zip(*families, strict=True) for model in row], is_family(made[0])


def check_agent(agent: Any, models: Sequence[Model]) -> None:
    if not isinstance(agent, Algorithm):
        raise TypeError(
            f"agent must be an agent such as LSVIUCB(), or an instance of your own subclass of "
            f"lj.Algorithm, not {agent!r:.60}"
        )
    require_methods(agent)
    for task in {signature(model.task): model.task for model in models}.values():
        agent.check(task)


def _agents_of(agent: Any, models: list[Model]) -> dict[str, Algorithm]:
    agents = dict(agent) if isinstance(agent, Mapping) else {"": agent}
    if not agents:
        raise ValueError("agent is an empty mapping; give at least one agent")
    for name, one in agents.items():
        if not isinstance(name, str):
            raise TypeError(f"agents must be named by strings, not {name!r}")
        check_agent(one, models)
        if is_traced(one):
            raise TypeError("sweep cannot run under jit, vmap or grad; expected_regret can")
    # Building them anew checks values that arrived by tree arithmetic.
    return {name: one.replace() for name, one in agents.items()}


def _grid_of(grid: Any, agents: dict[str, Algorithm], models: list[Model]) -> dict[str, np.ndarray]:
    axes = {}
    for name, given in grid.items():
        for label, agent in agents.items():
            fields, who = (
                traced_fields(agent),
                f"agent {label!r}" if label else type(agent).__name__,
            )
            if name not in fields:
                hint = ". Pass named agents to compare its values" if name in vars(agent) else ""
                if any(name in traced_fields(other) for other in agents.values()):
                    hint = ". Every agent needs each field; lj.compare gives each its own grid"
                hint = hint or ". For a parameter of the problem, let env be a function of it"
                raise ValueError(
                    f"the grid cannot vary {name!r}: the traced fields of {who} are "
                    f"{', '.join(fields)}{hint}"
                )
            own = getattr(agent, name)
            if own is not None and not jax.tree_util.all_leaves([own]):
                raise ValueError(
                    f"the grid cannot vary {name!r}, which is a {type(own).__name__} and not one "
                    "array. Pass named agents to compare its values"
                )
            values = np.atleast_1d(real_array(f"the grid of {name}", given, infinite=True))
            with np.errstate(invalid="ignore"):  # an array of integers or booleans stays one
                typed = values.astype(getattr(own, "dtype", np.float64))
            values = typed if (typed == values).all() else values
            field = fields[name]
            shape = np.shape(getattr(agent, name)) if field.any_shape else ()
            if values.ndim != 1 + field.per_step + len(shape) or not values.size:
                each = "lists with a number for each step" if field.per_step else "numbers"
                each = f"arrays like its value, whose shape is {shape}" if shape else each
                raise ValueError(f"the grid of {name} must be a non-empty list of {each}")
            if values.ndim == 1:
                require_distinct(f"the grid of {name}", values)
            axes[name] = checked_value(name, field, values)
            check_agent(agent.replace(**{name: values[0]}), models)
    return axes


def _keep_of(keep: Any, models: list[Model]) -> list[str]:
    names = sorted({keep} if isinstance(keep, str) else set(keep or ()), key=str)
    for name in names:
        if name not in KEEP:
            raise ValueError(f"keep has no {name!r}; choose from {', '.join(KEEP)}")
        if name in ("q_values", "snapshots") and isinstance(models[0], Simulator):
            raise ValueError(f"a simulator has no table for keep={name!r}; keep 'weights' instead")
        if name == "weights" and any(m.task.tabular for m in models):
            raise ValueError("one-hot features have no d×d statistics; keep 'q_values' instead")
        if name not in ("switches", "state") and any(
            _shape(m) != _shape(models[0]) for m in models
        ):
            raise ValueError(f"keep={name!r} needs models of equal shapes. Sweep them separately")
    return names


@dataclasses.dataclass(frozen=True)
class Request:
    models: list[Model]
    agents: list[Algorithm]
    config: Config
    observer: Observer | None

    @functools.cached_property
    def on_device(self) -> dict[Any, Any]:
        """What the engine keeps between tiles, and frees with the request."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return vars_of(self)  # a cluster's worker has devices of its own

    def solved(self) -> Config:
        """Return the configuration with the models' optimal values, which may take a while."""
        if any(isinstance(model, Switching) for model in self.models):
            return dataclasses.replace(self.config, switches=list(map(_stretches, self.models)))
        models: Any = self.models
        values: Any = [
            m.optimal_value if isinstance(m, Simulator) else optimal_value(m) for m in models
        ]
        return dataclasses.replace(self.config, optimal_values=None if None in values else values)

    def world(self, model: int, solved: bool) -> Model:
        if (key := ("prepared", model, solved)) not in self.on_device:
            self.on_device[key] = (prepared if solved else outline_of)(self.models[model])
        return self.on_device[key]

    def model_of(self, runs: np.ndarray) -> np.ndarray:
        """Return each run's place in `models`."""
        return self.config.model_of(runs)

    def first_run(self, agent: int, model: int) -> int:
        return self.config.first_run(agent, model)

    def inputs(self, runs: np.ndarray, *, shared: bool, solved: bool = True) -> Run:
        """Return the inputs of runs of one agent, stacked on a first axis.

        With `shared` they are all of one model, whose world is not stacked.
        """
        worlds = [self.world(i, solved) for i in self.model_of(runs[: 1 if shared else None])]
        world = worlds[0] if shared else jax.tree.map(lambda *rows: np.stack(rows), *worlds)
        agent = self.agents[self.config.position(runs[:1], "agent")[0]]
        agent = jax.tree.map(lambda x: np.broadcast_to(x, (len(runs), *np.shape(x))), agent)
        varied, stream = self._own(runs)
        # Not through `replace`: a user's own checks expect one run's values.
        vars(agent).update(varied)
        return Run(world, agent, stream, self.observer)

    def _own(self, runs: np.ndarray) -> tuple[dict[str, np.ndarray], Any]:
        """Return the agent's fields that differ from run to run, and the runs' random streams."""
        config = self.config
        fields = {k: v for k, v in config.grid.items() if k not in config.problem_parameters}
        varied = {k: np.array(v)[config.position(runs, k)] for k, v in fields.items()}
        names = config.position(runs, "instance"), config.names_of(runs)[1]
        return varied, np.stack(names, axis=1).astype(np.uint32)


def _observer_of(observe: Any) -> Observer | None:
    if observe is None or isinstance(observe, Observer):
        return unshared(jax.tree.map(np.asarray, observe))
    if isinstance(observe, type) or not callable(observe):
        raise TypeError(
            f"observe must be a function of an episode, or an lj.Observer, not {observe!r:.60}"
        )
    return FunctionObserver(cast(Any, observe))


def _stretches(model: Any) -> dict[str, list[Any]]:
    models, at = (model.models, model.at) if isinstance(model, Switching) else ([model], ())
    return {"at": list(at), "optimal_values": list(map(optimal_value, models))}


def make_request(
    env: Any,
    agent: Any,
    episodes: Any,
    seeds: Any,
    grid: Any,
    record_at: Any,
    keep: Any,
    observe: Any = None,
) -> Request:
    episodes = whole_number("episodes", episodes)
    if isinstance(seeds, range) and len(seeds) > MAX_RUNS:
        seeds = len(seeds)  # refused below, before it is listed
    if isinstance(seeds, Iterable) and getattr(seeds, "ndim", 1) and not isinstance(seeds, str):
        seeds = whole_numbers(
            "seeds", seeds if hasattr(seeds, "ndim") else list(seeds), 0, 2**32 - 1
        )
        seeds = seeds.tolist()
    else:
        seeds = whole_number("seeds", seeds, high=2**32)
    if not isinstance(grid := {} if grid is None else grid, Mapping):
        raise TypeError(f"grid must map field names to values, not {grid!r:.60}")
    parameters = problem_axes(env, grid, agent.values() if isinstance(agent, Mapping) else [agent])
    models, family = _models_over(env, parameters)
    agents, keep = _agents_of(agent, models), _keep_of(keep, models)
    axes = _grid_of({k: x for k, x in grid.items() if k not in parameters}, agents, models)
    for name in grid.keys() & {*_DIMENSIONS, *(x for k in keep for x in _KEPT_NAMES.get(k, ()))}:
        raise ValueError(f"a result has its own {name!r}. Rename it to put it on a grid")
    if record_at is None:
        recorded = default_record_at(episodes)
    else:
        recorded = np.union1d(whole_numbers("record_at", record_at, 1, episodes), [episodes])
    observer = _observer_of(observe)
    config = Config(
        models=[describe_model(model) for model in models],
        model_names=[repr(model) for model in models],
        optimal_values=None,
        exact_regret=not isinstance(models[0], Simulator),
        family=family,
        agents={name: describe_agent(one, axes) for name, one in agents.items()},
        named_agents=isinstance(agent, Mapping),
        grid={name: (axes | parameters)[name].tolist() for name in grid},
        problem_parameters=list(parameters),
        seeds=seeds,
        episodes=episodes,
        record_at=None if "trajectories" in keep else recorded.tolist(),
        keep=keep,
        versions=library_versions(),
        default_records=record_at is None,
        at_defaults={
            name: [field for field in fields_at_defaults(one) if field not in axes]
            for name, one in agents.items()
        },
        observer=observer and describe_agent(observer, ()),
    )
    if config.runs > MAX_RUNS:
        raise ValueError(
            f"the output of {config.runs:,} runs cannot fit in memory: a sweep is limited to "
            f"{MAX_RUNS:,}. Use fewer seeds or a smaller grid"
        )
    return Request(models, list(agents.values()), config, observer)
