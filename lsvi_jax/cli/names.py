"""The problems and agents that a command line or a study file names."""

import argparse
import contextlib
import dataclasses
import inspect
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lsvi_jax import envs, features
from lsvi_jax.agents.decoder_ucb import DecoderUCB
from lsvi_jax.agents.lin_ucb import LinUCB
from lsvi_jax.agents.lmc_lsvi import LMCLSVI
from lsvi_jax.agents.lscvi_ucb import LSCVIUCB
from lsvi_jax.agents.lsvi import LSVIUCB
from lsvi_jax.agents.lsvi_ucb_plus_plus import LSVIUCBPlusPlus
from lsvi_jax.agents.psrl import PSRL
from lsvi_jax.agents.randomised import LSVIPHE, RLSVI, EpsilonGreedy
from lsvi_jax.agents.ucbvi import UCBVI
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import whole_number
from lsvi_jax.envs.files import from_npz
from lsvi_jax.envs.gym import actions_of, from_gymnasium, make_gymnasium
from lsvi_jax.interactions import Continuing
from lsvi_jax.models.parametric import names_taken
from lsvi_jax.models.prepare import Model
from lsvi_jax.runs.interaction import Interaction
from lsvi_jax.sweeps.problems import fields_of, is_family, members_of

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
    "lscvi-ucb": LSCVIUCB,
}
_OF_FROM_GYMNASIUM = "horizon", "features", "repeat", "max_reward", "optimal_value"
_BOX_MAPS = {"radial-basis": features.radial_basis, "random-fourier": features.random_fourier}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


def bundled() -> dict[str, Callable[..., Any]]:
    return {name.replace("_", "-"): getattr(envs, name) for name in envs.__all__}


@dataclasses.dataclass(frozen=True)
class NamedProblem:
    """A bundled name, gym:ID, FILE.npz or module:name, with the arguments given for it."""

    name: str
    arguments: Mapping[str, Any]
    instances: int | None = None
    continuing: bool = False

    def env(self, parameters: Collection[str] = (), hint: str = "") -> Any:
        """Return the `env` of a sweep that varies these: a function, or else the problem itself."""
        for twice in self.arguments.keys() & parameters:
            raise ValueError(f"{twice} is given in two ways. Keep one")
        if self.takes(parameters):
            return self.make
        made = self.make()  # once, so that only its fields differ along a grid
        self._require_fields(made, parameters, hint)
        return made

    def make(self, /, **parameters: Any) -> Any:
        """Return the problem at these further arguments, or with `instances` a list of them."""
        given = {**self.arguments, **parameters}
        if self.instances is None:
            made = self._one(given)
        elif "seed" in given:
            raise ValueError("seed is also set by instances")
        else:
            seeds = range(whole_number("instances", self.instances, 1, 10**6))
            made = [self._one(given | {"seed": seed}) for seed in seeds]
        return _each(Continuing, made) if self.continuing else made

    def takes(self, names: Collection[str], others: Collection[str] = ()) -> list[str]:
        """Return the `names` that it is made with. If any name may be, that is all but `others`."""
        if self._is_file or self.name.startswith("gym:"):
            return [name for name in names if name not in others]
        maker = self._maker()
        return names_taken(maker, names, others) if names and callable(maker) else []

    @property
    def _is_file(self) -> bool:
        return self.name.lower().endswith(".npz") or Path(self.name).is_file()

    def _blamed(self) -> contextlib.AbstractContextManager[None]:
        users = ":" in self.name
        return _users_code(f"{self.name} made no model") if users else contextlib.nullcontext()

    def _maker(self) -> Any:
        if ":" in self.name:
            with self._blamed():
                return _resolved(self.name)
        if (maker := bundled().get(self.name.lower().replace("_", "-"))) is None:
            raise ValueError(
                f"there is no problem {self.name!r}. Choose from {', '.join(bundled())}, or give "
                "gym:ID, FILE.npz or module:name"
            )
        return maker

    def _one(self, given: dict[str, Any]) -> Any:
        if self._is_file:
            return from_npz(Path(self.name).expanduser(), **given)
        if self.name.startswith("gym:"):
            if "horizon" not in given:
                raise ValueError(f"{self.name} needs --horizon")
            return _gymnasium(self.name.removeprefix("gym:"), **given)
        maker, taken = self._maker(), {name: given[name] for name in self.takes(given)}
        with self._blamed():
            made = maker(**_with_switches(maker, taken)) if callable(maker) else maker
        if not (fields := {name: x for name, x in given.items() if name not in taken}):
            return made
        self._require_fields(made, fields)
        with self._blamed():
            return _each(lambda x: _with_fields(x, fields), made)

    def _require_fields(self, made: Any, names: Collection[str], hint: str = "") -> None:
        for unknown in {*names} - {*(known := [] if self.continuing else fields_of(made))}:
            if callable(maker := self._maker()):
                known = dict.fromkeys([*inspect.signature(maker).parameters, *known])
            listed = f"it has {', '.join(known)}" if known else "it takes no arguments"
            raise ValueError(f"{self.name} has no {unknown!r}; {listed}{hint}")


