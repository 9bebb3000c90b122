"""Policy iteration without a horizon, for one model whose table [S,A,S] is too large to build.

It is Puterman's (Markov Decision Processes, 1994, sections 6.4 and 9.2), in SciPy. Alone, it can
take a round for each state, since news of a better reward travels one step a round. So some rounds
lead all states to the news at once, along shortest paths. A result that it cannot vouch for is NaN.

`leak` is 1 − γ, and 0 asks for the gain. With a leak the gain is 0, and the bias is the value.
"""

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.sparse import csgraph, csr_array, diags_array, linalg

from lsvi_jax.models.parts import Parts, largest
from lsvi_jax.primitives.precision import as_numpy

Values = Float[np.ndarray, " states"]
Pairs = Float[np.ndarray, "states actions"]
Actions = Int[np.ndarray, " states"]

_ROUNDS = 200
_PLANE = 3  # a grid in the plane has a squared band below this many times its states
_WORK = 1e11  # multiplications for which a wider chain is factorised as a last resort
_NEAR_GAIN = 1e-9  # a leak whose best policy nearly has the best gain


class Listed:
    """A model as a sparse matrix with a row for each pair. A forbidden action pays −inf."""

    def __init__(self, rows: csr_array, rewards: Pairs) -> None:
        self.rows, self.rewards = rows, rewards

    def drift(self, values: Values) -> Pairs:
        """Return P·V − V."""
        return _drift(self.rows, values).reshape(self.rewards.shape)

    def evaluate(self, policy: Actions, leak: float) -> tuple[Values, Values]:
        """Return a policy's gain and bias."""
        chain, paid = self.rows[pairs := _pairs(self, policy)], self.rewards.flat[pairs]
        if leak:
            solve = _solver((1 - leak) * chain, leak * sparse.eye_array(len(paid), format="csr"))
            return 0 * paid, solve(paid)
        first, closed = _classes(chain)
        # A closed class's first state has the bias 0, so its place can hold the class's gain.
        states = np.flatnonzero(closed)
        solve = _solver(
            chain, csr_array((1.0 * closed[states], (states, first[states])), chain.shape)
        )
        gains = solve(paid * closed)[first]
        gain = np.full(len(paid), least := gains[closed].min())
        if (above := np.where(closed, gains - least, 0)).max() > 1e-13 * abs(paid).max():
            arrives = abs(solve(1.0 * closed) - 1).max() < 1e-8  # all of the chance, in some class
            gain += solve(above) if arrives else np.nan
        return gain, solve(paid - gain)

    def lead(self, policy: Actions, prizes: Values, costs: Pairs) -> Actions:
        """Send each state along its cheapest path to a prize, if that costs less than the prize."""
        (states, actions), back, most = costs.shape, self.rows.T.tocsr(), prizes.max()
        small, pairs, sources = 1e-10 * most, np.arange(costs.size), np.flatnonzero(prizes)
        # Edges run against time: from a state to the pairs that lead to it, from a pair to its own
        # state, and from a root to the prizes.
        tolls = (costs.ravel()[back.indices] + small) / back.data
        weights = tolls, np.full(len(pairs), small), most - prizes[sources] + small
        ends = back.indices + states, pairs // actions, sources
        starts = back.indptr, back.nnz + 1 + pairs, [back.nnz + len(pairs) + len(sources)]
        root = states + len(pairs)
        graph = csr_array(tuple(map(np.concatenate, (weights, ends, starts))), (root + 1,) * 2)
        before = csgraph.dijkstra(graph, True, root, True, limit=most)[1][:states]
        return np.where((before >= 0) & (prizes == 0), (before - states) % actions, policy)

    def level(self, policy: Actions, gain: Values, noise: float) -> tuple[Pairs, Actions]:
        """Return a cost of inf on actions that can change the gain, as no closed class has them.

        Also lead closed classes to a better gain that lies behind many small chances in a row.
        It shows only where it rises out of the noise, as an action with no lower next state.
        """
        apart, forbidden = _apart(self.rows, gain), self.rewards == -np.inf
        down, up = (
            _by_row(self.rows, x > noise).reshape(forbidden.shape) > 0 for x in (-apart, apart)
        )
        upward, costs = up & ~down & ~forbidden, np.where(up | down | forbidden, np.inf, 0)
        if (prizes := 1.0 * upward.any(axis=1)).any():
            led = self.lead(np.where(prizes, upward.argmax(axis=1), policy), prizes, costs)
            if (led != policy)[_classes(self.rows[_pairs(self, policy)])[1]].any():
                return costs, led
        return costs, policy


