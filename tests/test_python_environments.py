"""Gymnasium's environments played as simulators, and the counts kept for one-hot features."""

import dataclasses
import itertools
import os
import signal
import time

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import lsvi_jax as lj

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
H, AGENT = 4, lj.LSVIUCB(pooled=True)
SIZES = {"episodes": 12, "seeds": 3, "progress": False, "keep": ["trajectories"]}


class Ladder(gymnasium.Env):
    """Actions −1, 0 and 1 move on rungs 1 to 4. The top pays and ends, and time may run out."""

    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict(rung=spaces.MultiDiscrete([4], start=[1]))
    made, prize, on_step = [], 1.0, staticmethod(lambda env: None)

    def __init__(self):
        self.rung, self.seeds, self.closed = np.zeros(1, int), [], False
        self.made.append(self)

    def info(self):
        return {"action_mask": np.array([self.rung[0] > 1, 1, 1], np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.rung[0], self.left = self.np_random.integers(1, 3), self.np_random.integers(2, 7)
        return {"rung": self.rung}, self.info()

    def step(self, action):
        if not self.left or self.rung[0] == 4 or not self.info()["action_mask"][action + 1]:
            raise RuntimeError("the episode is over, or the action is forbidden")
        self.rung += action * (self.np_random.random() < 0.8)
        self.left, top = self.left - 1, self.rung[0] == 4
        reward = self.on_step(self) or np.float64(self.prize * top + 0.125)
        return {"rung": self.rung}, reward, top, not self.left, self.info()

    def close(self):
        self.closed = True


@pytest.fixture(scope="module")
def ladder():
    return lj.from_gymnasium(Ladder, horizon=H, max_reward=1.125)


@pytest.fixture(scope="module")
def usual(ladder):
    Ladder.made.clear()
    return lj.sweep(ladder, AGENT, **SIZES), list(Ladder.made)


def in_episode(monkeypatch, usual, seed, episode, happen):
    """Call `happen` in the steps of one episode."""
    chosen = [env for env in usual[1] if len(env.seeds) == 12][seed].seeds[episode - 1]
    monkeypatch.setattr(Ladder, "on_step", lambda _, env: env.seeds[-1] == chosen and happen())


def test_each_run_has_its_own_environment_and_records_what_that_gave(usual):
    result, made = usual
    own = [env for env in made if len(env.seeds) == 12]
    assert all(env.closed for env in made)
    assert len({seed for env in own for seed in env.seeds}) == 36
    for seed, episode in itertools.product(range(3), range(12)):
        kept, env = result.isel(seed=seed, episode=episode), Ladder()
        env.reset(seed=own[seed].seeds[episode])
        rewards = np.zeros(H)
        for h in range(H):
            assert kept["states_rung"][h] == env.rung[0]
            _, rewards[h], terminated, truncated, _ = env.step(int(kept["actions"][h]) - 1)
            if terminated or truncated:
                break
        np.testing.assert_array_equal(kept["rewards"], rewards)


def test_a_run_is_the_same_alone_and_in_any_tile(ladder, usual):
    Ladder.made.clear()
    alone = lj.run(ladder, AGENT, jax.random.key(2), episodes=12)["cumulative_reward"]
    np.testing.assert_array_equal(alone, usual[0]["cumulative_reward"][2])
    assert {env.closed for env in Ladder.made} == {True}


def test_a_time_limit_keeps_the_value_that_termination_ends():
    class Stay(gymnasium.Env):
        """Pays 1 and stops at once: action 0 by terminating, and action 1 by a time limit."""

        action_space, observation_space = spaces.Discrete(2), spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 1, action == 0, action == 1, {}

    env, agent = lj.from_gymnasium(Stay(), horizon=H), lj.LSVIUCB(0, 1e-6, pooled=True)
    plans = jax.vmap(lambda q: lj.Plan.from_function(env.task, lambda h, view: q))(jnp.eye(2))
    seen = jax.vmap(lambda plan: lj.play(env, plan, jax.random.key(0)))(plans)
    assert seen.rewards.tolist() == [[1, 0, 0, 0]] * 2
    state = agent.init(env.task, episodes=2)
    for i in range(2):
        state = agent.update(env.task, state, jax.tree.map(lambda x, i=i: x[i], seen))
    q = agent.plan(env.task, state, jax.random.key(0)).q(0, np.eye(2))
    np.testing.assert_allclose(q, [1, H], rtol=1e-4)


def test_an_exception_is_the_user_s_own_and_the_sweep_resumes(ladder, usual, tmp_path, played):
    with pytest.MonkeyPatch.context() as patch:
        in_episode(patch, usual, 1, 9, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError) as caught:
            lj.sweep(ladder, AGENT, **SIZES, out=tmp_path)
    assert "episode 9 of seed 1" in caught.value.__notes__[0]
    assert "step" in [entry.name for entry in caught.traceback]
    played.clear()
    assert lj.sweep(ladder, AGENT, **SIZES, out=tmp_path).equals(usual[0])
    assert sum(played) < 36


def test_ctrl_c_stops_the_environments(ladder, usual, monkeypatch, request):
    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        deadline = time.monotonic() + 60
        while ladder._host._failure is None and time.monotonic() < deadline:
            time.sleep(0.01)

    # A background shell ignores SIGINT, and its children inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    in_episode(monkeypatch, usual, 2, 3, interrupt)
    Ladder.made.clear()
    with pytest.raises(KeyboardInterrupt):
        lj.sweep(ladder, AGENT, **SIZES)
    assert [len(env.seeds) for env in Ladder.made[1:]] == [3, 3, 3]
    assert all(env.closed for env in Ladder.made)


def test_a_nan_fails_one_run(ladder, usual, monkeypatch):
    in_episode(monkeypatch, usual, 1, 5, lambda: np.nan)
    with pytest.warns(RuntimeWarning, match="1 of 3 runs"):
        result = lj.sweep(ladder, AGENT, **SIZES)
    assert result.isel(seed=[0, 2]).equals(usual[0].isel(seed=[0, 2]))


def test_an_edit_is_not_mixed_with_stored_runs(ladder, usual, monkeypatch, tmp_path):
    lj.sweep(ladder, AGENT, **SIZES, out=tmp_path)
    monkeypatch.setattr(Ladder, "prize", 0.5)
    with pytest.raises(ValueError, match="behaviour rewards differs"):
        lj.sweep(ladder, AGENT, **SIZES, out=tmp_path)


def test_a_horizon_beyond_the_time_limit_is_pointed_out(recwarn):
    env = gymnasium.wrappers.RecordEpisodeStatistics(
        gymnasium.make("Blackjack-v1", max_episode_steps=5)
    )
    lj.from_gymnasium(env, horizon=3, repeat=2)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="after 5 steps.*horizon=3"):
        lj.from_gymnasium(env, horizon=4, repeat=2)


def test_arguments_count_even_if_no_episode_shows_them():
    def arguments(limit, **options):
        env = gymnasium.make("Blackjack-v1", max_episode_steps=limit, **options)
        return lj.from_gymnasium(env, horizon=H)._host.arguments

    assert arguments(50) == arguments(50, render_mode="rgb_array", natural=False)
    assert arguments(60) != arguments(50) != arguments(50, natural=True)


def test_paying_more_than_max_reward_is_refused_but_luck_is_not(ladder, usual, monkeypatch):
    in_episode(monkeypatch, usual, 1, 5, lambda: 50.0)
    assert lj.sweep(ladder, AGENT, **SIZES)["cumulative_reward"][1, -1] > 50
    monkeypatch.setattr(Ladder, "on_step", lambda *_: 50.0)
    with pytest.raises(ValueError, match="max_reward"):
        lj.sweep(ladder, AGENT, **SIZES)


def test_an_environment_that_ignores_its_seed_or_remembers_is_noticed():
    def noisy():
        return wrappers.TransformReward(Ladder(), lambda r: np.random.default_rng().random())

    for make in (noisy, lambda: wrappers.NormalizeReward(Ladder())):
        with pytest.warns(RuntimeWarning, match="ignores the seed of reset or remembers"):
            lj.from_gymnasium(make, horizon=H)


def test_a_copy_s_wrapper_reads_the_copy():
    inner = Ladder()
    env = wrappers.TransformReward(inner, lambda r: float(inner.rung[0]))
    copy = lj.from_gymnasium(env, horizon=H)._host.make()
    copy.reset(seed=0)
    assert copy.step(0)[1] == copy.unwrapped.rung[0] > 0
    assert not inner.seeds


REFUSED = {
    "DiscretizeAction": "Pendulum-v1",
    "a new environment in each call": lambda one=Ladder(): one,  # noqa: B008
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_played_is_explained(message):
    with pytest.raises(ValueError, match=message):
        lj.from_gymnasium(REFUSED[message], horizon=H)


def test_the_command_line_names_a_feature_map():
    from lsvi_jax.cli.names import NamedProblem

    given = {"horizon": H, "features": "radial-basis", "feature_centres": 3, "repeat": 2}
    car = NamedProblem("gym:MountainCar-v0", given).make()
    assert (car._traced.dim, car.max_reward) == (27, 2)
    with pytest.raises(ValueError, match="feature_low and feature_high"):
        NamedProblem("gym:CartPole-v1", given).make()


@pytest.mark.parametrize("pooled", [False, True])
def test_counts_give_the_q_of_least_squares(pooled):
    """The moves fill several pages, and one state is met under different masks."""
    S, A, K, ridge, scale, forget = 20, 2, 400, 0.5, 0.3, 0.999 if pooled else None
    features, rng = lj.features.one_hot(S, A), np.random.default_rng(0)
    task = lj.envs.river_swim(2, H).task
    sizes = {"states": None, "dim": S * A, "action_dim": S, "slots": None}
    task = dataclasses.replace(task, **sizes, masked=True, one_hot=True)
    s, a, r = rng.integers(S, size=(K, H + 1)), rng.integers(A, size=(K, H)), rng.random((K, H))
    alive = np.arange(H + 1) < rng.integers(2, 3 * H, size=(K, 1))
    masks = np.array([[1, 1], [1, 0], [0, 1]], bool)[rng.integers(3, size=(K, H))]
    table = np.eye(S * A, dtype=np.float32).reshape(A, S, -1).swapaxes(0, 1)
    np.testing.assert_array_equal(table[3], features(3))
    phi = table[s] * alive[..., None, None]
    seen = lj.Trajectory(phi[:, :-1], a, r * alive[:, :-1], phi[:, 1:], next_available=masks)
    agent = lj.LSVIUCB(scale, ridge, pooled=pooled, discount=forget, cap=H)

    @jax.jit
    def learnt(seen):
        first = agent.init(task, episodes=K)
        state = jax.lax.scan(lambda x, one: (agent.update(task, x, one), None), first, seen)[0]
        return state.distinct, jax.vmap(agent.plan(task, state, jax.random.key(0)).q, (None, 0))(
            0, table
        )

    q, age = np.zeros((S, A)), (forget or 1) ** np.arange(K)[::-1, None]
    for h in reversed(range(H)):
        c = age * alive[:, :-1] * (pooled | (np.arange(H) == h))
        y = r + alive[:, 1:] * np.where(masks, q[s[:, 1:]], -np.inf).max(axis=2)
        n, squares, sums = (
            np.bincount((s[:, :-1] * A + a).ravel(), x.ravel(), S * A).reshape(S, A)
            for x in (c, c * age, c * y)
        )
        q = np.minimum(H, (sums + scale * np.sqrt(squares + ridge)) / (n + ridge))
    with jax.enable_x64():
        distinct, found = learnt(seen)
    np.testing.assert_allclose(found, q, rtol=1e-5)
    assert 256 < distinct.max() < alive[:, 1:].sum(axis=0)[: H if pooled else 1].sum()
