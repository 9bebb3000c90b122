"""Ridge regression and its bonus, from all the data at once or one observation at a time.

Σ⁻¹ is always held as a square root, Σ⁻¹ = rootᵀ·root, which halves the digits that a small ridge
costs. `index` picks one root from a stack. A variance is ‖φ‖² in the Σ⁻¹ norm.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from lsvi_jax.checks import real_number, whole_number
from lsvi_jax.kernels.sampling import normals
from lsvi_jax.primitives.indexing import Index, check_index, gather, take
from lsvi_jax.primitives.precision import is_packed, is_traced, narrowed, on_bits, packed, unshared
from lsvi_jax.primitives.products import FeatureTable, dot, matvec, vecmat
from lsvi_jax.primitives.pytrees import pytree
from lsvi_jax.primitives.replaceable import replaceable

Method = TypeVar("Method", bound=Callable[..., PyTree])
FREE = -1  # among the arrivals, a row that no state has yet
_MAX_ENTRIES = 2**28  # of a `Ridge`'s root
_NO_DERIVATIVE = "a Ridge has a derivative only if it is made with float64 on"


class RidgeFit(NamedTuple):
    weights: Float[Array, " dim"]
    root: Float[Array, "dim dim"]  # rootᵀ·root = Σ⁻¹


def ridge_regression(
    features: Float[ArrayLike, "samples dim"],
    targets: Float[ArrayLike, " samples"],
    ridge: ArrayLike,
) -> RidgeFit:
    """Return w = Σ⁻¹ Σ_i φ_i y_i and a square root of Σ⁻¹, for Σ = ridge·I + Σ_i φ_i φ_iᵀ.

    An all-zero row has no effect, so zeros can pad a history to a fixed length.

    Args:
        features: a row φ_i for each sample, [n,d].
        targets: y_i, [n].
        ridge: a positive number.
    """
    import chex  # slow to import, and most sweeps never come here

    _check_ridge(ridge)
    features, targets, ridge = unshared((features, targets, ridge))
    dtype = jnp.result_type(jnp.asarray(features), jnp.asarray(targets), float)
    features, targets = jnp.asarray(features, dtype), jnp.asarray(targets, dtype)
    chex.assert_rank([features, targets], [2, 1])
    chex.assert_equal_shape_prefix([features, targets], 1)
    prior = jnp.sqrt(jnp.asarray(ridge, dtype)) * jnp.eye(features.shape[1], dtype=dtype)
    with jax.default_matmul_precision("highest"):
        basis, triangle = jnp.linalg.qr(jnp.concatenate([features, prior]))
    root = _inverse_of_lower(triangle.T)
    # The basis holds root·φ_i, more exactly than that product would.
    return RidgeFit(unwhiten(dot(targets, basis[: len(features)]), root), root)


def safe_sqrt(x: Array) -> Array:
    """Return √max(x, 0), with a zero derivative at zero. A NaN stays a NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def elliptical_bonus(
    features: Float[ArrayLike, "*points dim"], root: Float[ArrayLike, "dim dim"], scale: ArrayLike
) -> Float[Array, "*points"]:
    """Return scale · ‖φ‖ in the Σ⁻¹ norm for each φ.

    Args:
        features: the vectors φ, [...,d].
        root: the square root of Σ⁻¹ that `ridge_regression` returns, [d,d].
        scale: the multiplier β.
    """
    import chex  # slow to import, and most sweeps never come here

    features, root, scale = unshared((features, root, scale))
    features, root = jnp.asarray(features), jnp.asarray(root)
    chex.assert_shape(root, (features.shape[-1],) * 2)
    width = safe_sqrt(variances(root, jnp.moveaxis(features, -1, 0)))
    return jnp.asarray(scale, width.dtype) * width


def variances(root: Float[Array, "dim dim"], columns: Float[Array, "dim *points"]) -> Array:
    """Return ‖root·φ‖² for each φ. A sum of squares cannot cancel, so float32 is enough."""
    return jnp.sum(jnp.tensordot(root, columns, 1, precision="highest") ** 2, axis=0)


