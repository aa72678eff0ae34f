"""Small embedding models and rerankers with random weights, as sentence-transformers saves them.

model = get_tiny_encoder("bert")
assert np.allclose(load_model(model.to_gguf()).embed(texts), model.embed(texts), atol=1e-3)
"""

import atexit
import functools
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from sentencepiece import SentencePieceNormalizer
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tiny_models import TEXT, VOCABULARY_SIZE, make_random_weights, train_tokenizer
from tokenizers import models, normalizers, pre_tokenizers, processors

from quantlane.quantizing.convert import convert


def train_wordpiece_tokenizer(lowercase=True):
    """Build a tokenizer like BERT's, but with different special token ids."""
    tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(TEXT))
    pieces = {w[:size] for w, _ in words for size in (1, 3, 6)}
    pieces |= {
        "##" + w[start : start + size]
        for w, _ in words
        for start in range(len(w))
        for size in (1, 2)
    }
    vocabulary = {token: token_id for token_id, token in enumerate(special_tokens + sorted(pieces))}
    tokenizer.model = models.WordPiece(vocabulary, unk_token="[UNK]")
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def train_unigram_tokenizer():
    """Build a tokenizer like XLM-RoBERTa's, with SentencePiece's NFKC normalization table."""
    model_proto = SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_model_proto()
    table = ModelProto.FromString(model_proto).normalizer_spec.precompiled_charsmap
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>"]
    words = ["▁" + word for word in TEXT.split()]
    pieces = {w[start : start + size] for w in words for start in range(len(w)) for size in (1, 3)}
    # Sums of these scores have no ties, and are exact in f32.
    scored_pieces = [
        (piece, -5 - (i * i * 7919 % 65521) / 16384) for i, piece in enumerate(sorted(pieces))
    ]
    tokenizer = tokenizers.Tokenizer(
        models.Unigram([(token, 0.0) for token in special_tokens] + scored_pieces, 3)
    )
    tokenizer.normalizer = normalizers.Precompiled(table)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer


def train_tokenizer_with_template(tokenizer_type, template):
    tokenizer = train_tokenizer(tokenizer_type)
    tokenizer.add_tokens([tokenizers.AddedToken(word, single_word=True) for word in ("yes", "no")])
    boundary_tokens = [("<s>", 1), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=boundary_tokens
    )
    return tokenizer


CONTEXT_LENGTH = 512
_BASE_SETTINGS = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT_LENGTH,
}
_QWEN = {"num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": False, "pad_token_id": 0}
_GEMMA = {
    "num_hidden_layers": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
    "sliding_window": 20,
    "use_bidirectional_attention": True,
}
_ROBERTA = {"max_position_embeddings": CONTEXT_LENGTH + 2, "type_vocab_size": 1}
_SINGLE_LABEL = {"num_labels": 1}

# name: (transformers' model type, tokenizer factory, settings, pooling mode or model class suffix)
_MODEL_SPECS = {
    "bert": ("bert", train_wordpiece_tokenizer, {}, "mean"),
    "bert-dense": ("bert", train_wordpiece_tokenizer, {}, "cls"),
    "xlm-roberta": ("xlm-roberta", train_unigram_tokenizer, _ROBERTA, "cls"),
    "nomic-bert": ("nomic_bert", train_wordpiece_tokenizer, {}, "mean"),
    "qwen3": (
        "qwen3",
        lambda: train_tokenizer_with_template("qwen2", "$A </s>"),
        _QWEN,
        "lasttoken",
    ),
    "gemma-embedding": (
        "gemma3_text",
        lambda: train_tokenizer_with_template("gemma", "<s> $A </s>"),
        _GEMMA,
        "mean",
    ),
    "bert-reranker": (
        "bert",
        train_wordpiece_tokenizer,
        _SINGLE_LABEL,
        "ForSequenceClassification",
    ),
    "xlm-roberta-reranker": (
        "xlm-roberta",
        train_unigram_tokenizer,
        _ROBERTA | _SINGLE_LABEL,
        "ForSequenceClassification",
    ),
    "bert-classifier": (
        "bert",
        train_wordpiece_tokenizer,
        {"num_labels": 3},
        "ForSequenceClassification",
    ),
    "qwen3-reranker": (
        "qwen3",
        lambda: train_tokenizer_with_template("qwen2", "$A"),
        _QWEN,
        "ForCausalLM",
    ),
    "qwen3-classifier": (
        "qwen3",
        lambda: train_tokenizer_with_template("qwen2", "$A"),
        _QWEN | _SINGLE_LABEL,
        "ForSequenceClassification",
    ),
}
_DENSE_LAYERS = {
    "bert-dense": [(128, 64, True)],
    "gemma-embedding": [(128, 192, False), (192, 128, False)],
}
EMBEDDERS = [name for name, spec in _MODEL_SPECS.items() if not spec[3].startswith("For")]
RERANKERS = [name for name in _MODEL_SPECS if name not in EMBEDDERS]


