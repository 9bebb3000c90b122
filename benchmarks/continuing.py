"""A million steps of one stream on RiverSwim: the regret of three agents, and the time it takes."""

import sys

import harness
import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import lsvi_jax as lj

STEPS, SEEDS, ROUND = 1_000_000, 64, 20
SCALES = [0.1, 0.3, 1, 3, 10]
EPSILONS = [0.01, 0.03, 0.1, 0.3, 1]
# Each has the length of a round, the agent, and five values of the field by which it explores.
# An episodic agent plans only to the end of the round, so it gets long rounds too.
AGENTS = [
    (ROUND, lj.LSCVIUCB(), {"bonus_scale": SCALES}),
    (ROUND, lj.LSVIUCB(pooled=True), {"bonus_scale": SCALES}),
    (1000, lj.LSVIUCB(pooled=True), {"bonus_scale": SCALES}),
    (ROUND, lj.EpsilonGreedy(pooled=True), {"epsilon": EPSILONS}),
    (1000, lj.EpsilonGreedy(pooled=True), {"epsilon": EPSILONS}),
]


def stream(round_length):
    return lj.interactions.Continuing(lj.envs.river_swim(6, round_length))


def final_regret(round_length, agent, steps=STEPS, **settings):
    rounds = steps // round_length
    result = lj.sweep(stream(round_length), agent, episodes=rounds, progress=False, **settings)
    return result["regret"].isel(episode=-1).values


def regret(report, repeats):
    """Each agent as it comes, and at the best of five settings, chosen on 16 other seeds."""
    for length, agent, grid in AGENTS:
        name, ((field, values),) = f"{type(agent).__name__}, rounds of {length}", grid.items()
        trials = final_regret(length, agent, grid=grid, seeds=range(SEEDS, SEEDS + 16))
        best = values[trials.mean(axis=1).argmin()]
        for setting, value in ("default", getattr(agent, field)), ("chosen", best):
            runs = final_regret(length, agent.replace(**{field: value}), seeds=SEEDS)
            half = stats.t.ppf(0.975, SEEDS - 1) * stats.sem(runs)
            figures = {field: value, "mean": runs.mean(), "half": half, "median": np.median(runs)}
            report.figures[f"{name}, {setting}"] = figures
            print(f"{name:30} {setting:8}", *(f"{k} {x:,.6g}" for k, x in figures.items()))


def plain_script(mdp, agent, steps):
    """Return LSCVI-UCB as one would write it without the library: keys -> each run's regret."""
    features, rewards = jnp.asarray(mdp.features), jnp.asarray(mdp.rewards[0])
    cdfs = jnp.cumsum(features @ mdp.transition_factors[0], axis=-1)
    cap, gamma, gain = agent.lookahead, 1 - 1 / agent.lookahead, lj.optimal_gain(mdp)

    def plan(q, due, inverse, reward_sums, next_sums):
        def replan(carry):
            widths = jnp.sqrt(jnp.einsum("sai,ij,saj->sa", features, inverse, features))

            def backup(_, q):
                v = q.max(axis=1)
                w = inverse @ (reward_sums + gamma * (v - v.min()) @ next_sums)
                return jnp.minimum(cap, features @ w + gamma * v.min() + agent.bonus_scale * widths)

            return False, jax.lax.fori_loop(0, int(5 * cap), backup, jnp.full_like(q, cap))

        # Under vmap a cond would plan at every step. This loop is skipped unless some run is due.
        return jax.lax.while_loop(lambda carry: carry[0], replan, (due, q))[1]

    def step(carry, _):
        key, s, q, growth, inverse, reward_sums, next_sums, total = carry
        due = growth > np.log(agent.replan_determinant)
        q, growth = plan(q, due, inverse, reward_sums, next_sums), jnp.where(due, 0, growth)
        key, now = jax.random.split(key)
        u = jax.random.uniform(now, (mdp.actions + 1,))
        a = jnp.argmax(jnp.where(q[s] >= q[s].max() - 1e-6, u[1:], -1))
        phi, r, s_next = features[s, a], rewards[s, a], jnp.sum(cdfs[s, a, :-1] <= u[0])
        x = inverse @ phi
        inverse -= jnp.outer(x, x) / (1 + phi @ x)
        sums = reward_sums + r * phi, next_sums.at[s_next].add(phi)
        return (key, s_next, q, growth + jnp.log1p(phi @ x), inverse, *sums, total + gain - r), None

    def run(key):
        sums = jnp.zeros(mdp.dim), jnp.zeros((mdp.states, mdp.dim))
        first = key, 0, jnp.zeros_like(rewards), jnp.inf, jnp.eye(mdp.dim) / agent.ridge, *sums, 0.0
        return jax.lax.scan(step, first, length=steps)[0][-1]

    return jax.jit(jax.vmap(run))


def speed(report, repeats, steps=STEPS, seeds=SEEDS):
    """Both may plan at every step. The script takes minutes, so it is timed once."""
    agent, keys = lj.LSCVIUCB(), jax.random.split(jax.random.key(0), seeds)
    calls = {
        "sweep": lambda: final_regret(1, agent, steps, seeds=seeds),
        "sweep in rounds": lambda: final_regret(ROUND, agent, steps, seeds=seeds),
    }
    seconds, regrets = harness.interleaved(calls, repeats)
    with jax.enable_x64():
        script = plain_script(lj.envs.river_swim(6, 1), agent, steps).lower(keys).compile()
        seconds["script"], regrets["script"] = harness.timed(lambda: np.asarray(script(keys)))
    report.figures["seconds"] = seconds
    for name, runs in regrets.items():
        print(f"{name:16}{seconds[name]:7.2f} s, mean regret {runs.mean():,.0f}")
    test = stats.mannwhitneyu(regrets["script"], regrets["sweep"])
    report.require("the two have the same law of regret, p", test.pvalue, least=0.001)
    report.require(
        "the sweep's speed over the script's", seconds["script"] / seconds["sweep"], least=1
    )


if __name__ == "__main__":
    sys.exit(harness.run_parts("continuing", __doc__, [regret, speed]))
