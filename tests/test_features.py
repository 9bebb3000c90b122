import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lsvi_jax import Simulator, features

BOX = [0, -2], [1, 2]
MAPS = {
    "radial": features.radial_basis(*BOX, 3),
    "fourier": features.random_fourier(*BOX, 3),
    "function": features.from_function(lambda x: {"a": x, "b": jnp.tanh(x)}, 3),
    "bounded": features.from_function(lambda x: x, 3, max_norm=2),
}


@pytest.mark.parametrize("name", MAPS)
def test_features_are_short_and_each_action_has_its_own(name):
    states = np.random.default_rng(0).normal(size=(60, 2)) * np.logspace(-6, 6, 60)[:, None]
    phi = np.asarray(jax.vmap(MAPS[name])(states))
    assert np.linalg.norm(phi, axis=2).max() == pytest.approx(1, abs=1e-5)
    blocks = phi.reshape(60, 3, 3, -1)
    np.testing.assert_array_equal(blocks, np.eye(3)[..., None] * blocks[:, :1, :1])


def test_values_worked_on_paper():
    np.testing.assert_array_equal(features.one_hot(3, 2)(1), np.eye(6)[[1, 4]])
    assert np.isnan(features.one_hot(3, 2)(3)).any()
    bumps = np.exp([0, -2, -8])  # 0, 1 and 2 spacings away, with σ = ½
    radial = features.radial_basis([0], [2], 1, centres=3)(jnp.zeros(1))
    np.testing.assert_allclose(radial[0], bumps / np.linalg.norm(bumps), rtol=1e-5)
    np.testing.assert_allclose(MAPS["bounded"](jnp.array([0.6, 0.8]))[0, :2], [0.3, 0.4], rtol=1e-6)


def test_fourier_features_approach_the_gaussian_kernel():
    see = features.random_fourier([0], [1], 1, size=4000, width=0.25)
    assert see(0.2)[0] @ see(0.45)[0] == pytest.approx(np.exp(-0.5), abs=0.04)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: features.radial_basis([1], [0], 2), "low must be below high"),
        (lambda: features.radial_basis([0] * 9, [1] * 9, 2), "more than 8,192 centres"),
        (lambda: features.random_fourier([0], [np.inf], 2), "infinite"),
        (lambda: MAPS["radial"](jnp.zeros(3)), "2 coordinates and the state 3"),
    ],
)
def test_bad_input_names_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


TRACED = {
    "radial width": lambda x: features.radial_basis(*BOX, 1, width=x),
    "radial bounds": lambda x: features.radial_basis([0, -x], [x, 2], 1),
    "fourier width": lambda x: features.random_fourier(*BOX, 1, width=x),
    "max_norm": lambda x: features.from_function(lambda s: s, 1, max_norm=x),
}


@pytest.mark.parametrize("name", TRACED)
def test_a_traced_setting_gives_the_same_features_and_their_slope(name):
    def see(x):
        return TRACED[name](x)(jnp.array([0.3, 0.1]))

    traced = jax.jit(lambda x: jax.jvp(see, (x,), (1.0,)))
    phi, slope = traced(0.7)
    np.testing.assert_allclose(phi, see(0.7), atol=1e-5)
    np.testing.assert_allclose(slope, (see(0.701) - see(0.699)) / 0.002, atol=5e-3)
    assert np.isnan(traced(-3.0)[0]).any()


def test_a_simulator_can_be_built_around_a_traced_setting():
    def dim(width):
        see = features.radial_basis([0], [1], 2, width=width)
        return Simulator(
            lambda k: jnp.zeros(1), lambda k, s, a, h: (s, 0, False), see, horizon=2
        ).dim

    assert jax.jit(dim)(0.3) == 10
