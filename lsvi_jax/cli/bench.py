"""`lsvi-jax bench`: time a sweep of LSVI-UCB beside batched NumPy, and compare their regrets."""

import argparse
import bisect
import math
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtr, stdtrit

from lsvi_jax.agents.lsvi import LSVIUCB
from lsvi_jax.cli import options
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.parts import Parts, on_step
from lsvi_jax.models.switching import Switching
from lsvi_jax.sweeps.sweep import sweep

_FEW_STATES = 32  # among so few, a dense product is quicker than a sparse one


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, options.count
    options.add_env_arguments(parser, families=False)
    add("--episodes", type=count, default=200, metavar="N", help="in each run (default: 200)")
    add("--seeds", type=count, default=64, metavar="N", help="the runs (default: 64)")
    add("--bonus-scale", type=float, metavar="X", help="by default the agent's")
    add("--ridge", type=float, metavar="X", help="by default the agent's")
    add("--pooled", action="store_true", help="fit every step on the data of all steps")


def execute(arguments: argparse.Namespace) -> int:
    mdp = options.problem_from(arguments).make()
    if not isinstance(mdp, LinearMDP | Switching) or mdp._stack:
        found = "a stack" if isinstance(mdp, LinearMDP) else f"a {type(mdp).__name__}"
        raise ValueError(f"bench needs one finite model, as lj.from_tables makes, not {found}")
    given = {k: x for k in ("bonus_scale", "ridge") if (x := getattr(arguments, k)) is not None}
    agent = LSVIUCB(**given, pooled=arguments.pooled)
    episodes, runs = arguments.episodes, arguments.seeds
    if runs < 2:
        raise ValueError("comparing mean regrets needs at least two --seeds")
    os.environ["LSVI_JAX_CACHE_SIZE"] = "0"  # or a stored program would hide the compiling

    def ours() -> np.ndarray:
        return sweep(mdp, agent, episodes=episodes, seeds=runs, progress=False).regret.values[:, -1]

    (cold, _), (warm, found) = _timed(ours), _timed(ours)
    compiling = max(0, cold - warm)
    slow, expected = _timed(lambda: batched_numpy(mdp, agent, episodes, runs))
    alone, _ = _timed(lambda: batched_numpy(mdp, agent, episodes, 1))
    for name, seconds, regrets in (("lsvi-jax", warm, found), ("NumPy", slow, expected)):
        rate = runs * episodes / seconds
        print(f"{name:9}{rate:12,.0f} episodes/s   mean regret {regrets.mean():,.7g}")
    print(f"That is {slow / warm:.3g} times NumPy's speed, after {compiling:.1f} s of compiling.")
    if enough := break_even(runs, compiling, warm, slow, alone):
        print(f"With the compiling, it wins from about {enough:,} runs of {episodes:,} episodes.")
    else:
        print("These runs do not show from how many it wins. Try more --seeds or --episodes.")
    margin = by_chance(found, expected) + 1e-4 * mdp.task.reward_unit * episodes  # and rounding
    agree = abs(found.mean() - expected.mean()) <= margin
    verdict = "agree within" if agree else "differ by more than"
    print(f"The mean regrets {verdict} {margin:,.6g}, the most that chance would explain.")
    return int(not agree)


def by_chance(one: np.ndarray, other: np.ndarray) -> float:
    """Return four standard errors of the difference of the means, widened by Student's t."""
    freedom = len(one) - 1
    return float(stdtrit(freedom, ndtr(4)) * np.sqrt((one.var() + other.var()) / freedom))


def break_even(runs: int, compiling: float, warm: float, slow: float, alone: float) -> int | None:
    """Return the fewest runs that repay the compiling, if the seconds of `runs` runs show that.

    NumPy took `slow`, and `alone` for one run. In a small batch that overhead is nearly all of it.
    """
    saving = (slow - alone) / (runs - 1) - warm / runs
    if slow < 1.5 * alone or saving <= 0:
        return None
    return 1 + max(0, math.ceil((compiling + warm / runs - alone) / saving))


