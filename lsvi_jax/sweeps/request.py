"""Check a sweep's arguments, and turn them into a table of runs and a configuration."""

import bisect
import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.agents.lsvi import Agent
from lsvi_jax.blocks.dense import MAX_CONDITION
from lsvi_jax.blocks.protocol import Algorithm, checked_value, traced_fields
from lsvi_jax.checks import (
    Seeds,
    real_array,
    require_distinct,
    seeds_of,
    whole_number,
    whole_numbers,
)
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.prepare import Model
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.switching import Switching
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.results.config import Config
from lsvi_jax.runs.footprint import Footprint
from lsvi_jax.runs.interaction import Episode, FunctionObserver, Interaction, Observer, models_in
from lsvi_jax.runs.loop import Episodes, is_episodic
from lsvi_jax.sweeps.identity import (
    describe_agent,
    describe_code,
    describe_model,
    fields_at_defaults,
    library_versions,
    numbers_used,
)
from lsvi_jax.sweeps.problems import (
    Env,
    Problems,
    as_function,
    check_agent,
    fields_of,
    is_family,
    made_over,
    problem_axes,
    ready,
    shape_of,
)
from lsvi_jax.sweeps.table import RunTable

Agents = Algorithm | Mapping[str, Algorithm]
Observe = Observer | Callable[[Episode], Mapping[str, jax.typing.ArrayLike]] | None
KEEP = ("trajectories", "q_values", "snapshots", "weights", "switches", "state")
MAX_RUNS = 10**8
_RECORDS = 1000
_DIMENSIONS = ("agent", "instance", "seed", "episode", "step", "state", "action")
_VARIABLES = ("regret", "failed", "cumulative_reward", "optimal_value")
_RESERVED = ("episode", "steps", "failed", "optimal_value")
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

    density = bisect.bisect(range(2, _RECORDS + 1), _RECORDS, key=lambda n: len(chosen(n))) + 1
    return np.union1d(chosen(density), [episodes])


def _refuse_traced(tree: object) -> None:
    if is_traced(tree):
        raise TypeError("sweep cannot run under jit, vmap or grad; lj.run and expected_regret can")


def _problems_over(env: Env, axes: dict[str, np.ndarray]) -> tuple[Problems, bool]:
    """Return the problems by instance and then by parameters, and whether there are instances."""
    made = made_over(as_function(env), axes) if callable(env) or axes else [env]
    _refuse_traced(made)
    problems = Problems.of(made)
    for model in made:
        if isinstance(model, LinearMDP) and model._stack:
            model._prepare_on_threads()
    kinds = {(type(x), *(isinstance(m, Simulator) for m in models_in(x))) for x in problems.members}
    if len(kinds) > 1 or len(set(map(is_family, made))) > 1:
        raise ValueError("env must return the same kind of thing for all values of its parameters")
    return problems, is_family(made[0])


def _agents_of(agent: Agents, models: list[Interaction]) -> dict[str, Algorithm]:
    agents = dict(agent) if isinstance(agent, Mapping) else {"": agent}
    if not agents:
        raise ValueError("agent is an empty mapping; give at least one agent")
    for name, one in agents.items():
        if not isinstance(name, str):
            raise TypeError(f"agents must be named by strings, not {name!r}")
        check_agent(one, models)
        _refuse_traced(one)
    # Building them anew checks values that arrived by tree arithmetic.
    return {name: one.replace() for name, one in agents.items()}


def _grid_of(
    grid: Mapping[str, ArrayLike], agents: dict[str, Algorithm], models: list[Interaction]
) -> dict[str, np.ndarray]:
    axes = {}
    for name, given in grid.items():
        for label, agent in agents.items():
            fields = traced_fields(agent)
            if name not in fields:
                hint = ". Pass named agents to compare its values" if name in vars(agent) else ""
                if any(name in traced_fields(other) for other in agents.values()):
                    hint = ". Every agent needs each field; lj.compare gives each its own grid"
                if not hint and not is_episodic(models[0]):
                    hint = (
                        f". Those of {type(models[0]).__name__} are {', '.join(fields_of(models))}"
                    )
                who = f"agent {label!r}" if label else type(agent).__name__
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


def names_in(keep: Sequence[str]) -> set[str]:
    return {keep} if isinstance(keep, str) else set(keep or ())


def _keep_of(keep: Sequence[str], problems: Problems) -> list[str]:
    names = sorted(names_in(keep), key=str)
    for name in names:
        if name not in KEEP:
            raise ValueError(f"keep has no {name!r}; choose from {', '.join(KEEP)}")
        if name == "state":
            continue
        if not problems.episodic:
            raise ValueError(f"an Interaction has no keep={name!r}. Return it from `report`")
        members: Any = problems.members
        if name in ("q_values", "snapshots") and isinstance(members[0].env, Simulator):
            raise ValueError(f"a simulator has no table for keep={name!r}; keep 'weights' instead")
        if name == "weights" and any(x.env.task.tabular for x in members):
            raise ValueError("one-hot features have no d×d statistics; keep 'q_values' instead")
        if name != "switches" and any(shape_of(x) != shape_of(members[0]) for x in members):
            raise ValueError(f"keep={name!r} needs models of equal shapes. Sweep them separately")
    return names


