"""Read what a traced function does: the numbers in it, and whether it looks at the step."""

import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lsvi_jax.backends.internals import is_tracer


class ClosedOverTracerError(TypeError):
    """A simulator hides one of the caller's traced values."""


def key_and_index() -> tuple[Any, Any]:
    """Return arguments to trace with. Real ones would have to be compiled."""
    key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    return key, jax.ShapeDtypeStruct((), jnp.int32)


def _constants(program: Any) -> Iterator[Any]:
    yield from getattr(program, "consts", ())
    program = getattr(program, "jaxpr", program)
    atoms = [*program.outvars, *(atom for line in program.eqns for atom in line.invars)]
    yield from (atom.val for atom in atoms if hasattr(atom, "val"))  # the literals
    for line in program.eqns:
        for inner in jax.tree.leaves(line.params):
            if hasattr(inner, "eqns"):
                yield from _constants(inner)


def digest_constants(*programs: Any) -> str:
    """Digest the numbers in the code: a distant goal's reward is one that no sample would meet."""
    found = set()
    for value in (value for program in programs for value in _constants(program)):
        if is_tracer(value):  # a parameter that the caller is varying
            continue
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        found.add(hashlib.sha256(np.asarray(value).tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(found))).hexdigest()[:16]


def digest_program(program: Any, owner: int) -> str:
    """Digest all that a program does, for this process only.

    One that calls back into Python counts as equal only to another of the same `owner`.
    """
    text = str(program)
    hasher = hashlib.sha256((f"{owner}" if "callback" in text else text).encode())
    for value in _constants(program):
        if is_tracer(value):
            raise ClosedOverTracerError(
                "the simulator's functions close over a value traced by jit, vmap or grad. There "
                "is no gradient with respect to such a value: make env a function of it, and give "
                "it to expected_regret in parameters="
            )
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        hasher.update(np.asarray(value).tobytes())
    return hasher.hexdigest()


def reads(program: Any, argument: int = -1) -> bool:
    """Say whether a program uses an argument for more than handing it to a jitted function."""
    program = getattr(program, "jaxpr", program)
    variable = program.invars[argument]
    return any(atom is variable for atom in program.outvars) or any(
        line.primitive.name != "jit" or reads(line.params["jaxpr"], i)
        for line in program.eqns
        for i, atom in enumerate(line.invars)
        if atom is variable
    )
