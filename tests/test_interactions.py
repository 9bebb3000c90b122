"""An experiment of the user's own, wherever an env can stand, and the two that are bundled."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from algorithms import PlainUCB
from support import (
    DENSE,
    RIVER,
    as_simulator,
    final,
    history,
    laid_out,
    random_history,
    sweep,
    table_of,
)

import lsvi_jax as lj
from lsvi_jax import reference
from lsvi_jax.interactions import Continuing, WarmStart
from lsvi_jax.results.pieces import Piece


class Guess(lj.Algorithm):
    """It names a number, and learns nothing. An interaction may ask anything of its agent."""

    number: float = 1.0

    def init(self, task, *, episodes):
        return 0

    def plan(self, task, state, key):
        return self.number

    def update(self, task, state, feedback, plan):
        return state + 1


class Target(lj.Interaction):
    """Round k costs the squared miss of the target, and k of each of two things."""

    target: float = 3.0
    prices: jax.Array = dataclasses.field(default_factory=lambda: np.array([1, 2]))
    noise: float = 0.0

    def init(self, agent, key, *, episodes):
        return {"agent": agent.init(None, episodes=episodes), "luck": jax.random.uniform(key)}

    def step(self, agent, state, key):
        guess = agent.plan(None, state["agent"], key) + self.noise * jax.random.normal(key)
        rounds = agent.update(None, state["agent"], None, None)
        amounts = {"miss": (guess - self.target) ** 2, "spent": rounds * self.prices}
        return state | {"agent": rounds}, amounts

    def report(self, agent, state):
        return {"rounds": state["agent"], "luck": state["luck"]}


class Episodic(lj.Interaction):
    mdp: lj.LinearMDP

    def init(self, agent, key, *, episodes):
        return agent.init(self.mdp.task, episodes=episodes)

    def step(self, agent, state, key):
        task, (planning, playing) = self.mdp.task, jax.random.split(key)
        plan = agent.plan(task, state, planning)
        seen = lj.play(self.mdp, plan, playing)
        regret = lj.optimal_value(self.mdp) - lj.policy_value(self.mdp, plan)
        return agent.update(task, state, seen, plan), {"regret": regret}


@pytest.mark.parametrize("layout", [None, "plain", "serial", "tiled", "wide"])
def test_totals_and_levels_worked_on_paper(layout):
    grid = {"target": [3, 5], "number": [1, 2]}
    result = sweep(Target(), Guess(), episodes=4, seeds=3, grid=grid, record_at=[2], layout=layout)
    assert result["spent"].dims == ("target", "number", "seed", "episode", "spent_axis_0")
    run = result.sel(target=5, number=2, seed=1)
    assert run["miss"].values.tolist() == [18, 36]
    assert run["spent"].values.tolist() == [[3, 6], [10, 20]]
    assert run["rounds"].values.tolist() == [2, 4]
    assert (run["miss"].dtype, run["rounds"].dtype.kind) == (np.float64, "i")
    assert (run["miss"].kind, run["rounds"].kind, run["episode"].long_name) == (
        "total",
        "level",
        "round",
    )
    assert set(result) == {"miss", "spent", "rounds", "luck", "failed"}
    assert len(np.unique(result["luck"])) == 3  # the seed decides, and not the grid


def test_resuming_a_family_and_lj_run_give_the_same_rounds(tmp_path, played):
    family = [Target(noise=1.0), Target(4.0, noise=1.0)]
    options = {"seeds": 2, "keep": ["state"], "out": tmp_path}
    sweep(family, Guess(), episodes=3, **options)
    resumed = sweep(family, Guess(), episodes=8, **options)
    assert sum(played) == 2 * 2 * 8
    xr.testing.assert_allclose(resumed, sweep(family, Guess(), episodes=8, seeds=2))
    assert len(np.unique(resumed["miss"].diff("episode"))) == 2 * 2 * 7
    alone = jax.jit(lambda env: lj.run(env, Guess(), jax.random.key(1), episodes=8))(family[0])
    np.testing.assert_allclose(alone["miss"], resumed["miss"][0, 1], rtol=1e-6)
    with pytest.raises(ValueError, match=r"model 1 target is 4\.0 there and 5\.0 here"):
        sweep([family[0], family[1].replace(target=5.0)], Guess(), episodes=8, **options)


def test_an_edit_to_an_interaction_is_noticed(tmp_path, monkeypatch):
    sweep(Target(), Guess(), episodes=2, seeds=1, out=tmp_path)
    monkeypatch.setattr(Target, "report", lambda *_: {"rounds": 7, "luck": 0.5})
    assert sweep(Target(), Guess(), episodes=2, seeds=1)["rounds"].values.tolist() == [[7, 7]]
    with pytest.raises(ValueError, match=r"behind Target\.report"):
        sweep(Target(), Guess(), episodes=2, seeds=1, out=tmp_path)


def test_a_key_in_a_field_and_a_failed_run():
    class Keyed(Target):
        key: jax.Array = None

        def report(self, agent, state):
            return {"drawn": jax.random.bits(self.key, dtype=jnp.uint32)}

    env = Keyed(key=jax.random.key(5))
    with pytest.warns(RuntimeWarning, match="1 of 2 runs met a NaN"):
        result = sweep(env, Guess(), episodes=2, seeds=1, grid={"number": [1, np.inf]})
    assert result["failed"].values.ravel().tolist() == [False, True]
    assert result["spent"][1].isnull().all()
    assert (result["drawn"] == int(jax.random.bits(env.key, dtype=jnp.uint32))).all()


def test_a_number_takes_the_type_of_its_field():
    class Halving(Target):
        place: int = 0

        def step(self, agent, state, key):
            return state, {"half": jnp.full_like(self.target, 0.5) * self.prices[self.place]}

    result = sweep(Halving(place=1.0), Guess(), episodes=1, seeds=1, grid={"target": [1, 2]})
    assert result["half"].values.ravel().tolist() == [1, 1]
    with pytest.raises(ValueError, match="place must be a whole number"):
        sweep(Halving(), Guess(), episodes=1, seeds=1, grid={"place": [0, 0.5]})
    with pytest.raises(ValueError, match="Halving are target, prices, noise, place"):
        sweep(Halving(), Guess(), episodes=1, seeds=1, grid={"palce": [0, 1]})


@pytest.mark.slow
def test_the_episodic_loop_rewritten_has_the_same_mean_regret():
    options = {"episodes": 60, "seeds": 2048, "record_at": [60]}
    own, ours = (final(sweep(env, lj.LSVIUCB(), **options)) for env in (Episodic(DENSE), DENSE))
    error = np.hypot(own.std(), ours.std()) / 2048**0.5
    assert abs(own.mean() - ours.mean()) < 4 * error < 0.05 * ours.mean()


class Scheduled(Episodic):
    def init(self, agent, key, *, episodes):
        state = super().init(agent, key, episodes=episodes)
        return state, agent.plan(self.mdp.task, state, key)

    def step(self, agent, both, key):
        (state, plan), task = both, self.mdp.task
        due = agent.replace().plan_is_due(task, state, plan)
        plan = jax.lax.cond(due, lambda: agent.plan(task, state, key), lambda: plan)
        return (agent.update(task, state, lj.play(self.mdp, plan, key), plan), plan), {"plans": due}


def test_a_schedule_is_honoured_or_refused():
    agent, options = lj.LSVIUCB(replan_every=4), {"episodes": 9, "seeds": 1, "layout": "plain"}
    assert sweep(Scheduled(DENSE), agent, **options)["plans"][0, -1] == 3
    jax.eval_shape(lambda: lj.run(Episodic(DENSE), lj.LSVIUCB(), jax.random.key(0), episodes=9))
    with pytest.raises(ValueError, match=r"schedule, which Episodic\.step would ignore"):
        sweep(Episodic(DENSE), agent, **options)

    class Stubborn(PlainUCB):
        def act(self, plan, step, state, key):
            return 0

    with pytest.raises(ValueError, match="its own `act`"):
        sweep(Episodic(DENSE), Stubborn(), **options)


def mistaken(**methods):
    return type("Mine", (Target,), methods)()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"env": lj.Interaction()}, r"no method `init`. Add def init\(self, agent, key"),
        ({"env": Target(target="far")}, r"Target\.target must hold.*lj\.static"),
        ({"env": mistaken(step=lambda self, state, key: 0)}, "signature must be step"),
        ({"env": mistaken(step=lambda self, agent, state, key: state)}, "and named amounts"),
        ({"env": mistaken(step=lambda s, a, state, key: (0, {}))}, "same structure as init's"),
        (
            {"env": mistaken(report=lambda s, a, state: {"x": int(s.target)})},
            r"Mine\.report.*static",
        ),
        ({"env": mistaken(report=lambda s, a, state: {"miss": 1})}, "both step and report"),
        ({"env": mistaken(report=lambda s, a, state: {"seed": 1})}, "has its own 'seed'"),
        ({"env": mistaken(report=lambda s, a, state: 1.0)}, "must return named arrays"),
        ({"keep": ["trajectories"]}, "Return it from `report`"),
        ({"observe": lambda episode: {}}, "Return it from `report`"),
        ({"env": [Target(), DENSE]}, "equal shapes"),
    ],
)
def test_a_mistake_is_explained_before_anything_compiles(change, message, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**{"env": Target(), "agent": Guess(), "episodes": 2, "seeds": 1} | change)
    assert not compilations


tune = functools.partial(lj.tune, episodes=1, budget=400, evaluation_runs=2, progress=False)


def test_tuning_moves_an_interaction_s_fields_only_when_they_are_named(tmp_path):
    tuned = tune(Target(), Guess(), measure="miss", out=tmp_path)
    assert list(tuned.bounds) == ["number"]
    assert tuned.agent.number == pytest.approx(3, rel=0.25)
    loaded = lj.load(tmp_path)
    xr.testing.assert_allclose(loaded.history, tuned.history)
    assert (loaded.agent.number, loaded.after, loaded.measure) == (
        tuned.agent.number,
        tuned.after,
        "miss",
    )

    far = tune(
        Target(),
        Guess(),
        measure="miss",
        maximize=True,
        fields=["target"],
        bounds={"target": (2, 6)},
    )
    assert (far.agent.number, far.parameters) == (1, {"target": 6})
    for measure, message in ((None, "one of luck, miss"), ("spent", "one number")):
        with pytest.raises(ValueError, match=message):
            tune(Target(), Guess(), measure=measure)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["driven", "jit"])
def test_the_gradient_of_a_measure_in_an_interaction_s_field(wrap):
    def miss(target):
        options = {"smoothing": {"target": 0.1}, "additive": ["target"], "measure": "miss"}
        key, given = jax.random.key(0), {"target": target}
        return lj.expected_regret(
            Target(), Guess(), key, episodes=2, runs=400, parameters=given, **options
        )

    value, slope = wrap(jax.value_and_grad(miss))(3.0)
    assert value == pytest.approx(2 * (4 + 0.01), rel=0.01)
    assert slope == pytest.approx(2 * 4, rel=0.25)


def test_a_study_over_an_interaction_s_field():
    problems, grid = {"aim": (Target(), {"target": [2, 3]})}, {"number": [1, 2, 3, 4]}
    options = {"episodes": 2, "seeds": 2, "measure": "miss", "progress": False}
    study = lj.compare(problems, {"guess": (Guess(), grid)}, **options)
    assert study.table["number"].tolist() == [2, 3]
    with pytest.raises(ValueError, match="would change the interaction"):
        lj.compare({"aim": Target()}, {"cheat": (Guess(), {"target": [1, 2]})}, **options)


def test_a_warm_start_plans_as_the_reference_does_from_the_log_and_its_own_episodes():
    log, agent = random_history(DENSE, 12), lj.LSVIUCB(bonus_scale=0.2, ridge=0.1)
    run = sweep(
        WarmStart(DENSE, log), agent, episodes=3, seeds=1, keep=["trajectories", "q_values"]
    )
    both = reference.History(*map(np.concatenate, zip(log, history(run.sel(seed=0)), strict=True)))
    expected = lj.backward_value_iteration(DENSE.features, *both, bonus_scale=0.2, ridge=0.1)
    np.testing.assert_allclose(run["q_values"][0], expected.q_values, atol=1e-3)


@pytest.mark.slow
def test_a_log_for_each_seed():
    logs = sweep(DENSE, lj.EpsilonGreedy(1.0), episodes=12, seeds=2, keep=["trajectories"])
    options = {"episodes": 5, "layout": "plain"}
    each = sweep(WarmStart(DENSE, logs), lj.LSVIUCB(), seeds=2, **options)
    second = sweep(WarmStart(DENSE, history(logs.sel(seed=1))), lj.LSVIUCB(), seeds=[1], **options)
    np.testing.assert_allclose(each["regret"].sel(seed=[1]), second["regret"], rtol=1e-6)
    with pytest.raises(ValueError, match="two seeds would share one of the 2 logs"):
        sweep(WarmStart(DENSE, logs), lj.LSVIUCB(), seeds=3, **options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda log: log[:3], "the four arrays"),
        (lambda log: [x[:, :2] for x in log], "H = 4"),
        (lambda log: log._replace(actions=log.actions + 3), "step 0 of episode 0.*3 actions"),
        (lambda log: log._replace(states=log.states * 0 - 1), "padded episodes"),
    ],
)
def test_a_log_that_does_not_fit(spoil, message):
    with pytest.raises((TypeError, ValueError), match=message):
        WarmStart(DENSE, spoil(random_history(DENSE, 2)))


def test_a_log_s_dimensions_are_read_by_name():
    log = [x.reshape(2, 3, -1) for x in random_history(DENSE, 6)]
    names, dims = reference.History._fields, ("seed", "episode", "step")
    logs = xr.Dataset({name: (dims, x) for name, x in zip(names, log, strict=True)})
    for given in (
        logs.transpose("episode", "seed", "step"),
        logs.rename(episode="trial").transpose("step", "trial", "seed"),
        logs.assign(rewards=logs["rewards"].T),
        [logs[name].T for name in names],
    ):
        np.testing.assert_array_equal(WarmStart(DENSE, given).log, log)
    for given in (logs.isel(episode=0), logs.expand_dims("ridge")):
        with pytest.raises(ValueError, match="dimensions must be episode and step"):
            WarmStart(DENSE, given)


def test_a_log_with_a_forbidden_action():
    log, allowed = random_history(DENSE, 2), np.ones((4, 5, 3), bool)
    allowed[2, log.states[1, 2], log.actions[1, 2]] = False
    mdp = lj.from_tables(table_of(DENSE), DENSE.rewards, available=allowed)
    with pytest.raises(ValueError, match="step 2 of episode 1 of the log plays a forbidden"):
        WarmStart(mdp, log)
    traced = jax.jit(lambda log: WarmStart(mdp, log).log.rewards)(log)
    assert np.argwhere(np.isnan(traced)).tolist() == [[1, 2]]


def test_a_simulator_s_log_is_checked_like_a_finite_model_s():
    env = as_simulator(DENSE, available=lambda s, h: jnp.ones(3, bool))
    s, a, r, s_next = random_history(DENSE, 2)
    masks = np.ones((2, 4, 3), bool)
    log = lj.Trajectory(DENSE.features[s], a, r, DENSE.features[s_next], next_available=masks)
    assert WarmStart(env, log._asdict() | vars(log)).log.next_available.all()
    for change, message in (
        ({"actions": a + 1}, "3 actions, counted from 0"),
        ({"actions": np.where(np.arange(4) < 3, a, -1)}, "step 3 of episode 0 .* 3 actions"),
        ({"actions": a + 0.5}, "actions must be integers"),
        ({"actions": np.ma.masked_equal(a, 0)}, "masked entries"),
        ({"rewards": r * np.nan}, "reward that is not finite"),
        ({"rewards": r[:, :1]}, "rewards must have shape"),
        ({"next_states": log.states * np.nan}, "features that are not finite"),
        ({"next_available": ~masks}, "step 1 of episode 0 of the log plays a forbidden action"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            WarmStart(env, log.replace(**change))


def test_a_stream_goes_on_from_where_it_was_and_counts_steps(tmp_path):
    # A ring of three states that pay 0, 0.3 and 0.9. Action 1 moves on too, but pays nothing.
    moves = np.repeat(np.roll(np.eye(3), 1, axis=1)[:, None], 2, axis=1)
    rewards = np.array([[0, 0], [0.3, 0], [0.9, 0]])
    ring = Continuing(lj.from_tables(moves, rewards, horizon=2, reward_noise=1.0))
    options = {"seeds": 2, "keep": ["trajectories", "state"], "out": tmp_path, "layout": "plain"}
    sweep(ring, lj.EpsilonGreedy(1.0), episodes=2, **options)
    run = sweep(ring, lj.EpsilonGreedy(1.0), episodes=5, **options).sel(seed=1)
    assert run["states"].values.ravel().tolist() == [0, 1, 2] * 3 + [0]
    assert run["steps"].values.tolist() == [2, 4, 6, 8, 10]
    means = rewards[run["states"], run["actions"]].sum(axis=1).cumsum()
    np.testing.assert_allclose(run["regret"], 0.4 * run["steps"] - means, atol=1e-6)


def test_a_stream_s_memory_does_not_grow_with_the_steps():
    stream = Continuing(lj.envs.river_swim(horizon=1))
    for agent in (lj.LSCVIUCB(), lj.LSVIUCB(pooled=True)):
        short, long = (laid_out(stream, agent, steps, 1)[0] for steps in (10**4, 2 * 10**9))
        assert short.footprint(0, 0).state == long.footprint(0, 0).state < 4000
        assert len(long.recorded) < 1500


def test_a_stream_is_judged_by_the_gain_of_its_own_start():
    # States 0 and 1 swap for ever and pay 0 and 1. State 2 pays 0.2 and is never left.
    moves, rewards = np.eye(3)[[1, 0, 2]][:, None], [0, 1, 0.2]
    starts = [lj.from_tables(moves, rewards, initial=np.eye(3)[s], horizon=1) for s in (0, 2)]
    streams = list(map(Continuing, starts))
    result = sweep(streams, lj.EpsilonGreedy(), episodes=4, seeds=1, layout="plain")
    np.testing.assert_allclose(result["regret"][:, 0], [[0.5, 0, 0.5, 0], [0] * 4], atol=1e-6)


@pytest.mark.slow
def test_a_tuning_of_a_stream_counts_steps():
    tuned = tune(Continuing(RIVER), lj.LSCVIUCB(), episodes=50, budget=8, fields="bonus_scale")
    assert "after 1,000 steps" in str(tuned)


def test_a_stream_needs_a_stationary_finite_model():
    with pytest.raises(ValueError, match=r"same at every step|stationary"):
        Continuing(DENSE)
    with pytest.raises(TypeError, match="finite model"):
        Continuing([RIVER])


def test_a_subclass_of_a_bundled_interaction_keeps_its_own_report():
    class Counted(Continuing):
        def report(self, agent, state):
            return {"one": 1}

    options = {"episodes": 6, "seeds": 1, "layout": "plain"}
    found = sweep(Counted(RIVER), lj.LSVIUCB(replan_every=2), **options)
    assert set(found) == {"one", "regret", "cumulative_reward", "failed"}
    total = found["regret"] + found["cumulative_reward"]
    np.testing.assert_allclose(total[0], lj.optimal_gain(RIVER) * found["steps"], rtol=1e-6)


class Narrow(lj.Interaction):
    """It counts its rounds in types that NumPy's files do not have."""

    def init(self, agent, key, *, episodes):
        kinds = "bfloat16", "float8_e5m2", "float8_e4m3fn"
        return {kind: jnp.array([-3, 0], kind) for kind in kinds}

    def step(self, agent, state, key):
        return {k: (x.astype(jnp.float32) + 1).astype(k) for k, x in state.items()}, {"rounds": 1}

    def report(self, agent, state):
        return state | {"int4": state["bfloat16"].astype("int4")}


def test_narrow_numbers_resume_and_are_kept(tmp_path, played):
    for episodes in (2, 4):
        stored = sweep(Narrow(), Guess(), episodes=episodes, seeds=2, keep=["state"], out=tmp_path)
    assert sum(played) == 2 * 4
    for result in (stored, sweep(Narrow(), Guess(), episodes=4, seeds=2)):
        for kind in ("bfloat16", "float8_e5m2", "float8_e4m3fn", "int4"):
            assert result[kind].values.tolist() == [[[-2, 1], [-1, 2], [0, 3], [1, 4]]] * 2
            assert result[kind].dtype == (np.int8 if kind == "int4" else np.float32)
            assert lj.summary(result, measure=kind)["final"].tolist() == [1, 4]
    released = np.frombuffer(b"\x80\x3f\x00\x40", "V2")  # as 0.2.0 stored the bfloat16 1 and 2
    assert Piece(np.arange(2), records={"x": released}).records["x"].tolist() == [1, 2]
