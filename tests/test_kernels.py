"""The public kernels: values, dtypes, and the caller's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, random_history

import lsvi_jax as lj

DATA = random_history(DENSE, 30)


def plan(features=DENSE.features, bonus_scale=0.5, ridge=0.1, cap=None):
    settings = {"bonus_scale": bonus_scale, "ridge": ridge, "cap": cap}
    return lj.backward_value_iteration(features, *DATA, **settings)


def test_a_regression_and_a_bonus_worked_on_paper():
    # Σ = I + diag(2, 4) and Σφy = (4, 10).
    fit = lj.ridge_regression([[1, 0], [1, 0], [0, 2]], [1, 3, 5], 1.0)
    np.testing.assert_allclose(fit.weights, [4 / 3, 2], rtol=1e-6)
    bonus = lj.elliptical_bonus(jnp.array([[1.0, 0], [1, 1]]), fit.root, 2.0)
    np.testing.assert_allclose(bonus, 2 * np.sqrt([1 / 3, 1 / 3 + 1 / 5]), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_value_iteration_matches_the_reference_in_its_inputs_dtype(dtype, tolerance):
    expected = lj.reference.q_values(DENSE.features, DATA, bonus_scale=0.5, ridge=0.1)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        found = jax.jit(plan)(DENSE.features.astype(dtype))
    assert {x.dtype for x in found} == {np.dtype(dtype)}
    np.testing.assert_allclose(found.q_values, expected, atol=tolerance)


def test_vmap_over_hyperparameters():
    ridges = jnp.array([0.01, 1.0])
    found = jax.jit(jax.vmap(lambda ridge: plan(ridge=ridge).q_values))(ridges)
    for q, ridge in zip(found, ridges.tolist(), strict=True):
        expected = lj.reference.q_values(DENSE.features, DATA, bonus_scale=0.5, ridge=ridge)
        np.testing.assert_allclose(q, expected, atol=1e-4)


@pytest.mark.parametrize("part", ["q_values", "weights", "bonus"])
@pytest.mark.slow
def test_exact_gradients_match_finite_differences(part):
    rng = np.random.default_rng(1)
    point = {"features": DENSE.features, "bonus_scale": 0.5, "ridge": 0.1}
    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(lambda x: jnp.sin(getattr(plan(**x), part)).sum()))
        gradient = both(point)[1]
        for name, value in point.items():
            step = 1e-7 * rng.normal(size=np.shape(value))
            up, down = (float(both(point | {name: value + sign * step})[0]) for sign in (1, -1))
            assert (up - down) / 2 == pytest.approx(np.vdot(gradient[name], step), 1e-5, 1e-14)


def test_an_all_zero_feature_row_has_finite_values_and_gradients():
    features = jnp.asarray(DENSE.features).at[0].set(0)
    total = jax.value_and_grad(lambda *x: plan(*x).q_values.sum(), (0, 1, 2))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(jax.jit(total)(features, 0.5, 0.1)))


@pytest.mark.parametrize("field", ["states", "actions", "next_states"])
@pytest.mark.parametrize("shift", [1, -1])
def test_an_index_past_either_end_gives_nan(field, shift):
    data = DATA._replace(**{field: getattr(DATA, field) + shift})
    found = lj.backward_value_iteration(DENSE.features, *data, bonus_scale=1, ridge=1)
    assert np.isnan(found.q_values).any()


def test_wrong_shapes_are_refused():
    with pytest.raises(AssertionError, match="shape"):
        lj.ridge_regression(np.ones((3, 2)), np.ones(4), 1.0)
    with pytest.raises(ValueError, match="ridge must be positive"):
        lj.ridge_regression(np.ones((3, 2)), np.ones(3), -1.0)
