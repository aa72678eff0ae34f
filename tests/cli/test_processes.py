"""The command run as a subprocess: pipes, encodings and signals."""

import os
import signal
import subprocess
import sys

import pytest
from edited_models import EditedModel
from tiny_models import get_tiny_model

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and a shell")
BASE_COMMAND = [sys.executable, "-m", "quantlane"]
RUN_COMMAND = [*BASE_COMMAND, "run", "--device", "cpu"]


def test_closed_stdout_pipe_exits_silently(endless_model_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*RUN_COMMAND, endless_model_path, "Hi", "--context", "100000"], **pipes
    ) as process:
        assert process.stdout.read(5)
        process.stdout.close()
        assert process.stderr.read() == b""


def test_piped_output_is_utf8_in_any_locale(endless_model_path):
    arguments = [*RUN_COMMAND, endless_model_path, "Hi", "-n", "40"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    stdout = subprocess.run(arguments, capture_output=True, env=environment, check=True).stdout
    assert not stdout.decode().isascii()


def test_inspect_output_is_utf8_in_any_locale(endless_model_path, tmp_path):
    edited_model = EditedModel(endless_model_path)
    edited_model.metadata["general.name"] = "通义千问"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    for path in edited_model.write(tmp_path / "model.gguf"), tmp_path / "通义千问.gguf":
        process = subprocess.run(
            [*BASE_COMMAND, "inspect", path], capture_output=True, env=environment
        )
        assert "通义千问".encode() in process.stdout + process.stderr


@posix_only
@pytest.mark.parametrize("redirection", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_run_succeeds_with_closed_standard_streams(endless_model_path, redirection):
    arguments = [
        "sh",
        "-c",
        f'"$@" {redirection}',
        "sh",
        *RUN_COMMAND,
        endless_model_path,
        "Hi",
        "-n",
        "2",
    ]
    assert b"tokens/s" not in subprocess.run(arguments, capture_output=True, check=True).stdout


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk_prints_one_error_line():
    with open("/dev/full", "w") as full_device:
        process = subprocess.run(
            [*BASE_COMMAND, "--version"], stdout=full_device, stderr=subprocess.PIPE
        )
    assert (
        process.returncode == 1
        and process.stderr.count(b"\n") == 1
        and b"No space" in process.stderr
    )


@posix_only
@pytest.mark.parametrize("module", ["numpy", "tokenizers"])
def test_ctrl_c_during_import_exits_silently(module, tmp_path):
    (tmp_path / f"{module}.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    arguments = [*RUN_COMMAND, get_tiny_model("qwen3").to_gguf(), "Hi", "-n", "2"]
    process = subprocess.run(arguments, capture_output=True, cwd=tmp_path)
    assert process.stderr == b"" and process.returncode in (130, -signal.SIGINT)


def test_blocked_stdin_read_prints_waiting_message(endless_model_path):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*RUN_COMMAND, endless_model_path, "Hi", "-n", "1"], **pipes) as process:
        assert b"waiting for the end of standard input" in process.stderr.readline()
        _, stderr = process.communicate(b"\xff", timeout=120)
    assert b"standard input is not UTF-8" in stderr


def test_run_does_not_import_slow_modules(endless_model_path):
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        *RUN_COMMAND[1:],
        endless_model_path,
        "Hi",
        "-n",
        "2",
    ]
    stderr = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.split("|")[-1].strip() for line in stderr.splitlines()}
    assert "numpy" in imported_modules
    slow_modules = {
        "gguf",
        "huggingface_hub",
        "jinja2",
        "ml_dtypes",
        "prompt_toolkit",
        "rich",
        "torch",
    }
    assert not imported_modules & slow_modules
