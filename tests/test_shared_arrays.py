"""The caller's float32 code and our float64 loops, on the same model and agent.

JAX remembers how it converted a NumPy array for as long as a traced program holds the result.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import random_history, sweep

import lsvi_jax as lj


def swept(mdp, agent):
    return sweep(mdp, agent, episodes=20, seeds=2, keep=["q_values"])["q_values"]


def diagnosed(mdp, agent):
    return lj.theory.diagnose(mdp, agent, episodes=20, seeds=2).to_dataarray()


def tuned(mdp, agent):
    sizes = {"episodes": 20, "budget": 16, "evaluation_runs": 4}
    return lj.tune(mdp, agent, fields=["step_scales"], progress=False, **sizes).agent.step_scales


@jax.enable_x64(True)
def stepped(mdp, agent):
    return agent.plan(mdp.task, agent.init(mdp.task), jax.random.key(0)).q_values


@jax.enable_x64(True)
def by_kernels(mdp, agent):
    settings = {"bonus_scale": agent.step_scales, "ridge": 0.1}
    plan = lj.backward_value_iteration(mdp.features, *random_history(mdp, 3), **settings)
    fit = lj.ridge_regression(np.eye(5, 4), mdp.initial, 0.1)
    bonus = lj.elliptical_bonus(mdp.features, fit.root, 1.0)
    return np.concatenate([plan.q_values.ravel(), fit.weights, bonus.ravel()])


def fresh():
    return lj.envs.random_linear(5, 3, 4, 4), lj.LSVIUCB(step_scales=[0.1, 0.2, 0.3, 0.7])


def close_over(mdp, agent):
    """Return the caller's own program, which reads every array within their reach."""
    public = [getattr(mdp, name) for name in dir(mdp) if not name.startswith("_")]
    arrays = [x for x in jax.tree.leaves((public, agent)) if isinstance(x, np.ndarray)]
    return jax.make_jaxpr(lambda: [jnp.asarray(x) + 1 for x in arrays])()


@pytest.mark.parametrize("job", [swept, diagnosed, tuned, stepped, by_kernels])
def test_arrays_that_the_caller_s_jit_has_seen_keep_their_precision(job):
    mdp, agent = fresh()
    program = close_over(mdp, agent)
    assert {x.dtype for x in program.out_avals if x.dtype.kind == "f"} == {np.dtype(np.float32)}
    np.testing.assert_array_equal(job(mdp, agent), job(*fresh()))