class Signed:
    """A model P = φ·Ψ with negative factors. It has no graph to follow, so it is solved in d×d."""

    def __init__(self, phi: np.ndarray, psi: np.ndarray, rewards: Pairs, rounding: float) -> None:
        self.basis, triangle = np.linalg.qr(psi.T)  # so that the features' scale has no say
        self.rows, self.rewards, self.rounding = phi @ triangle.T, rewards, rounding

    def drift(self, values: Values) -> Pairs:
        values = values - values[0]  # a constant has no say, and would cost digits
        return (self.rows @ (values @ self.basis)).reshape(self.rewards.shape) - values[:, None]

    def evaluate(self, policy: Actions, leak: float) -> tuple[Values, Values]:
        phi, paid = (1 - leak) * self.rows[pairs := _pairs(self, policy)], self.rewards.flat[pairs]
        flow = np.eye(phi.shape[1]) - self.basis.T @ phi
        limit = 0 * flow
        if not leak:
            left, sizes, right = np.linalg.svd(flow)
            closed = sizes < 1e-13 * max(1, sizes[0])
            if not closed.any() or (sizes[~closed] < max(1e-10, self.rounding)).any():
                return np.nan * paid, np.nan * paid  # a way out of some class may be only rounding
            left, right = left[:, closed].T, right[closed].T
            limit = right @ np.linalg.solve(left @ right, left)
        gain = phi @ (limit @ (paid @ self.basis))
        return gain, paid - gain + phi @ np.linalg.solve(flow + limit, (paid - gain) @ self.basis)

    def level(self, policy: Actions, gain: Values, noise: float) -> tuple[Pairs, Actions]:
        return np.where(self.drift(gain) < -noise, np.inf, 0), policy


def solve(
    parts: Parts, leak: float, policy: Pairs, improve: bool, rounding: float
) -> tuple[float, Pairs]:
    """Return a value and its policy: the given one or, to `improve` on it, the best."""
    (S, A), rewards = parts.rewards.shape[1:], as_numpy(parts.rewards)[0]
    if parts.probabilities is None:
        rows, psi = as_numpy(parts.phi).reshape(S * A, -1), as_numpy(parts.factors)[0]
    else:
        chances, psi = parts.probabilities.reshape(S * A, -1), None
        pair, slot = np.nonzero(chances)
        reached = (
            slot if parts.successors is None else parts.successors.reshape(S * A, -1)[pair, slot]
        )
        rows = csr_array((chances[pair, slot], (pair, reached)), (S * A, S))
    # A long horizon multiplies what a row misses of 1. A forbidden action's row may be empty.
    sums = rows @ (np.ones(S) if psi is None else psi.sum(axis=1))
    rows = diags_array(1 / np.where(sums > 0.5, sums, 1)) @ rows
    if not improve:
        mix = csr_array((policy.ravel(), np.arange(S * A), A * np.arange(S + 1)))
        rows, rewards = mix @ rows, (policy * rewards).sum(axis=1, keepdims=True)
    elif parts.available is not None:
        rewards = np.where(parts.available[0], rewards, -np.inf)

    steps = 1
    if psi is None:
        model = Listed(csr_array(rows), rewards)
    elif min(rows.min(), psi.min()) < 0:
        model = Signed(rows, psi, rewards, rounding)
    else:
        model, steps, leak = _in_half_steps(rows, psi, rewards), 2, leak / (1 + (1 - leak) ** 0.5)
    first = np.pad(improve * policy.argmax(axis=1), (0, len(model.rewards) - S))
    values, actions = _best(model, first, leak or _NEAR_GAIN)
    if not leak:
        values = steps * _best(model, actions, 0)[0]
    value = float(parts.initial @ values[:S] / parts.initial.sum())
    return value, np.eye(A)[actions[:S]] if improve else policy


