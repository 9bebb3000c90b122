"""What the regressions on features share: a `Ridge` for each step, and Σ itself where needed."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from lsvi_jax.blocks.points import Points
from lsvi_jax.blocks.regression import Options, Regression, require_gram
from lsvi_jax.kernels.ridge import Ridge, add_outer, inverse_roots, learn, solve, unwhiten
from lsvi_jax.primitives.block_diagonal import blocks, blockwise, dense, identity, spread
from lsvi_jax.primitives.indexing import take, take_each
from lsvi_jax.primitives.products import dot, vecmat
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.task import Task

MAX_CONDITION = 1e9  # the largest ‖φ‖²/ridge at which Q is accurate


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
    has_gram: bool = static()

    @staticmethod
    def _prior(
        task: Task, shared: Regression, options: Options, block: int, defer: bool
    ) -> dict[str, Any]:
        shape = options.steps, task.dim, block
        ones = jnp.broadcast_to(identity(task.dim, block), shape)
        roots, grams = ones / jnp.sqrt(shared.ridge), ones * shared.ridge
        return vars(shared) | {
            "reward_sums": jnp.zeros(shape[:2], jnp.float64),
            "roots": None if defer else roots,
            "grams": grams if defer or options.discounted or "gram" in options.keep else None,
            "squares": grams if options.discounted else None,
            "sandwich": roots if options.discounted else None,
            "has_gram": "gram" in options.keep,
        }

    @staticmethod
    def _tracks_variances(task: Task, options: Options) -> bool:
        # Keeping them current costs about 2/d of rebuilding them for a plan.
        often = options.plan_every <= max(1, task.dim // 2)
        return "widths" in options.keep and often and not options.discounted

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.reward_sums.shape[1:]

    def factorised(self) -> Self:
        if self.roots is not None or self.grams is None:
            return self
        return dataclasses.replace(self, roots=inverse_roots(self.grams))

    def _roots_at(self, h: Any) -> tuple[Array, Any]:
        """Return a stack that holds step h's root, and its index there."""
        if self.roots is not None:
            return self.roots, h
        assert self.grams is not None
        return inverse_roots(take(self.grams, h)[None]), 0

    def _width_root(self, h: Any) -> Array:
        return take(*self._roots_at(h)) if self.sandwich is None else take(self.sandwich, h)

    def root_blocks(self) -> Float[Array, "steps dim block"]:
        """Return the blocks of `width_roots`."""
        roots = self.factorised().roots if self.sandwich is None else self.sandwich
        assert roots is not None
        return roots

    def width_roots(self) -> Float[Array, "steps dim dim"]:
        return dense(self.root_blocks())

    def solve(self, h: Any, vector: Array) -> Array:
        return blockwise(solve, vector, *self._roots_at(h))

    def gram_product(self, h: Any, vector: Array) -> Array:
        require_gram(self.has_gram)
        assert self.grams is not None
        return blockwise(vecmat, vector.astype(jnp.float64), self.grams, h)

    def draw(self, h: Any, key: PRNGKeyArray) -> Array:
        return blockwise(unwhiten, self.noise(key), *self._roots_at(h))

    def _with_rewards(self, h: Any, later: Array, rewards: bool) -> Array:
        return take(self.reward_sums, h) + later if rewards else later

    def _along(self, phi: Float[Array, "steps dim"]) -> Points:
        def variances() -> Array:
            roots = blocks(self.root_blocks())
            whitened = jnp.sum(roots * phi.reshape(len(phi), -1, 1, roots.shape[-1]), axis=3)
            return jnp.sum(whitened.reshape(phi.shape) ** 2, axis=1)

        return Points(lambda weights: jnp.sum(phi * weights, axis=1), variances)

    def _observe(
        self, psi: Array, which: Array | None, rewards: Array, weights: Array | None
    ) -> tuple[Self, Any, Any]:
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


Pair = tuple[Array, Array]


def _learn(roots_and_sums: Pair, samples: Any) -> tuple[Pair, Pair]:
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


def _learn_in_turn(roots_and_sums: Pair, samples: Any) -> tuple[Pair, Pair]:
    new, found = lax.scan(_learn, roots_and_sums, jax.tree.map(lambda x: x[:, None], samples))
    return new, (found[0][:, 0], found[1][:, 0])
