"""The examples against NumPy, brute force and cases on paper, and a short form of each script."""

import ast
import functools
import importlib
import itertools
import re
import runpy
import sys
import textwrap
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DENSE, sweep, table_of

import lsvi_jax as lj
from lsvi_jax import reference

EXAMPLES = Path(__file__).parents[1] / "examples"
PAGE = (EXAMPLES.parent / "docs/own-experiment.md").read_text("utf-8")
assert_close = functools.partial(np.testing.assert_allclose, atol=2e-4, rtol=0)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    yield importlib.import_module
    for path in EXAMPLES.glob("*.py"):
        sys.modules.pop(path.stem, None)


def watch(env, agent, episodes):
    """Play one run. Return it, and each round's policy and all arrays that the agent was told."""

    class Watched(type(env)):
        def step(self, agent, state, key):
            told = []

            def update(task, state, feedback, plan):
                told.extend(jax.tree.leaves((plan.probabilities, feedback)))
                return agent.update(task, state, feedback, plan)

            spy = types.SimpleNamespace(plan=agent.plan, update=update)
            state, amounts = super().step(spy, state, key)
            return state, amounts | {f"told{i:02}": x for i, x in enumerate(told)}

    run = jax.device_get(lj.run(Watched(**vars(env)), agent, jax.random.key(0), episodes=episodes))
    return run, [np.diff(run[k], axis=0, prepend=0) for k in sorted(run) if k.startswith("told")]


@pytest.fixture
def _float64():
    with jax.enable_x64():  # or `lj.run` rounds the totals that `watch` takes apart
        yield


def as_history(arrays):
    states, actions, rewards, next_states = arrays
    s, a, s_next = (x.round().astype(int) for x in (states, actions, next_states))
    return reference.History(s, a, rewards, s_next)


def visits_of(mdp, policy):
    here, found = mdp.initial, []
    for chances, moves in zip(policy, table_of(mdp), strict=True):
        found.append(here[:, None] * chances)
        here = np.einsum("sa,sat->t", found[-1], moves)
    return np.array(found)


def best_value(mdp, rewards):
    values = np.zeros(mdp.states)
    for h in reversed(range(mdp.horizon)):
        values = (np.broadcast_to(rewards, mdp.rewards.shape)[h] + table_of(mdp)[h] @ values).max(1)
    return mdp.initial @ values


