"""`compare`: choose each agent's best grid point on some seeds, and judge it on others."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import xarray as xr
from numpy.typing import ArrayLike

from lsvi_jax.blocks.protocol import Algorithm
from lsvi_jax.checks import Seeds, probability_level, whole_number
from lsvi_jax.progress import progress_bar
from lsvi_jax.results.config import Config, vars_of
from lsvi_jax.results.curves import Maximize, Measures, resolve_measure, scalar_curves, side_by_side
from lsvi_jax.runs.footprint import unchanging_code
from lsvi_jax.studies.entries import Entry, Stage, StudyJob, at_choice, choose, relabelled
from lsvi_jax.studies.plan import WithGrid, blamed, make_jobs
from lsvi_jax.studies.storage import StudyDirectory
from lsvi_jax.studies.study import Study, Unit, checked_unit
from lsvi_jax.sweeps.driver import Resources
from lsvi_jax.sweeps.problems import Env, with_defaults_of
from lsvi_jax.sweeps.request import Observe, Request, make_request
from lsvi_jax.sweeps.sweep import Shard, compiling_ahead, shard_of, sweep

if TYPE_CHECKING:
    from distributed import Client


@unchanging_code()
def compare(
    problems: Mapping[str, WithGrid[Env]],
    agents: Mapping[str, WithGrid[Algorithm]],
    *,
    episodes: int,
    seeds: Seeds,
    selection_seeds: Seeds = 16,
    selection_instances: int | Mapping[str, int] | None = None,
    record_at: ArrayLike | None = None,
    level: float = 0.95,
    solved_within: float = 0.1,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    max_memory: int | None = None,
    client: Client | None = None,
    shard: Shard | None = None,
    layout: str | None = None,
    same_code: bool = False,
    device: str | None = None,
    measure: Measures = None,
    maximize: Maximize = None,
    observe: Observe = None,
    unit: Unit = None,
) -> Study:
    """Tune every agent on every problem, and judge the choices on fresh runs.

    Args:
        problems: by name, each a model or an interaction, a family (a list of equally shaped
            ones), or a pair (function, {parameter: values}), which makes one problem for each
            value. A function alone takes its parameters from each agent's grid, so that each
            chooses its own features.
        agents: by name, each an agent or a pair (agent, grid).
        episodes: the length of each run.
        seeds: the seeds that judge: a count (0 … n−1) or a sequence.
        selection_seeds: the seeds that choose: a count (from 2³¹ on) or a sequence.
        selection_instances: how many of a family's first instances choose, for all problems or
            by name. The rest judge. By default, half.
        record_at: the episodes to record in the runs that judge.
        level: the confidence level of the tables and figures.
        solved_within: a run has solved a problem once it loses at most this share of V*.
        out: a directory. The same call resumes there, and a larger one computes only what is new.
        progress: whether to show a progress bar.
        shard: (I, N) or "I/N" to do every Nth pair of a problem and an agent into `out`. Until
            the last shard is done the Study is empty, and its `incomplete` says what is missing.
        measure: the variable whose last value chooses and ranks; by default regret or, where V*
            is unknown, the reward. Of a list the first chooses, and all are shown side by side.
        maximize: whether more is better, as in `summary`.
        unit: what the first measure counts, such as "dollars", for the tables and figures; or a
            mapping to such words from the names of problems or measures.
        max_memory, client, layout, same_code, device, observe: as in `sweep`.
    """
    episodes, level = whole_number("episodes", episodes), probability_level("level", level)
    solved_within = probability_level("solved_within", solved_within)
    measures = side_by_side(measure, maximize)
    jobs = make_jobs(
        problems, agents, episodes, selection_seeds, seeds, selection_instances, record_at
    )
    checked_unit(unit, [*problems, *measures])
    if out is None and shard is not None:
        raise ValueError("shard= needs a directory: pass out=")
    index, count = (0, 1) if shard is None else shard_of(shard)
    folder = None if out is None else StudyDirectory(out, episodes, observed=observe is not None)
    options = {"max_memory": max_memory, "client": client, "layout": layout, "device": device}
    options |= {"same_code": same_code, "observe": observe}
    share = range(index, len(jobs), count)
    stored = [i for i in share if folder and folder.knows(jobs[i].key)]
    fresh = sorted({*share} - {*stored})
    total = episodes * sum(jobs[i].runs for i in share)
    new = [_first_sweep(jobs[i], episodes, observe, list(measures)) for i in fresh]
    ahead = compiling_ahead(new, Resources(max_memory, client, layout, device))
    with folder.begun(jobs) if folder else contextlib.nullcontext():
        with ahead, progress_bar(progress, total=total, unit="episodes") as bar:
            runner = _Runner(episodes, measures, folder, options | {"progress": bar})
            # Stored work comes first, so a changed problem is refused before anything new runs.
            done = {i: runner.entry(jobs[i]) for i in stored + fresh}
        # Other shards' work passes through `sweep` too, which refuses another experiment's runs.
        options |= {"progress": False, "shard": shard}
        reader = _Runner(episodes, measures, folder, options, reading=True)
        found = [done[i] if i in done else reader.entry(job) for i, job in enumerate(jobs)]
    if late := sorted({i % count for i, entry in enumerate(found) if entry is None}):
        listed = ", ".join(f"{i}/{count}" for i in late[:20]) + " …" * (len(late) > 20)
        return Study(
            [], level, solved_within, f"the study is incomplete; unfinished shards: {listed}"
        )
    entries = [entry for entry in found if entry is not None]
    study = Study(entries, level, solved_within, _measures=measures)._showing(unit=unit)
    if folder:
        folder.finish(jobs, study)
    _warn_of_edges(entries)
    return study


def _first_sweep(
    job: StudyJob, episodes: int, observe: Observe, measures: list[str | None]
) -> Request:
    """Return a job's first sweep, after checking that it will record the measures."""
    stage = job.selection or job.evaluation
    with blamed(job.key):
        request = make_request(
            stage.env, job.agent, episodes, stage.seeds, job.grid, stage.record_at, (), observe
        )
        names = ["regret", "cumulative_reward"] * request.table.problems.episodic
        for name in measures:
            # Without a name every measure can be shown, but a choice needs one.
            if name not in names and (name or (job.selection and not names)):
                resolve_measure(names + request.traced.observed, name)
    return request


