"""The building block that remembers episodes: a ridge regression for each step.

It has a form for finite models and one for simulators, and another of each for one-hot features.
All answer the same questions at sets of pairs, the `Points`. Sums and anything that can cancel are
float64. Tables made afresh for a plan are float32.

`fit` is `solve` of `sums`. The sums are each form's own: dense.py, one_hot.py, history.py and
counted.py. In one_hot.py solving is a division. The others call kernels/ridge.py.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from lsvi_jax.kernels.sampling import normals
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.primitives.replaceable import replaceable
from lsvi_jax.task import Task, Trajectory

KEEP = ("widths", "gram", "log_det")
_FORMS: dict[str, type["Regression"]] = {}  # the subclasses enter themselves


class Points(NamedTuple):
    """The features φ of some pairs. Each method returns one number for each pair."""

    predict: Callable[[Array], Array]  # weights -> φ·weights
    variance: Callable[[], Array]  # ‖φ‖² in the Σ⁻¹ norm

    @replaceable
    def width(self) -> Array:
        """Return ‖φ‖ in the Σ⁻¹ norm."""
        return jnp.sqrt(self.variance())


class Elementwise(functools.partial[PyTree]):
    """Marks a `q` of ours that treats each pair alone, so the pairs may come in any shape."""


def checked_q(q: Array, shape: tuple[int, ...]) -> Array:
    """Return Q in float32 with the actions first."""
    if jnp.shape(q) != shape:
        raise ValueError(
            f"q must return one number for each pair, as phi.predict does: shape {shape}, not "
            f"{jnp.shape(q)}"
        )
    return q.astype(jnp.float32).T


class Pairs(NamedTuple):
    """All the pairs of a finite model in one row: action a in state s is number a·S + s."""

    points: Points  # whose results may be padded at the end
    states: int
    actions: int

    def table(self, row: Array) -> Float[Array, "actions states"]:
        return row[: self.actions * self.states].reshape(self.actions, self.states)

    def by_state(self) -> Points:
        predict, variance = self.points
        return Points(lambda w: self.table(predict(w)).T, lambda: self.table(variance()).T)


@replaceable
def tabulate(q: Callable[[Points], PyTree], pairs: Pairs) -> PyTree:
    """Return each of the tables that `q` gives, as [A,S] in float32."""
    return jax.tree.map(lambda x: checked_q(x, (pairs.states, pairs.actions)), q(pairs.by_state()))


class Options(NamedTuple):
    steps: int
    episodes: int | None
    keep: frozenset[str]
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
    has_gram: bool = static()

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
        steps = 1 if pooled else task.horizon
        shared = Regression(
            jnp.int32(0),
            jnp.asarray(ridge, jnp.float64),
            None if discount is None else jnp.asarray(discount, jnp.float64),
            jnp.zeros(steps, jnp.float64) if "log_det" in wanted else None,
            weighted or discount is not None,
            "gram" in wanted,
        )
        form = "history" if task.states is None else "one_hot" if task.tabular else "dense"
        if task.one_hot and task.dim == task.actions * (task.action_dim or 0):  # unless replaced
            form = "counted"
        return _FORMS[form]._empty(task, shared, Options(steps, episodes, wanted, plan_every))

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

    def fit(self, h: ArrayLike, next_values: PyTree, *, rewards: bool = True) -> PyTree:
        """Return w = Σ_h⁻¹ Σ_i c_i φ_i (r_i + V(s'_i)).

        Args:
            h: the step.
            next_values: V as `backward_pass` hands it over, or any elementwise function of that; in
                a finite model, an array [S]. A pytree of them gives a pytree of weights.
            rewards: False leaves r out of the targets.
        """
        return jax.tree.map(lambda b: self.solve(h, b), self.sums(h, next_values, rewards=rewards))

    def sums(self, h: ArrayLike, next_values: PyTree, *, rewards: bool = True) -> PyTree:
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
        if not self.has_gram:
            raise ValueError('gram_product needs Regression.empty(..., keep=["gram"])')
        return self._gram_product(h, vector)

    def draw(self, h: ArrayLike, key: PRNGKeyArray) -> Array:
        """Return weights drawn with `key` from N(0, Σ⁻¹) of step `h`."""
        raise NotImplementedError

    def noise(self, key: PRNGKeyArray) -> Array:
        """Return weights from N(0, I): `jax.random.normal`'s for `key`, but sooner in a sweep."""
        return normals(key, self.weight_shape)

    def points(self, task: Task, h: ArrayLike) -> Points:
        """Return all the pairs of a finite `task` at step `h`, with results of shape [S,A]."""
        return self._pairs(task, h).by_state()

    def _pairs(self, task: Task, h: ArrayLike, fitted: PyTree = None) -> Pairs:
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

    @classmethod
    def _empty(cls, task: Task, shared: "Regression", options: Options) -> Self:
        raise NotImplementedError

    def _add(
        self, task: Task, seen: Trajectory, weights: Array | None
    ) -> tuple[Self, Array | None]:
        raise NotImplementedError

    def _sums(self, h: ArrayLike, next_values: Array, rewards: bool) -> Array:
        raise NotImplementedError

    def _gram_product(self, h: ArrayLike, vector: Array) -> Array:
        raise NotImplementedError

    def _log_det(self) -> Array:
        raise NotImplementedError

    def _decayed(self, sums: Array) -> Array:
        return sums if self.discount is None else self.discount * sums
