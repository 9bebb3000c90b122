"""Explain what is wrong with a user's algorithm, observer or interaction, by tracing it."""

import contextlib
import functools
import inspect
import re
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from lsvi_jax.blocks.history import on_per_action_data
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm, overrides
from lsvi_jax.models.loop import Actor
from lsvi_jax.primitives.pytrees import by_path
from lsvi_jax.runs import loop
from lsvi_jax.runs.interaction import FunctionObserver, Interaction, Run, as_arrays
from lsvi_jax.task import Task, View

_NEEDS_A_NUMBER = (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError)
Parts = OrderedDict[str, list[PyTree]]  # what each method gave, in the order of their calls


def _specified(owner: object, method: str) -> Callable[..., object]:
    return getattr(Algorithm if isinstance(owner, Algorithm) else Interaction, method)


def _signature(owner: object, method: str) -> str:
    """Spell out the protocol's method, such as "init(self, task, *, episodes)"."""
    found = inspect.getfullargspec(_specified(owner, method))
    names = *found.args, *["*"] * bool(found.kwonlyargs), *found.kwonlyargs
    return f"{method}({', '.join(names)})"


def require_methods(owner: Algorithm | Interaction, methods: tuple[str, ...]) -> None:
    name = type(owner).__name__
    for method in methods:
        if getattr(type(owner), method) is _specified(owner, method):
            raise TypeError(f"{name} has no method `{method}`. Add def {_signature(owner, method)}")
    try:
        hash(jax.tree.flatten(owner)[1].node_data()[1])  # pyright: ignore[reportOptionalSubscript]
    except TypeError as error:
        raise TypeError(
            f"the static fields of {name} must be hashable, such as tuples and not lists ({error})"
        ) from None


@contextlib.contextmanager
def _inside(owner: object, method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code can raise anything
        cause, hint = str(error).strip().partition("\n")[0].rstrip("."), ""
        if isinstance(error, _NEEDS_A_NUMBER) or re.search("concrete values|integer scalar", cause):
            hint = (
                ". Fields, states and steps are JAX arrays: use jnp.where or lax.cond in the place "
                "of `if`, and declare a field that sets a size or a count with lj.static(default=…)"
            )
        elif isinstance(error, jax.errors.TracerArrayConversionError):
            hint = ". Use jax.numpy in the place of NumPy"
        elif (
            isinstance(error, TypeError)
            and f"{getattr(owner, method).__name__}()" in cause
            and isinstance(owner, Algorithm | Interaction)
        ):
            hint = f". Its signature must be {_signature(owner, method)}"
        kind = ValueError if isinstance(error, ValueError) else TypeError
        where = f"{type(owner).__name__}.{method}"
        raise kind(
            f"{where} raised {type(error).__name__}{_line(owner, method, error)}: {cause}{hint}"
        ) from error


def _line(owner: object, method: str, error: Exception) -> str:
    """Name the last line that was reached in the method's own file."""
    path = getattr(getattr(getattr(owner, method), "__code__", None), "co_filename", None)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == path]
    return f" at line {lines[-1]} of {path}" if lines else ""


def _require_arrays(tree: PyTree, what: str) -> None:
    for path, leaf in by_path(tree).items():
        if not isinstance(leaf, int | float) and not hasattr(leaf, "dtype"):
            where = f" at {path}" if path else ""
            raise TypeError(f"{what} must be a pytree of arrays, but holds {leaf!r:.60}{where}")


def _require_named(records: object, what: str, example: str) -> None:
    if not isinstance(records, Mapping) or not all(
        isinstance(name, str) and name.isidentifier() and jax.tree_util.all_leaves([x])
        for name, x in records.items()
    ):
        raise TypeError(f'{what} must return named arrays, such as {{"{example}": x}}')
    _require_arrays(dict(records), f"what {what} returns")


