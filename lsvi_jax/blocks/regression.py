"""The building block that remembers episodes: a ridge regression for each step.

It has three forms, for one-hot features, other finite models and simulators, which answer the same
questions at sets of pairs, the `Points`. Sums and anything that can cancel are float64. Tables made
afresh for a plan are float32.

`fit` is `solve` of `sums`. The sums are each form's own: one_hot.py, dense.py and history.py. With
counts, solving is a division. The other two call kernels/ridge.py.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from lsvi_jax.kernels.policy import Greedy, greedy
from lsvi_jax.kernels.ridge import variances
from lsvi_jax.kernels.sampling import normals
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.products import blocks, dot, matvec, most_of_any_run, vecmat
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.primitives.replaceable import replaceable
from lsvi_jax.task import Task, Trajectory


class Points(NamedTuple):
    """The features φ of some pairs. Each method returns one number for each pair."""

    predict: Callable[[Array], Array]  # weights -> φ·weights
    variance: Callable[[], Array]  # ‖φ‖² in the Σ⁻¹ norm

    def width(self) -> Array:
        """Return ‖φ‖ in the Σ⁻¹ norm."""
        return jnp.sqrt(self.variance())

    @classmethod
    def of(
        cls, features: Float[Array, "actions dim"], roots: Float[Array, "steps dim block"], h: Any
    ) -> Self:
        """Return the actions of one state of a simulator, at step h."""
        (actions, dim), block = features.shape, roots.shape[2]

        def of_any_features() -> Array:
            parts = features.T.reshape(-1, block, actions)
            return jax.vmap(variances)(blocks(take(roots, h)), parts).sum(axis=0)

        def variance() -> Array:
            if block == dim:
                return row_variances(features.T, roots, h)
            rows, whole = as_rows(features, block)
            other = most_of_any_run(~whole)
            return lax.cond(other, of_any_features, lambda: row_variances(rows, roots, h))

        return cls(lambda weights: vecmat(weights.astype(features.dtype), features.T), variance)


def as_rows(
    features: Float[Array, "*steps actions dim"], block: int
) -> tuple[Float[Array, "*steps block rows"], Bool[Array, ""]]:
    """Return the rows that stand for a state, and whether they hold all of its features.

    With one block each action has a row. With a block for each action, all read the one row ψ.
    """
    actions, dim = features.shape[-2:]
    if block == dim:
        return features.mT, jnp.asarray(True)
    psi, own = features[..., :1, :block], jnp.eye(actions, dtype=bool)[:, :, None]
    parts = features.reshape(*features.shape[:-1], actions, block)
    return psi.mT, jnp.abs(parts - jnp.where(own, psi[..., None, :], 0)).sum() == 0


def row_variances(
    rows: Float[Array, "block rows *states"], roots: Array, *index: Any
) -> Float[Array, "actions *states"]:
    """Return ‖root·φ‖² for the root roots[index], [dim, block], in the rows' dtype."""
    if rows.size == len(rows) and rows.dtype == roots.dtype:
        whitened = matvec(roots, rows.ravel(), *index)
    else:
        whitened = dot(take(roots, *index).astype(rows.dtype), rows.reshape(len(rows), -1))
    return jnp.sum(whitened.reshape(-1, *rows.shape) ** 2, axis=1).reshape(-1, *rows.shape[2:])


class Elementwise(functools.partial[Any]):
    """Marks a `q` of ours that treats each pair alone, so the pairs may come in any shape."""


def checked_q(q: Any, shape: tuple[int, ...]) -> Array:
    """Return Q in float32 with the actions first."""
    if jnp.shape(q) != shape:
        raise ValueError(
            f"q must return one number for each pair, as phi.predict does: shape {shape}, not "
            f"{jnp.shape(q)}"
        )
    return q.astype(jnp.float32).T


class Pairs(NamedTuple):
    """All the pairs of a finite model in one row: action a in state s is number a·S + s."""

    points: Points
    length: int  # with any padding at the end
    states: int
    actions: int

    def table(self, row: Array) -> Float[Array, "actions states"]:
        return row[: self.actions * self.states].reshape(self.actions, self.states)

    def by_state(self) -> Points:
        predict, variance = self.points
        return Points(lambda w: self.table(predict(w)).T, lambda: self.table(variance()).T)


@replaceable
def tabulate(q: Callable[[Points], Any], pairs: Pairs) -> Any:
    """Return each of the tables that `q` gives, as [A,S] in float32."""
    return jax.tree.map(lambda x: checked_q(x, (pairs.states, pairs.actions)), q(pairs.by_state()))


