"""The products and draws inside the compiled loop, over many shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lsvi_jax.backends.tuned import FORMS
from lsvi_jax.kernels import policy, sampling
from lsvi_jax.kernels.ridge import table_variances
from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.primitives.products import inner, matvec, vecmat
from lsvi_jax.primitives.replaceable import replaced

EXTREMES = np.array([0, 1, 2**31, 2**32 - 2, 2**32 - 1], np.uint32)


@pytest.fixture(autouse=True, params=["plain", "serial"])
def _forms(request):
    with float64_scope(), replaced(FORMS.get(request.param, {})):
        yield


@pytest.mark.parametrize("count", [1, 2, 16, 17, 41, 100, 331])
def test_products_match_numpy(count):
    rng = np.random.default_rng(count)
    x, stacks, steps = (
        rng.normal(size=(2, count)),
        rng.normal(size=(2, 3, count, 5)),
        np.array([2, 0]),
    )

    @jax.jit
    def products(x, stacks, steps):
        return (
            vecmat(x[0], stacks[0], steps[0]),
            matvec(stacks[0].swapaxes(1, 2), x[0], steps[0]),
            inner(x[0], x[1]),
            jax.vmap(vecmat, (0, None, None))(x, stacks[0], steps[0]),
            jax.vmap(vecmat)(x, stacks, steps),
        )

    one = x[0] @ stacks[0, 2]
    expected = one, one, x[0] @ x[1], x @ stacks[0, 2], [one, x[1] @ stacks[1, 0]]
    for found, value in zip(products(x, stacks, steps), expected, strict=True):
        np.testing.assert_allclose(found, value, atol=1e-12)


@pytest.mark.parametrize("dim", [1, 7, 13, 40])
def test_table_variances(dim):
    rng = np.random.default_rng(dim)
    root, columns = rng.normal(size=(dim, dim)), rng.normal(size=(dim, 9)).astype(np.float32)
    expected = ((root @ columns) ** 2).sum(axis=0)
    np.testing.assert_allclose(
        jax.jit(lambda *x: table_variances(*x))(root, columns), expected, rtol=1e-4
    )


@pytest.mark.parametrize("size", [3, 8, 9, 17, 100, 300])
def test_draws_invert_the_distribution_and_avoid_impossible_outcomes(size):
    rng = np.random.default_rng(size)
    possible = rng.random(size) < 0.6
    possible[[0, 1, -1]] = False, True, False
    factors, weights = rng.random((1, 3, size)) * possible, rng.dirichlet(np.ones(3))
    cdf, tree = (weights @ factors[0]).cumsum(), sampling.search_tree(factors.cumsum(axis=2))
    u = sampling.unit_interval(jnp.append(EXTREMES, rng.integers(2**32, size=500, dtype=np.uint32)))
    expected = np.searchsorted(cdf, u * cdf[-1], side="right")
    assert possible[expected].all()
    for draw in (
        lambda u: sampling.draw(cdf, u),
        lambda u: sampling.draw_mixed(tree, 0, weights, u),
    ):
        np.testing.assert_array_equal(jax.jit(jax.vmap(draw))(u), expected)


@pytest.mark.parametrize("actions", [4, 32, 40])
@pytest.mark.parametrize("epsilon", [None, 0.25])
def test_a_policy_is_uniform_over_its_best_actions(actions, epsilon):
    q = jnp.zeros(actions).at[1].set(1).at[2].set(1 - 1e-7)
    best, share = policy.greedy(q, jnp.float32(1e-6)).best, epsilon and jnp.float32(epsilon)
    choose = jax.jit(jax.vmap(lambda u: policy.choose(best, actions, u, share, None)))
    chosen = choose((np.arange(1280) + 0.5) / 1280)
    expected = (1 - (epsilon or 0)) * (q > 0) / 2 + (epsilon or 0) / actions
    np.testing.assert_allclose(np.bincount(chosen, minlength=actions) / 1280, expected, atol=1e-6)
