"""Take one plan apart against the true model, in float64. Tables are [A,S], as in the agents."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from lsvi_jax.agents.base import Agent
from lsvi_jax.agents.learning import Plan
from lsvi_jax.agents.statistics import DenseStatistics, OneHotStatistics
from lsvi_jax.kernels.backup import backward_pass
from lsvi_jax.kernels.compilation import unshared
from lsvi_jax.kernels.indexing import take
from lsvi_jax.kernels.products import expected
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.transitions import Factors, Successors
from lsvi_jax.rollout import Run
from lsvi_jax.task import pytree
from lsvi_jax.theory.closure import Span

TERMS = (
    "next_step_error",
    "bonus",
    "estimation_error",
    "ridge_bias",
    "cap_effect",
    "misspecification",
    "perturbation",
)


def _dot(subscripts: str, *operands: Any) -> Array:
    return jnp.einsum(subscripts, *operands, precision="highest")


@pytree
class Truth:
    """What the analysis knows and the agent does not. The loop's own copy is partly float32."""

    rewards: Float[Array, "steps actions states"]
    optimal_q: Float[Array, "steps actions states"]
    initial: Float[Array, " states"]
    features: Float[Array, "actions states dim"] | None
    projection: Float[Array, "dim actions states"] | None  # a table's least-squares weights
    factors: Float[Array, "steps dim states"] | None
    probabilities: Float[Array, "steps slots actions states"] | None
    successors: Array | None

    @classmethod
    def of(cls, mdp: LinearMDP) -> Self:
        model, parts = mdp._transitions, dict.fromkeys(f.name for f in dataclasses.fields(cls))
        parts |= {
            "rewards": mdp._rewards.swapaxes(1, 2),
            "optimal_q": mdp.optimal_q.swapaxes(1, 2),
            "initial": mdp.initial,
        }
        if mdp.task.features is not None:
            rows = np.asarray(mdp.task.features.rows)
            parts["features"] = rows
            parts["projection"] = np.reshape(Span(rows).inverse, (-1, *rows.shape[:2]))  # pyright: ignore[reportArgumentType, reportCallIssue]
        if isinstance(model, Factors):
            parts["factors"] = model.factors
        if isinstance(model, Successors):
            parts["probabilities"] = model.probabilities.transpose(0, 3, 2, 1)
            if model.branching is not None:
                parts["successors"] = model.successors.transpose(0, 3, 2, 1).astype(np.int32)
        return cls(**unshared(parts))  # pyright: ignore[reportArgumentType]

    def expect(self, h: Array, values: Array) -> Array:
        if self.factors is not None:
            return _dot("asd,d->as", self.features, _dot("ds,s->d", take(self.factors, h), values))
        assert self.probabilities is not None
        return expected(self.probabilities, self.successors, h, values)


class Data(NamedTuple):
    """The data behind a plan: the agent's own sums, and visits counted apart from them."""

    statistics: Any
    visits: Float[Array, "steps actions states"]  # one step if pooled


class _Fit(NamedTuple):
    """One step's regression: prediction = backup + estimation + bias + misspecification."""

    prediction: Array
    width: Array  # ‖φ‖ in the Σ⁻¹ norm
    estimation: Array
    bias: Array
    misspecification: Array
    noise_norm: Array
    bias_norm: Array


def _one_hot_fit(data: Data, ridge: Array, h: Array, values: Array, backup: Array) -> _Fit:
    sums: OneHotStatistics = data.statistics
    targets = take(sums.reward_sums, h) + expected(sums.counts, sums.successors, h, values)
    inverse = 1 / (ridge + take(sums.visits, h).astype(jnp.float64))
    noise, pull = targets - take(data.visits, h) * backup, -ridge * backup
    norms = (jnp.sqrt(jnp.sum(x**2 * inverse)) for x in (noise, pull))
    tables = inverse * targets, jnp.sqrt(inverse), inverse * noise, inverse * pull
    return _Fit(*tables, jnp.zeros_like(backup), *norms)


def _dense_fit(
    truth: Truth, data: Data, ridge: Array, h: Array, values: Array, backup: Array
) -> _Fit:
    sums: DenseStatistics = data.statistics
    root, visits, phi = take(sums.roots, h), take(data.visits, h), truth.features
    targets = take(sums.reward_sums, h) + _dot("sd,s->d", take(sums.next_sums, h), values)
    ideal = _dot("das,as->d", truth.projection, backup)
    misfit = backup - _dot("asd,d->as", phi, ideal)
    noise = targets - _dot("asd,as->d", phi, visits * backup)
    vectors = jnp.stack([targets, noise, -ridge * ideal, _dot("asd,as->d", phi, visits * misfit)])
    whitened, whitened_phi = _dot("ij,nj->ni", root, vectors), _dot("ij,asj->asi", root, phi)
    prediction, estimation, bias, carried = _dot("ni,asi->nas", whitened, whitened_phi)
    width, norms = jnp.linalg.norm(whitened_phi, axis=2), jnp.linalg.norm(whitened, axis=1)
    return _Fit(prediction, width, estimation, bias, carried - misfit, norms[1], norms[2])


def dissect(run: Run, truth: Truth, data: Data, plan: Plan) -> dict[str, Array]:
    """Return `TERMS` and the other parts of the analysis, each with a leading axis of steps."""
    ridge = run.agent.ridge  # pyright: ignore[reportAttributeAccessIssue]
    assert plan.table is not None
    q_table = plan.table.astype(jnp.float64)

    def step(later: Any, h: Array) -> tuple[Any, dict[str, Array]]:
        values, followed, bonuses = later  # V̄, V^π and the bonuses that π expects to collect
        reward, q = take(truth.rewards, h), take(q_table, h)
        backup = reward + truth.expect(h, values)
        policy_q = reward + truth.expect(h, followed)
        weights = take(plan.weights, h).astype(jnp.float64)
        if truth.features is None:
            fit, drawn = _one_hot_fit(data, ridge, h, values, backup), weights
        else:
            fit = _dense_fit(truth, data, ridge, h, values, backup)
            drawn = _dot("nd,asd->nas", weights, truth.features)
        # Without a perturbation, the plan's weights must not excuse a wrong regression.
        perturbation = drawn.max(axis=0) - fit.prediction if _perturbs(run) else 0 * q
        scale = 0.0 if plan.scales is None else take(plan.scales, h).astype(jnp.float64)
        bonus = scale * fit.width
        uncapped = fit.prediction + perturbation + bonus
        ahead = plan.average(h, bonus + truth.expect(h, bonuses))
        parts = {
            "difference": q - policy_q,
            "next_step_error": truth.expect(h, values - followed),
            "bonus": bonus,
            "estimation_error": fit.estimation,
            "ridge_bias": fit.bias,
            "cap_effect": jnp.minimum(take(plan.caps, h).astype(jnp.float64) - uncapped, 0),
            "misspecification": fit.misspecification,
            "perturbation": perturbation,
            "error": fit.prediction - backup,
            "width": fit.width,
            "noise_norm": fit.noise_norm,
            "bias_norm": fit.bias_norm,
            "expected_bonus": _dot("s,s->", truth.initial, ahead),
        }
        return (q.max(axis=0), plan.average(h, policy_q), ahead), parts

    zeros: Any = (jnp.zeros_like(truth.initial),) * 3
    return backward_pass(step, zeros, len(q_table))[1]


def _perturbs(run: Run) -> bool:
    return type(run.agent)._draw_weights is not Agent._draw_weights
