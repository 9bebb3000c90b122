"""Time sweeps on problems as users bring them, beside batched NumPy, in processor time.

The NumPy is that of `lsvi-jax bench`, and for the inventory also yardsticks/inventory.py.
"""

import functools
import os
import subprocess
import sys
import time

import harness
import numpy as np
import scipy.sparse
from yardsticks import inventory as stock

import lsvi_jax as lj
from lsvi_jax.cli.bench import batched_numpy

LEAST = {"inventory": 3.5}  # times NumPy's speed; 3 for the others


def inventory():
    moves, rewards, features = stock.tables()
    start = np.arange(len(moves)) == stock.START
    mdp = lj.from_tables(moves, rewards, horizon=stock.HORIZON, features=features, initial=start)
    return mdp, lj.LSVIUCB(stock.BONUS_SCALE, stock.RIDGE), stock.RUNS, stock.EPISODES


def upkeep():
    """A machine wears through 60 stages. It can be run, serviced, overhauled or replaced."""
    stages = 60
    wear, moves = np.arange(stages), np.zeros((stages, 4, stages))
    chances = np.array([0.35, 0.3, 0.2, 0.1, 0.05])
    for s, a in np.ndindex(stages, 4):
        mended = (s, s - 4, s // 3, 0)[a]
        breaks = 0.2 * (max(mended, 0) / stages) ** 2
        np.add.at(
            moves[s, a], np.clip(mended + np.arange(5), 0, stages - 1), chances * (1 - breaks)
        )
        moves[s, a, -1] += breaks
    x = wear / (stages - 1)
    rewards = (500 * (1 - x**2))[:, None] - [0, 90, 450, 1200]
    basis = np.column_stack([x**0, x, x**2, x == 1])
    features = np.einsum("ab,sk->sabk", np.eye(4), basis).reshape(stages, 4, -1) / 2
    return lj.from_tables(moves, rewards, horizon=30, features=features), lj.LSVIUCB(), 64, 500


def slippery_grid(shared=False):
    """A 50 × 50 grid on which a move slips sideways a fifth of the time, with radial features."""
    side, ways = 50, np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
    cells = np.stack(np.divmod(np.arange(side**2), side), axis=1)
    turned = ways[(np.arange(4)[:, None] + [0, 1, 3]) % 4]
    reached = np.clip(cells[:, None, None] + turned, 0, side - 1) @ [side, 1]
    entries = (
        np.tile([0.8, 0.1, 0.1], 4 * side**2),
        (np.arange(4 * side**2).repeat(3), reached.ravel()),
    )
    centres = np.stack(np.meshgrid(*2 * [np.linspace(0, side - 1, 4)]), axis=-1).reshape(-1, 2)
    bumps = np.exp(-((cells[:, None] - centres) ** 2).sum(axis=2) / 200)
    bumps /= np.linalg.norm(bumps, axis=1, keepdims=True)
    features = np.einsum("ab,sk->sabk", np.eye(4), bumps).reshape(side**2, 4, -1)
    features = bumps[reached[..., 0]] if shared else features
    rewards = np.exp(-((cells - [35, 35]) ** 2).sum(axis=1) / 100)
    options = {"horizon": 25, "features": features, "initial": np.full(side**2, side**-2)}
    return lj.from_tables(scipy.sparse.csr_array(entries), rewards, **options), lj.LSVIUCB(), 32, 60


def shared_grid():
    """The same grid, where a move has the features of the cell that it aims for."""
    return slippery_grid(shared=True)


def dense_tables():
    """Random tables in which any state can follow any other, with one-hot features."""
    rng = np.random.default_rng(0)
    moves, rewards = rng.dirichlet(np.ones(50), (50, 5)), rng.random((50, 5))
    return lj.from_tables(moves, rewards, horizon=10), lj.LSVIUCB(), 64, 500


def allocation():
    """Spend a budget of 80 over ten days, up to 40 at once. What is not there cannot be spent."""
    left, spent = np.arange(81)[:, None], np.arange(41)
    moves = np.zeros((81, 41, 81))
    for refund, chance in enumerate([0.5, 0.3, 0.2]):
        after = np.clip(left - spent + refund, 0, 80)
        np.add.at(moves, (left, spent, after), chance)
    u, v = np.broadcast_arrays(left / 80, spent / 40)
    features = np.stack([u**0, u, v, u * v, u**2, v**2, v**0.5, np.abs(u - v / 2) ** 0.5], axis=2)
    options = {"available": spent <= left, "features": features / 2, "initial": left == 80}
    return lj.from_tables(moves, 120 * v**0.5, horizon=10, **options), lj.LSVIUCB(), 64, 300


def garnet(states=500, actions=6, successors=10, dim=20):
    """Each pair leads to a few states anywhere, and has random features."""
    rng, pairs = np.random.default_rng(0), (states, actions)
    moves = rng.random((*pairs, states))
    moves *= moves >= np.sort(moves)[..., -successors, None]
    moves /= moves.sum(axis=2, keepdims=True)
    options = {"horizon": 15, "features": rng.dirichlet(np.ones(dim), pairs)}
    return lj.from_tables(moves, rng.random(pairs), **options), lj.LSVIUCB(), 32, 100


def dense_with_features():
    return garnet(300, 4, 300, 10)


PROBLEMS = inventory, upkeep, slippery_grid, dense_tables, allocation
PROBLEMS += shared_grid, garnet, dense_with_features


def measured(problem, report, repeats):
    name, (mdp, agent, runs, episodes) = problem.__name__, problem()

    def ours():
        result = lj.sweep(mdp, agent, episodes=episodes, seeds=runs, progress=False)
        return result["regret"].values[:, -1]

    calls = {"lj.sweep": ours, "NumPy": lambda: batched_numpy(mdp, agent, episodes, runs)}
    if problem is inventory:
        calls["yardstick"] = functools.partial(stock.regret, *stock.tables())
    seconds, regrets = harness.interleaved(calls, repeats, time.process_time)
    report.figures[name] = {k: runs * episodes / x for k, x in seconds.items()}
    print(name, *(f"{k} {x:,.0f}" for k, x in report.figures[name].items()), "episodes/s", sep="  ")
    own = seconds.pop("lj.sweep")
    for rival, theirs in seconds.items():
        report.require(f"{name}: speed against {rival}", theirs / own, least=LEAST.get(name, 3))
        one, other = regrets["lj.sweep"], regrets[rival]
        distance = abs(one.mean() - other.mean()) / np.sqrt((one.var() + other.var()) / runs)
        report.require(f"{name}: standard errors from {rival}'s regret", distance, most=4)


if __name__ == "__main__":
    # An idle thread of OpenBLAS spins, which would count against NumPy. It reads this on import.
    if os.environ.get("OPENBLAS_NUM_THREADS") != "1":
        sys.exit(subprocess.call(sys.orig_argv, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}))
    parts = [functools.wraps(x)(functools.partial(measured, x)) for x in PROBLEMS]
    sys.exit(harness.run_parts("own_tables", __doc__, parts))
