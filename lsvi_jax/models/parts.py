"""The arrays of a finite model, and its mathematics: P·V, backward induction and the checks.

One text serves NumPy, for concrete models in float64, and JAX, for traced ones. Axes are counted
from the right, so it also serves a stack of models, whose arrays have further axes in front.
"""

import dataclasses
import functools
import hashlib
import math
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from lsvi_jax.checks import whole_number
from lsvi_jax.primitives.precision import as_numpy, is_traced, namespace, unshared
from lsvi_jax.primitives.products import dot, most_of_any_run
from lsvi_jax.primitives.pytrees import pytree, static

AnyArray = np.ndarray | Array
Values = Float[AnyArray, "*stack states"]
Pairs = Float[AnyArray, "*stack states actions"]
Step = int | Array
Invalid = bool | Bool[AnyArray, "*stack"]  # what a check returns
T = TypeVar("T")

MAX_TABLE = 2**28  # entries of one table
ROW_TOLERANCE = 1e-5  # accepts rows rounded to float32 or typed with six decimals
TERMINAL = "; a terminal state should lead to itself"  # a remedy for `check_rows`
_SIGN_CHECK_WORK = 10**10  # multiplications to prove a signed model's probabilities non-negative
_DIGEST_BLOCK = 2**20  # numbers copied at once
_LATER: Any = None  # for the arrays that every model has once it is built


