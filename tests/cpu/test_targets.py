"""Code generation for other operating systems and instruction sets.

These tests use subprocesses, because LLVM aborts the process on errors.
"""

import platform
import sys
from pathlib import Path
from types import SimpleNamespace

import lief
import pytest
from cpu.cross_compile import MACHINES
from weights import FORMATS

from quantlane import DeviceError
from quantlane.devices.cpu import host
from quantlane.devices.cpu.jit import Jit

TESTS_DIRECTORY = Path(__file__).parents[1]
DOT_INSTRUCTIONS = {
    "avx2": "vpmaddubsw",
    "avxvnni": "{vex}\tvpdpbusd",
    "avx512bw": "vpmaddubsw",
    "avx512": "vpdpbusd",
    "avx512vbmi": "vpdpbusd",
    "neon": "sdot",
}
AVX512 = "avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512vnni"
VBMI = f"{AVX512} avx512vbmi gfni"
MATRIX_INSTRUCTIONS = {"amx": "tdpbf16ps", "i8mm": "smmla"}
WIDEST_REGISTERS = {
    "avx2": "ymm",
    "avxvnni": "ymm",
    "avx512bw": "zmm",
    "avx512": "zmm",
    "neon": ".16b",
    "avx512vbmi": "zmm",
}


def get_undefined_symbols(path):
    """Return the undefined symbols of the object file at `path`."""
    if lief.is_macho(path):
        binary = lief.MachO.parse(path)
        return {symbol.name for symbol in binary.at(0).symbols if not symbol.numberof_sections}
    binary = lief.COFF.parse(path)
    return {symbol.name for symbol in binary.symbols if symbol.is_undefined} - {"_fltused"}


def require_assembler(machine):
    if "x86" in MACHINES[machine].triple and platform.machine().lower() in ("arm64", "aarch64"):
        pytest.skip("llvmlite has an assembly parser only for the host architecture")


# Targets that compile every format. Generic targets are omitted: they compile three times slower,
# and IQ4_NL already covers their large stack frames. AMX and i8mm change only a few kernels.
FULL_COVERAGE_MARKS = dict.fromkeys(
    ["macos-neon", "windows-neon", "windows-avx2"], pytest.mark.exhaustive
)
FULL_COVERAGE_MARKS |= dict.fromkeys(["windows-avxvnni", "windows-avx512"], pytest.mark.slowest)


@pytest.mark.parametrize(
    ("machine", "formats"),
    [
        *(pytest.param(machine, ["Q5_0", "IQ4_NL"], id=f"some-{machine}") for machine in MACHINES),
        *(
            pytest.param(name, [*FORMATS, "other"], id=f"all-{name}", marks=mark)
            for name, mark in FULL_COVERAGE_MARKS.items()
        ),
    ],
)
def test_kernels_use_target_instructions_and_no_runtime_symbols(machine, formats, python, tmp_path):
    """JIT code must not need a C runtime, e.g. for stack probes, memcpy or float16 conversion."""
    require_assembler(machine)
    python.wait_for_success(
        python.start(TESTS_DIRECTORY / "cpu/cross_compile.py", machine, tmp_path, *formats), 1800
    )
    undefined_symbols = {path.name: get_undefined_symbols(path) for path in tmp_path.glob("*.o")}
    assert len(undefined_symbols) >= 9
    assert {name: symbols for name, symbols in undefined_symbols.items() if symbols} == {}
    name = MACHINES[machine].instruction_set
    matmul_listings = [path.read_text() for path in tmp_path.glob("*.s")]
    # Matrix instructions are used for 64 tokens, but not for 1 or 4 tokens.
    if name in MATRIX_INSTRUCTIONS:
        assert sum(MATRIX_INSTRUCTIONS[name] in text for text in matmul_listings) == len(formats)
    if name in DOT_INSTRUCTIONS:
        assert len(matmul_listings) >= 6
        assert all(
            DOT_INSTRUCTIONS[name] in text and WIDEST_REGISTERS[name] in text
            for text in matmul_listings
        )


