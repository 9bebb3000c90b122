"""Features that give each action its own coordinates, for which Σ is kept in blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lsvi_jax as lj

BUMPS = lj.features.radial_basis([0], [1], 3, centres=2)


def idle(features, horizon=4):
    return lj.Simulator(lambda k: 0.5, lambda k, s, a, h: (s, 0, False), features, horizon=horizon)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (BUMPS, 2),
        (jax.jit(lambda s, h: jax.jit(BUMPS)(s * h)), 2),
        (lambda s, h: BUMPS(s) + 1, None),
        (lambda s, h: BUMPS(s)[::-1], None),
        (lambda s, h: jnp.where(h < 9, BUMPS(s), 1), None),  # no sample would show this
        (jax.jit(lambda s, h: jnp.ones((3, 6))), None),
    ],
)
def test_only_a_feature_map_s_own_result_counts(features, expected):
    assert idle(features).task.action_dim == expected


def test_the_limit_counts_one_block_for_each_action():
    wide = lj.features.from_function(lambda s: s * np.ones(512), 10)
    assert idle(wide, horizon=10).task.dim == 5120
    with pytest.raises(ValueError, match="above the limit"):
        _ = idle(lambda s, h: wide(s) + 1, horizon=10).task
