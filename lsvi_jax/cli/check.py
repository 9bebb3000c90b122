"""`lsvi-jax check`: which steps of the analysis hold for a finite model and an agent."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import xarray as xr

from lsvi_jax import theory
from lsvi_jax.agents.lsvi_ucb import LSVIUCB
from lsvi_jax.checks import probability_level
from lsvi_jax.cli import options
from lsvi_jax.models.values import require_finite
from lsvi_jax.results.config import (
    FORMAT_VERSION,
    code_edits,
    differences,
    require_known_format,
    strict_json,
    without_code,
)
from lsvi_jax.results.dataset import checksummed
from lsvi_jax.results.directory import atomic
from lsvi_jax.sweeps.identity import describe_agent, describe_model, fields_at_defaults
from lsvi_jax.theory.verdicts import model_verdicts, run_verdicts

_DATA, _PLOT = "check.nc", "check.png"


def add_command(commands: Any) -> None:
    parser = commands.add_parser("check", help="check the theory on a model", description=__doc__)
    parser.set_defaults(handler=_check)
    add, count = parser.add_argument, options.count
    options.add_env_arguments(parser, families=False)
    add("--episodes", type=count, default=200, metavar="N", help="in each run (default: 200)")
    add("--seeds", type=count, default=20, metavar="N", help="use seeds 0 … N−1 (default: 20)")
    add("--delta", type=float, default=0.05, help="the chance of failure allowed (default: 0.05)")
    options.add_agent_arguments(parser, several=False)
    add("--search", action="store_true", help="find the smallest bonus_scale that stays optimistic")
    add("--no-progress", action="store_true", help="show no progress bar")
    add("--out", type=Path, metavar="DIR", help=f"gets {_DATA} and {_PLOT}")


def _agent_of_format_1(text: str) -> dict[str, Any]:
    """Read the repr that format 1 stored, of a bundled agent."""
    pairs = re.findall(r"(\w+)=(?:array\()?(\[.*?\]|[^,)]+)", text, re.DOTALL)
    return {"type": text.partition("(")[0]} | {k: options.typed_value(x) for k, x in pairs}


def _claim(directory: Path, experiment: list[Any], defaults: list[str], *, search: bool) -> None:
    """Refuse a directory that holds another check's files, or more than this one would write."""
    directory.mkdir(parents=True, exist_ok=True)
    path, found = directory / _DATA, []
    if path.exists():
        with path.open("rb") as file, xr.open_datatree(file, engine="h5netcdf") as tree:
            attrs, searched = dict(tree.attrs), "optimism" in tree.children
        require_known_format(attrs.get("format_version"), path)
        model, agent, *settings = json.loads(attrs.get("experiment", "[{}, {}]"))
        agent = _agent_of_format_1(agent) if isinstance(agent, str) else agent
        agent = {name: experiment[1].get(name) for name in defaults} | agent

        def named(model: Any, agent: Any, *settings: Any) -> dict[str, Any]:
            return {"model": model, "agent": without_code(agent), "the setting": settings}

        found = differences(named(model, agent, *settings), named(*experiment))
        found = found or code_edits("the agent", agent, experiment[1])
        found += ["it has the results of --search"] * (searched and not search)
    elif (directory / _PLOT).exists():
        found = [f"it has a {_PLOT} without its {_DATA}"]
    if found:
        raise ValueError(
            f"{directory} holds a different check: {found[0]}. Choose another --out, or remove it"
        )


def _save(directory: Path, experiment: str, results: dict[str, xr.Dataset]) -> None:
    from matplotlib.figure import Figure

    panels = [
        (theory.plot_linearity, "linearity"),
        (theory.plot_concentration, "diagnose"),
        (theory.plot_regret_bound, "diagnose"),
        *[(theory.plot_optimism, "optimism")] * ("optimism" in results),
    ]
    figure = Figure(figsize=(7, 3.8 * len(panels)), layout="constrained")  # needs no display
    for ax, (plot, name) in zip(figure.subplots(len(panels)), panels, strict=True):
        plot(results[name], ax=ax)
    root = xr.Dataset(attrs={"format_version": FORMAT_VERSION, "experiment": experiment})
    tree = xr.DataTree.from_dict({"/": root, **results})
    encoding = {f"/{name}": checksummed(result) for name, result in results.items()}
    # Given a path, HDF5 would ask for a lock, which not every file system has.
    with atomic(directory / _DATA) as temporary, temporary.open("w+b") as file:
        tree.to_netcdf(file, engine="h5netcdf", encoding=encoding)
    with atomic(directory / _PLOT) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
    print(f"Wrote {directory / _DATA} and {directory / _PLOT}")


def _check(arguments: argparse.Namespace) -> None:
    mdp, agent = require_finite(options.env_from(arguments)), options.agent_from(arguments)
    delta = probability_level("--delta", arguments.delta)
    sizes = {"episodes": arguments.episodes, "seeds": arguments.seeds}
    experiment = [describe_model(mdp), describe_agent(agent, {}), sizes, delta]
    if arguments.out is not None:
        _claim(arguments.out, experiment, fields_at_defaults(agent), search=arguments.search)
    results, shown = {"linearity": theory.linearity(mdp)}, not arguments.no_progress
    if arguments.search:
        if not isinstance(agent, LSVIUCB):
            raise ValueError("--search varies a bonus_scale, so it needs --agent lsvi-ucb")
        results["optimism"] = theory.optimism(mdp, agent, delta=delta, progress=shown, **sizes)
    results["diagnose"] = theory.diagnose(mdp, agent, progress=shown, **sizes)

    print(f"{mdp!r}\n{arguments.agent[0]}, {arguments.episodes:,} episodes, δ = {delta:g}\n")
    verdicts = model_verdicts(results["linearity"]) + run_verdicts(results["diagnose"], delta)
    width = max(len(verdict.claim) for verdict in verdicts)
    for claim, holds, evidence in verdicts:
        print(f"{'holds' if holds else 'FAILS'}  {claim:{width}}  {evidence}".rstrip())
    if arguments.search:
        found = results["optimism"]
        smallest = found["smallest_bonus_scale"]
        size = f"{float(smallest):.3g}" if smallest.notnull() else "none found"
        print(
            f"\nSmallest bonus_scale that stays optimistic: {size}. "
            f"The paper's is c × {float(found['paper_bonus_scale']):.3g}."
        )
    if arguments.out is not None:
        _save(arguments.out, strict_json(experiment), results)