@pytest.mark.parametrize("machine", ["windows-avx2", "windows-avx512vbmi"])
def test_codebook_lookup_uses_no_gather_instructions(machine, python, tmp_path):
    require_assembler(machine)
    python.wait_for_success(
        python.start(TESTS_DIRECTORY / "cpu/cross_compile.py", machine, tmp_path, "IQ2_XS")
    )
    matmul_listings = [path.read_text() for path in tmp_path.glob("*.s")]
    assert len(matmul_listings) == 3 and not any("vpgather" in text for text in matmul_listings)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ("macos-neon", {"_fmodf"}),
        ("windows-neon", {"fmodf", "__chkstk"}),
        ("windows-avx2", {"fmodf"}),
    ],
)
def test_undefined_runtime_symbols_are_detected(machine, expected, tmp_path):
    require_assembler(machine)
    source = """define float @kernel(float %x, i64 %i) {
        %large = alloca [9000 x float]
        %element = getelementptr float, ptr %large, i64 %i
        %y = load volatile float, ptr %element
        %remainder = frem float %x, %y
        ret float %remainder
    }"""
    jit = Jit(MACHINES[machine].to_processor(), MACHINES[machine].triple)
    (tmp_path / "kernel.o").write_bytes(jit.compile(source))
    assert get_undefined_symbols(tmp_path / "kernel.o") == expected


def test_large_stack_frame_runs_on_new_thread(python):
    """Windows grows a new thread's stack only if its pages are accessed in order."""
    python.run('''
        import ctypes
        source = """define i8 @kernel(i64 %i) {
            %large = alloca [300000 x i8]
            %element = getelementptr i8, ptr %large, i64 %i
            store volatile i8 7, ptr %element
            %read = load volatile i8, ptr %element
            ret i8 %read
        }"""
        address = get_device("cpu").jit.load_function("kernel", source)
        results = []
        kernel = ctypes.CFUNCTYPE(ctypes.c_int8, ctypes.c_int64)(address)
        thread = threading.Thread(target=lambda: results.append(kernel(0)))
        thread.start()
        thread.join()
        assert results == [7]
    ''')


def run_tests(python, name, *arguments):
    options = "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "--devices", "cpu"
    output, _ = python.wait_for_success(python.start(*options, *arguments, QUANTLANE_CPU=name), 900)
    assert " passed" in output


def test_generic_target_converts_float16_without_runtime_library(python):
    files = (
        TESTS_DIRECTORY / "core/test_language.py",
        TESTS_DIRECTORY / "conformance/test_matmul.py",
    )
    run_tests(python, "generic", *files, "-k", "language or sixteen_bit or float_weights_support")


@pytest.mark.parametrize("name", ["avx2", "avx512bw", "avxvnni", "avx512", "avx512vbmi"])
def test_x86_instruction_sets_decode_identically(name, python):
    """The table lookups and sign handling of low-bit formats differ most between these targets."""
    features = host._detect_features()
    if not all(map(features.get, host.INSTRUCTION_SETS[name][1])):
        pytest.skip(f"this CPU lacks {name}")
    files = (
        TESTS_DIRECTORY / "core/test_language.py",
        TESTS_DIRECTORY / "conformance/test_formats.py",
    )
    run_tests(
        python, name, *files, "-k", "spread or look or gathered or any_bytes and (Q1 or IQ2 or IQ3)"
    )


def test_amd_target_uses_permutes_for_largest_codebooks(python):
    if not all(map(host._detect_features().get, VBMI.split())):
        pytest.skip("this CPU lacks avx512vbmi")
    script = """
        from quantlane.devices.cpu import host
        from weights import make_random_weight
        features = host._detect_features() | {"sse4a": True}
        host._detect_features = lambda: features
        for format in "IQ1_S", "IQ1_M", "IQ2_S":
            w, expected = make_random_weight(format, (256, 512), "cpu")
            assert (ql.dequantize(w) == expected).all()
    """
    environment = {"QUANTLANE_CPU": "avx512vbmi", "QUANTLANE_SHOW_SOURCE": 1}
    _, sources = python.run(script, **environment)
    assert "vpermi2var" in sources and "masked.gather" not in sources


