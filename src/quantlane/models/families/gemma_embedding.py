"""EmbeddingGemma: Gemma 3 with bidirectional attention, and two dense layers after pooling."""

from typing import Self

from quantlane.files import GGUFFile
from quantlane.models.config.fields import choice
from quantlane.models.config.hf_config import HFConfig
from quantlane.models.encoder import PoolingFamily
from quantlane.models.families.gemma3 import Gemma3


class GemmaEmbedding(Gemma3, PoolingFamily):
    architecture = "gemma-embedding"
    config_supported = Gemma3.config_supported | {"use_bidirectional_attention": (True,)}
    portable_dense_tensors = ("dense_2.weight", "dense_3.weight")

    is_causal = choice("attention.causal", False)

    def to_config(self) -> HFConfig:
        return super().to_config() | {"use_bidirectional_attention": True}


class OllamaGemmaEmbedding(GemmaEmbedding):
    """Early Ollama files, which have the architecture `gemma3` and no keys for the dense layers."""

    aliases = {"dense_2": "dense.0", "dense_3": "dense.1"}

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        for name, stored_name in cls.aliases.items():
            if (dense_info := file.tensors.get(f"{stored_name}.weight")) and dense_info.shape:
                family.metadata.setdefault(f"{name}_feat_out", dense_info.shape[0])
        return family
