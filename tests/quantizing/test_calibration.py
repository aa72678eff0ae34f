"""The imatrix, convert --calibration and perplexity commands."""

import json
import os
import shutil
import signal
import struct

import numpy as np
import pytest
from scipy.special import log_softmax
from tiny_models import FAMILIES, compute_max_kl, get_tiny_model

import quantlane as ql
from quantlane.cli import main
from quantlane.devices import get_device
from quantlane.errors import FormatError
from quantlane.quantizing.chunking import tokenize_into_chunks
from quantlane.quantizing.convert import convert
from quantlane.quantizing.layerwise import LayerwiseModel
from quantlane.quantizing.moments import SecondMoments


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a CLI command and returns stdout. `.errors` stores stderr."""

    def run_command(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--device", "cpu"])
        out, run_command.errors = capsys.readouterr()
        assert exit_info.value.code == status, run_command.errors
        return out

    return run_command


def read_token_chunks(tiny_model, text_path, context_length):
    return tokenize_into_chunks(
        text_path.read_text("utf-8"), ql.Tokenizer.from_gguf(tiny_model.to_gguf()), context_length
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_layerwise_model_matches_logits_and_observes_every_matmul(family):
    tiny_model = get_tiny_model(family)
    observed_names = []
    ids = np.array(tiny_model.make_prompt(70), np.int32)
    with ql.open_gguf(tiny_model.to_gguf()) as file:
        model = LayerwiseModel(file, get_device("cpu"), len(ids))
        activations = model.embed_tokens(ids)
        for layer in model.iter_layers():
            model.run_layer(layer, activations)
            activations = model.run_layer(
                layer, activations, lambda names, _: observed_names.extend(names)
            )
        assert (
            compute_max_kl(tiny_model.logits(ids.tolist()), model.compute_logits(activations))
            < 1e-3
        )
    shapes = {name: x.shape for name, x in file.tensors.items() if name.startswith("blk.")}
    matrices = {name for name, shape in shapes.items() if min(shape[-2:]) >= 32 and shape[1:]}
    assert len(observed_names) == len(set(observed_names)) and matrices <= set(observed_names)


def test_reuse_routing_ignores_router_override(moe_model):
    name = "blk.0.ffn_gate_inp.weight"
    with ql.open_gguf(moe_model.to_gguf()) as file:
        model = LayerwiseModel(file, get_device("cpu"), 20)
        activations = model.embed_tokens(np.array(moe_model.make_prompt(20), np.int32))
        layers = model.iter_layers()
        activations = model.run_layer(next(layers), activations)
        experts = next(layers)
        router = np.random.default_rng(0).standard_normal(file.tensors[name].shape, np.float32)
        weight_overrides = {name: ql.quantize(router, "F32")}

        def run_experts(*options):
            return np.asarray(model.run_layer(experts, activations, None, *options).hidden)

        baseline_output = run_experts()
        reused_routing_output = run_experts(weight_overrides, True)
        rerouted_output = run_experts(weight_overrides, False)
    assert np.array_equal(reused_routing_output, baseline_output) and not np.allclose(
        rerouted_output, baseline_output
    )


def test_unused_expert_falls_back_to_pooled_moments():
    moments = SecondMoments(2, 2, use_full_matrix=True)
    x = np.float32([[3, 1], [3, 1], [-3, -1]])
    moments.add_inputs([x, x[:0]])
    moments.flush_inputs()
    moments.pool_experts()
    assert np.allclose(moments.sums[1] / moments.sums[1, 1, 1], [[9, 3], [3, 1]])


def test_imatrix_matches_transformers_activations(run_cli, moe_model, text_path, tmp_path):
    run_cli("imatrix", moe_model.to_gguf(), text_path, tmp_path / "m.gguf", "-c", 40, "--chunks", 2)
    layer = moe_model.module.model.layers[1]
    inputs = {"attn_output": [], "ffn_gate_inp": []}
    hooks = [
        module.register_forward_pre_hook(lambda _, args, rows=rows: rows.extend(args[0][0].numpy()))
        for module, rows in zip((layer.self_attn.o_proj, layer.block_sparse_moe), inputs.values())
    ]
    for chunk in read_token_chunks(moe_model, text_path, 40)[:2]:
        moe_model.logits(chunk.tolist())
    for hook in hooks:
        hook.remove()
    attention_output, x = map(np.array, inputs.values())
    with ql.open_gguf(moe_model.to_gguf()) as model, ql.open_gguf(tmp_path / "m.gguf") as file:
        top_experts = np.argsort(-x @ model.read("blk.1.ffn_gate_inp.weight").T)[:, :2]
        is_routed = (top_experts[:, :, None] == np.arange(4)).any(axis=1).T
        for name, rows, routing_mask in (
            ("attn_output", attention_output, [[1] * 80]),
            ("ffn_up_exps", x, is_routed),
        ):
            sums = file.read(f"blk.1.{name}.weight.in_sum2")
            counts = file.read(f"blk.1.{name}.weight.counts")
            np.testing.assert_allclose(sums, routing_mask @ rows**2, rtol=0.02)
            assert counts.ravel().tolist() == np.sum(routing_mask, axis=1).tolist()
        assert file.metadata["imatrix.chunk_count"] == 2
        assert file.metadata["imatrix.chunk_size"] == 40


def test_gguf_and_legacy_imatrix_match_and_handle_unused_experts(run_cli, moe_model, tmp_path):
    text_path = tmp_path / "repetitive.txt"
    text_path.write_text("a " * 9)
    run_cli("imatrix", moe_model.to_gguf(), text_path, tmp_path / "new", "-c", 4, "--chunks", 1)
    with ql.open_gguf(tmp_path / "new") as file:
        sums = {name[:-8]: file.read(name) for name in file.tensors if name.endswith("in_sum2")}
    sums["blk.0.ffn_up_exps.weight"][1] = 0
    entries = [
        struct.pack(f"<I{len(name)}sII", len(name), name.encode(), 1, x.size) + x.tobytes()
        for name, x in sums.items()
    ]
    (tmp_path / "old").write_bytes(b"".join([struct.pack("<I", len(sums)), *entries, bytes(8)]))
    for layout in "new", "old":
        options = "--format", "Q3_K_S", "--imatrix", tmp_path / layout
        run_cli("convert", moe_model.to_gguf(), tmp_path / f"{layout}.gguf", *options)
    assert "received no tokens" in run_cli.errors
    unweighted_path = convert(moe_model.to_gguf(), tmp_path / "plain.gguf", "Q3_K_S", False)
    with (
        ql.open_gguf(tmp_path / "new.gguf") as gguf_result,
        ql.open_gguf(tmp_path / "old.gguf") as legacy_result,
    ):
        with ql.open_gguf(unweighted_path) as unweighted_file:
            name = "blk.1.ffn_down_exps.weight"
            assert (
                gguf_result.raw(name).tobytes()
                == legacy_result.raw(name).tobytes()
                != unweighted_file.raw(name).tobytes()
            )
            name = "blk.0.ffn_up_exps.weight"
            assert np.array_equal(legacy_result.read(name)[1], unweighted_file.read(name)[1])


def test_invalid_imatrix_is_rejected(run_cli, moe_model, text_path, tmp_path):
    other_model_path = get_tiny_model("granitemoe").to_gguf()
    run_cli("imatrix", other_model_path, text_path, tmp_path / "other", "--chunks", 1)
    (tmp_path / "empty").touch()
    cases = {
        tmp_path / "other": "another model",
        moe_model.to_gguf("F16"): "not an importance matrix",
    }
    for path, message in (
        cases | {text_path: "incomplete", tmp_path / "empty": "incomplete"}
    ).items():
        with pytest.raises(FormatError, match=message):
            convert(moe_model.to_gguf(), tmp_path / "out.gguf", "Q4_K_M", False, imatrix=path)


def test_perplexity_matches_transformers(run_cli, moe_model, text_path, tmp_path):
    chunks = read_token_chunks(moe_model, text_path, 64)[:30]
    quantized_path = moe_model.to_gguf("Q4_0")
    expected_logprobs = np.concatenate(
        [log_softmax(moe_model.logits(x.tolist())[32:-1], axis=1) for x in chunks]
    )
    expected = np.exp(
        -expected_logprobs[np.arange(len(expected_logprobs)), chunks[:, 33:].ravel()].mean()
    )
    options = "-c", 64, "--chunks", 30, "--precision", "exact"
    baseline_metrics = json.loads(
        run_cli("perplexity", moe_model.to_gguf(), text_path, *options, "--json")
    )
    assert (
        baseline_metrics["perplexity"] == pytest.approx(expected, rel=0.005)
        and baseline_metrics["kl"] is None
    )

    crlf_path = tmp_path / "windows.txt"
    crlf_path.write_text(text_path.read_text("utf-8") + "\n", "utf-8-sig", newline="\r\n")
    comparison_args = (
        "perplexity",
        quantized_path,
        crlf_path,
        "--reference",
        moe_model.to_gguf(),
        *options,
    )
    metrics = json.loads(run_cli(*comparison_args, "--json"))
    model = ql.load_model(quantized_path, "cpu", 64, "exact")
    actual_logprobs = np.concatenate([log_softmax(model.logits(x)[32:-1], axis=1) for x in chunks])
    kl = (np.exp(expected_logprobs) * (expected_logprobs - actual_logprobs)).sum(axis=1)
    assert metrics["kl"] == pytest.approx(kl.mean(), rel=0.01)
    assert metrics["kl_error"] == pytest.approx(kl.std(ddof=1) / len(kl) ** 0.5, rel=0.02)
    assert metrics["kl_99"] == pytest.approx(np.quantile(kl, 0.99), rel=0.02)
    assert metrics["same_top"] == pytest.approx(
        (expected_logprobs.argmax(1) == actual_logprobs.argmax(1)).mean(), abs=0.02
    )
    assert "mean KL" in run_cli(*comparison_args)


def test_calibration_has_lower_kl_than_imatrix_without_larger_file(
    run_cli, moe_model, text_path, tmp_path
):
    run_cli("imatrix", moe_model.to_gguf(), text_path, tmp_path / "imatrix")
    metrics = {}
    for flag, value in ("--imatrix", tmp_path / "imatrix"), ("--calibration", text_path):
        path = tmp_path / f"{flag[2:]}.gguf"
        run_cli("convert", moe_model.directory, path, "--format", "Q4_K_M", flag, value)
        json_output = run_cli(
            "perplexity", path, text_path, "--reference", moe_model.to_gguf(), "--json"
        )
        metrics[flag] = json.loads(json_output)["kl"], path.stat().st_size
    assert metrics["--calibration"][0] < 0.75 * metrics["--imatrix"][0]
    assert metrics["--calibration"][1] <= metrics["--imatrix"][1]
    assert not list(tmp_path.glob(".*"))


def test_bits_option_limits_file_size(run_cli, text_path, tmp_path):
    source_path = get_tiny_model("qwen35").to_gguf()
    arguments = "convert", source_path, tmp_path / "a.gguf", "--calibration", text_path
    run_cli(*arguments, "--bits", 3, status=1)
    assert "needs at least 4." in run_cli.errors
    run_cli(*arguments, "--bits", 6, "--tensor", "ffn_down=Q4_0")
    with ql.open_gguf(tmp_path / "a.gguf") as file:
        tensors = file.tensors.values()
        weight_count = sum(np.prod(tensor.shape) for tensor in tensors)
        assert 5.9 < 8 * sum(tensor.nbytes for tensor in tensors) / weight_count <= 6
        assert file.tensors["blk.0.ffn_down.weight"].format == "Q4_0"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bits", 4], "with calibration"),
        (["--bits", 4, "--calibration", "short.txt", "--format", "F16"], "block-quantized format"),
        (["--calibration", "short.txt", "--imatrix", "short.txt"], "mutually exclusive"),
        (["--calibration", "short.txt"], "needs at least 512"),
        (["--tensor", "ffn_up"], "PATTERN=FORMAT"),
        (["--format", "Q4_K_XL"], "choose from"),
    ],
)
def test_invalid_options_fail_without_output(
    arguments, message, run_cli, moe_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("A few words.")
    run_cli("convert", moe_model.to_gguf(), *arguments, status=1)
    assert message in run_cli.errors and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("command", ["convert", "imatrix"])
def test_output_path_expands_tilde_and_overwrite_requires_force(
    command, run_cli, text_path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    model_directory = shutil.copytree(get_tiny_model("llama").directory, tmp_path / "model")
    shutil.copy(text_path, "text.txt")
    arguments = [command, "~/model", *(["~/text.txt"] if command == "imatrix" else [])]
    run_cli(*arguments, "~/new/out.gguf")
    run_cli(*arguments, "~/new/out.gguf", status=1)
    assert "exists: use --force" in run_cli.errors
    run_cli(*arguments, "~/new/out.gguf", "--force")
    assert sorted(os.listdir()) == ["model", "new", "text.txt"]
    assert os.listdir("new") == ["out.gguf"]
    options = ["--calibration", "~/text.txt"] if command == "convert" else []
    for input_path in "text.txt", model_directory / "model.safetensors":
        run_cli(*arguments, input_path, *options, "--force", status=1)
        assert "another input" in run_cli.errors


@pytest.mark.parametrize("command", ["convert", "imatrix"])
def test_sigterm_removes_temporary_files(command, run_cli, text_path, tmp_path, monkeypatch):
    monkeypatch.setattr(
        LayerwiseModel, "iter_layers", lambda _: signal.raise_signal(signal.SIGTERM)
    )
    arguments = [command, get_tiny_model("llama").directory]
    arguments += ["--calibration", text_path] if command == "convert" else [text_path]
    run_cli(*arguments, tmp_path / "out.gguf", status=128 + signal.SIGTERM)
    assert not list(tmp_path.iterdir())


def test_quality_commands_use_original_safetensors_weights(run_cli, text_path, tmp_path):
    tiny_model = get_tiny_model("llama")

    def measure_kl(model, reference, *options):
        arguments = model, text_path, "--reference", reference, "-c", 64, "--chunks", 2, "--json"
        return json.loads(run_cli("perplexity", *arguments, *options))["kl"]

    quantized_path = tiny_model.to_gguf("Q8_0")
    expected_kl = measure_kl(quantized_path, tiny_model.to_gguf("F32"))
    assert measure_kl(quantized_path, tiny_model.directory) == expected_kl > 0
    assert measure_kl(tiny_model.directory, tiny_model.to_gguf("F32")) == 0
    assert measure_kl(tiny_model.directory, tiny_model.directory, "--cache-format", "Q4_0") > 0
    for name, model in ("actual", tiny_model.directory), ("expected", tiny_model.to_gguf("F32")):
        run_cli("imatrix", model, text_path, tmp_path / name, "--chunks", 1)
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()
