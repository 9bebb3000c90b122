"""Episodes to solve BRIEE's lock (Zhang et al., 2022), with our simpler decoder and three controls.

As in BRIEE, the plan plays 20 test episodes after every 50·H training episodes, and the lock is
solved at the fifth test in a row that averages 1. BRIEE trains its decoder against an adversary, so
its figure, from the paper's submitted version, only gives a scale. The controls keep our
exploration and planning, and change only the features z.

The decoder's defaults were tuned on the first eight seeds of the default locks, which therefore
favour it. The width of the Fourier features was chosen from four values at H = 6.

Run this file itself to compare it with clustering on other locks and seeds.
"""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from rows import Row
from scipy import stats

import lsvi_jax as lj

# BRIEE is another method, so its figure is no target. It is the time allowed at H = 12.
BRIEE_EPISODES = 19_800
TEST_EPISODES, IN_A_ROW = 20, 5
TEST_EVERY = 50  # times H: the episodes in one of BRIEE's rounds


class Tests(lj.Observer):
    """Plays the plan in force, without uniform actions. The agent sees none of these episodes."""

    lock: lj.Simulator = lj.static()

    def record(self, memory, episode):
        lock, plan = self.lock, episode.plan

        def step(state, inputs):
            h, key = inputs
            q = plan.q(h, plan.view(lock.features(state, h), None, lock.observe(state, h)))
            return lock.step(key, state, q.argmax().astype(jnp.int32), h)[:2]

        def play(keys):
            inputs = jnp.arange(lock.horizon, dtype=jnp.int32), keys[1:]
            return jax.lax.scan(step, lock.reset(keys[0]), inputs)[1].sum()

        # An observer is given no key, so the noise of this run's last episode seeds the tests.
        last = episode.true_states[0][1][0].sum()
        key = jax.random.fold_in(jax.random.key(episode.number), last.view(jnp.uint32))
        keys = jax.random.split(key, (TEST_EPISODES, lock.horizon + 1))
        return {"test_reward": jax.vmap(play)(keys).mean()}


class Given(lj.DecoderUCB):
    """The same exploration and planning, with the observation itself as z."""

    def fit_decoder(self, old, samples, key):
        return old

    def decode(self, decoder, x):
        return x


class Fourier(Given):
    """z is 64 random Fourier features for a Gaussian kernel of this width."""

    width: float = 8.0

    def decode(self, decoder, x):
        corner = np.ones(x.shape[1])
        features = lj.features.random_fourier(0 * corner, corner, 1, size=64, width=self.width)
        return jax.vmap(features)(x)[:, 0]


class Clustering(lj.DecoderUCB):
    """z is the nearest of three means, found by Lloyd's method from points far apart."""

    def fit_decoder(self, old, samples, key):
        x, filled = samples.observations.reshape(samples.rewards.size, -1), samples.filled.ravel()
        means = x[filled.argmax()][None]
        for _ in range(self.latents - 1):
            distances = ((x[:, None] - means) ** 2).sum(axis=2).min(axis=1)
            means = jnp.concatenate([means, x[(distances * filled).argmax()][None]])

        def nearest(means):
            return old._replace(weights=means, biases=-(means**2).sum(axis=1) / 2)

        def lloyd(_, means):
            members = self.decode(nearest(means), x).T * filled
            sizes = members.sum(axis=1, keepdims=True)
            return jnp.where(sizes > 0, members @ x / sizes, means)

        return nearest(jax.lax.fori_loop(0, 10, lloyd, means))

    def decode(self, decoder, x):
        closest = (x @ decoder.weights.T + decoder.biases).argmax(axis=1)
        return jax.nn.one_hot(closest, self.latents, dtype=x.dtype)


def revealed(lock):
    return dataclasses.replace(lock, observe=lambda state, h: jnp.eye(3, dtype="f4")[state.hidden])


