"""Simulators, their feature maps and the bundled ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from support import DENSE, as_simulator, history, rank_deficient, sweep

import lsvi_jax as lj
from lsvi_jax import reference
from lsvi_jax.sweeps import request


def corridor(**changes):
    """Action 1 pays 1 and ends the episode; action 0 pays 0.4 and goes on."""
    parts = {
        "reset": lambda key: {"at": jnp.int32(0)},
        "step": lambda key, s, a, h: ({"at": s["at"] + 1}, jnp.where(a == 1, 1, 0.4), a == 1),
        "features": lambda s, h: jnp.eye(2),
    }
    return lj.Simulator(**parts | changes, horizon=3)


WRAPPED, CORRIDOR = as_simulator(DENSE, optimal_value=lj.optimal_value(DENSE)), corridor()


@pytest.mark.parametrize(
    ("mdp", "options", "kind"),
    [
        (DENSE, {}, None),
        (rank_deficient(DENSE), {}, None),
        (DENSE, {"replan_every": 20}, None),
        (DENSE, {}, "wide"),
    ],
)
@pytest.mark.slow
@pytest.mark.optimised
def test_a_wrapped_finite_model_gives_the_reference_s_q(mdp, options, kind):
    settings = {"grid": {"ridge": [1e-4, 10]}, "keep": ["trajectories", "weights"], "layout": kind}
    result = sweep(as_simulator(mdp), lj.LSVIUCB(**options), episodes=600, seeds=2, **settings)
    for ridge in (1e-4, 10):
        run = result.sel(ridge=ridge, seed=1)
        expected = reference.q_values(mdp.features, history(run), bonus_scale=0.3, ridge=ridge)
        widths = np.linalg.norm(
            np.einsum("hij,saj->hsai", run["inverse_root"], mdp.features), axis=3
        )
        q = np.minimum(np.einsum("hd,sad->hsa", run["weights"], mdp.features) + 0.3 * widths, 4)
        assert np.abs(q - expected).max() < 1e-3 * mdp.horizon
        # The last episode acted on the plan in force.
        data = history(run, 580 if options else 599)
        q = reference.q_values(mdp.features, data, bonus_scale=0.3, ridge=ridge)
        rows = q[range(4), run["states"][-1]]
        assert (rows[range(4), run["actions"][-1]] > rows.max(axis=1) - 1e-3).all()


def test_regret_is_marked_as_estimated_or_left_out():
    known, unknown = (sweep(env, lj.LSVIUCB(), episodes=20, seeds=2) for env in (WRAPPED, CORRIDOR))
    expected = lj.optimal_value(DENSE) * known["episode"] - known["cumulative_reward"]
    np.testing.assert_allclose(known["regret"], expected.T)
    assert known["regret"].attrs["method"] == "estimated"
    assert "estimated" in lj.plot_regret(known).axes[0].get_ylabel()
    assert "estimated" in lj.summary(known)["measure"].item()
    assert "regret" not in unknown
    assert lj.summary(unknown)["measure"].item() == "cumulative reward"


@pytest.mark.parametrize(
    "agent", [lj.LSVIUCB(), lj.EpsilonGreedy(), lj.RLSVI(), lj.LSVIPHE()], ids=repr
)
@pytest.mark.slow
def test_every_agent_learns_with_episodes_that_end_early(agent):
    result = sweep(CORRIDOR, agent, episodes=400, seeds=4, keep=["trajectories", "weights"])
    ended = (result["actions"] == 1).cumsum("step").shift(step=1, fill_value=0) > 0
    assert ended.any()
    assert (result["rewards"].where(ended, 0) == 0).all()
    assert result["rewards"][:, -100:].sum("step").mean() > 1.6  # V* = 1.8
    np.testing.assert_allclose(result["weights"][..., 1].median("seed"), 1, atol=0.15)


@pytest.mark.slow
def test_a_simulator_continues_from_its_checkpoint(tmp_path):
    settings = {"seeds": 2, "keep": ["state"], "out": tmp_path}
    sweep(WRAPPED, lj.LSVIUCB(), episodes=20, **settings)
    longer = sweep(WRAPPED, lj.LSVIUCB(), episodes=300, **settings)
    xr.testing.assert_equal(longer, sweep(WRAPPED, lj.LSVIUCB(), episodes=300, seeds=2))
    other = as_simulator(
        lj.envs.random_linear(5, 3, 4, 4, seed=1), optimal_value=WRAPPED.optimal_value
    )
    with pytest.raises(ValueError, match="different experiment"):
        sweep(other, lj.LSVIUCB(), episodes=300, **settings)


@pytest.mark.slow
def test_a_simulator_can_be_tuned():
    found = lj.tune(CORRIDOR, lj.EpsilonGreedy(0.9), episodes=100, budget=160, progress=False)
    assert (found.measure, found.change.low > 0) == ("reward", True)
    settings = {"episodes": 20, "runs": 400}
    a, b = (
        lj.estimate_regret(x, lj.LSVIUCB(), jax.random.key(0), **settings) for x in (WRAPPED, DENSE)
    )
    assert abs(a.value - b.value) < 4 * np.hypot(a.value_error, b.value_error)


def test_memory_holds_features_and_no_observations():
    def state_bytes(side, episodes):
        env = corridor(
            reset=lambda key: jnp.zeros((side, side)), step=lambda k, s, a, h: (s, 0, False)
        )
        made = request.make_request(env, lj.LSVIUCB(), episodes, 1, None, None, ())
        return made.table.footprint(0, 0).state

    assert state_bytes(1, 10**4) == state_bytes(200, 10**4) < 16 * 10**4 * 3 * 2 * 2
    with pytest.raises(ValueError, match="Raise max_memory"):
        sweep(CORRIDOR, lj.LSVIUCB(), episodes=10**7, seeds=1, max_memory=10**8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": lambda s, h: jnp.ones(2)}, r"shape \[actions, dim\], not float32\[2\]"),
        ({"features": lambda s, h: jnp.eye(2) / (s["at"] - 1)}, "not finite at step 1"),
        ({"step": lambda k, s, a, h: (s, 0.0)}, r"must return \(state, reward, done\)"),
        ({"step": lambda k, s, a, h: (0.5, 0.0, False)}, "but reset returns"),
        ({"step": lambda k, s, a, h: (s, jnp.ones(2), False)}, "scalar reward"),
        ({"step": lambda k, s, a, h: (s, 1 if a else 0, False)}, "pure JAX function"),
    ],
)
def test_the_conformance_check_explains_a_fault(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(corridor(**change), lj.LSVIUCB(), episodes=5, seeds=1)


@pytest.mark.slow
def test_a_rare_nan_fails_only_its_run():
    def step(key, state, action, h):
        return state, jnp.where(jax.random.uniform(key) < 1e-3, jnp.nan, 0.5), False

    with pytest.warns(RuntimeWarning, match="met a NaN"):
        result = sweep(corridor(step=step), lj.LSVIUCB(), episodes=200, seeds=16)
    assert 0 < result["failed"].sum() < 16
    assert (result["cumulative_reward"][~result["failed"], -1] == 300).all()


@pytest.mark.slow
@pytest.mark.optimised
def test_the_image_lock_is_opened_by_optimism_and_not_by_dithering():
    agents = {"ucb": lj.LSVIUCB(), "greedy": lj.EpsilonGreedy()}
    result = sweep(lj.envs.image_lock(), agents, episodes=700, seeds=4, record_at=[600])
    optimistic, greedy = result["cumulative_reward"].diff("episode")[..., 0] / 100
    assert optimistic.min() >= 0.9
    assert greedy.max() < 0.2


def test_the_continuous_model_is_linear_and_its_optimum_is_right():
    env = lj.envs.continuous_linear(horizon=2)
    keys = jax.random.split(jax.random.key(0), (2, 20000))

    def q_values(h, values):
        """Fit each step's Q to simulated moves. Only a linear model would reach V* this way."""
        states = jax.vmap(env.reset)(keys[h])
        phi, actions = jax.vmap(env.features)(states), np.arange(20000) % 4
        moves = jax.vmap(jax.random.fold_in, (0, None))(keys[h], 1)
        reached, rewards, _ = jax.vmap(env.step, (0, 0, 0, None))(moves, states, actions, h)
        w = np.linalg.lstsq(phi[np.arange(20000), actions], rewards + values(reached))[0]
        return lambda states: (jax.vmap(env.features)(states) @ w).max(axis=1)

    start = q_values(0, q_values(1, lambda states: 0))(jax.vmap(env.reset)(keys[1]))
    assert start.mean() == pytest.approx(env.optimal_value, abs=0.01)


@pytest.mark.optimised
def test_gymnax_s_cart_pole_beats_a_random_policy():
    pytest.importorskip("gymnax", reason="it needs JAX below 0.12; CI tests it on Python 3.11")
    box = np.array([2.4, 3, 0.21, 3])
    features = lj.features.radial_basis(-box, box, 2, centres=[1, 1, 4, 4])
    env = lj.from_gymnax("CartPole-v1", features, horizon=50, repeat=2)
    agents = {"ucb": lj.LSVIUCB(1, 0.01), "random": lj.EpsilonGreedy(1)}
    result = sweep(env, agents, episodes=400, seeds=4, record_at=[300])
    learnt, random = result["cumulative_reward"].diff("episode")[..., 0] / 100
    assert learnt.min() > 2 * random.max()
