"""Bellman closure: is every backup linear in the features? Exact, in float64 NumPy."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from lsvi_jax.checks import real_array, whole_number
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.parts import MAX_TABLE, ROW_TOLERANCE, on_step
from lsvi_jax.models.values import policy_table, require_finite
from lsvi_jax.primitives.precision import as_numpy

MAX_WORK = 10**12  # multiplications to fit every next state's column of the transitions
_BLOCK = 2**20  # entries of the transition table held at once


class Span:
    """Least squares on features [S,A,d], of tables [S,A]. None stands for one-hot features.

    Pairs that are not `available` take no part.
    """

    def __init__(self, features: np.ndarray | None, available: np.ndarray | None = None) -> None:
        self.available, self.rows, self.inverse = available, None, None
        if features is not None:
            self.rows = self._flat(features)
            self.inverse = np.linalg.pinv(self.rows, max(self.rows.shape) * np.finfo(float).eps)

    def _flat(self, table: np.ndarray) -> np.ndarray:
        if self.available is not None:
            table = np.where(self.available.T, table.T, 0).T
        return table.reshape(-1, *table.shape[2:])

    def fit(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the shortest best weights, and what they leave over for each pair."""
        flat = self._flat(table)
        if self.rows is None or self.inverse is None:
            return flat, np.zeros_like(flat)
        weights = self.inverse @ flat
        return weights, flat - self.rows @ weights

    def error(self, table: np.ndarray) -> float:
        return np.abs(self.fit(table)[1]).max()


def span_at(mdp: LinearMDP, features: np.ndarray | None, h: int) -> Span:
    """Return the span of features [S,A,d] or [H,S,A,d] over the pairs available at a step."""
    phi = features if features is None or features.ndim == 3 else features[h]
    return Span(phi, None if mdp._parts.available is None else mdp.available[h])


def spans_of(mdp: LinearMDP, features: np.ndarray | None) -> list[Span]:
    """Return a span for each step, or one if all steps have the same."""
    varies = features is not None and features.ndim == 4
    varies |= mdp._parts.available is not None and len(mdp._parts.available) > 1
    return [span_at(mdp, features, h) for h in range(mdp.horizon if varies else 1)]


def tolerance(mdp: LinearMDP) -> float:
    """Return what counts as rounding in a value: the agent's tables are float32."""
    return ROW_TOLERANCE * mdp.horizon * float(mdp.task.reward_size)


