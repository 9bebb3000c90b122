"""`lsvi-jax report`: stored sweeps in one table and one plot."""

import argparse
from pathlib import Path
from typing import Any

from lsvi_jax.results.curves import Results
from lsvi_jax.results.directory import atomic, load
from lsvi_jax.results.plots import plot_regret
from lsvi_jax.results.statistics import BANDS
from lsvi_jax.results.tables import format_summary, summary, write_csv


def add_command(commands: Any) -> None:
    parser = commands.add_parser("report", help="compare stored sweeps", description=__doc__)
    parser.set_defaults(handler=_report)
    add = parser.add_argument
    add("directories", nargs="+", metavar="DIR", help="differences are taken from the first")
    add("--out", type=Path, default=Path(), metavar="DIR", help="gets report.csv and report.png")
    add("--band", choices=BANDS, default="pointwise", help="the kind of confidence band")
    add("--level", type=float, default=0.95, help="the confidence level (default: 0.95)")
    add("--log", action="store_true", help="plot on logarithmic axes")


def write_report(
    results: Results, table_path: Path, plot_path: Path, level: float = 0.95, **style: Any
) -> None:
    """Print the summary, and save it and the plot."""
    from matplotlib.figure import Figure

    table = summary(results, level=level)
    print(format_summary(table, level))
    figure = Figure(figsize=(7, 4.2), layout="constrained")  # needs no display
    plot_regret(results, level=level, ax=figure.subplots(), **style)
    table_path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(table_path) as temporary:
        write_csv(table, temporary)
    with atomic(plot_path) as temporary:
        figure.savefig(temporary, format="png", dpi=130)


def _report(arguments: argparse.Namespace) -> None:
    results = {name: load(name) for name in arguments.directories}
    table, plot = arguments.out / "report.csv", arguments.out / "report.png"
    write_report(results, table, plot, arguments.level, band=arguments.band, log=arguments.log)
    print(f"Wrote {table} and {plot}")
