"""Reproduce published results: print ours beside theirs, and save a plot for each script.

A script is a module here with `run(short, ax)`, which draws on the axes and returns `Row`s.
"""

import argparse
import importlib
import sys
import time
from collections import defaultdict
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

SCRIPTS = [
    "rlsvi_chain",
    "psrl_river_swim",
    "ucrl_vtr",
    "linear_mixture",
    "constrained_stream",
    "rf_ucrl",
    "discounted_mdvi",
    "deep_sea",
    "learned_features",
]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, default=SCRIPTS)
    parser.add_argument("--short", action="store_true", help="the smallest sizes, with few seeds")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "out" / "published")
    options, found = parser.parse_args(arguments), defaultdict(list)
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        script, figure = importlib.import_module(name), Figure((6.4, 3.4), layout="constrained")
        print(f"\n{script.__doc__.splitlines()[0]}", flush=True)
        began = time.monotonic()
        rows = script.run(options.short, figure.subplots())
        seconds = time.monotonic() - began
        table = pd.DataFrame(rows).astype({"published": float})
        table["expected"] = [row.expected and "{:g} to {:g}".format(*row.expected) for row in rows]
        table = table.fillna({"expected": "-"}).assign(verdict=[row.verdict for row in rows])
        print(table.to_string(index=False, na_rep="-", float_format="{:,.6g}".format))
        print(f"It took {seconds:.0f} s", flush=True)
        table.to_csv(options.out / f"{name}.csv", index=False)
        figure.savefig(options.out / f"{name}.png", dpi=100)
        for row in rows:
            found[row.verdict].append(f"  {name}: {row.what} is {row.ours:g}")
    print(f"\nTables and plots are in {options.out}. low and high are our 95% interval")
    print(f"Figures within the margin of the published one: {len(found['agrees'])}")
    if found["disagrees"]:
        print("Outside it, as docs/reproductions.md reports:", *found["disagrees"], sep="\n")
    if found["FAILS"]:
        sys.exit("\n".join(["Failed:", *found["FAILS"]]))


if __name__ == "__main__":
    main()
