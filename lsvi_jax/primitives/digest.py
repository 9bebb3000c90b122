"""Know code by what it computes: a digest of the traced program, with its constants.

That holds whatever the code read, from wherever, and nothing else. Names, comments, the order of
independent statements and unused results leave no mark on it. What is made from code is remembered
under its digest in a `Memo`, and an `edition` keeps JAX from remembering code that has changed.
"""

import contextlib
import functools
import hashlib
import inspect
import itertools
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from lsvi_jax.backends.internals import (
    bind,
    eval_jaxpr,
    is_literal,
    is_tracer,
    make_jaxpr,
    mesh_of,
    off_mesh,
    user_context,
)
from lsvi_jax.primitives.pytrees import by_path, key_words

T = TypeVar("T")
# Operations besides jit that only call a program, and the parameter that holds it.
_CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


# JAX remembers the trace of a jitted function or a loop's body, although a global that it read may
# have changed since. Within `edition(value)` it trusts only traces made under the same value.
edition = user_context()
# Stands for one call of `sweep`, `compare` or `tune`, during which the user's code does not change.
this_call: ContextVar[object | None] = ContextVar("this_call", default=None)


class ClosedOverTracerError(TypeError):
    """A function hides one of the caller's traced values."""


class Digest(NamedTuple):
    results: dict[str, str]  # of each array that the code returns, by its path
    effects: str  # of what else it does, such as printing
    opaque: tuple[Any, ...]  # Python that it calls back into, which no digest can cover


def digested(function: Callable[..., Any], *arguments: Any) -> tuple[Digest, Any]:
    """Trace `function(*arguments)`. Return its digest, and the shapes of what it returns."""
    program, shapes = make_jaxpr(function, arguments)
    # Inputs go by name, so that one that is added and never read changes nothing.
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(arguments)]
    opaque: list[Any] = []
    results, effects = _digests(program, list(map(hashed, names, _shapes(program))), opaque)
    by_name = dict(zip(by_path(shapes), results, strict=True))
    return Digest(by_name, hashed(*effects), tuple(opaque)), shapes


class Program:
    """Traced code, apart from the arrays that it captured. Those that compute alike are equal.

    Its constants are those arrays and then its `numbers`: all others outside loops and branches.
    """

    def __init__(self, closed: Any, shapes: Any) -> None:
        self._jaxpr, self._result = closed.jaxpr, jax.tree.structure(shapes)

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> tuple["Program", list[Any]]:
        """Trace `function(*arguments)`. Return it, and the arrays that it captured."""
        closed, shapes = make_jaxpr(function, arguments)
        if not mesh_of([var.aval for var in closed.jaxpr.constvars]).empty:
            closed = off_mesh(closed)  # it may be run on another, or on none
        return cls(closed, shapes), list(closed.consts)

    def __call__(self, constants: Sequence[Any], *arguments: Any) -> Any:
        """Run it with other captured arrays and, if those follow, other `numbers`."""
        leaves, count = jax.tree.leaves(arguments), len(self._jaxpr.constvars)
        if len(constants) == count or all(map(operator.is_, constants[count:], self.opened[1])):
            return self._result.unflatten(eval_jaxpr(self._jaxpr, constants[:count], *leaves))

        def apply(eqn: Any, operands: list[Any]) -> list[Any]:
            found = bind(eqn, *operands)
            return found if eqn.primitive.multiple_results else [found]

        numbers, inputs = iter(constants[count:]), [*constants[:count], *leaves]
        results = _interpreted(self._jaxpr, inputs, lambda *_: next(numbers), apply)
        return self._result.unflatten(results)

    @functools.cached_property
    def opened(self) -> tuple[str, list[Any], list[Any]]:
        """A digest of all but its constants' values, its `numbers`, and its opaque Python."""
        numbers, opaque = [], []

        def number(var: Any, value: Any) -> str:
            numbers.append(value)
            return hashed("number", len(numbers), var.aval.shape, var.aval.dtype)

        avals = (var.aval for var in (*self._jaxpr.constvars, *self._jaxpr.invars))
        inputs = [hashed(i, x.shape, x.dtype) for i, x in enumerate(avals)]
        results, effects = _digests(self._jaxpr, inputs, opaque, number)
        return hashed(self._result, *results, *effects), numbers, opaque

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        form, numbers, opaque = self.opened
        return form, *map(array_digest, numbers), *opaque

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._identity == other._identity)

    def __hash__(self) -> int:
        return hash(self._identity[0])


def hashed(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:32]


def array_digest(value: Any) -> str:
    """Stored configurations hold these, so they must never change."""
    if is_tracer(value):
        raise ClosedOverTracerError(
            "a function closes over a value traced by jit, vmap or grad. Make that value a field "
            "of the agent, the Observer or the Interaction. For expected_regret, make env a "
            "function of it and give it in parameters="
        )
    array = np.asarray(key_words(value))
    return hashed((str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).digest()))[:16]


def digest_constants(*programs: Any) -> str:
    """Digest the set of numbers in traced code, as stored configurations hold it."""

    def constants(program: Any) -> Iterator[Any]:
        yield from getattr(program, "consts", ())
        jaxpr = getattr(program, "jaxpr", program)
        used = [*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.invars)]
        yield from (var.val for var in used if is_literal(var))
        for inner in jax.tree.leaves([eqn.params for eqn in jaxpr.eqns]):
            yield from constants(inner) if hasattr(inner, "eqns") else ()

    known = (x for program in programs for x in constants(program) if not is_tracer(x))
    found = {hashlib.sha256(np.asarray(key_words(x)).tobytes()).digest() for x in known}
    return hashlib.sha256(b"".join(sorted(found))).hexdigest()[:16]


