"""What a new process imports, since people wait for that too."""

import json

import pytest
from support import finish, python

pytestmark = pytest.mark.slow
STAGES = """
import contextlib, io, json, sys
seen = {}

import lsvi_jax as lj
from lsvi_jax.cli.main import main
with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
    main(["--help"])
seen["help"], seen["shown"] = list(sys.modules), shown.getvalue()

lj.sweep(lj.envs.river_swim(), lj.LSVIUCB(), episodes=30, seeds=4, progress=False)
seen["sweep"] = list(sys.modules)
lj.compare, lj.tune, lj.theory, lj.plot_regret
seen["names"] = list(sys.modules)
print(json.dumps(seen))
"""


def test_a_library_is_imported_only_when_it_is_needed():
    seen = json.loads(finish(python("-c", STAGES))[0])
    unused = {"matplotlib", "optax", "scipy.stats", "distributed", "gymnasium"}
    assert "compare" in seen["shown"]
    assert not {"jax", "numpy"} & {*seen["help"]}
    assert not (unused | {"chex", "scipy.linalg", "scipy.special"}) & {*seen["sweep"]}
    assert not unused & {*seen["names"]}


def test_importing_starts_no_backend_and_changes_no_setting():
    code = (
        "import jax; before = dict(jax.config.values); from lsvi_jax import *;"
        "assert all(jax.config.values[k] == v for k, v in before.items());"
        "jax.config.update('jax_num_cpu_devices', 3); print(jax.device_count())"
    )
    assert finish(python("-c", code))[0] == "3\n"
