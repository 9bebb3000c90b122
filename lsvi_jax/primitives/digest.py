"""Know code by what it computes: a digest of the traced program, with its constants.

That holds whatever the code read, from wherever, and nothing else. Names, comments, the order of
independent statements and unused results leave no mark on it.
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from lsvi_jax.backends.internals import is_literal, is_tracer, make_jaxpr
from lsvi_jax.primitives.pytrees import by_path, is_key

# Operations that only call a program, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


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
    results, effects = _outputs(program, list(map(hashed, names, _shapes(program))), opaque)
    by_name = dict(zip(by_path(shapes), results, strict=True))
    return Digest(by_name, hashed(*effects), tuple(opaque)), shapes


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
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    return hashed((str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).digest()))[:16]


def _source_digest() -> str:
    paths = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashed(*(path.read_text("utf-8") for path in paths))[:16]


# What a trace depends on besides the user's code. Digests made with another cannot be compared.
TRACER = f"jax {jax.__version__}, lsvi_jax {_source_digest()}"


def _shapes(closed: Any) -> list[Any]:
    return [var.aval for var in getattr(closed, "jaxpr", closed).invars]


def _outputs(closed: Any, inputs: Sequence[str], opaque: list[Any]) -> tuple[list[str], list[str]]:
    """Give each value a digest of the operation that made it, and of that one's operands."""
    jaxpr, effects = getattr(closed, "jaxpr", closed), []
    values = [*map(array_digest, getattr(closed, "consts", ())), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

    def read(var: Any) -> str:
        return hashed(array_digest(var.val), var.aval) if is_literal(var) else known[var]

    def written(value: Any) -> str:
        if hasattr(value, "eqns"):
            inputs = map(hashed, itertools.count(), _shapes(value))
            results, inner = _outputs(value, list(inputs), opaque)
            effects.extend(inner)
            return hashed(*results)
        if hasattr(value, "random_bits"):  # a kind of generator
            return value.name
        if isinstance(value, tuple | list):
            return hashed(*map(written, value))
        if isinstance(value, np.ndarray | jax.Array):
            return array_digest(value)
        if " at 0x" in (text := repr(value)):
            opaque.append(value)
            return type(value).__name__
        return text

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        if name in _CALLS:
            results, inner = _outputs(eqn.params[_CALLS[name]], operands, opaque)
            effects.extend(inner)
        else:
            parameters = (f"{key}={written(x)}" for key, x in sorted(eqn.params.items()))
            whole = hashed(name, *operands, *parameters)
            results = [f"{whole}{i}" for i in range(len(eqn.outvars))]
            effects.extend([whole] * bool(eqn.effects))
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars)), effects
