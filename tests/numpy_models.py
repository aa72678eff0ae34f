"""Random GGUF models and a NumPy reference for their logits, without torch.

The reference reads files with the gguf package. `test_numpy_models.py` compares it to transformers.
"""

import gguf
import numpy as np
from scipy.special import erf, expit, softmax
from weights import decode_values, make_random_bytes

from quantlane.formats import get_format

VOCABULARY_SIZE = 96
HIDDEN_SIZE = 256
HEAD_DIM = 64
ACTIVATIONS = {
    "clamped_swiglu": lambda x: np.minimum(x, 7) * expit(1.702 * np.minimum(x, 7)),
    "silu": lambda x: x * expit(x),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}
silu = ACTIVATIONS["silu"]
_METADATA = {
    "block_count": 2,
    "context_length": 512,
    "embedding_length": HIDDEN_SIZE,
    "feed_forward_length": HIDDEN_SIZE,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": HEAD_DIM,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 5e3,
}
_MOE_METADATA = {"expert_count": 4, "expert_used_count": 2}
_DELTA_NET_METADATA = {
    "full_attention_interval": 2,
    "rope.dimension_count": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 8,
    "ssm.state_size": 32,
    "ssm.inner_size": HIDDEN_SIZE,
    "ssm.conv_kernel": 4,
}


def write_random_model(path, architecture, formats=("F32",)):
    """Write a `llama`, `qwen3moe` or `qwen35` model whose matrices cycle through `formats`."""
    metadata = _METADATA | {"qwen3moe": _MOE_METADATA, "qwen35": _DELTA_NET_METADATA}.get(
        architecture, {}
    )
    writer = gguf.GGUFWriter(path, architecture)
    rng = np.random.default_rng(0)
    for key, value in metadata.items():
        add_key = writer.add_uint32 if type(value) is int else writer.add_float32
        add_key(f"{architecture}.{key}", value)
    for tensor_index, (name, shape) in enumerate(_iter_tensor_shapes(architecture)):
        name = name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight"
        if len(shape) == 1:
            values = rng.uniform(0.5, 1.5, shape) * (-0.1 if name.endswith("ssm_a") else 1)
            writer.add_tensor(name, values.astype("f4"))
        elif (
            (format := formats[tensor_index % len(formats)]) == "F32"
            or "inp" in name
            or "conv" in name
        ):
            writer.add_tensor(name, rng.normal(0, 1.5 / shape[-1] ** 0.5, shape).astype("f4"))
        else:
            blocks = _make_random_blocks(format, shape, tensor_index)
            writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _iter_tensor_shapes(architecture):
    is_hybrid = architecture == "qwen35"
    square = (HIDDEN_SIZE, HIDDEN_SIZE)
    yield "token_embd", (VOCABULARY_SIZE, HIDDEN_SIZE)
    yield "output", (VOCABULARY_SIZE, HIDDEN_SIZE)
    yield "output_norm", (HIDDEN_SIZE,)
    for layer_index in range(2):
        shapes = dict.fromkeys(
            ["attn_norm", "post_attention_norm" if is_hybrid else "ffn_norm"], (HIDDEN_SIZE,)
        )
        if is_hybrid and layer_index == 0:
            shapes |= {"attn_qkv": (384, HIDDEN_SIZE), "attn_gate": square, "ssm_out": square}
            shapes |= {
                "ssm_alpha": (8, HIDDEN_SIZE),
                "ssm_beta": (8, HIDDEN_SIZE),
                "ssm_conv1d": (384, 4),
            }
            shapes |= {"ssm_a": (8,), "ssm_dt.bias": (8,), "ssm_norm": (32,)}
        else:
            shapes |= {
                "attn_q": ((1 + is_hybrid) * HIDDEN_SIZE, HIDDEN_SIZE),
                "attn_output": square,
            }
            shapes |= {"attn_k": (2 * HEAD_DIM, HIDDEN_SIZE), "attn_v": (2 * HEAD_DIM, HIDDEN_SIZE)}
            if architecture != "llama":
                shapes |= {"attn_q_norm": (HEAD_DIM,), "attn_k_norm": (HEAD_DIM,)}
        if architecture == "qwen3moe":
            shapes |= {
                f"ffn_{projection}_exps": (4, *square) for projection in ("gate", "up", "down")
            }
            shapes |= {"ffn_gate_inp": (4, HIDDEN_SIZE)}
        else:
            shapes |= {f"ffn_{projection}": square for projection in ("gate", "up", "down")}
        yield from ((f"blk.{layer_index}.{name}", shape) for name, shape in shapes.items())


def _make_random_blocks(format, shape, seed):
    """Return random blocks whose scales center the weights and keep activations near 1."""
    data = make_random_bytes(format, shape, seed)
    block_format = get_format(format)
    blocks = data.reshape(-1, block_format.block_bytes)
    scales = {
        name: blocks[:, start : start + 2].view(np.float16)
        for name, start, _ in block_format.fields
        if name in ("d", "dmin")
    }
    if "dmin" in scales:
        scales["dmin"][:] = scales["d"] * block_format.max_code / 2
    gain = 1.5 / shape[-1] ** 0.5 / decode_values(data, format, shape).std()
    for scale in scales.values():
        scale *= gain
    return data


def norm(x, eps, centered=False):
    x = x - x.mean(-1, keepdims=True) if centered else x
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


