"""Classic control, as simulators that need no other package."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from lsvi_jax.checks import whole_number
from lsvi_jax.features import radial_basis
from lsvi_jax.models.conformance import require_actions
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.source import named_by_call

LEFT, RIGHT, GOAL, MAX_SPEED = -1.2, 0.6, 0.5, 0.07
FORCE, GRAVITY = 0.001, 0.0025


def _drive(state: Float[Array, " 2"], action: Array) -> tuple[Float[Array, " 2"], Array]:
    """Return the next (position, velocity), and whether it is at the goal."""
    position, velocity = state
    velocity += FORCE * jnp.asarray(action - 1, state.dtype) - GRAVITY * jnp.cos(3 * position)
    velocity = jnp.clip(velocity, -MAX_SPEED, MAX_SPEED)
    position = jnp.clip(position + velocity, LEFT, RIGHT)
    velocity = jnp.where((position == LEFT) & (velocity < 0), 0, velocity)
    return jnp.stack([position, velocity]), (position >= GOAL) & (velocity >= 0)


@named_by_call
def mountain_car(
    horizon: int = 20, repeat: int = 10, *, features: Callable[[Array, Array], Any] | None = None
) -> Simulator:
    """Gymnasium's MountainCar-v0: swing a weak car out of a valley, at a cost of 1 a step.

    The state is (position, velocity), and the actions push left, not at all, and right. V* is not
    known, so results hold rewards and no regret.

    Args:
        horizon: the most decisions in an episode.
        repeat: Gymnasium's steps for which each action is held; their rewards add up. The
            defaults make its limit of 200 steps, and so does `mountain_car(200, 1)`.
        features: `features(state, h) -> [3,d]`; by default Gaussian bumps on a 5×5 grid.
    """
    repeat = whole_number("repeat", repeat, high=10**4)
    if features is None:
        features = radial_basis([LEFT, -MAX_SPEED], [RIGHT, MAX_SPEED], 3, centres=5)
    require_actions(features, jax.ShapeDtypeStruct((2,), jnp.float32), 3)

    def reset(key: PRNGKeyArray) -> Array:
        return (
            jnp.zeros(2, jnp.float32)
            .at[0]
            .set(jax.random.uniform(key, (), jnp.float32, -0.6, -0.4))
        )

    def step(key: PRNGKeyArray, state: Array, action: Array, h: Array) -> Any:
        def once(_: Array, carry: Any) -> Any:
            state, reward, over = carry
            moved, arrived = _drive(state, action)
            return (
                jnp.where(over, state, moved),
                jnp.where(over, reward, reward - 1),
                over | arrived,
            )

        return lax.fori_loop(0, repeat, once, (state, jnp.float32(0), jnp.asarray(False)))

    car = Simulator(reset, step, features, horizon=horizon, observe=lambda state, h: state)
    vars(car)["_normalised"] = True  # the unit is the cost of one of Gymnasium's steps
    return car