def _transition_columns(mdp: LinearMDP, h: int) -> Iterator[np.ndarray]:
    """Yield P_h as [S,A,n], a few next states at a time."""
    model, pairs = mdp._parts, mdp.states * mdp.actions
    width = max(1, _BLOCK // pairs)
    blocks = [slice(at, at + width) for at in range(0, mdp.states, width)]
    if model.probabilities is None:
        phi, psi = as_numpy(model.at(model.phi, h)), as_numpy(model.at(model.factors, h))
        yield from (phi @ psi[:, block] for block in blocks)
        return
    from scipy.sparse import csc_array

    chances = as_numpy(on_step(model.probabilities, h))
    if model.successors is None:
        yield from (chances[..., block] for block in blocks)
        return
    successors = on_step(model.successors, h)
    rows = np.repeat(np.arange(pairs), chances.shape[-1])
    table: Any = csc_array((chances.ravel(), (rows, successors.ravel())), (pairs, mdp.states))
    yield from (table[:, block].toarray().reshape(mdp.states, mdp.actions, -1) for block in blocks)


def _fit_transitions(mdp: LinearMDP, spans: list[Span]) -> tuple[np.ndarray, np.ndarray]:
    """Return Ψ [steps,d,S] and each step's largest Σ_s' |P − φ·Ψ|. A stationary P has one step."""
    model, rows = mdp._parts, spans[0].rows
    assert rows is not None
    steps, dim = len(spans) if model.steady else mdp.horizon, rows.shape[1]
    width = 2 * dim + (mdp.dim if model.probabilities is None else 0)
    work = steps * mdp.states**2 * mdp.actions * width
    if work > MAX_WORK or steps * dim * mdp.states > MAX_TABLE:
        raise ValueError(
            f"fitting these transitions takes {work:.1e} multiplications and "
            f"{steps * dim * mdp.states:,} numbers; the limits are {MAX_WORK:.0e} and "
            f"{MAX_TABLE:,}. Use fewer states, steps or features"
        )
    factors, errors = [], []
    for h in range(steps):
        columns, distance = [], np.zeros(len(rows))
        for block in _transition_columns(mdp, h):
            weights, residual = spans[h % len(spans)].fit(block)
            columns.append(weights)
            distance += np.abs(residual).sum(axis=1)
        factors.append(np.concatenate(columns, axis=1))
        errors.append(distance.max())
    return np.array(factors), np.array(errors)


def backup_weights(mdp: LinearMDP, step: int, values: ArrayLike) -> np.ndarray:
    """Return w = θ_h + Ψ_h·V, [d], so that r_h + P_h·V = φ·w.

    For tables with features of their own, w is fitted, and a backup that is not linear is refused.

    Args:
        mdp: a finite model.
        step: h, counted from 0.
        values: V of the next step, [S].
    """
    backup = require_finite(mdp).backup(step, values)
    if mdp._parts.weights is not None and mdp._parts.hidden is None:
        factors, weights = mdp.transition_factors[int(step)], mdp.reward_weights[int(step)]
        return weights + factors @ real_array("values", values).ravel()
    weights, residual = span_at(mdp, mdp._features, int(step)).fit(backup)
    size = max(1.0, np.abs(backup[backup > -np.inf]).max())
    if (error := np.abs(residual).max()) > ROW_TOLERANCE * size:
        raise ValueError(
            f"this backup is not linear in the features: the least-squares fit is off by "
            f"{error:.3g}. linearity(mdp, values=...) reports that distance"
        )
    return weights


def policy_factors(mdp: LinearMDP, policy: ArrayLike) -> xr.Dataset:
    """Factorise the chain of a policy.

    Args:
        mdp: a finite model.
        policy: action probabilities [H,S,A] or [S,A].

    Returns:
        `features`, Φ^π over (step, state, feature), and `transition_factors`, Ψ over (step,
        feature, next_state). Their product at a step is P^π, whose rank is thus at most d.
    """
    table = policy_table(mdp, policy)
    if (size := mdp.horizon * mdp.states * mdp.dim) > MAX_TABLE // 4:
        raise ValueError(
            f"each factor would hold {size:,} numbers, above the limit of {MAX_TABLE // 4:,}. "
            "Use a smaller model"
        )
    if mdp._features is None:
        features = np.einsum("hsa,st->hsta", table, np.eye(mdp.states))
        features = features.reshape(mdp.horizon, mdp.states, mdp.dim)
    else:
        features = np.einsum("...sa,...sad->...sd", table, mdp.features)
    if (mdp._parts.factors is not None and mdp._parts.hidden is None) or mdp._features is None:
        factors = mdp.transition_factors
    else:
        factors, errors = _fit_transitions(mdp, spans_of(mdp, mdp.features))
        if errors.max() > ROW_TOLERANCE:
            raise ValueError(
                f"the transitions are not linear in the features: a row is off by "
                f"{errors.max():.3g}. linearity(mdp) reports that distance"
            )
    return xr.Dataset(
        {
            "features": (("step", "state", "feature"), features),
            "transition_factors": (("step", "feature", "next_state"), mdp._over_steps(factors)),
        }
    )


def _other_features(mdp: LinearMDP, features: ArrayLike) -> np.ndarray:
    phi = real_array("features", features)
    pairs = mdp.states, mdp.actions
    if phi.shape[:-1] not in (pairs, (mdp.horizon, *pairs)) or not phi.size:
        raise ValueError(
            f"features must have shape ({mdp.states}, {mdp.actions}, d), with or without a leading "
            f"horizon, not {phi.shape}"
        )
    return phi


def linearity(
    mdp: LinearMDP, features: ArrayLike | None = None, *, values: ArrayLike | None = None
) -> xr.Dataset:
    """Report how far a finite model is from linear in `features`, by default its own.

    Errors are the largest left by a least-squares fit on the available actions. They are zero
    exactly when the table is linear, and otherwise bound the best uniform error from above.

    Args:
        mdp: a finite model.
        features: [S,A,d] or [H,S,A,d].
        values: a V of the next step, [S], whose backup is checked too.

    Returns:
        Over `step`: `reward_error`, `transition_error` (the sum over next states),
        `optimal_q_error`, `weight_norm` ‖θ‖, `factor_norm` ‖Σ_s' Ψ(s')‖, `factor_variation`
        ‖Σ_s' |Ψ(s')|‖ and, given `values` [S], `backup_error`. Scalars: `feature_norm`, `dim`, and
        the verdicts `linear_rewards`, `linear_transitions`, `linear_optimal_q`, `bounded_rewards`
        (in [0, 1]) and `bounded_norms` (‖φ‖ ≤ 1, ‖θ‖ and `factor_norm` ≤ √d). The verdicts ignore
        the last step's transitions, which nothing follows.
    """
    steps, own = range(require_finite(mdp).horizon), features is None
    phi = mdp._features if features is None else _other_features(mdp, features)
    dim = mdp.dim if phi is None else phi.shape[-1]
    spans = spans_of(mdp, None if own and mdp._parts.one_hot else phi)
    span = [spans[h % len(spans)] for h in steps]
    errors = {
        "reward_error": [span[h].error(mdp.rewards[h]) for h in steps],
        "optimal_q_error": [span[h].error(mdp.optimal_q[h]) for h in steps],
    }
    if values is not None:
        errors["backup_error"] = [span[h].error(mdp.backup(h, values)) for h in steps]
    weights, distance = np.array([span[h].fit(mdp.rewards[h])[0] for h in steps]), np.zeros(1)
    if own and mdp._parts.factors is not None and mdp._parts.hidden is None:
        factors = mdp._parts.factors  # the model is defined by them
        weights = weights if mdp._parts.weights is None else mdp._parts.weights
    elif spans[0].rows is None:
        factors = np.ones((1, dim, 1))  # the rows of a one-hot Ψ are distributions
    else:
        factors, distance = _fit_transitions(mdp, spans)
    by_step = errors | {
        "transition_error": distance,
        "weight_norm": np.linalg.norm(weights, axis=1),
        "factor_norm": np.linalg.norm(factors.sum(axis=2), axis=1),
        "factor_variation": np.linalg.norm(np.abs(factors).sum(axis=2), axis=1),
    }
    found = {name: mdp._over_steps(np.asarray(x)).copy() for name, x in by_step.items()}
    length = 1.0 if phi is None else (np.linalg.norm(phi, axis=-1) * mdp.available).max()
    longest = max(found["weight_norm"].max(), found["factor_norm"][:-1].max(initial=0))
    rounding = ROW_TOLERANCE * mdp.horizon * np.abs(mdp._parts.rewards).max()
    scalars = {
        "dim": dim,
        "feature_norm": length,
        "linear_rewards": found["reward_error"].max() <= rounding / mdp.horizon,
        "linear_transitions": found["transition_error"][:-1].max(initial=0) <= ROW_TOLERANCE,
        "linear_optimal_q": found["optimal_q_error"].max() <= rounding,
        "bounded_rewards": np.abs(mdp.rewards - 0.5).max() <= 0.5 + ROW_TOLERANCE,
        "bounded_norms": max(length, longest / np.sqrt(dim)) <= 1 + ROW_TOLERANCE,
    }
    variables = {name: ("step", x) for name, x in found.items()} | scalars
    return xr.Dataset(variables, {"step": np.array(steps)}, {"model": repr(mdp)})


def survival(mdp: LinearMDP, sink: int | None = None) -> xr.Dataset:
    """Return the chance of being outside one state at each step.

    `best` is the largest chance that any policy has, and `uniform` that of the policy that is
    uniform over the available actions.

    Args:
        mdp: a finite model.
        sink: that state, by default the last.
    """
    last = require_finite(mdp).states - 1
    outside = np.arange(mdp.states) != (
        last if sink is None else whole_number("sink", sink, 0, last)
    )
    chances = {}
    for name, choose in (("best", functools.partial(np.max, initial=0)), ("uniform", np.mean)):
        later = np.empty((0, mdp.states))  # one row for each later step
        for h in reversed(range(mdp.horizon)):
            after, allowed = mdp._parts.expect(h, later), mdp.available[h]
            later = np.vstack([outside, choose(after, axis=2, where=allowed)])
        chances[name] = ("step", later @ mdp.initial)
    return xr.Dataset(chances, {"step": np.arange(mdp.horizon)}, {"model": repr(mdp)})
