"""What a least-squares agent's plan holds for each step, in `plan.extra`."""

from typing import NamedTuple

from jaxtyping import Array


class Fit(NamedTuple):
    weights: Array  # as fitted, before any perturbation
    cap: Array
    bonus_scale: Array | None = None
    draws: Array | None = None  # a stack of perturbed weights, of which Q takes the best
