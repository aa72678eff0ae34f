"""`from_pretrained`, compared with the same models loaded by transformers."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from edited_models import EditedModel
from tiny_models import FAMILIES, TEXT, TinyModel, compute_mean_kl, get_tiny_model
from torch._dynamo.utils import counters

import quantlane as ql
import quantlane.torch as qt

transformers = pytest.importorskip("transformers")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def compute_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids], device=model.device)).logits[0].float().cpu().numpy()


def assert_close(expected, actual):
    """Compare float32 results from equal weights, which differ only in summation order."""
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.std(expected))


@pytest.fixture(autouse=True)
def _disable_tf32_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_transformers(torch_device, family):
    tiny_model = get_tiny_model(family)
    model = qt.from_pretrained(tiny_model.to_gguf(), torch_device, precision="exact")
    ids = tiny_model.make_prompt()
    assert isinstance(model, transformers.PreTrainedModel)
    assert_close(tiny_model.logits(ids), compute_logits(model, ids))
    float_matrix_names = [name for name, value in model.named_parameters() if value.ndim > 1]
    assert all(
        name.endswith(("gate.weight", "router.weight", "conv1d.weight", "conv.weight", "exps.bias"))
        for name in float_matrix_names
    )
    is_tied = model.lm_head.packed is model.get_input_embeddings().packed
    assert is_tied == tiny_model.module.config.tie_word_embeddings
    model.tie_weights()


def test_unaligned_column_permutation_matches_transformers(torch_device, tmp_path):
    tiny_model = TinyModel("qwen35", tmp_path, linear_key_head_dim=16, linear_value_head_dim=16)
    edited_model = EditedModel(tiny_model.to_gguf())
    for layer_index in 0, 2:
        name = f"blk.{layer_index}.ssm_out.weight"
        original_weight = edited_model.tensors[name]
        dequantized_weight = edited_model.store_as(name, "Q8_0")
        weight = tiny_model.module.model.layers[layer_index].linear_attn.out_proj.weight
        permutation = [original_weight.T.tolist().index(column) for column in weight.T.tolist()]
        weight.data = torch.tensor(dequantized_weight[:, permutation])
    model = qt.from_pretrained(
        edited_model.write(tmp_path / "cut.gguf"), torch_device, precision="exact"
    )
    projection = model.model.layers[2].linear_attn.out_proj
    assert projection.columns is not None
    torch.testing.assert_close(projection.dequantize().cpu(), weight.data)
    assert_close(
        tiny_model.logits(tiny_model.make_prompt()), compute_logits(model, tiny_model.make_prompt())
    )


@pytest.mark.parametrize("family", ["llama", "qwen35moe"])
def test_merged_tensors_match_transformers(family, tmp_path):
    tiny_model = get_tiny_model(family)
    edited_model = EditedModel(tiny_model.to_gguf()).merge("attn_qkv_gate", "attn_qkv", "attn_gate")
    edited_model.merge("attn_qkv", "attn_q", "attn_k", "attn_v")
    edited_model.merge("ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    for suffix in "", "_exps", "_shexp":
        edited_model.merge(f"ffn_gate_up{suffix}", f"ffn_gate{suffix}", f"ffn_up{suffix}")
    model = qt.from_pretrained(edited_model.write(tmp_path / "merged.gguf"), precision="exact")
    assert_close(
        tiny_model.logits(tiny_model.make_prompt()), compute_logits(model, tiny_model.make_prompt())
    )


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_scale_tensors_are_applied(family, tmp_path):
    tiny_model = get_tiny_model(family)
    edited_model = EditedModel(tiny_model.to_gguf())
    for name, values in list(edited_model.tensors.items()):
        if values.ndim > 1:
            scale = 2 ** np.arange(1, 1 + (len(values) if values.ndim == 3 else 1), dtype="f4")
            edited_model.tensors[name] = values / scale.reshape(-1, *[1] * (values.ndim - 1))
            edited_model.tensors[name.replace(".weight", ".scale")] = scale
    model = qt.from_pretrained(edited_model.write(tmp_path / "scaled.gguf"), precision="exact")
    assert_close(
        tiny_model.logits(tiny_model.make_prompt()), compute_logits(model, tiny_model.make_prompt())
    )


def test_auto_device_prefers_cuda():
    model = qt.from_pretrained(get_tiny_model("llama").to_gguf(), device="auto")
    on_cuda = torch.cuda.is_available() and "cuda:0" in ql.list_devices()
    assert model.device.type == ("cuda" if on_cuda else "cpu")


def test_unsupported_files_and_arguments_raise(tmp_path):
    path = get_tiny_model("llama").to_gguf()
    partial_rope_path = (
        EditedModel(path).set({"rope.dimension_count": 16}).write(tmp_path / "partial.gguf")
    )
    with pytest.raises(ql.FormatError, match=r"partial\.gguf.*rope\.dimension_count"):
        qt.from_pretrained(partial_rope_path)
    scaled_path = EditedModel(path).set({"attention.scale": 0.5}).write(tmp_path / "scaled.gguf")
    with pytest.raises(ql.FormatError, match=r"attention\.scale = 0\.5"):
        qt.from_pretrained(scaled_path)
    with pytest.raises(ValueError, match="CPU or on CUDA"):
        qt.from_pretrained(path, "meta")
    with pytest.raises(TypeError, match="dtype"):
        qt.from_pretrained(path, dtype=torch.float64)


@pytest.mark.parametrize("family", ["llama", "llama3-rope", "llama-linear-rope", "qwen3"])
def test_loaded_tokenizer_matches_original(family):
    tiny_model = get_tiny_model(family)
    tokenizer = qt.load_tokenizer(tiny_model.to_gguf())
    for text in TEXT, "<|im_start|>user\nthe  fox<|im_end|>\n":
        assert tokenizer(text).input_ids == tiny_model.tokenizer.encode(text).ids
    assert tokenizer.decode(tokenizer(TEXT).input_ids, skip_special_tokens=True) == TEXT


@pytest.mark.parametrize("family", ["llama", "qwen35moe"])
def test_pipeline_matches_transformers_generation(torch_device, family):
    tiny_model = get_tiny_model(family)
    model = qt.from_pretrained(tiny_model.to_gguf(), precision="exact")
    tokenizer = qt.load_tokenizer(tiny_model.to_gguf())
    messages = [{"role": "user", "content": "Hi"}]
    options = {"max_new_tokens": 8, "do_sample": False}
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = tiny_model.module.generate(**prompt, **options)[0, prompt.input_ids.shape[1] :]
    chat = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=torch_device)
    response = chat(messages, clean_up_tokenization_spaces=False, **options)[0]["generated_text"][
        -1
    ]
    assert model.lm_head.weight.device.type == torch_device
    assert (
        response["content"].strip() == tokenizer.decode(expected, skip_special_tokens=True).strip()
    )


def test_bfloat16_model_matches_reference_and_deep_copy(torch_device):
    tiny_model = get_tiny_model("llama3-rope")
    model = qt.from_pretrained(tiny_model.to_gguf("Q8_0"), torch_device, dtype=torch.bfloat16)
    ids = tiny_model.make_prompt()
    assert model.dtype == torch.bfloat16
    # A wrong row permutation gives a KL divergence above 1.
    assert compute_mean_kl(tiny_model.logits(ids), compute_logits(model, ids)) < 0.02
    np.testing.assert_array_equal(
        compute_logits(copy.deepcopy(model), ids), compute_logits(model, ids)
    )


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@pytest.mark.parametrize(
    "backend", ["eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_static_cache_generation_compiles_one_graph(torch_device, family, backend):
    tiny_model = get_tiny_model(family)
    model = qt.from_pretrained(tiny_model.to_gguf(), torch_device, precision="exact")
    prompt = torch.tensor([tiny_model.make_prompt()], device=torch_device)
    generate = partial(model.generate, prompt, min_new_tokens=6, max_new_tokens=6, do_sample=False)
    mode = "reduce-overhead" if backend == "inductor" else None
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=mode)
    config._compile_all_devices = True
    torch.compiler.reset()
    counters.clear()
    for _ in range(2):
        compiled = generate(cache_implementation="static", compile_config=config)
        assert torch.equal(compiled, generate())
    assert counters["stats"]["unique_graphs"] == 1
    assert torch_device == "cpu" or not counters["inductor"]["cudagraph_skips"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_model_compiles_without_graph_breaks(torch_device, family):
    tiny_model = get_tiny_model(family)
    model = qt.from_pretrained(tiny_model.to_gguf(), torch_device, precision="exact")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(
        tiny_model.logits(tiny_model.make_prompt()),
        compute_logits(compiled, tiny_model.make_prompt()),
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("repository", [SMOLLM2, GRANITE])
def test_hub_models_match_load_model(torch_device, repository):
    runner = ql.load_model(repository, torch_device, context=256, precision="exact")
    ids = qt.load_tokenizer(repository)(TEXT).input_ids
    assert ids == runner.tokenizer.encode(TEXT)
    actual = compute_logits(qt.from_pretrained(repository, torch_device, precision="exact"), ids)
    assert compute_mean_kl(runner.logits(ids), actual) < 1e-3  # the engine's KV cache is float16