def _check_ridge(ridge: ArrayLike) -> None:
    if np.ndim(ridge):
        raise ValueError(f"ridge must be one number, not shape {np.shape(ridge)}")
    if not is_traced(ridge) and real_number("ridge", ridge) <= 0:
        raise ValueError(f"ridge must be positive, not {ridge}")


def _inverse_of_lower(factor: Float[Array, "*steps dim dim"]) -> Float[Array, "*steps dim dim"]:
    identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True)


def unwhiten(z: Float[Array, " dim"], roots: Array, *index: Index) -> Float[Array, " dim"]:
    """Return rootᵀ·z: the weights for z = root·Σ φ·y, or a draw from N(0, Σ⁻¹) for z ~ N(0, I)."""
    return vecmat(z.astype(roots.dtype), roots, *index)


def solve(vector: Float[Array, " dim"], roots: Array, *index: Index) -> Float[Array, " dim"]:
    """Return Σ⁻¹·vector."""
    return unwhiten(matvec(roots, vector, *index), roots, *index)


@replaceable
def inverse_roots(grams: Float[Array, "steps dim dim"]) -> Float[Array, "steps dim dim"]:
    """Return the inverse of each Σ's Cholesky factor."""
    return _inverse_of_lower(jnp.linalg.cholesky(grams))


def add_outer(matrices: Float[Array, "steps m n"], left: Array, right: Array) -> Array:
    """Return matrices[h] + left[h]·right[h]ᵀ for every h."""
    return matrices + left[:, :, None] * right[:, None]


class RootUpdate(NamedTuple):
    roots: Float[Array, "steps dim dim"]
    gains: Float[Array, "steps dim"]  # Σ⁻¹ fell by gain·gainᵀ
    leverages: Float[Array, " steps"]  # ‖φ‖² in the old Σ⁻¹ norm; det Σ grew by 1 + leverage


@replaceable
def update_roots(
    roots: Float[Array, "steps dim dim"], phi: Float[Array, "steps dim"]
) -> RootUpdate:
    """Add φφᵀ to each Σ_h, by Potter's square-root form of the Sherman–Morrison formula."""
    whitened = jax.vmap(dot)(roots, phi)
    leverages = jax.vmap(dot)(whitened, whitened)
    length = jnp.sqrt(1 + leverages)[:, None]
    gains = jax.vmap(dot)(whitened * (1 / length), roots)
    return RootUpdate(add_outer(roots, whitened * (-1 / (1 + length)), gains), gains, leverages)


@replaceable
def table_variances(root: Float[Array, "dim dim"], columns: Float[Array, "dim pairs"]) -> Array:
    """Return the variances of all a finite model's pairs, in the columns' dtype."""
    return variances(root.astype(columns.dtype), columns)


@replaceable
def shrink_variances(
    table: Float[Array, "steps pairs"], gains: Float[Array, "updates dim"], features: FeatureTable
) -> Float[Array, "steps pairs"]:
    """Subtract (φ·gains[h])² from table[h], or all of them from the only step."""
    drops = dot(gains[:, None], features.exact_columns())[:, 0] ** 2
    return table - (drops if len(drops) == len(table) else drops.sum(axis=0))


def arrive(
    arrivals: Int[Array, "steps states"], states: Int[Array, " steps"]
) -> tuple[Int[Array, "steps states"], Int[Array, " steps"]]:
    """Return the arrivals with each step's next state, and that state's row.

    The arrivals list next states as they were first met, so a sum over them can stop early.
    """
    states, numbers = states.astype(jnp.int32)[:, None], jnp.arange(arrivals.shape[1], dtype="i4")
    rows = jnp.where((arrivals == states) | (arrivals == FREE), numbers, len(numbers)).min(axis=1)
    return jnp.where(numbers == rows[:, None], states, arrivals), rows


