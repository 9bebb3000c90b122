"""`expected_regret`: the real algorithm's regret as a function that JAX can differentiate."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from lsvi_jax.agents.lsvi import Agent
from lsvi_jax.backends.internals import eval_context
from lsvi_jax.blocks.protocol import ANY, Algorithm, map_reals, traced_fields
from lsvi_jax.checks import whole_number
from lsvi_jax.models.parametric import require_callable_with
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.digest import ClosedOverTracerError, digested
from lsvi_jax.primitives.precision import float64_scope, in_float64, is_traced, narrowed
from lsvi_jax.progress import progress_bar
from lsvi_jax.runs.footprint import unchanging_code
from lsvi_jax.sweeps.driver import Resources
from lsvi_jax.sweeps.problems import Env, as_function, check_agent, members_of
from lsvi_jax.sweeps.request import require_accuracy
from lsvi_jax.sweeps.run import one_key
from lsvi_jax.tuning import space
from lsvi_jax.tuning.batches import Runs, final_values, traced_values
from lsvi_jax.tuning.estimator import (
    RegretEstimate,
    Spread,
    Values,
    arrays_for,
    estimate,
    paired_runs,
)
from lsvi_jax.tuning.instances import as_typed, episodic_models, instances_of, untraceable
from lsvi_jax.tuning.space import DEFAULT_SMOOTHING, Smoothing


class _Inputs(NamedTuple):
    """What the caller's transformations may reach."""

    agent: Algorithm
    parameters: Values
    widths: Values
    key: Any
    env: Any = None  # problems that are themselves traced

    @property
    def point(self) -> Values:
        return space.hyperparameters(self.agent) | self.parameters


class _Pairs(NamedTuple):
    runs: int
    additive: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class _Job:
    env: Any
    fixed: Values  # the parameters that are neither smoothed nor traced
    measure: str
    episodes: int
    pairs: _Pairs
    progress: bool
    resources: Resources


def expected_regret(
    env: Env,
    agent: Algorithm,
    key: PRNGKeyArray,
    *,
    episodes: int,
    runs: int,
    smoothing: Smoothing = DEFAULT_SMOOTHING,
    parameters: Mapping[str, ArrayLike] | None = None,
    additive: Sequence[str] = (),
    progress: bool = False,
    max_memory: int | None = None,
    layout: str | None = None,
    measure: str = "regret",
) -> Float[Array, ""]:
    """Estimate E[regret of a run with hyperparameters θ·exp(smoothing·ε)], for ε ~ N(0, I).

    The value and the derivatives in the agent's fields and in `parameters` are unbiased for this
    smoothed quantity. A field that is None or infinite stays so, and the derivative of an infinite
    one is zero. A built-in agent's field that is zero or negative is not smoothed and has the
    derivative NaN, unless it is `additive`. Fields of whole numbers, booleans or several arrays
    are held fixed, with the derivative zero. There is no second derivative: asking for it raises.

    Args:
        env: a model or an `Interaction`, a family of them to average over, or a function that
            makes either from `parameters`.
        agent: any algorithm; its traced fields may be tracers.
        key: decides the perturbations and the runs.
        episodes: the length of each run.
        runs: an even number. Each pair of runs has opposite ε and the same random numbers.
        smoothing: the standard deviation of each logarithm, or a mapping from names to theirs.
            A name left out or given 0 is held fixed and cannot be differentiated.
        parameters: the arguments of `env`, or fields of an interaction. They may be tracers.
        additive: the names that get θ + smoothing·ε instead. So does a parameter, or a plain field
            of your own class, while any of its entries is zero or negative.
        progress: whether to show a progress bar. There is none under jit or vmap.
        max_memory, layout: as in `sweep`.
        measure: the variable whose expectation is estimated, in the place of regret.
    """
    options = (
        smoothing,
        parameters,
        additive,
        progress,
        Resources(max_memory, layout=layout),
        measure,
    )
    return _value(*_checked(env, agent, key, episodes, runs, *options))


def estimate_regret(
    env: Env,
    agent: Algorithm,
    key: PRNGKeyArray,
    *,
    episodes: int,
    runs: int,
    smoothing: Smoothing = DEFAULT_SMOOTHING,
    parameters: Mapping[str, ArrayLike] | None = None,
    additive: Sequence[str] = (),
    progress: bool = False,
    max_memory: int | None = None,
    layout: str | None = None,
    measure: str = "regret",
) -> RegretEstimate:
    """Return what `jax.value_and_grad` of `expected_regret` gives, with standard errors.

    It works under jit and vmap.

    Args:
        env, agent, key, episodes, smoothing, parameters, additive: as in `expected_regret`.
        runs: an even number. The errors need at least four, and are NaN with two.
        progress, max_memory, layout, measure: as in `expected_regret`.
    """
    options = (
        smoothing,
        parameters,
        additive,
        progress,
        Resources(max_memory, layout=layout),
        measure,
    )
    return _estimate(*_checked(env, agent, key, episodes, runs, *options))


