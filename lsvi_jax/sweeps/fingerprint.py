"""Digests of a user's code with all that it reaches: helpers, base classes, closures and globals.

A library's function counts by its name and the values that it closes over, so optax.adam(0.1) is
not optax.adam(0.2). No digest depends on an address, a path or the seed of Python's hash.
"""

import argparse
import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib
import numbers
import operator
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from lsvi_jax.sweeps import bytecode

_PACKAGE = "lsvi_jax"
# Anything else is the user's, installed or not.
_LIBRARIES = sys.stdlib_module_names | {
    *(_PACKAGE, "jax", "jaxlib", "jaxtyping", "ml_dtypes", "numpy", "scipy", "pandas", "xarray"),
    *("chex", "distrax", "equinox", "flax", "gymnasium", "gymnax", "haiku", "optax"),
    *("matplotlib", "tqdm", "typing_extensions"),
}
_SELF_DESCRIBING = (
    type(None) | numbers.Number | str | bytes | range | slice | enum.Enum | PurePath | np.dtype
)
# Methods that no run depends on, or that Python writes differently from version to version.
_INERT = {
    *("__repr__", "__str__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__"),
    *("__getstate__", "__setstate__", "__annotate__", "__annotate_func__"),
}


def _home(value: Any) -> str:
    """Return the top-level module that defines a function, a class or an instance's class."""
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__")  # `__module__` is copied by functools.wraps
    elif isinstance(value, ModuleType):
        module = value.__name__
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    return str(module).partition(".")[0]


def _is_users(value: Any) -> bool:
    return _home(value) not in _LIBRARIES


def _is_instance_of_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def members(cls: type) -> dict[str, list[Any]]:
    """Return the methods and constants that the user wrote in a class and in its bases."""
    found: dict[str, list[Any]] = {}
    for base in filter(_is_users, cls.__mro__):
        for name, member in vars(base).items():
            special = name.startswith("__") and not isinstance(member, FunctionType)
            generated = name == "__init__" and dataclasses.is_dataclass(base)
            if not (special or generated or name in _INERT or name == "_abc_impl"):
                found.setdefault(name, []).append(member)
    return found