def values_at(arrivals: Array, values: Float[Array, " states"]) -> Array:
    """Return V of each row's state. A free row's sums are zero, so any state's will do."""
    return gather(values, jnp.maximum(arrivals, 0)).astype(jnp.float64)


@replaceable
def arrived_sums(
    values: Float[Array, " states"],
    sums: Float[Array, "steps states dim"],
    arrivals: Int[Array, "steps states"],
    h: Index,
) -> Float[Array, " dim"]:
    """Return Σ_i V(arrivals[h, i])·sums[h, i]."""
    return vecmat(values_at(take(arrivals, h), values), sums, h)


def _array(x: PyTree, in_bits: bool) -> PyTree:
    if isinstance(x, Ridge | jax.Array):
        return x
    if not in_bits or is_traced(x):
        return jnp.asarray(unshared(x))
    return packed(unshared(np.asarray(x)))


def _accurately(method: Method) -> Method:
    """Run a method of `Ridge` in float64 and on arrays, whether or not the caller has float64."""
    signature = inspect.signature(method)

    def in_float32(*arguments: PyTree) -> PyTree:
        result = method(*arguments)
        return result if isinstance(result, Ridge) else narrowed(result)

    @functools.wraps(method)
    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        in_bits = is_packed(root := given.args[0].root)
        if not in_bits and not (jax.enable_x64.value and root.dtype == jnp.float64):
            raise ValueError(
                "this Ridge was made with float64 on and would lose its accuracy without it. Use "
                "it inside `with jax.enable_x64():`, or make it with float64 off"
            )
        function = on_bits(in_float32, no_derivative=_NO_DERIVATIVE) if in_bits else method
        return function(*(_array(x, in_bits) for x in given.args))

    return cast(Method, call)


