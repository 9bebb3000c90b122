"""Feature maps for simulators. Each has ‖φ‖ ≤ 1 and gives every action its own coordinates.

A map is called as `features(state, h)`, ignores `h`, which may be left off, and returns float32
of shape [actions, actions · size]. Widths, bounds and `max_norm` may be values that JAX is tracing,
under jit, vmap or grad. Only their shapes can be checked then.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpy.typing import ArrayLike

from lsvi_jax.checks import as_vector, real_array, real_number, seeded, whole_number
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.primitives.pytrees import Scalar

__all__ = ["from_function", "one_hot", "radial_basis", "random_fourier"]

_MAX_SIZE = 2**13


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FeatureMap:
    """A state's vector, copied into the block of each action."""

    vector: Callable[[PyTree], Float[Array, " size"]]
    actions: int
    name: str
    one_hot: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "actions", whole_number("actions", self.actions, high=_MAX_SIZE))

    def __call__(self, state: PyTree, h: ArrayLike | None = None) -> Float[Array, "actions dim"]:
        spread = _one_hot if self.one_hot else _per_action
        return spread(np.eye(self.actions, dtype=bool)[:, :, None], self.vector(state))

    def __repr__(self) -> str:
        return f"<{self.name} features for {self.actions} actions>"


def _spreading(name: str) -> Callable[..., Float[Array, "actions dim"]]:
    def spread(own: Array, vector: Array) -> Array:
        return jnp.where(own, vector[None, None], 0).reshape(len(own), -1)

    spread.__name__ = name
    return jax.jit(spread)


# Traced code shows the call under one of these names, which no user's function has by accident.
PER_ACTION, ONE_HOT = "lsvi_jax.per_action", "lsvi_jax.one_hot"
_per_action, _one_hot = _spreading(PER_ACTION), _spreading(ONE_HOT)


