"""Parametrizes every test that has a `device` argument over the available devices.

Software GPUs take one or two seconds to compile each kernel, so they run fewer test cases.
"""

import os
from collections import Counter
from functools import cache

import pytest

from quantlane.devices import get_device
from quantlane.errors import DeviceError

DEVICES = ["cpu", "cuda", "webgpu", "opencl", "vulkan"]
MARKERS = [
    "exhaustive: runs only with --exhaustive",
    "slowest: emulates a CPU for minutes, so runs only with --emulate-all",
    "many_kernels: on GPUs, runs only with --exhaustive",
    "smoke: runs on software GPUs without --exhaustive",
    "every_device: with --exhaustive, software GPUs run all its cases",
]


def pytest_addoption(parser):
    parser.addoption("--devices", help="comma-separated devices to test; fail if one is missing")
    parser.addoption("--exhaustive", action="store_true", help="run every case with every format")
    parser.addoption("--emulate-all", action="store_true", help="treat software GPUs as real ones")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Lower the optimization level of lavapipe and PoCL, which speeds up compilation by 20%.
    os.environ.setdefault("GALLIVM_PERF", "nopt")
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        requested_devices = metafunc.config.getoption("--devices")
        device_names = requested_devices.split(",") if requested_devices else DEVICES
        metafunc.parametrize("device", device_names, indirect=True)


@pytest.hookimpl(tryfirst=True)  # must run before xdist reads the `xdist_group` marks
def pytest_collection_modifyitems(config, items):
    is_selected = {item: _is_selected(item, config.option) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not is_selected[item]])
    items[:] = [item for item in items if is_selected[item]]
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:  # one worker per GPU, so that each kernel compiles once
            if _get_device_name(item) != "cpu":
                item.add_marker(pytest.mark.xdist_group(_get_device_name(item)))


def pytest_terminal_summary(terminalreporter):
    """Print each skip reason once with its count. `-rs` repeats the reason for every test."""
    reason_counts = Counter(
        report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])
    )
    for reason, skip_count in reason_counts.most_common():
        terminalreporter.write_line(f"{skip_count:5} skipped: {reason.removeprefix('Skipped: ')}")


def _get_device_name(item):
    return item.callspec.params["device"] if "device" in item.fixturenames else "cpu"


def _is_selected(item, options):
    device = _get_device_name(item)
    marks = {mark.name for mark in item.iter_markers()}
    if "slowest" in marks:
        return options.emulate_all
    is_default_case = "exhaustive" not in marks and (device == "cpu" or "many_kernels" not in marks)
    if options.emulate_all or not _is_software(device):
        return is_default_case or options.exhaustive
    if options.exhaustive:
        return is_default_case or "every_device" in marks
    return is_default_case and "smoke" in marks


@cache
def _is_software(name):
    try:
        return name != "cpu" and get_device(name).is_software
    except DeviceError:
        return False  # the `device` fixture reports the error


@pytest.fixture
def device(request):
    try:
        return get_device(request.param)
    except DeviceError as error:
        if request.config.getoption("--devices"):
            raise
        pytest.skip(str(error))
