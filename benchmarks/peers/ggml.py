"""ggml's kernels and quantizers, through ctypes. Shapes are in NumPy's order.

    with ggml.mul_mat(ggml.quantize(w, "Q4_K"), "Q4_K", x, copies=8, threads=2) as graph:
        y = graph.result()

The shared libraries are loaded from GGML_DIRECTORY if it is set, or else from llama-cpp-python.
"""

import ctypes
import functools
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Pair = int | tuple[int, int]

_PLAIN_FORMATS = {"float32": "F32", "float16": "F16", "int32": "I32"}
_USAGE_WEIGHTS = 1
_LOG_ERROR = 4


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
def log_errors_only(level: int, text: bytes, _: int) -> None:
    if level == _LOG_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


class _Library:
    """One build of ggml. `call("x", ...)` calls ggml_x; `restype` defaults to a pointer."""

    def __init__(self, directory: Path) -> None:
        pattern = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so")
        self._libraries = [
            ctypes.CDLL(str(directory / pattern.format(n))) for n in ("ggml-base", "ggml")
        ]
        self.call("log_set", log_errors_only, None, restype=None)
        # load backends that are built as plug-ins
        if not self.call("backend_dev_count", restype=c_size_t):
            self.call("backend_load_all_from_path", os.fsencode(directory), restype=None)

    def call(self, name: str, *arguments: Any, restype: Any = c_void_p) -> Any:
        library = next(
            (p for p in self._libraries if hasattr(p, f"ggml_{name}")), self._libraries[0]
        )
        function = getattr(library, f"ggml_{name}")
        function.restype = restype
        value = function(*arguments)
        return c_void_p(value) if restype is c_void_p else value

    @functools.cached_property
    def formats(self) -> dict[str, tuple[int, _Traits]]:
        # ggml does not export GGML_TYPE_COUNT, so stop at the highest id that quantlane supports.
        formats = {}
        for type_id in range(43):
            traits = self.call("get_type_traits", type_id, restype=ctypes.POINTER(_Traits)).contents
            if traits.block_size:
                formats[traits.name.decode().upper()] = (type_id, traits)
        return formats

    def get_type_info(self, format: str, column_count: int) -> tuple[int, _Traits, int]:
        """Return the type id, the traits, and the bytes per row of `column_count` weights."""
        if format not in self.formats:
            raise ValueError(f"ggml has no format {format}")
        type_id, traits = self.formats[format]
        if column_count % traits.block_size:
            raise ValueError(
                f"row length {column_count} is not a multiple of {format}'s block size "
                f"{traits.block_size}"
            )
        return type_id, traits, column_count // traits.block_size * traits.block_bytes


@functools.cache
def _load_library() -> _Library:
    directory: str | Path | None = os.environ.get("GGML_DIRECTORY")
    if not directory:
        package = importlib.util.find_spec("llama_cpp")
        if package is None or package.origin is None:
            raise ModuleNotFoundError("ggml requires llama-cpp-python: install quantlane[bench]")
        directory = Path(package.origin).parent / "lib"
    return _Library(Path(directory))


def _get_address(array: NDArray[Any]) -> c_void_p:
    return c_void_p(array.ctypes.data)


def _as_bytes(data: bytes | NDArray[Any]) -> NDArray[np.uint8]:
    array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
    return np.ascontiguousarray(array).view(np.uint8)


def quantize(array: NDArray[Any], format: str, importance: Any = None) -> NDArray[np.uint8]:
    """Pack `array[..., K]` into `[..., row_bytes]`."""
    ggml = _load_library()
    values = np.ascontiguousarray(array, np.float32)
    *leading_shape, column_count = values.shape
    type_id, _, row_bytes = ggml.get_type_info(format, column_count)
    packed = np.zeros((*leading_shape, row_bytes), np.uint8)
    needs_importance = ggml.call("quantize_requires_imatrix", type_id, restype=c_bool)
    needs_importance |= importance is not None
    importance = np.array(np.ones(column_count) if importance is None else importance, np.float32)
    ggml.call(
        "quantize_chunk",
        type_id,
        _get_address(values),
        _get_address(packed),
        *map(c_int64, (0, math.prod(leading_shape), column_count)),
        _get_address(importance) if needs_importance else None,
        restype=c_size_t,
    )
    return packed


