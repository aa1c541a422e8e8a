"""Putting kernels in order and giving their arrays memory."""
