"""Play a stretch of one run, and write down what was asked for. Needs float64 enabled.

Between stretches a run's state is a dict of named arrays, which is also how a checkpoint holds it.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from lsvi_jax.primitives.control import when
from lsvi_jax.primitives.indexing import put, take
from lsvi_jax.primitives.pytrees import by_path, is_key, with_keys
from lsvi_jax.runs import episodes, interaction
from lsvi_jax.runs.interaction import Records, Rounds, Run
from lsvi_jax.task import Task

Named = dict[str, Any]


def rules_of(run: Run) -> Any:
    """Return the module whose `start`, `play` and `of_state` describe this run."""
    return episodes if episodes.is_episodic(run.env) else interaction


def named(state: Any) -> Named:
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in by_path(state).items()}


def opened(run: Run, one_block: bool) -> Run:
    """Return a run's inputs as its own code sees them. `one_block` hides per-action features."""

    def general(x: Any) -> Any:
        return dataclasses.replace(x, action_dim=None) if one_block and isinstance(x, Task) else x

    return jax.tree.map(general, with_keys(run), is_leaf=lambda x: isinstance(x, Task))


class Loop(NamedTuple):
    """A run's functions. The dicts hold shapes, as `footprint` found them."""

    episodes: int  # the most that a run may have
    keep: frozenset[str]
    state: Named
    of_state: Records  # what is recorded of the state after a round
    of_episode: Records  # and of the round itself
    finals: Records
    one_block: bool

    def start(self, run: Run) -> Named:
        """Return the state before the first round."""
        first = named(rules_of(run).start(opened(run, self.one_block), self.episodes))
        return {k: first[k] if k in first else _zeros(x) for k, x in self.state.items()}

    def advance(
        self, run: Run, arrays: Named, stretch: tuple[Array, Int[Array, " stops+1"]]
    ) -> tuple[Named, Records]:
        """Play from round edges[0] to edges[stops], and record at each of the edges on the way.

        `stretch` is (stops, edges). It is traced, so one compilation serves every length.
        """
        (stops, edges), run, rules = stretch, opened(run, self.one_block), rules_of(run)
        blank = jax.tree.map(_zeros, self.of_episode)

        def one_round(k: Array, last: Array, state: Any, noted: Records) -> tuple[Any, Records]:
            state, played = rules.play(run, state, k)

            def note(_: Records) -> Records:
                own = episodes.observed(run, state, played)
                return episodes.of_trajectory(played, self.keep) | own

            return state, when(k == last - 1, note, noted) if noted else noted

        def to_next_edge(i: Array, carry: tuple[Any, Records]) -> tuple[Any, Records]:
            first, last = take(edges, i), take(edges, i + 1)
            state, records = lax.fori_loop(
                first, last, lambda k, both: one_round(k, last, *both), (carry[0], blank)
            )
            records = records | rules.of_state(run, state, last, self.keep)
            return state, {name: put(carry[1][name], x, i) for name, x in records.items()}

        empty = {k: _zeros(x, len(edges) - 1) for k, x in (self.of_state | blank).items()}
        first = self._restored(run, arrays), empty
        state, records = lax.fori_loop(jnp.int32(0), stops, to_next_edge, first)
        return named(state), records

    def finish(self, run: Run, arrays: Named, done: Array) -> tuple[Named, Records]:
        """Return what is kept of the plan made from all the data."""
        run = opened(run, self.one_block)
        return {}, episodes.final_records(run, self._restored(run, arrays), done, self.keep)

    def _restored(self, run: Run, arrays: Named) -> Any:
        like = jax.eval_shape(lambda: rules_of(run).start(run, self.episodes))
        leaves = [
            jax.random.wrap_key_data(arrays[name], dtype=x.dtype) if is_key(x) else arrays[name]
            for name, x in by_path(like).items()
        ]
        state = jax.tree.unflatten(jax.tree.structure(like), leaves)
        if not isinstance(state, Rounds):
            return state
        totals = {k.partition(".")[2]: x for k, x in arrays.items() if k.startswith("totals.")}
        return state._replace(totals=totals)


def _zeros(like: Any, *rows: int) -> Array:
    return jnp.zeros((*rows, *like.shape), like.dtype)
