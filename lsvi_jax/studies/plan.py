"""Check the arguments of `compare`, and turn them into a job for each agent on each problem."""

import contextlib
import json
from argparse import ArgumentTypeError
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import MAX_LISTED, Seeds, seeds_of, whole_number, whole_numbers
from lsvi_jax.runs.loop import Episodes
from lsvi_jax.studies.entries import Key, Stage, StudyJob
from lsvi_jax.sweeps.problems import (
    Env,
    as_function,
    fields_of,
    is_family,
    made_over,
    members_of,
    parameter_axis,
    points_of,
)
from lsvi_jax.sweeps.request import Request, make_request

T = TypeVar("T")
# A problem or an agent, perhaps with values to try.
WithGrid = T | tuple[T, Mapping[str, ArrayLike]]
# Counted seeds for judging start at 0, so that the two kinds cannot meet however many are added.
FIRST_SELECTION_SEED = 2**31


@contextlib.contextmanager
def blamed(culprit: object) -> Iterator[None]:
    """Say which part of a study a message about bad input concerns."""
    try:
        yield
    except (ValueError, TypeError, ArgumentTypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{culprit}: {error}") from error


def _named(what: str, given: Mapping[str, T]) -> dict[str, T]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a mapping from names, not {given!r:.60}")
    if not given:
        raise ValueError(f"{what} is empty; give at least one")
    for name in given:
        if not isinstance(name, str) or not name.strip():
            raise TypeError(f"{what} must be named by strings that are not blank, not {name!r}")
    return dict(given)


def _with_grid(given: Any) -> tuple[Any, Any]:
    paired = isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], Mapping)
    return (given[0], given[1]) if paired else (given, None)


def _cases(problem: WithGrid[Env]) -> Iterator[tuple[dict[str, Any], Env]]:
    """Yield a problem's parameters and its model or family, for each value of the parameters."""
    make, grid = _with_grid(problem)
    if grid is None:
        yield {}, make
        return
    if not callable(make) and not grid.keys() <= {*fields_of(make)}:
        raise TypeError(
            "only a function that makes a model can have parameters of its own, or an Interaction "
            "with fields of those names"
        )
    axes = {name: parameter_axis(name, values) for name, values in grid.items()}
    for name, values in axes.items():
        if name in ("env", "agent", "instance", "seed", "episode"):
            raise ValueError(f"a parameter cannot be called {name!r}; rename it")
        if values.ndim != 1:
            raise ValueError(f"{name} must be a non-empty list of distinct numbers or strings")
    yield from zip(points_of(axes), made_over(as_function(make), axes), strict=True)


def _require_one_problem(request: Request) -> None:
    """An agent may choose its features, but not an easier problem."""
    config, remedy = request.solved(), "Give the problem as a pair (function, {parameter: values})"
    if config.problem_parameters and type(request.table.problems.members[0]) is not Episodes:
        raise ValueError(f"the agent's grid would change the interaction that judges it. {remedy}")
    if config.family:
        raise ValueError(f"a function in place of a problem must make one model. {remedy}")
    for name in config.problem_parameters:
        if isinstance(config.grid[name][0], str):
            raise ValueError(f"an agent's grid takes only numbers, and {name} is text. {remedy}")
    best = config.optimal_values or [0]
    if (
        not np.allclose(best, best[0], rtol=1e-6, atol=0)
        or len({*map(str, config.switches or ())}) > 1
    ):
        raise ValueError(f"the agent's grid would change the problem's optimal value. {remedy}")


def _divided(env: Env, count: int | None, choosing: Stage, judging: Stage) -> tuple[Stage, Stage]:
    """Give a family's first instances to the stage that chooses, and the rest to the other."""
    if not is_family(env):
        return choosing._replace(env=env), judging._replace(env=env)
    if not (family := list(env) if isinstance(env, Iterable) else members_of(env)):
        raise ValueError("the family is empty; give at least one model")
    count = len(family) // 2 if count is None else count
    count = whole_number("selection_instances", count, 0, len(family) - 1)
    positions = list(range(len(family)))
    return (
        choosing._replace(env=family[:count], instances=positions[:count]),
        judging._replace(env=family[count:], instances=positions[count:]),
    )


def _job(
    key: Key, given: WithGrid[Algorithm], episodes: int, choosing: Stage, judging: Stage
) -> StudyJob:
    agent, grid = _with_grid(given)
    if isinstance(agent, Mapping):
        raise TypeError("give an agent, or a pair (agent, grid), not a mapping")
    judged = make_request(judging.env, agent, episodes, judging.seeds, grid, judging.record_at)
    grid = judged.config.grid
    if callable(judging.env) or judged.config.problem_parameters:
        _require_one_problem(judged)
    if all(len(values) == 1 for values in grid.values()):
        return StudyJob(key, agent, grid, None, judging)
    if choosing.instances == []:
        raise ValueError(
            "a grid needs instances to choose on and others to judge on. Give a larger family, "
            "raise selection_instances, or give one model outside a list"
        )
    chosen = make_request(choosing.env, agent, episodes, choosing.seeds, grid, [episodes])
    if choosing.instances and judging.instances:
        seen = {json.dumps(model): i for i, model in enumerate(chosen.config.models)}
        for i, model in zip(judging.instances, judged.config.models, strict=True):
            if (twin := seen.get(json.dumps(model))) is not None:
                raise ValueError(
                    f"instance {twin} chooses and instance {i} judges, but they are the same "
                    "model. Give distinct instances, or one model outside a list"
                )
    return StudyJob(key, agent, grid, choosing, judging)


def make_jobs(
    problems: Mapping[str, WithGrid[Env]],
    agents: Mapping[str, WithGrid[Algorithm]],
    episodes: int,
    selection_seeds: Seeds,
    seeds: Seeds,
    selection_instances: int | Mapping[str, int] | None,
    record_at: ArrayLike | None,
) -> list[StudyJob]:
    """Return the work for each problem and agent, in the order of the table's rows."""
    problems, agents = _named("problems", problems), _named("agents", agents)
    first, seeds = seeds_of("selection_seeds", selection_seeds), seeds_of("seeds", seeds)
    if isinstance(first, int):
        first = whole_number("selection_seeds", first, high=MAX_LISTED)
        first = list(range(FIRST_SELECTION_SEED, FIRST_SELECTION_SEED + first))
    listed = None if record_at is None else whole_numbers("record_at", record_at, 1, episodes)
    recorded = None if listed is None else np.union1d(listed, episodes).tolist()
    choosing, judging = Stage((), None, first, [episodes]), Stage((), None, seeds, recorded)
    judged = range(seeds) if isinstance(seeds, int) else set(seeds)
    if both := [seed for seed in first if seed in judged]:
        raise ValueError(
            f"selection_seeds and seeds overlap, first at {min(both)}, so the judging would "
            "flatter the choice. Give separate lists, or two counts"
        )
    wanted = selection_instances
    counts = wanted if isinstance(wanted, Mapping) else dict.fromkeys(problems, wanted)
    for name in counts.keys() - problems.keys():
        raise ValueError(f"selection_instances names {name!r}, which is not among the problems")
    jobs = []
    for name, problem in problems.items():
        with blamed(f"problem {name!r}"):
            cases = [
                (parameters, _divided(env, counts.get(name), choosing, judging))
                for parameters, env in _cases(problem)
            ]
        for parameters, stages in cases:
            for agent, given in agents.items():
                with blamed(key := Key(name, parameters, agent)):
                    jobs.append(_job(key, given, episodes, *stages))
    return jobs
