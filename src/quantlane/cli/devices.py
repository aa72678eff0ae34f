"""`quantlane devices`: list the compute devices of this machine."""

from quantlane.cli.terminal import print_table
from quantlane.devices.registry import DeviceStatus, get_device, list_device_statuses


def devices() -> None:
    """List the available devices, and the reason for each unavailable backend."""
    default_device_name = get_device("auto").name
    rows = [
        (
            status.name,
            _format_state(status, default_device_name),
            status.matrix_engine,
            _format_detail(status),
        )
        for status in list_device_statuses()
    ]
    print_table(rows, "device", "state", "matrix engine", "description")


def _format_state(status: DeviceStatus, default_device_name: str) -> str:
    if not status.is_usable:
        return "missing"
    if status.name == default_device_name:
        return "default"
    return "software" if status.is_software else "ready"


def _format_detail(status: DeviceStatus) -> str:
    if status.install_command:
        return f"{status.detail}; run: {status.install_command}"
    return status.detail
