"""A simulator's mask and observation, whether it reads the step, and gymnax's wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lsvi_jax as lj


def counter(**changes):
    """The state counts the steps, and an action pays its number."""
    parts = {
        "reset": lambda key: jnp.int32(0),
        "step": lambda key, s, a, h: (s + 1, a / 2, False),
        "features": lambda s, h: jnp.eye(3),
    }
    return lj.Simulator(**parts | changes, horizon=3)


@pytest.mark.parametrize(
    ("change", "stationary"),
    [
        ({}, True),
        ({"features": jax.jit(lambda s, h: jnp.eye(3) * s)}, True),
        ({"observe": lambda s, h: h}, True),
        ({"features": jax.jit(lambda s, h: jnp.eye(3) * h)}, False),
        ({"step": lambda key, s, a, h: (h, 0.0, False)}, False),
        ({"step": lambda key, s, a, h: (s, 0.0, h == 1)}, False),
        ({"available": lambda s, h: jnp.arange(3) != h}, False),
    ],
)
def test_a_simulator_is_stationary_if_it_ignores_the_step(change, stationary):
    assert counter(**change).stationary is stationary


def test_the_sample_plays_every_available_action_and_no_other():
    masked = counter(available=lambda s, h: jnp.arange(3) != s)
    sample = masked._sampler().episodes()
    assert [set(step) for step in sample.actions.T] == [{1, 2}, {0, 2}, {0, 1}]


def test_a_state_after_the_end_needs_no_action():
    ends = {"step": lambda key, s, a, h: (s + 1, 0.0, True)}
    identity = counter(**ends, available=lambda s, h: jnp.full(3, s == 0))._identity
    assert "available" in identity


def test_a_bundled_simulator_keeps_the_identity_that_stored_sweeps_know_it_by():
    """The figures were printed by version 0.1.0."""
    identity = lj.envs.continuous_linear()._identity
    assert identity["constants"] == "706e369adfd9f945"
    assert identity["behaviour"]["rewards"] == pytest.approx([57.699015, 58.273768, 0, 0], rel=1e-5)
    assert lj.envs.image_lock()._traced.digests == {"constants": "0c7b5e28851e3a54"}


def test_observations():
    assert counter().task.observation is None
    assert lj.envs.image_lock().task.observation == jax.ShapeDtypeStruct((32, 32), jnp.float32)
    none, bare, half, third = (
        counter(observe=observe)._traced.digests
        for observe in (None, lambda s, h: s, lambda s, h: s / 2, lambda s, h: s / 3)
    )
    assert none == bare != half != third


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"available": np.ones(3, bool)}, "available must be a function"),
        ({"available": lambda s, h: jnp.ones(2, bool)}, r"must return bool\[3\].*not bool\[2\]"),
        ({"available": lambda s, h: jnp.arange(3)}, r"must return bool\[3\].*not int32\[3\]"),
        ({"available": lambda s, h: jnp.full(3, s < 2)}, "no available action .* at step 2"),
        ({"observe": lambda s, h: {"at": s}}, "must return one real array, not a dict"),
        ({"observe": lambda s, h: 1 / (s - 1)}, "observation is not finite at step 1"),
    ],
)
def test_the_check_explains_a_faulty_mask_or_observation(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        counter(**change).check()


@pytest.mark.parametrize("change", [lambda x: 2 * x + 1, lambda x: x[2:]], ids=["scaled", "cut"])
def test_gymnax_s_wrappers_are_honoured(change):
    gymnax = pytest.importorskip("gymnax", reason="it needs JAX below 0.12")
    from gymnax.wrappers.purerl import GymnaxWrapper

    class Changed(GymnaxWrapper):
        def reset(self, key, params):
            seen, state = self._env.reset(key, params)
            return change(seen), state

        def step(self, key, state, action, params):
            seen, state, reward, *rest = self._env.step(key, state, 1 - action, params)
            return change(seen), state, 3 * reward, *rest

    def second_step(env, action):
        simulator = lj.from_gymnax(env, lj.features.from_function(lambda x: x, 2), horizon=5)
        key = jax.random.key(0)
        state, reward, _ = jax.jit(lambda: simulator.step(key, simulator.reset(key), action, 0))()
        return simulator.observe(state, 1), reward

    pole = gymnax.make("CartPole-v1")[0]
    (bare, paid), (seen, reward) = second_step(pole, 0), second_step(Changed(pole), 1)
    np.testing.assert_allclose(seen, change(bare), rtol=1e-6)
    assert reward == 3 * paid == 3
