"""Selection of a model's files from a repository or a directory, by filename."""

import math
import re
from collections.abc import Collection

from quantlane.files.shards import list_shard_names

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K")
# Approximate bits per weight to add to the number in a tag, keyed by the tag's suffix.
_EXTRA_BITS = {"XXS": 0.1, "XS": 0.3, "M": 0.8, "L": 1.0, "XL": 1.1, "1": 1.0}
# Auxiliary GGUF files: vision projectors and draft models.
_AUXILIARY_PATTERN = re.compile(r"mmproj|^(?:mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_TAG_PATTERN = re.compile(
    r"(?<![^-./_])(?:[IT]?Q\d\w*|B?F16|F32|[A-Z]{2}FP4\w*)(?=[-.])", re.IGNORECASE
)
# The configuration and tokenizer files that conversion reads.
_METADATA_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
# Additional chat templates and sentence-transformers modules.
_NESTED_FILE_PATTERN = re.compile(
    r"additional_chat_templates/.*|\d_\w+/(config\.json|model\.safetensors)"
)
PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")


def select_adapter_files(filenames: Collection[str], tag: str = "") -> list[str]:
    if set(PEFT_FILES) <= set(filenames) and tag in ("", *PEFT_FILES):
        return list(PEFT_FILES)
    return select_gguf_files(filenames, tag)


def select_model_files(filenames: Collection[str], tag: str = "") -> list[str]:
    """Return the files to download. `tag` is a quantization tag or the path of a model file."""
    if tag in filenames and not tag.lower().endswith(".gguf"):
        return select_safetensors_files(filenames) or select_gguf_files(filenames)
    return select_gguf_files(filenames, tag) or ([] if tag else select_safetensors_files(filenames))


def select_original_files(filenames: Collection[str], tag: str = "") -> list[str]:
    """Like `select_model_files`, but without a `tag`, prefer safetensors to GGUF files."""
    safetensors_files = [] if tag else select_safetensors_files(filenames)
    return safetensors_files or select_model_files(filenames, tag)


def select_gguf_files(filenames: Collection[str], tag: str = "") -> list[str]:
    """Return the shards of the GGUF model matching `tag`, or of the default model, or []."""
    model_files = _list_gguf_models(filenames)
    if tag in model_files:
        return list_shard_names(tag)
    if directory_files := [filename for filename in model_files if filename.startswith(f"{tag}/")]:
        return select_gguf_files(directory_files)
    for candidate_tag in [tag] if tag else _DEFAULT_TAGS:
        # Match at delimiters, so that F16 does not match BF16 and Q6_K does not match Q6_K_L.
        tag_pattern = re.compile(
            rf"(?<![^-./_]){re.escape(candidate_tag)}(?:[-.]|$)", re.IGNORECASE
        )
        if matching_file := next(filter(tag_pattern.search, model_files), None):
            return list_shard_names(matching_file)
    if tag or not model_files:
        return []
    target_bits = _estimate_bits_per_weight("Q4_K_M.gguf")
    nearest_file = min(
        model_files, key=lambda filename: abs(_estimate_bits_per_weight(filename) - target_bits)
    )
    return list_shard_names(nearest_file)


def list_gguf_tags(filenames: Collection[str]) -> list[str]:
    """Return the valid values of TAG in `owner/repo:TAG`."""
    model_files = _list_gguf_models(filenames)
    return sorted({(_TAG_PATTERN.findall(name) or [name])[-1] for name in model_files})


def select_safetensors_files(filenames: Collection[str]) -> list[str]:
    """Return the files of a transformers checkpoint, with the weights last, or []."""
    filenames = [filename for filename in filenames if not _is_apple_double_file(filename)]
    weight_files = [name for name in filenames if name.endswith(".safetensors") and "/" not in name]
    # Some repositories contain a duplicate of the weights, named consolidated.safetensors.
    weight_files = [name for name in weight_files if name.startswith("model")] or weight_files
    if not weight_files or "config.json" not in filenames:
        return []
    shard_names = sorted(
        {shard_name for filename in weight_files for shard_name in list_shard_names(filename)}
    )
    legacy_tokenizer_files = (
        () if "tokenizer.json" in filenames else ("vocab.json", "merges.txt", "vocab.txt")
    )
    nested_files = sorted(filter(_NESTED_FILE_PATTERN.fullmatch, filenames))
    metadata_files = [
        name for name in (*_METADATA_FILES, *legacy_tokenizer_files) if name in filenames
    ]
    return metadata_files + nested_files + shard_names


def _estimate_bits_per_weight(filename: str) -> float:
    """Estimate the bits per weight from the quantization tag in `filename`."""
    tag = (_TAG_PATTERN.findall(filename) or ["Q8_0"])[-1].upper()
    if re.search(r"_\d_\d$", tag):  # ggml no longer supports repacked formats like Q4_0_4_8.
        return math.inf
    return int(re.findall(r"\d+", tag)[0]) + _EXTRA_BITS.get(tag.rpartition("_")[2], 0.5)


def _is_apple_double_file(filename: str) -> bool:
    """Detect the `._` metadata files that macOS writes to archives and non-native file systems."""
    return filename.rpartition("/")[2].startswith("._")


def _list_gguf_models(filenames: Collection[str]) -> list[str]:
    return sorted(
        filename
        for filename in filenames
        if filename.lower().endswith(".gguf")
        and not (_is_apple_double_file(filename) or _is_auxiliary_file(filename.rpartition("/")[2]))
    )


def _is_auxiliary_file(filename: str) -> bool:
    # A filename with both "imatrix" and a tag is a quantized model, not an importance matrix.
    return bool(
        _AUXILIARY_PATTERN.search(filename)
        or ("imatrix" in filename.lower() and not _TAG_PATTERN.search(filename))
    )
