"""Bundled problems against their sources and against values worked on paper."""

import gymnasium
import jax
import numpy as np
import pytest
from support import sweep, table_of

import lsvi_jax as lj
from lsvi_jax.envs.linear import switching_linear
from lsvi_jax.envs.problems import draw_open_cells, gridworld
from lsvi_jax.envs.simulators import mountain_car


@pytest.mark.parametrize("seed", range(5))
def test_the_gridworld_forbids_exactly_the_moves_into_walls(seed):
    mdp, free = gridworld(6, walls=0.4, slip=0, seed=seed), draw_open_cells(6, 0.4, seed)
    cells, table = [*map(tuple, np.argwhere(free))], table_of(mdp)[0]
    assert 11 <= mdp.states == len(cells) < 36
    for s, (y, x) in enumerate(cells[:-1]):
        for a, cell in enumerate([(y - 1, x), (y, x + 1), (y + 1, x), (y, x - 1)]):
            assert mdp.available[0, s, a] == (cell in cells)
            assert cell not in cells or table[s, a, cells.index(cell)] == 1
    assert lj.optimal_value(mdp) == 18 - 10


def test_a_slip_is_a_random_allowed_move():
    table = table_of(gridworld(2, walls=0, slip=0.2))[0]
    np.testing.assert_allclose(table[0, 1], [0, 0.9, 0.1, 0])


def test_a_gridworld_of_100_000_states():
    mdp = gridworld(360, horizon=2)
    assert mdp.states > 100_000
    assert mdp._parts.probabilities.shape == (1, mdp.states, 4, 4)


@pytest.mark.parametrize("size", [2, 5, 10])
def test_stochastic_deep_sea_pays_only_if_the_wind_never_blows(size):
    calm = (1 - 1 / size) ** np.arange(size)  # the chance of being on the diagonal in each row
    expected = calm[-1] - calm.sum() * 0.01 / size
    mdp = lj.envs.stochastic_deep_sea(size, seed=size)
    assert lj.optimal_value(mdp) == pytest.approx(expected)
    right = mdp.rewards[0, 0].argmin()
    np.testing.assert_allclose(table_of(mdp)[0, 0, right, :2], [1 / size, 1 - 1 / size])


def test_the_switching_linear_model_starts_as_the_plain_one():
    model = switching_linear(5, 3, 4, 4, period=7, seed=3)
    assert model.at == (7, 14)
    assert model.models[0]._identity == lj.envs.random_linear(5, 3, 4, 4, seed=3)._identity
    assert len({lj.optimal_value(mdp) for mdp in model.models}) == 3


@pytest.mark.parametrize("zeta", [0, 0.01, 0.3])
def test_the_misspecification_is_the_distance_from_a_linear_model(zeta):
    mdp, exact = lj.envs.misspecified_linear(misspecification=zeta), lj.envs.random_linear()
    variation = np.abs(mdp._parts.table() - table_of(exact)).sum(axis=-1).max() / 2
    for distance in (variation, np.abs(mdp.rewards - exact.rewards).max()):
        assert 0.7 * zeta <= distance <= zeta + 1e-12
    assert lj.theory.linearity(mdp)["linear_transitions"] == (zeta == 0)


@pytest.mark.parametrize("repeat", [1, 10])
def test_mountain_car_step_by_step_against_gymnasium(repeat):
    car, theirs = mountain_car(200 // repeat, repeat), gymnasium.make("MountainCar-v0").unwrapped
    step, rng = jax.jit(car.step), np.random.default_rng(0)
    met = set()
    for episode in range(6):
        seen, over = theirs.reset(seed=episode)[0], False
        while not over:
            # Push along the motion, mostly: that meets the wall on the left and then the goal.
            action = rng.integers(3) if rng.random() < 0.1 else 2 * int(seen[1] >= 0)
            ours, total = step(None, seen, action, 0), 0
            for _ in range(repeat):
                if not over:
                    seen, reward, over, _, _ = theirs.step(action)
                    total += reward
                    met.add((seen[0] <= np.float32(-1.2), over))
            np.testing.assert_allclose(ours[0], seen, atol=2e-6)
            assert ours[1:] == (total, over)
    assert met == {(False, False), (True, False), (False, True)}
    starts = np.asarray(jax.vmap(car.reset)(jax.random.split(jax.random.key(0), 1000)))
    np.testing.assert_allclose([starts.min(0), starts.max(0)], [[-0.6, 0], [-0.4, 0]], atol=2e-3)
    assert car.stationary


@pytest.mark.slow
@pytest.mark.optimised
def test_the_default_agent_drives_up_the_mountain():
    result = sweep(mountain_car(), lj.LSVIUCB(), episodes=300, seeds=3, record_at=[200])
    # Gymnasium counts a mean of −110 as solved, and random actions earn −200.
    assert result["cumulative_reward"].diff("episode").mean() / 100 > -110