def _in_half_steps(phi: np.ndarray, psi: np.ndarray, rewards: Pairs) -> Listed:
    """Return the model in which φ leads to one of d further states, and Ψ leads back."""
    mass, actions = psi.sum(axis=1), rewards.shape[1]
    there = csr_array(phi * mass)
    back = csr_array(psi / np.where(mass > 0, mass, 1)[:, None])[
        np.arange(len(psi)).repeat(actions)
    ]
    rows = csr_array(sparse.block_array([[None, there], [back, None]]))
    return Listed(rows, np.pad(rewards, [(0, len(psi)), (0, 0)]))


def _best(model: Listed | Signed, policy: Actions, leak: float) -> tuple[Values, Actions]:
    """Improve the gain or, among the actions that keep it, the bias. Return the value or gain."""
    (gain, bias), mixed = model.evaluate(policy, leak), False
    for turn in range(_ROUNDS):
        if not np.isfinite(gain + bias).all():
            break
        pairs, better, costs = _pairs(model, policy), policy, 0
        scale = abs(model.rewards.flat[pairs]).max()
        noise = 1e-12 * float(scale)
        scores = np.where(
            model.rewards > -np.inf, model.drift(gain) if np.ptp(gain) else 0, -np.inf
        )
        slack = noise + (0 if mixed else 2 * abs(scores.flat[pairs]).max())
        if not (scores > slack).any():
            if np.ptp(gain):
                costs, better = model.level(policy, gain, noise)
            scores = model.rewards + (1 - leak) * model.drift(bias) - (gain + leak * bias)[:, None]
            missed = 0 if mixed else abs(scores.flat[pairs]).max()
            slack, scores = 2e-10 * scale + 5e-16 * abs(bias) + 2 * missed, scores - costs
        best = largest(scores)
        prizes = np.where((best > slack) & (better == policy).all(), best, 0)
        better = np.where(prizes, scores.argmax(axis=1), better)
        if not mixed and (better == policy).all():  # so none earns more than the slack above it
            sure = np.max(slack) <= 1e-5 * scale
            return (bias if leak else gain) * (1 if sure else np.nan), policy
        if isinstance(model, Listed) and (mixed := turn % 2 and turn > 2 and prizes.any()):
            # Leading may go wrong, so each state keeps the better of the two policies.
            better = model.lead(better, prizes, np.maximum(best, 0)[:, None] - scores)
            new_gain, new_bias = model.evaluate(better, leak)
            take = np.where(abs(new_gain - gain) <= noise, new_bias > bias, new_gain > gain)
            policy = np.where(take, better, policy)
            gain, bias = np.where(take, (new_gain, new_bias), (gain, bias))
        else:
            gain, bias = model.evaluate(policy := better, leak)
    return np.nan * gain, policy


def _pairs(model: Listed | Signed, policy: Actions) -> Actions:
    return np.arange(0, model.rewards.size, model.rewards.shape[1]) + policy