def _each(change: Callable[[Any], Any], made: Any) -> Any:
    return list(map(change, members_of(made))) if is_family(made) else change(made)


def _with_fields(interaction: Interaction, fields: dict[str, Any]) -> Interaction:
    """Set fields from typed values, where a list stands for an array."""
    arrays = {name: np.array(x) for name, x in fields.items() if isinstance(x, list)}
    return interaction.replace(**_with_switches(type(interaction), fields) | arrays)


def _gymnasium(name: str, /, **options: Any) -> Model:
    """`features` names a map of a box, and feature_NAME sets that map's argument NAME."""
    own = {k: options.pop(k) for k in _OF_FROM_GYMNASIUM if k in options}
    of_map = {k[8:]: options.pop(k) for k in list(options) if k.startswith("feature_")}
    if any(isinstance(value, str) for value in options.values()):
        options = _with_switches(type(make_gymnasium(name).unwrapped), options)
    with contextlib.closing(make_gymnasium(name, **options)) as env:
        if "features" in own or of_map:
            own["features"] = _box_features(env, own.get("features"), of_map)
        return from_gymnasium(env if options else name, **own)


def _box_features(env: Any, name: object, given: dict[str, Any]) -> features.FeatureMap:
    if (make := _BOX_MAPS.get(str(name).replace("_", "-"))) is None:
        raise ValueError(f"features must be {' or '.join(_BOX_MAPS)}, not {name!r}")
    box = {k: getattr(env.observation_space, k, np.inf) for k in ("low", "high")} | given
    if not np.isfinite(np.append(box["low"], box["high"]).astype(float)).all():
        raise ValueError(
            f"the observations, {env.observation_space}, are no bounded box. Give their usual "
            "range as feature_low and feature_high"
        )
    return make(actions=len(actions_of(env)), **box)


def agent_name(text: str) -> str:
    if ":" in text:
        return text
    if (name := text.lower().replace("_", "-")) not in AGENTS:
        raise argparse.ArgumentTypeError(
            f"invalid choice: {text!r}. Choose from {', '.join(AGENTS)}, or give module:Class"
        )
    return name


def _resolved(name: str) -> Any:
    """Return what `module:name` names. The module may be typed as its file."""
    return pkgutil.resolve_name(name.replace(".py:", ":"))


def _agent_class(name: str) -> type[Any]:
    if name in AGENTS:
        return AGENTS[name]
    with _users_code(f"{name} cannot be loaded"):
        found = _resolved(name)
    if not isinstance(found, type) or not dataclasses.is_dataclass(found):
        raise TypeError(f"{name} must be the class of an agent, such as LSVIUCB, not {found!r:.60}")
    return found


def agent_fields(names: Sequence[str]) -> set[str]:
    """Return the fields that any of these agents can be given."""
    return {f.name for name in names for f in dataclasses.fields(_agent_class(name)) if f.init}


def make_agents(names: Sequence[str], given: Mapping[str, Any]) -> dict[str, Algorithm]:
    """Return the agents by name. Each is given those of the fields that it has."""
    for unknown in given.keys() - (known := agent_fields(names)):
        raise ValueError(
            f"{' or '.join(names)} has no {unknown!r}; the fields are {', '.join(sorted(known))}"
        )
    agents = {}
    for name in names:
        cls, fields = _agent_class(name), agent_fields([name])
        own = _with_switches(cls, {k: v for k, v in given.items() if k in fields})
        with contextlib.nullcontext() if name in AGENTS else _users_code(f"{name} cannot be made"):
            agents[name] = cls(**own)
    return agents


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


@contextlib.contextmanager
def _users_code(failure: str) -> Iterator[None]:
    # As with `python -m`, a module in the current directory can be named.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        yield
    except Exception as error:  # the user's code can raise anything
        raise ValueError(f"{failure}: {type(error).__name__}: {error}") from error
