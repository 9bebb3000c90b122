"""`lsvi-jax tune`: follow the gradient of expected regret from an agent's settings."""

import argparse
from pathlib import Path
from typing import Any

from lsvi_jax.checks import real_number
from lsvi_jax.cli import options
from lsvi_jax.results.config import FORMAT_VERSION, strict_json
from lsvi_jax.results.directory import atomic
from lsvi_jax.results.tables import write_csv
from lsvi_jax.sweeps.identity import field_values
from lsvi_jax.tuning.result import Tuning
from lsvi_jax.tuning.space import DEFAULT_SMOOTHING
from lsvi_jax.tuning.tune import tune

FILES = ("tuning.json", "history.csv", "tuning.png")  # a summary, the path and its picture


def _bound(text: str) -> tuple[str, tuple[float, float]]:
    name, _, pair = text.partition("=")
    try:
        low, high = map(float, pair.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form FIELD=LOW:HIGH") from None
    return _field(name), (low, high)


def _field(text: str) -> str:
    return text.replace("-", "_")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, options.count
    options.add_env_arguments(parser)
    add("--episodes", type=count, required=True, metavar="N", help="episodes in each run")
    add("--budget", type=count, required=True, metavar="N", help="the most runs to tune with")
    add("--out", type=options.path, metavar="DIR", help="resumes there; gets a summary and a plot")
    options.add_agent_arguments(parser, several=False)
    add("--fields", type=_field, nargs="+", metavar="FIELD", help="the fields to tune")
    options.add_assignments(parser, "--parameter", "tune this parameter or field of ENV, from here")
    add("--additive", type=_field, nargs="+", default=[], metavar="FIELD", help="not in log space")
    add("--no-modes", action="store_true", help="move each entry of an array alone")
    add("--bounds", type=_bound, nargs="+", action="extend", metavar="FIELD=LOW:HIGH")
    add("--optimizer", metavar="NAME", help="an optimiser of optax, such as adam or sgd")
    add("--learning-rate", type=float, metavar="X", help="a constant one, in log space")
    add("--smoothing", type=float, default=DEFAULT_SMOOTHING, metavar="X", help="σ in log space")
    add("--batch", type=count, metavar="N", help="runs in one iteration")
    add("--held-out", type=count, metavar="N", help="instances that only judge the result")
    add("--evaluation-runs", type=count, default=64, metavar="N", help="for before and for after")
    add("--seed", type=count, default=0, metavar="N", help="decides every random number")
    add("--measure", metavar="NAME", help="what to tune for, if not regret")
    direction = parser.add_mutually_exclusive_group().add_argument
    direction("--maximize", action="store_true", default=None, help="more of the measure is better")
    direction("--minimize", action="store_false", dest="maximize", help="less is, even of a reward")
    options.add_resources(parser)


def _optimizer(name: str | None, rate: float | None) -> Any:
    if name is None and rate is None:
        return None
    import optax

    rate = 0.3 if rate is None else real_number("--learning-rate", rate, low=0)
    try:
        return getattr(optax, name or "adam")(learning_rate=rate)
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"optax has no optimiser {name!r} that needs only a learning rate. Try adam, rmsprop "
            "or sgd"
        ) from error


def execute(arguments: argparse.Namespace) -> None:
    problem, parameters = options.problem_from(arguments), dict(arguments.parameter)
    env, agent = problem.env(parameters), options.agent_from(arguments)
    optimizer = _optimizer(arguments.optimizer, arguments.learning_rate)
    if (out := arguments.out) is not None:
        claim(out)
    passed = "episodes", "budget", "seed", "fields", "smoothing", "batch", "held_out"
    passed += "evaluation_runs", "additive", "measure", "maximize"
    settings = {name: getattr(arguments, name) for name in passed}
    settings |= {"parameters": parameters, "modes": not arguments.no_modes}
    bounds = dict(arguments.bounds or ())
    with options.resources_from(arguments) as resources:
        result = tune(
            env, agent, bounds=bounds, optimizer=optimizer, out=out, **settings, **resources
        )
    print(result)
    if out is not None:
        given = "env", "horizon", "env_arg", "instances", "continuing", "optimizer", "learning_rate"
        save(result, settings | {name: getattr(arguments, name) for name in given}, out)
        print(f"Wrote {', '.join(FILES)} in {out}")


def claim(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)  # fails before the runs, not after them
    for name in FILES:
        if (directory / name).exists():
            raise ValueError(f"{directory} already holds a {name}. Choose another --out")


def save(result: Tuning, settings: dict[str, Any], directory: Path) -> None:
    from matplotlib.figure import Figure

    record = {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "type": type(result.agent).__name__,
        "initial": field_values(result.initial),
        "agent": field_values(result.agent),
        "parameters": result.parameters,
        **{name: getattr(result, name) for name in ("bounds", "runs", "measure", "level")},
        **{name: getattr(result, name)._asdict() for name in ("before", "after", "change")},
    }
    table = result.history.to_dataframe().reset_index()
    figure = result.plot(figure=Figure(layout="constrained"))  # needs no display
    claim(directory)  # another command may have finished here meanwhile
    summary, history, plot = (directory / name for name in FILES)
    with atomic(summary) as temporary:
        temporary.write_text(strict_json(record, indent=2) + "\n")
    with atomic(history) as temporary:
        write_csv(table, temporary)
    with atomic(plot) as temporary:
        figure.savefig(temporary, format="png", dpi=130)
