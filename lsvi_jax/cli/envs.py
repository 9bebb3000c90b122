"""`lsvi-jax envs`: the problems that ENV can name."""

import argparse
import inspect

from lsvi_jax.cli.names import bundled

_OTHERS = {
    "gym:ID": "A Gymnasium environment, such as gym:Blackjack-v1; needs --horizon.",
    "FILE.npz": "The arguments of LinearMDP or from_tables, saved under their names.",
    "module:name": "A model or an Interaction of yours, a list of them, or a function for those.",
}


def add_arguments(_: argparse.ArgumentParser) -> None:
    """It has none."""


def execute(_: argparse.Namespace) -> None:
    for name, make in bundled().items():
        parameters = inspect.signature(make).parameters.values()
        defaults = (p.name if p.default is None else f"{p.name}={p.default}" for p in parameters)
        print(f"{name:20}{(inspect.getdoc(make) or '').splitlines()[0]}")
        print(f"{'':20}  {' '.join(defaults)}")
    for name, what in _OTHERS.items():
        print(f"{name:20}{what}")
    print("\nSet a problem's arguments with --horizon H and --env-arg NAME=VALUE.")
    print("With --continuing, a finite model is played as one unbroken stream of steps.")
