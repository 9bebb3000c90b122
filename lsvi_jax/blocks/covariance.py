"""What the regressions on general features share: Σ, a root of its inverse, and Σ φ·r."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from lsvi_jax.blocks.points import Points
from lsvi_jax.blocks.regression import Options, Regression, require_gram
from lsvi_jax.kernels.ridge import add_outer, inverse_roots, solve, unwhiten, update_roots
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.products import dot, vecmat
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.task import Task


@pytree
class FeatureRegression(Regression):
    reward_sums: Float[Array, "steps dim"]
    # rootᵀ·root = Σ⁻¹; None where plans are so rare that each can factorise Σ.
    roots: Float[Array, "steps dim dim"] | None
    grams: Float[Array, "steps dim dim"] | None  # Σ
    squares: Float[Array, "steps dim dim"] | None  # Σ̃, with a discount
    sandwich: Float[Array, "steps dim dim"] | None  # a root of Σ⁻¹Σ̃Σ⁻¹, with a discount
    has_gram: bool = static()

    @staticmethod
    def _prior(task: Task, shared: Regression, options: Options, defer: bool) -> dict[str, Any]:
        shape = options.steps, task.dim, task.dim
        identity = jnp.broadcast_to(jnp.eye(task.dim, dtype=jnp.float64), shape)
        roots, grams = identity / jnp.sqrt(shared.ridge), identity * shared.ridge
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

    def width_roots(self) -> Float[Array, "steps dim dim"]:
        roots = self.factorised().roots if self.sandwich is None else self.sandwich
        assert roots is not None
        return roots

    def solve(self, h: Any, vector: Array) -> Array:
        return solve(vector, *self._roots_at(h))

    def gram_product(self, h: Any, vector: Array) -> Array:
        require_gram(self.has_gram)
        assert self.grams is not None
        return vecmat(vector.astype(jnp.float64), self.grams, h)

    def draw(self, h: Any, key: PRNGKeyArray) -> Array:
        return unwhiten(self.noise(key), *self._roots_at(h))

    def _with_rewards(self, h: Any, later: Array, rewards: bool) -> Array:
        return take(self.reward_sums, h) + later if rewards else later

    def _along(self, phi: Float[Array, "steps dim"]) -> Points:
        return Points(
            lambda weights: jnp.sum(phi * weights, axis=1),
            lambda: jnp.sum(jnp.sum(self.width_roots() * phi[:, None], axis=2) ** 2, axis=1),
        )

    def _observe(self, phi: Array, rewards: Array, weights: Array | None) -> tuple[Self, Any, Any]:
        """Add each step's φ and reward. Also return the gains and leverages of `update_roots`."""
        pooled = len(self.reward_sums) < len(phi)
        earned = phi * (rewards if weights is None else weights * rewards)[:, None]
        sums = self._decayed(self.reward_sums) + (earned.sum(axis=0) if pooled else earned)
        x = phi if weights is None else phi * jnp.sqrt(weights)[:, None]

        def grown(matrices: Array, decay: Array | None) -> Array:
            if decay is not None:  # the ridge does not decay
                matrices = decay * matrices + (1 - decay) * self.ridge * jnp.eye(x.shape[1])
            return matrices + dot(x.T, x) if pooled else add_outer(matrices, x, x)

        grams = None if self.grams is None else grown(self.grams, self.discount)
        new = dataclasses.replace(self, reward_sums=sums, grams=grams)
        if self.squares is not None and self.discount is not None and grams is not None:
            roots, squares = inverse_roots(grams), grown(self.squares, self.discount**2)
            sandwich = dot(dot(inverse_roots(squares), squares), dot(roots.mT, roots))
            return (
                dataclasses.replace(new, roots=roots, squares=squares, sandwich=sandwich),
                None,
                None,
            )
        if self.roots is None:
            return new, None, None
        roots, gains, leverages = (_update_pooled if pooled else update_roots)(self.roots, x)
        return dataclasses.replace(new, roots=roots), gains, leverages

    def _log_det(self) -> Array:
        roots = self.factorised().roots  # triangular here, as they were just factorised
        assert roots is not None
        diagonals = jnp.sum(roots * jnp.eye(roots.shape[1]), axis=2)
        return -2 * jnp.log(diagonals * jnp.sqrt(self.ridge)).sum(axis=1)


def _update_pooled(root: Array, phi: Array) -> tuple[Array, Array, Array]:
    def one(root: Array, x: Array) -> tuple[Array, tuple[Array, Array]]:
        root, gain, leverage = update_roots(root, x[None])
        return root, (gain[0], leverage[0])

    root, (gains, leverages) = lax.scan(one, root, phi)
    return root, gains, leverages