def _require_same(old: PyTree, new: PyTree, who: str, method: str = "update") -> None:
    _require_arrays(new, f"the state from {who}.{method}")
    if jax.tree.structure(old) != jax.tree.structure(new):
        before, after = (
            "None" if x is None else f"a {type(x).__name__} of {list(by_path(x))}"
            for x in (old, new)
        )
        raise TypeError(
            f"{who}.{method} must return a state of the same structure as init's, but init returns "
            f"{before:.200} and {method} {after:.200}"
        )
    arrays = map(jnp.asarray, jax.tree.leaves(new))
    for (path, x), y in zip(by_path(old).items(), arrays, strict=True):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise TypeError(
                f"{who}.{method} changes the state{' at ' * bool(path)}{path} from "
                f"{x.dtype}{list(x.shape)} to {y.dtype}{list(y.shape)}. Its shape and dtype must "
                "stay as init made them"
            )


def _require_plan(plan: object, task: Task, who: str) -> None:
    if not isinstance(plan, Plan) or not plan.actions:
        raise TypeError(
            f"{who}.plan must return a Plan, such as lj.Plan.from_q(q), not a {type(plan).__name__}"
        )
    _require_arrays(plan.extra, f"the `extra` of {who}.plan")
    if plan.epsilon is not None and jnp.ndim(plan.epsilon):
        raise ValueError(f"the epsilon of {who}.plan must be one number")
    if (table := plan._table) is None:
        mask = jnp.ones(task.actions, bool) if task.masked else None
        seen = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), task.observation)
        view = View(jnp.zeros((task.actions, task.dim), jnp.float32), mask, seen)
        assert plan.function is not None
        if (shape := plan.function(jnp.int32(0), view).shape) != (task.actions,):
            raise ValueError(f"the Q of {who}.plan must have shape ({task.actions},), not {shape}")
    elif task.states is None:
        raise ValueError(
            f"{who}.plan returns a table, but a simulator's states cannot be listed. Use "
            "backward_pass or Plan.from_function"
        )
    elif (shape := table.mT.shape) != (wanted := (task.horizon, task.states, task.actions)):
        raise ValueError(f"the table of {who}.plan must have shape [H,S,A] = {wanted}, not {shape}")


def rehearse(run: Run, length: int, first: jax.Array) -> Parts:
    """Go through one round, a method at a time. Call it while tracing."""
    if loop.is_episodic(run.env):
        parts = _rehearse_agent(run._replace(observer=None), length, first)
        parts |= {} if run.observer is None else _rehearse_observer(run, length, first)
    else:
        parts = _rehearse_interaction(run, length)
    return OrderedDict((name, jax.tree.leaves(x)) for name, x in parts.items())


def alters_features(run: Run, length: int, first: jax.Array) -> bool:
    """Say whether an agent may give a regression other per-action features than it was shown."""
    model, learnt = run.env.env, []
    key = loop.episode_key(run, first, planning=True)
    state = as_arrays(run.agent.init(model.task, episodes=length))
    plan = run.agent.plan(model.task, state, key).settled(model.task)
    shown, token = model.play(plan.act, key)[0], on_per_action_data.set(learnt.append)
    try:
        run.agent.update(model.task, state, shown, plan)
    finally:
        on_per_action_data.reset(token)
    return any(
        x.states is not shown.states or x.next_states is not shown.next_states for x in learnt
    )


