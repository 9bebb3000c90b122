"""An agent's own methods on features alone, as when a Gymnasium environment is driven by hand."""

import jax
import numpy as np
from support import DENSE, random_history

import lsvi_jax as lj
from lsvi_jax import reference


def test_the_steps_on_a_simulator_follow_the_reference_through_early_ends():
    # A last state without features stands for the end of an episode.
    features, data = np.pad(DENSE.features, ((0, 1), (0, 0), (0, 0))), random_history(DENSE, 30)
    ended = np.arange(5) > np.random.default_rng(0).integers(1, 5, size=(30, 1))
    data = data._replace(
        states=np.where(ended[:, :-1], 5, data.states),
        rewards=np.where(ended[:, :-1], 0, data.rewards),
        next_states=np.where(ended[:, 1:], 5, data.next_states),
    )
    idle = lambda key: 0, lambda key, s, a, h: (s, 0, False), lambda s, h: features[0]
    task, agent = lj.Simulator(*idle, horizon=4).task, lj.LSVIUCB(0.3, 0.1)
    state, key = agent.init(task, episodes=30), jax.random.key(0)
    for s, a, r, s_next in zip(*data, strict=True):
        state = agent.update(task, state, lj.Trajectory(features[s], a, r, features[s_next]))
    plan, act = agent.plan(task, state, key), jax.jit(agent.act)
    chosen = [[int(act(plan, h, phi, key)) for phi in features[:5]] for h in range(4)]
    q = reference.q_values(features, data, bonus_scale=0.3, ridge=0.1)
    np.testing.assert_array_equal(chosen, q[:, :5].argmax(axis=2))
    assert len(np.unique(chosen)) == 3
