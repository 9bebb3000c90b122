"""Features that give each action its own coordinates, for which Σ is kept in blocks."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from algorithms import PlainUCB
from support import history, laid_out, sweep

import lsvi_jax as lj
from lsvi_jax import reference
from lsvi_jax.primitives.pytrees import by_path, nbytes
from lsvi_jax.sweeps.resuming import in_blocks

BUMPS = lj.features.radial_basis([0], [1], 3, centres=2)


def idle(features, horizon=4):
    return lj.Simulator(lambda k: 0.5, lambda k, s, a, h: (s, 0, False), features, horizon=horizon)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (BUMPS, 2),
        (jax.jit(lambda s, h: jax.jit(BUMPS)(s * h)), 2),
        (lambda s, h: BUMPS(s) + 1, None),
        (lambda s, h: BUMPS(s)[::-1], None),
        (lambda s, h: jnp.where(h < 9, BUMPS(s), 1), None),  # no sample would show this
        (jax.jit(lambda s, h: jnp.ones((3, 6))), None),
    ],
)
def test_only_a_feature_map_s_own_result_counts(features, expected):
    assert idle(features).task.action_dim == expected


def test_the_limit_counts_one_block_for_each_action():
    wide = lj.features.from_function(lambda s: s * np.ones(512), 10)
    assert idle(wide, horizon=10).task.dim == 5120
    with pytest.raises(ValueError, match="above the limit"):
        _ = idle(lambda s, h: wide(s) + 1, horizon=10).task


H, A, SIZE, K = 3, 3, 12, 150  # the two forms then have pages of different lengths
WAVES = lj.features.random_fourier([0], [1], A, size=SIZE)
BLOCKS = dataclasses.replace(idle(WAVES, H), available=lambda s, h: jnp.ones(A, bool)).task
ONE_BLOCK = dataclasses.replace(BLOCKS, action_dim=None)


@functools.cache
def episodes():
    """Random ones, with forbidden actions and early ends, and the weights of their steps."""
    rng = np.random.default_rng(0)
    seen = jax.vmap(jax.vmap(WAVES))(rng.random((K, H + 1), np.float32))
    on = np.arange(H + 1) <= rng.integers(H + 2, size=(K, 1))
    seen, allowed = seen * on[..., None, None], (rng.random((K, H, A)) < 0.6) | (np.arange(A) == 1)
    actions, rewards = rng.integers(A, size=(K, H)), rng.random((K, H)) * on[:, :-1]
    played = lj.Trajectory(seen[:, :-1], actions, rewards, seen[:, 1:], next_available=allowed)
    return played, rng.random((K, H))


@functools.cache
def learnt(task):
    def add(data, episode):
        return data.add(task, *episode), None

    empty = lj.Regression.empty(task, 0.01, episodes=K, keep=["widths", "gram", "log_det"])
    return jax.lax.scan(add, empty, episodes())[0]


@jax.enable_x64(True)
def test_blocks_answer_as_one_block_does():
    last = jax.tree.map(lambda x: x[-1], episodes()[0])
    other = jax.random.normal(jax.random.key(1), (A, A * SIZE)) / 6  # of no feature map

    def answers(task, data):
        plan = lj.backward_pass(task, data, data.fit, lambda h, w, x: x.predict(w) + x.width())
        q = [plan.q(0, features) for features in (last.states[0], other)]
        along, w = data.along(task, last), plan.extra
        exact = data.draw(1, jax.random.key(0)), data.gram_product(1, other[0]), along.width()
        return (w, *q, along.predict(w)), (*exact, data.width_roots(), data.log_det)

    found, expected = (jax.jit(answers)(task, learnt(task)) for task in (BLOCKS, ONE_BLOCK))
    for ours, theirs, tolerance in zip(found, expected, (2e-5, 1e-10), strict=True):
        for x, y in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)


@jax.enable_x64(True)
def test_a_checkpoint_of_one_block_becomes_one_of_blocks():
    old, wanted = (
        {name: np.array(x)[None] for name, x in by_path({"own": learnt(task)}).items()}
        for task in (ONE_BLOCK, BLOCKS)
    )
    new = in_blocks(old, wanted)
    assert new.keys() == wanted.keys()
    assert old["own.taken"].shape[2:4] == (2, 144) != wanted["own.taken"].shape[2:4]
    # A move that ended its episode has a row of zeros, whose block does not matter.
    wanted["own.played"] *= wanted["own.taken"].any(axis=-1)
    for name, x in wanted.items():
        np.testing.assert_allclose(new[name][*map(slice, x.shape)], x, atol=1e-9, strict=True)
    assert all(x is wanted[name] for name, x in in_blocks(wanted, wanted).items())
    for name in ("own.taken", "own.reached", "own.roots"):
        with pytest.raises(ValueError, match="its own coordinates"):
            in_blocks(old | {name: old[name] + 1}, wanted)


@pytest.mark.parametrize("field", ["states", "next_states"])
@jax.enable_x64(True)
def test_other_features_are_never_learnt_as_per_action_ones(field):
    seen = jax.tree.map(lambda x: x[0], episodes()[0])
    seen, data = seen._replace(**{field: getattr(seen, field) + 0.1}), learnt(BLOCKS)
    with pytest.raises(ValueError, match="action_dim=None"):
        data.add(BLOCKS, seen)
    weights = jax.jit(lambda seen: data.add(BLOCKS, seen).fit(0, data.zero_values()))(seen)
    assert np.isnan(weights).any()


@jax.enable_x64(True)
def test_ten_actions_take_a_tenth_of_the_memory():
    def state_bytes(task):
        return nbytes(jax.eval_shape(lambda: lj.Regression.empty(task, 1, episodes=1024)))

    task = idle(lj.features.random_fourier([0], [1], 10, size=64), horizon=10).task
    assert 25 * state_bytes(task) < state_bytes(dataclasses.replace(task, action_dim=None))


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "every"), [(None, 1), ("wide", 20)])
def test_a_sweep_acts_on_the_reference_s_q(layout, every):
    def step(key, s, a, h):
        return (s + a + jax.random.randint(key, (), 0, 2, jnp.int32)) % 5, (s * a % 3) / 2, False

    bumps = lj.features.radial_basis([0], [4], A, centres=3)
    env = lj.Simulator(lambda key: jnp.int32(0), step, bumps, horizon=H)
    settings = {"grid": {"ridge": [1e-4, 10]}, "keep": ["trajectories", "weights"], "seeds": 1}
    result = sweep(env, lj.LSVIUCB(replan_every=every), episodes=300, layout=layout, **settings)
    table = np.array([bumps(s) for s in range(5)])
    for ridge in (1e-4, 10):
        run = result.sel(ridge=ridge, seed=0)
        q_of = functools.partial(reference.q_values, table, bonus_scale=0.3, ridge=ridge)
        widths = np.linalg.norm(np.einsum("hij,saj->hsai", run["inverse_root"], table), axis=3)
        q = np.einsum("hd,sad->hsa", run["weights"], table) + 0.3 * widths
        np.testing.assert_allclose(np.minimum(q, H), q_of(history(run)), atol=1e-4)
        for k in range(0, 300, 20):
            rows = q_of(history(run, k))[range(H), run["states"][k]]
            assert (rows[range(H), run["actions"][k]] > rows.max(axis=1) - 1e-4).all()


class Mixing(PlainUCB):
    """It learns from features that are no longer e_a ⊗ ψ."""

    def update(self, task, data, trajectory, plan):
        return data.add(task, trajectory._replace(states=trajectory.states + 0.1))


def test_an_algorithm_that_changes_the_features_gets_one_block_and_the_others_keep_theirs():
    env = idle(lj.features.from_function(lambda x: jnp.ones(2), 3))

    def state(agent):
        return laid_out(env, agent, 4, 1)[0].footprint(0, 0).loop.state

    assert "agent.played" in state(PlainUCB())
    assert "agent.played" not in state(Mixing())
    assert not sweep(env, Mixing(), episodes=4, seeds=1, layout="plain")["failed"].any()