def reads(program: Any, argument: int = -1) -> bool:
    """Say whether traced code uses an argument for more than handing it to a jitted function."""
    variable = program.jaxpr.invars[argument]
    return any(var is variable for var in program.jaxpr.outvars) or any(
        eqn.primitive.name != "jit" or reads(eqn.params["jaxpr"], i)
        for eqn in program.eqns
        for i, var in enumerate(eqn.invars)
        if var is variable
    )


def returns_result_of(name: str, program: Any, output: int = 0) -> bool:
    """Say whether traced code returns, unaltered, what the jitted function `name` gave."""
    return any(
        eqn.params["name"] == name or returns_result_of(name, eqn.params["jaxpr"], i)
        for eqn in program.eqns
        for i, var in enumerate(eqn.outvars)
        if var is program.jaxpr.outvars[output] and eqn.primitive.name == "jit"
    )


def _shapes(closed: Any) -> list[Any]:
    return [var.aval for var in getattr(closed, "jaxpr", closed).invars]


def _interpreted(
    closed: Any, inputs: Sequence[Any], constant: Callable[..., Any], apply: Callable[..., Any]
) -> list[Any]:
    """Follow traced code, into jitted functions too. `inputs` may begin with what it captured."""
    jaxpr = getattr(closed, "jaxpr", closed)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    own = map(constant, jaxpr.constvars, closed.consts) if len(inputs) < len(variables) else ()
    known = dict(zip(variables, [*own, *inputs], strict=True))

    def read(var: Any) -> Any:
        return constant(var, var.val) if is_literal(var) else known[var]

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name == "jit":
            results = _interpreted(eqn.params["jaxpr"], operands, constant, apply)
        else:
            results = apply(eqn, operands)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _by_value(var: Any, value: Any) -> str:
    return hashed(array_digest(value), var.aval) if is_literal(var) else array_digest(value)


def _digests(
    closed: Any, inputs: Sequence[str], opaque: list[Any], constant: Callable[..., str] = _by_value
) -> tuple[list[str], list[str]]:
    """Give each value a digest of the operation that made it, and of that one's operands."""
    effects: list[str] = []

    def inner(program: Any, inputs: Sequence[str]) -> list[str]:
        results, found = _digests(program, inputs, opaque)
        effects.extend(found)
        return results

    def written(value: Any, key: str = "") -> str:
        if hasattr(value, "eqns"):
            return hashed(*inner(value, list(map(hashed, itertools.count(), _shapes(value)))))
        if hasattr(value, "random_bits"):  # a kind of generator
            return value.name
        if isinstance(value, tuple | list):
            return hashed(*map(written, value))
        if isinstance(value, np.ndarray | jax.Array):
            return array_digest(value)
        if key == "callback" or " at 0x" in repr(value):
            opaque.append(value)
            return type(value).__name__
        return repr(value)

    def apply(eqn: Any, operands: list[str]) -> list[str]:
        if (name := eqn.primitive.name) in _CALLS:
            return inner(eqn.params[_CALLS[name]], operands)
        parameters = (f"{key}={written(x, key)}" for key, x in sorted(eqn.params.items()))
        whole = hashed(name, *operands, *parameters)
        effects.extend([whole] * bool(eqn.effects))
        return [f"{whole}{i}" for i in range(len(eqn.outvars))]

    return _interpreted(closed, inputs, constant, apply), effects


def _source_digest() -> str:
    paths = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashed(*(path.read_text("utf-8") for path in paths))[:16]


# What a trace depends on besides the user's code. With another, only equal digests say much.
TRACER = f"jax {jax.__version__}, lsvi_jax {_source_digest()}"


def edition_of(*arguments: Any) -> contextlib.AbstractContextManager[Any]:
    """Let a function of ours reuse old traces, if its arguments lead to no code of the user's."""
    reusable = edition.value is not None and is_built_in(jax.tree.structure(arguments))
    return edition(None) if reusable else contextlib.nullcontext()


def is_built_in(structure: Any, *allowed: type) -> bool:
    """Say whether a pytree has no class and no function of the user's, so that none can change."""
    return _is_ours(structure.node_data(), allowed) and all(
        is_built_in(child, *allowed) for child in structure.children()
    )


def _is_ours(value: Any, allowed: tuple[type, ...]) -> bool:
    if isinstance(value, tuple | list):
        return all(_is_ours(x, allowed) for x in value)
    if not isinstance(value, type):
        plain = bool | int | float | str | np.generic | np.dtype | jax.ShapeDtypeStruct | None
        return isinstance(value, (plain, *allowed))
    members = (x for base in value.__mro__ for name, x in vars(base).items() if name[:2] != "__")
    homes = {x.__globals__.get("__name__") for x in members if inspect.isfunction(x)}
    homes |= {base.__module__ for base in value.__mro__}
    return {str(x).partition(".")[0] for x in homes} <= {"lsvi_jax", "builtins", "collections"}


class Memo(Generic[T]):
    """Keeps the `size` results last used. Threads make each once, and different ones at once."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._slots: OrderedDict[Hashable, tuple[threading.Lock, list[T]]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            making, made = self._slots.setdefault(key, (threading.Lock(), []))
            self._slots.move_to_end(key)
            if len(self._slots) > self._size:
                self._slots.popitem(last=False)
        with making:
            if not made:
                made.append(make())
            return made[0]

    def __contains__(self, key: Hashable) -> bool:
        with self._lock:
            return key in self._slots and bool(self._slots[key][1])

    def clear(self) -> None:
        with self._lock:
            self._slots.clear()
