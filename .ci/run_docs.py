"""Run notebooks, and the python and sh blocks of Markdown pages, each in an empty directory.

A page's Python blocks are one program. A block after `<!-- not run: reason -->` is left out.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK = re.compile(r"(<!-- not run: .+? -->\n)?```(python|sh)\n((?s:.*?))```")


def commands(path: Path) -> list[list[str]]:
    if path.suffix == ".ipynb":
        return [["jupyter", "execute", path.name]]
    blocks = [(kind, code) for skip, kind, code in BLOCK.findall(path.read_text()) if not skip]
    python, shell = ("\n".join(c for k, c in blocks if k == kind) for kind in ("python", "sh"))
    return [[sys.executable, "-c", python], ["bash", "-ec", shell]]


def run(path: Path) -> bool:
    began, env = time.monotonic(), os.environ | {"MPLBACKEND": "Agg"}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, path.name).write_bytes(path.read_bytes())
        for command in commands(path):
            done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
            if done.returncode:
                print(f"FAILED {path}\n{done.stdout}{done.stderr}", flush=True)
                return False
    print(f"ran {path} in {time.monotonic() - began:.0f} s", flush=True)
    return True


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(run, map(Path, sys.argv[1:])))))
