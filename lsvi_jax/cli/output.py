"""Printing that cannot cost a command the results it has yet to save."""

import os
import sys


def show(text: object) -> None:
    """Print to standard output, and carry on if its reader has left, as `head` does."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "w") as sink:  # or the flush at exit would fail too
            os.dup2(sink.fileno(), sys.stdout.fileno())


def say(message: str) -> None:
    print(f"lsvi-jax: {message}", file=sys.stderr)