def distracted(lock, lamps=4, brightness=12.0):
    """Add lamps to each observation, of which a random one shines far brighter than the state."""

    def observe(state, h):
        # `observe` is given no key, so the last bits of the noise choose the lamp.
        lit = state.observation.view(jnp.uint32).sum() // 16 % lamps
        return jnp.append(state.observation, brightness * jax.nn.one_hot(lit, lamps, dtype="f4"))

    return dataclasses.replace(lock, observe=observe)


def episodes_to_solve(rewards):
    """Return for each seed the episode of the fifth perfect test in a row, or infinity."""
    streaks = (rewards > 1 - 1e-6).rolling(episode=IN_A_ROW).sum() == IN_A_ROW
    return rewards["episode"].where(streaks).fillna(np.inf).min("episode").values


def rewards_in_tests(lock, agent, episodes, seeds):
    every = TEST_EVERY * lock.horizon
    tested = np.arange(every, episodes + 1, every)
    options = {"record_at": tested, "observe": Tests(lock), "progress": False}
    return lj.sweep(lock, agent, episodes=episodes, seeds=seeds, **options)["test_reward"]


def rows_of(what, rewards, most=None, least_share=None):
    """Return the median of the episodes to solve, and the share of seeds that solved the lock."""
    episodes = episodes_to_solve(rewards)
    seeds, solved = len(episodes), int(np.isfinite(episodes).sum())
    middle = stats.quantile_test(episodes).confidence_interval()
    share = stats.binomtest(solved, seeds).proportion_ci()
    within = f"{what}: solved within {int(rewards['episode'][-1]):,}"
    return [
        Row(f"{what}: median", np.median(episodes), seeds, *middle, expected=most and (0, most)),
        Row(within, solved / seeds, seeds, *share, expected=least_share and (least_share, 1)),
    ]


def draw(ax, curves):
    for (name, rewards), style in zip(curves.items(), ("-", "--", "-.", ":"), strict=False):
        ax.plot(rewards["episode"], rewards.mean("seed"), style, label=name)
    ax.set(
        xlabel="training episodes", ylabel="mean reward in tests", xlim=(0, None), ylim=(0, 1.03)
    )
    ax.legend(loc="lower right")


def run(short, ax):
    rewards = rewards_in_tests(lj.envs.rotated_lock(6), lj.DecoderUCB(), 7_200, 4)
    rows = rows_of("H = 6, learned", rewards, most=7_200)
    if short:
        draw(ax, {"learned": rewards})
        return rows
    lock = lj.envs.rotated_lock(12)
    curves = {"learned": rewards_in_tests(lock, lj.DecoderUCB(), BRIEE_EPISODES, 16)}
    rows += rows_of("H = 12, learned", curves["learned"], least_share=0.9)
    for name, model, agent in [
        ("true features", revealed(lock), Given()),
        ("clustering", lock, Clustering()),
        ("random Fourier", lock, Fourier()),
    ]:
        curves[name] = rewards_in_tests(model, agent, 9_000, 4)
        rows += rows_of(f"H = 12, {name}", curves[name])
    draw(ax, curves)
    return rows


# Each has a lock, the episodes allowed, and the runs. The decoder was tuned on none of them.
UNSEEN = {
    "rotated": (lambda: lj.envs.rotated_lock(12, seed=7), 7_200, 16),
    "distractor": (lambda: distracted(lj.envs.rotated_lock(12, seed=8)), 12_000, 8),
    "images": (lambda: lj.envs.image_lock(10, seed=9), 12_000, 8),
    "long": (lambda: lj.envs.rotated_lock(25, seed=10), 20_000, 4),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lock", choices=UNSEEN)
    parser.add_argument("--no-control", action="store_true", help="leave out the clustering")
    arguments = parser.parse_args()
    make, allowed, runs = UNSEEN[arguments.lock]
    for agent in [lj.DecoderUCB(), Clustering()][: 2 - arguments.no_control]:
        found = episodes_to_solve(rewards_in_tests(make(), agent, allowed, 100 + np.arange(runs)))
        print(
            f"{type(agent).__name__}: median {np.median(found):,.0f} episodes to solve, of", found
        )
