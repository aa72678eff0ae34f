"""Builds a transformers model on the meta device, then loads packed GGUF weights into it."""

import math
import os
from typing import Any

import torch
from torch import nn

from quantlane.devices import get_device
from quantlane.errors import FormatError
from quantlane.files import GGUFFile
from quantlane.loading import open_model
from quantlane.models.families import plan_model, resolve_family
from quantlane.models.family import Family
from quantlane.ops.call import FLOAT_DTYPES
from quantlane.ops.matmul.dispatch import is_exact_precision
from quantlane.text import Tokenizer
from quantlane.torch.modules import PackedModule
from quantlane.torch.pretrained.layers import GLU, ClampedGLU, PackedMixture
from quantlane.torch.pretrained.pooling import configure_pooling_model, select_pooling_class
from quantlane.torch.pretrained.weights import LayerBuilder
from quantlane.torch.storage import resolve_device
from quantlane.torch.threads import use_torch_threads


def from_pretrained(
    model: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    *,
    dtype: torch.dtype = torch.float32,
    precision: str = "fast",
    attn_implementation: str | None = None,
) -> Any:
    """Load a transformers language model, encoder or classifier with packed weight matrices.

    `model` is a GGUF file, a safetensors directory or a hub repository, as for `ql.load_model`.
    `device="auto"` selects a CUDA device if one is available.
    `dtype` applies to activations, norms and biases.
    """
    import transformers

    is_exact_precision(precision)
    if dtype not in [getattr(torch, name) for name in FLOAT_DTYPES]:
        raise TypeError(f"dtype must be torch's float32, float16 or bfloat16, not {dtype!r}")
    if device == "auto":  # CUDA is the only GPU backend shared with torch
        use_cuda = torch.cuda.is_available() and get_device("auto").name.startswith("cuda")
        device = "cuda" if use_cuda else "cpu"
    torch_device = resolve_device(device)
    with open_model(model) as file, use_torch_threads():
        try:
            # Validates the file without loading any matrix.
            decoder, loader = plan_model(file, get_device("cpu"))
            family = resolve_family(file).variant().from_file(file)
            settings: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None}
            settings |= family.to_config() | _get_special_token_ids(file)
            settings |= {"vocab_size": decoder.vocab_size, "pad_token_id": None}
            settings["tie_word_embeddings"] = "output.weight" not in file.tensors
            pooling_spec = select_pooling_class(family, decoder.pooler)
            auto_class_name, extra_settings = pooling_spec or ("AutoModelForCausalLM", {})
            if pooling_spec:  # classifiers locate the last token by the padding id
                pad_token_id = file.metadata.get("tokenizer.ggml.padding_token_id")
                extra_settings["pad_token_id"] = pad_token_id
                # Some config classes reject a list of EOS ids.
                extra_settings["eos_token_id"] = (settings["eos_token_id"] or [None])[0]
            config = transformers.AutoConfig.for_model(**settings | extra_settings)
            with torch.device("meta"):
                hf_model = getattr(transformers, auto_class_name).from_config(
                    config, dtype=dtype, attn_implementation=attn_implementation
                )
            builder = LayerBuilder(loader, family, torch_device, dtype, precision)
            if pooling_spec:
                configure_pooling_model(hf_model, family, builder)
            _load_weights(hf_model, family, builder)
            if getattr(hf_model.base_model, "rotary_emb", None):
                rotary_embedding = _build_rotary_embedding(hf_model, family, file)
                hf_model.base_model.rotary_emb = rotary_embedding.to(torch_device)
            _validate_no_meta_tensors(hf_model)
        except FormatError as error:
            raise FormatError(f"cannot load {file.path}: {error}") from None
    hf_model.name_or_path = hf_model.config.name_or_path = os.fspath(model)
    # Tied layers already share a Storage, so disable transformers' parameter tying.
    hf_model._tied_weights_keys = {}
    hf_model.all_tied_weights_keys = {}
    return hf_model.eval()


