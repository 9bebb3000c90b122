"""The flags that subcommands share, and values as people type them."""

import argparse
import ast
import contextlib
import json
import logging
import re
import string
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lsvi_jax.backends.layouts import LAYOUTS
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import byte_count, whole_number
from lsvi_jax.cli.names import AGENTS, NamedProblem, agent_name, make_agents
from lsvi_jax.results.curves import Maximize, Measures

# Traced fields with a flag of their own. Any other field is set by --agent-arg.
_HYPERPARAMETERS = {
    "bonus_scale": "the multiplier of the bonus",
    "ridge": "the regression's ridge",
    "epsilon": "epsilon-greedy's chance of a random action",
    "noise_scale": "the noise that rlsvi, lsvi-phe and psrl assume",
    "cap": "the upper limit of Q; may be inf",
}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def refuse_grouping(text: str) -> None:
    """Refuse 1.000, which is one in some countries and a thousand in others."""
    if match := re.fullmatch(r"\s*([+-]?[1-9]\d{0,2})\.000\s*", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} could mean {match[1]} or {match[1]}000. Write one of those"
        )


def count(text: str) -> int:
    """Parse a whole number, which may be written as 1e6."""
    refuse_grouping(text)
    try:
        return whole_number("count", float(text), -(2**62), 2**62)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def size(text: str) -> int:
    refuse_grouping(text.rstrip(string.ascii_letters + " "))
    try:
        return byte_count("size", text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB") from None


def path(text: str) -> Path:
    """Expand ~ here too, since a shell leaves it alone in --out=~/results."""
    return Path(text).expanduser()


def typed_value(text: str) -> Any:
    """Read a number, a truth value or a list, as JSON or Python writes it. The rest is text."""
    if (word := text.strip().lower()) in _WORDS:
        return _WORDS[word]
    # Without brackets, 0,5 would be read as a pair.
    bracketed = [ast.literal_eval] if word.startswith(("[", "(")) else []
    for parse in (json.loads, float, *bracketed):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text)
    return text


def _named(text: str, form: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form {form}")
    return name.strip().replace("-", "_"), value


def _assignment(text: str) -> tuple[str, Any]:
    name, value = _named(text, "NAME=VALUE")
    refuse_grouping(value)
    return name, typed_value(value)


def axis(text: str) -> tuple[str, list[Any]]:
    name, listed = _named(text, "NAME=V1,V2")
    if "[" not in listed:
        return name, [typed_value(value) for value in listed.split(",")]
    if not isinstance(values := typed_value(f"[{listed}]"), list):
        raise argparse.ArgumentTypeError(f"{listed!r} is not of the form [1,2],[3,4]")
    return name, values


def add_assignments(parser: argparse.ArgumentParser, flag: str, what: str) -> None:
    parser.add_argument(
        flag, type=_assignment, action="append", default=[], metavar="NAME=VALUE", help=what
    )


def add_env_arguments(parser: argparse.ArgumentParser, *, families: bool = True) -> None:
    parser.add_argument(
        "env",
        metavar="ENV",
        help="a name from `lsvi-jax envs`, gym:ID, FILE.npz or module:name",
    )
    parser.add_argument("--horizon", type=count, metavar="H", help="steps in an episode")
    add_assignments(parser, "--env-arg", "an argument or field of the problem, such as states=12")
    parser.set_defaults(instances=None, continuing=False)
    if families:
        parser.add_argument(
            "--instances", type=count, metavar="N", help="make N instances, with seeds 0 … N−1"
        )
        what = "play one unbroken stream: --episodes counts rounds of H steps, and results steps"
        parser.add_argument("--continuing", action="store_true", help=what)


def problem_from(arguments: argparse.Namespace) -> NamedProblem:
    given, horizon = dict(arguments.env_arg), arguments.horizon
    if horizon is not None and given.setdefault("horizon", horizon) != horizon:
        raise ValueError("--horizon and --env-arg horizon= disagree. Give one of them")
    return NamedProblem(arguments.env, given, arguments.instances, arguments.continuing)


def add_agent_arguments(parser: argparse.ArgumentParser, *, several: bool = True) -> None:
    """Add --agent and the hyperparameters. With `several`, each takes a list."""
    nargs = "+" if several else 1
    parser.add_argument(
        "--agent",
        nargs=nargs,
        type=agent_name,
        default=["lsvi-ucb"],
        metavar="NAME",
        help=f"{', '.join(AGENTS)} or module:Class (default: lsvi-ucb)",
    )
    for name, what in _HYPERPARAMETERS.items():
        flag, action = f"--{name.replace('_', '-')}", "extend" if several else "store"
        parser.add_argument(flag, nargs=nargs, action=action, type=float, metavar="X", help=what)
    add_assignments(parser, "--agent-arg", "another field of the agent, such as replan_every=50")


def agents_from(
    arguments: argparse.Namespace, axes: Sequence[tuple[str, list[Any]]] = ()
) -> tuple[dict[str, Algorithm], dict[str, list[float]]]:
    """Return the agents by name, and a grid of `axes` and of the flags given several values."""
    lists = {name: values for name in _HYPERPARAMETERS if (values := getattr(arguments, name))}
    given = dict(arguments.agent_arg)
    for name, values in (*lists.items(), *axes):
        if name in given:
            raise ValueError(f"{name} is given in two ways. Keep one")
        given[name] = values[0]
    grid = {name: values for name, values in lists.items() if len(values) > 1}
    return make_agents(arguments.agent, given), grid | dict(axes)


def agent_from(arguments: argparse.Namespace) -> Algorithm:
    """Return the one agent of a parser made with `several=False`."""
    return agents_from(arguments)[0][arguments.agent[0]]


def add_measure_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--measure", nargs="+", metavar="NAME", help="what to show, if not regret")
    add("--maximize", nargs="*", metavar="NAME", help="more is better: of these, or all measures")
    add("--minimize", nargs="*", metavar="NAME", help="less is better, although it is a reward")


def measures_from(arguments: argparse.Namespace) -> tuple[Measures, Maximize]:
    names, flags = arguments.measure, {True: arguments.maximize, False: arguments.minimize}
    given = {more: own or names or [None] for more, own in flags.items() if own is not None}
    if set(given.get(True, ())) & set(given.get(False, ())):
        raise ValueError("--maximize and --minimize name the same measure")
    directions: dict[Any, bool] = {name: more for more, own in given.items() for name in own}
    if None in directions:
        return names, directions[None]
    chosen: Any = names or list(directions) or None
    return chosen, directions or None


def add_resources(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-memory", type=size, metavar="SIZE", help="for runs in progress, such as 500MB")
    add("--scheduler", metavar="ADDRESS", help="send the work to this Dask scheduler's workers")
    add("--layout", choices=LAYOUTS, help="override the choice made for the backend")
    add("--same-code", action="store_true", help="edits to your own code changed no result")
    add("--device", choices=("cpu", "gpu"), help="by default a GPU if JAX has one")
    add("--no-progress", action="store_true", help="show no progress bar")


@contextlib.contextmanager
def resources_from(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the flags of `add_resources` as arguments of `sweep`, `compare` or `tune`."""
    with _connected(arguments.scheduler) as client:
        named = {k: getattr(arguments, k) for k in ("max_memory", "layout", "same_code", "device")}
        yield named | {"client": client, "progress": not arguments.no_progress}


def _connected(address: str | None) -> Any:
    if address is None:
        return contextlib.nullcontext()
    try:
        from distributed import Client
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "--scheduler needs the cluster extra: pip install distributed"
        ) from error
    for name in ("distributed", "distributed.client"):  # the sweep reports what matters
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return Client(address)
