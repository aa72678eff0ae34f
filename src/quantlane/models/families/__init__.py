"""The registry of model architectures, each of which is defined in a module of this package."""

from collections.abc import Mapping

from quantlane.devices import Device
from quantlane.errors import FormatError
from quantlane.files import GGUFFile
from quantlane.models.decoder import Decoder
from quantlane.models.families import (
    bert,
    deepseek2,
    gemma3,
    gemma4,
    gemma_embedding,
    glm4moe,
    gpt_oss,
    granite,
    granitehybrid,
    lfm2,
    llama,
    mistral3,
    nemotron_h,
    nomic_bert,
    phi3,
    qwen,
    qwen3next,
    qwen3vl,
    qwen4exp,
    qwen35,
    smollm3,
)
from quantlane.models.family import Family
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.placement import Placement

FAMILIES: dict[str, type[Family]] = {}  # keyed by GGUF's `general.architecture`
MODEL_TYPES: dict[str, type[Family]] = {}  # keyed by config.json's `model_type`


def register(*families: type[Family]) -> None:
    """Register each class under its own `architecture` and `model_types`, not inherited ones."""
    for family in families:
        if "architecture" in vars(family):
            FAMILIES[family.architecture] = family
        MODEL_TYPES.update(dict.fromkeys(vars(family).get("model_types", ()), family))


register(llama.Llama, llama.Mistral, llama.Ministral, llama.Mixtral)
register(mistral3.Mistral3, phi3.Phi3, smollm3.SmolLM3)
register(granite.Granite, granite.GraniteMoe)
register(qwen.Qwen2, qwen.Qwen3, qwen.Qwen3Moe, qwen3vl.Qwen3VL, qwen3vl.Qwen3VLMoe)
register(qwen35.Qwen35, qwen35.Qwen35Moe)
register(gemma3.Gemma3, gemma4.Gemma4, gemma4.Gemma4Unified)
register(gpt_oss.GptOss, gpt_oss.OllamaGptOss)
register(deepseek2.DeepSeekV3, deepseek2.DeepSeekV2, deepseek2.Glm47Flash, deepseek2.Glm4MoeLite)
register(glm4moe.Glm4Moe, qwen3next.Qwen3Next, qwen4exp.Qwen4Exp, lfm2.Lfm2)
register(granitehybrid.GraniteHybrid, nemotron_h.NemotronH, nemotron_h.NemotronHMoe)
register(bert.Bert, bert.Roberta, bert.XlmRoberta)
register(nomic_bert.NomicBert, gemma_embedding.GemmaEmbedding)

# Families that share another family's name, and are identified by a setting or a metadata key.
_FAMILIES_BY_MARKER_KEY: dict[tuple[str, str], type[Family]] = {
    ("gemma3_text", "use_bidirectional_attention"): gemma_embedding.GemmaEmbedding,
    ("gemma3", "gemma3.pooling_type"): gemma_embedding.OllamaGemmaEmbedding,
}


def find_family_by_marker(name: str, values: Mapping[str, object]) -> type[Family] | None:
    return next(
        (
            family
            for (family_name, marker_key), family in _FAMILIES_BY_MARKER_KEY.items()
            if family_name == name and values.get(marker_key)
        ),
        None,
    )


def validate_architecture(file: GGUFFile) -> str:
    architecture = file.metadata.get("general.architecture")
    if file.metadata.get("general.type") == "adapter":
        raise FormatError("general.type = 'adapter': the file is an adapter, expected a model")
    if not isinstance(architecture, str) or architecture not in FAMILIES:
        raise FormatError(
            f"the architecture {repr(architecture)[:80]} is not supported: "
            f"expected one of {', '.join(FAMILIES)}"
        )
    for name in file.metadata:
        if name.startswith("prism.hadamard."):  # the weights are stored Hadamard-transformed
            raise FormatError(f"metadata key {name!r} is not supported")
    return architecture


def resolve_family(file: GGUFFile) -> Family:
    architecture = validate_architecture(file)
    family_class = find_family_by_marker(architecture, file.metadata) or FAMILIES[architecture]
    return family_class.from_file(file)


def plan_model(
    file: GGUFFile,
    device_or_placement: Device | Placement,
    precision: str = "fast",
    use_mtp: bool = False,
) -> tuple[Decoder, WeightLoader]:
    """Validate `file` and build its model, which can run after the returned loader's `load()`."""
    family = resolve_family(file)
    if family.head_dim % 8 or not 0 < family.head_dim <= 512:
        raise FormatError(
            f"attention.key_length = {family.head_dim} is not supported, "
            "expected a positive multiple of 8 up to 512"
        )
    placement = (
        device_or_placement
        if isinstance(device_or_placement, Placement)
        else Placement.from_devices(device_or_placement)
    )
    weights = WeightLoader(file, family, placement, precision)
    decoder = family.build_model(weights)
    if use_mtp:
        decoder.mtp_head = family.build_mtp_head(weights)
    family.validate_undeclared_keys()
    weights.validate_all_used()
    return decoder, weights
