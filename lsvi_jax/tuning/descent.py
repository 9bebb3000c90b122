"""An optax optimiser on the logarithms of hyperparameters, kept within bounds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.tuning.space import Bounds

Values = dict[str, np.ndarray]


class Descent:
    """Works in float64, so that the caller's setting does not change the path."""

    def __init__(self, optimizer: Any, start: Values, bounds: Bounds, iterations: int) -> None:
        import optax  # slow to import, and only tuning needs it

        if optimizer is None:
            schedule = optax.cosine_decay_schedule(0.6, iterations, alpha=0.05)
            optimizer = optax.adam(schedule, b1=0.5, b2=0.7)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(
                f"optimizer must be an optax optimiser such as optax.adam(0.3), not "
                f"{optimizer!r:.60}"
            )
        self.values, self._bounds = start, bounds
        self._update = jax.jit(optax.with_extra_args_support(optimizer).update)
        with float64_scope():
            logs = self._logs()
            self._state = optimizer.init(logs)
            try:
                self._update.eval_shape(logs, self._state, logs, value=np.float64(0))
            except TypeError as error:
                raise TypeError(
                    "the optimizer must do with the gradient and the value, since every other "
                    f"evaluation costs runs. Turn off any line search ({error})"
                ) from error

    def _logs(self) -> dict[str, Any]:
        return {name: jnp.asarray(np.log(value)) for name, value in self.values.items()}

    def step(self, objective: float, gradient: Values) -> None:
        """Move `values`, given the objective there and its gradient in their logarithms."""
        with float64_scope():
            updates, self._state = self._update(
                gradient, self._state, self._logs(), value=np.float64(objective)
            )
        moved = {}
        for name, value in self.values.items():
            update = np.asarray(updates[name])  # pyright: ignore[reportIndexIssue, reportArgumentType, reportCallIssue]
            if not np.isfinite(update).all():
                raise ValueError(
                    f"the optimizer's step in {name} is not finite, although the gradient is. "
                    "Check its learning rate and its other settings"
                )
            with np.errstate(over="ignore"):
                moved[name] = np.clip(value * np.exp(update), *self._bounds[name])
        self.values = moved
