"""The instances that a batch of runs is played on, and how their parameters can be moved."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from lsvi_jax.models.parametric import Make, is_family, made_at, member, stand_in
from lsvi_jax.models.programs import ClosedOverTracerError
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.sweeps.request import Model, models_of
from lsvi_jax.tuning.estimator import Values


class Instance(NamedTuple):
    model: Model
    make: Make | None = None  # makes it again for other values of the parameters


def plain(parameters: Values) -> Values:
    """Return parameters as a user would type them."""
    return {k: np.asarray(x) if np.ndim(x) else float(x) for k, x in parameters.items()}


def instances_of(env: Any, parameters: Values, varied: Collection[str]) -> list[Instance]:
    """Return the models at concrete `parameters`. Runs will have their own values of `varied`."""
    if not callable(env):
        return [Instance(model) for model in models_of(env)]
    (made,) = made_at(env, [plain(parameters)])
    models = models_of(made)
    makers = _makers(functools.partial(env, **plain(parameters)), made)
    for model, make in zip(models, makers, strict=True):
        if isinstance(model, Simulator) and not model._parameters.keys() >= set(varied):
            _stand_in(make, {name: parameters[name] for name in varied})  # says why not
    return list(map(Instance, models, makers))


def traced_instances(env: Make, parameters: Values) -> list[Instance]:
    """Return simulators for parameters of which only the shapes are known."""
    return [Instance(model) for model in models_of(_stand_in(env, parameters))]


def as_env(instances: Sequence[Instance], parameters: Values, *, listed: bool) -> Any:
    """Return instances as `sweep` takes them: a function, if it is to be given `parameters`."""

    def env(**values: Any) -> Any:
        models = [make(**values) if make and values else model for model, make in instances]
        return models if listed else models[0]

    return env if parameters else env()


def _makers(env: Make, made: Any) -> Sequence[Make]:
    return (
        [functools.partial(member, env, i) for i in range(len(made))] if is_family(made) else [env]
    )


def _stand_in(make: Make, parameters: Values) -> Simulator | list[Simulator]:
    try:
        return stand_in(make, {name: np.ones(np.shape(x)) for name, x in parameters.items()})
    except ClosedOverTracerError:
        raise
    except Exception as error:  # the user's code can raise anything
        cause = str(error).strip().partition("\n")[0]
        raise TypeError(
            f"env cannot make a Simulator from traced values of {', '.join(parameters)} "
            f"({type(error).__name__}: {cause}). A simulator's parameters must go only into JAX "
            "operations and optimal_value, not into a size, an `if` or max_reward. A finite "
            "model's work in tune and under grad, but not under jit or vmap"
        ) from error
