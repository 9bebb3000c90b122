"""`expected_regret`: what it estimates, and the caller's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, final, sweep
from tunable import CHOICE, Aim, miss_chances

import lsvi_jax as lj

KEY, MDP = jax.random.key(0), lj.envs.river_swim(3, 3)
AGENT = lj.LSVIUCB(0.5, 0.05)


def regret(scale):
    return lj.expected_regret(MDP, AGENT.replace(bonus_scale=scale), KEY, episodes=30, runs=8)


def smoothed(env, agent, field, index, shift):
    """Return each seed's smoothed regret by brute force: sweeps at Gauss–Hermite nodes."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)
    values = np.tile(getattr(agent, field), (15, 1))
    values[:, index] *= np.exp(shift + 0.3 * nodes)[:, None]
    grid = {field: values.squeeze()}
    result = final(sweep(env, agent, episodes=60, seeds=600, grid=grid, record_at=[60]))
    per_node = result.mean(set(result.dims) - {field, "seed"})
    return weights @ per_node.values / weights.sum()


def test_a_key_keeps_its_numbers(played):
    value, gradient = jax.value_and_grad(
        functools.partial(lj.expected_regret, MDP, key=KEY, episodes=30, runs=8)
    )(AGENT)
    found = value, gradient.bonus_scale, gradient.ridge
    assert found == pytest.approx((3.582031, 0.3424386, 0.7145164), rel=1e-5)
    assert sum(played) == 8 * 30  # on the sweep's driver


@pytest.mark.slow
def test_fields_of_any_shape_and_sign_against_finite_differences():
    agent = Aim(np.array([[-1.0, 0], [2, 0.5], [0, 0]]), np.array([0.5, 1, 2]))
    found = lj.estimate_regret(CHOICE, agent, KEY, episodes=1, runs=20000)
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    # A step's regret depends on three entries, and the steps add up.
    x, y, z = (0.3 * n.reshape(-1, 1) for n in np.meshgrid(nodes, nodes, nodes))
    weights = np.prod(np.meshgrid(weights, weights, weights), axis=0).ravel()

    def by_step(point=0, odds=0):
        points = agent.point + point + np.stack([x, y], axis=-1)
        return weights @ miss_chances(points, (agent.odds + odds) * np.exp(z)) / weights.sum()

    along = [by_step(point=d) - by_step(point=-d) for d in 1e-4 * np.eye(2)]
    expected = {"point": np.stack(along, 1), "odds": by_step(odds=1e-4) - by_step(odds=-1e-4)}
    assert abs(found.value - by_step().sum()) < 4 * found.value_error
    for name, rise in expected.items():
        assert (abs(found.gradient[name] - rise / 2e-4) < 4 * found.gradient_error[name]).all()
        assert found.gradient_error[name].max() < 0.05 * abs(rise / 2e-4).max()


@pytest.mark.slow
def test_lanes_under_jit_and_vmap_give_the_driver_s_numbers():
    keys = jax.random.split(KEY, 2)
    estimate = functools.partial(lj.estimate_regret, CHOICE, Aim(), episodes=5, runs=62)
    found = jax.jit(jax.vmap(functools.partial(estimate, layout="lanes")))(keys)
    for row, key in enumerate(keys):  # the runs do not fill the last tile
        np.testing.assert_allclose(
            found.gradient["point"][row], estimate(key).gradient["point"], rtol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "agent", "field"),
    [
        (MDP, AGENT, "bonus_scale"),
        (DENSE, lj.LSVIUCB(0.3, 0.1), "ridge"),
        (MDP, AGENT.replace(bonus_growth=1.5), "bonus_growth"),
        ([DENSE, lj.envs.random_linear(5, 3, 4, 4, seed=1)], lj.LSVIUCB(2, 0.05), "bonus_scale"),
    ],
    ids=["scale", "ridge", "schedule", "family"],
)
@pytest.mark.optimised
def test_value_and_gradient_against_brute_force_sweeps(env, agent, field):
    found = lj.estimate_regret(env, agent, KEY, episodes=60, runs=8000, smoothing={field: 0.3})
    down, middle, up = (smoothed(env, agent, field, [0], shift) for shift in (-0.1, 0, 0.1))
    slopes = (up - down) / 0.2 / getattr(agent, field)
    for value, error, samples in (
        (found.value, found.value_error, middle),
        (found.gradient[field], found.gradient_error[field], slopes),
    ):
        error = np.hypot(error, samples.std() / np.sqrt(len(samples)))
        assert abs(value - samples.mean()) < 4 * error < abs(value) / 2


