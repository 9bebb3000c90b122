"""LSVI-UCB on features that it learns from a simulator's observations.

The data are gathered as in BRIEE (Zhang et al., 2022). The decoder's training is ours, and simpler.
"""

import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from lsvi_jax.blocks.by_hand import callable_by_hand
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import COUNT, NON_NEGATIVE, POSITIVE, Algorithm, Default, traced
from lsvi_jax.checks import whole_number
from lsvi_jax.kernels.policy import backward
from lsvi_jax.kernels.ridge import RidgeFit, elliptical_bonus, ridge_regression
from lsvi_jax.primitives.products import dot
from lsvi_jax.primitives.pytrees import Scalar, static
from lsvi_jax.task import Task, Trajectory, View

T = TypeVar("T")
_RIDGE = 0.01  # of the prediction
_FIRST_LOGITS = 0.3  # their standard deviation before training


class Samples(NamedTuple):
    """The latest transitions of one step, for each action. Slots not yet filled hold zeros."""

    observations: Float[Array, "actions slots size"]
    rewards: Float[Array, "actions slots"]
    next_observations: Float[Array, "actions slots size"]
    counts: Int[Array, " actions"]  # of all that were ever stored

    @property
    def filled(self) -> Float[Array, "actions slots"]:
        """1 where a slot holds a transition, else 0."""
        return (jnp.arange(self.rewards.shape[1]) < self.counts[:, None]).astype(jnp.float32)

    def standardised(self, x: Float[Array, "actions slots size"]) -> tuple[Array, Array, Array]:
        """Return (x − centre)/scale, with mean 0 and mean square length 1; centre; and scale."""
        filled = self.filled[..., None]
        count = jnp.maximum(filled.sum(), 1)
        centre = (x * filled).sum(axis=(0, 1)) / count
        x = (x - centre) * filled
        scale = jnp.sqrt(jnp.sum(x**2) / count)
        scale = jnp.where(scale > 0, scale, 1)
        return x / scale, centre, scale


class Decoder(NamedTuple):
    """z = softmax(weights·x + biases): the chance of each hidden state."""

    weights: Float[Array, "latents size"]
    biases: Float[Array, " latents"]

    def __call__(self, x: Float[Array, "size points"]) -> Float[Array, "latents points"]:
        # Points go last, so that the softmax works on long rows.
        return jax.nn.softmax(dot(self.weights, x) + self.biases[:, None], axis=0)


class Experience(NamedTuple):
    samples: Samples  # stacked over the steps
    decoders: Decoder  # likewise
    episodes: Int[Array, ""]


class Round(NamedTuple):
    """The `extra` of a plan."""

    decoders: Decoder
    explored: Int[Array, ""]  # actions are uniform at this step and the next; H for none


def _at(stack: T, h: Array) -> T:
    return jax.tree.map(lambda x: x[h], stack)


