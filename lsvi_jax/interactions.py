"""Two interactions that work with every agent as it is. examples/ has others to copy."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from lsvi_jax.blocks.plan import Plan
from lsvi_jax.checks import refuse_masked
from lsvi_jax.kernels.offline import read_log
from lsvi_jax.models import values
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.prepare import Model, is_model
from lsvi_jax.primitives.indexing import take_each
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.primitives.pytrees import Scalar
from lsvi_jax.runs.interaction import Run, as_arrays
from lsvi_jax.runs.loop import Episodes
from lsvi_jax.task import Task, Trajectory

__all__ = ["Continuing", "WarmStart"]

_AXES = "seed", "episode", "step"
_OWN_SEEDS = 2**30  # `tune` and `compare` choose theirs from here on


class Continuing(Episodes):
    """One unbroken stream of steps: each round plays H more, from where the last one ended.

    The agent plans before each round, so a model of horizon 1 gives a plan at every step. Regret
    is the steps played times the optimal gain, minus the mean rewards met. Results count `steps`.

    Args:
        env: a finite model that is the same at every step.
    """

    env: LinearMDP
    gain: Scalar = dataclasses.field(init=False)  # the best reward per step in the long run

    def __post_init__(self) -> None:
        if not isinstance(self.env, LinearMDP):
            raise TypeError(
                f"Continuing needs a finite model that never switches, not {self.env!r:.60}"
            )
        if not np.all(self.env.stationary):
            raise ValueError(
                f"Continuing needs a model that is the same at every step, such as river_swim, but "
                f"{self.env!r:.60} is not. Build one from arrays that have no axis of steps"
            )
        object.__setattr__(self, "env", self.env._for_a_stream())
        object.__setattr__(self, "gain", values.optimal_gain(self.env))

    @property
    def _steps_per_round(self) -> int:
        return self.env.horizon

    def _first_position(self, run: Run) -> Array:
        return self.env.play(lambda *_: jnp.int32(0), _own_key(run))[0].states[0]

    def _plan_regret(self, plan: Plan, episode: Array) -> float:
        return 0.0

    def _episode_regret(self, plan_regret: Array, trajectory: Trajectory) -> Array:
        means = take_each(jnp.asarray(self.env.rewards[:1]), trajectory.states, trajectory.actions)
        return plan_regret + self.env.horizon * self.gain - means.sum()


class WarmStart(Episodes):
    """Ordinary episodes, by an agent that has first learnt from a log, one episode at a time.

    Args:
        env: a model.
        log: `(states, actions, rewards, next_states)`, each [episodes, H] as the offline kernels
            take them; or a `Trajectory`, a dict or a Dataset with those names. With a further
            first axis there is one log for each seed: of n logs, seed s has number s mod n. Axes
            called seed, episode and step may come in any order. A simulator's log is a stack of
            the trajectories that `lj.play` gives.
    """

    env: Model
    log: PyTree

    def __post_init__(self) -> None:
        if not is_model(self.env):
            raise TypeError(f"WarmStart needs a model, not {self.env!r:.60}")
        object.__setattr__(self, "log", _checked_log(self.log, self.env.task))

    def _check_seeds(self, seeds: int | list[int]) -> None:
        if self.log.actions.ndim < 3:
            return
        logs = len(self.log.actions)
        own = range(min(seeds, logs + 1)) if isinstance(seeds, int) else seeds
        own = [seed % logs for seed in own if seed < _OWN_SEEDS]
        if len(set(own)) < len(own):
            raise ValueError(
                f"two seeds would share one of the {logs} logs, since seed s has log s mod {logs}. "
                "Give a log for each seed, or one log without the seeds' axis"
            )

    def _first_state(self, run: Run, episodes: int) -> PyTree:
        agent, task, log = run.agent, self.env.task, self.log
        if log.actions.ndim == 3:
            log = jax.tree.map(lambda x: jnp.asarray(x)[run.stream[1] % len(x)], log)
        log = log._replace(rewards=jnp.asarray(log.rewards, jnp.float64))

        def learn(state: PyTree, episode: tuple[Trajectory, Array]) -> tuple[PyTree, None]:
            # Most agents' `update` does not read the plan, and then it is never computed.
            plan = agent.plan(task, state, episode[1]).settled(task)
            return agent.update(task, state, episode[0], plan), None

        first = as_arrays(agent.init(task, episodes=episodes + len(log.actions)))
        return lax.scan(learn, first, (log, jax.random.split(_own_key(run), len(log.actions))))[0]


def _own_key(run: Run) -> Array:
    """Return a key that no episode has."""
    return jax.random.fold_in(run.key, np.uint32(2**32 - 1))


def _checked_log(log: PyTree, task: Task) -> Trajectory:
    names = Trajectory._fields
    if hasattr(log, "keys") and all(name in log for name in names):
        log = Trajectory(**{x: log[x] for x in (*names, *Trajectory.__annotations__) if x in log})
    if not isinstance(log, tuple | list) or len(log) != len(names):
        raise TypeError(f"log must be the four arrays ({', '.join(names)}), not {log!r:.60}")
    log = _in_order(log if isinstance(log, Trajectory) else Trajectory(*log))
    log = _simulator_log(log, task) if task.states is None else _finite_log(log)
    if log.actions.ndim not in (2, 3) or log.actions.shape[-1] != task.horizon:
        raise ValueError(
            f"a log must have shape [episodes, H] or [seeds, episodes, H] with the model's H = "
            f"{task.horizon}, not {log.actions.shape}"
        )
    for bad, fault in _faults(log, task):
        if is_traced(bad):  # nothing can be raised, so the run fails
            log = log._replace(rewards=jnp.where(bad, jnp.nan, log.rewards))
        elif bad.any():
            *seed, episode, h = np.argwhere(bad)[0]
            which = f"log {seed[0]}" if seed else "the log"
            raise ValueError(f"step {h} of episode {episode} of {which} {fault}")
    return log


def _in_order(log: Trajectory) -> Trajectory:
    """Put xarray's named axes in the order [seeds, episodes, H]. Other names keep their order."""
    dims = getattr(log.actions, "dims", ())
    wanted, others = _AXES[-len(dims) :] if dims else (), [x for x in dims if x not in _AXES]
    if not {*dims} & {*_AXES} <= {*wanted} or len(dims) > len(_AXES):
        raise ValueError(
            f"a log's dimensions must be episode and step, and perhaps seed, not {dims}. Select "
            "one value of any other, or rename it"
        )
    order = [name if name in dims else others.pop(0) for name in wanted]
    return log._replace(
        **{
            name: x.transpose(*order, ..., missing_dims="ignore").values
            for name, x in (log._asdict() | vars(log)).items()
            if hasattr(x, "dims")
        }
    )


