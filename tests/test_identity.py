"""The user's own code is part of an experiment. It is run from text here, as in a notebook."""

import json
import sys

import pytest
from support import finish, python, sweep

import lsvi_jax as lj
from lsvi_jax.results.config import CODE, code_edits, strict_json
from lsvi_jax.sweeps.identity import describe_agent, describe_model

AGENT = """
import argparse, dataclasses, functools, logging, types
import jax, jax.numpy as jnp, numpy as np, optax
import lsvi_jax as lj

LIMIT, UNUSED = 1.5, 7
TABLE, KEY = np.arange(3), jax.random.key(11)
ARGS = argparse.Namespace(gain=2.5, seeds=10)
FEATURES = lj.features.radial_basis([0], [1], 2, width=0.75)
log = logging.getLogger("mine")
tools = types.ModuleType("tools")
exec("def shrink(x): return x / 8\\ndef idle(): return 21", vars(tools))

@jax.jit
def clip(x, floor=0.125):
    return jnp.clip(x, min=floor, max=LIMIT)

def countdown(n):
    return countdown(n - 1) if n else TABLE

def scaler(factor):
    return lambda x: x * factor

@dataclasses.dataclass
class Helper:
    size: int = 13
    def grow(self): return self.size + 14

HELPER = Helper(15)

@dataclasses.dataclass(frozen=True)
class Base:
    RATE = 16
    def update(self, state): return state - self.RATE
    @property
    def width(self): return 17
    @staticmethod
    def fixed(): return 18

@dataclasses.dataclass(frozen=True)
class Mine(Base):
    weights: object = dataclasses.field(default_factory=lambda: np.ones((2, 3)))
    layers: tuple = (4, (5, "tanh"))
    shape: object = scaler(3.5)
    activation: object = jax.nn.relu
    bound: object = functools.partial(jnp.minimum, 19)
    optimiser: object = optax.adam(1e-3)

    def plan(self, a, b):
        log.debug("planning")
        class Local:
            depth = 20
        if a in {"x", "y", "z"}:
            b = [clip(c) for c in countdown(2)]
        return max(a, b) + ARGS.gain + tools.shrink(HELPER.grow()), KEY, FEATURES

    def update(self, state):
        return super().update(state)
"""


def defined(text):
    scope = {"__name__": "__main__"}
    exec(text, scope)
    return scope


def described(text):
    return json.loads(strict_json(describe_agent(defined(text)["Mine"](), {})))


def edited(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("max(a, b)", "min(a, b)"),
        ("max(a, b)", "max(b, a)"),
        ("a in {", "a not in {"),
        ("1.5", "1.25"),
        ("arange(3)", "arange(1, 4)"),
        ("key(11)", "key(12)"),
        ("gain=2.5", "gain=2"),
        ("width=0.75", "width=1"),
        ("x / 8", "x / 9"),
        ("floor=0.125", "floor=0"),
        ("min=floor, max=LIMIT", "max=floor, min=LIMIT"),
        ("n - 1", "n - 2"),
        ("+ 14", "- 14"),
        ("Helper(15)", "Helper()"),
        ("RATE = 16", "RATE = 0"),
        ("state - self", "state + self"),
        ("return 17", "return 0"),
        ("return 18", "return 0"),
        ("depth = 20", "depth = 0"),
        ("np.ones", "np.zeros"),
        ('"tanh"', '"relu"'),
        ("scaler(3.5)", "scaler(3)"),
        ("nn.relu", "nn.gelu"),
        ("minimum, 19", "maximum, 19"),
        ("minimum, 19", "minimum, 0"),
        ("adam(1e-3)", "adam(1e-2)"),
        ("adam(1e-3)", "adam(1e-3, b1=0.5)"),
        ("adam(1e-3)", "sgd(1e-3)"),
    ],
)
def test_an_edit_is_noticed_wherever_it_is(old, new):
    assert described(edited(AGENT, old, new)) != described(AGENT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LIMIT, UNUSED = 1.5, 7", "\n\n# moved\nLIMIT, UNUSED = 1.5, 8"),
        ("seeds=10", "seeds=20"),
        ("return 21", "return 22"),
        ("b):\n        log", 'b):\n        """Plan."""  # well\n        log'),
        ("(Base):", '(Base):\n    """Mine."""'),
        ("class Local:", 'class Local:\n            """Local."""'),
        ("max(a, b)", "max(\n            a,\n            b,\n        )"),
        ("import jax, jax.numpy as jnp,", "jnp = __import__('jax').numpy\nimport jax,"),
    ],
)
def test_what_changes_no_behaviour_is_not_an_edit(old, new):
    assert described(edited(AGENT, old, new)) == described(AGENT)


def test_using_the_code_is_not_an_edit():
    scope = defined(AGENT)
    agent = scope["Mine"]()
    before = describe_agent(agent, {})
    for _ in range(20):  # Python specialises the bytecode that it runs often
        agent.update(1), scope["clip"](1.0)
    assert describe_agent(agent, {}) == before


@pytest.mark.slow
def test_another_process_gives_the_same_description(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    tail = "from lsvi_jax.sweeps.identity import *; import json\n"
    tail += "print(json.dumps(describe_agent(Mine(), {})))"
    assert json.loads(finish(python("-c", AGENT + tail))[0]) == described(AGENT)


def test_another_python_is_not_taken_for_an_edit_nor_for_none():
    now = described(AGENT)
    then = now | {CODE: now[CODE] | {"python": "3.0"}}
    (message,) = code_edits("Mine", then, now)
    assert f"under Python 3.0, and cannot be compared under 3.{sys.version_info.minor}" in message


def test_the_package_s_own_code_is_not_recorded():
    assert CODE not in describe_agent(lj.LSVIUCB(), {})
    assert CODE not in describe_model(lj.envs.continuous_linear(horizon=3))


SIMULATOR = """
import jax.numpy as jnp, lsvi_jax as lj
def step(key, x, action, h):
    x = x + action
    return x, jnp.where(x > 100, 0.5, 0.25 * action), False
def vector(x):
    return jnp.stack([1.0, jnp.minimum(x, 50)])
features = lj.features.from_function(vector, 2)
env = lj.Simulator(lambda key: jnp.float32(0), step, features, horizon=2)
"""


@pytest.mark.slow
def test_a_simulator_edited_where_no_sample_episode_goes(tmp_path, played):
    def run(text, **more):
        env = defined(text)["env"]
        return sweep(env, lj.LSVIUCB(), episodes=5, seeds=2, out=tmp_path, **more)

    run(SIMULATOR)
    with pytest.raises(ValueError, match=r"behind features of the model has changed.*same_code"):
        run(edited(SIMULATOR, "50", "60"))
    changed = edited(SIMULATOR, "x > 100", "x >= 100")  # the same numbers, and other logic
    with pytest.raises(ValueError, match="behind step of the model has changed"):
        run(changed)
    run(changed, same_code=True)
    assert run("\n\n" + changed).identical(lj.load(tmp_path))
    assert sum(played) == 2 * 5
