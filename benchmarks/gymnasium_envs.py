"""Environments in Python: speed against a bare loop and a loop by hand, counts, and learning."""

import dataclasses
import functools
import sys

import gymnasium
import harness
import jax
import jax.numpy as jnp
import numpy as np

import lsvi_jax as lj

SEEDS, EPISODES, HORIZON = 64, 400, 100
BOX = np.array([2.4, 3, 0.21, 3])
FEATURES = lj.features.radial_basis(-BOX, BOX, 2, centres=[1, 1, 4, 4])
AGENT = lj.LSVIUCB(1, 0.01)


def rewards(env, agent, record_at, seeds, **options):
    sizes = {"episodes": record_at[-1], "seeds": seeds, "record_at": record_at}
    return lj.sweep(env, agent, **sizes, **options, progress=False)["cumulative_reward"].values


def pole_in_jax():
    """CartPole-v1's equations (Barto, Sutton and Anderson, 1983), since gymnax needs an old JAX."""

    def step(key, state, action, h):
        _, speed, angle, spin = state
        push = (20 * action - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
        turn = 9.8 * jnp.sin(angle) - jnp.cos(angle) * push
        turn /= 0.5 * (4 / 3 - jnp.cos(angle) ** 2 / 11)
        state += 0.02 * jnp.stack([speed, push - turn * jnp.cos(angle) / 22, spin, turn])
        return state, 1.0, (abs(state[0]) > 2.4) | (abs(state[2]) > np.pi / 15)

    reset = functools.partial(jax.random.uniform, shape=(4,), minval=-0.05, maxval=0.05)
    return lj.Simulator(reset, step, FEATURES, horizon=HORIZON)


def bare_loop(lengths):
    """Step CartPoles for episodes of these lengths, [seed, episode], by a rule that never falls."""
    for row in lengths.tolist():
        env = gymnasium.make("CartPole-v1")
        for episode, length in enumerate(row):
            env.reset(seed=episode)
            inner = env.unwrapped
            for _ in range(length):
                env.step(int(inner.state[2] + inner.state[3] > 0))


def by_hand(episodes):
    """Return the seconds of each episode of one run in a loop of the agent's own methods."""
    env, task, see = gymnasium.make("CartPole-v1"), pole_in_jax().task, jax.jit(FEATURES)
    state, key = AGENT.init(task, episodes=EPISODES), jax.random.key(0)

    def play(episode, state):
        keys = jax.random.split(jax.random.fold_in(key, episode), HORIZON + 1)
        plan, (observation, _) = AGENT.plan(task, state, keys[-1]), env.reset(seed=episode)
        seen = np.zeros((HORIZON + 1, task.actions, task.dim))
        actions, paid = np.zeros(HORIZON, int), np.zeros(HORIZON)
        for h in range(HORIZON):
            seen[h] = see(observation)
            actions[h] = AGENT.act(plan, h, seen[h], keys[h])
            observation, paid[h], terminated, truncated, _ = env.step(actions[h])
            if terminated or truncated:
                break
        return AGENT.update(task, state, lj.Trajectory(seen[:-1], actions, paid, seen[1:]))

    for episode in range(episodes):
        seconds, state = harness.timed(play, episode, state)
        yield seconds


def cart_pole(report, repeats):
    pole = lj.from_gymnasium("CartPole-v1", features=FEATURES, horizon=HORIZON)
    settings, twin = (AGENT, np.arange(1, EPISODES + 1), SEEDS), pole_in_jax()
    ours, totals = harness.timed(rewards, pole, *settings)  # both with their compiling
    in_jax, twins = harness.timed(rewards, twin, *settings)
    lengths = np.diff(totals, prepend=0).astype(int)
    bare = 4 * harness.timed(bare_loop, lengths[::4])[0]
    hand = np.mean([*by_hand(EPISODES // 4)][1:])  # early episodes are its shortest
    late = [(x[:, -1] - x[:, -101]) / 100 for x in (totals, twins)]
    figures = {"sweep": ours, "bare loop": bare, "twin": in_jax, "an episode by hand": hand}
    report.figures["cart pole, seconds"] = figures
    print(", ".join(f"{k} {x:.3g} s" for k, x in figures.items()))
    print(f"late episodes earn {late[0].mean():.1f}, and the twin's {late[1].mean():.1f}")
    report.require("time against the bare loop and the twin", ours / (bare + in_jax), most=1.5)
    report.require("speed against the loop by hand", hand * lengths.size / ours, least=10)
    error = np.sqrt((late[0].var() + late[1].var()) / SEEDS)
    report.require("standard errors from the twin", abs(np.subtract(*late).mean()) / error, most=4)


def counts(report, repeats):
    def step(key, state, action, h):  # as in Blackjack, one action ends it and the other may
        card = jax.random.randint(key, (), 1, 11)
        return (state + 22 * card) % 704, (state % 3 - 1.0) * (1 - action), card > 6 * action

    reset = functools.partial(jax.random.randint, shape=(), minval=0, maxval=704)
    counted = lj.Simulator(reset, step, lj.features.one_hot(704, 2), horizon=6)
    stored = lj.features.from_function(lambda s: s == jnp.arange(704), 2)
    runs = {
        "stored": (dataclasses.replace(counted, features=stored), 100),
        "counted": (counted, 5000),
    }
    calls = {
        k: functools.partial(rewards, x, lj.LSVIUCB(), sorted({100, n}), 2)
        for k, (x, n) in runs.items()
    }
    seconds, totals = harness.interleaved(calls, min(repeats, 2))
    rates = {name: 2 * n / seconds[name] for name, (_, n) in runs.items()}
    rates["long"] = 2e5 / harness.timed(rewards, counted, lj.LSVIUCB(), [10**5], 2)[0]
    report.figures["episodes per second"] = rates
    print(", ".join(f"{k} {x:,.0f} episodes/s" for k, x in rates.items()))
    report.require("counts against stored moves", rates["counted"] / rates["stored"], least=100)
    report.require("the same at 100,000 episodes", rates["long"] / rates["stored"], least=100)
    gap = abs(totals["counted"][:, 0] - totals["stored"][:, 0]).max()
    report.require("their difference in reward", gap, most=0)


def blackjack_in_numpy(seed, episodes, horizon=6, scale=0.3, ridge=1e-4):
    env, rng, shape = gymnasium.make("Blackjack-v1"), np.random.default_rng(seed), (32, 11, 2)
    visits, paid = np.zeros((2, horizon, 704, 2))
    moves, earned = np.zeros((horizon, 704 * 2, 704), np.float32), np.zeros(episodes)
    env.reset(seed=seed)
    for episode in range(episodes):
        if episode % 100 == 0:  # planning before each one would take minutes
            q = np.zeros((horizon + 1, 704, 2))
            for h in reversed(range(horizon)):
                later = (moves[h] @ np.float32(q[h + 1].max(axis=1))).reshape(704, 2)
                n = visits[h] + ridge
                q[h] = np.minimum(horizon, (paid[h] + later) / n + scale / np.sqrt(n))
        s = np.ravel_multi_index(env.reset()[0], shape)
        for h in range(horizon):
            a = rng.choice(np.flatnonzero(q[h, s] == q[h, s].max()))
            seen, reward, ended, *_ = env.step(a)
            visits[h, s, a], paid[h, s, a] = visits[h, s, a] + 1, paid[h, s, a] + reward
            earned[episode] += reward
            if ended:
                break
            moves[h, 2 * s + a, s := np.ravel_multi_index(seen, shape)] += 1
    return earned


def blackjack(report, repeats):
    env = lj.from_gymnasium("Blackjack-v1", horizon=6)
    ours = np.diff(rewards(env, lj.LSVIUCB(), [30_000, 40_000], 2)).mean() / 10_000
    theirs = np.mean([blackjack_in_numpy(seed, 40_000)[30_000:] for seed in range(2)])
    at_random = rewards(env, lj.EpsilonGreedy(1), [2500], 2).mean() / 2500
    print(f"Blackjack pays {ours:.3f}, NumPy's agent {theirs:.3f} and random play {at_random:.3f}")
    report.require("Blackjack: distance from NumPy's reward", abs(ours - theirs), most=0.05)


def frozen_lake(report, repeats):
    table = lj.from_gymnasium("FrozenLake-v1", horizon=20)
    played = lj.from_gymnasium("FrozenLake-v1", horizon=20, features=lj.features.one_hot(16, 4))
    q = jnp.asarray(table.optimal_q[:, :16].mT.reshape(20, -1))
    plan = lj.Plan.from_function(played.task, lambda h, view: view.features @ q[h])
    keys = jax.random.split(jax.random.key(0), (20, 500))
    earned = jax.lax.map(jax.vmap(lambda key: lj.play(played, plan, key).rewards.sum()), keys)
    exact = float(lj.optimal_value(table))
    print(f"FrozenLake's best policy earns {earned.mean():.4f}, and its table says {exact:.4f}")
    distance = abs(earned.mean() - exact) / earned.std() * np.sqrt(earned.size)
    report.require("FrozenLake: standard errors from the table", distance, most=4)


if __name__ == "__main__":
    parts = [cart_pole, counts], [blackjack, frozen_lake]
    sys.exit(harness.run_parts("gymnasium_envs", __doc__, *parts))
