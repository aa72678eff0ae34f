"""Output path handling and temporary file cleanup."""

import os
import shutil
import stat
import subprocess
import sys

import pytest
from tiny_adapters import get_tiny_adapter
from tiny_models import get_tiny_model

from quantlane import FormatError, load_model, open_gguf
from quantlane.quantizing.convert import convert, open_cached_conversion, writer
from quantlane.quantizing.output import open_output

requires_posix = pytest.mark.skipif(
    sys.platform == "win32", reason="needs named pipes and symlinks"
)
PAUSED_CONVERSION_SCRIPT = """
import sys
from quantlane.quantizing.convert import convert, writer

def pause_and_quantize(*arguments, original=writer.quantize_tensor):
    writer.quantize_tensor = original
    print("writing", flush=True)
    sys.stdin.readline()
    return original(*arguments)

writer.quantize_tensor = pause_and_quantize
convert(sys.argv[1], sys.argv[2], progress=False)
"""


def convert_tiny_model(output, **options):
    return convert(get_tiny_model("llama").directory, output, progress=False, **options)


def call_before_first_tensor(monkeypatch, callback):
    quantize_tensor = writer.quantize_tensor

    def call_and_quantize(*arguments):
        monkeypatch.setattr(writer, "quantize_tensor", quantize_tensor)
        callback()
        return quantize_tensor(*arguments)

    monkeypatch.setattr(writer, "quantize_tensor", call_and_quantize)


@pytest.mark.parametrize("signal", ["terminate", "kill"])
def test_cleanup_removes_only_stale_temporary_files(tmp_path, signal):
    def start_conversion(name):
        model_directory = get_tiny_model("llama").directory
        command = [sys.executable, "-c", PAUSED_CONVERSION_SCRIPT, model_directory, tmp_path / name]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    (tmp_path / ".mine.part").touch()
    with (
        start_conversion("killed.gguf") as killed_process,
        start_conversion("slow.gguf") as paused_process,
    ):
        assert killed_process.stdout.readline() and paused_process.stdout.readline()
        getattr(killed_process, signal)()
        killed_process.wait()
        assert len(list(tmp_path.glob("*.part"))) == 3
        convert_tiny_model(tmp_path / "next.gguf")
        assert len(list(tmp_path.glob("*.part"))) == 2
    assert sorted(os.listdir(tmp_path)) == [".mine.part", "next.gguf", "slow.gguf"]
    assert (tmp_path / "slow.gguf").read_bytes() == (tmp_path / "next.gguf").read_bytes()


@requires_posix
def test_output_rejects_pipes_and_follows_symlinks(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, target in ("to_pipe", "pipe"), ("loop", "loop"), ("link", "disk/model.gguf"):
        (tmp_path / name).symlink_to(target)
    for name in "pipe", "to_pipe", "loop":
        with pytest.raises(ValueError, match="a pipe, a device or a symlink loop"):
            convert_tiny_model(tmp_path / name)
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)
    for _ in "dangling", "existing":
        convert_tiny_model(tmp_path / "link", force=True)
        assert (tmp_path / "link").is_symlink()
        assert open_gguf(tmp_path / "disk/model.gguf").tensors


def test_paths_expand_tilde_and_skip_appledouble_files(tmp_path, monkeypatch):
    shutil.copytree(get_tiny_model("llama").directory, tmp_path / "source")
    (tmp_path / "source/model.safetensors").rename(tmp_path / "source/weights.safetensors")
    (tmp_path / "source/._weights.safetensors").write_bytes(b"\0\5\x16\7")
    monkeypatch.chdir(tmp_path / "source")
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("QUANTLANE_CACHE", "~/cache")
    assert convert("~/source", "~/model.gguf", progress=False) == tmp_path / "model.gguf"
    assert open_gguf("~/model.gguf").path == tmp_path / "model.gguf"
    load_model("~/source", "cpu", 64)
    assert len(list(tmp_path.glob("cache/models/*.gguf"))) == 1
    assert not os.path.exists("~")


def test_existing_output_requires_force(tmp_path):
    output = tmp_path / "model.gguf"
    output.write_text("existing")
    with pytest.raises(ValueError, match="exists: use --force"):
        convert_tiny_model(output)
    assert output.read_text() == "existing"
    assert convert_tiny_model(output, force=True).read_bytes().startswith(b"GGUF")


def test_output_created_during_conversion_is_not_overwritten(tmp_path, monkeypatch):
    output = tmp_path / "model.gguf"
    call_before_first_tensor(monkeypatch, lambda: output.write_text("concurrent"))
    with pytest.raises(ValueError, match="exists"):
        convert_tiny_model(output)
    assert os.listdir(tmp_path) == ["model.gguf"]
    assert output.read_text() == "concurrent"


@requires_posix
@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_force_preserves_file_mode_and_syncs_before_rename(mode, tmp_path, monkeypatch):
    output = tmp_path / "model.gguf"
    output.touch()
    output.chmod(mode)
    sync_calls = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: sync_calls.append((os.fstat(descriptor), output.stat()))
    )
    with open_output(output, [], force=True) as file:
        file.write(b"data")
    (file_stat, old_output_stat), (directory_stat, new_output_stat) = sync_calls
    assert (file_stat.st_size, old_output_stat.st_size, new_output_stat.st_size) == (4, 0, 4)
    assert stat.S_IMODE(file_stat.st_mode) == 0o600
    assert stat.S_ISDIR(directory_stat.st_mode)
    assert stat.S_IMODE(output.stat().st_mode) == mode


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_adapter_is_not_overwritten(name, tmp_path):
    shutil.copytree(get_tiny_adapter("llama", "all").directory, tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="another input"):
        convert_tiny_model(tmp_path / name, lora=tmp_path, force=True)


@pytest.mark.parametrize("change", ["truncate", "overwrite", "delete"])
@pytest.mark.parametrize("source_type", ["safetensors", "gguf"])
@requires_posix
def test_source_modified_during_conversion_raises_format_error(
    source_type, change, tmp_path, monkeypatch
):
    tiny_model = get_tiny_model("llama")
    source = shutil.copytree(tiny_model.directory, tmp_path / "source")
    weights_path = source / "model.safetensors"
    if source_type == "gguf":
        source = weights_path = shutil.copy(tiny_model.to_gguf(), tmp_path / "source.gguf")
    changes = {
        "truncate": lambda: os.truncate(weights_path, 0),
        "overwrite": lambda: weights_path.write_bytes(bytes(weights_path.stat().st_size)),
        "delete": weights_path.unlink,
    }
    call_before_first_tensor(monkeypatch, changes[change])
    with pytest.raises(FormatError, match="changed while it was read"):
        convert(source, tmp_path / "new/directory/out.gguf", progress=False)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("kept_fraction", [0, 0.001, 0.9])
def test_truncated_cached_conversion_is_rebuilt(kept_fraction, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTLANE_CACHE", str(tmp_path))
    model_directory = get_tiny_model("llama").directory
    path = open_cached_conversion(model_directory, progress=False).path
    expected_bytes = path.read_bytes()
    os.truncate(path, int(kept_fraction * len(expected_bytes)))
    assert (
        open_cached_conversion(model_directory, progress=False).path.read_bytes() == expected_bytes
    )
