import numpy as np
import pytest

from lsvi_jax.backends import hardware


@pytest.mark.parametrize(
    ("found", "flags", "lanes"),
    [
        (["X86_V3", "X86_V4", "AVX512_ICL"], "", 16),
        (["SSE42", "AVX", "AVX2", "AVX512F"], "--xla_cpu_max_isa=AMX", 16),
        (["X86_V3", "X86_V4"], "--xla_dump_to=x --xla_cpu_max_isa=avx2", 8),
        (["X86_V3", "X86_V4"], "--xla_cpu_max_isa=SSE4_2", 4),
        (["X86_V3"], "--xla_cpu_max_isa=AVX512", 8),
        (["SSE42", "AVX", "FMA3", "AVX2"], "", 8),
        (["NEON", "ASIMD"], "", 4),
        ([], "", 4),
    ],
)
def test_the_vectors_are_the_processor_s_unless_xla_is_held_back(found, flags, lanes, monkeypatch):
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": {"found": found}})
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert hardware.vector_lanes() == lanes


def test_numpy_still_lists_the_instruction_sets():
    assert "baseline" in np.show_config(mode="dicts")["SIMD Extensions"]


def test_the_cache_is_the_second_level_s(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CACHES", tmp_path)
    assert hardware.cache_bytes.__wrapped__() == 2**20
    for i, (level, size) in enumerate([(1, 32), (1, 32), (2, 512), (3, 32768)]):
        (folder := tmp_path / f"index{i}").mkdir()
        (folder / "level").write_text(f"{level}\n")
        (folder / "size").write_text(f"{size}K\n")
    assert hardware.cache_bytes.__wrapped__() == 512 * 1024
