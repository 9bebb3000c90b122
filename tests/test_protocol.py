"""Anyone's algorithm in a sweep: what works, what is honoured, and how mistakes are explained."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from algorithms import PlainUCB, Softmax
from support import DENSE, RIVER, as_simulator, final, history, random_history, sweep

import lsvi_jax as lj
from lsvi_jax import reference
from lsvi_jax.agents.fields import NON_NEGATIVE, POSITIVE, traced

SIZES = {"episodes": 40, "seeds": 3}
SIMULATOR = as_simulator(DENSE, optimal_value=lj.optimal_value(DENSE))


def loss_of(policy):
    return reference.regret(DENSE, np.broadcast_to(policy, DENSE.rewards.shape))


@pytest.mark.parametrize("mdp", [DENSE, pytest.param(RIVER, marks=pytest.mark.slow)], ids=repr)
def test_lsvi_ucb_from_public_names_matches_the_reference(mdp):
    keep, grid = ["trajectories", "q_values"], {"ridge": [1e-4, 1]}
    result = sweep(mdp, PlainUCB(), episodes=200, seeds=1, keep=keep, grid=grid)
    for ridge in grid["ridge"]:
        run = result.sel(ridge=ridge, seed=0)
        expected = reference.q_values(mdp.features, history(run), bonus_scale=0.3, ridge=ridge)
        np.testing.assert_allclose(run["q_values"], expected, atol=1e-4 * mdp.horizon)


@pytest.mark.slow
def test_the_same_class_serves_a_simulator_and_may_keep_its_plans():
    class Rare(PlainUCB):
        def plan_is_due(self, task, data, plan):
            return data.episodes % 3 == 0

    agents = {"mine": Rare(), "ours": lj.LSVIUCB(replan_every=3)}
    mine, ours = sweep(SIMULATOR, agents, **SIZES)["regret"]
    np.testing.assert_allclose(mine, ours, atol=1e-4)


class Fixed(lj.Algorithm):
    """A constant policy, whose regret the reference knows."""

    kind: str = lj.static(default="q")

    def init(self, task, *, episodes):
        return None

    def plan(self, task, state, key):
        q = jnp.broadcast_to(jnp.array([1.0, 3, 3]), (4, 5, 3))
        if self.kind == "function":
            return lj.Plan.from_function(task, lambda h, view: view.features[:, 0] + h)
        if self.kind == "probabilities":
            return lj.Plan.from_probabilities(q)
        return lj.Plan.from_q(q, epsilon=0.3)

    def update(self, task, state, trajectory, plan):
        return state


def test_each_kind_of_plan_is_played_and_scored():
    policies = {
        "q": np.array([0.1, 0.45, 0.45]),
        "probabilities": np.array([1, 3, 3]) / 7,
        "function": np.eye(3)[DENSE.features[..., 0].argmax(axis=1)],
    }
    result = sweep(DENSE, {kind: Fixed(kind) for kind in policies}, episodes=4000, seeds=1)
    for kind, policy in policies.items():
        run, loss = result.sel(agent=kind).isel(seed=0, episode=-1), loss_of(policy)
        assert run["regret"] == pytest.approx(4000 * loss, rel=1e-5)
        earned = run["cumulative_reward"] / 4000
        assert earned == pytest.approx(lj.optimal_value(DENSE) - loss, abs=0.02)


@pytest.mark.slow
def test_a_function_plan_on_a_simulator():
    regret = final(sweep(SIMULATOR, Fixed("function"), episodes=4000, seeds=1)).item()
    best = np.eye(3)[DENSE.features[..., 0].argmax(axis=1)]
    assert regret / 4000 == pytest.approx(loss_of(best), abs=0.02)


@pytest.mark.slow
def test_any_operation_in_every_layout_on_a_grid_and_through_a_checkpoint(tmp_path):
    settings = {"seeds": 3, "grid": {"offsets": [[0, 0, 0], [0, 9, 0]]}}
    plain = sweep(DENSE, Softmax(), episodes=30, layout="plain", **settings)
    for layout in ("serial", "lanes", "wide"):
        found = sweep(DENSE, Softmax(), episodes=30, layout=layout, **settings)
        xr.testing.assert_allclose(found, plain, rtol=1e-5)
    np.testing.assert_allclose(final(plain)[1], 30 * loss_of(np.eye(3)[1]), rtol=1e-2)
    for episodes in (10, 30):  # its state holds a key, and grows with the episodes
        stored = sweep(DENSE, Softmax(), episodes=episodes, keep="state", out=tmp_path, **settings)
    xr.testing.assert_allclose(stored, plain, rtol=1e-5)


@pytest.mark.slow
def test_a_class_of_one_s_own_can_be_tuned_and_differentiated():
    agent = PlainUCB(5.0, 0.1)
    assert lj.tune(DENSE, agent, episodes=200, budget=160, progress=False).change.high < 0
    slope = jax.grad(
        lambda a: lj.expected_regret(DENSE, a, jax.random.key(0), episodes=200, runs=64)
    )
    assert slope(agent).bonus_scale > 0


class NoPlanning(lj.LSVIUCB):
    def plan(self, task, state, key):
        return super().plan(task, self.init(task), key)


class NoLearning(lj.LSVIUCB):
    def update(self, task, state, trajectory, plan):
        return state


class Stubborn(lj.LSVIUCB):
    def act(self, plan, step, state, key):
        return (step + state) % 3


@pytest.mark.parametrize("kind", [NoPlanning, NoLearning, Stubborn])
@pytest.mark.slow
def test_an_overridden_method_is_honoured(kind):
    chosen = np.eye(3)[np.add.outer(range(4), range(5)) % 3]
    loss = loss_of(chosen if kind is Stubborn else 1 / 3)  # before any data, all actions tie
    np.testing.assert_allclose(final(sweep(DENSE, kind(), **SIZES)), 40 * loss, rtol=1e-5)


def test_the_released_hooks_keep_working():
    class Fading(lj.Agent):
        start: float = traced(default=3.0, valid=NON_NEGATIVE)
        ridge: float = traced(default=0.01, valid=POSITIVE)
        fades: bool = lj.static(default=True)

        def _bonus_scales(self, task, state, episode):  # enough without `_has_bonus`
            return self.start / (episode + 1) ** 0.25 if self.fades else self.start

    class Doubled(lj.LSVIUCB):
        def _bonus_scales(self, task, state, episode):
            return 2 * super()._bonus_scales(task, state, episode)

    class Shifted(lj.RLSVI):
        def _draw_weights(self, weights, noise, key):
            return super()._draw_weights(weights, noise, key) + 0.25

        def _random_share(self):
            return self.ridge

    data = random_history(DENSE, 1)
    for agent, settings in (
        (Fading(), {"bonus_scale": 3 / 2**0.25, "ridge": 0.01}),
        (Doubled(0.1, 1), {"bonus_scale": 0.2, "ridge": 1}),
        (
            Shifted(0, 0.5),
            {"bonus_scale": 0, "ridge": 0.5, "perturbations": np.full((4, 1, 4), 0.25)},
        ),
    ):
        episode = lj.Trajectory(*(x[0] for x in data))
        state = agent.update(DENSE.task, agent.init(DENSE.task), episode)
        plan = agent.plan(DENSE.task, state, jax.random.key(0))
        expected = reference.q_values(DENSE.features, data, **settings)
        np.testing.assert_allclose(plan.q_values, expected, atol=1e-5)
    assert (state.episodes, plan.epsilon) == (1, 0.5)


def test_a_user_s_vmap_is_one_batch_and_no_loop_over_runs():
    task, ridges, data = DENSE.task, jnp.geomspace(1e-4, 1, 7), random_history(DENSE, 7)

    def learn(ridge, episode):
        agent = lj.LSVIUCB(ridge=ridge)
        state = agent.update(task, agent.init(task), lj.Trajectory(*episode))
        return agent.plan(task, state, jax.random.key(0)).q_values

    program = jax.jit(jax.vmap(learn)).trace(ridges, tuple(data))
    assert "length=4" in str(program.jaxpr)
    assert "length=7" not in str(program.jaxpr)
    found = program.lower().compile()(ridges, tuple(data))
    for i in (0, 6):
        one = reference.History(*(x[i : i + 1] for x in data))
        expected = reference.q_values(DENSE.features, one, bonus_scale=0.3, ridge=float(ridges[i]))
        np.testing.assert_allclose(found[i], expected, atol=1e-4)


@pytest.mark.slow
def test_without_jit_the_methods_see_numbers():
    seen = []

    class Talkative(PlainUCB):
        def update(self, task, data, trajectory, plan):
            if not isinstance(data.episodes, jax.core.Tracer):
                seen.append(int(data.episodes))
            return super().update(task, data, trajectory, plan)

    with jax.disable_jit():
        slow = sweep(DENSE, Talkative(), episodes=3, seeds=2)
        diagnosis = lj.theory.diagnose(DENSE, lj.LSVIUCB(), episodes=2, seeds=1)
    assert seen == [0, 1, 2] * 2
    xr.testing.assert_allclose(slow, sweep(DENSE, lj.LSVIUCB(), episodes=3, seeds=2))
    assert diagnosis["residual"].max() < 1e-4


def broken(**methods):
    return type("Mine", (PlainUCB,), methods)()


class Unfinished(lj.Algorithm):
    def init(self, task, *, episodes):
        return 0


MISTAKES = {
    r"no method `plan`. Add def plan\(self, task, state, key\)": Unfinished(),
    r"Mine.init .* must be init\(self, task, \*, episodes\)": broken(init=lambda self, task: 0),
    r"Mine.update .* must be update\(": broken(update=lambda self, task, state, seen: state),
    "pytree of arrays, but holds 'x' at a": broken(init=lambda s, task, episodes: {"a": "x"}),
    "must return a Plan": broken(plan=lambda s, task, data, key: jnp.zeros((4, 5, 3))),
    r"\[H,S,A\] = \(4, 5, 3\), not \(4, 3, 5\)": broken(
        plan=lambda s, task, data, key: lj.Plan.from_q(jnp.zeros((4, 3, 5)))
    ),
    r"one number for each pair.*\(5, 3\), not \(5,\)": broken(
        plan=lambda s, t, data, key: lj.backward_pass(
            t, data, data.fit, lambda h, w, phi: phi.predict(w).max(axis=1)
        )
    ),
    "same structure as init's.*update None": broken(update=lambda s, t, data, seen, plan: None),
    r"changes the state at episodes from int32\[\] to float": broken(
        update=lambda s, t, data, seen, plan: jax.tree.map(lambda x: 0.5 * x, data)
    ),
    "declare a field that sets a size.*lj.static": broken(
        init=lambda self, task, episodes: [0 for _ in range(self.ridge)]
    ),
    r"at line \d+ of .*test_protocol.py: .*Use jax.numpy": broken(
        init=lambda self, task, episodes: np.sqrt(self.ridge)
    ),
    "static fields of Fixed must be hashable": Fixed(kind=[1]),
    "plan_is_due must return one bool": broken(plan_is_due=lambda s, t, data, plan: data.ridge),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained_before_anything_compiles(message, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(DENSE, MISTAKES[message], **SIZES)
    assert not compilations


def test_a_subclass_s_new_default_counts_without_an_annotation():
    class Bold(lj.LSVIPHE):
        ridge, samples = 5.0, 2

    assert (Bold().ridge, Bold(1, 3).ridge) == (5, 3)
    assert jax.tree.leaves(Bold()) == [0.1, 5]  # `samples` is still static
    with pytest.raises(ValueError, match="ridge must be positive"):
        Bold(ridge=0)


def test_mistakes_in_fields_and_on_simulators():
    with pytest.raises(TypeError, match=r"lj\.static"):
        PlainUCB(ridge="small")
    with pytest.raises(ValueError, match="simulator's states cannot be listed"):
        sweep(SIMULATOR, Fixed(), **SIZES)
    with pytest.raises(ValueError, match="needs float64"):
        PlainUCB().init(DENSE.task, episodes=1)


@pytest.mark.slow
def test_the_public_contract_catches_an_unsound_class():
    calls = itertools.count()

    def impure(self, task, state, key):
        return lj.Plan.from_q(np.random.default_rng(next(calls)).random((4, 5, 3)))

    def overflowing(self, task, state, key):
        return lj.Plan.from_q(jnp.full((4, 5, 3), math.nan))

    with pytest.raises(ValueError, match=r"same at every step\s+check_algorithm was trying"):
        lj.check_algorithm(lj.LSVIUCB(pooled=True))
    with pytest.raises(AssertionError, match="must be pure"):
        lj.check_algorithm(broken(plan=impure), DENSE)
    with (
        pytest.raises(AssertionError, match="met a NaN"),
        pytest.warns(RuntimeWarning, match="NaN"),
    ):
        lj.check_algorithm(broken(plan=overflowing), DENSE)


class Visits(lj.Observer):
    weight: float = 1.0

    def init(self, task, agent, state):
        return jnp.zeros(task.states)

    def update(self, memory, episode):
        return memory.at[episode.trajectory.states].add(self.weight)

    def record(self, memory, episode):
        return {"visits": memory, "number": episode.number, "loss": episode.regret}


def test_an_observer_records_through_a_checkpoint_and_changes_nothing(tmp_path):
    agent, settings = lj.LSVIUCB(), {"seeds": 2, "observe": Visits(2.0), "out": tmp_path}
    sweep(DENSE, agent, episodes=7, record_at=[7], keep="state", **settings)
    found = sweep(DENSE, agent, episodes=30, record_at=[7], keep="state", **settings)
    whole = sweep(DENSE, agent, episodes=30, seeds=2, keep=["trajectories", "snapshots"])
    counts = 2 * np.eye(5)[whole["states"]].sum(axis=2).cumsum(axis=1)
    assert found["visits"].dims == ("seed", "episode", "visits_axis_0")
    np.testing.assert_array_equal(found["visits"], counts[:, [6, 29]])
    np.testing.assert_array_equal(found["number"], [[7, 30]] * 2)
    np.testing.assert_allclose(found["loss"], np.diff(whole["regret"])[:, [5, 28]], atol=1e-6)
    with pytest.raises(ValueError, match=r"observer weight is 2\.0 there"):
        sweep(DENSE, agent, episodes=30, record_at=[7], **settings | {"observe": Visits(3.0)})


@pytest.mark.parametrize(
    ("observe", "message"),
    [
        (lambda episode: episode.regret, "named arrays"),
        (lambda episode: {"regret": episode.regret}, "its own 'regret'"),
        (lambda episode: {"seed": episode.regret}, "its own 'seed'"),
        (Visits, "function of an episode"),
    ],
)
def test_a_bad_observer_is_explained(observe, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(DENSE, lj.LSVIUCB(), observe=observe, **SIZES)
