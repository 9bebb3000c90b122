"""The exact regret of one episode's policy, inside the compiled loop.

It is the expected sum of the gaps V* − Q* that the policy meets. That avoids subtracting two values
of size H: float32 keeps its relative accuracy however small the regret, and an optimal policy
scores exactly zero.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from lsvi_jax.kernels.backup import backward_pass
from lsvi_jax.kernels.compilation import barrier, vmap_axes
from lsvi_jax.kernels.indexing import gather, take
from lsvi_jax.kernels.policy import Policy
from lsvi_jax.kernels.products import combine, inner
from lsvi_jax.worlds.finite import FactoredDynamics, FiniteWorld


def _backward(world: FiniteWorld, policy: Policy, q: Array, values: Array) -> Array:
    def backup(later: Array, h: Array) -> tuple[Array, None]:
        loss = take(world.gaps, h) + world.dynamics.expect(world.task.features, h, later)
        return policy.average(take(q, h), take(values, h), loss), None

    loss, _ = backward_pass(backup, jnp.zeros_like(world.initial), len(q))
    return inner(world.initial, loss)


@jax.custom_batching.custom_vmap
def _forward(world: FiniteWorld, policy: Policy, q: Array, values: Array) -> Array:
    """Follow the distribution of states, which reads the features of the best actions only."""
    dynamics, features = world.dynamics, world.task.features
    assert isinstance(dynamics, FactoredDynamics)
    assert features is not None
    factors, states = dynamics.forward, jnp.arange(len(world.initial), dtype=jnp.int32)
    assert factors is not None
    rows = features.rows.reshape(-1, world.task.dim)

    def step(h: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        occupancy, loss = carry
        best = policy.best_bits(take(q, h), take(values, h))
        share = occupancy / lax.population_count(best).astype(occupancy.dtype)

        def one_action(carry: Any) -> Any:
            """Take one of each state's best actions. Without ties, once is enough."""
            left, mean_feature, loss = carry
            actions = barrier(31 - lax.clz(left | 1))
            weights = jnp.where(left != 0, share, 0)
            pairs = actions * len(states) + states
            mean_feature += combine(weights, gather(rows, pairs))
            gaps = gather(world.gaps.ravel(), h * len(rows) + pairs)
            return left & ~(1 << actions), mean_feature, loss + weights * gaps

        first = best, jnp.zeros_like(rows[0]), loss
        _, mean_feature, loss = lax.while_loop(lambda c: c[0].any(), one_action, first)
        return combine(mean_feature, factors, h), loss

    return lax.fori_loop(0, len(q), step, (world.initial, jnp.zeros_like(world.initial)))[1].sum()


@_forward.def_vmap
def _(size: int, batched: list[Any], *arguments: Any) -> tuple[Array, bool]:
    # Across runs all the actions are one matrix product, with no loop of unknown length.
    return jax.vmap(_backward, vmap_axes(batched))(*arguments), True


def episode_regret(world: FiniteWorld, policy: Policy, q: Any, values: Any) -> Float[Array, ""]:
    """Return V* − V^π for the policy of `q` [H,A,S], whose maxima are `values` [H,S]."""
    large = isinstance(world.dynamics, FactoredDynamics) and world.dynamics.forward is not None
    return (_forward if large and policy.epsilon is None else _backward)(world, policy, q, values)
