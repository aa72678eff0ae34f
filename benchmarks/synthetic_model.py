"""Write GGUF files with the shapes of real models and random weights, for benchmarks only.

python benchmarks/synthetic_model.py 8b model.gguf

The quantization mix is Q4_K_M, except that gpt-oss has MXFP4 experts and Q8_0 elsewhere. `8b:6`
means the first six layers of `8b`.
"""

import argparse
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode
from numpy.typing import NDArray

from quantlane.paths import replace_atomically

F32 = gguf.GGMLQuantizationType.F32
Q4_K = gguf.GGMLQuantizationType.Q4_K
Q6_K = gguf.GGMLQuantizationType.Q6_K
Q5_0 = gguf.GGMLQuantizationType.Q5_0
Q8_0 = gguf.GGMLQuantizationType.Q8_0
MXFP4 = gguf.GGMLQuantizationType.MXFP4


class SyntheticConfig(NamedTuple):
    architecture: str
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    num_experts: int = 0
    num_delta_heads: int = 0  # if nonzero, 3 of every 4 layers are delta nets (head_dim 128)
    tie_embeddings: bool = False
    top_k: int = 8
    sliding_window: int = 0
    # Gemma 4 only:
    num_global_kv_heads: int = 0  # in global layers (every sixth), which reuse keys as values
    dense_intermediate_size: int = 0  # intermediate size of the dense MLP in a MoE model
    num_kv_shared_layers: int = 0  # layers that reuse an earlier layer's KV cache
    per_layer_input_size: int = 0
    # DeepSeek only:
    q_lora_rank: int = 0  # if nonzero, attention is latent and layer 0 has a dense MLP


def create_gemma4_config(*sizes: int, **overrides: int) -> SyntheticConfig:
    num_layers, hidden_size, num_heads, num_kv_heads, intermediate_size, sliding_window = sizes
    config = SyntheticConfig(
        "gemma4",
        num_layers,
        hidden_size,
        num_heads,
        num_kv_heads,
        256,
        intermediate_size,
        262144,
        tie_embeddings=True,
    )
    return config._replace(sliding_window=sliding_window, **overrides)