def _closure(function: FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that was never assigned
            cells[name] = cell.cell_contents
    return cells


def _as_read(value: Any, attributes: list[str], within: tuple[int, ...] = ()) -> Any:
    """Narrow a module or a namespace to the attributes that some code names."""
    is_module = isinstance(value, ModuleType) and _is_users(value)
    if not is_module and not isinstance(value, argparse.Namespace | SimpleNamespace):
        return value
    if id(value) in within:
        return None
    read = {name: vars(value)[name] for name in attributes if name in vars(value)}
    if not read:  # it is handed on whole
        return value
    return {name: _as_read(x, attributes, (*within, id(value))) for name, x in read.items()}


def _function_parts(function: FunctionType) -> list[Any]:
    code, scope = function.__code__, function.__globals__
    defaults = [function.__defaults__, function.__kwdefaults__]
    if not _is_users(function):
        local = "<locals>" in code.co_qualname
        return [_home(function), code.co_name, *([_closure(function), defaults] if local else [])]
    used = bytecode.names(code, "LOAD_GLOBAL", "LOAD_NAME")
    reached = {name: scope[name] for name in used if name in scope and name != "__name__"}
    reached |= _closure(function)
    reached.pop("__class__", None)  # for super(): the bases are covered with the class
    for name in bytecode.names(code, "IMPORT_NAME"):
        relative = (
            [f"{scope['__package__']}.{name}".rstrip(".")] if scope.get("__package__") else []
        )
        for candidate in (*relative, name):
            if candidate and candidate.partition(".")[0] not in _LIBRARIES:
                with contextlib.suppress(ImportError):
                    reached[f"import {name}"] = importlib.import_module(candidate)
                    break
    attributes = bytecode.names(code, "LOAD_ATTR", "IMPORT_FROM")
    read = {name: _as_read(value, attributes) for name, value in reached.items()}
    return [bytecode.instructions(code), defaults, read]


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes, without those that it caches as it is used."""
    kind = type(value)
    if _is_instance_of_dataclass(value) and not _is_users(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {
        name: x
        for name, x in {**(own or {}), **(slots or {})}.items()
        if not name.startswith("__")
        and not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def _parts(value: Any) -> list[Any]:
    """Return what decides the behaviour of anything but a plain value or a collection."""
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial | functools.partialmethod):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property | functools.cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, type):
        if not _is_users(value):
            return [_home(value), value.__name__]
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        return [members(value), [f.default_factory for f in fields if callable(f.default_factory)]]
    if isinstance(value, ModuleType):
        if not _is_users(value):
            return [value.__name__]
        return [{name: x for name, x in vars(value).items() if not name.startswith("__")}]
    if _is_users(value) or _is_instance_of_dataclass(value):
        return [type(value), _attributes(value)]
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return [vars(value)]
    if _home(value) == _PACKAGE and hasattr(value, "_identity"):
        return [value._identity]
    if isinstance(value, BuiltinMethodType):
        return [value.__name__, value.__self__]
    if isinstance(value, operator.itemgetter | operator.attrgetter):
        return [repr(value)]
    if hasattr(value, "__array__"):
        return [np.asarray(value)]
    if scipy.sparse.issparse(value):
        return [value.shape, scipy.sparse.find(value)]
    if callable(value) or isinstance(value, classmethod):  # such as jit or custom_jvp
        inner = {k: x for k, x in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
        return [getattr(value, "__name__", None), getattr(value, "__wrapped__", None), inner]
    leaves = jax.tree.leaves(value)
    # A logger or an open file has nothing to do with results, and counts only by its type.
    return [type(value), [leaf for leaf in leaves if leaf is not value]]


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def digest(value: Any) -> str:
    seen: dict[int, tuple[Any, str]] = {}  # holds each object, so that no other can take its id

    def visit(value: Any) -> str:
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            array = np.asarray(value)
            if array.dtype == object:
                return visit(array.tolist())
            return _hashed(str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).digest())
        if isinstance(value, _SELF_DESCRIBING):
            return _hashed(value)
        if id(value) not in seen:
            seen[id(value)] = value, "cycle"
            if isinstance(value, Mapping):
                parts = sorted((visit(key), visit(x)) for key, x in value.items())
            elif isinstance(value, set | frozenset):
                parts = sorted(map(visit, value))
            elif isinstance(value, list | tuple | deque):
                parts = [*map(visit, value), visit(type(value)) if _is_users(value) else None]
            else:
                parts = list(map(visit, _parts(value)))
            seen[id(value)] = value, _hashed(*parts)
        return seen[id(value)][1]

    return visit(value)


def foreign_parts(value: Any, seen: dict[int, Any] | None = None) -> Iterator[Any]:
    """Yield what came from outside this package, looking through the package's own wrappers.

    How those are written may then change without turning stored sweeps away.
    """
    seen = {} if seen is None else seen
    if id(value) in seen or isinstance(value, type | ModuleType):
        return
    seen[id(value)] = value
    ours, inner = _home(value) == _PACKAGE, ()
    if isinstance(value, Mapping | list | tuple):
        inner = value.values() if isinstance(value, Mapping) else value
    elif isinstance(value, FunctionType) and ours:
        inner = _closure(value).values()
    elif ours:
        inner = _attributes(value).values()
    elif isinstance(value, functools.partial | MethodType):
        inner = _parts(value)
    elif _home(wrapped := getattr(value, "__wrapped__", None)) == _PACKAGE:
        inner = [wrapped]
    elif _is_users(value) or callable(value) or _is_instance_of_dataclass(value):
        yield value
    for part in inner:
        yield from foreign_parts(part, seen)
