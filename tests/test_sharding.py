"""`shard_map`, sharded keys and `default_device`, which need a process with two devices."""

from pathlib import Path

import pytest
from support import finish, python


@pytest.mark.slow
def test_ordinary_programs_on_two_devices():
    assert finish(python(Path(__file__).with_name("two_devices.py"), devices=2))[0] == "done\n"
