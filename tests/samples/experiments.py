"""The experiments stored beside this file. Released samples are never remade."""

import jax
import jax.numpy as jnp
import numpy as np

import lsvi_jax as lj

_SHARED = {
    "agent": {
        "every": lj.LSVIUCB(0.5, 1, cap=0.3),
        "rare": lj.RLSVI(0, replan_determinant=2),
        "fixed": lj.EpsilonGreedy(replan_every=3),
    },
    "seeds": 2,
    "keep": ["state"],
}
_FEATURES = [[[1, 0], [0.5, 0.5]], [[0, 1], [0.5, 0.5]]]
# Each was stored at 5 episodes.
EXPERIMENTS = {
    "dense": _SHARED | {"env": lj.LinearMDP(_FEATURES, [[1, 0], [0, 1]], [0.25, 1], horizon=2)},
    "one_hot": _SHARED | {"env": lj.envs.river_swim(4, 3)},
    "simulator": _SHARED
    | {
        "env": lj.Simulator(
            lambda key: jax.random.bernoulli(key, jnp.float32(0.5)).astype(jnp.int32),
            lambda key, state, action, h: (action, state == action, False),
            lj.features.one_hot(2, 2),
            horizon=2,
        )
    },
}


def _rows(seed, *shape):
    """Return probability rows from whole numbers, which are the same on every machine."""
    weights = np.random.RandomState(seed).randint(1, 10, shape).astype(float) ** 4
    return weights / weights.sum(axis=-1, keepdims=True)


def _reset(key):
    return jax.random.uniform(key, (), jnp.float32)


def _step(key, x, action, h):
    u = jax.random.uniform(key, (), jnp.float32)
    moved = jnp.where(action == 1, (x + u + 1) / 3, x * u)
    return moved, jnp.where(action == 1, x * x, 0.25), u < 0.125


def _features(x, h):
    return jnp.kron(
        jnp.eye(2, dtype=jnp.float32), jnp.stack([x * x, 2 * x * (1 - x), (1 - x) ** 2])
    )


# 335 pairs: three blocks of features, and one pair of padding.
_BLOCKS = lj.LinearMDP(_rows(0, 67, 5, 16), _rows(1, 16, 67), _rows(2, 16, 2)[:, 0], horizon=3)
_CROWD = lj.LinearMDP(_rows(5, 260, 2, 3), _rows(6, 3, 260), _rows(7, 3, 2)[:, 0], horizon=3)
_TABLE = lj.from_tables(_rows(3, 10, 3, 10), _rows(4, 10, 3), horizon=4)
_WALK = lj.Simulator(_reset, _step, _features, horizon=3)
_FINITE = {"seeds": 2, "keep": ["state", "q_values", "switches"]}

# Each is (the sweep, the episodes stored, the episodes that the release then continued to).
# No stored count is one at which a scheduled agent replans, so its standing plan matters.
LARGE = {
    "blocks": (
        _FINITE
        | {
            "env": _BLOCKS,
            "agent": {
                "tracked": lj.LSVIUCB(),
                "pooled": lj.LSVIUCB(pooled=True, replan_every=7),
                "deferred": lj.LSVIUCB(replan_growth=1.5),
                "determinant": lj.LSVIUCB(replan_determinant=2),
                "draws": lj.LSVIPHE(samples=3, replan_every=7),
            },
        },
        100,
        160,
    ),
    "many_states": (_FINITE | {"env": _CROWD, "agent": {"tracked": lj.LSVIUCB()}}, 100, 160),
    "slots": (
        _FINITE
        | {
            "env": lj.envs.river_swim(),
            "agent": {
                "uncapped": lj.LSVIUCB(cap=float("inf")),
                "pooled": lj.LSVIUCB(pooled=True, replan_determinant=2),
                "epsilon": lj.EpsilonGreedy(replan_every=7),
            },
        },
        100,
        160,
    ),
    "table": (
        _FINITE | {"env": _TABLE, "agent": {"growth": lj.RLSVI(replan_growth=1.5)}},
        100,
        160,
    ),
    # Three blocks of 256 episodes, and then a fourth.
    "history": (
        {
            "env": _WALK,
            "agent": {
                "tracked": lj.LSVIUCB(),
                "determinant": lj.LSVIUCB(replan_determinant=2),
                "draws": lj.LSVIPHE(samples=3, replan_every=7),
            },
            "seeds": 2,
            "keep": ["state"],
        },
        530,
        800,
    ),
}
# Stopped by Ctrl-C in the middle of their runs.
INTERRUPTED = {
    "stopped_blocks": _FINITE
    | {
        "env": _BLOCKS,
        "agent": lj.LSVIUCB(),
        "grid": {"bonus_scale": [0.3, 1]},
        "seeds": [7, 3, 11],
        "episodes": 400,
    },
    "stopped_history": LARGE["history"][0] | {"agent": lj.LSVIUCB(), "episodes": 800},
}
COMMANDS = {
    "tune": "tune river-swim --episodes 50 --budget 16 --evaluation-runs 4 --cap inf",
    "check": "check river-swim --episodes 30 --seeds 4",
}