def _positive(name: str, value: Scalar) -> Scalar:
    if is_traced(value):
        if jnp.ndim(value):
            raise ValueError(f"{name} must be one number, not an array of shape {jnp.shape(value)}")
        return jnp.where(value > 0, value, jnp.nan).astype(jnp.float32)
    if (number := real_number(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, not {number:g}")
    return number


def _unit_box(low: ArrayLike, high: ArrayLike) -> tuple[Callable[[PyTree], Array], int]:
    """Return the map from the box to the unit cube, and the number of coordinates."""
    start, end = (
        (jnp.asarray(bound) if is_traced(bound) else real_array(name, bound)).ravel()
        for name, bound in (("low", low), ("high", high))
    )
    if start.shape != end.shape or not start.size:
        raise ValueError(
            f"low and high need one number for each coordinate, not {start.size} and {end.size}"
        )
    if is_traced((start, end)):
        end = jnp.where(start < end, end, jnp.nan)
    elif (start >= end).any():
        raise ValueError(f"low must be below high, but is not at index {(start >= end).argmax()}")

    def rescale(state: PyTree) -> Array:
        x = jnp.asarray(state, jnp.float32).ravel()
        if x.shape != start.shape:
            raise ValueError(f"low and high have {start.size} coordinates and the state {x.size}")
        return (x - start.astype(np.float32)) / (end - start).astype(np.float32)

    return rescale, start.size


def one_hot(states: int, actions: int) -> FeatureMap:
    """One coordinate for each action in each state 0 … states − 1. Other states give NaN.

    Args:
        states: the number of states.
        actions: the number of actions.
    """
    states = whole_number("states", states, high=_MAX_SIZE)

    def vector(state: PyTree) -> Array:
        if jnp.ndim(state):
            raise ValueError(f"one_hot needs one state index, not shape {jnp.shape(state)}")
        here = jnp.asarray(state, jnp.float32) == np.arange(states, dtype=np.float32)
        return jnp.where(here.any(), here.astype(jnp.float32), jnp.nan)

    return FeatureMap(vector, actions, "one-hot", one_hot=True)


def radial_basis(
    low: ArrayLike, high: ArrayLike, actions: int, *, centres: ArrayLike = 5, width: Scalar = 0.5
) -> FeatureMap:
    """Gaussian bumps on a grid over the box from `low` to `high`, scaled to unit length.

    Args:
        low, high: the least and the greatest value of each coordinate of a state.
        actions: the number of actions.
        centres: the grid's points along every coordinate, or along each. 1 ignores a coordinate.
        width: a bump's standard deviation, as a multiple of the grid's spacing.
    """
    rescale, coordinates = _unit_box(low, high)
    given, width = real_array("centres", centres), _positive("width", width)
    given = as_vector(given, coordinates)
    if given.shape not in ((), (coordinates,)):
        raise ValueError(f"centres must be one number or {coordinates}, not shape {given.shape}")
    counts = [whole_number("centres", n) for n in np.broadcast_to(given, coordinates)]
    if np.log(counts).sum() > np.log(_MAX_SIZE + 0.5):
        raise ValueError(
            f"the grid has more than {_MAX_SIZE:,} centres. Use fewer, or random_fourier"
        )
    gaps = np.array(counts, np.float32) - 1
    grid = np.stack(np.unravel_index(np.arange(np.prod(counts)), counts)).astype(np.float32)

    def vector(state: PyTree) -> Array:
        distances = jnp.sum((((rescale(state) * gaps)[:, None] - grid) / width) ** 2, axis=0)
        # Unit length without underflow, however far the state is from the box.
        bumps = jnp.exp((distances.min() - distances) / 2)
        return bumps / jnp.sqrt(jnp.sum(bumps**2))

    return FeatureMap(vector, actions, "radial basis")


def random_fourier(
    low: ArrayLike,
    high: ArrayLike,
    actions: int,
    *,
    size: int = 32,
    width: Scalar = 0.25,
    seed: int = 0,
) -> FeatureMap:
    """Sines and cosines whose inner products approach a Gaussian kernel (Rahimi and Recht, 2007).

    Args:
        low, high: the least and the greatest value of each coordinate of a state.
        actions: the number of actions.
        size: the number of features for each action, which must be even.
        width: the kernel's standard deviation, as a share of the box from `low` to `high`.
        seed: fixes the frequencies.
    """
    rescale, coordinates = _unit_box(low, high)
    pairs, odd = divmod(whole_number("size", size, 2, _MAX_SIZE), 2)
    if odd:
        raise ValueError(f"size must be even, as each frequency has a sine and a cosine: {size}")
    rng = seeded(seed)
    frequencies = rng.standard_normal((pairs, coordinates)) / _positive("width", width)

    def vector(state: PyTree) -> Array:
        angles = jnp.matmul(frequencies.astype(np.float32), rescale(state), precision="highest")
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)]) * pairs**-0.5

    return FeatureMap(vector, actions, "random Fourier")


def from_function(
    function: Callable[[PyTree], PyTree], actions: int, *, max_norm: Scalar | None = None
) -> FeatureMap:
    """The flattened result of any pure JAX `function(state)`, such as a frozen network.

    Args:
        function: from a state to an array.
        actions: the number of actions.
        max_norm: divide by this, which keeps linear relations; only a longer vector is shrunk
            further. By default every vector but zero is scaled to unit length.
    """
    if not callable(function):
        raise TypeError(f"function must be a function of the state, not {function!r:.60}")
    bound = 0.0 if max_norm is None else _positive("max_norm", max_norm)

    def vector(state: PyTree) -> Array:
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(function(state))]
        if not sum(leaf.size for leaf in leaves) or any(map(jnp.iscomplexobj, leaves)):
            raise ValueError("the feature function must return at least one number, all real")
        x = jnp.concatenate([leaf.astype(jnp.float32) for leaf in leaves])
        # Dividing by the largest entry first keeps the squares from overflow and underflow.
        peak = jnp.abs(x).max()
        peak = jnp.where(peak == 0, 1, peak)
        length = jnp.sqrt(jnp.maximum(jnp.sum((x / peak) ** 2), 1))
        return x / peak / jnp.maximum(length, bound / peak)

    return FeatureMap(vector, actions, getattr(function, "__name__", type(function).__name__))
