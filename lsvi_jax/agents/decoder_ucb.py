"""LSVI-UCB on features that it learns from a simulator's observations.

The data are gathered as in BRIEE (Zhang et al., 2022). The decoder's training is ours, and simpler.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from lsvi_jax.blocks.by_hand import callable_by_hand
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import COUNT, NON_NEGATIVE, POSITIVE, Algorithm, Default, traced
from lsvi_jax.checks import whole_number
from lsvi_jax.kernels.policy import backward
from lsvi_jax.kernels.ridge import RidgeFit, elliptical_bonus, ridge_regression
from lsvi_jax.primitives.indexing import argmax
from lsvi_jax.primitives.products import dot
from lsvi_jax.primitives.pytrees import Scalar, static
from lsvi_jax.task import Task, Trajectory, View

T = TypeVar("T")
_RIDGE = 0.01  # of the prediction
_FIRST_LOGITS = 0.3  # their standard deviation before training
_COMPONENTS = 16  # the principal ones that are clustered, or two for each latent
_LLOYD_STEPS = 12
_FLOOR = 0.05  # added to each variance within clusters, where the whole variance is 1
_TIGHTNESS = 0.2  # the weight of the observation's likelihood, against that of the outcome
_OVERFIT = 150  # twice the log-likelihood that training on the outcomes may gain by chance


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
    h + 1, and those two transitions are stored. Then the two decoders are fitted again, and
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
        restarts: each fit clusters the observations from this many random starts, and from as many
            trained decoders. It keeps the clusters that best predict the reward and the next
            observation. None trains one decoder on the raw observations, and does not cluster.
    """

    bonus_scale: Scalar = traced(default=Default(0.5), valid=NON_NEGATIVE)
    ridge: Scalar = traced(default=0.03, valid=POSITIVE)
    learning_rate: Scalar = traced(default=1.0, valid=POSITIVE, kw_only=True)
    round_length: Scalar = traced(default=200, valid=COUNT, kw_only=True)
    explore_for: Scalar | None = traced(default=None, valid=NON_NEGATIVE, kw_only=True)
    latents: int = static(default=3, kw_only=True)
    slots: int = static(default=96, kw_only=True)
    train_steps: int = static(default=50, kw_only=True)
    restarts: int | None = static(default=6, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (
            "latents",
            "slots",
            "train_steps",
            *["restarts"] * (self.restarts is not None),
        ):
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))

    def _units(self, task: Task) -> dict[str, Scalar]:
        return {"bonus_scale": task.reward_unit}

    def _as_released(self) -> Self:
        return self.replace(restarts=None) if self.restarts == DecoderUCB.restarts else self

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
        train = partial(trained, steps=self.train_steps, rate=jnp.asarray(self.learning_rate))
        if self.restarts is None:
            return train(old, samples, key)
        return clustered(old, samples, jax.random.split(key, self.restarts), train)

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
            steps = jnp.where(steps <= argmax(jnp.append(cut, True)), steps, task.horizon)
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


def principal_axes(x: Float[Array, "points size"], count: int) -> tuple[Array, Array]:
    """Return axes [size,count] on which centred points have sums of squares 1; and their lengths.

    This is subspace iteration (Halko et al., 2011). An axis without variance is shrunk instead.
    """
    shape = x.shape[1], min(count, *x.shape)
    axes = jax.random.normal(jax.random.key(jnp.int32(0)), shape, jnp.float32)
    axes = lax.fori_loop(0, 3, lambda _, q: jnp.linalg.qr(dot(dot(x, q).T, x).T)[0], axes)
    _, lengths, rotation = jnp.linalg.svd(dot(x, axes), full_matrices=False)
    return dot(axes, rotation.T) / jnp.maximum(lengths, 1e-3 * lengths[0] + 1e-12), lengths


def scatter(z: Float[Array, "groups points"], x: Float[Array, "points n"]) -> tuple[Array, Array]:
    """Return each group's mean, and the covariance within groups. Rows in no group must be 0."""
    sizes = z.sum(axis=1, keepdims=True)
    means = dot(z, x) / jnp.maximum(sizes, 1)
    freedom = jnp.maximum(jnp.maximum(sizes - 1, 0).sum(), 1)
    within = (dot(x.T, x) - dot(means.T, sizes * means)) / freedom
    return means, within + _FLOOR * jnp.eye(x.shape[1], dtype=x.dtype)


