"""The `lsvi-jax` command: finds the subcommand and turns failures into one message."""

import argparse
import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import lsvi_jax
from lsvi_jax.cli import check, compare, envs, report, run, tune
from lsvi_jax.cli.cache import discard_if_damaged, use_compilation_cache
from lsvi_jax.cli.output import tolerant_streams

_COMMANDS = (run, compare, report, tune, check, envs)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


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
    if not discard_if_damaged(str(message)):
        _say(f"warning: {message}")


@_without_display()
@tolerant_streams()
def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="lsvi-jax", description=lsvi_jax.__doc__)
    parser.add_argument("--version", action="version", version=lsvi_jax.__version__)
    commands = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND"
    )
    for module in _COMMANDS:
        module.add_command(commands)
    arguments = parser.parse_args(argv)
    use_compilation_cache()
    # A pre-empted job gets SIGTERM: stop as for Ctrl-C, which saves the progress made.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return arguments.handler(arguments) or 0
    except KeyboardInterrupt:
        resumes = arguments.command in ("run", "compare")
        _say("interrupted" + ". It carries on when the same command is run again" * resumes)
        return 130
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        _say(f"error: {error or type(error).__name__}")
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def _say(message: str) -> None:
    print(f"lsvi-jax: {message}", file=sys.stderr)
