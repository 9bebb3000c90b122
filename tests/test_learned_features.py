"""The rotated lock, and the agent that learns its features."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from support import RIVER, sweep

import lsvi_jax as lj
from lsvi_jax.agents.decoder_ucb import Decoder, DecoderUCB, Samples, prediction_loss
from lsvi_jax.envs.simulators import DEAD, LockState
from lsvi_jax.sweeps.engine import TileProgram

# Its features say nothing, so whatever an agent learns here comes from the observations.
BLIND = lj.envs.rotated_lock(4, 6, features=lambda x, h: jnp.zeros((6, 1)))


def test_the_lock_follows_its_description():
    lock, draws = lj.envs.rotated_lock(5, 4), 2000

    def move(key, hidden, action, h):
        return lock.step(key, LockState(hidden, jnp.zeros(16)), action, h)[:2]

    h, hidden, action, _ = np.indices((5, 3, 4, draws), np.int32)
    keys = jax.random.split(jax.random.key(0), h.size)
    moved = jax.device_get(jax.jit(jax.vmap(move))(keys, hidden.ravel(), action.ravel(), h.ravel()))
    (reached, seen), rewards = jax.tree.map(
        lambda x: np.reshape(x, (*h.shape, *x.shape[1:])), moved
    )
    right = reached != DEAD
    assert (right.all(axis=-1) == right.any(axis=-1)).all()
    assert (right[..., 0].sum(axis=-1) == [1, 1, 0]).all()
    assert reached[right].mean() == pytest.approx(0.5, abs=0.02)
    np.testing.assert_array_equal(rewards[right], h[right] == 4)
    assert not rewards[hidden == DEAD].any()
    decoys = rewards[~right & (hidden != DEAD)]
    np.testing.assert_allclose(np.unique(decoys), [0, 0.1])
    assert decoys.mean() == pytest.approx(0.05, abs=0.002)
    noise = seen @ scipy.linalg.hadamard(16) / 16 - np.eye(16)[reached] - np.eye(16)[4 + h]
    np.testing.assert_allclose(noise.reshape(-1, 16).std(axis=0), [0.1] * 8 + [0] * 8, atol=2e-3)
    np.testing.assert_allclose(noise.reshape(-1, 16).mean(axis=0), 0, atol=2e-3)


@pytest.mark.parametrize(("horizon", "size"), [(4, 8), (12, 16), (13, 32)])
def test_an_observation_has_the_published_size(horizon, size):
    state = jax.eval_shape(lj.envs.rotated_lock(horizon).reset, jax.random.key(0))
    assert state.observation.shape == (size,)


def test_the_loss_and_its_gradient_are_those_of_a_ridge_fit():
    rng = np.random.default_rng(0)
    z, y, direction = rng.random((2, 3, 20)), rng.normal(size=(2, 20, 4)), rng.random((2, 3, 20))

    def least_error(z):
        padded = [
            (np.r_[a.T, 0.1 * np.eye(3)], np.r_[b, np.zeros((3, 4))])
            for a, b in zip(z, y, strict=True)
        ]
        return sum(np.linalg.lstsq(*pair)[1].sum() for pair in padded) - np.sum(y**2)

    with jax.enable_x64():
        value, gradient = jax.device_get(jax.jit(jax.value_and_grad(prediction_loss))(z, y))
    slope = (least_error(z + 1e-6 * direction) - least_error(z - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose([value, np.vdot(gradient, direction)], [least_error(z), slope], 1e-6)


@jax.jit
def decoded(samples, points):
    blank = Decoder(jnp.zeros((3, points.shape[1])), jnp.zeros(3))
    return DecoderUCB().fit_decoder(blank, samples, jax.random.key(0))(points.T).T


def lock_step(noise, lamp, counts=60):
    """Return the samples of a step of a lock seen in 200 pixels, and 100 views of each state."""
    rng = np.random.default_rng(0)

    def see(hidden):
        lit = rng.integers(4, size=hidden.shape)
        patches = np.concatenate([np.eye(6)[hidden], lamp * np.eye(4)[lit]], axis=-1)
        pixels = 5 + patches.repeat(20, axis=-1)
        return (pixels + noise * rng.normal(size=pixels.shape)).astype("f4")

    hidden, filled = rng.integers(3, size=(6, 96)), np.arange(96)[:, None] < counts
    right = (hidden == np.arange(6)[:, None]) & (hidden != DEAD)
    reached = np.where(right, rng.integers(2, size=right.shape), DEAD)
    stored = see(hidden) * filled, np.float32(right * filled.T), see(reached) * filled
    return Samples(*stored, np.full(6, counts, "i4")), see(np.arange(3).repeat(100))


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "lamp"), [(0.5, 0), (0.5, 10), (0, 0), (0, 10)])
def test_a_decoder_tells_the_hidden_states_apart_whatever_shines_beside_them(noise, lamp):
    z = np.reshape(decoded(*lock_step(noise, lamp)), (3, 100, 3))
    names = z[:, 0].argmax(axis=1)
    assert sorted(names) == [0, 1, 2]
    np.testing.assert_allclose(z, np.eye(3)[names][:, None].repeat(100, axis=1), atol=0.01)


@pytest.mark.slow
def test_a_decoder_needs_no_samples_but_hides_no_nan():
    for counts in (0, 1):
        np.testing.assert_allclose(decoded(*lock_step(0.5, 0, counts)).sum(axis=1), 1, 1e-5)
    samples, points = lock_step(0.5, 0)
    samples.observations[0, 0, 0] = np.nan
    assert np.isnan(decoded(samples, points)).all()


class Frozen(DecoderUCB):
    def fit_decoder(self, old, samples, key):
        return old


@pytest.mark.slow
def test_the_plan_is_lsvi_ucb_on_the_latest_explored_transitions():
    task, agent, rng = BLIND.task, Frozen(2.5, 0.5, slots=4), np.random.default_rng(0)
    decoders = Decoder(*(rng.normal(size=s).astype("f4") for s in [(4, 3, 8), (4, 3)]))
    kept = [[[] for _ in range(6)] for _ in range(4)]
    with jax.enable_x64():
        planned = jax.jit(lambda state: agent.plan(task, state, jax.random.key(0)))
        update = jax.jit(lambda *given: agent.update(task, *given))
        state = agent.init(task, episodes=60)._replace(decoders=decoders)
        plan = planned(state)
        for k in range(60):
            x, a, r = rng.normal(size=(5, 8)).astype("f4"), rng.integers(6, size=4), rng.random(4)
            seen = lj.Trajectory(None, a, r, None, observations=x[:-1], next_observations=x[1:])
            explored = plan.extra._replace(explored=np.int32(k % 5))  # 4 stands for none
            state = update(state, seen, plan.replace(extra=explored))
            for h in range(k % 5, min(k % 5 + 2, 4)):
                kept[h][a[h]].append((x[h], r[h], x[h + 1]))
        plan, points = planned(state), rng.normal(size=(4, 8)).astype("f4")
        found = [plan.q(h, plan.view(np.zeros((6, 1)), None, points[h])) for h in range(4)]
    assert {len(rows) > 4 for step in kept for rows in step} == {True, False}

    def phi(h, x):
        z = np.exp(decoders.weights[h].astype(float) @ x + decoders.biases[h])
        return np.kron(np.eye(6), z / z.sum())

    fits = {}

    def q(h, x):
        if h == 4:
            return np.zeros(6)
        (w, inverse), rows = fits[h], phi(h, x)
        return np.minimum(4, rows @ w + 2.5 * np.sqrt(np.diag(rows @ inverse @ rows.T)))

    for h in reversed(range(4)):
        data = [(a, *row) for a in range(6) for row in kept[h][a][-4:]]
        rows = np.array([phi(h, x)[a] for a, x, _, _ in data])
        targets = [r + q(h + 1, x).max() for _, _, r, x in data]
        inverse = np.linalg.inv(0.5 * np.eye(18) + rows.T @ rows)
        fits[h] = inverse @ rows.T @ targets, inverse
    expected = np.array([q(h, points[h]) for h in range(4)])
    assert 0 < (expected == 4).mean() < 0.75
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
def test_it_opens_the_lock_from_observations_alone_and_stores_them_in_place(monkeypatch):
    programs, memory = [], TileProgram.memory
    monkeypatch.setattr(TileProgram, "memory", lambda self: programs.append(self) or memory(self))
    grid, ends = {"explore_for": [0, 3200]}, [3200, 3400]
    result = sweep(BLIND, DecoderUCB(), episodes=3400, seeds=4, grid=grid, record_at=ends)
    untrained, trained = result["cumulative_reward"].diff("episode").values[..., 0] / 200
    assert (untrained < 0.1).all()
    assert (trained > 0.95).all()
    code, buffer = programs[0].compiled().as_text(), r"f32\[4,6,96,8\]\S* "
    assert re.search(buffer, code)
    assert not re.search(buffer + r"copy\(", code)


@pytest.mark.slow
def test_it_keeps_the_promises_of_an_algorithm():
    """test_contract.py checks the default method."""
    agent = DecoderUCB(round_length=6, explore_for=100, slots=6, train_steps=3, restarts=None)
    lj.check_algorithm(agent, lj.envs.rotated_lock(horizon=2, actions=2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sweep(RIVER, DecoderUCB(), episodes=1, seeds=1), "Simulator with observe="),
        (lambda: DecoderUCB(round_length=2.5), "round_length must be a whole number"),
        (lambda: DecoderUCB().check(dataclasses.replace(BLIND.task, masked=True)), "no available="),
        (lambda: DecoderUCB(restarts=0), "restarts must be between 1"),
        (lambda: DecoderUCB(slots=0), "slots must be between 1"),
        (lambda: lj.envs.rotated_lock(features=lambda x, h: x[None]), "has 10 actions"),
    ],
)
def test_bad_input_is_explained(make, message):
    with pytest.raises(ValueError, match=message):
        make()