def evaluate_table(
    task: Task, h: Array, q: Callable[[Points], Any], pairs: Pairs
) -> tuple[Any, Any]:
    def one(table: Array) -> Greedy:
        if task.available is not None:
            table = jnp.where(take(task.available, h), table, -jnp.inf)
        return greedy(table, jnp.asarray(task.tolerance, jnp.float32))

    tables, structure = jax.tree.flatten(tabulate(q, pairs))
    found = [one(table) for table in tables]
    return jax.tree.unflatten(structure, [x.values for x in found]), found


KEEP = ("widths", "gram", "log_det")
_FORMS: dict[str, type["Regression"]] = {}  # the three subclasses enter themselves


class Options(NamedTuple):
    steps: int
    episodes: int | None
    keep: frozenset[str]
    weighted: bool
    discounted: bool
    plan_every: float


@pytree
class Regression:
    """For each step, Σ_h = ridge·I + Σ_i c_i φ_i φ_iᵀ and the sums that fit r + V(s') for any V.

    c_i is a sample's weight, 1 by default. Make one with `Regression.empty`. It is an immutable
    pytree, so it can be an algorithm's state or part of it. The weights w of a fit have the shape
    `weight_shape`.
    """

    episodes: Int[Array, ""]  # added so far
    ridge: Float[Array, ""]
    discount: Float[Array, ""] | None
    log_det: Float[Array, " steps"] | None  # log det(Σ_h / ridge), if kept
    weighted: bool = static()

    @staticmethod
    def empty(
        task: Task,
        ridge: ArrayLike,
        *,
        episodes: int | None = None,
        discount: ArrayLike | None = None,
        pooled: bool = False,
        keep: Collection[str] = ("widths",),
        weighted: bool = True,
        plan_every: float = 1,
    ) -> "Regression":
        """Return the regression before any data. It needs float64 on, as it is in a sweep.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            ridge: each Σ_h starts at ridge·I.
            episodes: the most that will be added. Only a simulator, whose history is stored,
                needs it.
            discount: multiplies every earlier sample's weight in each `add`. The ridge does not
                decay, and widths are in the norm of Σ⁻¹Σ̃Σ⁻¹, where Σ̃ decays by its square.
            pooled: fit every step on the data of all steps. The problem must be stationary.
            keep: what to keep up to date. "gram" allows `gram_product`, "log_det" fills that
                attribute, and "widths" makes widths cheaper for an agent that reads them.
            weighted: False promises that `add` gets no weights, which saves time.
            plan_every: about how many episodes pass between plans. It only affects speed.
        """
        if not jax.enable_x64.value:
            raise ValueError(
                "a Regression needs float64. Sweeps turn it on; in a loop of your own, call the "
                "algorithm's methods inside `with jax.enable_x64():`"
            )
        wanted = frozenset([keep] if isinstance(keep, str) else keep)
        for name in wanted.difference(KEEP):
            raise ValueError(f"keep has no {name!r}; choose from {', '.join(KEEP)}")
        if jnp.ndim(ridge):
            raise ValueError(f"ridge must be one number, not shape {jnp.shape(ridge)}")
        if pooled and not task.stationary:
            raise ValueError("pooled=True needs a model that is the same at every step")
        if task.states is None and episodes is None:
            raise ValueError("a simulator's history is stored, so pass episodes= to size it")
        steps, discounted = 1 if pooled else task.horizon, discount is not None
        shared = Regression(
            jnp.int32(0),
            jnp.asarray(ridge, jnp.float64),
            None if discount is None else jnp.asarray(discount, jnp.float64),
            jnp.zeros(steps, jnp.float64) if "log_det" in wanted else None,
            weighted or discounted,
        )
        options = Options(steps, episodes, wanted, shared.weighted, discounted, plan_every)
        form = "history" if task.states is None else "one_hot" if task.tabular else "dense"
        return _FORMS[form]._empty(task, shared, options)

    def __init_subclass__(cls, form: str | None = None) -> None:
        if form is not None:
            _FORMS[form] = cls

    def add(self, task: Task, trajectory: Trajectory, weights: ArrayLike | None = None) -> Self:
        """Return the regression with one more episode.

        Args:
            task: the one given to `empty`.
            trajectory: the episode.
            weights: c for each of its steps, [H]; by default 1.
        """
        return self.add_and_measure(task, trajectory, weights)[0]

    def add_and_measure(
        self, task: Task, trajectory: Trajectory, weights: ArrayLike | None = None
    ) -> tuple[Self, Array | None]:
        """Return `add(task, trajectory, weights)` and, if known, each c·‖φ‖² in the old norm."""
        if weights is not None:
            if not self.weighted:
                raise ValueError("this Regression was made with weighted=False")
            if jnp.shape(weights) not in ((), (task.horizon,)):
                raise ValueError(
                    f"weights need one number for each of the {task.horizon} steps, not shape "
                    f"{jnp.shape(weights)}"
                )
            weights = jnp.broadcast_to(jnp.asarray(weights, jnp.float64), (task.horizon,))
        new, leverages = self._add(task, trajectory, weights)
        log_det = self.log_det
        if log_det is not None and (self.discount is not None or leverages is None):
            log_det = new._log_det()
        elif log_det is not None and leverages is not None:
            log_det += jnp.log1p(leverages).reshape(len(log_det), -1).sum(axis=1)
        return dataclasses.replace(new, episodes=self.episodes + 1, log_det=log_det), leverages

    def fit(self, h: ArrayLike, next_values: Any, *, rewards: bool = True) -> Any:
        """Return w = Σ_h⁻¹ Σ_i c_i φ_i (r_i + V(s'_i)).

        Args:
            h: the step.
            next_values: V as `backward_pass` hands it over, or any elementwise function of that; in
                a finite model, an array [S]. A pytree of them gives a pytree of weights.
            rewards: False leaves r out of the targets.
        """
        return jax.tree.map(lambda b: self.solve(h, b), self.sums(h, next_values, rewards=rewards))

    def sums(self, h: ArrayLike, next_values: Any, *, rewards: bool = True) -> Any:
        """Return b = Σ_i c_i φ_i (r_i + V(s'_i)), which `fit` solves for.

        Args:
            h, next_values, rewards: as in `fit`.
        """

        def one(values: Array) -> Array:
            if jnp.shape(values) != (shape := self.zero_values().shape):
                raise ValueError(f"next_values must have shape {shape}, not {jnp.shape(values)}")
            return self._sums(h, jnp.asarray(values, jnp.result_type(values, jnp.float32)), rewards)

        return jax.tree.map(one, next_values)

    def solve(self, h: ArrayLike, vector: Array) -> Array:
        """Return Σ⁻¹·`vector` for step `h`."""
        raise NotImplementedError

    def gram_product(self, h: ArrayLike, vector: Array) -> Array:
        """Return Σ·`vector` for step `h`. It needs keep=["gram"]."""
        raise NotImplementedError

    def draw(self, h: ArrayLike, key: PRNGKeyArray) -> Array:
        """Return weights drawn with `key` from N(0, Σ⁻¹) of step `h`."""
        raise NotImplementedError

    def noise(self, key: PRNGKeyArray) -> Array:
        """Return weights from N(0, I): `jax.random.normal`'s for `key`, but sooner in a sweep."""
        return normals(key, self.weight_shape)

    def points(self, task: Task, h: ArrayLike) -> Points:
        """Return all the pairs of a finite `task` at step `h`, with results of shape [S,A]."""
        raise ValueError("a simulator's pairs cannot be listed: backward_pass supplies its points")

    def along(self, task: Task, trajectory: Trajectory) -> Points:
        """Return the H pairs that `trajectory` played in `task`.

        Their `predict` takes weights for each step.
        """
        raise NotImplementedError

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """(d,) or, with one-hot features, (A, S)."""
        raise NotImplementedError

    def width_roots(self) -> Float[Array, "steps dim dim"]:
        """Return the matrices M with width = ‖M·φ‖."""
        raise ValueError("one-hot features have no d×d statistics; use `points`")

    def zero_values(self) -> Array:
        """Return V = 0, in the shape that `fit` takes."""
        raise NotImplementedError

    def factorised(self) -> Self:
        """Return the same regression, ready for many fits. It matters with a large `plan_every`."""
        return self

    def evaluate(self, task: Task, h: Array, q: Callable[[Points], Any]) -> tuple[Any, Any]:
        """Serve `backward_pass`: apply `q` at step `h` of `task`.

        Return V_h wherever step h − 1 needs it, and a finite model's `Greedy` tables.
        """
        raise NotImplementedError

    @classmethod
    def _empty(cls, task: Task, shared: "Regression", options: Options) -> Self:
        raise NotImplementedError

    def _add(
        self, task: Task, seen: Trajectory, weights: Array | None
    ) -> tuple[Self, Array | None]:
        raise NotImplementedError

    def _sums(self, h: Any, next_values: Array, rewards: bool) -> Array:
        raise NotImplementedError

    def _log_det(self) -> Array:
        raise NotImplementedError

    def _decayed(self, sums: Array) -> Array:
        return sums if self.discount is None else self.discount * sums


def require_gram(kept: bool) -> None:
    if not kept:
        raise ValueError('gram_product needs Regression.empty(..., keep=["gram"])')
