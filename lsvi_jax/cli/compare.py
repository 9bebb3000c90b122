"""`lsvi-jax compare`: tune and judge the agents of a study file on its problems."""

import argparse

from lsvi_jax.cli import options
from lsvi_jax.cli.report import write_study
from lsvi_jax.cli.study_file import read_study
from lsvi_jax.studies.compare import compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=options.path, metavar="STUDY.toml", help="the problems, agents and sizes")
    add("--out", type=options.path, required=True, metavar="DIR", help="gets runs, tables, plots")
    add("--shard", metavar="I/N", help="do every Nth pair of a problem and an agent")
    options.add_measure_arguments(parser)
    options.add_resources(parser)


def execute(arguments: argparse.Namespace) -> None:
    given, out = read_study(arguments.file), arguments.out
    measure, maximize = options.measures_from(arguments)
    if measure is not None or maximize is not None:  # the flags replace the file's choice
        given |= {"measure": measure or given.get("measure"), "maximize": maximize}
    with options.resources_from(arguments) as resources:
        study = compare(**given, out=out, shard=arguments.shard, **resources)
    if study.incomplete:
        print(f"Shard {arguments.shard} is done; {study.incomplete}")
        return
    write_study(study, out, "table", "regret", "sensitivity")
    print(f"Runs, tables and figures are in {out}")
