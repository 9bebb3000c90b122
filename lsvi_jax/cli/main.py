"""The `lsvi-jax` command: finds the subcommand and turns failures into one message."""

import argparse
import contextlib
import platform
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import jax
import platformdirs

import lsvi_jax
from lsvi_jax.cli import check, envs, report, run, tune
from lsvi_jax.cli.output import tolerant_streams

_COMMANDS = (run, report, tune, check, envs)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _use_compilation_cache() -> None:
    if jax.config.jax_compilation_cache_dir is not None:  # pyright: ignore[reportAttributeAccessIssue]
        return
    # The cache holds machine code: only its owner may write it, and only this host reads it.
    root = platformdirs.user_cache_path("lsvi-jax")
    with contextlib.suppress(OSError):  # a read-only home only costs the time to compile
        root.mkdir(parents=True, exist_ok=True)
        root.chmod(0o700)
        jax.config.update("jax_compilation_cache_dir", str(root / platform.node()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@tolerant_streams()
def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="lsvi-jax", description=lsvi_jax.__doc__)
    parser.add_argument("--version", action="version", version=lsvi_jax.__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in _COMMANDS:
        module.add_command(commands)
    arguments = parser.parse_args(argv)
    _use_compilation_cache()
    # A pre-empted job gets SIGTERM: stop as for Ctrl-C, which saves the progress made.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return arguments.handler(arguments) or 0
    except KeyboardInterrupt:
        _say("interrupted. A sweep carries on when the same command is run again")
        return 130
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        _say(f"error: {error or type(error).__name__}")
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def _say(message: str) -> None:
    print(f"lsvi-jax: {message}", file=sys.stderr)