def _rehearse_agent(run: Run, length: int, first: jax.Array) -> dict[str, PyTree]:
    agent, model, who = run.agent, run.env.env, type(run.agent).__name__
    task, key = model.task, loop.episode_key(run, first, planning=True)

    def played(act: Actor) -> PyTree:
        return model.during(first, lambda one: one.play(act, key))[0]

    parts = {"the model": played(lambda h, seen, u: first)}
    with _inside(agent, "init"):
        state = agent.init(task, episodes=length)
    _require_arrays(state, f"the state from {who}.init")
    state = parts[f"{who}.init"] = as_arrays(state)
    with _inside(agent, "plan"):
        plan = agent.plan(task, state, key)
    _require_plan(plan, task, who)
    plan = plan.settled(task)
    trajectory = played(plan.act)
    parts[f"{who}.plan"] = trajectory, plan.extra
    with _inside(agent, "plan_is_due"):
        due = parts[f"{who}.plan_is_due"] = jnp.asarray(agent.plan_is_due(task, state, plan))
    if (due.shape, due.dtype) != ((), bool):
        raise TypeError(f"{who}.plan_is_due must return one bool, not {due.dtype}{list(due.shape)}")
    with _inside(agent, "update"):
        learnt = parts[f"{who}.update"] = agent.update(task, state, trajectory, plan)
    _require_same(state, learnt, who)
    if overrides(agent, "act"):
        with _inside(agent, "act"):
            _, episode = loop.play(run, loop.start(run, length), first)
        parts[f"{who}.act"] = episode.trajectory
    return parts


def _rehearse_observer(run: Run, length: int, first: jax.Array) -> dict[str, PyTree]:
    observer, alone = run.observer, run._replace(observer=None)
    assert observer is not None
    _, played = loop.play(alone, loop.start(alone, length), first)
    with _inside(observer, "init"):
        memory = as_arrays(observer.init(played.task, run.agent, played.state))
    with _inside(observer, "update"):
        later = observer.update(memory, played)
    _require_same(memory, later, type(observer).__name__)
    with _inside(observer, "record"):
        records = observer.record(later, played)
    _require_named(records, "an observer", "width")
    who = "the observer" if isinstance(observer, FunctionObserver) else type(observer).__name__
    return {who: (later, dict(records))}


def _rehearse_interaction(run: Run, length: int) -> dict[str, PyTree]:
    env, who = run.env, type(run.env).__name__
    agent, ignored = _watched(run.agent)
    with _inside(env, "init"):
        state = env.init(agent, run.key, episodes=length)
    _require_arrays(state, f"the state from {who}.init")
    state = as_arrays(state)
    with _inside(env, "step"):
        result = env.step(agent, state, run.key)
    if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], Mapping):
        raise TypeError(
            f'{who}.step must return the next state and named amounts, such as (state, {{"regret": '
            "x})"
        )
    _require_same(state, result[0], who, "step")
    _require_named(result[1], f"{who}.step", "regret")
    with _inside(env, "report"):
        levels = env.report(agent, as_arrays(result[0]))
    _require_named(levels, f"{who}.report", "error")
    if not result[1] and not levels:
        raise ValueError(f"{who} measures nothing. Let step or report return a named number")
    name = type(run.agent).__name__
    if "plan_is_due" in ignored:
        raise ValueError(
            f"{name} replans on a schedule, which {who}.step would ignore. Keep the plan in the "
            "state and ask agent.plan_is_due(task, state, plan), or take the schedule off the agent"
        )
    if "act" in ignored:
        raise ValueError(
            f"{name} has its own `act`, which {who}.step would ignore. Call it there, or let the "
            "agent's plan say how it acts"
        )
    found = {"init": state, "step": (result[0], dict(result[1])), "report": dict(levels)}
    return {f"{who}.{method}, or the agent's part in it,": x for method, x in found.items()}


def _watched(agent: Algorithm) -> tuple[Algorithm, set[str]]:
    """Return a stand-in for the agent, and its optional methods that have not been called."""
    ignored = {*["plan_is_due"] * agent.keeps_plans, *["act"] * overrides(agent, "act")}
    if not ignored:
        return agent, ignored

    def noting(name: str) -> Callable[..., PyTree]:
        @functools.wraps(method := getattr(type(agent), name))
        def call(*arguments: PyTree, **options: PyTree) -> PyTree:
            ignored.discard(name)
            return method(*arguments, **options)

        return call

    # A subclass, since the interaction may copy the agent or pass it through JAX.
    subclass = type(type(agent).__name__, (type(agent),), {x: noting(x) for x in ignored})
    stand_in = object.__new__(subclass)
    vars(stand_in).update(vars(agent))
    return stand_in, ignored
