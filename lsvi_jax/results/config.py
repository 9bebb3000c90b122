"""A sweep's full configuration as plain JSON values, and the dataset's layout that follows."""

import dataclasses
import json
import math
from functools import cached_property
from typing import Any, Self

import numpy as np

FORMAT_VERSION = 1


def require_known_format(version: Any, source: object) -> None:
    if version is None:
        raise ValueError(f"{source} was not written by lsvi_jax: it has no format version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{source} has format {version}, and this lsvi_jax reads format {FORMAT_VERSION}. "
            "Upgrade lsvi_jax"
        )


@dataclasses.dataclass(frozen=True)
class Config:
    """Runs are numbered in the order of the dataset's dimensions, so the seed varies fastest."""

    models: list[dict[str, Any]]  # sizes and digests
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

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **vars_of(self)})

    @classmethod
    def from_json(cls, text: str, source: object) -> Self:
        try:
            fields = dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise ValueError(f"the configuration in {source} is damaged: {error}") from error
        require_known_format(fields.pop("format_version", None), source)
        if odd := set(fields) ^ {field.name for field in dataclasses.fields(cls)}:
            raise ValueError(f"the configuration in {source} is damaged at {sorted(odd)}")
        return cls(**fields)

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
    def sizes(self) -> dict[str, int]:
        """The dimensions that identify a run."""
        return {
            **({"agent": len(self.agents)} if self.named_agents else {}),
            **({"instance": len(self.models)} if self.family else {}),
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
        """Say how this experiment differs from `stored`, seeds and episodes aside."""

        def identity(config: Config) -> dict[str, Any]:
            return {
                "model": config.models if config.family else config.models[0],
                "agent": config.agents if config.named_agents else config.agents[""],
                "grid": config.grid,
                "dimensions": ", ".join(config.sizes),
                "agent names": ", ".join(config.agents),
                "keep": ", ".join(sorted(set(config.keep) - {"state"})) or None,
            }

        return _differences("", identity(stored), identity(self))

    def losses(self, stored: "Config") -> list[str]:
        """Say what finished results of `stored` this sweep would not reproduce."""
        lost = []
        if dropped := int((~np.isin(stored.seed_values, self.seed_values)).sum()):
            lost.append(f"{dropped:,} of its {stored.sizes['seed']:,} seeds")
        if self.episodes < stored.episodes:
            lost.append(f"its episodes after {self.episodes:,} (it has {stored.episodes:,})")
        elif self.episodes == stored.episodes and not np.isin(stored.recorded, self.recorded).all():
            lost.append("some of its recorded episodes")
        return lost


def vars_of(instance: Any) -> dict[str, Any]:
    """Return a dataclass's fields, without the deep copy that `asdict` makes."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def _differences(path: str, old: Any, new: Any) -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = {key: (old.get(key), new.get(key)) for key in old | new}
    elif isinstance(old, list) and isinstance(new, list) and old and isinstance(old[0], dict):
        if len(old) != len(new):
            return [f"there are {len(old)} instances there and {len(new)} here"]
        pairs = {str(i): pair for i, pair in enumerate(zip(old, new, strict=True))}
    elif "behaviour" in path and isinstance(old, list) and isinstance(new, list):
        # A simulator's sample sums round differently from one machine to another.
        return [] if np.allclose(old, new, rtol=1e-5, atol=1e-7) else [f"{path} differs"]
    else:
        return [] if old == new else [f"{path} is {old!s:.60} there and {new!s:.60} here"]
    return [d for key, pair in pairs.items() for d in _differences(f"{path} {key}".strip(), *pair)]
