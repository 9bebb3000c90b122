"""Discounted values and the optimal gain, against linear programs and cases on paper."""

import functools

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import linprog

import lsvi_jax as lj
from lsvi_jax.models import unending
from lsvi_jax.results.config import differences


def random_model(seed, states=None):
    """Return P, r, a mask and a start. Few next states make many periodic or multichain."""
    rng = np.random.default_rng(seed)
    states, actions = states or rng.integers(1, 9), 2 if states else rng.integers(1, 4)
    table = np.eye(states)[rng.integers(states, size=(states, actions, 1 + seed % 2))].mean(axis=2)
    traps = rng.random(states) < 0.25
    table[traps] = np.eye(states)[traps, None]
    mask = (rng.random((states, actions)) < 0.8) | (np.arange(actions) == 0)
    return table, rng.normal(size=mask.shape).round(1), mask, rng.dirichlet(np.ones(states))


def build(table, rewards, mask, start):
    return lj.from_tables(table, rewards, available=mask, initial=start, horizon=1)


def by_linear_program(table, rewards, mask, start, discount=None):
    here = np.broadcast_to(np.eye(len(start))[:, None], table.shape)[mask]
    if discount is not None:
        return linprog(
            start, discount * table[mask] - here, -rewards[mask], bounds=(None, None)
        ).fun
    flow = table[mask] - here  # g ≥ P·g and g + h ≥ r + P·h
    matrix = np.block([[flow, 0 * flow], [-here, flow]])
    limits = np.append(0 * rewards[mask], -rewards[mask])
    return linprog(np.append(start, 0 * start), matrix, limits, bounds=(None, None)).fun


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(unending, "FEW_STATES", 0)
    monkeypatch.setattr(unending, "SMALL_STATES", 0)
    first = unending._value_iteration  # which would leave little to find
    monkeypatch.setattr(unending, "_value_iteration", lambda *x: first(*x[:2], 0))


@pytest.fixture(params=["small", "large"])
def either_solver(request):
    if request.param == "large":
        request.getfixturevalue("all_large")


@pytest.mark.usefixtures("either_solver")
def test_random_models_match_a_linear_program():
    for arrays in map(random_model, range(120)):
        mdp = build(*arrays)
        assert lj.optimal_gain(mdp) == pytest.approx(by_linear_program(*arrays), abs=1e-9)
        for discount in (0, 0.95):
            wanted = by_linear_program(*arrays, discount)
            assert lj.optimal_value(mdp, discount=discount) == pytest.approx(wanted, abs=1e-9)


def factored(table, rewards, mask, start, turn=None):
    """Return the model with features that are twice one-hot, or else turned."""
    turn = np.eye(rewards.size) if turn is None else turn
    phi, psi = 2 * turn.reshape(*rewards.shape, -1), turn.T @ table.reshape(rewards.size, -1) / 2
    theta = turn.T @ rewards.ravel() / 2
    return lj.LinearMDP(phi, psi, theta, available=mask, initial=start, horizon=1)


def rotation(size, dtype=float):
    return np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0].astype(dtype)


@pytest.mark.usefixtures("either_solver")
@pytest.mark.parametrize("signed", [False, True])
def test_factored_models_match_a_linear_program(signed):
    for arrays in map(random_model, range(40)):
        mdp = factored(*arrays, rotation(arrays[1].size) if signed else None)
        assert lj.optimal_gain(mdp) == pytest.approx(by_linear_program(*arrays), abs=1e-9)
        wanted = by_linear_program(*arrays, 0.95)
        assert lj.optimal_value(mdp, discount=0.95) == pytest.approx(wanted, abs=1e-9)


@pytest.mark.usefixtures("either_solver")
def test_a_faint_chance_in_signed_factors():
    table = np.array([[[1 - 1e-7, 1e-7]], [[0, 1]]])
    arrays = table, np.array([[0], [1.0]]), None, [1, 0]
    mdp = factored(*arrays, rotation(2))
    assert lj.optimal_gain(mdp) == pytest.approx(1)
    assert lj.optimal_value(mdp, discount=0.999999) == pytest.approx(90_909, rel=1e-5)
    # In float32 such a chance could be rounding, which only matters far ahead.
    short = jax.tree.map(lambda x: x.astype("f4") if x.dtype == float else x, mdp)
    assert lj.optimal_value(short, discount=0.9) == pytest.approx(0, abs=1e-4)
    with pytest.raises(ValueError, match="rounding of its signed factors"):
        lj.optimal_gain(short)


def test_a_discount_near_one_under_jit():
    river = lj.envs.river_swim()
    for discount in (0.99999, 1 - 1e-7):
        value = functools.partial(lj.optimal_value, discount=discount)
        assert jax.jit(value)(river) == pytest.approx(value(river), rel=1e-6)
    assert value(river) == pytest.approx(lj.optimal_gain(river) * 1e7, rel=1e-5)
    with pytest.raises(ValueError, match="Use optimal_gain"):
        lj.optimal_value(river, discount=1 - 2**-53)


