"""BERT, RoBERTa and XLM-RoBERTa: post-norm encoders that share the GGUF architecture `bert`."""

from typing import ClassVar, Self

from quantlane.files import GGUFFile
from quantlane.models.config.fields import Metadata, choice, count, number
from quantlane.models.config.hf_config import HFConfig, get_int
from quantlane.models.decoder import Decoder
from quantlane.models.encoder import Encoder, PoolingFamily
from quantlane.models.layers import Norms
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import Origin, TensorMap
from quantlane.ops.elementwise import Activation


def _map_biased_modules(modules: dict[str, str]) -> TensorMap:
    return {name: Origin(module, bias=True) for name, module in modules.items()}


class Bert(PoolingFamily):
    architecture = "bert"
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    config_defaults = {
        "vocab_size": 30522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "tie_word_embeddings": True,
    }
    config_names = {"rms_norm_eps": "layer_norm_eps"}
    config_supported = PoolingFamily.config_supported | {
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
    }
    tensors = {
        "token_embd": "model.embeddings.word_embeddings",
        "token_types": Origin("model.embeddings.token_type_embeddings", quantize=False),
        "position_embd": Origin("model.embeddings.position_embeddings", quantize=False),
        "token_embd_norm": Origin("model.embeddings.LayerNorm", bias=True),
        "cls": Origin("model.pooler.dense", bias=True, quantize=False),
        "cls.output": Origin("classifier", bias=True, quantize=False),
    }
    layer_prefix = "model.encoder.layer.{}."
    layer_tensors = _map_biased_modules(
        {
            "attn_q": "attention.self.query",
            "attn_k": "attention.self.key",
            "attn_v": "attention.self.value",
            "attn_output": "attention.output.dense",
            "attn_output_norm": "attention.output.LayerNorm",
            "ffn_up": "intermediate.dense",
            "ffn_down": "output.dense",
            "layer_output_norm": "output.LayerNorm",
        }
    )
    checkpoint_names = {
        r"^(cls|lm_head)\.|\.(position|token_type)_ids$": None,  # pretraining heads, id buffers
        r"^((nomic_|ro)?berta?\.)?(?=embeddings\.|encoder\.|pooler\.|emb_ln\.)": "model.",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
    }

    norm_kind = "layer"
    activation: Activation = "gelu"
    gated_feed_forward = False
    uses_rope = False
    attention_norms = Norms(sum="attn_output_norm")
    feed_forward_norms = Norms(sum="layer_output_norm")
    is_causal = choice("attention.causal", False)
    rms_norm_eps = number("attention.layer_norm_epsilon")
    type_vocab_size = count("token_type_count", 2)  # stored among the tokenizer's keys in GGUF

    def build_model(self, weights: WeightLoader) -> Decoder:
        return Encoder(
            self, weights, self.build_blocks(weights, self.layer_indices), self.type_vocab_size
        )

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        # Ollama always writes a `token_type_count` of 2, so use the tensor's shape instead.
        if token_type_table := file.tensors.get("token_types.weight"):
            shape = token_type_table.shape
            family.metadata["token_type_count"] = shape[-2] if len(shape) > 1 else 1
        return family

    def derived_keys(self, config: HFConfig) -> Metadata:
        return {"attention.causal": False}

    def to_config(self) -> HFConfig:
        config = super().to_config()
        if self.uses_rope:
            return config
        return {key: value for key, value in config.items() if "rope" not in key}


class XlmRoberta(Bert):
    """Position ids start at `pad_token_id + 1`. GGUF omits the embedding rows before that."""

    model_types = ("xlm-roberta",)
    config_defaults = Bert.config_defaults | {"pad_token_id": 1}
    checkpoint_names = Bert.checkpoint_names | {
        r"^model\.pooler\.": None,
        r"^classifier\.dense\.": "model.pooler.dense.",
        r"^classifier\.out_proj\.": "classifier.",
    }

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        config = super().complete(config)
        position_count = get_int(config, "max_position_embeddings")
        position_offset = get_int(config, "pad_token_id", min_value=0) + 1
        return config | {
            "max_position_embeddings": position_count - position_offset,
            "first_position": position_offset,
        }


class Roberta(XlmRoberta):
    model_types = ("roberta",)
    config_defaults = XlmRoberta.config_defaults | {"vocab_size": 50265}
