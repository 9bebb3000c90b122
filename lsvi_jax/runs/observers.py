"""Recording your own quantities in a sweep."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, dataclass_transform

from jaxtyping import Array, ArrayLike, Bool, Float, Int

from lsvi_jax.blocks.plan import Plan
from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.primitives.pytrees import pytree, static
from lsvi_jax.task import Task, Trajectory


class Episode(NamedTuple):
    """All that happened in one episode of one run."""

    number: Int[Array, ""]  # from 1, as in a result's `episode`
    task: Task
    agent: Algorithm  # with this run's values from the grid
    state: Any  # the agent's, before the episode
    plan: Plan  # that was followed
    replanned: Bool[Array, ""]  # whether that plan was made for this episode
    trajectory: Trajectory
    next_state: Any
    regret: Float[Array, ""]  # exact, of this episode alone; 0 in a simulator
    true_states: tuple[Any, Any]  # the environment's own, before and after each step


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
@dataclasses.dataclass(frozen=True, eq=False)
class Observer:
    """Subclass this to record a quantity that needs a memory, such as a running sum.

    Fields are arrays, or pytrees of them, unless declared `static`. The methods describe one run
    in ordinary JAX, with float64 on, and cannot change the run.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        pytree(cls)

    def init(self, task: Task, agent: Algorithm, state: Any) -> Any:
        """Return the memory before the first episode: any pytree of arrays.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            agent: the algorithm, with this run's values from the grid.
            state: the agent's, before any data.
        """
        return None

    def update(self, memory: Any, episode: Episode) -> Any:
        """Return the memory after an episode. It is called for every episode.

        Args:
            memory: what `init` or the last `update` returned.
            episode: has its `number`, `task`, `agent`, `state`, `plan`, `replanned`, `trajectory`,
                `next_state`, `regret` and `true_states`.
        """
        return memory

    def record(self, memory: Any, episode: Episode) -> Mapping[str, ArrayLike]:
        """Return named arrays. It is called after `update`, for the recorded episodes only.

        Args:
            memory: what `update` returned for this episode.
            episode: as in `update`.
        """
        raise NotImplementedError


class FunctionObserver(Observer):
    function: Callable[[Episode], Mapping[str, ArrayLike]] = static()

    def record(self, memory: Any, episode: Episode) -> Mapping[str, ArrayLike]:
        return self.function(episode)
