"""Compilation of CUDA C with NVRTC, which does not require a GPU."""

from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from quantlane.devices.cache import load_or_compile
from quantlane.errors import DeviceError, OutOfMemoryError

MIN_ARCHITECTURE = 61  # the first compute capability with dp4a


class Binary(NamedTuple):
    code: bytes  # a cubin, or PTX if the GPU is newer than NVRTC
    report: str  # the ptxas log, with register usage and spills


def _get_error_type(error_code: Any) -> type[DeviceError]:
    is_out_of_memory = error_code == nvrtc.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY
    return OutOfMemoryError if is_out_of_memory else DeviceError


def _check_nvrtc_result(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise _get_error_type(result[0])(f"NVRTC failed with {result[0].name}")
    return result[1:]


def get_nvrtc_version() -> tuple[int, ...]:
    try:
        return _check_nvrtc_result(nvrtc.nvrtcVersion())
    except RuntimeError:
        raise ModuleNotFoundError(name="nvidia-cuda-nvrtc") from None


def list_architectures() -> list[int]:
    get_nvrtc_version()  # raises ModuleNotFoundError if NVRTC is not installed
    return [
        architecture
        for architecture in _check_nvrtc_result(nvrtc.nvrtcGetSupportedArchs())[0]
        if architecture >= MIN_ARCHITECTURE
    ]


def _build_options(architecture: int) -> list[bytes]:
    supported_architectures = list_architectures()
    if architecture in supported_architectures:
        architecture_name = f"sm_{architecture}" + "a" * (architecture == 90)  # sm_90a has wgmma
    else:
        ptx_architecture = max(
            candidate for candidate in supported_architectures if candidate < architecture
        )
        architecture_name = f"compute_{ptx_architecture}"
    # NVRTC's cache duplicates the kernel cache, and its hits return no ptxas log.
    cache_options = [b"--no-cache"] if get_nvrtc_version() >= (12, 9) else []
    return [
        f"-arch={architecture_name}".encode(),
        b"-std=c++17",
        b"-w",
        *cache_options,
        b"--ptxas-options=-v",
    ]


def compile_source(source: str, architecture: int) -> Binary:
    options = _build_options(architecture)
    (program,) = _check_nvrtc_result(
        nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    )

    def read_output(output_name: str) -> bytes:
        (nbytes,) = _check_nvrtc_result(getattr(nvrtc, f"nvrtcGet{output_name}Size")(program))
        contents = bytearray(nbytes)
        _check_nvrtc_result(getattr(nvrtc, f"nvrtcGet{output_name}")(program, contents))
        return bytes(contents)

    try:
        (error_code,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        report = read_output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if error_code:
            raise _get_error_type(error_code)(f"NVRTC failed with {error_code.name}:\n{report}")
        return Binary(read_output("CUBIN" if b"sm_" in options[0] else "PTX"), report)
    finally:
        _check_nvrtc_result(nvrtc.nvrtcDestroyProgram(program))


def compile_with_cache(source: str, architecture: int) -> bytes:
    cache_key = f"NVRTC {get_nvrtc_version()} {_build_options(architecture)}\n{source}"
    return load_or_compile(cache_key, lambda: compile_source(source, architecture).code)
