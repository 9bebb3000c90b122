"""The arguments that name a model and agents, shared by the subcommands."""

import argparse
import dataclasses
import inspect
import json
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lsvi_jax import envs
from lsvi_jax.agents.base import Agent
from lsvi_jax.agents.explorers import LSVIPHE, LSVIUCB, RLSVI, EpsilonGreedy, LinUCB
from lsvi_jax.checks import whole_number
from lsvi_jax.envs.files import from_npz
from lsvi_jax.envs.gym import from_gymnasium, make_gymnasium

AGENTS: dict[str, type[Agent]] = {
    "lsvi-ucb": LSVIUCB,
    "epsilon-greedy": EpsilonGreedy,
    "rlsvi": RLSVI,
    "lsvi-phe": LSVIPHE,
    "linucb": LinUCB,
}
# Traced fields with a flag of their own. Any other field is set by --agent-arg.
_HYPERPARAMETERS = {
    "bonus_scale": "the multiplier of the bonus",
    "ridge": "the regression's ridge",
    "epsilon": "epsilon-greedy's chance of a random action",
    "noise_scale": "the scale of rlsvi's and lsvi-phe's perturbations",
    "cap": "the upper limit of Q; may be inf",
}


def bundled() -> dict[str, Callable[..., Any]]:
    return {name.replace("_", "-"): getattr(envs, name) for name in envs.__all__}


def count(text: str) -> int:
    """Parse a whole number, which may be written as 1e6."""
    try:
        return whole_number("count", float(text), -(2**62), 2**62)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    spelled = {"True": "true", "False": "false", "None": "null", "inf": "Infinity"}
    for parse in (json.loads, float):
        try:
            return name.replace("-", "_"), parse(spelled.get(value, value))
        except ValueError:
            continue
    return name.replace("-", "_"), value


def _add_assignments(parser: argparse.ArgumentParser, flag: str, what: str) -> None:
    parser.add_argument(
        flag, type=_assignment, action="append", default=[], metavar="NAME=VALUE", help=what
    )


def add_env_arguments(parser: argparse.ArgumentParser, *, families: bool = True) -> None:
    parser.add_argument(
        "env",
        metavar="ENV",
        help="a name from `lsvi-jax envs`, gym:ID, FILE.npz or module:function",
    )
    parser.add_argument("--horizon", type=count, metavar="H", help="steps in an episode")
    _add_assignments(parser, "--env-arg", "another argument of the problem, such as states=12")
    parser.set_defaults(instances=None)
    if families:
        parser.add_argument(
            "--instances", type=count, metavar="N", help="make N instances, with seeds 0 … N−1"
        )


def env_maker(arguments: argparse.Namespace) -> Callable[..., Any]:
    """Return a function that makes ENV, and passes any further arguments on to it."""
    name, given = arguments.env, dict(arguments.env_arg)
    if arguments.horizon is not None:
        given["horizon"] = arguments.horizon
    if name.lower().endswith(".npz") or Path(name).is_file():
        return lambda **more: from_npz(Path(name).expanduser(), **given, **more)
    if name.startswith("gym:"):
        if "horizon" not in given:
            raise ValueError(f"{name} needs --horizon")
        return lambda **more: _gymnasium(name.removeprefix("gym:"), **given, **more)
    if ":" in name:
        return lambda **more: _users_function(name, **given, **more)
    make = bundled().get(name.lower().replace("_", "-"))
    if make is None:
        raise ValueError(
            f"there is no problem {name!r}. Choose from {', '.join(bundled())}, or give gym:ID, "
            "FILE.npz or module:function"
        )

    def make_bundled(**more: Any) -> Any:
        accepted = inspect.signature(make).parameters
        for unknown in (given | more).keys() - accepted.keys():
            raise ValueError(f"{name} has no {unknown!r}; its arguments are {', '.join(accepted)}")
        return make(**given, **more)

    return make_bundled


def env_from(arguments: argparse.Namespace) -> Any:
    """Return the model, or with --instances a list of them."""
    make = env_maker(arguments)
    if arguments.instances is None:
        return make()
    return [make(seed=i) for i in range(whole_number("--instances", arguments.instances, 1, 10**6))]


def _gymnasium(name: str, horizon: int, **options: Any) -> Any:
    return from_gymnasium(make_gymnasium(name, **options) if options else name, horizon=horizon)


def _users_function(name: str, **options: Any) -> Any:
    # As with `python -m`, a module in the current directory can be named.
    sys.path.insert(0, str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)(**options)
    except Exception as error:  # the user's code can raise anything
        raise ValueError(f"{name} made no model: {type(error).__name__}: {error}") from error


def add_agent_arguments(parser: argparse.ArgumentParser, *, several: bool = True) -> None:
    """Add --agent and the hyperparameters. With `several`, each takes a list."""
    nargs = "+" if several else 1
    parser.add_argument(
        "--agent",
        nargs=nargs,
        choices=AGENTS,
        default=["lsvi-ucb"],
        metavar="NAME",
        help=f"{', '.join(AGENTS)} (default: lsvi-ucb)",
    )
    for name, what in _HYPERPARAMETERS.items():
        flag, action = f"--{name.replace('_', '-')}", "extend" if several else "store"
        parser.add_argument(flag, nargs=nargs, action=action, type=float, metavar="X", help=what)
    _add_assignments(parser, "--agent-arg", "another field of the agent, such as replan_every=50")


def agents_from(arguments: argparse.Namespace) -> tuple[dict[str, Agent], dict[str, list[float]]]:
    """Return the agents by name, and a grid of the hyperparameters given several values."""
    lists = {name: values for name in _HYPERPARAMETERS if (values := getattr(arguments, name))}
    grid = {name: values for name, values in lists.items() if len(values) > 1}
    given = {name: values[0] for name, values in lists.items()} | dict(arguments.agent_arg)
    fields = {name: {f.name for f in dataclasses.fields(AGENTS[name])} for name in arguments.agent}
    for unknown in given.keys() - (known := set().union(*fields.values())):
        raise ValueError(
            f"{' or '.join(fields)} has no {unknown!r}; the fields are {', '.join(sorted(known))}"
        )
    agents = {
        name: AGENTS[name](**{k: v for k, v in given.items() if k in own})
        for name, own in fields.items()
    }
    return agents, grid


def agent_from(arguments: argparse.Namespace) -> Agent:
    """Return the one agent of a parser made with `several=False`."""
    return next(iter(agents_from(arguments)[0].values()))