def _timed(call: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    began, result = time.perf_counter(), call()
    return time.perf_counter() - began, result


class _Step:
    """One step of a model. Action a in state s is row a·S + s, and the runs are the columns."""

    def __init__(self, parts: Parts, h: int) -> None:
        def rows(table: Any) -> np.ndarray:
            return np.swapaxes(on_step(table, h), 0, 1).reshape(parts.actions * parts.states, -1)

        self.rewards = rows(parts.rewards)
        self.forbidden = (
            slice(0) if parts.available is None else np.flatnonzero(~rows(parts.available))
        )
        self.features = np.empty((0, 0)) if parts.one_hot else rows(parts.features)
        self.factors = None if parts.factors is None else np.asarray(on_step(parts.factors, h))
        # The chances of the slots or, with factors, the φ that they multiply.
        found = parts.probabilities, parts.hidden, parts.features
        self.moves: Any = rows(next(x for x in found if x is not None))
        self.cdfs = (self.moves if self.factors is None else self.factors).cumsum(axis=1).copy("F")
        self.successors = None if parts.successors is None else rows(parts.successors)
        if self.successors is not None:
            pairs = np.arange(len(self.moves)).repeat(self.moves.shape[1])
            entries = self.moves.ravel(), (pairs, self.successors.ravel())
            self.moves = csr_array(entries, (len(self.moves), parts.states))
            self.moves.eliminate_zeros()
            if parts.states <= _FEW_STATES:
                self.moves = self.moves.toarray()

    def backup(self, values: np.ndarray) -> np.ndarray:
        q = self.moves @ (values if self.factors is None else self.factors @ values)
        return np.add(q, self.rewards, out=q)

    def draw_slots(self, pairs: np.ndarray, u: np.ndarray) -> np.ndarray:
        if self.factors is None:
            cdfs = self.cdfs.T.take(pairs, axis=1)
        else:
            cdfs = self.cdfs.T @ self.moves[pairs].T
        return (cdfs[:-1] <= u * cdfs[-1]).sum(axis=0)


class _Counts:
    """One step's regression on one-hot features, which counts the next states in their slots."""

    def __init__(self, step: _Step, states: int, ridge: float, runs: int) -> None:
        self.visits = np.full((len(step.rewards), runs), ridge)
        self.earned, self.widths = np.zeros_like(self.visits), self.visits**-0.5
        self.reached = slice(None) if step.successors is None else step.successors
        self.counts = np.zeros((len(self.visits), step.cdfs.shape[1], runs))

    def q(self, values: np.ndarray, scale: float) -> np.ndarray:
        sums = np.einsum("...br,...br->...r", self.counts, values[self.reached]) + self.earned
        return sums / self.visits + scale * self.widths

    def add(self, pairs: np.ndarray, rewards: np.ndarray, slots: np.ndarray, _: np.ndarray) -> None:
        (width, runs), every = self.counts.shape[1:], np.arange(len(pairs))
        self.counts.ravel()[(pairs * width + slots) * runs + every] += 1  # flat indices are quicker
        self.earned.ravel()[place := pairs * runs + every] += rewards
        self.visits.ravel()[place] = visits = self.visits.ravel()[place] + 1
        self.widths.ravel()[place] = 1 / np.sqrt(visits)


class _RankOne:
    """One step's regression on general features, by the Sherman–Morrison formula."""

    def __init__(self, step: _Step, states: int, ridge: float, runs: int) -> None:
        self.phi, dim = step.features, step.features.shape[1]
        self.inverse = np.tile(np.eye(dim) / ridge, (runs, 1, 1))
        self.variances = np.tile((self.phi**2).sum(axis=1, keepdims=True) / ridge, runs)
        self.earned, self.flows = np.zeros((runs, dim)), np.zeros((runs, states, dim))

    def q(self, values: np.ndarray, scale: float) -> np.ndarray:
        sums = self.earned + (values.T.copy()[:, None] @ self.flows)[:, 0]
        q = np.sqrt(np.abs(self.variances))
        q *= scale
        return np.add(q, self.phi @ (self.inverse @ sums[..., None])[..., 0].T, out=q)

    def add(self, pairs: np.ndarray, rewards: np.ndarray, _: np.ndarray, after: np.ndarray) -> None:
        x = self.phi[pairs]
        gains = (self.inverse @ x[..., None])[..., 0]
        gains /= np.sqrt(1 + (gains * x).sum(axis=1, keepdims=True))
        self.inverse -= gains[:, :, None] * gains[:, None]
        drops = self.phi @ gains.T
        self.variances -= np.square(drops, out=drops)
        self.earned += x * rewards[:, None]
        self.flows[np.arange(len(x)), after] += x


def batched_numpy(
    mdp: LinearMDP | Switching, agent: LSVIUCB, episodes: int, runs: int
) -> np.ndarray:
    """Return each run's exact regret, from float64 NumPy that plays all the runs at once."""
    task, rng, every = mdp.task, np.random.default_rng(0), np.arange(runs)
    agent, (S, A, H) = agent.in_units(task), (mdp.states, mdp.actions, mdp.horizon)
    models, at = (mdp.models, mdp.at) if isinstance(mdp, Switching) else ([mdp], ())
    arrays = [model._checked for model in models]
    if at and task.tabular:  # the models' slots must mean the same
        arrays = [x.replace(probabilities=x.table(), successors=None) for x in arrays]
    steps = [[_Step(x, 0)] * H if x.stationary else [_Step(x, h) for h in range(H)] for x in arrays]
    kind = _Counts if task.tabular else _RankOne
    data = [
        kind(step, S, float(agent.ridge), runs) for step in steps[0][: 1 if agent.pooled else H]
    ]
    data *= H // len(data)
    cap = H * task.reward_bound if agent.cap is None else agent.cap
    best, total = np.zeros((H, A, S, runs), bool), np.zeros(runs)
    for k in range(episodes):
        now = bisect.bisect(at, k)
        parts, values, true = arrays[now], np.zeros((S, runs)), np.zeros((S, runs))
        for h, step in reversed(list(enumerate(steps[now]))):
            q = data[h].q(values, float(agent.bonus_scale))
            q[step.forbidden] = -np.inf
            values = np.minimum(q.reshape(A, S, runs).max(axis=0), cap)
            ties = np.greater_equal(q.reshape(A, S, runs), values - task.tolerance, out=best[h])
            true = np.einsum("asr,asr->sr", ties, step.backup(true).reshape(A, S, runs))
            true /= ties.sum(axis=0, dtype=np.int32)
        total += parts.initial @ (models[now].optimal_q[0].max(axis=1)[:, None] - true)
        s = rng.choice(S, runs, p=parts.initial)
        for h, (step, u) in enumerate(zip(steps[now], rng.random((H, 3, runs)), strict=True)):
            counts = best[h][:, s, every].cumsum(axis=0)
            pairs = (counts[:-1] <= u[0] * counts[-1]).sum(axis=0) * S + s
            slots, rewards = step.draw_slots(pairs, u[1]), step.rewards[pairs, 0]
            s = slots if step.successors is None else step.successors[pairs, slots]
            if parts.noise is not None:
                rewards = rng.normal(rewards, parts.noise)
            data[h].add(pairs, 1.0 * (u[2] < rewards) if parts.bernoulli else rewards, slots, s)
    return total
