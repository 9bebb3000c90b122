"""What a sweep asks of an algorithm."""

import dataclasses
from collections.abc import Collection
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from lsvi_jax.blocks.fields import Default, checked_value, make_pytree, traced, traced_fields
from lsvi_jax.blocks.plan import Plan
from lsvi_jax.primitives.pytrees import static
from lsvi_jax.task import Task, Trajectory


@dataclass_transform(frozen_default=True, field_specifiers=(traced, static, dataclasses.field))
@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Subclass this, declare the fields as in a dataclass, and write `init`, `plan` and `update`.

    A field is traced: it holds numbers, or any pytree of arrays, that reach the methods as JAX
    arrays. So a number can go on a grid or be tuned. Declare any other field with `static`. The
    methods describe one run in ordinary JAX. A sweep calls them with float64 on: in each episode
    `plan`, and afterwards `update`.
    """

    # Whether a plan costs many episodes' work, and comes at times that differ from run to run.
    _rare_long_plans: ClassVar[bool] = False
    # The fields that hold a `Default`, or a multiple of one that tree arithmetic has made.
    _defaults: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        make_pytree(cls)

    def __post_init__(self) -> None:
        for name, field in traced_fields(self).items():
            object.__setattr__(self, name, checked_value(name, field, getattr(self, name)))
        marked = (k for k in traced_fields(self) if isinstance(getattr(self, k), Default))
        vars(self)["_defaults"] = tuple(marked)

    def init(self, task: Task, *, episodes: int) -> Any:
        """Return the state before any data: any pytree of arrays.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            episodes: the most that will be played.
        """
        raise NotImplementedError

    def plan(self, task: Task, state: Any, key: PRNGKeyArray) -> Plan:
        """Return the plan for the next episode. What `update` needs of it goes in `plan.extra`.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            state: what `init` or the last `update` returned.
            key: for any random draws.
        """
        raise NotImplementedError

    def update(self, task: Task, state: Any, trajectory: Trajectory, plan: Plan) -> Any:
        """Return the state after an episode that followed `plan`, with the same shapes.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            state: what `init` or the last `update` returned.
            trajectory: what the episode showed.
            plan: the one that it followed.
        """
        raise NotImplementedError

    def plan_is_due(self, task: Task, state: Any, plan: Plan) -> ArrayLike:
        """Optional: say whether to plan again, or to follow `plan` for one more episode.

        Args:
            task: the problem's sizes and features, such as `mdp.task`.
            state: what `init` or the last `update` returned.
            plan: the one in force.
        """
        return True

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
        """Return the action that a plan takes.

        Args:
            plan: from `plan`.
            step: h, counted from 0.
            state: its index or, in a simulator, its features [A,d].
            key: for ties and random actions.
            available: the state's allowed actions, [A], in a simulator that has a mask.
            observation: the state's observation, in a simulator that has them.
        """
        u = jax.random.uniform(key, (), jnp.float32)
        return plan.act(step, plan.view(state, available, observation), u)

    def check(self, task: Task) -> None:
        """Raise a ValueError if this algorithm does not suit the task. Overrides call this too."""
        for name, field in traced_fields(self).items():
            value = getattr(self, name)
            if value is None or field.any_shape:
                continue
            if field.per_step and np.shape(value) != (task.horizon,):
                raise ValueError(
                    f"{name} needs one value for each of the {task.horizon} steps, "
                    f"not shape {np.shape(value)}"
                )
            if not field.per_step and np.ndim(value):
                raise ValueError(
                    f"{name} must be one number, not shape {np.shape(value)}. "
                    f"To try several, pass grid={{{name!r}: [...]}} to sweep, or map lj.run over "
                    "them with jax.vmap"
                )

    def replace(self, **fields: Any) -> Self:
        """Return a copy with some fields changed."""
        new = dataclasses.replace(self, **fields)
        kept = {*self._defaults} - fields.keys() | {*new._defaults}
        vars(new)["_defaults"] = tuple(name for name in traced_fields(new) if name in kept)
        return new

    def in_units(self, task: Task) -> Self:
        """Return a copy whose defaults are numbers in the units of a task's rewards.

        The built-in agents do this themselves. A number that you gave stays as it is.

        Args:
            task: the problem, such as `mdp.task`.
        """
        if not self._defaults:
            return self
        new = self._as_given(self._defaults)
        units = self._units(task).items()
        vars(new).update({k: getattr(new, k) * x for k, x in units if k in self._defaults})
        return new

    def _units(self, task: Task) -> dict[str, Any]:
        """Return the factor of each field that has a `Default`."""
        return {}

    def _with_ridge(self, task: Task, **units: Any) -> dict[str, Any]:
        """Add the ridge's factor, which makes up for a default scale and for no given one."""
        return units | {"ridge": task.rarity if units.keys() <= {*self._defaults} else 1}

    def _as_given(self, names: Collection[str]) -> Self:
        """Return a copy in which these fields mean what they say. Nothing is checked."""
        new = jax.tree.map(lambda x: x, self)
        vars(new)["_defaults"] = tuple(name for name in self._defaults if name not in names)
        return new

    @property
    def keeps_plans(self) -> bool:
        """Whether a plan can outlast its episode."""
        return overrides(self, "plan_is_due")


def overrides(agent: Algorithm, method: str, base: type[Algorithm] = Algorithm) -> bool:
    return getattr(type(agent), method) is not getattr(base, method)
