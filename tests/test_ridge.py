"""The ridge regression on supplied vectors, against NumPy on the raw samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, history, sweep

import lsvi_jax as lj


def by_numpy(x, y, c, ridge, points):
    """Return the weights, the widths of `points` and log det(Σ/ridge), by least squares."""
    dim = x.shape[1]
    rows = np.concatenate([np.sqrt(c)[:, None] * x, np.sqrt(ridge) * np.eye(dim)])
    weights = np.linalg.lstsq(rows, np.pad(np.sqrt(c) * y, (0, dim)))[0]
    _, singular, basis = np.linalg.svd(rows, full_matrices=False)
    widths = np.linalg.norm(points @ basis.T / singular, axis=-1)
    return weights, widths, np.log(singular**2 / ridge).sum()


@pytest.mark.parametrize("x64", [False, True])
def test_a_stack_stays_accurate_on_rank_deficient_data(x64):
    rng, ridges = np.random.default_rng(0), np.float32([1e-4, 10])
    x = np.float32(rng.normal(size=(3000, 2, 3)) @ rng.normal(size=(3, 6)) / 4)
    y, c = np.float32(rng.random((2, 3000, 2)))
    c[::7], points = 0, np.float32(rng.normal(size=(2, 4, 5, 6)))

    def learn(ridge):
        empty = lj.Ridge.empty(6, ridge, steps=2)
        fit = jax.lax.scan(lambda fit, sample: (fit.add(*sample), None), empty, (x, y, c))[0]
        found = fit.weights, fit.width(points), fit.log_det, fit.predict(points)
        return *found, fit.at(1).width(x[1, 1])

    with jax.enable_x64(x64):
        found = jax.device_get(jax.vmap(jax.jit(learn))(ridges))
    assert {part.dtype for part in found} == {np.dtype(np.float64 if x64 else np.float32)}
    for i, h in np.ndindex(2, 2):
        data = *(np.float64(part[:, h]) for part in (x, y, c)), float(ridges[i])
        expected = by_numpy(*data, points[h])
        for ours, theirs in zip(found, (*expected, points[h] @ expected[0]), strict=False):
            np.testing.assert_allclose(ours[i, h], theirs, rtol=1e-6, atol=1e-6)
        if h == 1:
            np.testing.assert_allclose(found[4][i], by_numpy(*data, x[1, 1])[1], rtol=1e-6)


def test_by_hand_with_draws_and_a_derivative():
    fit = lj.Ridge.empty(2, 0.5).add([1, 1], 3, weight=2)  # Σ = [[2.5, 2], [2, 2.5]], b = (6, 6)
    np.testing.assert_allclose(fit.weights, [4 / 3, 4 / 3], rtol=1e-6)
    draws = jax.vmap(fit.draw)(jax.random.split(jax.random.key(0), 20000))
    np.testing.assert_allclose(np.cov(draws.T), np.linalg.inv([[2.5, 2], [2, 2.5]]), atol=0.04)

    def prediction(ridge):  # 3 / (1 + ridge)
        return lj.Ridge.empty(1, ridge).add([1], 3).predict([1])

    with pytest.raises(TypeError, match="float64 on"):
        jax.grad(prediction)(1.0)
    with jax.enable_x64():
        assert jax.jit(jax.grad(prediction))(1.0) == pytest.approx(-0.75)


def test_misuse_names_the_cause():
    with jax.enable_x64():
        one, stack = lj.Ridge.empty(2), lj.Ridge.empty(2, steps=3)
        for call, message in (
            (lambda: lj.Ridge.empty(2, 0), "must be positive"),
            (lambda: lj.Ridge.empty(2, [1, 2]), "one number"),
            (lambda: one.add(np.ones((5, 2)), np.ones(5)), r"one sample.*\(2,\)"),
            (lambda: stack.add(np.ones((3, 2)), np.ones(2)), r"y must have shape \(3,\)"),
            (lambda: stack.width(np.ones((4, 2))), r"\(3, \.\.\., 2\)"),
            (lambda: one.at(0), "makes a stack"),
        ):
            with pytest.raises(ValueError, match=message):
                call()
    with pytest.raises(ValueError, match="made with float64 on"):
        one.predict(np.ones(2))


class Rewards(lj.Algorithm):
    """Optimistic about each step's reward, from a regression that `update` scans over."""

    def init(self, task, *, episodes):
        return lj.Ridge.empty(task.dim, 1e-3, steps=task.horizon)

    def plan(self, task, fits, key):
        phi = jnp.broadcast_to(task.features_at(0), (task.horizon, *task.features_at(0).shape))
        return lj.Plan.from_q(fits.predict(phi) + 0.1 * fits.width(phi))

    def update(self, task, fits, seen, plan):
        def one(step):
            fit, x, reward = step
            return fit.add(x, reward, 1 / (1 + fit.width(x)))

        return jax.lax.map(
            one, (fits, task.features_at(0)[seen.states, seen.actions], seen.rewards)
        )


@pytest.mark.parametrize(
    "layout",
    ["lanes", *(pytest.param(x, marks=pytest.mark.slow) for x in ("serial", "tiled", "wide"))],
)
@pytest.mark.filterwarnings("error")
def test_in_a_sweep(layout):
    settings = {"keep": ["trajectories", "q_values"], "layout": layout}
    run = sweep(DENSE, Rewards(), episodes=20, seeds=2, **settings).sel(seed=1)
    s, a, r, _ = history(run)
    for h in range(DENSE.horizon):
        x, c = DENSE.features[s[:, h], a[:, h]], np.zeros(20)
        for k in range(20):
            c[k] = 1 / (1 + by_numpy(x, r[:, h], c, 1e-3, x[k])[1])
        weights, widths, _ = by_numpy(x, r[:, h], c, 1e-3, DENSE.features)
        expected = DENSE.features @ weights + 0.1 * widths
        np.testing.assert_allclose(run["q_values"][h], expected, atol=1e-5)


def test_a_step_or_a_size_out_of_range_is_refused():
    fits = lj.Ridge.empty(2, np.float32(4), steps=3).add(np.ones((3, 2)), np.arange(3.0))
    np.testing.assert_allclose(fits.at(-1).weights, [1 / 3, 1 / 3], rtol=1e-6)
    for step in (3, -4, np.int64(3), jnp.int32(3)):
        with pytest.raises(IndexError, match="step must be between -3 and 2"):
            fits.at(step)
    for sizes in ({"dim": 10**6}, {"dim": 1000, "steps": 10**6}):
        with pytest.raises(ValueError, match="above the limit"):
            lj.Ridge.empty(**sizes)
