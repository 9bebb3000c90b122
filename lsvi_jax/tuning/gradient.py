"""`expected_regret`: the real algorithm's regret as a function that JAX can differentiate."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from lsvi_jax.backends.internals import eval_context
from lsvi_jax.blocks.protocol import ANY, Algorithm, map_reals
from lsvi_jax.checks import whole_number
from lsvi_jax.models.parametric import Make, require_callable_with
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.primitives.digest import ClosedOverTracerError, digested
from lsvi_jax.primitives.precision import as_numpy, float64_scope, in_float64, is_traced, narrowed
from lsvi_jax.progress import progress_bar
from lsvi_jax.runs.footprint import unchanging_code
from lsvi_jax.sweeps.driver import Resources
from lsvi_jax.sweeps.problems import Env, Problem, as_function, check_agent, members_of
from lsvi_jax.sweeps.request import require_accuracy
from lsvi_jax.sweeps.run import one_key
from lsvi_jax.tuning import estimator, space
from lsvi_jax.tuning.batches import Evaluator, Runs, traced_values
from lsvi_jax.tuning.estimator import Numbers, RegretEstimate, Spread, Values
from lsvi_jax.tuning.instances import as_typed, episodic_models, instances_of, untraceable
from lsvi_jax.tuning.space import DEFAULT_SMOOTHING, Smoothing

_Draws = tuple[Values, Array, Array]  # each pair's ε, and each run's instance and random stream
_Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # of the perturbed fields, by name


class _Inputs(NamedTuple):
    """What the caller's transformations may reach."""

    agent: Algorithm
    parameters: Values
    widths: Mapping[str, Array]
    key: PRNGKeyArray | None
    env: list[Problem] | None = None  # problems that are themselves traced

    @property
    def point(self) -> Values:
        return {**space.hyperparameters(self.agent), **self.parameters}


@dataclasses.dataclass(frozen=True, eq=False)
class _RegretJob:
    """What no transformation reaches."""

    env: Env
    episodes: int
    runs: int
    additive: Sequence[str]
    measure: str
    progress: bool
    resources: Resources
    fixed: Values = dataclasses.field(default_factory=dict)  # parameters, not smoothed or traced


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
    resources = Resources(max_memory, layout=layout)
    job = _RegretJob(env, episodes, runs, additive, measure, progress, resources)
    return _value(*_checked(job, agent, key, smoothing, parameters))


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
    resources = Resources(max_memory, layout=layout)
    job = _RegretJob(env, episodes, runs, additive, measure, progress, resources)
    return _estimate(*_checked(job, agent, key, smoothing, parameters))


def _checked(
    job: _RegretJob,
    agent: Algorithm,
    key: PRNGKeyArray,
    smoothing: Smoothing,
    parameters: Mapping[str, ArrayLike] | None,
) -> tuple[_RegretJob, _Inputs]:
    env, episodes = job.env, whole_number("episodes", job.episodes)
    runs = estimator.paired_runs("runs", job.runs)
    parameters = space.checked_parameters(parameters, env, agent)
    names = [*space.hyperparameters(agent), *parameters]
    additive = space.additive_names(job.additive, agent, names)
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
        env, traced = ((), env) if is_traced(env) else (env, None)
    # Building the agent anew checks values that arrived by tree arithmetic.
    given = agent.replace(), {k: jnp.asarray(x) if is_traced(x) else x for k, x in varied.items()}
    agent = map_reals(lambda x: jnp.asarray(x, float), given[0])
    varied, widths = jax.tree.map(lambda x: jnp.asarray(x, float), (given[1], widths))
    job = _RegretJob(env, episodes, runs, additive, job.measure, job.progress, job.resources, fixed)
    return job, _Inputs(agent, varied, widths, one_key(key), traced)


def _refuse_hidden_tracers(make: Make, parameters: Values) -> None:
    like = {
        k: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(float)) for k, x in parameters.items()
    }
    try:
        digested(lambda own: jax.tree.leaves(make(**own)), like)
    except ClosedOverTracerError:
        raise
    except Exception:  # under grad alone it will be given numbers
        return


def _admit(problems: list[Problem], agent: Algorithm, measure: str) -> None:
    simulators = (x for x in episodic_models(problems) if isinstance(x, Simulator))
    if measure == "regret" and any(model.optimal_value is None for model in simulators):
        raise ValueError(
            "regret needs the simulator's optimal_value. Any constant gives the same gradient, "
            'and measure="cumulative_reward" needs none'
        )
    check_agent(agent, problems)


def _draws(runs: int, instances: int, inputs: _Inputs) -> _Draws:
    """Each field's key follows from its name, so a new field shifts none. Needs float64 enabled."""
    shapes = tuple((name, inputs.point[name].shape) for name in inputs.widths)
    return _drawn(runs, instances, shapes, inputs.key)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _drawn(runs: int, instances: int, shapes: _Shapes, key: PRNGKeyArray) -> _Draws:
    # With nothing perturbed, a pair would be one run twice.
    copies = 2 if shapes else 1
    count = runs // copies
    order_key, stream_key, noise_key = jax.random.split(key, 3)
    keys = {name: jax.random.fold_in(noise_key, zlib.crc32(name.encode())) for name, _ in shapes}
    # A float64 normal cannot be compiled by a caller who has float64 off.
    noise = {name: jax.random.normal(keys[name], (count, *x), jnp.float32) for name, x in shapes}
    # Instances take turns in a random order, which is unbiased for any number of runs.
    order = jax.random.permutation(order_key, instances) if instances > 1 else jnp.zeros(1, int)
    streams = jax.random.bits(stream_key, (count, 2), jnp.uint32)
    return noise, jnp.repeat(jnp.resize(order, (count,)), copies), jnp.repeat(streams, copies, 0)


