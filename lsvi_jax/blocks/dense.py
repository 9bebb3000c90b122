"""`Regression` on general features: a `Ridge` for each step, and a finite model's sums.

Its size does not grow with the data. A simulator's, in history.py, has the same `Ridge`s.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from lsvi_jax.blocks.regression import Options, Pairs, Points, Regression
from lsvi_jax.kernels.ridge import (
    FREE,
    Ridge,
    add_outer,
    arrive,
    arrived_sums,
    inverse_roots,
    learn,
    shrink_variances,
    solve,
    table_variances,
    unwhiten,
)
from lsvi_jax.primitives.indexing import add_each, once_known, take, take_each
from lsvi_jax.primitives.products import (
    FeatureTable,
    blocks,
    blockwise,
    dense,
    dot,
    identity,
    narrow,
    spread,
    vecmat,
)
from lsvi_jax.primitives.pytrees import pytree
from lsvi_jax.task import Task, Trajectory

MAX_CONDITION = 1e9  # the largest ‖φ‖²/ridge at which Q is accurate
_MANY_STATES = 256  # with fewer, reading every row costs less than finding those in use
Pair = tuple[Array, Array]
Samples = tuple[Array, Array | None, Array, Array | None]  # as `_observe` takes them


@pytree
class FeatureRegression(Regression):
    """Σ, a root of its inverse, and Σ φ·r, for features that are not one-hot.

    Σ is block diagonal, and a matrix here holds only its blocks, one below another. Where each
    action has its own coordinates, it has its own block. General features have one block.
    Each block of `roots` and its part of `reward_sums` are one `Ridge`, on the rewards.
    """

    reward_sums: Float[Array, "steps dim"]
    # rootᵀ·root = Σ⁻¹; None where plans are so rare that each can factorise Σ.
    roots: Float[Array, "steps dim block"] | None
    grams: Float[Array, "steps dim block"] | None  # Σ
    squares: Float[Array, "steps dim block"] | None  # Σ̃, with a discount
    sandwich: Float[Array, "steps dim block"] | None  # a root of Σ⁻¹Σ̃Σ⁻¹, with a discount

    @staticmethod
    def _prior(
        task: Task, shared: Regression, options: Options, block: int, defer: bool
    ) -> dict[str, PyTree]:
        shape, discounted = (options.steps, task.dim, block), shared.discount is not None
        ones = jnp.broadcast_to(identity(task.dim, block), shape)
        roots, grams = ones / jnp.sqrt(shared.ridge), ones * shared.ridge
        return vars(shared) | {
            "reward_sums": jnp.zeros(shape[:2], jnp.float64),
            "roots": None if defer else roots,
            "grams": grams if defer or discounted or shared.has_gram else None,
            "squares": grams if discounted else None,
            "sandwich": roots if discounted else None,
        }

    @staticmethod
    def _tracks_variances(task: Task, shared: Regression, options: Options) -> bool:
        # Keeping them current costs about 2/d of rebuilding them for a plan.
        often = options.plan_every <= max(1, task.dim // 2)
        return "widths" in options.keep and often and shared.discount is None

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.reward_sums.shape[1:]

    def factorised(self) -> Self:
        if self.roots is not None or self.grams is None:
            return self
        return dataclasses.replace(self, roots=inverse_roots(self.grams))

    def _roots_at(self, h: ArrayLike) -> tuple[Array, ArrayLike]:
        """Return a stack that holds step h's root, and its index there."""
        if self.roots is not None:
            return self.roots, h
        assert self.grams is not None
        return inverse_roots(take(self.grams, h)[None]), 0

    def _width_root(self, h: ArrayLike) -> Array:
        return take(*self._roots_at(h)) if self.sandwich is None else take(self.sandwich, h)

    def root_blocks(self) -> Float[Array, "steps dim block"]:
        """Return the blocks of `width_roots`."""
        roots = self.factorised().roots if self.sandwich is None else self.sandwich
        assert roots is not None
        return roots

    def width_roots(self) -> Float[Array, "steps dim dim"]:
        return dense(self.root_blocks())

    def solve(self, h: ArrayLike, vector: Array) -> Array:
        return blockwise(solve, vector, *self._roots_at(h))

    def _gram_product(self, h: ArrayLike, vector: Array) -> Array:
        assert self.grams is not None
        return blockwise(vecmat, vector.astype(jnp.float64), self.grams, h)

    def draw(self, h: ArrayLike, key: PRNGKeyArray) -> Array:
        return blockwise(unwhiten, self.noise(key), *self._roots_at(h))

    def _with_rewards(self, h: ArrayLike, later: Array, rewards: bool) -> Array:
        return take(self.reward_sums, h) + later if rewards else later

    def _along(self, phi: Float[Array, "steps dim"]) -> Points:
        def variances() -> Array:
            roots = blocks(self.root_blocks())
            whitened = jnp.sum(roots * phi.reshape(len(phi), -1, 1, roots.shape[-1]), axis=3)
            return jnp.sum(whitened.reshape(phi.shape) ** 2, axis=1)

        return Points(lambda weights: jnp.sum(phi * weights, axis=1), variances)

    def _observe(
        self, psi: Array, which: Array | None, rewards: Array, weights: Array | None
    ) -> tuple[Self, Array | None, Array | None]:
        """Add each step's reward and φ, which is `psi` in block number `which` and zero elsewhere.

        Also return the gains and leverages of `update_roots`, within those blocks, if it is used.
        """
        steps, dim = self.reward_sums.shape
        pooled, samples = steps < len(psi), (psi, which, rewards, weights)

        def grown(matrices: Array, decay: Array | None) -> Array:
            x = psi if weights is None else psi * jnp.sqrt(weights)[:, None]
            if decay is not None:  # the ridge does not decay
                matrices = decay * matrices + (1 - decay) * self.ridge * identity(dim, x.shape[1])
            whole = spread(x, which, dim)
            return matrices + dot(whole.T, x) if pooled else add_outer(matrices, whole, x)

        grams = None if self.grams is None else grown(self.grams, self.discount)
        new = dataclasses.replace(self, grams=grams)
        if self.roots is not None and self.discount is None:
            learnt = _learn_in_turn if pooled else _learn
            (roots, sums), found = learnt((self.roots, self.reward_sums), samples)
            leverages = found[1].max(keepdims=True) if pooled else found[1]
            sums = _if_accurate(sums, leverages[:, None])
            return dataclasses.replace(new, roots=roots, reward_sums=sums), *found
        # The roots come from factorising Σ: now under a discount, and else at the next plan.
        c = 1 if weights is None else weights
        targets = _if_accurate(c * rewards, c * jnp.sum(psi**2, axis=1) / self.ridge)
        earned = spread(psi, which, dim) * targets[:, None]
        sums = self._decayed(self.reward_sums) + (earned.sum(axis=0) if pooled else earned)
        new = dataclasses.replace(new, reward_sums=sums)
        if self.squares is not None and self.discount is not None and grams is not None:
            squares = grown(self.squares, self.discount**2)
            sigma, tilde = (lax.collapse(blocks(m), 0, 2) for m in (grams, squares))
            root = inverse_roots(sigma)
            sandwich = dot(dot(inverse_roots(tilde), tilde), dot(root.mT, root))
            roots, sandwich = root.reshape(grams.shape), sandwich.reshape(grams.shape)
            new = dataclasses.replace(new, roots=roots, squares=squares, sandwich=sandwich)
        return new, None, None

    def _log_det(self) -> Array:
        roots = self.factorised().roots  # triangular here, as they were just factorised
        assert roots is not None
        diagonals = jnp.sum(roots * identity(*roots.shape[1:]), axis=2)
        return -2 * jnp.log(diagonals * jnp.sqrt(self.ridge)).sum(axis=1)