def _get_special_token_ids(file: GGUFFile) -> dict[str, Any]:
    if not file.metadata.get("tokenizer.ggml.tokens"):
        return {}
    tokenizer = Tokenizer(file.metadata)
    eos_token_ids = sorted(
        tokenizer.end_ids, key=lambda token_id: (token_id != tokenizer.eos_id, token_id)
    )
    return {"bos_token_id": tokenizer.bos_id, "eos_token_id": eos_token_ids or None}


def _load_weights(hf_model: Any, family: Family, builder: LayerBuilder) -> None:
    # Repacking needs a temporary copy of a matrix. Loading the largest first lowers peak memory.
    for tensor in sorted(builder.tensors.values(), key=lambda tensor: -math.prod(tensor.shape)):
        module_path, _, attribute = tensor.parameter_name.rpartition(".")
        layer = hf_model.get_submodule(module_path)
        if tensor.half_index is not None or tensor.name.endswith("up_exps.weight"):
            continue  # loaded together with `down_proj`
        if tensor.row_segments:
            concatenated_linear = builder.build_concatenated_linear(tensor.parameter_name)
            hf_model.set_submodule(module_path, concatenated_linear)
        elif len(tensor.shape) == 3:
            names = [tensor.name.replace("down", stem) for stem in ("gate", "up", "down")]
            *gate, up, down = (
                builder.build_experts(builder.tensors[name])
                for name in names
                if name in builder.tensors
            )
            glu_class = ClampedGLU if family.activation == "clamped_swiglu" else GLU
            moe = PackedMixture(gate[0] if gate else None, up, down, glu_class(layer))
            hf_model.set_submodule(module_path, moe)
        elif isinstance(layer, nn.Embedding):
            # Gemma applies its embedding scale inside the embedding module.
            embedding_scale = getattr(layer, "scalar_embed_scale", 1.0)
            hf_model.set_submodule(module_path, builder.build_embedding(tensor, embedding_scale))
        elif isinstance(layer, nn.Linear) and attribute == "weight" and layer.out_features > 1:
            # build_linear also loads the bias, if the file has one.
            hf_model.set_submodule(module_path, builder.build_linear(tensor))
        elif attribute in layer._parameters and not isinstance(layer, PackedModule):
            values = builder.load_parameter(tensor)
            shape = getattr(getattr(layer, attribute), "shape", values.shape)
            setattr(layer, attribute, nn.Parameter(values.reshape(shape)))
        elif attribute in layer._buffers:
            setattr(layer, attribute, builder.load_parameter(tensor))
    for name, value in family.get_constants().items():
        module_path, _, attribute = name.rpartition(".")
        if type(value) is list:
            value = torch.tensor([*map(int, value)], device=builder.device)
        setattr(hf_model.get_submodule(module_path), attribute, value)
    builder.validate_all_used()


def _validate_no_meta_tensors(hf_model: Any) -> None:
    for name, value in (*hf_model.named_parameters(), *hf_model.named_buffers()):
        if value.is_meta:
            raise FormatError(
                f"this transformers version requires {name!r}, which is not in the file"
            )


def _build_rotary_embedding(hf_model: Any, family: Family, file: GGUFFile) -> Any:
    """Build the RoPE module. Llama 3.1 files store per-frequency divisors, not scaling settings."""
    rotary_embedding = type(hf_model.base_model.rotary_emb)(hf_model.config)
    if "attention_factor" not in hf_model.config.rope_parameters and family.rope_type != "yarn":
        scale_attributes = {"attention_scaling", "full_attention_attention_scaling"}
        for name in vars(rotary_embedding).keys() & scale_attributes:
            vars(rotary_embedding)[name] *= family.rope_magnitude
    if "rope_freqs.weight" in file.tensors:
        for name, frequencies in rotary_embedding.named_buffers():
            if not name.startswith("sliding"):
                frequencies /= torch.tensor(file.read("rope_freqs.weight")).flatten()
    return rotary_embedding
