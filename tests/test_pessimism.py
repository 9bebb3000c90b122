"""Pessimistic value iteration, against loops over the episodes as they were logged."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, random_history

import lsvi_jax as lj
from lsvi_jax.kernels.offline import read_log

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
    top = max(1, rewards[np.arange(H) < LENGTHS[:, None]].max())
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
        q[h] = np.where(MASK[h], estimate.clip(0.2, top * (H - h)), -np.inf)
        values = q[h].max(axis=1)
    return q


@pytest.mark.parametrize(
    "filling", [(-1, -1, 0.0, -1), (-1, -1, -1.0, -1), (-1, 0, np.nan, 0), (2, -1, np.inf, 99)]
)
def test_shorter_episodes_however_they_are_padded(filling):
    np.testing.assert_allclose(fit(*padded(filling)).q_values, by_numpy(), atol=1e-5)


def test_both_limits_bind():
    s, a, r, s_next = padded()
    q = by_numpy(np.where(DATA.rewards > 0.3, 1, -1.5))
    assert (q == 0.2).any()
    np.testing.assert_allclose(fit(s, a, np.where(r > 0.3, 1, -1.5), s_next).q_values, q, atol=1e-4)
    # The second arm's features are thrice the first's, and so is its estimate.
    for reward, cap in ((0.5, 1), (5, 5)):
        assert bandit([reward], [0], features=[[1, 0], [3, 0]])[1] == cap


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
        ({"available": np.where(MASK, 0, -np.inf)}, "True or False .* not -inf"),
        ({"available": np.ma.array(MASK, mask=MASK)}, "available has masked entries"),
        ({"states": np.zeros((30, H + 1), int)}, r"Pass states\[:, :-1\] as the states"),
        ({"rewards": DATA.rewards[:9]}, r"\[episodes, H\], not .* rewards \[9, 4\]"),
        ({"features": FEATURES[:2]}, "features must have shape .* the log has 4 steps"),
        ({"floor": 2}, "floor must not exceed cap, but at step 3"),
        ({"ridge": [1, 1]}, "ridge must be one number"),
    ],
)
def test_bad_input_is_named(change, message):
    given = {"features": FEATURES} | DATA._asdict() | SETTINGS
    with pytest.raises((TypeError, ValueError), match=message):
        lj.pessimistic_value_iteration(**given | change)


def bandit(rewards, actions=(0, 1), features=((1, 0), (0, 1)), kernel=None, **settings):
    """Return the Q of arms that were pulled once each, with next to no ridge and no bonus."""
    a = np.array(actions)[:, None]
    log = 0 * a, a, jnp.asarray(rewards)[:, None], 0 * a
    settings = {"bonus_scale": 0, "ridge": 1e-6} | settings
    kernel = kernel or lj.pessimistic_value_iteration
    return kernel(np.array([features]), *log, **settings).q_values[0, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kernel", [lj.pessimistic_value_iteration, lj.backward_value_iteration])
def test_the_default_limits_suit_any_rewards(kernel):
    q = functools.partial(bandit, kernel=kernel)
    for rewards in np.array([[2, 5], [-5, -1], [-300, 4000], [2e-4, 5e-4]]):
        for found in (q(rewards), jax.jit(q)(rewards)):
            np.testing.assert_allclose(found, rewards, rtol=1e-4)


def test_an_untried_arm_is_at_the_cap_in_the_log_s_units():
    for reward, cap in ((1e-3, 1e-3), (0.005, 1), (0, 1), (-5, 1), (40, 40)):
        q = bandit([reward], [0], kernel=lj.backward_value_iteration, bonus_scale=1)
        assert q[1] == pytest.approx(cap)


def test_the_reward_of_padding_sets_no_limit():
    np.testing.assert_allclose(bandit([0.5, 99, -99], actions=[0, -1, -1]), [0.5, 0], atol=1e-5)


@pytest.mark.parametrize("features", [np.eye(2), [[0.9, 0.1], [1, 0]], [[3, -3], [1, 1]]], ids=str)
@pytest.mark.parametrize("settings", [{}, {"bonus_scale": 0.3}, {"floor": -np.inf}], ids=str)
def test_among_costs_an_arm_that_was_never_logged_looks_worst(features, settings):
    q = bandit([-5, -5], [1, 1], features, ridge=0.01, **settings)
    assert q[0] < q[1] - 0.3
    assert q[1] == pytest.approx(-5, abs=0.3)


def test_costs_are_rewards_shifted_by_the_floor():
    # The features sum to 1, so adding 2 to each reward adds 2·(H − h) to Q.
    costs, settings = -DATA.rewards / DATA.rewards.max(), {"bonus_scale": 0.4, "ridge": 0.1}
    q, shifted = (
        lj.pessimistic_value_iteration(FEATURES, *DATA._replace(rewards=r), **settings).q_values
        for r in (costs, costs + 2)
    )
    np.testing.assert_allclose(q + 2 * (H - np.arange(H))[:, None, None], shifted, atol=1e-4)


def test_a_traced_mask_that_is_not_boolean_gives_nan():
    q = jax.jit(lambda mask: bandit([0.25, 0.5], available=mask))
    np.testing.assert_allclose(q(np.array([[1.0, 0.0]])), [0.25, -np.inf], rtol=1e-5)
    assert np.isnan(q(np.array([[0, -np.inf]])).max())


@pytest.mark.parametrize("form", [lambda x: x, list])
@pytest.mark.parametrize("fields", [(0, 1, 2), (0,), (1,), (2,)])
def test_a_numpy_mask_is_padding(fields, form):
    s, a, _, s_next = padded()
    log = [x.astype(np.uint8) if x.dtype.kind == "i" else x for x in DATA]
    for i in fields:
        log[i] = form(np.ma.array(log[i], mask=s < 0))
    found = read_log(*log[:3], np.ma.array(log[3], mask=s_next < 0))
    np.testing.assert_array_equal(found.played, a >= 0)
    np.testing.assert_array_equal(found.goes_on, s_next >= 0)


def test_a_masked_log_gives_the_q_of_a_padded_one():
    log = [np.ma.array(x, mask=y == -1) for x, y in zip(DATA, padded([-1] * 4), strict=True)]
    q = jax.jit(lambda: lj.pessimistic_value_iteration(FEATURES, *log, **SETTINGS).q_values)()
    np.testing.assert_allclose(q, by_numpy(), atol=1e-5)


@pytest.mark.parametrize(
    "index",
    [np.int64(2**32), np.int64(-(2**32)), np.int64(2**32 - 1), np.uint32(2**32 - 1), np.uint8(255)],
    ids=repr,
)
def test_an_index_never_wraps_into_range_or_to_padding(index):
    wild, zero = np.full((1, 1), index), np.zeros((1, 1), int)
    with jax.enable_x64(True):
        traced = jax.jit(read_log)(wild, wild, zero, wild)
    for log in (read_log(wild, wild, zero, wild), traced):
        assert log.goes_on.all()
        assert not any(-1 <= x.item() < 255 for x in (log.states, log.actions, log.next_states))


def test_state_two_to_the_32_gives_nan():
    log = [[2**32]], [[0]], [[1.0]], [[0]]
    for kernel in (lj.pessimistic_value_iteration, lj.backward_value_iteration):
        assert np.isnan(kernel(np.eye(2)[None], *log, bonus_scale=0, ridge=1).q_values).all()


def test_a_state_with_no_action_is_terminal():
    def value(rewards):
        # Action 0 ends in state 1, and action 1 stays in state 0 and then takes action 0.
        log = [[0, -1], [0, 0]], [[0, -1], [1, 0]], rewards, [[1, -1], [0, 1]]
        settings = {"bonus_scale": 0, "ridge": 1e-6, "available": [[1, 1], [0, 0]]}
        q = lj.pessimistic_value_iteration(np.eye(4).reshape(2, 2, 4), *log, **settings).q_values
        return q[0, 0].max(), q[0]

    slopes, q = jax.jit(jax.grad(value, has_aux=True))(np.array([[0.5, 0], [0.25, 0.5]]))
    np.testing.assert_allclose(q, [[0.5, 0.75], [-np.inf, -np.inf]], rtol=1e-5)
    np.testing.assert_allclose(slopes, [[0, 0], [1, 1]], atol=1e-5)


def test_the_optimistic_kernel_reads_its_log_alike():
    def plan(**changes):
        given = DATA._asdict() | {"bonus_scale": 1, "ridge": 1} | changes
        return jax.eval_shape(lambda: lj.backward_value_iteration(FEATURES, **given))

    with pytest.raises(ValueError, match="ridge must be positive"):
        plan(ridge=-1)
    with pytest.raises(ValueError, match="rewards has masked entries"):
        plan(rewards=np.ma.masked_less(DATA.rewards, 0.5))
    with pytest.raises(ValueError, match="cap must be one number or 4"):
        plan(cap=np.ones(A))
