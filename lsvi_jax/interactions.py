"""Two interactions that work with every agent as it is. examples/ has others to copy."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from lsvi_jax.blocks.plan import Plan
from lsvi_jax.kernels.offline import read_log
from lsvi_jax.models import values
from lsvi_jax.models.finite import LinearMDP
from lsvi_jax.models.prepare import Model, is_model
from lsvi_jax.primitives.indexing import take_each
from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.runs.episodes import Episodes
from lsvi_jax.runs.interaction import Run, as_arrays
from lsvi_jax.task import Task, Trajectory

__all__ = ["Continuing", "WarmStart"]

_OWN_SEEDS = 2**30  # `tune` and `compare` choose theirs from here on


class Continuing(Episodes):
    """One unbroken stream of steps: each round plays H more, from where the last one ended.

    The agent plans before each round, so a model of horizon 1 gives a plan at every step. Regret
    is the steps played times the optimal gain, minus the mean rewards met. Results count `steps`.

    Args:
        env: a finite model that is the same at every step.
    """

    env: LinearMDP
    gain: Any = dataclasses.field(init=False)  # the best reward per step in the long run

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
            first axis there is one log for each seed: of n logs, seed s has number s mod n. A
            simulator's log is a stack of the trajectories that `lj.play` gives.
    """

    env: Model
    log: Any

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

    def _first_state(self, run: Run, episodes: int) -> Any:
        agent, task, log = run.agent, self.env.task, self.log
        if log.actions.ndim == 3:
            log = jax.tree.map(lambda x: jnp.asarray(x)[run.stream[1] % len(x)], log)
        log = log._replace(rewards=jnp.asarray(log.rewards, jnp.float64))

        def learn(state: Any, episode: tuple[Trajectory, Array]) -> tuple[Any, None]:
            # Most agents' `update` does not read the plan, and then it is never computed.
            plan = agent.plan(task, state, episode[1]).settled(task)
            return agent.update(task, state, episode[0], plan), None

        first = as_arrays(agent.init(task, episodes=episodes + len(log.actions)))
        return lax.scan(learn, first, (log, jax.random.split(_own_key(run), len(log.actions))))[0]


def _own_key(run: Run) -> Array:
    """Return a key that no episode has."""
    return jax.random.fold_in(run.key, np.uint32(2**32 - 1))


def _checked_log(log: Any, task: Task) -> Trajectory:
    names = Trajectory._fields
    if hasattr(log, "keys") and all(name in log for name in names):
        log = [getattr(log[name], "values", log[name]) for name in names]
    if not isinstance(log, tuple | list) or len(log) != len(names):
        raise TypeError(f"log must be the four arrays ({', '.join(names)}), not {log!r:.60}")
    if task.states is None:
        log = log if isinstance(log, Trajectory) else Trajectory(*log)
        log = jax.tree.map(lambda x: x if is_traced(x) else np.asarray(x), log)
        if log.states.shape != (wanted := (*log.actions.shape, task.actions, task.dim)):
            raise ValueError(
                f"in a simulator's log a state is its features, so states must have shape "
                f"{wanted}, not {log.states.shape}"
            )
    else:
        log = _finite_log(log, task)
    if log.actions.ndim not in (2, 3) or log.actions.shape[-1] != task.horizon:
        raise ValueError(
            f"a log must have shape [episodes, H] or [seeds, episodes, H] with the model's H = "
            f"{task.horizon}, not {log.actions.shape}"
        )
    return log


def _finite_log(arrays: Any, task: Task) -> Trajectory:
    try:
        seeds = np.shape(arrays[0])[:-2]
    except ValueError:  # `read_log` explains
        seeds = ()
    if seeds:
        arrays = (x if is_traced(x) else np.ma.array(x) for x in arrays)
        arrays = [x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in arrays]
    log = read_log(*arrays)
    s, a, r, s_next = log[:4]
    assert task.states is not None
    valid = log.goes_on & (a >= 0) & (a < task.actions) & (abs(r) < np.inf)
    valid &= (s >= 0) & (s < task.states) & (s_next >= 0) & (s_next < task.states)
    if is_traced(log):  # nothing can be raised, so the run fails
        r = jnp.where(valid, r, jnp.nan)
    elif not log.goes_on.all():
        raise ValueError(
            "the log has padded episodes, but an agent learns only from whole ones. Leave them "
            "out, or fill them with the model's absorbing state"
        )
    elif not valid.all():
        episode, h = np.argwhere(~valid)[0]
        raise ValueError(
            f"step {h} of episode {episode} of the log does not fit a model of {task.states} "
            f"states and {task.actions} actions: it is {[x[episode, h].item() for x in log[:4]]}"
        )
    shape = *seeds, len(s) // math.prod(seeds), s.shape[-1]
    return Trajectory(*(x.reshape(shape) for x in (s, a, r, s_next)))
