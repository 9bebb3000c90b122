"""Explain what is wrong with an algorithm or an observer, by tracing it. Nothing is compiled."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from lsvi_jax import rollout
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm, overrides
from lsvi_jax.observers import Observer
from lsvi_jax.primitives.pytrees import by_path
from lsvi_jax.task import Task, View

_SIGNATURES = {
    "init": "init(self, task, *, episodes)",
    "plan": "plan(self, task, state, key)",
    "update": "update(self, task, state, trajectory, plan)",
}
_NEEDS_A_NUMBER = (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError)


def require_methods(agent: Algorithm) -> None:
    name = type(agent).__name__
    for method, signature in _SIGNATURES.items():
        if not overrides(agent, method):
            raise TypeError(f"{name} has no method `{method}`. Add def {signature}")
    try:
        hash(jax.tree.flatten(agent)[1].node_data()[1])  # pyright: ignore[reportOptionalSubscript]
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
            and method in _SIGNATURES
        ):
            hint = f". Its signature must be {_SIGNATURES[method]}"
        kind = ValueError if isinstance(error, ValueError) else TypeError
        where = f"{type(owner).__name__}.{method}"
        raise kind(
            f"{where} raised {type(error).__name__}{_line(owner, method, error)}: {cause}{hint}"
        ) from error


def _line(owner: object, method: str, error: Exception) -> str:
    """Name the last line that was reached in the method's own file."""
    path = getattr(getattr(getattr(owner, method), "__code__", None), "co_filename", None)
    lines = [
        frame.lineno
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename == path
    ]
    return f" at line {lines[-1]} of {path}" if lines else ""


def _require_arrays(tree: Any, what: str) -> None:
    for path, leaf in by_path(tree).items():
        if not isinstance(leaf, int | float) and not hasattr(leaf, "dtype"):
            where = f" at {path}" if path else ""
            raise TypeError(f"{what} must be a pytree of arrays, but holds {leaf!r:.60}{where}")


def _require_same(old: Any, new: Any, who: str) -> None:
    _require_arrays(new, f"the state from {who}.update")
    if jax.tree.structure(old) != jax.tree.structure(new):
        before, after = (
            "None" if x is None else f"a {type(x).__name__} of {list(by_path(x))}"
            for x in (old, new)
        )
        raise TypeError(
            f"{who}.update must return a state of the same structure as init's, but init returns "
            f"{before:.200} and update {after:.200}"
        )
    for (path, x), y in zip(
        by_path(old).items(), map(jnp.asarray, jax.tree.leaves(new)), strict=True
    ):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise TypeError(
                f"{who}.update changes the state{' at ' * bool(path)}{path} from "
                f"{x.dtype}{list(x.shape)} to {y.dtype}{list(y.shape)}. Its shape and dtype must "
                "stay as init made them"
            )


def _require_plan(plan: Any, task: Task, who: str) -> None:
    if not isinstance(plan, Plan) or not plan.actions:
        raise TypeError(
            f"{who}.plan must return a Plan, such as lj.Plan.from_q(q), not a {type(plan).__name__}"
        )
    _require_arrays(plan.extra, f"the `extra` of {who}.plan")
    if plan.epsilon is not None and jnp.ndim(plan.epsilon):
        raise ValueError(f"the epsilon of {who}.plan must be one number")
    table = plan.chances if (found := plan.tables or plan.soft) is None else found.q
    if table is None:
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


def explain_mistakes(run: rollout.Run, episodes: int, first: jax.Array) -> None:
    """Go through one episode, to be called under `eval_shape`."""
    agent, task, who = run.agent, run.world.task, type(run.agent).__name__
    with _inside(agent, "init"):
        state = agent.init(task, episodes=episodes)
    _require_arrays(state, f"the state from {who}.init")
    state, key = jax.tree.map(jnp.asarray, state), run.key(first, planning=True)
    with _inside(agent, "plan"):
        plan = agent.plan(task, state, key)
    _require_plan(plan, task, who)
    plan = plan.settled(task)
    with _inside(agent, "plan_is_due"):
        due = jnp.asarray(agent.plan_is_due(task, state, plan))
    if (due.shape, due.dtype) != ((), bool):
        raise TypeError(f"{who}.plan_is_due must return one bool, not {due.dtype}{list(due.shape)}")
    trajectory, _ = run.world.during(first, lambda world: world.play(plan.act, key))
    with _inside(agent, "update"):
        learnt = agent.update(task, state, trajectory, plan)
    _require_same(state, learnt, who)
    if overrides(agent, "act"):
        with _inside(agent, "act"):
            rollout.play_episode(run._replace(observer=None), rollout.start(run, episodes), first)
    if run.observer is not None:
        _explain_observer(run.observer, run._replace(observer=None), episodes, first)


def _explain_observer(
    observer: Observer, run: rollout.Run, episodes: int, first: jax.Array
) -> None:
    _, played = rollout.play_episode(run, rollout.start(run, episodes), first)
    with _inside(observer, "init"):
        memory = jax.tree.map(jnp.asarray, observer.init(played.task, run.agent, played.state))
    with _inside(observer, "update"):
        later = observer.update(memory, played)
    _require_same(memory, later, type(observer).__name__)
    with _inside(observer, "record"):
        records = observer.record(later, played)
    if not isinstance(records, Mapping) or not all(
        isinstance(name, str) and name.isidentifier() and jax.tree_util.all_leaves([x])
        for name, x in records.items()
    ):
        raise TypeError('an observer must return named arrays, such as {"width": x}')
    _require_arrays(dict(records), "what an observer returns")
