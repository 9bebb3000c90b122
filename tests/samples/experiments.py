"""The sweeps stored beside this file, each for 5 episodes. Released samples are never remade."""

import jax
import jax.numpy as jnp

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
