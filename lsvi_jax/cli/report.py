"""`lsvi-jax report`: stored sweeps in one table and one plot, or a stored study."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from lsvi_jax.checks import probability_level
from lsvi_jax.cli import options
from lsvi_jax.results.curves import Maximize, Measures, Results, shown_measures
from lsvi_jax.results.directory import atomic
from lsvi_jax.results.plots import FEW_CURVES, plot_regret
from lsvi_jax.results.statistics import BANDS, STATISTICS
from lsvi_jax.results.styles import WIDTHS, row_size
from lsvi_jax.results.tables import format_summary, summary, write_csv
from lsvi_jax.studies.storage import load
from lsvi_jax.studies.study import Study

_PICTURES = ("pdf", "png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directories", nargs="+", metavar="DIR", help="sweeps, or one study")
    add("--out", type=options.path, default=Path(), metavar="DIR", help="gets report.csv and .png")
    add("--band", choices=BANDS, default="pointwise", help="the kind of confidence band")
    add("--level", type=float, help="the confidence level (default: 0.95, or the study's)")
    add("--log", action="store_true", help="plot on logarithmic axes")
    options.add_measure_arguments(parser)
    add("--unit", metavar="WORD", help="what a study's measure counts, such as dollars")
    add("--chosen", action="store_true", help="show a study's chosen values in LaTeX and Markdown")
    add("--statistic", choices=STATISTICS, help="of a study's LaTeX and Markdown (default: mean)")
    add("--figsize", choices=WIDTHS, help="the width of a study's figures (default: page)")


def write_report(
    results: Results,
    table_path: Path,
    plot_path: Path,
    level: float = 0.95,
    measure: Measures = None,
    maximize: Maximize = None,
    **style: Any,
) -> None:
    """Print the summary, and save it and the plot."""
    from matplotlib.figure import Figure

    shown: dict[str, Any] = {"level": level, "measure": measure, "maximize": maximize}
    table, panels = summary(results, **shown), len(shown_measures(results, measure, maximize))
    print(format_summary(table, level))
    figure = Figure(figsize=row_size(panels), layout="constrained")  # needs no display
    legend = "beside" if len(table) > FEW_CURVES else "best"
    plot_regret(results, ax=figure.subplots(1, panels), legend=legend, **shown, **style)
    table_path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(table_path) as temporary:
        write_csv(table, temporary)
    with atomic(plot_path) as temporary:
        figure.savefig(temporary, format="png", dpi=130)


def write_study(
    study: Study,
    folder: Path,
    table: str,
    regret: str,
    sensitivity: str,
    statistic: str = "mean",
    figsize: str = "page",
    band: str = "pointwise",
    log: bool = False,
    chosen: bool = False,
) -> list[Path]:
    """Print a study's table, and save its tables and figures under these names."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    print(format_summary(study.table, study.level))
    print("(the intervals of a problem's differences are widened to hold all at once)")
    texts = {
        f"{table}.csv": study.to_csv(),
        f"{table}.md": study.to_markdown(statistic, chosen=chosen),
        f"{table}.tex": study.to_latex(statistic, chosen=chosen),
    }
    figures = {regret: study.plot(figsize=figsize, band=band, log=log, figure=Figure())}
    if study._has_sensitivity:
        figures[sensitivity] = study.plot_sensitivity(
            figsize=figsize, log=log or None, figure=Figure()
        )
    else:  # one from an earlier grid would pass for this study's
        for kind in _PICTURES:
            (folder / f"{sensitivity}.{kind}").unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        with atomic(folder / name) as temporary:
            temporary.write_text(text, "utf-8")
    pictures = {f"{name}.{kind}": figures[name] for name in figures for kind in _PICTURES}
    for name, figure in pictures.items():
        # Many publishers refuse the Type 3 fonts that matplotlib embeds by default.
        with atomic(folder / name) as temporary, rc_context({"pdf.fonttype": 42}):
            figure.savefig(temporary, format=name.rpartition(".")[2], dpi=200)
    return [folder / name for name in (*texts, *pictures)]


def execute(arguments: argparse.Namespace) -> None:
    results: dict[str, Any] = {name: load(name) for name in arguments.directories}
    out, style = arguments.out, {"band": arguments.band, "log": arguments.log}
    paper = {k: x for k in ("statistic", "figsize", "chosen") if (x := getattr(arguments, k))}
    measures = options.measures_from(arguments)
    if studies := [name for name, found in results.items() if isinstance(found, Study)]:
        if len(results) > 1:
            raise ValueError(f"{studies[0]} holds a study, which is reported alone")
        study = results[studies[0]]._showing(*measures, arguments.unit)
        if arguments.level is not None:
            study = dataclasses.replace(study, level=probability_level("level", arguments.level))
        names = "report", "report", "report-sensitivity"
        print(f"Wrote {', '.join(map(str, write_study(study, out, *names, **paper, **style)))}")
        return
    for flag in [*paper, *["unit"] * bool(arguments.unit)]:
        raise ValueError(f"--{flag} applies to a study, and these are sweeps")
    table, plot = out / "report.csv", out / "report.png"
    level = 0.95 if arguments.level is None else arguments.level
    write_report(results, table, plot, level, *measures, **style)
    print(f"Wrote {table} and {plot}")
