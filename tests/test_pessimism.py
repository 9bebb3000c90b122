"""Pessimistic value iteration, against loops over the episodes as they were logged."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, random_history

import lsvi_jax as lj

H, S, A = DENSE.rewards.shape
_rng = np.random.default_rng(0)
FEATURES = _rng.dirichlet(np.ones(4), (H, S, A))
MASK = (_rng.random((H, S, A)) < 0.6) | (np.arange(A) == 1)
DATA = random_history(DENSE, 30)
LENGTHS, ENDED = _rng.integers(H + 1, size=30), _rng.random(30) < 0.5
SETTINGS = {"bonus_scale": 0.4, "ridge": 0.1, "floor": 0.2, "available": MASK}
fit = jax.jit(functools.partial(lj.pessimistic_value_iteration, FEATURES, **SETTINGS))


def padded(filling=(-1, -1, 0.0, -1)):
    played = np.arange(H) < LENGTHS[:, None]
    s, a, r, s_next = (np.where(played, x, pad) for x, pad in zip(DATA, filling, strict=True))
    last = (np.arange(H) == LENGTHS[:, None] - 1) & ENDED[:, None]
    return s, a, r, np.where(last, -1, s_next)


def by_numpy(rewards=DATA.rewards, scale=0.4):
    q, values = np.zeros((H, S, A)), np.zeros(S)
    for h in reversed(range(H)):
        sigma, b = 0.1 * np.eye(4), np.zeros(4)
        for k in np.flatnonzero(h < LENGTHS):
            phi = FEATURES[h, DATA.states[k, h], DATA.actions[k, h]]
            later = 0 if ENDED[k] and h == LENGTHS[k] - 1 else values[DATA.next_states[k, h]]
            sigma, b = sigma + np.outer(phi, phi), b + phi * (rewards[k, h] + later)
        inverse = np.linalg.inv(sigma)
        width = np.sqrt(np.sum(FEATURES[h] @ inverse * FEATURES[h], axis=2))
        estimate = FEATURES[h] @ inverse @ b - scale * width
        q[h] = np.where(MASK[h], estimate.clip(0.2, H - h), -np.inf)
        values = q[h].max(axis=1)
    return q


@pytest.mark.parametrize(
    "filling", [(-1, -1, 0.0, -1), (-1, -1, -1.0, -1), (-1, 0, np.nan, 0), (2, -1, np.inf, 99)]
)
def test_shorter_episodes_however_they_are_padded(filling):
    np.testing.assert_allclose(fit(*padded(filling)).q_values, by_numpy(), atol=1e-5)


def test_both_limits_bind():
    s, a, r, s_next = padded()
    q = by_numpy(9 * DATA.rewards - 4)
    assert (q == 0.2).any()
    assert (q[-1] == 1).any()
    np.testing.assert_allclose(fit(s, a, 9 * r - 4, s_next).q_values, q, atol=1e-4)


@pytest.mark.parametrize(("field", "index"), [(0, -2), (0, S), (1, A), (3, -2), (3, S)])
def test_any_other_index_gives_nan(field, index):
    log = list(padded())
    log[field][LENGTHS.argmax(), 0] = index
    assert np.isnan(fit(*log).q_values[0][MASK[0]]).all()


@pytest.mark.slow
def test_under_vmap_and_grad():
    s, a, r, s_next = padded((-1, -1, np.nan, -1))

    def value(features, rewards, scale):
        settings = SETTINGS | {"bonus_scale": scale}
        plan = lj.pessimistic_value_iteration(features, s, a, rewards, s_next, **settings)
        return plan.q_values[0].max(axis=1).sum()

    both = jax.jit(jax.vmap(jax.value_and_grad(value, (0, 1, 2)), (None, 0, None)))
    values, slopes = both(jnp.asarray(FEATURES), jnp.stack([r, 2 * r]), 0.4)
    assert all(np.isfinite(x).all() for x in slopes)
    for i, rewards in enumerate([DATA.rewards, 2 * DATA.rewards]):
        here, there = (by_numpy(rewards, x)[0].max(axis=1).sum() for x in (0.4, 0.4 + 1e-6))
        assert values[i] == pytest.approx(here, rel=1e-5)
        assert slopes[2][i] == pytest.approx((there - here) / 1e-6, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": [[0, 1], [0]]}, "episodes in states differ in length. Pad"),
        ({"actions": np.full((30, H), np.nan)}, "actions must be integers"),
        ({"ridge": 0}, "ridge must be positive"),
        ({"bonus_scale": -1}, "bonus_scale must be zero or positive"),
        ({"floor": [0, 0]}, "floor must be one number or 4"),
        ({"available": MASK[0].T}, "available must have shape"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lj.pessimistic_value_iteration(FEATURES, **DATA._asdict() | SETTINGS | change)
