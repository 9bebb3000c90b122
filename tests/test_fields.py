"""What an agent's fields hold when they reach its methods, and which of them are smoothed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, final, random_history, sweep

import lsvi_jax as lj
from lsvi_jax import reference

H, S, A = DENSE.rewards.shape
LOG = lj.Trajectory(*(x[0] for x in random_history(DENSE, 1)))


class Scripted(lj.Algorithm):
    """Every field is used in a way that fails for an array of floats, or off the whole numbers."""

    log: Any = LOG
    pair: Any = (np.array([2, 0, 1]), np.ones(S))
    order: Any = None
    swap: Any = None
    period: int = 2
    scale: float = 1

    def init(self, task, *, episodes):
        return None

    def plan(self, task, state, key):
        order = jnp.where(~self.swap[0], self.order, self.order[::-1])
        actions = order[self.pair[0][self.log.actions]] * (self.period == 2)
        return lj.Plan.from_q(
            self.scale * jax.nn.one_hot(actions, A)[:, None] * self.pair[1][:, None]
        )

    def update(self, task, state, trajectory, plan):
        return state


AGENT = Scripted(order=np.array([1, 2, 0], np.int8), swap=np.array([False]))


def loss_of(order):
    actions = np.array(order)[np.array([2, 0, 1])[LOG.actions]]
    return reference.regret(DENSE, np.broadcast_to(np.eye(A)[actions][:, None], (H, S, A)))


def test_what_a_field_becomes():
    agent = jax.tree.map(np.asarray, AGENT)
    assert (type(agent.log), type(agent.pair)) == (lj.Trajectory, tuple)
    kinds = [x.dtype for x in (agent.log.states, agent.order, agent.swap, agent.scale)]
    assert kinds == [LOG.states.dtype, np.int8, bool, np.float64]
    for spelt in ((1, 2.0), [1, 2], ((1, 2), (3, 4)), [np.ones(2), np.ones(2)], np.ones(2, "f4")):
        assert Scripted(pair=spelt).pair.dtype == np.float64
    assert set(Scripted(pair={"a": 1, "b": np.ones(2)}).pair) == {"a", "b"}
    with pytest.raises(TypeError, match=r"pair must hold real numbers.*lj\.static"):
        Scripted(pair=(np.ones(2), "text"))
    with pytest.raises(ValueError, match="'log', which is a Trajectory"):
        sweep(DENSE, AGENT, episodes=1, seeds=1, grid={"log": [1, 2]})


def test_fields_arrive_as_given_and_are_stored_and_compared(tmp_path):
    orders = [[1, 2, 0], [0, 1, 2]]
    settings = {"episodes": 10, "seeds": 1, "grid": {"order": orders}, "out": tmp_path}
    for _ in range(2):
        result = final(sweep(DENSE, AGENT, **settings)).squeeze("seed")
        np.testing.assert_allclose(result, [10 * loss_of(x) for x in orders], rtol=1e-5)
    with pytest.raises(ValueError, match="log actions"):
        sweep(DENSE, AGENT.replace(log=LOG._replace(actions=(LOG.actions + 1) % A)), **settings)


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.slow)])
def test_only_real_numbers_are_smoothed(wrap):
    def regret(agent):
        return lj.expected_regret(DENSE, agent, jax.random.key(0), episodes=10, runs=2)

    value, slopes = wrap(jax.value_and_grad(regret, allow_int=True))(AGENT)
    assert value == pytest.approx(10 * loss_of([1, 2, 0]), rel=1e-5)
    assert (slopes.period, slopes.scale) == (0, 0)


def test_whole_numbers_are_not_tuned():
    with pytest.raises(ValueError, match="'round_length' cannot be tuned"):
        lj.tune(
            lj.envs.rotated_lock(), lj.DecoderUCB(), episodes=1, budget=8, fields="round_length"
        )