def log_det(covariance: Float[Array, "n n"]) -> Float[Array, ""]:
    return 2 * jnp.log(jnp.linalg.cholesky(covariance).diagonal()).sum()


def clustered(
    old: Decoder, samples: Samples, keys: PRNGKeyArray, train: Callable[..., Decoder]
) -> Decoder:
    """Cluster the observations from several starts, and decode the clusters that predict best.

    k-means finds what is brightest, and training what predicts, though it overfits. Lloyd's method
    then settles each start without the outcomes, in the metric of the covariance within clusters.
    """
    (latents, size), (actions, slots) = old.weights.shape, samples.rewards.shape
    filled = samples.filled.ravel()
    n = jnp.maximum(filled.sum(), 1)

    def whitened(raw: Array) -> tuple[Array, Array, Array, Array]:
        x, centre, scale = samples.standardised(raw)
        x = x.reshape(len(filled), -1)
        axes, lengths = principal_axes(x, max(_COMPONENTS, 2 * latents))
        return dot(x, axes) * n**0.5, lengths, axes * n**0.5 / scale, centre

    both = jax.vmap(whitened)(jnp.stack([samples.observations, samples.next_observations]))
    x, lengths, axes, centre = (part[0] for part in both)
    rewards = samples.standardised(samples.rewards[..., None])[0].reshape(-1, 1)
    y = jnp.concatenate([both[0][1], rewards], axis=1)

    def members(decoder: Decoder, x: Array) -> Float[Array, "latents points"]:
        logits = dot(decoder.weights, x.T) + decoder.biases[:, None]
        return (argmax(logits) == jnp.arange(latents, dtype=jnp.int32)[:, None]) * filled

    def k_means(key: PRNGKeyArray, power: Array) -> Array:
        u = x * lengths**power
        means = u[argmax(jax.random.uniform(key, filled.shape, u.dtype) * filled)][None]
        for _ in range(latents - 1):  # each seed is the point farthest from the others
            gaps = jnp.sum((u[:, None] - means) ** 2, axis=2).min(axis=1) * filled
            means = jnp.concatenate([means, u[argmax(gaps)][None]])

        def nearest(means: Array) -> Array:
            return members(Decoder(means, -jnp.sum(means**2, axis=1) / 2), u)

        return lax.fori_loop(
            0, _LLOYD_STEPS, lambda _, z: nearest(scatter(z, u)[0]), nearest(means)
        )

    def predictive(key: PRNGKeyArray) -> Array:
        seen, reached = x.reshape(actions, slots, -1), y.reshape(actions, slots, -1)
        white = Samples(seen, jnp.zeros_like(samples.rewards), reached, samples.counts)
        blank = Decoder(jnp.zeros((latents, x.shape[1]), x.dtype), jnp.zeros_like(old.biases))
        return members(train(blank, white, key), x)

    def discriminant(z: Array) -> Decoder:
        means, within = scatter(z, x)
        weights = cho_solve(cho_factor(within), means.T).T
        return Decoder(weights, jnp.where(z.any(axis=1), -jnp.sum(weights * means, 1) / 2, -1e9))

    def settled(z: Array) -> tuple[Decoder, Array]:
        """Return the decoder, and −2/n times the Gaussian log-likelihood given its clusters."""
        z = lax.fori_loop(0, _LLOYD_STEPS, lambda _, z: members(discriminant(z), x), z)
        by_action = z[:, None] * jnp.repeat(jnp.eye(actions, dtype=z.dtype), slots, axis=1)
        of_y, of_x = scatter(by_action.reshape(-1, len(y)), y)[1], scatter(z, x)[1]
        loss = log_det(of_y) + _TIGHTNESS * log_det(of_x)
        return discriminant(z), loss

    kept = members(old, samples.observations.reshape(-1, size))[None]
    # From the observations as they are to whitened ones, in which a rare state stands out.
    powers = jnp.linspace(1, 0, len(keys), dtype=x.dtype)
    starts = jnp.concatenate([jax.vmap(k_means)(keys, powers), jax.vmap(predictive)(keys), kept])
    decoders, losses = jax.vmap(settled)(starts)
    weights, biases = _at(decoders, argmax(-losses.at[len(keys) :].add(_OVERFIT / n)))
    weights = dot(weights, axes.T)
    return Decoder(weights, biases - dot(weights, centre))