def _if_accurate(x: Array, condition: Array) -> Array:
    """Return NaN in the place of `x` if a sample has shrunk Σ⁻¹ by more than float64 can follow."""
    return jnp.where(condition > 1.001 * MAX_CONDITION, jnp.nan, x)


def _learn(roots_and_sums: Pair, samples: Samples) -> tuple[Pair, Pair]:
    """Give each step's sample to the `Ridge` of its own block. The others do not change."""
    (roots, sums), (psi, which, rewards, weights) = roots_and_sums, samples
    unused = jnp.zeros(len(psi))  # `Regression.log_det` sums over the blocks itself
    if which is None:
        new, update = learn(Ridge(roots, sums, unused), psi, rewards, weights)
        return (new.root, new.sums), update[1:]
    parts = blocks(roots), sums.reshape(len(sums), -1, psi.shape[1])
    own = Ridge(take_each(parts[0], which), take_each(parts[1], which), unused)
    new, update = learn(own, psi, rewards, weights)
    place = jnp.arange(len(psi), dtype=jnp.int32), which
    return (
        parts[0].at[place].set(new.root, unique_indices=True).reshape(roots.shape),
        parts[1].at[place].set(new.sums, unique_indices=True).reshape(sums.shape),
    ), update[1:]


def _learn_in_turn(roots_and_sums: Pair, samples: Samples) -> tuple[Pair, Pair]:
    new, found = lax.scan(_learn, roots_and_sums, jax.tree.map(lambda x: x[:, None], samples))
    return new, (found[0][:, 0], found[1][:, 0])