def _checked(
    env: Any,
    agent: Any,
    key: Any,
    episodes: Any,
    runs: Any,
    smoothing: Any,
    parameters: Any,
    additive: Any,
    progress: bool,
    resources: Resources,
    measure: str,
) -> tuple[_Job, _Inputs]:
    episodes, runs = whole_number("episodes", episodes), paired_runs("runs", runs)
    parameters = space.checked_parameters(parameters, env, agent)
    names = [*space.hyperparameters(agent), *parameters]
    additive = space.additive_names(additive, agent, names)
    widths = space.widths(smoothing, names, additive)
    if callable(env):
        require_callable_with(env, parameters, "Give its parameters' values in parameters=")
    varied = {k: x for k, x in parameters.items() if k in widths or is_traced(x)}
    fixed = {k: x for k, x in parameters.items() if k not in varied}
    traced = None
    if varied and (is_traced(varied) or is_traced(as_function(env)(**as_typed(parameters)))):
        _refuse_hidden_tracers(functools.partial(as_function(env), **as_typed(fixed)), varied)
    elif not varied:
        env, fixed = members_of(as_function(env)(**as_typed(fixed))), {}
        env, traced = (None, env) if is_traced(env) else (env, None)
    # Building the agent anew checks values that arrived by tree arithmetic.
    given = agent.replace(), {k: jnp.asarray(x) if is_traced(x) else x for k, x in varied.items()}
    agent = map_reals(lambda x: jnp.asarray(x, float), given[0])
    varied, widths = jax.tree.map(lambda x: jnp.asarray(x, float), (given[1], widths))
    job = _Job(env, fixed, measure, episodes, _Pairs(runs, tuple(additive)), progress, resources)
    return job, _Inputs(agent, varied, widths, one_key(key), traced)


def _refuse_hidden_tracers(make: Callable[..., Any], parameters: Values) -> None:
    like = {
        k: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(float)) for k, x in parameters.items()
    }
    try:
        digested(lambda own: jax.tree.leaves(make(**own)), like)
    except ClosedOverTracerError:
        raise
    except Exception:  # under grad alone it will be given numbers
        return


def _admit(problems: list[Any], agent: Algorithm, measure: str) -> None:
    simulators = (x for x in episodic_models(problems) if isinstance(x, Simulator))
    if measure == "regret" and any(model.optimal_value is None for model in simulators):
        raise ValueError(
            "regret needs the simulator's optimal_value. Any constant gives the same gradient, "
            'and measure="cumulative_reward" needs none'
        )
    check_agent(agent, problems)


