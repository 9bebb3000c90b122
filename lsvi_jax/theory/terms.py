"""Take one plan apart against the true model, in float64. Tables are [A,S], as in the agents."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, PyTree

from lsvi_jax.agents.lsvi import Fit
from lsvi_jax.blocks.dense import DenseRegression
from lsvi_jax.blocks.one_hot import OneHotRegression
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.blocks.regression import Regression
from lsvi_jax.checks import Seeds
from lsvi_jax.kernels.policy import backward
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.parts import Parts
from lsvi_jax.primitives.indexing import add_each, take
from lsvi_jax.primitives.precision import as_jax, unshared
from lsvi_jax.primitives.products import expected
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.runs.interaction import Episode, Observer, Records
from lsvi_jax.sweeps.sweep import sweep
from lsvi_jax.task import Task
from lsvi_jax.theory.closure import spans_of

TABLE = ("step", "state", "action")
TERMS = (
    "next_step_error",
    "bonus",
    "estimation_error",
    "ridge_bias",
    "cap_effect",
    "misspecification",
    "perturbation",
)


def _dot(subscripts: str, *operands: Array) -> Array:
    return jnp.einsum(subscripts, *operands, precision="highest")


@pytree
class Truth:
    """What the analysis knows and the agent does not. The loop's own copy is partly float32."""

    model: Parts
    optimal_q: Float[Array, "steps actions states"]
    projection: Float[Array, "steps dim states actions"] | None  # a table's least-squares weights

    @classmethod
    def of(cls, mdp: LinearMDP) -> Self:
        model, projection = mdp._checked, None
        if model.one_hot:
            model = model.replace(features=None, factors=None, weights=None)
        else:
            inverses = np.array([span.inverse for span in spans_of(mdp, mdp._features)])
            projection = as_jax(inverses.reshape(-1, mdp.dim, mdp.states, mdp.actions))
        return cls(*unshared((model, as_jax(mdp.optimal_q).mT, projection)))

    @property
    def rewards(self) -> Float[Array, "steps actions states"]:
        return as_jax(self.model.rewards).mT

    @property
    def initial(self) -> Float[Array, " states"]:
        return as_jax(self.model.initial)

    @property
    def features(self) -> Float[Array, "steps actions states dim"] | None:
        return None if self.model.one_hot else as_jax(self.model.features).swapaxes(1, 2)

    def expect(self, h: Array, values: Array) -> Array:
        return as_jax(self.model.expect(h, values)).T


class Data(NamedTuple):
    """The data behind a plan: the agent's own sums, and visits counted apart from them."""

    statistics: PyTree  # a finite model's `Regression`
    visits: Float[Array, "steps actions states"]  # one step if pooled


class _Errors(NamedTuple):
    """One step's regression: prediction = backup + estimation + bias + misspecification."""

    prediction: Array
    width: Array  # ‖φ‖ in the Σ⁻¹ norm
    estimation: Array
    bias: Array
    misspecification: Array
    noise_norm: Array
    bias_norm: Array


def _one_hot_fit(data: Data, ridge: Array, h: Array, values: Array, backup: Array) -> _Errors:
    sums: OneHotRegression = data.statistics
    targets = take(sums.reward_sums, h) + expected(sums.counts, sums.successors, h, values)
    inverse = 1 / (ridge + take(sums.visits, h).astype(jnp.float64))
    noise, pull = targets - take(data.visits, h) * backup, -ridge * backup
    norms = (jnp.sqrt(jnp.sum(x**2 * inverse)) for x in (noise, pull))
    tables = inverse * targets, jnp.sqrt(inverse), inverse * noise, inverse * pull
    return _Errors(*tables, jnp.zeros_like(backup), *norms)


def _dense_fit(
    truth: Truth, data: Data, ridge: Array, h: Array, values: Array, backup: Array
) -> _Errors:
    sums: DenseRegression = data.statistics
    assert truth.features is not None
    assert truth.projection is not None
    root, visits, phi = take(sums.width_roots(), h), take(data.visits, h), take(truth.features, h)
    targets = sums.sums(h, values)
    ideal = _dot("dsa,as->d", take(truth.projection, h), backup)
    misfit = backup - _dot("asd,d->as", phi, ideal)
    noise = targets - _dot("asd,as->d", phi, visits * backup)
    vectors = jnp.stack([targets, noise, -ridge * ideal, _dot("asd,as->d", phi, visits * misfit)])
    whitened, whitened_phi = _dot("ij,nj->ni", root, vectors), _dot("ij,asj->asi", root, phi)
    prediction, estimation, bias, carried = _dot("ni,asi->nas", whitened, whitened_phi)
    width, norms = jnp.linalg.norm(whitened_phi, axis=2), jnp.linalg.norm(whitened, axis=1)
    return _Errors(prediction, width, estimation, bias, carried - misfit, norms[1], norms[2])