class TinyEncoder:
    """A model saved in `directory`. `module` and `tokenizer` are the transformers objects."""

    def __init__(self, name, directory):
        torch = pytest.importorskip("torch")
        transformers = pytest.importorskip("transformers")
        self._sentence_transformers = pytest.importorskip("sentence_transformers")
        transformers.logging.disable_progress_bar()
        model_type, make_tokenizer, settings, head = _MODEL_SPECS[name]
        self.head = head
        config = transformers.AutoConfig.for_model(model_type, **_BASE_SETTINGS | settings)
        model_class = getattr(transformers, "AutoModel" + head * (name in RERANKERS))
        self.name = name
        self.directory = Path(directory)
        self.module = model_class.from_config(config).eval()
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        for key, parameter in self.module.named_parameters():
            key = key.replace("LayerNorm", "norm")
            values = make_random_weights(key, parameter.shape, config, rng)
            parameter.data = torch.from_numpy(values * (2 if "query.w" in key else 1)).float()
        self.module.save_pretrained(directory)
        backend = make_tokenizer()
        inputs = ["input_ids", "attention_mask"]
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            pad_token=backend.id_to_token(config.pad_token_id),
            model_input_names=inputs + ["token_type_ids"] * (model_type == "bert"),
            model_max_length=CONTEXT_LENGTH,
        )
        self.tokenizer.save_pretrained(directory)
        if name in EMBEDDERS:
            module_types = self._sentence_transformers.sentence_transformer.modules
            modules = [module_types.Transformer(str(directory)), module_types.Pooling(128, head)]
            torch.manual_seed(0)
            for in_features, out_features, has_bias_and_tanh in _DENSE_LAYERS.get(name, []):
                activation = torch.nn.Tanh() if has_bias_and_tanh else None
                modules += [
                    module_types.Dense(in_features, out_features, has_bias_and_tanh, activation)
                ]
            self.sentence_transformer = self._sentence_transformers.SentenceTransformer(
                modules=modules, device="cpu"
            )
            self.sentence_transformer.save(str(directory), create_model_card=False)

    def embed(self, texts, normalize=True):
        return self.sentence_transformer.encode(texts, normalize_embeddings=normalize)

    def embed_ids(self, ids):
        import torch

        ids = torch.tensor(ids)[None]
        features = self.sentence_transformer(
            {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        )
        return features["sentence_embedding"][0].detach().numpy()

    def logits(self, *texts, **options):
        inputs = self.tokenizer(*([text] for text in texts), return_tensors="pt", **options)
        return self.module(**inputs).logits[0].detach().numpy()

    def to_gguf(self, format="F32"):
        path = self.directory / f"{format}.gguf"
        return path if path.exists() else convert(self.directory, path, format, progress=False)


@functools.cache
def get_tiny_encoder(name):
    """Return the named model, which all tests share. Copy its directory before modifying it."""
    parent_directory = tempfile.mkdtemp(prefix="tiny-")
    atexit.register(shutil.rmtree, parent_directory, ignore_errors=True)
    return TinyEncoder(name, Path(parent_directory, name))