def dequantize(
    data: bytes | NDArray[Any], format: str, shape: Sequence[int]
) -> NDArray[np.float32]:
    """Decode a tensor's packed bytes to float32."""
    _, traits, row_bytes = _load_library().get_type_info(format, shape[-1])
    packed = _as_bytes(data)
    if packed.size != math.prod(shape[:-1]) * row_bytes:
        raise ValueError(f"data size {packed.size} does not match {format} of shape {tuple(shape)}")
    if format == "F32":  # the one format for which ggml has no to_float
        return packed.view(np.float32).reshape(shape).copy()
    values = np.empty(shape, np.float32)
    traits.to_float(_get_address(packed), _get_address(values), values.size)
    return values


class _Operand(NamedTuple):
    data: NDArray[Any]
    format: str
    shape: tuple[int, ...]


def create_operand(array: NDArray[Any], dtype: Any = None) -> _Operand:
    array = np.ascontiguousarray(array, dtype)
    return _Operand(array, _PLAIN_FORMATS[np.dtype(array.dtype).name], array.shape)


class Graph:
    """A ggml graph with `copies` instances of one operation. Created by the functions below.

    `per_copy_operands` are duplicated for each instance, so that the working set can exceed the
    CPU caches; `shared_operands` are not. `build_graph(create_tensor, *tensors)` receives the
    per-copy tensors, then the shared ones, and returns the output tensor.
    """

    def __init__(
        self,
        build_graph: Callable[..., c_void_p],
        per_copy_operands: Sequence[_Operand],
        shared_operands: Sequence[_Operand],
        shape: Sequence[int],
        *,
        dtype: Any = np.float32,
        axes: Sequence[int] | None = None,
        repack: bool = False,
        copies: int = 1,
        threads: int = 1,
        device: str = "CPU",
    ) -> None:
        self.copies = copies
        self._ggml = ggml = _load_library()
        self._output_layout = (tuple(shape), dtype, axes)
        self._handles: list[tuple[str, c_void_p]] = []
        self._device = ggml.call("backend_dev_by_name", device.encode())
        if not self._device:
            raise ValueError(f"this build of ggml has no device {device}")
        self._backend = self._register_handle(
            "backend_free", ggml.call("backend_dev_init", self._device, None)
        )
        if set_threads := self._get_extension("set_n_threads", None, c_void_p, c_int):
            set_threads(self._backend, threads)

        # As llama.cpp does, store weights in the first buffer type that supports the operation.
        # The extra types repack weights for faster kernels, so a fair comparison needs them.
        default_buffer_type = ggml.call("backend_dev_buffer_type", self._device)
        for buffer_type in [
            *(self._get_extra_buffer_types() if repack else []),
            default_buffer_type,
        ]:
            retained_count = len(self._handles)
            weight_context = self._create_context()
            compute_context = self._create_context()
            per_copy_tensors = [
                [self._create_tensor(weight_context, operand) for operand in per_copy_operands]
                for _ in range(copies)
            ]
            shared_tensors = [
                self._create_tensor(compute_context, operand) for operand in shared_operands
            ]
            create_tensor = functools.partial(self._call_in_context, compute_context)
            outputs = [
                build_graph(create_tensor, *tensors, *shared_tensors)
                for tensors in per_copy_tensors
            ]
            buffer = self._allocate_buffer(weight_context, buffer_type)
            if ggml.call("backend_dev_supports_op", self._device, outputs[0], restype=c_bool):
                break
            self._release_handles(retained_count)
        else:
            self.close()
            raise ValueError(f"ggml's {device} device does not support this operation")

        ggml.call("backend_buffer_set_usage", buffer, _USAGE_WEIGHTS, restype=None)
        self._allocate_buffer(compute_context, default_buffer_type)
        for tensors, operands in [
            *((copy_tensors, per_copy_operands) for copy_tensors in per_copy_tensors),
            (shared_tensors, shared_operands),
        ]:
            for tensor, operand in zip(tensors, operands):
                self._copy_tensor("set", tensor, operand.data)
        self._graph = self._call_in_context(
            compute_context, "new_graph_custom", c_size_t(self._max_node_count), c_bool(False)
        )
        for output in outputs:
            ggml.call("build_forward_expand", self._graph, output, restype=None)
        self._output = outputs[-1]

    def run(self) -> None:
        """Compute every copy, and wait for the results."""
        if not self._handles:
            raise ValueError("the graph is closed")
        if self._ggml.call("backend_graph_compute", self._backend, self._graph, restype=c_int):
            raise RuntimeError("ggml failed to compute the graph")

    def result(self) -> NDArray[Any]:
        """Run once, and return the last copy's result."""
        self.run()
        shape, dtype, axes = self._output_layout
        values = np.empty(shape, dtype)
        self._copy_tensor("get", self._output, values)
        return values.transpose(axes) if axes else values

    def close(self) -> None:
        self._release_handles(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _max_node_count(self) -> int:
        return 8 * (self.copies + 1)

    def _register_handle(self, destructor: str, handle: c_void_p) -> c_void_p:
        if not handle:
            raise MemoryError("ggml could not allocate memory")
        self._handles.append((destructor, handle))
        return handle

    def _release_handles(self, retained_count: int) -> None:
        while len(self._handles) > retained_count:
            self._ggml.call(*self._handles.pop(), restype=None)

    def _get_extension(self, name: str, *signature: Any) -> Any:
        registry = self._ggml.call("backend_dev_backend_reg", self._device)
        symbol = f"ggml_backend_{name}".encode()
        address = self._ggml.call("backend_reg_get_proc_address", registry, symbol).value
        return address and ctypes.CFUNCTYPE(*signature)(address)

    def _get_extra_buffer_types(self) -> list[c_void_p]:
        get_extra_buffer_types = self._get_extension(
            "dev_get_extra_bufts", ctypes.POINTER(c_void_p), c_void_p
        )
        pointers = get_extra_buffer_types(self._device) if get_extra_buffer_types else [None]
        buffer_types: list[c_void_p] = []
        while pointers[len(buffer_types)]:
            buffer_types.append(c_void_p(pointers[len(buffer_types)]))
        return buffer_types

    def _create_context(self) -> c_void_p:
        params = _InitParams(size=1024 * self._max_node_count + 65536, no_alloc=True)
        return self._register_handle("free", self._ggml.call("init", params))

    def _call_in_context(self, context: c_void_p, name: str, *arguments: Any) -> Any:
        return self._ggml.call(name, context, *arguments)

    def _create_tensor(self, context: c_void_p, operand: _Operand) -> Any:
        type_id, _, row_bytes = self._ggml.get_type_info(operand.format, operand.shape[-1])
        if operand.data.nbytes != math.prod(operand.shape[:-1]) * row_bytes:
            raise ValueError(
                f"data size {operand.data.nbytes} does not match {operand.format} "
                f"of shape {operand.shape}"
            )
        sizes = (c_int64 * len(operand.shape))(*reversed(operand.shape))
        return self._call_in_context(context, "new_tensor", type_id, len(sizes), sizes)

    def _allocate_buffer(self, context: c_void_p, buffer_type: c_void_p) -> c_void_p:
        buffer = self._call_in_context(context, "backend_alloc_ctx_tensors_from_buft", buffer_type)
        return self._register_handle("backend_buffer_free", buffer)

    def _copy_tensor(self, direction: str, tensor: c_void_p, array: NDArray[Any]) -> None:
        offset_and_size = (c_size_t(0), c_size_t(array.nbytes))
        self._ggml.call(
            f"backend_tensor_{direction}",
            tensor,
            _get_address(array),
            *offset_and_size,
            restype=None,
        )


def _create_weight_operand(packed: NDArray[Any], format: str, x: NDArray[Any]) -> _Operand:
    return _Operand(_as_bytes(packed), format, (*packed.shape[:-1], x.shape[-1]))


def _bind_operation(name: str, *constants: Any) -> Callable[..., Any]:
    return lambda create_tensor, *tensors: create_tensor(name, *tensors, *constants)


# Every function below accepts the options copies=1, threads=1 and device="CPU".


def mul_mat(packed: NDArray[Any], format: str, x: NDArray[Any], **options: Any) -> Graph:
    """Build `x[N, K] @ packed[M, row_bytes].T -> [N, M]`. Only the weights are duplicated."""
    weights = _create_weight_operand(packed, format, x)
    shape = (*x.shape[:-1], packed.shape[-2])
    inputs = [create_operand(x, np.float32)]
    return Graph(_bind_operation("mul_mat"), [weights], inputs, shape, repack=True, **options)


def mul_mat_id(
    packed: NDArray[Any], format: str, x: NDArray[Any], ids: NDArray[Any], **options: Any
) -> Graph:
    """Build the expert matmul of `packed[expert_count, M, row_bytes]` -> `[tokens, top_k, M]`.

    `x` is `[tokens, K]` or `[tokens, top_k, K]`, and `ids` is `[tokens, top_k]`.
    """
    weights = _create_weight_operand(packed, format, x)
    shape = (*ids.shape, packed.shape[-2])
    inputs = [
        create_operand(x.reshape(len(x), -1, x.shape[-1]), np.float32),
        create_operand(ids, np.int32),
    ]
    return Graph(_bind_operation("mul_mat_id"), [weights], inputs, shape, repack=True, **options)


def argmax(x: NDArray[Any], **options: Any) -> Graph:
    """Build the argmax of `x[rows, columns]` -> int32 `[rows]`."""
    inputs = [create_operand(x, np.float32)]
    return Graph(_bind_operation("argmax"), inputs, [], x.shape[:1], dtype=np.int32, **options)


def conv_2d_dw_direct(
    x: NDArray[Any],
    w: NDArray[Any],
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    channels_last: bool = False,
    **options: Any,
) -> Graph:
    """Build `x[N, C, H, W]`, `w[C, 1, KH, KW]` -> `[N, C, H', W']`. Pairs are (height, width).

    `channels_last` selects ggml's memory layout; the logical shapes are unchanged.
    """
    conv_params = np.array([np.broadcast_to(value, 2) for value in (stride, padding, dilation)])
    receptive_field = conv_params[2] * (np.array(w.shape[2:]) - 1) + 1
    height, width = (np.array(x.shape[2:]) + 2 * conv_params[1] - receptive_field) // conv_params[
        0
    ] + 1
    convolve = _bind_operation("conv_2d_dw_direct", *conv_params[:, ::-1].ravel().tolist())
    if not channels_last:
        operands = [create_operand(w), create_operand(x, np.float32)]
        return Graph(convolve, operands, [], (*x.shape[:2], height, width), **options)

    def build_graph(create_tensor: Callable[..., Any], kernel: c_void_p, image: c_void_p) -> Any:
        kernel = create_tensor("permute", kernel, 3, 2, 0, 1)
        image = create_tensor("permute", image, 2, 0, 1, 3)
        return convolve(create_tensor, kernel, image)

    operands = [
        create_operand(w.transpose(2, 3, 1, 0)),
        create_operand(x.transpose(0, 2, 3, 1), np.float32),
    ]
    shape = (len(x), height, width, x.shape[1])
    return Graph(build_graph, operands, [], shape, axes=(0, 3, 1, 2), **options)


def solve_tri(a: NDArray[Any], b: NDArray[Any], **options: Any) -> Graph:
    """Build the solve of lower triangular `a[..., n, n]` and `b[..., n, k]` -> `[..., n, k]`."""
    solver_flags = (c_bool(True), c_bool(True), c_bool(False))  # left, lower, unit diagonal
    operands = [create_operand(a, np.float32), create_operand(b, np.float32)]
    return Graph(_bind_operation("solve_tri", *solver_flags), operands, [], b.shape, **options)
