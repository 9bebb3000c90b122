"""`lsvi-jax check`: which steps of the analysis hold for a finite model and an agent."""

import argparse
import json
from pathlib import Path
from typing import Any

import xarray as xr

from lsvi_jax import theory
from lsvi_jax.agents.explorers import LSVIUCB
from lsvi_jax.checks import probability_level
from lsvi_jax.cli import options
from lsvi_jax.models.values import require_finite
from lsvi_jax.results.config import FORMAT_VERSION
from lsvi_jax.results.directory import atomic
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
    add("--out", type=Path, metavar="DIR", help=f"gets {_DATA} and {_PLOT}")


def _claim(directory: Path, experiment: str) -> None:
    """Refuse a directory that holds another check's files."""
    directory.mkdir(parents=True, exist_ok=True)
    if (directory / _DATA).exists():
        with xr.open_dataset(directory / _DATA, engine="h5netcdf") as stored:
            if stored.attrs.get("experiment") == experiment:
                return
    elif not (directory / _PLOT).exists():
        return
    raise ValueError(f"{directory} holds a different check. Choose another --out, or remove it")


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
    with atomic(directory / _DATA) as temporary:
        tree.to_netcdf(temporary, engine="h5netcdf")
    with atomic(directory / _PLOT) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
    print(f"Wrote {directory / _DATA} and {directory / _PLOT}")


def _check(arguments: argparse.Namespace) -> None:
    mdp, agent = require_finite(options.env_from(arguments)), options.agent_from(arguments)
    delta = probability_level("--delta", arguments.delta)
    sizes = {"episodes": arguments.episodes, "seeds": arguments.seeds}
    experiment = json.dumps([mdp._identity, repr(agent), sizes, delta])
    if arguments.out is not None:
        _claim(arguments.out, experiment)
    results = {"linearity": theory.linearity(mdp)}
    if arguments.search:
        if not isinstance(agent, LSVIUCB):
            raise ValueError("--search varies a bonus_scale, so it needs --agent lsvi-ucb")
        results["optimism"] = theory.optimism(mdp, agent, delta=delta, **sizes)
    results["diagnose"] = theory.diagnose(mdp, agent, **sizes)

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
        _save(arguments.out, experiment, results)