@dataclasses.dataclass(frozen=True)
class Request:
    table: RunTable
    config: Config  # without what needs the runs traced, or the models solved

    @property
    def models(self) -> list[Model]:
        """The models of episodic problems, some of which may be stacks."""
        return [x.env for x in self.table.problems.members if isinstance(x, Episodes)]

    def traces(self, episodes: int | None = None) -> dict[str, list[Footprint]]:
        """Trace each agent on each structure of problem, and explain any mistake."""
        table = self.table
        return {
            name: [table.footprint(i, alike[0], episodes) for alike in table.problems.alike]
            for i, name in enumerate(self.config.agents)
        }

    def code_at(self, episodes: int) -> dict[str, Any]:
        return describe_code(self.traces(episodes), self.table.problems, episodes)

    @functools.cached_property
    def traced(self) -> Config:
        """The configuration with its code, and the names that it records."""
        first, *others = (size for found in self.traces().values() for size in found)
        who = "the observer" if first.totals is None else "the interaction"

        def own(size: Footprint) -> object:
            shapes = size.loop.of_state | size.loop.of_episode
            return size.totals, {k: (shapes[k].shape, shapes[k].dtype) for k in size.observed}

        if any(own(size) != own(first) for size in others):
            raise ValueError(
                f"the arrays of {who} change shape with the agent or the problem's parameters. "
                "Sweep them separately"
            )
        for name in {*first.observed} & {*self.config.sizes, *_RESERVED}:
            raise ValueError(f"a result has its own {name!r}, so {who} needs another name")
        totals = None if first.totals is None else list(first.totals)
        code = self.code_at(self.config.episodes)
        return dataclasses.replace(
            self.config, observed=[*first.observed], totals=totals, code=code
        )

    def solved(self, config: Config | None = None) -> Config:
        """Add the models' optimal values to a configuration, which may take a while."""
        config, problems = config or self.config, self.table.problems
        if not problems.episodic or config.steps_per_episode is not None:
            return config
        if any(isinstance(model, Switching) for model in self.models):
            rows: Any = map(problems.one, range(len(problems)))
            return dataclasses.replace(config, switches=[_stretches(x.env) for x in rows])
        values = list(map(optimum, self.models))
        if any(value is None for value in values):
            return config
        return dataclasses.replace(config, optimal_values=np.transpose(values).ravel().tolist())


def optimum(model: Any) -> Any:
    """Return V* of a model or of each in a stack; None for a simulator that does not state it."""
    return model.optimal_value if isinstance(model, Simulator) else ready(model)._tables.optimum


def observer_of(observe: Observe, episodic: bool) -> Observer | None:
    if observe is not None and not episodic:
        raise ValueError("an Interaction has no episodes to observe. Return it from `report`")
    if observe is None or isinstance(observe, Observer):
        return ready(observe)
    if isinstance(observe, type) or not callable(observe):
        raise TypeError(
            f"observe must be a function of an episode, or an lj.Observer, not {observe!r:.60}"
        )
    return FunctionObserver(observe)


def _stretches(model: Model) -> dict[str, list[float]]:
    models, at = (model.models, model.at) if isinstance(model, Switching) else ([model], ())
    return {"at": list(at), "optimal_values": [float(optimum(x)) for x in models]}


def _length(axis: object) -> int:
    return 1 if isinstance(axis, str) else operator.length_hint(axis, 1)


def _limit_runs(runs: int) -> None:
    if runs > MAX_RUNS:
        raise ValueError(
            f"the output of {runs:,} runs cannot fit in memory: a sweep is limited to "
            f"{MAX_RUNS:,}. Use fewer seeds or a smaller grid"
        )