def _draws(runs: int, instances: int, inputs: _Inputs) -> tuple[Values, Array, Array]:
    """Return each pair's ε, and each run's instance and random stream. Needs float64 enabled."""
    names, point = [*traced_fields(inputs.agent), *inputs.parameters], inputs.point
    if isinstance(inputs.agent, Agent):  # a later option must not shift the other fields' keys
        names.sort(key=lambda name: name == "discount")
    shapes = tuple((name, point[name].shape if name in inputs.widths else None) for name in names)
    return _drawn(runs, instances, shapes, inputs.key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _drawn(runs: int, instances: int, shapes: Any, key: Any) -> tuple[Values, Array, Array]:
    # With nothing perturbed, a pair would be one run twice.
    copies = 1 if all(shape is None for _, shape in shapes) else 2
    count = runs // copies
    order_key, stream_key, *keys = jax.random.split(key, 2 + len(shapes))
    # A float64 normal cannot be compiled by a caller who has float64 off.
    noise = {
        name: jax.random.normal(key, (count, *shape), jnp.float32)
        for (name, shape), key in zip(shapes, keys, strict=True)
        if shape is not None
    }
    # Instances take turns in a random order, which is unbiased for any number of runs.
    order = jax.random.permutation(order_key, instances) if instances > 1 else jnp.zeros(1, int)
    streams = jax.random.bits(stream_key, (count, 2), jnp.uint32)
    return noise, jnp.repeat(jnp.resize(order, (count,)), copies), jnp.repeat(streams, copies, 0)


def _sample(
    pairs: _Pairs, inputs: _Inputs, draws: Any, play: Callable[[Algorithm, Runs], Any]
) -> RegretEstimate:
    """Estimate in float64, on NumPy arrays or on tracers."""
    xp, (noise, instances, streams) = arrays_for(inputs, draws), draws
    inputs = map_reals(lambda x: x.astype(np.float64), inputs._replace(key=None, env=None))
    agent, point = inputs.agent, inputs.point
    ranges = {name: space.range_of(agent, name) for name in point}

    def spread(name: str) -> Spread:
        signed = space.may_be_negative(ranges[name]) and ranges[name] is not ANY
        additive = name in pairs.additive or (signed and (point[name] <= 0).any())
        return Spread(inputs.widths[name], additive, space.limits(ranges[name]))

    def losses_at(values: Values) -> Any:
        held = {k: xp.broadcast_to(x, (pairs.runs, *x.shape)) for k, x in inputs.parameters.items()}
        fields = {name: x for name, x in values.items() if name not in held}
        own = {name: values.get(name, x) for name, x in held.items()}
        losses = play(agent, Runs(fields, own, instances, streams))
        # Traced values escape the agent's checks, and nothing can be raised here.
        for name, value in point.items():
            losses = xp.where(ranges[name].holds(value).all(), losses, np.nan)
        return losses

    def per_unit(slopes: Values) -> Values:
        """Go from the coordinates to the values themselves."""
        rates = {k: xp.where(point[k] > 0, point[k], np.nan) for k in slopes}
        rates = {
            k: xp.where(spreads[k].additive & xp.isfinite(point[k]), 1, rates[k]) for k in rates
        }
        return {name: x / rates[name] for name, x in slopes.items()}

    spreads = {name: spread(name) for name in inputs.widths}
    found = estimate(point, spreads, noise, losses_at)
    return RegretEstimate(*found[:2], per_unit(found.gradient), per_unit(found.gradient_error))


def _traced(job: _Job, inputs: _Inputs) -> RegretEstimate:
    dtype, x64 = jnp.result_type(float), jax.enable_x64.value

    def sample(inputs: _Inputs) -> RegretEstimate:
        def make(**parameters: Any) -> Any:
            """The user's function runs under the user's float64 setting."""
            own = parameters if x64 else narrowed(parameters)
            try:
                with jax.enable_x64(x64):
                    return inputs.env or as_function(job.env)(**as_typed(job.fixed), **own)
            except Exception as error:  # the user's code can raise anything
                raise untraceable(parameters, error) from error

        def play(agent: Algorithm, runs: Runs) -> Array:
            return traced_values(make, agent, runs, job.measure, job.episodes, job.resources)

        problems = members_of(make(**inputs.parameters))
        _admit(problems, inputs.agent, job.measure)
        found = _sample(job.pairs, inputs, _draws(job.pairs.runs, len(problems), inputs), play)
        return jax.tree.map(lambda x: x.astype(dtype), found)

    return in_float64(sample)(inputs)


def _driven(job: _Job, inputs: _Inputs) -> RegretEstimate:
    host = jax.tree.map(np.asarray, inputs._replace(key=None, env=None))
    instances = instances_of(inputs.env or job.env, job.fixed | host.parameters)
    _admit(problems := [x.problem for x in instances], host.agent, job.measure)
    require_accuracy(host.agent, {}, episodic_models(problems))
    with float64_scope():
        draws = jax.device_get(_draws(job.pairs.runs, len(instances), inputs))
    with progress_bar(job.progress, total=job.pairs.runs * job.episodes, unit="episodes") as bar:

        def play(agent: Algorithm, runs: Runs) -> np.ndarray:
            return final_values(
                instances, agent, runs, job.measure, job.episodes, job.resources, bar
            )

        found = _sample(job.pairs, host, draws, play)
    return jax.tree.map(lambda x: jax.device_put(np.asarray(x, jnp.result_type(float))), found)


@unchanging_code()
def _evaluated(job: _Job, inputs: _Inputs) -> RegretEstimate:
    if is_traced(inputs):
        return _traced(job, inputs)
    with eval_context():
        return _driven(job, inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _estimate(job: _Job, inputs: _Inputs) -> RegretEstimate:
    return _evaluated(job, inputs)


@_estimate.defjvp
def _no_derivative(job: _Job, primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "only the first derivative of expected_regret exists: not its second, and none of "
        "estimate_regret, whose result already holds the gradient"
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(job: _Job, inputs: _Inputs) -> Array:
    return _evaluated(job, inputs).value


def _value_jvp(job: _Job, primals: tuple[_Inputs], tangents: tuple[_Inputs]) -> tuple[Array, Array]:
    given = vars(tangents[0].agent) | tangents[0].parameters
    moving = {k: given[k] for k in primals[0].point if not isinstance(given[k], SymbolicZero)}
    if not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents[0].env)):
        raise TypeError(
            "there is no gradient with respect to a value that env holds or closes over. Make env "
            "a function of it, and give it to expected_regret in parameters="
        )
    for name in moving:
        if name not in primals[0].widths:
            raise ValueError(
                f"there is no derivative in {name} without smoothing it. Give it a positive "
                "smoothing, or differentiate only the other fields"
            )
    found = _estimate(job, primals[0])
    changes = [jnp.sum(found.gradient[name] * x) for name, x in moving.items()]
    return found.value, sum(changes, jnp.zeros_like(found.value))


_value.defjvp(_value_jvp, symbolic_zeros=True)
