"""`lj.run` is a pure function that plays a sweep's run, and a stack of models is a family."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from algorithms import PlainUCB
from support import DENSE, as_simulator, sweep

import lsvi_jax as lj
from lsvi_jax.primitives import pytrees

AGENT, EPISODES = lj.LSVIUCB(), 30
FAMILY = [lj.envs.random_linear(5, 3, 4, 4, seed=seed) for seed in range(3)]
STACK = jax.tree.map(lambda *rows: np.stack(rows), *FAMILY)
run = functools.partial(lj.run, episodes=EPISODES)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def keys(count):
    return jax.vmap(jax.random.key)(np.arange(count))


@pytest.mark.parametrize("x64", [False, True])
def test_a_key_plays_the_run_of_its_seed(x64):
    expected = sweep(DENSE, AGENT, episodes=EPISODES, seeds=[7]).sel(seed=7)
    with jax.enable_x64(x64):
        found = run(DENSE, AGENT, jax.random.key(7))
        assert found["regret"].dtype == (np.float64 if x64 else np.float32)
    assert found.keys() == {"regret", "cumulative_reward"}
    for name, values in found.items():
        close(values, expected[name])


def test_many_keys_and_an_agent_s_field_under_jit_and_two_vmaps():
    scales, marks = np.array([0.0, 0.5]), [1, 7, 30]
    expected = sweep(DENSE, AGENT, episodes=EPISODES, seeds=19, grid={"bonus_scale": scales})

    def regret(key, scale):
        return run(DENSE, AGENT.replace(bonus_scale=scale), key, record_at=marks[:2])["regret"]

    found = jax.vmap(jax.jit(jax.vmap(regret, (None, 0))), (0, None))(keys(19), scales)
    close(found, expected["regret"].sel(episode=marks).transpose("seed", ...))


@pytest.mark.parametrize("seeds", [2, pytest.param(17, marks=pytest.mark.slow)])
def test_models_built_from_traced_arrays(seeds):
    def regrets(features, factors, weights):
        mdp = lj.LinearMDP(features, factors, weights)
        return jax.vmap(lambda key: run(mdp, AGENT, key)["regret"])(keys(seeds))

    names = "features", "transition_factors", "reward_weights"
    arrays = [np.stack([getattr(mdp, name) for mdp in FAMILY]) for name in names]
    arrays[1][2] *= 1.5  # no longer probabilities
    with jax.enable_x64():
        found = np.array(jax.jit(jax.vmap(regrets))(*arrays))
    for mdp, rows in zip(FAMILY[:2], found, strict=False):
        close(rows, sweep(mdp, AGENT, episodes=EPISODES, seeds=seeds)["regret"])
    assert np.isnan(found[2]).all()


def test_more_records_than_one_block_holds_and_an_observer():
    def observe(episode):
        return {"first": episode.trajectory.actions[0], "wide": jnp.full(300, episode.number)}

    found = run(DENSE, AGENT, jax.random.PRNGKey(1), observe=observe)
    expected = sweep(DENSE, AGENT, episodes=EPISODES, seeds=[1], keep=["trajectories"])
    np.testing.assert_array_equal(found["first"], expected["actions"][0, :, 0])
    np.testing.assert_array_equal(found["wide"][:, -1], np.arange(1, EPISODES + 1))


@pytest.mark.slow
def test_a_simulator_that_closes_over_a_traced_value():
    def env(prize):
        def step(key, x, action, h):
            return x, prize * action, False

        features = lambda x, h: jnp.eye(2)  # noqa: E731
        return lj.Simulator(lambda key: 0, step, features, horizon=2, optimal_value=2 * prize)

    found = jax.jit(jax.vmap(lambda prize: run(env(prize), AGENT, jax.random.key(0))))
    found = found(jnp.array([0.25, 0.5]))["regret"]
    for row, prize in zip(found, (0.25, 0.5), strict=True):
        close(row, sweep(env(prize), AGENT, episodes=EPISODES, seeds=1)["regret"][0])
    assert "regret" not in jax.eval_shape(lambda: run(as_simulator(DENSE), AGENT, keys(1)[0]))


def test_the_key_whose_first_word_marks_padding_is_played_too():
    key = jax.random.wrap_key_data(np.full(2, 2**32 - 1, np.uint32))
    assert run(DENSE, AGENT, key)["cumulative_reward"][-1] > 0


def test_a_callback_sees_each_episode_once_and_without_jit_the_methods_see_numbers():
    called, concrete = [], []

    class Talkative(PlainUCB):
        def update(self, task, data, trajectory, plan):
            jax.debug.callback(lambda k: called.append(int(k)), data.episodes)
            if not isinstance(data.episodes, jax.core.Tracer):
                concrete.append(int(data.episodes))
            return super().update(task, data, trajectory, plan)

    compiled = lj.run(DENSE, Talkative(), jax.random.key(0), episodes=3)["regret"]
    jax.effects_barrier()
    assert (called, concrete) == ([0, 1, 2], [])
    with jax.disable_jit():
        close(lj.run(DENSE, Talkative(), jax.random.key(0), episodes=3)["regret"], compiled)
    assert concrete == [0, 1, 2]


def test_a_repeated_call_compiles_nothing(compilations):
    run(DENSE, AGENT, jax.random.key(0))
    compilations.clear()
    run(FAMILY[1], AGENT.replace(ridge=0.5), jax.random.key(1))
    assert not compilations


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: jax.jit(lj.run)(DENSE, AGENT, key, episodes=5), "static_argnames='episodes'"),
        (lambda key: run(FAMILY, AGENT, key), "jax.vmap"),
        (lambda key: run(STACK, AGENT, key), "jax.vmap"),
        (lambda key: run(DENSE, AGENT, 0), "must be a random key"),
        (lambda key: run(DENSE, AGENT, keys(2)), "Use vmap"),
        (lambda key: run(DENSE, AGENT, key, episodes=2**31 - 1), "Record less, with record_at"),
        (lambda key: run(DENSE, AGENT, key, record_at=range(1, 10**9)), "record_at is limited"),
        (lambda key: jax.jit(lambda m: sweep(m, AGENT, episodes=1, seeds=1))(DENSE), "lj.run"),
    ],
)
def test_a_misuse_names_its_remedy(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jax.random.key(0))


class Counter(lj.Interaction):
    stride: int = 1
    pay: float = 1.0

    def init(self, agent, key, *, episodes):
        return jnp.int64(0)

    def step(self, agent, count, key):
        return count + self.stride, {"regret": self.pay}

    def report(self, agent, count):
        return {"count": count}


@pytest.mark.parametrize("x64", [False, True])
def test_an_interaction_s_field_has_a_slope_beside_a_record_of_whole_numbers(x64):
    def regret(pay):
        return run(Counter(pay=pay), AGENT, jax.random.key(0))["regret"][-1]

    with jax.enable_x64(x64):
        assert jax.grad(regret)(1.0) == EPISODES


def test_a_whole_number_is_exact_or_refused():
    def count(stride):
        return np.array(lj.run(Counter(stride), AGENT, jax.random.key(0), episodes=2)["count"])

    with pytest.raises(Exception, match="'count' has a whole number that int32 cannot hold"):
        count(2**30)
    assert count(2**30 - 1).tolist() == [2**30 - 1, 2**31 - 2]
    with jax.enable_x64():
        assert count(2**40 + 1).tolist() == [2**40 + 1, 2**41 + 2]


@pytest.mark.slow
def test_an_export_for_two_platforms_and_for_any_number_of_runs():
    regrets = jax.jit(jax.vmap(lambda key: run(DENSE, AGENT, key)["regret"]))
    exported = jax.export.export(regrets, platforms=("cuda", "cpu"))(keys(2))
    close(exported.call(keys(2)), sweep(DENSE, AGENT, episodes=EPISODES, seeds=2)["regret"])
    with pytest.raises(TypeError, match="fixed number of runs"):
        jax.export.export(regrets)(
            jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), keys(1).dtype)
        )


@pytest.mark.parametrize("seeds", [1, 20])
def test_a_stack_is_the_family_of_its_rows(seeds, tmp_path):
    options = {"episodes": EPISODES, "seeds": seeds, "grid": {"ridge": [0.1, 1]}}
    found = sweep(STACK, AGENT, out=tmp_path, **options)
    xr.testing.assert_allclose(found, sweep(FAMILY, AGENT, **options), rtol=1e-5)
    assert lj.load(tmp_path).identical(found)
    with pytest.raises(ValueError, match="different experiment"):
        sweep(jax.tree.map(lambda x: x[::-1], STACK), AGENT, out=tmp_path, **options)


@pytest.mark.parametrize(
    "family",
    [
        [lj.envs.random_linear(5, 3, 4, 4, seed=seed, reward_noise=0.1) for seed in range(5)],
        [lj.envs.combination_lock(12, seed=seed) for seed in range(5)],
    ],
    ids=["factors", "lists of next states"],
)
def test_a_stack_prepared_in_blocks_has_its_members_tables(family, monkeypatch):
    stack = jax.tree.map(lambda *rows: np.stack(rows), *family)
    monkeypatch.setattr(pytrees, "_BLOCK_BYTES", pytrees.nbytes(stack._checked) // 2)  # 2, 2 and 1
    stack._prepare_on_threads()
    for i, mdp in enumerate(family):
        row = jax.tree.map(lambda x, i=i: x[i], stack._prepared._tables)
        jax.tree.map(close, row, mdp._prepared._tables)


def test_the_blocks_of_a_stack_may_differ_in_their_zeros(monkeypatch):
    rng, owned = np.random.default_rng(0), np.kron(np.eye(2), [1, 1])
    moves, features = rng.dirichlet(np.ones(48), (48, 2)), rng.random((48, 2, 4)) / 2
    family = [
        lj.from_tables(moves, rng.random((48, 2)), horizon=2, features=features * mask)
        for mask in (owned, 1)
    ]
    assert [mdp.task.features.own is None for mdp in family] == [False, True]
    stack = jax.tree.map(lambda *rows: np.stack(rows), *family)
    monkeypatch.setattr(pytrees, "_BLOCK_BYTES", 1)
    stack._prepare_on_threads()
    close(stack._prepared._tables.optimum, [lj.optimal_value(mdp) for mdp in family])


def test_a_changed_stack_is_refused_without_blaming_an_instance(tmp_path):
    options = {"episodes": 2, "seeds": 1, "out": tmp_path}
    sweep(STACK, AGENT, **options)
    changed = jax.tree.map(lambda x: x[[0, 2, 1]], STACK)
    with pytest.raises(ValueError, match="model features is"):
        sweep(changed, AGENT, **options)
    with pytest.raises(ValueError, match="the size of the stack is 3 there") as refusal:
        sweep(FAMILY, AGENT, **options)
    assert "instances" not in str(refusal.value)


def test_a_traced_field_out_of_range_gives_nan():
    def regret(scale, discount):
        return run(DENSE, lj.LSVIUCB(scale, discount=discount), jax.random.key(0))["regret"]

    found = jax.vmap(regret)(jnp.array([0.0, -1, 1]), jnp.array([1.0, 1, 1.1]))
    assert np.isfinite(found[0]).all()
    assert np.isnan(found[1:]).all()


def test_an_empty_stack_is_refused():
    with pytest.raises(ValueError, match="stack of models is empty"):
        sweep(jax.tree.map(lambda x: x[:0], STACK), AGENT, episodes=1, seeds=1)


def test_stacks_made_by_a_function_on_a_grid():
    def listed(scale):
        return [mdp.with_rewards(scale * mdp.rewards) for mdp in FAMILY]

    def stacked(scale):
        return jax.tree.map(lambda *rows: np.stack(rows), *listed(scale))

    options = {"episodes": EPISODES, "seeds": 1, "grid": {"scale": [0.5, 1.0]}}
    xr.testing.assert_allclose(sweep(stacked, AGENT, **options), sweep(listed, AGENT, **options))