def make_request(
    env: Env,
    agent: Agents,
    episodes: int,
    seeds: Seeds,
    grid: Mapping[str, ArrayLike] | None = None,
    record_at: ArrayLike | None = None,
    keep: Sequence[str] = (),
    observe: Observe = None,
) -> Request:
    episodes = whole_number("episodes", episodes)
    seeds = seeds_of("seeds", seeds)
    if not isinstance(grid := {} if grid is None else grid, Mapping):
        raise TypeError(f"grid must map field names to values, not {grid!r:.60}")
    given = list(agent.values()) if isinstance(agent, Mapping) else [agent]
    count = seeds if isinstance(seeds, int) else len(seeds)
    # Before any model is made, and again once the instances can be counted.
    _limit_runs(math.prod(map(_length, (given, *grid.values()))) * count)
    parameters = problem_axes(env, grid, given)
    problems, family = _problems_over(env, parameters)
    models: Any = problems.members
    agents, keep = _agents_of(agent, models), _keep_of(keep, problems)
    axes = _grid_of({k: x for k, x in grid.items() if k not in parameters}, agents, models)
    kept = (name for what in keep for name in _KEPT_NAMES.get(what, ()))
    for name in grid.keys() & {*_DIMENSIONS, *_VARIABLES, *kept}:
        raise ValueError(f"a result has its own {name!r}. Rename it to put it on a grid")
    if record_at is None:
        recorded = default_record_at(episodes)
    else:
        recorded = np.union1d(whole_numbers("record_at", record_at, 1, episodes), [episodes])
    observer = observer_of(observe, problems.episodic)
    agents = {name: one._as_given(axes) for name, one in agents.items()}
    if not problems.scaled_defaults:
        agents = {name: one._as_released() for name, one in agents.items()}
    config = Config(
        models=[describe_model(model) for model in models],
        model_names=[repr(x.env if type(x) is Episodes else x) for x in models],
        optimal_values=None,
        exact_regret=problems.episodic and not isinstance(models[0].env, Simulator),
        family=family,
        agents={
            name: describe_agent(one, axes) | numbers_used(one, problems.units)
            for name, one in agents.items()
        },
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
        stacked=problems.rows,
        scaled_defaults=problems.scaled_defaults,
        steps_per_episode=models[0]._steps_per_round,
    )
    _limit_runs(config.runs)
    for model in models:
        model._check_seeds(seeds)
    return Request(_table(config, problems, agents, axes, observer), config)


def _table(
    config: Config,
    problems: Problems,
    agents: dict[str, Algorithm],
    fields: dict[str, np.ndarray],
    observer: Observer | None,
) -> RunTable:
    """Lay the runs out as the result's dimensions are."""

    def along(dimension: str, values: np.ndarray | None = None) -> np.ndarray:
        values = np.arange(config.sizes.get(dimension, 1)) if values is None else values
        sizes = (size if name == dimension else 1 for name, size in config.sizes.items())
        return values.reshape(*sizes, *values.shape[1:])

    sizes, problem = list(config.model_sizes.values()), along("")
    for i, dimension in enumerate(config.model_sizes, 1):
        problem = problem + along(dimension) * math.prod(sizes[i:])
    return RunTable(
        shape=tuple(config.sizes.values()),
        agent=along("agent"),
        problem=problem,
        instance=along("instance"),
        seed=None if isinstance(config.seeds, int) else along("seed", config.seed_values),
        fields={name: along(name, values) for name, values in fields.items()},
        agents=ready(list(agents.values())),
        problems=problems,
        episodes=config.episodes,
        record_at=None if config.record_at is None else config.recorded,
        keep=frozenset(config.keep),
        observer=observer,
    )


# Settings that would run, but not as the user hopes.


def least_ridge(model: Model) -> float:
    """Return the least that is accurate. A simulator is judged by its sample episodes."""
    if isinstance(model, Simulator):
        return model._sampled.square / MAX_CONDITION
    if (table := model.task.features) is None:  # counts cannot cancel
        return 0.0
    return float(np.einsum("...d,...d", table.rows, table.rows).max()) / MAX_CONDITION


def require_accuracy(agent: Algorithm, grid: Mapping[str, Any], models: Sequence[Model]) -> None:
    """Refuse a ridge at which the runs would fail. Of traced values, only their NaN can tell."""
    if not isinstance(agent, Agent):  # another may weight its samples, or fit other features
        return
    for model in (x for x in models if not is_traced(x)):
        ridge = grid.get("ridge", getattr(agent.in_units(model.task), "ridge", None))
        if not is_traced(ridge) and 0 < np.min(ridge) < (least := least_ridge(model)) * 0.999999:
            default = "ridge" in agent._defaults and "ridge" not in grid
            whence = ", its default for these rewards," * default
            raise ValueError(
                f"{type(agent).__name__} has ridge {np.min(ridge):.3g}{whence} and the features "
                f"reach ‖φ‖ = {(least * MAX_CONDITION) ** 0.5:.3g}. Q is accurate only while "
                f"‖φ‖²/ridge is at most {MAX_CONDITION:g}: scale the features down, or use a "
                f"ridge of at least {least * 1.01:.3g}"
            )


def advise(request: Request) -> None:
    """Refuse a loss of accuracy, and warn of a discount that may be mistaken for γ."""
    config = request.config
    for label, agent in zip(config.agents, request.table.agents, strict=True):
        require_accuracy(agent, request.table.fields, request.models)
        discount = config.grid.get("discount", getattr(agent, "discount", None))
        # A stream's model never changes, so there a discount is most likely meant for the rewards.
        stream = config.steps_per_episode is not None and isinstance(agent, Agent)
        if stream and discount is not None and np.min(discount) < 1:
            warnings.warn(
                f"the discount of {f'agent {label!r}' if label else type(agent).__name__} makes it "
                "forget old data, and does not discount future rewards. For a plan with the factor "
                "γ, use LSCVIUCB(lookahead=1 / (1 - γ))",
                RuntimeWarning,
                stacklevel=4,
            )
