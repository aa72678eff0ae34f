"""Embedding models and rerankers match transformers and llama.cpp."""

import warnings

import numpy as np
import pytest
from edited_models import EditedModel
from scipy.special import expit
from tiny_encoders import EMBEDDERS, RERANKERS, get_tiny_encoder
from tiny_models import TEXT

from quantlane import load_model
from quantlane.errors import FormatError

pytestmark = pytest.mark.filterwarnings("ignore:.*llama.cpp", "ignore:.*llama_log_callback")

# Short texts, mixed with texts that are longer than a KV page and a sliding window.
TEXTS = ["", "the", TEXT.strip(), "What is the capital of France?", TEXT[:150] + TEXT[:99], "a dog"]
QUERY = "the lazy dog"
RERANK_PROMPT = (  # from the model card of Qwen3-Reranker
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer"
    " the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def compute_relative_error(expected, actual):
    assert actual.shape == expected.shape and actual.dtype == np.float32
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def compute_expected_scores(name, documents):
    tiny_encoder = get_tiny_encoder(name)
    if name == "qwen3-reranker":
        yes_id, no_id = tiny_encoder.tokenizer.convert_tokens_to_ids(["yes", "no"])
        logits = np.array(
            [tiny_encoder.logits(RERANK_PROMPT.format(QUERY, text))[-1] for text in documents]
        )
        return expit(logits[:, yes_id] - logits[:, no_id])
    logits = np.array([tiny_encoder.logits(QUERY, text) for text in documents]).squeeze()
    return expit(logits) if name == "qwen3-classifier" else logits


def mark_exhaustive_except(names, *default_names):
    return [
        pytest.param(name, marks=() if name in default_names else pytest.mark.exhaustive)
        for name in names
    ]


@pytest.mark.parametrize("name", mark_exhaustive_except(EMBEDDERS, "bert", "gemma-embedding"))
def test_batched_and_single_embeddings_match_reference(name, device):
    tiny_encoder = get_tiny_encoder(name)
    model = load_model(tiny_encoder.to_gguf(), device)
    expected = tiny_encoder.embed(TEXTS, normalize=False)
    assert compute_relative_error(expected, model.embed(TEXTS, normalize=False)) < 5e-3
    assert (
        compute_relative_error(
            tiny_encoder.embed(TEXTS), np.array([model.embed(text) for text in TEXTS])
        )
        < 5e-3
    )


@pytest.mark.parametrize("name", mark_exhaustive_except(RERANKERS, "bert-reranker"))
def test_rerank_scores_match_transformers(name, device):
    actual = load_model(get_tiny_encoder(name).to_gguf(), device, 1024).rerank(QUERY, TEXTS)
    np.testing.assert_allclose(actual, compute_expected_scores(name, TEXTS), atol=5e-3)
    assert actual.dtype == np.float32 and np.ptp(actual, axis=0).min() > 0.05


@pytest.mark.parametrize("name", ["bert", "nomic-bert", "qwen3", "gemma-embedding"])
def test_short_and_long_sequence_kernels_match_reference(name):
    """On the CPU, texts of up to 256 tokens have a separate attention kernel."""
    tiny_encoder = get_tiny_encoder(name)
    ids = np.random.default_rng(0).integers(5, 300, 300)
    model = load_model(tiny_encoder.to_gguf(), "cpu")
    for lengths in [1, 2, 7, 8, 9, 15, 16, 17, 33, 65, 256], [3, 257, 300]:
        expected = np.array([tiny_encoder.embed_ids(ids[:length]) for length in lengths])
        assert (
            compute_relative_error(expected, model.embed([ids[:n] for n in lengths], False)) < 5e-3
        )


def test_cls_token_with_outlier_uses_exact_precision(tmp_path, device):
    """Give position 0 an outlier, as [CLS] has in trained models, and zero its weight column."""
    model = EditedModel(get_tiny_encoder("bert").to_gguf())
    model.tensors["position_embd.weight"][0, 0] = 50
    model.tensors["token_embd_norm.bias"][:] = 0
    for name in [name for name in model.tensors if name.startswith("blk.")]:
        if name.endswith(("_q.weight", "_k.weight", "_v.weight", "_up.weight")):
            model.tensors[name][:, 0] = 0
            model.tensors[name] *= 30
            model.store_as(name, "Q8_0")
    path = model.write(tmp_path / "model.gguf")
    fast_embeddings = load_model(path, device, precision="fast").embed([[2], [3]])
    exact_embeddings = load_model(path, device, precision="exact").embed([[2], [3]])
    assert compute_relative_error(exact_embeddings, fast_embeddings) < 1e-4


@pytest.mark.parametrize("name", EMBEDDERS + RERANKERS)
def test_torch_model_matches_reference(name):
    qt = pytest.importorskip("quantlane.torch")
    tiny_encoder = get_tiny_encoder(name)
    torch_model = qt.from_pretrained(tiny_encoder.to_gguf())
    tokenizer = qt.load_tokenizer(tiny_encoder.to_gguf())
    assert isinstance(torch_model.get_input_embeddings(), qt.Embedding)
    if name in EMBEDDERS:
        inputs = tokenizer(TEXTS[2], return_tensors="pt")
        hidden_states = torch_model(**inputs).last_hidden_state[0]
        pooled_outputs = {
            "mean": hidden_states.mean(0),
            "cls": hidden_states[0],
            "lasttoken": hidden_states[-1],
        }[tiny_encoder.head]
        assert (
            compute_relative_error(
                tiny_encoder.embed(TEXTS[2], False),
                torch_model.dense(pooled_outputs).detach().numpy(),
            )
            < 1e-4
        )
        return
    texts = [[QUERY] * len(TEXTS), TEXTS]
    if name == "qwen3-reranker":
        texts = [[RERANK_PROMPT.format(QUERY, text) for text in TEXTS]]
    logits = torch_model(**tokenizer(*texts, padding=True, return_tensors="pt")).logits.detach()
    actual = logits.softmax(1)[:, 0] if name.startswith("qwen") else logits.squeeze()
    np.testing.assert_allclose(actual, compute_expected_scores(name, TEXTS), atol=1e-4)


@pytest.mark.parametrize("name", sorted(set(EMBEDDERS) - {"bert-dense"}))
def test_converted_embedding_model_runs_in_llama_cpp(name):
    llama_cpp = pytest.importorskip("peers.llama_pooling")
    tiny_encoder = get_tiny_encoder(name)
    with llama_cpp.LlamaPooling(tiny_encoder.to_gguf()) as llama_cpp_model:
        assert (
            compute_relative_error(tiny_encoder.embed(TEXTS), llama_cpp_model.embed(TEXTS)) < 1e-2
        )


@pytest.mark.parametrize("name", ["xlm-roberta-reranker", "qwen3-reranker", "qwen3-classifier"])
def test_converted_reranker_runs_in_llama_cpp(name):
    llama_cpp = pytest.importorskip("peers.llama_pooling")
    tiny_encoder = get_tiny_encoder(name)
    texts = [
        [RERANK_PROMPT.format(QUERY, t)] if name == "qwen3-reranker" else [QUERY, t] for t in TEXTS
    ]
    with llama_cpp.LlamaPooling(tiny_encoder.to_gguf(), batch=1024) as llama_cpp_model:
        actual = llama_cpp_model.compute_pooled_outputs(
            [tiny_encoder.tokenizer(*pair).input_ids for pair in texts[1:]]
        )[:, 0]
    np.testing.assert_allclose(actual, compute_expected_scores(name, TEXTS[1:]), atol=1e-2)


def test_activations_beyond_f16_range_match_reference(tmp_path, device):
    """Gemma's norm weights scale the residual stream and MLP activations beyond the f16 range."""
    model = EditedModel(get_tiny_encoder("gemma-embedding").to_gguf())
    for name in model.tensors:
        if name.endswith(("token_embd.weight", "post_attention_norm.weight", "ffw_norm.weight")):
            model.tensors[name] *= 2.0**16
        if name.endswith("ffn_up.weight"):
            model.tensors[name] *= 2.0**18
    actual = load_model(model.write(tmp_path / "large.gguf"), device).embed(TEXTS)
    assert compute_relative_error(get_tiny_encoder("gemma-embedding").embed(TEXTS), actual) < 5e-3


def create_published_model(name, keys, tokenizer_keys, architecture=None):
    """Return the tiny model with exactly these metadata keys. None keeps a key's current value."""
    model = EditedModel(get_tiny_encoder(name).to_gguf())
    old_prefix = model.architecture
    new_prefix = architecture or model.architecture
    metadata = model.metadata
    model.metadata = {"general.architecture": new_prefix}
    for key, value in keys.items():
        model.metadata[f"{new_prefix}.{key}"] = (
            metadata[f"{old_prefix}.{key}"] if value is None else value
        )
    for key, value in tokenizer_keys.items():
        key = f"tokenizer.ggml.{key}"
        model.metadata[key] = metadata[key] if value is None else value
    return model


def keep_keys(names):
    return dict.fromkeys(names.split())


SIZE_KEYS = keep_keys(
    "block_count context_length embedding_length feed_forward_length attention.head_count"
)
BERT_KEYS = SIZE_KEYS | keep_keys("attention.layer_norm_epsilon attention.causal pooling_type")
GEMMA_KEYS = SIZE_KEYS | keep_keys(
    """attention.head_count_kv attention.key_length attention.value_length pooling_type
    attention.layer_norm_rms_epsilon attention.sliding_window rope.freq_base"""
)
TOKENIZER_KEYS = keep_keys("model tokens token_type token_type_count unknown_token_id")
GEMMA_TOKENIZER_KEYS = keep_keys(
    "model tokens scores token_type add_bos_token add_eos_token eos_token_id"
)
PUBLISHED_METADATA = {
    "llama.cpp-bge": (
        "bert",
        BERT_KEYS | {"classifier.output_labels": ["LABEL_0"]},
        TOKENIZER_KEYS | {"pre": "bert-bge", "cls_token_id": 2, "seperator_token_id": 3},
    ),
    "ollama-bert": (
        "bert",
        BERT_KEYS | {"normalize_embeddings": True},
        TOKENIZER_KEYS | {"cls_token_id": 2, "separator_token_id": 3, "add_bos_token": False},
    ),
    "nomic-embed-text": (
        "nomic-bert",
        BERT_KEYS | keep_keys("rope.freq_base"),
        TOKENIZER_KEYS | keep_keys("bos_token_id eos_token_id"),
    ),
    "embeddinggemma": (
        "gemma-embedding",
        GEMMA_KEYS
        | keep_keys(
            "rope.freq_base_swa dense_2_feat_in dense_2_feat_out dense_3_feat_in dense_3_feat_out"
        ),
        GEMMA_TOKENIZER_KEYS,
    ),
    "ollama-embeddinggemma": ("gemma-embedding", GEMMA_KEYS, GEMMA_TOKENIZER_KEYS, "gemma3"),
}


@pytest.mark.parametrize("source", PUBLISHED_METADATA)
def test_published_metadata_loads_without_warnings(source, tmp_path):
    model = create_published_model(*PUBLISHED_METADATA[source])
    name = PUBLISHED_METADATA[source][0]
    if model.metadata["general.architecture"] == "gemma3":
        for index in range(2):
            weight = model.tensors.pop(f"dense_{index + 2}.weight")
            model.tensors[f"dense.{index}.weight"] = weight
    with warnings.catch_warnings(action="error", category=UserWarning):
        actual = load_model(model.write(tmp_path / "model.gguf"), "cpu").embed(TEXTS)
    assert compute_relative_error(get_tiny_encoder(name).embed(TEXTS), actual) < 5e-3


def test_llama_cpp_reranker_loads_only_with_pooler(tmp_path):
    """llama.cpp's converter omits `pooling_type`, and for BERT also drops the pooler tensors."""
    model = EditedModel(get_tiny_encoder("xlm-roberta-reranker").to_gguf())
    model.set({"pooling_type": None})
    model.metadata["tokenizer.ggml.add_sep_token"] = None
    actual = load_model(model.write(tmp_path / "model.gguf"), "cpu").rerank(QUERY, TEXTS)
    np.testing.assert_allclose(
        actual, compute_expected_scores("xlm-roberta-reranker", TEXTS), atol=5e-3
    )
    del model.tensors["cls.weight"], model.tensors["cls.bias"]
    with pytest.raises(FormatError, match=r"has no pooler tensor.*original"):
        load_model(model.write(tmp_path / "no_pooler.gguf"), "cpu")