def walk(states, actions, rewards, start=0):
    """Return a sparse model. An action is a list of (chance, each state's next state)."""
    here = np.arange(states)
    moves = [
        sum(scipy.sparse.csr_array((p + 0.0 * here, (here, to)), (states,) * 2) for p, to in action)
        for action in actions
    ]
    return lj.from_tables(moves, rewards, layout="action-first", horizon=1, initial=here == start)


@pytest.mark.parametrize("states", [1000, 1030, 5000, 50_000])
def test_a_ring_whose_actions_step_on_by_one_or_two(states):
    s = np.arange(states)
    ring = walk(states, [[(1, (s + k) % states)] for k in (1, 2)], s == 3)
    assert lj.optimal_gain(ring) == pytest.approx(2 / states, rel=1e-12)
    wanted = 0.9999**2 / (1 - 0.9999 ** (states // 2))
    assert lj.optimal_value(ring, discount=0.9999) == pytest.approx(wanted)
    slow = np.eye(2)[0 * s]
    wanted = 0.9999**3 / (1 - 0.9999**states)
    assert lj.policy_value(ring, slow, discount=0.9999) == pytest.approx(wanted)


def test_large_models_that_mix_slowly_or_split():
    s, rng = np.arange(S := 5000), np.random.default_rng(0)
    assert lj.optimal_gain(lj.envs.river_swim(S, 1)) == pytest.approx(3 / 7)
    # A fair game until 0 or S − 1, which pays for ever. Staying pays less than the chance of that.
    up, down = (np.where(s % (S - 1), s + k, s) for k in (1, -1))
    game = walk(S, [[(1, s)], [(0.5, up), (0.5, down)]], (s / (S - 1)) ** 2, start=1000)
    assert lj.optimal_gain(game) == pytest.approx(1000 / (S - 1))
    # Five crowds, each of which pays its number, with a rare way on. The last is never left.
    inside, onward = s // 1000 * 1000 + rng.integers(1000, size=(3, S)), np.minimum(s + 1000, S - 1)
    crowds = walk(S, [[*(((1 - 1e-6) / 3, to) for to in inside), (1e-6, onward)]], s // 1000)
    assert lj.optimal_gain(crowds) == pytest.approx(4)
    small = lj.from_tables(
        (np.eye(5) + 1e-6 * (np.eye(5)[[1, 2, 3, 4, 4]] - np.eye(5)))[:, None],
        np.arange(5),
        horizon=1,
    )
    wanted = lj.optimal_value(small, discount=1 - 1e-6)
    assert lj.optimal_value(crowds, discount=1 - 1e-6) == pytest.approx(wanted)


@pytest.mark.parametrize("turn", [np.eye(2), rotation(2)], ids=["plain", "signed"])
def test_a_large_factored_model_that_mixes_slowly(turn):
    # Two halves, of which the second pays. Action 1 leaves a half thrice as often as action 0.
    second = np.arange(5000) % 2
    leaves = np.abs(second[:, None] - np.array([1e-7, 3e-7]))
    phi, psi = np.stack([1 - leaves, leaves], axis=2), np.stack([1 - second, second]) / 2500
    mdp = lj.LinearMDP(phi @ turn, turn.T @ psi, turn.T @ [0, 1], horizon=1)
    assert lj.optimal_gain(mdp) == pytest.approx(3 / 4)


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_large_model_under_jit_and_vmap(x64):
    s = np.arange(1030)
    ring = walk(len(s), [[(1, (s + k) % len(s))] for k in (1, 2)], s == 3)

    def gain(mdp, prize):
        return lj.optimal_gain(mdp.with_rewards(prize * mdp.rewards))

    with jax.enable_x64(x64):
        found = jax.jit(jax.vmap(gain, (None, 0)))(ring, np.array([1, 515, np.nan]))
        np.testing.assert_allclose(found, [1 / 515, 1, np.nan], rtol=1e-12 if x64 else 1e-6)


@pytest.mark.parametrize("x64", [False, True])
def test_stacks_and_traced_models(x64):
    arrays = [random_model(seed, states=6) for seed in range(12)]
    wanted = [[by_linear_program(*one, discount) for one in arrays] for discount in (None, 0.9)]

    def values(mdp):
        return lj.optimal_gain(mdp), lj.optimal_value(mdp, discount=0.9)

    stacked = [np.stack(x) for x in zip(*arrays, strict=True)]
    with jax.enable_x64(x64):
        stack = jax.vmap(build)(*stacked)
        for found in (values(stack), jax.jit(jax.vmap(values))(stack)):
            np.testing.assert_allclose(found, wanted, atol=1e-9 if x64 else 1e-5)


def test_a_factored_model_and_a_batch_of_policies():
    rng = np.random.default_rng(0)
    phi, psi, theta = rng.dirichlet(np.ones(3), (5, 2)), rng.dirichlet(np.ones(5), 3), rng.random(3)
    turn = np.linalg.qr(rng.normal(size=(3, 3)))[0]  # the same model, with signed factors
    mdp = lj.LinearMDP(phi @ turn, turn.T @ psi, turn.T @ theta, horizon=4)
    arrays = phi @ psi, phi @ theta, np.ones((5, 2), bool), mdp.initial
    assert lj.optimal_gain(mdp) == pytest.approx(by_linear_program(*arrays))
    assert lj.optimal_value(mdp, discount=0.8) == pytest.approx(by_linear_program(*arrays, 0.8))
    policies = rng.dirichlet(np.ones(2), (7, 1, 5))
    fading = 0.8 ** np.arange(200)[:, None] * theta
    wanted = lj.policy_value(lj.LinearMDP(phi, psi, fading), policies)
    np.testing.assert_allclose(lj.policy_value(mdp, policies, discount=0.8), wanted, rtol=1e-12)
    traced = jax.jit(lambda p, discount: lj.policy_value(mdp, p, discount=discount))
    np.testing.assert_allclose(traced(policies, 0.8), wanted, rtol=1e-5)
    assert np.isnan([traced(policies, 1.0), traced(2 * policies, 0.8)]).all()


def test_cases_on_paper():
    cycle = lj.from_tables(np.roll(np.eye(200), 1, axis=1)[:, None], np.eye(200)[0], horizon=1)
    assert lj.optimal_gain(cycle) == pytest.approx(1 / 200, rel=1e-12)
    assert lj.optimal_value(cycle, discount=0.9999) == pytest.approx(1 / (1 - 0.9999**200))
    # Swimming right, each state is seven times as likely as the one before, but for the two ends.
    odds = np.cumprod([1, 12, *[7] * 47, 0.875])
    assert lj.optimal_gain(lj.envs.river_swim(50)) == pytest.approx(odds[-1] / odds.sum())
    states = 20_000  # on a ring: action 0 stays and action 1 moves on
    pairs = np.arange(2 * states)
    moves = scipy.sparse.csr_array((np.ones(2 * states), (pairs, (pairs + 1) // 2 % states)))
    ring = lj.from_tables(moves, np.arange(states) == 3, horizon=1)
    assert (lj.optimal_gain(ring), lj.optimal_value(ring, discount=0.5)) == pytest.approx((1, 0.25))


@pytest.mark.usefixtures("either_solver")
@pytest.mark.parametrize("length", [5, 40])
def test_a_faint_way_to_a_better_gain_is_never_overlooked(length):
    # Action 1 climbs with chance 0.1 and else falls to the bottom. The top is never left.
    table, rewards = np.zeros((length, 2, length)), np.zeros((length, 2))
    table[:, :, 0] = 1, 0.9
    table[np.arange(length - 1), 1, np.arange(1, length)] = 0.1
    table[-1], rewards[-1], rewards[0, 0] = np.eye(length)[-1], 1, 0.5
    ladder = lj.from_tables(table, rewards, horizon=1)
    if length == 5:
        assert lj.optimal_gain(ladder) == pytest.approx(1)
    else:
        with pytest.raises(ValueError, match="too small for float64"):
            lj.optimal_gain(ladder)


@pytest.mark.parametrize("discount", [None, 0.9, "large"])
def test_derivatives_match_differences(discount, request):
    if discount == "large":
        request.getfixturevalue("all_large")
    rng, states = np.random.default_rng(1), 4 + (discount == "large")
    tables, rewards = rng.dirichlet(np.ones(states), (2, states, 2)), rng.random((states, 2))
    tables[:, :2] = np.eye(states)[:2, None]  # two traps, so that the gain depends on the state

    def value(x):
        table = x * tables[0] + (1 - x) * tables[1]
        mdp = lj.from_tables(table, rewards + x * rewards**2, initial=np.eye(states)[3], horizon=1)
        return lj.optimal_value(mdp, discount=0.6 + x) if discount else lj.optimal_gain(mdp)

    slope = (value(0.3 + 1e-5) - value(0.3 - 1e-5)) / 2e-5
    assert jax.jit(jax.grad(value))(0.3) == pytest.approx(slope, rel=1e-4)


def test_messages():
    river = lj.envs.river_swim()
    with pytest.raises(ValueError, match="same at every step"):
        lj.optimal_gain(lj.envs.deep_sea(3))
    with pytest.raises(ValueError, match=r"optimal_gain.*forgets old data"):
        lj.optimal_value(river, discount=1)
    with pytest.raises(ValueError, match="one policy for all steps"):
        lj.policy_value(river, np.eye(2)[np.eye(20, 6, dtype=int)], discount=0.9)


def test_a_stored_stream_is_known_although_its_gain_rounds_otherwise():
    old, same, other = ({"model": {"gain": x}} for x in (3 / 7, 3 / 7 + 1e-15, 0.4286))
    assert not differences(old, same)
    assert differences(old, other)
