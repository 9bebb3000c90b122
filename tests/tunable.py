"""An algorithm and a problem whose regret is known in closed form, for the tests of tuning."""

import jax
import jax.numpy as jnp
import numpy as np

import lsvi_jax as lj

# One state and three steps. The second action pays 1.
CHOICE = lj.from_tables(np.ones((1, 2, 1)), np.array([[0.0, 1.0]]), horizon=3)
TARGET = np.array([[-2.0, 1.0], [0.5, -1.0], [1.0, 2.0]])


class Aim(lj.Algorithm):
    """Misses more often the further `point` is from TARGET, and the smaller its `odds` are."""

    point: np.ndarray = ((0.0, 0.0),) * 3
    odds: np.ndarray = (1.0, 1.0, 1.0)

    def init(self, task, *, episodes):
        return jnp.zeros(())

    def plan(self, task, state, key):
        miss = miss_chances(self.point, self.odds, jnp)
        return lj.Plan.from_probabilities(jnp.stack([miss, 1 - miss], axis=-1)[:, None])

    def update(self, task, state, trajectory, plan):
        return state


class Idle(Aim):
    """Acts at random in any problem, and compiles quickly."""

    def plan(self, task, state, key):
        return lj.Plan.from_function(task, lambda h, view: jnp.zeros(task.actions))


def miss_chances(point, odds, xp=np):
    distance = ((point - TARGET) ** 2).sum(axis=-1)
    return (0.1 + distance / (10 + distance)) / (1.1 + odds)


def walk(width=0.5, toll=0.0, steps=3):
    """Every step costs toll², and V* is given as `toll`."""

    def step(key, x, a, h):
        moved = jnp.clip(x + 0.4 * (a - 0.5) + 0.1 * jax.random.normal(key, (1,)), 0, 1)
        return moved, jnp.where(toll == 0, moved[0], -(toll**2)), False

    features = lj.features.radial_basis([0], [1], 2, centres=3, width=width)
    start = lambda key: jnp.full(1, 0.5, jnp.float32)  # noqa: E731
    return lj.Simulator(start, step, features, horizon=steps, optimal_value=toll + 3 * (toll == 0))
