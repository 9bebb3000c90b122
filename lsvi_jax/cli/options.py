"""The arguments that name a model and agents, shared by the subcommands."""

import argparse
import ast
import contextlib
import dataclasses
import inspect
import json
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lsvi_jax import envs
from lsvi_jax.agents.decoder_ucb import DecoderUCB
from lsvi_jax.agents.epsilon_greedy import EpsilonGreedy
from lsvi_jax.agents.lin_ucb import LinUCB
from lsvi_jax.agents.lmc_lsvi import LMCLSVI
from lsvi_jax.agents.lsvi_ucb import LSVIUCB
from lsvi_jax.agents.lsvi_ucb_plus_plus import LSVIUCBPlusPlus
from lsvi_jax.agents.psrl import PSRL
from lsvi_jax.agents.randomised import LSVIPHE, RLSVI
from lsvi_jax.agents.ucbvi import UCBVI
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import whole_number
from lsvi_jax.envs.files import from_npz
from lsvi_jax.envs.gym import from_gymnasium, make_gymnasium
from lsvi_jax.models.parametric import names_taken

AGENTS: dict[str, type[Algorithm]] = {
    "lsvi-ucb": LSVIUCB,
    "epsilon-greedy": EpsilonGreedy,
    "rlsvi": RLSVI,
    "lsvi-phe": LSVIPHE,
    "linucb": LinUCB,
    "lsvi-ucb++": LSVIUCBPlusPlus,
    "lmc-lsvi": LMCLSVI,
    "ucbvi": UCBVI,
    "psrl": PSRL,
    "decoder-ucb": DecoderUCB,
}
# Traced fields with a flag of their own. Any other field is set by --agent-arg.
_HYPERPARAMETERS = {
    "bonus_scale": "the multiplier of the bonus",
    "ridge": "the regression's ridge",
    "epsilon": "epsilon-greedy's chance of a random action",
    "noise_scale": "the noise that rlsvi, lsvi-phe and psrl assume",
    "cap": "the upper limit of Q; may be inf",
}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


def bundled() -> dict[str, Callable[..., Any]]:
    return {name.replace("_", "-"): getattr(envs, name) for name in envs.__all__}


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


def _axis(text: str) -> tuple[str, list[Any]]:
    name, listed = _named(text, "NAME=V1,V2")
    if "[" not in listed:
        return name, [typed_value(value) for value in listed.split(",")]
    if not isinstance(values := typed_value(f"[{listed}]"), list):
        raise argparse.ArgumentTypeError(f"{listed!r} is not of the form [1,2],[3,4]")
    return name, values


