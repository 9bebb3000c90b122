"""Time `jit(vmap(lj.run))` on one CPU device, and with its keys sharded over two."""

import functools
import sys
import time

import harness
import jax
import numpy as np
from jax.sharding import AxisType
from workloads import BONUS_SCALE, RIDGE, WORKLOADS, simplex_model

import lsvi_jax as lj

RUNS, LEAST_GAIN = 512, 1.7


def main():
    arguments = harness.parser(__doc__).parse_args()
    report = harness.Report("devices", arguments.out)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    workload = WORKLOADS["small"]
    mdp, agent = lj.LinearMDP(*simplex_model(*workload[:4])), lj.LSVIUCB(BONUS_SCALE, RIDGE)
    regrets = jax.vmap(lambda key: lj.run(mdp, agent, key, episodes=workload.episodes)["regret"])
    keys, split = jax.random.split(jax.random.key(0), RUNS), jax.P("runs")
    explicit, auto = (
        jax.make_mesh((2,), ("runs",), (x,)) for x in (AxisType.Explicit, AxisType.Auto)
    )
    by_hand = jax.shard_map(regrets, mesh=explicit, in_specs=split, out_specs=split)
    ways = {
        "one device": (regrets, jax.devices()[0]),
        "an explicit axis": (regrets, jax.NamedSharding(explicit, split)),
        "an automatic axis": (regrets, jax.NamedSharding(auto, split)),
        "shard_map": (by_hand, jax.NamedSharding(explicit, split)),
    }

    def play(function, keys):
        began = time.process_time()
        found = function(keys).block_until_ready()
        return found, time.process_time() - began

    calls = {
        name: functools.partial(play, jax.jit(function), jax.device_put(keys, place))
        for name, (function, place) in ways.items()
    }
    seconds, results = harness.interleaved(calls, arguments.repeats)
    report.figures = {
        "seconds": seconds,
        "processor seconds": {k: x[1] for k, x in results.items()},
    }
    alone, work = results.pop("one device")
    for name, (found, both) in results.items():
        np.testing.assert_allclose(found, alone, rtol=1e-4)
        gain = seconds["one device"] / seconds[name]
        report.require(f"{name}: speed against one device", gain, least=LEAST_GAIN)
        print(f"       each device takes {both / 2 / work:.2f} of one's processor time")
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