class ReferenceModel:
    """Llama, Qwen 2 and 3, and dense Qwen 3.5, in float64, without RoPE scaling."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.architecture = reader.fields["general.architecture"].contents()
        prefix = f"{self.architecture}."
        self.metadata = {
            key.removeprefix(prefix): field.contents() for key, field in reader.fields.items()
        }
        self.eps = self.metadata["attention.layer_norm_rms_epsilon"]
        self.tensors = {
            t.name.removesuffix(".weight"): gguf.dequantize(t.data, t.tensor_type).astype(float)
            for t in reader.tensors
        }

    def logits(self, ids):
        x = self.tensors["token_embd"][ids]
        for layer_index in range(self.metadata["block_count"]):
            layer_prefix = f"blk.{layer_index}."
            w = {
                name.removeprefix(layer_prefix): t
                for name, t in self.tensors.items()
                if name.startswith(layer_prefix)
            }
            x = self.block(x, w)
        head = "output" if "output" in self.tensors else "token_embd"
        return self.linear(norm(x, self.eps) * self.tensors["output_norm"], self.tensors, head)

    def block(self, x, w):
        mixer = self.delta_net if "ssm_a" in w else self.attention
        x = x + mixer(norm(x, self.eps) * w["attn_norm"], w)
        weight = w.get("ffn_norm", w.get("post_attention_norm"))
        return x + self.feed_forward(norm(x, self.eps) * weight, w)

    def attention(self, x, w):
        token_count = len(x)
        head_dim = self.metadata["attention.key_length"]
        q, k, v = (
            self.linear(x, w, f"attn_{projection}").reshape(token_count, -1, head_dim)
            for projection in "qkv"
        )
        gate = 1
        if self.architecture == "qwen35":
            gate = expit(q[:, 1::2])
            q = q[:, ::2]
        if "attn_q_norm" in w:
            q = norm(q, self.eps) * w["attn_q_norm"]
            k = norm(k, self.eps) * w["attn_k_norm"]
        group_size = q.shape[1] // k.shape[1]
        k = k.repeat(group_size, axis=1)
        v = v.repeat(group_size, axis=1)
        scores = np.einsum("qhd,khd->hqk", self.apply_rope(q), self.apply_rope(k)) / head_dim**0.5
        probabilities = softmax(np.where(np.tri(token_count, dtype=bool), scores, -np.inf), -1)
        mixer_output = np.einsum("hqk,khd->qhd", probabilities, v) * gate
        return self.linear(mixer_output.reshape(token_count, -1), w, "attn_output")

    def apply_rope(self, x):
        pair_indices = np.arange(self.metadata.get("rope.dimension_count", x.shape[-1]) // 2)
        is_interleaved = self.architecture == "llama"
        real_indices = 2 * pair_indices if is_interleaved else pair_indices
        imaginary_indices = real_indices + (1 if is_interleaved else len(pair_indices))
        angles = np.outer(
            range(len(x)), self.metadata["rope.freq_base"] ** -(pair_indices / len(pair_indices))
        )
        rotated_pairs = (x[..., real_indices] + 1j * x[..., imaginary_indices]) * np.exp(
            1j * angles[:, None]
        )
        x = x.copy()
        x[..., real_indices] = rotated_pairs.real
        x[..., imaginary_indices] = rotated_pairs.imag
        return x

    def delta_net(self, x, w):
        token_count = len(x)
        head_count = len(w["ssm_a"])
        head_dim = len(w["ssm_norm"])
        key_head_count = self.metadata["ssm.group_count"]
        taps = w["ssm_conv1d"].T
        padded_qkv = np.pad(x @ w["attn_qkv"].T, [(len(taps) - 1, 0), (0, 0)])
        mixer_output = silu(
            sum(padded_qkv[i : i + token_count] * tap for i, tap in enumerate(taps))
        )
        q, k, v = np.split(
            mixer_output.reshape(token_count, -1, head_dim),
            [key_head_count, 2 * key_head_count],
            axis=1,
        )
        q = q / np.sqrt(np.sum(q**2, -1, keepdims=True) + 1e-6)
        k = k / np.sqrt(np.sum(k**2, -1, keepdims=True) + 1e-6)
        q = np.tile(q / head_dim**0.5, (1, head_count // key_head_count, 1))
        k = np.tile(k, (1, head_count // key_head_count, 1))
        decay = np.exp(w["ssm_a"] * np.logaddexp(0, x @ w["ssm_alpha"].T + w["ssm_dt.bias"]))
        beta = expit(x @ w["ssm_beta"].T)
        state = np.zeros((head_count, head_dim, head_dim))
        out = []
        for t in range(token_count):
            state *= decay[t, :, None, None]
            error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
            state += np.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            out.append(np.einsum("hk,hkv->hv", q[t], state))
        normalized_output = (norm(np.array(out), self.eps) * w["ssm_norm"]).reshape(token_count, -1)
        return normalized_output * silu(x @ w["attn_gate"].T) @ w["ssm_out"].T

    def feed_forward(self, x, w):
        if "ffn_gate_inp" not in w:
            gate = self.linear(x, w, "ffn_gate")
            up = self.linear(x, w, "ffn_up")
            return self.linear(silu(gate) * up, w, "ffn_down")
        logits = x @ w["ffn_gate_inp"].T
        top_k_threshold = np.sort(logits)[:, -self.metadata["expert_used_count"], None]
        gate, up, down = (w[f"ffn_{projection}_exps"].mT for projection in ("gate", "up", "down"))
        probabilities = softmax(np.where(logits >= top_k_threshold, logits, -np.inf), -1)
        return np.einsum("te,etk->tk", probabilities, silu(x @ gate) * (x @ up) @ down)

    def linear(self, x, w, name):
        return x @ w[name].T + w.get(f"{name}.bias", 0)
