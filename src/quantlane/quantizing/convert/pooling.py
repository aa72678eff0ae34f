"""Converts the sentence-transformers modules or classifier of an embedding or reranking model."""

import json
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantlane.errors import FormatError
from quantlane.models.config.fields import Metadata
from quantlane.models.config.hf_config import HFConfig, get_int, get_section
from quantlane.models.encoder import PoolingFamily
from quantlane.models.layers.pooler import DENSE_LAYERS, POOLING_TYPE_RANK
from quantlane.models.weights.tensor_mapping import MappedTensor
from quantlane.quantizing.convert.checkpoint import Checkpoint
from quantlane.quantizing.convert.json_files import read_json
from quantlane.quantizing.convert.vocabulary import build_tokenizer_metadata
from quantlane.text.tokenizer.vocabulary import QUANTLANE_KEY_PREFIX

_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
# From the Qwen3-Reranker model card. The score is the probability of "yes" after this prompt.
_QWEN_RERANK_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class PoolingConverter:
    """Adds pooling metadata to the family. `tensor_factories` compute the derived tensors."""

    def __init__(
        self, model_directory: Path, config: HFConfig, family: PoolingFamily, checkpoint: Checkpoint
    ) -> None:
        self._model_directory = model_directory
        self._family = family
        self._checkpoint = checkpoint
        self.tensor_factories: dict[str, Callable[[], np.ndarray]] = {}
        self.metadata: Metadata = {}  # tokenizer keys only
        if token_type_count := family.metadata.get("token_type_count"):
            self.metadata["tokenizer.ggml.token_type_count"] = token_type_count
        if first_position := config.get("first_position"):
            end_position = first_position + family.max_position_embeddings
            read_position_rows = self._create_row_reader(
                "position_embd", end_position, np.arange(first_position, end_position)
            )
            self.tensor_factories["position_embd.weight"] = read_position_rows
        if config.get("is_causal") is False:
            family.metadata["attention.causal"] = False

        is_qwen3 = family.architecture == "qwen3"
        is_qwen_reranker = is_qwen3 and self._has_model_name("qwen3-reranker", config)
        if is_qwen_reranker:
            self.metadata["tokenizer.chat_template.rerank"] = _QWEN_RERANK_TEMPLATE
        if "ForSequenceClassification" in str(config.get("architectures")):
            self._add_classifier(config)
        elif is_qwen_reranker:
            tokens = build_tokenizer_metadata(model_directory, config)["tokenizer.ggml.tokens"]
            if not {"yes", "no"} <= set(tokens):
                raise FormatError(
                    f"{model_directory} is named as a reranker, but lacks 'yes' and 'no' tokens"
                )
            head_name = "output" if "lm_head.weight" in checkpoint else "token_embd"
            row_indices = [tokens.index("yes"), tokens.index("no")]
            read_head_rows = self._create_row_reader(head_name, family.vocab_size, row_indices)
            self._add_yes_no_classifier(read_head_rows)
        else:
            self._add_modules()
            for suffix in "weight", "bias":  # only a classifier uses BERT's pooler layer
                checkpoint.ignore_tensor(f"model.pooler.dense.{suffix}")
        if family.pooling_type:
            self._add_settings()
            # A Qwen reranker's prompt is the instruction in its template, and not a prefix.
            if not is_qwen_reranker and (prompt := self._read_default_prompt()):
                family.metadata["default_prompt"] = prompt

    def _has_model_name(self, name: str, config: HFConfig) -> bool:
        model_card_path = self._model_directory / "README.md"
        has_matching_title = (
            model_card_path.is_file()
            and f"\n# {name}".encode() in b"\n" + model_card_path.read_bytes().lower()
        )
        model_directory = self._model_directory.resolve()
        if model_directory.parent.name == "snapshots":
            model_directory = model_directory.parents[1]
        model_names = f"{model_directory.name} {config.get('_name_or_path')}".lower()
        return has_matching_title or name in model_names

    def _add_classifier(self, config: HFConfig) -> None:
        id_to_label = get_section(config, "id2label")
        label_count = len(id_to_label) or get_int(config, "num_labels", 2)
        labels = [str(id_to_label.get(str(i), f"LABEL_{i}")) for i in range(label_count)]
        self._family.metadata |= {
            "pooling_type": POOLING_TYPE_RANK,
            "classifier.output_labels": labels,
        }
        # llama.cpp applies a softmax, so add a zero row: softmax([score, 0])[0] == sigmoid(score).
        if self._family.is_causal and label_count == 1:
            read_score_row = self._create_row_reader("cls.output", 1, [0])
            self._add_yes_no_classifier(lambda: np.pad(read_score_row(), ((0, 1), (0, 0))))

    def _add_yes_no_classifier(self, tensor_factory: Callable[[], np.ndarray]) -> None:
        self._family.metadata |= {
            "pooling_type": POOLING_TYPE_RANK,
            "classifier.output_labels": ["yes", "no"],
        }
        self.tensor_factories["cls.output.weight"] = tensor_factory

    def _create_row_reader(
        self, name: str, row_count: int, row_indices: Any
    ) -> Callable[[], np.ndarray]:
        tensor = self._family.map_tensor(f"{name}.weight", (row_count, self._family.hidden_size))
        self._checkpoint.require_tensor(tensor)
        return partial(self._checkpoint.read_rows, tensor, np.asarray(row_indices))

    def _add_modules(self) -> None:
        path = self._model_directory / "modules.json"
        output_size = self._family.hidden_size
        try:
            entries = json.loads(path.read_bytes()) if path.is_file() else []
            modules = [
                (entry["type"].rpartition(".")[2], Path(entry["path"]).name) for entry in entries
            ]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise FormatError(f"{path} is not a list of modules: {error!r}") from None
        unused_dense_names = list(DENSE_LAYERS)
        no_op_modules = (("Transformer", 0), ("Normalize", len(modules) - 1))
        for module_index, (module_type, subdirectory) in enumerate(modules):
            if module_type == "Pooling" and not self._family.pooling_type:
                self._read_pooling_config(self._model_directory / subdirectory / "config.json")
            elif module_type == "Dense" and self._family.pooling_type and unused_dense_names:
                output_size = self._add_dense_layer(
                    unused_dense_names.pop(0), self._model_directory / subdirectory, output_size
                )
            elif (module_type, module_index) not in no_op_modules:
                raise FormatError(
                    f"modules.json: {module_type[:80]} as module {module_index} is not supported, "
                    "expected the order Transformer, Pooling, "
                    f"Dense (at most {len(DENSE_LAYERS)}), Normalize"
                )
        if output_size != self._family.hidden_size:
            self._family.metadata["embedding_length_out"] = output_size
        if any(
            "dense" in tensor_name and tensor_name not in self._family.portable_dense_tensors
            for tensor_name in self.tensor_factories
        ):
            message = "the Dense modules are supported, but llama.cpp cannot load such a file"
            warnings.warn(message, stacklevel=2)

    def _add_settings(self) -> None:
        """Store how sentence-transformers lowercases and truncates texts, and truncates vectors."""
        model_settings = read_json(self._model_directory / "config_sentence_transformers.json")
        if model_settings.get("truncate_dim"):
            self._family.metadata["truncate_dim"] = get_int(model_settings, "truncate_dim")
        settings = read_json(self._model_directory / "sentence_bert_config.json")
        if settings.get("do_lower_case"):
            self.metadata[f"{QUANTLANE_KEY_PREFIX}.do_lower_case"] = True
        tokenizer_config = read_json(self._model_directory / "tokenizer_config.json")
        max_length = settings.get("max_seq_length") or tokenizer_config.get("model_max_length")
        if max_length is None:
            return
        if type(max_length) not in (int, float) or not max_length >= 1:
            raise FormatError(f"max_seq_length is {max_length!r:.80}, expected a positive number")
        if max_length < self._family.trained_context_length:
            self._family.metadata["max_seq_length"] = int(max_length)

    def _read_default_prompt(self) -> str:
        path = self._model_directory / "config_sentence_transformers.json"
        settings = read_json(path)
        if (prompt_name := settings.get("default_prompt_name")) is None:
            return ""
        prompt = get_section(settings, "prompts").get(str(prompt_name))
        if prompt is None and prompt_name in ("query", "document"):
            return ""  # sentence-transformers defaults the "query" and "document" prompts to ""
        if not isinstance(prompt, str):
            raise FormatError(f"{path}: default_prompt_name {prompt_name!r:.80} is not in prompts")
        return prompt

    def _read_pooling_config(self, path: Path) -> None:
        if not (settings := read_json(path)):
            raise FormatError(f"{path} is missing: download the model again")
        legacy_mode_keys = [
            name
            for name, is_enabled in settings.items()
            if name.startswith("pooling_mode_") and is_enabled
        ]
        modes = settings.get("pooling_mode") or [name.split("_", 2)[2] for name in legacy_mode_keys]
        mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
        mode = {"mean_tokens": "mean", "cls_token": "cls"}.get(mode, mode)
        if mode not in _POOLING_TYPES:
            raise FormatError(
                f"{path}: pooling by {mode[:80]!r} is not supported, "
                f"expected one of {', '.join(_POOLING_TYPES)}"
            )
        excludes_prompt = not settings.get("include_prompt", True) and mode != "lasttoken"
        if excludes_prompt and self._read_default_prompt():
            raise FormatError(
                f"{path}: include_prompt = false with a default prompt is not supported"
            )
        self._family.metadata["pooling_type"] = _POOLING_TYPES[mode]

    def _add_dense_layer(self, name: str, module_directory: Path, in_features: int) -> int:
        settings = read_json(module_directory / "config.json")
        weights = Checkpoint(module_directory, {})
        out_features = get_int(settings, "out_features")
        activation = str(settings.get("activation_function") or "Tanh").rpartition(".")[2]
        if activation not in ("Identity", "Tanh") or settings.get("use_residual"):
            raise FormatError(
                f"{module_directory}: expected activation_function Identity or Tanh "
                f"(got {activation[:80]}) and no use_residual"
            )
        self._family.metadata |= {f"{name}_feat_in": in_features, f"{name}_feat_out": out_features}
        self._family.metadata[f"{name}_tanh"] = activation == "Tanh"
        shapes: dict[str, tuple[int, ...]] = {"weight": (out_features, in_features)}
        if "linear.bias" in weights:
            shapes["bias"] = (out_features,)
        for suffix, shape in shapes.items():
            weights.require_tensor(tensor := MappedTensor(name, f"linear.{suffix}", shape))
            self.tensor_factories[f"{name}.{suffix}"] = partial(weights.read_tensor, tensor)
        return out_features
