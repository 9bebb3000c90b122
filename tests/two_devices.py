"""Ordinary JAX programs in a new process with two devices. test_sharding.py runs this file."""

import collections
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import lsvi_jax as lj

warnings.simplefilter("error")  # such as that of a slow layout
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
EXPLICIT, AUTO = (jax.make_mesh((2,), ("i",), (x,)) for x in (AxisType.Explicit, AxisType.Auto))
SEEDS = np.arange(4)
KEYS = jax.vmap(jax.random.key)(SEEDS)


def over(mesh, x=KEYS):
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))


def by_hand(function):
    return jax.shard_map(function, mesh=EXPLICIT, in_specs=jax.P("i"), out_specs=jax.P("i"))


def in_halves(function, keys):
    """Return the result, once it is shown that each device makes its half from its keys alone."""
    compiled = jax.jit(function).lower(keys).compile()
    assert not re.search("all-gather|all-reduce|all-to-all|collective-", compiled.as_text())
    found = compiled(keys)
    assert all(x.sharding.is_equivalent_to(keys.sharding, x.ndim) for x in jax.tree.leaves(found))
    return found


@jax.vmap
def regrets(key):
    return lj.run(lj.envs.random_linear(5, 3, 4, 4), lj.LSVIUCB(), key, episodes=30)["regret"]


def first_use_inside_jit():
    traces = collections.Counter()
    other = jax.jit(lambda x: traces.update(["other"]))
    ours = jax.jit(lambda keys: (traces.update(["ours"]), regrets(keys)))
    for _ in range(2):
        other(1)
        ours.trace(KEYS)
    assert traces == {"other": 1, "ours": 1}


def a_sweep_on_the_default_device():
    from lsvi_jax.sweeps.engine import TileProgram

    used, advance = set(), TileProgram.advance

    def watched(*arguments, **options):
        found = advance(*arguments, **options)
        used.update(found[0]["reward"].devices())
        return found

    TileProgram.advance = watched
    with jax.default_device(jax.devices()[1]):
        mdp = lj.envs.random_linear(5, 3, 4, 4)
        found = lj.sweep(mdp, lj.LSVIUCB(), episodes=30, seeds=SEEDS, progress=False)["regret"]
    assert used == {jax.devices()[1]}
    return found


def runs():
    expected = a_sweep_on_the_default_device()
    close(in_halves(by_hand(regrets), over(EXPLICIT)), expected)
    close(in_halves(regrets, over(AUTO)), expected)
    with jax.set_mesh(EXPLICIT):
        close(in_halves(regrets, over(EXPLICIT)), expected)


def simulators_that_close_over_arrays_on_the_mesh():
    def earned(prize, table):
        def step(key, state, action, h):
            return state, jnp.where(h == 0, prize, 2 * prize), False

        env = lj.Simulator(lambda key: 0, step, lambda state, h: table, horizon=2)
        return lj.run(env, lj.LSVIUCB(), jax.random.key(0), episodes=2)["cumulative_reward"]

    prizes = np.float32([0.1, 0.2, 0.3, 0.4])
    with jax.set_mesh(EXPLICIT):
        table = jnp.eye(2)
        found = in_halves(jax.vmap(lambda prize: earned(prize, table)), over(EXPLICIT, prizes))
    close(found, prizes[:, None] * [3, 6])
    found = in_halves(
        by_hand(jax.vmap(lambda prize: earned(prize, np.eye(2)))), over(EXPLICIT, prizes)
    )
    close(found, prizes[:, None] * [3, 6])


def values_and_draws():
    river, simulator = lj.envs.river_swim(4, 6), lj.envs.continuous_linear(horizon=2)
    plan = lj.Plan.from_function(simulator.task, lambda h, view: view.features.cumsum(1)[:, 1])

    def everything(key):
        policy = jax.nn.softmax(jax.random.normal(key, (4, 2)))
        mdp = river.with_rewards(policy)
        own = lj.Plan.from_function(
            simulator.task, lambda h, view: view.features[:, 0] * (policy[0, 0] - 0.5)
        )
        return (
            lj.policy_value(river, policy),
            lj.occupancy(river, policy),
            lj.optimal_value(mdp),
            lj.optimal_gain(mdp),
            lj.play(river, policy, key, start=1).states,
            lj.play(simulator, plan, key).rewards,
            lj.play(simulator, own, key).actions,
            lj.sample(mdp, 0, 1, 1, key),
        )

    # Called on concrete arguments, the exact values come from NumPy.
    expected = jax.tree.map(lambda *rows: np.stack(rows), *map(everything, KEYS))
    jax.tree.map(close, in_halves(by_hand(jax.vmap(everything)), over(EXPLICIT)), expected)
    # Here the devices tell each other whether any model's search for its gain goes on.
    found = jax.jit(jax.vmap(everything))(over(EXPLICIT))
    jax.tree.map(close, found, expected)
    assert {jax.typeof(x).sharding.spec[0] for x in jax.tree.leaves(found)} == {"i"}


def the_slope_in_what_the_devices_share():
    river, policies = lj.envs.river_swim(4, 6), np.float32(np.eye(2)[np.eye(4, dtype=int)])

    values = jax.vmap(lambda r, policy: lj.policy_value(river.with_rewards(r), policy), (None, 0))

    visits = lj.occupancy(river, policies[:, None]).sum(axis=(0, 1))
    with jax.set_mesh(EXPLICIT):
        for mapped in (jax.shard_map(values, out_specs=jax.P("i")), values):
            slope = jax.jit(jax.grad(lambda *x, mapped=mapped: mapped(*x).sum()))
            close(slope(jnp.ones((4, 2)), over(EXPLICIT, policies)), visits)

    class Paid(lj.Interaction):
        pay: float

        def init(self, agent, key, *, episodes):
            return jax.random.uniform(key)

        def step(self, agent, share, key):
            return share, {"regret": self.pay * share}

    def paid(pay, keys):
        return jax.vmap(lambda key: lj.run(Paid(pay), lj.LSVIUCB(), key, episodes=2)["regret"])(
            keys
        )

    with jax.set_mesh(EXPLICIT):
        mapped = jax.shard_map(paid, out_specs=jax.P("i"))
        value, slope = jax.jit(jax.value_and_grad(lambda *x: mapped(*x).sum()))(3.0, over(EXPLICIT))
        close(3 * slope, value)


if __name__ == "__main__":
    first_use_inside_jit()
    runs()
    simulators_that_close_over_arrays_on_the_mesh()
    values_and_draws()
    the_slope_in_what_the_devices_share()
    print("done")
