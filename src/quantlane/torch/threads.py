"""Runs CPU kernels on torch's OpenMP threads, so two spin-waiting pools do not share cores."""

import ctypes
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from quantlane.devices.cpu.thread_pool import ExternalPool
from quantlane.devices.registry import get_cpu_device

_is_forked_child = False


def use_torch_threads() -> AbstractContextManager[object]:
    """Return a context in which kernels use torch's threads and quantlane's workers sleep."""
    return get_cpu_device().thread_pool.use_external_pool(
        _get_external_pool(), torch.get_num_threads()
    )


def call_on_torch_threads(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` as under `use_torch_threads`, without the context manager's overhead."""
    return get_cpu_device().thread_pool.call_with_pool(
        (_get_external_pool(), torch.get_num_threads()), function, *args
    )


def find_openmp_pool() -> ExternalPool | None:
    """Return a launcher for torch's OpenMP runtime, or None if it has no `GOMP_parallel`."""
    if not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return None
    try:
        # Lookup through torch's handle finds its own runtime, not one loaded by another package.
        gomp_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    gomp_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    gomp_parallel.restype = None
    return lambda function, data, thread_count: gomp_parallel(function, data, thread_count, 0)


@cache
def _get_external_pool() -> ExternalPool | None:
    return None if _is_forked_child else find_openmp_pool()


def _reset_after_fork() -> None:
    """Disable OpenMP in a forked child, where libgomp would deadlock on the parent's threads."""
    global _is_forked_child
    _is_forked_child = True
    _get_external_pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