def _sample(
    job: _RegretJob, inputs: _Inputs, draws: _Draws, play: Callable[[Algorithm, Runs], Numbers]
) -> RegretEstimate:
    """Estimate in float64, on NumPy arrays or on tracers."""
    xp, (noise, instances, streams) = estimator.arrays_for(inputs, draws), draws
    inputs = map_reals(lambda x: x.astype(np.float64), inputs._replace(key=None, env=None))
    agent, point = inputs.agent, inputs.point
    ranges = {name: space.range_of(agent, name) for name in point}

    def spread(name: str) -> Spread:
        signed = space.may_be_negative(ranges[name]) and ranges[name] is not ANY
        additive = name in job.additive or (signed and (point[name] <= 0).any())
        return Spread(inputs.widths[name], additive, space.limits(ranges[name]))

    def rate(name: str) -> Array:
        """Return the derivative of a value in its coordinate."""
        value = point[name]
        added = spreads[name].additive & xp.isfinite(value)
        return xp.where(added, 1, xp.where(value > 0, value, np.nan))

    spreads = {name: spread(name) for name in inputs.widths}
    fields = dict(estimator.perturbed(point, spreads, noise))
    held = {k: xp.broadcast_to(x, (job.runs, *x.shape)) for k, x in inputs.parameters.items()}
    parameters = {name: fields.pop(name, x) for name, x in held.items()}
    losses = play(agent, Runs(fields, parameters, instances, streams))
    # Traced values escape the agent's checks, and nothing can be raised here.
    for name, value in point.items():
        losses = xp.where(ranges[name].holds(as_numpy(value)).all(), losses, np.nan)
    levels = losses.reshape(-1, 2 if spreads else 1).mean(axis=1)  # unperturbed runs are not paired
    gradient, errors = {}, {}
    for name, slopes in estimator.slopes_of(losses, spreads, noise).items():
        gradient[name], errors[name] = (x / rate(name) for x in estimator.mean_and_error(slopes))
    return RegretEstimate(*estimator.mean_and_error(levels), gradient, errors)


def _traced(job: _RegretJob, inputs: _Inputs) -> RegretEstimate:
    dtype, x64 = jnp.result_type(float), jax.enable_x64.value

    def sample(inputs: _Inputs) -> RegretEstimate:
        def make(**parameters: Numbers) -> Env:
            """The user's function runs under the user's float64 setting."""
            own = parameters if x64 else narrowed(parameters)
            try:
                with jax.enable_x64(x64):
                    return inputs.env or as_function(job.env)(**as_typed(job.fixed), **own)
            except Exception as error:  # the user's code can raise anything
                raise untraceable(parameters, error) from error

        play = functools.partial(traced_values, make, job.measure, job.episodes, job.resources)
        problems = members_of(make(**inputs.parameters))
        _admit(problems, inputs.agent, job.measure)
        found = _sample(job, inputs, _draws(job.runs, len(problems), inputs), play)
        return jax.tree.map(lambda x: x.astype(dtype), found)

    return in_float64(sample)(inputs)


def _driven(job: _RegretJob, inputs: _Inputs) -> RegretEstimate:
    host = jax.tree.map(np.asarray, inputs._replace(key=None, env=None))
    instances = instances_of(inputs.env or job.env, {**job.fixed, **host.parameters})
    _admit(problems := [x.problem for x in instances], host.agent, job.measure)
    require_accuracy(host.agent, {}, episodic_models(problems))
    with float64_scope():
        draws = jax.device_get(_draws(job.runs, len(instances), inputs))
    with progress_bar(job.progress, total=job.runs * job.episodes, unit="episodes") as bar:
        evaluator = Evaluator(instances, job.measure, job.episodes, job.resources)
        found = _sample(job, host, draws, functools.partial(evaluator.finals, bar=bar))
    return jax.tree.map(lambda x: jax.device_put(np.asarray(x, jnp.result_type(float))), found)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@unchanging_code()
def _estimate(job: _RegretJob, inputs: _Inputs) -> RegretEstimate:
    if is_traced(inputs):
        return _traced(job, inputs)
    with eval_context():
        return _driven(job, inputs)


@_estimate.defjvp
def _no_derivative(job: _RegretJob, primals: object, tangents: object) -> NoReturn:
    raise TypeError(
        "only the first derivative of expected_regret exists: not its second, and none of "
        "estimate_regret, whose result already holds the gradient"
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(job: _RegretJob, inputs: _Inputs) -> Array:
    return _estimate(job, inputs).value


@functools.partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(
    job: _RegretJob, primals: tuple[_Inputs], tangents: tuple[_Inputs]
) -> tuple[Array, Array]:
    given = {**vars(tangents[0].agent), **tangents[0].parameters}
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