@callable_by_hand
class DecoderUCB(Algorithm):
    """Learns a decoder z_h(x) of observations for each step, and plans with φ = e_a ⊗ z.

    Each round explores one step h, in turn. Its episodes follow the plan but act uniformly at h and
    h + 1, and those two transitions are stored. Then the two decoders are trained again, and
    LSVI-UCB plans on all the stored transitions. The simulator's own features are never read.

    Args:
        bonus_scale: the multiplier of ‖φ‖ in the Σ⁻¹ norm; by default half a unit of reward.
        ridge: Σ starts at ridge·I.
        learning_rate: Adam's rate, times the root of an observation's size.
        round_length: the episodes between plans.
        explore_for: rounds that begin after this many episodes only follow the last plan. By
            default exploring never ends, so the plan improves but the rewards received do not.
        latents: the hidden states that a decoder can tell apart.
        slots: the latest transitions kept for each step and action.
        train_steps: Adam's steps in one training of one decoder.
    """

    bonus_scale: Scalar = traced(default=Default(0.5), valid=NON_NEGATIVE)
    ridge: Scalar = traced(default=0.03, valid=POSITIVE)
    learning_rate: Scalar = traced(default=1.0, valid=POSITIVE, kw_only=True)
    round_length: Scalar = traced(default=200, valid=COUNT, kw_only=True)
    explore_for: Scalar | None = traced(default=None, valid=NON_NEGATIVE, kw_only=True)
    latents: int = static(default=3, kw_only=True)
    slots: int = static(default=96, kw_only=True)
    train_steps: int = static(default=50, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("latents", "slots", "train_steps"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))

    def _units(self, task: Task) -> dict[str, Scalar]:
        return {"bonus_scale": task.reward_unit}

    def check(self, task: Task) -> None:
        super().check(task)
        who = type(self).__name__
        if task.observation is None:
            raise ValueError(
                f"{who} learns from observations, so it needs a Simulator with observe=, such as "
                "lj.envs.rotated_lock(). For given features, use LSVIUCB"
            )
        if task.masked:
            raise ValueError(f"{who} tries every action, so the Simulator must have no available=")

    def init(self, task: Task, *, episodes: int | None = None) -> Experience:
        assert task.observation is not None
        size, pairs = math.prod(task.observation.shape), (task.horizon, task.actions)

        def zeros(*shape: int) -> Array:
            return jnp.zeros(shape, jnp.float32)

        seen, rewards = zeros(*pairs, self.slots, size), zeros(*pairs, self.slots)
        return Experience(
            Samples(seen, rewards, seen, jnp.zeros(pairs, jnp.int32)),
            Decoder(zeros(task.horizon, self.latents, size), zeros(task.horizon, self.latents)),
            jnp.int32(0),
        )

    def fit_decoder(self, old: Decoder, samples: Samples, key: PRNGKeyArray) -> Decoder:
        """Return a step's decoder for its samples. Override this to learn it in another way.

        Args:
            old: the step's decoder so far.
            samples: the transitions stored for that step, with rewards in the task's unit.
            key: for any random draws.
        """
        return trained(old, samples, key, self.train_steps, jnp.asarray(self.learning_rate))

    def decode(self, decoder: Decoder, x: Float[Array, "points size"]) -> Float[Array, "points n"]:
        """Return z for each flattened observation. Override this to use other features.

        Args:
            decoder: what `fit_decoder` returned for the step.
            x: an observation in each row.
        """
        return decoder(x.T).T

    def plan(self, task: Task, state: Experience, key: PRNGKeyArray) -> Plan:
        horizon = task.horizon
        explored = state.episodes // jnp.asarray(self.round_length, jnp.int32) % horizon

        def refit(i: Array, decoders: Decoder) -> Decoder:
            h = (explored - i) % horizon  # the two steps that the last round stored
            samples = _at(state.samples, h)
            samples = samples._replace(rewards=samples.rewards / jnp.float32(task.reward_unit))
            new = self.fit_decoder(_at(decoders, h), samples, jax.random.fold_in(key, i))
            return jax.tree.map(lambda stack, x: stack.at[h].set(x), decoders, new)

        decoders = lax.fori_loop(jnp.int32(0), jnp.int32(2), refit, state.decoders)
        cap = jnp.asarray(horizon * task.reward_bound, jnp.float32)
        ridge = jnp.asarray(self.ridge, jnp.float32)

        def z(h: Array, x: Array) -> Array:
            return self.decode(_at(decoders, h), x.reshape(-1, decoders.weights.shape[-1]))

        def q(fits: RidgeFit, z: Array) -> Float[Array, "actions points"]:
            # Q = min(cap, φ·w + β·‖φ‖ in the Σ⁻¹ norm)
            bonus = jax.vmap(elliptical_bonus, (None, 0, None))(z, fits.root, self.bonus_scale)
            return jnp.minimum(cap, dot(fits.weights, z.T) + bonus)

        def backup(next_values: Array, h: Array) -> tuple[Array, RidgeFit]:
            # With φ = e_a ⊗ z, Σ has a block for each action, which is a regression of its own.
            samples = _at(state.samples, h)
            phi = z(h, samples.observations).reshape(*next_values.shape, -1)
            phi, targets = phi * samples.filled[..., None], samples.rewards + next_values
            fits = jax.vmap(ridge_regression, (0, 0, None))(phi, targets, ridge)
            reached = z(h, state.samples.next_observations[jnp.maximum(h - 1, 0)])
            return q(fits, reached).max(axis=0).reshape(next_values.shape), fits

        _, fits = backward(backup, jnp.zeros_like(state.samples.rewards[0]), horizon)

        def q_of_view(h: Array, view: View) -> Array:
            return q(_at(fits, h), z(h, jnp.asarray(view.observation, jnp.float32)))[:, 0]

        if self.explore_for is not None:
            explored = jnp.where(state.episodes < self.explore_for, explored, horizon)
        return Plan.from_function(task, q_of_view, extra=Round(decoders, explored))

    def plan_is_due(self, task: Task, state: Experience, plan: Plan) -> ArrayLike:
        return (state.episodes % self.round_length == 0) & (plan.extra.explored < task.horizon)

    def act(
        self,
        plan: Plan,
        step: ArrayLike,
        state: ArrayLike,
        key: PRNGKeyArray,
        *,
        available: ArrayLike | None = None,
        observation: ArrayLike | None = None,
    ) -> Array:
        uniform = (step == plan.extra.explored) | (step == plan.extra.explored + 1)
        behaviour = plan.replace(epsilon=jnp.asarray(uniform, jnp.float32))
        return super().act(behaviour, step, state, key, observation=observation)

    def update(
        self, task: Task, state: Experience, trajectory: Trajectory, plan: Plan
    ) -> Experience:
        if trajectory.observations is None or trajectory.next_observations is None:
            raise ValueError("DecoderUCB needs the observations and next_observations of a step")
        steps = plan.extra.explored + jnp.arange(2, dtype=jnp.int32)
        if trajectory.states is not None and trajectory.next_states is not None:
            # After a time limit no step was played, although the state reached has features.
            cut = trajectory.next_states[:-1].any((1, 2)) & ~trajectory.states[1:].any((1, 2))
            steps = jnp.where(steps <= jnp.append(cut, True).argmax(), steps, task.horizon)
        actions, counts = trajectory.actions[steps], state.samples.counts
        slots = counts[steps, actions] % self.slots

        def stored(buffer: Array, seen: Array) -> Array:
            rows = seen[steps].reshape(2, *buffer.shape[3:]).astype(buffer.dtype)
            return buffer.at[steps, actions, slots].set(rows, mode="drop")  # drops steps from H on

        samples = Samples(
            stored(state.samples.observations, trajectory.observations),
            stored(state.samples.rewards, trajectory.rewards),
            stored(state.samples.next_observations, trajectory.next_observations),
            counts.at[steps, actions].add(1, mode="drop"),
        )
        return Experience(samples, plan.extra.decoders, state.episodes + 1)