@pytest.mark.slow
@pytest.mark.optimised
def test_per_step_gradients_against_brute_force_sweeps():
    agent, rng = AGENT.replace(step_scales=np.array([1.0, 2, 3])), np.random.default_rng(0)
    found = lj.estimate_regret(
        MDP, agent, KEY, episodes=60, runs=20000, smoothing={"step_scales": 0.3}
    )
    points = agent.step_scales * np.exp(0.3 * rng.normal(size=(200, 3)))
    for h in range(3):
        moved = np.concatenate([points * np.exp(sign * 0.1 * np.eye(3)[h]) for sign in (1, -1)])
        result = sweep(
            MDP, agent, episodes=60, seeds=100, grid={"step_scales": moved}, record_at=[60]
        )
        up, down = final(result).values.reshape(2, 200, -1)
        slopes = (up - down) / 0.2 / agent.step_scales[h]
        brute = np.hypot(
            *(slopes.mean(axis).std() / slopes.shape[1 - axis] ** 0.5 for axis in (0, 1))
        )
        error = np.hypot(found.gradient_error["step_scales"][h], brute)
        assert abs(found.gradient["step_scales"][h] - slopes.mean()) < 4 * error < 1


@pytest.mark.slow
def test_the_standard_error_is_the_spread_over_keys():
    estimate = functools.partial(lj.estimate_regret, MDP, AGENT, episodes=30, runs=64)
    found = jax.device_get(jax.vmap(estimate)(jax.random.split(KEY, 200)))
    assert found.value.std() == pytest.approx(found.value_error.mean(), rel=0.2)
    errors = found.gradient_error["bonus_scale"]
    assert found.gradient["bonus_scale"].std() == pytest.approx(np.mean(errors**2) ** 0.5, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_nested_transformations(x64):
    jit, vmap, grad = jax.jit, jax.vmap, jax.grad
    plain = lj.estimate_regret(MDP, AGENT, KEY, episodes=30, runs=8)
    value, slope = float(plain.value), float(plain.gradient["bonus_scale"])
    assert slope != 0
    with jax.enable_x64(x64):
        one, two = jnp.asarray(0.5), jnp.array([2.0, 0.5])
        assert jax.value_and_grad(regret)(one) == pytest.approx((value, slope), rel=1e-4)
        assert regret(one).dtype == one.dtype
        assert grad(jit(regret))(one) == pytest.approx(slope, rel=1e-4)
        assert vmap(jit(regret))(two)[1] == pytest.approx(value, rel=1e-4)
        assert jit(vmap(jit(grad(regret))))(two)[1] == pytest.approx(slope, rel=1e-4)
        assert grad(lambda x: vmap(jit(regret))(x).sum())(two)[1] == pytest.approx(slope, rel=1e-4)
        assert vmap(jit(vmap(regret)))(two[None])[0, 1] == pytest.approx(value, rel=1e-4)
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
def test_a_list_of_finite_models_under_jit():
    family = [MDP, MDP.with_rewards(MDP.rewards[0, ::-1])]
    value = functools.partial(lj.expected_regret, family, key=KEY, episodes=30, runs=8)
    assert jax.jit(value)(AGENT) == pytest.approx(float(value(AGENT)), rel=1e-4)


def test_the_gradient_of_a_whole_agent_is_an_agent():
    found = jax.grad(lambda agent: lj.expected_regret(MDP, agent, KEY, episodes=30, runs=8))(AGENT)
    expected = lj.estimate_regret(MDP, AGENT, KEY, episodes=30, runs=8).gradient
    assert (found.bonus_scale, found.ridge) == (expected["bonus_scale"], expected["ridge"])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_episodes():
    def memory(episodes):
        def loss(agent):
            return lj.expected_regret(MDP, agent, KEY, episodes=episodes, runs=8)

        return jax.jit(jax.grad(loss)).lower(AGENT).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**7) == memory(30) > 0


@pytest.mark.slow
def test_there_is_no_silent_zero():
    def through_a_table(scale):
        mdp = lj.LinearMDP(DENSE.features, DENSE.transition_factors, DENSE.reward_weights * scale)
        return lj.expected_regret(mdp, AGENT, KEY, episodes=5, runs=2)

    def through_a_simulator(scale):
        functions = (
            lambda key: 0,
            lambda k, s, a, h: (s, scale * a, False),
            lj.features.one_hot(1, 2),
        )
        env = lj.Simulator(*functions, horizon=1, optimal_value=1)
        return lj.expected_regret(env, AGENT, KEY, episodes=5, runs=2)

    for function in (through_a_table, through_a_simulator):
        with pytest.raises(TypeError, match="no gradient with respect to"):
            jax.grad(function)(1.0)
    with pytest.raises(TypeError, match="only the first derivative"):
        jax.grad(jax.grad(regret))(0.5)
    with pytest.raises(ValueError, match="without smoothing"):
        jax.grad(lambda a: lj.expected_regret(MDP, a, KEY, episodes=5, runs=2, smoothing=0))(AGENT)


@pytest.mark.slow
def test_an_invalid_traced_value_gives_nan():
    assert np.isnan(jax.jit(regret)(-1.0))
