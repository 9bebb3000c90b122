"""Compile a sweep for an H100 with no card or driver, and count the work in the program.

It needs JAX's CUDA plugin and NVIDIA's compiler: the `compile-gpu` extra.
"""

import dataclasses
import functools
import math
import os
import re
from collections import Counter
from typing import NamedTuple

import jax
from jax.experimental import topologies

import lsvi_jax as lj
from lsvi_jax.sweeps.driver import lay_out
from lsvi_jax.sweeps.engine import Engine
from lsvi_jax.sweeps.request import make_request
from lsvi_jax.sweeps.tiling import Machine

# Tuning would run kernels. XLA reads its flags once, so import this before using JAX.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
MEMORY = 84_942_979_072
_CARD = f"""
gpu_device_info {{
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: {MEMORY}
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
}}
runtime_version {{ major: 13 }}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "fusion-done"}
_READS_ALL = {"reduce", "reduce-window", "dot", "fusion"}


def _cards():
    options = {"platform": "cuda", "target_config": _CARD, "topology": "1x1x1"}
    return topologies.get_topology_desc(**options).devices


def compiled_sweep(env, agent, episodes, runs):
    """Return the real program of `sweep(env, agent, ...)` on an H100, and the runs in a tile."""
    request = make_request(env, agent, episodes, runs, None, None, ())
    machine = Machine.accelerator("gpu", 1, MEMORY * 3 // 4)  # JAX takes three quarters of a card
    (group,), _ = lay_out(request.table, machine, None, machine.memory)
    program = Engine(request.table, group, _cards()).compile()
    return program.compiled(), program.tiling.tile


def compiled_run(env, agent, episodes, runs):
    """The same for `jit(vmap(lj.run))`, whose runs must fit one tile."""
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), runs))
    keys = keys.update(sharding=jax.sharding.SingleDeviceSharding(_cards()[0]))
    play = jax.vmap(lambda key: lj.run(env, agent, key, episodes=episodes, record_at=[episodes]))
    return jax.jit(play).lower(keys).compile(), runs


def compiled_gradient(mdp, agent, episodes, runs):
    """Return the program for the mean regret of `lj.run`, and its slopes in features and agent."""
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), runs))
    keys = keys.update(sharding=jax.sharding.SingleDeviceSharding(_cards()[0]))

    def regret(features, agent, keys):
        play = functools.partial(lj.run, mdp.with_features(features), agent, episodes=episodes)
        return jax.vmap(play)(keys)["regret"][:, -1].mean()

    return jax.jit(jax.value_and_grad(regret, (0, 1))).lower(mdp.features, agent, keys).compile()


@dataclasses.dataclass
class _Instruction:
    text: str
    kind: str
    operands: list[str]
    dims: list[str]
    elements: int
    size: int  # in bytes

    def callee(self, role):
        return re.search(rf"{role}=%([\w.-]+)", self.text)[1]


def _computations(hlo):
    found = {}
    for title, body in re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.S | re.M):
        found[title] = {}
        for line in re.finditer(r"%(\S+) = (.*?) ([\w-]+)\((.*?)\).*", body):
            name, result, kind, operands = line.groups()
            arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", result)
            counts = [math.prod(int(n) for n in dims.split(",") if n) for _, dims in arrays]
            size = sum(n * int(bits or 8) // 8 for n, (bits, _) in zip(counts, arrays, strict=True))
            dims, operands = (
                arrays[0][1].split(",") if arrays else [],
                re.findall(r"%([\w.-]+)", operands),
            )
            found[title][name] = _Instruction(line[0], kind, operands, dims, sum(counts), size)
    return found


def _traffic(module, kernel, siblings):
    """Return the bytes that a kernel writes, and those of its inputs that it has to read."""
    if "calls=" not in kernel.text:
        inputs = sum(siblings[name].size for name in kernel.operands)
        return kernel.size + (inputs if kernel.kind == "custom-call" else kernel.size)
    body = module[kernel.callee("calls")]
    last, root = list(body.items())[-1]
    if root.kind == "fusion":  # an asynchronous wrapper
        return _traffic(module, root, body)
    needed, moved, sliced = Counter(), 0, set()
    for name in root.operands if root.kind == "tuple" else [last]:
        while body[name].kind == "bitcast":
            name = body[name].operands[0]
        update = {"dynamic-update-slice": 1, "scatter": 2}.get(body[name].kind)
        name = name if update is None else body[name].operands[update]  # written in place
        needed[name] += body[name].elements
        moved += body[name].size
    for name, one in reversed(body.items()):
        wanted = min(needed[name], one.elements)
        if wanted and one.kind == "dynamic-slice":
            source = one.operands[0]
            if sum(a != b for a, b in zip(one.dims, body[source].dims, strict=True)) == 1:
                wanted *= source not in sliced  # a second reading of a step hits the cache
                sliced.add(source)
        if one.kind == "parameter":
            moved += one.size * wanted // max(1, one.elements)
        for operand in one.operands if wanted else ():
            needed[operand] += body[operand].elements if one.kind in _READS_ALL else wanted
    return moved


class Kernel(NamedTuple):
    text: str
    launches: int  # in an episode
    moved: int  # bytes in one launch


def kernels(program):
    """List the kernels inside the loop over records, as if every episode were recorded.

    A loop whose length is not known counts once, so a simulator has one page of history.
    """
    module = _computations(program.as_text())

    def inside(title, times):
        for one in module[title].values():
            if one.kind not in (*_NO_KERNEL, "while"):
                yield Kernel(one.text, times, _traffic(module, one, module[title]))
            if one.kind == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', one.text)
                yield from inside(one.callee("body"), times * (int(known[1]) if known else 1))

    # The other loops at the top only make a run's first state.
    loops = (one for one in module[list(module)[-1]].values() if one.kind == "while")
    return max((list(inside(loop.callee("body"), 1)) for loop in loops), key=len)


def episode_seconds(found):
    """Estimate a tile's episode: at best launches hide behind traffic, and at worst they add."""
    best = sum(k.launches * max(1.5e-6, k.moved / 3e12) for k in found)
    return best, sum(k.launches * (4e-6 + k.moved / 2e12) for k in found)
