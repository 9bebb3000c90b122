"""`lsvi-jax run`: a sweep into a directory, with its table and plot."""

import argparse
import errno
from collections.abc import Mapping

import numpy as np

from lsvi_jax.cli import options
from lsvi_jax.cli.names import agent_fields
from lsvi_jax.cli.report import write_report
from lsvi_jax.results.config import Config
from lsvi_jax.results.curves import value_text
from lsvi_jax.sweeps.problems import Env
from lsvi_jax.sweeps.request import KEEP, Agents
from lsvi_jax.sweeps.sweep import sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, options.count
    options.add_env_arguments(parser)
    add("--episodes", type=count, required=True, metavar="N", help="episodes in each run")
    add("--seeds", type=count, required=True, metavar="N", help="use seeds 0 … N−1")
    what = "gets results.nc, summary.csv and regret.png"
    add("--out", type=options.path, required=True, metavar="DIR", help=what)
    options.add_agent_arguments(parser)
    what = "try each of these values for a field of the agent, or a parameter or field of ENV"
    add("--grid", type=options.axis, action="append", default=[], metavar="NAME=V1,V2", help=what)
    add("--record-at", type=count, nargs="+", metavar="K", help="the episodes to record")
    add("--keep", nargs="+", choices=KEEP, default=[], metavar="WHAT", help=", ".join(KEEP))
    add("--shard", metavar="I/N", help="do share I of N; I may count from 0 or from 1")
    options.add_measure_arguments(parser)
    options.add_resources(parser)


def _experiment(arguments: argparse.Namespace) -> tuple[Env, Agents, dict[str, list[float]]]:
    """Return the env, the agent or agents, and the grid, whose axes may belong to either."""
    problem, fields = options.problem_from(arguments), agent_fields(arguments.agent)
    for twice in fields.intersection(problem.takes(dict(arguments.grid), fields)):
        raise ValueError(f"both {problem.name} and an agent take {twice!r}. Rename one")
    agents, grid = options.agents_from(arguments, [x for x in arguments.grid if x[0] in fields])
    parameters = {name: values for name, values in arguments.grid if name not in fields}
    agent = agents if len(agents) > 1 else agents[arguments.agent[0]]
    hint = f". An agent's fields are {', '.join(sorted(fields))}"
    return problem.env(parameters, hint), agent, parameters | grid


def _print_defaults(agent: Agents, config: Config) -> None:
    """Say what the defaults came to, where the unit of reward has changed them."""
    for name, one in agent.items() if isinstance(agent, Mapping) else [("", agent)]:
        used = config.agents[name]
        changed = [
            f"{k}={' to '.join(value_text(x, 3) for x in np.unique([np.min(v), np.max(v)]))}"
            for k, v in used.items()
            if k in one._defaults and v != getattr(one, k)
        ]
        if changed:
            print(f"{name or used['type']}'s defaults in this unit of reward: {', '.join(changed)}")


def execute(arguments: argparse.Namespace) -> None:
    measure, maximize = options.measures_from(arguments)
    (env, agent, grid), directory = _experiment(arguments), arguments.out
    given = {k: getattr(arguments, k) for k in ("episodes", "seeds", "record_at", "keep", "shard")}
    try:
        with options.resources_from(arguments) as resources:
            result = sweep(env, agent, grid=grid, out=directory, **given, **resources)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"there is no space left to write {directory}. Free some and run the same command "
            "again: it carries on from the last save"
        ) from error
    if "incomplete" in result.attrs:
        print(f"Shard {arguments.shard} is done; {result.attrs['incomplete']}")
        return
    _print_defaults(agent, Config.from_json(result.attrs["config"], directory))
    table, plot = directory / "summary.csv", directory / "regret.png"
    write_report(result, table, plot, measure=measure, maximize=maximize)
    print(f"Results, table and plot are in {directory}")
