"""LoRA adapters on packed weights match PEFT's logits, also with batching and prefix caching."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import scipy.special
from tiny_adapters import get_tiny_adapter
from tiny_models import FAMILIES, compute_max_kl, compute_mean_kl, get_tiny_model

import quantlane as ql
from quantlane.api.batches import run_to_completion
from quantlane.devices.cpu.device import CpuDevice
from quantlane.quantizing.convert import convert

TOKEN_IDS = np.random.default_rng(0).integers(5, 300, size=70).tolist()
ADAPTER_NAMES = None, "all", "varied"
LORA_A_NAME = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def load_tiny_model(
    family,
    device="cpu",
    adapter_names=ADAPTER_NAMES[1:],
    format="F32",
    precision="exact",
    **options,
):
    adapters = {name: get_tiny_adapter(family, name).directory for name in adapter_names}
    return ql.load_model(
        get_tiny_model(family).to_gguf(format), device, 128, precision, adapters=adapters, **options
    )


def compute_reference_logits(family, adapter_name, ids=TOKEN_IDS):
    reference = get_tiny_adapter(family, adapter_name) if adapter_name else get_tiny_model(family)
    return reference.logits(ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_adapter_logits_match_peft(family):
    model = load_tiny_model(family, adapter_names=["all"])
    logits = model.logits(TOKEN_IDS, adapter="all")
    assert list(model.generate_ids(TOKEN_IDS, 1, adapter="all")) == [logits[-1].argmax()]
    assert compute_mean_kl(compute_reference_logits(family, "all"), logits) < 1e-3
    assert compute_mean_kl(compute_reference_logits(family, None), logits) > 0.05


@pytest.mark.many_kernels
@pytest.mark.parametrize("family", ["llama3-rope"])  # has tied embeddings
def test_adapters_are_batched_together_with_separate_prefix_caches(family, device):
    model = load_tiny_model(family, device, chunk=48)
    assert model.adapters == ADAPTER_NAMES[1:]
    for pass_index in range(2):
        generations = [
            model.generate_ids(TOKEN_IDS, 4, adapter=name, logprobs=0) for name in ADAPTER_NAMES
        ]
        run_to_completion(model._engine, generations)
        for name, generation in zip(ADAPTER_NAMES, generations):
            completion = generation.result()
            all_ids = TOKEN_IDS + completion.token_ids
            logits = compute_reference_logits(family, name, all_ids)[len(TOKEN_IDS) - 1 : -1]
            assert completion.token_ids == logits.argmax(1).tolist()
            assert np.allclose(
                completion.logprobs, scipy.special.log_softmax(logits, 1).max(1), atol=0.02
            )
            assert completion.usage.computed_prompt_tokens == (0 if pass_index else len(TOKEN_IDS))


def test_adapter_applies_to_scoring_drafting_and_quantized_weights():
    family = "llama3-rope"
    logprobs = scipy.special.log_softmax(compute_reference_logits("llama3-rope", "varied"), 1)
    model = load_tiny_model(family, draft="ngram")
    [score] = model.score(TOKEN_IDS[:68], [TOKEN_IDS[68:]], adapter="varied")
    assert score == pytest.approx(logprobs[[67, 68], TOKEN_IDS[68:]].sum(), abs=0.02)
    completion = model.generate_ids(TOKEN_IDS[:4] * 9, 5, adapter="varied").result()
    all_ids = TOKEN_IDS[:4] * 9 + completion.token_ids
    greedy_ids = compute_reference_logits(family, "varied", all_ids)[35:-1].argmax(1)
    assert completion.token_ids == greedy_ids.tolist()

    quantized_model = load_tiny_model(family, format="Q8_0", precision="fast")
    kl_divergences = [
        compute_mean_kl(
            compute_reference_logits(family, n), quantized_model.logits(TOKEN_IDS, adapter=n)
        )
        for n in ADAPTER_NAMES
    ]
    assert max(kl_divergences) < 3 * kl_divergences[0]


def test_step_without_adapter_launches_no_extra_kernels(monkeypatch):
    def record_launches(adapter_names, **options):
        model = load_tiny_model("llama3-rope", adapter_names=adapter_names)
        kernels.clear()
        list(model.generate_ids(TOKEN_IDS, 1, **options))
        return list(kernels)

    kernels = []
    launch = CpuDevice.launch
    monkeypatch.setattr(
        CpuDevice,
        "launch",
        lambda *args, **kwargs: kernels.append(args[1]) or launch(*args, **kwargs),
    )
    base_kernels = record_launches([])
    adapter_kernels = record_launches(["all"], adapter="all")
    assert len(adapter_kernels) == len(base_kernels) + 8  # one LoRA launch per fused matmul
    assert record_launches(["all"]) == base_kernels


@pytest.fixture(scope="module")
def llama_cpp_adapter(tmp_path_factory):
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("set LLAMA_CPP_SOURCE to a checkout of llama.cpp")
    path = tmp_path_factory.mktemp("adapter") / "adapter.gguf"
    source_arguments = (
        get_tiny_adapter("llama", "all").directory,
        "--base",
        get_tiny_model("llama").directory,
    )
    command = [
        sys.executable,
        "-B",
        "convert_lora_to_gguf.py",
        *source_arguments,
        "--outfile",
        path,
    ]
    subprocess.run(command, cwd=os.environ["LLAMA_CPP_SOURCE"], check=True)
    return path


def test_llama_cpp_adapter_matches_peft(llama_cpp_adapter, tmp_path):
    adapters = {"a": llama_cpp_adapter}
    expected = compute_reference_logits("llama", "all")
    model = ql.load_model(get_tiny_model("llama").to_gguf(), "cpu", 128, "exact", adapters=adapters)
    assert compute_max_kl(expected, model.logits(TOKEN_IDS, adapter="a")) < 1e-3
    path = convert(
        get_tiny_model("llama").directory, tmp_path / "m.gguf", "F32", False, adapters["a"]
    )
    merged_model = ql.load_model(path, "cpu", 128, "exact")
    assert compute_max_kl(expected, merged_model.logits(TOKEN_IDS)) < 1e-3
    with pytest.raises(ql.FormatError, match=r"general\.architecture is 'llama', not 'qwen2'"):
        ql.load_model(get_tiny_model("qwen2").to_gguf(), "cpu", adapters=adapters)


@pytest.mark.parametrize(
    "family, adapter_name",
    [("llama3-rope", "varied"), ("qwen35", "all"), ("phi", "all"), ("deepseek_v3", "all")],
)
def test_merged_adapter_matches_peft(family, adapter_name, tmp_path):
    adapter = get_tiny_adapter(family, adapter_name)
    path = convert(
        get_tiny_model(family).directory, tmp_path / "m.gguf", "F32", False, adapter.directory
    )
    merged_model = ql.load_model(path, "cpu", 128, "exact")
    assert compute_max_kl(adapter.logits(TOKEN_IDS), merged_model.logits(TOKEN_IDS)) < 1e-3


@pytest.mark.parametrize(
    "config_overrides, tensors, message",
    [
        ({"use_dora": True}, {}, "use_dora = True is not supported"),
        ({"peft_type": "IA3"}, {}, "peft_type = 'IA3'"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights = 'pissa'"),
        ({"bias": "all"}, {}, "bias = 'all'"),
        ({"lora_alpha": None}, {}, "lora_alpha is None"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern is malformed"),
        ({}, {"model.embed_tokens.lora_embedding_A": np.ones(1)}, "lora_embedding_A' is not supp"),
        ({}, {LORA_A_NAME: None}, "is unpaired"),
        ({}, {LORA_A_NAME: np.ones((6, 64))}, r"\(6, 64\), but the weight is \(128, 128\)"),
        ({}, {LORA_A_NAME: np.full((6, 128), np.nan)}, "contain NaN"),
        (
            {},
            {f"model.layers.7.mlp.up_proj.lora_{x}.weight": np.ones((1, 1)) for x in "AB"},
            "layers.7.mlp.up_proj: the model has no such matrix",
        ),
    ],
)
def test_unsupported_adapter_raises_format_error(config_overrides, tensors, message, tmp_path):
    directory = shutil.copytree(get_tiny_adapter("llama", "all").directory, tmp_path / "adapter")
    config = directory / "adapter_config.json"
    weights = directory / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | config_overrides))
    tensors = safetensors.numpy.load(weights.read_bytes()) | tensors
    safetensors.numpy.save_file({k: v for k, v in tensors.items() if v is not None}, weights)
    with pytest.raises(ql.FormatError, match=f"cannot use the adapter .*{message}"):
        ql.load_model(get_tiny_model("llama").to_gguf(), "cpu", adapters={"a": directory})


def test_invalid_adapter_arguments_raise(tmp_path):
    path = get_tiny_model("llama").to_gguf()
    with pytest.raises(ValueError, match="no adapter 'al': the model has 'all'"):
        load_tiny_model("llama", adapter_names=["all"]).generate("Hi", adapter="al")
    for adapters, message in [
        (["folder"], "adapters must map"),
        ({"a": tmp_path / "absent"}, "there is no adapter"),
        ({"a": tmp_path}, "contains no adapter"),
        ({"a": path}, "general.type is None, not 'adapter'"),
    ]:
        with pytest.raises((TypeError, ql.QuantlaneError), match=message):
            ql.load_model(path, "cpu", adapters=adapters)
