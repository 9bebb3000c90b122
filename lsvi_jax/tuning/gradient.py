"""`expected_regret`: the real algorithm's regret as a function that JAX can differentiate."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PRNGKeyArray

from lsvi_jax.agents.base import Agent
from lsvi_jax.agents.fields import traced_fields
from lsvi_jax.checks import whole_number
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.precision import in_float64, is_traced
from lsvi_jax.sweeps.request import Model, check_agent, models_of
from lsvi_jax.tuning import smoothing as smooth
from lsvi_jax.tuning.smoothing import DEFAULT_SMOOTHING, Smoothing
from lsvi_jax.tuning.traced_runs import Family, final_regrets


class RegretEstimate(NamedTuple):
    """Smoothed expected regret and its gradient, each with its standard error."""

    value: Float[Array, ""]
    value_error: Float[Array, ""]
    gradient: dict[str, Array]  # for each smoothed field
    gradient_error: dict[str, Array]


class _Inputs(NamedTuple):
    agent: Agent
    widths: dict[str, Array]
    family: Family
    key: PRNGKeyArray


def expected_regret(
    env: Model | Sequence[Model],
    agent: Agent,
    key: PRNGKeyArray,
    *,
    episodes: int,
    runs: int,
    smoothing: Smoothing = DEFAULT_SMOOTHING,
) -> Float[Array, ""]:
    """Estimate E[regret of a run with hyperparameters θ·exp(smoothing·ε)], for ε ~ N(0, I).

    The value and the derivative in the agent's fields are both unbiased for this smoothed
    quantity. A field that is None or infinite stays so, and the derivative of an infinite one is
    zero. A field that is zero or negative is not smoothed and has the derivative NaN. There is no
    second derivative and none in the model: asking for them raises.

    Args:
        env: a model, or a sequence of equally shaped ones to average over.
        agent: any agent; its traced fields may be tracers.
        key: decides the perturbations and the runs.
        episodes: the length of each run.
        runs: an even number. Each pair of runs has opposite ε and the same random numbers.
        smoothing: the standard deviation of each logarithm, or a mapping from fields to theirs.
            A field left out or given 0 is held fixed and cannot be differentiated.
    """
    return _value(*_checked(env, agent, key, episodes, runs, smoothing))


def estimate_regret(
    env: Model | Sequence[Model],
    agent: Agent,
    key: PRNGKeyArray,
    *,
    episodes: int,
    runs: int,
    smoothing: Smoothing = DEFAULT_SMOOTHING,
) -> RegretEstimate:
    """Return what `jax.value_and_grad` of `expected_regret` gives, with standard errors.

    It works under jit and vmap. The errors need at least four runs, and are NaN with two.
    """
    return _estimate(*_checked(env, agent, key, episodes, runs, smoothing))


def _checked(
    env: Any, agent: Any, key: Any, episodes: Any, runs: Any, smoothing: Any
) -> tuple[int, _Inputs]:
    episodes, runs = whole_number("episodes", episodes), smooth.paired_runs("runs", runs)
    for model in env if isinstance(env, Sequence) else [env]:
        if isinstance(model, Simulator):
            _check_simulator(model)
    models = models_of(env)
    check_agent(agent, models)
    widths = smooth.widths(smoothing, list(smooth.hyperparameters(agent)))
    # Building it anew checks values that arrived by tree arithmetic.
    agent, widths = jax.tree.map(lambda x: jnp.asarray(x, float), (agent.replace(), widths))
    return runs, _Inputs(agent, widths, Family.of(models, agent, episodes), _one_key(key))


def _one_key(key: Any) -> PRNGKeyArray:
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not isinstance(key, jax.Array) or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise TypeError(f"key must be a random key such as jax.random.key(0), not {key!r:.60}")
    if key.ndim:
        raise ValueError(f"key must be one key, not shape {key.shape}. Use vmap for several")
    return key


def _check_simulator(model: Simulator) -> None:
    """Trace the functions afresh: a cached compilation would hide what they close over."""

    def use() -> Any:
        key, index = jax.random.key(0, impl="threefry2x32"), jnp.int32(0)
        state = model.reset(key)
        return model.features(state, index), model.step(key, state, index, index)

    try:
        with jax.enable_x64(model._x64):
            constants = jax.make_jaxpr(use)().consts
    except Exception:
        model.check()  # explains the fault
        raise
    if is_traced(constants):
        raise TypeError(
            "the simulator's functions close over a value traced by jit, vmap or grad. There is "
            "no gradient with respect to the model: build it from concrete numbers"
        )
    if model.optimal_value is None:
        raise ValueError(
            "regret needs the simulator's optimal_value. Any constant gives the same gradient, "
            "and 0 makes the value minus the reward"
        )


def _standard_error(samples: Array) -> Array:
    return samples.std(axis=0, ddof=1) / len(samples) ** 0.5


def _sample(runs: int, inputs: _Inputs) -> RegretEstimate:
    dtype = jax.tree.leaves(inputs.agent)[0].dtype
    agent, widths = jax.tree.map(lambda x: x.astype(jnp.float64), (inputs.agent, inputs.widths))
    fields, values = traced_fields(agent), smooth.hyperparameters(agent)
    copies = 2 if widths else 1  # with nothing perturbed, a pair would be one run twice
    count = runs // copies
    order_key, stream_key, *field_keys = jax.random.split(inputs.key, 2 + len(fields))
    # A float64 normal cannot be compiled by a caller who has float64 off.
    noise = {
        name: jax.random.normal(key, (count, *values[name].shape), jnp.float32)
        for name, key in zip(fields, field_keys, strict=True)
        if name in widths
    }
    agents = jax.tree.map(lambda x: jnp.broadcast_to(x, (runs, *x.shape)), agent).replace(
        **{name: smooth.perturbed(agent, name, widths[name] * noise[name]) for name in noise}
    )
    # Instances take turns in a random order, which is unbiased for any number of runs.
    order = jnp.zeros(1, jnp.int32)
    if len(inputs.family.places) > 1:
        order = jax.random.permutation(order_key, len(inputs.family.places))
    instances = jnp.repeat(jnp.resize(order, (count,)), copies)
    streams = jnp.repeat(jax.random.bits(stream_key, (count, 2), jnp.uint32), copies, axis=0)
    regrets = final_regrets(inputs.family, instances, agents, streams)

    # Traced values escape the agent's checks, and nothing can be raised here.
    for name, value in values.items():
        regrets = jnp.where(fields[name].valid.holds(value).all(), regrets, jnp.nan)
    slopes = {name: smooth.slope_samples(regrets, noise[name], widths[name]) for name in noise}
    # From log θ to θ.
    slopes = {k: jnp.where(values[k] > 0, x / values[k], jnp.nan) for k, x in slopes.items()}
    levels = regrets.reshape(count, copies).mean(axis=1)
    estimate = RegretEstimate(
        levels.mean(),
        _standard_error(levels),
        {name: samples.mean(axis=0) for name, samples in slopes.items()},
        {name: _standard_error(samples) for name, samples in slopes.items()},
    )
    return jax.tree.map(lambda x: x.astype(dtype), estimate)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(runs: int, inputs: _Inputs) -> RegretEstimate:
    return in_float64(functools.partial(_sample, runs))(inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _estimate(runs: int, inputs: _Inputs) -> RegretEstimate:
    return _compiled(runs, inputs)


@_estimate.defjvp
def _no_derivative(runs: int, primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "only the first derivative of expected_regret exists: not its second, and none of "
        "estimate_regret, whose result already holds the gradient"
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(runs: int, inputs: _Inputs) -> Array:
    return _compiled(runs, inputs).value


def _value_jvp(runs: int, primals: tuple[_Inputs], tangents: tuple[_Inputs]) -> tuple[Array, Array]:
    moving = smooth.hyperparameters(tangents[0].agent)
    moving = {name: x for name, x in moving.items() if not isinstance(x, SymbolicZero)}
    for name in moving:
        if name not in primals[0].widths:
            raise ValueError(
                f"there is no derivative in {name} without smoothing it. Give it a positive "
                "smoothing, or differentiate only the other fields"
            )
    estimate = _estimate(runs, primals[0])
    changes = [jnp.sum(estimate.gradient[name] * x) for name, x in moving.items()]
    return estimate.value, sum(changes, jnp.zeros_like(estimate.value))


_value.defjvp(_value_jvp, symbolic_zeros=True)
