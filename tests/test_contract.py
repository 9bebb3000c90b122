"""What every built-in agent promises, in a sweep and in a loop of the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, RIVER, as_simulator, final, sweep

import lsvi_jax as lj
from lsvi_jax.cli.names import AGENTS
from lsvi_jax.primitives.precision import float64_scope

TABLE = lj.envs.river_swim(3, 3)
MASKED = lj.from_tables(np.full((2, 2, 2), 0.5), [[0, 1], [1, -np.inf]], horizon=2)
SIMULATOR = as_simulator(DENSE)
SPECIAL = {
    "linucb": (lj.LinUCB(), lj.envs.random_linear(2, 3, 2, 1)),
    "decoder-ucb": (
        lj.DecoderUCB(round_length=2, slots=4, train_steps=2),
        lj.envs.rotated_lock(horizon=2, actions=2),
    ),
}
CASES = {name: SPECIAL.get(name) or (kind(), RIVER) for name, kind in AGENTS.items()}
KEY = jax.random.key(0)


def test_no_agent_is_left_out():
    public = (getattr(lj, name) for name in lj.__all__)
    agents = {x for x in public if isinstance(x, type) and issubclass(x, lj.Algorithm)}
    assert agents - {lj.Agent, lj.Algorithm} == {type(agent) for agent, _ in CASES.values()}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_passes_the_check_and_can_be_tuned(name):
    agent, model = CASES[name]
    lj.check_algorithm(agent, model)
    tuned = lj.tune(model, agent, episodes=20, budget=8, evaluation_runs=4, progress=False)
    assert np.isfinite(tuned.change.mean)
    assert type(tuned.agent) is type(agent)
    assert tuned.bounds
    assert all(np.isfinite(tuned.history[f"{field}_slope"][:-1]).all() for field in tuned.bounds)


def test_decoder_ucb_s_whole_numbers_are_never_smoothed():
    agent, model = CASES["decoder-ucb"]
    sizes = {"episodes": 4, "runs": 4}
    found = jax.eval_shape(lambda key: lj.estimate_regret(model, agent, key, **sizes), KEY)
    assert set(found.gradient) == {"bonus_scale", "ridge", "learning_rate"}


@pytest.mark.slow
def test_what_an_agent_does_not_have_is_nan_beside_one_that_has_it(tmp_path):
    agents = {"linear": lj.LSVIUCB(), "counts": lj.UCBVI()}
    options = {"episodes": 2, "seeds": 1, "keep": ["snapshots"], "layout": "plain"}
    sweep(TABLE, agents, out=tmp_path, **options)
    for result in (lj.load(tmp_path), sweep(TABLE, agents, **options)):
        assert np.isfinite(result["bonus_snapshots"].sel(agent="linear")).all()
        assert np.isnan(result["bonus_snapshots"].sel(agent="counts")).all()


def episodes_for(task, count=6):
    """Return made-up data, with the observations that a simulator's task asks for."""
    rng, steps = np.random.default_rng(0), (count, task.horizon)

    def uniform(*shape):
        return rng.random((2, *steps, *shape), np.float32)

    states = uniform(task.actions, task.dim) / 2
    states = states if task.states is None else rng.integers(task.states, size=(2, *steps))
    seen = [None, None] if task.observation is None else uniform(*task.observation.shape)
    actions = rng.integers(task.actions, size=steps)
    extras = dict(zip(("observations", "next_observations"), seen, strict=True))
    return lj.Trajectory(states[0], actions, uniform()[0], states[1], **extras)


def driven(agent, task):
    """The same loop for every agent. Return Q in each episode's first state, and more."""

    def episode(state, seen):
        plan = agent.plan(task, state, KEY)
        observation = None if task.observation is None else seen.observations[0]
        action = agent.act(plan, 0, seen.states[0], KEY, observation=observation)
        q = plan.q(0, plan.view(seen.states[0], None, observation))
        state = agent.update(task, state, seen, plan)
        return state, (q, action, agent.plan_is_due(task, state, plan))

    def run(data):
        return jax.lax.scan(episode, agent.init(task, episodes=len(data.actions)), data)[1]

    return jax.jit(run)(episodes_for(task))


BY_HAND = {name: CASES[name] for name in ("psrl", "ucbvi", "linucb", "decoder-ucb")} | {
    "lsvi-ucb": (lj.LSVIUCB(ridge=1, replan_determinant=2), TABLE),
    "soft, masked": (lj.LSVIUCB(temperature=0.1), MASKED),
    "lmc-lsvi": (lj.LMCLSVI(), SIMULATOR),
    "lsvi-ucb++": (lj.LSVIUCBPlusPlus(ridge=0.1), SIMULATOR),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_HAND)
def test_by_hand_float64_may_be_off(name):
    agent, model = BY_HAND[name]
    with float64_scope():  # as in a sweep
        expected = driven(jax.tree.map(jnp.asarray, agent), model.task)
    for found, wanted in zip(driven(agent, model.task), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_a_state_crosses_from_one_float64_setting_to_the_other():
    agent, task = lj.UCBVI(), TABLE.task
    episode = lj.Trajectory([0, 1, 2], [1, 1, 1], [0, 0, 0.5], [1, 2, 2])
    with jax.enable_x64():
        state = agent.init(task)
    assert state.reward_sums.dtype == np.float64
    state = agent.update(task, state, episode)
    with jax.enable_x64():
        assert agent.plan(task, state, KEY).q_values[2, 2, 1] == pytest.approx(0.5 + 0.1)
    with pytest.raises(TypeError, match="update needs the plan"):
        lj.LMCLSVI().update(task, None, episode)
    with pytest.raises(TypeError, match=r"learns from one lj\.Trajectory"):
        agent.update(task, state, (episode, "costs"))


def test_an_update_without_the_plan_and_a_misnamed_hook_are_refused():
    class Mine(lj.LSVIUCB):
        def update(self, task, state, trajectory):
            return state

    with pytest.raises(TypeError, match=r"must be update\(self, task, state, trajectory, plan\)"):
        lj.sweep(lj.envs.river_swim(), Mine(), episodes=2, seeds=1, progress=False)
    with pytest.raises(TypeError, match="Override `_bonus_scales`"):
        type("Near", (lj.LSVIUCB,), {"bonus_scales": lambda self, task, data: 1})


def test_more_episodes_compile_nothing(compilations):
    agent, model = CASES["ucbvi"]
    sweep(model, agent, episodes=20, seeds=5)
    compilations.clear()
    sweep(model, agent, episodes=30, seeds=5)
    assert not compilations


def test_psrl_stays_finite_under_vague_priors():
    grid = {"noise_count": [0.02, 1e-30], "concentration": [1, 1e-40]}
    agent = lj.PSRL(noise_count=1)
    result = sweep(lj.envs.deep_sea(6), agent, episodes=50, seeds=2, grid=grid)
    assert np.isfinite(final(result)).all()
