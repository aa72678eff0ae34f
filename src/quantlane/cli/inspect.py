"""`quantlane inspect`: report a model's metadata, memory requirements and support status."""

import json
import math
from collections import defaultdict
from typing import Any

from quantlane.cli.options import (
    AsJson,
    CacheFormat,
    ContextLength,
    DeviceName,
    MemoryLimits,
    ModelName,
    parse_max_memory_flag,
)
from quantlane.cli.terminal import format_placement, print_diagnostic, print_table
from quantlane.devices import Device
from quantlane.engine.config import EngineConfig
from quantlane.errors import DeviceError, FormatError, format_size
from quantlane.files import GGUFFile, TensorInfo, open_gguf
from quantlane.files.hub import locate_headers
from quantlane.loading.capacity import parse_memory_limits, resolve_devices
from quantlane.loading.plan import ModelSpec
from quantlane.loading.planner import plan_placement
from quantlane.models.weights.placement import Placement
from quantlane.quantizing.convert import CACHED_FORMAT
from quantlane.text import Tokenizer


def inspect(
    model: ModelName,
    context: ContextLength = None,
    cache_format: CacheFormat = EngineConfig.cache_format,
    as_json: AsJson = False,
    device: DeviceName = "auto",
    max_memory: MemoryLimits = None,
) -> None:
    """Show a model's architecture, formats, memory use, device placement and support status."""
    config = EngineConfig(context=context, cache_format=cache_format)
    devices = resolve_devices(device)
    memory_limits = parse_memory_limits(parse_max_memory_flag(max_memory), devices)
    with _open_model_file(model) as file:
        spec = ModelSpec(file, config)
        report = _summarize_file(file)
        report |= _check_model_support(spec, Placement.from_devices(*devices), memory_limits)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_table(_build_table_rows(report))


def _open_model_file(model: str) -> GGUFFile:
    path, headers = locate_headers(model)
    if not path.is_dir():
        return open_gguf(path)
    from quantlane.quantizing.convert.sources import ConversionPreview  # gguf is slow to import

    print_diagnostic(f"showing the safetensors checkpoint as converted to {CACHED_FORMAT}", "note")
    return ConversionPreview(path, CACHED_FORMAT, headers)


def _summarize_file(file: GGUFFile) -> dict[str, Any]:
    def get_metadata(key: str, expected_type: type) -> Any:
        value = file.metadata.get(key)
        return value if type(value) is expected_type else None

    tensors_by_format: defaultdict[str, list[TensorInfo]] = defaultdict(list)
    for tensor in file.tensors.values():
        tensors_by_format[tensor.format].append(tensor)
    format_summaries = {
        name: _summarize_tensors(tensors) for name, tensors in tensors_by_format.items()
    }
    architecture = get_metadata("general.architecture", str)
    return {
        "path": str(file.path),
        "name": get_metadata("general.name", str),
        "architecture": architecture,
        "layers": get_metadata(f"{architecture}.block_count", int),
        "experts": get_metadata(f"{architecture}.expert_count", int),
        "context_length": get_metadata(f"{architecture}.context_length", int),
        "chat_template": bool(get_metadata("tokenizer.chat_template", str)),
        **_summarize_tensors(list(file.tensors.values())),
        "formats": dict(sorted(format_summaries.items(), key=lambda item: -item[1]["bytes"])),
    }


def _summarize_tensors(tensors: list[TensorInfo]) -> dict[str, Any]:
    parameter_count = sum(math.prod(tensor.shape) for tensor in tensors)
    nbytes = sum(tensor.nbytes for tensor in tensors)
    return {
        "tensors": len(tensors),
        "parameters": parameter_count,
        "bytes": nbytes,
        "bits_per_weight": round(8 * nbytes / max(parameter_count, 1), 2),
    }


def _check_model_support(
    spec: ModelSpec, initial_placement: Placement, memory_limits: dict[Device, float]
) -> dict[str, Any]:
    memory_report = None
    error_message = None
    placement = None
    placement_error = None
    try:
        plan = spec.create_plan(initial_placement)
        state_spec = plan.state_spec
        memory_report = {
            "context": state_spec.context_length,
            "weights": plan.weights.nbytes,
            "cache": state_spec.nbytes,
            "total": plan.nbytes,
            "per_token": state_spec.kv_bytes_per_token,
            "per_sequence": state_spec.recurrent_state_bytes,
        }
        try:
            placement = plan_placement(plan, memory_limits)[0].weight_bytes_by_device
        except DeviceError as error:
            placement_error = str(error)
        Tokenizer.from_gguf(spec.file)
    except FormatError as error:
        error_message = str(error).removeprefix(f"cannot run {spec.file.path}: ")
        error_message += "; only token id input from Python is supported" if memory_report else ""
    report = {"memory": memory_report, "placement": placement, "no_room": placement_error}
    return report | {"runnable": error_message is None, "problem": error_message}


def _build_table_rows(report: dict[str, Any]) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [("file", report["path"])]
    for key in "name", "architecture", "layers", "experts", "context_length":
        if report[key]:
            rows.append((key.replace("_", " "), report[key]))
    size_text = f"{format_size(report['bytes'])}, {report['bits_per_weight']:.2f} bits per weight"
    rows += [
        ("chat template", "yes" if report["chat_template"] else "no"),
        ("parameters", f"{report['parameters']:,}"),
        ("size", size_text),
    ]
    for format_index, (format_name, format_summary) in enumerate(report["formats"].items()):
        byte_fraction = format_summary["bytes"] / max(report["bytes"], 1)
        tensor_count = format_summary["tensors"]
        text = (
            f"{format_name:<8}{byte_fraction:6.1%} of the bytes, in {tensor_count} of the tensors"
        )
        rows.append(("" if format_index else "formats", text))
    if memory_report := report["memory"]:
        total_size_text = format_size(memory_report["total"])
        cache_size_text = format_size(memory_report["cache"])
        cache_text = f"{cache_size_text} for a context length of {memory_report['context']}"
        rows.append(("memory", f"{total_size_text}, including {cache_text}"))
        cache_cost_text = f"{format_size(memory_report['per_token'])} per token"
        if state_bytes := memory_report["per_sequence"]:
            cache_cost_text += f", and {format_size(state_bytes)} of recurrent state per sequence"
        rows.append(("KV cache", cache_cost_text))
        rows.append(("placement", report["no_room"] or format_placement(report["placement"])))
    return [*rows, ("runs", "yes" if report["runnable"] else f"no: {report['problem']}")]