def _simulator_log(log: Trajectory, task: Task) -> Trajectory:
    arrays = {name: x for name, x in (log._asdict() | vars(log)).items() if x is not None}
    steps, state = np.shape(log.actions), (task.actions, task.dim)
    shapes = {"states": state, "next_states": state, "rewards": (), "next_available": state[:1]}
    for name, x in arrays.items():
        refuse_masked(name, x)
        x = arrays[name] = jnp.asarray(x) if is_traced(x) else np.asarray(x)
        if name in shapes and x.shape != (wanted := (*steps, *shapes[name])):
            raise ValueError(
                f"in a simulator's log a state is its features, so {name} must have shape "
                f"{wanted}, not {x.shape}"
            )
    if not jnp.issubdtype(arrays["actions"].dtype, jnp.integer):
        raise TypeError(f"actions must be integers, not {arrays['actions'].dtype}")
    return Trajectory(**arrays)


def _finite_log(arrays: PyTree) -> Trajectory:
    try:
        seeds = np.shape(arrays[0])[:-2]
    except ValueError:  # `read_log` explains
        seeds = ()
    if seeds:
        arrays = (x if is_traced(x) else np.ma.array(x) for x in arrays)
        arrays = [x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in arrays]
    log = read_log(*arrays)
    if is_traced(log.goes_on):
        log = log._replace(rewards=jnp.where(log.goes_on, log.rewards, jnp.nan))
    elif not log.goes_on.all():
        raise ValueError(
            "the log has padded episodes, but an agent learns only from whole ones. Leave them "
            "out, or fill them with the model's absorbing state"
        )
    shape = *seeds, len(log.states) // math.prod(seeds), log.horizon
    return Trajectory(*(x.reshape(shape) for x in log[:4]))


def _faults(log: Trajectory, task: Task) -> Iterator[tuple[Array | np.ndarray, str]]:
    """Yield each way in which a step may not fit the model, and the steps that do not."""
    xp, (s, a, r, s_next) = jnp if is_traced((log, task.available)) else np, log
    yield (a < 0) | (a >= task.actions), f"does not fit {task.actions} actions, counted from 0"
    yield ~(abs(r) < np.inf), "has a reward that is not finite"
    for x in (s, s_next):
        if task.states is None:
            yield ~(abs(x) < np.inf).all(axis=(-2, -1)), "has features that are not finite"
        else:
            yield (x < 0) | (x >= task.states), f"does not fit {task.states} states, counted from 0"
    if task.available is not None:
        steps = np.arange(task.horizon) % len(task.available)
        yield ~xp.asarray(task.available)[steps, a, s], "plays a forbidden action"
    elif task.states is None and log.next_available is not None:
        # The log does not hold the mask of an episode's first state.
        masks = xp.roll(log.next_available, 1, axis=-2)
        allowed = (masks * (a[..., None] == np.arange(task.actions))).any(axis=-1)
        yield ~allowed & (np.arange(task.horizon) > 0), "plays a forbidden action"
