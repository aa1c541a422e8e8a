"""Devices, the protocol of a backend, options and limits."""