@pytest.mark.exhaustive
def test_matmul_tests_pass_on_emulated_amx(python):
    features = host._detect_features()
    if sys.platform != "linux" or not features.get("avx512bf16") or features.get("amx-tile"):
        pytest.skip("needs Linux, and AVX-512 with bf16 but no AMX")
    test_filter = "every_path and fast-70 or whole_number and 70-96"
    test_filter += " or accesses_are_in_bounds and (65 or expert)"
    test_filter += " or more_rows and 256 or groups_of_any or beyond_f16 and 64"
    options = "-q", "-x", "-p", "no:cacheprovider", "--devices", "cpu", "-k", test_filter
    files = (
        TESTS_DIRECTORY / "conformance/test_matmul.py",
        TESTS_DIRECTORY / "conformance/test_experts.py",
    )
    output, _ = python.wait_for_success(
        python.start(TESTS_DIRECTORY / "cpu/emulated_amx.py", *options, *files), 900
    )
    assert " passed" in output and int(output.split()[-1]) > 1000


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "test_directory"),
    [
        ("generic4", "conformance"),
        ("generic4", "layers"),
        ("generic16", "layers"),
        pytest.param("generic16", "conformance", marks=pytest.mark.slowest),
        pytest.param("generic", "conformance", marks=pytest.mark.slowest),
        pytest.param("generic", "layers", marks=pytest.mark.slowest),
    ],
)
def test_suite_passes_on_generic_targets(name, test_directory, python):
    run_tests(python, name, TESTS_DIRECTORY / test_directory)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (f"{VBMI} avx512bf16 amx-tile amx-bf16", "amx"),
        (f"{VBMI} avx512bf16 avxvnni", "avx512vbmi"),
        (f"{AVX512} avx512bf16 avxvnni", "avx512"),
        ("avx2 fma f16c avx512f avx512bw avx512dq avx512vl", "avx512bw"),
        ("avx2 fma f16c avxvnni", "avxvnni"),
        ("avx2 fma", "generic"),
        ("neon dotprod i8mm", "i8mm"),
        ("neon dotprod", "neon"),
        ("neon", "generic"),
    ],
)
def test_best_supported_instruction_set_is_selected(features, expected, monkeypatch):
    monkeypatch.delenv("QUANTLANE_CPU", raising=False)
    monkeypatch.setattr(host, "_detect_features", lambda: dict.fromkeys(features.split(), True))
    assert host.detect_processor().instruction_set == expected


@pytest.mark.parametrize("is_granted", [False, True])
def test_amx_requires_os_permission_and_can_be_overridden(is_granted, monkeypatch):
    features = dict.fromkeys(f"{VBMI} avx512bf16 amx-tile amx-bf16".split(), True)
    monkeypatch.setattr(host.llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(host, "_request_amx_permission", lambda: is_granted)
    monkeypatch.delenv("QUANTLANE_CPU", raising=False)
    assert host.detect_processor().instruction_set == ("amx" if is_granted else "avx512vbmi")
    monkeypatch.setenv("QUANTLANE_CPU", "avx512")
    assert "+avx512vnni" in host.detect_processor().features


@pytest.mark.parametrize("return_value", [None, 0, 1], ids=["api_missing", "denied", "granted"])
def test_amx_permission_is_requested_on_windows(return_value, monkeypatch):
    kernel32 = SimpleNamespace()
    if return_value is not None:
        kernel32.EnableProcessOptionalXStateFeatures = lambda mask: mask.value >> 18 & return_value
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr("ctypes.windll", SimpleNamespace(kernel32=kernel32), raising=False)
    assert host._request_amx_permission() == bool(return_value)


def test_unsupported_instruction_set_raises(monkeypatch):
    monkeypatch.setattr(host, "_detect_features", dict)
    monkeypatch.setenv("QUANTLANE_CPU", "avx512")
    with pytest.raises(DeviceError, match="supports generic"):
        host.detect_processor()
