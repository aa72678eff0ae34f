"""Embedding models and rerankers, which transformers builds without an LM head."""

from typing import Any

import torch
from torch import nn

from quantlane.models.config.hf_config import HFConfig
from quantlane.models.family import Family
from quantlane.models.layers.pooler import DENSE_LAYERS, Pooler
from quantlane.models.weights.tensor_mapping import MappedTensor
from quantlane.torch.pretrained.weights import LayerBuilder


def select_pooling_class(family: Family, pooler: Pooler | None) -> tuple[str, HFConfig] | None:
    """Return the transformers auto class name and extra settings, or None for a causal LM."""
    if pooler is None or (family.is_causal and not pooler.pooling):
        return None
    settings: HFConfig = {} if family.is_causal else {"is_causal": False}
    if not pooler.labels:
        return "AutoModel", settings
    settings["id2label"] = dict(enumerate(pooler.labels))
    return "AutoModelForSequenceClassification", settings


def configure_pooling_model(hf_model: Any, family: Family, builder: LayerBuilder) -> None:
    """Adapt parameter names to the class of `hf_model`, and add dense layers and id buffers."""
    base_model = hf_model.base_model
    prefix = "" if base_model is hf_model else f"{hf_model.base_model_prefix}."
    builder.skip_tensor("output.weight")
    for name, tensor in builder.tensors.items():
        if tensor.parameter_name.startswith("model."):
            parameter_name = prefix + tensor.parameter_name.removeprefix("model.")
            builder.tensors[name] = tensor._replace(parameter_name=parameter_name)
    if base_model is hf_model:
        hf_model.pooler = None
        hf_model.dense = nn.Sequential()
    for name in DENSE_LAYERS:
        if shape := builder.get_shape(f"{name}.weight"):
            hf_model.dense.append(builder.build_linear(MappedTensor(f"{name}.weight", name, shape)))
            hf_model.dense.extend([nn.Tanh()] * getattr(family, f"{name}_tanh"))
    if hasattr(base_model, "embeddings"):
        positions = torch.arange(family.max_position_embeddings, device=builder.device)[None]
        base_model.embeddings.position_ids = positions
        base_model.embeddings.token_type_ids = 0 * positions
