"""What `lsvi-jax tune` leaves for people to read: a summary, the path and its picture."""

from pathlib import Path
from typing import Any

from lsvi_jax.results.config import FORMAT_VERSION, strict_json
from lsvi_jax.results.directory import atomic
from lsvi_jax.results.tables import write_csv
from lsvi_jax.sweeps.identity import field_values
from lsvi_jax.tuning.result import Tuning

FILES = ("tuning.json", "history.csv", "tuning.png")


def claim(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)  # fails before the runs, not after them
    for name in FILES:
        if (directory / name).exists():
            raise ValueError(f"{directory} already holds a {name}. Choose another --out")


def save(result: Tuning, settings: dict[str, Any], directory: Path) -> None:
    from matplotlib.figure import Figure

    record = {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "type": type(result.agent).__name__,
        "initial": field_values(result.initial),
        "agent": field_values(result.agent),
        "parameters": result.parameters,
        **{name: getattr(result, name) for name in ("bounds", "runs", "measure", "level")},
        **{name: getattr(result, name)._asdict() for name in ("before", "after", "change")},
    }
    table = result.history.to_dataframe().reset_index()
    figure = result.plot(figure=Figure(layout="constrained"))  # needs no display
    claim(directory)  # another command may have finished here meanwhile
    summary, history, plot = (directory / name for name in FILES)
    with atomic(summary) as temporary:
        temporary.write_text(strict_json(record, indent=2) + "\n")
    with atomic(history) as temporary:
        write_csv(table, temporary)
    with atomic(plot) as temporary:
        figure.savefig(temporary, format="png", dpi=130)
