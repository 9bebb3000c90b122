"""The agents. Each says how it explores; the backward pass is shared."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.agents.base import Agent
from lsvi_jax.agents.fields import (
    ANY,
    NON_NEGATIVE,
    OPEN_PROBABILITY,
    POSITIVE,
    PROBABILITY,
    agent_class,
    traced,
)
from lsvi_jax.agents.learning import AgentState, Noise
from lsvi_jax.checks import probability_level, real_number, whole_number
from lsvi_jax.task import Task, static


@agent_class
class LSVIUCB(Agent):
    """LSVI-UCB (Jin, Yang, Wang and Jordan, 2020). See `Agent` for the shared options.

    Args:
        bonus_scale: the multiplier of ‖φ‖ in the Σ⁻¹ norm.
        ridge: Σ starts at ridge·I. An untried action looks best only if bonus_scale/√ridge is
            about H.
        step_scales: a further multiplier of the bonus for each step, [H].
        bonus_growth: the factor by which the bonus's multiplier changes with every tenfold of the
            episode number: episode k = 1, 2, … has bonus_scale · bonus_growth^log10(k).
    """

    bonus_scale: Any = traced(default=0.3, valid=NON_NEGATIVE)
    ridge: Any = traced(default=1e-4, valid=POSITIVE)
    step_scales: Any = traced(default=None, valid=NON_NEGATIVE, per_step=True, kw_only=True)
    bonus_growth: Any = traced(default=None, valid=POSITIVE, kw_only=True)

    _has_bonus: ClassVar[bool] = True

    @classmethod
    def theoretical(
        cls, *, dim: int, horizon: int, episodes: int, delta: float = 0.05, constant: float = 1.0
    ) -> Self:
        """Return the paper's setting: ridge 1 and bonus_scale = c·d·H·√log(2dKH/δ).

        The paper leaves the `constant` c open. With c = 1, Q stays at its cap for a very long time.
        """
        size = whole_number("dim", dim) * whole_number("horizon", horizon)
        events = 2 * size * whole_number("episodes", episodes) / probability_level("delta", delta)
        scale = real_number("constant", constant, low=0) * size * math.sqrt(math.log(events))
        return cls(bonus_scale=scale, ridge=1.0)

    def _bonus_scales(self, task: Task, state: AgentState, episode: Array) -> Array:
        scale = self.bonus_scale
        if self.bonus_growth is not None:
            scale = scale * self.bonus_growth ** jnp.log10(episode.astype(jnp.float64) + 1)
        return scale if self.step_scales is None else scale * self.step_scales


@agent_class
class EpsilonGreedy(Agent):
    """LSVI without a bonus that acts uniformly at random with probability `epsilon`.

    With epsilon = 1 it is the uniform policy.
    """

    epsilon: Any = traced(default=0.1, valid=PROBABILITY)
    ridge: Any = traced(default=0.1, valid=POSITIVE)

    def _random_share(self) -> Array:
        return self.epsilon


@agent_class
class RLSVI(Agent):
    """Randomised LSVI (Osband, Van Roy and Wen, 2016): weights from N(w, noise_scale²·Σ⁻¹)."""

    noise_scale: Any = traced(default=0.1, valid=NON_NEGATIVE)
    ridge: Any = traced(default=1e-3, valid=POSITIVE)

    def _draw_weights(self, weights: Array, noise: Noise, key: PRNGKeyArray) -> Array:
        return (weights + self.noise_scale.astype(weights.dtype) * noise(key))[None]


@agent_class
class LSVIPHE(Agent):
    """LSVI-PHE (Ishfaq et al., 2021): Q is the maximum over `samples` draws like RLSVI's."""

    noise_scale: Any = traced(default=0.1, valid=NON_NEGATIVE)
    ridge: Any = traced(default=1e-4, valid=POSITIVE)
    samples: int = static(default=4)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "samples", whole_number("samples", self.samples, high=256))

    def _draw_weights(self, weights: Array, noise: Noise, key: PRNGKeyArray) -> Array:
        draws = jax.lax.map(noise, jax.random.split(key, self.samples))
        return weights[None] + self.noise_scale.astype(weights.dtype) * draws


@agent_class
class LinUCB(Agent):
    """LinUCB for models of horizon 1, with the self-normalised confidence radius.

    The radius is noise·√(2·log(det(Σ)^½ · ridge^(−d/2) / delta)) + √ridge·weight_bound
    (Abbasi-Yadkori, Pál and Szepesvári, 2011). With noise = 0 it is frozen, and this is
    `LSVIUCB` without a cap.

    Args:
        noise: σ, the sub-Gaussian scale of the reward noise.
        weight_bound: a bound on ‖θ‖.
        delta: the chance allowed for the confidence set ever to miss θ.
    """

    noise: Any = traced(default=1.0, valid=NON_NEGATIVE)
    weight_bound: Any = traced(default=1.0, valid=NON_NEGATIVE)
    delta: Any = traced(default=0.05, valid=OPEN_PROBABILITY)
    ridge: Any = traced(default=1.0, valid=POSITIVE)
    cap: Any = traced(default=math.inf, valid=ANY, kw_only=True)

    _has_bonus: ClassVar[bool] = True
    _reads_determinant: ClassVar[bool] = True

    def _check(self, task: Task) -> None:
        super()._check(task)
        if task.horizon != 1:
            raise ValueError(f"LinUCB needs horizon 1, not {task.horizon}; use LSVIUCB instead")

    def _bonus_scales(self, task: Task, state: AgentState, episode: Array) -> Array:
        assert state.log_det is not None
        radius = self.noise * jnp.sqrt(state.log_det - 2 * jnp.log(self.delta))
        return radius + jnp.sqrt(self.ridge) * self.weight_bound
