"""`lsvi-jax compare`, and the file that describes a study."""

import argparse
import difflib
import sys
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.cli import options
from lsvi_jax.cli.names import NamedProblem, agent_name, make_agents
from lsvi_jax.cli.report import write_study
from lsvi_jax.studies.compare import compare
from lsvi_jax.studies.plan import WithGrid, blamed
from lsvi_jax.sweeps.problems import Env


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=options.path, metavar="STUDY.toml", help="the problems, agents and sizes")
    add("--out", type=options.path, required=True, metavar="DIR", help="gets runs, tables, plots")
    add("--shard", metavar="I/N", help="do every Nth pair of a problem and an agent")
    options.add_measure_arguments(parser)
    options.add_resources(parser)


def execute(arguments: argparse.Namespace) -> None:
    given, out = read_study(arguments.file), arguments.out
    measure, maximize = options.measures_from(arguments)
    if measure is not None or maximize is not None:  # the flags replace the file's choice
        given |= {"measure": measure or given.get("measure"), "maximize": maximize}
    with options.resources_from(arguments) as resources:
        study = compare(**given, out=out, shard=arguments.shard, **resources)
    if study.incomplete:
        print(f"Shard {arguments.shard} is done; {study.incomplete}")
        return
    write_study(study, out, "table", "regret", "sensitivity")
    print(f"Runs, tables and figures are in {out}")


_COUNTS = ("episodes", "seeds", "selection_seeds", "record_at")
_SETTINGS = (*_COUNTS, "level", "solved_within", "measure", "maximize")
_SECTIONS = ("problems", "agents")


class _Written(float):
    """A float that remembers its spelling, since a count written 1.000 may mean a thousand."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _count(value: object) -> int | list[object]:
    if isinstance(value, list):
        return [_count(x) for x in value]
    return options.count(value.text if isinstance(value, _Written) else str(value))


def _value(value: Any) -> Any:
    """Read quoted text as the command line would, so that "false" is not taken for true."""
    if isinstance(value, dict):
        return {key: _value(x) for key, x in value.items()}
    if isinstance(value, list):
        return [_value(x) for x in value]
    if isinstance(value, _Written):
        return float(value)
    return options.typed_value(value) if isinstance(value, str) else value


def _keys(table: object, known: Collection[str]) -> dict[str, Any]:
    """Accept a hyphen for an underscore, and the file's own keys in any case."""
    if not isinstance(table, dict):
        raise ValueError(f"expected keys and values under a [heading], not {table!r:.60}")
    found = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        name = name.lower() if name.lower() in known else name
        if name in found:
            raise ValueError(f"{name} is given twice")
        found[name] = value
    return found


def _name(table: dict[str, Any], key: str, example: str) -> str:
    if not isinstance(name := table.pop(key, None), str):
        raise ValueError(f'it needs a line such as {key} = "{example}"')
    for stray in table.keys() & _SETTINGS:
        raise ValueError(f"{stray} applies to the whole study; move it above the first [heading]")
    return name.strip()


def _refuse_dotted(section: str, name: str, table: object, key: str) -> None:
    """In TOML, [agents.UCB-0.3] is a table 3 inside a table UCB-0."""
    for part, inner in table.items() if isinstance(table, dict) else ():
        if isinstance(inner, dict) and key in map(str.lower, inner):
            raise ValueError(f'a name with a dot needs quotes: write [{section}."{name}.{part}"]')
        _refuse_dotted(section, f"{name}.{part}", inner, key)


def _problem(given: object, folder: Path) -> tuple[WithGrid[Env], int | None]:
    """Return a problem as `compare` takes it, and how many of its instances choose."""
    counted = ("horizon", "instances", "selection_instances")
    table = _keys(given, ("env", "grid", "continuing", *counted))
    name = _name(table, "env", "river-swim")
    for key in table.keys() & counted:
        with blamed(key):
            table[key] = _count(table[key])
    table = _value(table)
    instances, choosing = table.pop("instances", None), table.pop("selection_instances", None)
    if instances is None and choosing is not None:
        raise ValueError("selection_instances needs instances")
    grid = _keys(table.pop("grid", {}), ())
    for twice in table.keys() & ({*grid} | ({"seed"} if instances else set())):
        raise ValueError(f"{twice} is also set by {'grid' if twice in grid else 'instances'}")
    if name.lower().endswith(".npz"):
        name = str(folder / Path(name).expanduser())
    if not isinstance(continuing := table.pop("continuing", False), bool):
        raise ValueError(f"continuing must be true or false, not {continuing!r:.60}")
    env = NamedProblem(name, table, instances, continuing).env(grid)
    return ((env, grid) if grid else env), choosing


def _agent(given: object) -> WithGrid[Algorithm]:
    table = _keys(given, ("agent",))
    name = agent_name(_name(table, "agent", "lsvi-ucb"))
    table = _value(table)
    lists = {key: values for key, values in table.items() if isinstance(values, list)}
    for key in [key for key, values in lists.items() if not values]:
        raise ValueError(f"{key} is an empty list; give at least one value")
    first = table | {key: values[0] for key, values in lists.items()}
    grid = {key: values for key, values in lists.items() if len(values) > 1}
    return make_agents([name], first)[name], grid


def _parsed(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8, as TOML must be. Save it as UTF-8") from None
    try:
        return tomllib.loads(text, parse_float=_Written)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f'{error}. In TOML, text and names with spaces stand in straight "quotes", lists in '
            "[brackets], and numbers look like 1000 or 0.5"
        ) from None


def read_study(path: Path) -> dict[str, Any]:
    """Return `compare`'s arguments. Files and modules are looked for beside the study's file."""
    with blamed(path):
        known = (*_SETTINGS, "unit", *_SECTIONS)  # a problem may have an argument `unit` too
        study = _keys(_parsed(path), known)
        for key in [key for key in study if key not in known]:
            close = difflib.get_close_matches(key.lower(), known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}"
            raise ValueError(f"there is no key {key!r}. {hint}")
        for key in [key for key in ("episodes", "seeds", *_SECTIONS) if key not in study]:
            form = f"[{key}.NAME]" if key in _SECTIONS else f"{key} = N above the first [heading]"
            raise ValueError(f"{key} is missing; add {form}")
        for key, value in study.items():
            with blamed(key):
                if key in _SETTINGS:
                    study[key] = _count(value) if key in _COUNTS else _value(value)
                elif key in _SECTIONS and not isinstance(value, dict):
                    raise ValueError(f"give each one a heading with its name: [{key}.NAME]")
        for section, key in zip(_SECTIONS, ("env", "agent"), strict=True):
            for name, table in study[section].items():
                _refuse_dotted(section, name, table, key)
        sys.path.insert(0, str(path.parent.absolute()))
        problems, agents, choosing = {}, {}, {}
        for name, table in study["problems"].items():
            with blamed(f"problems.{name}"):
                problems[name], choosing[name] = _problem(table, path.parent)
        for name, table in study["agents"].items():
            with blamed(f"agents.{name}"):
                agents[name] = _agent(table)
    return study | {"problems": problems, "agents": agents, "selection_instances": choosing}