def _apart(rows: csr_array, values: np.ndarray) -> np.ndarray:
    """Return V(s') − V(s) for each listed move."""
    moves = np.diff(rows.indptr[:: (len(rows.indptr) - 1) // len(values)])
    return values[rows.indices] - values.repeat(moves)


def _by_row(rows: csr_array, terms: np.ndarray) -> np.ndarray:
    return csr_array((terms, rows.indices, rows.indptr), rows.shape).sum(axis=1)


def _drift(rows: csr_array, values: Values) -> np.ndarray:
    """Return P·V − V from differences, which keep the least chance beside the largest V."""
    return _by_row(rows, rows.data * _apart(rows, values))


def _classes(chain: csr_array) -> tuple[Actions, Bool[np.ndarray, " states"]]:
    """Return the first state of each state's communicating class, and whether that is closed."""
    labels = csgraph.connected_components(chain, connection="strong")[1]
    leaving = labels.repeat(np.diff(chain.indptr))[_apart(chain, labels) != 0]
    return np.unique(labels, return_index=True)[1][labels], ~np.isin(labels, leaving)


def _solver(chain: csr_array, extra: csr_array) -> Callable[[Values], Values]:
    """Return b -> the x with extra·x − drift(x) = b, refined as far as rounding allows.

    A chain that mixes slowly is narrow as a rule, and then cheap to factorise. A wide one would
    fill its factors, so Krylov's methods are tried first, the cheaper before the surer.
    """
    moves = chain - diags_array(chain.diagonal())
    states, band = len(chain.indptr) - 1, _squared_band(moves)
    # The margin keeps a part that takes for ever to leave from making the matrix singular.
    own = extra + diags_array(moves.sum(axis=1) * (1 + 1e-14))
    matrix, jacobi = own - moves, diags_array(1 / own.diagonal())
    guide = functools.cache(lambda: _guide(own, moves))
    factors = functools.cache(lambda: linalg.splu(matrix.tocsc()))
    start = np.sin(np.arange(states))  # from 0, a sparse b would break the first down
    surer = functools.partial(linalg.gcrotmk, matrix, rtol=0, atol=1e-4, maxiter=60)
    learnt = []  # the slow directions, which one solve hands to the next
    methods = [
        lambda b: linalg.bicgstab(matrix, b, start, rtol=0, atol=1e-4, maxiter=500, M=jacobi),
        lambda b: surer(b, M=guide()),
        lambda b: surer(b, M=guide(), m=60, CU=learnt),
    ] * (band > _PLANE * states)

    def roughly(b: Values) -> Values:
        while methods:
            with np.errstate(all="ignore"):
                x = methods[0](b)[0]
                if abs(matrix @ x - b).max() < 0.01:
                    return x
            del methods[0]
        return factors().solve(b) if band <= max(_PLANE * states, _WORK / states) else np.nan * b

    def solve(b: Values) -> Values:
        x, last = np.zeros(len(b)), np.inf
        while last > 1e-12 * abs(x).max():
            residual = b - extra @ x + _drift(chain, x)
            if not (left := abs(residual).max()) > (2e-15 * abs(x).max() if methods else 0):
                break
            step = left * roughly(residual / left)
            if not (size := abs(step).max()) < last / 2:
                break
            x, last = x + step, size
        return x

    return solve


def _guide(own: csr_array, moves: csr_array) -> linalg.LinearOperator:
    """Return a preconditioner, which solves within and between the parts that weak moves join."""
    strong = moves.copy()
    strong.data *= moves.data > 0.03 * moves.max(axis=1).toarray().repeat(np.diff(moves.indptr))
    strong.eliminate_zeros()
    count, labels = csgraph.connected_components(strong)
    members, diagonal = csr_array(sparse.eye_array(count))[labels], own.diagonal()
    between = linalg.splu((members.T @ (own - moves) @ members).tocsc()).solve
    within = (
        linalg.splu((own - strong).tocsc()).solve
        if _squared_band(strong) <= _PLANE * len(labels)
        else None
    )

    def apply(b: Values) -> Values:
        return (within(b) if within else b / diagonal) + between(np.bincount(labels, b))[labels]

    return linalg.LinearOperator(moves.shape, apply)


def _squared_band(moves: csr_array) -> float:
    """Put the states in a row, and return the mean squared length of a move along it.

    Factorising costs about that for each state. It costs little for a tree, or for a few hubs,
    such as a start to which all return.
    """
    states = len(moves.indptr) - 1
    if states <= 1000 or np.diff(moves.indptr).max() <= 1:
        return 0
    usual = np.bincount(moves.indices, minlength=states) < states**0.5
    if moves.nnz > 20 * states or usual.mean() < 0.99:
        return states**2 / 6
    moves = moves[usual][:, usual]
    places = np.argsort(csgraph.reverse_cuthill_mckee(moves))
    return float(np.sum(_apart(moves, 1.0 * places) ** 2) / max(1, moves.nnz))
