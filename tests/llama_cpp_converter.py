"""Runs `convert_hf_to_gguf.py` from a checkout of llama.cpp."""

import os
import subprocess
import sys

import pytest

# Omit the vocabulary, because the converter recognizes only published tokenizers, by hash.
CONVERSION_SCRIPT = """
import sys
sys.path[:0] = ".", "gguf-py"
import conversion, convert_hf_to_gguf
from conversion.base import ModelBase, TextModel
from conversion.granite import GraniteHybridModel

prepare_metadata = TextModel.prepare_metadata
def prepare_without_vocabulary(self, vocab_only):
    self.set_vocab = self._set_vocab_none
    prepare_metadata(self, vocab_only)
TextModel.prepare_metadata = prepare_without_vocabulary

from conversion.gemma import Gemma3Model
# Gemma3Model truncates the token embedding to the tokenizer's size, but not the per-layer one.
modify_gemma_tensors = Gemma3Model.modify_tensors
Gemma3Model.modify_tensors = lambda self, values, name, layer: (
    TextModel.modify_tensors if "embed_tokens" in name else modify_gemma_tensors
)(self, values, name, layer)
load_hparams = ModelBase.load_hparams
# The converter does not support the layer type names of transformers 5.
def load_legacy_hparams(*arguments, **options):
    config = load_hparams(*arguments, **options)
    if "mlp" in config.get("layers_block_type", ()):
        config["hybrid_override_pattern"] = "M*-M"
        del config["num_experts_per_tok"], config["n_routed_experts"]
    if "indexed_attention" in config.get("layer_types", ()):
        config["layer_types"][1] = "full_attention"
    return config
ModelBase.load_hparams = staticmethod(load_legacy_hparams)
GraniteHybridModel.get_attn_layers = lambda self: [1]

for directory, output in zip(sys.argv[1::2], sys.argv[2::2]):
    sys.argv = ["convert", directory, "--outfile", output, "--outtype", "f32"]
    sys.argv += ["--no-mtp"] * ("qwen" in directory and "predicting" not in directory)
    convert_hf_to_gguf.main()
"""


def convert_with_llama_cpp(outputs):
    """Convert checkpoints. `outputs` maps each checkpoint directory to its GGUF output path."""
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("set LLAMA_CPP_SOURCE to a checkout of llama.cpp")
    command = [
        sys.executable,
        "-B",
        "-c",
        CONVERSION_SCRIPT,
        *(path for pair in outputs.items() for path in pair),
    ]
    subprocess.run(command, cwd=os.environ["LLAMA_CPP_SOURCE"], check=True)
