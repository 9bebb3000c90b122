"""`lsvi-jax run`: a sweep into a directory, with its table and plot."""

import argparse
import contextlib
import errno
import functools
import logging
import re
import string
from typing import Any

import humanfriendly

from lsvi_jax.backends.layouts import LAYOUTS
from lsvi_jax.cli import options
from lsvi_jax.cli.report import write_report
from lsvi_jax.results.directory import Directory
from lsvi_jax.sweeps.request import KEEP
from lsvi_jax.sweeps.sweep import sweep


def _size(text: str) -> int:
    options.refuse_grouping(text.rstrip(string.ascii_letters + " "))
    with contextlib.suppress(argparse.ArgumentTypeError):
        return options.count(text)
    try:
        # Kubernetes writes 2Gi for 2GiB, which would be read as 2GB.
        return humanfriendly.parse_size(re.sub(r"[iI]\s*$", "iB", text))
    except humanfriendly.InvalidSize:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB") from None


def add_command(commands: Any) -> None:
    parser = commands.add_parser("run", help="run a sweep, or resume one", description=__doc__)
    parser.set_defaults(handler=_run)
    add, count = parser.add_argument, options.count
    options.add_env_arguments(parser)
    add("--episodes", type=count, required=True, metavar="N", help="episodes in each run")
    add("--seeds", type=count, required=True, metavar="N", help="use seeds 0 … N−1")
    add("--out", required=True, metavar="DIR", help="gets results.nc, summary.csv and regret.png")
    options.add_agent_arguments(parser)
    add("--record-at", type=count, nargs="+", metavar="K", help="the episodes to record")
    add("--keep", nargs="+", choices=KEEP, default=[], metavar="WHAT", help=", ".join(KEEP))
    add("--shard", metavar="I/N", help="do share I of N; I may count from 0 or from 1")
    add_resources(parser)
    add("--no-progress", action="store_true", help="show no progress bar")


def add_resources(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-memory", type=_size, metavar="SIZE", help="for runs in progress, such as 500MB")
    add("--scheduler", metavar="ADDRESS", help="send the work to this Dask scheduler's workers")
    add("--layout", choices=LAYOUTS, help="override the choice made for the backend")
    add("--same-code", action="store_true", help="edits to your own code changed no result")
    add("--device", choices=("cpu", "gpu"), help="by default a GPU if JAX has one")


def connected(address: str | None) -> Any:
    if address is None:
        return contextlib.nullcontext()
    try:
        from distributed import Client
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "--scheduler needs the cluster extra: pip install distributed"
        ) from error
    for name in ("distributed", "distributed.client"):  # the sweep reports what matters
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return Client(address)


def _run(arguments: argparse.Namespace) -> None:
    parameters = options.problem_axes(arguments)
    agents, grid = options.agents_from(arguments)
    env, directory = functools.partial(options.env_from, arguments), Directory(arguments.out).path
    try:
        with connected(arguments.scheduler) as client:
            result = sweep(
                env if parameters else env(),
                agents if len(agents) > 1 else agents[arguments.agent[0]],
                episodes=arguments.episodes,
                seeds=arguments.seeds,
                grid=parameters | grid,
                record_at=arguments.record_at,
                keep=arguments.keep,
                out=directory,
                progress=not arguments.no_progress,
                max_memory=arguments.max_memory,
                client=client,
                shard=arguments.shard,
                layout=arguments.layout,
                device=arguments.device,
                same_code=arguments.same_code,
            )
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"there is no space left to write {directory}. Free some and run the same command "
            "again: it carries on from the last save"
        ) from error
    if "incomplete" in result.attrs:
        print(f"Shard {arguments.shard} is done; {result.attrs['incomplete']}")
        return
    write_report(result, directory / "summary.csv", directory / "regret.png")
    print(f"Results, table and plot are in {directory}")
