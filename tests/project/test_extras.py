"""A missing optional dependency raises an error that names an extra from pyproject.toml."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
USAGE_SCRIPTS = {
    "torch": "import quantlane.torch",
    **{
        backend: f"ql.asarray(np.float32([1]), {backend!r})"
        for backend in ("cuda", "vulkan", "webgpu", "opencl")
    },
}


@pytest.mark.parametrize("extra", USAGE_SCRIPTS)
def test_missing_extra_error_names_install_command(extra):
    packages = ["torch", "cuda", "vulkan", "wgpu", "pyopencl"]
    block_imports = f"import sys; sys.modules.update(dict.fromkeys({packages}))"
    script = f"{block_imports}; import numpy as np, quantlane as ql; {USAGE_SCRIPTS[extra]}"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f'pip install "quantlane[{extra}]"' in process.stderr.splitlines()[-1]
    assert extra in PROJECT["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", ["cuda", "cuda12"])
@pytest.mark.parametrize("system", ["linux", "win32", "darwin"])
def test_nvidia_packages_are_not_required_on_macos(extra, system):
    for requirement in PROJECT["project"]["optional-dependencies"][extra]:
        assert Requirement(requirement).marker.evaluate({"sys_platform": system}) == (
            system != "darwin"
        )
