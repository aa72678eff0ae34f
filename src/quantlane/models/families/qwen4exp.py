"""Qwen 4: Qwen 3.5 MoE with hyper-connections, sparse attention and n-gram embeddings."""

import math
from itertools import accumulate, count, islice
from typing import Any, Self

from quantlane.files import GGUFFile
from quantlane.models.config.fields import Metadata, flag, int_list_field
from quantlane.models.config.hf_config import HFConfig, get_int, make_config_error
from quantlane.models.decoder import Decoder
from quantlane.models.families.qwen35 import Qwen35Moe
from quantlane.models.family import Family
from quantlane.models.layers import GatedDeltaNet, Layer, Sublayer
from quantlane.models.layers.hyper_connection import HyperConnection, StreamExpansion
from quantlane.models.layers.indexed_attention import IndexedAttention, IndexerConfig
from quantlane.models.layers.ngram_embedding import NgramConfig, NgramEmbedding, NgramTable
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import PLUS_ONE, Origin, RowSegments, TensorMap

_NGRAM_TABLE_NAME = "per_layer_token_embd.weight"
_NGRAM_MODULE_NAME = "ple.ple_embedding"


class _SigmoidDeltaNet(GatedDeltaNet):
    use_sigmoid_gate = True


def _map_hyper_connection_tensors(name: str, module: str) -> TensorMap:
    return {
        f"{name}_norm": Origin(f"{module}.hc_norm", transform=PLUS_ONE),
        f"{name}_down": f"{module}.input_mix_weight_down",
        f"{name}_up": f"{module}.input_mix_weight_up",
        f"{name}_inject": f"{module}.block_inject_weight",
    }


def _map_indexer_projection(segment_index: int) -> Origin:
    def select_rows(config: IndexerConfig) -> RowSegments:
        head_dim = config.indexer_head_dim
        return RowSegments(1, (config.indexer_n_heads * head_dim, head_dim), (segment_index,))

    return Origin("self_attn.indexer.index_qk_proj", part=select_rows)


def _splitmix64(seed: int, index: int) -> int:
    x = (seed + 0x9E3779B97F4A7C15 * index) % 2**64
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        x = (x ^ x >> shift) * multiplier % 2**64
    return x


