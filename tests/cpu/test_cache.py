"""The on-disk kernel cache: corruption and I/O errors only cause recompilation."""

import sys

import pytest

from quantlane.devices.cache import load_or_compile
from quantlane.devices.cpu.host import detect_processor
from quantlane.devices.cpu.jit import Jit


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTLANE_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def is_cache_miss(key):
    calls = []
    assert load_or_compile(key, lambda: calls.append(key) or key.encode() * 99) == key.encode() * 99
    return bool(calls)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda _: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data + b"0",
        lambda data: bytes(len(data)),
    ],
    ids=["empty", "truncated_checksum", "truncated_binary", "trailing_byte", "zeroed"],
)
def test_corrupt_entry_is_recompiled_and_replaced(cache_directory, corrupt):
    assert is_cache_miss("a") and not is_cache_miss("a")
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert is_cache_miss("a") and not is_cache_miss("a")


def test_entry_with_mismatched_key_is_ignored(cache_directory):
    assert is_cache_miss("a") and is_cache_miss("b")
    first_entry, second_entry = cache_directory.iterdir()
    first_entry.write_bytes(second_entry.read_bytes())
    assert is_cache_miss("a") != is_cache_miss("b")


def test_uncreatable_directory_disables_cache(cache_directory):
    cache_directory.write_text("a regular file at the directory's path")
    assert is_cache_miss("a") and is_cache_miss("a")


def test_read_only_cache_returns_existing_entries(cache_directory, monkeypatch):
    def raise_permission_error(*_):  # root ignores file permissions
        raise PermissionError

    assert is_cache_miss("a")
    monkeypatch.setattr(type(cache_directory), "write_bytes", raise_permission_error)
    assert not is_cache_miss("a") and is_cache_miss("b")
    assert len(list(cache_directory.iterdir())) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_failed_write_removes_partial_files(cache_directory, python):
    python.run("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))
        check_matmul()
    """)
    assert list(cache_directory.iterdir()) == []


def test_concurrent_processes_populate_cache(cache_directory, python):
    for process in [python.start_script("for _ in range(50): check_matmul()") for _ in range(3)]:
        python.wait_for_success(process)
    assert not list(cache_directory.glob(".*"))
    python.run("import quantlane.devices.cpu.jit as jit; del jit.Jit.compile; check_matmul()")


def test_cache_key_includes_cpu_model_and_features(cache_directory):
    host_processor = detect_processor()._replace(features="")
    generic_processor = host_processor._replace(model="generic")
    extra_feature = "+crc" if host_processor.instruction_set == "neon" else "+sse4.2"
    extended_processor = generic_processor._replace(features=extra_feature)
    for processor in (host_processor, generic_processor, extended_processor, host_processor):
        Jit(processor).load_function("nothing", "define void @nothing() { ret void }")
    assert len(list(cache_directory.iterdir())) == 3


def test_show_source_prints_on_cache_hit_and_miss(cache_directory, python):
    for _ in range(2):
        stdout, stderr = python.run("check_matmul()", QUANTLANE_SHOW_SOURCE=1)
        assert stdout == ""
        assert "--- interleave_rows_F32 on cpu" in stderr
        assert "define void @interleave_rows_F32" in stderr
