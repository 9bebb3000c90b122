"""Containers, other devices, other file systems and Windows, each stood in for by a mock."""

import errno
import fcntl
import gc
import io
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import proclimits
import psutil
import pytest
import xarray as xr
from proclimits import _cgroup
from support import DENSE, laid_out, sweep

import lsvi_jax as lj
from lsvi_jax.results import dataset, directory
from lsvi_jax.sweeps import tiling
from lsvi_jax.sweeps.driver import lay_out
from lsvi_jax.sweeps.tiling import Machine, free_memory

MIB, GIB = 2**20, 2**30


def run(out=None, **changes):
    return sweep(DENSE, lj.LSVIUCB(), **{"episodes": 30, "seeds": 6, "out": out} | changes)


@pytest.fixture(params=[1, 2], ids=["cgroup v1", "cgroup v2"])
def job(request, tmp_path, monkeypatch):
    """Make the files of a job with 512 MiB, all of it taken by its own data or by cached files."""
    group = tmp_path / "cgroup" / "job"
    group.mkdir(parents=True)

    def fill(own):
        cache = 512 * MIB - own
        if request.param == 1:
            mount, line = "cgroup cgroup rw,memory", "4:memory:/job"
            limit, usage = "limit_in_bytes", "usage_in_bytes"
            counts = f"active_file 0\ntotal_inactive_file 0\ntotal_active_file {cache}\n"
        else:
            mount, line, limit, usage = "cgroup2 cgroup2 rw", "0::/job", "max", "current"
            counts = f"anon {own}\ninactive_file 0\nactive_file {cache}\n"
            (group.parent / "cgroup.controllers").write_text("memory\n")
        for name, text in {limit: 512 * MIB, usage: 512 * MIB, "stat": counts}.items():
            (group / f"memory.{name}").write_text(str(text))
        own_files = {"CGROUP": line, "MOUNTINFO": f"4 3 0:36 / {group.parent} rw - {mount}"}
        for name, text in own_files.items():
            (tmp_path / name).write_text(text + "\n")
            monkeypatch.setattr(_cgroup, f"_PROC_SELF_{name}", tmp_path / name)
        proclimits.clear_cache()

    yield fill
    proclimits.clear_cache()


def test_a_job_s_cached_files_count_as_free(job):
    job(own=112 * MIB)
    assert free_memory() == 400 * MIB
    assert run().sizes["seed"] == 6


def test_a_job_s_limit_bounds_the_budget_and_the_output(job):
    job(own=508 * MIB)
    assert Machine.local().memory == MIB
    with pytest.raises(ValueError, match="Pass out="):
        run(episodes=1000, seeds=1000)


@pytest.fixture
def card(monkeypatch):
    """Stand in for a GPU that reports `stats`, on a host with so many GiB free."""

    def install(stats, host=1000):
        device = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
        monkeypatch.setattr(jax, "local_devices", lambda backend: [device])
        monkeypatch.setattr(tiling, "free_memory", lambda: host * GIB)

    return install


@pytest.mark.parametrize("stats", [None, {}, {"bytes_limit": 0, "bytes_in_use": 5}])
def test_a_gpu_that_reports_no_memory(card, stats):
    card(stats)
    assert Machine.local() == Machine("gpu", 1, 2, 3 * GIB)


@pytest.mark.parametrize(("host", "budget"), [(1000, 7.5), (4, 1)])
def test_a_gpu_s_budget_is_what_is_free_on_the_card_and_the_host(card, host, budget):
    card({"bytes_limit": 60 * GIB, "bytes_in_use": 50 * GIB}, host)
    assert Machine.local().memory == budget * GIB


