"""Each tuned layout against the plain one, seed by seed, and the compiler tricks that they use."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax import lax
from support import DENSE, MANY_STATES, RIVER, finish, laid_out, python, sweep, table_of

import lsvi_jax as lj
from lsvi_jax.backends import draws, lanes, layouts, xla
from lsvi_jax.primitives.precision import float64_scope, in_scope
from lsvi_jax.primitives.replaceable import replaceable, replaced
from lsvi_jax.sweeps import engine, tiling

slow = pytest.mark.slow
FAMILY = [lj.envs.random_linear(20, 3, 4, 3, seed=i, reward_noise=0.1) for i in range(3)]
WIDE = lj.envs.random_linear(30, 3, 36, 1)
_rng = np.random.default_rng(0)
SPARSE = [
    lj.from_tables(np.eye(12)[_rng.integers(12, size=(12, 2, 3))].mean(axis=2), rewards, horizon=4)
    for rewards in _rng.random((3, 12, 2))
]


class Coarse(lj.LSVIUCB):
    """Learns from next states that the model does not list, so each run fills its own slots."""

    def update(self, task, state, trajectory, plan):
        coarse = trajectory.replace(next_states=trajectory.next_states // 2 * 2)
        return super().update(task, state, coarse, plan)


CASES = {
    "dense": (DENSE, lj.LSVIUCB(0.3, 0.01)),
    "one-hot": (RIVER, lj.LSVIUCB()),
    "a family, drawn weights, rare plans": (FAMILY, lj.LSVIPHE(replan_determinant=2)),
    "pooled, random moves, restarts": (
        lj.envs.river_swim(10, 5),
        lj.EpsilonGreedy(pooled=True, restart_every=15),
    ),
    "17 actions, a discount": (lj.envs.random_linear(4, 17, 5, 2), lj.LSVIUCB(1, 1, discount=0.9)),
    "several blocks of pairs, regret scored forward": (
        lj.envs.random_linear(20, 8, 32, 3),
        lj.LSVIUCB(0.3, 0.01),
    ),
    "many states, a discount": (MANY_STATES, lj.LSVIUCB(0.3, 0.01, discount=0.95)),
    "features of each run's own": (FAMILY, lj.LSVIUCB(0.3, 0.01)),
    "36 features, pooled": (
        lj.LinearMDP(WIDE.features, WIDE.transition_factors[0], WIDE.reward_weights[0], horizon=2),
        lj.LSVIUCB(0.3, 0.01, pooled=True),
    ),
    "successors of each run's own": (SPARSE, Coarse(0.3, 0.01)),
}


@pytest.mark.parametrize(
    ("case", "tuned"),
    [
        ("dense", ["serial", "lanes"]),
        ("one-hot", ["serial", "lanes"]),
        pytest.param("dense", ["tiled", "wide"], marks=slow),
        pytest.param("one-hot", ["tiled", "wide"], marks=slow),
        *(pytest.param(name, ["serial", "lanes", "wide"], marks=slow) for name in list(CASES)[2:5]),
        *(pytest.param(name, ["serial", "tiled"], marks=slow) for name in list(CASES)[5:-1]),
        pytest.param("successors of each run's own", ["lanes"], marks=slow),
    ],
    ids=str,
)
def test_a_tuned_layout_gives_the_plain_one_s_runs(case, tuned, monkeypatch):
    if CASES[case][0] is FAMILY:  # or so brief a sweep would give each model its own tile
        monkeypatch.setattr(tiling, "_UNNOTICED_SECONDS", 0)
        assert not laid_out(*CASES[case], 40, 5, layout=tuned[-1])[1].tiling.shared
    plain = sweep(*CASES[case], episodes=40, seeds=5, layout="plain")
    for name in tuned:
        found = sweep(*CASES[case], episodes=40, seeds=5, layout=name)
        np.testing.assert_allclose(found["cumulative_reward"], plain["cumulative_reward"], 1e-9)
        # A near tie in a state that is not visited can move the regret a little.
        np.testing.assert_allclose(found["regret"], plain["regret"], rtol=1e-3)


BONUSES = np.array([3.0, 1.0, 0.5])
PRIOR = np.random.default_rng(0).random((5, 3)) / 10


@jax.custom_vjp
def halved(x):
    return x / 2


halved.defvjp(lambda x: (x / 2, None), lambda _, g: (g / 2,))


class Counting(lj.Algorithm):
    """Reads a NumPy table past its end, and holds a custom derivative and a narrow index."""

    def init(self, task, *, episodes):
        return jnp.zeros((task.horizon, task.states, task.actions), jnp.uint8)

    def plan(self, task, visits, key):
        own = jax.random.uniform(key, (3,), jnp.float32) + BONUSES
        ramp = jnp.arange(300.0)[visits[0, 0, 0] + 98] / 300
        prior = jnp.asarray(PRIOR)[visits[0, 0, 1], visits[0, 0, 2]]
        return lj.Plan.from_q(halved(own[visits]) + jnp.cos(9 * (ramp + prior) * PRIOR))

    def update(self, task, visits, trajectory, plan):
        return visits.at[jnp.arange(task.horizon), trajectory.states, trajectory.actions].add(1)


@slow
def test_a_user_s_indexing_means_the_same_in_every_layout():
    plain = sweep(DENSE, Counting(), episodes=20, seeds=5, layout="plain")
    for name in layouts.tuned_layouts(finite=True):
        found = sweep(DENSE, Counting(), episodes=20, seeds=5, layout=name)
        np.testing.assert_allclose(found["regret"], plain["regret"], rtol=1e-5)
    lj.check_algorithm(Counting(), DENSE)


@slow
def test_the_public_check_catches_a_layout_that_changes_the_meaning(monkeypatch):
    monkeypatch.setitem(lanes.RULES, "cos", lambda _, eqn, x: jnp.sin(9 * x))
    model = lj.envs.random_linear(5, 3, 2, 2)  # compiled by no other test
    with pytest.raises(AssertionError, match="between the layouts 'plain' and 'lanes'"):
        lj.check_algorithm(Counting(), model)


def test_jit_never_serves_code_that_was_traced_for_another_layout_or_scope():
    one = replaceable(lambda: 1)
    read = jax.jit(lambda: (one(), in_scope()))
    with float64_scope():
        with replaced({one: lambda: 2}):
            assert read() == (2, True)
        assert read() == (1, True)
    with (
        jax.enable_x64(True),
        jax.default_prng_impl("threefry2x32"),
        jax.default_matmul_precision("highest"),
    ):
        assert read() == (1, False)


@slow
def test_every_operation_that_a_native_loop_admits_compiles_there():
    def loop(turns, x, words):
        def turn(k, x):
            y, n = jnp.abs(x) + 0.5, words + k.astype(jnp.uint32)
            unary = "ceil cos erf exp exp2 expm1 floor log log1p logistic neg round rsqrt sign sin"
            parts = [getattr(lax, name)(y) for name in (*unary.split(), "sqrt", "square", "tanh")]
            key = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(n[:2]), k))[0]
            parts += [lax.atan2(x, y), y**x, y**3, lax.rem(x, y), lax.clamp(0.0, x, y), x[::-1]]
            parts += [jnp.cumsum(x), x[n % 40], jnp.tile(x[:20], 2), jax.random.normal(key, (40,))]
            parts += [lax.clz(n) ^ lax.population_count(~n << 1 >> 1), jax.nn.relu(x)]
            parts += [lax.cond(k > 0, jnp.sin, jnp.cos, x), jnp.pad(x[1:], (1, 0))]
            scalars = x.argmax() + x.argmin() + x.min() + (x > 0).all() + jnp.isfinite(x).any()
            return jnp.tanh(jnp.stack(parts).T.sum(axis=1) / 100 + scalars / 100)

        return lax.fori_loop(jnp.int32(0), turns, turn, x)

    arguments = np.int32(3), np.linspace(-1, 1, 40, dtype="f4"), np.arange(40, dtype="u4")
    native = jax.jit(xla.natively(loop)).lower(*arguments).compile(xla.CPU_OPTIONS)
    assert "xla_cpu_small_call" in native.as_text()
    np.testing.assert_allclose(native(*arguments), jax.jit(loop)(*arguments), atol=1e-5)


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_the_fast_normal_draws_are_jax_s_own(generator):
    key = jax.random.key(3, impl=generator)
    with float64_scope():
        found = jax.jit(lambda key: draws.normals(key, (7, 1001)))(key)
        np.testing.assert_array_equal(found, jax.random.normal(key, (7, 1001), jnp.float32))


@pytest.mark.parametrize(
    ("shape", "source", "destination"),
    [((5,), 0, -1), ((4, 3), 0, -1), ((4, 3, 2), -1, 0), ((2, 3, 4, 5), 1, 2), ((4, 0, 2), 0, -1)],
)
def test_moving_an_axis_by_gathering_is_numpy_s_moveaxis(shape, source, destination):
    numbers = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    for x in numbers, numbers > 0:
        found = xla.moveaxis(jnp.asarray(x), source, destination)
        np.testing.assert_array_equal(found, np.moveaxis(x, source, destination), strict=True)


@pytest.mark.parametrize(
    ("width", "runs_in_cache", "tile"),
    [(8, 3, 8), (8, 7, 16), (16, 3, 16), (8, 9, 32), (8, 99, 32)],
)
def test_a_tile_of_lanes_follows_the_cache_in_powers_of_two(
    width, runs_in_cache, tile, monkeypatch
):
    def chosen():
        return laid_out(DENSE, lj.LSVIUCB(), 40, 256, layout="lanes")

    state = chosen()[0].footprint(0, 0).state
    monkeypatch.setattr(tiling, "vector_lanes", lambda: width)
    monkeypatch.setattr(tiling, "cache_bytes", lambda: runs_in_cache * state)
    assert chosen()[1].tiling.tile == tile


@pytest.mark.parametrize("width", [8, 16])
def test_a_sparse_table_goes_in_lanes_while_its_runs_share_it(width, monkeypatch):
    monkeypatch.setattr(tiling, "vector_lanes", lambda: width)
    monkeypatch.setattr(tiling, "cache_bytes", lambda: 2**19)
    machine, large = tiling.Machine("cpu", 1, 2, 2**30), lj.envs.river_swim(100, 60)
    chosen = laid_out(large, lj.LSVIUCB(), 10**5, 32, machine)[1].tiling
    assert (chosen.layout, chosen.tile) == ("lanes", 16)
    assert laid_out([large] * 32, lj.LSVIUCB(), 10**5, 1, machine)[1].tiling.layout == "serial"


@pytest.mark.parametrize(("states", "dim", "layout"), [(300, 16, "serial"), (100, 52, "tiled")])
def test_a_tile_shares_many_features_or_those_of_factors(states, dim, layout, monkeypatch):
    monkeypatch.setattr(tiling, "cache_bytes", lambda: 2**19)
    factors = lj.envs.random_linear(states, 16, dim, 2)
    tables = lj.from_tables(table_of(factors), factors.rewards, features=factors.features)
    for mdp, expected in (factors, "tiled"), (tables, layout):
        assert laid_out(mdp, lj.LSVIUCB(), 10**4, 64)[1].tiling.layout == expected


@pytest.mark.parametrize(
    "fitted", [None, 2, np.nan, (np.zeros(0), np.array([np.inf])), jax.random.key(0)]
)
def test_waiting_for_any_fit_leaves_the_step_as_it_is(fitted):
    found = jax.jit(xla.once_known)(fitted, np.int32(3))
    assert (found, found.dtype) == (3, np.int32)


def test_serial_chunks_let_the_threads_finish_together():
    chosen = tiling.Tiling("serial", "cpu", True, 15, 1, 1, 2, 15, 2**30, 1e-4)
    chunks = chosen.cut(np.arange(256))
    assert len(chunks) == 18
    assert set(map(len, chunks)) == {14, 15}
    np.testing.assert_array_equal(np.concatenate(chunks), np.arange(256))


def compiled_text(mdp, name):
    return (
        engine.Engine(*laid_out(mdp, lj.LSVIUCB(), 40, 5, layout=name)).program.compiled().as_text()
    )


@pytest.mark.parametrize("name", ["serial", "lanes"])
@pytest.mark.parametrize("mdp", [DENSE, RIVER, lj.envs.deep_sea(12)], ids=repr)
def test_xla_still_keeps_the_whole_loop_in_one_native_call(mdp, name):
    text = compiled_text(mdp, name)
    assert "jit(kernel)" in text  # we asked for it; XLA marks some small loops by itself
    computations = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.S | re.M))
    calls = re.findall(r"to_apply=%([\w.-]+).*xla_cpu_small_call", text)

    def depth(name):
        inner = re.findall(r"(body|to_apply)=%([\w.-]+)", computations[name])
        return max((depth(callee) + (role == "body") for role, callee in inner), default=0)

    assert max(map(depth, calls), default=0) >= 3  # records, episodes and steps


def test_xla_still_honours_the_barrier():
    def fusions(barrier):
        text = jax.jit(lambda x: barrier(x + 1) * 2).lower(np.ones(64, "f4")).compile().as_text()
        return max(("add(" in part) + ("multiply(" in part) for part in text.split("\n}\n"))

    assert (fusions(lambda x: x), fusions(xla.cpu_barrier)) == (2, 1)


def test_a_broken_tuned_layout_costs_only_speed(monkeypatch, uncached):
    agent = lj.LSVIUCB()
    monkeypatch.setitem(sys.modules, "lsvi_jax.backends.tuned", None)
    with pytest.warns(layouts.SlowLayoutWarning, match="'plain' one is used"):
        found = sweep(DENSE, agent, episodes=20, seeds=2, layout="tiled")
    xr.testing.assert_allclose(found, sweep(DENSE, agent, episodes=20, seeds=2, layout="plain"))


@slow
def test_the_package_and_the_plain_layout_need_no_private_name():
    code = """
import sys, jax, optax
for name in ("jax.experimental.xla_metadata", "jax.extend.random", "jax.extend.core", "jax.extend"):
    sys.modules[name] = None
import lsvi_jax as lj
for env in (lj.envs.river_swim(), lj.envs.continuous_linear(horizon=2)):
    lj.sweep(env, lj.LSVIUCB(), episodes=3, seeds=2, layout="plain", progress=False)
print(sorted(name.split(".")[2] for name in sys.modules if name.startswith("lsvi_jax.backends.")))
"""
    untuned = ["executables", "hardware", "internals", "layouts"]
    assert finish(python("-c", code))[0] == f"{untuned}\n"