def _with_switches(function: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    """Read text as yes or no where the default is True or False: to Python, any text is true."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # a built-in function
        return given
    settled = dict(given)
    for name in given.keys() & parameters.keys():
        if isinstance(given[name], str) and isinstance(parameters[name].default, bool):
            if (word := given[name].strip().lower()) not in _SWITCHES:
                raise ValueError(f"{name} must be true or false, not {given[name]!r}")
            settled[name] = _SWITCHES[word]
    return settled


def add_assignments(parser: argparse.ArgumentParser, flag: str, what: str) -> None:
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
    add_assignments(parser, "--env-arg", "another argument of the problem, such as states=12")
    parser.set_defaults(instances=None)
    if families:
        parser.add_argument(
            "--instances", type=count, metavar="N", help="make N instances, with seeds 0 … N−1"
        )


def env_maker(arguments: argparse.Namespace) -> Callable[..., Any]:
    """Return a function that makes ENV, and passes any further arguments on to it."""
    name, given = arguments.env, dict(arguments.env_arg)
    horizon = arguments.horizon
    if horizon is not None and given.setdefault("horizon", horizon) != horizon:
        raise ValueError("--horizon and --env-arg horizon= disagree. Give one of them")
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
        return make(**_with_switches(make, given), **more)

    return make_bundled


def env_from(arguments: argparse.Namespace, /, **parameters: Any) -> Any:
    """Return the model, or with --instances a list of them."""
    for name in parameters.keys() & {
        *dict(arguments.env_arg),
        *["horizon"] * bool(arguments.horizon),
    }:
        raise ValueError(f"{name} is given in two ways. Keep one")
    given = [*arguments.env_arg, *parameters.items()]
    make = env_maker(argparse.Namespace(**vars(arguments) | {"env_arg": given}))
    if arguments.instances is None:
        return make()
    return [make(seed=i) for i in range(whole_number("--instances", arguments.instances, 1, 10**6))]


def problem_axes(arguments: argparse.Namespace) -> dict[str, list[Any]]:
    """Take the axes that are for ENV out of --grid, and return them."""
    name, axes = arguments.env, dict(arguments.grid)
    fields = {f.name for x in arguments.agent for f in dataclasses.fields(_agent_class(x))}
    taken = [axis for axis in axes if axis not in fields]  # a file's or Gymnasium's options
    if make := bundled().get(name.lower().replace("_", "-")):
        taken = names_taken(make, axes, fields)
    elif axes and ":" in name and not name.startswith("gym:") and not Path(name).is_file():
        with _users_code(f"{name} made no model"):
            taken = names_taken(pkgutil.resolve_name(name), axes, fields)
    for twice in fields.intersection(taken):
        raise ValueError(f"both {name} and an agent take {twice!r}. Rename one")
    arguments.grid = [axis for axis in arguments.grid if axis[0] not in taken]
    return {axis: axes[axis] for axis in taken}


def _gymnasium(name: str, horizon: int, **options: Any) -> Any:
    if any(isinstance(value, str) for value in options.values()):
        options = _with_switches(type(make_gymnasium(name).unwrapped), options)
    return from_gymnasium(make_gymnasium(name, **options) if options else name, horizon=horizon)


@contextlib.contextmanager
def _users_code(failure: str) -> Iterator[None]:
    # As with `python -m`, a module in the current directory can be named.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        yield
    except Exception as error:  # the user's code can raise anything
        raise ValueError(f"{failure}: {type(error).__name__}: {error}") from error


def _users_function(name: str, /, **options: Any) -> Any:
    with _users_code(f"{name} made no model"):
        function = pkgutil.resolve_name(name)
        return function(**_with_switches(function, options))


def _agent_name(text: str) -> str:
    if ":" in text:
        return text
    if (name := text.lower().replace("_", "-")) not in AGENTS:
        raise argparse.ArgumentTypeError(
            f"invalid choice: {text!r}. Choose from {', '.join(AGENTS)}, or give module:Class"
        )
    return name


def _agent_class(name: str) -> type[Any]:
    if name in AGENTS:
        return AGENTS[name]
    with _users_code(f"{name} cannot be loaded"):
        found = pkgutil.resolve_name(name)
    if not isinstance(found, type) or not dataclasses.is_dataclass(found):
        raise TypeError(f"{name} must be the class of an agent, such as LSVIUCB, not {found!r:.60}")
    return found


def add_agent_arguments(parser: argparse.ArgumentParser, *, several: bool = True) -> None:
    """Add --agent and the hyperparameters. With `several`, each takes a list."""
    nargs = "+" if several else 1
    parser.add_argument(
        "--agent",
        nargs=nargs,
        type=_agent_name,
        default=["lsvi-ucb"],
        metavar="NAME",
        help=f"{', '.join(AGENTS)} or module:Class (default: lsvi-ucb)",
    )
    for name, what in _HYPERPARAMETERS.items():
        flag, action = f"--{name.replace('_', '-')}", "extend" if several else "store"
        parser.add_argument(flag, nargs=nargs, action=action, type=float, metavar="X", help=what)
    add_assignments(parser, "--agent-arg", "another field of the agent, such as replan_every=50")
    parser.set_defaults(grid=[])
    if several:
        what = "try each of these values for a field of the agent, or a parameter of ENV"
        parser.add_argument("--grid", type=_axis, action="append", metavar="NAME=V1,V2", help=what)


def agents_from(
    arguments: argparse.Namespace,
) -> tuple[dict[str, Algorithm], dict[str, list[float]]]:
    """Return the agents by name, and a grid of the hyperparameters given several values."""
    lists = {name: values for name in _HYPERPARAMETERS if (values := getattr(arguments, name))}
    grid = {name: values for name, values in lists.items() if len(values) > 1}
    given = dict(arguments.agent_arg)
    for name, values in (*lists.items(), *arguments.grid):
        if name in given:
            raise ValueError(f"{name} is given in two ways. Keep one")
        given[name] = values[0]
    grid |= dict(arguments.grid)
    classes = {name: _agent_class(name) for name in arguments.agent}
    fields = {
        name: {f.name for f in dataclasses.fields(x) if f.init} for name, x in classes.items()
    }
    for unknown in given.keys() - (known := set().union(*fields.values())):
        raise ValueError(
            f"{' or '.join(fields)} has no {unknown!r}; the fields are {', '.join(sorted(known))}"
        )
    agents = {}
    for name, cls in classes.items():
        own = _with_switches(cls, {k: v for k, v in given.items() if k in fields[name]})
        with contextlib.nullcontext() if name in AGENTS else _users_code(f"{name} cannot be made"):
            agents[name] = cls(**own)
    return agents, grid


def agent_from(arguments: argparse.Namespace) -> Algorithm:
    """Return the one agent of a parser made with `several=False`."""
    return next(iter(agents_from(arguments)[0].values()))
