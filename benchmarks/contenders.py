"""The implementations compared. Each maps (model, episodes, runs) to every run's final regret.

They import what they need when called, so that a process's memory is its contender's alone.
"""

import harness  # noqa: F401  (puts the yardsticks on the path)
import numpy as np
from workloads import BONUS_SCALE, RIDGE


def reference(model, episodes, runs):
    import lsvi_jax as lj

    mdp, settings = lj.LinearMDP(*model), {"bonus_scale": BONUS_SCALE, "ridge": RIDGE}
    curves = [lj.reference.run(mdp, episodes=episodes, seed=i, **settings)[0] for i in range(runs)]
    return np.array(curves)[:, -1]


def numpy(model, episodes, runs):
    import numpy_batched

    return numpy_batched.regret(model, episodes, runs, BONUS_SCALE, RIDGE).sum(axis=1)


def numba(model, episodes, runs):
    import numba_compiled

    return numba_compiled.regret(model, episodes, runs, BONUS_SCALE, RIDGE).sum(axis=1)


def sweep(model, episodes, runs):
    """`lj.sweep` with its defaults, from building the model to reading the result."""
    import jax.numpy as jnp

    import lsvi_jax as lj

    jnp.zeros(1).block_until_ready()  # too late now for any start-up setting to help
    agent = lj.LSVIUCB(BONUS_SCALE, RIDGE)
    result = lj.sweep(lj.LinearMDP(*model), agent, episodes=episodes, seeds=runs, progress=False)
    return result["regret"].values[:, -1]


CONTENDERS = {"reference": reference, "NumPy": numpy, "Numba": numba, "lj.sweep": sweep}
