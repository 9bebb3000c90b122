"""The sizes of this machine's vectors and cache, which decide how many runs go in a tile."""

import functools
import os
import re
from pathlib import Path

import numpy as np

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_USUAL_CACHE = 2**20


def vector_lanes() -> int:
    """Return how many float32 numbers fit in the widest vector that XLA may use: 16, 8 or 4."""
    simd = np.show_config(mode="dicts").get("SIMD Extensions", {})
    lanes = max(map(_lanes, ["", *simd.get("baseline", ()), *simd.get("found", ())]))
    limits = re.findall(r"--xla_cpu_max_isa=(\w+)", os.environ.get("XLA_FLAGS", ""))
    return min(lanes, _lanes(limits[-1].upper())) if limits else lanes


def _lanes(instruction_set: str) -> int:
    """The names are NumPy's and XLA's. Every other processor has vectors of 128 bits."""
    if instruction_set.startswith(("AVX512", "AMX", "X86_V4")):
        return 16
    return 8 if instruction_set.startswith(("AVX", "X86_V3")) else 4


@functools.cache
def cache_bytes() -> int:
    """Return the size of a core's second-level cache. Only Linux tells; elsewhere it is 1 MiB."""
    for size in sorted(_CACHES.glob("index*/size")):
        if size.with_name("level").read_text().strip() == "2":
            return 1024 * int(size.read_text().strip().removesuffix("K")) or _USUAL_CACHE
    return _USUAL_CACHE