def regress(mdp, seen, k, h, values, ridge):
    """Fit r + V(s') at step h of the first k episodes. Return predictions and widths, [S,A]."""
    phi, x = mdp.features, mdp.features[seen.states[:k, h], seen.actions[:k, h]]
    inverse = np.linalg.inv(ridge * np.eye(mdp.dim) + x.T @ x)
    weights = inverse @ x.T @ (seen.rewards[:k, h] + values[seen.next_states[:k, h]])
    return phi @ weights, np.einsum("sai,ij,saj->sa", phi, inverse, phi) ** 0.5


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("budget", [0.7, 0.9, 10])
def test_the_constrained_optimum_is_the_best_mixture_of_two_policies(example, monkeypatch, budget):
    mdp = lj.envs.random_linear(3, 2, 4, 3)
    monkeypatch.setattr(lj.envs, "random_linear", lambda **_: mdp)
    costs = mdp.features @ np.linspace(0, 1, mdp.dim)
    policies = np.eye(2)[np.reshape(list(itertools.product([0, 1], repeat=9)), (-1, 3, 3))]
    visits = np.array([visits_of(mdp, policy) for policy in policies])
    value, cost = ((visits * table).sum(axis=(1, 2, 3)) for table in (mdp.rewards, costs))
    budget = cost.min() + budget * (cost[value.argmax()] - cost.min())
    cheap, dear = cost <= budget, cost > budget
    share = (budget - cost[cheap, None]) / (cost[dear] - cost[cheap, None])
    mixed = value[cheap, None] + share * (value[dear] - value[cheap, None])
    problem = example("constrained").problem
    assert problem(budget).optimum == pytest.approx(mixed.max(initial=value[cheap].max()))
    with pytest.raises(ValueError, match="no optimum"):
        problem(cost.min() - 0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("_float64")
def test_the_primal_dual_agent_and_its_measures_in_numpy(example):
    module, rounds = example("constrained"), 30
    env = module.problem(budget=1.6, horizon=4)
    run, (policies, *told, budgets) = watch(env, module.PrimalDual(dual_step=0.1), rounds)
    mdp, seen, paid, price = env.mdp, as_history(told[:4]), as_history(told[4:]), 0
    assert_close(paid.rewards, env.costs[seen.states, seen.actions])
    assert_close(budgets, 1.6)
    for k in range(rounds):
        value = cost = np.zeros(mdp.states)
        for h in reversed(range(4)):
            (q, width), (c, _) = (
                regress(mdp, data, k, h, v, 0.01) for data, v in ((seen, value), (paid, cost))
            )
            q, c = (q + 0.1 * width).clip(0, 4 - h), (c - 0.1 * width).clip(0, 4 - h)
            policy = softmax(100 * (q - price * c))
            assert_close(policies[k, h], policy)
            value, cost = (policy * q).sum(1), (policy * c).sum(1)
        price = max(0, price + 0.1 * (cost[seen.states[k, 0]] - 1.6))
    assert price > 0.1
    visits = np.array([visits_of(mdp, policy) for policy in policies])
    assert_close(run["regret"], np.cumsum(env.optimum - (visits * mdp.rewards).sum((1, 2, 3))))
    assert_close(run["violation"], np.cumsum((visits * env.costs).sum((1, 2, 3)) - 1.6))


@pytest.mark.slow
@pytest.mark.usefixtures("_float64")
def test_policy_optimisation_and_its_regret_against_every_fixed_policy(example):
    module, mdp, rounds = example("adversarial"), lj.envs.random_linear(3, 2, 4, 3), 30
    agent = module.PolicyOptimisation(step_size=1)
    run, (policies, *told, rewards) = watch(module.Adversarial(mdp), agent, rounds)
    seen, summed, earned = as_history(told), np.zeros(mdp.rewards.shape), []
    unpaid = seen._replace(rewards=0 * seen.rewards)
    for k in range(rounds):
        policy, values = softmax(summed), np.zeros(mdp.states)
        assert_close(policies[k], policy)
        visits = visits_of(mdp, policy)
        earned.append((visits * rewards[k]).sum())
        for h in reversed(range(3)):
            parts = mdp.features * mdp.reward_weights[h]
            favourite = np.einsum("sa,sad->d", visits[h], parts).argmax()
            assert_close(rewards[k, h], np.delete(parts, favourite, axis=2).sum(axis=2))
            later, width = regress(mdp, unpaid, k, h, values, 0.01)
            q = rewards[k, h] + (later + 0.1 * width).clip(0, 2 - h)
            summed[h], values = summed[h] + q, (policy[h] * q).sum(1)
    assert np.ptp(rewards, axis=0).max() > 0.01  # the adversary did change its mind
    fixed = np.eye(2)[np.reshape(list(itertools.product([0, 1], repeat=9)), (-1, 3, 3))]
    totals = np.einsum("phsa,khsa->pk", [visits_of(mdp, p) for p in fixed], rewards.cumsum(0))
    assert_close(run["regret"], totals.max(axis=0) - np.cumsum(earned))


@pytest.mark.slow
@pytest.mark.usefixtures("_float64")
def test_reward_free_exploration_and_planning_in_numpy(example):
    module, mdp, rounds = example("reward_free"), DENSE.with_rewards(np.zeros((5, 3))), 20
    goals = np.random.default_rng(0).random((3, 5, 3))
    run, (policies, *told) = watch(module.RewardFree(mdp, goals), module.Explorer(), rounds)
    seen = as_history(told)
    assert not seen.rewards.any()

    def solve(k, goal):
        q, values = np.zeros(mdp.rewards.shape), np.zeros(mdp.states)
        for h in reversed(range(4)):
            later, width = regress(mdp, seen, k, h, values, 0.001)
            bonus = np.minimum(0.3 * width, 4)
            q[h] = np.minimum((bonus / 4 if goal is None else goal) + later + bonus, 4)
            values = q[h].max(axis=1)
        return reference.greedy_policy(q)

    for k in range(rounds):
        assert_close(policies[k], solve(k, None))
        gaps = [best_value(mdp, g) - (visits_of(mdp, solve(k + 1, g)) * g).sum() for g in goals]
        assert_close(run["worst_suboptimality"][k], max(gaps))


@pytest.mark.slow
def test_each_seed_starts_from_its_own_log_of_the_named_policy(example):
    starts = example("warm_start").starts(DENSE, seeds=3, logged=400)
    expert, uniform = starts["log of an expert"], starts["log of random actions"]
    best = reference.greedy_policy(DENSE.optimal_q)
    for log, policy in ((expert.log, best), (uniform.log, np.full(best.shape, 1 / 3))):
        counts = np.zeros(best.shape)
        np.add.at(counts, (np.arange(4), log.states, log.actions), 1)
        assert_close(counts / 1200, visits_of(DENSE, policy), atol=0.05)
    first = sweep(expert, lj.LSVIUCB(1.0, ridge=0.1), episodes=1, seeds=3)["regret"]
    for seed in range(3):
        log = reference.History(*(x[seed] for x in expert.log))
        q = reference.q_values(DENSE.features, log, bonus_scale=1.0, ridge=0.1)
        assert_close(first[seed, 0], reference.regret(DENSE, reference.greedy_policy(q)))


class Counter(lj.Algorithm):
    """After n episodes it plays the bad arm with chance 1/(1 + n), so its regret tells n."""

    def init(self, task, *, episodes):
        return jnp.zeros(())

    def plan(self, task, n, key):
        return lj.Plan.from_probabilities(jnp.array([[[1, n]]]))

    def update(self, task, n, trajectory, plan):
        return n + 1


def test_what_a_team_s_members_know_worked_on_paper(example):
    arms = lj.from_tables(np.ones((1, 2, 1)), [[0.0, 1.0]], horizon=1)
    team, grid = example("team").Team(arms, members=3), {"share_every": [1, 2, 100]}
    result = sweep(team, Counter(), episodes=5, seeds=1, grid=grid)
    known = np.array([[0, 3, 6, 9, 12], [0, 1, 6, 7, 12], [0, 1, 2, 3, 4]])
    assert_close(result["regret_per_member"].squeeze("seed"), np.cumsum(1 / (1 + known), axis=1))


# For each script, the curves from the lowest to the highest at the end, as the manual reads them.
ORDERS = {
    "constrained": ["dual_step=0.01", "dual_step=0.001", "dual_step=0"],
    "adversarial": ["step_size=0.03", "step_size=1000", "step_size=0"],
    "reward_free": ["led by the bonus", "random actions"],
    "warm_start": ["log of random actions", "log of an expert", "cold start"],
    "team": ["share_every=1", "share_every=50", "share_every=1000"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.optimised
def test_a_short_form_of_the_script(name, tmp_path, monkeypatch):
    def shorter(env, agent, *, episodes, seeds, record_at=None, **options):
        short = episodes // 10
        record_at = None if record_at is None else record_at[record_at <= short]
        return sweep(env, agent, episodes=short, seeds=4, record_at=record_at, **options)

    def plot(*results, plot_regret=lj.plot_regret, **options):
        figures.append(plot_regret(*results, **options))
        return figures[-1]

    figures = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lj, "sweep", shorter)
    monkeypatch.setattr(lj, "plot_regret", plot)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert Path(f"{name}.png").exists()
    lines = zip(*figures[0].axes[-1].get_legend_handles_labels(), strict=True)
    ends = {label.removesuffix(" (4 seeds)"): line.get_ydata()[-1] for line, label in lines}
    assert (np.diff([ends[label] for label in ORDERS[name]]) > 0).all(), ends


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_uses_only_public_names_and_is_in_the_manual(path):
    text = path.read_text("utf-8")
    assert re.findall(r".*lsvi_jax.*", text) == ["import lsvi_jax as lj"]
    assert {*re.findall(r"\blj\.(\w+)", text)} <= {*lj.__all__}
    names = [node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)]
    assert not [name for name in names if name.startswith("_")]
    trains = path.stem in ("image_features", "learnt_bonus")  # test_derivative.py runs those
    assert trains or path.stem in ORDERS
    page = (EXAMPLES.parent / "docs/tuning.md").read_text("utf-8") if trains else PAGE
    assert f"(examples/{path.stem}.png)" in page


def block(kind, containing):
    (found,) = (x for x in re.findall(rf"```{kind}\n(.*?)```", PAGE, re.S) if containing in x)
    return found


def test_the_manual_quotes_the_constrained_example():
    quoted = textwrap.indent(block("python", "self.optimum"), "    ")
    assert quoted in (EXAMPLES / "constrained.py").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.optimised
def test_the_manual_s_command_and_study_show_regret_and_violation(example, cli):
    assert cli(block("sh", "lsvi-jax run").removeprefix("lsvi-jax"))[0] == 0
    alone = lj.load("budgets").isel(episode=-1).mean("seed")
    assert alone["violation"].sel(budget=5) < alone["violation"].sel(budget=4)

    Path("study.toml").write_text(block("toml", "measure"))
    assert cli("compare study.toml --out study --no-progress")[0] == 0
    study = lj.load("study")
    table = study.table.set_index("agent")
    for measure, standings in (("violation", ["best", "worse"]), ("regret", ["worse", "best"])):
        assert_close(table[f"{measure}_final"]["Primal-dual"], alone[measure].sel(budget=4))
        assert table[f"{measure}_standing"].tolist() == standings
        assert measure in study.to_latex()
        assert measure in Path("study/table.md").read_text("utf-8")
    panels = study.plot().axes
    assert [ax.get_ylabel() for ax in panels] == ["cumulative violation", "cumulative regret"]


@pytest.mark.slow
def test_tuning_leaves_the_costs_and_the_budget_alone(example):
    module = example("constrained")
    env, agent = module.problem(budget=1.6, horizon=4), module.PrimalDual(dual_step=0.02)
    options = {"episodes": 100, "budget": 160, "evaluation_runs": 8, "progress": False}
    tuned = lj.tune(env, agent, measure="violation", **options)
    assert (sorted(tuned.bounds), tuned.parameters) == (["bonus_scale", "dual_step"], {})
    assert tuned.agent.dual_step > 0.04
    assert tuned.after[0] < tuned.before[0] / 2
