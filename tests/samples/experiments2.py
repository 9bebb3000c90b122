"""The experiments stored in format2/. Released samples are never remade, so edit none of this."""

import jax
import jax.numpy as jnp
import numpy as np
from samples.experiments import _WALK, _reset, _rows

import lsvi_jax as lj
from lsvi_jax.agents.fields import NON_NEGATIVE, POSITIVE, traced


class Weighted(lj.Algorithm):
    """A user's algorithm whose state is a `Regression`."""

    bonus_scale: float = 1.0

    def init(self, task, *, episodes):
        return lj.Regression.empty(task, 0.1, episodes=episodes)

    def plan(self, task, data, key):
        def q(h, weights, phi):
            return jnp.minimum(task.horizon, phi.predict(weights) + self.bonus_scale * phi.width())

        return lj.backward_pass(task, data, data.fit, q)

    def update(self, task, data, trajectory, plan):
        return data.add(task, trajectory, weights=1 / (0.5 + data.along(task, trajectory).width()))


class Diary(lj.Algorithm):
    """A user's algorithm whose state is a dict, with a key and an array sized by `episodes`."""

    def init(self, task, *, episodes):
        sums = jnp.zeros((task.horizon, task.states, task.actions))
        return {"sums": sums, "returns": jnp.zeros(episodes), "k": 0, "key": jax.random.key(1)}

    def plan(self, task, state, key):
        noise = jax.random.uniform(state["key"], state["sums"].shape, jnp.float32)
        odds = state["sums"] + noise * (1 + state["returns"].sum() / 8)
        return lj.Plan.from_probabilities(odds, extra=key)

    def update(self, task, state, trajectory, plan):
        where = jnp.arange(task.horizon), trajectory.states, trajectory.actions
        return {
            "sums": state["sums"].at[where].add(trajectory.rewards),
            "returns": state["returns"].at[state["k"]].set(trajectory.rewards.sum()),
            "k": state["k"] + 1,
            "key": plan.extra,
        }


class Fading(lj.Agent):
    """A user's variant of LSVI, written with a hook."""

    bonus_scale: float = traced(default=2.0, valid=NON_NEGATIVE)
    ridge: float = traced(default=0.1, valid=POSITIVE)

    def _bonus_scales(self, task, state, episode):
        return self.bonus_scale / jnp.sqrt(1 + episode)


class Tally(lj.Observer):
    def init(self, task, agent, state):
        return {"actions": jnp.zeros(task.actions, jnp.int32)}

    def update(self, memory, episode):
        return {"actions": memory["actions"].at[episode.trajectory.actions].add(1)}

    def record(self, memory, episode):
        return {"tally": memory["actions"]}


def promise(episode):
    return {"promise": episode.plan.q_values[0, 0].max()}


def linear(seed=10, *, states=5, horizon=3, scale=1.0):
    rewards = scale * _rows(seed + 2, 4, 2)[:, 0]
    arrays = _rows(10, states, 3, 4), _rows(seed + 1, 4, states), rewards
    return lj.LinearMDP(*arrays, horizon=horizon, reward_noise="bernoulli")


def family(scale):
    return [linear(seed, scale=scale) for seed in (10, 20)]


def _step(key, x, action, h):
    u = jax.random.uniform(key, (), jnp.float32)
    moved = jnp.stack([x * u, (x + u) / 2, (x + u + 1) / 3])[action]
    return moved, jnp.stack([(1 - x) / 2, u, x])[action], u < 0.125


def _available(x, h):
    return jnp.stack([x > 0.25, x < 0.75, h != 1])


_BUMPS = lj.features.radial_basis([0], [1], 3, centres=3)
_PER_ACTION = lj.Simulator(_reset, _step, _BUMPS, horizon=3)
_RIVER = lj.envs.river_swim(6, 8)
_MASK = np.arange(12).reshape(4, 3) % 5 != 0
_TABLES = {"keep": ["state", "q_values", "switches"]}

