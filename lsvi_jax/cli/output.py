"""Standard streams that cannot cost a command the results it has yet to save."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _Tolerant:
    """A stream that carries on when its reader has left, as `head` does."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self.flush()
        except BrokenPipeError:
            with open(os.devnull, "w") as sink:  # or the flush at exit would fail too
                os.dup2(sink.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def tolerant_streams() -> Iterator[None]:
    """Guard all that a command prints: tables, warnings and progress bars."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every encoding has δ or ±
    # A stream that was closed from the start is None, which print skips.
    out, err = (stream and _Tolerant(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield
