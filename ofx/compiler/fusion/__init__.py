"""Choosing which operations share a kernel, and writing that kernel."""