def dissect(task: Task, truth: Truth, data: Data, plan: Plan) -> dict[str, Array]:
    """Return `TERMS` and the other parts of the analysis, each with a leading axis of steps.

    Tables are zero at a forbidden action.
    """
    if plan.tables is None or not isinstance(plan.extra, Fit):
        raise TypeError("the terms of the analysis need a plan made as the built-in agents make it")
    ridge, policy = data.statistics.ridge, plan.policy
    q_table, maxima = (x.astype(jnp.float64) for x in plan.tables[:2])

    def step(later: tuple[Array, ...], h: Array) -> tuple[tuple[Array, ...], dict[str, Array]]:
        values, followed, bonuses = later  # V̄, V^π and the bonuses that π expects to collect
        reward, q = take(truth.rewards, h), take(q_table, h)
        planned = jax.tree.map(lambda x: take(x, h).astype(jnp.float64), plan.extra)
        backup = reward + truth.expect(h, values)
        policy_q = reward + truth.expect(h, followed)
        if truth.features is None:
            fit = _one_hot_fit(data, ridge, h, values, backup)
        else:
            fit = _dense_fit(truth, data, ridge, h, values, backup)
        # Without a perturbation, the plan's weights must not excuse a wrong regression.
        perturbation = jnp.zeros_like(q)
        if (drawn := planned.draws) is not None:
            if truth.features is not None:
                drawn = _dot("nd,asd->nas", drawn, take(truth.features, h))
            perturbation = drawn.max(axis=0) - fit.prediction
        bonus = (0.0 if planned.bonus_scale is None else planned.bonus_scale) * fit.width
        uncapped = fit.prediction + perturbation + bonus
        ahead = policy.average(h, bonus + truth.expect(h, bonuses))
        parts = {
            "difference": q - policy_q,
            "next_step_error": truth.expect(h, values - followed),
            "bonus": bonus,
            "estimation_error": fit.estimation,
            "ridge_bias": fit.bias,
            "cap_effect": jnp.minimum(planned.cap - uncapped, 0),
            "misspecification": fit.misspecification,
            "perturbation": perturbation,
            "error": fit.prediction - backup,
            "width": fit.width,
            "noise_norm": fit.noise_norm,
            "bias_norm": fit.bias_norm,
            "expected_bonus": _dot("s,s->", truth.initial, ahead),
        }
        if task.available is not None:
            allowed = take(task.available, h)
            parts = {k: jnp.where(allowed, x, 0) if x.ndim else x for k, x in parts.items()}
        return (take(maxima, h), policy.average(h, policy_q), ahead), parts

    return backward(step, (jnp.zeros_like(truth.initial),) * 3, len(q_table))[1]


# The analysis as an observer of a sweep: it probes the plan of each recorded episode.


class Memory(NamedTuple):
    visits: Float[Array, "steps actions states"]  # counted apart from the agent; one step if pooled
    planned: Data | None  # behind the plan in force, if that can be an old one
    potential: Float[Array, " steps"]  # Σ min(1, ‖φ‖² in the Σ⁻¹ norm), for each Σ


class Anatomist(Observer):
    """Keeps what it takes to dissect a least-squares agent's plan."""

    truth: Truth
    # (the truth, the data behind the plan, the episode, the potential) -> what to record
    probe: Callable[[Truth, Data, Episode, Array], Records] = static()

    def init(self, task: Task, agent: PyTree, state: PyTree) -> Memory:
        if not isinstance(state, Regression) or not hasattr(agent, "restart_every"):
            raise TypeError("the terms of the analysis are those of a least-squares lj.Agent")
        if agent.discount is not None or agent.restart_every is not None:
            raise ValueError("the analysis needs all the data, so no discount and no restart_every")
        steps = 1 if agent.pooled else task.horizon
        visits = jnp.zeros((steps, task.actions, task.states), jnp.float64)
        planned = Data(state.factorised(), visits) if agent.keeps_plans else None
        return Memory(visits, planned, jnp.zeros(steps, jnp.float64))

    def update(self, memory: Memory, episode: Episode) -> Memory:
        seen, data, planned = episode.trajectory, episode.state.factorised(), memory.planned
        if planned is not None:
            choose = functools.partial(jnp.where, episode.replanned)
            planned = jax.tree.map(choose, Data(data, memory.visits), planned)
        leverages = jnp.minimum(data.add_and_measure(episode.task, seen)[1], 1)
        potential = memory.potential + leverages.reshape(len(memory.visits), -1).sum(axis=1)
        return Memory(_counted(memory.visits, episode, 1), planned, potential)

    def record(self, memory: Memory, episode: Episode) -> Records:
        data = memory.planned or Data(episode.state, _counted(memory.visits, episode, -1))
        return self.probe(self.truth, data, episode, memory.potential)


def _counted(visits: Array, episode: Episode, change: int) -> Array:
    seen = episode.trajectory
    return add_each(visits, jnp.full_like(seen.rewards, change), seen.actions, seen.states)


def watch(
    mdp: LinearMDP,
    agent: Algorithm,
    observer: Observer,
    seeds: Seeds,
    at: np.ndarray,
    progress: bool,
) -> xr.Dataset:
    """Return regret and the observer's records `at` some episodes. Its tables are [H,S,A]."""
    found = sweep(
        mdp, agent, episodes=at[-1], seeds=seeds, record_at=at, observe=observer, progress=progress
    )
    variables = {
        name: (("seed", "episode", *TABLE)[: x.ndim], x.values)
        for name, x in found.items()
        if name not in ("cumulative_reward", "optimal_value")
    }
    used = agent.in_units(mdp.task).replace()
    attributes = {"model": repr(mdp), "agent": repr(used), "dim": mdp.dim, "horizon": mdp.horizon}
    return xr.Dataset(variables, found.coords, attributes)