@dataclasses.dataclass
class _Runner:
    episodes: int
    measures: dict[str | None, bool | None]  # the first one chooses
    folder: StudyDirectory | None
    options: dict[str, Any]
    reading: bool = False  # leave unfinished sweeps alone

    def entry(self, job: StudyJob) -> Entry | None:
        selection = None
        with blamed(job.key):
            if job.selection:
                selection = self._sweep(job, "selection", job.grid, job.selection)
                if selection is None:
                    return None
            chosen = choose(job.grid, selection, *next(iter(self.measures.items())))
            stored = None if selection is None else selection.attrs["config"]
            with with_defaults_of(stored and Config.from_json(stored, job.key)):
                judged = self._sweep(job, "evaluation", chosen, job.evaluation)
            if judged is None:
                return None
            for name in filter(None, self.measures):  # now, and not after all the other jobs
                scalar_curves(at_choice(judged), name, None)
        return Entry(job.key, job.grid, chosen, selection, at_choice(judged), job.at_limit(chosen))

    def _sweep(
        self, job: StudyJob, purpose: str, values: dict[str, Any], stage: Stage
    ) -> xr.Dataset | None:
        folder = self.folder
        path = folder.place(job.key, purpose, values, stage) if folder else ""
        if self.reading and not (folder and folder.holds(path, stage)):
            return None
        agent, grid = job.agent, values
        if purpose == "evaluation":
            grid = {name: [x] for name, x in values.items() if name not in vars_of(agent)}
            agent = agent.replace(**{name: x for name, x in values.items() if name not in grid})
        try:
            result = sweep(
                stage.env,
                agent,
                episodes=self.episodes,
                seeds=stage.seeds,
                grid=grid,
                record_at=stage.record_at,
                out=folder.path / path if folder else None,
                **self.options,
            )
        except ValueError as error:
            if folder and "holds a different experiment" in str(error):
                raise ValueError(f"{error}. {folder.how_to_redo(job.key)}") from None
            raise
        return None if "incomplete" in result.attrs else relabelled(result, stage.instances)


def _warn_of_edges(entries: Sequence[Entry]) -> None:
    edges = [f"{k}={e.chosen[k]:g} for {e.key}" for e in entries for k in e.edges]
    if edges:
        warnings.warn(
            f"a best value lies on the edge of its grid, so a better one may lie beyond: "
            f"{'; '.join(edges)}. Widen the grid",
            stacklevel=4,
        )