def prediction_loss(z: Float[Array, "actions latents slots"], targets: Array) -> Float[Array, ""]:
    """Return Σ_a min_W ‖z_aᵀW − y_a‖² + ridge·‖W‖², less the constant ‖y‖²."""
    gram = dot(z, z.mT) + _RIDGE * jnp.eye(z.shape[1], dtype=z.dtype)
    sums = dot(z, targets)
    # W is a minimum, so the gradient is exact without going through it.
    w = lax.stop_gradient(dot(jnp.linalg.inv(lax.stop_gradient(gram)), sums))
    return jnp.sum(gram * dot(w, w.mT)) - 2 * jnp.sum(w * sums)


def trained(old: Decoder, samples: Samples, key: PRNGKeyArray, steps: int, rate: Array) -> Decoder:
    """Train a decoder from a random start with Adam. Return it if it predicts better than `old`."""
    import optax  # slow to import, and few programs need it

    filled, size = samples.filled, old.weights.shape[1]
    inputs, centre, scale = samples.standardised(samples.observations)
    reached = samples.standardised(samples.next_observations)[0]
    targets = jnp.concatenate([reached, samples.rewards[..., None]], axis=-1)

    def loss(decoder: Decoder, x: Float[Array, "size points"]) -> Array:
        z = decoder(x).reshape(-1, *filled.shape) * filled
        return prediction_loss(z.swapaxes(0, 1), targets)

    # Adam moves every weight by about its rate, and so a logit by √size times that.
    adam, columns = optax.adam(rate.astype(jnp.float32) * size**-0.5), inputs.reshape(-1, size).T

    def descend(_: Array, carry: PyTree) -> PyTree:
        change, moments = adam.update(jax.grad(loss)(carry[0], columns), carry[1])
        return optax.apply_updates(carry[0], change), moments

    drawn = _FIRST_LOGITS * jax.random.normal(key, old.weights.shape, jnp.float32)
    first = Decoder(drawn, jnp.zeros_like(old.biases))
    weights, biases = lax.fori_loop(0, steps, descend, (first, adam.init(first)))[0]
    new = Decoder(weights / scale, biases - dot(weights, centre) / scale)

    raw = samples.observations.reshape(-1, size).T
    worse = loss(new, raw) > loss(old, raw)  # a NaN is kept, and fails the run
    return jax.tree.map(lambda x, y: jnp.where(worse, x, y), old, new)
