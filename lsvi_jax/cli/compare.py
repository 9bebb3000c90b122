"""`lsvi-jax compare`: tune and judge the agents of a study file on its problems."""

import argparse
from pathlib import Path
from typing import Any

from lsvi_jax.cli import run
from lsvi_jax.cli.report import write_study
from lsvi_jax.cli.study_file import read_study
from lsvi_jax.studies.compare import compare


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "compare", help="run the study in a file, or resume it", description=__doc__
    )
    parser.set_defaults(handler=_compare)
    add = parser.add_argument
    add("file", type=Path, metavar="STUDY.toml", help="the problems, agents, episodes and seeds")
    add("--out", type=Path, required=True, metavar="DIR", help="gets the runs, tables and figures")
    add("--shard", metavar="I/N", help="do every Nth pair of a problem and an agent")
    run.add_resources(parser)
    add("--no-progress", action="store_true", help="show no progress bar")


def _compare(arguments: argparse.Namespace) -> None:
    given, out = read_study(arguments.file.expanduser()), arguments.out.expanduser()
    with run.connected(arguments.scheduler) as client:
        study = compare(
            **given,
            out=out,
            progress=not arguments.no_progress,
            max_memory=arguments.max_memory,
            client=client,
            shard=arguments.shard,
            layout=arguments.layout,
            device=arguments.device,
            same_code=arguments.same_code,
        )
    if study.incomplete:
        print(f"Shard {arguments.shard} is done; {study.incomplete}")
        return
    write_study(study, out, "table", "regret", "sensitivity")
    print(f"Runs, tables and figures are in {out}")