class Qwen4Exp(Qwen35Moe, IndexerConfig, NgramConfig):
    architecture = "qwen4exp"
    model_types = ("qwen4_exp_text", "qwen4_exp")
    config_defaults = Qwen35Moe.config_defaults | {
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ple_conv_kernel_size": 4,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "seed": 1234,
        **{f"indexer_{name}": None for name in ("n_heads", "head_dim", "budget", "compress_ratio")},
    }
    config_supported = Qwen35Moe.config_supported | {"output_gate_type": ("sigmoid",)}
    tensors = Family.tensors | _map_hyper_connection_tensors(
        "output_hc", "model.hyper_connection_mixer"
    )
    layer_tensors = Qwen35Moe.layer_tensors | {
        **_map_hyper_connection_tensors("hc_attn", "attn_hyper_connection"),
        **_map_hyper_connection_tensors("hc_ffn", "mlp_hyper_connection"),
        **{
            f"indexer.{name}_proj": _map_indexer_projection(segment_index)
            for segment_index, name in enumerate("qk")
        },
        **{
            f"indexer.{name}_norm": Origin(
                f"self_attn.indexer.{name}_layernorm", transform=PLUS_ONE
            )
            for name in "qk"
        },
        **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
        **{
            f"ple_norm_{name}": Origin(f"ple.norm_{name}", transform=PLUS_ONE)
            for name in ("key", "query", "conv")
        },
        "ple_conv1d": Origin("ple.conv1d", quantize=False),
    }
    del layer_tensors["nextn.eh_proj"]  # Qwen 4's MTP layer has a different, unsupported structure

    output_norm = None
    norm_topk_prob = flag("expert_weights_norm", True, portable=False)
    ngram_layers = int_list_field("ple.layers")

    def build_model(self, weights: WeightLoader) -> Decoder:
        if len(self.ngram_layers) > 1 or not all(
            layer_index in self.layer_indices and self.get_layer_config(layer_index).is_recurrent
            for layer_index in self.ngram_layers
        ):
            raise self.make_error(
                "ple.layers", "must list at most one layer, which must be recurrent"
            )
        ngram_table = NgramTable(self, weights) if self.ngram_layers else None
        layers: list[Layer] = [StreamExpansion(self)]
        indexer_specs = []
        for layer_index in self.layer_indices:
            layer_config = self.get_layer_config(layer_index)
            layer_weights = weights.with_prefix(f"blk.{layer_index}.")
            if ngram_table and layer_index in self.ngram_layers:
                layers.append(
                    NgramEmbedding(layer_config, layer_weights, ngram_table.embedding_dim)
                )
            mixer = layer_config.attention(layer_weights)
            if isinstance(mixer, IndexedAttention):
                indexer_specs.append(mixer.indexer_state_spec)
            layers.append(HyperConnection(layer_config, layer_weights, "hc_attn", mixer))
            feed_forward = layer_config.feed_forward(layer_weights)
            layers.append(HyperConnection(layer_config, layer_weights, "hc_ffn", feed_forward))
        decoder = Decoder(self, weights, [*layers, HyperConnection(self, weights, "output_hc")])
        decoder.ngram_table = ngram_table
        decoder.extra_state_specs = indexer_specs
        return decoder

    def attention(self, weights: WeightLoader) -> Sublayer:
        if self.is_recurrent:
            return _SigmoidDeltaNet(self, weights)
        if self.indexer_compress_ratio:
            return IndexedAttention(self, weights)
        for name in "q_proj", "q_norm", "k_proj", "k_norm":
            weights.skip_tensors(f"indexer.{name}.weight")
        return super().attention(weights)

    def variant(self) -> type[Family]:
        return Qwen4Exp

    def get_origin(self, name: str) -> Origin | None:
        if name == _NGRAM_TABLE_NAME and self.ngram_layers:
            return Origin(f"{self._ngram_module}.ngram_embedding.weight")
        return super().get_origin(name)

    @property
    def _ngram_module(self) -> str:
        return self.layer_prefix.format(self.ngram_layers[0]) + _NGRAM_MODULE_NAME

    def get_constants(self) -> dict[str, Any]:
        if not self.ngram_layers:
            return {}
        constants = {
            "layer_multipliers": self.layer_multipliers,
            "ngram_heads_offsets": self.head_offsets,
            "ngram_heads_vocab_sizes": self.head_vocab_sizes,
            "eos_token_id": self.ngram_eos_token_id,
        }
        return {f"{self._ngram_module}.{name}": value for name, value in constants.items()}

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        if table_info := file.tensors.get(_NGRAM_TABLE_NAME):
            family.ngram_row_count = math.prod(table_info.shape[:1])
        return family

    @classmethod
    def get_checkpoint_renames(cls, config: HFConfig) -> dict[str, str | None]:
        return {r"^(model\.)?mtp\.": None}

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        config = super().complete(config)
        if isinstance(layer_types := config.get("layer_types"), list):
            # Older transformers versions use these names for "full_attention".
            sparse_layer_types = "indexed_attention", "qwen_sparse_attention"
            config["layer_types"] = [
                "full_attention" if layer_type in sparse_layer_types else layer_type
                for layer_type in layer_types
            ]
        return config | {"output_gate_type": config.get("output_gate_type") or "silu"}

    def derived_keys(self, config: HFConfig) -> Metadata:
        metadata = super().derived_keys(config)
        ratio = get_int(config, "indexer_compress_ratio")
        self.metadata |= {name: value for name, value in metadata.items() if value is not None}
        ratios = [
            0 if self.get_layer_config(layer_index).is_recurrent else ratio
            for layer_index in self.layer_indices
        ]
        ngram_metadata = self._derive_ngram_metadata(config)
        return metadata | {"attention.compress_ratios": ratios} | ngram_metadata

    def _derive_ngram_metadata(self, config: HFConfig) -> Metadata:
        """Compute the prime table size of each head, and the hash multipliers from `seed`."""
        if not (layer_ids := config.get("ple_layer_ids")):
            return {}
        if not isinstance(layer_ids, list) or len(layer_ids) > 1 or self.ngram_head_count > 1024:
            raise make_config_error(
                "ple_layer_ids",
                layer_ids,
                "must list a single layer with at most 1024 n-gram heads",
            )
        eos_token_id = config.get("eos_token_id")
        embedding_dim = config.get("ple_embed_dim") or self.hidden_size
        config = config | {"ple_layer_ids": layer_ids[0], "ple_embed_dim": embedding_dim}
        if isinstance(eos_token_id, list) and eos_token_id:
            config["eos_token_id"] = eos_token_id[0]
        candidates = count(get_int(config, "ngram_vocab_size_base", min_value=2))
        primes = (
            candidate
            for candidate in candidates
            if all(candidate % divisor for divisor in range(2, math.isqrt(candidate) + 1))
        )
        vocab_sizes = [*islice(primes, self.ngram_head_count)]
        alignment = get_int(config, "make_ngram_vocab_size_divisible_by")
        self.ngram_row_count = sum(vocab_sizes) + -sum(vocab_sizes) % alignment
        multiplier_bound = (2**63 - 1) // self.vocab_size // 2
        seed = get_int(config, "seed", min_value=0)
        hashes = (_splitmix64(seed, i + 2) for i in range(self.ngram_size))
        head_dim = get_int(config, "ple_embed_dim") // self.ngram_head_count
        return {
            "ple.layers": [get_int(config, "ple_layer_ids") - 1],
            "ple.eos_token_id": get_int(config, "eos_token_id", min_value=0),
            "ple.layer_multipliers": [
                hash_value % multiplier_bound * 2 + 1 for hash_value in hashes
            ],
            "ple.head_offsets": [0, *accumulate(vocab_sizes[:-1])],
            "ple.head_vocab_sizes": vocab_sizes,
            "embedding_length_per_layer_input": head_dim,
        }

    def to_config(self) -> HFConfig:
        if not self.indexer_compress_ratio:
            raise self.make_error("attention.compress_ratios", "must not be 0 in transformers")
        if not self.ngram_layers:
            # The file omits these keys, and transformers ignores their values.
            self.metadata |= {"ple.ngram_size": 2, "ple.heads_per_ngram": 1, "ple.conv_kernel": 2}
        config = super().to_config() | {"indexer_kv_heads": 1, "output_gate_type": "sigmoid"}
        if self.ngram_layers:
            config["ple_layer_ids"] = [self.ngram_layers[0] + 1]
            config["ple_embed_dim"] = self.ngram_head_count * self.ngram_head_dim
            config["eos_token_id"] = self.ngram_eos_token_id
        return config