@pytree
class Ridge:
    """A ridge regression on vectors x that you supply, which learns one weighted sample at a time.

    It holds Σ = ridge·I + Σ_i c_i x_i x_iᵀ and b = Σ_i c_i x_i y_i. Make one with `Ridge.empty`. It
    is an immutable pytree, so it can be part of an algorithm's state and pass jit, vmap and scan.

    The arithmetic is always float64. One that is made with float64 off holds its numbers as raw
    bits, answers in float32 and has no derivative.
    """

    root: Float[Array, "*steps dim dim"]  # rootᵀ·root = Σ⁻¹
    sums: Float[Array, "*steps dim"]  # b
    information: Float[Array, "*steps"]  # log det(Σ / ridge)

    @staticmethod
    def empty(dim: int, ridge: ArrayLike = 1.0, *, steps: int | None = None) -> "Ridge":
        """Return the regression before any data.

        Args:
            dim: the length of a vector x.
            ridge: Σ starts at ridge·I.
            steps: make a stack of this many separate regressions. The arguments and results of its
                methods then have a first axis of that length. `at`, vmap and scan take it apart.
        """
        stack = () if steps is None else (whole_number("steps", steps),)
        _check_ridge(ridge)
        shape = *stack, whole_number("dim", dim)
        if (entries := math.prod(shape) * shape[-1]) > _MAX_ENTRIES:
            raise ValueError(
                f"steps × dim² is {entries:,}, above the limit of {_MAX_ENTRIES:,} for a Ridge. "
                "Use shorter vectors"
            )
        if jax.enable_x64.value:
            return _prior(shape, _array(ridge, False))
        return on_bits(_prior, shape, no_derivative=_NO_DERIVATIVE)(_array(ridge, True))

    @_accurately
    def add(self, x: Float[ArrayLike, " dim"], y: ArrayLike, weight: ArrayLike = 1.0) -> Self:
        """Return the regression with one more sample: the vector x, its target y and its weight c.

        A weight of zero changes nothing, and a negative one gives NaN.
        """
        *stack, dim = shape = self.sums.shape
        x, y, c = (jnp.asarray(value).astype(jnp.float64) for value in (x, y, weight))
        if x.shape != shape:
            raise ValueError(f"add takes one sample, so x must have shape {shape}, not {x.shape}")
        for name, value in (("y", y), ("weight", c)):
            if value.shape not in ((), shape[:-1]):
                raise ValueError(f"{name} must have shape {shape[:-1]}, not {value.shape}")
        flat = jax.tree.map(lambda part: part.reshape(-1, *part.shape[len(stack) :]), self)
        new, _ = learn(flat, x.reshape(-1, dim), y.ravel(), c.ravel())
        return jax.tree.map(lambda part, like: part.reshape(like.shape), new, self)

    @property
    @_accurately
    def weights(self) -> Float[Array, " dim"]:
        """w = Σ⁻¹b."""
        return self._each(lambda one: solve(one.sums, one.root))

    @_accurately
    def predict(self, x: Float[ArrayLike, "*points dim"]) -> Float[Array, "*points"]:
        """Return x·w for each x."""
        return self._at_points(x, lambda one, columns: vecmat(one.weights, columns))

    @_accurately
    def width(self, x: Float[ArrayLike, "*points dim"]) -> Float[Array, "*points"]:
        """Return ‖x‖ in the Σ⁻¹ norm for each x."""
        return self._at_points(
            x, lambda one, columns: safe_sqrt(table_variances(one.root, columns))
        )

    @_accurately
    def draw(self, key: PRNGKeyArray) -> Float[Array, " dim"]:
        """Return a draw with `key` from N(0, Σ⁻¹), to scale and add to the weights."""
        return self._each(lambda one, z: unwhiten(z, one.root), normals(key, self.sums.shape))

    @property
    @_accurately
    def log_det(self) -> Float[Array, ""]:
        """log det(Σ / ridge)."""
        return self.information

    def at(self, step: ArrayLike) -> Self:
        """Return regression number `step` of a stack."""
        if (sums := jax.tree.leaves(self.sums)[0]).ndim < 2 + is_packed(self.root):
            raise ValueError("this is one regression. Ridge.empty(..., steps=n) makes a stack")
        check_index("step", step, len(sums), from_end=True)
        return jax.tree.map(lambda x: jnp.asarray(x)[step], self)

    def _each(self, function: Callable[..., Array], *arguments: Array) -> Array:
        """Return `function(one regression, its arguments)`, for all of a stack."""
        for _ in self.information.shape:
            function = jax.vmap(function)
        return function(self, *arguments)

    def _at_points(self, x: ArrayLike, function: Callable[[Self, Array], Array]) -> Array:
        (*stack, dim), x = self.sums.shape, jnp.asarray(x)
        if x.shape[-1:] != (dim,) or x.shape[:-1][: len(stack)] != tuple(stack):
            wanted = ", ".join(map(str, [*stack, "...", dim]))
            raise ValueError(f"x must have shape ({wanted}), not {x.shape}")
        columns = x.astype(jnp.float64).reshape(*stack, -1, dim).mT
        return self._each(function, columns).reshape(x.shape[:-1])


def learn(
    old: Ridge, x: Float[Array, "steps dim"], y: Array, c: Array | None
) -> tuple[Ridge, RootUpdate]:
    """Add one sample to each regression of a stack. It is `Ridge.add` and `Regression.add` both."""
    update = update_roots(old.root, x if c is None else x * jnp.sqrt(c)[:, None])
    sums = old.sums + x * (y if c is None else c * y)[:, None]
    return Ridge(update.roots, sums, old.information + jnp.log1p(update.leverages)), update


def _prior(shape: tuple[int, ...], ridge: Array) -> Ridge:
    root = jnp.eye(shape[-1], dtype=jnp.float64) / jnp.sqrt(ridge.astype(jnp.float64))
    sums = jnp.zeros(shape, jnp.float64)
    return Ridge(jnp.broadcast_to(root, (*shape, shape[-1])), sums, sums[..., 0])
