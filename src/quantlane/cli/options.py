"""Arguments and options shared by several subcommands."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Argument, Option

from quantlane.api.model import Model
from quantlane.cli.progress_indicator import ProgressIndicator
from quantlane.devices import set_num_threads
from quantlane.engine.config import EngineConfig
from quantlane.files import GGUFFile
from quantlane.loading import load_model
from quantlane.loading.capacity import MaxMemory

ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file, a safetensors directory, or a hub repository: owner/repo[:Q4_K_M].",
    ),
]
DeviceName = Annotated[
    str,
    Option(
        "--device",
        help="cpu, cuda[:N], vulkan[:N], webgpu[:N], opencl[:N] or auto. Several: cuda:0,cuda:1.",
    ),
]
MemoryLimits = Annotated[
    str | None,
    Option(
        help="The memory limit per device: 8GiB, or cuda:0=8GiB,cpu=16GiB. [default: free memory]"
    ),
]
ThreadCount = Annotated[
    int | None, Option("--threads", "-t", min=1, max=1024, help="CPU threads. [default: all cores]")
]
ContextLength = Annotated[
    int | None,
    Option(
        "--context",
        "-c",
        min=1,
        help="Maximum tokens of prompt plus output. [default: 4096, or the model's limit]",
    ),
]
CacheFormat = Annotated[str, Option(help="The KV cache format: F16, Q8_0 or Q4_0.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Force = Annotated[bool, Option("--force", help="Overwrite OUTPUT if it exists.")]


@dataclasses.dataclass
class LoadFlags:
    """The options of `load_model`, except `context`, whose default depends on the subcommand."""

    device: DeviceName = "auto"
    threads: ThreadCount = None
    precision: Annotated[str, Option(help="fast, or exact (unquantized activations).")] = (
        EngineConfig.precision
    )
    chunk: Annotated[int, Option(min=1, help="Maximum prefill tokens per step.")] = (
        EngineConfig.token_budget
    )
    max_batch: Annotated[int, Option(min=1, help="Maximum sequences per step.")] = (
        EngineConfig.max_batch
    )
    cache_tokens: Annotated[
        int | None,
        Option(min=1, help="Total KV cache capacity in tokens. [default: limited by memory]"),
    ] = None
    cache_format: CacheFormat = EngineConfig.cache_format
    max_memory: MemoryLimits = None
    draft: Annotated[
        str | None, Option(help="Speculative decoding: ngram, mtp, or a draft model.")
    ] = None

    def load_model(
        self, model: str | GGUFFile, context_length: int | None, **extra_options: Any
    ) -> Model:
        options = dataclasses.asdict(self) | extra_options
        options["max_memory"] = parse_max_memory_flag(self.max_memory)
        if thread_count := options.pop("threads"):
            set_num_threads(thread_count)
        with ProgressIndicator("Loading the weights") as indicator:
            return load_model(model, context=context_length, progress=indicator.update, **options)


def parse_max_memory_flag(text: str | None) -> MaxMemory:
    if text is None or "=" not in text:
        return text
    pairs = (item.partition("=") for item in text.split(","))
    return {device_name.strip(): size for device_name, _, size in pairs}


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expand each dataclass parameter of `command` into one option per field.

    typer has no other way to share a group of options between commands.
    """
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        parameter.name: parameter.annotation
        for parameter in parameters
        if dataclasses.is_dataclass(parameter.annotation)
    }

    @wraps(command)
    def invoke_command(**flags: Any) -> None:
        for name, group_class in groups.items():
            flags[name] = group_class(
                **{field.name: flags.pop(field.name) for field in dataclasses.fields(group_class)}
            )
        command(**flags)

    flattened_parameters = [
        flag.replace(kind=flag.KEYWORD_ONLY)
        for parameter in parameters
        for flag in (
            inspect.signature(parameter.annotation).parameters.values()
            if parameter.name in groups
            else [parameter]
        )
    ]
    invoke_command.__annotations__ = {flag.name: flag.annotation for flag in flattened_parameters}
    setattr(invoke_command, "__signature__", inspect.Signature(flattened_parameters))  # noqa: B010
    return invoke_command
