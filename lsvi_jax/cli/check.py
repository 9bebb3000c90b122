"""`lsvi-jax check`: which steps of the analysis hold for a finite model and an agent."""

import argparse
import ast
import contextlib
import dataclasses
import json
import re
from pathlib import Path

import xarray as xr

from lsvi_jax import theory
from lsvi_jax.agents.lsvi import LSVIUCB
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import probability_level
from lsvi_jax.cli import options
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.values import require_finite
from lsvi_jax.results.config import FORMAT_VERSION, differences, require_known_format, strict_json
from lsvi_jax.results.dataset import checksummed
from lsvi_jax.results.directory import atomic
from lsvi_jax.sweeps.request import make_request
from lsvi_jax.theory.diagnostics import model_verdicts, run_verdicts

DATA, PLOT = "check.nc", "check.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, options.count
    options.add_env_arguments(parser, families=False)
    add("--episodes", type=count, default=200, metavar="N", help="in each run (default: 200)")
    add("--seeds", type=count, default=20, metavar="N", help="use seeds 0 … N−1 (default: 20)")
    add("--delta", type=float, default=0.05, help="the chance of failure allowed (default: 0.05)")
    options.add_agent_arguments(parser, several=False)
    add("--search", action="store_true", help="find the smallest bonus_scale that stays optimistic")
    add("--no-progress", action="store_true", help="show no progress bar")
    add("--out", type=options.path, metavar="DIR", help=f"gets {DATA} and {PLOT}")


def execute(arguments: argparse.Namespace) -> None:
    mdp = require_finite(options.problem_from(arguments).make())
    agent, out = options.agent_from(arguments), arguments.out
    delta = probability_level("--delta", arguments.delta)
    sizes = {"episodes": arguments.episodes, "seeds": arguments.seeds}
    claimed = out and _claim(out, mdp, agent, sizes, delta, arguments.search)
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
    if out is not None:
        save(out, claimed, results)
        print(f"Wrote {out / DATA} and {out / PLOT}")


def _literal(text: str) -> object:
    for parse in (ast.literal_eval, float):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text)
    return text


def _agent_of_format_1(text: str) -> dict[str, object]:
    """Read the repr that format 1 stored, of a bundled agent."""
    pairs = re.findall(r"(\w+)=(?:array\()?(\[.*?\]|[^,)]+)", text, re.DOTALL)
    return {"type": text.partition("(")[0]} | {k: _literal(x) for k, x in pairs}


def _claim(
    directory: Path,
    mdp: LinearMDP,
    agent: Algorithm,
    sizes: dict[str, int],
    delta: float,
    search: bool,
) -> dict[str, str]:
    """Refuse a directory that holds another check's files, or more than this one would write.

    Return the description of this check, for `save`.
    """
    request = make_request(mdp, agent, sizes["episodes"], 1)
    config = stored = request.traced
    directory.mkdir(parents=True, exist_ok=True)
    if (path := directory / DATA).exists():
        with path.open("rb") as file, xr.open_datatree(file, engine="h5netcdf") as tree:
            attrs, searched = dict(tree.attrs), "optimism" in tree.children
        require_known_format(attrs.get("format_version"), path)
        model, then, *settings = json.loads(attrs.get("experiment", "[{}, {}]"))
        then = _agent_of_format_1(then) if isinstance(then, str) else then
        code = json.loads(attrs.get("code", "null"))
        stored = dataclasses.replace(config, models=[model], agents={"": then}, code=code)
        found = differences({"the setting": settings}, {"the setting": [sizes, delta]})
        found += ["it has the results of --search"] * (searched and not search)
    else:
        found = [f"it has a {PLOT} without its {DATA}"] * (directory / PLOT).exists()
    config.require_same(stored, directory, request.code_at, found)
    experiment = [*config.models, config.agents[""], sizes, delta]
    return {"experiment": strict_json(experiment), "code": strict_json(config.code)}


def save(directory: Path, claimed: dict[str, str], results: dict[str, xr.Dataset]) -> None:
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
    root = xr.Dataset(attrs={"format_version": FORMAT_VERSION, **claimed})
    tree = xr.DataTree.from_dict({"/": root, **results})
    encoding = {f"/{name}": checksummed(result) for name, result in results.items()}
    # Given a path, HDF5 would ask for a lock, which not every file system has.
    with atomic(directory / DATA) as temporary, temporary.open("w+b") as file:
        tree.to_netcdf(file, engine="h5netcdf", encoding=encoding)
    with atomic(directory / PLOT) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
