"""`lsvi-jax check`: which steps of the analysis hold for a finite model and an agent."""

import argparse

from lsvi_jax import theory
from lsvi_jax.agents.lsvi_ucb import LSVIUCB
from lsvi_jax.checks import probability_level
from lsvi_jax.cli import options
from lsvi_jax.models.values import require_finite
from lsvi_jax.theory import files
from lsvi_jax.theory.verdicts import model_verdicts, run_verdicts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, options.count
    options.add_env_arguments(parser, families=False)
    add("--episodes", type=count, default=200, metavar="N", help="in each run (default: 200)")
    add("--seeds", type=count, default=20, metavar="N", help="use seeds 0 … N−1 (default: 20)")
    add("--delta", type=float, default=0.05, help="the chance of failure allowed (default: 0.05)")
    options.add_agent_arguments(parser, several=False)
    add("--search", action="store_true", help="find the smallest bonus_scale that stays optimistic")
    add("--no-progress", action="store_true", help="show no progress bar")
    add("--out", type=options.path, metavar="DIR", help=f"gets {files.DATA} and {files.PLOT}")


def execute(arguments: argparse.Namespace) -> None:
    mdp = require_finite(options.problem_from(arguments).make())
    agent, out = options.agent_from(arguments), arguments.out
    delta = probability_level("--delta", arguments.delta)
    sizes = {"episodes": arguments.episodes, "seeds": arguments.seeds}
    claimed = out and files.claim(out, mdp, agent, sizes, delta, search=arguments.search)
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
        files.save(out, claimed, results)
        print(f"Wrote {out / files.DATA} and {out / files.PLOT}")
