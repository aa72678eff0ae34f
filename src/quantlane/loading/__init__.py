"""Loads a `Model` from a path or a repository name. Every source is converted to GGUF first."""

import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack

from quantlane.api.generation import ProgressCallback
from quantlane.api.model import Model
from quantlane.engine.config import EngineConfig
from quantlane.errors import OutOfMemoryError, format_size
from quantlane.files import GGUFFile, locate, open_gguf
from quantlane.loading.builder import build_model
from quantlane.loading.capacity import DeviceSpec, MaxMemory, parse_memory_limits, resolve_devices
from quantlane.loading.draft_model import DraftModelLoader
from quantlane.loading.dry_run import precompile_kernels
from quantlane.loading.plan import ModelSpec
from quantlane.loading.planner import plan_placement
from quantlane.models.weights.placement import Placement
from quantlane.quantizing.convert import open_cached_conversion


def open_model(model: str | os.PathLike[str]) -> GGUFFile:
    """Open the GGUF file of a path or a hub repository, downloading and converting if necessary."""
    path = locate(model)
    return open_cached_conversion(path) if path.is_dir() else open_gguf(path)


def load_model(
    model: str | os.PathLike[str] | GGUFFile,
    device: DeviceSpec = "auto",
    context: int | None = EngineConfig.context,
    precision: str = EngineConfig.precision,
    *,
    chunk: int = EngineConfig.token_budget,
    max_batch: int = EngineConfig.max_batch,
    cache_tokens: int | None = EngineConfig.cache_tokens,
    cache_format: str = EngineConfig.cache_format,
    max_memory: MaxMemory = None,
    draft: str | os.PathLike[str] | None = EngineConfig.draft,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    progress: ProgressCallback | None = None,
) -> Model:
    """Load a GGUF file, a directory of safetensors, or a hub repository (`owner/repo[:Q4_K_M]`).

    `context` limits the tokens of a prompt and its output: by default to 4096, or to the trained
    context length if that is less. A step holds up to `max_batch` sequences, and prefills up to
    `chunk` tokens. Offloading can lower that token budget to save memory, or raise it up to eight
    times to amortize transfers. The KV cache, in F16, Q8_0 or Q4_0, grows up to `cache_tokens` over
    all sequences, or as far as memory allows.

    Several devices, as in "cuda:0,cuda:1", split the layers. Weights that do not fit on a GPU are
    offloaded to the host, and experts that do not fit there are read from the file. `max_memory`
    limits each device, as "8GiB" or as {"cuda:0": "8GiB", "cpu": "16GiB"}.

    `draft` enables speculative decoding: "ngram", "mtp" or the name of a smaller model.
    `adapters` maps names to LoRA adapters in PEFT's or llama.cpp's format; a request selects one.
    `progress(done, total)` counts the bytes of the matrices as they load.
    """
    config = EngineConfig(
        context=context,
        precision=precision,
        token_budget=chunk,
        max_batch=max_batch,
        cache_tokens=cache_tokens,
        cache_format=cache_format,
        draft=draft,
    )
    if not isinstance(adapters := adapters or {}, Mapping) or not all(
        isinstance(name, str) and isinstance(path, str | os.PathLike)
        for name, path in adapters.items()
    ):
        raise TypeError(
            'adapters must map names to paths, like {"name": "path/to/adapter"}, '
            f"got {adapters!r:.80}"
        )
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function, not {type(progress).__name__}")
    placement = Placement.from_devices(*resolve_devices(device))
    memory_limits = parse_memory_limits(max_memory, placement.devices)
    with ExitStack() as open_files:
        file = model if isinstance(model, GGUFFile) else open_files.enter_context(open_model(model))
        plan = ModelSpec(file, config).create_plan(placement)
        if adapters:
            plan = plan.with_adapters(adapters)
        draft_loader = None
        if config.draft_model is not None:
            draft_file = open_files.enter_context(open_model(config.draft_model))
            draft_loader = DraftModelLoader(draft_file, plan)
        plan, memory_budget = plan_placement(plan, memory_limits, draft_loader)
        trained_length = plan.decoder.trained_context_length
        if plan.state_spec.context_length > trained_length:
            warnings.warn(
                f"context is {plan.state_spec.context_length}, but the model was trained for "
                f"{trained_length} tokens: output quality degrades beyond that",
                stacklevel=2,
            )
        precompile_kernels(plan)
        try:
            proposer = draft_loader.load_proposer() if draft_loader else None
            return build_model(plan, memory_budget, proposer, progress)
        except (MemoryError, OutOfMemoryError) as error:
            raise OutOfMemoryError(
                f"the model does not fit on {plan.decoder.device}, whose free memory was unknown "
                f"or has shrunk: it needs {format_size(plan.nbytes)}. Set max_memory to the "
                "available memory"
            ) from error