@pytree
class Parts:
    """What a finite model is made of. An axis of steps has length H, or 1 to serve every step.

    P_h is `probabilities` if there are any, and else φ·Ψ_h.
    """

    horizon: int = static()
    rewards: Float[AnyArray, "steps states actions"] = _LATER  # `settled` computes φ·θ
    features: Float[AnyArray, "steps states actions dim"] | None = None  # φ; None is one-hot
    factors: Float[AnyArray, "steps dim states"] | None = None  # Ψ
    weights: Float[AnyArray, "steps dim"] | None = None  # θ
    probabilities: Float[AnyArray, "steps states actions slots"] | None = None  # 0 in a spare slot
    successors: Int[AnyArray, "steps states actions slots"] | None = None  # None: slot b is state b
    available: Bool[AnyArray, "steps states actions"] | None = None  # None is every action
    initial: Values = _LATER
    noise: AnyArray | None = None  # the standard deviation of Gaussian noise on the rewards
    normalised: bool | AnyArray = False  # whether the unit of reward is 1, whatever the rewards are
    bernoulli: bool = static(default=False)
    # After `with_features`, the φ that `factors` and `weights` multiply, which no agent sees.
    hidden: Float[AnyArray, "steps states actions rank"] | None = None
    unending: bool = static(default=False)  # whether play goes on past H steps, to any state
    is_settled: bool = static(default=False)
    one_hot: bool = static(default=False)  # known once settled

    def replace(self, **fields: object) -> Self:
        return dataclasses.replace(self, **fields)

    def on_host(self) -> Self:
        """Return the parts in NumPy, with float64."""
        return jax.tree.map(lambda x: np.asarray(x, _dtype(x, np.float64)), self)

    def on_device(self, dtype: type | np.dtype = float) -> Self:
        return jax.tree.map(lambda x: jnp.asarray(x, _dtype(x, dtype)), unshared(self))

    @property
    def xp(self) -> ModuleType:
        return namespace(self.initial)

    @property
    def stack(self) -> tuple[int, ...]:
        """The shape of the stack; () for one model."""
        return self.initial.shape[:-1]

    @property
    def states(self) -> int:
        return self.initial.shape[-1]

    @property
    def actions(self) -> int:
        return self.rewards.shape[-1] if self.features is None else self.features.shape[-2]

    @property
    def dim(self) -> int:
        return self.states * self.actions if self.features is None else self.features.shape[-1]

    @property
    def phi(self) -> AnyArray | None:
        """The features of the true process."""
        return self.features if self.hidden is None else self.hidden

    @property
    def factored(self) -> tuple[AnyArray, AnyArray] | None:
        """φ and Ψ, if their product is how the model moves."""
        if self.probabilities is None and self.phi is not None and self.factors is not None:
            return self.phi, self.factors

    @property
    def steady(self) -> bool:
        """Whether the transitions and the available actions are the same at every step."""
        moves = self.factored or [self.probabilities]
        return self._one_step(*moves, self.available)

    @property
    def stationary(self) -> bool:
        return self.steady and self._one_step(self.rewards, self.features)

    def _one_step(self, *arrays: AnyArray | None) -> bool:
        return all(x is None or x.shape[len(self.stack)] == 1 for x in arrays)

    def at(self, array: AnyArray | None, h: Step) -> AnyArray:
        """Return step h of one of the arrays that this model has."""
        assert array is not None
        return on_step(array, h, len(self.stack))

    def _rows(self, array: AnyArray | None, h: Step) -> AnyArray:
        """Return step h of an array [steps,S,A,n] as a matrix [S·A, n]."""
        return (pairs := self.at(array, h)).reshape(*self.stack, -1, pairs.shape[-1])

    def expect(self, h: Step, values: Values) -> Pairs:
        """Return P_h·V as [S,A]."""
        if self.probabilities is None:
            pairs = matvec(self._rows(self.phi, h), matvec(self.at(self.factors, h), values))
        elif self.successors is None:
            pairs = matvec(self._rows(self.probabilities, h), values)
        else:
            listed = self._rows(self.successors, h)
            if self.stack:
                flat = listed.reshape(*self.stack, -1)
                reached = self.xp.take_along_axis(values, flat, axis=-1).reshape(listed.shape)
            else:
                reached = values[..., listed]
            pairs = einsum("...b,...b->...", self._rows(self.probabilities, h), reached)
        return pairs.reshape(*pairs.shape[:-1], self.states, self.actions)

    def push(self, h: Step, pairs: Pairs) -> Values:
        """Return Σ pairs(s,a)·P_h(·|s,a) as [S]: the transpose of `expect`."""
        pairs = pairs.reshape(*pairs.shape[:-2], -1)
        if self.probabilities is None:
            mean_feature = matvec(self._rows(self.phi, h).mT, pairs)
            return matvec(self.at(self.factors, h).mT, mean_feature)
        if self.successors is None:
            return matvec(self._rows(self.probabilities, h).mT, pairs)
        flows = pairs[..., None] * self._rows(self.probabilities, h)
        return sum_by_state(flows, self._rows(self.successors, h), self.states, 2)

    def backup(self, h: Step, values: Values, forbidden: float = -np.inf) -> Pairs:
        """Return r_h + P_h·V as [S,A], and `forbidden` for an action that is."""
        q = self.at(self.rewards, h) + self.expect(h, values)
        if self.available is None:
            return q
        return self.xp.where(self.at(self.available, h), q, forbidden)

    def optimal_q(self) -> Float[AnyArray, "*stack horizon states actions"]:
        def step(values: Values, h: Step) -> tuple[Values, Pairs]:
            q = self.backup(h, values)
            return largest(q), q

        q = scan(step, self.xp.zeros_like(self.initial), self.horizon, reverse=True)[1]
        return read_only(self.xp.moveaxis(q, 0, -3))

    def can_follow(self, h: Step, pairs: AnyArray) -> AnyArray:
        """Say which states can follow any of the marked pairs [S,A]."""
        pairs = pairs.astype(self.initial.dtype)
        if self.probabilities is not None:
            return self.push(h, pairs) > 0
        mixture = matvec(self._rows(self.phi, h).mT, pairs.reshape(*pairs.shape[:-2], -1))
        psi, rounding = self.at(self.factors, h).mT, 1e-13 if pairs.dtype == np.float64 else 1e-5
        # Where signed terms cancel, rounding is all that is left.
        return matvec(psi, mixture) > rounding * matvec(abs(psi), abs(mixture))

    def reachable(self) -> Bool[AnyArray, "*stack horizon states"]:
        """Say whether some policy has a chance of being in a state at a step."""
        xp, everything = self.xp, np.ones(self.actions, bool)

        def step(here: AnyArray, h: Step) -> tuple[AnyArray, AnyArray]:
            allowed = everything if self.available is None else self.at(self.available, h)
            return self.can_follow(h, here[..., None] & allowed), here

        reached = scan(step, self.initial > 0, self.horizon, until_fixed=self.steady)[1]
        return read_only(xp.moveaxis(reached, 0, -2))

    def table(self) -> Float[AnyArray, "*stack steps states actions states"]:
        """Return the listed probabilities with an entry for every next state."""
        assert self.probabilities is not None
        if self.successors is None:
            return self.probabilities
        return sum_by_state(self.probabilities, self.successors, self.states, 1)

    def settled(self) -> Self:
        """Return the form in which the model is solved, played and recognised.

        Rewards become a table and rows sum to 1. What only values can show is used if they are
        concrete: equal steps, one-hot features, rows that are mostly zero, and an idle mask.
        """
        if self.is_settled:
            return self
        xp, concrete = self.xp, self.xp is np
        once = functools.partial(squeeze_steps, axis=len(self.stack))
        names = "features", "hidden", "factors", "weights", "available"
        parts = self.replace(**{name: once(getattr(self, name)) for name in names})
        if concrete and parts.available is not None and parts.available.all():
            parts = parts.replace(available=None)
        if concrete and parts.noise is not None and not parts.noise.any():
            parts = parts.replace(noise=None)
        order = one_hot_order(parts.features) if concrete else None
        if parts.factored and order is not None:
            phi, psi = parts.factored
            table = psi[..., order, :] if parts.hidden is None else phi @ psi[..., None, :, :]
            parts = parts.replace(probabilities=table)
        if parts.probabilities is not None and parts.successors is None:
            parts = parts._with_rows_listed()
        if concrete and parts.successors is not None:
            in_order = np.arange(parts.states)
            if parts.successors.shape[-1] == parts.states and (parts.successors == in_order).all():
                parts = parts.replace(successors=None)
        rewards = parts.rewards
        if (theta := parts.weights) is not None and parts._one_step(parts.phi):
            rewards = einsum("...sad,...hd->...hsa", parts.at(parts.phi, 0), theta)
        elif theta is not None and parts.phi is not None:
            rewards = einsum("...hsad,...hd->...hsa", parts.phi, theta)
        if parts.available is not None:
            rewards = xp.where(parts.available, rewards, 0.0)
        one_hot = parts.features is None or order is not None
        parts = parts.replace(rewards=once(rewards), is_settled=True, one_hot=one_hot)
        return jax.tree.map(read_only, parts)

    def _with_rows_listed(self) -> Self:
        xp, table, order = self.xp, self.table(), None
        if self.available is not None:  # a forbidden action leads to state 0
            used = rows_in_use(self.available, table.shape[-4])
            table = xp.where(used[..., None], table, np.arange(self.states) == 0)
        if xp is jnp:
            kept = jnp.where(table < 0, 0, table)
            return self.replace(probabilities=kept / lax.stop_gradient(kept.sum(-1, keepdims=True)))
        table = squeeze_steps(table, -4)
        slots = max(1, int((table > 0).sum(axis=-1).max()))
        # With more slots, a dense product beats gathering.
        if slots <= max(8, self.states // 4) and not (table > 0).all():
            steps = np.moveaxis(as_numpy(table), -4, 0)
            firsts = [np.argsort(t <= 0, kind="stable")[..., :slots].astype("i4") for t in steps]
            order = np.stack(firsts, axis=-4)
            table = np.take_along_axis(table, order, axis=-1)
        kept = np.maximum(table, 0, order="C")
        with np.errstate(invalid="ignore"):  # a gradient is a model too, and its rows may be zero
            kept /= kept.sum(axis=-1, keepdims=True)
        return self.replace(probabilities=kept, successors=order)

    def poisoned(self, invalid: Invalid) -> Self:
        """Return the parts with NaN for every number where `invalid`: a factor, as in gradients."""

        def poison(x: Array) -> Array:
            factor = jnp.where(invalid, jnp.nan, 1).astype(x.dtype)
            return x * factor.reshape(*self.stack, *(1,) * (x.ndim - len(self.stack)))

        names = "rewards", "factors", "weights", "probabilities", "initial"
        return self.replace(**{name: jax.tree.map(poison, getattr(self, name)) for name in names})

    def identity(self) -> dict[str, object]:
        """Return what tells settled models apart. It never changes: stored sweeps match by it.

        A key for a later feature appears only in the models that use that feature.
        """
        moves = [self.factors]
        if self.probabilities is not None:
            slots = np.arange(self.states) if self.successors is None else self.successors
            listed = np.broadcast_to(slots.astype(np.int32), self.probabilities.shape)
            moves = [listed, self.probabilities]
        noise = 0.0
        if self.noise is not None:
            noise = digest(self.noise) if self.stack else self.noise.item()
        identity: dict[str, object] = {
            name: getattr(self, name) for name in ("states", "actions", "dim", "horizon")
        }
        identity |= {
            "reward_noise": "bernoulli" if self.bernoulli else noise,
            "features": "one-hot" if self.features is None else digest(self.features),
            "transitions": digest(*moves),
            # Digest the numbers given: products of them may round differently on another machine.
            "rewards": digest(self.rewards if self.weights is None else self.weights),
            "initial": digest(self.initial),
        }
        if self.hidden is not None:
            identity["hidden features"] = digest(self.hidden)
        if self.available is not None:
            identity["available"] = digest(self.available.astype(np.uint8))
        return identity | ({"instances": math.prod(self.stack)} if self.stack else {})


def digest(*arrays: AnyArray | None) -> str:
    hasher = hashlib.sha256()
    for array in map(np.asarray, arrays):
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        for at in range(0, array.size, _DIGEST_BLOCK):
            hasher.update((flat[at : at + _DIGEST_BLOCK] + 0).data)  # adding 0 turns −0.0 into 0.0
    return hasher.hexdigest()[:16]


def one_hot_order(features: AnyArray | None) -> np.ndarray | None:
    """Return each pair's coordinate, [S,A], if the features are the d distinct unit vectors."""
    if features is None:
        return None
    steps, states, actions, dim = features.shape[-4:]
    if steps > 1 or dim != states * actions:
        return None
    phi = np.asarray(features[(0,) * (features.ndim - 3)])
    if np.count_nonzero(phi) != dim or (phi.max(axis=2) != 1).any() or (features != phi).any():
        return None
    order = phi.argmax(axis=2)
    return order if len(np.unique(order)) == dim else None


# The checks. Each raises for concrete arrays, and for traced ones says whether it would have.


def refuse(bad: AnyArray, rank: int, explain: Callable[[tuple[int, ...]], str]) -> Invalid:
    """Raise `explain(index)` at the first fault. Axes before the last `rank` are a stack's."""
    if namespace(bad) is jnp:
        return bad.any(axis=tuple(range(-rank, 0)))
    if bad.any():
        index = tuple(np.argwhere(bad)[0].tolist())
        instance = ", ".join(map(str, index[: len(index) - rank]))
        raise ValueError((f"in instance {instance}, " if instance else "") + explain(index))
    return False


def _place(index: tuple[int, ...]) -> str:
    return "step {}, state {}, action {}".format(*index[-3:])


def rows_in_use(available: AnyArray | None, steps: int) -> AnyArray:
    """Say which rows of transitions [steps,S,A] belong to an action that is ever available."""
    if available is None:
        return np.array(True)
    return available.any(axis=-3, keepdims=True) if steps == 1 else available


def check_rows(sums: Pairs, lowest: Pairs, available: AnyArray | None, remedy: str = "") -> Invalid:
    """Refuse used rows, given by their sums and minima [steps,S,A], that are no distributions."""
    used = rows_in_use(available, sums.shape[-3])
    rule = f"Each row must be a probability distribution over next states{remedy}"

    def negative(i: tuple[int, ...]) -> str:
        return (
            f"the transitions at {_place(i)} hold the negative probability {lowest[i]:.6g}. {rule}"
        )

    def uneven(i: tuple[int, ...]) -> str:
        forbid = "" if sums[i] else ". To forbid the action instead, pass available="
        return f"the transitions at {_place(i)} sum to {sums[i]:.6g}, not 1. {rule}{forbid}"

    off = (sums > 1 + ROW_TOLERANCE) | (sums < 1 - ROW_TOLERANCE)  # no copy of a large table
    invalid = refuse((lowest < -ROW_TOLERANCE / 10) & used, 3, negative)
    return invalid | refuse(off & used, 3, uneven)


def check_available(available: AnyArray | None) -> Invalid:
    def explain(i: tuple[int, ...]) -> str:
        when = f" at step {i[-2]}" if squeeze_steps(np.asarray(available), -3).shape[-3] > 1 else ""
        return (
            f"state {i[-1]} has no available action{when}. Every state needs one: give a terminal "
            "state or a wall an action that leads to itself and pays 0"
        )

    return available is not None and refuse(~available.any(axis=-1), 2, explain)


def check_initial(initial: Values) -> Invalid:
    least, total = initial.min(axis=-1), initial.sum(axis=-1)
    return refuse(
        (least < 0) | (abs(total - 1) > ROW_TOLERANCE),
        0,
        lambda i: (
            f"initial must be non-negative and sum to 1, but its least entry is {least[i]:.6g} "
            f"and its sum {total[i]:.6g}"
        ),
    )


def check_rewards(parts: Parts) -> Invalid:
    """Check the rewards of settled parts, and their noise."""
    means, invalid = parts.rewards, _check_finite(parts, "rewards")
    if parts.noise is not None:
        invalid |= refuse(parts.noise < 0, 0, lambda _: "reward_noise must not be negative")
    return invalid | (
        parts.bernoulli
        and refuse(
            abs(means - 0.5) > 0.5 + ROW_TOLERANCE / 10,
            3,
            lambda i: (
                f"Bernoulli rewards need means in [0, 1], but the mean at {_place(i)} is "
                f"{means[i]:.6g}. Rescale the rewards, or give reward_noise a number"
            ),
        )
    )


def _check_finite(parts: Parts, name: str) -> Invalid:
    if (array := getattr(parts, name)) is None:
        return False
    return refuse(
        ~parts.xp.isfinite(array),
        array.ndim - len(parts.stack),
        lambda _: (
            f"the model's {name} must not be NaN or infinite. A model that was built from invalid "
            "arrays under jit or vmap holds NaN: build it outside them to learn the cause. Under "
            "them, a reward of −inf also needs available="
        ),
    )


def check_transitions(parts: Parts) -> Invalid:
    """Check all but the rewards."""
    names = "features", "hidden", "factors", "probabilities", "initial", "noise"
    faults = [_check_finite(parts, name) for name in names]
    faults += [check_available(parts.available), check_initial(parts.initial)]
    if (rows := parts.probabilities) is not None:
        faults.append(check_rows(rows.sum(axis=-1), rows.min(axis=-1), parts.available, TERMINAL))
    elif parts.factored:
        phi, psi = parts.factored
        sums = matvec(phi.reshape(*phi.shape[:-3], -1, phi.shape[-1]), einsum("...s->...", psi))
        sums = sums.reshape(*sums.shape[:-1], parts.states, parts.actions)
        signed = (phi.min() < 0) | (psi.min() < 0)
        faults.append(check_rows(sums, _lowest(parts, sums.shape, signed), parts.available))
    return functools.reduce(operator.or_, faults)


def _lowest(parts: Parts, shape: tuple[int, ...], signed: Invalid) -> Pairs:
    """Return each row's least entry in φ·Ψ, [steps,S,A], or 0 where it cannot be negative."""
    xp, (steps, states, actions) = parts.xp, shape[-3:]
    dim = cast(AnyArray, parts.factors).shape[-2]
    # A huge signed model is checked at evenly spaced states only: the cost is quadratic.
    checked = np.arange(0, states, -(-steps * states**2 * actions * dim // _SIGN_CHECK_WORK))
    size = min(len(checked), -(-128 // actions))
    blocks = np.resize(checked, (-(-len(checked) // size), size))

    def least(_: AnyArray, turn: Step) -> tuple[AnyArray, AnyArray]:
        h, block = turn // len(blocks), xp.asarray(blocks)[turn % len(blocks)]
        phi = parts.at(parts.phi, h)[..., block, :, :].reshape(*parts.stack, -1, dim)
        psi = parts.at(parts.factors, h)
        return _, (phi @ psi if xp is np else dot(phi, psi)).min(axis=-1)

    def search() -> Pairs:
        found = xp.moveaxis(scan(least, xp.zeros(()), steps * len(blocks))[1], 0, -2)
        found = found.reshape(*parts.stack, steps, -1, actions)
        places = np.searchsorted(checked, np.arange(states), "right") - 1
        return found[..., places, :] * np.isin(np.arange(states), checked)[:, None]

    def zeros() -> Pairs:
        return xp.zeros(shape, parts.initial.dtype)

    if xp is np:
        return search() if signed else zeros()
    parts = lax.stop_gradient(parts)
    return lax.cond(most_of_any_run(signed), search, zeros)


def require_entries(product: str, entries: int, limit: int = MAX_TABLE) -> None:
    if entries > limit:
        raise ValueError(f"{product} is {entries:,}, above the limit of {limit:,}. Make it smaller")


def checked_sizes(horizon: int, states: int, actions: int) -> tuple[int, int, int]:
    horizon, states = whole_number("horizon", horizon), whole_number("states", states)
    if (size := horizon * states * (actions := whole_number("actions", actions))) > MAX_TABLE:
        raise ValueError(
            f"horizon × states × actions is {size:,}, above the limit of {MAX_TABLE:,} for a "
            "finite model. Make it smaller, or write it as a Simulator"
        )
    return horizon, states, actions


# What NumPy and JAX spell differently.


class derived(Generic[T]):
    """A property that is kept if its owner is concrete. A kept tracer could outlive its trace."""

    def __init__(self, function: Callable[..., T]) -> None:
        self.function, self.__doc__ = function, function.__doc__

    def __get__(self, owner: object, kind: type | None = None) -> T:
        if owner is None:
            return cast(T, self)
        value = self.function(owner)
        if not is_traced(owner):
            vars(owner)[self.function.__name__] = value
        return value


def _dtype(x: object, floats: type | np.dtype) -> type | np.dtype:
    kind = np.dtype(getattr(x, "dtype", float)).kind
    return {"i": np.int32, "b": bool}.get(kind, floats)


def read_only(array: AnyArray) -> AnyArray:
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def on_step(array: AnyArray, h: Step, axis: int = 0) -> AnyArray:
    h, axis = h if array.shape[axis] > 1 else 0, axis % array.ndim
    if isinstance(h, int | np.integer):
        return array[(slice(None),) * axis + (h,)]
    return lax.dynamic_index_in_dim(array, h, axis, keepdims=False, allow_negative_indices=False)


def squeeze_steps(array: AnyArray, axis: int = 0) -> AnyArray:
    """Keep only the first step of a concrete array, if all are equal."""
    if not isinstance(array, np.ndarray):
        return array
    steps = np.moveaxis(array, axis, 0)
    alike = all(np.array_equal(steps[0], step) for step in steps[1:])
    return np.moveaxis(steps[:1], 0, axis) if alike else array


def einsum(formula: str, *arrays: AnyArray) -> AnyArray:
    if namespace(*arrays) is np:
        return np.einsum(formula, *arrays)
    return jnp.einsum(formula, *arrays, precision="highest")


def matvec(matrix: AnyArray, vector: AnyArray) -> AnyArray:
    product = np.matmul if namespace(matrix, vector) is np else dot
    if matrix.ndim == 2:
        return product(vector, matrix.T)
    return product(matrix, vector[..., None])[..., 0]


def largest(q: Pairs) -> Values:
    """Return the maximum over the actions. NumPy is slow to reduce a short last axis."""
    if namespace(q) is np and q.shape[-1] <= 8:
        return functools.reduce(np.maximum, np.moveaxis(as_numpy(q), -1, 0))
    return q.max(axis=-1)


def sum_by_state(amounts: AnyArray, successors: AnyArray, states: int, rank: int) -> Values:
    """Add up the last `rank` axes of `amounts` into one entry for each next state."""
    lead = amounts.shape[:-rank]
    size = math.prod(lead) * states
    index = np.arange(0, size, states).reshape(*lead, *(1,) * rank) + successors
    if namespace(amounts, successors) is np:
        return np.bincount(index.ravel(), amounts.ravel(), size).reshape(*lead, states)
    return jnp.zeros(size, amounts.dtype).at[index].add(amounts).reshape(*lead, states)


def while_loop(
    xp: ModuleType, goes_on: Callable[[T], object], step: Callable[[T], T], carry: T
) -> T:
    if xp is jnp:
        return lax.while_loop(goes_on, step, carry)
    while goes_on(carry):
        carry = step(carry)
    return carry


def scan(
    step: Callable[[AnyArray, Step], tuple[AnyArray, AnyArray | None]],
    carry: AnyArray,
    length: int,
    *,
    reverse: bool = False,
    until_fixed: bool = False,
) -> tuple[AnyArray, PyTree]:
    """`lax.scan` over 0 … length − 1, in NumPy if the carry is.

    `until_fixed` promises that `step` ignores its index, so a carry that repeats ends the work.
    """
    if namespace(carry) is jnp:
        return lax.scan(step, carry, jnp.arange(length, dtype=jnp.int32), reverse=reverse)
    outputs: PyTree = None
    for i in range(length)[:: -1 if reverse else 1]:
        old, (carry, output) = carry, step(carry, i)
        if output is not None:
            if outputs is None:
                outputs = np.empty((length, *output.shape), output.dtype)
            outputs[i] = output
        if until_fixed and np.array_equal(old, carry):
            outputs[i:] = output
            break
    return carry, outputs
