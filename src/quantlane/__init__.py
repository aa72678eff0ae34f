"""Fast kernels for packed GGUF weights, generated from Python.

The public names are defined in `quantlane.public` and imported lazily, so that the CLI can install
its SIGINT handler before NumPy and LLVM are imported.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from quantlane.process import lazy_import

if TYPE_CHECKING:
    from quantlane.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if find_spec(f"quantlane.{name}"):
            return import_module(f"quantlane.{name}")
        public = lazy_import("quantlane.public")
        if name not in ("__all__", *public.__all__):
            raise AttributeError(f"module 'quantlane' has no attribute {name!r}")
        return globals().setdefault(name, getattr(public, name))

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
