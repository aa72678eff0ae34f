"""Execution of scheduled steps on the device."""
