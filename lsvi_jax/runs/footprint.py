"""Trace one run, which compiles nothing: its shapes, its sizes, and a digest of what it computes.

Compiled programs and stored runs are both known by that digest. A user's code is traced anew in
every call of the library, so an edit takes effect at once.
"""

import contextlib
import contextvars
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from lsvi_jax.backends.internals import on_one_device
from lsvi_jax.blocks.protocol import overrides
from lsvi_jax.models.recipes import Recipe
from lsvi_jax.primitives.digest import Memo, digested, edition, hashed, is_built_in, this_call
from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.primitives.pytrees import by_path, nbytes, signature, with_keys
from lsvi_jax.runs import loop
from lsvi_jax.runs.interaction import Rounds, Run, models_in
from lsvi_jax.runs.loop import Loop, named, opened, rules_of
from lsvi_jax.runs.mistakes import alters_features, rehearse


class Footprint(NamedTuple):
    loop: Loop
    digest: str  # of the numbers that a run gives
    program: tuple[Hashable, ...]  # what a compilation depends on
    # If the run has code of the user's: a digest for each method, in the order of their calls.
    parts: dict[str, str]
    effects: bool  # whether it prints, or calls back into Python
    opaque: bool  # whether it holds Python that no digest covers
    totals: tuple[str, ...] | None  # an interaction's names that are summed over the rounds
    observed: tuple[str, ...]  # the observer's names, or all of an interaction's
    # Bytes:
    env: int
    state: int
    plan: int
    record: int  # at one episode

    def output(self, records: int) -> int:
        return self.record * records + nbytes(self.loop.finals)

    def tracing(self, purpose: Hashable) -> contextlib.AbstractContextManager[Any]:
        """Keep JAX from reusing what it traced of an earlier edition of the user's code."""
        return edition((self.program, purpose) if self.parts else None)


_built_in: Memo[Footprint] = Memo(256)
_rehearsed: Memo[dict[str, str]] = Memo(256)
_of_this_call: contextvars.ContextVar[Memo[Footprint] | None]
_of_this_call = contextvars.ContextVar("footprints", default=None)


@contextlib.contextmanager
def unchanging_code() -> Iterator[None]:
    """Trace a user's code only once inside, as in one call of `compare` or `tune`."""
    memo = _of_this_call.set(_of_this_call.get() or Memo(256))
    call = this_call.set(this_call.get() or object())
    try:
        yield
    finally:
        _of_this_call.reset(memo)
        this_call.reset(call)


def footprint(run: Run, keep: frozenset[str], length: int) -> Footprint:
    """Measure a run of `length` episodes, and explain any mistake. Only shapes are read."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), run)
    structure, sizes = signature(run)
    own = not is_built_in(structure)
    measure = functools.partial(_measured, shapes, keep, length, own)
    # In a call a simulator has just been traced, so its recipe's text says all that it does.
    if not own or (this_call.get() and is_built_in(structure, Recipe)):
        found = _built_in.get((str(structure), sizes, keep, length), measure)
        if not found.opaque:
            return found
    return (_of_this_call.get() or Memo(1)).get((structure, sizes, keep, length), measure)


def _measured(run: Run, keep: frozenset[str], length: int, own: bool) -> Footprint:
    def one_round(run: Run, k: jax.Array) -> dict[str, Any]:
        run, rules = opened(run, one_block), rules_of(run)
        first = rules.start(run, length)
        # Behind the barrier a value that is read from the state differs from one made afresh.
        state, played = rules.play(run, lax.optimization_barrier(first), k)
        found = {"first": named(first), "state": named(state)}
        found["of_state"] = rules.of_state(run, state, k, keep)
        if isinstance(state, Rounds):
            return found | {"totals": state.totals}
        return found | {
            "plan": jax.tree.leaves(played.plan),
            "policy": None if run.simulated else played.plan.policy,
            "kept": loop.of_trajectory(played, keep),
            "observed": loop.observed(run, state, played),
            "finals": loop.final_records(run, state, k, keep),
        }

    def parts() -> dict[str, str]:
        digest, found = digested(lambda run, k: rehearse(opened(run, one_block), length, k), run, k)
        results = iter(digest.results.values())
        return {name: hashed(*(next(results) for _ in x)) for name, x in found.items()}

    k, one_block = jax.ShapeDtypeStruct((), np.int32), False
    with (
        on_one_device(),
        float64_scope(),
        jax.disable_jit(False),
        edition(object() if own else None),
    ):
        try:
            one_block = _needs_one_block(run, length, k)
            digest, found = digested(one_round, run, k)
        except Exception:
            parts()  # names the method at fault, if it can
            raise
        passing = "plan.", "policy."  # only their shapes are wanted
        results = hashed(*(x for x in digest.results.items() if not x[0].startswith(passing)))
        inputs = hashed(*((name, x.shape, x.dtype) for name, x in by_path(run).items()))
        program = results, digest.effects, inputs, *map(_Identity, digest.opaque)
        # An interaction that ignores an agent's optional methods has no trace of them.
        optional = run.agent.keeps_plans, overrides(run.agent, "act")
        classes = tuple(type(x).__name__ for x in run)
        methods = _rehearsed.get((program, classes, optional), parts) if own else {}
    kept, observed, finals = (found.get(name, {}) for name in ("kept", "observed", "finals"))
    for name in observed.keys() & {*found["of_state"], *kept, *finals, "regret"}:
        raise ValueError(f"a result has its own {name!r}, so the observer needs another name")
    shapes = found["state"], found["of_state"], kept | observed, finals, found.get("policy")
    functions = Loop(length, keep, *shapes, one_block)
    totals = None
    if "totals" in found:
        totals, observed = tuple(found["totals"]), found["of_state"]
    tables = sum(m.task.horizon * (m.task.states or 1) * m.task.actions for m in models_in(run.env))
    return Footprint(
        *(functions, results, program, methods, digest.effects != hashed(), bool(digest.opaque)),
        *(totals, tuple(observed), nbytes(run.env), nbytes(functions.state)),
        plan=max(nbytes(found.get("plan")), 4 * tables),
        record=nbytes((functions.of_state, functions.of_episode)),
    )


def _needs_one_block(run: Run, length: int, k: jax.ShapeDtypeStruct) -> bool:
    """Features that a user's agent has changed may no longer give each action its own block."""
    if not loop.is_episodic(run.env) or run.env.env.task.action_dim is None:
        return False
    if is_built_in(jax.tree.structure(run.agent)):
        return False
    found = []
    jax.eval_shape(lambda run, k: found.append(alters_features(with_keys(run), length, k)), run, k)
    return found[0]


class _Identity:
    """Equal only for the same object, which need not be hashable."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
