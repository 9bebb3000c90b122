"""The exact regret of one episode's policy.

It is the expected sum of the gaps V* − Q* that the policy meets. That avoids subtracting two values
of size H: float32 keeps its relative accuracy however small the regret, and an optimal policy
scores exactly zero.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from lsvi_jax.kernels.backup import backward
from lsvi_jax.kernels.policy import Policy
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.products import inner
from lsvi_jax.primitives.replaceable import replaceable
from lsvi_jax.worlds.finite import FiniteWorld


@replaceable
def episode_regret(world: FiniteWorld, policy: Policy) -> Float[Array, ""]:
    """Return V* − V^π."""

    def backup(later: Array, h: Array) -> tuple[Array, None]:
        loss = take(world.gaps, h) + world.dynamics.expect(world.task.features, h, later)
        return policy.average(h, loss), None

    loss, _ = backward(backup, jnp.zeros_like(world.initial), world.task.horizon)
    return inner(world.initial, loss)