def test_a_gpu_s_tiles_leave_room_for_their_checkpoints(card):
    card({"bytes_limit": GIB // 16})
    table, gpu = laid_out(DENSE, lj.LSVIUCB(), 30, 10**6)[0], Machine.local()
    tiling = lay_out(table, gpu, None, gpu.memory, saved=True)[0][0].tiling
    states = tiling.tile * table.footprint(0, 0).state
    assert states < tiling.memory <= gpu.memory / tiling.threads - 2 * states


def test_run_asks_the_card_for_its_memory_and_names_a_remedy_that_it_has(card):
    card({"bytes_limit": 60 * GIB, "bytes_in_use": 60 * GIB - 400})
    traced = jax.jit(lambda: lj.run(DENSE, lj.LSVIUCB(), jax.random.key(0), episodes=30)).trace()
    with pytest.raises(ValueError, match=r"budget is 300\. Record less") as refusal:
        traced.lower(lowering_platforms=("cuda",))
    assert "max_memory" not in str(refusal.value)


def test_a_device_without_float64_leaves_the_runs_to_the_cpu(monkeypatch):
    expected, real, metal = run(), jax.local_devices, SimpleNamespace(platform="METAL")
    monkeypatch.setattr(
        jax, "local_devices", lambda backend=None: real(backend=backend) if backend else [metal]
    )
    with pytest.warns(RuntimeWarning, match="float64.*METAL.*use the CPU"):
        xr.testing.assert_identical(run(), expected)


# 45 is ENOTSUP on macOS, and 524 the Linux kernel's own ENOTSUPP.
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 45, 524])
def test_a_file_system_without_locks(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    run(tmp_path, shard="0/2")
    for name in ("directory", "shard1of2"):  # as a killed job left them
        (tmp_path / "pieces" / f".{name}.lock").write_text("1\nanother host\n")
    with pytest.raises(ValueError, match="incomplete"):
        lj.load(tmp_path)
    run(tmp_path, shard="1/2")
    xr.testing.assert_identical(lj.load(tmp_path), run())


@pytest.fixture
def meanwhile(monkeypatch):
    """Have another node, whose locks bind nobody here, act in the middle of the next join."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    write, waiting = directory.write_netcdf, []

    def interrupted(*arguments):
        write(*arguments)
        with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
            patch.setattr(platform, "node", lambda: "another node")
            patch.setattr(psutil, "pid_exists", lambda _: False)
            while waiting:
                pool.submit(waiting.pop()).result()

    monkeypatch.setattr(directory, "write_netcdf", interrupted)
    return waiting.append


def test_a_shard_starts_on_one_node_while_another_joins(tmp_path, meanwhile):
    results = []
    run(tmp_path, shard="0/2")
    meanwhile(lambda: results.append(run(tmp_path, shard="0/2")))
    results.append(run(tmp_path, shard="1/2"))
    assert [result.identical(run()) for result in results] == [True, True]


def test_two_joins_at_once_keep_the_earlier_result(tmp_path, meanwhile):
    first = run(tmp_path, episodes=1000)
    meanwhile(lambda: lj.load(tmp_path))
    run(tmp_path, episodes=2500)
    xr.testing.assert_identical(lj.load(tmp_path / "results-1000.nc"), first)


def test_only_abandoned_temporary_files_are_deleted(tmp_path):
    run(tmp_path)
    here, dead = directory._host(), 2**22 + 1  # above any process's number
    names = [f"{here}-{os.getpid()}", f"elsewhere-{dead}", f"{here}-{dead}", "old-1"]
    parts = [tmp_path / f".join-{name}-0.part" for name in names]
    for part in parts:
        part.touch()
    os.utime(parts[-1], (0, 0))
    run(tmp_path)
    assert [part.exists() for part in parts] == [True, True, False, False]


@pytest.mark.optimised
def test_windows_replaces_no_file_that_is_open(tmp_path, monkeypatch):
    def replace(source, target, real=Path.replace):
        if str(target) in [file.path for file in psutil.Process().open_files()]:
            raise PermissionError(errno.EACCES, "Access is denied", str(target))
        return real(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(dataset, "EAGER_BYTES", 0)
    held = run(tmp_path)
    with pytest.raises(PermissionError, match="`del` any result"):
        run(tmp_path, seeds=9)
    xr.testing.assert_equal(held, run())
    gc.disable()
    try:
        del held
        xr.testing.assert_equal(lj.load(tmp_path), run(seeds=9))
    finally:
        gc.enable()


@pytest.mark.parametrize("length", [225, 245])
def test_a_path_that_is_too_long_for_windows(tmp_path, monkeypatch, length):
    def limited(real, limit):
        def call(path, *arguments, **options):
            if isinstance(path, str | Path) and len(str(path)) >= limit:
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
            return real(path, *arguments, **options)

        return call

    monkeypatch.setattr(io, "open", limited(io.open, 260))
    monkeypatch.setattr(Path, "mkdir", limited(Path.mkdir, 248))
    with pytest.raises(OSError, match=r"more than Windows takes .* shorter path"):
        run(tmp_path / ("x" * (length - len(str(tmp_path)) - 1)))