MODELS = {
    "1b": SyntheticConfig("llama", 16, 2048, 32, 8, 64, 8192, 128256),
    "8b": SyntheticConfig("llama", 32, 4096, 32, 8, 128, 14336, 128256),
    "30b-a3b": SyntheticConfig("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, num_experts=128),
    "qwen35": SyntheticConfig(
        "qwen35", 24, 1024, 8, 2, 256, 3584, 248320, num_delta_heads=16, tie_embeddings=True
    ),
    "gemma4-31b": create_gemma4_config(60, 5376, 32, 16, 21504, 1024, num_global_kv_heads=4),
    "gemma4-26b-a4b": create_gemma4_config(
        30,
        2816,
        16,
        8,
        704,
        1024,
        num_global_kv_heads=2,
        num_experts=128,
        dense_intermediate_size=2112,
    ),
    "gemma4-e4b": create_gemma4_config(
        42, 2560, 8, 2, 10240, 512, num_kv_shared_layers=18, per_layer_input_size=256
    ),
    "gpt-oss-20b": SyntheticConfig(
        "gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, 32, top_k=4, sliding_window=128
    ),
    "glm-4.7-flash": SyntheticConfig(
        "deepseek2",
        47,
        2048,
        20,
        1,
        256,
        1536,
        154880,
        64,
        top_k=4,
        dense_intermediate_size=10240,
        q_lora_rank=768,
    ),
}
MODEL_DIRECTORY = Path(tempfile.gettempdir())
DELTA_HEAD_DIM = 128
DELTA_CONV_KERNEL_SIZE = 4
ATTENTION_INTERVAL = 4
KV_LORA_RANK = 512
LATENT_ROPE_DIM = 64

# Weights are slices of a pool of random blocks, so that writing is limited only by file I/O.
# The count is prime: a large matrix then wraps around without repeating a row.
POOL_BLOCK_COUNT = 262147
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class TensorSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    format: gguf.GGMLQuantizationType = F32
    mean: float = 1.0  # mean and std apply to F32 tensors
    std: float = 0.0


def get_config(name: str) -> SyntheticConfig:
    name, _, layer_count = name.partition(":")
    config = MODELS[name]
    if not layer_count:
        return config
    shared_layer_count = 6 * round(
        config.num_kv_shared_layers * int(layer_count) / config.num_layers / 6
    )  # a multiple of the 6-layer pattern
    return config._replace(num_layers=int(layer_count), num_kv_shared_layers=shared_layer_count)


def iter_tensors(config: SyntheticConfig) -> Iterator[TensorSpec]:
    for tensor in iter_q4_k_m_tensors(config):
        format = tensor.format
        if format != F32 and config.architecture == "gpt-oss":
            format = MXFP4 if "_exps" in tensor.name else Q8_0
        elif format != F32 and tensor.shape[-1] % gguf.QK_K:  # llama.cpp's fallback formats
            format = Q5_0 if format == Q4_K else Q8_0
        yield tensor._replace(format=format)


def iter_q4_k_m_tensors(config: SyntheticConfig) -> Iterator[TensorSpec]:
    embedding_shape = (config.vocab_size, config.hidden_size)
    yield TensorSpec("token_embd.weight", embedding_shape, Q6_K if config.tie_embeddings else Q4_K)
    if not config.tie_embeddings:
        yield TensorSpec("output.weight", embedding_shape, Q6_K)
    yield TensorSpec("output_norm.weight", (config.hidden_size,))
    if config.architecture == "gemma4":
        yield TensorSpec("rope_freqs.weight", (config.head_dim,))
    if config.per_layer_input_size:
        per_layer_size = config.num_layers * config.per_layer_input_size
        yield TensorSpec("per_layer_token_embd.weight", (config.vocab_size, per_layer_size), Q6_K)
        yield TensorSpec("per_layer_model_proj.weight", (per_layer_size, config.hidden_size), Q8_0)
        yield TensorSpec("per_layer_proj_norm.weight", (config.per_layer_input_size,))
    for layer_index in range(config.num_layers):
        # Q4_K_M spends more bits on the first and last eighth of the layers, and on every third.
        edge_layer_count = config.num_layers // 8
        is_inner_layer = edge_layer_count <= layer_index < config.num_layers - edge_layer_count
        high_precision_format = (
            Q4_K if is_inner_layer and (layer_index - edge_layer_count) % 3 != 2 else Q6_K
        )
        iter_mixer_tensors = (
            iter_delta_net_tensors
            if config.num_delta_heads and (layer_index + 1) % ATTENTION_INTERVAL
            else iter_attention_tensors
        )
        layer_tensors = [
            *iter_mixer_tensors(config, high_precision_format),
            *iter_mlp_tensors(config, high_precision_format),
        ]
        if config.architecture == "gemma4":
            layer_tensors = list(
                iter_gemma4_layer_tensors(config, layer_index, high_precision_format)
            )
        if config.q_lora_rank:
            layer_tensors = list(
                iter_latent_layer_tensors(config, layer_index, high_precision_format)
            )
        for tensor in (
            add_bias_tensors(config, layer_tensors)
            if config.architecture == "gpt-oss"
            else layer_tensors
        ):
            yield tensor._replace(name=f"blk.{layer_index}.{tensor.name}")


def iter_attention_tensors(
    config: SyntheticConfig, high_precision_format: gguf.GGMLQuantizationType
) -> Iterator[TensorSpec]:
    query_size = config.num_heads * config.head_dim
    key_size = config.num_kv_heads * config.head_dim
    gate_size = query_size if config.architecture == "qwen35" else 0
    yield TensorSpec("attn_norm.weight", (config.hidden_size,))
    yield TensorSpec("attn_q.weight", (query_size + gate_size, config.hidden_size), Q4_K)
    yield TensorSpec("attn_k.weight", (key_size, config.hidden_size), Q4_K)
    yield TensorSpec("attn_v.weight", (key_size, config.hidden_size), high_precision_format)
    yield TensorSpec("attn_output.weight", (config.hidden_size, query_size), Q4_K)
    if config.architecture not in ("llama", "gpt-oss"):
        yield TensorSpec("attn_q_norm.weight", (config.head_dim,))
        yield TensorSpec("attn_k_norm.weight", (config.head_dim,))


def iter_delta_net_tensors(
    config: SyntheticConfig, high_precision_format: gguf.GGMLQuantizationType
) -> Iterator[TensorSpec]:
    head_count = config.num_delta_heads
    channel_count = config.num_delta_heads * DELTA_HEAD_DIM
    yield TensorSpec("attn_norm.weight", (config.hidden_size,))
    yield TensorSpec(
        "attn_qkv.weight", (3 * channel_count, config.hidden_size), high_precision_format
    )
    yield TensorSpec("attn_gate.weight", (channel_count, config.hidden_size), Q4_K)
    yield TensorSpec("ssm_alpha.weight", (head_count, config.hidden_size), Q4_K)
    yield TensorSpec("ssm_beta.weight", (head_count, config.hidden_size), Q4_K)
    yield TensorSpec(
        "ssm_conv1d.weight", (3 * channel_count, DELTA_CONV_KERNEL_SIZE), mean=0, std=0.5
    )
    yield TensorSpec("ssm_dt.bias", (head_count,), mean=-1, std=0.5)
    yield TensorSpec("ssm_a", (head_count,), mean=-0.2, std=0.02)
    yield TensorSpec("ssm_norm.weight", (DELTA_HEAD_DIM,))
    yield TensorSpec("ssm_out.weight", (config.hidden_size, channel_count), Q4_K)


def iter_mlp_tensors(
    config: SyntheticConfig, high_precision_format: gguf.GGMLQuantizationType
) -> Iterator[TensorSpec]:
    norm_name = (
        "post_attention_norm" if config.architecture in ("qwen35", "gpt-oss") else "ffn_norm"
    )
    yield TensorSpec(f"{norm_name}.weight", (config.hidden_size,))
    if config.num_experts:
        yield TensorSpec(
            "ffn_gate_inp.weight", (config.num_experts, config.hidden_size), mean=0, std=0.02
        )
    suffix, expert_axis = (
        ("_exps.weight", [config.num_experts]) if config.num_experts else (".weight", [])
    )
    yield TensorSpec(
        f"ffn_gate{suffix}", (*expert_axis, config.intermediate_size, config.hidden_size), Q4_K
    )
    yield TensorSpec(
        f"ffn_up{suffix}", (*expert_axis, config.intermediate_size, config.hidden_size), Q4_K
    )
    yield TensorSpec(
        f"ffn_down{suffix}",
        (*expert_axis, config.hidden_size, config.intermediate_size),
        high_precision_format,
    )


def iter_latent_layer_tensors(
    config: SyntheticConfig, layer_index: int, high_precision_format: gguf.GGMLQuantizationType
) -> Iterator[TensorSpec]:
    head_count = config.num_heads
    head_dim = config.head_dim
    yield TensorSpec("attn_norm.weight", (config.hidden_size,))
    yield TensorSpec("attn_q_a.weight", (config.q_lora_rank, config.hidden_size), Q4_K)
    yield TensorSpec("attn_q_a_norm.weight", (config.q_lora_rank,))
    yield TensorSpec("attn_q_b.weight", (head_count * head_dim, config.q_lora_rank), Q4_K)
    yield TensorSpec(
        "attn_kv_a_mqa.weight", (KV_LORA_RANK + LATENT_ROPE_DIM, config.hidden_size), Q4_K
    )
    yield TensorSpec("attn_kv_a_norm.weight", (KV_LORA_RANK,))
    yield TensorSpec(
        "attn_k_b.weight", (head_count, KV_LORA_RANK, head_dim - LATENT_ROPE_DIM), Q4_K
    )
    yield TensorSpec("attn_v_b.weight", (head_count, head_dim, KV_LORA_RANK), Q4_K)
    yield TensorSpec("attn_output.weight", (config.hidden_size, head_count * head_dim), Q4_K)
    if not layer_index:
        yield from iter_mlp_tensors(
            config._replace(num_experts=0, intermediate_size=config.dense_intermediate_size),
            high_precision_format,
        )
        return
    yield TensorSpec("exp_probs_b.bias", (config.num_experts,), mean=0, std=0.02)
    for tensor in iter_mlp_tensors(config, high_precision_format):
        yield tensor
        if "_exps" in tensor.name:
            yield TensorSpec(
                tensor.name.replace("_exps", "_shexp"), tensor.shape[1:], tensor.format
            )


def add_latent_metadata(config: SyntheticConfig, writer: gguf.GGUFWriter) -> dict[str, int]:
    writer.add_expert_weights_norm(True)
    writer.add_expert_weights_scale(1.8)
    return {
        "feed_forward_length": config.dense_intermediate_size,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": KV_LORA_RANK,
        "attention.key_length": KV_LORA_RANK + LATENT_ROPE_DIM,
        "attention.value_length": KV_LORA_RANK,
        "attention.key_length_mla": config.head_dim,
        "attention.value_length_mla": config.head_dim,
        "rope.dimension_count": LATENT_ROPE_DIM,
    }


def add_bias_tensors(
    config: SyntheticConfig, layer_tensors: list[TensorSpec]
) -> Iterator[TensorSpec]:
    yield TensorSpec("attn_sinks.weight", (config.num_heads,))
    for tensor in layer_tensors:
        yield tensor
        if len(tensor.shape) > 1:
            yield TensorSpec(tensor.name.replace("weight", "bias"), tensor.shape[:-1], F32, 0, 0.02)


def is_sliding_layer(layer_index: int) -> bool:
    return (layer_index + 1) % 6 != 0


def iter_gemma4_layer_tensors(
    config: SyntheticConfig, layer_index: int, high_precision_format: gguf.GGMLQuantizationType
) -> Iterator[TensorSpec]:
    attention_config = config
    omitted_names = []
    if not is_sliding_layer(layer_index):
        kv_head_count = config.num_global_kv_heads or config.num_kv_heads
        attention_config = config._replace(head_dim=2 * config.head_dim, num_kv_heads=kv_head_count)
        omitted_names = ["attn_v.weight"] if config.num_global_kv_heads else []
    yield from (
        tensor
        for tensor in iter_attention_tensors(attention_config, high_precision_format)
        if tensor.name not in omitted_names
    )
    yield from iter_mlp_tensors(config, high_precision_format)
    yield TensorSpec("layer_output_scale.weight", (1,), mean=0.8)
    norm_names = ["post_attention_norm", "post_ffw_norm"]
    if config.num_experts:
        _, *dense_tensors = iter_mlp_tensors(
            config._replace(num_experts=0, intermediate_size=config.dense_intermediate_size),
            high_precision_format,
        )
        yield from dense_tensors
        yield TensorSpec("ffn_gate_inp.scale", (config.hidden_size,), mean=config.hidden_size**0.5)
        yield TensorSpec("ffn_down_exps.scale", (config.num_experts,))
        norm_names += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
    if config.per_layer_input_size:
        yield TensorSpec("inp_gate.weight", (config.per_layer_input_size, config.hidden_size), Q4_K)
        yield TensorSpec("proj.weight", (config.hidden_size, config.per_layer_input_size), Q4_K)
        norm_names.append("post_norm")
    yield from (
        TensorSpec(f"{norm_name}.weight", (config.hidden_size,)) for norm_name in norm_names
    )


def add_gemma4_metadata(config: SyntheticConfig, writer: gguf.GGUFWriter) -> dict[str, int]:
    sliding_pattern = [is_sliding_layer(layer_index) for layer_index in range(config.num_layers)]
    writer.add_sliding_window_pattern(sliding_pattern)
    global_kv_head_count = config.num_global_kv_heads or config.num_kv_heads
    writer.add_head_count_kv(
        [
            config.num_kv_heads if is_sliding else global_kv_head_count
            for is_sliding in sliding_pattern
        ]
    )
    writer.add_final_logit_softcapping(30.0)
    dimension_keys = "attention.key_length", "attention.value_length", "rope.dimension_count"
    return {
        **dict.fromkeys(dimension_keys, 2 * config.head_dim),
        **{f"{key}_swa": config.head_dim for key in dimension_keys},
        "feed_forward_length": config.dense_intermediate_size or config.intermediate_size,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.per_layer_input_size,
    }


def add_metadata(config: SyntheticConfig, writer: gguf.GGUFWriter) -> None:
    metadata = {
        "block_count": config.num_layers,
        "context_length": 8192,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_heads,
        "attention.head_count_kv": config.num_kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
    }
    if config.num_experts:
        metadata["expert_count"] = config.num_experts
        metadata["expert_used_count"] = config.top_k
        metadata["expert_feed_forward_length"] = config.intermediate_size
    if config.num_delta_heads:
        metadata["ssm.group_count"] = metadata["ssm.time_step_rank"] = config.num_delta_heads
        metadata["ssm.state_size"] = DELTA_HEAD_DIM
        metadata["ssm.conv_kernel"] = DELTA_CONV_KERNEL_SIZE
        metadata["ssm.inner_size"] = config.num_delta_heads * DELTA_HEAD_DIM
        metadata["full_attention_interval"] = ATTENTION_INTERVAL
        metadata["rope.dimension_count"] = config.head_dim // 4
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    if config.sliding_window:
        metadata["attention.sliding_window"] = config.sliding_window
    if config.architecture == "gemma4":
        del metadata["attention.head_count_kv"]
        metadata |= add_gemma4_metadata(config, writer)
    if config.q_lora_rank:
        metadata |= add_latent_metadata(config, writer)
    for key, value in metadata.items():
        writer.add_uint32(f"{config.architecture}.{key}", value)
    writer.add_rope_freq_base(5e5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)


def add_tokenizer(vocab_size: int, writer: gguf.GGUFWriter) -> None:
    """Add a tokenizer that encodes one token per letter and decodes most ids as words."""
    byte_tokens = sorted(bytes_to_unicode().values())
    control_tokens = ["<|im_start|>", "<|im_end|>"]
    tokens = [*control_tokens, *byte_tokens, "##"]
    tokens += (
        f"\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}w{n}" for n in range(len(tokens), vocab_size)
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in control_tokens else 1 for token in tokens])
    writer.add_token_merges(["# #"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_chat_template(CHAT_TEMPLATE)


def generate_blocks(format: gguf.GGMLQuantizationType, rng: np.random.Generator) -> NDArray:
    """Return blocks with random codes and sub-block scales, and weights centred on zero."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[format]
    blocks = np.frombuffer(bytearray(rng.bytes(POOL_BLOCK_COUNT * block_bytes)), np.uint8)
    blocks = blocks.reshape(POOL_BLOCK_COUNT, block_bytes)
    if format == MXFP4:
        blocks[:, 0] = 120  # the block's scale exponent
        return blocks
    f16_view = blocks.view(np.float16)
    if format == Q4_K:
        f16_view[:, 0] = 1e-4  # the block scale `d`
        f16_view[:, 1] = 7.5e-4  # dmin = d * the mean code
    elif format == Q6_K:
        f16_view[:, -1] = 2e-5
    else:
        f16_view[:, 0] = 2e-3 if format == Q5_0 else 3e-4
    return blocks


def write_model(
    config: str | SyntheticConfig, path: str | os.PathLike[str], tokenizer: bool = False
) -> Path:
    """Write a model, given by name or config, to `path`. The output is deterministic."""
    config = get_config(config) if isinstance(config, str) else config
    writer = gguf.GGUFWriter(path, config.architecture)
    add_metadata(config, writer)
    if tokenizer:
        add_tokenizer(config.vocab_size, writer)
    else:
        writer.add_tokenizer_model("none")
    for name, shape, format, *_ in iter_tensors(config):
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(shape, format))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), nbytes, format)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    rng = np.random.default_rng(0)
    formats = sorted({tensor.format for tensor in iter_tensors(config)} - {F32})
    pools = {format: generate_blocks(format, rng) for format in formats}
    with open(path, "ab") as file:
        for tensor in iter_tensors(config):
            writer.write_padding(file, file.tell())
            if tensor.format == F32:
                file.write(rng.normal(tensor.mean, tensor.std, tensor.shape).astype("f4"))
                continue
            start_block = rng.integers(POOL_BLOCK_COUNT)
            remaining_block_count = (
                math.prod(tensor.shape) // gguf.GGML_QUANT_SIZES[tensor.format][0]
            )
            while remaining_block_count:
                blocks = pools[tensor.format][start_block : start_block + remaining_block_count]
                file.write(blocks)
                start_block = 0
                remaining_block_count -= len(blocks)
        writer.write_padding(file, file.tell())
    return Path(path)


def get_model_path(
    model_name: str, directory: Path = MODEL_DIRECTORY, tokenizer: bool = False
) -> Path | str:
    """Return the path of a synthetic model, writing it if needed. Other names pass through."""
    if model_name.partition(":")[0] not in MODELS:
        return model_name
    path = (
        directory / f"synthetic-{model_name.replace(':', '-')}{'-chat' if tokenizer else ''}.gguf"
    )
    if not path.exists():
        # An interrupted write must not leave a partial file for the next run to reuse.
        with replace_atomically(path) as temporary_path:
            write_model(model_name, temporary_path, tokenizer)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help=", ".join(MODELS))
    parser.add_argument("path")
    parser.add_argument(
        "--tokenizer", action="store_true", help="add a tokenizer and chat template"
    )
    options = parser.parse_args()
    write_model(options.model, options.path, options.tokenizer)
