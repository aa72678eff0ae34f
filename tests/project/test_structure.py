"""Structural rules of the package. import-linter checks its layering (see pyproject.toml)."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from weights import BLOCK_FORMATS

import quantlane as ql

PACKAGE = Path(ql.__file__).parent
OPERATIONS = (
    "argmax attention conv2d delta_net dequantize embedding expert gemm linear matvec solve"
)


def list_source_files(subpackage):
    return sorted([*PACKAGE.glob(f"{subpackage}.py"), *PACKAGE.glob(f"{subpackage}/**/*.py")])


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def iter_imported_names(path, nodes):
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def get_imported_subpackages(path):
    """Return the quantlane subpackages that `path` imports, including inside functions."""
    names = iter_imported_names(path, ast.walk(ast.parse(path.read_text("utf-8"))))
    return {[*name.split("."), "*"][1] for name in names if name.split(".")[0] == "quantlane"}


@pytest.mark.parametrize("subpackage", ["lang", "devices"])
def test_devices_and_renderers_reference_no_format_or_operation(subpackage):
    names = "|".join([*BLOCK_FORMATS, *OPERATIONS.split()])
    pattern = re.compile(rf"(?<![a-z0-9])({names})s?(?![a-z0-9])", re.IGNORECASE)
    for path in list_source_files(subpackage):
        tree = ast.parse(path.read_text("utf-8"))
        for node in ast.walk(tree):  # docstrings and comments may give examples
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        assert pattern.findall(ast.unparse(tree)) == [], path
        assert "formats" not in get_imported_subpackages(path), path


def test_top_level_import_lazily_exposes_every_name():
    script = """if True:
        import sys, quantlane as ql
        assert "numpy" not in sys.modules
        assert ql.files.locate and ql.lang.loop and not hasattr(ql, "absent")
        assert set(ql.__all__) <= set(dir(ql))
        from quantlane import *
        assert linear is ql.linear is ql.ops.linear
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_imports_have_no_cycles():
    """Ignore TYPE_CHECKING and function-level imports, which do not run at import time."""
    paths = {get_module_name(path): path for path in list_source_files("*")}
    dependencies = {}
    for module, path in paths.items():
        names = iter_imported_names(path, ast.parse(path.read_text("utf-8")).body)
        dependencies[module] = {
            name if name in paths else name.rpartition(".")[0] for name in names
        }
    graphlib.TopologicalSorter(dependencies).prepare()  # CycleError lists the cycle


def test_model_family_is_defined_in_one_file():
    """Registries of families, delimiters and tokenizers may also name the family."""
    matching_files = [
        path.name for path in list_source_files("*") if "granite" in path.read_text("utf-8").lower()
    ]
    registry_files = "__init__.py", "delimiters.py"
    assert [n for n in matching_files if n not in registry_files and "tokenizer" not in n] == [
        "granite.py",
        "granitehybrid.py",
    ]