def _features(task: Task) -> FeatureTable:
    assert task.features is not None
    return task.features


@pytree
class DenseRegression(FeatureRegression, form="dense"):
    next_sums: Float[Array, "steps states dim"]  # Σ c·onehot(s')·φᵀ
    # Among many states, the order of those rows; otherwise None, and row s belongs to state s.
    arrivals: Int[Array, "steps states"] | None
    # ‖φ‖² in the Σ⁻¹ norm, kept current; None where it is cheaper to rebuild it for each plan.
    variances: Float[Array, "steps pairs"] | None

    @classmethod
    def _empty(cls, task: Task, shared: Regression, options: Options) -> Self:
        assert task.states is not None
        columns, steps = _features(task).exact_columns(), options.steps
        prior = jnp.sum(jnp.square(columns), axis=1) / shared.ridge
        variances = jnp.broadcast_to(prior, (steps, prior.shape[1]))
        needs_roots = shared.discount is not None or "log_det" in options.keep
        many = task.states >= _MANY_STATES and steps == task.horizon
        defer = options.plan_every > task.dim and steps == task.horizon and not needs_roots
        return cls(
            **cls._prior(task, shared, options, task.dim, defer),
            next_sums=jnp.zeros((steps, task.states, task.dim), jnp.float64),
            arrivals=jnp.full((steps, task.states), FREE, jnp.int32) if many else None,
            variances=variances if cls._tracks_variances(task, shared, options) else None,
        )

    def zero_values(self) -> Array:
        return jnp.zeros(self.next_sums.shape[1], jnp.float32)

    def _sums(self, h: ArrayLike, next_values: Array, rewards: bool) -> Array:
        if self.arrivals is None:
            later = vecmat(next_values.astype(jnp.float64), self.next_sums, h)
        else:
            later = arrived_sums(next_values, self.next_sums, self.arrivals, h)
        return self._with_rewards(h, later, rewards)

    def _pairs(self, task: Task, h: ArrayLike, fitted: PyTree = None) -> Pairs:
        features = _features(task)

        def variances() -> Array:
            if self.variances is None:
                return table_variances(self._width_root(h), take(features.columns, h))
            row = take(self.variances, once_known(fitted, h))
            return jnp.abs(narrow(row))  # 0 may round to below it

        points = Points(lambda weights: features.predict(weights, h), variances)
        return Pairs(points, self.next_sums.shape[1], task.actions)

    def along(self, task: Task, trajectory: Trajectory) -> Points:
        return self._along(take_each(_features(task).rows, trajectory.actions, trajectory.states))

    def _add(
        self, task: Task, seen: Trajectory, weights: Array | None
    ) -> tuple[Self, Array | None]:
        phi = take_each(_features(task).rows, seen.actions, seen.states)
        new, gains, leverages = self._observe(phi, None, seen.rewards, weights)
        moved = phi if weights is None else weights[:, None] * phi
        arrivals, rows = self.arrivals, seen.next_states
        if arrivals is not None:
            arrivals, rows = arrive(arrivals, rows)
        next_sums = add_each(self._decayed(self.next_sums), moved, rows)
        variances = self.variances
        if variances is not None and gains is not None:
            variances = shrink_variances(variances, gains, _features(task))
        new = dataclasses.replace(new, next_sums=next_sums, arrivals=arrivals, variances=variances)
        return new, leverages
