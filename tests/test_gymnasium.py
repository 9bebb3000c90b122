"""Gymnasium's tables: used with their reward wrappers, and only if the environment follows them."""

import itertools
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

import lsvi_jax as lj
from lsvi_jax.envs.gym import NotATableError, faithful_model

pytestmark = pytest.mark.filterwarnings("error")


def lake(slippery=False):
    return gymnasium.make("FrozenLake-v1", is_slippery=slippery)


def changed(kind=FrozenLakeEnv, step=None, reset=None, **options):
    """Return an environment of a subclass, which passes what it gives through a function."""

    class Changed(kind):
        def step(self, action):
            given = super().step(action)
            return step(self, *given) if step else given

        def reset(self, **settings):
            state, info = super().reset(**settings)
            self.s, self.steps = reset(self, state) if reset else state, itertools.count(1)
            return self.s, info

    return Changed(**options)


class Corridor(gymnasium.Env):
    """Action 1 moves on and action 0 goes back to the start. Its state is not called `s`."""

    def __init__(self, prize):
        self.prize, self.initial_state_distrib = prize, np.eye(20)[0]
        self.P = [[[(1, 0, 0, False)], [(1, (s + 1) % 20, s // 19, s == 19)]] for s in range(20)]

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place = action * (self.place + 1)
        return self.place % 20, self.prize * (self.place == 20), self.place == 20, False, {}


def test_a_toy_text_table_with_differing_actions_becomes_a_mask():
    def read(table):
        env = types.SimpleNamespace(P=table, initial_state_distrib=np.eye(len(table))[0])
        return lj.from_gymnasium(env, horizon=2)

    go, win = [(1.0, 1, 0.0, False)], [(1.0, 1, 5.0, True)]
    for mdp in map(read, ({0: {0: go}, 1: {0: go, 2: win}}, [[go], [go, [], win]])):
        assert mdp.available[0].tolist() == [[1, 0, 0], [1, 0, 1], [1, 1, 1]]
        assert lj.optimal_value(mdp) == 5
    with pytest.raises(ValueError, match="state 1 has no available action"):
        read({0: {0: go}, 1: {}})


def test_reward_wrappers_apply_from_the_inside_out_and_to_each_outcome():
    scaled = wrappers.TransformReward(lake(), lambda r: 10 * r - 1)
    assert lj.optimal_value(lj.from_gymnasium(scaled, horizon=20)) == 4  # five steps, then 9
    clipped = wrappers.ClipReward(wrappers.TimeLimit(scaled, 3), -0.5, 6)
    assert lj.optimal_value(lj.from_gymnasium(clipped, horizon=20)) == 3.5
    squared = wrappers.TransformReward(lake(slippery=True), lambda r: (3 * r) ** 2)
    assert lj.from_gymnasium(squared, horizon=20).rewards[0, 14, 2] == pytest.approx(9 / 3)


def test_the_environment_is_left_as_it_was():
    def states(read):
        env = wrappers.RecordEpisodeStatistics(wrappers.TransformReward(lake(True), abs))
        env.reset(seed=3)
        read(env)
        return [env.step(3)[0] for _ in range(20)], list(env.return_queue)

    assert states(lambda env: lj.from_gymnasium(env, horizon=20)) == states(id)


@pytest.mark.parametrize("kind", [FrozenLakeEnv, CliffWalkingEnv, TaxiEnv])
def test_code_that_changes_nothing_is_accepted(kind):
    own = lj.from_gymnasium(gymnasium.Wrapper(changed(kind)), horizon=20)
    assert own._identity == lj.from_gymnasium(kind(), horizon=20)._identity


def test_an_environment_with_steps_of_its_own_is_followed_to_its_far_end():
    assert lj.optimal_value(lj.from_gymnasium(Corridor(1), horizon=20)) == 1
    with pytest.raises(NotATableError, match="action 1 in state 19 paid 2"):
        faithful_model(Corridor(2), 20)


def shaped(env):
    return wrappers.TransformReward(env, lambda r: r + env.unwrapped.s)


def other_chances():
    env = changed()
    env.step = lambda a: FrozenLakeEnv.step(skewed, a)
    skewed, env.reset = FrozenLakeEnv(), lambda **settings: skewed.reset(**settings)
    for row in (row for rows in skewed.P.values() for row in rows.values() if len(row) == 3):
        row[:] = [(p, *x[1:]) for p, x in zip((0.25, 0.5, 0.25), row, strict=True)]
    return env


REFUSED = {
    "other rewards": lambda: changed(step=lambda env, s, r, *rest: (s, 10 * r - 1, *rest)),
    "one rare reward": lambda: changed(
        step=lambda env, s, r, *rest: (s, 2 * r, *rest), map_name="8x8"
    ),
    "a cost that grows": lambda: changed(
        step=lambda env, s, r, *rest: (s, r - (next(env.steps) > 15), *rest)
    ),
    "no ending": lambda: changed(step=lambda env, s, r, *rest: (s, r, False, False, {})),
    "its own time limit": lambda: changed(
        step=lambda env, s, r, end, *rest: (s, r, end, next(env.steps) == 9, {})
    ),
    "another start": lambda: changed(reset=lambda env, s: 2),
    "one of the starts": lambda: changed(TaxiEnv, reset=lambda env, s: 1),
    "other chances": other_chances,
    "rewards that read the state": lambda: shaped(lake()),
    "noisy rewards": lambda: wrappers.TransformReward(
        lake(), lambda r: r + np.random.default_rng().normal()
    ),
    "normalised rewards": lambda: wrappers.NormalizeReward(lake()),
    "other actions": lambda: wrappers.TransformAction(lake(), lambda a: 3 - a, None),
    "sticky actions": lambda: wrappers.StickyAction(lake(slippery=True), 0.05),
    "other observations": lambda: wrappers.FlattenObservation(lake()),
    "code that fails": lambda: wrappers.TransformReward(lake(), lambda r: 1 / float(r)),
    "no table": lambda: gymnasium.make("CartPole-v1"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_departs_from_the_table_is_not_read_as_one(name):
    with pytest.raises(NotATableError, match="cannot be read as a table"):
        faithful_model(REFUSED[name](), 20)


def test_what_departs_from_the_table_is_played():
    assert isinstance(lj.from_gymnasium(env_or_id=shaped(lake()), horizon=20), lj.Simulator)
