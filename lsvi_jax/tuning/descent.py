"""An optax optimiser on the coordinates of what is tuned, kept within bounds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.tuning.estimator import Values
from lsvi_jax.tuning.space import Space


class Descent:
    """Works in float64, so that the caller's setting does not change the path."""

    def __init__(self, optimizer: Any, space: Space, iterations: int) -> None:
        import optax  # slow to import, and only tuning needs it

        if optimizer is None:
            schedule = optax.cosine_decay_schedule(0.6, iterations, alpha=0.05)
            optimizer = optax.adam(schedule, b1=0.5, b2=0.7)
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)  # pyright: ignore[reportArgumentType]
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(
                f"optimizer must be an optax optimiser such as optax.adam(0.3), not "
                f"{optimizer!r:.60}"
            )
        self.values, self._space = {name: axis.start for name, axis in space.items()}, space
        self._update = jax.jit(optax.with_extra_args_support(optimizer).update)
        with float64_scope():
            start = self._coordinates()
            try:
                self._state = optimizer.init(start)
                self._update.eval_shape(start, self._state, start, value=np.float64(0))
            except (TypeError, AttributeError) as error:
                raise TypeError(
                    "the optimizer must take a step from one point, its gradient and its value. "
                    "A line search needs more evaluations, which cost runs, and optax.lookahead "
                    f"a second point ({error})"
                ) from error

    def _coordinates(self) -> Values:
        return {k: jnp.asarray(self._space[k].coordinates(x)) for k, x in self.values.items()}

    def step(self, objective: float, slopes: Values) -> None:
        """Move `values`, given the objective there and the estimator's gradient of it."""
        gradient = {name: x * self._space[name].unit for name, x in slopes.items()}
        with float64_scope():
            updates, self._state = self._update(
                gradient, self._state, self._coordinates(), value=np.float64(objective)
            )
        moved = {}
        for name, value in self.values.items():
            update = np.asarray(updates[name])  # pyright: ignore[reportIndexIssue, reportArgumentType, reportCallIssue]
            if not np.isfinite(update).all():
                raise ValueError(
                    f"the optimizer's step in {name} is not finite, although the gradient is. "
                    "Check its learning rate and its other settings"
                )
            moved[name] = self._space[name].stepped(value, update)
        self.values = moved
