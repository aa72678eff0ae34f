"""The subcommands, run in-process."""

import io
import json
import re
import threading
from operator import length_hint

import pytest
from edited_models import EditedModel
from rich.progress import Progress
from tiny_adapters import get_tiny_adapter
from tiny_models import TinyModel, get_tiny_model

from quantlane import Tokenizer, load_model, open_gguf
from quantlane.cli import main, progress_indicator, terminal
from quantlane.devices.registry import get_cpu_device

QUESTION = "What is the capital\nof France? 你好"


@pytest.fixture
def model_path():
    return get_tiny_model("qwen3").to_gguf()


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Return a function that runs a command and returns stdout, or stderr if `expect_error`."""
    thread_pool = get_cpu_device().thread_pool
    monkeypatch.setattr(thread_pool, "thread_count", thread_pool.thread_count)  # undo --threads

    def run(*arguments, stdin=b"", expect_error=False):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        stdout, run.stderr = capsys.readouterr()
        assert bool(exit_info.value.code) == expect_error, run.stderr
        if expect_error:
            assert run.stderr.startswith("error: ") and run.stderr[:-1].isprintable()
        return run.stderr if expect_error else stdout

    return run


def join_line(text_chunks):
    return "".join(text_chunks).removesuffix("\n") + "\n"


def test_run_output_matches_python_api(run_cli, model_path):
    model = load_model(model_path)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": QUESTION}]
    stdout = run_cli("run", model_path, QUESTION, "-n", 12, "--system", "Be brief", "--threads", 1)
    assert stdout == join_line(model.chat(messages, 12))
    assert run_cli.stderr.count("tokens/s") == 2 and "generation: 12 tokens" in run_cli.stderr

    raw_text = "".join(model.generate(QUESTION, 12, temperature=2, top_k=9, seed=5))
    options = "-n", 12, "--raw", "--temp", 2, "--top-k", 9, "--seed", 5
    assert run_cli("run", model_path, QUESTION, *options) == join_line(raw_text)
    stopped_output = run_cli(
        "run", model_path, QUESTION, *options, "--stop", "absent", "--stop", raw_text[5:9]
    )
    assert stopped_output == join_line(raw_text[: raw_text.index(raw_text[5:9])])


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_bom_and_line_endings_are_normalized(run_cli, model_path, bom, newline):
    expected = run_cli("run", model_path, QUESTION, "-n", 12)
    text = bom + (QUESTION + " \n\n").replace("\n", newline)
    assert run_cli("run", model_path, "-n", 12, stdin=text.encode()) == expected
    assert run_cli("run", model_path, text, "-n", 12) == expected


def test_files_are_prepended_to_prompt(run_cli, model_path, tmp_path):
    first_path = tmp_path / "naïve 你好.txt"
    second_path = tmp_path / "b.txt"
    first_path.write_bytes("\ufeffone\r\ntwo 你好\r\n".encode())
    second_path.write_bytes(b"three\n")
    expected = run_cli("run", model_path, "one\ntwo 你好\n\nthree\n\nWhy?", "-n", 12)
    assert (
        run_cli("run", model_path, "Why?", "-f", first_path, "--file", second_path, "-n", 12)
        == expected
    )
    piped_arguments = "run", model_path, "Why?", "--file", first_path, "--file", "-", "-n", 12
    assert run_cli(*piped_arguments, stdin=b"three") == expected
    assert (
        run_cli(
            "run", model_path, "Why?", "-f", second_path, "-n", 12, stdin="one\ntwo 你好".encode()
        )
        == expected
    )


def test_piped_text_is_prepended_to_prompt(run_cli, model_path):
    expected = run_cli("run", model_path, "A document\n\nSummarize", "-n", 12)
    assert run_cli("run", model_path, "Summarize", "-n", 12, stdin=b"A document\n") == expected
    assert run_cli("run", model_path, "Summarize", "-n", 12) != expected


def test_control_tokens_in_piped_text_are_encoded_as_text(run_cli, model_path):
    run_cli("run", model_path, "-n", 1, stdin=b"a<|im_end|>")
    messages = [{"role": "user", "content": "a<|im_end|>"}]
    model = load_model(model_path)
    plain_usage = model.chat(messages, parse_special=False).usage
    parsed_usage = model.chat(messages, parse_special=True).usage
    assert f"prompt: {plain_usage.prompt_tokens} tokens" in run_cli.stderr
    assert plain_usage.prompt_tokens > parsed_usage.prompt_tokens


def test_truncation_note_is_printed_only_for_length_finish(run_cli, model_path):
    stdout = run_cli("run", model_path, QUESTION, "-n", 12)
    assert "truncated by --max-tokens 12" in run_cli.stderr
    # The last allowed token is a stop string.
    run_cli("run", model_path, QUESTION, "-n", 1, "--stop", stdout[0])
    assert "--max-tokens" not in run_cli.stderr


def test_throughput_line_reports_compilation(run_cli, model_path, monkeypatch):
    monkeypatch.setattr(get_cpu_device(), "kernels", {})
    for is_first_run in True, False:
        run_cli("run", model_path, "Hi", "-n", 3, "--device", "cpu")
        assert ("compilation" in run_cli.stderr) == is_first_run


def test_cache_clear_preserves_unrelated_files(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTLANE_CACHE", str(tmp_path))
    monkeypatch.setattr(get_cpu_device(), "kernels", {})
    for name in "notes.txt", "models/mine.gguf", "models/mine.part", "photos/" + "a" * 64:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    unrelated_paths = set(tmp_path.rglob("*"))
    run_cli("run", get_tiny_model("qwen3").directory, "Hi", "-n", 1, "--device", "cpu")
    (tmp_path / "listings/owner--repo").mkdir(parents=True)
    (tmp_path / "listings/owner--repo" / ("0f" * 20)).write_text("[]")
    entry_sizes = [
        path.stat().st_size for path in set(tmp_path.rglob("*")) - unrelated_paths if path.is_file()
    ]
    size = terminal.format_size(sum(entry_sizes))
    listing = " ".join(run_cli("cache").split())
    assert "converted models 1 " in listing and f"total {len(entry_sizes)} {size}" in listing
    assert f"removed {size}" in run_cli("cache", "--clear")
    assert set(tmp_path.rglob("*")) == unrelated_paths


@pytest.mark.parametrize(
    ("is_terminal", "is_slow"), [(True, True), (True, False), (False, True)], ids=str
)
def test_slow_startup_shows_progress_only_on_terminal(
    run_cli, model_path, monkeypatch, is_terminal, is_slow
):
    arguments = "run", model_path, "Hi", "-n", 3, "--device", "cpu"
    expected = run_cli(*arguments)
    update = progress_indicator.ProgressIndicator.update
    render_event = threading.Event()
    refresh = Progress.refresh

    def update_and_wait_for_render(self, completed_count, total_count):
        update(self, completed_count, total_count)
        for _ in range(2 * (is_terminal and is_slow and completed_count == total_count)):
            render_event.clear()
            assert render_event.wait(60)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setattr(get_cpu_device(), "kernels", {})
    monkeypatch.setattr(progress_indicator, "_DISPLAY_DELAY_SECONDS", 0 if is_slow else 600)
    monkeypatch.setattr(progress_indicator.ProgressIndicator, "update", update_and_wait_for_render)
    monkeypatch.setattr(Progress, "refresh", lambda bar: (refresh(bar), render_event.set()))
    assert run_cli(*arguments) == expected
    for pattern in (
        "Loading the weights.*100%",
        r"Processing the prompt.*compiling kernels: \d",
        "\x1b",
    ):
        assert bool(re.search(pattern, run_cli.stderr)) == (is_terminal and is_slow)


@pytest.mark.parametrize("is_visible", [True, False])
def test_visible_progress_bar_closes_on_second_output_chunk(monkeypatch, is_visible):
    render_event = threading.Event()
    text_chunks = iter("abc")
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_visible)
    monkeypatch.setattr(progress_indicator, "_DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(Progress, "refresh", lambda bar: render_event.set())
    with progress_indicator.ProgressIndicator("Processing the prompt") as indicator:
        indicator.update(1, 2)
        assert not is_visible or render_event.wait(60)
        output_chunks = indicator.close_on_first_output(text_chunks)
    assert length_hint(text_chunks) == (1 if is_visible else 2)
    assert "".join(output_chunks) == "abc"


def test_model_without_template_requires_raw_or_template_flag(run_cli, model_path, tmp_path):
    edited_model = EditedModel(model_path)
    (tmp_path / "chat.jinja").write_text(edited_model.metadata.pop("tokenizer.chat_template"))
    no_template_path = edited_model.write(tmp_path / "bare.gguf")
    assert "--raw" in run_cli("run", no_template_path, "Hi", expect_error=True)
    stdout = run_cli("run", no_template_path, "Hi", "-n", 8, "--template", tmp_path / "chat.jinja")
    assert stdout == run_cli("run", model_path, "Hi", "-n", 8)


@pytest.mark.parametrize(
    ("arguments", "stdin", "expected_message"),
    [
        ([], b"", "empty"),
        ([], "Hi".encode("utf-16"), "UTF-8"),
        (["Hi", "--file", "-"], "Hi".encode("utf-16-le"), "UTF-8"),
        (["Hi", "--file", "-"], b" \n", "standard input is empty"),
        (["Hi", "--file", "absent.txt"], b"", "absent.txt: No such file"),
        (["Hi", "--device", "tpu"], b"", "tpu"),
        (["Hi", "--context", 4], b"", "context holds 4"),
        (["Hi", "--context", 6, "--raw"], b"", "context of 6 tokens is full"),
        (["Hi", "--context", 10**13], b"", "does not fit"),
        (["Hi", "--top-p", 2], b"", "--top-p"),
        (["Hi", "--temperature", "nan"], b"", "temperature"),
        (["Hi", "--raw", "--system", "x"], b"", "--raw"),
        (["Hi", "--stop", ""], b"", "stop"),
        (["Hi", "--template", "absent.jinja"], b"", "absent.jinja"),
        (["Hi", "--colour"], b"", "--colour"),
    ],
)
def test_invalid_arguments_print_one_error_line(
    run_cli, model_path, arguments, stdin, expected_message
):
    assert expected_message in run_cli(
        "run", model_path, *arguments, stdin=stdin, expect_error=True
    )


@pytest.mark.parametrize("command", ["run", "inspect", "bench", "convert"])
def test_missing_or_truncated_file_is_reported(run_cli, model_path, tmp_path, command):
    path = tmp_path / "model.gguf"
    assert "no file" in run_cli(command, path, stdin=b"Hi", expect_error=True)
    path.write_bytes(model_path.read_bytes()[:-100])
    assert "incomplete" in run_cli(command, path, stdin=b"Hi", expect_error=True)


def test_convert_writes_requested_format(run_cli, tmp_path, monkeypatch):
    tiny_model = get_tiny_model("qwen3")
    monkeypatch.chdir(tmp_path)
    run_cli("convert", tiny_model.directory)
    [path] = tmp_path.iterdir()
    assert path.name.endswith("-Q8_0.gguf")
    assert path.read_bytes() == tiny_model.to_gguf("Q8_0").read_bytes()
    assert "--force" in run_cli(
        "convert", tiny_model.directory, path, "--format", "f16", expect_error=True
    )
    run_cli("convert", tiny_model.directory, path, "--format", "f16", "--force")
    assert open_gguf(path).tensors["token_embd.weight"].format == "F16"
    report = run_cli("convert", path, "--format", "Q4_0", "--tensor", "blk.1.attn_v=q5_1")
    assert re.search(r"attn_v +1 x Q4_0, 1 x Q5_1\n", report) and "bits per weight" in report


@pytest.mark.parametrize("address", ["me/m:F16", "hf.co/me/all/resolve/main/m.gguf?download=true"])
def test_convert_output_name_omits_tag_and_query(run_cli, address, tmp_path, monkeypatch):
    source = get_tiny_model("llama").to_gguf()
    monkeypatch.setattr("quantlane.cli.convert.locate_original", lambda _: source)
    monkeypatch.chdir(tmp_path)
    run_cli("convert", address)
    assert [path.name for path in tmp_path.iterdir()] == ["m-Q8_0.gguf"]


def test_lora_flag_matches_merged_model(run_cli, tmp_path):
    tiny_model = get_tiny_model("llama")
    adapter = get_tiny_adapter("llama", "all").directory
    run_cli(
        "convert", tiny_model.directory, tmp_path / "m.gguf", "--format", "F32", "--lora", adapter
    )
    output = run_cli("run", tiny_model.to_gguf(), "Hi", "-n", 5, "--lora", adapter)
    assert output == run_cli("run", tmp_path / "m.gguf", "Hi", "-n", 5)
    assert output != run_cli("run", tiny_model.to_gguf(), "Hi", "-n", 5)
    error = run_cli("run", tiny_model.to_gguf(), "Hi", "--lora", tmp_path / "no", expect_error=True)
    assert "there is no adapter" in error


def test_inspect_reports_formats_and_memory(run_cli):
    tiny_model = get_tiny_model("qwen3")
    report = json.loads(run_cli("inspect", tiny_model.to_gguf("Q8_0"), "--json", "--context", 1024))
    assert (report["architecture"], report["context_length"]) == ("qwen3", 16384)
    assert report["runnable"] and report["parameters"] == tiny_model.module.num_parameters()
    bits_by_format = {
        name: summary["bits_per_weight"] for name, summary in report["formats"].items()
    }
    assert bits_by_format == {"Q8_0": 8.5, "F32": 32} and 8.5 < report["bits_per_weight"] < 8.6
    kv_bytes_per_token = 2 * 2 * 2 * 64 * 2
    rope_bytes_per_token = 64 * 4
    assert report["memory"]["total"] == report["bytes"] + 1024 * (
        kv_bytes_per_token + rope_bytes_per_token
    )
    assert report["memory"]["per_token"] == kv_bytes_per_token
    table = run_cli("inspect", tiny_model.to_gguf("Q8_0"), "--cache-format", "q8_0")
    assert "0.5 kB per token" in table and table.split()[-2:] == ["runs", "yes"]


def test_inspect_and_run_report_weight_placement(run_cli, tmp_path):
    path = TinyModel("qwen3moe", tmp_path, num_hidden_layers=6, num_experts=26).to_gguf()
    flags = "--context", 64, "--device", "cpu", "--max-memory"
    report = json.loads(run_cli("inspect", path, "--json", *flags, "cpu=16MB"))
    assert report["placement"]["disk"] == report["bytes"] - report["placement"]["cpu"] > 23e6
    assert "does not fit" in run_cli("inspect", path, *flags, "1MB")
    run_cli("run", path, "Hi", "--raw", "-n", 2, *flags, "16MB")
    assert "weights: 1.5 MB on cpu, 23.2 MB on disk\n" in run_cli.stderr


@pytest.mark.parametrize("family", ["llama3-rope", "qwen35moe"])
def test_inspect_does_not_convert_checkpoint(run_cli, family, tmp_path, monkeypatch):
    tiny_model = get_tiny_model(family)
    expected = json.loads(run_cli("inspect", tiny_model.to_gguf("Q8_0"), "--json"))
    monkeypatch.setenv("QUANTLANE_CACHE", str(tmp_path))
    report = json.loads(run_cli("inspect", tiny_model.directory, "--json"))
    assert report == expected | {"path": str(tiny_model.directory)} and report["runnable"]
    assert not (tmp_path / "models").exists()


def test_metadata_control_characters_are_escaped(run_cli, model_path, tmp_path):
    edited_model = EditedModel(model_path)
    unsafe_text = "[red]a[/b]:smile:\x1b[2J\x9b\u202e\n"
    edited_model.metadata |= {"general.name": unsafe_text, "general.architecture": unsafe_text}
    path = edited_model.write(tmp_path / "odd.gguf")
    table = run_cli("inspect", path)
    assert r"[red]a[/b]:smile:\x1b[2J\x9b\u202e\n" in table and "no: the architecture" in table
    assert table.replace("\n", "").isprintable()
    report = json.loads(run_cli("inspect", path, "--json"))
    assert report["name"] == unsafe_text and not report["runnable"]
    assert "architecture" in run_cli("run", path, "Hi", expect_error=True)


def test_model_output_escape_codes_are_escaped_on_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    terminal.write_model_output("a\x1b]0;b\x07\tc\r\n")
    assert capsys.readouterr().out == "a\\x1b]0;b\\x07\tc\n"


@pytest.mark.parametrize("family", ["mixtral", "qwen35"])
def test_bench_reports_throughput_and_bandwidth(run_cli, family):
    path = get_tiny_model(family).to_gguf()
    options = "-p", 20, "-n", 5, "-r", 2, "--device", "cpu", "-t", 1
    report = json.loads(run_cli("bench", path, *options, "-d", 0, "-d", 30, "--json"))
    results = report["tests"]
    assert [result["test"] for result in results] == ["pp20", "tg5", "pp20 @ d30", "tg5 @ d30"]
    assert report["threads"] == 1 and all(result["tokens_per_second"] > 0 for result in results)
    if family == "mixtral":  # a step reads 3 of 8 experts, the LM head, and 2 KV cache positions
        layer_weight_count = 3 * 3 * 160 * 128 + (8 + 128 + 64 + 64 + 128 + 2) * 128
        step_bytes = 4 * (2 * layer_weight_count + 449 * 128) + 2 * 2 * 256
        achieved_bandwidth = results[1]["share"] * report["memory_bandwidth"]
        assert achieved_bandwidth == pytest.approx(step_bytes * results[1]["tokens_per_second"])
        assert "of bandwidth" in run_cli("bench", path, *options)


def test_bench_measures_each_batch_size(run_cli):
    options = "-p", 20, "-n", 5, "-r", 1, "--device", "cpu", "--cache-format", "q8_0", "--json"
    report = json.loads(
        run_cli("bench", "--batch", 1, 3, get_tiny_model("qwen3").to_gguf(), *options)
    )
    speeds = {result["test"]: result["tokens_per_second"] for result in report["tests"]}
    assert list(speeds) == ["pp20 x 1", "tg5 x 1", "pp20 x 3", "tg5 x 3"]
    assert min(speeds.values()) > 0


def test_constraint_and_penalty_flags_affect_output(run_cli, model_path, tmp_path):
    schema_path = tmp_path / "schema.json"
    grammar_path = tmp_path / "a.gbnf"
    schema_path.write_text('{"const":\r\n[1]}', "utf-8-sig", newline="")
    grammar_path.write_text('root ::= "é" "b"\n', "utf-8-sig", newline="\r\n")
    for flags, expected in [
        (("--json-schema", schema_path), "[1]"),
        (("--json-schema", '{"const": true}'), "true"),
        (("--grammar", grammar_path), "éb"),
        (("--regex", "(ab){9}", "--draft", "ngram", "--repeat-penalty", 1.1), "ab" * 9),
    ]:
        assert run_cli("run", model_path, "Hi", *flags) == expected + "\n"
    [token_id] = Tokenizer.from_gguf(model_path).encode_continuation("x")
    assert run_cli("run", model_path, "Hi", "-n", 3, "--logit-bias", f"{token_id}=99") == "xxx\n"
    assert "15043=" in run_cli("run", model_path, "Hi", "--logit-bias", "x", expect_error=True)
    assert "not valid JSON" in run_cli(
        "run", model_path, "Hi", "--json-schema", "{'a'}", expect_error=True
    )


def test_load_flags_are_passed_to_load_model(run_cli, model_path):
    error = run_cli("run", model_path, "a " * 50, "--cache-tokens", 8, expect_error=True)
    assert "larger cache_tokens" in error
    assert "F16, Q8_0" in run_cli("bench", model_path, "--cache-format", "Q4_K", expect_error=True)


def test_devices_and_version_are_printed(run_cli):
    rows = [row.split()[0].partition(":")[0] for row in run_cli("devices").splitlines()]
    assert set(rows) == {"device", "cpu", "cuda", "vulkan", "webgpu", "opencl"}
    assert run_cli("--version").startswith("quantlane 0.")
