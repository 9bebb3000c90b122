"""The `lsvi-jax` command: finds the subcommand and turns failures into one message."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TextIO

import lsvi_jax

# Each is a module here, with `add_arguments` and `execute`.
_COMMANDS = {
    "run": "run a sweep, or resume one",
    "compare": "run the study in a file, or resume it",
    "report": "compare stored sweeps, or show a study",
    "tune": "tune an agent by gradient",
    "check": "check the theory on a model",
    "bench": "time a sweep beside batched NumPy",
    "envs": "list the problems",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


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
def _tolerant_streams() -> Iterator[None]:
    """Let nothing that a command prints cost it the results that it has yet to save."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every encoding has δ or ±
    # A stream that was closed from the start is None, which print skips.
    out, err = (stream and _Tolerant(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


@contextlib.contextmanager
def _without_display() -> Iterator[None]:
    """Plots only go to files, and Matplotlib refuses to load with a notebook's MPLBACKEND."""
    inherited = os.environ.pop("MPLBACKEND", None)
    try:
        yield
    finally:
        if inherited is not None:
            os.environ["MPLBACKEND"] = inherited


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    _say(f"warning: {message}")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="lsvi-jax", description=lsvi_jax.__doc__)
    parser.add_argument("--version", action="version", version=lsvi_jax.__version__)
    commands = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND"
    )
    for name, what in _COMMANDS.items():
        command = commands.add_parser(name, help=what)
        if name in words[:1]:  # only it is imported, so that --help need not wait for JAX
            module = importlib.import_module(f"lsvi_jax.cli.{name}")
            command.description = module.__doc__
            command.set_defaults(execute=module.execute)
            module.add_arguments(command)
    return parser.parse_args(words)


@_without_display()
@_tolerant_streams()
def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    # A pre-empted job gets SIGTERM: stop as for Ctrl-C, which saves the progress made.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return arguments.execute(arguments) or 0
    except KeyboardInterrupt:
        resumes = arguments.command in ("run", "compare")
        _say("interrupted" + ". It carries on when the same command is run again" * resumes)
        return 130
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        if any(note.startswith("The environment") for note in getattr(error, "__notes__", ())):
            raise  # the user's own code, whose traceback they need
        _say(f"error: {error or type(error).__name__}")
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def _say(message: str) -> None:
    print(f"lsvi-jax: {message}", file=sys.stderr)
