"""A sweep's full configuration as plain JSON values, and the dataset's layout that follows."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

FORMAT_VERSION = 3
# Digests in a simulator's description, which an upgrade of JAX can change. `code` covers them.
_OF_CONSTANTS = ("constants", "available", "observe")
# Describes the code of an experiment of so many episodes, as `Config.code` does.
CodeAt = Callable[[int], dict[str, Any]]
_SAME_CODE = " or, if the code computes the same, pass same_code=True (--same-code) once"


def require_known_format(version: object, source: object, newest: int = FORMAT_VERSION) -> None:
    if version is None:
        raise ValueError(f"{source} was not written by lsvi_jax: it has no format version")
    if version not in range(1, newest + 1):
        raise ValueError(
            f"{source} has format {version}, and this lsvi_jax reads formats 1 to {newest}. "
            "Upgrade lsvi_jax"
        )


def _plain(value: object) -> object:
    """Return `value` as strict JSON holds it: "inf", "-inf" and "nan" are text there."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(x) for x in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def strict_json(value: object, indent: int | None = None) -> str:
    return json.dumps(_plain(value), allow_nan=False, indent=indent)


@dataclasses.dataclass(frozen=True)
class Config:
    """Runs are numbered in the order of the dataset's dimensions, so the seed varies fastest.

    A field that is added needs a default, which is what stored configurations without it mean.
    """

    models: list[dict[str, Any]]  # sizes and digests, in the order of `model_sizes`
    model_names: list[str]
    optimal_values: list[float] | None
    exact_regret: bool
    family: bool  # whether there is an `instance` dimension
    agents: dict[str, dict[str, Any]]
    named_agents: bool  # whether there is an `agent` dimension
    grid: dict[str, list[Any]]
    seeds: int | list[int]
    episodes: int
    record_at: list[int] | None  # None: every episode
    keep: list[str]
    versions: dict[str, str]
    format_version: int = FORMAT_VERSION
    default_records: bool = False  # whether `record_at` was left to the library
    # For each agent, the fields at their defaults, which a stored sweep need not know of.
    at_defaults: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # What made the pieces of format 1, which do not say so themselves.
    format1_versions: dict[str, str] | None = None
    observer: dict[str, Any] | None = None  # described as an agent is
    observed: list[str] = dataclasses.field(default_factory=list)  # the names that it records
    # For each instance, if any switches between models: `at`, and the models' `optimal_values`.
    switches: list[dict[str, list[Any]]] | None = None
    # The names in `grid` that went to the problem. Each of their values has its own models.
    problem_parameters: list[str] = dataclasses.field(default_factory=list)
    stacked: int | None = None  # the instances behind each of `models`, if those are stacks
    # For an interaction, which of the `observed` names are summed over rounds. None for episodes.
    totals: list[str] | None = None
    steps_per_episode: int | None = None  # if the episodes are stretches of one unbroken stream
    # Whether the agents' defaults follow the unit of reward. `agents` holds the numbers either way.
    scaled_defaults: bool = False
    # `tracer`, `episodes`, a digest of the tasks' `scales`, and for each agent the `digest` of its
    # traced runs, those of the `parts` that the user wrote, and whether something `opaque` escapes.
    code: dict[str, Any] | None = None

    def to_json(self) -> str:
        return strict_json(vars_of(self))

    @classmethod
    def from_json(cls, text: str, source: object) -> Self:
        try:
            fields = dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise ValueError(f"the configuration in {source} is damaged: {error}") from error
        require_known_format(fields.get("format_version"), source)
        if fields["format_version"] == 1:
            fields.setdefault("format1_versions", fields.get("versions"))
        known = {field.name for field in dataclasses.fields(cls)}
        try:
            fields["grid"] = {name: _numbers(values) for name, values in fields["grid"].items()}
            return cls(**{name: value for name, value in fields.items() if name in known})
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"the configuration in {source} is damaged: {error}") from error

    def made_with(self, versions: Iterable[tuple[str, str]]) -> Self:
        """Return this configuration with every (library, version) that computed some run."""
        found: dict[str, list[str]] = {}
        for name, version in sorted(versions):
            found.setdefault(name, []).append(version)
        listed = {name: ", ".join(each) for name, each in found.items()}
        return dataclasses.replace(self, versions=self.versions | listed)

    @cached_property
    def seed_values(self) -> np.ndarray:
        return np.arange(self.seeds) if isinstance(self.seeds, int) else np.array(self.seeds)

    @cached_property
    def recorded(self) -> np.ndarray:
        every = self.record_at is None
        return np.arange(1, self.episodes + 1) if every else np.array(self.record_at)

    @property
    def records(self) -> int:
        return self.episodes if self.record_at is None else len(self.record_at)

    @cached_property
    def model_sizes(self) -> dict[str, int]:
        """The dimensions that identify a model."""
        sizes = {name: len(self.grid[name]) for name in self.problem_parameters}
        instances = self.stacked or len(self.models) // math.prod(sizes.values())
        return ({"instance": instances} if self.family else {}) | sizes

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The dimensions that identify a run."""
        return {
            **({"agent": len(self.agents)} if self.named_agents else {}),
            **({"instance": self.model_sizes["instance"]} if self.family else {}),
            **{name: len(values) for name, values in self.grid.items()},
            "seed": self.seeds if isinstance(self.seeds, int) else len(self.seeds),
        }

    @property
    def runs(self) -> int:
        return math.prod(self.sizes.values())

    def position(self, runs: np.ndarray, dimension: str) -> np.ndarray:
        """Return where the runs lie along a dimension; 0 if the sweep does not have it."""
        if dimension not in self.sizes:
            return np.zeros(len(runs), int)
        index = np.unravel_index(runs, tuple(self.sizes.values()))
        return index[list(self.sizes).index(dimension)]

    def model_of(self, runs: np.ndarray) -> np.ndarray:
        """Return each run's place in `models`."""
        places = np.zeros(len(runs), int)
        for dimension, size in self.model_sizes.items():
            places = places * size + self.position(runs, dimension)
        return places

    def names_of(self, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the runs' (cell, seed): unlike a number, that name outlasts adding seeds."""
        cells, positions = np.divmod(runs, self.sizes["seed"])
        return cells, self.seed_values[positions]

    @cached_property
    def _seed_order(self) -> np.ndarray:
        return np.argsort(self.seed_values)

    def runs_named(self, cells: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return the runs' numbers, or −1 for a seed that is not in this sweep."""
        rank = np.searchsorted(self.seed_values, seeds, sorter=self._seed_order)
        positions = self._seed_order[np.minimum(rank, len(self._seed_order) - 1)]
        runs = cells * self.sizes["seed"] + positions
        return np.where(self.seed_values[positions] == seeds, runs, -1)

    def differences(self, stored: "Config") -> list[str]:
        """Say how this experiment differs from `stored`, seeds, episodes and code aside."""
        alike = self.stacked == stored.stacked  # or their digests would differ anyway

        def identity(config: Config, agents: dict[str, dict[str, Any]]) -> dict[str, Any]:
            models = list(map(_current, config.models))
            agents = {name: _current(agent) for name, agent in agents.items()}
            listed = config.model_sizes and not (config.stacked and len(models) == 1)
            return {
                "the size of the stack": config.stacked,
                "model": (models if listed else models[0]) if alike else None,
                "problem parameters": ", ".join(config.problem_parameters) or None,
                "agent": agents if config.named_agents else agents[""],
                "grid": config.grid,
                "dimensions": ", ".join(config.sizes),
                "agent names": ", ".join(config.agents),
                "observer": config.observer and _current(config.observer),
                "observed": ", ".join(sorted(config.observed)) or None,
                "keep": ", ".join(sorted(set(config.keep) - {"state"})) or None,
            }

        filled = {
            name: {k: self.agents[name][k] for k in self.at_defaults.get(name, ())} | agent
            for name, agent in stored.agents.items()
        }
        return differences(identity(stored, filled), identity(self, self.agents))

    def require_same(
        self, stored: "Config", place: object, code_at: CodeAt | None, also: Sequence[str] = ()
    ) -> list[str]:
        """Refuse a place that holds another experiment. This is the one rule for all stored work.

        Without `code_at` the code is taken on trust. `also` lists the caller's own differences.
        Return the agents of whose code the digests say nothing, and whose runs need a replay.
        """
        refuse(place, [*self.differences(stored), *also])
        if code_at is None or (old := stored.code) is None:
            return [] if code_at is None else list(self.agents)
        new, edits, doubted = code_at(old["episodes"]), [], []
        for name, now in new["agents"].items():
            edited = (then := old["agents"][name])["digest"] != now["digest"]
            if edited and old["tracer"] == new["tracer"]:
                # A part is fed by those before it, so the first that differs is the edited one.
                parts = (k for k, x in now["parts"].items() if then["parts"].get(k) != x)
                part = next(parts, self.agents[name]["type"])
                edits.append(f"the code or data behind {part} has changed")
            elif edited or now["opaque"] or old.get("scales", new["scales"]) != new["scales"]:
                doubted.append(name)
        refuse(place, edits, _SAME_CODE)
        return doubted

    def require_replayed(self, place: object, refused: Mapping[str, np.ndarray]) -> None:
        """Refuse the agents whose replay failed, given which of each one's runs differed."""
        faults = [
            f"{self.agents[name]['type']}{f' (agent {name!r})' if name else ''} no longer computes "
            f"its stored runs: {differs.sum():,} of the {len(differs):,} replayed differ. Its code "
            "or the problem's has changed, or long runs round differently here"
            for name, differs in refused.items()
        ]
        refuse(place, faults, _SAME_CODE)

    def losses(self, stored: "Config") -> list[str]:
        """Say what finished results of `stored` this sweep would not reproduce."""
        lost = []
        if dropped := int((~np.isin(stored.seed_values, self.seed_values)).sum()):
            lost.append(f"{dropped:,} of its {stored.sizes['seed']:,} seeds")
        if self.episodes < stored.episodes:
            lost.append(f"its episodes after {self.episodes:,} (it has {stored.episodes:,})")
        else:
            dropped = self.unrecorded(stored)
            # The default thins out as runs grow, and a last episode is recorded unasked. The
            # directory keeps the earlier file in those cases.
            if self.episodes > stored.episodes:
                dropped = () if self.default_records else dropped[dropped < stored.episodes]
            if len(dropped):
                lost.append(f"{len(dropped):,} of its recorded episodes (add them to record_at)")
        return lost

    def unrecorded(self, stored: "Config") -> np.ndarray:
        """Return the episodes that `stored` records and this sweep does not."""
        return np.setdiff1d(stored.recorded, self.recorded)


def refuse(place: object, faults: Iterable[str], remedy: str = "") -> None:
    """Refuse a place if there are any `faults`, which say how its experiment differs."""
    if found := list(dict.fromkeys(faults)):
        more = f"; and {len(found) - 5} more" if len(found) > 5 else ""
        raise ValueError(
            f"{place} holds a different experiment: {'; '.join(found[:5])}{more}. "
            f"Choose another directory{remedy}"
        )


def vars_of(instance: Any) -> dict[str, Any]:
    """Return a dataclass's fields, without the deep copy that `asdict` makes."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def _numbers(values: Any) -> Any:
    if isinstance(values, list):
        return [_numbers(x) for x in values]
    return float(values) if values in ("inf", "-inf") else values


def _current(description: Any) -> Any:
    """Leave out the digests of code, among them those that formats 1 and 2 stored."""
    if isinstance(description, list):
        return list(map(_current, description))
    if not isinstance(description, dict):
        return description
    digests = "code digests", *_OF_CONSTANTS * ("behaviour" in description and "dim" in description)
    return {k: _current(x) for k, x in description.items() if k not in digests}


def differences(old: object, new: object) -> list[str]:
    """Say where two descriptions differ. A key that is absent equals one that is None."""
    return _differences("", _plain(old), _plain(new))


def _differences(path: str, old: Any, new: Any) -> list[str]:
    lists, of_model = type(old) is type(new) is list, path.startswith("model")
    if type(old) is type(new) is dict:
        pairs = {key: (old.get(key), new.get(key)) for key in old | new}
    elif lists and path == "model":
        if len(old) != len(new):
            return [f"there are {len(old)} instances there and {len(new)} here"]
        pairs = dict(enumerate(zip(old, new, strict=True)))
    elif lists and of_model and "behaviour" in path and len(old) == len(new):
        # A simulator's sample sums round differently from one machine to another.
        return [] if np.allclose(old, new, rtol=1e-5, atol=1e-7) else [f"{path} differs"]
    else:
        # So does a stream's gain, which is solved for.
        gains = of_model and path.endswith(" gain") and type(old) is type(new) is float
        same = np.isclose(old, new, 1e-8, 1e-12) if gains else old == new
        return [] if same else [f"{path} is {old!s:.60} there and {new!s:.60} here"]
    return [d for key, pair in pairs.items() for d in _differences(f"{path} {key}".strip(), *pair)]
