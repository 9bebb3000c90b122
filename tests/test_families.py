"""Simulators that differ only in their numbers share one program, and each stays itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import final, sweep
from tunable import Idle

import lsvi_jax as lj
from lsvi_jax.models.parametric import sharing_code
from lsvi_jax.sweeps.request import make_request

IDLE, SIZES = Idle(), {"episodes": 5, "seeds": 2}
NETWORK = np.random.default_rng(0).normal(size=(500, 500)).astype(np.float32)


def toll(seed, start=0):
    """Any action costs `seed + start` in an episode, through every way of holding a number."""
    table, key, fee = np.full(3, seed / 4), jax.random.key(seed), jnp.full(2, seed / 8)

    @jax.jit
    def cost(action, h):
        return jnp.asarray(table)[h] + fee[action] + seed / 8

    def step(_, x, action, h):
        idle = jax.lax.fori_loop(0, 2, lambda i, y: y * fee[i], 0.0)
        return 0.0, -x - cost(action, h) + idle * jax.random.uniform(key), False

    features = lj.features.from_function(lambda x: NETWORK.sum(axis=1)[:2] + x, 2)
    return lj.Simulator(lambda _: start, step, features, horizon=2, optimal_value=0)


def table_of(env, **grid):
    return make_request(env, IDLE, 5, 2, grid, None, ()).table


@pytest.mark.slow
def test_forty_instances_compile_their_samples_and_their_runs_once(uncached, compilations):
    family = [lj.envs.continuous_linear(2, 2, 2, seed=i) for i in range(40)]
    together = sweep(family, lj.LSVIUCB(), **SIZES)
    assert len(compilations) == 2
    assert len(np.unique(final(together).sel(seed=0))) == 40
    key = jax.random.wrap_key_data(np.uint32([39, 1]))
    alone = lj.run(family[39], lj.LSVIUCB(), key, episodes=5)["regret"]
    np.testing.assert_allclose(together["regret"][39, 1], alone, atol=1e-5)


def test_a_user_s_closures(uncached, compilations):
    family, others = [toll(i, start=i % 2) for i in range(6)], [toll(i, i % 3) for i in range(6, 9)]
    compilations.clear()
    result = sweep(family, IDLE, **SIZES)
    np.testing.assert_allclose(final(result).mean("seed") / 5, [0, 2, 2, 4, 4, 6])
    np.testing.assert_allclose(final(sweep(others, IDLE, **SIZES)).mean("seed") / 5, [6, 8, 10])
    assert len(compilations) == 2


def test_a_directory_knows_an_instance_s_array_where_no_run_goes(tmp_path):
    def family(last):
        def one(table):
            step = lambda key, x, a, h: (x, jnp.asarray(table)[x], False)  # noqa: E731
            return lj.Simulator(lambda key: 0, step, lj.features.one_hot(2, 2), horizon=2)

        return list(map(one, np.array([[0.0, 0.0], [1.0, last]])))

    assert sweep(family(1), IDLE, out=tmp_path, **SIZES).identical(
        sweep(family(1), IDLE, out=tmp_path, **SIZES)
    )
    with pytest.raises(ValueError, match="behind the model has changed"):
        sweep(family(0.5), IDLE, out=tmp_path, **SIZES)


def test_what_the_instances_have_in_common_is_not_copied_for_each():
    def seeing(weights):
        features = lj.features.from_function(lambda x: x @ weights @ NETWORK[:, :2], 2)
        step = lambda key, x, a, h: (x @ NETWORK, 0.0, False)  # noqa: E731
        return lj.Simulator(lambda key: jnp.ones(500), step, features, horizon=2)

    first, second = sharing_code([seeing(NETWORK + i) for i in range(2)])
    assert first._recipe is second._recipe
    (own,) = second._parameters.values()
    np.testing.assert_array_equal(own, NETWORK + 1)
    assert second.task.action_dim == 2


def test_a_family_over_a_grid_and_one_in_other_code():
    def family(start):
        def one(table):
            step = lambda key, x, a, h: (x, jnp.asarray(table)[a], False)  # noqa: E731
            return lj.Simulator(lambda key: start, step, lj.features.one_hot(2, 2), horizon=2)

        return list(map(one, np.eye(2)))

    shared = sharing_code([toll(1), lj.envs.mountain_car(), toll(2), toll(1)])
    assert [len(x._parameters) > 0 for x in shared] == [True, False, True, True]
    assert len(table_of(family, start=[0.0, 1.0]).problems.alike) == 1


@pytest.mark.slow
def test_tuning_on_fresh_instances_and_expected_regret_under_jit(uncached, compilations):
    def regret(key):
        return lj.expected_regret([toll(1), toll(3)], IDLE, key, episodes=5, runs=4, smoothing=0)

    assert jax.jit(regret)(jax.random.key(0)) == 5 * 2
    counts = []
    for budget in (16, 64):
        lj.tune(
            lambda seed: lj.envs.continuous_linear(2, 2, 2, seed=seed),
            lj.LSVIUCB(),
            **{"episodes": 5, "budget": budget, "evaluation_runs": 4, "progress": False},
        )
        counts.append(len(compilations))
    assert counts[1] - counts[0] <= 2


@pytest.mark.slow
@pytest.mark.optimised
def test_a_family_on_a_dask_worker():
    from test_cluster import connected

    with connected(n_workers=1) as client:
        result = sweep([toll(i, start=i % 2) for i in range(4)], IDLE, client=client, **SIZES)
    np.testing.assert_allclose(final(result).mean("seed") / 5, [0, 2, 2, 4])