# Each is (the sweep, the episodes stored with 2 seeds, those that the release continued to).
# No stored count is one at which a scheduled agent replans, so its standing plan matters.
SWEEPS = {
    "dense": (
        _TABLES
        | {
            "env": linear(),
            "agent": {
                "tracked": lj.LSVIUCB(),
                "deferred": lj.LSVIPHE(samples=3, replan_every=7),
                "pooled": lj.LSVIUCB(pooled=True),
                "discounted": lj.LSVIUCB(discount=0.95),
            },
        },
        30,
        50,
    ),
    "scheduled": (
        _TABLES
        | {
            "env": linear(),
            "agent": {
                "determinant": lj.LSVIUCB(replan_determinant=2),
                "hooked": Fading(replan_growth=1.5),
            },
        },
        30,
        50,
    ),
    "many_states": (_TABLES | {"env": linear(states=260), "agent": lj.LSVIUCB()}, 30, 50),
    "switching": (
        _TABLES
        | {
            "env": lj.switching([linear(10), linear(20), linear(30)], at=[26, 40]),
            "agent": lj.LSVIUCB(restart_every=19),
        },
        30,
        50,
    ),
    "family": (
        _TABLES
        | {
            "env": family,
            "agent": lj.LSVIUCB(),
            "grid": {"scale": [0.5, 1], "bonus_scale": [0.3, 1]},
        },
        30,
        50,
    ),
    "bandit": (
        _TABLES | {"env": linear(horizon=1), "agent": lj.LinUCB(), "observe": promise},
        30,
        50,
    ),
    "slots": (
        _TABLES
        | {
            "env": _RIVER,
            "agent": {
                "plain": lj.LSVIUCB(),
                "pooled": lj.RLSVI(pooled=True, replan_every=7),
                "discounted": lj.LSVIUCB(discount=0.99),
                "weighted": lj.LSVIUCBPlusPlus(),
                "counts": lj.UCBVI(),
                "posterior": lj.PSRL(),
            },
        },
        60,
        90,
    ),
    "slots_of_many_states": (
        _TABLES | {"env": lj.envs.river_swim(20, 4), "agent": lj.EpsilonGreedy(0.5)},
        30,
        50,
    ),
    "masked_table": (
        {
            "env": lj.from_tables(_rows(8, 4, 3, 4), _rows(9, 4, 3), horizon=3, available=_MASK),
            "agent": {"chain": lj.LMCLSVI(), "own": Diary()},
            "keep": ["state"],
            "observe": Tally(),
        },
        30,
        50,
    ),
    # The pooled agent's 270 moves fill more than one block of 256.
    "per_action": (
        {
            "env": _PER_ACTION,
            "agent": {
                "standing": lj.LSVIUCB(1, 0.1, replan_every=7),
                "discounted": lj.LSVIUCB(1, 0.1, discount=0.98),
                "pooled": lj.LSVIUCB(1, 0.1, pooled=True),
                "envelope": lj.LSVIUCBPlusPlus(ridge=0.1, memory=2),
                "chain": lj.LMCLSVI(5, 0.1),
            },
            "keep": ["state"],
        },
        90,
        130,
    ),
    # Two blocks of 256 episodes, and then a third.
    "per_action_blocks": (
        {"env": _PER_ACTION, "agent": lj.LSVIUCB(1, 0.1), "keep": ["state", "weights"]},
        270,
        520,
    ),
    "per_action_masked": (
        {
            "env": lj.Simulator(_reset, _step, _BUMPS, horizon=3, available=_available),
            "agent": Weighted(),
            "keep": ["state"],
        },
        30,
        60,
    ),
    "general_features": (
        {
            "env": lj.Simulator(
                _reset,
                _WALK.step,
                lambda x, h: jnp.stack([x, 1 - x, x * x, x * x, 0.5, 1 - x]).reshape(2, 3) / 2,
                horizon=3,
                optimal_value=1.5,
            ),
            "agent": lj.LSVIUCB(1, 0.1),
            "keep": ["state", "weights"],
        },
        30,
        60,
    ),
    "decoder": (
        {
            "env": lj.envs.rotated_lock(horizon=2, actions=2),
            "agent": lj.DecoderUCB(round_length=8, explore_for=44, slots=6, train_steps=3),
            "keep": ["state"],
        },
        30,
        70,
    ),
}
# Stopped by Ctrl-C at episode 300, with 2 seeds, in a sweep of 520 episodes.
STOPPED = {
    "stopped_slots": SWEEPS["slots"][0] | {"agent": lj.LSVIUCB(), "keep": _TABLES["keep"][1:]},
    "stopped_per_action": SWEEPS["per_action_blocks"][0] | {"keep": ["weights"]},
}

# Stored with 2 seeds that judge, and continued with 3.
STUDY = {
    "problems": {"One": linear(), "Family": [linear(20), linear(30)]},
    "agents": {"UCB": (lj.LSVIUCB(), {"bonus_scale": [0.03, 0.3, 3]}), "Fixed": lj.LSVIUCB(2)},
    "episodes": 30,
    "selection_seeds": 2,
}

_SIX_STEPS = {"episodes": 30, "budget": 24, "evaluation_runs": 4}
# Each is (the tuning, the iterations stored, of six).
TUNINGS = {
    "tuning": (_SIX_STEPS | {"env": linear(), "agent": lj.LSVIUCB(1, 0.1)}, 6),
    "stopped_tuning": (
        _SIX_STEPS
        | {
            "env": lambda scale: linear(scale=scale),
            "agent": lj.LSVIUCB(1, 0.1),
            "parameters": {"scale": 0.5},
            "bounds": {"scale": (0.1, 1)},
        },
        3,
    ),
}
COMMAND = "tune river-swim --horizon 8 --episodes 60 --budget 16 --evaluation-runs 4 --no-progress"
