"""Fit how regret grows with the episodes, the dimension or the horizon."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import Seeds, probability_level, whole_number, whole_numbers
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.switching import Switching
from lsvi_jax.models.values import optimal_value, policy_value, require_finite, uniform_policy
from lsvi_jax.results.statistics import mean_interval
from lsvi_jax.results.tables import exponent_shares
from lsvi_jax.sweeps.problems import members_of
from lsvi_jax.sweeps.request import Agents, make_request
from lsvi_jax.sweeps.sweep import sweep

Model = LinearMDP | Switching
Models = Model | Sequence[Model]
PAPER_EXPONENTS = {"episodes": 0.5, "dim": 1.5, "horizon": 2.0}
UNIFORM = "uniform policy"


def _uniform_regret(model: Model, at: np.ndarray) -> np.ndarray:
    """Return the regret of uniformly random available actions, after each count of episodes."""
    models, switches = (model.models, model.at) if isinstance(model, Switching) else ([model], ())
    gaps = [optimal_value(mdp) - policy_value(mdp, uniform_policy(mdp)) for mdp in models]
    episodes_in_force = np.diff(np.minimum(at[:, None], [0, *switches, at.max()]))
    return episodes_in_force @ gaps


def _with_exact_regret(model: object) -> Model:
    return model if isinstance(model, Switching) else require_finite(model)


def _named(agent: Agents) -> dict[str, Algorithm]:
    agents = dict(agent) if isinstance(agent, Mapping) else {type(agent).__name__: agent}
    if UNIFORM in agents:
        raise ValueError(f"{UNIFORM!r} is always added; give your agent another name")
    return agents


def _samples(
    models: list[Model], agents: dict[str, Algorithm], at: np.ndarray, seeds: Seeds, progress: bool
) -> np.ndarray:
    """Return regret as [samples, agents + 1, len(at)]. Samples are seeds, or instances' means."""
    result = sweep(models, agents, episodes=at[-1], seeds=seeds, record_at=at, progress=progress)
    regret = result["regret"].transpose("instance", "seed", "agent", "episode").values
    uniform = np.array([_uniform_regret(model, at) for model in models])[:, None, None]
    uniform = np.broadcast_to(uniform, regret[:, :, :1].shape)
    regret = np.concatenate([regret, uniform], axis=2)
    return regret.mean(axis=1) if len(models) > 1 else regret[0]


def scaling(
    env: Models | Callable[[int], Models],
    agent: Agents | Callable[[int], Agents],
    *,
    vary: str,
    values: ArrayLike,
    seeds: Seeds,
    episodes: int | None = None,
    level: float = 0.95,
    progress: bool = True,
) -> xr.Dataset:
    """Fit mean regret to a power of "episodes", "dim" or "horizon", beside the uniform policy's.

    Args:
        env: a function from the varied size to a model or a family. Over episodes it may also be
            a fixed model or family. A switching model's regret is dynamic, which the paper's
            exponents do not cover.
        agent: an agent, a mapping from names to agents, or a function from the size to either.
        vary: which size takes the `values`.
        values: the sizes to try.
        seeds: a count, or a list of them, as in `sweep`.
        episodes: the length of each run, unless that is what varies.
        level: the confidence of the intervals.
        progress: whether to show a progress bar.

    Returns:
        `regret`, `regret_low` and `regret_high` over (agent, the varied size); `exponent`, the
        slope on log axes, with `exponent_low` and `exponent_high`; and `paper_exponent`. Intervals
        are over seeds or, in a family, instances. They do not cover departures from a power law.
    """
    if vary not in PAPER_EXPONENTS:
        raise ValueError(f"vary must be one of {', '.join(PAPER_EXPONENTS)}, not {vary!r}")
    sizes = np.sort(whole_numbers("values", values, 1, 2**31 - 1))
    level = probability_level("level", level)
    if len(sizes) < 2:
        raise ValueError("an exponent needs at least two values")
    if (vary == "episodes") != (episodes is None):
        raise ValueError("pass episodes= when varying dim or horizon, and only then")
    lengths = sizes if episodes is None else np.full(len(sizes), whole_number("episodes", episodes))
    families = [
        [_with_exact_regret(model) for model in members_of(env(size) if callable(env) else env)]
        for size in sizes.tolist()
    ]
    teams = [_named(agent(size) if callable(agent) else agent) for size in sizes.tolist()]
    for size, models, agents in zip(sizes, families, teams, strict=True):
        if vary != "episodes" and (found := getattr(models[0], vary)) != size:
            raise ValueError(f"env must be a function of {vary}: for {size} its {vary} is {found}")
        if len(models) != len(families[0]) or list(agents) != list(teams[0]):
            raise ValueError("every size needs the same number of instances and the same agents")
        make_request(models, agents, 1, seeds)  # refuse now, not after some sweeps
    if callable(env) or callable(agent):
        points = zip(families, teams, lengths[:, None], strict=True)
        samples = np.concatenate([_samples(*point, seeds, progress) for point in points], axis=2)
    else:
        samples = _samples(families[0], teams[0], sizes, seeds, progress)

    slopes = [mean_interval(exponent_shares(sizes, one), level) for one in samples.swapaxes(0, 1)]
    variables: dict[str, object] = {"paper_exponent": PAPER_EXPONENTS[vary]}
    for i, suffix in enumerate(("", "_low", "_high")):
        variables[f"regret{suffix}"] = ("agent", vary), mean_interval(samples, level)[i]
        variables[f"exponent{suffix}"] = "agent", [float(slope[i]) for slope in slopes]
    coords = {name: (vary, [getattr(f[0], name) for f in families]) for name in ("dim", "horizon")}
    return xr.Dataset(
        variables,
        coords | {"episodes": (vary, lengths), "agent": [*teams[0], UNIFORM]},
        {"vary": vary, "level": level, "over": "instance" if len(families[0]) > 1 else "seed"},
    )
