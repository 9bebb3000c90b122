"""Compile a function of one run for a stack of runs: plainly, or in a tuned layout."""

import importlib
import operator
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from lsvi_jax.runs.interaction import Function, Run, vmapped

T = TypeVar("T")
LAYOUTS = ("plain", "serial", "lanes", "tiled", "wide")


def in_python(function: Function, shared: bool) -> Function:
    """One run after another on concrete values, for `jax.disable_jit`: a debugger sees numbers."""

    def call(runs: Run, own: PyTree, common: PyTree) -> PyTree:
        def one(i: int) -> PyTree:
            row = operator.itemgetter(i)
            return function(runs.each(row, shared), jax.tree.map(row, own), common)

        return jax.tree.map(lambda *rows: jnp.stack(rows), *map(one, range(len(runs.stream))))

    return call


def tuned_layouts(finite: bool) -> tuple[str, ...]:
    """Return the layouts that a sweep may choose. On a simulator the other two mean "tiled"."""
    return LAYOUTS[1:] if finite else ("serial", "tiled")


class SlowLayoutWarning(RuntimeWarning):
    """A tuned layout does not work with this JAX."""


def build(
    finish: Callable[[Function, dict[str, Any]], T],
    function: Function,
    layout: str,
    shared: bool,
    platform: str,
) -> T:
    """Return `finish(function of a stack of runs, compiler options)`, which should compile it.

    `function` is a loop whose common argument starts with its number of turns. The tuned layouts
    lean on JAX's internals, so if one fails where the plain one works, that takes over.
    """
    if layout == "plain":
        return finish(vmapped(function, shared), {})
    try:
        tuned = importlib.import_module("lsvi_jax.backends.tuned")
        return finish(tuned.over_runs(function, layout, shared, platform), tuned.options(platform))
    except Exception as error:
        built = finish(vmapped(function, shared), {})
        warn_of_plain(repr(layout), error)
        return built


def warn_of_plain(layout: str, error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0]
    warnings.warn(
        f"the layout {layout} does not work here ({type(error).__name__}: {cause:.200}), so "
        "the slower 'plain' one is used. The results are right. Please report this",
        SlowLayoutWarning,
        stacklevel=3,
    )
