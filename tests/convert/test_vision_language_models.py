"""Vision-language checkpoints convert to their text model, with unchanged logits."""

import json
import shutil

import numpy as np
import pytest
from edited_models import EditedModel
from safetensors.numpy import load_file, save_file
from tiny_models import compute_max_kl, get_tiny_model

from quantlane import load_model
from quantlane.quantizing.convert import convert
from quantlane.text import Tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
qt = pytest.importorskip("quantlane.torch")

VISION_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION_CONFIG |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
VISION_CONFIG |= {
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 128,
    "deepstack_visual_indexes": [0],
}
# Vision-language model_type, the tiny model that supplies the text weights, and text model_type.
MODELS = [
    ("gemma3", "gemma3", "gemma3_text"),
    ("gemma4", "gemma4small", "gemma4_text"),
    ("gemma4_unified", "gemma4", "gemma4_unified_text"),
    ("mistral3", "mistral", "mistral"),
    ("mistral3", "mistral3", "ministral3"),
    ("qwen3_vl", "qwen3", "qwen3_vl_text"),
    ("qwen3_vl_moe", "qwen3moe", "qwen3_vl_moe_text"),
]


def save_vision_checkpoint(model_type, family, text_type, output_directory):
    tiny_model = get_tiny_model(family)
    text_config = tiny_model.module.config.to_dict() | {"model_type": text_type}
    # transformers ignores final_logit_softcapping in a vision-language model.
    text_config["final_logit_softcapping"] = None
    if model_type.startswith("qwen"):
        rope_pair_count = (text_config.get("head_dim") or 32) // 2
        text_config["rope_parameters"] |= {
            "mrope_section": [(rope_pair_count + i) // 3 for i in (2, 1, 0)]
        }
    has_tied_embeddings = text_config["tie_word_embeddings"]
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config,
        vision_config=dict(VISION_CONFIG),
        tie_word_embeddings=has_tied_embeddings,
    )
    multimodal_model = transformers.AutoModelForImageTextToText.from_config(
        config, dtype=torch.float32
    )
    multimodal_model.model.language_model.load_state_dict(tiny_model.module.model.state_dict())
    multimodal_model.lm_head.load_state_dict(tiny_model.module.lm_head.state_dict())
    multimodal_model.save_pretrained(output_directory)
    shutil.copy(tiny_model.directory / "tokenizer.json", output_directory)
    return multimodal_model.eval()


@pytest.mark.parametrize(("model_type", "family", "text_type"), MODELS)
def test_vision_checkpoint_converts_text_model(model_type, family, text_type, tmp_path):
    multimodal_model = save_vision_checkpoint(model_type, family, text_type, tmp_path)
    ids = list(range(20, 110))
    path = convert(tmp_path, tmp_path / "text.gguf", "F32", progress=False)
    with torch.no_grad():
        packed_model = qt.from_pretrained(path, precision="exact")
        expected = multimodal_model(torch.tensor([ids])).logits[0].numpy()
        actual = packed_model(torch.tensor([ids])).logits[0].numpy()
    assert compute_max_kl(expected, actual) < 1e-6
    for token_budget in (90, 1):
        assert (
            compute_max_kl(expected, load_model(path, "cpu", 90, chunk=token_budget).logits(ids))
            < 1e-3
        )
    with pytest.importorskip("peers.llama").Llama(path, context=256) as llama_cpp_model:
        assert compute_max_kl(expected, llama_cpp_model.logits(ids)) < 1e-2


def test_transposed_experts_produce_identical_logits(tmp_path):
    """Qwen3-VL was published with transposed expert tensors."""
    save_vision_checkpoint("qwen3_vl_moe", "qwen3moe", "qwen3_vl_moe_text", tmp_path)
    stored_tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in stored_tensors if ".experts." in name]:
        if stored_tensors[name].shape[1:] in [(192, 128), (128, 96)]:
            stored_tensors[name] = stored_tensors[name].transpose(0, 2, 1).copy()
    assert stored_tensors["model.language_model.layers.0.mlp.experts.down_proj"].shape == (
        8,
        96,
        128,
    )
    save_file(stored_tensors, tmp_path / "model.safetensors")
    model = load_model(convert(tmp_path, tmp_path / "text.gguf", "F32", False), "cpu", 50)
    expected = get_tiny_model("qwen3moe").logits(range(50))
    assert compute_max_kl(expected, model.logits(range(50))) < 1e-3


def test_shared_kv_layers_ignore_unused_weights(tmp_path):
    """Small Gemma 4 models store unused K and V weights in layers that share a KV cache."""
    tiny_model = get_tiny_model("gemma4small")
    save_vision_checkpoint("gemma4", "gemma4small", "gemma4_text", tmp_path)
    stored_tensors = load_file(tmp_path / "model.safetensors")
    edited_model = EditedModel(tiny_model.to_gguf())
    for gguf_name, hf_name in ("k", "k_proj"), ("v", "v_proj"), ("k_norm", "k_norm"):
        name = f"model.language_model.layers.{{}}.self_attn.{hf_name}.weight"
        stored_tensors[name.format(3)] = -stored_tensors[name.format(1)]
        edited_model.tensors[f"blk.3.attn_{gguf_name}.weight"] = stored_tensors[name.format(3)]
    stored_tensors["model.audio_tower.output_proj.weight"] = np.ones(3, np.float32)
    save_file(stored_tensors, tmp_path / "model.safetensors")
    converted_path = convert(tmp_path, tmp_path / "text.gguf", "F32", False)
    converted_logits = load_model(converted_path, "cpu", 50).logits(range(50))
    published_logits = load_model(edited_model.write(tmp_path / "old"), "cpu", 50).logits(range(50))
    assert compute_max_kl(tiny_model.logits(range(50)), published_logits) < 1e-3
    # The vision-language config has no logit soft cap, so apply it here.
    assert compute_max_kl(published_logits, 6 * np.tanh(converted_logits / 6)) < 1e-6


def test_gemma_whitespace_and_image_tokens_are_excluded_from_added_tokens(tmp_path):
    """Gemma lists space sequences as added tokens, and an image token outside its embedding."""
    tiny_model = get_tiny_model("gemma3")
    shutil.copytree(tiny_model.directory, tmp_path, dirs_exist_ok=True)
    tokenizer_json = json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))
    double_space_id = len(tokenizer_json["model"]["vocab"])
    tokenizer_json["model"]["vocab"]["▁▁"] = double_space_id
    tokenizer_json["model"]["merges"].insert(0, ["▁", "▁"])
    tokenizer_json["added_tokens"] += [
        {"id": double_space_id, "content": "▁▁", "special": False, "normalized": False},
        {"id": 448, "content": "<image_soft_token>", "special": True},
    ]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer_json))
    (tmp_path / "tokenizer_config.json").write_text('{"image_token": "<image_soft_token>"}')
    tokenizer = Tokenizer.from_gguf(convert(tmp_path, tmp_path / "new.gguf", "F32", False))
    assert double_space_id in tokenizer.encode("a    b")
    assert tokenizer.decode(tokenizer.encode("a    b")) == "a    b"
