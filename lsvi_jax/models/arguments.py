"""Read the arguments that every finite model shares, in the shapes that users give them."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from lsvi_jax.checks import real_array, real_number, whole_number
from lsvi_jax.models.transitions import ROW_TOLERANCE, squeeze_steps

Noise = float | Literal["bernoulli"]


def single(value: Any) -> Any:
    """Return the entry of an array that has only one, as files and MATLAB hold a number."""
    if getattr(value, "size", None) == 1 and isinstance(value, np.ndarray):
        value = value.item()
    return value.decode() if isinstance(value, bytes) else value


def as_vector(array: np.ndarray, length: int) -> np.ndarray:
    """Flatten a row or a column of this length, as MATLAB holds a vector."""
    return array.ravel() if array.shape in ((1, length), (length, 1)) else array


class Steps:
    """Gives arrays a leading axis of steps, and settles the horizon from what they show."""

    def __init__(self, horizon: int | None) -> None:
        self.given = None if horizon is None else whole_number("horizon", single(horizon))
        self._lengths: dict[str, int] = {}

    def note(self, name: str, steps: int) -> None:
        self._lengths[f"the first axis of {name}"] = steps

    def lead(self, name: str, array: np.ndarray, axes: Mapping[str, int]) -> np.ndarray:
        """Return the array as [steps, *axes], with one step if all are equal."""
        shape = tuple(axes.values())
        if array.shape == shape:
            return array[None]
        if array.shape[1:] != shape or not array.size:
            raise ValueError(
                f"{name} must have shape [{','.join(axes)}] = {shape}, with or without a leading "
                f"horizon, not {array.shape}"
            )
        self.note(name, len(array))
        return squeeze_steps(array)

    @property
    def known(self) -> bool:
        return self.given is not None or bool(self._lengths)

    def horizon(self) -> int:
        if not self.known:
            raise ValueError("no array has a leading axis of steps, so pass horizon=")
        # As in NumPy, an axis of length one serves every step.
        found = {source: steps for source, steps in self._lengths.items() if steps > 1}
        found = found if self.given is None else {"horizon": self.given} | found
        if len(set(found.values())) > 1:
            sources = ", but ".join(f"{source} is {steps}" for source, steps in found.items())
            raise ValueError(f"the horizon is ambiguous: {sources}. Make them agree")
        return max(found.values(), default=1)


def read_features(features: ArrayLike, steps: Steps) -> np.ndarray:
    """Return φ as [S,A,d] or, only if it differs between steps, as [H,S,A,d]."""
    phi = real_array("features", features)
    if phi.ndim not in (3, 4) or not phi.size:
        raise ValueError(f"features must have shape [S,A,d] or [H,S,A,d], not {phi.shape}")
    phi = steps.lead("features", phi, dict(zip("SAd", phi.shape[-3:], strict=True)))
    return phi[0] if len(phi) == 1 else phi


def read_available(
    available: ArrayLike | None, states: int, actions: int, steps: Steps
) -> np.ndarray | None:
    """Return the given mask as booleans [steps,S,A]."""
    if available is None:
        return None
    mask = real_array("available", available, infinite=True)
    mask = steps.lead("available", mask, {"S": states, "A": actions})
    if (other := (mask != 0) & (mask != 1)).any():
        raise ValueError(
            f"available must hold True or False (or 1 or 0) for each action, not {mask[other][0]:g}"
        )
    return mask == 1


def settle_available(*masks: np.ndarray | None) -> np.ndarray | None:
    """Return what all the masks [steps,S,A] allow, or None if that is everything."""
    given = [mask for mask in masks if mask is not None and not mask.all()]
    if not given:
        return None
    allowed = squeeze_steps(np.all(np.broadcast_arrays(*given), axis=0))
    for h, s in np.argwhere(~allowed.any(axis=2))[:1]:
        when = f" at step {h}" if len(allowed) > 1 else ""
        raise ValueError(
            f"state {s} has no available action{when}. Every state needs one: give a terminal "
            "state or a wall an action that leads to itself and pays 0"
        )
    allowed.flags.writeable = False
    return allowed


def read_initial(initial: ArrayLike | None, states: int) -> np.ndarray:
    start = real_array("initial", np.arange(states) == 0 if initial is None else initial)
    start = as_vector(start, states)
    if start.shape != (states,):
        raise ValueError(
            f"initial must be a distribution over the {states} states, not of shape {start.shape}"
        )
    if start.min() < 0 or abs(start.sum() - 1) > ROW_TOLERANCE:
        raise ValueError(
            f"initial must be non-negative and sum to 1, but its least entry is {start.min():.6g} "
            f"and its sum {start.sum():.6g}"
        )
    return real_array("initial", start / start.sum())


def read_noise(reward_noise: Any, rewards: np.ndarray) -> Noise:
    """Return the kind of noise, if it suits the mean rewards [steps,S,A]."""
    noise = single(reward_noise)
    if not isinstance(noise, str):
        return real_number("reward_noise", noise, low=0)
    if noise.lower() != "bernoulli":
        raise ValueError(f"reward_noise must be a standard deviation or 'bernoulli', not {noise!r}")
    for h, s, a in np.argwhere(np.abs(rewards - 0.5) > 0.5 + ROW_TOLERANCE / 10)[:1]:
        raise ValueError(
            f"Bernoulli rewards need means in [0, 1], but the mean at step {h}, state {s}, action "
            f"{a} is {rewards[h, s, a]:.6g}. Rescale the rewards, or give reward_noise a number"
        )
    return "bernoulli"
