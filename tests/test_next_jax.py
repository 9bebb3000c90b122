"""Without any one of JAX's unstable names, runs are slower and still right."""

import importlib
import sys
import warnings

import jax
import numpy as np
import pytest
from support import DENSE, sweep

import lsvi_jax as lj
from lsvi_jax.backends import internals, layouts
from lsvi_jax.sweeps import run

AGENT, SEEDS = lj.LSVIUCB(), np.arange(2)


@pytest.fixture(scope="module")
def expected():
    return sweep(DENSE, AGENT, episodes=30, seeds=SEEDS)["regret"]


@pytest.fixture
def without(monkeypatch):
    """Take a name away, and forget what was found with it."""

    def forget():
        internals._core.cache_clear()
        run._primitive.cache_clear()

    def remove(name):
        home, _, last = name.rpartition(".")
        monkeypatch.delattr(importlib.import_module(home), last)
        forget()

    yield remove
    forget()


def regrets():
    def one(seed):
        return lj.run(DENSE, AGENT, jax.random.key(seed), episodes=30)["regret"]

    return jax.vmap(one)(SEEDS)


@pytest.mark.parametrize(
    "name",
    [
        "jax.interpreters.batching.primitive_batchers",
        "jax.interpreters.mlir.lower_fun",
        "jax.interpreters.mlir.register_lowering",
        "jax.sharding.ManualAxisType",
    ],
)
def test_run_does_without_its_primitive(name, without, expected):
    without(name)
    with pytest.warns(layouts.SlowLayoutWarning, match="of lj.run"):
        np.testing.assert_allclose(regrets(), expected, rtol=1e-4)


def test_run_does_without_its_primitive_if_a_name_only_changes_its_meaning(
    without, monkeypatch, expected
):
    without("jax.interpreters.mlir.lower_fun")
    monkeypatch.setattr("jax.interpreters.mlir.lower_fun", lambda function: None, raising=False)
    with pytest.warns(layouts.SlowLayoutWarning, match="of lj.run"):
        np.testing.assert_allclose(regrets(), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "falls_back"),
    [
        ("jax.interpreters.partial_eval.dce_jaxpr", False),
        ("jax.experimental.xla_metadata.set_xla_metadata", True),
    ],
)
def test_the_tuned_layouts_do_without_a_name(name, falls_back, without, expected, uncached):
    without(name)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        found = sweep(DENSE, AGENT, episodes=30, seeds=SEEDS)["regret"]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert [x.category for x in said] == [layouts.SlowLayoutWarning] * falls_back


@pytest.mark.parametrize("home", ["jax.core", "jax._src.core"])
def test_the_names_that_all_code_needs_are_found_in_either_home(home, without, monkeypatch):
    internals._core.cache_clear()
    monkeypatch.setitem(sys.modules, home, None)

    def function(x):
        with internals.eval_context():
            traced = [internals.is_tracer(y) for y in (x, jax.numpy.ones(()))]
        assert traced == [True, False]
        return internals.traced(lambda y: 2 * y, (x,))(x)

    assert jax.jit(function)(3) == 6


@pytest.mark.parametrize("name", ["mesh_context_manager", "trace_context"])
def test_a_context_is_jax_s_own_if_ours_cannot_be_made(name, without, monkeypatch):
    # A real one would make every later test compile again.
    monkeypatch.setattr(jax, "make_user_context", lambda default: ("JAX's own", default))
    without(f"jax._src.config.{name}")
    assert internals.user_context(3) == ("JAX's own", 3)


def test_jit_tells_the_values_of_our_contexts_apart():
    first, second, seen = internals.user_context(1), internals.user_context(), []
    function = jax.jit(lambda: seen.append((first.value, second.value)))
    for a, b in [(1, None), (2, None), (2, "x"), (2, None)]:
        with first(a), second(b):
            function()
    function()
    assert seen == [(1, None), (2, None), (2, "x")]
