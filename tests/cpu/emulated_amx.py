"""Runs pytest with emulated AMX instructions: python emulated_amx.py PYTEST_ARGUMENT...

Requires Linux, a C compiler and AVX-512 BF16. The last output line is the tile matmul count.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from quantlane.devices.cpu import host


def install_emulator():
    with tempfile.TemporaryDirectory() as build_directory:
        source = Path(__file__).with_name("amx_emulator.c")
        library_path = f"{build_directory}/amx.so"
        options = "-O3", "-march=native", "-shared", "-fPIC"
        subprocess.run(["cc", *options, source, "-o", library_path], check=True)
        library = ctypes.CDLL(library_path)
    library.install_emulator()
    features = host._detect_features() | dict.fromkeys(["amx-tile", "amx-bf16"], True)
    host._detect_features = lambda: dict(features)
    return ctypes.c_long.in_dll(library, "tile_matmul_count")


if __name__ == "__main__":
    tile_matmul_count = install_emulator()
    exit_code = pytest.main(["-p", "no:faulthandler", *sys.argv[1:]])
    print(tile_matmul_count.value)
    sys.exit(exit_code)
