"""LMC-LSVI (Ishfaq et al., 2024): exploration by Langevin Monte Carlo."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.blocks.backward import backward_pass
from lsvi_jax.blocks.by_hand import callable_by_hand
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import FRACTION, POSITIVE, Algorithm, Default, Range, traced
from lsvi_jax.blocks.regression import Elementwise, Points, Regression
from lsvi_jax.primitives.pytrees import Scalar
from lsvi_jax.task import Task, Trajectory

_FLOOR = Range("a number or −infinity", lambda x: x < float("inf"))


class Chain(NamedTuple):
    data: Regression
    weights: Array  # where each step's chain stands
    worst: Array  # the least reward so far, or 0


@callable_by_hand
class LMCLSVI(Algorithm):
    """Each plan goes on from the last one's weights with J noisy gradient steps.

    A step is w ← w − 2η(Σw − b) + √(2η/β)·N(0, I). The result of J steps is Gaussian, and is drawn
    at once, so the cost does not grow with J. Q is φ·w, between `floor` and the steps left.

    Args:
        inverse_temperature: β, by default 50 over the square of the unit of reward. A long chain
            draws from about N(Σ⁻¹b, Σ⁻¹/2β).
        ridge: Σ starts at ridge·I.
        updates: J. A value between whole numbers interpolates.
        step_size: 2η times the largest eigenvalue of Σ.
        floor: the lower limit of Q. By default it is 0 until a negative reward is seen, and then
            the least reward times the steps left.
    """

    inverse_temperature: Scalar = traced(default=Default(50.0), valid=POSITIVE)
    ridge: Scalar = traced(default=Default(1e-3), valid=POSITIVE)
    updates: Scalar = traced(default=1e4, valid=POSITIVE, kw_only=True)
    step_size: Scalar = traced(default=0.5, valid=FRACTION, kw_only=True)
    floor: Scalar | None = traced(default=None, valid=_FLOOR, kw_only=True)

    def _units(self, task: Task) -> dict[str, Scalar]:
        return self._with_ridge(task, inverse_temperature=task.reward_unit**-2)

    def init(self, task: Task, *, episodes: int | None = None) -> Chain:
        data = Regression.empty(task, self.ridge, episodes=episodes, keep=["gram"], weighted=False)
        kind = jnp.float32 if task.tabular else jnp.float64
        return Chain(data, jnp.zeros((task.horizon, *data.weight_shape), kind), jnp.float32(0))

    def plan(self, task: Task, state: Chain, key: PRNGKeyArray) -> Plan:
        data = state.data

        def fit(h: Array, next_values: Array) -> Array:
            b, start = data.sums(h, next_values), state.weights[h]
            noise = data.noise(jax.random.fold_in(key, h))
            if task.tabular:  # Σ is diagonal already
                return self._walk(data.gram_product(h, jnp.ones_like(start)), b, start, noise)
            gram = jax.lax.map(functools.partial(data.gram_product, h), jnp.eye(task.dim))
            spectrum, basis = jnp.linalg.eigh(gram)
            spectrum = jnp.maximum(spectrum, self.ridge)
            return basis @ self._walk(spectrum, b @ basis, start @ basis, noise @ basis)

        def q(h: Array, weights: Array, phi: Points) -> Array:
            left = task.horizon - h
            floor = left * state.worst if self.floor is None else self.floor
            cap = left * task.reward_bound
            return jnp.clip(phi.predict(weights), jnp.float32(floor), jnp.float32(cap))

        return backward_pass(task, data, fit, Elementwise(q))

    def _walk(self, spectrum: Array, b: Array, start: Array, noise: Array) -> Array:
        """Return the end of J steps, in a basis where Σ is the diagonal `spectrum`."""
        fields = self.step_size, self.updates, self.inverse_temperature
        step_size, updates, beta = (jnp.asarray(x, start.dtype) for x in fields)
        pull = step_size * (spectrum / spectrum.max())  # 2ηΣ = I − A
        gone = -jnp.expm1(updates * jnp.log1p(-pull))  # I − A^J
        variance = gone * (2 - gone) / (beta * spectrum * (2 - pull))
        return start + gone * (b / spectrum - start) + jnp.sqrt(variance) * noise

    def update(self, task: Task, state: Chain, trajectory: Trajectory, plan: Plan) -> Chain:
        worst = jnp.minimum(state.worst, jnp.float32(trajectory.rewards.min()))
        weights = plan.extra.astype(state.weights.dtype)
        return Chain(state.data.add(task, trajectory), weights, worst)
