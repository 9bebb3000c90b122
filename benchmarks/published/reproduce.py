"""Reproduce published results: print ours beside theirs, and save a plot for each script.

A script is a module here with `run(short, ax)`, which draws on the axes and returns `Row`s.
"""

import argparse
import importlib
import sys
import time
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

SCRIPTS = [
    "rlsvi_chain",
    "psrl_river_swim",
    "ucrl_vtr",
    "deep_sea",
    "learned_features",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, default=SCRIPTS)
    parser.add_argument("--short", action="store_true", help="the smallest sizes, with few seeds")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "out" / "published")
    options, wrong = parser.parse_args(), []
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        script, figure = importlib.import_module(name), Figure((6.4, 3.4), layout="constrained")
        print(f"\n{script.__doc__.splitlines()[0]}", flush=True)
        began = time.monotonic()
        rows = script.run(options.short, figure.subplots())
        seconds = time.monotonic() - began
        table = pd.DataFrame(rows).astype({"published": float})
        table["accepted"] = ["{:g} to {:g}".format(*row.limits()) for row in rows]
        print(table.to_string(index=False, na_rep="-", float_format="{:,.6g}".format))
        print(f"It took {seconds:.0f} s", flush=True)
        table.to_csv(options.out / f"{name}.csv", index=False)
        figure.savefig(options.out / f"{name}.png", dpi=100)
        wrong += [f"{name}: {row.what} is {row.ours:g}" for row in rows if not row.is_accepted()]
    print(f"\nTables and plots are in {options.out}. low and high are our 95% interval")
    if wrong:
        sys.exit("Outside the accepted range:\n" + "\n".join(wrong))
    print("Every figure is in its accepted range")


if __name__ == "__main__":
    main()
