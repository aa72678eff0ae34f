"""The public API, which the `quantlane` package re-exports."""

from quantlane.api.model import Model
from quantlane.api.outputs import Completion, Delta, ToolCallDelta
from quantlane.arrays import Array, QuantizedTensor, asarray
from quantlane.devices import list_devices, set_num_threads
from quantlane.errors import (
    ContextFullError,
    DeviceError,
    FormatError,
    GrammarError,
    MessageError,
    OutOfMemoryError,
    QuantlaneError,
)
from quantlane.files import open_gguf
from quantlane.formats import Run, block_format, list_formats
from quantlane.loading import load_model
from quantlane.ops import (
    argmax,
    depthwise_conv2d,
    dequantize,
    embedding,
    expert_linear,
    grouped_linear,
    linear,
    quantize,
    solve_triangular,
)
from quantlane.text import Tokenizer
from quantlane.text.chat.messages import ToolCall

__all__ = [
    "Array",
    "Completion",
    "ContextFullError",
    "Delta",
    "DeviceError",
    "FormatError",
    "GrammarError",
    "MessageError",
    "Model",
    "OutOfMemoryError",
    "QuantizedTensor",
    "QuantlaneError",
    "Run",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "argmax",
    "asarray",
    "block_format",
    "depthwise_conv2d",
    "dequantize",
    "embedding",
    "expert_linear",
    "grouped_linear",
    "linear",
    "list_devices",
    "list_formats",
    "load_model",
    "open_gguf",
    "quantize",
    "set_num_threads",
    "solve_triangular",
]
