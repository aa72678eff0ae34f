"""The `Device` base class: memory, kernel compilation and launch, graph record and replay."""

import math
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np

from quantlane.devices.buffers import (
    ELEMENT_TYPES,
    Block,
    Buffer,
    BufferView,
    MemoryPool,
    SharedBlock,
    get_dtype_name,
)
from quantlane.devices.launches import (
    CachedLaunches,
    CompiledKernel,
    Graph,
    Launch,
    LaunchLog,
    NativeCalls,
    RepeatFunction,
)
from quantlane.lang import Target
from quantlane.lang.kernel import Kernel, Signature, TensorSpec, TupleSpec, trace_kernel
from quantlane.lang.trace import Program
from quantlane.process import ThreadScope, defer_signals


class _CaptureState(threading.local):
    graph: Graph | None = None
    log: LaunchLog | None = None


class Device(ABC):
    """A processor and its memory. Operations execute in launch order."""

    max_binding = 1 << 62  # maximum bytes that one array argument of a kernel may span
    supports_shared_blocks = False  # implements `shared_block` and `UPLOAD_KERNEL` launches
    compiles_async = False  # `prepare` waits for compilation, and recording does not
    is_meta = False
    is_software = False  # a GPU that is emulated on the CPU
    warmup_seconds = 0.0  # time under load until an idle device reaches its full clock speed

    def __init__(self, name: str, description: str, target: Target) -> None:
        self.name = name
        self.description = description
        self.target = target
        self.kernels: dict[Signature, CompiledKernel] = {}
        self.pool = MemoryPool(max_bytes=512 << 20)
        self.compile_lock = threading.RLock()
        self.plan_version = 0  # changes whenever cached launch plans become invalid
        self._capture_state = _CaptureState()

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and self.name == other)

    def __hash__(self) -> int:
        return hash(self.name)

    @abstractmethod
    def new_block(self, nbytes: int) -> Block:
        """Allocate `nbytes` of uninitialized memory, aligned for any access."""

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        """Copy contiguous uint8 `data` to byte `offset` of `buffer`, after all earlier launches."""

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        """Wait for earlier launches, and return `nbytes` from `offset` as a flat uint8 array."""

    def read_later(self, buffer: Buffer, offset: int, nbytes: int) -> Callable[[], np.ndarray]:
        """Start a read, asynchronously if supported. Return a function that waits for the data."""
        data = self.read(buffer, offset, nbytes)
        return lambda: data

    @abstractmethod
    def compile(self, program: Program, source: str) -> Any:
        """Compile `source` to the backend's kernel object, which becomes `CompiledKernel.code`."""

    @abstractmethod
    def prepare(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Return a function that submits `launches` with minimal host overhead."""

    def run(self, launch: Launch) -> None:
        self.prepare([launch])()

    def as_native(self, launches: Sequence[Launch]) -> NativeCalls | None:
        """Return the C calls that submit `launches`, or that synchronize if the list is empty.

        Return None if the backend cannot be called from native code.
        """
        return None

    def shared_block(self, nbytes: int) -> SharedBlock:
        raise NotImplementedError

    def free_memory(self) -> float:
        """Return the allocatable bytes, or infinity if the driver does not report them."""
        return math.inf

    def synchronize(self) -> None:  # noqa: B027
        """Wait until all launches have completed."""

    def allocate(self, nbytes: int, *, persistent: bool = False) -> Buffer:
        """Allocate a pooled buffer or, if `persistent`, an unpooled buffer of exactly `nbytes`."""
        if persistent:
            return Buffer(self, self.new_block(nbytes))
        buffer = self.allocate_scratch(nbytes)
        if self._capture_state.log is not None:
            self._capture_state.log.allocated_buffers.append(buffer)
        return buffer

    def allocate_scratch(self, nbytes: int) -> Buffer:
        graph = self._capture_state.graph
        pool = self.pool if graph is None else graph.pool
        return pool.allocate(self, nbytes, self.new_block)

    def launch(self, kernel: Kernel, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        """Launch `kernel` with one workgroup per index of `grid`, compiling it on first use."""
        workgroup_count = math.prod(grid)
        if workgroup_count == 0:
            return
        runtime_arguments: list[Any] = list(grid)
        argument_types = tuple([self._describe_argument(arg, runtime_arguments) for arg in args])
        signature = Signature(kernel, len(grid), argument_types, tuple(constants.items()))
        compiled_kernel = self.kernels.get(signature) or self._build_kernel(signature)
        arrays = [runtime_arguments[i] for i in compiled_kernel.array_indices]
        scalars = [runtime_arguments[i] for i in compiled_kernel.scalar_indices]
        launch = Launch(compiled_kernel, workgroup_count, arrays, scalars)
        if self._capture_state.graph is None:
            self.run(launch)
            if self._capture_state.log is not None:
                self._capture_state.log.launches.append(launch)
        else:
            self._capture_state.graph.add_launch(launch)

    def record(self, scratch_pool: MemoryPool | None = None) -> ThreadScope[Graph]:
        """Return a context manager that records this thread's launches without running them."""
        graph = Graph(scratch_pool)

        def prepare_replay() -> None:
            with defer_signals():
                graph.replay = self.prepare(graph.launches)

        return self.capture_launches(graph, prepare_replay)

    def capture_launches(
        self, graph: Graph, on_success: Callable[[], None] | None = None
    ) -> ThreadScope[Graph]:
        if self.is_recording:
            raise RuntimeError(f"{self} is already recording a graph: recordings cannot be nested")
        return ThreadScope(self._capture_state, "graph", graph, on_success)

    def log_launches(self) -> ThreadScope[LaunchLog]:
        """Return a context manager that logs this thread's launches for `CachedLaunches`."""
        return ThreadScope(self._capture_state, "log", LaunchLog([], []))

    def build_repeat_function(self, cached_launches: CachedLaunches) -> RepeatFunction:
        """Return a function that reruns `cached_launches` on new arrays. Requires raw addresses."""
        raise NotImplementedError

    @property
    def is_capturing_for_replay(self) -> bool:
        """Whether this thread's launches will be replayed, so that uploads must be persistent."""
        return self._capture_state.graph is not None or self._capture_state.log is not None

    @property
    def graph(self) -> Graph | None:
        """The graph that this thread is recording, if any."""
        return self._capture_state.graph

    @property
    def is_recording(self) -> bool:
        return self._capture_state.graph is not None

    def _describe_argument(self, arg: Any, runtime_arguments: list[Any]) -> Hashable:
        """Return the signature entry for `arg`, and append its values to `runtime_arguments`."""
        argument_type = type(arg)
        if argument_type is int or argument_type is float:
            runtime_arguments.append(arg)
            return cast(Hashable, argument_type)
        if isinstance(arg, BufferView):
            if arg.buffer.device is not self:
                raise ValueError(
                    f"an array on {arg.device} was passed to a kernel on {self}, expected all "
                    f"array arguments on {self}"
                )
            runtime_arguments += (arg, arg.offset, *arg.shape, *arg.strides)
            is_dense = not arg.shape or arg.strides[-1] == 1 or arg.shape[-1] == 1
            is_aligned = is_dense and self.target.is_gpu and _has_aligned_rows(arg)
            element_type = ELEMENT_TYPES[get_dtype_name(arg.dtype)]
            is_readonly = arg.buffer.is_readonly
            return TensorSpec(element_type, len(arg.shape), is_dense, is_aligned, is_readonly)
        if isinstance(arg, tuple):
            item_types = [self._describe_argument(item, runtime_arguments) for item in arg]
            return TupleSpec(argument_type, tuple(item_types))
        if isinstance(arg, np.generic):
            return self._describe_argument(arg.item(), runtime_arguments)
        constant: Hashable = arg
        return constant

    def _build_kernel(self, signature: Signature) -> CompiledKernel:
        with self.compile_lock:
            if signature not in self.kernels:
                program = trace_kernel(signature, self.target)
                source = self.target.source(program)
                if os.environ.get("QUANTLANE_SHOW_SOURCE"):
                    constants = dict(signature.constants)
                    print(f"--- {program.name} on {self} {constants}\n{source}", file=sys.stderr)
                array_indices = tuple(
                    memory.argument_index
                    for memory in program.memories
                    if memory.address_space == "argument"
                )
                scalar_indices = tuple(node.payload for node in program.scalars)
                with defer_signals():
                    code = self.compile(program, source)
                    self.kernels[signature] = CompiledKernel(
                        program.name, code, array_indices, scalar_indices
                    )
            return self.kernels[signature]


def _has_aligned_rows(view: BufferView) -> bool:
    address_bits = view.address
    for size, stride in zip(view.shape[:-1], view.strides):
        if size > 1:
            address_bits |= stride * view.dtype.itemsize
    return address_bits % 16 == 0
