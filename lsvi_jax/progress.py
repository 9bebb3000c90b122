"""Progress bars: redrawn in a terminal or a notebook, and as occasional lines in a log."""

import contextlib
import sys
from typing import Any, TextIO

from tqdm import tqdm

_LOG_SECONDS = 15.0
_COMPILING = "compiling: "


class _Lines:
    """Turns each drawing of a bar into a line of its own."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=self._stream, flush=True)


def progress_bar(shown: bool, *, total: int, unit: str, **options: Any) -> tqdm:
    """Return a tqdm bar on standard error, which takes any of tqdm's other `options`."""
    stream = sys.stderr
    if not shown or stream is None:
        options["disable"] = True  # passing False would overrule TQDM_DISABLE
    elif not stream.isatty() and not type(stream).__module__.startswith("ipykernel"):
        pace = {"mininterval": _LOG_SECONDS, "maxinterval": _LOG_SECONDS}
        options |= {"file": _Lines(stream), "position": 0, "ncols": 0, **pace}
    return tqdm(total=total, unit=f" {unit}", unit_scale=total >= 1000, **options)


def say_compiling(bar: tqdm, compiling: bool) -> None:
    """Add a word to the bar's description, or take it off."""
    if not bar.disable and bar.desc.endswith(_COMPILING) != compiling:
        words = bar.desc + _COMPILING if compiling else bar.desc.removesuffix(_COMPILING)
        bar.set_description_str(words, refresh=compiling)


def own_or_shared_bar(
    progress: bool | tqdm, *, total: int, unit: str, initial: int
) -> contextlib.AbstractContextManager[tqdm]:
    """Return a new bar or, for one part of a larger job, that job's bar, which stays open."""
    if not isinstance(progress, tqdm):
        return progress_bar(progress, total=total, unit=unit, initial=initial)
    progress.update(initial)
    return contextlib.nullcontext(progress)
